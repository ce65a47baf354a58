"""Detection and parsing of dates, times of day and time zones."""

import math
import re
from contextlib import suppress
from dataclasses import replace
from datetime import date, datetime, timedelta
from functools import lru_cache
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np

from inlier._data.indexing import group_indices_by_label
from inlier._data.text import casefold_text
from inlier._data.timestamps import Timestamps, assign_placeholder_dates, has_placeholder_dates
from inlier._io.number_parsing import is_missing_token, is_number
from inlier._io.options import TableError, quote_text
from inlier._io.quantities import is_duration, read_duration_column
from inlier._io.table import RawColumn, Table, has_fractional_part, map_distinct_values
from inlier._utils.typing import Array, FloatArray

ZONE_ABBREVIATION = r"[a-z][a-z]?[sd]t|[cew]et|msk|hkt|sgt"
"""The pattern of a lower-case abbreviation, whether or not its offset is known."""

# CST and PST have their North American meanings, as in RFC 5322. Where they mean China or the Philippines,
# which have no daylight saving time, intervals and local times are still right. IST has three meanings.
_ABBREVIATIONS_BY_OFFSET_HOURS = {
    -10: "hst",
    -9: "akst",
    -8: "pst akdt",
    -7: "mst pdt",
    -6: "cst mdt",
    -5: "est cdt",
    -4: "ast edt",
    -3.5: "nst",
    -3: "adt",
    -2.5: "ndt",
    0: "utc gmt wet",
    1: "cet west bst",
    2: "eet cest sast",
    3: "eest msk",
    8: "awst hkt sgt",
    9: "jst kst",
    9.5: "acst",
    10: "aest",
    10.5: "acdt",
    11: "aedt",
    12: "nzst",
    13: "nzdt",
}
_OFFSETS = {
    abbreviation: 3600.0 * hours
    for hours, abbreviations in _ABBREVIATIONS_BY_OFFSET_HOURS.items()
    for abbreviation in abbreviations.split()
}
# RFC 9557 puts the name in brackets, which other annotations may follow.
_ZONE_SUFFIX = re.compile(
    r"(?:\[!?(?P<bracketed>[A-Z][\w/+-]*)\](?:\[[^\[\]]*=[^\[\]]*\])*| (?P<bare>[A-Z][A-Za-z]+/[\w/+-]+))\s*$"
)


DATE_ORDERS = "day first", "month first", "year first"

type _Candidates = tuple[int | None, ...]
"""Microseconds since the Unix epoch under each of `DATE_ORDERS`, with None for an invalid date."""

type _Offsets = tuple[float, ...]
"""The UTC offset in seconds under each of `DATE_ORDERS`; NaN without a time zone."""

_NO_CANDIDATES: _Candidates = None, None, None
_NO_OFFSETS: _Offsets = (math.nan,) * 3
_EPOCH = datetime(1970, 1, 1)
_MICROSECOND = timedelta(microseconds=1)
_MICROSECONDS_PER_SECOND = 1_000_000
_MICROSECONDS_PER_DAY = 86_400_000_000
_PLACEHOLDER_YEAR = 1904  # a leap year, for dates without a year
_NAT = np.iinfo(np.int64).min  # as a datetime64, NaT

_CLOCK = re.compile(
    r"(?:(?<!\d)(?<!\d{4})|(?<=\d{4}:))(?<![-+]\d\d:)(?:(?P<hour>\d{1,2})[:h时](?P<minute>\d\d)(?!\d)"
    r"(?:[:m分](?P<second>\d\d)(?:[.,:](?P<fraction>\d{1,9}))?)?[s秒分]?|(?P<bare>\d{1,2})(?= ?[ap]\.?m\b))"
    r" ?(?:(?P<half>[ap])\.?m\b\.?)? ?(?P<utc>z\b|utc|gmt)?"
    # An offset ends the text, or precedes a year, a bracket or an abbreviation. Only GMT+2 has one digit.
    r"(?:(?(utc) ?)(?P<sign>[-+])(?P<zone>\d\d|(?(utc)\d|(?!)))(?::?(?P<past>\d\d))?"
    r"(?:$|(?=\]| \d{4}\]?$)| \([^()]*\)$| [a-z]{3,5}$))?"
)
_ISO_TIMESTAMP = re.compile(
    r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d(?::\d\d(?:\.\d{1,9})?)?(?P<zone>|Z|[-+](?:[01]\d|2[0-3])(?::[0-5]\d)?)"
)
_MAX_ISO_LENGTH = len("2000-01-01T00:00:00.123456789+00:00")
_MIN_VECTORIZED_ROW_COUNT = 50
_MIDNIGHT = re.compile(r"[ T]00:00(:00(\.0+)?)?\s*$")
_UNIX_TIMESTAMP = re.compile(r"(?:/date\()?([12]\d{9})(?:[:.]?(\d{1,9}))?(?:[-+]\d{4})?(?:\)/)?")
# Timestamps in file-name style, such as 2024-01-31_13-45-00.
_COMPACT_TIMESTAMP = re.compile(
    r"((?:19|20)\d\d[-_.]?\d\d[-_.]?\d\d)[-_. t]?(\d\d)[-_.]?(\d\d)[-_.]?(\d\d)?z?"
)
_MONTH_NAMES = (
    "january januar janvier enero janv jän",
    "february februar février febrero févr",
    "march märz mars marzo mrz",
    "april avril abril",
    "may mai mayo",
    "june juni juin junio",
    "july juli juillet julio juil",
    "august août agosto",
    "september septembre septiembre sept",
    "october oktober octobre octubre",
    "november novembre noviembre",
    "december dezember décembre diciembre",
)
_MONTHS = {
    word: month
    for month, names in enumerate(_MONTH_NAMES, start=1)
    for name in names.split()
    for word in (name, name[:3])
}
_IGNORED_WORD = re.compile(
    r"(mon|tues?|wed(nes)?|thu(rs)?|fri|sat(ur)?|sun)(day)?|st|nd|rd|th|t|of|at|de|uhr|[年月日]"
    r"|utc|gmt|" + ZONE_ABBREVIATION
)


def is_timestamp(text: str) -> bool:
    """Return whether `text` is a date, a time of day or both."""
    return _parse_timestamp(text)[0] != _NO_CANDIDATES


def read_time_column(
    table: Table, name: str, order: str | None = None, machines: Array | None = None
) -> Timestamps:
    """Parse column `name` as a time axis: numbers, durations such as 90 s in seconds, or datetime64.

    Times of day get placeholder dates that advance at midnight, separately for each label in `machines`
    (n_rows,). `order`, one of `DATE_ORDERS`, disambiguates dates such as 01/02/2024. Without it they raise a
    `TableError`, unless both interpretations sort the rows identically.
    """
    cells = table.columns[name]
    if iso_times := _parse_iso_timestamps(cells.raw_texts):
        times = iso_times
    elif cells.unparsed_counts and all(
        is_duration(text) and ":" not in text and not is_timestamp(text) for text in cells.unparsed_counts
    ):
        times = Timestamps(read_duration_column(table, name, None))
    elif np.isnan(cells.numeric_values).all() and not all(map(is_number, cells.unparsed_counts)):
        times = _parse_timestamp_column(table, name, order)[0]
    else:
        times = Timestamps(table.parse_numbers(name))
    if (is_empty := np.isnan(values := times.values)).any():
        raise table.build_cell_error(
            int(is_empty.argmax()), name, "the cell is empty, so the row has no place in time order."
        )
    if has_placeholder_dates(values) and np.ptp(values) < np.timedelta64(1, "D"):
        for rows in [slice(None)] if machines is None else group_indices_by_label(machines).values():
            values[rows] = assign_placeholder_dates(values[rows])
    are_integers = (
        values.dtype.kind == "f" and not has_fractional_part(values).any() and np.all(np.abs(values) < 2**62)
    )
    return Timestamps(values.astype(np.int64)) if are_integers else times


def is_time_of_day(text: str) -> bool:
    """Return whether `text` is a time of day without a date."""
    first = _parse_timestamp(text)[0][0]
    return first is not None and ":" in text and has_placeholder_dates(np.array([first], "datetime64[us]"))


def merge_date_and_time(table: Table, clock: str, dates: str) -> Table:
    """Prefix the time-of-day column `clock` with the column `dates`. A row lacking either becomes empty."""

    def join_date_and_time(day: str, time: str) -> str:
        if time[4:5] == "-":  # already has a date
            return time
        is_complete = ":" not in day and not (is_missing_token(day, True) or is_missing_token(time, True))
        return f"{day} {time.strip()}" if is_complete else ""

    days = map_distinct_values(table.columns[dates].to_texts(), lambda text: _MIDNIGHT.sub("", text))
    texts = list(
        map(join_date_and_time, days.tolist(), table.columns[clock].to_texts().tolist(), strict=True)
    )
    cells = RawColumn(np.full(len(table), np.nan), np.array(texts, object))
    return replace(table, columns={**table.columns, clock: cells})


def read_epoch_days(table: Table, name: str, order: str | None = None) -> FloatArray:
    """Parse column `name` as days since the Unix epoch, with NaN for missing values."""
    return np.asarray(
        (_parse_timestamp_column(table, name, order)[0].values - np.datetime64(_EPOCH))
        / np.timedelta64(1, "D")
    )


def detect_date_order(table: Table, name: str) -> str | None:
    """Return the member of `DATE_ORDERS` that column `name` uses, or None if all give the same result."""
    return (
        _parse_timestamp_column(table, name, None)[1]
        if np.isnan(table.columns[name].numeric_values).all()
        else None
    )


def _parse_timestamp_column(
    table: Table, name: str, preferred_order: str | None
) -> tuple[Timestamps, str | None]:
    """Return the timestamps of column `name`, and the date order used (None if it has no effect)."""
    if timestamps := _parse_iso_timestamps(table.columns[name].raw_texts):
        return timestamps, None
    texts = table.columns[name].to_texts()
    parsed = {text: _parse_timestamp(text) for text in dict.fromkeys(texts.tolist())}
    candidates_by_text = {text: candidates for text, (candidates, _) in parsed.items()}
    valid_order_indices = set(range(len(DATE_ORDERS)))
    for text, candidates in list(candidates_by_text.items()):
        if None not in candidates:
            continue
        if is_missing_token(text, in_numeric_column=True):
            del candidates_by_text[text]
        elif not (valid_order_indices := {i for i in valid_order_indices if candidates[i] is not None}):
            problem = (
                "is not a date or a time"
                if candidates == _NO_CANDIDATES
                else "is not written as the dates above"
            )
            raise table.build_cell_error(
                int((texts == text).argmax()),
                name,
                f"{quote_text(text)} {problem}. Write it as 2024-01-31 13:45.",
            )
    times_by_order = {
        DATE_ORDERS[i]: np.array([candidates[i] for candidates in candidates_by_text.values()], np.int64)
        for i in sorted(valid_order_indices)
    }
    order = preferred_order if preferred_order in times_by_order else _select_date_order(times_by_order)
    if order is None:
        raise TableError(
            f"{table.source}: the dates in column {quote_text(name)}, "
            f"such as {quote_text(next(iter(candidates_by_text)))}, could "
            "have the day or the month first. Write them with the year first, as 2024-01-31."
        )
    values = dict(zip(candidates_by_text, times_by_order[order].tolist(), strict=True))
    times = map_distinct_values(texts, lambda text: values.get(text, _NAT), np.int64).view("datetime64[us]")
    order_index = DATE_ORDERS.index(order)
    offsets = None
    if any(text_offsets is not _NO_OFFSETS for _, text_offsets in parsed.values()):
        offsets = map_distinct_values(texts, lambda text: parsed[text][1][order_index], float)
        _check_abbreviations(table, name, texts, offsets)
    is_order_irrelevant = len(times_by_order) == len(DATE_ORDERS) and _are_all_equal(
        list(times_by_order.values())
    )
    return Timestamps(times, offsets), None if is_order_irrelevant else order


def _parse_iso_timestamps(texts: Array | None) -> Timestamps | None:
    """Parse a column in NumPy, or return None unless all cells are ISO 8601 times with one kind of zone."""
    if texts is None or len(texts) < _MIN_VECTORIZED_ROW_COUNT:
        return None
    with suppress(TypeError, ValueError):  # also for a cell that is None, or not ASCII
        if not (first := _ISO_TIMESTAMP.fullmatch(texts[0])) or max(map(len, texts)) > _MAX_ISO_LENGTH:
            return None
        cells = texts.astype(bytes)
        offsets = None
        if suffix_length := len(first["zone"]):
            suffixes, inverse = np.unique(np.strings.slice(cells, -suffix_length, None), return_inverse=True)
            examples = [f"2000-01-01T00:00{suffix}" for suffix in suffixes.astype(str)]
            if not all(
                (match := _ISO_TIMESTAMP.fullmatch(text)) and len(match["zone"]) == suffix_length
                for text in examples
            ):
                return None
            offsets = np.array([_parse_timestamp(text)[1][0] for text in examples])[inverse]
            cells = np.strings.slice(cells, 0, -suffix_length)
        # NumPy would also accept a zone, a date alone, and words such as "now".
        clocks = np.strings.slice(cells, len("2000-01-01T00"), None)
        if np.strings.startswith(clocks, b":").all() and not np.strings.strip(clocks, b":.0123456789").any():
            times = cells.astype("datetime64[us]")
            return Timestamps(times if offsets is None else times - offsets.astype("timedelta64[s]"), offsets)
    return None


def _check_abbreviations(table: Table, name: str, texts: Array, offsets: FloatArray) -> None:
    """Reject an abbreviation with no known offset in a column whose other cells are converted to UTC."""
    for index in np.flatnonzero(np.isnan(offsets)):
        if re.search(rf"\b(?:{ZONE_ABBREVIATION})\b", casefold_text(texts[index])):
            problem = (
                f"the time zone abbreviation in {quote_text(texts[index])} is ambiguous or unknown, "
                f"and other "
                "rows have a known zone. Write the UTC offset, as in 2024-01-31 13:45+01:00."
            )
            raise table.build_cell_error(int(index), name, problem)


def _select_date_order(times_by_order: dict[str, Array]) -> str | None:
    """Return the date order with the shortest time span, or None if plausible orders sort differently."""
    if _are_all_equal(list(times_by_order.values())):
        return next(iter(times_by_order))
    spans = {order: int(np.ptp(times)) for order, times in times_by_order.items()}
    if "year first" in spans:  # 24-01-05 is rare, so its span must be far shorter than that of 05-01-24
        if all(10 * spans["year first"] < span for order, span in spans.items() if order != "year first"):
            return "year first"
        del spans["year first"]
    is_unambiguous = _are_all_equal([np.argsort(times_by_order[order], kind="stable") for order in spans])
    return min(spans, key=spans.__getitem__) if is_unambiguous else None


def _are_all_equal(arrays: list[Array]) -> bool:
    return all(np.array_equal(arrays[0], other) for other in arrays[1:])


def _parse_timestamp(text: str) -> tuple[_Candidates, _Offsets]:
    """Return the candidate instants of `text`, in UTC if it has a zone, and the UTC offset of each."""
    if text[4:5] == "-" or text[8:9] == "T":
        with suppress(ValueError, OverflowError):
            parsed = datetime.fromisoformat(text)
            utc_offset = parsed.utcoffset()
            naive = parsed if utc_offset is None else parsed.replace(tzinfo=None) - utc_offset
            offsets = _NO_OFFSETS if utc_offset is None else (utc_offset.total_seconds(),) * 3
            return ((naive - _EPOCH) // _MICROSECOND,) * 3, offsets
    local_text, zone = _split_zone(text)
    if zone is not None:
        candidates, offsets = _parse_timestamp(local_text)
        return _convert_to_utc(candidates, zone) if offsets is _NO_OFFSETS else (candidates, offsets)
    text = casefold_text(text)
    if compact := _COMPACT_TIMESTAMP.fullmatch(text):
        text = "{} {}:{}:{}".format(*compact.groups("00"))
    elif not text.isdecimal() and (epoch := _UNIX_TIMESTAMP.fullmatch(text)):
        return (int(epoch[1]) * _MICROSECONDS_PER_SECOND + _parse_microseconds(epoch[2]),) * 3, (0.0,) * 3
    clock = _CLOCK.search(text)
    if clock is None:
        return _parse_date(text, False), _NO_OFFSETS
    hour = int(clock["hour"] or clock["bare"])
    minute = int(clock["minute"] or 0)
    second = int(clock["second"] or 0)
    if hour > 24 or minute > 59 or second > 60:
        return _NO_CANDIDATES, _NO_OFFSETS
    if clock["half"]:
        hour = hour % 12 + 12 * (clock["half"] == "p")
    if clock["sign"]:
        offset = 60.0 * int(clock["sign"] + "1") * (60 * int(clock["zone"]) + int(clock["past"] or 0))
    elif clock["utc"]:
        offset = 0.0
    else:
        offset = _find_abbreviation_offset(text[clock.end() :]) if clock.end() < len(text) else math.nan
    offsets = _NO_OFFSETS
    if not math.isnan(offset):
        offsets = (offset,) * 3
        second -= int(offset)
    time = ((hour * 60 + minute) * 60 + second) * _MICROSECONDS_PER_SECOND + _parse_microseconds(
        clock["fraction"]
    )
    days = _parse_date(f"{text[: clock.start()]} {text[clock.end() :]}".strip(" ,:[]"), True)
    return tuple(None if day is None else day + time for day in days), offsets


def _find_abbreviation_offset(text: str) -> float:
    """Return the UTC offset in seconds of the first known abbreviation in lower-case `text`, or NaN."""
    return next((_OFFSETS[word] for word in re.findall(r"[^\W\d]+", text) if word in _OFFSETS), math.nan)


def _split_zone(text: str) -> tuple[str, ZoneInfo | None]:
    """Split a trailing IANA time zone name off `text`. The zone is None if there is no valid one."""
    match = None if text[-1:].isdigit() else _ZONE_SUFFIX.search(text)
    if match and (zone := _load_zone(match["bracketed"] or match["bare"])):
        return text[: match.start()].rstrip(), zone
    return text, None


def _get_zone_offset(zone: ZoneInfo, local_time: datetime) -> float:
    """Return the UTC offset of `zone` in seconds at the naive `local_time`."""
    offset = zone.utcoffset(local_time)
    return offset.total_seconds() if offset else 0.0


@lru_cache(maxsize=256)
def _load_zone(name: str) -> ZoneInfo | None:
    try:
        return ZoneInfo(name)
    except ZoneInfoNotFoundError, ValueError, OSError:
        return None


def _convert_to_utc(candidates: _Candidates, zone: ZoneInfo) -> tuple[_Candidates, _Offsets]:
    """Convert local times in `zone` to UTC. An hour that occurs twice is taken as its first occurrence."""
    offsets = tuple(
        0.0 if local is None else _get_zone_offset(zone, _EPOCH + local * _MICROSECOND)
        for local in candidates
    )
    pairs = zip(candidates, offsets, strict=True)
    return tuple(
        None if local is None else local - int(offset) * _MICROSECONDS_PER_SECOND for local, offset in pairs
    ), offsets


def _parse_microseconds(digits: str | None) -> int:
    return int((digits or "").ljust(6, "0")[:6])


@lru_cache(maxsize=4096)
def _parse_date(text: str, has_clock: bool) -> _Candidates:
    """Return the candidate midnights of the date `text`. `has_clock`: a time of day was removed from it."""
    numbers = re.findall(r"\d+", text)
    words = [word for word in re.findall(r"[^\W\d_]+", text) if not _IGNORED_WORD.fullmatch(word)]
    if len(numbers) == 1 and len(numbers[0]) == 8 and has_clock:
        numbers = [numbers[0][:4], numbers[0][4:6], numbers[0][6:]]
    if len(words) > 1 or any(len(number) not in (1, 2, 4) for number in numbers):
        return _NO_CANDIDATES
    years, short_numbers = (
        [int(number) for number in numbers if (len(number) == 4) == is_year_length]
        for is_year_length in (True, False)
    )
    year = next(iter(years), None)
    word = next(iter(words), "")
    if len(years) > 1 or (year is not None and not 1800 <= year <= 2200):
        return _NO_CANDIDATES
    match short_numbers:
        case [] if has_clock and not numbers and not words:
            return (_compute_midnight(1900, 1, 1),) * 3
        case [] if word in _MONTHS and year:
            return (_compute_midnight(year, _MONTHS[word], 1),) * 3
        case [first] if word in _MONTHS:
            is_year = year is None and text.startswith(f"{word}-")  # a spreadsheet's Jan-24
            return (
                _compute_midnight(first, _MONTHS[word], 1)
                if is_year
                else _compute_midnight(year or _PLACEHOLDER_YEAR, _MONTHS[word], first),
            ) * 3
        case [day, short_year] if word in _MONTHS and not year:
            return (_compute_midnight(short_year, _MONTHS[word], day),) * 3
        case [period] if year and word in ("q", "w", "kw", "cw"):
            week = (_compute_midnight(year, 1, 4) or 0) + (
                7 * (period - 1) - date(year, 1, 4).weekday()
            ) * _MICROSECONDS_PER_DAY
            return (_compute_midnight(year, 3 * period - 2, 1) if word == "q" else week,) * 3
    return _NO_CANDIDATES if words else _parse_numeric_date(text, numbers, has_clock)


def _parse_numeric_date(text: str, numbers: list[str], has_clock: bool) -> _Candidates:
    """Return the candidate midnights of an all-numeric date with the digit groups `numbers`."""
    lengths = [len(number) for number in numbers]
    values = [int(number) for number in numbers]
    match values:
        case [year, month, day] if lengths[0] == 4:
            return (_compute_midnight(year, month, day),) * 3
        case [a, b, c] if lengths[2] == 4 or (lengths[1] < 4 and re.search(r"\d([-/.])\d+\1\d\d", text)):
            month_first = None if "." in text else _compute_midnight(c, a, b)
            return (
                _compute_midnight(c, b, a),
                month_first,
                _compute_midnight(a, b, c) if lengths == [2, 2, 2] else None,
            )
        case [a, b] if sorted(lengths) == [2, 4] or (4 in lengths and "年" in text):
            return (_compute_midnight(max(a, b), min(a, b), 1),) * 3
        case [a, b] if has_clock or "月" in text:
            return (
                None if "月" in text else _compute_midnight(_PLACEHOLDER_YEAR, b, a),
                _compute_midnight(_PLACEHOLDER_YEAR, a, b),
                None,
            )
    return _NO_CANDIDATES


def _compute_midnight(year: int, month: int, day: int) -> int | None:
    """Return the date's midnight in microseconds since the Unix epoch, or None if it is invalid."""
    year += 0 if year >= 100 else 2000 if year < 69 else 1900  # as strptime does
    try:
        return (datetime(year, month, day) - _EPOCH) // _MICROSECOND
    except ValueError:
        return None
