"""The times of a log's rows: their sampling interval, their pauses, and whether they are dates."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np

from inlier._data.frames import collect_frame, is_frame
from inlier._data.indexing import check_per_row_values
from inlier._data.timestamps import (
    DST_SHIFT_SECONDS,
    PLACEHOLDER_DATE,
    SECONDS_PER_DAY,
    Timestamps,
    assign_placeholder_dates,
    has_placeholder_dates,
    infer_day_indices,
)
from inlier._utils.typing import Array, FloatArray

# An interval this many times the 90th percentile is a pause: no step is measured across it.
MAX_INTERVAL_RATIO = 10
# Numbers in this range (2001 to 2096) are Unix times, in seconds or in one of the smaller units.
_UNIX_SECONDS_RANGE = 1e9, 4e9


def split_time_column(X: Any, name: str | None) -> tuple[Any, Any, str | None]:
    """Return the table without its times, those times, and the name of their column.

    They are the named column, else the only one that holds dates, else a pandas index of dates; or None.
    """
    X = collect_frame(X)
    if isinstance(X, Mapping):
        if name is None:
            date_columns = [
                key for key, cells in X.items() if getattr(getattr(cells, "dtype", 0), "kind", 0) == "M"
            ]
            name = date_columns[0] if len(date_columns) == 1 else None
        if name in X:
            return {key: cells for key, cells in X.items() if key != name}, X[name], name
    elif type(X) is not np.ndarray and is_frame(X):
        frame = nw.from_native(X, eager_only=True)
        date_columns = [key for key, dtype in frame.schema.items() if dtype in (nw.Datetime, nw.Date)]
        name = date_columns[0] if name is None and len(date_columns) == 1 else name
        if name in frame.columns:
            return frame.drop(name).to_native(), frame[name].to_native(), name
        if (index := nw.maybe_get_index(frame)) is not None and index.dtype.kind == "M":
            return X, index, None
    return X, None, None


def check_times(times: Any, row_count: int) -> Timestamps:
    """Validate one time for each row, as datetime64 or as numbers."""
    if isinstance(times, Timestamps):
        return times
    times, offsets = _convert_series_to_utc(times)
    values = check_per_row_values("times", times, row_count)
    if values.dtype.kind in "OU":
        try:
            pairs = [_convert_time_to_utc(time) for time in values.tolist()]
            values = np.array([time for time, _ in pairs], "datetime64[us]")
        except (TypeError, ValueError) as error:
            raise ValueError(f"times must be numbers, dates or ISO 8601 text: {error}") from None
        offsets = np.array([offset for _, offset in pairs])
    elif values.dtype.kind == "m":
        values = values / np.timedelta64(1, "s")
    if not (is_known := np.isfinite(values)).all():
        raise ValueError(f"times must be finite, but row {is_known.argmin()} has no time.")
    if has_placeholder_dates(values) and values.max() < PLACEHOLDER_DATE + np.timedelta64(1, "D"):
        values = assign_placeholder_dates(values)
    return Timestamps(values, offsets)


def _convert_series_to_utc(times: Any) -> tuple[Any, FloatArray | None]:
    """Convert a frame's zoned column or index to UTC, and return its UTC offsets. Other input passes."""
    if isinstance(times, list | np.ndarray):
        return times, None
    series = times.to_series() if hasattr(times, "tz") else times
    series = nw.from_native(series, series_only=True, pass_through=True)
    if not isinstance(series, nw.Series) or getattr(series.dtype, "time_zone", None) is None:
        return times, None
    local, utc = (
        zoned.dt.replace_time_zone(None).to_numpy() for zoned in (series, series.dt.convert_time_zone("UTC"))
    )
    return utc, (local - utc) / np.timedelta64(1, "s")


def _convert_time_to_utc(time: Any) -> tuple[Any, float]:
    time = datetime.fromisoformat(time) if isinstance(time, str) else time
    if getattr(time, "tzinfo", None) is None:
        return time, math.nan
    return time.astimezone(UTC).replace(tzinfo=None), time.utcoffset() / timedelta(seconds=1)


def _is_unix_seconds(numbers: Array) -> bool:
    return bool(_UNIX_SECONDS_RANGE[0] <= numbers.min() and numbers.max() < _UNIX_SECONDS_RANGE[1])


def infer_units_per_second(times: Array) -> float | None:
    """Return the units per second of numbers that are Unix times, and None for any other `times`."""
    units = (1.0, 1e3, 1e6, 1e9) if times.dtype.kind != "M" else ()
    return next((unit for unit in units if _is_unix_seconds(times / unit)), None)


@dataclass(frozen=True)
class SamplingClock:
    """How a log was sampled. Intervals are in seconds if it has dates, else in the unit of its numbers."""

    has_dates: bool
    units_per_second: float  # of times that are given as numbers
    mean_interval: float  # excluding pauses
    p90_interval: float
    is_time_of_day: bool = False  # the times have no date, and so no weekday
    utc_offset: float = 0.0
    # A time whose offset is farther than this from `utc_offset` is written for another zone.
    utc_offset_tolerance: float | None = None

    @classmethod
    def from_times(cls, timestamps: Timestamps, is_run_start: Array) -> Self:
        """Fit to times that ascend within each run."""
        times = timestamps.values
        unix_units = infer_units_per_second(times)
        has_dates = times.dtype.kind == "M" or unix_units is not None
        units = unix_units or 1.0
        intervals = np.diff(cls(has_dates, units, 0, 0, True).to_seconds(times))[~is_run_start[1:]]
        if not intervals.any():
            raise ValueError("All the rows of a run have the same time, so they have no order.")
        p90_interval = float(np.quantile(intervals[intervals > 0], 0.9, method="lower"))
        mean_interval = float(intervals[intervals <= MAX_INTERVAL_RATIO * p90_interval].mean())
        offsets = (
            np.empty(0)
            if timestamps.utc_offsets is None
            else timestamps.utc_offsets[~np.isnan(timestamps.utc_offsets)]
        )
        tolerance = DST_SHIFT_SECONDS if len(offsets) else None if times.dtype.kind == "M" else 0.0
        offset = float(offsets[-1]) if len(offsets) else 0.0
        return cls(
            has_dates, units, mean_interval, p90_interval, has_placeholder_dates(times), offset, tolerance
        )

    @property
    def time_type(self) -> str:
        return "times of day" if self.is_time_of_day else "dates" if self.has_dates else "numbers"

    @property
    def rows_per_day(self) -> float | None:
        return SECONDS_PER_DAY / self.mean_interval if self.has_dates else None

    def is_compatible(self, times: Array) -> bool:
        """Return whether `times` have the type seen in fit. Unix times count as dates."""
        if times.dtype.kind == "M":
            return self.has_dates and (
                self.is_time_of_day
                or not has_placeholder_dates(times)
                or self.p90_interval >= SECONDS_PER_DAY
            )
        return not self.has_dates or _is_unix_seconds(times / self.units_per_second)

    def to_seconds(self, times: Array) -> FloatArray:
        if not self.is_compatible(times):
            raise ValueError(f"The times must be {self.time_type}, as they were in fit.")
        if times.dtype.kind != "M":
            return np.asarray(times / self.units_per_second, np.float64)
        return np.asarray(times.astype("datetime64[us]").view(np.int64) / 1e6)

    def compute_utc_offsets(self, times: Timestamps) -> FloatArray:
        """Return what to add to `to_seconds` to get the machine's local time."""
        if times.utc_offsets is None:
            return np.full(len(times.values), 0.0 if times.values.dtype.kind == "M" else self.utc_offset)
        tolerance = math.inf if self.utc_offset_tolerance is None else self.utc_offset_tolerance
        offsets = np.where(
            np.abs(times.utc_offsets - self.utc_offset) > tolerance, self.utc_offset, times.utc_offsets
        )
        return np.where(np.isnan(offsets), 0.0, offsets)

    def unwrap_times(self, last_time: float, seconds: FloatArray) -> FloatArray:
        """Assign days to times of day, so that they follow `last_time`."""
        if not self.is_time_of_day or math.isnan(seconds[0]):
            return seconds
        return seconds % SECONDS_PER_DAY + SECONDS_PER_DAY * infer_day_indices(
            seconds % SECONDS_PER_DAY, seconds[0] if math.isnan(last_time) else last_time
        )

    def to_timestamp(self, seconds: float) -> np.datetime64 | float | None:
        if math.isnan(seconds):
            return None
        return np.datetime64(round(seconds * 1e6), "us") if self.has_dates else seconds

    def compute_interval_ratios(self, intervals: FloatArray) -> FloatArray:
        """Divide by `p90_interval`: at least 1, 0 for an equal time, infinite for a pause or step back."""
        ratios = intervals / self.p90_interval
        return np.where((ratios < 0) | (ratios > MAX_INTERVAL_RATIO), math.inf, np.fmax(ratios, ratios != 0))
