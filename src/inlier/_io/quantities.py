"""Parsing of durations and of number pairs such as 120/80."""

import re
from functools import partial

import numpy as np

from inlier._data.text import casefold_text, format_number_label
from inlier._io.options import quote_text
from inlier._io.table import Table
from inlier._utils.typing import FloatArray

CLOCK_UNITS = "m:s", "h:m", "unknown"
"""The units of a two-part duration such as 13:12. "unknown" is parsed as minutes and seconds."""

_DECIMAL = r"\d+(?:[.,]\d+)?"
_CLOCK = re.compile(r"(?:(-?\d+)(?: days?,? \+?|[.:](?=\d+:\d\d:)))?(\d+):([0-5]\d)(?::([0-5]\d))?([.,]\d+)?")
_UNIT_NAMES_BY_SECONDS = {
    1e-9: "ns nanoseconds",
    1e-6: "μs us microseconds",
    1e-3: "ms msec milliseconds",
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86_400: "d day days",
    604_800: "week weeks",
}
_SECONDS_PER_UNIT = {
    unit: seconds for seconds, units in _UNIT_NAMES_BY_SECONDS.items() for unit in units.split()
}
_AMOUNT = re.compile(rf"({_DECIMAL}) ?([^\W\d]+?)t?(?![^\W\d]),? ?")
_PAIR = re.compile(rf"\s*({_DECIMAL}) ?/ ?({_DECIMAL})\s*")


def parse_duration(text: str, clock_unit: str | None = None) -> float | None:
    """Parse a duration such as 1:02:03, 2 days 01:00:00, 1h 30m, 250 ms or PT90S to seconds, or None."""
    text = casefold_text(text)
    sign, body = (-1, text[1:]) if text.startswith("-") and "day" not in text else (1, text)
    if clock := _CLOCK.fullmatch(body):
        days, first, second, third, fraction = clock.groups("")
        value = 60 * int(first) + int(second)
        value = 60 * value + int(third) if third else value
        unit = 60 if not third and (days or (clock_unit == "h:m" and not fraction)) else 1
        return sign * (86_400 * int(days or 0) + unit * (value + _parse_decimal("0" + fraction)))
    body = body.removeprefix("p").removeprefix("t") if re.match(r"pt\d|p\d+d", body) else body
    amounts = _AMOUNT.findall(body)
    if not amounts or _AMOUNT.sub("", body) or any(unit not in _SECONDS_PER_UNIT for _, unit in amounts):
        return None
    if any(re.fullmatch(r"[1-9]\d{0,2},\d{3}", amount) for amount, _ in amounts):
        return None  # the comma in "1,500 ms" is ambiguous
    return sign * sum(_parse_decimal(amount) * _SECONDS_PER_UNIT[unit] for amount, unit in amounts)


def is_duration(text: str) -> bool:
    """Return whether `text` is unambiguously a duration or a time of day, unlike "12 m" or "3D"."""
    return parse_duration(text) is not None and not re.fullmatch(r"[-\d.,]+ ?[mMDHS]|\d+d", text.strip())


def detect_clock_unit(table: Table, name: str) -> str:
    """Return the member of `CLOCK_UNITS` implied by the three-part cells or the name of a column."""
    texts = list(table.columns[name].unparsed_counts)
    colon_counts = {text.count(":") for text in texts}
    if colon_counts == {1}:
        return "h:m" if re.search(r"hour|h:m|\bhrs?\b", casefold_text(name)) else "unknown"
    if 1 in colon_counts:
        return "m:s"  # 59:12 is followed by 1:02:03
    return "h:m" if np.median([parse_duration(text) or 0 for text in texts[:1000]] or 0) >= 3600 else "m:s"


def read_duration_column(table: Table, name: str, unit: str | None) -> FloatArray:
    """Parse column `name` as durations in seconds, with NaN for missing values."""
    cells = table.columns[name]

    def describe_error(text: str) -> str:
        return f"{quote_text(text)} is not a duration. Write it as 1:02:03, or with its unit, as 90 s."

    for index in np.flatnonzero(np.abs(cells.numeric_values) > 0):
        raise table.build_cell_error(
            int(index), name, describe_error(format_number_label(cells.numeric_values[index]))
        )
    # A spreadsheet saves 13:12 as 13:12:00.
    is_resaved = unit == "unknown" and all(
        re.fullmatch(r"\d+:\d\d:00", text) for text in cells.unparsed_counts
    )
    seconds = table.convert_unparsed_cells(
        name, partial(parse_duration, clock_unit=unit), describe_error, cells.numeric_values
    )
    return seconds / 60 if is_resaved else seconds


def is_number_pair(text: str) -> bool:
    """Return whether `text` is a pair such as 120/80. A leading zero (03/12) implies a code or a date."""
    return _PAIR.fullmatch(text) is not None and not re.search(r"(?<![\d.,])0\d", text)


def read_pair_column(table: Table, name: str) -> tuple[FloatArray, FloatArray]:
    """Parse a column of pairs such as 120/80 into two arrays, with NaN for missing values."""
    cells = table.columns[name]

    def describe_error(text: str) -> str:
        return f"{quote_text(text)} is not two numbers such as 120/80. Correct the cell, or empty it."

    def parse_component(group_index: int, text: str) -> float | None:
        match = _PAIR.fullmatch(text)
        return match and _parse_decimal(match[group_index])

    for index in np.flatnonzero(~np.isnan(cells.numeric_values)):
        raise table.build_cell_error(
            int(index), name, describe_error(format_number_label(cells.numeric_values[index]))
        )
    first, second = (
        table.convert_unparsed_cells(
            name, partial(parse_component, group_index), describe_error, cells.numeric_values
        )
        for group_index in (1, 2)
    )
    return first, second


def _parse_decimal(text: str) -> float:
    return float(text.replace(",", "."))
