import naive
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.utils.estimator_checks import parametrize_with_checks

import inlier
from inlier import NearestNeighbors
from inlier._algorithms.neighbor_index import DistanceMetric, NeighborIndex
from inlier._core import compute
from inlier._core.compute import compute_reconstruction_weights, find_neighbors
from inlier._utils import parallel

FLOAT64_TOLERANCE = 1e-12


def assert_neighbors_match(model, queries, expected, k, **tolerance):
    distances, neighbors = model.kneighbors(queries, k)
    tolerance = tolerance or {"rtol": FLOAT64_TOLERANCE}
    assert_allclose(distances, np.sort(expected)[:, :k], **tolerance)
    assert_allclose(np.take_along_axis(expected, neighbors, axis=1), distances, **tolerance)
    assert (np.diff(np.sort(neighbors)) > 0).all()


@parametrize_with_checks([NearestNeighbors(n_neighbors=2)])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize("kind", naive.STRESS_DISTRIBUTIONS)
@pytest.mark.parametrize(("n_samples", "n_features"), [(1, 1), (63, 2), (65, 70), (700, 9), (9000, 3)])
def test_search_matches_brute_force(metric, kind, n_samples, n_features):
    rows = naive.make_stress_rows(kind, n_samples + 70, n_features)
    model = NearestNeighbors(metric=metric).fit(rows[:n_samples])
    queries = rows[-83:]
    for k in {min(k, n_samples) for k in (1, 10, 17, 200, 600)}:
        assert_neighbors_match(model, queries, naive.compute_distances(metric, queries, rows[:n_samples]), k)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "nan_euclidean"])
@pytest.mark.parametrize("kind", naive.STRESS_DISTRIBUTIONS)
def test_exhaustive_search_is_bitwise_equal_to_tree(metric, kind):
    rows = naive.make_stress_rows(kind, 240, 5)
    if metric == "nan_euclidean":
        rows[np.random.default_rng(0).random(rows.shape) < 0.5] = np.nan
    index = NeighborIndex(DistanceMetric(metric), rows[:40])
    single_results = [index.find_neighbors(query[None], 7) for query in rows]
    assert "_tree" not in vars(index._search_index)
    for batch_result, single_result in zip(
        index.find_neighbors(rows, 7), zip(*single_results, strict=True), strict=True
    ):
        assert_array_equal(batch_result, np.vstack(single_result))
    assert "_tree" in vars(index._search_index)


@pytest.mark.parametrize(("n_samples", "k"), [(30, 4), (700, 4), (700, 600)])
def test_find_neighbors_on_plain_arrays_matches_reference(n_samples, k):
    rows = naive.make_stress_rows("gaussian", n_samples, 3)
    queries = naive.make_stress_rows("gaussian", 11, 3, seed=1)
    expected = cdist(queries, rows)
    distances, indices = find_neighbors(queries, rows, k)
    assert_array_equal(indices, expected.argsort()[:, :k])
    assert_allclose(distances, np.sort(expected)[:, :k], rtol=FLOAT64_TOLERANCE)


def test_search_spans_multiple_branch_groups():
    rows = naive.make_stress_rows("cauchy", 300_040, 2)
    model = NearestNeighbors().fit(rows[40:])
    assert_neighbors_match(model, rows[:40], cdist(rows[:40], rows[40:]), 3)


def test_large_offset_preserves_small_distances():
    model = NearestNeighbors(2).fit(1e9 + np.array([[0.0], [3], [10]]))
    distances, neighbors = model.kneighbors([[1e9 + 2]])
    assert (distances.tolist(), neighbors.tolist()) == ([[1, 2]], [[1, 0]])


def test_search_is_exact_beyond_float32_range():
    rows = naive.make_stress_rows("gaussian", 500, 3)
    queries = rows[:20] * 10.0 ** np.arange(0, 100, 5)[:, None]
    assert_neighbors_match(NearestNeighbors().fit(rows), queries, cdist(queries, rows), 4)


@pytest.mark.parametrize("missing", [0.0, 0.1, 0.7])
def test_nan_euclidean_matches_reference(missing):
    rng = np.random.default_rng(0)
    rows = np.where(rng.random((1100, 4)) < missing, np.nan, rng.normal(size=(1100, 4)))
    expected = naive.compute_distances("nan_euclidean", rows[1000:], rows[:1000])
    assert_neighbors_match(
        NearestNeighbors(metric="nan_euclidean").fit(rows[:1000]), rows[1000:], expected, 7, atol=1e-6
    )


def test_cosine_mahalanobis_and_callable_match_scipy():
    rows = naive.make_stress_rows("gaussian", 400, 5) @ np.triu(np.ones((5, 5)))
    train = rows[:350]
    queries = rows[350:]
    inverse = np.linalg.inv(np.cov(train.T, bias=True))
    mahalanobis = cdist(queries, train, "mahalanobis", VI=inverse)
    for metric, parameters, expected, rtol in [
        ("cosine", None, cdist(queries, train, "cosine"), 1e-9),
        ("mahalanobis", {"VI": inverse}, mahalanobis, 1e-9),
        ("mahalanobis", None, mahalanobis, 1e-4),
        (
            lambda a, b, p: np.abs(a - b).max() * p,
            {"p": 2},
            2 * cdist(queries, train, "chebyshev"),
            FLOAT64_TOLERANCE,
        ),
    ]:
        assert_neighbors_match(
            NearestNeighbors(metric=metric, metric_params=parameters).fit(train),
            queries,
            expected,
            6,
            rtol=rtol,
        )


@pytest.mark.parametrize("name", ["rbf", "laplacian", "linear", "poly"])
def test_kernel_metric_is_feature_space_distance(name):
    rows = naive.make_stress_rows("gaussian", 200, 3)
    gram = naive.compute_kernel(name, rows, rows, gamma=0.3, coef0=1)
    expected = np.sqrt(np.abs(gram.diagonal()[:, None] - 2 * gram + gram.diagonal()))[150:, :150]
    model = NearestNeighbors(metric="kernel", metric_params={"kernel": name, "gamma": 0.3, "coef0": 1})
    assert_neighbors_match(model.fit(rows[:150]), rows[150:], expected, 5, rtol=1e-9)


@pytest.mark.parametrize("kind", ["gaussian", "repeated"])
def test_training_queries_exclude_self_matches(kind):
    rows = naive.make_stress_rows(kind, 300, 3)
    expected = cdist(rows, rows) + np.diag(np.full(300, np.inf))
    assert_neighbors_match(NearestNeighbors().fit(rows), None, expected, 5)


def test_search_is_invariant_to_row_order_and_threads(monkeypatch):
    rows = naive.make_stress_rows("discrete", 3000, 6)
    distances, neighbors = NearestNeighbors(n_jobs=1).fit(rows).kneighbors(rows[:500] + 0.5)
    monkeypatch.setattr(parallel, "_MIN_PARALLEL_OPERATIONS", 1e3)
    reversed_distances, reversed_neighbors = (
        NearestNeighbors(n_jobs=3).fit(rows[::-1]).kneighbors(rows[:500] + 0.5)
    )
    assert_array_equal(reversed_distances, distances)
    assert_array_equal(rows[::-1][reversed_neighbors], rows[neighbors])


def test_tie_iterator_includes_all_tied_rows():
    rows = np.unique(naive.make_stress_rows("discrete", 2000, 4), axis=0)
    expected = cdist(rows, rows) + np.diag(np.full(len(rows), np.inf))
    counts = np.zeros(len(rows))
    for queries, distances, _ in NeighborIndex(DistanceMetric(), rows).iter_neighbors_with_ties(None, 2):
        counts[queries] += (distances <= distances[:, 1:2]).sum(axis=1)
    assert_array_equal(counts, (expected <= np.sort(expected)[:, 1:2]).sum(axis=1))


@pytest.mark.parametrize(("k", "n_features"), [(1, 3), (4, 9), (5, 5), (30, 2)])
def test_reconstruction_matches_per_row_solve(k, n_features):
    rows = naive.make_stress_rows("gaussian", 113, n_features)
    neighbor_indices = NearestNeighbors(k).fit(rows[13:]).kneighbors(rows[:13], return_distance=False)
    weights, residuals = compute_reconstruction_weights(rows[:13], rows[13:], neighbor_indices, 0.01)
    for query, indices, query_weights, residual in zip(
        rows, neighbor_indices, weights, residuals, strict=False
    ):
        expected = naive.solve_reconstruction(query, rows[13:][indices], 0.01)
        assert_allclose([*query_weights, residual], [*expected[0], expected[1]], atol=1e-10)


def test_saved_model_returns_same_neighbors(tmp_path):
    rows = naive.make_stress_rows("repeated", 300, 3)
    model = NearestNeighbors(metric="mahalanobis").fit(rows)
    inlier.save(model, tmp_path / "model")
    assert_array_equal(inlier.load(tmp_path / "model").kneighbors(rows + 1), model.kneighbors(rows + 1))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_neighbors": 9}, "only 4 rows"),
        ({"metric": "l7"}, "must be one of"),
        ({"metric_params": {"p": 3}}, "no parameter 'p'"),
        ({"metric": lambda a, b: np.nan, "n_neighbors": 1}, "negative or missing"),
        ({"n_jobs": 0}, "n_jobs"),
    ],
)
def test_invalid_parameters_raise_specific_errors(settings, message):
    with pytest.raises(ValueError, match=message):
        NearestNeighbors(**settings).fit(np.eye(4)).kneighbors(np.eye(4))


@pytest.mark.parametrize("kind", naive.STRESS_DISTRIBUTIONS)
@pytest.mark.parametrize("n_features", [3, 70])
def test_incomplete_queries_among_complete_rows_match_exhaustive_search(kind, n_features):
    rows = naive.make_stress_rows(kind, 1101, n_features)
    queries = np.where(np.random.default_rng(0).random((101, n_features)) < 0.4, np.nan, rows[1000:])
    queries[0] = np.nan
    all_indices = np.tile(np.arange(1000), (101, 1))
    term_type = compute.TERM_NAN_SQUARED_DIFFERENCE
    expected = compute.compute_indexed_distances(term_type, queries, rows[:1000], all_indices)
    distances, neighbors = compute.find_neighbors(queries, rows[:1000], 7, term_type)
    assert_array_equal(neighbors, expected.argsort(kind="stable")[:, :7])
    assert_array_equal(distances, np.sort(expected)[:, :7])
