"""The accuracy of `min_recall` and `recall_` on dependent rows and on rows with missing values."""

import numpy as np
from imblearn.over_sampling import SMOTE
from scipy.signal import lfilter

import inlier
from benchmarks.harness import print_header, print_row, print_target

MIN_RECALL = 0.9
N_FEATURES = 8


def make_patients(rng, n_samples, fraction=0.15):
    """Return independent rows. Positive rows are shifted in three columns, most in the first."""
    y = (np.arange(n_samples) < fraction * n_samples).astype(int)[rng.permutation(n_samples)]
    return rng.normal(size=(n_samples, N_FEATURES)) + np.outer(y, [2, 1, 1, *[0] * (N_FEATURES - 3)]), y


def make_visits(rng, noise=0.1):
    """Return four shuffled visits per patient, with the patient as the group."""
    X, y = make_patients(rng, 300)
    patient = rng.permutation(np.arange(1200) // 4)
    return (
        np.sqrt(1 - noise**2) * X[patient] + noise * rng.normal(size=(1200, N_FEATURES)),
        y[patient],
        patient,
    )


def make_oversampled(rng, noise):
    X, y = make_patients(rng, 600, 0.07)
    extra = rng.choice(np.flatnonzero(y), 250)
    return np.vstack([X, X[extra] + noise * rng.normal(size=(250, N_FEATURES))]), np.append(y, y[extra]), None


def make_smote_sample(rng):
    return *SMOTE(random_state=int(rng.integers(1000))).fit_resample(*make_patients(rng, 600, 0.07)), None


def make_fault_log(rng):
    """Return an AR(1) log with coefficient 0.9, and faults that last 20 rows."""
    y = make_patients(rng, 100)[1].repeat(20)
    noise = lfilter([np.sqrt(1 - 0.9**2)], [1, -0.9], rng.normal(size=(2100, N_FEATURES)), axis=0)[100:]
    return noise + np.outer(y, [2, 1, 1, *[0] * (N_FEATURES - 3)]), y, None


def compute_rates(model, X, y):
    """Return the recall and the false-alarm rate."""
    flagged = model.predict(X)
    return flagged[y == 1].mean(), flagged[y == 0].mean()


def iter_generators(settings):
    return map(np.random.default_rng, range(2 if settings.quick else settings.seeds or 6))


# Each maps a random generator to (X, y, groups).
TRAINING_SETS = {
    "independent": lambda rng: (*make_patients(rng, 400), None),
    "visits without groups": lambda rng: (*make_visits(rng)[:2], None),
    "loose visits with groups": lambda rng: make_visits(rng, 0.3),
    "loose visits without groups": lambda rng: (*make_visits(rng, 0.3)[:2], None),
    "oversampled by copies": lambda rng: make_oversampled(rng, 0),
    "oversampled with noise": lambda rng: make_oversampled(rng, 0.02),
    "oversampled by smote": make_smote_sample,
    "log with faults": make_fault_log,
}


def measure_dependent_rows(settings):
    print_header("Training rows", "recall", "recall_", "false alarms", "false_alarm_rate_")
    deviations = []
    for name, make_training_set in TRAINING_SETS.items():
        results = []
        for rng in iter_generators(settings):
            X, y, groups = make_training_set(rng)
            model = inlier.AutoClassifier(min_recall=MIN_RECALL, pos_label=1).fit(X, y, groups=groups)
            recall, alarms = compute_rates(model, *make_patients(rng, 2000, 0.5))
            results.append((recall, model.recall_, alarms, model.false_alarm_rate_))
        print_row(name, *(f"{mean:.3f}" for mean in np.mean(results, axis=0)))
        deviations.append(abs(np.mean(results, axis=0)[0] - MIN_RECALL))
    print()
    print_target("recall's distance from min_recall, at worst", max(deviations), at_most=0.07)


def measure_missing_values(settings):
    print_header("Missing in training", "missing in new rows", "recall", "false alarms")
    missing_fractions = {"none": 0, "10%": 0.1, "30%": 0.3, "the best column": np.arange(N_FEATURES) == 0}
    recalls = []
    for training_case in ("none", "10%", "30%"):
        results = []
        for rng in iter_generators(settings):
            X, y = make_patients(rng, 400)
            X_test, y_test = make_patients(rng, 1000, 0.5)
            model = inlier.AutoClassifier(min_recall=MIN_RECALL).fit(
                mask_values(rng, X, missing_fractions[training_case]), y
            )
            results.append(
                [
                    compute_rates(model, mask_values(rng, X_test, fraction), y_test)
                    for fraction in missing_fractions.values()
                ]
            )
        for test_case, (recall, alarms) in zip(missing_fractions, np.mean(results, axis=0), strict=True):
            print_row(training_case, test_case, f"{recall:.3f}", f"{alarms:.3f}")
            recalls.append(recall)
    print()
    print_target("the lowest recall", min(recalls), at_least=MIN_RECALL - 0.07)


def mask_values(rng, X, fraction):
    return np.where(rng.uniform(size=X.shape) < fraction, np.nan, X)


def run(settings):
    for name, part in {
        "dependence": measure_dependent_rows,
        "missing_values": measure_missing_values,
    }.items():
        if settings.is_selected(name):
            part(settings)
