"""The time options of a log: its time zone and its excluded periods."""

import math
from collections.abc import Sequence
from datetime import UTC, date, datetime, time
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np

from inlier._data.timestamps import Timestamps, has_placeholder_dates
from inlier._io.number_parsing import is_number
from inlier._io.options import TableError, quote_text
from inlier._utils.typing import Array
from inlier.monitoring.clock import SamplingClock

# Every UTC offset in use changes at a multiple of 15 minutes, so one lookup serves all the rows in between.
_OFFSET_RESOLUTION_SECONDS = 900


class Period(NamedTuple):
    """A closed interval of two numbers or two datetimes."""

    start: float | datetime
    end: float | datetime


def parse_period(text: str) -> Period:
    """Parse "START/END": two numbers, or two ISO 8601 times. An END without a time includes its whole day."""
    try:
        start_text, end_text = map(str.strip, text.split("/"))
        start: Any
        end: Any
        if is_number(start_text) and is_number(end_text):
            start = float(start_text)
            end = float(end_text)
        else:
            start = datetime.fromisoformat(start_text)
            end = datetime.fromisoformat(end_text)
            if len(end_text) == len(date.min.isoformat()):
                end = datetime.combine(end, time.max)
        if start <= end:
            return Period(start, end)
    except ValueError, TypeError:
        pass
    raise TableError(
        "--exclude takes START/END in ascending order: two ISO 8601 times, such as "
        f"2026-03-01T08:00/2026-03-01T12:00, or two numbers; got {quote_text(text, 80)}."
    )


def load_time_zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except ZoneInfoNotFoundError, ValueError, OSError:
        raise TableError(
            f"--time-zone takes an IANA name, such as Europe/Berlin; got {quote_text(name)}."
        ) from None


def _convert_to_instants(values: Array, option: str) -> Array:
    """Convert dates, or Unix times in any unit, to datetime64. `option` is for the error."""
    if values.dtype.kind == "M" and not has_placeholder_dates(values):
        return values.astype("datetime64[us]")
    for units_per_second in (1, 1e3, 1e6, 1e9) if values.dtype.kind != "M" else ():
        clock = SamplingClock(True, units_per_second, mean_interval=1, p90_interval=1)
        if clock.is_compatible(values):
            return np.asarray(np.round(1e6 * clock.to_seconds(values)).astype("datetime64[us]"))
    raise TableError(f"{option} needs times that are dates or Unix times.")


def localize_timestamps(times: Timestamps, zone_name: str | None) -> Timestamps:
    """Give Unix times and zoned times the UTC offsets of `zone_name`. The result always has `utc_offsets`."""
    offsets = np.full(len(times.values), math.nan) if times.utc_offsets is None else times.utc_offsets
    if zone_name is None or not len(offsets):
        return Timestamps(times.values, offsets)
    zone = load_time_zone(zone_name)
    seconds = _convert_to_instants(times.values, "--time-zone").astype("datetime64[s]").view(np.int64)
    distinct, inverse = np.unique(seconds - seconds % _OFFSET_RESOLUTION_SECONDS, return_inverse=True)
    zone_offsets = np.array(
        [datetime.fromtimestamp(second, zone).utcoffset() for second in distinct.tolist()], "timedelta64[s]"
    ).astype(np.float64)
    is_naive = np.isnan(offsets) & (times.values.dtype.kind == "M")  # already in local time
    return Timestamps(times.values, np.where(is_naive, math.nan, zone_offsets[inverse]))


def compute_exclusion_mask(times: Timestamps, periods: Sequence[str]) -> Array:
    """Return which `times` lie in one of `periods`. A bound without a UTC offset is in local time."""
    is_excluded = np.zeros(len(times.values), bool)
    for text in periods if len(is_excluded) else ():
        start, end = parse_period(text)
        values = times.values
        bounds: list[Any] = [start, end]
        if isinstance(start, datetime):
            values = _convert_to_instants(values, f"--exclude {text}")
            offsets = np.full(len(values), math.nan) if times.utc_offsets is None else times.utc_offsets
            if start.tzinfo is None:
                values = values + np.nan_to_num(offsets).astype("timedelta64[s]")
            elif times.values.dtype.kind == "M" and np.isnan(offsets).any():
                raise TableError(
                    f"--exclude {text} has a UTC offset, and the log's times have none. Omit it."
                )
            else:
                bounds = [bound.astimezone(UTC).replace(tzinfo=None) for bound in bounds]
            bounds = [np.datetime64(bound, "us") for bound in bounds]
        elif values.dtype.kind == "M":
            raise TableError(f"--exclude {text} has numbers; expected dates, as in the log: YYYY-MM-DD.")
        is_excluded |= (bounds[0] <= values) & (values <= bounds[1])
    return is_excluded


def is_excluded_now(periods: Sequence[str], zone_name: str | None) -> bool:
    """Return whether the current time lies in a period of dates. The default zone is the system's."""
    now = datetime.now(UTC).astimezone(load_time_zone(zone_name) if zone_name else None)
    return any(
        start <= (now if start.tzinfo else now.replace(tzinfo=None)) <= end
        for start, end in map(parse_period, periods)
        if isinstance(start, datetime) and isinstance(end, datetime)
    )
