"""Drift reports from `predict`."""

import numpy as np
import pytest
import rejection_rates

import inlier
from inlier.calibration.discoveries import DriftWarning
from inlier.tables import fit_table

pytestmark = pytest.mark.filterwarnings("error::inlier.calibration.discoveries.DriftWarning")


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.fixture(scope="module")
def model():
    return inlier.AutoDetector().fit(np.random.default_rng(0).normal(size=(600, 8)))


def test_new_class_in_later_rows_is_located(model, rng):
    rows = rng.normal(size=(900, 8))
    rows[600:, :2] += 2.5
    with pytest.warns(DriftWarning, match=r"Drift: rows [56]\d\d to [89]\d\d .* reject rate of 5%") as caught:
        predictions = model.predict(rows)
    assert caught[0].filename == __file__
    drift = model.find_drift(model.score_samples(rows))
    assert drift.start == pytest.approx(600, abs=15)
    assert drift.stop == pytest.approx(900, abs=15)
    assert drift.rejected_fraction == np.mean(predictions[drift.start : drift.stop] == -1)


def test_moderate_shift_of_all_rows_is_reported(model, rng):
    with pytest.warns(DriftWarning):
        assert np.mean(model.predict(1.25 * rng.normal(size=(1000, 8))) == -1) < 0.3


@pytest.mark.parametrize("anomaly_fraction", [0, 0.1, 0.3])
def test_scattered_anomalies_are_not_drift(anomaly_fraction, model, rng):
    rows = rng.normal(size=(5000, 8)) + 5 * (rng.random((5000, 1)) < anomaly_fraction)
    assert np.mean(model.predict(rows) == -1) == pytest.approx(0.05 + anomaly_fraction, abs=0.04)


@pytest.mark.parametrize(("row_count", "correlation"), [(15, 0), (60, 0), (1000, 0.9)])
def test_calibration_error_is_not_drift(row_count, correlation, rng):
    for _ in range(20):
        rows = rejection_rates.draw_autoregressive(rng, row_count + 500, 5, correlation)
        detector = inlier.OneClassKNN().fit(rows[:row_count])
        assert detector.find_drift(detector.score_samples(rows[row_count:])) is None


def test_intrinsic_boundary_has_no_rate_to_compare(rng):
    detector = inlier.OneClassSVM(reject_rate=None).fit(rng.normal(size=(100, 2)))
    assert (detector.predict(rng.normal(9, size=(200, 2))) == -1).all()


@pytest.mark.parametrize("method", ["predict", "verdicts"])
def test_table_model_reports_drift_once(method, rng):
    table_model = fit_table(dict(zip("abcd", rng.normal(size=(4, 400)), strict=True)))
    with pytest.warns(DriftWarning) as caught:
        getattr(table_model, method)(dict(zip("abcd", rng.normal(1.5, size=(4, 400)), strict=True)))
    assert [warning.category for warning in caught].count(DriftWarning) == 1
