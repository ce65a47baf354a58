import numpy as np
import pytest
import rejection_rates
from numpy.testing import assert_allclose, assert_array_equal
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import pdist
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.pairwise import rbf_kernel

from inlier._algorithms import clustering
from inlier._algorithms.kernels import Kernel, KernelGram
from inlier._algorithms.low_rank import fit_nystrom_basis
from inlier._data.samples import draw_priority_sample, prepare_samples


def make_clusters(n_clusters, cluster_size, n_features, seed):
    rng = np.random.default_rng(seed)
    centers = rng.uniform(size=(n_clusters, n_features))
    centers *= 12 / pdist(centers).min() if n_clusters > 1 else 1
    labels = np.repeat(np.arange(n_clusters), rng.integers(cluster_size // 2, 2 * cluster_size, n_clusters))
    return centers[labels] + rng.normal(size=(len(labels), n_features)), labels


def test_weighted_linkage_matches_scipy_on_repeated_rows():
    rows = rejection_rates.draw_rows("heavy", 150, 3, 0)
    multiplicities = np.arange(150) % 4 + 1
    hierarchy = clustering.build_hierarchy(rows, multiplicities / 150)
    expected = linkage(rows.repeat(multiplicities, axis=0), "ward")
    assert_allclose(hierarchy.merge_distances, expected[::-1, 2][:149])
    for n_clusters in 2, 7, 60:
        expected_labels = fcluster(expected, n_clusters, "maxclust")
        assert (
            adjusted_rand_score(hierarchy.cut_tree(n_clusters).repeat(multiplicities), expected_labels) == 1
        )


def test_tied_distances_give_requested_cluster_count():
    grid = prepare_samples(np.indices((6, 6, 6), np.float64).reshape(3, -1).T.copy())
    assert [len(set(clustering.find_clusters(grid, n_clusters).labels)) for n_clusters in (2, 9, 216)] == [
        2,
        9,
        216,
    ]


def test_knee_minimizes_two_line_fit_error():
    def compute_line_error(heights):
        positions = np.arange(len(heights))
        residuals = heights - np.polyval(np.polyfit(positions, heights, 1), positions)
        return len(heights) * np.sqrt(np.mean(residuals**2))

    for seed in range(10):
        heights = -np.sort(-(np.random.default_rng(seed).exponential(size=20) ** 2))
        errors = [
            compute_line_error(heights[:cut]) + compute_line_error(heights[cut:]) for cut in range(2, 19)
        ]
        assert clustering.find_knee(heights) == np.argmin(errors) + 3


@pytest.mark.parametrize("n_clusters", range(1, 11))
def test_auto_recovers_separated_clusters(n_clusters):
    for seed, (cluster_size, n_features) in enumerate([(20, 2), (60, 2), (40, 5), (30, 20), (100, 3)]):
        rows, labels = make_clusters(n_clusters, cluster_size, n_features, seed)
        prepared = prepare_samples(rows)
        predicted = clustering.find_clusters(prepared, "auto").labels[prepared.inverse_indices]
        assert adjusted_rand_score(predicted, labels) == 1


@pytest.mark.parametrize("shape", [(15, 50), (30, 500), (300, 1), (1000, 2)])
def test_anisotropic_gaussian_is_one_cluster(shape):
    rows = np.random.default_rng(0).normal(size=shape) * np.geomspace(1, 30, shape[1])
    assert clustering.find_clusters(prepare_samples(rows), "auto").n_clusters == 1


def test_large_input_uses_micro_clusters_unless_exact(monkeypatch):
    monkeypatch.setattr(clustering, "MAX_EXACT_LINKAGE_ROWS", 500)
    rows = prepare_samples(make_clusters(6, 200, 3, 0)[0])
    grouped = clustering.find_clusters(rows, "auto")
    exact = clustering.find_clusters(rows, "auto", exact=True)
    assert (grouped.n_groups, exact.n_groups, grouped.n_clusters) == (1000, None, 6)
    assert adjusted_rand_score(grouped.labels, exact.labels) == 1


def test_priority_sample_preserves_large_weights():
    weights = np.append(np.full(999, 0.6 / 999), 0.4)
    indices, sample_weights = draw_priority_sample(weights, 100)
    assert_array_equal(indices, [*range(99), 999])
    assert sample_weights[-1] == pytest.approx(0.4, abs=0.005)


@pytest.mark.parametrize(("rank", "error"), [(300, 1e-9), (100, 1e-3)])
def test_coordinates_reproduce_the_kernel(rank, error):
    rows = rejection_rates.draw_rows("clustered", 300, 2, 0)
    basis = fit_nystrom_basis(KernelGram(Kernel("rbf", 0.1), rows), np.full(300, 1 / 300), rank)
    coordinates = basis.compute_coordinates(np.arange(300))
    assert np.abs(coordinates @ coordinates.T - rbf_kernel(rows, gamma=0.1)).max() < error
    assert basis.is_exact == (rank == 300)
