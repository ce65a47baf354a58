"""Extraction of columns from a data frame or dict, as floats with NaN or categories with None.

Nested columns are flattened: a struct field becomes `motor.amps`, and a numeric list `face[1]`, `face[2]`.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from numbers import Number
from types import NoneType
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from inlier._core.compiler import as_readonly, jit_cached
from inlier._core.compute import compute_column_ranges
from inlier._utils.parallel import map_parallel
from inlier._utils.typing import Array, FloatArray, IndexArray

MAX_NESTING_DEPTH = 64

# "0", "1", "2", "3+" are categories. With more distinct numbers per non-numeric string, a column is numeric.
_MAX_NUMBERS_PER_WORD = 5
_LIST_TYPES = {list, tuple, np.ndarray}
_HASH_BATCH_SIZE = 4096  # fixed, so that the rounding of the sums does not depend on the thread count


def is_frame(table: Any) -> bool:
    """Return whether `table` is a data frame of any library, or a Polars LazyFrame."""
    return bool(nw.dependencies.is_into_dataframe(table) or nw.dependencies.is_polars_lazyframe(table))


def is_column_mapping(table: Any) -> bool:
    """Return whether `table` maps names to columns. SciPy's DOK matrix is a dict too, and is excluded."""
    return isinstance(table, Mapping) and not hasattr(table, "shape")


def has_categories(table: Any) -> bool:
    """Return whether `table` is a data frame with a non-numeric column."""
    if not is_frame(table):
        return False
    return not all(dtype.is_numeric() for dtype in nw.from_native(table, eager_only=True).schema.values())


def is_numeric(cells: Array) -> bool:
    return cells.dtype.kind in "iuf"


def is_all_missing(cells: Array) -> bool:
    """Return whether every value in `cells` is missing."""
    return all(to_category_label(cell) is None for cell in cells)


def to_category_label(cell: object) -> str | None:
    """Return `cell` as a category, or None. 3.0 gives "3", since NaN converts integer columns to float."""
    if isinstance(cell, float | np.floating):
        return None if np.isnan(cell) else str(cell).removesuffix(".0")
    return None if cell is None else str(cell).strip() or None


def extract_columns(table: Any, names: Iterable[str] | None = None) -> dict[str, Array]:
    """Return the columns `names` of `table`, or all columns, as arrays.

    `names=None` indicates training data, where a numeric data frame column that contains a stray string
    raises ValueError. Strings in a dict are always categories.
    """
    frame = table if isinstance(table, Mapping) else nw.from_native(flatten_frame(table), eager_only=True)
    keys = {str(key): key for key in (frame if isinstance(frame, Mapping) else frame.columns)}
    selected_names = list(keys if names is None else names)
    if missing_names := [name for name in selected_names if name not in keys]:
        raise ValueError(f"The table has no column {', '.join(map(repr, missing_names))}.")
    if not isinstance(frame, Mapping):
        return {name: _convert_series(frame.get_column(keys[name]), names is None) for name in selected_names}
    columns = {name: _convert_array(name, frame[keys[name]]) for name in selected_names}
    for name in selected_names[1:]:
        if len(columns[name]) != len(columns[selected_names[0]]):
            raise ValueError(
                f"Column {name!r} has {len(columns[name])} values, but {selected_names[0]!r} has "
                f"{len(columns[selected_names[0]])}."
            )
    return columns


def as_numbers(name: str, cells: Array) -> Array:
    """Convert `cells` to float64. The error for column `name` reports the first non-numeric value."""
    try:
        return cells.astype(np.float64, copy=False)
    except TypeError, ValueError:
        labels = [to_category_label(cell) for cell in cells]
    for row, label in enumerate(labels):
        if label is not None and not _is_numeric_string(label):
            raise ValueError(f"Column {name!r} must hold numbers, but row {row} holds {label!r}.")
    return np.array(labels, np.float64)


def concatenate_column_mappings(*tables: Mapping[str, Array]) -> dict[str, Array]:
    """Concatenate `tables` by row. A column takes its type from the first table where it has a value."""

    def concatenate_column(name: str) -> Array:
        parts = [table[name] for table in tables]
        if is_numeric(next((part for part in parts if not is_all_missing(part)), parts[0])):
            return np.concatenate([as_numbers(name, part) for part in parts])
        return np.array([to_category_label(cell) for part in parts for cell in part.tolist()], dtype=object)

    return {name: concatenate_column(name) for name in tables[0]}


def compute_canonical_column_order(values: FloatArray, names: Array | None = None) -> IndexArray:
    """Return a column order that is invariant to column positions, units and row order.

    Rounding errors and neighbor ties are then identical for any permutation of the input columns.
    """
    values = as_readonly(values)
    low, high = compute_column_ranges(values)

    def hash_batch(start: int) -> FloatArray:
        keys, row_terms = np.zeros((2, values.shape[1]))
        _fill_column_keys(values[start : start + _HASH_BATCH_SIZE], low, high, row_terms, keys)
        return np.asarray(keys)

    cost = _HASH_BATCH_SIZE * (40 * values.shape[1] + 400)
    keys = np.sum(map_parallel(hash_batch, range(0, len(values) or 1, _HASH_BATCH_SIZE), cost), axis=0)
    return keys.argsort(kind="stable") if names is None else np.lexsort((names.astype(str), keys))


@jit_cached
def _fill_column_keys(
    values: FloatArray, low: FloatArray, high: FloatArray, row_terms: FloatArray, keys: FloatArray
) -> None:
    """Fill `keys` (n_features,) with a hash that also separates columns that are row permutations."""
    for row in range(len(values)):
        for column in range(len(keys)):
            span = high[column] - low[column]
            normalized = (values[row, column] - low[column]) / (span if span > 0 else 1.0)
            row_terms[column] = (
                normalized * (normalized + math.pi) if normalized == normalized else 1 - math.pi
            )
        total = 0.0
        for normalized in row_terms:
            total += normalized
        weight = math.cos(total)
        for column in range(len(keys)):
            keys[column] += weight * row_terms[column]
    for column in range(len(keys)):
        keys[column] = np.rint(keys[column] / len(values) * 1e9)


def _convert_array(name: str, values: Any) -> Array:
    if not isinstance(values, np.ndarray) and nw.dependencies.is_into_series(values):
        return _convert_series(nw.from_native(values, series_only=True).alias(name), False)
    cells = values if isinstance(values, np.ndarray) else np.array(values, dtype=object)
    if cells.ndim != 1:
        raise ValueError(f"Column {name!r} must be a list or a 1-D array, not of shape {cells.shape}.")
    if cells.dtype.kind in "mM":
        raise _build_temporal_error(name, cells.dtype.name)
    return _convert_if_numeric(cells) if cells.dtype == object else cells


def _convert_series(series: nw.Series[Any], check_mixed: bool) -> Array:
    dtype = series.dtype
    if dtype.is_nested():
        raise _build_nested_error(series.name)
    if dtype.is_temporal():
        raise _build_temporal_error(series.name, dtype.base_type().__name__)
    if dtype.is_numeric():
        # Arrow raises when casting integers above 2^53 to float, whereas NumPy rounds them.
        cells = series.to_numpy()
        return cells if is_numeric(cells) else np.asarray(series.cast(nw.Float64).to_numpy(), np.float64)
    cells = np.fromiter(series.to_list(), dtype=object, count=len(series))
    cells[series.is_null().to_numpy()] = None
    if dtype in (nw.Categorical, nw.Enum):
        return cells
    if dtype == nw.Object and not {list, dict, np.ndarray}.isdisjoint(map(type, cells)):
        raise _build_nested_error(series.name)
    cells = _convert_if_numeric(cells)
    if check_mixed and not is_numeric(cells):
        _check_mixed_column(series.name, cells)
    return cells


def _build_nested_error(name: str) -> ValueError:
    return ValueError(
        f"Column {name!r} holds nested values that cannot be flattened; expected a data frame column with a "
        "one-dimensional list of numbers, or a struct, in every row. Convert or drop the column."
    )


def _build_temporal_error(name: str, type_name: str) -> ValueError:
    return ValueError(
        f"Column {name!r} holds {type_name} values, which are neither numbers nor categories. "
        "Drop it, or derive numbers from it, such as the hour of the day."
    )


def _convert_if_numeric(cells: Array) -> Array:
    return cells.astype(np.float64) if all(cell is None or _is_number(cell) for cell in cells) else cells


def _check_mixed_column(name: str, cells: Array) -> None:
    counts = {
        cell: frequency
        for cell, frequency in Counter(cells.tolist()).items()
        if to_category_label(cell) is not None
    }
    strings = [cell for cell in counts if not _is_numeric_string(str(cell))]
    numbers = counts.keys() - strings
    if not strings or sum(map(counts.__getitem__, numbers)) < sum(map(counts.__getitem__, strings)):
        return
    if len(numbers) > _MAX_NUMBERS_PER_WORD * len(strings) or any(map(_is_number, numbers)):
        row = cells.tolist().index(strings[0])
        raise ValueError(
            f"Column {name!r} holds numbers, but row {row} holds {strings[0]!r}. "
            "Correct or empty such cells, or give the column a categorical type to make it categories."
        )


def _is_number(cell: object) -> bool:
    return isinstance(cell, Number) and not isinstance(cell, bool)


def _is_numeric_string(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return "_" not in text  # Python reads the code "1_12" as 112


class NestingError(ValueError):
    """A nested column exceeds the limit on its depth or on its length."""


def collect_frame(table: Any) -> Any:
    """Collect a Polars LazyFrame. Return any other table unchanged."""
    return table.collect() if nw.dependencies.is_polars_lazyframe(table) else table


def flatten_frame(table: Any) -> Any:
    """Return a data frame as an eager frame with its nested columns flattened, and other tables unchanged."""
    if type(table) is np.ndarray or not nw.dependencies.is_into_dataframe(table := collect_frame(table)):
        return table
    frame = nw.from_native(table, eager_only=True)
    schema = frame.schema
    flattened = {}
    for name, dtype in schema.items():
        if may_be_nested(dtype):
            columns = dict(flatten_column(str(name), get_series_values(frame.get_column(name))))
            if str(name) not in columns:
                flattened[name] = columns
    if not flattened:
        return table
    names = [flat_name for name in schema for flat_name in flattened.get(name, [name])]
    if len(set(names)) < len(names):
        duplicate = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"Flattening the nested columns gives a second column {duplicate!r}. Rename one.")
    new_series = [
        nw.new_series(name, values, backend=frame.implementation)
        for columns in flattened.values()
        for name, values in columns.items()
    ]
    frame = frame.with_columns(new_series)
    indices = {name: index for index, name in enumerate(frame.columns)}
    return frame[:, [indices[name] for name in names]].to_native()


def may_be_nested(dtype: Any) -> bool:
    """Return whether a column of this Narwhals dtype can hold lists or dicts."""
    return bool(dtype.is_nested() or dtype == nw.Object)


def get_series_values(series: nw.Series[Any]) -> list[Any]:
    """Return one value for each row, with None for nulls. Lists are arrays, so elements are not boxed."""
    is_numeric_list = isinstance(series.dtype, nw.List | nw.Array) and series.dtype.inner.is_numeric()
    values = list(series.to_numpy()) if is_numeric_list else series.to_list()
    for index in np.flatnonzero(series.is_null().to_numpy()):
        values[index] = None
    return values


def flatten_column(
    name: str, values: list[Any], max_length: float = math.inf, depth: int = 1
) -> Iterator[tuple[str, list[Any] | FloatArray]]:
    """Yield the name and the values of each flat column in `values`, which has one entry for each row.

    A column that holds neither dicts nor lists of numbers is yielded unchanged. Absent keys are None, and
    short lists are padded with NaN. A list longer than `max_length` raises `NestingError`.
    """
    check_nesting_depth(depth)
    types = set(map(type, values)) - {NoneType}
    if types == {dict}:
        records = [value or {} for value in values]
        for key in dict.fromkeys(chain.from_iterable(records)):
            field_values = [record.get(key) for record in records]
            yield from flatten_column(f"{name}.{key}", field_values, max_length, depth + 1)
    elif types and types <= _LIST_TYPES and _are_numeric_lists(values):
        lengths = np.array([0 if value is None else len(value) for value in values])
        if lengths.max() > max_length:
            raise NestingError(
                f"Column {name!r} has {lengths.max():,} elements; the limit is {max_length:,}."
            )
        matrix = np.full((len(values), lengths.max()), np.nan)
        for row_index in np.flatnonzero(lengths):
            matrix[row_index, : lengths[row_index]] = values[row_index]
        yield from ((f"{name}[{index}]", column) for index, column in enumerate(matrix.T, start=1))
    else:
        yield name, values


def check_nesting_depth(depth: int) -> None:
    """Raise `NestingError` if `depth` exceeds `MAX_NESTING_DEPTH`."""
    if depth > MAX_NESTING_DEPTH:
        raise NestingError(f"The values are nested over {MAX_NESTING_DEPTH} levels deep, the limit.")


def _are_numeric_lists(values: list[Any]) -> bool:
    """Return whether each value is None, or a one-dimensional sequence of numbers and None."""
    element_types = set[type]()
    for value in values:
        if isinstance(value, np.ndarray) and value.ndim != 1:
            return False
        if isinstance(value, np.ndarray) and value.dtype != object:
            if value.dtype.kind not in "iuf":
                return False
        elif value is not None:
            element_types.update(map(type, value))
    return bool not in element_types and all(
        issubclass(element_type, Number) for element_type in element_types - {NoneType}
    )
