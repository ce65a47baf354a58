"""The register-blocked micro-kernel: four queries against a tile of rows.

A tile stores 64 rows in feature-major order, so one vector load reads one feature of many rows. Distances are
accumulated from differences, because the dot-product expansion suffers cancellation far from the origin.
"""

import ctypes
import math
from typing import Any

import numpy as np

from inlier._core.compiler import as_intp, jit_inline
from inlier._core.simd import (
    REGISTER_BITS,
    broadcast_wide,
    fma,
    get_lane_count,
    load_scalar,
    load_wide,
    maximum,
    prefetch,
    select_less,
    store_scalar,
    transpose_block,
)
from inlier._utils.typing import Array, FloatArray

TILE_SIZE = 64
PREFETCH_DISTANCE = 4  # in rows
_MAX_PREFETCH_LINES = 64

# The per-feature term that is summed for a pair of rows.
TERM_SQUARED_DIFFERENCE, TERM_ABSOLUTE_DIFFERENCE, TERM_PRODUCT, TERM_NAN_SQUARED_DIFFERENCE = range(4)
# The squared difference, or 0 if it is missing. If only queries have missing values, it ranks rows like
# TERM_NAN_SQUARED_DIFFERENCE, which differs by a factor per query. Only the tree supports it.
TERM_OBSERVED_SQUARED_DIFFERENCE = 4

# Clipping coordinates to this magnitude prevents inf - inf in float32.
FLOAT32_CLIP = 1e30


def allocate_aligned(shape: tuple[int, ...], dtype: Any) -> Array:
    """Return an uninitialized array aligned to a cache line; a load that spans two lines costs double."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(size + 64, np.uint8)
    return np.ndarray(shape, dtype, buffer, -ctypes.addressof(ctypes.c_char.from_buffer(buffer)) % 64)


def count_tiles(n_rows: int) -> int:
    return -(-n_rows // TILE_SIZE)


@jit_inline
def prefetch_range(array: Array, start: int, stop: int) -> None:
    """Prefetch the 512-bit cache lines of the flat index range [start, stop)."""
    for offset in range(start, stop, get_lane_count(array) * (512 // REGISTER_BITS)):
        prefetch(array, offset)


@jit_inline
def prefetch_row(rows: Array, row: int) -> None:
    """Prefetch the beginning of `rows[row]`."""
    length = min(rows.shape[1], _MAX_PREFETCH_LINES * get_lane_count(rows) * (512 // REGISTER_BITS))
    prefetch_range(rows, row * rows.shape[1], row * rows.shape[1] + length)


@jit_inline
def write_scaled_row(
    rows: FloatArray, row: int, center: FloatArray, scale: float, out: Array, slot: int
) -> None:
    """Write `(rows[row] - center) * scale` to `out[slot]`, clipped if `out` is float32."""
    limit = FLOAT32_CLIP if out.itemsize == 4 else np.inf
    for feature in range(rows.shape[1]):
        value = (rows[row, feature] - center[feature]) * scale
        value = limit if value > limit else value
        out[slot, feature] = -limit if value < -limit else value


@jit_inline
def transpose_rows(
    source: Array, n_rows: int, n_columns: int, target: Array, offset: int, stride: int
) -> None:
    """Write `source[row, column]` to the flat index `offset + column * stride + row` of `target`.

    `n_rows` must be a multiple of the lane count.
    """
    step = get_lane_count(source)
    width = source.shape[1]
    vectorized_stop = n_columns - n_columns % step
    for column in range(0, vectorized_stop, step):
        for row in range(0, n_rows, step):
            transpose_block(
                source, row * width + column, width, target, offset + column * stride + row, stride
            )
    for column in range(vectorized_stop, n_columns):
        for row in range(n_rows):
            store_scalar(target, offset + column * stride + row, load_scalar(source, row * width + column))


@jit_inline
def _make_opaque_ones(tiles: Array) -> Any:
    """Return ones that are opaque to LLVM, so that an addition runs on the FMA units, not the adders."""
    return broadcast_wide(tiles, tiles.shape[2] // TILE_SIZE)


@jit_inline
def _add_term(term_type: int, ones: Any, row_values: Any, value: float, sums: Any) -> Any:
    if term_type == TERM_PRODUCT:
        return fma(row_values, value, sums)
    difference = row_values - value
    if term_type == TERM_ABSOLUTE_DIFFERENCE:
        return fma(abs(difference), ones, sums)
    if term_type == TERM_OBSERVED_SQUARED_DIFFERENCE:
        return sums + maximum(difference * difference, 0)
    return fma(difference, difference, sums)


@jit_inline
def add_terms(
    term_type: int,
    tiles: Array,
    offset: int,
    queries: Array,
    query_offsets: Any,
    feature_range: Any,
    sums: Any,
) -> Any:
    """`accumulate_four_queries` for a `term_type` that is a constant in the caller."""
    a, b, c, d = sums
    ones = _make_opaque_ones(tiles)
    for feature in range(feature_range[0], feature_range[1]):
        row_values = load_wide(tiles, offset + feature * TILE_SIZE)
        a = _add_term(term_type, ones, row_values, load_scalar(queries, query_offsets[0] + feature), a)
        b = _add_term(term_type, ones, row_values, load_scalar(queries, query_offsets[1] + feature), b)
        c = _add_term(term_type, ones, row_values, load_scalar(queries, query_offsets[2] + feature), c)
        d = _add_term(term_type, ones, row_values, load_scalar(queries, query_offsets[3] + feature), d)
    return a, b, c, d


@jit_inline
def accumulate_four_queries(
    term_type: int,
    tiles: Array,
    offset: int,
    queries: Array,
    query_offsets: Any,
    feature_range: Any,
    sums: Any,
) -> Any:
    """Add the terms of the features in `feature_range` to the four vectors in `sums`.

    `offset` is the flat index of the first feature in `tiles`, and `query_offsets` are those in `queries`.
    """
    # A constant term type in each call specializes the inner loop, which removes its branches.
    if term_type == TERM_SQUARED_DIFFERENCE:
        return add_terms(
            as_intp(TERM_SQUARED_DIFFERENCE), tiles, offset, queries, query_offsets, feature_range, sums
        )
    if term_type == TERM_ABSOLUTE_DIFFERENCE:
        return add_terms(
            as_intp(TERM_ABSOLUTE_DIFFERENCE), tiles, offset, queries, query_offsets, feature_range, sums
        )
    return add_terms(as_intp(TERM_PRODUCT), tiles, offset, queries, query_offsets, feature_range, sums)


@jit_inline
def accumulate_one_query(term_type: int, tiles: Array, offset: int, queries: Array, query_offset: int) -> Any:
    """Return one query's sums over all features, bitwise equal to those of `accumulate_four_queries`."""
    n_features = queries.shape[1]
    sums = broadcast_wide(tiles, 0)
    ones = _make_opaque_ones(tiles)
    if term_type != TERM_NAN_SQUARED_DIFFERENCE:
        for feature in range(n_features):
            sums = _add_term(
                term_type,
                ones,
                load_wide(tiles, offset + feature * TILE_SIZE),
                load_scalar(queries, query_offset + feature),
                sums,
            )
        return sums
    observed_counts = sums
    for feature in range(n_features):
        difference = load_wide(tiles, offset + feature * TILE_SIZE) - load_scalar(
            queries, query_offset + feature
        )
        sums = select_less(abs(difference), np.inf, fma(difference, difference, sums), sums)
        observed_counts = select_less(abs(difference), np.inf, observed_counts + 1, observed_counts)
    return select_less(observed_counts, 1, np.inf, sums * n_features / observed_counts)
