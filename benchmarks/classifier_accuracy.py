"""Classifier accuracy, calibration and screening on public data sets, with baselines on the same folds."""

import warnings
from collections import defaultdict

import numpy as np
from imblearn.ensemble import BalancedRandomForestClassifier
from imblearn.over_sampling import SMOTE
from imblearn.pipeline import make_pipeline
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import f1_score, recall_score
from sklearn.model_selection import StratifiedKFold
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler

import inlier
from benchmarks.harness import print_header, print_row, print_target

# Name prefixes of the data sets that were not used to design AutoClassifier or to select any default.
HELD_OUT_PREFIXES = (
    "ecoli",
    "multi_ecoli",
    "vehicle",
    "heart",
    "biomed",
    "wine",
    "cardio",
    "satellite",
    "spambase",
    "wilt",
    "letter",
    "vowels",
)
MAX_ROW_COUNT = 8000
AUTO_F1 = "AutoClassifier()"
AUTO_G_MEAN = 'AutoClassifier("g_mean")'


def iter_splits(X, y, n_seeds):
    """Yield the training and test indices of five stratified folds for each seed."""
    for seed in range(n_seeds):
        with warnings.catch_warnings(action="ignore"):  # a class may have fewer rows than there are folds
            splits = list(StratifiedKFold(5, shuffle=True, random_state=seed).split(X, y))
        for train, test in splits:
            # The test rows are a random sample, so the file order must not be treated as time order.
            yield np.random.default_rng(seed).permutation(train), test


def iter_folds(X, y, n_seeds):
    """Yield (X_train, y_train, X_test, y_test) for each split of `iter_splits`."""
    for train, test in iter_splits(X, y, n_seeds):
        yield X[train], y[train], X[test], y[test]


def compute_f1_and_g_mean(y_true, predicted):
    """F1 of label 1, or its mean over more than two classes; classes absent from the fold do not count."""
    present = np.unique(y_true)
    recalls = recall_score(y_true, predicted, labels=present, average=None)
    f1 = f1_score(y_true, predicted, labels=present if y_true.max() > 1 else [1], average="macro")
    return f1, recalls.prod() ** (1 / len(present))


def build_baselines(y):
    class_counts = np.bincount(y)
    target_counts = {
        label: class_counts.max() for label, class_count in enumerate(class_counts) if class_count > 1
    }
    smote = SMOTE(
        sampling_strategy=target_counts,
        k_neighbors=int(min(5, class_counts[class_counts > 1].min() - 1)),
        random_state=0,
    )
    return {
        "5-NN": make_pipeline(StandardScaler(), KNeighborsClassifier()),
        "SMOTE + 5-NN": make_pipeline(StandardScaler(), smote, KNeighborsClassifier()),
        "balanced forest": BalancedRandomForestClassifier(random_state=0),
        "weighted boosting": HistGradientBoostingClassifier(class_weight="balanced", random_state=0),
    }


def build_auto_and_baselines(y):
    return {
        AUTO_F1: inlier.AutoClassifier(pos_label=1),
        AUTO_G_MEAN: inlier.AutoClassifier("g_mean"),
    } | build_baselines(y)


def build_named_methods(y):
    scaled = {"scale": "standard"}
    knn = inlier.KNNClassifier(**scaled)
    return {
        "5-NN": knn,
        "k auto": clone(knn).set_params(n_neighbors="auto"),
        "k auto, balanced": clone(knn).set_params(n_neighbors="auto", class_weight="balanced"),
        "LLRKNN": inlier.LLRKNNClassifier(),
        **{
            f"subspace, {voting}": inlier.SubspaceKNNClassifier(voting=voting, **scaled)
            for voting in ("equal", "static", "dynamic")
        },
        "Wilson, 5-NN": make_pipeline(inlier.WilsonEditing(**scaled), knn),
        "Wilson sparing the rarest, 5-NN": make_pipeline(
            inlier.WilsonEditing(spare_rarest=True, **scaled), knn
        ),
        "1-NN": inlier.KNNClassifier(1, **scaled),
        "Hart, 1-NN": make_pipeline(inlier.HartCondensing(**scaled), inlier.KNNClassifier(1, **scaled)),
    }


def iter_datasets(settings, directory):
    for name in settings.list_datasets(directory)[:: 6 if settings.quick else 1]:
        X, y = settings.load_dataset(directory, name)
        kept = np.sort(
            np.random.default_rng(0).permutation(len(y))[: 500 if settings.quick else MAX_ROW_COUNT]
        )
        yield name, X[kept], y[kept]


def compare_models(settings, directory, build_models, n_seeds):
    """Print, and return, {set: {model: (mean F1, mean G-mean)}}."""
    results = {}
    for name, X, y in iter_datasets(settings, directory):
        scores = defaultdict(list)
        for X_train, y_train, X_test, y_true in iter_folds(X, y, 1 if settings.quick else n_seeds):
            for label, model in build_models(y_train).items():
                scores[label].append(
                    compute_f1_and_g_mean(y_true, model.fit(X_train, y_train).predict(X_test))
                )
        if not results:
            print_header(f"{directory}: F1 / G-mean", *scores)
        results[name] = {label: np.mean(values, axis=0) for label, values in scores.items()}
        print_scores(name, results[name])
    return results


def print_scores(title, scores):
    print_row(title, *(f"{f1:.3f} / {g_mean:.3f}" for f1, g_mean in scores.values()))


def summarize_results(results):
    """Print the means over groups of the sets, and return the overall means."""
    groups = {
        "developed on": [name for name in results if not name.startswith(HELD_OUT_PREFIXES)],
        "held out": [name for name in results if name.startswith(HELD_OUT_PREFIXES)],
        "not multi_": [name for name in results if not name.startswith("multi_")],
        "all": list(results),
    }
    for title, names in groups.items():
        if names and (title == "all" or len(names) < len(results)):
            means = {
                label: np.mean([results[name][label] for name in names], axis=0)
                for label in results[names[0]]
            }
            print_scores(f"**{title} ({len(names)})**", means)
    print()
    return means


def compare_with_baselines(settings):
    means = summarize_results(compare_models(settings, "imbalanced", build_auto_and_baselines, n_seeds=3))
    f1 = means.pop(AUTO_F1)[0]
    g_mean = means.pop(AUTO_G_MEAN)[1]
    best_f1, best_g_mean = np.max(list(means.values()), axis=0)
    print_target("F1 over the best peer's", f1 - best_f1, at_least=0.02)
    print_target("G-mean over the best peer's", g_mean - best_g_mean, at_least=0)


def compare_on_other_datasets(settings):
    summarize_results(compare_models(settings, "paper", build_auto_and_baselines, n_seeds=1))
    results = compare_models(settings, "oneclass", build_auto_and_baselines, n_seeds=1)
    summarize_results(results)
    print_target("F1 on annthyroid", results["annthyroid"][AUTO_F1][0], at_least=0.85)


def measure_screening(settings):
    print_header("Set", "rare rows", "min_recall", "recall", "false alarms", "as reported")
    data = [(name, X, y) for name, X, y in iter_datasets(settings, "imbalanced") if y.max() == 1]
    fitted = {
        name: [
            (inlier.AutoClassifier().fit(X_train, y_train), *test)
            for X_train, y_train, *test in iter_folds(X, y, 1)
        ]
        for name, X, y in data
    }
    for min_recall in (0.8, 0.9, 0.95):
        mean_rates = []
        for name, _, y in data:
            rates = []
            for base_model, X_test, y_true in fitted[name]:
                model = base_model.with_min_recall(min_recall)
                flagged = model.predict(X_test)
                rates.append(
                    (flagged[y_true == 1].mean(), flagged[y_true == 0].mean(), model.false_alarm_rate_)
                )
            mean_rates.append(np.mean(rates, axis=0))
            print_row(name, y.sum(), min_recall, *mean_rates[-1])
        print_row("**mean**", "", min_recall, *np.mean(mean_rates, axis=0))


def measure_calibration(settings):
    probabilities = []
    outcomes = []
    for _, X, y in iter_datasets(settings, "imbalanced"):
        for X_train, y_train, X_test, y_true in iter_folds(X, y, 1) if y.max() == 1 else ():
            probabilities.extend(inlier.AutoClassifier().fit(X_train, y_train).predict_proba(X_test)[:, 1])
            outcomes.extend(y_true)
    edges = [0.01, 0.05, 0.2, 0.5, 0.8, 0.95, 1]
    bin_indices = np.searchsorted(edges, probabilities)
    print_header("Probability up to", "rows", "mean probability", "fraction of the rare class")
    for bin_index in np.unique(bin_indices):
        print_row(
            edges[bin_index],
            (bin_indices == bin_index).sum(),
            np.mean(probabilities, where=bin_indices == bin_index),
            np.mean(outcomes, where=bin_indices == bin_index),
        )


def measure_agreement(settings):
    """KNNClassifier against scikit-learn, on the rows with no distance tie or vote tie."""
    compared_count = 0
    mismatch_count = 0
    for directory in ("imbalanced", "paper", "oneclass"):
        for _, X, y in iter_datasets(settings, directory):
            X_train, y_train, X_test, _ = next(iter_folds(X, y, 1))
            distances = np.sort(cdist(X_test, X_train))
            peer = KNeighborsClassifier().fit(X_train, y_train)
            probabilities = np.sort(peer.predict_proba(X_test))
            is_untied = (distances[:, 5] > distances[:, 4] * (1 + 1e-6)) & (
                probabilities[:, -1] > probabilities[:, -2]
            )
            is_mismatch = inlier.KNNClassifier().fit(X_train, y_train).predict(X_test) != peer.predict(X_test)
            compared_count = compared_count + is_untied.sum()
            mismatch_count = mismatch_count + is_mismatch[is_untied].sum()
    print()
    print_target(
        f"predictions that differ from scikit-learn's, of {compared_count}", mismatch_count, at_most=0
    )


def compare_named_methods(settings):
    summarize_results(compare_models(settings, "imbalanced", build_named_methods, n_seeds=3))


def run(settings):
    parts = {
        "against_peers": compare_with_baselines,
        "other_sets": compare_on_other_datasets,
        "screening": measure_screening,
        "calibration": measure_calibration,
        "methods": compare_named_methods,
        "agreement": measure_agreement,
    }
    for name, part in parts.items():
        if settings.is_selected(name):
            part(settings)
