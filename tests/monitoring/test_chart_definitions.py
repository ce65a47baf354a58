"""The monitor's kernels against naive references."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge
from synthetic_logs import make_plant_log

from inlier import Monitor
from inlier.monitoring.charts import CHARTS
from inlier.monitoring.standardization import multiply_rows


def standardize_log(standardizer, log):
    return standardizer.transform(log, 0.0, np.ones(len(log)), standardizer.create_state())


def compute_truncated_average(values, weight, window):
    kernel = weight * (1 - weight) ** np.arange(window)
    return np.column_stack([np.convolve(column, kernel)[: len(values)] for column in values.T])


@pytest.mark.parametrize("shape", [(1, 1, 1), (33, 7, 5), (70, 12, 9)])
def test_multiply_rows_matches_matmul(shape):
    row_count, term_count, column_count = shape
    rng = np.random.default_rng(0)
    left = rng.normal(size=(row_count, term_count)) * (rng.random((row_count, term_count)) < 0.6)
    right = rng.normal(size=(term_count, column_count))
    assert_allclose(multiply_rows(left, right), left @ right, atol=1e-13)


def test_imputation_matches_gaussian_conditional():
    standardizer = Monitor().fit(make_plant_log(500)).baseline_.charts.standardizer
    log = make_plant_log(80, seed=1)
    log[np.random.default_rng(0).random((40, 5)).repeat(2, axis=0) < 0.4] = np.nan
    rows = standardize_log(standardizer, log)
    covariance = np.linalg.inv(standardizer.precision)
    for levels, variances, is_known in zip(rows.levels, rows.variances, rows.is_known, strict=True):
        cross = covariance[np.ix_(is_known, ~is_known)]
        weights = np.linalg.solve(covariance[np.ix_(is_known, is_known)], cross)
        assert_allclose(levels[~is_known], levels[is_known] @ weights, atol=1e-10)
        assert_allclose(
            variances[~is_known], covariance.diagonal()[~is_known] - (cross * weights).sum(axis=0)
        )


def test_adaptation_subtracts_trailing_median():
    log = make_plant_log(200, 2)
    standardizer = Monitor(adaptation_window=21).fit(log).baseline_.charts.standardizer
    expected = (log - pd.DataFrame(log).rolling(21).median() - standardizer.centers) / standardizer.scales
    assert_allclose(standardize_log(standardizer, log).levels[20:], expected[20:])


def test_conditional_residuals_match_separate_spline_regressions():
    log = make_plant_log(300, 3)
    charts = Monitor().fit(log).baseline_.charts
    rows = standardize_log(charts.standardizer, log)
    residuals = charts.regressions.compute_residuals(rows).conditional
    bases = [
        np.column_stack([levels, np.clip(levels[:, None], knots[:-1], knots[1:])])
        for levels, knots in zip(rows.levels.T, charts.regressions.knots, strict=True)
    ]
    for sensor in range(3):
        basis = np.hstack(bases[:sensor] + bases[sensor + 1 :])
        basis /= np.sqrt(1e-3 * basis.var(axis=0) + 1e-4)  # gives every column the same penalty
        predictions = Ridge(alpha=300).fit(basis, rows.levels[:, sensor]).predict(basis)
        assert_allclose(residuals[:, sensor], rows.levels[:, sensor] - predictions, atol=1e-8)


def test_charts_match_definitions():
    log = make_plant_log(1000, 30)
    charts = Monitor().fit(log).baseline_.charts  # too wide for splines, so the variances are constant
    rows = standardize_log(charts.standardizer, np.clip(make_plant_log(200, 30, seed=1), 48.5, 51.5))
    residuals = charts.regressions.compute_residuals(rows)
    variances = charts.variances
    level = residuals.level / np.sqrt(variances.level)
    conditional = residuals.conditional / np.sqrt(variances.conditional[0])
    step = residuals.step * rows.has_step / np.sqrt(variances.step)
    mode = residuals.mode / np.sqrt(variances.mode)

    def compute_rms(values):
        return np.sqrt(np.mean(values**2, axis=1, keepdims=True))

    shift = compute_truncated_average(np.clip(conditional, -2.5, 2.5), 0.03, 64)
    excess_sizes = (np.minimum(np.abs(step), 2.5) - charts.mean_step_sizes) * rows.has_step
    noise = compute_truncated_average(excess_sizes, 0.03, 64)
    recent_noise = np.maximum(compute_truncated_average(excess_sizes, 0.15, 16), 1e-6)
    expected = {
        "level": np.abs(level),
        "residual": compute_rms(conditional),
        "step": compute_rms(step),
        "residual_average": 1 + compute_truncated_average(compute_rms(conditional) - 1, 0.15, 16),
        "mode": 1 + compute_truncated_average(compute_rms(mode) - 1, 0.15, 16),
        "shift": np.abs(shift) / np.sqrt(np.where(shift < 0, *charts.shift_variances)),
        "noise": np.minimum(noise, 2 * recent_noise) / charts.noise_scales,
        "quiet": -noise / charts.noise_scales,
    }
    statistics = np.column_stack([expected[chart.name].max(axis=1) for chart in CHARTS])
    values = charts.compute_values(rows, residuals, charts.create_state())
    assert_allclose(values.statistics, statistics, atol=1e-10)
    assert_allclose(values.anomaly_scores, ((statistics - charts.centers) * charts.factors).max(axis=1))


def test_p_value_is_below_rate_exactly_when_score_is_below_offset():
    monitor = Monitor().fit(make_plant_log(300, 2))
    unclamped_errors = np.zeros(2, bool)
    for rate in np.geomspace(1e-4, 0.5, 200):
        model = monitor.with_reject_rate(rate)
        scores = np.array([np.nextafter(model.offset_, -np.inf), model.offset_])
        assert_array_equal(model._create_snapshot().compute_p_values(scores) < rate, [True, False])
        unclamped_errors |= (model.distribution_.compute_p_values(scores) < rate) != [True, False]
    assert unclamped_errors.all()  # the rates exercise both sides of the clamp
