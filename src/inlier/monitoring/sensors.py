"""Per-sensor tracking: duplicate rows, runs of repeated and missing values, rounding, and counters."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from inlier import _schema as s
from inlier._core.columns import is_multiple
from inlier._core.compiler import as_readonly, jit_cached, jit_inline
from inlier._data.scaling import ConstantColumns
from inlier._schema import exclude_caches_from_pickle
from inlier._utils.typing import Array, FloatArray

# A column with fewer changes, or with no more distinct values, is a setting or a status, and is never frozen.
_MIN_CHANGE_COUNT = 20
_MAX_STATUS_VALUE_COUNT = 4
# Noise puts this many steps in one direction, and none in the other, once in 256 logs.
_MIN_COUNTER_TICKS = 8
# Three consecutive values end in an extra zero once in a thousand times.
_MIN_ROUND_VALUE_COUNT = 3
# Rounded to its usual step, a sensor repeats about half of its values: 30 repeats once in a billion rows.
_MAX_REPEATS_FROM_ROUNDING = 30

type MonitorState = dict[str, Array]

# The constraint makes the search for a rounding unit terminate.
UNIT_RANGES_CODEC = s.floats(2, "sensors", low=0, infinite=True).with_constraint(
    lambda units: (units[0] > 0).all() and np.isfinite(units[1]).all(), "have units above 0"
)


class SensorState(NamedTuple):
    """Carried from one row to the next. Arrays have shape (n_sensors,); `was_repeat` has one entry."""

    last_values: FloatArray
    last_deviations: FloatArray
    repeat_counts: FloatArray
    missing_counts: FloatArray
    round_value_counts: FloatArray  # consecutive new values that are multiples of `common_units`
    common_units: FloatArray
    was_repeat: FloatArray


class SensorReadings(NamedTuple):
    """Arrays have shape (n_rows, n_sensors), and `is_duplicate` (n_rows,)."""

    features: FloatArray  # the deviation from the seasonal profile; for a counter, its increment per row
    repeat_counts: FloatArray
    missing_counts: FloatArray
    rounding_units: FloatArray  # 0 unless the values are rounded more coarsely than in training
    is_duplicate: Array


@jit_inline
def _repeats_last_row(values: FloatArray, state: SensorState) -> bool:
    for j in range(len(values)):
        if not (math.isnan(values[j]) if state.missing_counts[j] else values[j] == state.last_values[j]):
            return False
    return True


@jit_inline
def _track_rounding(
    values: FloatArray, idle_values: FloatArray, unit_ranges: FloatArray, state: SensorState, out: FloatArray
) -> None:
    """Count each sensor's consecutive round values, and write the unit of those that have enough to `out`."""
    counts = state.round_value_counts
    roundable_count = 0
    rounded_count = 0
    for j in range(len(values)):
        value = values[j]
        unit = unit_ranges[0, j]
        max_unit = unit_ranges[1, j]
        is_roundable = unit <= max_unit
        if math.isnan(value):
            continue
        if value == state.last_values[j] or value == idle_values[j]:
            pass  # neither is evidence of rounding
        elif is_roundable and is_multiple(value, unit):
            max_unit = state.common_units[j] if counts[j] else max_unit
            while unit < max_unit / 2 and is_multiple(value, 10 * unit):
                unit *= 10
            state.common_units[j] = unit
            counts[j] += 1
        else:
            counts[j] = 0
        if value:  # zeros indicate a stop or a failed logger
            roundable_count += is_roundable
            rounded_count += counts[j] > 0
    # One sensor at a round value may be frozen there. Most of them at once indicate an export.
    min_count = 1 if rounded_count > max(1, roundable_count / 2) else _MIN_ROUND_VALUE_COUNT
    for j in range(len(values)):
        out[j] = state.common_units[j] * (counts[j] >= min_count)


@jit_inline
def _count_runs(values: FloatArray, idle_values: FloatArray, state: SensorState) -> None:
    for j in range(len(values)):
        if math.isnan(values[j]):
            state.missing_counts[j] += 1
            continue
        is_equal = values[j] == state.last_values[j]
        state.repeat_counts[j] = (state.repeat_counts[j] + (values[j] != idle_values[j])) * is_equal
        state.missing_counts[j] = 0
        state.last_values[j] = values[j]


@jit_cached
def _track_sensors(
    values: FloatArray,
    interval_ratios: FloatArray,
    has_constant_periods: bool,
    is_counter: Array,
    idle_values: FloatArray,
    unit_ranges: FloatArray,
    state: SensorState,
    readings: SensorReadings,
) -> None:
    """Fill `readings`, whose features hold the deviations on entry, and advance `state`.

    A row equal to its predecessor is a duplicate if it has the same time. So is the first repeat at a later
    time, unless `has_constant_periods`. Further repeats are counted, so that a frozen logger is detected.
    """
    for row in range(len(values)):
        ratio = interval_ratios[row]
        is_repeat = not math.isinf(ratio) and _repeats_last_row(values[row], state)
        is_duplicate = is_repeat and not (ratio > 0 and (has_constant_periods or state.was_repeat[0] > 0))
        readings.is_duplicate[row] = is_duplicate
        _track_rounding(values[row], idle_values, unit_ranges, state, readings.rounding_units[row])
        for j in range(values.shape[1]):
            if is_counter[j] and not (is_duplicate or math.isnan(values[row, j])):
                deviation = readings.features[row, j]
                elapsed_rows = max(ratio, 1) * (1 + state.missing_counts[j])
                increment = (deviation - state.last_deviations[j]) / elapsed_rows
                readings.features[row, j] = np.nan if math.isinf(ratio) else increment
                state.last_deviations[j] = deviation
        if not is_duplicate or state.was_repeat[0]:
            _count_runs(values[row], idle_values, state)
        state.was_repeat[0] = is_repeat
        for j in range(values.shape[1]):
            readings.repeat_counts[row, j] = state.repeat_counts[j]
            readings.missing_counts[row, j] = state.missing_counts[j]


@exclude_caches_from_pickle
@dataclass(frozen=True)
class SensorModel:
    """The behavior of each sensor by itself. Arrays have shape (n_sensors,) unless stated."""

    is_counter: Array
    idle_values: FloatArray  # a value that it may keep indefinitely, such as a stopped pump's flow; else NaN
    unit_ranges: FloatArray  # (2, n_sensors): the finest and the coarsest rounding unit that training lacks
    has_constant_periods: bool  # whether three consecutive training rows were ever equal

    @classmethod
    def from_training_data(cls, values: FloatArray, interval_ratios: FloatArray) -> Self:
        known_columns = [column[~np.isnan(column)] for column in values.T]
        is_repeat = (values[1:] == values[:-1]).all(axis=1)[interval_ratios[1:] > 0]
        return cls(
            np.array([_is_counter(_compute_steps(column, interval_ratios)) for column in values.T]),
            np.array([_find_idle_value(column) for column in known_columns]),
            np.array([_find_unit_range(column) for column in known_columns]).T.copy(),
            bool((is_repeat[1:] & is_repeat[:-1]).any()),
        )

    def create_state(self) -> MonitorState:
        state: MonitorState = {name: np.zeros(len(self.is_counter)) for name in SensorState._fields}
        state["last_values"].fill(np.nan)
        state["last_deviations"].fill(np.nan)
        return state | {"was_repeat": np.zeros(1)}

    @cached_property
    def _constant_columns(self) -> ConstantColumns | None:
        if not np.nan_to_num(self.idle_values).any():
            return None
        # The training precision is not saved, so a drop to 0 is never taken for rounding to an integer.
        return ConstantColumns(self.idle_values, is_integer_table=True)

    def restore_idle_values(self, values: FloatArray) -> FloatArray:
        """Replace each idle value that was exported with fewer decimals by the exact one."""
        return self._constant_columns.restore_values(values) if self._constant_columns else values

    @cached_property
    def _kernel_arguments(self) -> tuple[bool, Array, FloatArray, FloatArray]:
        arrays = as_readonly(self.is_counter, np.bool_), as_readonly(self.idle_values)
        return self.has_constant_periods, *arrays, as_readonly(self.unit_ranges)

    def compute_readings(
        self, values: FloatArray, deviations: FloatArray, interval_ratios: FloatArray, state: MonitorState
    ) -> SensorReadings:
        """Track the next rows of a run, of shape (n_rows, n_sensors), and advance `state`."""
        repeat_counts, missing_counts, units = np.empty((3, *values.shape))
        readings = SensorReadings(
            deviations.copy(), repeat_counts, missing_counts, units, np.empty(len(values), bool)
        )
        sensor_state = SensorState(*map(state.__getitem__, SensorState._fields))
        _track_sensors(
            as_readonly(values), as_readonly(interval_ratios), *self._kernel_arguments, sensor_state, readings
        )
        return readings


@dataclass(frozen=True)
class RunLengthLimits:
    """How many repeated or missing values make a sensor frozen or dead. Arrays have shape (n_sensors,)."""

    step_sizes: FloatArray  # RMS of the differences between consecutive values
    max_repeat_counts: FloatArray  # infinite for a setting
    max_missing_counts: FloatArray

    @classmethod
    def from_training_data(
        cls, values: FloatArray, interval_ratios: FloatArray, readings: SensorReadings
    ) -> Self:
        """Set each limit a little over twice the longest run in training."""
        is_new = ~readings.is_duplicate
        steps_by_sensor = [_compute_steps(column[is_new], interval_ratios[is_new]) for column in values.T]
        may_stay_constant = list(map(_may_stay_constant, values.T, steps_by_sensor, strict=True))
        return cls(
            np.array([np.sqrt(np.mean(steps**2)) if steps.any() else 1.0 for steps in steps_by_sensor]),
            np.where(may_stay_constant, np.inf, 2 * readings.repeat_counts.max(axis=0) + 4),
            2 * readings.missing_counts.max(axis=0) + 4,
        )

    def compute_ratios(self, readings: SensorReadings) -> tuple[FloatArray, FloatArray]:
        """Return the runs of repeated and of missing values over their limits, each (n_rows, n_sensors)."""
        coarseness = readings.rounding_units / self.step_sizes
        max_repeat_counts = self.max_repeat_counts + _MAX_REPEATS_FROM_ROUNDING * coarseness
        repeat_ratios = (coarseness <= 1) * readings.repeat_counts / max_repeat_counts
        return repeat_ratios, readings.missing_counts / self.max_missing_counts


def _compute_steps(column: FloatArray, interval_ratios: FloatArray) -> FloatArray:
    """Return the differences between consecutive known values, except across a pause or between runs."""
    is_known = ~np.isnan(column)
    segment_ids = np.isinf(interval_ratios).cumsum()[is_known]
    return np.compress(np.diff(segment_ids) == 0, np.diff(column[is_known]))


def _is_counter(steps: FloatArray) -> bool:
    return bool(np.count_nonzero(steps) >= _MIN_COUNTER_TICKS and (steps.min() >= 0 or steps.max() <= 0))


def _ticks_steadily(steps: FloatArray) -> bool:
    """Return whether a counter neither slows down nor stops for longer than chance explains.

    Among n Poisson ticks, the longest gap exceeds ln(n) + 5 mean gaps once in 150 logs.
    """
    tick_indices = np.flatnonzero(steps)
    gaps = np.diff(tick_indices, prepend=-1, append=len(steps)) - 1
    late_fraction = np.mean(tick_indices >= len(steps) / 2)
    return bool(late_fraction >= 0.4 and gaps.max() <= (np.log(len(tick_indices)) + 5) * (gaps.mean() + 1))


def _may_stay_constant(column: FloatArray, steps: FloatArray) -> bool:
    """Return whether a healthy sensor can repeat a value indefinitely."""
    if len(np.unique(column[~np.isnan(column)])) <= _MAX_STATUS_VALUE_COUNT:
        return True
    if _is_counter(steps):  # one that stops with its machine may stop for any time
        return not _ticks_steadily(steps)
    signs = np.sign(steps[steps != 0])
    # If drift, rather than noise, moves the last digit, the value is constant once the drift ends.
    is_moved_by_drift = len(signs) < len(steps) / 2 and abs(signs.sum()) > len(signs) / 4
    return bool(len(signs) < _MIN_CHANGE_COUNT or is_moved_by_drift)


def _find_idle_value(known_values: FloatArray) -> float:
    """Return 0 if the column ever repeats it, else a value that makes up 90% of its repeats, else NaN."""
    repeated, counts = np.unique(known_values[1:][np.diff(known_values) == 0], return_counts=True)
    if 0 in repeated:
        return 0.0
    is_dominant = counts.sum() >= _MIN_CHANGE_COUNT and counts.max() > 0.9 * counts.sum()
    return float(repeated[counts.argmax()]) if is_dominant else np.nan


def _find_unit_range(known_values: FloatArray) -> tuple[float, float]:
    """Return the powers of ten between the column's own precision and one that would erase its variation."""
    if not known_values.any():
        return np.inf, 0.0
    scale = known_values.std() if np.ptp(known_values) else abs(known_values[0]) / 100
    units = 10.0 ** (np.floor(np.log10(scale)) + np.arange(-2, 2))
    quotients = np.unique(known_values[:4096])[:, None] / units
    is_coarser = np.mean(np.abs(quotients - np.rint(quotients)) < 0.01, axis=0) < 0.75
    return float(units[is_coarser].min(initial=np.inf)), float(units[-1])
