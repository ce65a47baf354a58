"""The one-class SVM and SVDD against scikit-learn's OneClassSVM.

The parts are `grid`, `small`, `latency`, `million` and `wide`. The grid takes 20 minutes; select one set with
`--only shuttle`, `magic_gamma`, `"blobs x 20"` or `"blobs x 100"`.
"""

import itertools
from functools import partial

import numpy as np
from sklearn import svm
from sklearn.datasets import make_blobs
from sklearn.preprocessing import scale

import inlier
from benchmarks.arithmetic import estimate_naive_seconds
from benchmarks.harness import (
    compute_geometric_mean,
    measure_min_times,
    measure_peak_memory,
    measure_time,
    print_header,
    print_row,
    print_target,
)
from benchmarks.sweep import make_rows

DATASETS = ("shuttle", "magic_gamma", "blobs x 20", "blobs x 100")
NUS = (0.01, 0.1, 0.5)
GAMMA_FACTORS = (0.1, 1, 10)


def make_scaled_blobs(n_samples, n_features):
    return scale(make_blobs(n_samples, n_features, centers=8, cluster_std=3, random_state=0)[0], copy=False)


def fit_estimator(estimator, rows, **parameters):
    return estimator(**parameters).fit(rows)


def iter_grid_datasets(settings):
    for name in DATASETS[:2]:
        features, labels = settings.load_dataset("oneclass", name)
        yield name, scale(features[labels == 0])
    for n_features in 20, 100:
        yield f"blobs x {n_features}", make_scaled_blobs(20_000, n_features)


def benchmark_grid(settings):
    print_header(
        "set", "nu", "gamma x", "peer s", "SVM fit", "SVDD fit", "scoring", "calibrated / own", "difference"
    )
    cases = []
    datasets = [
        (name, rows) for name, rows in iter_grid_datasets(settings) if settings.is_selected(f"grid {name}")
    ]
    for (name, rows), nu, factor in itertools.product(datasets, NUS, GAMMA_FACTORS):
        rows = rows[: 2000 if settings.quick else None]
        parameters = {"nu": nu, "gamma": factor / rows.shape[1]}
        queries = rows[-10_000:] * 1.01
        baseline_seconds, baseline = measure_time(
            partial(fit_estimator, svm.OneClassSVM, rows, cache_size=2000, **parameters)
        )
        baseline_scoring, expected = measure_time(partial(baseline.score_samples, queries))
        times = [
            measure_time(partial(fit_estimator, estimator, rows, reject_rate=rate, **parameters), budget=1.0)
            for estimator, rate in (
                (inlier.OneClassSVM, None),
                (inlier.SVDD, None),
                (inlier.OneClassSVM, 0.05),
            )
        ]
        (svm_seconds, model), (svdd_seconds, _), (calibrated, _) = times
        scoring, scores = measure_time(partial(model.score_samples, queries))
        difference = float(np.abs(scores - expected / (nu * len(rows))).max())
        cases.append(
            (
                baseline_seconds,
                baseline_seconds / svm_seconds,
                baseline_seconds / svdd_seconds,
                baseline_scoring / scoring,
                calibrated / svm_seconds,
                difference,
            )
        )
        print_row(name, nu, factor, *cases[-1])
    _, svm_speedups, svdd_speedups, scoring_speedups, calibration_overheads, differences = np.array(cases).T
    for name, ratios in ("one-class SVM", svm_speedups), ("SVDD", svdd_speedups):
        print_target(f"{name} fit, mean", compute_geometric_mean(ratios), at_least=120)
        print_target(f"{name} fit, least", ratios.min(), at_least=20)
    print_target("scoring, mean", compute_geometric_mean(scoring_speedups), at_least=50)
    print_target("scoring, least", scoring_speedups.min(), at_least=10)
    print_target("calibrated over own-boundary fit, greatest", calibration_overheads.max(), at_most=2)
    print_target("difference from the peer at its default tolerance", differences.max(), at_most=2e-5)


def benchmark_small(settings):
    print_header("set", "rows", "fit, mean", "fit, least")
    ratios = []
    for (name, rows), n_samples in itertools.product(iter_grid_datasets(settings), (200, 600, 2000)):
        rows = rows[np.random.default_rng(0).permutation(len(rows))[:n_samples]]
        for nu, factor in itertools.product(NUS, GAMMA_FACTORS):
            parameters = {"nu": nu, "gamma": factor / rows.shape[1]}
            baseline = measure_time(
                partial(fit_estimator, svm.OneClassSVM, rows, cache_size=2000, **parameters), 0.1, 15
            )[0]
            ratios.append(
                baseline
                / measure_time(
                    partial(fit_estimator, inlier.OneClassSVM, rows, reject_rate=None, **parameters), 0.1, 15
                )[0]
            )
        print_row(name, n_samples, compute_geometric_mean(ratios[-9:]), min(ratios[-9:]))
    print_target("fit on 200 to 2,000 rows, mean", compute_geometric_mean(ratios), at_least=2)


def benchmark_latency(settings):
    print_header("set", "support vectors", "one row, µs", "times faster")
    ratios = []
    for name, rows in iter_grid_datasets(settings):
        rows = np.random.default_rng(0).permutation(rows)[:3000]
        models = [
            fit_estimator(estimator, rows, nu=0.1) for estimator in (inlier.OneClassSVM, svm.OneClassSVM)
        ]
        seconds, baseline_seconds = measure_min_times(
            *(partial(model.score_samples, rows[:1]) for model in models)
        )
        ratios.append(baseline_seconds / seconds)
        print_row(name, len(models[0].support_), 1e6 * seconds, ratios[-1])
    print_target("one row, least", min(ratios), at_least=6)


def time_blobs_fit(use_inlier, n_samples):
    rows = make_scaled_blobs(n_samples, 20)
    model = inlier.OneClassSVM(nu=0.05) if use_inlier else svm.OneClassSVM(nu=0.05, cache_size=2000)
    model.fit(rows[:2000])
    return measure_time(partial(model.fit, rows), max_runs=1)[0]


def benchmark_million(settings):
    n_samples = 20_000 if settings.quick else 1_000_000
    print_header("one-class SVM, nu = 0.05", "rows", "seconds", "peak MB")
    result = measure_peak_memory(time_blobs_fit, True, n_samples)
    baseline = measure_peak_memory(time_blobs_fit, False, n_samples // 10)
    print_row("inlier", n_samples, *result)
    print_row("scikit-learn", n_samples // 10, *baseline)
    print_target("the peer's time on a tenth of the rows, over ours", baseline[0] / result[0], at_least=1)
    print_target("peak MB", result[1], at_most=1500)


def benchmark_wide(settings):
    n_samples = 10_000 if settings.quick else 300_000
    n_features = 500
    rows = make_rows("clustered", n_samples, n_features)[0]
    model = inlier.OneClassSVM()
    seconds = measure_time(lambda: model.fit(rows[:n_samples]).score_samples(rows[n_samples:]), max_runs=1)[0]
    naive_seconds = estimate_naive_seconds(model, n_samples, n_features, len(rows) - n_samples)
    print_header("calibrated one-class SVM", "fit + score, s", "its arithmetic, s")
    print_row(f"{n_samples} x {n_features}", seconds, naive_seconds)
    print_target("its arithmetic over our time", naive_seconds / seconds, at_least=2)


def run(settings):
    heavy_tailed = np.random.default_rng(0).standard_cauchy((3000, 5))
    for gamma in 1e-9, 0.1:  # compile for both precisions
        inlier.OneClassSVM(gamma=gamma).fit(heavy_tailed).predict(heavy_tailed)
    inlier.OneClassSVM(nu=0.5).fit(make_scaled_blobs(10_000, 20))  # compile for many support vectors
    if any(settings.is_selected(f"grid {name}") for name in DATASETS):
        benchmark_grid(settings)
    settings.run_parts(
        {
            "small": benchmark_small,
            "latency": benchmark_latency,
            "million": benchmark_million,
            "wide": benchmark_wide,
        }
    )
