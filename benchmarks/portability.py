"""The same workloads with the host's widest SIMD registers and with AVX2 only (x86 only)."""

import os
from functools import partial
from unittest import mock

import numpy as np

import inlier
from benchmarks.harness import measure_peak_memory, measure_time, print_header, print_row, print_target
from benchmarks.kernels import make_scaled_blobs

AVX2_ONLY = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+bmi,+bmi2,+sse4.2,+popcnt,+f16c,-avx512f",
}
WORKLOADS = {
    "one-class SVM, 20 features": (20, "OneClassSVM", {}),
    "one-class SVM, 100 features": (100, "OneClassSVM", {}),
    "one-class SVM, narrow kernel": (20, "OneClassSVM", {"gamma": 0.5}),
    "kNN, 3 features": (3, "OneClassKNN", {}),
    "kNN, 100 features": (100, "OneClassKNN", {}),
    "kNN, Manhattan": (20, "OneClassKNN", {"metric": "manhattan"}),
    "AutoDetector": (20, "AutoDetector", {}),
}


def fit_and_score(name, parameters, rows):
    return getattr(inlier, name)(**parameters).fit(rows[2000:]).score_samples(rows[:2000])


def time_workloads(n_samples):
    results = []
    for n_features, name, parameters in WORKLOADS.values():
        work = partial(fit_and_score, name, parameters, make_scaled_blobs(n_samples + 2000, n_features))
        work()
        results.append(measure_time(work))
    return results


def run(settings):
    n_samples = 3000 if settings.quick else 20_000
    native = measure_peak_memory(time_workloads, n_samples)[0]
    with mock.patch.dict(os.environ, AVX2_ONLY):
        avx2 = measure_peak_memory(time_workloads, n_samples)[0]
    print_header("fit and score", "ms", "ms, AVX2", "share of the speed", "largest difference")
    results = []
    for name, (seconds, scores), (avx2_seconds, avx2_scores) in zip(WORKLOADS, native, avx2, strict=True):
        results.append((seconds / avx2_seconds, float(np.abs(scores - avx2_scores).max())))
        print_row(name, 1000 * seconds, 1000 * avx2_seconds, *results[-1])
    print_target(
        "least share of the speed", min(relative_speed for relative_speed, _ in results), at_least=1 / 3
    )
    print_target("largest difference in score", max(difference for _, difference in results), at_most=1e-5)
