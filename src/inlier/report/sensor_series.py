"""A sensor's readings during a tested run, with its normal range at each row."""

from typing import Any, NamedTuple

import numpy as np
from scipy.ndimage import median_filter

from inlier._data.encoding import check_and_encode_rows
from inlier._data.indexing import take_table_rows
from inlier._utils.typing import FloatArray
from inlier.evaluation.logs import LogRun, Trace
from inlier.monitoring import Monitor
from inlier.monitoring.baseline import MonitorBaseline
from inlier.monitoring.seasons import subtract_profile
from inlier.monitoring.standardization import FULL_TURN

_RANGE_QUANTILES = 0.01, 0.99  # as in the reasons of `--explain`


class SensorSeries(NamedTuple):
    values: FloatArray  # (n_tested,); increments for a counter, and codes for a categorical column
    normal_range: FloatArray  # (2, n_tested); NaN if unknown
    limits: tuple[float, ...] = ()  # the finite hard limits
    is_counter: bool = False
    categories: tuple[Any, ...] | None = None


def compute_sensor_series(trace: Trace, X: Any, sensor: str | int) -> SensorSeries:
    """Read the column `sensor` of the evaluated log X, which has no time column.

    The range is the monitor's baseline at each row, plus the quantiles of the training rows' deviations from
    theirs. The baseline is the seasonal profile plus, with adaptation, the trailing median.
    """
    monitor = trace.monitor
    baseline = monitor.baseline_
    assert isinstance(baseline, MonitorBaseline)
    column_index = sensor if isinstance(sensor, int) else list(monitor.feature_names_in_).index(sensor)

    def read_column(run: LogRun) -> FloatArray:
        return check_and_encode_rows(monitor, take_table_rows(X, run.indices), reset=False)[:, column_index]

    test_run = LogRun.from_trace(trace)
    feature_index = column_index
    if (encoding := monitor.encoding_) is not None:
        if (categories := encoding.columns[column_index].categories) is not None:
            no_range = np.full((2, len(trace.rows)), np.nan)
            return SensorSeries(read_column(test_run), no_range, categories=tuple(categories))
        feature_index = int(encoding.source_column_indices.searchsorted(column_index))

    (values, centers), *training_runs = (
        _compute_values_and_centers(monitor, baseline, feature_index, read_column(run), run)
        for run in (test_run, *trace.training_log)
    )
    deviations = np.concatenate([[np.nan], *(np.subtract(*run) for run in training_runs)])
    deviations = deviations[~np.isnan(deviations)]
    if baseline.seasonal_profile[:, feature_index].any() and (in_sample_scale := deviations.std()):
        # The profile was fitted to these rows, whereas the monitor's scale comes from held-out ones.
        inflation = baseline.charts.standardizer.scales[feature_index] / in_sample_scale
        deviations = deviations.mean() + (deviations - deviations.mean()) * inflation
    quantiles = np.quantile(deviations, _RANGE_QUANTILES) if len(deviations) else np.full(2, np.nan)
    is_counter = bool(baseline.sensor_model.is_counter[feature_index])
    limits = baseline.limits[:, feature_index]
    finite_limits = () if is_counter else tuple(limits[np.isfinite(limits)].tolist())
    return SensorSeries(values, centers + quantiles[:, None], finite_limits, is_counter)


def _compute_values_and_centers(
    monitor: Monitor, baseline: MonitorBaseline, feature_index: int, values: FloatArray, run: LogRun
) -> tuple[FloatArray, FloatArray]:
    """Return one run's `values` (n_rows,) as the monitor scores them, and its baseline up to a constant."""
    standardizer = baseline.charts.standardizer
    for origin in baseline.angle_origins[standardizer.angle_indices == feature_index]:
        values = origin + (values - origin) % FULL_TURN
    seconds = np.zeros(len(values))
    interval_ratios = np.ones(len(values))
    if (clock := monitor.clock_) and run.times:
        seconds = clock.to_seconds(run.times.values)
        interval_ratios = clock.compute_interval_ratios(np.diff(seconds, prepend=-np.inf))
        seconds = seconds + clock.compute_utc_offsets(run.times)
    if baseline.sensor_model.is_counter[feature_index]:
        increments = np.diff(values, prepend=np.nan) / np.maximum(interval_ratios, 1)
        values = np.where(np.isinf(interval_ratios), np.nan, increments)
    profile = baseline.seasonal_profile[:, [feature_index]]
    centers = -subtract_profile(profile, np.zeros((len(values), 1)), seconds)[:, 0]
    if standardizer.adaptation_row_count:
        centers += _compute_trailing_medians(values - centers, standardizer.adaptation_row_count)
    return values, centers


def _compute_trailing_medians(values: FloatArray, window: int) -> FloatArray:
    """Return the median of the last `window` known `values` at each row, or of all if there are fewer."""
    is_known = ~np.isnan(values)
    # Padding that alternates between the extremes does not move the median.
    padded = np.append(np.resize([-np.inf, np.inf], window)[::-1], values[is_known])
    medians = median_filter(padded, window, origin=(window - 1) // 2)[window:]
    return np.asarray(np.append(np.nan, medians)[is_known.cumsum()])
