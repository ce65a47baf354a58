"""The batched k-center selection, against farthest-point selection of one center at a time."""

import numpy as np
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist

from inlier._algorithms.coreset import select_coreset


def select_farthest_points(rows, size):
    indices = [np.linalg.norm(rows - rows.mean(axis=0), axis=1).argmax()]
    distances = np.full(len(rows), np.inf)
    while len(indices) < size:
        distances = np.minimum(distances, np.linalg.norm(rows - rows[indices[-1]], axis=1))
        indices.append(distances.argmax())
    return np.sort(indices)


def compute_covering_radius(rows, indices):
    return cdist(rows, rows[indices]).min(axis=1).max()


def test_selection_is_exact_if_all_rows_are_candidates():
    rows = np.random.default_rng(0).normal(size=(500, 6))
    assert_array_equal(select_coreset(rows, 60), select_farthest_points(rows, 60))


def test_covering_radius_is_close_to_exact_selection():
    rng = np.random.default_rng(0)
    rows = rng.standard_t(5, (5000, 4)) @ rng.normal(size=(4, 160))
    indices = select_coreset(rows.astype(np.float16), 200)
    assert len(indices) == 200
    expected_radius = compute_covering_radius(rows, select_farthest_points(rows, 200))
    assert compute_covering_radius(rows, indices) < 1.15 * expected_radius


def test_duplicate_rows_and_small_inputs_give_distinct_indices():
    assert len(set(select_coreset(np.ones((40, 3)), 30))) == 30
    assert_array_equal(select_coreset(np.eye(3), 5), [0, 1, 2])
