import naive
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import make_blobs

import inlier
from inlier._algorithms import kernels, qp, working_set
from inlier._algorithms.kernels import Kernel, KernelGram
from inlier._utils import parallel


def make_rows(n_samples):
    return make_blobs(n_samples, 20, centers=5, cluster_std=3, random_state=0)[0] / 6


def solve_one_class_qp(rows, nu, gamma):
    zeros = np.zeros(len(rows))
    upper = np.full(len(rows), 1 / (nu * len(rows)))
    return qp.solve_qp(
        qp.QPProblem(KernelGram(Kernel("rbf", gamma), rows), zeros, zeros, upper), 1e-3 * upper[0]
    )


@pytest.mark.parametrize("kind", naive.STRESS_DISTRIBUTIONS)
@pytest.mark.parametrize("gamma", [1e-7, 0.05, 5.0])
def test_lower_bounds_do_not_exceed_kernel_sums(monkeypatch, kind, gamma):
    monkeypatch.setattr(working_set, "_MIN_SCREENING_OPERATIONS", 0)
    rows = naive.make_stress_rows(kind, 700, 6)
    weights = np.zeros(700)
    weights[:500] = np.random.default_rng(0).dirichlet(np.ones(500))
    bounds = working_set.compute_product_lower_bounds(
        KernelGram(Kernel("rbf", gamma), rows), weights, np.arange(400, 700)
    )
    assert (bounds <= naive.compute_kernel("rbf", rows[400:], rows, gamma) @ weights + 1e-30).all()


@pytest.mark.parametrize(("nu", "gamma"), [(0.1, 0.005), (0.1, 0.05), (0.3, 0.1)])
def test_screened_rows_satisfy_kkt_conditions(nu, gamma):
    rows = make_rows(6000)
    solution = solve_one_class_qp(rows, nu, gamma)
    alpha = solution.alpha
    upper = solution.problem.upper_bounds
    support = solution.support_indices
    exact = Kernel("rbf", gamma).compute_matrix(rows, rows[support]) @ alpha[support]
    assert len(solution.screened_indices) > 1500
    assert not alpha[solution.screened_indices].any()
    assert exact[support].max() - exact[alpha < upper].min() < 1e-3 * upper[0] + 2e-7
    assert_allclose(solution.gradient, exact, atol=5e-7)


def test_prematurely_screened_rows_are_reactivated(monkeypatch):
    rows = make_rows(6000)
    expected = solve_one_class_qp(rows, 0.1, 0.05)
    compute_cold_start = qp._compute_cold_start

    def compute_poor_start(problem, solver, tolerance, sample):
        if sample is not None:
            return compute_cold_start(problem, solver, tolerance, sample)
        alpha = np.where(np.arange(6000) < 600, problem.upper_bounds, 0)
        return alpha, qp.multiply_sparse_weights(problem.gram, alpha), np.arange(3000, 6000)

    monkeypatch.setattr(qp, "_compute_cold_start", compute_poor_start)
    assert_allclose(solve_one_class_qp(rows, 0.1, 0.05).gradient, expected.gradient, atol=5e-6)


@pytest.mark.parametrize("estimator", [inlier.OneClassSVM, inlier.SVDD])
def test_screening_preserves_scores_threshold_and_p_values(monkeypatch, estimator):
    rows = make_rows(15_000)
    screened = estimator(nu=0.2).fit(rows)
    monkeypatch.setattr(working_set, "_MIN_SCREENING_OPERATIONS", np.inf)
    unscreened = estimator(nu=0.2).fit(rows)
    assert_allclose(screened.score_samples(rows[:500]), unscreened.score_samples(rows[:500]), atol=1e-6)
    assert screened.offset_ == pytest.approx(unscreened.offset_, abs=1e-6)
    assert_allclose(screened.p_values(rows[:500]), unscreened.p_values(rows[:500]), atol=3e-3)
    assert (
        1e-6
        < np.std(screened.training_scores_ - unscreened.training_scores_)
        < 0.03 * unscreened.training_scores_.std()
    )


@pytest.mark.parametrize("n_features", [1, 3])
def test_mixed_precision_product_matches_reference(n_features):
    # The rows straddle the distance from the center at which float64 replaces float32.
    rng = np.random.default_rng(0)
    rows = np.vstack(
        [rng.normal(size=(900, n_features)), np.outer(np.linspace(20, 70, 200), np.ones(n_features))]
    )
    gram = KernelGram(Kernel("rbf", 1.0), rows)
    weights = rng.dirichlet(np.ones(1100))
    assert 0 < gram.operands.float64_mask.sum() < 200
    expected = naive.compute_kernel("rbf", rows, rows, 1.0) @ weights
    assert_allclose(gram.multiply_vector(np.arange(1100), weights), expected, rtol=3e-5)


def test_inaccurate_bounds_fall_back_to_exact_product():
    rows = make_rows(9000)
    weights = np.append(np.full(3000, 1 / 3000), np.zeros(6000))
    gram = KernelGram(Kernel("rbf", 0.05), rows)
    inactive = np.arange(3000, 9000)
    exact = qp.multiply_sparse_weights(gram, weights, inactive)
    noisy = exact * np.random.default_rng(0).uniform(0.9, 1, 6000)
    assert_array_equal(working_set.estimate_product(gram, weights, inactive, noisy), exact)


@pytest.mark.parametrize(
    ("name", "kind", "n_features"),
    [("rbf", "gaussian", 70), ("rbf", "cauchy", 3), ("laplacian", "offset", 9), ("poly", "gaussian", 4)],
)
def test_symmetric_product_matches_general_product(monkeypatch, name, kind, n_features):
    rng = np.random.default_rng(0)
    rows = naive.make_stress_rows(kind, 2700, n_features)
    gram = KernelGram(Kernel(name, 1 / n_features), rows)
    columns = rng.permutation(2700)[:2500]
    row_indices = rng.permutation(2700)[:2400]
    weights = rng.random(2500) / 2500
    monkeypatch.setattr(kernels, "_MIN_SYMMETRIC_ROWS", np.inf)
    expected = gram.multiply_vector(columns, weights, row_indices)
    monkeypatch.setattr(kernels, "_MIN_SYMMETRIC_ROWS", 100)
    symmetric = gram.multiply_vector(columns, weights, row_indices)
    assert (symmetric != expected).any()
    assert_allclose(symmetric, expected, rtol=gram.relative_error, atol=1e-13)
    monkeypatch.setattr(parallel, "_MIN_PARALLEL_OPERATIONS", 1e3)
    with parallel.limit_threads(3):
        assert_array_equal(gram.multiply_vector(columns, weights, row_indices), symmetric)
