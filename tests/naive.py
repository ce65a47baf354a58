"""Naive reference implementations of the optimized routines, and ill-conditioned test data."""

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import nan_euclidean_distances


def compute_kernel(name, A, B, gamma=1.0, degree=3, coef0=0.0):
    if name == "rbf":
        return np.exp(-gamma * cdist(A, B, "sqeuclidean"))
    if name == "laplacian":
        return np.exp(-gamma * cdist(A, B, "cityblock"))
    return A @ B.T if name == "linear" else (gamma * A @ B.T + coef0) ** degree


def compute_distances(metric, A, B):
    if metric == "nan_euclidean":
        return np.nan_to_num(nan_euclidean_distances(A, B), nan=np.inf)
    return cdist(A, B, {"manhattan": "cityblock"}.get(metric, metric))


def solve_reconstruction(query, neighbors, ridge):
    differences = neighbors - query
    gram = differences @ differences.T
    gram += ridge * np.trace(gram) * np.eye(len(gram))
    weights = np.linalg.solve(gram, np.ones(len(gram)))
    weights /= weights.sum()
    return weights, np.sqrt(weights @ gram @ weights)


def make_stress_rows(distribution, n_samples, n_features, seed=0):
    """Return rows from a distribution that stresses float32 precision or the k-d tree."""
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(n_samples, n_features))
    return {
        "gaussian": lambda: rows,
        "offset": lambda: rows + 1e9,
        "repeated": lambda: rows[rng.integers(max(n_samples // 30, 1), size=n_samples)],
        "discrete": lambda: np.round(rows),
        "badly scaled": lambda: rows * np.logspace(-8, 8, n_features),
        "cauchy": lambda: rng.standard_cauchy((n_samples, n_features)),
        "far clusters": lambda: rows + 1e7 * rng.integers(3, size=(n_samples, 1)),
        "many scales": lambda: rows * 10.0 ** rng.integers(-60, 60, size=(n_samples, 1)),
        "sorted": lambda: np.sort(rows, axis=0),
    }[distribution]()


STRESS_DISTRIBUTIONS = (
    "gaussian",
    "offset",
    "repeated",
    "discrete",
    "badly scaled",
    "cauchy",
    "far clusters",
    "many scales",
    "sorted",
)
