"""Threshold calibration: the mean false-rejection rate on new normal rows, divided by `reject_rate`.

The parts are `iid_METHOD`, `dependent`, `sorted_rows`, `sorted_classes`, `drift`, `real`, `missing`,
`corrections` and `overhead`.
"""

import contextlib
import functools
import itertools
from unittest import mock

import joblib
import numpy as np

import inlier
from benchmarks.harness import measure_time, print_header, print_row, print_target
from inlier._data.samples import prepare_samples
from inlier._dependence import find_sample_dependence
from inlier.calibration import distribution, held_out
from inlier.methods import with_role
from tests import rejection_rates

SAMPLE_SIZES = (15, 30, 200, 5000)
FEATURE_COUNTS = (2, 10, 50)
DETECTORS = {"auto": inlier.AutoDetector, "knn": inlier.OneClassKNN, "ocsvm": inlier.OneClassSVM}


def run(settings):
    benchmark_independent(settings)
    parts = {
        "dependent": benchmark_dependent,
        "sorted_rows": benchmark_sorted_rows,
        "sorted_classes": benchmark_sorted_classes,
        "drift": benchmark_drift,
        "real": benchmark_real,
        "missing": benchmark_missing,
        "corrections": benchmark_corrections,
        "overhead": benchmark_overhead,
    }
    settings.run_parts(parts)


def create_generators(settings, default_count):
    return [
        np.random.default_rng(seed)
        for seed in range(settings.seeds or (2 if settings.quick else default_count))
    ]


def compute_reject_rate(model, rows):
    return float(np.mean(model.predict(rows) == -1))


def benchmark_independent(settings):
    methods = [
        method for method in with_role("detector").values() if settings.is_selected(f"iid_{method.name}")
    ]
    if not methods:
        return
    print_header("detector", "rows", "seeds", "least ratio", "greatest ratio", "cells outside the promise")
    failure_count = 0
    for method, n_samples in itertools.product(methods, SAMPLE_SIZES):
        seeds = settings.seeds or (5 if settings.quick else 200)
        cells = list(itertools.product(rejection_rates.SHAPES, FEATURE_COUNTS, ({}, {"scale": "standard"})))
        measure = joblib.delayed(rejection_rates.measure_rate_ratios)
        results = joblib.Parallel(-1)(
            measure(functools.partial(method.make, **scale), shape, n_samples, n_features, seeds)
            for shape, n_features, scale in cells
        )
        min_ratio = rejection_rates.get_min_ratio(method.estimator, n_samples)
        failed_cells = [
            f"{shape} x {n_features}{' scaled' if scale else ''} {np.round(result[0], 2)}"
            for (shape, n_features, scale), result in zip(cells, results, strict=True)
            if not rejection_rates.is_rate_within_bounds(*result, min_ratio)
        ]
        ratios = np.array([result[0] for result in results])
        print_row(
            method.name,
            n_samples,
            seeds,
            float(ratios.min()),
            float(ratios.max()),
            "; ".join(failed_cells) or "none",
        )
        failure_count += len(failed_cells)
    print_target("cells outside the promise", failure_count, at_most=0)


def compute_mean_ratios(draw, rngs):
    """Return the mean ratios at 1% and 5%: (n_detectors, 2). `draw(rng)` returns training and test rows."""
    samples = [draw(rng) for rng in rngs]
    return np.array(
        [
            np.mean(
                [
                    rejection_rates.compute_rate_ratios(make_detector().fit(rows), test_rows, [0.01, 0.05])
                    for rows, test_rows in samples
                ],
                axis=0,
            )
            for make_detector in DETECTORS.values()
        ]
    )


def print_ratio_table(samplers, rngs):
    print_header("1,000 x 10 training rows", *(f"{name} at 1%, 5%" for name in DETECTORS))
    results = []
    for sampler_name, draw in samplers.items():
        results.append(compute_mean_ratios(draw, rngs()))
        print_row(sampler_name, *(f"{low:.2f}, {high:.2f}" for low, high in results[-1]))
    return np.array(results)


def benchmark_dependent(settings):
    def add_test_rows(draw):
        return lambda rng: (draw(rng), rng.normal(size=(2000, 10)))

    def draw_bursts(rng):
        return rejection_rates.draw_bursts(rng, 1000, 10, 5, 0.2)

    def draw_near_duplicates(rng):
        return np.vstack([rows := rng.normal(size=(500, 10)), rows.round(2)])

    samplers = {
        "AR(1) at 0.5": lambda rng: rejection_rates.draw_autoregressive(rng, 1000, 10, 0.5),
        "AR(1) at 0.9": lambda rng: rejection_rates.draw_autoregressive(rng, 1000, 10, 0.9),
        "bursts of five": draw_bursts,
        "bursts of five, shuffled": lambda rng: rng.permutation(draw_bursts(rng)),
        "20 sittings that overlap": lambda rng: rejection_rates.draw_sessions(rng, 1000, 10, 50, 1),
        "near-copies": draw_near_duplicates,
        "near-copies, shuffled": lambda rng: rng.permutation(draw_near_duplicates(rng)),
    }
    samplers = {sampler_name: add_test_rows(draw) for sampler_name, draw in samplers.items()}
    print_target(
        "greatest ratio",
        print_ratio_table(samplers, lambda: create_generators(settings, 12)).max(),
        at_most=1.5,
    )
    for name, make_detector in DETECTORS.items():
        covered = []
        for rng in create_generators(settings, 20):
            model = make_detector().fit(rejection_rates.draw_autoregressive(rng, 1000, 10, 0.99))
            low, high = model.reject_rate_interval()
            covered.append(low <= compute_reject_rate(model, rng.normal(size=(2000, 10))) <= high)
        print_target(
            f"{name}: intervals that cover the truth on AR(1) at 0.99", np.mean(covered), at_least=0.8
        )


def benchmark_sorted_rows(settings):
    def draw_sorted_by_column(rng):
        rows, test_rows = rng.normal(size=(2, 1000, 10)) + rng.normal(size=(2, 1000, 1))
        return rows[rows[:, 0].argsort()], test_rows

    samplers = {
        "sorted by a column": draw_sorted_by_column,
        "sorted into 4 clusters": lambda rng: rejection_rates.draw_sorted_clusters(rng, 1000, 10, 4),
        "sorted into 15 clusters": lambda rng: rejection_rates.draw_sorted_clusters(rng, 1000, 10, 15),
    }
    print_target(
        "least ratio",
        print_ratio_table(samplers, lambda: create_generators(settings, 12)).min(),
        at_least=0.6,
    )


def benchmark_sorted_classes(settings):
    print_header("120 classes of 25 rows x 96, in order", *(f"{name} at 1%, 5%" for name in DETECTORS))
    results = []
    for separation in 0.5, 3:
        draw = functools.partial(
            rejection_rates.draw_sorted_classes,
            class_count=120,
            class_size=25,
            n_features=96,
            separation=separation,
        )
        results.append(compute_mean_ratios(draw, create_generators(settings, 3)))
        print_row(f"separation {separation}", *(f"{low:.2f}, {high:.2f}" for low, high in results[-1]))
    print_target("least ratio", np.min(results), at_least=0.6)
    print_target("greatest ratio", np.max(results), at_most=1.5)


def benchmark_drift(settings):
    """Fit the first half of each set's normal rows and predict the second, in file order and shuffled."""
    print_header("set", "order", "rejected at 5%", "drift in rows", "rejected there", "rejected before")
    for name in settings.list_datasets("oneclass")[:: 5 if settings.quick else 1]:
        X, labels = settings.load_dataset("oneclass", name)
        rows = X[labels == 0][:6000]
        for order, ordered in ("file", rows), ("shuffled", np.random.default_rng(0).permutation(rows)):
            first, second = np.array_split(ordered, 2)
            model = inlier.AutoDetector().fit(first)
            scores = model.score_samples(second)
            is_rejected = scores < model.offset_
            cells = ["none", "", ""]
            if drift_result := model.find_drift(scores):
                earlier_rejections = is_rejected[: drift_result.start]
                cells = [
                    f"{drift_result.start + 1} to {drift_result.stop} of {len(second)}",
                    f"{drift_result.rejected_fraction:.1%}",
                    f"{earlier_rejections.mean():.1%}" if len(earlier_rejections) else "",
                ]
            print_row(name, order, f"{is_rejected.mean():.1%}", *cells)


def benchmark_real(settings):
    plant = settings.load_frame("series", "tep")
    sensors = plant.filter(regex="^xm")
    is_training = plant["run"] == "train"
    later = sensors[~is_training & (plant["anomaly"] == 0)]
    for name, make_detector in DETECTORS.items():
        model = make_detector(reject_rate=0.01, **{} if name == "auto" else {"scale": "standard"})
        rate = compute_reject_rate(model.fit(sensors[is_training]), later)
        print_target(f"{name}: Tennessee Eastman, share rejected at 1%", rate, at_most=0.04)
    print_header("5-NN at 5%, on the first half of the normal rows", "in file order", "shuffled")
    for name in "cardio", "fault", "musk":
        X, labels = settings.load_dataset("oneclass", name)
        orders = X[labels == 0], np.random.default_rng(0).permutation(X[labels == 0])
        halves = (np.array_split(rows, 2) for rows in orders)
        print_row(
            name,
            *(
                compute_reject_rate(inlier.OneClassKNN(scale="standard").fit(first), second)
                for first, second in halves
            ),
        )


def benchmark_missing(settings):
    """Rows for which `lacks_values` is True are always rejected, so they are excluded."""
    fractions = (0, 0.3, 0.6)
    results = []
    print_header(
        "detector", "missing in training", *(f"{fraction:.0%} missing later" for fraction in fractions)
    )
    for name, train_fraction in itertools.product(("auto", "knn", "llr"), fractions):
        ratios = []
        for rng in create_generators(settings, 6):
            rows = rng.normal(size=(1500, 10)) + rng.normal(size=(1500, 2)) @ rng.normal(size=(2, 10))
            model = with_role("detector")[name].make(**{} if name == "auto" else {"metric": "nan_euclidean"})
            model.fit(rejection_rates.mask_values(rng, rows[:500], train_fraction))
            batches = (rejection_rates.mask_values(rng, rows[500:], fraction) for fraction in fractions)
            ratios.append(
                [
                    compute_reject_rate(model, test_rows[~model.lacks_values(test_rows)]) / 0.05
                    for test_rows in batches
                ]
            )
        results.append(np.mean(ratios, axis=0))
        print_row(name, f"{train_fraction:.0%}", *(f"{ratio:.2f}" for ratio in results[-1]))
    print_target("greatest ratio", np.max(results), at_most=1.5)


def benchmark_corrections(settings):
    """Disable each of the threshold's corrections in turn."""
    patches = {
        "nothing": contextlib.nullcontext(),
        "the bend between scores": mock.patch.object(distribution, "_INTERPOLATION_CURVATURE", 1e-3),
        "the small-sample correction": mock.patch.object(inlier.OneClassKNN, "_small_sample_correction", 0),
        "the interval's allowance": mock.patch.object(distribution, "_EFFECTIVE_SIZE_FRACTION", 1),
        "recurring rows": mock.patch.object(held_out, "_RECURRING_WEIGHT_RATIO", np.inf),
    }
    make_detector = functools.partial(inlier.OneClassKNN, scale="standard")
    seeds = len(create_generators(settings, 30))
    print_header(
        "left out",
        "15 rows at 5%",
        "15 rows at 10%",
        "90% intervals that cover",
        "outliers found beside an idle state",
    )
    for name, patch in patches.items():
        with patch:
            ratios = []
            covered = []
            for shape, n_features in itertools.product(rejection_rates.SHAPES, FEATURE_COUNTS):
                for model, test_rows in rejection_rates.generate_fits(
                    make_detector, shape, 15, n_features, seeds
                ):
                    ratios.append(rejection_rates.compute_rate_ratios(model, test_rows, [0.05, 0.1]))
                    low, high = model.with_reject_rate(0.1).reject_rate_interval()
                    covered.append(low <= 0.1 * ratios[-1][1] <= high)
            rows = rejection_rates.draw_rows("gaussian", 400, 2, 0)
            idle_model = make_detector().fit(np.vstack([rows[:200], np.full((90, 2), 12.0)]))
            outlier_recall = compute_reject_rate(
                idle_model, 5 * rows[200:] / np.linalg.norm(rows[200:], axis=1, keepdims=True)
            )
        print_row(
            name, *(f"{value:.2f}" for value in (*np.mean(ratios, axis=0), np.mean(covered), outlier_recall))
        )


def benchmark_overhead(settings):
    """Measure the time that dependence detection adds to a fit on independent rows."""
    print_header("rows", "search, ms", *(f"{name}: fit with it over fit without" for name in DETECTORS))
    max_ratio = 0.0
    for n_samples, n_features in (
        (30, 10),
        (200, 10),
        (1000, 10),
        (1000, 50),
        (10_000, 10),
        (5000 if settings.quick else 100_000, 10),
    ):
        X = rejection_rates.draw_rows("gaussian", n_samples, n_features, 0)
        detection_seconds = measure_time(
            functools.partial(find_sample_dependence, prepare_samples(X)), max_runs=30
        )[0]
        fit_times = [
            measure_time(functools.partial(make_detector().fit, X), max_runs=30)[0]
            for make_detector in DETECTORS.values()
        ]
        ratios = [fit_seconds / (fit_seconds - detection_seconds) for fit_seconds in fit_times]
        print_row(f"{n_samples:,} x {n_features}", 1000 * detection_seconds, *ratios)
        max_ratio = max(max_ratio, *ratios)
    print_target("greatest ratio", max_ratio, at_most=1.25)
