"""Estimated time of a naive fit and score, if it ran at this machine's matrix multiplication throughput."""

import functools

import numpy as np

from benchmarks.harness import measure_time


@functools.cache
def measure_throughput():
    matrix = np.random.default_rng(0).random((2000, 2000), np.float32)
    other = matrix.copy()
    return len(matrix) ** 3 / measure_time(lambda: matrix @ other)[0]


def _count_operations_per_row(model, n_samples, n_features):
    """Return the multiply-add count of the manual's complexity table, for the sizes of the fitted `model`."""
    name = type(model).__name__
    rank = getattr(model, "rank_", None) or n_samples
    if name == "KernelEllipsoid":
        rank = model.rank_ or len(model.support_)
    if name in ("OneClassMPM", "KernelEllipsoid"):
        return rank * (rank + n_features)
    if name in ("OneClassSVM", "SVDD", "ClusterSVDD", "EnhancedOneClassSVM"):
        return len(model.support_) * n_features + (
            rank * (rank + n_features) if hasattr(model, "rank_") else 0
        )
    if name in ("Ellipsoid", "ClusterEllipsoids", "MixtureDensity"):
        return getattr(model, "n_clusters_", getattr(model, "n_components_", 1)) * n_features**2
    if name == "ParzenDensity":
        return (model.sample_size_ or n_samples) * n_features
    return n_samples * n_features  # all pairwise distances


def estimate_naive_seconds(model, n_samples, n_features, n_queries):
    return (
        (n_samples + n_queries)
        * _count_operations_per_row(model, n_samples, n_features)
        / measure_throughput()
    )
