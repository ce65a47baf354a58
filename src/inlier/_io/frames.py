"""Conversion of data frames, column mappings, record lists and matrices to `Table`."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import NoneType
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from inlier._data.frames import (
    check_nesting_depth,
    collect_frame,
    flatten_column,
    get_series_values,
    may_be_nested,
)
from inlier._io.number_parsing import AMBIGUOUS_NUMBER_PATTERN, detect_decimal_mark
from inlier._io.options import MAX_COLUMNS, TableError
from inlier._io.table import RawColumn, Table, map_distinct_values, normalize_column_names

_MAX_EXACT_INTEGER = 2**53
_AMBIGUOUS_NUMBER = re.compile(AMBIGUOUS_NUMBER_PATTERN)


def as_table(data: Any) -> Table:
    """Convert `data` to a `Table`. A matrix gets generated column names, like a file without a header."""
    if isinstance(data, Table):
        return data
    data = collect_frame(data)
    has_header = True
    if isinstance(data, Mapping):
        columns = [column for name, values in data.items() for column in flatten_cells(str(name), values)]
    elif isinstance(data, list | tuple) and data and all(isinstance(row, Mapping) for row in data):
        columns = list(flatten_records(data))
    elif nw.dependencies.is_into_dataframe(data):
        frame = nw.from_native(data, eager_only=True)
        columns = [column for series in frame.iter_columns() for column in _flatten_series(series)]
    else:
        matrix = np.asarray(data)
        if matrix.ndim != 2:
            raise TableError(
                f"A table has rows and columns (2 dimensions), but this array has the shape {matrix.shape}."
            )
        columns = [(f"column{i + 1}", build_raw_column(cells)) for i, cells in enumerate(matrix.T)]
        has_header = False
    lengths = {len(cells.numeric_values) for _, cells in columns}
    if len(lengths) != 1:
        raise TableError(
            f"The table needs at least one column, and all its columns must be equally long; "
            f"got the lengths {sorted(lengths)}."
        )
    return Table("The table", assign_column_names(columns), np.arange(1, lengths.pop() + 1), has_header)


def assign_column_names(columns: Sequence[tuple[str, RawColumn]]) -> dict[str, RawColumn]:
    """Map each column's normalized, unique name to its cells."""
    names = normalize_column_names(name for name, _ in columns)
    return {name: cells for name, (_, cells) in zip(names, columns, strict=True)}


def flatten_records(
    records: Sequence[Mapping[Any, Any]], decimal: str | None = None, *, is_json: bool = False
) -> Iterator[tuple[str, RawColumn]]:
    """Yield the flat columns of `records`, which has one mapping for each row. An absent key is missing."""
    for key in dict.fromkeys(itertools.chain.from_iterable(records)):
        yield from flatten_cells(str(key), [record.get(key) for record in records], decimal, is_json=is_json)


def flatten_cells(
    name: str, values: Any, decimal: str | None = None, *, is_json: bool = False
) -> Iterator[tuple[str, RawColumn]]:
    """Yield the name and the cells of each flat column in `values`. `is_json` keeps JSON's true and false."""
    if not isinstance(values, list):
        yield name, build_raw_column(values, decimal)
        return
    formatted_types = {list, dict, np.ndarray, bool} if is_json else {list, dict, np.ndarray}
    for flat_name, flat_values in flatten_column(name, values, MAX_COLUMNS):
        if isinstance(flat_values, list) and not formatted_types.isdisjoint(map(type, flat_values)):
            flat_values = [_format_value(v) if type(v) in formatted_types else v for v in flat_values]
        yield flat_name, build_raw_column(flat_values, decimal)


def _format_value(value: Any, depth: int = 1) -> str:
    """Format a value that cannot be flattened, such as a list of strings, as the Parquet reader does."""
    check_nesting_depth(depth)
    if isinstance(value, np.ndarray):
        return _format_value(value.tolist(), depth)
    if isinstance(value, list):
        return f"[{', '.join(_format_value(element, depth + 1) for element in value)}]"
    if isinstance(value, dict):
        fields = (f"'{key}': {_format_value(field, depth + 1)}" for key, field in value.items())
        return f"{{{', '.join(fields)}}}"
    return "NULL" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _flatten_series(series: nw.Series[Any]) -> Iterable[tuple[str, RawColumn]]:
    if may_be_nested(series.dtype):
        return flatten_cells(str(series.name), get_series_values(series))
    return [(str(series.name), _convert_series(series))]


def _convert_series(series: nw.Series[Any]) -> RawColumn:
    if series.dtype.is_integer() and not series.null_count():
        return build_raw_column(series.to_numpy())
    if series.dtype.is_numeric() and not series.dtype.is_integer():
        return RawColumn(np.asarray(series.cast(nw.Float64).to_numpy(), dtype=np.float64))
    values = np.fromiter(series.to_list(), dtype=object, count=len(series))
    values[series.is_null().to_numpy()] = None
    return build_raw_column(values.tolist())


def build_raw_column(values: Any, decimal: str | None = None) -> RawColumn:
    """Convert a 1-D sequence or a scalar to a `RawColumn`. `decimal` applies if no mark is detected."""
    if not isinstance(values, list | tuple):
        values = np.atleast_1d(values)
        if values.ndim != 1:
            raise TableError(f"A column holds one value for each row, but one has the shape {values.shape}.")
        if values.dtype.kind in "iuf":
            numeric_values = values.astype(np.float64)
            loses_digits = values.dtype.kind != "f" and np.any(np.abs(numeric_values) >= _MAX_EXACT_INTEGER)
            return RawColumn(numeric_values, values.astype(str).astype(object) if loses_digits else None)
    if _are_exact_numbers(values):
        return RawColumn(np.array(values, dtype=np.float64))
    raw_texts = np.array(["" if value is None else str(value) for value in values], dtype=object)
    decimal = detect_decimal_mark(dict.fromkeys(raw_texts[:200])) or decimal

    def parse_float(text: str) -> float:
        try:
            return np.nan if "_" in text or (decimal == "," and "." in text) else float(text)
        except ValueError:
            return np.nan

    numeric_values = map_distinct_values(raw_texts, parse_float, float)
    if decimal or np.isnan(numeric_values).all():
        return RawColumn(numeric_values, raw_texts, decimal)
    ambiguous = [isinstance(value, str) and bool(_AMBIGUOUS_NUMBER.fullmatch(value)) for value in values]
    return RawColumn(numeric_values, raw_texts, None, np.array(ambiguous))


def _are_exact_numbers(values: Any) -> bool:
    """Return whether each value is None or converts to float64 without rounding."""
    types = set(map(type, values))
    if not all(issubclass(value_type, float) for value_type in types - {NoneType, int}):
        return False
    return int not in types or max(abs(value) for value in values if type(value) is int) < _MAX_EXACT_INTEGER
