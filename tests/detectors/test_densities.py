import numpy as np
import pytest
import rejection_rates
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from scipy.special import logsumexp
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture
from sklearn.neighbors import KernelDensity

from inlier import MixtureDensity, ParzenDensity


def compute_log_density(queries, rows, bandwidth, weights):
    terms = -cdist(queries, rows, "sqeuclidean") / (2 * bandwidth**2)
    normalized_weights = weights / weights.sum(axis=-1, keepdims=True)
    return logsumexp(terms, axis=1, b=normalized_weights) - rows.shape[1] / 2 * np.log(
        2 * np.pi * bandwidth**2
    )


def test_parzen_equals_scikit_learn_kernel_density():
    rows, queries = np.split(rejection_rates.draw_rows("gaussian", 300, 3, 0), [250])
    expected = KernelDensity(bandwidth=0.7).fit(rows).score_samples(queries)
    assert_allclose(ParzenDensity(bandwidth=0.7).fit(rows).score_samples(queries), expected, rtol=1e-9)


@pytest.mark.parametrize(
    ("n_samples", "n_features", "bandwidth"), [(3, 1, 1.0), (1100, 2, 0.01), (70, 600, 0.3)]
)
def test_parzen_is_exact_when_every_kernel_underflows(n_samples, n_features, bandwidth):
    rows = rejection_rates.draw_rows("heavy", n_samples, n_features, 0) + 1e6
    weights = np.arange(1.0, n_samples + 1)
    queries = (
        1e6 + rejection_rates.draw_rows("gaussian", 37, n_features, 1) * np.geomspace(0.1, 1e4, 37)[:, None]
    )
    model = ParzenDensity(bandwidth=bandwidth).fit(rows, sample_weight=weights)
    assert_allclose(
        model.score_samples(queries), compute_log_density(queries, rows, bandwidth, weights), rtol=1e-10
    )
    leave_one_out = compute_log_density(rows, rows, bandwidth, weights * (1 - np.eye(n_samples)))
    assert_allclose(model.training_scores_, leave_one_out, rtol=1e-9)


@pytest.mark.parametrize("shape", rejection_rates.SHAPES)
def test_parzen_bandwidth_maximizes_leave_one_out_likelihood(shape):
    rows = rejection_rates.draw_rows(shape, 120, 3, 0)
    bandwidths = ParzenDensity().fit(rows).bandwidth_ * np.array([1, 0.3, 0.97, 1.03, 3])
    assert (
        np.argmax(
            [compute_log_density(rows, rows, bandwidth, 1 - np.eye(120)).sum() for bandwidth in bandwidths]
        )
        == 0
    )


def test_parzen_bandwidth_is_robust_to_one_outlier():
    rows = rejection_rates.draw_rows("gaussian", 120, 3, 0)
    contaminated = ParzenDensity().fit(np.vstack([rows, [9e6, 0, 0]]))
    assert contaminated.bandwidth_ == pytest.approx(ParzenDensity().fit(rows).bandwidth_, rel=0.01)


def test_mixture_equals_scikit_learn_on_overlapping_components():
    random = np.random.default_rng(0)
    rows = random.normal(size=(1000, 2)) * [1, 2] + np.array([[0, 0], [4, 3], [8, -3]])[np.arange(1000) % 3]
    rows /= rows.std(axis=0)
    model = MixtureDensity(3, ridge=1e-6, tol=1e-11).fit(rows)
    reference = GaussianMixture(3, tol=1e-11, max_iter=500, random_state=0).fit(rows)
    assert_allclose(model.score_samples(rows), reference.score_samples(rows), atol=2e-3)
    assert model.bic_ == pytest.approx(reference.bic(rows), abs=1e-3)
    rescaled = MixtureDensity(3, ridge=1e-6, tol=1e-11).fit(rows * [1, 100])
    assert_allclose(rescaled.score_samples(rows * [1, 100]), model.score_samples(rows) - np.log(100))


@pytest.mark.parametrize("n_components", [1, 2, 5])
def test_bic_selects_component_count(n_components):
    rows = 9 * np.eye(5)[np.arange(1000) % n_components] + np.random.default_rng(0).normal(size=(1000, 5))
    assert MixtureDensity().fit(rows).n_components_ == n_components


def test_unconverged_em_warns():
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        MixtureDensity(3, max_iter=2, tol=1e-12).fit(rejection_rates.draw_rows("gaussian", 1000, 2, 0))
