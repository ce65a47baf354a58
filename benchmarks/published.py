"""Reproduce the published experiments: EnOCSVM, ClusterSVDD, the keystroke benchmark and LLRKNN."""

import warnings

import numpy as np
from scipy.spatial.distance import pdist
from sklearn.exceptions import FitFailedWarning
from sklearn.model_selection import KFold, ShuffleSplit
from sklearn.preprocessing import StandardScaler

from benchmarks import published_llrknn
from benchmarks.authentication import measure_published_baselines
from benchmarks.harness import print_header, print_row, print_target
from inlier import SVDD, ClusterSVDD, EnhancedOneClassSVM, OneClassSVM
from inlier._algorithms.clustering import build_hierarchy, find_knee
from inlier._data.samples import prepare_samples
from inlier.tuning import GridSearch

DATASETS = {
    "Sonar": "sonar",
    "Heart": "heart_cleveland",
    "Breast": "breast",
    "Import": "imports",
    "Biomed": "biomed",
}
# The papers do not state which anomalies were used for tuning. This fraction is, and is never tested on.
TUNING_FRACTION = 0.3
GAMMA_FACTORS = 2.0 ** np.arange(-5, 2)
STRUCTURES = [1.0, 10.0, 100.0, 1000.0]


def iter_tasks(settings):
    """Yield each dataset twice: with the majority class as the target, then the minority class."""
    for title, name in list(DATASETS.items())[: 1 if settings.quick else None]:
        X, y = settings.load_dataset("paper", name)
        for label in 0, 1:
            yield f"{title}{label + 1}", X[y == label], X[y != label]


def iter_rounds(normal, anomalies, splitter):
    """Yield standardized training rows, tuning anomalies, normal test rows and test anomalies."""
    rng = np.random.default_rng(0)
    for train, test in splitter.split(normal):
        known, unknown = np.split(rng.permutation(anomalies), [round(TUNING_FRACTION * len(anomalies))])
        scaler = StandardScaler().fit(normal[train])
        yield [scaler.transform(part) for part in (normal[train], known, normal[test], unknown)]


def compute_errors(model, train, normal, anomalies):
    """Return the false-positive rate, the false-negative rate and the training error."""
    return [
        np.mean(model.predict(part) == error_label)
        for part, error_label in ((anomalies, 1), (normal, -1), (train, -1))
    ]


def fit_enocsvm_models(train, known):
    gamma_grid = {"gamma": (GAMMA_FACTORS / train.var(axis=0).sum()).tolist()}
    rows = prepare_samples(train)
    clusters = find_knee(build_hierarchy(rows.values, rows.weights).merge_distances)
    full_grid = gamma_grid | {"structure": STRUCTURES}
    searches = {
        "one-class SVM": GridSearch(OneClassSVM(reject_rate=None), gamma_grid),
        "one cluster": GridSearch(EnhancedOneClassSVM(n_clusters=1, reject_rate=None), full_grid),
        "clustered": GridSearch(EnhancedOneClassSVM(n_clusters=clusters, reject_rate=None), full_grid),
    }
    return {
        name: search.set_params(n_jobs=1).fit(train, anomalies=known) for name, search in searches.items()
    }


def fit_cluster_svdd_models(train, known):
    options = {"gamma": pdist(train).mean() ** -2, "reject_rate": None}
    detectors = {
        "SVDD": SVDD(**options),
        "global centre": ClusterSVDD(centers="global", **options),
        "local centres": ClusterSVDD(centers="local", **options),
    }
    grid = {"C": [*np.geomspace(1e-3, 1, 13).tolist(), 10.0, 100.0, 1000.0]}
    with warnings.catch_warnings(action="ignore", category=FitFailedWarning):  # the smallest C are infeasible
        return {
            name: GridSearch(detector, grid, scoring="g_mean", n_jobs=1).fit(train, anomalies=known)
            for name, detector in detectors.items()
        }


def evaluate_models(settings, fit_models, splitter):
    """Yield each task's name and its errors by method, each of shape (n_rounds, 3)."""
    for task, normal, anomalies in iter_tasks(settings):
        errors_by_method = {}
        for train, known, *test_sets in iter_rounds(normal, anomalies, splitter):
            for name, model in fit_models(train, known).items():
                errors_by_method.setdefault(name, []).append(compute_errors(model, train, *test_sets))
        yield task, {name: np.array(values) for name, values in errors_by_method.items()}


def print_results(results, compute_metrics):
    """Print the mean metrics per task, the last with its standard deviation, then the means over tasks."""
    means = {}
    for task, errors_by_method in results:
        columns = {name: compute_metrics(*values.T) for name, values in errors_by_method.items()}
        if not means:
            print_header("Task", *errors_by_method)
        print_row(
            task,
            *(
                " / ".join(f"{metric.mean():.3f}" for metric in metrics) + f" ± {metrics[-1].std():.3f}"
                for metrics in columns.values()
            ),
        )
        for name, metrics in columns.items():
            means.setdefault(name, []).append(np.mean(metrics, axis=1))
    print_row(
        "Mean",
        *(" / ".join(f"{metric:.3f}" for metric in np.mean(metrics, axis=0)) for metrics in means.values()),
    )


def run(settings):
    if settings.is_selected("enocsvm"):
        print("\nEnOCSVM: FP / FN / training error / balanced loss")
        splitter = ShuffleSplit(2 if settings.quick else 10, train_size=0.8, random_state=0)
        print_results(
            evaluate_models(settings, fit_enocsvm_models, splitter),
            lambda fp, fn, train: (fp, fn, train, (fp + fn) / 2),
        )
    if settings.is_selected("clustersvdd"):
        print("\nClusterSVDD: TPR / TNR / G-mean")
        results = evaluate_models(settings, fit_cluster_svdd_models, KFold(5, shuffle=True, random_state=0))
        print_results(results, lambda fp, fn, _: (1 - fn, 1 - fp, np.sqrt((1 - fn) * (1 - fp))))
    if settings.is_selected("keystroke"):
        baselines = measure_published_baselines(settings)
        print_header("Keystroke detector", "Published EER", "Measured")
        for name, published, spread in baselines:
            print_row(name, published, f"{spread.mean:.4f} ± {spread.std:.4f}")
        for name, published, spread in baselines:
            print_target(f"{name}, EER less the published", abs(spread.mean - published), at_most=0.002)
    if settings.is_selected("llrknn"):
        published_llrknn.run(settings)
