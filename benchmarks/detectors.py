"""Speed, memory and low-rank accuracy of the structure-aware detectors and the grid search."""

import numpy as np
from scipy.stats import spearmanr
from sklearn import svm
from sklearn.datasets import make_blobs
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.neighbors import KernelDensity
from sklearn.preprocessing import StandardScaler

import inlier
from benchmarks.harness import measure_peak_memory, measure_time, print_header, print_row, print_target
from inlier._data.samples import prepare_samples
from inlier.detectors.fitting import FULL_FIT
from inlier.methods import find, with_role
from inlier.metrics import roc_auc
from inlier.tuning import GridSearch

LOW_RANK_SETS = ("annthyroid", "magic_gamma", "mnist", "satellite", "shuttle")


def load_split(settings, name, n_samples):
    """Return standardized training rows, normal test rows and test anomalies."""
    X, y = settings.load_dataset("oneclass", name)
    rng = np.random.default_rng(0)
    normal = rng.permutation(X[y == 0])
    anomalies = rng.permutation(X[y == 1])
    scaler = StandardScaler().fit(normal[:n_samples])
    return [
        scaler.transform(part)
        for part in (normal[:n_samples], normal[n_samples : n_samples + 1000], anomalies[:500])
    ]


def benchmark_low_rank(settings):
    """Compare low-rank with exact scores. Threshold calibration is skipped."""
    print_header("Set", "Detector", "Landmarks", "Rank correlation", "AUC, default", "AUC, exact")
    correlations = []
    auc_differences = []
    for name in LOW_RANK_SETS[: 1 if settings.quick else None]:
        train, normal, anomalies = load_split(settings, name, 700 if settings.quick else 3000)
        rows = prepare_samples(train)
        queries = np.vstack([normal, anomalies])
        truth = np.repeat([1, -1], [len(normal), len(anomalies)])
        for detector in inlier.EnhancedOneClassSVM, inlier.OneClassMPM, inlier.KernelEllipsoid:
            fits = [detector(rank=rank)._fit_scorer(rows, FULL_FIT) for rank in ("auto", None)]
            scores = [fit.scorer.score(queries) for fit in fits]
            aucs = [roc_auc(truth, fit_scores) for fit_scores in scores]
            correlations.append(float(spearmanr(*scores)[0]))
            auc_differences.append(abs(aucs[0] - aucs[1]))
            print_row(
                name,
                detector.__name__,
                fits[0].get_fitted_attributes()["rank_"] or "exact",
                correlations[-1],
                *aucs,
            )
    print_target("least rank correlation with the exact form", min(correlations), at_least=0.99)
    print_target("greatest difference in ROC AUC", max(auc_differences), at_most=0.005)


def benchmark_shuttle(settings):
    train = load_split(settings, "shuttle", 5000 if settings.quick else 45_000)[0]
    baseline_seconds = measure_time(lambda: svm.OneClassSVM(nu=0.1, cache_size=2000).fit(train))[0]
    for detector in inlier.EnhancedOneClassSVM(), inlier.ClusterSVDD():
        detector.fit(train[:4500])
        seconds = measure_time(lambda detector=detector: detector.fit(train), budget=2)[0]
        print_target(
            f"{detector} in {seconds:.2f} s, times faster than scikit-learn",
            baseline_seconds / seconds,
            at_least=5,
        )


def measure_fit_times(name, sample_sizes):
    X = make_blobs(sample_sizes[-1], 20, centers=5, random_state=0)[0]
    find(name, "detector").make().fit(X[:1100])
    return [
        measure_time(lambda n_samples=n_samples: find(name, "detector").make().fit(X[:n_samples]))[0]
        for n_samples in sample_sizes
    ]


def benchmark_scaling(settings):
    sample_sizes = (1200, 12_000) if settings.quick else (20_000, 200_000)
    print_header(
        "Detector", *(f"Seconds, {n_samples:,} x 20" for n_samples in sample_sizes), "Ratio", "Peak MB"
    )
    ratios = []
    peaks = []
    for name in list(with_role("detector"))[: 4 if settings.quick else None]:
        (small, large), peak = measure_peak_memory(measure_fit_times, name, sample_sizes)
        ratios.append(large / small)
        peaks.append(peak)
        print_row(name, small, large, ratios[-1], peak)
    print_target("greatest time for ten times the rows", max(ratios), at_most=100)
    print_target("greatest peak memory, MB", max(peaks), at_most=2000)


def benchmark_parzen(settings):
    print_header(
        "Set", "Seconds, scikit-learn", "Seconds, ours", "Ratio", "Greatest difference from brute force"
    )
    ratios = []
    for name, n_samples in ("magic_gamma", 10_000), ("shuttle", 20_000), ("mnist", 5000):
        train, queries, _ = load_split(settings, name, n_samples // 10 if settings.quick else n_samples)
        model = inlier.ParzenDensity().fit(train)
        baseline = KernelDensity(bandwidth=model.bandwidth_).fit(train)
        baseline_seconds = measure_time(
            lambda baseline=baseline, queries=queries: baseline.score_samples(queries)
        )[0]
        seconds, scores = measure_time(lambda model=model, queries=queries: model.score_samples(queries))
        # A single leaf disables the tree, whose bounds lose very small densities to rounding.
        exact = KernelDensity(bandwidth=model.bandwidth_, leaf_size=len(train), breadth_first=False).fit(
            train
        )
        ratios.append(baseline_seconds / seconds)
        print_row(
            name,
            baseline_seconds,
            seconds,
            ratios[-1],
            np.abs(scores[:100] - exact.score_samples(queries[:100])).max(),
        )
    print_target("Parzen scoring, least times faster", min(ratios), at_least=20)


def benchmark_grid_search(settings):
    train, _, anomalies = load_split(settings, "magic_gamma", 600 if settings.quick else 5000)
    steps = 3 if settings.quick else 10
    grid = {"gamma": np.geomspace(0.1, 10, steps) / train.shape[1], "nu": np.geomspace(0.01, 0.5, steps)}
    X = np.vstack([train, anomalies])
    y = np.repeat([1, -1], [len(train), len(anomalies)])
    anomaly_indices = np.flatnonzero(y == -1)
    folds = [
        (train_indices, np.append(test_indices, anomaly_indices))
        for train_indices, test_indices in KFold(5).split(train)
    ]
    baseline = GridSearchCV(svm.OneClassSVM(), grid, scoring="roc_auc", cv=folds, n_jobs=-1, refit=False)
    baseline_seconds = measure_time(lambda: baseline.fit(X, y))[0]
    print_header("Search", "Seconds", "Times faster", "Greatest difference in AUC")
    print_row("GridSearchCV, n_jobs=-1", baseline_seconds, 1, 0)
    for n_jobs in None, -1:
        search = GridSearch(inlier.OneClassSVM(), grid, n_jobs=n_jobs).fit(X, y)
        seconds = measure_time(lambda search=search: search.fit(X, y), budget=2)[0]
        max_difference = np.abs(
            search.cv_results_["mean_test_score"] - baseline.cv_results_["mean_test_score"]
        ).max()
        print_row(f"GridSearch, n_jobs={n_jobs}", seconds, baseline_seconds / seconds, max_difference)
    print_target("grid search, times faster with the same n_jobs", baseline_seconds / seconds, at_least=50)


def run(settings):
    parts = {
        "low_rank": benchmark_low_rank,
        "shuttle": benchmark_shuttle,
        "growth": benchmark_scaling,
        "parzen": benchmark_parzen,
        "grid_search": benchmark_grid_search,
    }
    settings.run_parts(parts)
