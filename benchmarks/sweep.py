"""Every estimator's fit, score, explanation, save and load, over sizes, shapes, input types and settings.

Each cell is inlier's time in milliseconds and, after the slash, the speedup over the counterpart.
One factor at a time is varied from 3,000 clustered float64 rows of 30 features.
"""

import functools
import itertools
import os
import tempfile
import warnings
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from scipy import sparse

import inlier
from benchmarks.arithmetic import estimate_naive_seconds
from benchmarks.counterparts import make_counterpart
from benchmarks.harness import compute_geometric_mean, measure_time, print_header, print_row, print_target
from inlier._algorithms.neighbor_index import METRIC_NAMES
from inlier.methods import METHODS

ESTIMATORS = ["NearestNeighbors", *(method.estimator for method in METHODS)]
N_QUERIES = 1000
STEPS = ("fit + score", "score", "one row", "explain 100", "save + load")
# On 300,000 rows the other counterparts take many minutes.
SCALABLE_COUNTERPARTS = ("NearestNeighbors", "KNNClassifier", "LLRKNNClassifier")


@functools.lru_cache(1)
def make_rows(distribution, n_samples, n_features):
    rng = np.random.default_rng(2027)
    size = (n_samples + N_QUERIES, n_features)
    if distribution == "uniform":
        rows = rng.random(size)
    elif distribution == "heavy-tailed":
        rows = rng.standard_t(2, size)
    else:
        rows = rng.normal(size=size)
        rows += rng.normal(scale=3, size=(12, n_features))[rng.integers(12, size=size[0])]
    if distribution == "repeated":
        rows = rows[np.minimum(rng.geometric(30 / n_samples, size[0]), n_samples - 1)]
    signal = rows[:, :2].sum(axis=1) + rows[:, 0].std() * rng.normal(scale=0.2, size=size[0])
    return rows, (signal[:n_samples] > np.quantile(signal[:n_samples], 0.85)).astype(int)


def convert_input(rows, input_type):
    if input_type == "sparse":
        return sparse.csr_matrix(np.where(np.abs(rows) > 5, rows, 0))
    return (
        pd.DataFrame(rows).add_prefix("f") if input_type == "frame" else rows.astype(input_type, copy=False)
    )


def iter_cases(settings):
    """Yield (n_samples, n_features, distribution, input type, parameters). "largest" must be requested."""
    quick = settings.quick
    if "largest" in settings.only:
        yield 300_000, 500, "clustered", "float64", {}
        return
    for n_samples, n_features in itertools.product(
        (30, 3000) if quick else (30, 3000, 300_000), (2, 30, 500)
    ):
        yield (
            n_samples // 10 if n_samples * n_features > 1e8 else n_samples,
            n_features,
            "clustered",
            "float64",
            {},
        )
    for distribution in "uniform", "heavy-tailed", "repeated":
        yield 3000, 30, distribution, "float64", {}
    for input_type in "float32", "frame", "sparse":
        yield 3000, 30, "clustered", input_type, {}
    options = {"metric": METRIC_NAMES[1:], "kernel": ("laplacian", "poly", "linear"), "n_neighbors": (1, 200)}
    for name, values in options.items():
        for value in values:
            yield 3000, 30, "clustered", "float64", {name: value}


def time_steps(model, rows, labels, queries, save, load):
    """Return the seconds for each of STEPS, with NaN for a step that `model` does not support."""
    if hasattr(model, "fit_resample"):
        return [measure_time(lambda: model.fit_resample(rows, labels), 0.2)[0], *[np.nan] * 4]
    method_name = next(name for name in ("score_samples", "predict", "kneighbors") if hasattr(model, name))
    total_seconds = measure_time(lambda: getattr(model.fit(rows, labels), method_name)(queries), 0.2, 4)[0]
    score_seconds = [
        measure_time(functools.partial(getattr(model, method_name), batch), 0.05, 20)[0]
        for batch in (queries, queries[:1])
    ]
    explain_seconds = (
        measure_time(lambda: model.explain(queries[:100]), 0.05)[0] if hasattr(model, "explain") else np.nan
    )
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model")
        return [
            total_seconds,
            *score_seconds,
            explain_seconds,
            measure_time(lambda: (save(model, path), load(path)), 0.05)[0],
        ]


def dump_to_disk(model, path):
    with path.open("wb") as file:
        joblib.dump(model, file)
        file.flush()
        os.fsync(file.fileno())  # as inlier.save does


def time_counterpart(name, parameters, dense_rows, X, labels, queries):
    if (len(dense_rows) > 3000 and name not in SCALABLE_COUNTERPARTS) or (
        name == "Ellipsoid" and dense_rows.shape[1] > 100
    ):
        return [np.nan] * len(STEPS)
    if name == "HartCondensing" and len(dense_rows) > 30:  # 10 s per case; covered by the classifier suite
        return [np.nan] * len(STEPS)
    try:
        with warnings.catch_warnings(action="ignore"):
            labels = labels if name.endswith(("Classifier", "Editing", "Condensing")) else None
            return time_steps(
                make_counterpart(name, parameters, dense_rows), X, labels, queries, dump_to_disk, joblib.load
            )
    except TypeError, ValueError:  # the counterpart does not support this input
        return [np.nan] * len(STEPS)


def run(settings):
    names = [name for name in ESTIMATORS if settings.is_selected(name)]
    rows, labels = make_rows("heavy-tailed", 1500, 5)
    for name in names:  # compile
        time_steps(getattr(inlier, name)(), rows[:1500], labels, 1e3 * rows[1500:], inlier.save, inlier.load)
    print_header("estimator", "input", *STEPS)
    ratios = {}
    unmatched = []
    for n_samples, n_features, distribution, input_type, options in iter_cases(settings):
        rows, labels = make_rows(distribution, n_samples, n_features)
        X = convert_input(rows[:n_samples], input_type)
        queries = convert_input(rows[n_samples:], input_type)
        case = " ".join(
            [
                f"{n_samples} x {n_features}",
                distribution,
                input_type,
                *(f"{key}={value}" for key, value in options.items()),
            ]
        )
        for name in names:
            model = getattr(inlier, name)()
            if options.keys() <= model.get_params().keys():
                try:
                    step_seconds = time_steps(
                        model.set_params(**options), X, labels, queries, inlier.save, inlier.load
                    )
                except ValueError as error:
                    print_row(name, case, f"refused: {error}")
                    continue
                speedups = ratios[name, case] = np.divide(
                    time_counterpart(name, options, rows[:n_samples], X, labels, queries), step_seconds
                )
                if n_samples > 3000 and np.isnan(speedups[0]):
                    unmatched.append(
                        (
                            name,
                            case,
                            step_seconds[0],
                            estimate_naive_seconds(model, n_samples, n_features, N_QUERIES),
                        )
                    )
                print_row(
                    name,
                    case,
                    *(
                        f"{1000 * ms:.3g} / {ratio:.2g}".replace("nan", "-")
                        for ms, ratio in zip(step_seconds, speedups, strict=True)
                    ),
                )
    print_header(
        "estimator, with no counterpart timed", "input", "fit + score, s", "its arithmetic, s", "ratio"
    )
    for name, case, seconds, naive_seconds in unmatched:
        print_row(name, case, seconds, naive_seconds, naive_seconds / seconds)
    print_summary(names, ratios)


def print_summary(names, ratios):
    compared = [0, 1, 2, 4]
    print_header("estimator", *(f"{STEPS[step]}: mean, least" for step in compared))
    for name in names:
        columns = np.array(
            [speedups for (estimator_name, _), speedups in ratios.items() if estimator_name == name]
        ).T[compared]
        valid = [column[~np.isnan(column)] for column in columns]
        print_row(
            name,
            *(
                f"{compute_geometric_mean(part):.3g}, {part.min():.2g}" if len(part) else "-"
                for part in valid
            ),
        )
    table = np.array(list(ratios.values()))
    for step in compared:
        valid = table[~np.isnan(table[:, step]), step]
        if len(valid):
            print_target(
                f"{STEPS[step]}: cases of {len(valid)} slower than the counterpart",
                np.sum(valid < 1),
                at_most=0,
            )
    if (~np.isnan(table[:, 2])).any():
        print_target("one row, mean", compute_geometric_mean(table[~np.isnan(table[:, 2]), 2]), at_least=5)
