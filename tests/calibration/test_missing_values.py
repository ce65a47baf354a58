"""The false-positive rate and score consistency for rows with missing values."""

import pickle

import numpy as np
import pytest
import rejection_rates
from numpy.testing import assert_allclose, assert_array_equal

import inlier
from inlier._data.validation import fit_completeness_rule
from inlier.calibration.missing import impute_gaussian_copula

DETECTORS = {
    "auto": inlier.AutoDetector,
    "knn": lambda: inlier.OneClassKNN(metric="nan_euclidean"),
    "llr": lambda: inlier.OneClassLLR(metric="nan_euclidean"),
}
parametrize_detectors = pytest.mark.parametrize("make_detector", DETECTORS.values(), ids=DETECTORS)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@parametrize_detectors
@pytest.mark.parametrize("training_missing_fraction", [0, 0.3, 0.6])
def test_reject_rate_holds_at_any_missing_fraction(make_detector, training_missing_fraction, rng):
    rates = []
    for _ in range(2):
        model = (
            make_detector()
            .fit(rejection_rates.mask_values(rng, rng.normal(size=(500, 10)), training_missing_fraction))
            .with_reject_rate(0.1)
        )
        batches = [
            rejection_rates.mask_values(rng, rng.normal(size=(500, 10)), fraction)
            for fraction in (0, 0.2, 0.5)
        ]
        rates.append(
            [np.mean(model.predict(new_rows[~model.lacks_values(new_rows)]) == -1) for new_rows in batches]
        )
    assert_allclose(np.mean(rates, axis=0), 0.1, atol=0.05)


@parametrize_detectors
@pytest.mark.parametrize("row_count", [1, 2, 15, 200])
def test_mostly_missing_row_is_rejected(make_detector, row_count, rng):
    rows = rng.normal(size=(row_count, 10))
    incomplete_rows = np.where(np.arange(10) < np.arange(5)[:, None], rows[0], np.nan)
    fitted = make_detector().fit(rows)
    assert fitted.lacks_values(incomplete_rows).all()
    assert np.abs(fitted.score_samples(incomplete_rows)).max() < 1e3 + 2 * abs(fitted.offset_)
    assert np.abs(fitted.explain(incomplete_rows)).max() < 1e4 + abs(fitted.offset_)
    for rate in 0.05, 1e-9:
        model = fitted.with_reject_rate(rate)
        assert (model.predict(incomplete_rows) == -1).all()
        assert (model.p_values(incomplete_rows) < rate).all()


@parametrize_detectors
@pytest.mark.parametrize("training_missing_fraction", [0, 0.2])
def test_scores_of_incomplete_rows_are_consistent(make_detector, training_missing_fraction, rng, tmp_path):
    rows = rejection_rates.mask_values(rng, rng.normal(size=(80, 6)), training_missing_fraction)
    new_rows = rejection_rates.mask_values(rng, rng.normal(scale=1.5, size=(40, 6)), 0.3)
    model = make_detector().fit(rows)
    inlier.save(model, tmp_path / "model")
    scores = model.score_samples(new_rows)
    assert_array_equal(model.p_values(new_rows) < 0.05, model.predict(new_rows) == -1)
    for copy in inlier.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert_allclose([copy.score_samples(row[None])[0] for row in new_rows], scores)
    assert_allclose(make_detector().fit(rows[:, ::-1]).score_samples(new_rows[:, ::-1]), scores)
    assert_allclose(model.fit(rows + 9).score_samples(new_rows + 9), scores)


@parametrize_detectors
def test_all_missing_training_row_is_excluded(make_detector, rng):
    rows = rng.normal(size=(60, 4))
    model = make_detector().fit(np.vstack([np.full(4, np.nan), rows]))
    assert model.offset_ == pytest.approx(make_detector().fit(rows).offset_)
    assert -1e4 < model.training_scores_[0] < model.training_scores_[1:].min()
    assert_array_equal(model.nearest_rows(rows, 1)[1].ravel(), np.arange(1, 61))


def test_min_observed_count_is_half_or_training_quantile(rng):
    assert fit_completeness_rule(np.ones((9, 31))).min_observed_count == 16
    assert (
        fit_completeness_rule(np.ones((9, 6)) * [1, 1, np.nan, np.nan, np.nan, np.nan]).min_observed_count
        == 1
    )
    sparse = np.where(rng.random((300, 20)).argsort() < 4, 1.0, np.nan)
    sparse[0] = np.nan
    assert fit_completeness_rule(sparse).min_observed_count == 4
    with pytest.raises(ValueError, match="Every value is missing"):
        fit_completeness_rule(np.full((3, 2), np.nan))


def test_imputation_preserves_observed_values_and_covariance(rng):
    rows = rng.multivariate_normal([0, 0, 0], 0.2 * np.eye(3) + 0.8, 1000)
    masked = rejection_rates.mask_values(rng, rows, 0.4)
    imputed = impute_gaussian_copula(masked, rng)
    assert_array_equal(imputed[masked == masked], rows[masked == masked])
    assert_allclose(np.cov(imputed.T), np.cov(rows.T), atol=0.1)


@parametrize_detectors
def test_recurring_pattern_of_duplicate_sparse_rows_is_normal(make_detector, rng):
    rows = np.column_stack([rng.normal(size=(240, 10)), np.full(240, np.nan)])
    rows[::8] = [np.nan] * 10 + [1]
    model = make_detector().fit(rows)
    assert not model.lacks_values(rows).any()
    assert (model.predict(rows[::8]) == 1).all()
    assert model.predict([[np.nan] * 11]) == -1


@parametrize_detectors
def test_reject_rate_holds_for_each_missingness_pattern(make_detector, rng):
    rows = rng.normal(size=(3200, 24))
    is_sparse = np.arange(3200) % 8 == 0
    rows[is_sparse[:, None] != (np.arange(24) < 3)] = np.nan
    model = make_detector().fit(rows[:1000])
    is_rejected = model.predict(rows[1000:]) == -1
    assert np.mean(is_rejected[is_sparse[1000:]]) < 0.12
    assert 0.025 < np.mean(is_rejected[~is_sparse[1000:]]) < 0.09
    assert model.predict([[9, 0, 0] + [np.nan] * 21]) == -1
