"""Naive reference implementations of the neighbor classifiers, and small synthetic data sets."""

import numpy as np
from scipy.spatial.distance import cdist


def make_blobs(sizes, n_features, seed=0, gap=1.5):
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    centers = np.random.default_rng(99).normal(size=(len(sizes), n_features))
    centers *= gap / np.linalg.norm(centers[0] - centers[1])
    return centers[y] + rng.normal(size=(len(y), n_features)), y


def make_lattice(n_samples, n_features=2, classes=3, seed=0):
    """Return rows of small integers, with many ties, duplicates and conflicting labels."""
    rng = np.random.default_rng(seed)
    return rng.integers(5, size=(n_samples, n_features)).astype(float), rng.integers(classes, size=n_samples)


def compute_vote(distances, y, k, sample_weight=None, by_distance=False):
    """Return the vote fractions and the predicted class of one query."""
    sample_weight = np.ones(len(y)) if sample_weight is None else sample_weight
    is_voter = distances <= np.sort(distances)[k - 1] * (1 + 1e-9)
    if by_distance:
        sample_weight = sample_weight * (distances == 0 if distances.min() == 0 else 1 / distances)
    totals = np.bincount(y, sample_weight * is_voter)
    tied = np.flatnonzero(np.isclose(totals, totals.max(), rtol=1e-12))
    return totals / totals.sum(), min(tied, key=lambda label: (distances[y == label].min(), label))


def predict_knn(X, y, queries, k, **settings):
    fractions, labels = zip(
        *(compute_vote(row_distances, y, k, **settings) for row_distances in cdist(queries, X)), strict=True
    )
    return np.array(fractions), np.array(labels)


def predict_leave_one_out(X, y, k, **settings):
    distances = cdist(X, X)
    np.fill_diagonal(distances, 1e9)
    fractions, labels = zip(
        *(compute_vote(row_distances, y, k, **settings) for row_distances in distances), strict=True
    )
    return np.array(fractions), np.array(labels)


def compute_llrknn(X, y, queries, k, ridge):
    """Return each class's residual and total weight, from the KKT system of the constrained least squares."""
    low = X.min(axis=0)
    span = np.ptp(X, axis=0)
    X = (X - low) / span
    queries = (queries - low) / span
    residuals = np.full((len(queries), y.max() + 1), np.inf)
    totals = np.zeros((len(queries), y.max() + 1))
    for row, query in enumerate(queries):
        neighbors = np.argsort(np.linalg.norm(X - query, axis=1))[:k]
        penalty = ridge * ((X[neighbors] - query) ** 2).sum()
        system = np.ones((k + 1, k + 1))
        system[:k, :k] = X[neighbors] @ X[neighbors].T + penalty * np.eye(k)
        system[k, k] = 0
        weights = np.linalg.solve(system, np.append(X[neighbors] @ query, 1))[:k]
        for label in set(y[neighbors]):
            class_weights = weights * (y[neighbors] == label)
            residuals[row, label] = np.linalg.norm(query - class_weights @ X[neighbors])
            totals[row, label] = class_weights.sum()
    return residuals, totals
