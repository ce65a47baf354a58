"""The element-wise and single-pass routines of `_core`, and the row partition, against NumPy."""

import naive
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from inlier._core import compute
from inlier._core.compiler import as_readonly
from inlier._core.partition import find_leaves, partition_rows
from inlier._utils import parallel


def test_parallel_column_passes_match_numpy(monkeypatch):
    monkeypatch.setattr(parallel, "_MIN_PARALLEL_OPERATIONS", 1e3)
    inputs = np.asfortranarray(naive.make_stress_rows("cauchy", 501, 9), np.float32)
    with parallel.limit_threads(3):
        rows = compute.as_float64(inputs)
        assert_array_equal(rows, inputs)
        assert_array_equal(compute.compute_column_ranges(rows), (rows.min(axis=0), rows.max(axis=0)))
        assert compute.compute_max_abs(rows) == np.abs(rows).max()
        rows[-1, -1] = np.nan
        assert np.isnan(compute.compute_max_abs(rows))


def test_unique_rows_respect_column_permutation():
    rows = naive.make_stress_rows("repeated", 300, 19)
    columns = np.random.default_rng(0).permutation(19)
    rows[::5, 3] = np.nan
    result = compute.find_unique_rows(rows, columns)
    expected = compute.find_unique_rows(rows[:, columns].copy())
    assert_array_equal(np.concatenate(result), np.concatenate(expected))


@pytest.mark.parametrize("size", [0, 1, 7, 8, 33, 20_001])
def test_hyperbolic_functions_match_numpy(size):
    rng = np.random.default_rng(0)
    values = rng.normal(size=size) * 10 ** rng.uniform(-20, 20, size) ** rng.integers(2, size=size)
    values[1:6] = [0, np.nan, 1e-300, -1e149, 8][: max(size - 1, 0)]
    for function, expected in (
        (compute.apply_asinh, np.arcsinh(values)),
        (compute.apply_sinh, np.sinh(values.clip(-8, 8))),
    ):
        buffer = np.append(values, np.full(40, 7.0))
        function(buffer[:size])
        assert_allclose(buffer[:size], expected, rtol=3e-15)
        assert (buffer[size:] == 7).all()


def test_column_selection_and_transposition_match_numpy(monkeypatch):
    monkeypatch.setattr(parallel, "_MIN_PARALLEL_OPERATIONS", 1e3)
    rows = naive.make_stress_rows("gaussian", 2501, 9)
    assert_array_equal(compute.take_columns(rows, np.array([8, 0, 3])), rows[:, [8, 0, 3]])
    assert_array_equal(compute.transpose_matrix(rows, 3), np.pad(rows.T, [(0, 0), (0, 3)]))


@pytest.mark.parametrize("n_features", [1, 5, 70])
@pytest.mark.parametrize("pair", [(1.5, 1.5), (0.0, -0.0), (np.nan, -np.nan), (1.0, 1 + 2.0**-52)])
def test_duplicate_check_agrees_with_unique_rows(pair, n_features):
    rows = naive.make_stress_rows("gaussian", 300, n_features)
    assert not compute.may_have_duplicate_rows(rows)
    rows[200] = rows[3]
    rows[[3, 200], -1] = pair
    assert compute.may_have_duplicate_rows(rows) == (len(compute.find_unique_rows(rows)[0]) < 300)


@pytest.mark.parametrize("n_samples", [1, 64, 65, 200, 20_001])
def test_partition_puts_each_row_in_the_leaf_that_a_query_would_reach(n_samples):
    rows = as_readonly(naive.make_stress_rows("gaussian", n_samples, 3) + 1e3)
    order, splits = partition_rows(rows, compute.estimate_median_row(rows), 64)
    assert_array_equal(np.sort(order), np.arange(n_samples))
    # A split's value is rounded, so the row that defines it may fall on either side.
    is_misplaced = find_leaves(splits, rows)[order] != np.arange(n_samples) // 64
    assert is_misplaced.sum() < len(splits.values)


@pytest.mark.parametrize("kind", naive.STRESS_DISTRIBUTIONS)
def test_locality_order_is_a_permutation_despite_missing_values(kind):
    rows = naive.make_stress_rows(kind, 700, 4)
    rows[::3, :2] = np.nan
    assert_array_equal(np.sort(compute.order_by_locality(rows)), np.arange(700))
