import naive
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from inlier import NearestNeighbors
from inlier._core import compute, quantized_search
from inlier._core.candidate_buffer import compute_indexed_distances
from inlier._core.packed_bytes import HAS_BYTE_DOT_PRODUCT
from inlier._core.partition import estimate_center_and_scale
from inlier._core.projection import RESIDUAL_WIDTH, balance_axes, fit_principal_axes, project_rows
from inlier._core.quantization import fit_quantizer, quantize_rows
from inlier._core.quantized_search import query_quantized_rows
from inlier._core.search_costs import estimate_projection_break_even
from inlier._core.tiles import TERM_ABSOLUTE_DIFFERENCE, TERM_SQUARED_DIFFERENCE
from inlier._utils import parallel

pytestmark = pytest.mark.skipif(not HAS_BYTE_DOT_PRODUCT, reason="this processor always uses the tree")


def search_exhaustively(rows, queries, k, term_type):
    distances = compute_indexed_distances(
        term_type, queries, rows, np.tile(np.arange(len(rows)), (len(queries), 1))
    )
    neighbors = distances.argsort(kind="stable")[:, :k]
    return np.take_along_axis(distances, neighbors, axis=1), neighbors


def fit_axes(rows, n_components):
    center, scale = estimate_center_and_scale(rows)
    sample = np.clip((rows[:100] - center) * scale, -100, 100).astype(np.float32)
    return balance_axes(fit_principal_axes(sample, n_components))


def make_embeddings(n_samples, n_features):
    """Return rotated rows whose variances decay by a power law."""
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.normal(size=(n_features, n_features))).Q
    return rng.normal(size=(n_samples, n_features)) / np.arange(10, n_features + 10) @ rotation


def assert_scan_is_exact(rows, queries, k):
    """Compare the Euclidean, Manhattan and, if the shape allows it, projected scans with brute force."""
    settings = [(TERM_SQUARED_DIFFERENCE, None), (TERM_ABSOLUTE_DIFFERENCE, None)]
    if min(rows.shape) >= 28:
        settings.append((TERM_SQUARED_DIFFERENCE, fit_axes(rows, 28)))
    for term_type, axes in settings:
        quantizer = fit_quantizer(rows, term_type, axes)
        result = query_quantized_rows(quantizer, quantize_rows(quantizer, rows), queries, k)
        assert_array_equal(result, search_exhaustively(rows, queries, k, term_type))


@pytest.mark.parametrize("kind", naive.STRESS_DISTRIBUTIONS)
@pytest.mark.parametrize(("n_samples", "n_features"), [(1, 1), (65, 3), (1500, 17), (1300, 28), (700, 131)])
def test_scan_is_bitwise_equal_to_exhaustive_search(kind, n_samples, n_features):
    rows = naive.make_stress_rows(kind, n_samples + 20, n_features)
    for k in {min(k, n_samples) for k in (1, 10, 17, 200)}:
        assert_scan_is_exact(rows[:n_samples], rows[-31:], k)


@pytest.mark.parametrize("separation", [3, 1e3, 1e7])
def test_scan_is_exact_on_clusters_that_span_many_leaves(separation):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(5100, 32)) + separation * rng.normal(size=(15, 32))[rng.integers(15, size=5100)]
    rows[-5:] *= 10
    assert_scan_is_exact(rows[:5001], rows[5001:], 10)


@pytest.mark.parametrize("unit", [1e-90, 1.0, 1e60])
def test_scan_is_exact_at_extreme_magnitudes(unit):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(1000, 40))
    rows[::7] *= 10.0 ** rng.integers(-40, 38, (143, 1))
    assert_scan_is_exact(rows[:800] * unit, rows[700:] * unit, 5)


@pytest.mark.parametrize("rank", [3, 28, 200])
def test_scan_is_exact_on_embeddings_with_duplicates_and_far_rows(rank):
    rows = make_embeddings(1500, rank) @ np.linalg.qr(np.random.default_rng(1).normal(size=(200, rank))).Q.T
    rows[100:130] = rows[0]
    rows[130:160] = rows[1] * (1 + 1e-9 * np.arange(30)[:, None])
    rows[160:180] *= 10.0 ** np.arange(-40, 40, 4)[:, None]
    queries = np.vstack([rows[:5], rows[155:180], rows[1400:1420]])
    for k in 1, 10:
        assert_scan_is_exact(rows[:1400], queries, k)
    expected = np.sort(naive.compute_distances("euclidean", queries, rows[:1400]))[:, :10]
    assert_allclose(search_exhaustively(rows[:1400], queries, 10, TERM_SQUARED_DIFFERENCE)[0], expected)


@pytest.mark.parametrize("rank", [3, 200])
def test_projection_error_is_within_its_bound(rank):
    rows = make_embeddings(300, rank) @ np.random.default_rng(1).normal(size=(rank, 200))
    axes = fit_axes(rows, 28)
    left, _, right = np.linalg.svd(axes.astype(np.float64), full_matrices=False)
    orthonormal_axes = left @ right
    components = rows @ orthonormal_axes
    residuals = np.linalg.norm(rows - components @ orthonormal_axes.T, axis=1, keepdims=True)
    expected = np.hstack([components, residuals.repeat(RESIDUAL_WIDTH, axis=1) / np.sqrt(RESIDUAL_WIDTH)])
    norms = np.linalg.norm(rows, axis=1)
    projected, errors = project_rows(rows.astype(np.float32), norms.astype(np.float32), axes)
    assert (np.linalg.norm(projected - expected, axis=1) <= errors).all()
    assert (errors < 0.02 * norms).all()


@pytest.mark.parametrize("levels", [(99, 102, 127), (20, 23, 90)])
def test_scan_is_exact_with_worst_case_quantization_error(levels):
    # Each value is almost midway between two 8-bit levels, so the error bound is tight.
    low, high, maximum = levels
    rng = np.random.default_rng(0)
    half = (rng.integers(low, high, (600, 64)) + rng.choice([-0.499, 0.499], (600, 1))) * rng.choice(
        [-1, 1], 64
    )
    half[:, 0] = maximum
    rows = np.vstack([half, -half, np.zeros((1300, 64))])
    assert_scan_is_exact(rows, half[:50] + 0.001, 3)


def test_failed_optimistic_bound_triggers_rescan(monkeypatch):
    # This factor sets the optimistic upper bound equal to the lower bound.
    monkeypatch.setattr(quantized_search, "_ERROR_BOUND_FACTOR", -np.sqrt(131))
    rows = naive.make_stress_rows("gaussian", 1540, 131)
    assert_scan_is_exact(rows[:1500], rows[1500:], 10)


@pytest.mark.parametrize("width", [1, 2, 4, 9, 33, 64, 128])
def test_equal_adjacent_features_do_not_overflow_int16(width):
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (20, 1))
    rows = signs * (np.arange(128) < width) * np.linspace(1, 2, 20)[:, None]
    assert_scan_is_exact(np.vstack([rows, np.zeros((30, 128))]), rows * 1.01, 2)


def test_maximal_dot_products_do_not_overflow():
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (6, 140_000))
    rows = np.vstack([signs, -signs, np.zeros((3, 140_000))])
    assert_scan_is_exact(rows, signs[:2] * 0.9, 2)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_scan_is_invariant_to_batching_and_threads(monkeypatch, metric):
    rows = naive.make_stress_rows("gaussian", 3000, 200)
    model = NearestNeighbors(5, metric, n_jobs=1).fit(rows[300:])
    queries = rows[:300]
    batch_result = model.kneighbors(queries)
    assert "_tree" not in vars(model.index_._search_index)
    assert_allclose(
        batch_result[0], np.sort(naive.compute_distances(metric, queries, rows[300:]))[:, :5], rtol=1e-12
    )
    assert_array_equal(np.hstack([model.kneighbors(query[None]) for query in queries]), batch_result)
    monkeypatch.setattr(parallel, "_MIN_PARALLEL_OPERATIONS", 1e3)
    assert_array_equal(
        NearestNeighbors(5, metric, n_jobs=3).fit(rows[300:]).kneighbors(queries), batch_result
    )


@pytest.mark.parametrize(
    ("metric", "term_type"), [("euclidean", TERM_SQUARED_DIFFERENCE), ("manhattan", TERM_ABSOLUTE_DIFFERENCE)]
)
def test_far_queries_do_not_build_tree(metric, term_type):
    rows = naive.make_stress_rows("gaussian", 3000, 200)
    queries = rows[:40] * np.tile([1.01, 1e30], 20)[:, None]
    model = NearestNeighbors(5, metric).fit(rows)
    assert_array_equal(model.kneighbors(queries), search_exhaustively(rows, queries, 5, term_type))
    assert "_tree" not in vars(model.index_._search_index)


@pytest.mark.parametrize("is_isotropic", [False, True])
def test_projection_is_selected_after_break_even_unless_isotropic(is_isotropic):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(9000, 256))
    if not is_isotropic:
        rows += rng.normal(size=(9000, 24)) @ rng.normal(size=(24, 256))
    index = compute.SearchIndex(rows[:6000])
    queries = rows[6000 : 6000 + int(estimate_projection_break_even(index.rows))]
    expected = index.find_neighbors(queries, 3)
    assert index._quantized[0].axes is None
    assert_array_equal(index.find_neighbors(queries, 3), expected)
    assert (index._quantized[0].axes is None) == is_isotropic
    assert "_tree" not in vars(index)


@pytest.mark.parametrize("shape", ["one large feature", "far clusters", "a plane"])
def test_low_intrinsic_dimension_selects_tree(shape):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(3000, 200))
    rows = {
        "one large feature": rows * np.append(1000, np.ones(199)),
        "far clusters": rows + 30 * rows[rng.integers(10, size=3000)],
        "a plane": rows[:, :2] @ rows[:2],
    }[shape]
    model = NearestNeighbors().fit(rows)
    model.kneighbors(rows[:5])
    assert model.index_._search_index._quantized is None


def test_rank_12_data_selects_scan():
    rng = np.random.default_rng(0)
    model = NearestNeighbors().fit(rng.normal(size=(3000, 12)) @ rng.normal(size=(12, 300)))
    model.kneighbors(np.zeros((1, 300)))
    assert "_tree" not in vars(model.index_._search_index)


def test_cosine_search_handles_duplicates_multiples_and_zeros():
    rows = naive.make_stress_rows("gaussian", 3000, 200)
    rows[1] = rows[0]
    rows[2] = rows[0] * 2.0**-600
    rows[3] = 0
    rows[4, :100] = rows[5, :100]
    distances, neighbors = NearestNeighbors(4, "cosine").fit(rows).kneighbors(rows[:30])
    assert (sorted(neighbors[0, :3]), distances[0, 2]) == ([0, 1, 2], 0)
    assert_allclose(distances[3], [0, 1, 1, 1])
    expected = np.sort(cdist(rows[4:30], rows[[0, 0, 0, *range(4, 3000)]], "cosine"))[:, :4]
    assert_allclose(distances[4:], expected, atol=1e-14)
