"""Control charts of the normalized residuals, and their common scale.

Batches and streams run the same kernels, one row after another, so they agree to the last bit.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.special import chdtri, ndtri

from inlier._core.compiler import jit_cached
from inlier._schema import exclude_caches_from_pickle
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.monitoring.regressions import MIN_MODE_VARIANCE, MIN_VARIANCE, Regressions, Residuals
from inlier.monitoring.sensors import MonitorState
from inlier.monitoring.standardization import (
    StandardizedRows,
    Standardizer,
    compute_mean_square,
    multiply_rows,
)

# Exponentially weighted moving averages, truncated to a window so that the history is bounded.
FAST_WEIGHT = 0.15
FAST_WINDOW = 16
SLOW_WEIGHT = 0.03
SLOW_WINDOW = 64
# The slow averages clip their inputs at this many standard deviations.
CLIP = 2.5
# A regressor's standard error, per standard deviation that it lies beyond its 1st or 99th percentile.
EXTRAPOLATION_TOLERANCE = 0.2
VARIANCE_GRID_SIZE = 256
_ROWS_PER_VARIANCE_BIN = 400
_MIN_SHIFT_SCALE = 0.2
_SHIFT_QUANTILE = 0.995
# Each chart counts 1, before its weight, at this quantile of its held-out values.
CHART_QUANTILE = 0.998
_DRIFT_DISCOUNT = 3.0


class Chart(NamedTuple):
    name: str
    cause: str
    weight: float  # chosen on the design machines of benchmarks/monitoring.py
    window: int
    is_maximum: bool  # the maximum over the sensors; otherwise their RMS


CHARTS = (
    Chart("level", "level", 0.5, 1, True),
    Chart("residual", "level", 1.0, 1, False),
    Chart("step", "step", 1.0, 1, False),
    Chart("residual_average", "level", 1.0, FAST_WINDOW, False),
    Chart("mode", "state", 0.25, FAST_WINDOW, False),
    Chart("shift", "shift", 1.0, SLOW_WINDOW, True),
    Chart("noise", "level", 0.5, SLOW_WINDOW, True),  # `ChartValues.is_noise` decides on the cause "noise"
    Chart("quiet", "quiet", 1.0, SLOW_WINDOW, True),
)
_CHART_COUNT = len(CHARTS)
_LEVEL, _RESIDUAL, _STEP, _RESIDUAL_AVERAGE, _MODE, _SHIFT, _NOISE, _QUIET = range(_CHART_COUNT)
_IS_MAXIMUM = tuple(chart.is_maximum for chart in CHARTS)
# The channels of each moving average.
_CONDITIONAL_CHANNEL, _MODE_OR_STEP_CHANNEL, _STEP_SIZE_CHANNEL = range(3)
# By window, the effective number of training rows from which a chart gets its full weight.
_FULL_WEIGHT_ROW_COUNTS = {1: 150, FAST_WINDOW: 500, SLOW_WINDOW: 1000}


class ResidualVariances(NamedTuple):
    """Of held-out residuals. Arrays have shape (n_sensors,) unless stated."""

    level: FloatArray
    conditional: FloatArray  # (VARIANCE_GRID_SIZE, n_sensors), by prediction from `minima` to `maxima`
    step: FloatArray
    mode: FloatArray
    minima: FloatArray
    maxima: FloatArray


class ChartInputs(NamedTuple):
    """Normalized residuals. Arrays have shape (n_rows, 3, n_sensors), or else (n_rows, n_sensors)."""

    instant: FloatArray  # each sensor's contribution to the three charts of one row
    fast: FloatArray  # the conditional and mode contributions less 1, and the excess step size
    slow: FloatArray  # the clipped conditional residual and step, and the excess step size
    added_fractions: FloatArray  # the fraction of the conditional variance that comes from the inputs
    is_step_measured: Array


class ChartValues(NamedTuple):
    statistics: FloatArray  # (n_rows, n_charts), unscaled
    anomaly_scores: FloatArray  # (n_rows,): the highest scaled chart
    chart_indices: IndexArray
    contributions: FloatArray  # (n_rows, n_sensors), to that chart
    is_noise: Array  # whether the sensor that contributes most is noisy, rather than offset


@jit_cached
def _normalize_residuals(
    rows: StandardizedRows,
    residuals: Residuals,
    variances: ResidualVariances,
    input_variances: FloatArray,
    added_conditional_variances: FloatArray,
    added_step_variances: FloatArray,
    direction_signs: FloatArray,
    mean_step_sizes: FloatArray,
    out: ChartInputs,
) -> None:
    """Divide each residual by its held-out and propagated standard deviation, and fill `out`."""
    row_count, sensor_count = rows.levels.shape
    for row in range(row_count):
        instant = out.instant[row]
        fast = out.fast[row]
        slow = out.slow[row]
        conditional_sum = 0.0
        step_sum = 0.0
        mode_sum = 0.0
        for j in range(sensor_count):
            prediction = rows.levels[row, j] - residuals.conditional[row, j]
            position = (prediction - variances.minima[j]) / (
                variances.maxima[j] - variances.minima[j] + 1e-12
            )
            cell = int(min(position, 1.0) * (VARIANCE_GRID_SIZE - 1) + 0.5) if position > 0 else 0
            added = added_conditional_variances[row, j]
            conditional_variance = variances.conditional[cell, j] + added
            level = residuals.level[row, j] / math.sqrt(variances.level[j] + input_variances[row, j])
            conditional = residuals.conditional[row, j] / math.sqrt(conditional_variance)
            step = residuals.step[row, j] / math.sqrt(variances.step[j] + added_step_variances[row, j])
            mode = residuals.mode[row, j] / math.sqrt(variances.mode[j] + input_variances[row, j])
            sign = direction_signs[j]
            is_known = rows.is_known[row, j]
            level *= is_known and sign * level >= 0
            conditional *= is_known and sign * conditional >= 0
            step *= rows.has_step[row, j] and sign * step >= 0
            mode *= is_known and sign * mode >= 0

            instant[_LEVEL, j] = abs(level)
            instant[_RESIDUAL, j] = conditional * conditional
            instant[_STEP, j] = step * step
            fast[_MODE_OR_STEP_CHANNEL, j] = mode * mode
            conditional_sum += conditional * conditional
            step_sum += step * step
            mode_sum += mode * mode
            # A step whose limit is widened would be mistaken for a quiet one.
            is_measured = rows.has_step[row, j] and added_step_variances[row, j] < 0.25 * variances.step[j]
            excess_size = (min(abs(step), CLIP) - mean_step_sizes[j]) * is_measured
            slow[_CONDITIONAL_CHANNEL, j] = min(max(conditional, -CLIP), CLIP)
            slow[_MODE_OR_STEP_CHANNEL, j] = min(max(step, -CLIP), CLIP)
            slow[_STEP_SIZE_CHANNEL, j] = excess_size
            fast[_STEP_SIZE_CHANNEL, j] = excess_size
            out.added_fractions[row, j] = added / conditional_variance
            out.is_step_measured[row, j] = is_measured
        # Squares divided by their RMS have that RMS as their mean.
        conditional_rms = math.sqrt(conditional_sum / sensor_count) + 1e-300
        step_rms = math.sqrt(step_sum / sensor_count) + 1e-300
        mode_rms = math.sqrt(mode_sum / sensor_count) + 1e-300
        for j in range(sensor_count):
            instant[_RESIDUAL, j] /= conditional_rms
            instant[_STEP, j] /= step_rms
            fast[_CONDITIONAL_CHANNEL, j] = instant[_RESIDUAL, j] - 1
            fast[_MODE_OR_STEP_CHANNEL, j] = fast[_MODE_OR_STEP_CHANNEL, j] / mode_rms - 1


@jit_cached
def _average_in_place(
    values: FloatArray, weight: float, ring: FloatArray, average: FloatArray, start_index: int
) -> None:
    """Replace `values` (n_rows, n) by their moving average, truncated to the `ring` (window, n) of inputs."""
    oldest_weight = weight * (1 - weight) ** len(ring)
    for row in range(len(values)):
        oldest = ring[(start_index + row) % len(ring)]
        newest = values[row]
        for j in range(len(average)):
            average[j] = (1 - weight) * average[j] + weight * newest[j] - oldest_weight * oldest[j]
            oldest[j] = newest[j]
            newest[j] = average[j]


@jit_cached
def _compute_charts(
    averaged: ChartInputs,
    levels: FloatArray,
    direction_signs: FloatArray,
    shift_variances: FloatArray,
    noise_scales: FloatArray,
    centers: FloatArray,
    factors: FloatArray,
    out: ChartValues,
) -> None:
    """Fill `out` from inputs whose `fast` and `slow` arrays are averaged."""
    row_count, sensor_count = levels.shape
    parts = np.empty((_CHART_COUNT, sensor_count))
    for row in range(row_count):
        fast = averaged.fast[row]
        slow = averaged.slow[row]
        for j in range(sensor_count):
            for chart in range(_STEP + 1):
                parts[chart, j] = averaged.instant[row, chart, j]
            parts[_RESIDUAL_AVERAGE, j] = 1 + fast[_CONDITIONAL_CHANNEL, j]
            parts[_MODE, j] = 1 + fast[_MODE_OR_STEP_CHANNEL, j]
            shift = slow[_CONDITIONAL_CHANNEL, j]
            shift_variance = shift_variances[0, j] if shift < 0 else shift_variances[1, j]
            parts[_SHIFT, j] = abs(shift) / math.sqrt(shift_variance + averaged.added_fractions[row, j])
            noise = slow[_STEP_SIZE_CHANNEL, j]
            # Without this bound, the slow average stays high for a whole window after a fault ends.
            parts[_NOISE, j] = min(noise, 2 * max(fast[_STEP_SIZE_CHANNEL, j], 1e-6)) / noise_scales[j]
            parts[_QUIET, j] = -noise / noise_scales[j] * (direction_signs[j] == 0)
        highest = 0
        max_score = -np.inf
        for chart in range(_CHART_COUNT):
            statistic = parts[chart, 0]
            if _IS_MAXIMUM[chart]:
                for j in range(1, sensor_count):
                    statistic = max(statistic, parts[chart, j])
            else:
                for j in range(1, sensor_count):
                    statistic += parts[chart, j]
                statistic /= sensor_count
            out.statistics[row, chart] = statistic
            score = (statistic - centers[chart]) * factors[chart]
            if factors[chart] and score > max_score:
                highest = chart
                max_score = score
        out.anomaly_scores[row] = max_score
        out.chart_indices[row] = highest

        # A maximum is attributed to the sensors over the chart's limit, and an RMS to all sensors.
        limit = min(out.statistics[row, highest], centers[highest] + 1 / factors[highest])
        contributions = out.contributions[row]
        top = 0
        for j in range(sensor_count):
            part = parts[highest, j]
            contributions[j] = 0.0 if _IS_MAXIMUM[highest] and part < limit else max(part, 1e-100)
            if (
                highest < _NOISE
            ):  # a fault also moves the residuals of correlated sensors, but not their levels
                contributions[j] *= math.sqrt(1 + levels[row, j] ** 2)
            if contributions[j] > contributions[top]:
                top = j
        # By the triangle inequality, an offset raises the mean size of the steps by at most their mean.
        noise = slow[_STEP_SIZE_CHANNEL, top]
        out.is_noise[row] = noise > max(3 * noise_scales[top], abs(slow[_MODE_OR_STEP_CHANNEL, top]))


def _fit_residual_variances(
    rows: StandardizedRows, residuals: Residuals, ranges: FloatArray, segment_count: int
) -> ResidualVariances:
    """Estimate the variances of held-out `residuals`; the conditional ones by predicted level."""
    overall = np.maximum(compute_mean_square(residuals.conditional, rows.is_known), MIN_VARIANCE)
    conditional = np.tile(overall, (VARIANCE_GRID_SIZE, 1))
    bin_count = min(2 * segment_count, max(4, len(rows.levels) // _ROWS_PER_VARIANCE_BIN))
    for sensor in np.flatnonzero(rows.is_known.sum(axis=0) >= bin_count) if bin_count else []:
        errors = residuals.conditional[rows.is_known[:, sensor], sensor]
        predictions = rows.levels[rows.is_known[:, sensor], sensor] - errors
        bins = np.array_split(predictions.argsort(), bin_count)
        local = np.interp(
            np.linspace(ranges[0, sensor], ranges[1, sensor], VARIANCE_GRID_SIZE),
            [predictions[indices].mean() for indices in bins],
            [np.mean(errors[indices] ** 2) for indices in bins],
        )
        conditional[:, sensor] = np.maximum(local, max(0.01 * overall[sensor], MIN_VARIANCE))
    return ResidualVariances(
        np.maximum(compute_mean_square(residuals.level, rows.is_known), 1),
        conditional,
        np.maximum(compute_mean_square(residuals.step, rows.has_step), 0.01),
        np.maximum(compute_mean_square(residuals.mode, rows.is_known), MIN_MODE_VARIANCE),
        *ranges,
    )


def _estimate_effective_size(series: FloatArray) -> float:
    """Return the number of independent values in `series`, from its lag-1 rank autocorrelation."""
    from scipy.stats import rankdata

    ranks = rankdata(series) - (len(series) + 1) / 2
    correlation = max(ranks[1:] @ ranks[:-1] / (ranks @ ranks + 1e-300), 0)
    return float(len(series) * (1 - correlation) / (1 + correlation))


def _compute_gaussian_quantiles(chart_index: int, sensor_count: int) -> FloatArray:
    """Return a chart's median and `CHART_QUANTILE` for independent standard normal residuals."""
    probabilities = np.array([0.5, CHART_QUANTILE])
    chart = CHARTS[chart_index]
    if chart.is_maximum:
        per_sensor = probabilities ** (1 / sensor_count)
        return np.asarray(ndtri(per_sensor if chart_index in (_NOISE, _QUIET) else (1 + per_sensor) / 2))
    degrees_of_freedom = sensor_count * (1 if chart.window == 1 else 2 / FAST_WEIGHT - 1)
    return np.asarray(np.sqrt(chdtri(degrees_of_freedom, 1 - probabilities) / degrees_of_freedom))


@exclude_caches_from_pickle
@dataclass(frozen=True)
class ControlCharts:
    """Arrays have shape (n_sensors,) unless stated."""

    standardizer: Standardizer
    regressions: Regressions
    variances: ResidualVariances
    bulk_ranges: FloatArray  # (2, n_sensors): the 1st and 99th percentiles of the levels
    mean_step_sizes: FloatArray
    shift_variances: FloatArray  # (2, n_sensors): of the slow average, below and above 0
    noise_scales: FloatArray
    centers: FloatArray  # (n_charts,)
    factors: FloatArray  # (n_charts,); 0 disables a chart

    @classmethod
    def from_held_out_residuals(
        cls,
        standardizer: Standardizer,
        regressions: Regressions,
        training_levels: FloatArray,
        rows: StandardizedRows,
        residuals: Residuals,
    ) -> Self:
        """Fit the per-sensor scales to consecutive `rows`. `with_chart_scales` must follow."""
        sensor_count = rows.levels.shape[1]
        ranges = np.array([training_levels.min(axis=0), training_levels.max(axis=0)])
        charts = cls(
            standardizer,
            regressions,
            _fit_residual_variances(rows, residuals, ranges, regressions.knots.shape[1] - 1),
            np.quantile(training_levels, [0.01, 0.99], axis=0),
            np.zeros(sensor_count),
            np.ones((2, sensor_count)),
            np.ones(sensor_count),
            np.zeros(_CHART_COUNT),
            np.ones(_CHART_COUNT),
        )
        inputs = charts._normalize(rows, residuals)
        step_sizes = inputs.slow[:, _STEP_SIZE_CHANNEL]
        mean_step_sizes = step_sizes.sum(axis=0) / np.maximum(inputs.is_step_measured.sum(axis=0), 1)
        step_sizes -= mean_step_sizes * inputs.is_step_measured
        _average_inputs(inputs, charts.create_state())
        shifts = inputs.slow[:, _CONDITIONAL_CHANNEL]
        tails = np.quantile(shifts, [1 - _SHIFT_QUANTILE, _SHIFT_QUANTILE], axis=0)
        gaussian_noise_variance = (1 - 2 / math.pi) * SLOW_WEIGHT / 2
        return replace(
            charts,
            mean_step_sizes=mean_step_sizes,
            shift_variances=np.maximum((tails / ndtri(_SHIFT_QUANTILE)) ** 2, _MIN_SHIFT_SCALE**2),
            noise_scales=np.sqrt(np.maximum((step_sizes**2).mean(axis=0), gaussian_noise_variance)),
        )

    def with_chart_scales(self, statistics: FloatArray) -> Self:
        """Put the charts on one scale, from their held-out `statistics` of shape (n_rows, n_charts)."""
        gaussian_centers, gaussian_tails = np.transpose(
            [_compute_gaussian_quantiles(index, len(self.noise_scales)) for index in range(_CHART_COUNT)]
        )
        centers, tails = np.quantile(statistics, [0.5, CHART_QUANTILE], axis=0)
        centers = np.maximum(centers, gaussian_centers)
        spreads = np.maximum(tails - centers, gaussian_tails - gaussian_centers)
        # A short or drifting log holds few independent values of the averages, so they count less.
        full_weight_sizes = np.array([_FULL_WEIGHT_ROW_COUNTS[chart.window] for chart in CHARTS])
        weights = np.minimum(_estimate_effective_size(statistics[:, _RESIDUAL]) / full_weight_sizes, 1)
        weights[_STEP] = 1  # steps are nearly independent in any log
        is_average = np.array([chart.window > 1 for chart in CHARTS])
        weights /= 1 + is_average * _DRIFT_DISCOUNT * np.sqrt(self.standardizer.drift_variances.sum())
        factors = weights * [chart.weight for chart in CHARTS] / spreads
        return replace(self, centers=centers, factors=factors)

    def create_state(self) -> MonitorState:
        size = 3 * len(self.noise_scales)
        return {
            "ring_index": np.array(0),
            "fast_ring": np.zeros((FAST_WINDOW, size)),
            "fast_average": np.zeros(size),
            "slow_ring": np.zeros((SLOW_WINDOW, size)),
            "slow_average": np.zeros(size),
        }

    @cached_property
    def _step_drift_variances(self) -> FloatArray:
        """The variance that a persistent offset of the drifting sensors adds to each whitened step."""
        if not self.standardizer.drift_variances.any():
            return self.standardizer.drift_variances
        whitening = self.regressions.step_whitening
        gains = (whitening - multiply_rows(self.regressions.transition, whitening)) ** 2
        return np.asarray(multiply_rows(self.standardizer.drift_variances[None], gains)[0])

    def _normalize(self, rows: StandardizedRows, residuals: Residuals) -> ChartInputs:
        """Propagate the variances of the inputs to the residuals, and normalize those."""
        input_variances = 2 * rows.variances + self.standardizer.drift_variances
        excess = np.maximum(
            np.maximum(rows.levels - self.bulk_ranges[1], self.bulk_ranges[0] - rows.levels), 0
        )
        extrapolation = (EXTRAPOLATION_TOLERANCE * excess) ** 2
        # A sensor's own extrapolation must not widen its own limit.
        added = (
            multiply_rows(input_variances + extrapolation, self.regressions.variance_gains) - extrapolation
        )
        step_variances = rows.variances + rows.previous_variances
        if step_variances.any():
            step_variances = multiply_rows(step_variances, self.regressions.step_gains)
        added_step = step_variances + self._step_drift_variances
        row_count, sensor_count = excess.shape
        instant, fast, slow = np.empty((3, row_count, 3, sensor_count))
        inputs = ChartInputs(instant, fast, slow, np.empty(excess.shape), np.empty(excess.shape, bool))
        _normalize_residuals(
            rows,
            residuals,
            self.variances,
            input_variances,
            np.maximum(added, 0),
            added_step,
            self.standardizer.direction_signs,
            self.mean_step_sizes,
            inputs,
        )
        return inputs

    def compute_values(
        self, rows: StandardizedRows, residuals: Residuals, state: MonitorState
    ) -> ChartValues:
        """Chart the next rows of a run, and advance `state`."""
        inputs = self._normalize(rows, residuals)
        _average_inputs(inputs, state)
        row_count = len(rows.levels)
        values = ChartValues(
            np.empty((row_count, _CHART_COUNT)),
            np.empty(row_count),
            np.empty(row_count, np.intp),
            np.empty(rows.levels.shape),
            np.empty(row_count, bool),
        )
        _compute_charts(
            inputs,
            rows.levels,
            self.standardizer.direction_signs,
            self.shift_variances,
            self.noise_scales,
            self.centers,
            self.factors,
            values,
        )
        return values


def _average_inputs(inputs: ChartInputs, state: MonitorState) -> None:
    """Replace `inputs.fast` and `inputs.slow` by their moving averages, and advance `state`."""
    row_count = len(inputs.fast)
    index = int(state["ring_index"]) % SLOW_WINDOW
    fast = inputs.fast.reshape(row_count, -1)
    slow = inputs.slow.reshape(row_count, -1)
    _average_in_place(fast, FAST_WEIGHT, state["fast_ring"], state["fast_average"], index)
    _average_in_place(slow, SLOW_WEIGHT, state["slow_ring"], state["slow_average"], index)
    state["ring_index"] = np.array((index + row_count) % SLOW_WINDOW)  # also a multiple of FAST_WINDOW
