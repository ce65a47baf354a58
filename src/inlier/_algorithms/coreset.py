"""Greedy k-center (farthest-point) selection of a subset that covers all rows."""

from collections.abc import Callable

import numpy as np

from inlier._utils.typing import Array, IndexArray

# Distances are computed in a random projection of this dimension, as in PatchCore.
_PROJECTED_FEATURES = 128
_CANDIDATE_COUNT = 1024
_MAX_CENTERS_PER_ROUND = 256
_ROW_BATCH_SIZE = 4096


def select_coreset(
    rows: Array, size: int, progress: Callable[[int, int], None] = lambda completed, total: None
) -> IndexArray:
    """Return the sorted indices of at most `size` of `rows` (n_rows, n_features), of any float dtype.

    Each round runs farthest-point selection among the rows farthest from the centers so far. All rows are
    then compared with the new centers in a matrix product, which is far faster than one center at a time.
    """
    if len(rows) <= size:
        return np.arange(len(rows))
    points = _project_rows(rows)
    squared_norms = np.einsum("ij,ij->i", points, points)
    squared_distances = np.full(len(points), np.inf, np.float32)  # -inf marks a center
    centers = np.array([squared_norms.argmax()])
    center_count = 1
    while True:
        squared_distances[centers] = -np.inf
        if center_count == size:
            return np.flatnonzero(squared_distances == -np.inf)
        for start in range(0, len(points), _ROW_BATCH_SIZE):
            batch = slice(start, start + _ROW_BATCH_SIZE)
            products = (-2 * points[centers]) @ points[batch].T
            products += squared_norms[centers, None]
            nearest = products.min(axis=0) + squared_norms[batch]
            np.minimum(squared_distances[batch], nearest, out=squared_distances[batch])
        candidate_count = min(_CANDIDATE_COUNT, len(points) - center_count)
        candidates = np.argpartition(squared_distances, -candidate_count)[-candidate_count:]
        # Early centers change many distances, so the rounds grow with the center count.
        new_count = min(_MAX_CENTERS_PER_ROUND, center_count, size - center_count)
        centers = candidates[_select_farthest(points[candidates], squared_distances[candidates], new_count)]
        center_count += new_count
        progress(center_count, size)


def _project_rows(rows: Array) -> Array:
    """Return the centered rows in float32, with at most `_PROJECTED_FEATURES` orthonormal coordinates."""
    n_features = rows.shape[1]
    gaussian = np.random.default_rng(0).normal(size=(n_features, min(n_features, _PROJECTED_FEATURES)))
    basis = np.linalg.qr(gaussian)[0].astype(np.float32)
    mean = rows.mean(axis=0, dtype=np.float64)
    batches = (rows[start : start + _ROW_BATCH_SIZE] for start in range(0, len(rows), _ROW_BATCH_SIZE))
    return np.concatenate([(batch - mean).astype(np.float32) @ basis for batch in batches])


def _select_farthest(points: Array, squared_distances: Array, count: int) -> IndexArray:
    """Select `count` of `points` greedily. `squared_distances` (n_points,) to earlier centers is modified."""
    products = points @ points.T
    pair_distances = products.diagonal()[:, None] + products.diagonal() - 2 * products
    indices = np.empty(count, np.intp)
    for step in range(count):
        indices[step] = index = squared_distances.argmax()
        np.minimum(squared_distances, pair_distances[index], out=squared_distances)
        squared_distances[index] = -np.inf
    return indices
