"""`LazyScaledRows`, the scaled view used by dependence detection."""

import numpy as np
import pytest
import rejection_rates
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from inlier._dependence.near_duplicates import build_lazy_scaled_rows


def test_scale_is_interdecile_range_or_full_range():
    steps = np.arange(41.0)
    rows = np.column_stack([10 * steps, 4 * (steps == 7), np.full(41, np.nan), np.full(41, 3)])
    expected = np.column_stack([(steps - 20) / 32, steps == 7, np.zeros((41, 2))])
    assert_allclose(build_lazy_scaled_rows(rows).take(slice(None)), expected)


@pytest.mark.parametrize(("row_count", "block_size"), [(17, 1), (90, 1), (161, 2), (1003, 12)])
@pytest.mark.parametrize("probe_count", [1, 16, 64])
def test_neighbors_match_full_distance_matrix(row_count, block_size, probe_count):
    rng = np.random.default_rng(row_count)
    table = build_lazy_scaled_rows(
        rejection_rates.mask_values(rng, 1e6 + rng.normal(size=(row_count, 11)), 0.1)
    )
    rows = rng.integers(row_count, size=probe_count)
    squared_distances = cdist(table.take(rows), table.take(slice(None)), "sqeuclidean")
    squared_distances[np.arange(probe_count), rows] = np.inf
    nearest, smallest_distances = table.find_neighbors(rows, 10)
    assert_array_equal(nearest, squared_distances.argmin(axis=1))
    block_minima = np.minimum.reduceat(squared_distances, np.arange(0, row_count, block_size), axis=1)
    assert_allclose(smallest_distances, np.sort(block_minima)[:, :10], rtol=1e-6)
