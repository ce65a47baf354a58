"""Authentication on keystrokes, faces, voices and simulated machines, and a store of 100,000 subjects.

The cohort's constants were chosen on splits with seeds under 100, and these use the seeds from 100 up.
"""

import copy
import tempfile
import time
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.stats import binom, spearmanr
from sklearn.base import BaseEstimator

import inlier
from benchmarks.harness import measure_peak_memory, print_header, print_row, print_target
from inlier.evaluation import evaluate_subjects
from inlier.metrics import eer
from inlier.subjects import RelearnedWarning, SubjectStore

EER_TARGETS = {5: 0.125, 15: 0.085, 50: 0.07, 200: 0.049}
UPDATE_INTERVAL_ROWS = 25
FABRICATION_GAINS = np.geomspace(0.25, 4, 17)


class ScaledManhattan(BaseEstimator):
    """The best detector of Killourhy and Maxion: distance to the mean, in mean absolute deviations."""

    def fit(self, X):
        self.mean_ = X.mean(axis=0)
        self.deviation_ = np.abs(X - self.mean_).mean(axis=0)
        return self

    def score_samples(self, X):
        return -(np.abs(X - self.mean_) / self.deviation_).sum(axis=1)


def load_keystrokes(settings):
    """Return timings of shape (n_typists, n_repetitions, n_features), in chronological order."""
    frame = settings.load_frame("keystroke", "DSL-StrongPasswordData").sort_values(
        ["subject", "sessionIndex", "rep"]
    )
    values = frame.drop(columns=["subject", "sessionIndex", "rep"]).to_numpy()
    return values.reshape(frame["subject"].nunique(), -1, values.shape[1])[: 18 if settings.quick else None]


def flatten_subjects(people):
    """Return the rows as one matrix, and the subject of each."""
    return np.vstack(people), np.arange(len(people)).repeat([len(rows) for rows in people])


def create_generators(settings, default_count):
    return [
        np.random.default_rng(100 + index)
        for index in range(settings.seeds or (1 if settings.quick else default_count))
    ]


def split_subjects(people, rng):
    """Split at random into enrolled subjects and impostors."""
    order = rng.permutation(len(people))
    return ([people[index] for index in half] for half in np.split(order, [len(order) // 2]))


def compute_accept_rates(model, impostors):
    """Return each enrolled subject's false accept rate."""
    return np.array([model.check(impostors, subject).accepted.mean() for subject in model.subjects_])


def compute_reject_rate(model, people):
    return np.mean(model.predict(*flatten_subjects(people)) == -1)


def run_published_protocol(detector, typists):
    """Return the equal error rate's mean and standard deviation over the typists."""
    return evaluate_subjects(
        detector, *flatten_subjects(typists), train_first=200, impostor_first=5
    ).rates.eer


def measure_published_baselines(settings):
    """Each baseline's name, its published mean EER, and the EER measured here."""
    typists = load_keystrokes(settings)
    nearest = inlier.OneClassKNN(1, metric="mahalanobis")
    return [
        ("Scaled Manhattan", 0.0962, run_published_protocol(ScaledManhattan(), typists)),
        ("Nearest neighbour, Mahalanobis", 0.0996, run_published_protocol(nearest, typists)),
    ]


def benchmark_baselines(settings):
    results = measure_published_baselines(settings)
    print_header("Detector", "Published EER", "Measured EER")
    for name, published, measured in results:
        print_row(name, published, f"{measured:.4f}")
    for detector in inlier.AutoDetector(), inlier.PerSubject():
        print_row(detector, "", f"{run_published_protocol(detector, load_keystrokes(settings)):.4f}")
    print()
    for name, published, measured in results:
        print_target(
            f"{name}, difference from the published EER", abs(measured.mean - published), at_most=0.002
        )


def compute_mean_eer(model, genuine, impostors):
    def compute_eer(subject, rows):
        scores = model.score_samples(np.vstack([rows, impostors]), subject)
        return eer(np.repeat([1, -1], [len(rows), len(impostors)]), scores)

    return np.mean([compute_eer(subject, rows) for subject, rows in enumerate(genuine)])


def benchmark_keystrokes(settings):
    """Enroll half the typists from their first rows, and test on everyone's next 200."""
    typists = load_keystrokes(settings)
    errors = {}
    print_header("Enrolment rows", "EER", "EER std over splits", "FRR", "FAR")
    for size in EER_TARGETS:
        results = []
        for rng in create_generators(settings, 10):
            enrolled, unseen = map(np.array, split_subjects(typists, rng))
            model = inlier.PerSubject(reject_rate=0.05).fit(*flatten_subjects(enrolled[:, :size]))
            later = enrolled[:, size : size + 200]
            impostors = np.vstack(unseen[:, size : size + 200 : 10])
            rates = compute_reject_rate(model, later), compute_accept_rates(model, impostors).mean()
            results.append([compute_mean_eer(model, later, impostors), *rates])
        errors[size], frr, far = np.mean(results, axis=0)
        print_row(size, errors[size], np.std(results, axis=0)[0], frr, far)
    print()
    for size, error in errors.items():
        print_target(f"EER from {size} rows", error, at_most=EER_TARGETS[size])


def compute_coverage(model, people):
    """Return how often a subject's rejection count lies in its central 90% predictive interval."""
    coverages = []
    levels = (np.arange(25) + 0.5) / 25
    for subject, rows in enumerate(people):
        detector = model.detectors_[subject]
        rejected = np.sum(detector.predict(rows) == -1)
        rates = np.ravel([detector.reject_rate_interval(level) for level in levels])
        below, up_to = (
            binom.cdf(rejection_count, len(rows), rates).mean()
            for rejection_count in (rejected - 1, rejected)
        )
        # A count on the boundary contributes the fraction of its probability mass that is inside.
        coverages.append(max(0, min(up_to, 0.95) - max(below, 0.05)) / max(up_to - below, 1e-12))
    return np.mean(coverages)


def benchmark_rates(settings):
    """Measure calibration. Each typist's rows are shuffled, so that test rows are exchangeable."""
    typists = load_keystrokes(settings)
    measured = {}
    at_reject_rate = "FRR at 5%", "Interval coverage", "FAR stated", "FAR measured", "Rank correlation"
    print_header("Enrolment rows", *at_reject_rate, "FAR at 5%", "FRR stated", "FRR measured", "FAR at 1%")
    for size in 2, 3, 5, 15, 50:
        results = []
        for rng in create_generators(settings, 8):
            enrolled, unseen = map(np.array, split_subjects([rng.permutation(rows) for rows in typists], rng))
            model = inlier.PerSubject(reject_rate=0.05).fit(*flatten_subjects(enrolled[:, :size]))
            genuine = enrolled[:, -200:]
            impostors = np.vstack(unseen[:, :20])
            strict = model.with_accept_rate(0.05)
            accept_rates = compute_accept_rates(model, impostors)
            stated = [enrolment.far for enrolment in model.enrolments_.values()]
            results.append(
                [
                    *(
                        compute_reject_rate(model, genuine),
                        compute_coverage(model, genuine),
                        np.mean(stated),
                        accept_rates.mean(),
                    ),
                    *(
                        spearmanr(stated, accept_rates).statistic,
                        compute_accept_rates(strict, impostors).mean(),
                    ),
                    *(
                        np.mean([enrolment.reject_rate for enrolment in strict.enrolments_.values()]),
                        compute_reject_rate(strict, genuine),
                    ),
                    compute_accept_rates(model.with_accept_rate(0.01), impostors).mean(),
                ]
            )
        measured[size] = np.mean(results, axis=0)
        print_row(size, *measured[size])
    print()
    for size, results_row in measured.items():
        print_target(f"FRR at 5%, {size} rows", results_row[0], at_most=0.06)
        print_target(f"FAR at 5%, {size} rows", results_row[5], at_most=0.06)


def load_faces(settings):
    frame = settings.load_frame("faces", "orl_dlib128")
    return [rows.select_dtypes("float").to_numpy() for _, rows in frame.groupby("user")]


def benchmark_faces(settings):
    people = load_faces(settings)
    measured = {}
    print_header("Photos", "FRR at accept_rate=0.001", "FAR", "FRR by default", "FAR")
    for size in 1, 2, 3, 5:
        results = []
        for rng in create_generators(settings, 40):
            enrolled, unseen = split_subjects([rng.permutation(rows) for rows in people], rng)
            model = inlier.PerSubject().fit(*flatten_subjects([rows[:size] for rows in enrolled]))
            genuine = [rows[size:] for rows in enrolled]
            for variant in model.with_accept_rate(0.001), model:
                results += [
                    compute_reject_rate(variant, genuine),
                    compute_accept_rates(variant, np.vstack(unseen)).mean(),
                ]
        measured[size] = np.reshape(results, (-1, 4)).mean(axis=0)
        print_row(size, *measured[size])
    print()
    for size, (frr, far, _, by_default) in measured.items():
        print_target(f"FRR at 0.001, {size} photos", frr, at_most=0.01)
        print_target(f"FAR at 0.001, {size} photos", far, at_most=0.003)
        print_target(f"FAR by default, {size} photos", by_default, at_most=0.01)


def measure_identification(model, enrolled, unseen, row_count):
    """Return the fractions of genuine rows identified and misidentified, and of strangers' rows accepted."""
    X, subjects = flatten_subjects([rows[row_count : row_count + 100] for rows in enrolled])
    strangers = np.vstack([rows[:20] for rows in unseen])
    result = model.identify(X)
    is_correct = result.subjects == subjects
    accepted_by_any = np.any([model.check(strangers, name).accepted for name in model.subjects_], axis=0)
    return (
        is_correct.mean(),
        np.mean(result.accepted & ~is_correct),
        model.identify(strangers).accepted.mean(),
        accepted_by_any.mean(),
    )


def benchmark_identification(settings):
    """Enroll half the people. The last column is the gallery-wide rate of a loop over `check`."""
    results = {}
    print_header(
        "Data", "Rows", "Accept rate", "Identified", "Misidentified", "Strangers accepted", "By check"
    )
    for name, people, row_count, rates, split_count in (
        ("faces", load_faces(settings), 3, (0.001, 0.01, 0.05), 40),
        ("faces", load_faces(settings), 1, (0.001, 0.01), 40),
        ("keystrokes", load_keystrokes(settings), 50, (0.01, 0.05), 5),
    ):
        splits = []
        for rng in create_generators(settings, split_count):
            enrolled, unseen = split_subjects([rng.permutation(rows) for rows in people], rng)
            model = inlier.PerSubject().fit(*flatten_subjects([rows[:row_count] for rows in enrolled]))
            splits.append(
                [
                    measure_identification(model.with_accept_rate(rate), enrolled, unseen, row_count)
                    for rate in rates
                ]
            )
        for rate, means in zip(rates, np.mean(splits, axis=0), strict=True):
            results[name, row_count, rate] = means
            print_row(name, row_count, rate, *(f"{mean:.2%}" for mean in means))
    print()
    print_target("faces identified from 3 photos at 0.001", results["faces", 3, 0.001][0], at_least=0.98)
    for (name, row_count, rate), means in results.items():
        print_target(f"strangers accepted at {rate}, {name}, {row_count} rows", means[2], at_most=2 * rate)


def load_voices(settings):
    frame = settings.load_frame("voices", "voices")
    return [rows.drop(columns="speaker").to_numpy() for _, rows in frame.groupby("speaker")]


def fabricate_rows(enrolled_rows, impostor_rows):
    """Return constant rows, the enrolled subjects' mean, and the impostors' median at each gain."""
    constants = np.append(np.quantile(enrolled_rows, np.linspace(0.02, 0.98, 13)), 0)
    return (
        np.outer(constants, np.ones(enrolled_rows.shape[1])),
        enrolled_rows.mean(axis=0, keepdims=True),
        np.outer(FABRICATION_GAINS, np.median(impostor_rows, axis=0)),
    )


def remove_protections(model):
    """Return the ablation: a copy at a reject rate of 5%, without the penalty for fabricated rows."""
    ablated = copy.copy(model)
    ablated.registry_ = replace(model.registry_, cohort=replace(model.registry_.cohort, residual_limit=None))
    return ablated.with_reject_rate(0.05)


def measure_split(people, row_count, rng):
    """Return, for the default model and its ablation, the rates that `benchmark_defaults` prints."""
    enrolled, unseen = split_subjects(people, rng)
    X, subjects = flatten_subjects([rows[:row_count] for rows in enrolled])
    genuine = [rows[row_count : row_count + 200] for rows in enrolled]
    later_rows = [rows[row_count : row_count + 200] for rows in unseen]
    impostors = np.vstack([rows[:: max(len(rows) // 20, 1)] for rows in later_rows])
    fabricated = fabricate_rows(X, np.vstack(later_rows))
    default_model = inlier.PerSubject().fit(X, subjects)
    return [
        [
            compute_mean_eer(model, genuine, impostors),
            np.mean([enrolment.reject_rate for enrolment in model.enrolments_.values()]),
            compute_reject_rate(model, genuine),
            compute_accept_rates(model, impostors).mean(),
            *(
                np.mean([model.check(rows, subject).accepted for subject in model.subjects_], axis=0)
                for rows in fabricated
            ),
        ]
        for model in (default_model, remove_protections(default_model))
    ]


def summarize_splits(splits):
    """Average each rate over the splits; of each kind of fabricated row, keep the most successful one."""
    return [
        [float(np.mean(values, axis=0).max()) for values in zip(*model_splits, strict=True)]
        for model_splits in zip(*splits, strict=True)
    ]


def benchmark_defaults(settings):
    """Enroll half the subjects, and test each against the other half and against fabricated rows."""
    results = {}
    print_header(
        "Data", "Rows", "Model", "EER", "FRR stated", "FRR", "FAR", "Constant", "Mean", "Scaled median"
    )
    for name, people, row_counts in (
        ("keystrokes", load_keystrokes(settings), (2, 5, 15, 50, 200)),
        ("faces", load_faces(settings), (1, 2)),
        ("voices", load_voices(settings), (2, 15, 50)),
    ):
        for row_count in row_counts[:2] if settings.quick else row_counts:
            splits = [measure_split(people, row_count, rng) for rng in create_generators(settings, 5)]
            default, ablated = results[f"{name}, {row_count} rows"] = summarize_splits(splits)
            print_row(name, row_count, "default", *default)
            print_row(name, row_count, "ablated", *ablated)
    print()
    for case, ((error, _, _, far, *fabricated_rates), ablated) in results.items():
        print_target(f"impostors accepted, {case}", far, at_most=0.05)
        print_target(f"fabricated rows accepted, {case}", max(fabricated_rates), at_most=far)
        print_target(f"EER increase, {case}", error - ablated[0], at_most=0.003)


def benchmark_few_subjects(settings):
    """Enroll a few subjects under the defaults, with all others as impostors."""
    print_header("Data", "Subjects", "Rows each", "FRR stated", "FRR", "FAR")
    for name, people, shapes in (
        ("faces", load_faces(settings), [(1, 5), (2, 5), (3, 5), (4, 1), (4, 4), (5, 3), (6, 2)]),
        ("keystrokes", load_keystrokes(settings)[:, :100], [(2, 5), (5, 3)]),
    ):
        for subject_count, size in shapes:
            results = []
            for rng in create_generators(settings, 40):
                shuffled = [rng.permutation(people[index]) for index in rng.permutation(len(people))]
                enrolled = shuffled[:subject_count]
                unseen = np.vstack([rows[:3] for rows in shuffled[subject_count:]])
                model = inlier.PerSubject().fit(*flatten_subjects([rows[:size] for rows in enrolled]))
                stated = np.mean([enrolment.reject_rate for enrolment in model.enrolments_.values()])
                rejected = compute_reject_rate(model, [rows[size:] for rows in enrolled])
                results.append([stated, rejected, compute_accept_rates(model, unseen).mean()])
            print_row(name, subject_count, size, *np.mean(results, axis=0))


def benchmark_updates(settings):
    """Enroll from 15 rows, then verify the later rows in order and add some to the enrollment."""
    enrolled, unseen = map(
        np.array, split_subjects(load_keystrokes(settings), create_generators(settings, 1)[0])
    )
    print_header("Rows added", "Online FRR", "Final FAR", "After relearning")
    for name, select_added in {
        "None": np.zeros_like,
        "Those accepted": np.copy,
        "All, once confirmed": np.ones_like,
    }.items():
        model = inlier.PerSubject(reject_rate=0.05).fit(*flatten_subjects(enrolled[:, :15]))
        rejected = []
        for batch in np.split(enrolled, range(15, enrolled.shape[1], UPDATE_INTERVAL_ROWS), axis=1)[1:]:
            X, subjects = flatten_subjects(batch)
            accepted = model.check(X, subjects).accepted
            rejected += list(~accepted)
            if (added := select_added(accepted)).any():
                model.partial_fit(X[added], subjects[added])
        impostors = np.vstack(unseen[:, ::16])
        print_row(
            name,
            np.mean(rejected),
            compute_accept_rates(model, impostors).mean(),
            compute_accept_rates(model.relearn(), impostors).mean(),
        )


def benchmark_fleet(settings):
    """Simulate pumps with ten correlated sensors. A fault shifts 1 to 3 by 3 to 5 standard deviations."""
    print_header("Pumps differ by", "Rows each", "Faults found", "FRR", "Found with AutoDetector", "FRR")
    for separation, size in (0, 5), (0, 50), (0.3, 50), (0.6, 15), (0.6, 50), (1, 50), (3, 15), (3, 50):
        results = []
        for rng in create_generators(settings, 3):
            mixing = np.vstack([rng.normal(size=(3, 10)), 0.5 * np.eye(10)])
            stds = np.linalg.norm(mixing, axis=0)
            pumps = rng.normal(size=(12, size + 200, 13)) @ mixing + separation * stds * rng.normal(
                size=(12, 1, 10)
            )
            is_shifted = rng.random((12, 200, 10)).argsort(axis=2) < rng.integers(1, 4, (12, 200, 1))
            faults = (
                is_shifted
                * stds
                * rng.uniform(3, 5, is_shifted.shape)
                * rng.choice([-1, 1], is_shifted.shape)
            )
            for detector in None, inlier.AutoDetector():
                model = inlier.PerSubject(detector, reject_rate=0.05).fit(*flatten_subjects(pumps[:, :size]))
                test_rows = pumps[:, size:]
                results += [
                    compute_reject_rate(model, test_rows + faults),
                    compute_reject_rate(model, test_rows),
                ]
        print_row(separation, size, *np.reshape(results, (-1, 4)).mean(axis=0))


def make_embeddings(subject_count, row_count):
    rng = np.random.default_rng(0)
    people = rng.standard_normal((subject_count, row_count, 128), np.float32)
    people *= 0.5
    people += rng.standard_normal((subject_count, 1, 128), np.float32)
    return people


def time_initial_fit(path, subject_count):
    X = make_embeddings(subject_count, 6)[:, :5].reshape(-1, 128)
    start = time.perf_counter()
    SubjectStore(path).fit(X, np.arange(subject_count).repeat(5)).close()
    return time.perf_counter() - start


def measure_median_time(function, arguments):
    times = []
    for argument in arguments:
        start = time.perf_counter()
        function(argument)
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def benchmark_large_gallery(store, people):
    """Identify the unenrolled last row of `people`, and strangers, in a store that has not been searched."""
    rng = np.random.default_rng(1)
    subjects = rng.permutation(len(people))[:200]
    strangers = np.hypot(1, 0.5) * rng.standard_normal((1000, people.shape[2]))
    print_row("first identification, s", measure_median_time(store.identify, [people[0, -1]]))
    for name, queries in ("an enrolled row", people[subjects, -1]), ("a stranger", strangers[:200]):
        print_target(
            f"identifying {name}, ms", 1000 * measure_median_time(store.identify, queries), at_most=20
        )
    print_target(
        "identified", np.mean(store.identify(people[subjects, -1]).subjects == subjects), at_least=0.98
    )
    print_target("strangers accepted", store.identify(strangers).accepted.mean(), at_most=0.1)


def benchmark_scale(settings):
    """Time a large store. Each check is of a subject that is not yet cached."""
    subject_count = 3000 if settings.quick else 100_000
    with (
        tempfile.TemporaryDirectory() as directory,
        warnings.catch_warnings(action="error", category=RelearnedWarning),
    ):
        path = Path(directory, "subjects.db")
        seconds, megabytes = measure_peak_memory(time_initial_fit, path, subject_count)
        size = path.stat().st_size
        people = make_embeddings(subject_count, 6)
        sampled_subjects = np.random.default_rng(0).permutation(subject_count)[:1000].tolist()
        claims = {subject: people[subject, 5].tolist() for subject in sampled_subjects}
        print_target("first fit, s", seconds, at_most=120)
        print_target("its peak memory, MB", megabytes, at_most=3000)
        print_target("file over the raw float32 rows", size / people[:, :5].nbytes, at_most=2)
        print_target("opening, s", measure_median_time(SubjectStore, [path] * 3), at_most=1)
        with SubjectStore(path) as store:
            print_target(
                "one check, ms",
                1000 * measure_median_time(lambda s: store.check(claims[s], s), sampled_subjects),
                at_most=0.5,
            )
            benchmark_large_gallery(store, people)
            changes = {
                "adding a row": lambda subject: store.partial_fit(claims[subject], subject),
                "enrolling": lambda subject: store.partial_fit(people[subject], subject_count + subject),
                "replacing": lambda subject: store.replace(people[subject], subject),
                "removing": store.remove,
            }
            for name, change in changes.items():
                print_target(
                    f"{name}, ms", 1000 * measure_median_time(change, sampled_subjects[:50]), at_most=20
                )


def run(settings):
    benchmarks = {
        "baselines": benchmark_baselines,
        "keystrokes": benchmark_keystrokes,
        "rates": benchmark_rates,
        "faces": benchmark_faces,
        "identification": benchmark_identification,
        "defaults": benchmark_defaults,
        "few": benchmark_few_subjects,
        "updating": benchmark_updates,
        "fleet": benchmark_fleet,
        "scale": benchmark_scale,
    }
    for name, run_benchmark in benchmarks.items():
        if settings.is_selected(name):
            run_benchmark(settings)
