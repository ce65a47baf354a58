"""Timestamps of log rows: instants with UTC offsets, and times of day without a date."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from inlier._utils.typing import Array, FloatArray

SECONDS_PER_DAY = 86_400.0
DST_SHIFT_SECONDS = 3600.0
"""The clock shift at a daylight saving time transition."""
PLACEHOLDER_DATE = np.datetime64("1900-01-01", "us")
_PLACEHOLDER_RANGE = PLACEHOLDER_DATE - np.timedelta64(365, "D"), PLACEHOLDER_DATE + np.timedelta64(365, "D")
"""The date assigned to the first day of a log that has only times of day, as in strptime."""


@dataclass(frozen=True)
class Timestamps:
    """Row times. Ordering and intervals use `values`; the hour and weekday use local time."""

    values: Array  # numbers or datetime64; UTC if there is a time zone
    utc_offsets: FloatArray | None = None  # in seconds; NaN for a naive time

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(self.values[rows], None if self.utc_offsets is None else self.utc_offsets[rows])


def has_placeholder_dates(values: Array) -> bool:
    """Return whether `values` are times of day whose dates count from `PLACEHOLDER_DATE`."""
    if values.dtype.kind != "M" or not len(values):
        return False
    earliest = values[0] if len(values) == 1 else values.min()
    is_early = _PLACEHOLDER_RANGE[0] < earliest < _PLACEHOLDER_RANGE[1]
    # The span test excludes a real series that starts in 1900.
    return bool(is_early and np.ptp(values) < len(values) * np.timedelta64(12, "h"))


def infer_day_indices(seconds: FloatArray, last: float) -> FloatArray:
    """Return the day index of each time of day in `seconds`, continuing from the absolute time `last`.

    A decrease starts a new day, unless it is small enough to be a late row or the end of daylight saving.
    """
    steps = np.diff(seconds, prepend=last % SECONDS_PER_DAY)
    return np.asarray(last // SECONDS_PER_DAY - ((steps + DST_SHIFT_SECONDS) // SECONDS_PER_DAY).cumsum())


def infer_time_direction(values: Array) -> int:
    """Return 1 if the times of day ascend, -1 if they descend, and 0 if they are unordered."""
    steps = np.diff(_to_seconds_of_day(values))
    signs = np.sign(SECONDS_PER_DAY / 2 - (SECONDS_PER_DAY / 2 - steps[steps != 0]) % SECONDS_PER_DAY)
    return 0 if abs(signs.sum()) < len(signs) / 2 else -1 if signs.sum() < 0 else 1


def assign_placeholder_dates(values: Array) -> Array:
    """Assign dates from `PLACEHOLDER_DATE` to times of day, inferring day changes from the row order.

    Unordered rows are assumed to span 24 hours. These start at midnight, or after a much longer gap.
    """
    seconds = _to_seconds_of_day(values)
    direction = infer_time_direction(values)
    if direction:
        days = infer_day_indices(seconds[::direction], seconds[::direction][0])[::direction]
    else:
        sorted_seconds = np.sort(seconds)
        gaps = np.diff(sorted_seconds, prepend=sorted_seconds[-1] - SECONDS_PER_DAY)
        days = 1.0 * (
            seconds < sorted_seconds[gaps.argmax() if gaps.max() > max(2 * gaps[0], DST_SHIFT_SECONDS) else 0]
        )
    day_offsets = (days - days.min()).astype("timedelta64[D]")
    return np.asarray(PLACEHOLDER_DATE + day_offsets + (values - values.astype("datetime64[D]")))


def _to_seconds_of_day(values: Array) -> FloatArray:
    return np.asarray((values - values.astype("datetime64[D]")) / np.timedelta64(1, "s"))
