"""Two threads against one, for large fits and scores. Run it on two idle physical cores.

Select estimators by name: `--only OneClassSVM,AutoDetector`.
"""

from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

import inlier
from benchmarks.harness import measure_time, print_header, print_row, print_target
from benchmarks.sweep import make_rows

QUERY_COUNT = 20_000
ROUND_COUNT = 4
# (estimator, n_samples, n_features)
CASES = [
    ("NearestNeighbors", 400_000, 4),
    ("NearestNeighbors", 60_000, 100),
    ("OneClassKNN", 100_000, 30),
    ("OneClassSVM", 300_000, 30),
    ("OneClassSVM", 30_000, 500),
    ("SVDD", 300_000, 30),
    ("ParzenDensity", 25_000, 30),
    ("AutoDetector", 100_000, 30),
]


def fit_and_prepare(model, rows, queries):
    """Fit `model` and return its scoring method. One query includes any lazily built index in the fit."""
    model.fit(rows)
    score = model.kneighbors if isinstance(model, inlier.NearestNeighbors) else model.score_samples
    score(queries[:1])
    return score


def measure_steps(name, rows, queries, thread_count):
    """Return the seconds of a fit and of scoring `queries`."""
    model = getattr(inlier, name)(n_jobs=thread_count)
    with threadpool_limits(thread_count, "blas"):
        fit_seconds, score = measure_time(partial(fit_and_prepare, model, rows, queries), max_runs=1)
        return fit_seconds, measure_time(partial(score, queries), max_runs=1)[0]


def run(settings):
    print_header("estimator", "shape", "fit, s", "speedup", "score, s", "speedup")
    divisor = 20 if settings.quick else 1
    speedups = []
    for name, n_samples, n_features in (case for case in CASES if settings.is_selected(case[0])):
        values = make_rows("clustered", (n_samples + QUERY_COUNT) // divisor, n_features)[0]
        rows = values[: n_samples // divisor]
        queries = values[len(rows) :][: QUERY_COUNT // divisor]
        # The thread counts alternate, so that a change in the machine's load affects both. The minimum also
        # excludes compilation.
        rounds = [[measure_steps(name, rows, queries, count) for count in (2, 1)] for _ in range(ROUND_COUNT)]
        two_threads, one_thread = np.min(rounds, axis=0)
        fit_speedup, score_speedup = (one / two for one, two in zip(one_thread, two_threads, strict=True))
        speedups.append((fit_speedup, score_speedup))
        print_row(
            name, f"{len(rows)} x {n_features}", one_thread[0], fit_speedup, one_thread[1], score_speedup
        )
    print()
    for step, step_speedups in zip(("fit", "score"), zip(*speedups, strict=True), strict=False):
        print_target(f"two threads over one, {step}, least", min(step_speedups), at_least=1.8)
