"""Single passes over a matrix: column statistics, canonical row order, and row conversions."""

import functools
import math

import numpy as np

from inlier._core.compiler import as_readonly, jit_cached, jit_inline
from inlier._core.pairwise import check_indices
from inlier._core.simd import (
    WIDE_FLOAT64_LANES,
    broadcast,
    fma,
    gather,
    get_lane_count,
    load,
    load_partial,
    load_scalar,
    load_wide,
    maximum,
    minimum,
    reduce_sum,
    store,
)
from inlier._utils.parallel import run_parallel_slices
from inlier._utils.typing import Array, FloatArray, IndexArray

_INVERSE_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_PASS_COST = 12  # cost per element of a memory-bound pass
_TRANSPOSE_BATCH_SIZE = 256  # one cache line of each row fits in the L1 cache
_HASH_FACTOR = np.uint64(0x9E37_79B9_7F4A_7C15)
_HASHED_COLUMN_COUNT = 8
FLOAT32_EPSILON = 2.0**-23
_SIGNIFICANT_DIGITS = 3  # a value that matches a constant to this many significant digits is a rounding of it


@jit_cached
def _update_column_ranges(rows: FloatArray, minima: FloatArray, maxima: FloatArray) -> None:
    """`minima` and `maxima` are padded by one wide vector."""
    n_features = rows.shape[1]
    for row in range(len(rows)):
        for feature in range(0, n_features, WIDE_FLOAT64_LANES):
            values = load_partial(rows, row * n_features + feature, n_features - feature)
            store(minima, feature, minimum(values, load_wide(minima, feature)))
            store(maxima, feature, maximum(values, load_wide(maxima, feature)))


def compute_column_ranges(rows: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return each column's minimum and maximum, ignoring NaN; (inf, -inf) for an all-NaN column."""
    rows = as_readonly(rows)
    slice_minima = []
    slice_maxima = []

    def scan_slice(start: int, stop: int) -> None:
        minima = np.full(rows.shape[1] + WIDE_FLOAT64_LANES, np.inf)
        maxima = -minima
        _update_column_ranges(rows[start:stop], minima, maxima)
        slice_minima.append(minima[: rows.shape[1]])
        slice_maxima.append(maxima[: rows.shape[1]])

    run_parallel_slices(scan_slice, len(rows), _PASS_COST * rows.shape[1])
    # Adding 0.0 normalizes -0.0, so the result does not depend on the slicing.
    return functools.reduce(np.minimum, slice_minima) + 0.0, functools.reduce(np.maximum, slice_maxima) + 0.0


@jit_cached
def _accumulate_moments(
    rows: FloatArray,
    weights: FloatArray,
    origin: FloatArray,
    first_moments: FloatArray,
    second_moments: FloatArray,
) -> None:
    for row in range(len(rows)):
        weight = weights[row]
        for feature in range(rows.shape[1]):
            difference = rows[row, feature] - origin[feature]
            first_moments[feature] += weight * difference
            second_moments[feature] += weight * difference * difference


def compute_column_moments(rows: FloatArray, weights: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return each column's weighted mean and variance. `weights` must sum to 1."""
    if len(weights) != len(rows):
        raise ValueError(f"Expected one weight for each row ({len(rows)}), got {len(weights)}.")
    # Shifting by the row of largest weight bounds the cancellation error by a factor of n_rows.
    origin = rows[weights.argmax()].copy()
    first_moments, second_moments = np.zeros((2, rows.shape[1]))
    _accumulate_moments(as_readonly(rows), as_readonly(weights), origin, first_moments, second_moments)
    return origin + first_moments, np.maximum(second_moments - first_moments * first_moments, 0)


@jit_cached
def _find_max_magnitude_bits(bits: Array) -> int:
    largest = 0
    for index in range(len(bits)):
        largest = max(largest, bits[index] & 0x7FFF_FFFF_FFFF_FFFF)
    return largest


def compute_max_abs(values: FloatArray) -> float:
    """Return the maximum absolute value, or NaN if any value is NaN, by comparing the bit patterns."""
    bits = as_readonly(values).reshape(-1).view(np.int64)
    slice_maxima = []
    run_parallel_slices(
        lambda start, stop: slice_maxima.append(_find_max_magnitude_bits(bits[start:stop])),
        len(bits),
        _PASS_COST / 2,
    )
    return float(np.int64(max(slice_maxima)).view(np.float64))


def as_float64(rows: Array) -> FloatArray:
    """Parallel `np.ascontiguousarray(rows, np.float64)`."""
    if rows.dtype == np.float64 and rows.flags.c_contiguous:
        return rows
    out = np.empty(rows.shape)
    cost = 2 * _PASS_COST * rows.shape[1]
    run_parallel_slices(lambda start, stop: np.copyto(out[start:stop], rows[start:stop]), len(rows), cost)
    return out


@jit_cached
def _normalize_rows(start: int, stop: int, rows: FloatArray, bits: Array, out: FloatArray) -> None:
    n_features = rows.shape[1]
    step = get_lane_count(rows)
    vectorized_stop = n_features - n_features % step
    for row in range(start, stop):
        # Dividing by the maximum prevents overflow, and maps multiples of a row to equal values.
        largest = np.int64(_find_max_magnitude_bits(bits[row])).view(np.float64)
        out_row = out[row]
        divisor = largest if largest > 0 else 1.0
        for feature in range(n_features):
            out_row[feature] = rows[row, feature] / divisor
        out_row[n_features] = largest == 0
        sums = broadcast(rows, 0)
        for index in range(0, vectorized_stop, step):
            sums = fma(load(out_row, index), load(out_row, index), sums)
        squared_norm = reduce_sum(sums)
        for feature in range(vectorized_stop, n_features + 1):
            squared_norm += out_row[feature] * out_row[feature]
        factor = 1 / math.sqrt(squared_norm)
        for feature in range(n_features):
            out_row[feature] *= factor


def normalize_to_unit_length(rows: FloatArray) -> FloatArray:
    """Return (n_rows, n_features + 1) unit vectors. A zero row maps to the extra, orthogonal axis."""
    rows = as_readonly(rows)
    out = np.empty((len(rows), rows.shape[1] + 1))
    run_parallel_slices(
        _normalize_rows, len(rows), 3 * _PASS_COST * rows.shape[1], rows, rows.view(np.int64), out
    )
    return out


@jit_cached
def _project_rows(
    start: int,
    stop: int,
    rows: FloatArray,
    columns: IndexArray,
    minima: FloatArray,
    direction: FloatArray,
    keys: FloatArray,
) -> None:
    """Write the sort keys `(rows[:, columns] - minima) @ direction` of rows [start, stop)."""
    n_features = rows.shape[1]
    step = get_lane_count(rows)
    vectorized_stop = n_features - n_features % step
    for row in range(start, stop):
        sums = broadcast(rows, 0)
        for index in range(0, vectorized_stop, step):
            sums = fma(
                gather(rows, row * n_features, columns, index) - load(minima, index),
                load(direction, index),
                sums,
            )
        key = reduce_sum(sums)
        for feature in range(vectorized_stop, n_features):
            key += (load_scalar(rows, row * n_features + columns[feature]) - minima[feature]) * direction[
                feature
            ]
        keys[row] = key


@jit_inline
def _are_rows_equal(rows: FloatArray, row: int, other_row: int) -> bool:
    is_equal = True
    for feature in range(rows.shape[1]):
        is_equal &= rows[row, feature] == rows[other_row, feature]
    return is_equal


@jit_cached
def _mark_new_rows(rows: FloatArray, keys: FloatArray, order: IndexArray, is_new: Array) -> bool:
    """Mark the start of each run of equal rows in `order`. Return whether unequal rows have equal keys."""
    collided = False
    is_new[0] = True
    for index in range(1, len(order)):
        tied = keys[order[index]] == keys[order[index - 1]]
        is_new[index] = not (tied and _are_rows_equal(rows, order[index], order[index - 1]))
        collided |= tied and is_new[index]
    return collided


@jit_cached
def _assign_unique_indices(
    order: IndexArray, is_new: Array, stride: int, first_indices: IndexArray, inverse: IndexArray
) -> None:
    """Assign the i-th unique row the index `i * stride % n_unique`; fill `first_indices` and `inverse`."""
    unique_index = -stride
    for index in range(len(order)):
        row = order[index]
        if is_new[index]:
            unique_index += stride
            unique_index -= len(first_indices) if unique_index >= len(first_indices) else 0
            first_indices[unique_index] = row
        first_indices[unique_index] = min(first_indices[unique_index], row)
        inverse[row] = unique_index


def find_unique_rows(rows: FloatArray, columns: IndexArray | None = None) -> tuple[IndexArray, IndexArray]:
    """Return the first index of each unique row, in canonical order, and the inverse indices.

    Rows are sorted by a fixed projection of the range-scaled columns, then permuted with a golden-ratio
    stride. The order is therefore invariant to row order and to each column's offset and scale, and any
    contiguous slice is a low-discrepancy sample. `columns` is a permutation to apply to the columns first.
    """
    n_rows, n_features = rows.shape
    columns = np.arange(n_features) if columns is None else check_indices(columns, n_features)
    if len(columns) != n_features:
        raise ValueError(f"Expected a permutation of {n_features} columns, got {len(columns)} indices.")
    minima, maxima = compute_column_ranges(rows)
    keys = np.empty(n_rows)
    direction = (1 + np.sin(np.arange(1.0, n_features + 1) ** 2) / 2) / np.maximum(maxima - minima, 1e-290)[
        columns
    ]
    run_parallel_slices(
        _project_rows,
        n_rows,
        _PASS_COST * n_features,
        as_readonly(rows),
        columns,
        minima[columns],
        direction,
        keys,
    )
    if np.isnan(keys.sum()):  # replace NaN with a sentinel below the column's minimum
        filled = np.where(
            np.isnan(rows), np.where(minima <= maxima, _compute_sentinels(minima, maxima), 0), rows
        )
        return find_unique_rows(filled, columns)
    order = keys.argsort()
    is_new = np.empty(n_rows, np.bool_)
    if _mark_new_rows(as_readonly(rows), keys, order, is_new):
        order = np.lexsort((*(rows[:, column] for column in columns), keys))
        _mark_new_rows(as_readonly(rows), keys, order, is_new)
    n_unique = int(np.count_nonzero(is_new))
    stride = max(1, round(n_unique * _INVERSE_GOLDEN_RATIO))
    while math.gcd(stride, n_unique) != 1:
        stride -= 1
    first_indices = np.empty(n_unique, np.intp)
    inverse = np.empty(n_rows, np.intp)
    _assign_unique_indices(order, is_new, stride, first_indices, inverse)
    return first_indices, inverse


@jit_cached
def _hash_rows(start: int, stop: int, rows: FloatArray, stride: int, hashes: Array) -> None:
    for row in range(start, stop):
        state = np.uint64(0)
        for column in range(0, rows.shape[1], stride):
            value = load_scalar(rows, row * rows.shape[1] + column) + 0.0  # -0.0 becomes 0.0
            state = (state ^ np.float64(value if value == value else np.inf).view(np.uint64)) * _HASH_FACTOR
            state ^= state >> np.uint64(32)
        hashes[row] = state


def may_have_duplicate_rows(rows: FloatArray) -> bool:
    """Return False only if all rows differ. This is several times faster than `find_unique_rows`."""
    hashes = np.empty(len(rows), np.uint64)
    # With many features, a few usually prove that all rows differ.
    for stride in dict.fromkeys((max(rows.shape[1] // _HASHED_COLUMN_COUNT, 1), 1)):
        cost = 5 * _PASS_COST * rows.shape[1] / stride
        run_parallel_slices(_hash_rows, len(rows), cost, as_readonly(rows), stride, hashes)
        hashes.sort()
        if (hashes[1:] != hashes[:-1]).all():
            return False
    return True


def _compute_sentinels(minima: FloatArray, maxima: FloatArray) -> FloatArray:
    return np.nextafter(minima - np.where(maxima > minima, maxima - minima, 1), -np.inf)


def take_rows(rows: FloatArray, indices: IndexArray) -> FloatArray:
    """Parallel `rows[indices]`."""
    out = np.empty((len(indices), rows.shape[1]))

    def copy_slice(start: int, stop: int) -> None:
        rows.take(indices[start:stop], axis=0, out=out[start:stop], mode="clip")

    run_parallel_slices(copy_slice, len(indices), 2 * _PASS_COST * rows.shape[1])
    return out


def take_columns(rows: FloatArray, columns: IndexArray) -> FloatArray:
    """Parallel `rows[:, columns]`, in C order."""
    out = np.empty((len(rows), len(columns)))

    def copy_slice(start: int, stop: int) -> None:
        rows[start:stop].take(columns, axis=1, out=out[start:stop], mode="clip")

    run_parallel_slices(copy_slice, len(rows), 4 * _PASS_COST * len(columns))
    return out


def transpose_matrix(rows: FloatArray, padding: int = 0) -> FloatArray:
    """Parallel `rows.T.copy()`, followed by `padding` columns of zeros."""
    out = np.empty((rows.shape[1], len(rows) + padding))
    out[:, len(rows) :] = 0

    def copy_slice(start: int, stop: int) -> None:
        for batch_start in range(start, stop, _TRANSPOSE_BATCH_SIZE):
            batch = slice(batch_start, min(batch_start + _TRANSPOSE_BATCH_SIZE, stop))
            out[:, batch] = rows[batch].T

    run_parallel_slices(copy_slice, len(rows), 4 * _PASS_COST * rows.shape[1])
    return out


def restore_constants(
    X: FloatArray, constants: FloatArray, group_indices: IndexArray | None = None
) -> FloatArray:
    """Return a copy of `X` in which decimal roundings of a column's constant are replaced by the constant.

    constants : (n_features,) or (n_groups, n_features), NaN for a non-constant column
    group_indices : (n_samples,) row of `constants` for each sample
    """
    restored = np.array(X, np.float64, order="C")
    group_indices = np.zeros(len(X), np.intp) if group_indices is None else group_indices
    _restore_constants_in_place(
        restored, as_readonly(np.atleast_2d(constants)), as_readonly(group_indices, np.intp)
    )
    return restored


@jit_inline
def is_multiple(value: float, unit: float) -> bool:
    """Return whether `value` is an integer multiple of `unit`, within float32 precision."""
    ratio = value / unit
    return bool(abs(ratio - np.rint(ratio)) <= min(1.2e-7 * abs(ratio), 0.01))


@jit_inline
def _get_leading_decimal(value: float) -> int:
    return -math.floor(math.log10(abs(value)))


@jit_inline
def _count_decimals(value: float) -> int:
    """Return the decimal places of `value`; at least 1, so that rounding to an integer counts as a change."""
    if not 1e-290 < abs(value) < np.inf:
        return 1 if value == 0 or value != value else 300
    decimals = max(1, _get_leading_decimal(value))
    while not is_multiple(value, 10.0**-decimals):
        decimals += 1
    return decimals


@jit_cached
def _restore_constants_in_place(X: FloatArray, constants: FloatArray, group_indices: IndexArray) -> None:
    for row in range(len(X)):
        row_decimals = 0  # maximum decimal places in the row, computed lazily
        for column in range(X.shape[1]):
            value = X[row, column]
            constant = constants[group_indices[row], column]
            change = abs(value - constant) - FLOAT32_EPSILON * abs(constant)
            if constant == 0 or not 0 < change <= 0.05:
                continue
            if not row_decimals:
                for other in X[row]:
                    row_decimals = max(row_decimals, _count_decimals(other))
            decimals = min(
                row_decimals,
                max(_count_decimals(value), _get_leading_decimal(constant) + _SIGNIFICANT_DIGITS - 1),
            )
            if change <= 0.5 * 10.0**-decimals:
                X[row, column] = constant
