"""The one-class SVM, SVDD and their solver, against scikit-learn and CVXPY."""

import cvxpy as cp
import naive
import numpy as np
import pytest
import rejection_rates
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import KFold

from inlier import SVDD, OneClassSVM
from inlier._algorithms import qp
from inlier._algorithms.kernels import Kernel, KernelGram, PrecomputedGram
from inlier._algorithms.qp import estimate_held_out_gradient

LIBSVM_TOLERANCE = 1e-5
CVXPY_TOLERANCE = 1e-4
ROWS = np.random.default_rng(0).normal(size=(200, 2))


def assert_equals_libsvm(rows, nu, weights=None, **settings):
    model = OneClassSVM(nu=nu, reject_rate=None, **settings).fit(rows, sample_weight=weights)
    # LIBSVM's own dot products fail on far rows, so it gets the exact kernel.
    gram = naive.compute_kernel(model.kernel, rows, rows, model.gamma_, model.degree, model.coef0)
    reference = svm.OneClassSVM(kernel="precomputed", nu=nu, tol=1e-7).fit(gram, sample_weight=weights)
    expected = reference.score_samples(gram) / reference.dual_coef_.sum()
    assert_allclose(
        model.score_samples(rows), expected, atol=LIBSVM_TOLERANCE * max(1, np.median(gram.diagonal()))
    )
    assert np.mean(model.predict(rows) == -1) <= nu or weights is not None


@pytest.mark.parametrize("kind", naive.STRESS_DISTRIBUTIONS)
@pytest.mark.parametrize(("n_samples", "n_features", "nu"), [(90, 2, 0.1), (1500, 6, 0.01), (1500, 3, 0.3)])
def test_scores_equal_libsvm(kind, n_samples, n_features, nu):
    assert_equals_libsvm(naive.make_stress_rows(kind, n_samples, n_features), nu)


@pytest.mark.parametrize("far", [1e3, 1e4, 1e6, 1e9])
@pytest.mark.parametrize("gamma", ["scale", 0.5])
def test_far_training_rows_match_float64_solution(far, gamma):
    assert_equals_libsvm(np.vstack([ROWS, far * ROWS[:5], far * ROWS[:5] + 0.3]), 0.1, gamma=gamma)


@pytest.mark.parametrize("cache_size", [0.01, 200])
def test_narrow_kernel_equals_libsvm_for_any_cache_size(cache_size):
    assert_equals_libsvm(naive.make_stress_rows("gaussian", 2500, 8), 0.05, gamma=1.0, cache_size=cache_size)


@pytest.mark.parametrize("kernel", ["rbf", "laplacian", "poly", "linear"])
def test_weighted_scores_equal_libsvm_for_every_kernel(kernel):
    assert_equals_libsvm(ROWS + 3, 0.2, np.random.default_rng(1).random(200), kernel=kernel, coef0=1.0)


@pytest.mark.parametrize("detector", [OneClassSVM, SVDD])
def test_precomputed_kernel_equals_named_kernel(detector):
    rows = np.vstack([ROWS[:90], ROWS[:10]])
    queries = ROWS[100:]
    model = detector(kernel="precomputed", cv=KFold(10)).fit(naive.compute_kernel("rbf", rows, rows, 0.5))
    expected = detector(gamma=0.5, cv=KFold(10)).fit(rows)
    assert_allclose(
        model.score_samples(naive.compute_kernel("rbf", queries, rows, 0.5)),
        expected.score_samples(queries),
        atol=2e-5,
    )
    assert_array_equal(model.support_, expected.support_)
    # A precomputed kernel has no known floor, so its folds are matched to it by a shift and not by a ratio.
    assert model.offset_ == pytest.approx(expected.offset_, abs=2e-3)


@pytest.mark.parametrize("kernel", ["rbf", "laplacian", "poly", "linear"])
@pytest.mark.parametrize("anomaly_count", [0, 6])
def test_svdd_equals_cvxpy_dual(kernel, anomaly_count):
    rows = ROWS[:60]
    anomalies = ROWS[60 : 60 + anomaly_count] * 0.5 + [1.2, 0]
    bound = 0.13
    model = SVDD(C=bound, kernel=kernel, gamma=0.5, degree=2, coef0=1.0, reject_rate=None).fit(
        rows, anomalies=anomalies
    )
    both = np.vstack([rows, anomalies])
    gram = naive.compute_kernel(kernel, both, both, 0.5, 2, 1.0)
    alpha = cp.Variable(len(both))
    is_normal = np.arange(len(both)) < 60
    constraints = [cp.sum(alpha) == 1, alpha <= bound * is_normal, alpha >= -bound * ~is_normal]
    cp.Problem(
        cp.Minimize(cp.quad_form(alpha, cp.psd_wrap(gram)) - gram.diagonal() @ alpha), constraints
    ).solve(cp.CLARABEL)
    squared = gram.diagonal() - 2 * gram @ alpha.value + alpha.value @ gram @ alpha.value
    assert_allclose(-model.score_samples(both), squared, atol=CVXPY_TOLERANCE)
    free = (alpha.value > 1e-3) & (alpha.value < bound - 1e-3)
    assert model.radius_**2 == pytest.approx(squared[free].mean(), abs=CVXPY_TOLERANCE)


def test_linear_svdd_equals_primal_far_from_origin():
    center = cp.Variable(2)
    squared_radius = cp.Variable()
    slack = cp.pos(cp.sum(cp.square(ROWS - center[None]), axis=1) - squared_radius)
    cp.Problem(cp.Minimize(squared_radius + cp.sum(slack) / (0.0725 * 200))).solve(cp.CLARABEL)
    model = SVDD(nu=0.0725, kernel="linear", reject_rate=None).fit(ROWS + 1e8)
    assert_allclose(
        -model.score_samples(ROWS + 1e8), ((ROWS - center.value) ** 2).sum(axis=1), atol=10 * CVXPY_TOLERANCE
    )
    assert model.radius_**2 == pytest.approx(squared_radius.value, abs=10 * CVXPY_TOLERANCE)


def test_rbf_svdd_boundary_equals_one_class_svm():
    queries = np.random.default_rng(1).normal(size=(500, 2))
    sphere = SVDD(reject_rate=None).fit(ROWS)
    plane = OneClassSVM(reject_rate=None).fit(ROWS)
    assert_allclose(sphere.decision_function(queries), 2 * plane.decision_function(queries), atol=1e-8)


def test_known_anomalies_lie_outside_sphere():
    anomalies = np.array([[1.0, 1.0], [1.05, 1.0]])
    rows = ROWS[np.hypot(*(ROWS - 1).T) > 0.4]
    assert (SVDD(gamma=0.5, reject_rate=None).fit(rows).predict(anomalies) == 1).all()
    pushed = SVDD(gamma=2.0, nu=0.01, reject_rate=None).fit(rows, anomalies=anomalies)
    assert (pushed.decision_function(anomalies) < 1e-5).all()


@pytest.mark.parametrize("detector", [OneClassSVM, SVDD])
@pytest.mark.parametrize("nu", [0, 1e-6])
def test_hard_margin_accepts_every_training_row(detector, nu):
    rows = np.random.default_rng(0).random((2000, 4))
    assert (detector(nu=nu, reject_rate=None).fit(rows).predict(rows) == 1).all()


@pytest.mark.parametrize("detector", [OneClassSVM, SVDD])
def test_nu_of_one_gives_equal_weights(detector):
    assert_allclose(detector(nu=1).fit(ROWS).dual_coef_, np.full((1, 200), 1 / 200))


def test_default_gamma_is_inverse_total_variance():
    assert OneClassSVM().fit(np.add(ROWS, [1e3, 0])).gamma_ == pytest.approx(1 / ROWS.var(axis=0).sum())


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (SVDD(C=0.001), "C >= 0.005"),
        (OneClassSVM(nu=1.5), "nu must be"),
        (OneClassSVM(gamma=-1), "gamma must be"),
        (OneClassSVM(kernel="precomputed"), "square"),
        (OneClassSVM(kernel="poly", gamma=1e200), "overflows"),
        (OneClassSVM(reject_rate=5), "reject_rate must be"),
    ],
)
def test_invalid_parameter_error_names_cause(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(ROWS)


def build_problem(gram, nu):
    zeros = np.zeros(len(gram.diagonal))
    return qp.QPProblem(gram, zeros, zeros, zeros + 1 / (nu * len(zeros)))


@pytest.mark.parametrize("nu", [0.05, 0.2, 0.6])
def test_warm_start_equals_cold_start(nu):
    gram = KernelGram(Kernel("rbf", 0.5), naive.make_stress_rows("gaussian", 1500, 3))
    start = qp.solve_qp(build_problem(gram, 0.2), 1e-7)
    cold = qp.solve_qp(build_problem(gram, nu), 1e-7)
    for initial_solution in start, start.alpha, np.zeros(1500):
        warm = qp.solve_qp(build_problem(gram, nu), 1e-7, start=initial_solution)
        assert warm.alpha.sum() == pytest.approx(1, abs=1e-12)
        assert_allclose(warm.gradient, cold.gradient, atol=2e-6)


def test_stalled_solver_warns():
    with pytest.warns(ConvergenceWarning, match="stalled"):
        qp.solve_qp(
            build_problem(PrecomputedGram(naive.compute_kernel("rbf", ROWS[:30], ROWS[:30])), 0.1), -1.0
        )


def test_held_out_estimate_approximates_leave_one_out():
    rows = rejection_rates.draw_rows("clustered", 1000, 5, 0)
    gram = KernelGram(Kernel("rbf", 0.05), rows)
    full_problem = build_problem(gram, 0.1)
    solution = qp.solve_qp(full_problem, 1e-8)
    support = solution.support_indices[::3]
    expected = []
    for row in support:
        upper = np.where(np.arange(1000) == row, 0, full_problem.upper_bounds)
        without = qp.solve_qp(
            qp.QPProblem(gram, full_problem.linear_term, full_problem.lower_bounds, upper),
            1e-8,
            start=solution,
        )
        expected.append(without.gradient[row] - without.boundary_gradient + solution.boundary_gradient)
    error = estimate_held_out_gradient(solution)[support] - expected
    effect = solution.gradient[support] - expected
    assert abs(error.mean()) < 0.1 * effect.mean()  # a threshold needs it unbiased
    assert np.abs(error).mean() < 0.3 * effect.mean()


def test_narrow_kernel_warns():
    with pytest.warns(UserWarning, match="too narrow"):
        OneClassSVM(gamma=1e4).fit(ROWS)
