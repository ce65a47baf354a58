"""The score of schema version 1, for saved monitors that hold no rows to refit from.

It is a soft maximum of ten charts, in which a non-stationary sensor is scored by its differences alone.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from inlier import _schema as s
from inlier._utils.typing import Array, FloatArray
from inlier.monitoring.alarms import CAUSES
from inlier.monitoring.baseline import ScoredRows
from inlier.monitoring.seasons import PROFILE_CODEC, subtract_profile
from inlier.monitoring.sensors import UNIT_RANGES_CODEC, MonitorState, RunLengthLimits, SensorModel

_FAST_WEIGHT = 0.15
_SLOW_WEIGHT = 0.05
_CLIP = 5.0
_TEMPERATURE = 0.3
CHART_CAUSES = ("level", "step", "level", "noise", "shift", "state", "noise", "quiet", "frozen", "dead")
_LEVEL, _STEP, _LEVEL_AVERAGE, _NOISE, _SHIFT, _MODE, _SENSOR_NOISE, _QUIET, _FROZEN, _DEAD = range(10)
_IS_MULTIVARIATE = np.isin(np.arange(10), [_LEVEL, _STEP, _LEVEL_AVERAGE, _NOISE, _MODE])
# The rows of a stream's array "charts" that follow each sensor's contributions to the charts.
_PREVIOUS_LEVEL, _WAS_MISSING, _MEAN_STEP, _MEAN_STEP_SIZE = range(10, 14)
# The rows of a released stream's array "sensors".
_SENSOR_STATE_NAMES = (
    "last_values",
    "last_deviations",
    "repeat_counts",
    "missing_counts",
    "round_value_counts",
    "common_units",
    "reference_levels",
    "drift_allowances",
    "was_repeat",
)


def split_sensor_state(sensors: FloatArray) -> MonitorState:
    """Name the rows of a released stream's array "sensors", of shape (9, n_sensors)."""
    state = dict(zip(_SENSOR_STATE_NAMES, sensors, strict=True))
    return state | {"was_repeat": state["was_repeat"][:1]}


def _whiten(vector: FloatArray, is_missing: Array, matrix: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Whiten `vector` with its missing entries at their conditional means. Also return the lost variance."""
    whitened = vector @ matrix
    if not is_missing.any():
        return whitened, np.zeros(len(vector))
    directions = np.linalg.qr(matrix[is_missing].T)[0]
    return whitened - directions @ (whitened @ directions), (directions**2).sum(axis=1)


def _update_average(average: FloatArray, squares: FloatArray) -> None:
    factor = min(1.0, (math.sqrt(len(squares)) + _CLIP) ** 2 / max(squares.sum(), 1e-300))
    average += (squares * factor - average) * _FAST_WEIGHT


@dataclass(frozen=True)
class _Sensors:
    is_nonstationary: Array
    idle_values: FloatArray
    unit_ranges: FloatArray
    jump_limits: FloatArray  # (2, n_sensors): the least step that is a jump, and the fastest drift per row
    has_constant_periods: bool

    def compute_difference(self, j: int, deviation: float, elapsed_rows: float, state: MonitorState) -> float:
        """Return sensor j's change per row or, after a jump, its distance from its earlier level."""
        references = state["reference_levels"]
        allowances = state["drift_allowances"]
        jump_limit, drift_rate = self.jump_limits[:, j]
        last = state["last_deviations"][j]
        offset = deviation - references[j]
        state["last_deviations"][j] = deviation
        is_first = math.isinf(elapsed_rows) or math.isnan(last)
        if is_first or allowances[j]:
            allowances[j] = math.inf if is_first else allowances[j] + drift_rate * elapsed_rows
            if (distance := abs(offset) - allowances[j]) > jump_limit / 2:
                return math.copysign(distance, offset)
            references[j] = deviation
            allowances[j] = 0
            return math.nan
        rounding = state["common_units"][j] if state["round_value_counts"][j] else 0.0
        is_receding = abs(offset) > max(abs(last - references[j]), jump_limit / 2)
        if is_receding and abs(deviation - last) > jump_limit * elapsed_rows + rounding:
            references[j] = last
            allowances[j] = drift_rate * elapsed_rows
        else:
            references[j] += offset * _SLOW_WEIGHT
        return float((deviation - last) / elapsed_rows)


@dataclass(frozen=True)
class _Charts:
    parameters: FloatArray  # (9, n_sensors); the last three rows are a `RunLengthLimits`
    matrices: FloatArray  # whitening, its inverse, the autoregression, and the whitening of its innovations
    mode_centers: FloatArray  # (n_sensors, n_modes)

    def update(
        self, features: FloatArray, units: FloatArray, interval_ratio: float, state: FloatArray
    ) -> None:
        """Add one row to each sensor's contributions in `state`, for all charts but frozen and dead."""
        means, scales, mode_scales, shift_scales, min_noise, max_noise = self.parameters[:6]
        whitening, coloring, transition, step_whitening = self.matrices
        is_missing = np.isnan(features)
        levels = np.clip(np.nan_to_num((features - means) / scales), -1e12, 1e12)
        whitened, lost_variances = _whiten(levels, is_missing, whitening)
        levels = whitened @ coloring if is_missing.any() else levels
        lacks_step = is_missing | (state[_WAS_MISSING] > 0) | math.isinf(interval_ratio)
        innovations = (levels - state[_PREVIOUS_LEVEL] @ transition) / math.sqrt(max(interval_ratio, 1))
        steps, lost_step_variances = _whiten(innovations * ~lacks_step, lacks_step, step_whitening)
        state[_PREVIOUS_LEVEL] = levels
        state[_WAS_MISSING] = is_missing

        rounding_variances = (units / scales) ** 2 / 2
        added_step_variances = rounding_variances @ step_whitening**2
        steps /= np.sqrt(1 + added_step_variances)
        state[_LEVEL] = whitened**2 / (1 + rounding_variances @ whitening**2) + lost_variances
        state[_STEP] = steps**2 + lost_step_variances
        _update_average(state[_LEVEL_AVERAGE], state[_LEVEL])
        _update_average(state[_NOISE], state[_STEP])
        mode_weights = ~is_missing / (mode_scales**2 + rounding_variances)
        mode_squares = mode_weights * (levels - self.mode_centers.T) ** 2
        _update_average(state[_MODE], mode_squares[mode_squares.sum(axis=1).argmin()] + is_missing)

        clipped = np.clip(steps, -_CLIP / 2, _CLIP / 2)
        is_measured = lost_step_variances + np.maximum(added_step_variances, interval_ratio > 1) < 0.1
        state[_MEAN_STEP] += (clipped - state[_MEAN_STEP]) * _SLOW_WEIGHT
        state[_MEAN_STEP_SIZE] += (np.abs(clipped) - state[_MEAN_STEP_SIZE]) * _SLOW_WEIGHT * is_measured
        state[_SHIFT] = np.abs(state[_MEAN_STEP]) / shift_scales
        state[_SENSOR_NOISE] = state[_MEAN_STEP_SIZE] / max_noise
        state[_QUIET] = min_noise / (state[_MEAN_STEP_SIZE] + 1e-3)


@dataclass(frozen=True)
class Version1Baseline:
    """Implements `Baseline`, one row at a time."""

    sensors: _Sensors
    seasonal_profile: FloatArray
    charts: _Charts
    chart_centers: FloatArray
    chart_scales: FloatArray

    history_row_count = 60

    @property
    def is_nonstationary(self) -> Array:
        return self.sensors.is_nonstationary

    @property
    def unseen_category_score(self) -> None:
        return None

    @property
    def identifying_values(self) -> FloatArray:
        return self.charts.parameters

    def create_state(self) -> MonitorState:
        sensors = np.zeros((len(_SENSOR_STATE_NAMES), len(self.is_nonstationary)))
        sensors[:2] = np.nan
        charts = np.ones((_MEAN_STEP_SIZE + 1, sensors.shape[1]))
        charts[[_PREVIOUS_LEVEL, _MEAN_STEP]] = 0
        charts[_MEAN_STEP_SIZE] = self.charts.parameters[4:6].mean(axis=0)
        return split_sensor_state(sensors) | {"charts": charts}

    def score_rows(
        self, values: FloatArray, seconds: FloatArray, interval_ratios: FloatArray, state: MonitorState
    ) -> ScoredRows:
        sensors = self.sensors
        no_counters = np.zeros(values.shape[1], bool)
        tracker = SensorModel(
            no_counters, sensors.idle_values, sensors.unit_ranges, sensors.has_constant_periods
        )
        run_length_limits = RunLengthLimits(*self.charts.parameters[6:])
        values = tracker.restore_idle_values(values)
        deviations = subtract_profile(self.seasonal_profile, values, seconds)
        results = []
        for index, ratio in enumerate(interval_ratios.tolist()):
            row = slice(index, index + 1)
            elapsed_rows = max(ratio, 1) * (1 + state["missing_counts"])
            readings = tracker.compute_readings(values[row], deviations[row], interval_ratios[row], state)
            if not readings.is_duplicate[0]:
                features = readings.features[0]
                for j in np.flatnonzero(self.is_nonstationary & ~np.isnan(features)).tolist():
                    features[j] = sensors.compute_difference(j, features[j], elapsed_rows[j], state)
                self.charts.update(features, readings.rounding_units[0], ratio, state["charts"])
            state["charts"][_FROZEN : _DEAD + 1] = np.concatenate(run_length_limits.compute_ratios(readings))
            results.append(self._score_state(state["charts"]))
        return ScoredRows(*map(np.array, zip(*results, strict=True)))

    def _score_state(self, state: FloatArray) -> tuple[float, int, FloatArray, FloatArray]:
        """Return one row of `ScoredRows` from each sensor's contributions to the charts."""
        parts = state[: _DEAD + 1]
        statistics = np.where(_IS_MULTIVARIATE, np.cbrt(parts.mean(axis=1)), parts.max(axis=1))
        scaled = (statistics - self.chart_centers) / self.chart_scales
        scaled[_FROZEN:][statistics[_FROZEN:] <= 0.5] = -np.inf
        chart = int(scaled.argmax())
        if statistics[_FROZEN:].max() >= 1:
            chart = _FROZEN + int(statistics[_FROZEN:].argmax())
        elif chart == _SHIFT and scaled[_LEVEL] >= 1:
            chart = _LEVEL
        limit = min(parts[chart].max(), self.chart_centers[chart] + self.chart_scales[chart])
        contributions = np.where(_IS_MULTIVARIATE[chart] | (parts[chart] >= limit), parts[chart], 0)
        levels = state[_PREVIOUS_LEVEL].copy()
        contributions *= np.hypot(1, levels) if chart < _QUIET else 1
        score = _TEMPERATURE * logsumexp(scaled / _TEMPERATURE)
        return score, CAUSES.index(CHART_CAUSES[chart]), contributions, levels


def _has_positive_scales(charts: _Charts) -> bool:
    parameters = charts.parameters
    return bool(np.isfinite(parameters[:-2]).all() and (np.delete(parameters, [0, 4], axis=0) > 0).all())


VERSION_1_CODEC = s.record(
    Version1Baseline,
    sensors=s.record(
        _Sensors,
        wanders=s.booleans("sensors").with_attribute("is_nonstationary"),
        resting=s.floats("sensors", missing=True).with_attribute("idle_values"),
        units=UNIT_RANGES_CODEC.with_attribute("unit_ranges"),
        jumps=s.floats(2, "sensors", low=0, infinite=True).with_attribute("jump_limits"),
        stands_still=s.boolean.with_attribute("has_constant_periods"),
    ),
    profile=PROFILE_CODEC.with_attribute("seasonal_profile"),
    charts=s.record(
        _Charts,
        sensors=s.floats(9, "sensors", infinite=True).with_attribute("parameters"),
        matrices=s.floats(4, "sensors", "sensors"),
        centres=s.floats("sensors", "states").with_attribute("mode_centers"),
        fast_weight=s.constant(_FAST_WEIGHT),
        slow_weight=s.constant(_SLOW_WEIGHT),
        clip=s.constant(_CLIP),
    ).with_constraint(_has_positive_scales, "have scales above 0"),
    centres=s.floats(len(CHART_CAUSES)).with_attribute("chart_centers"),
    spreads=s.floats(len(CHART_CAUSES), above=0).with_attribute("chart_scales"),
    softness=s.constant(_TEMPERATURE),
)
