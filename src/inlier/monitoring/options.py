"""Validates a monitor's per-column parameters and adaptation window, and resolves them to indices."""

import datetime
import math
import numbers
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from inlier.monitoring.baseline import SensorOptions
from inlier.monitoring.clock import SamplingClock

MIN_ADAPTATION_ROWS = 10
MAX_ADAPTATION_ROWS = 100_000
_SECONDS_BY_UNIT = {"ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}
_SIGN_BY_DIRECTION = {"high": 1, "low": -1}


def parse_duration(name: str, duration: Any) -> float:
    """Return the seconds in a timedelta, or in text such as "6h" or "10 min". `name` is for the error."""
    if isinstance(duration, datetime.timedelta):
        return duration.total_seconds()
    if isinstance(duration, np.timedelta64):
        return float(duration / np.timedelta64(1, "s"))
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?([a-z]+)", str(duration).strip())
    if not match or match[2] not in _SECONDS_BY_UNIT:
        raise ValueError(f"{name} must be a duration such as '90s', '10min', '6h' or '2d'; got {duration!r}.")
    return float(match[1]) * _SECONDS_BY_UNIT[match[2]]


def _resolve_adaptation_window(window: Any, clock: SamplingClock | None) -> int:
    if window is None:
        return 0
    if isinstance(window, numbers.Integral) and not isinstance(window, np.timedelta64):
        row_count = int(window)
    else:
        seconds = parse_duration("adaptation_window, if not a number of rows,", window)
        if clock is None or not clock.has_dates:
            raise ValueError(
                f"adaptation_window={window!r} needs times that are dates. Pass a number of rows."
            )
        row_count = round(seconds / clock.mean_interval)
    if not MIN_ADAPTATION_ROWS <= row_count <= MAX_ADAPTATION_ROWS:
        raise ValueError(
            f"adaptation_window={window!r} is {row_count:,} rows; "
            f"expected {MIN_ADAPTATION_ROWS} to {MAX_ADAPTATION_ROWS:,}."
        )
    return row_count


def _find_sensor_index(monitor: Any, parameter: str, column: Any) -> int:
    """Return the index among the one-hot features of a numeric column, given by name or by index."""
    names = list(getattr(monitor, "feature_names_in_", ()))
    if isinstance(column, numbers.Integral) and 0 <= int(column) < monitor.n_features_in_:
        index = int(column)
    elif column in names:
        index = names.index(column)
    else:
        expected = ", ".join(map(repr, names)) or f"0 to {monitor.n_features_in_ - 1}"
        raise ValueError(f"{parameter} names the column {column!r}; expected one of {expected}.")
    if monitor.encoding_ is None:
        return index
    if monitor.encoding_.columns[index].categories is not None:
        raise ValueError(f"{parameter} names the column {column!r}, which is not numeric.")
    return int(monitor.encoding_.source_column_indices.searchsorted(index))


def _check_mapping(name: str, value: Any) -> Mapping[Any, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise ValueError(f"{name} must be a mapping whose keys are columns; got {value!r}.")
    return value or {}


def _check_bounds(column: Any, bounds: Any) -> tuple[float, float]:
    try:
        low, high = bounds
        low = -math.inf if low is None else float(low)
        high = math.inf if high is None else float(high)
    except TypeError, ValueError:
        low = high = math.nan
    if not low <= high:
        raise ValueError(f"limits[{column!r}] must be (low, high) with low <= high, or None; got {bounds!r}.")
    return low, high


def resolve_options(monitor: Any) -> SensorOptions:
    """Resolve the parameters of a monitor whose columns, `encoding_` and `clock_` are set."""
    encoding = monitor.encoding_
    sensor_count = monitor.n_features_in_ if encoding is None else len(encoding.source_column_indices)
    signs = np.zeros(sensor_count)
    for column, direction in _check_mapping("directions", monitor.directions).items():
        if direction not in _SIGN_BY_DIRECTION:
            raise ValueError(f"directions[{column!r}] must be 'high' or 'low'; got {direction!r}.")
        signs[_find_sensor_index(monitor, "directions", column)] = _SIGN_BY_DIRECTION[direction]
    limits = np.tile([[-math.inf], [math.inf]], sensor_count)
    for column, bounds in _check_mapping("limits", monitor.limits).items():
        limits[:, _find_sensor_index(monitor, "limits", column)] = _check_bounds(column, bounds)
    angle_columns = () if monitor.angle_columns is None else monitor.angle_columns
    angle_indices = {
        _find_sensor_index(monitor, "angle_columns", column)
        for column in ([angle_columns] if isinstance(angle_columns, str) else angle_columns)
    }
    row_count = _resolve_adaptation_window(monitor.adaptation_window, monitor.clock_)
    return SensorOptions(row_count, signs, np.array(sorted(angle_indices), np.intp), limits)
