import naive
import numpy as np
import pytest
import rejection_rates
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist, pdist

from inlier import AutoDetector, OneClassKNN

ROWS = np.random.default_rng(0).normal(size=(200, 2))


def test_scores_equal_hand_computed_example():
    model = OneClassKNN(2, ratio=0.525).fit([[0, 0], [3, 4], [6, 8]])
    assert model.mean_distance_ == pytest.approx(20 / 3)
    assert model.score_samples([[0, 4]]) == pytest.approx(-0.525)
    assert model.ratio_ == 0.525
    assert model.predict([[0, 3.999], [0, 4.1]]).tolist() == [1, -1]


def test_row_on_boundary_is_accepted():
    assert OneClassKNN(1, ratio=0.5).fit([[0], [4]]).predict([[2], [6], [6.01]]).tolist() == [1, 1, -1]


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
def test_scores_and_held_out_scores_equal_brute_force(metric):
    model = OneClassKNN(4, metric=metric).fit(ROWS[:150])
    distances = np.sort(naive.compute_distances(metric, ROWS, ROWS[:150]))
    mean = distances[:150, 1:].mean()
    assert_allclose(model.score_samples(ROWS[150:]), -distances[150:, :4].mean(axis=1) / mean, rtol=1e-6)
    assert_allclose(model.training_scores_, -distances[:150, 1:5].mean(axis=1) / mean, rtol=1e-6)
    assert_allclose(model.explain(ROWS[150:]).sum(axis=1), -model.score_samples(ROWS[150:]))


def test_duplicates_count_as_neighbors_and_are_held_out_together():
    rows = np.vstack([ROWS[:50], ROWS[:9], ROWS[:3]])
    model = OneClassKNN(3).fit(rows)
    distances = cdist(rows, rows)
    mean = pdist(rows)[pdist(rows) > 0].mean()
    assert_allclose(
        model.score_samples(ROWS[50:]), -np.sort(cdist(ROWS[50:], rows))[:, :3].mean(axis=1) / mean
    )
    assert_allclose(
        model.training_scores_,
        -np.sort(np.where(distances > 0, distances, np.inf))[:, :3].mean(axis=1) / mean,
    )


def test_default_k_depends_on_row_count():
    assert [OneClassKNN().fit(ROWS[:n_samples]).n_neighbors_ for n_samples in (5, 30, 60, 200)] == [
        1,
        1,
        3,
        5,
    ]


def test_mahalanobis_rejects_deviation_in_constant_or_collinear_column():
    model = OneClassKNN(metric="mahalanobis").fit(np.column_stack([ROWS, ROWS.sum(axis=1), np.ones(200)]))
    assert model.predict([[0, 0, 0, 1], [0, 0, 0.5, 1], [0, 0, 0, 1.5]]).tolist() == [1, -1, -1]


def test_mahalanobis_threshold_attains_reject_rate():
    ratios, errors = rejection_rates.measure_rate_ratios(
        lambda: OneClassKNN(metric="mahalanobis"), "gaussian", 60, 20, 20
    )
    assert rejection_rates.is_rate_within_bounds(ratios, errors, 0.75), ratios


def test_incomplete_row_is_scored_on_observed_values():
    model = OneClassKNN(metric="nan_euclidean", scale="standard").fit(np.where(ROWS > 2, np.nan, ROWS))
    assert model.predict([[0, np.nan], [30, np.nan], [np.nan, np.nan]]).tolist() == [1, -1, -1]


@pytest.mark.parametrize("n_samples", [15, 200])
def test_reject_rate_interval_covers_realized_rate(n_samples):
    covered = []
    for seed in range(150):
        rows = rejection_rates.draw_rows("gaussian", n_samples + 4000, 6, seed)
        model = OneClassKNN().fit(rows[:n_samples])
        low, high = model.reject_rate_interval()
        covered.append(low <= np.mean(model.predict(rows[n_samples:]) == -1) <= high)
    assert np.mean(covered) == pytest.approx(0.9, abs=0.08)


def test_invalid_parameter_error_names_cause():
    with pytest.raises(ValueError, match="only 5 rows"):
        OneClassKNN(6).fit(ROWS[:5])
    with pytest.raises(ValueError, match="requires an intrinsic boundary"):
        OneClassKNN(reject_rate=None).fit(ROWS)
    with pytest.raises(ValueError, match="more groups"):
        OneClassKNN().fit(ROWS, groups=np.zeros(200))


@pytest.mark.parametrize("model", [OneClassKNN(metric="nan_euclidean"), AutoDetector()], ids=["knn", "auto"])
def test_threshold_excludes_unscorable_samples(model):
    missing = np.nan
    rows = np.vstack(
        [
            np.column_stack([ROWS[:12], np.full(12, missing)]),
            [[missing, missing, 1.0], [missing, missing, missing]],
        ]
    )
    assert model.fit(rows).predict([[0, 0, missing], [1e4, 1e4, missing]]).tolist() == [1, -1]


def test_tied_held_out_scores_still_reject_far_rows():
    assert OneClassKNN().fit([[0.0], [1.0], [2.0]]).predict([[1.5], [3.0], [90.0]]).tolist() == [1, 1, -1]
