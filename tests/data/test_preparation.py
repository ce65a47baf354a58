import naive
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import pdist
from sklearn.preprocessing import minmax_scale, scale

from inlier._algorithms.neighbor_index import DistanceMetric, NeighborIndex, compute_mean_distance
from inlier._data.samples import prepare_samples
from inlier._data.scaling import compute_weighted_quantiles, fit_scaler


@pytest.mark.parametrize("kind", naive.STRESS_DISTRIBUTIONS)
@pytest.mark.parametrize("n_features", [1, 3, 19])
def test_deduplication_is_invariant_to_row_order(kind, n_features):
    X = naive.make_stress_rows(kind, 400, n_features)
    rows = prepare_samples(X)
    distinct, first, counts = np.unique(X, return_index=True, return_counts=True, axis=0)
    order = np.lexsort(rows.values.T[::-1])
    assert_array_equal(rows.values[order], distinct)
    assert_array_equal(rows.first_indices[order], first)
    assert_allclose(rows.weights[order], counts / 400)
    assert_array_equal(rows.values[rows.inverse_indices], X)
    assert_array_equal(prepare_samples(X[::-1]).values, rows.values)


def test_row_order_is_invariant_to_affine_scaling():
    X = naive.make_stress_rows("gaussian", 500, 3)
    assert_array_equal(
        prepare_samples(X * [1e-6, 1, 1e5] + [0, 1e4, 3]).first_indices,
        prepare_samples(X).first_indices,
    )


def test_nan_and_signed_zeros_compare_equal():
    X = np.array([[np.nan, 0.0, np.nan], [np.nan, -0.0, np.nan], [1, 0, np.nan], [1, np.nan, np.nan]])
    assert sorted(prepare_samples(X).first_indices) == [0, 2, 3]


def test_scalers_equal_their_definitions_on_repeated_and_missing_values():
    X = np.round(naive.make_stress_rows("cauchy", 300, 2))
    X[::7, 1] = np.nan
    rows = prepare_samples(X)
    levels = np.array([0.25, 0.5, 0.75])
    for name, expected in ("standard", scale(X)), ("minmax", minmax_scale(X)):
        assert_allclose(fit_scaler(name, rows.values, rows.weights).transform(X), expected, atol=1e-12)
    expected = np.nanquantile(X, levels, axis=0, method="averaged_inverted_cdf")
    assert_allclose(compute_weighted_quantiles(rows.values, rows.weights, levels), expected)
    assert_allclose(compute_weighted_quantiles(X, np.full(300, 1 / 300), levels), expected)


@pytest.mark.parametrize("name", ["standard", "minmax", "robust"])
def test_scaling_tiny_column_does_not_underflow(name):
    X = naive.make_stress_rows("gaussian", 50, 2)
    weights = np.full(50, 0.02)
    tiny = X * [1, 1e-290]
    assert_allclose(
        fit_scaler(name, tiny, weights).transform(tiny),
        fit_scaler(name, X, weights).transform(X),
        atol=1e-12,
    )


@pytest.mark.parametrize(
    ("name", "row_count", "exact", "rtol"),
    [
        ("euclidean", 90, False, 1e-12),
        ("euclidean", 1500, True, 1e-12),
        ("euclidean", 1500, False, 0.01),
        ("manhattan", 700, False, 1e-12),
    ],
)
def test_mean_distance(name, row_count, exact, rtol):
    rows = naive.make_stress_rows("cauchy", row_count, 3)
    weights = np.full(row_count, 1 / row_count)
    expected = pdist(rows, {"manhattan": "cityblock"}.get(name, name)).mean()
    assert compute_mean_distance(
        NeighborIndex(DistanceMetric(name), rows), weights, exact=exact
    ) == pytest.approx(expected, rtol)


def test_row_order_is_invariant_to_column_order_with_equal_means():
    rng = np.random.default_rng(0)
    flags = rng.permuted(np.repeat([[0.0] * 3, [1.0] * 3], 20, axis=0), axis=0)
    rows = np.column_stack([flags, rng.normal(size=40)])
    assert (
        prepare_samples(rows).first_indices.tolist()
        == prepare_samples(rows[:, [2, 3, 0, 1]].copy()).first_indices.tolist()
    )
