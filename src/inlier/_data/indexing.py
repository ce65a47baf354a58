"""Row selection from any supported table type, and validation and grouping of per-row labels."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse
from sklearn.base import clone
from sklearn.utils import get_tags

from inlier._data.encoding import ColumnEncoding
from inlier._data.frames import collect_frame, flatten_frame, has_categories, is_frame, to_category_label
from inlier._data.validation import MAX_ABS_VALUE, check_rows
from inlier._utils.tags import get_estimator_tags
from inlier._utils.typing import Array, FloatArray, IndexArray

_MAX_DENSIFIED_COLUMNS = 256
_PROJECTED_COLUMNS = 32


def as_table(X: Any) -> Any:
    """Return X as a data frame, a column mapping, a CSR matrix or a 2-D array, with at least one row."""
    X = flatten_frame(X)
    if sparse.issparse(X):
        X = X.tocsr()
    elif isinstance(X, Mapping):
        X = {name: np.asarray(cells) for name, cells in X.items()}
    elif not is_frame(X) and (X := np.asarray(X)).ndim != 2:
        raise ValueError(f"X has shape {X.shape}; expected a 2-D table of rows and columns.")
    shape = count_rows(X), len(X) if isinstance(X, Mapping) else X.shape[1]
    if 0 in shape:
        raise ValueError(f"X is empty: got shape {shape}; expected at least one row and one column.")
    return X


def check_table_values(estimator: Any, table: Any) -> None:
    """Validate all of `table` for an inlier estimator, so errors report input row indices, not a fold's."""
    tags = get_estimator_tags(estimator)
    is_native = tags.is_native and tags.task in ("detector", "classifier")
    is_numeric = not isinstance(table, Mapping) and not has_categories(table)
    if is_native and is_numeric and not sparse.issparse(table):
        allow_missing = get_tags(estimator).input_tags.allow_nan
        check_rows(clone(estimator), table, reset=True, allow_missing=allow_missing)


def count_rows(table: Any) -> int:
    table = collect_frame(table)
    return len(next(iter(table.values()), ())) if isinstance(table, Mapping) else int(table.shape[0])


def take_table_rows(table: Any, rows: IndexArray) -> Any:
    """Select `rows` by index, preserving the type of `table`."""
    if isinstance(table, Mapping):
        return {name: cells[rows] for name, cells in table.items()}
    return nw.from_native(table, eager_only=True)[rows].to_native() if is_frame(table) else table[rows]


def as_column(values: Any) -> Array:
    """Convert `values` to an array, flattening shape (n, 1) to (n,)."""
    array = np.asarray(values)
    return array[:, 0] if array.ndim == 2 and array.shape[1] == 1 else array


def check_per_row_values(name: str, values: Any, row_count: int, allow_missing: bool = False) -> Array:
    """Return labels, subjects or times as an array of shape (row_count,), or raise ValueError."""
    array = as_column(values)
    if array.shape != (row_count,):
        raise ValueError(
            f"{name} must hold one value for each of the {row_count} rows, not shape {array.shape}."
        )
    if not allow_missing:
        missing = np.array(list(map(is_missing_value, array))) if array.dtype.kind == "O" else array != array
        if missing.any():
            raise ValueError(f"{name} is missing in row {missing.argmax()}.")
    return array


def find_labeled_anomalies(y: Any, sample_count: int) -> Array | None:
    """Return the mask `y == -1` if every label is +1 or -1, and None for any other `y`.

    scikit-learn passes arbitrary targets to outlier detectors, so other labels must not raise.
    """
    labels = np.asarray(y)
    is_numeric = labels.dtype.kind in "biuf" or all(isinstance(label, Real) for label in labels.flat)
    if not (labels.size and is_numeric and np.isin(labels, (1, -1)).all()):
        return None
    return np.asarray(check_per_row_values("y", y, sample_count) == -1)


def exclude_anomalies(weights: FloatArray | None, is_anomaly: Array) -> tuple[FloatArray, IndexArray]:
    """Return the sample weights with the anomalies at 0, and the indices of those that had a weight."""
    weights = np.ones(len(is_anomaly)) if weights is None else weights
    return np.where(is_anomaly, 0.0, weights), np.flatnonzero(is_anomaly & (weights > 0))


def is_missing_value(value: Any) -> bool:
    equals_self = value == value  # False for NaN, and not a bool for pandas.NA
    return value is None or not (isinstance(equals_self, bool | np.bool_) and equals_self)


def compute_dense_ranks(name: str, values: Array) -> tuple[Array, IndexArray]:
    """Return the sorted unique `values`, and each element's index among them."""
    try:
        return np.unique(values, return_inverse=True)
    except TypeError as error:
        raise ValueError(f"{name} mixes types that cannot be ordered: {error}.") from None


def group_indices_by_label(labels: Array) -> dict[Any, IndexArray]:
    """Return the row indices of each label, with labels in order of first occurrence."""
    positions: dict[Any, list[int]] = {}
    for row, label in enumerate(labels.tolist()):
        positions.setdefault(label, []).append(row)
    return {label: np.array(rows, np.intp) for label, rows in positions.items()}


def select_evenly_spaced(rows: IndexArray, max_count: int) -> IndexArray:
    """Select at most `max_count` evenly spaced elements of `rows`."""
    return (
        rows
        if len(rows) <= max_count
        else rows[(2 * np.arange(max_count) + 1) * len(rows) // (2 * max_count)]
    )


def as_float_matrix(table: Any) -> FloatArray:
    """Convert any table to a matrix of finite values and NaN that preserves row equality and proximity."""
    if sparse.issparse(table):
        if table.shape[1] <= _MAX_DENSIFIED_COLUMNS:
            return as_float_matrix(table.toarray())
        # A random projection preserves distances. Sorted indices make equal rows round identically.
        axes = np.random.default_rng(0).standard_normal((table.shape[1], _PROJECTED_COLUMNS), np.float32)
        return as_float_matrix(table.sorted_indices() @ axes)
    if is_frame(table):
        columns = [column.to_numpy() for column in nw.from_native(table, eager_only=True).iter_columns()]
    elif isinstance(table, Mapping):
        columns = list(table.values())
    elif table.dtype.kind in "biuf":
        return np.asarray(np.clip(table, -MAX_ABS_VALUE, MAX_ABS_VALUE, dtype=np.float64))
    else:
        columns = list(table.T)
    return as_float_matrix(
        np.column_stack(
            [cells if cells.dtype.kind in "biuf" else _encode_object_column(cells) for cells in columns]
        )
    )


def _encode_object_column(cells: Array) -> FloatArray:
    """Convert an object column to floats: numbers unchanged, and other values as category codes."""
    values = [None if is_missing_value(cell) else cell for cell in cells.tolist()]
    if all(cell is None or isinstance(cell, Real) for cell in values):
        return np.array(values, np.float64)
    labels = np.array([to_category_label(cell) for cell in values], object)
    return ColumnEncoding.from_values("", labels).encode_values(labels)
