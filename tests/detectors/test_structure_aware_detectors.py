"""Each optimization-based detector against its primal problem, and approximations against exact forms."""

import re

import cvxpy as cp
import numpy as np
import pytest
import rejection_rates
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import spearmanr
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import pairwise_kernels, rbf_kernel
from sklearn.model_selection import KFold

import inlier
from inlier._algorithms import log_det, low_rank
from inlier._data.samples import prepare_samples
from inlier.detectors.fitting import FitContext
from inlier.methods import with_role

CONE_SOLVER_TOLERANCE = 3e-4  # of CVXPY's solvers, relative to the largest score
ROWS, QUERIES = np.split(rejection_rates.draw_rows("clustered", 60, 3, 0) / 3 + 3, [40])
KERNELS = [
    {"kernel": "rbf", "gamma": 0.1},
    {"kernel": "laplacian", "gamma": 0.2},
    {"kernel": "poly", "gamma": 0.1, "degree": 2, "coef0": 1.0},
    {"kernel": "linear"},
]
parametrize_kernels = pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel["kernel"])


def compute_explicit_features(kernel, rows=ROWS):
    """Return coordinates of the rows and the queries whose inner products equal the kernel."""
    settings = dict(kernel)
    values, axes = np.linalg.eigh(
        pairwise_kernels(np.vstack([rows, QUERIES]), metric=settings.pop("kernel"), **settings)
    )
    kept = values > 1e-13 * values[-1]
    return np.split(axes[:, kept] * np.sqrt(values[kept]), [len(rows)])


def assert_close(actual, expected, tolerance=CONE_SOLVER_TOLERANCE):
    assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())


def solve_primal_sphere(features, costs):
    """Return the center and squared radius."""
    center = cp.Variable(features.shape[1])
    rest = cp.Variable()
    slack = cp.Variable(len(costs), nonneg=True)
    inside = (features**2).sum(axis=1) - 2 * features @ center <= rest + slack
    cp.Problem(cp.Minimize(cp.sum_squares(center) + rest + costs @ slack), [inside]).solve("CLARABEL")
    return center.value, rest.value + center.value @ center.value


def build_primal_ellipsoid(points, nu):
    """Return the variables P and t of the ellipsoid q'Pq <= t, and the soft-margin objective."""
    n_samples, n_features = points.shape
    shape = cp.Variable((n_features, n_features), PSD=True)
    threshold = cp.Variable()
    outside = cp.pos(cp.sum(cp.multiply(points @ shape, points), axis=1) - threshold)
    return shape, threshold, threshold + cp.sum(outside) / (nu * n_samples) - cp.log_det(shape)


@parametrize_kernels
@pytest.mark.parametrize("n_clusters", [1, 4])
def test_enhanced_svm_solves_primal(kernel, n_clusters):
    model = inlier.EnhancedOneClassSVM(
        structure=5, n_clusters=n_clusters, nu=0.23, reject_rate=None, tol=1e-5, **kernel
    ).fit(ROWS)
    features, queries = compute_explicit_features(kernel)
    clusters = [features[model.labels_ == label] for label in range(n_clusters)]
    spread = np.vstack([(members - members.mean(axis=0)) / np.sqrt(len(members)) for members in clusters])
    normal = cp.Variable(features.shape[1])
    threshold = cp.Variable()
    size = (cp.sum_squares(normal) + 5 * cp.sum_squares(spread @ normal)) / 2
    cp.Problem(
        cp.Minimize(size - threshold + cp.sum(cp.pos(threshold - features @ normal)) / (0.23 * 40))
    ).solve("CLARABEL")
    assert_close(model.score_samples(QUERIES), queries @ normal.value)
    assert_close(model.offset_, threshold.value)
    assert model.rank_ is None


def test_zero_structure_equals_one_class_svm():
    rows = rejection_rates.draw_rows("clustered", 1500, 4, 0)
    enhanced = inlier.EnhancedOneClassSVM(structure=0).fit(rows)
    baseline = inlier.OneClassSVM().fit(rows)
    assert_array_equal(enhanced.decision_function(rows), baseline.decision_function(rows))
    nearly = inlier.EnhancedOneClassSVM(structure=1e-6).fit(rows)
    assert_close(nearly.score_samples(rows), baseline.score_samples(rows))
    assert enhanced.n_clusters_ == nearly.n_clusters_ == 4


def test_uncached_coordinates_give_same_model(monkeypatch):
    rows = rejection_rates.draw_rows("clustered", 1000, 4, 0)
    model = inlier.EnhancedOneClassSVM(rank=50)
    kept = clone(model).fit(rows)
    monkeypatch.setattr(low_rank, "_MAX_CACHED_ELEMENTS", 0)
    assert_close(model.fit(rows).decision_function(rows), kept.decision_function(rows))


def compute_density_weights(features, n_clusters):
    distances = np.linalg.norm(features[:, None] - features, axis=2)
    density = (distances < distances.mean()).sum(axis=1)
    order = sorted(range(len(features)), key=lambda row: (-density[row], distances[row].sum()))
    gaps = [distances[order[0]].max()] + [
        distances[row, order[:index]].min() for index, row in enumerate(order) if index
    ]
    centers = np.array(order)[np.argsort(-density[order] * gaps)[:n_clusters]]
    labels = distances[centers].argmin(axis=0)
    center_distances = distances[centers].min(axis=0)
    return np.array(
        [
            1 - center_distances[row] / (center_distances[labels == label].max() or 1)
            for row, label in enumerate(labels)
        ]
    )


@parametrize_kernels
@pytest.mark.parametrize(("centers", "n_clusters"), [("global", 1), ("local", 3)])
def test_cluster_svdd_solves_primal(kernel, centers, n_clusters):
    model = inlier.ClusterSVDD(
        centers=centers, n_clusters=n_clusters, C=0.3, reject_rate=None, tol=1e-5, **kernel
    ).fit(ROWS)
    features, queries = compute_explicit_features(kernel)
    weights = compute_density_weights(features, n_clusters)
    assert_allclose(model.weights_, weights, atol=1e-6)
    center, squared_radius = solve_primal_sphere(features, 0.3 * weights)
    assert_close(model.score_samples(QUERIES), -((queries - center) ** 2).sum(axis=1))
    assert_close(model.radius_**2, squared_radius)


def test_equal_weights_give_svdd():
    model = inlier.ClusterSVDD(n_clusters=40, nu=0.23, reject_rate=None).fit(ROWS)
    baseline = inlier.SVDD(nu=0.23, reject_rate=None).fit(ROWS)
    assert_array_equal(model.weights_, 1)
    assert_close(model.decision_function(QUERIES), baseline.decision_function(QUERIES))


@pytest.mark.parametrize("n_clusters", [1, 2, 3, 5])
def test_local_centers_match_clusters(n_clusters):
    blob = np.arange(300) % n_clusters
    rows = 12 * np.eye(5)[blob] + np.random.default_rng(0).normal(size=(300, 5))
    assert sorted(blob[inlier.ClusterSVDD(reject_rate=None).fit(rows).center_indices_]) == list(
        range(n_clusters)
    )


def test_cluster_svdd_attains_reject_rate_with_tied_density_peaks():
    centers = np.random.default_rng(1).normal(scale=8, size=(4, 4))
    rejected = []
    for seed in range(25):
        random = np.random.default_rng([9, seed])
        rows = centers[random.integers(4, size=1200)] + random.normal(size=(1200, 4))
        rejected.append(
            np.mean(inlier.ClusterSVDD(reject_rate=0.1).fit(rows[:200]).predict(rows[200:]) == -1)
        )
    assert 0.075 < np.mean(rejected) < 0.125


@parametrize_kernels
def test_mpm_solves_cone_program(kernel):
    model = inlier.OneClassMPM(coverage=0.6, ridge=0.01, reject_rate=None, **kernel).fit(ROWS)
    features, queries = compute_explicit_features(kernel)
    mean = features.mean(axis=0)
    normal = cp.Variable(features.shape[1])
    root = np.linalg.cholesky(np.cov(features.T, bias=True) + 0.01 * np.eye(len(mean)))
    deviation = cp.norm(root.T @ normal)
    cp.Problem(cp.Minimize(deviation), [mean @ normal - 1 >= np.sqrt(0.6 / 0.4) * deviation]).solve(
        "CLARABEL"
    )
    assert_close(
        model.score_samples(QUERIES) / model.offset_, queries @ normal.value, 5 * CONE_SOLVER_TOLERANCE
    )
    assert np.mean(model.predict(ROWS) == 1) >= 0.6


@pytest.mark.parametrize("nu", [1e-3, 0.23])
def test_ellipsoid_solves_primal(nu):
    model = inlier.Ellipsoid(nu=nu, ridge=1e-10, reject_rate=None).fit(ROWS)
    points, queries = (np.column_stack([rows - 3, np.ones(len(rows))]) for rows in (ROWS, QUERIES))
    shape, threshold, cost = build_primal_ellipsoid(points, nu)
    cp.Problem(cp.Minimize(cost)).solve("CLARABEL")
    assert_close(model.score_samples(QUERIES), 1 - ((queries @ shape.value) * queries).sum(axis=1))
    assert_close(model.offset_, 1 - threshold.value)


@pytest.mark.parametrize(
    ("n_samples", "n_features", "nu"),
    [(8, 50, 0.3), (30, 50, 0), (6000, 4, 0.5), (3000, 3, 0), (1500, 150, 0.1), (50, 3, 1)],
)
def test_ellipsoid_satisfies_kkt_conditions(n_samples, n_features, nu):
    rows = rejection_rates.draw_rows(
        "heavy" if n_features < 100 else "gaussian", n_samples + 10, n_features, 0
    )
    model = inlier.Ellipsoid(nu=nu, reject_rate=None).fit(rows[:n_samples])
    weights = np.zeros(n_samples)
    weights[model.support_] = model.dual_coef_[0]
    offsets = rows - weights @ rows[:n_samples]
    covariance = (offsets[:n_samples].T * weights) @ offsets[:n_samples] + model.ridge_ * np.diag(
        rows[:n_samples].var(axis=0)
    )
    scores = -(np.linalg.solve(covariance, offsets.T).T * offsets).sum(axis=1)
    assert_allclose(model.score_samples(rows), scores, rtol=1e-8)
    assert weights.sum() == pytest.approx(1)
    assert (scores[:n_samples][weights > 0] <= model.offset_ * (1 - 1e-5)).all()
    assert (scores[:n_samples][weights * nu * n_samples < 1 - 1e-9] >= model.offset_).all()


@parametrize_kernels
def test_kernel_ellipsoid_solves_primal(kernel):
    rows = ROWS[:12]
    model = inlier.KernelEllipsoid(nu=0.3, ridge=0.05, reject_rate=None, **kernel).fit(rows)
    features, queries = compute_explicit_features(kernel, rows)
    span = np.linalg.svd(features, full_matrices=False)[2].T
    shape, threshold, cost = build_primal_ellipsoid(features @ span, 0.3)
    cp.Problem(cp.Minimize(cost + 0.05 * cp.trace(shape))).solve("CLARABEL")
    full_solution = span @ shape.value @ span.T + (np.eye(len(span)) - span @ span.T) / 0.05
    assert_close(model.score_samples(QUERIES), -((queries @ full_solution) * queries).sum(axis=1))
    assert_close(model.offset_, -threshold.value)


@pytest.mark.parametrize("nu", [0, 0.2])
def test_kernel_ellipsoid_active_set_solution_is_globally_optimal(nu):
    rows = rejection_rates.draw_rows("clustered", 400, 3, 0)
    model = inlier.KernelEllipsoid(nu=nu, reject_rate=None).fit(rows)
    weights = np.zeros(400)
    weights[model.support_] = model.dual_coef_[0]
    weighted = rbf_kernel(rows, gamma=model.gamma_) * np.sqrt(weights)
    inner = np.sqrt(weights)[:, None] * weighted + model.ridge * np.eye(400)
    scores = ((np.linalg.solve(inner, weighted.T).T * weighted).sum(axis=1) - 1) / model.ridge
    assert_allclose(model.score_samples(rows), scores, rtol=1e-6)
    assert model.rank_ is None
    assert (scores[weights > 0] <= model.offset_ * (1 - 1e-5)).all()
    assert (model.predict(rows[weights * nu * 400 < 1 - 1e-9]) == 1).all()


@pytest.mark.parametrize("n_clusters", [1, 3])
def test_cluster_ellipsoids_solve_primal_per_cluster(n_clusters):
    model = inlier.ClusterEllipsoids(n_clusters=n_clusters, nu=0.23, ridge=1e-12, reject_rate=None).fit(ROWS)
    distances = []
    for label in range(n_clusters):
        members = ROWS[model.labels_ == label]
        whiten = np.linalg.cholesky(np.linalg.inv(np.cov(members.T, bias=True)))
        center, squared_radius = solve_primal_sphere(
            (members - 3) @ whiten, np.full(len(members), 1 / (0.23 * len(members)))
        )
        distances.append(np.linalg.norm((QUERIES - 3) @ whiten - center, axis=1) / np.sqrt(squared_radius))
    assert_close(model.score_samples(QUERIES), -np.min(distances, axis=0))
    assert model.offset_ == -1


@pytest.mark.parametrize(
    "model",
    [
        inlier.EnhancedOneClassSVM(n_clusters=1),
        inlier.ClusterSVDD(),
        inlier.OneClassMPM(),
        inlier.KernelEllipsoid(),
    ],
    ids=repr,
)
def test_precomputed_kernel_equals_named_kernel(model):
    named = clone(model).set_params(gamma=0.3).fit(ROWS)
    precomputed = clone(model).set_params(kernel="precomputed").fit(rbf_kernel(ROWS, gamma=0.3))
    assert_close(
        precomputed.score_samples(rbf_kernel(QUERIES, ROWS, gamma=0.3)), named.score_samples(QUERIES)
    )


@pytest.mark.parametrize(
    ("model", "setting", "size"),
    [
        (inlier.EnhancedOneClassSVM(), "rank", 150),
        (inlier.OneClassMPM(), "rank", 150),
        (inlier.KernelEllipsoid(nu=0.4), "rank", 150),
        (inlier.ClusterSVDD(centers="global"), "sample_size", 300),
        (inlier.MixtureDensity(), "sample_size", 500),
        (inlier.ParzenDensity(bandwidth=2), "sample_size", 500),
    ],
    ids=repr,
)
def test_approximation_is_reported_optional_and_preserves_ranking(model, setting, size):
    rows, queries = np.split(rejection_rates.draw_rows("clustered", 900, 4, 0), [600])
    queries = queries + np.random.default_rng(1).normal(size=queries.shape)
    approximate, exact = (
        clone(model).set_params(cv=2, **{setting: value}).fit(rows) for value in (size, None)
    )
    assert (getattr(approximate, f"{setting}_"), getattr(exact, f"{setting}_")) == (size, None)
    assert spearmanr(approximate.score_samples(queries), exact.score_samples(queries))[0] > 0.99


@pytest.mark.parametrize(
    "model",
    [
        inlier.EnhancedOneClassSVM(rank=100),
        inlier.OneClassMPM(rank=100),
        inlier.Ellipsoid(),
        inlier.KernelEllipsoid(ridge=0.03),
        inlier.ClusterEllipsoids(),
        inlier.MixtureDensity(4),
    ],
    ids=repr,
)
def test_held_out_estimate_approximates_leave_one_out(model):
    rows = prepare_samples(rejection_rates.draw_rows("clustered", 1000, 4, 0))
    full_solution = model._fit_scorer(rows, FitContext())
    in_sample = full_solution.scorer.score(rows.values)
    estimated = full_solution.compute_held_out_scores()
    lowest_scoring = in_sample.argsort()[:40:10]
    refitted = []
    for row in lowest_scoring:
        fold = model._fit_scorer(rows.take(np.delete(np.arange(1000), row)), FitContext(is_fold=True)).scorer
        others = in_sample.argsort()[1:60:2]  # the threshold depends on ranks among similar rows
        drift = np.median(fold.score(rows.values[others]) - in_sample[others])
        refitted.append(fold.score(rows.values[[row]])[0] - drift)
    bias = (in_sample[lowest_scoring] - refitted).sum()
    assert 0.6 * bias < (in_sample - estimated)[lowest_scoring].sum() < 2 * bias


def test_infeasible_c_error_names_minimum():
    with pytest.raises(ValueError, match="is infeasible") as error:
        inlier.ClusterSVDD(C=0.03).fit(ROWS)
    min_bound = float(re.search(r">= (\S+)\.$", str(error.value))[1])
    assert min_bound * inlier.ClusterSVDD(C=min_bound, cv=KFold(3)).fit(ROWS).weights_.sum() == pytest.approx(
        1
    )


def test_infeasible_coverage_error_names_maximum():
    with pytest.raises(ValueError, match="is infeasible") as error:
        inlier.OneClassMPM(coverage=0.9999, reject_rate=None).fit(ROWS)
    max_coverage = float(re.search(r"<= ([\d.]+)", str(error.value))[1])
    model = inlier.OneClassMPM(coverage=max_coverage, reject_rate=None).fit(ROWS)
    assert max_coverage == pytest.approx(model.max_coverage_, abs=1e-4)
    assert model.offset_ > 0


@pytest.mark.parametrize(
    "name", ["EnhancedOneClassSVM", "ClusterEllipsoids", "ClusterSVDD", "MixtureDensity"]
)
def test_excess_cluster_count_error_names_maximum(name):
    setting = "n_components" if name == "MixtureDensity" else "n_clusters"
    rows = np.tile(ROWS[:6], (2, 1))
    with pytest.raises(ValueError, match="only 6 distinct rows"):
        getattr(inlier, name)(**{setting: 7}).fit(rows)
    assert getattr(inlier, name)(**{setting: 6}).fit(rows).predict([[99, 99, 99]]) == -1


@pytest.mark.parametrize("max_precomputed_rows", [0, 4000])
def test_newton_step_solvers_give_same_ellipsoid(monkeypatch, max_precomputed_rows):
    rows, queries = np.split(rejection_rates.draw_rows("gaussian", 320, 60, 0), [300])
    model = inlier.Ellipsoid(reject_rate=None)
    expected = model.fit(rows).score_samples(queries)
    monkeypatch.setattr(log_det, "_MAX_DENSE_ROWS", 0)
    monkeypatch.setattr(log_det, "_MAX_PRECOMPUTED_ROWS", max_precomputed_rows)
    assert_allclose(model.fit(rows).score_samples(queries), expected, rtol=1e-4)


def test_unconverged_ellipsoid_warns(monkeypatch):
    monkeypatch.setattr(log_det, "_MAX_NEWTON_STEPS", 1)
    with pytest.warns(ConvergenceWarning, match="stalled"):
        inlier.Ellipsoid(reject_rate=None).fit(ROWS)


def test_narrow_kernel_keeps_many_support_rows():
    model = inlier.KernelEllipsoid(nu=0, gamma=1e9, rank=100, reject_rate=None).fit(
        rejection_rates.draw_rows("gaussian", 150, 2, 0)
    )
    assert 50 < len(model.support_) == model.rank_


@pytest.mark.filterwarnings("error")
def test_cluster_svdd_refits_held_out_scores_of_high_weight_rows():
    rows = rejection_rates.draw_rows("gaussian", 1103, 30, 0)
    model = inlier.ClusterSVDD().fit(rows, sample_weight=np.append(np.full(3, 3300), np.ones(1100)))
    assert (model.training_scores_[:3] > model.scorer_.score_floor + 1e-3).all()


@pytest.mark.parametrize(
    "method", [m for m in with_role("detector").values() if not m.updates], ids=lambda m: m.name
)
def test_predictions_are_invariant_to_column_order(method):
    rows, queries = np.split(rejection_rates.draw_rows("clustered", 2100, 6, 1), [100])
    order = [3, 0, 5, 1, 4, 2]
    predictions = method.make(scale="standard").fit(rows).predict(queries)
    assert_array_equal(
        method.make(scale="standard").fit(rows[:, order]).predict(queries[:, order]), predictions
    )
