"""Format explanations as text: the contributing columns, with their values and normal ranges."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any, Self

import numpy as np

from inlier._data.encoding import TableEncoding
from inlier._data.scaling import compute_weighted_quantiles
from inlier._data.text import format_number_label
from inlier._data.validation import MAX_ABS_VALUE
from inlier._features.one_hot import OneHotExtractor
from inlier._utils.typing import Array, FloatArray

_MAX_REASON_COUNT = 3
_MIN_RELATIVE_CONTRIBUTION = 0.2  # relative to the largest contribution
_RANGE_SAMPLE_SIZE = 20_000
_RANGE_QUANTILES = np.array([0.01, 0.99])
_MIN_BOUND_DIGITS = 3
_MIN_VALUE_DIGITS = 10
_MAX_DIGITS = 15  # further float64 digits are rounding error
_TICKS_PER_DAY = {"m": 1440, "s": 86_400, "ms": 86_400_000}


@dataclass(frozen=True)
class NormalRanges:
    """For each column, the 1% and 99% quantiles of the normal rows, or the fraction of each category."""

    lower_bounds: FloatArray
    upper_bounds: FloatArray
    category_fractions: list[FloatArray]  # empty for a column of numbers

    @classmethod
    def from_values(cls, values: Mapping[str, Array], encoding: TableEncoding) -> Self:
        """Compute the ranges from the normal rows' columns."""
        step = len(values[encoding.names[0]]) // _RANGE_SAMPLE_SIZE + 1
        sample = encoding.encode_table({name: cells[::step] for name, cells in values.items()})
        low, high = compute_weighted_quantiles(sample, np.ones(len(sample)), _RANGE_QUANTILES)
        fractions = [np.empty(0)] * len(encoding.columns)
        for index, column in enumerate(encoding.columns):
            if column.categories:
                codes = column.encode_values(values[column.name])
                category_count = len(column.categories)
                fractions[index] = np.bincount(
                    codes[codes < category_count].astype(np.intp), minlength=category_count
                ) / len(codes)
        return cls(low, high, fractions)


def _round_number(number: float, digits: int) -> float:
    return float(f"{number:.{digits}g}")


def _round_date(days: float, unit: Any) -> Any:
    return np.datetime64(round(days * _TICKS_PER_DAY[unit]), unit)


def _format_value(value: Any) -> str:
    return (
        str(value).removesuffix("T00:00") if isinstance(value, np.datetime64) else format_number_label(value)
    )


def _round_with_bounds(value: float, low: float, high: float, is_date: bool) -> tuple[Any, ...]:
    """Round `value`, `low` and `high` to the lowest precision that keeps `value` on its side of each bound.

    If `is_date`, the arguments are days since 1970 and the results are `datetime64`.
    """

    def round_all(precision: Any) -> tuple[Any, ...]:
        if is_date:
            return tuple(_round_date(days, precision) for days in (value, low, high))
        rounded_value = _round_number(value, max(precision, _MIN_VALUE_DIGITS))
        return rounded_value, _round_number(low, precision), _round_number(high, precision)

    def compare_to_bounds(rounded: tuple[Any, ...]) -> tuple[bool, bool]:
        rounded_value, rounded_low, rounded_high = rounded
        return rounded_value < rounded_low, rounded_value > rounded_high

    min_digits = _MIN_VALUE_DIGITS
    if high > low:  # bounds far from zero need extra digits to differ
        min_digits = _MIN_BOUND_DIGITS + int(math.log10(max(1, max(-low, high) / (high - low))))
    digits = range(min(min_digits, _MAX_DIGITS), _MAX_DIGITS + 1)
    precisions = list(_TICKS_PER_DAY if is_date else digits)
    expected = compare_to_bounds(round_all(precisions[-1]))
    return next(rounded for rounded in map(round_all, precisions) if compare_to_bounds(rounded) == expected)


def format_reasons(
    contributions: FloatArray,
    values: Mapping[str, Array],
    encoding: TableEncoding,
    ranges: NormalRanges | None,
    dates: Collection[str],
    in_range_suffix: str = ", but odd beside the other values",
    *,
    units: Mapping[str, str] | None = None,
    text_descriptions: Mapping[str, Sequence[str]] | None = None,
) -> list[str]:
    """Return one reason string per row, from `contributions` of shape (n_samples, n_features).

    `in_range_suffix` follows a normal range that contains the value. `units` maps columns to their units.
    `text_descriptions` has, for each text column, the phrase that follows its name in each row.
    """
    contributions = np.nan_to_num(OneHotExtractor(encoding).aggregate_contributions(contributions))

    def format_reason(row: int, column_index: int) -> str:
        column = encoding.columns[column_index]
        if text_descriptions and column.name in text_descriptions:
            return f"{column.name} {text_descriptions[column.name][row]}"
        value = values[column.name][row]
        if value is None or value != value:
            return f"{column.name} is missing"
        if column.categories is None and abs(value) >= MAX_ABS_VALUE:
            return f"{column.name} is infinite"
        is_date = column.name in dates
        unit = f" {(units or {}).get(column.name, '')}".rstrip()
        if (
            column.categories is None
            and ranges is not None
            and not np.isnan(ranges.lower_bounds[column_index])
        ):
            value, low, high = _round_with_bounds(
                value, ranges.lower_bounds[column_index], ranges.upper_bounds[column_index], is_date
            )
            bounds = " to ".join(dict.fromkeys(map(_format_value, (low, high))))
            suffix = in_range_suffix if low <= value <= high and len(values) > 1 else ""
            return f"{column.name} = {_format_value(value)}{unit} (normal {bounds}{suffix})"
        if column.categories is None:
            value = _format_value(
                _round_date(value, "m") if is_date else _round_number(value, _MIN_VALUE_DIGITS)
            )
        description = f"{column.name} = {value}{unit}"
        if ranges is None:
            return description
        if column.categories == () or np.isnan(ranges.lower_bounds[column_index]):
            return f"{description} (normally missing)"
        fraction = np.append(ranges.category_fractions[column_index], 0)[int(column.encode_value(value))]
        return (
            f"{description} ({f'{100 * fraction:.3g}% of normal rows' if fraction else 'not seen as normal'})"
        )

    def is_out_of_range(row: int, column_index: int) -> bool:
        return ranges is not None and bool(
            (value := values[encoding.names[column_index]][row]) < ranges.lower_bounds[column_index]
            or value > ranges.upper_bounds[column_index]
        )

    def format_row(row: int, columns: list[int]) -> str:
        """List the large contributions. A category does not displace a number that is out of range."""
        row_contributions = contributions[row]
        min_contribution = max(0, _MIN_RELATIVE_CONTRIBUTION * row_contributions[columns[0]])
        min_numeric_contribution = _MIN_RELATIVE_CONTRIBUTION * row_contributions[is_numeric].max(initial=0)
        reported = (
            column
            for column in takewhile(
                lambda column: row_contributions[column] > min(min_contribution, min_numeric_contribution),
                columns,
            )
            if row_contributions[column] > min_contribution
            or (is_numeric[column] and is_out_of_range(row, column))
        )
        return "; ".join(format_reason(row, column) for column in islice(reported, _MAX_REASON_COUNT))

    is_numeric = ~encoding.is_categorical & [name not in (text_descriptions or ()) for name in encoding.names]
    ranked = np.argsort(-contributions, axis=1, kind="stable")
    return [format_row(row, columns) for row, columns in enumerate(ranked.tolist())]


def format_missing_value_reasons(values: Mapping[str, Array], encoding: TableEncoding) -> list[str]:
    """Return the reason for each row that has too few values to be scored."""
    column_count = len(encoding.columns)
    missing_counts = np.isnan(encoding.encode_table(values)).sum(axis=1).tolist()
    return [
        "every value is missing"
        if missing_count == column_count
        else f"{missing_count} of {column_count} values are missing"
        for missing_count in missing_counts
    ]
