"""`inlier compile`: fill the compile cache by running each kind of work on small synthetic tables.

Run as a module, it is the second process of a first fit, and its argument is "detector" or "classifier".
"""

import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

import inlier
from inlier._core.compile_cache import find_cache_directories, get_portable_marker, select_target
from inlier._utils.typing import FloatArray
from inlier.cli.startup import import_scikit_learn
from inlier.cli.terminal import print_diagnostic, print_result


def _make_rows(row_count: int, n_features: int) -> FloatArray:
    return np.random.default_rng(0).normal(size=(row_count, n_features))


def _compile_reconstruction() -> None:
    from inlier._core.compute import compute_reconstruction_weights

    rows = _make_rows(4, 2)
    compute_reconstruction_weights(rows, rows, np.zeros((4, 2), np.intp), 1.0)


def _compile_dependence() -> None:
    from inlier._dependence import find_dependence

    find_dependence(_make_rows(100, 2))


def _compile_landmark_search() -> None:
    from inlier._core.compute import build_batched_index

    rows = _make_rows(4, 2)
    table_indices = np.zeros(4, np.intp)
    index = build_batched_index(rows[None], np.ones((1, 4)))
    index.find_quantile_neighbor(rows, table_indices, table_indices, 0.5, 0)


def _compile_score_factors() -> None:
    from inlier.detectors.auto.factors import combine_factors
    from inlier.detectors.auto.minor_modes import build_minor_modes, find_minor_modes

    combine_factors(np.ones((5, 2)), np.zeros(2, np.intp), np.ones((1, 5)), np.ones(5), 0.0, 1.0)
    rows = _make_rows(8, 2)
    weights = np.full(8, 1 / 8)
    modes = build_minor_modes(rows, np.ones(2), np.ones((8, 2)), 1.0)
    list(find_minor_modes(modes, weights, np.zeros(8, np.bool_), rows, weights))


def _compile_tree_search() -> None:
    from inlier._core.compute import find_neighbors

    rows = _make_rows(300, 2)
    find_neighbors(rows, rows, 1)


def _compile_boosting() -> None:
    from inlier._algorithms.gradient_boosting import BinnedRows, fit_boosted_trees

    rows = BinnedRows(np.zeros((4, 2), np.uint8), np.arange(4) % 2, np.ones(4))
    fit_boosted_trees(rows, rows, 0)


def _compile_search() -> None:
    wide_rows = _make_rows(6000, 256)
    low_rank_rows = wide_rows[:, :16] @ wide_rows[:16] + 0.1 * wide_rows
    for rows in wide_rows[:, :2], wide_rows, low_rank_rows:
        for metric in "euclidean", "manhattan":
            inlier.NearestNeighbors(metric=metric).fit(rows).kneighbors(rows)


def _compile_methods(role: str) -> None:
    """Fit, score and explain with each method of `role`. The shape of a table selects the algorithms."""
    for shape in (100, 48), (1500, 4):
        rows = _make_rows(*shape)
        labels = (rows[:, 0] > 1).astype(int) if role == "classifier" else None
        for method in inlier.methods.METHODS:
            if method.role == role:
                estimator = method.make().fit(rows, labels)
                estimator.predict(rows)
                estimator.predict(rows[:1])
                estimator.explain(rows[:1])


def _compile_detectors() -> None:
    _compile_methods("detector")


def _compile_classifiers() -> None:
    _compile_methods("classifier")


def _compile_monitor() -> None:
    for n_features in 4, 1:
        rows = _make_rows(500, n_features)
        inlier.Monitor().fit(rows).predict(rows)


def _compile_subjects() -> None:
    rows = _make_rows(200, 4)
    subjects = np.arange(200) % 20
    rows += 5 * rows[subjects]
    inlier.PerSubject().fit(rows, subjects).check(rows, subjects)


# A fit reaches these last, so a second process has time to compile them first.
_LATE_DETECTOR_JOBS = (
    _compile_reconstruction,
    _compile_landmark_search,
    _compile_score_factors,
    _compile_dependence,
    _compile_search,
)
_LATE_CLASSIFIER_JOBS = (_compile_tree_search, _compile_boosting, _compile_search)
# Consecutive jobs run concurrently, so they share few functions.
_JOBS = (*_LATE_DETECTOR_JOBS, _compile_detectors, _compile_monitor, _compile_classifiers, _compile_subjects)


def _run_job(job: Callable[[], None]) -> None:
    with warnings.catch_warnings(action="ignore"):
        job()


def run_compile(options: Namespace) -> None:
    """Compile what `options.model` uses, or every method."""
    directories, directory = find_cache_directories()
    if directory is None or (len(directories) > 1 and "NUMBA_CACHE_DIR" in os.environ):
        raise ValueError(f"Cannot write to {directories[0]}. Set NUMBA_CACHE_DIR to a writable directory.")
    if options.portable:
        get_portable_marker(directory).touch()
    else:
        get_portable_marker(directory).unlink(missing_ok=True)
    select_target()
    if options.model is None:
        _compile_all_methods()
    else:
        _compile_model(options.model)
    print_result(f"Wrote {directory}")


def _compile_all_methods() -> None:
    print_diagnostic("Compiling every method, which takes a minute or two.")
    with ProcessPoolExecutor(min(os.process_cpu_count() or 1, len(_JOBS)), get_context("spawn")) as pool:
        list(pool.map(_run_job, _JOBS))


def _compile_model(path: str) -> None:
    from inlier.persistence.sample_models import find_model_kind
    from inlier.persistence.table_models import load_table_model
    from inlier.tables.prediction import warm_up_model

    if find_model_kind(path) is None:
        warm_up_model(load_table_model(path))
    else:  # no synthetic recording or image suits every model
        _compile_all_methods()


if __name__ == "__main__":
    first_job, *other_jobs = _LATE_CLASSIFIER_JOBS if sys.argv[1] == "classifier" else _LATE_DETECTOR_JOBS
    first_job()  # needs no scikit-learn
    import_scikit_learn()
    for late_job in other_jobs:
        _run_job(late_job)
