import naive
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from inlier import OneClassSVM
from inlier._algorithms.kernels import Kernel, KernelGram
from inlier._core import compute, pairwise
from inlier._core.tiles import TERM_SQUARED_DIFFERENCE
from inlier._utils import parallel

FLOAT32_TOLERANCE = 2e-6
FLOAT64_TOLERANCE = 1e-11


@pytest.mark.parametrize("name", ["rbf", "laplacian"])
@pytest.mark.parametrize("distribution", naive.STRESS_DISTRIBUTIONS)
@pytest.mark.parametrize(("n_samples", "n_features"), [(3, 1), (131, 40), (1300, 3)])
def test_radial_products_blocks_and_expansions_match_reference(name, distribution, n_samples, n_features):
    rows = naive.make_stress_rows(distribution, n_samples, n_features)
    weights = np.random.default_rng(1).random(n_samples) / n_samples
    expected = naive.compute_kernel(name, rows, rows, 1 / n_features)
    all_indices = np.arange(n_samples)
    gram = KernelGram(Kernel(name, 1 / n_features), rows)
    assert_allclose(
        gram.multiply_vector(all_indices, weights), expected @ weights, atol=FLOAT32_TOLERANCE / 4
    )
    assert_allclose(
        gram.build_expansion(all_indices, weights)(rows), expected @ weights, atol=FLOAT32_TOLERANCE / 4
    )
    assert_allclose(
        gram.compute_block(all_indices[::2], all_indices)[:, :n_samples],
        expected[::2],
        atol=FLOAT32_TOLERANCE,
    )


@pytest.mark.parametrize("name", ["rbf", "laplacian", "poly", "linear"])
def test_float64_sums_match_reference(name):
    rows = naive.make_stress_rows("gaussian", 150, 7)
    weights = np.random.default_rng(1).random(150)
    expected = naive.compute_kernel(name, rows, rows, 0.4, 3, 1.0)
    kernel = Kernel(name, 0.4, 3, 1.0)
    assert_allclose(kernel.compute_matrix(rows, rows), expected, rtol=FLOAT64_TOLERANCE, atol=1e-14)
    assert_allclose(kernel.compute_diagonal(rows), expected.diagonal(), rtol=FLOAT64_TOLERANCE)
    assert_allclose(
        KernelGram(kernel, rows, use_float64=True).multiply_vector(np.arange(150), weights),
        expected @ weights,
        rtol=FLOAT64_TOLERANCE,
    )


def test_float32_underflow_falls_back_to_float64():
    rows = naive.make_stress_rows("gaussian", 50, 2)
    queries = np.array([[12.0, 0], [16, 0], [24, 0]])
    expansion = KernelGram(Kernel("rbf"), rows).build_expansion(np.arange(50), np.ones(50))
    assert_allclose(
        expansion(queries), naive.compute_kernel("rbf", queries, rows).sum(axis=1), rtol=FLOAT64_TOLERANCE
    )


def test_sums_are_invariant_to_batching_and_threads(monkeypatch):
    rows = naive.make_stress_rows("cauchy", 1500, 5)
    expansion = KernelGram(Kernel("rbf", 0.2), rows).build_expansion(np.arange(1500), np.full(1500, 0.1))
    batch_result = expansion(rows[:203])
    assert_array_equal([expansion(row[None])[0] for row in rows[:203]], batch_result)
    monkeypatch.setattr(parallel, "_MIN_PARALLEL_OPERATIONS", 1e3)
    with parallel.limit_threads(3):
        assert_array_equal(expansion(rows[:203]), batch_result)


def test_plain_and_prepared_operands_match_reference():
    rows = naive.make_stress_rows("gaussian", 70, 5)
    queries = naive.make_stress_rows("gaussian", 9, 5, seed=1)
    weights = np.random.default_rng(2).random(70)
    formula = Kernel("rbf", 0.3).formula
    expected = naive.compute_kernel("rbf", queries, rows, 0.3)
    prepared = compute.prepare_rows(rows, weights=weights, center=rows[0], scale=formula.scale)
    for operand in rows, prepared:
        assert_allclose(compute.compute_pairwise(formula, queries, operand), expected, rtol=FLOAT64_TOLERANCE)
        assert_allclose(
            compute.sum_kernel(formula, queries, operand, weights), expected @ weights, rtol=FLOAT64_TOLERANCE
        )
    indices = np.array([7, 2])
    sums = compute.sum_kernel(formula, queries, prepared, query_indices=indices)
    assert_allclose(sums, expected[indices] @ weights, rtol=FLOAT64_TOLERANCE)
    padded = compute.compute_pairwise(formula, queries, prepared, padded=True)
    assert padded.shape == (9, compute.get_padded_length(70))
    assert_allclose(padded[:, :70], expected, rtol=FLOAT64_TOLERANCE)
    log_sums = compute.compute_log_kernel_sums(queries, compute.prepare_rows(rows, weights=weights), 0.3)
    assert_allclose(log_sums, np.log(expected @ weights), atol=FLOAT64_TOLERANCE)


def test_invalid_shapes_and_indices_are_rejected():
    scaled_rows = pairwise.center_and_scale_rows(np.eye(3), np.zeros(3), 1.0, np.float32)
    tiles = pairwise.pack_tiles(scaled_rows, np.arange(3))
    with pytest.raises(ValueError, match="do not fit"):
        pairwise.center_and_scale_rows(np.eye(3), np.zeros(2), 1.0, np.float32)
    with pytest.raises(IndexError):
        pairwise.pack_tiles(scaled_rows, np.array([-1]))
    with pytest.raises(ValueError, match="do not fit"):
        pairwise.compute_padded_matrix(
            pairwise.PairwiseFormula(TERM_SQUARED_DIFFERENCE), scaled_rows[:, :2].copy(), tiles
        )
    with pytest.raises(ValueError, match="not padded"):
        pairwise.compute_weighted_sums(
            pairwise.PairwiseFormula(TERM_SQUARED_DIFFERENCE), scaled_rows, tiles, np.ones(3, np.float32)
        )


def test_sliced_preparation_matches_one_thread(monkeypatch):
    rows = np.random.default_rng(0).normal(size=(9000, 5))
    rows[[7, 8500]] *= 1000
    expected = OneClassSVM(nu=0.02, reject_rate=None, n_jobs=1).fit(rows)
    monkeypatch.setattr(parallel, "_MIN_PARALLEL_OPERATIONS", 1e4)
    model = OneClassSVM(nu=0.02, reject_rate=None, n_jobs=3).fit(rows)
    assert_array_equal(model.support_, expected.support_)
    assert_array_equal(model.score_samples(rows), expected.score_samples(rows))
    with parallel.limit_threads(3):
        operands = KernelGram(Kernel("rbf"), rows).operands
        assert_array_equal(np.flatnonzero(operands.float64_mask), [7, 8500])


@pytest.mark.parametrize("gamma_factor", [0.1, 1, 10])
@pytest.mark.parametrize("degrees_of_freedom", [3, 100])
def test_product_form_is_within_the_stated_error(gamma_factor, degrees_of_freedom):
    rng = np.random.default_rng(0)
    rows = rng.standard_t(degrees_of_freedom, (3503, 10))
    rows[-3:] *= [[30], [1e10], [1e40]]
    kernel = Kernel("rbf", gamma_factor / 10)
    gram = KernelGram(kernel, rows)
    assert gram._squared_norms is not None
    for columns in np.arange(1000), np.arange(1000, 3503):  # only the second exploits symmetry
        weights = rng.random(len(columns))
        expected = np.exp(-kernel.gamma * cdist(rows, rows[columns], "sqeuclidean")) @ weights
        assert_allclose(gram.multiply_vector(columns, weights), expected, rtol=gram.relative_error, atol=1e-6)
