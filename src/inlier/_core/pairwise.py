"""Pairwise matrices, and weighted row sums that do not materialize the matrix."""

from typing import Any, NamedTuple

import numpy as np

from inlier._core.compiler import as_intp, as_readonly, jit_cached, jit_inline
from inlier._core.simd import (
    REGISTERS_PER_WIDE_VECTOR,
    broadcast,
    broadcast_wide,
    exp2_negative,
    fma,
    get_lane_count,
    load_scalar,
    load_wide,
    reduce_sum,
    sqrt,
    store,
    sum_registers,
)
from inlier._core.tiles import (
    TERM_NAN_SQUARED_DIFFERENCE,
    TERM_PRODUCT,
    TILE_SIZE,
    accumulate_four_queries,
    accumulate_one_query,
    allocate_aligned,
    count_tiles,
    prefetch_row,
    write_scaled_row,
)
from inlier._utils.parallel import run_parallel_slices
from inlier._utils.typing import Array, FloatArray, IndexArray

# The transform of a pair's sum s: s, 2 ** -s, sqrt(s), or (s + shift) ** degree.
TRANSFORM_IDENTITY, TRANSFORM_EXP2_NEGATIVE, TRANSFORM_SQRT, TRANSFORM_POLYNOMIAL = range(4)

_QUERY_BATCH_SIZE = 64
_FEATURE_BATCH_SIZE = 32
_L1_CACHE_BYTES = 32_768
_PREFETCH_DISTANCE = 16  # indexed rows are not contiguous, so they are prefetched
# Symmetric sums process panels of rows against the lower triangle, in a thread-independent order.
_PANEL_SIZE = 16 * TILE_SIZE


class PairwiseFormula(NamedTuple):
    """`transform_type` applied to the sum of `term_type` terms, on coordinates multiplied by `scale`."""

    term_type: int
    transform_type: int = TRANSFORM_IDENTITY
    scale: float = 1.0
    shift: float = 0.0
    degree: int = 1


_PRODUCT_FORM = PairwiseFormula(TERM_PRODUCT, TRANSFORM_EXP2_NEGATIVE)
_ZERO_BY_ITEMSIZE: dict[int, Array] = {4: np.zeros(1, np.float32), 8: np.zeros(1)}


@jit_cached
def _scale_rows(
    start: int, stop: int, rows: FloatArray, center: FloatArray, scale: float, out: Array
) -> None:
    for row in range(start, stop):
        write_scaled_row(rows, row, center, scale, out, row)


@jit_cached
def _pack_rows(start: int, stop: int, scaled_rows: Array, indices: IndexArray, tiles: Array) -> None:
    """Transpose `scaled_rows[indices]` into `tiles`, padding the last tile with the last row."""
    n_features = scaled_rows.shape[1]
    for tile in range(start, stop):
        for feature_start in range(0, n_features, _FEATURE_BATCH_SIZE):
            for lane in range(TILE_SIZE):
                row_offset = load_scalar(indices, min(tile * TILE_SIZE + lane, len(indices) - 1)) * n_features
                for feature in range(feature_start, min(feature_start + _FEATURE_BATCH_SIZE, n_features)):
                    tiles[tile, np.uintp(feature), lane] = load_scalar(scaled_rows, row_offset + feature)


def center_and_scale_rows(rows: FloatArray, center: FloatArray, scale: float, dtype: Any) -> Array:
    """Return `(rows - center) * scale` as `dtype`. rows : (n_rows, n_features); center : (n_features,)"""
    if rows.ndim != 2 or center.shape != rows.shape[1:]:
        raise ValueError(f"Rows of shape {rows.shape} do not fit the model: expected {center.size} features.")
    out = np.empty(rows.shape, dtype)
    run_parallel_slices(
        _scale_rows, len(rows), 15 * rows.shape[1], as_readonly(rows), as_readonly(center), float(scale), out
    )
    return out


def check_indices(indices: IndexArray, length: int) -> IndexArray:
    indices = np.ascontiguousarray(indices, np.intp)
    if indices.ndim != 1 or (len(indices) and indices.view(np.uintp).max() >= length):
        raise IndexError(f"Expected a 1-D array of indices in [0, {length}), got {indices}.")
    return indices


def pack_tiles(scaled_rows: Array, indices: IndexArray) -> Array:
    """Return `scaled_rows[indices]` as tiles of shape (n_tiles, n_features, 64)."""
    n_features = scaled_rows.shape[1]
    tiles = allocate_aligned((count_tiles(len(indices)), n_features, TILE_SIZE), scaled_rows.dtype)
    indices = check_indices(indices, len(scaled_rows))
    cost = 30 * TILE_SIZE * n_features
    run_parallel_slices(_pack_rows, len(tiles), cost, scaled_rows, indices, tiles, alignment=1)
    return tiles


@jit_inline
def _apply_transform(transform_type: int, shift: float, degree: int, sums: Any) -> Any:
    if transform_type == TRANSFORM_EXP2_NEGATIVE:
        return exp2_negative(sums)
    if transform_type == TRANSFORM_SQRT:
        return sqrt(sums)
    if transform_type == TRANSFORM_POLYNOMIAL:
        base = sums + shift
        sums = base
        for _ in range(degree - 1):
            sums = sums * base
    return sums


@jit_inline
def _evaluate_four_queries(
    formula: Any, tiles: Array, tile_offset: int, queries: Array, query_offsets: Any, initial: Any
) -> Any:
    term_type, transform_type, _, shift, degree = formula
    sums = (
        broadcast_wide(tiles, initial[0]),
        broadcast_wide(tiles, initial[1]),
        broadcast_wide(tiles, initial[2]),
        broadcast_wide(tiles, initial[3]),
    )
    feature_range = (as_intp(0), queries.shape[1])
    a, b, c, d = accumulate_four_queries(
        term_type, tiles, tile_offset, queries, query_offsets, feature_range, sums
    )
    if (
        transform_type == TRANSFORM_EXP2_NEGATIVE
    ):  # a single branch lets the four polynomial evaluations overlap
        return exp2_negative(a), exp2_negative(b), exp2_negative(c), exp2_negative(d)
    return (
        _apply_transform(transform_type, shift, degree, a),
        _apply_transform(transform_type, shift, degree, b),
        _apply_transform(transform_type, shift, degree, c),
        _apply_transform(transform_type, shift, degree, d),
    )


@jit_inline
def _evaluate_one_query(
    formula: Any, tiles: Array, tile_offset: int, queries: Array, query_offset: int, initial: float
) -> Any:
    term_type, transform_type, _, shift, degree = formula
    return _apply_transform(
        transform_type,
        shift,
        degree,
        accumulate_one_query(term_type, tiles, tile_offset, queries, query_offset) + initial,
    )


@jit_inline
def _get_query_offsets(indices: IndexArray, position: int, n_features: int) -> Any:
    return (
        indices[position] * n_features,
        indices[position + 1] * n_features,
        indices[position + 2] * n_features,
        indices[position + 3] * n_features,
    )


@jit_inline
def _get_initial_sum(initial_sums: Array, indices: IndexArray, position: int) -> Any:
    return initial_sums[indices[position] if len(initial_sums) > 1 else 0]


@jit_inline
def _get_initial_sums(initial_sums: Array, indices: IndexArray, position: int) -> Any:
    return (
        _get_initial_sum(initial_sums, indices, position),
        _get_initial_sum(initial_sums, indices, position + 1),
        _get_initial_sum(initial_sums, indices, position + 2),
        _get_initial_sum(initial_sums, indices, position + 3),
    )


@jit_inline
def _get_tile_offset(column: int, n_features: int) -> int:
    return (column & -TILE_SIZE) * n_features + (column & (TILE_SIZE - 1))


@jit_inline
def _get_column_batch_size(tiles: Array) -> int:
    """Return a column count that fits in the L1 cache and limits the float32 summation error."""
    return TILE_SIZE * max(1, min(16, _L1_CACHE_BYTES // (tiles.shape[1] * TILE_SIZE * tiles.itemsize)))


@jit_cached
def _sum_rows(
    start: int,
    stop: int,
    formula: Any,
    queries: Array,
    indices: IndexArray,
    tiles: Array,
    weights: Array,
    initial_sums: Array,
    out: FloatArray,
) -> None:
    """Add the weighted sums of queries `indices[start:stop]` to `out`.

    weights : (n_tiles * 64,); initial_sums : (len(queries),) or (1,), added to the sums of terms
    """
    term_type, _, _, _, _ = formula
    n_features = queries.shape[1]
    step = get_lane_count(tiles) * REGISTERS_PER_WIDE_VECTOR
    column_batch_size = _get_column_batch_size(tiles)
    for batch_start in range(start, stop, _QUERY_BATCH_SIZE):
        batch_stop = min(batch_start + _QUERY_BATCH_SIZE, stop)
        unrolled_stop = (
            batch_start
            if term_type == TERM_NAN_SQUARED_DIFFERENCE
            else batch_stop - (batch_stop - batch_start) % 4
        )
        for column_start in range(0, len(weights), column_batch_size):
            column_stop = min(column_start + column_batch_size, len(weights))
            for row in range(batch_start, unrolled_stop, 4):
                if column_start == 0:
                    for ahead in range(row + _PREFETCH_DISTANCE, min(row + _PREFETCH_DISTANCE + 4, stop)):
                        prefetch_row(queries, load_scalar(indices, ahead))
                query_offsets = _get_query_offsets(indices, row, n_features)
                initial = _get_initial_sums(initial_sums, indices, row)
                a = b = c = d = broadcast(tiles, 0)
                for column in range(column_start, column_stop, step):
                    values = _evaluate_four_queries(
                        formula, tiles, _get_tile_offset(column, n_features), queries, query_offsets, initial
                    )
                    weight = load_wide(weights, column)
                    a = a + sum_registers(values[0] * weight)
                    b = b + sum_registers(values[1] * weight)
                    c = c + sum_registers(values[2] * weight)
                    d = d + sum_registers(values[3] * weight)
                out[row] += reduce_sum(a)
                out[row + 1] += reduce_sum(b)
                out[row + 2] += reduce_sum(c)
                out[row + 3] += reduce_sum(d)
            for row in range(unrolled_stop, batch_stop):
                a = broadcast(tiles, 0)
                for column in range(column_start, column_stop, step):
                    tile_offset = _get_tile_offset(column, n_features)
                    value = _evaluate_one_query(
                        formula,
                        tiles,
                        tile_offset,
                        queries,
                        indices[row] * n_features,
                        _get_initial_sum(initial_sums, indices, row),
                    )
                    a = a + sum_registers(value * load_wide(weights, column))
                out[row] += reduce_sum(a)


@jit_cached
def fill_matrix_rows(
    start: int, stop: int, formula: Any, queries: Array, indices: IndexArray, tiles: Array, out: Array
) -> None:
    """Write rows [start, stop) of the pairwise matrix. out : (len(indices), at least n_tiles * 64)"""
    term_type, _, _, _, _ = formula
    n_features = queries.shape[1]
    step = get_lane_count(tiles) * REGISTERS_PER_WIDE_VECTOR
    column_batch_size = _get_column_batch_size(tiles)
    columns = len(tiles) * TILE_SIZE
    stride = out.shape[1]
    for batch_start in range(start, stop, _QUERY_BATCH_SIZE):
        batch_stop = min(batch_start + _QUERY_BATCH_SIZE, stop)
        unrolled_stop = (
            batch_start
            if term_type == TERM_NAN_SQUARED_DIFFERENCE
            else batch_stop - (batch_stop - batch_start) % 4
        )
        for column_start in range(0, columns, column_batch_size):
            column_stop = min(column_start + column_batch_size, columns)
            for row in range(batch_start, unrolled_stop, 4):
                query_offsets = _get_query_offsets(indices, row, n_features)
                for column in range(column_start, column_stop, step):
                    a, b, c, d = _evaluate_four_queries(
                        formula,
                        tiles,
                        _get_tile_offset(column, n_features),
                        queries,
                        query_offsets,
                        (0.0, 0.0, 0.0, 0.0),
                    )
                    store(out, row * stride + column, a)
                    store(out, (row + 1) * stride + column, b)
                    store(out, (row + 2) * stride + column, c)
                    store(out, (row + 3) * stride + column, d)
            for row in range(unrolled_stop, batch_stop):
                for column in range(column_start, column_stop, step):
                    tile_offset = _get_tile_offset(column, n_features)
                    store(
                        out,
                        row * stride + column,
                        _evaluate_one_query(
                            formula, tiles, tile_offset, queries, indices[row] * n_features, 0.0
                        ),
                    )


def check_operands(
    formula: PairwiseFormula, queries: Array, indices: IndexArray | None, tiles: Array
) -> tuple[Any, IndexArray, float]:
    """Validate the operands. Return `formula` as a plain tuple, the query indices and the cost per query."""
    if (
        queries.dtype != tiles.dtype
        or queries.shape[1:] != tiles.shape[1:2]
        or not queries.flags.c_contiguous
    ):
        raise ValueError(
            f"Queries of shape {queries.shape} and dtype {queries.dtype} do not fit the rows: "
            f"expected a C-contiguous {tiles.dtype} array with {tiles.shape[1]} features."
        )
    indices = np.arange(len(queries)) if indices is None else check_indices(indices, len(queries))
    formula_tuple = (
        formula.term_type,
        formula.transform_type,
        1.0,
        float(formula.shift),
        int(formula.degree),
    )
    return formula_tuple, indices, len(tiles) * TILE_SIZE * (tiles.shape[1] + 8) * tiles.itemsize / 4


def pad_weights(weights: FloatArray, tiles: Array) -> Array:
    """Zero-pad `weights` to (n_tiles * 64,) in the dtype of `tiles`."""
    padded = np.zeros(len(tiles) * TILE_SIZE, tiles.dtype)
    padded[: len(weights)] = weights
    return padded


def compute_weighted_sums(
    formula: PairwiseFormula,
    queries: Array,
    tiles: Array,
    weights: Array,
    indices: IndexArray | None = None,
    initial_sums: Array | None = None,
) -> FloatArray:
    """Return the weighted sum over the rows in `tiles` for each of `queries[indices]` (default: all)."""
    formula_tuple, indices, cost = check_operands(formula, queries, indices, tiles)
    if weights.shape != (len(tiles) * TILE_SIZE,) or weights.dtype != tiles.dtype:
        raise ValueError(
            f"The weights are not padded to the tiles: expected {len(tiles) * TILE_SIZE} {tiles.dtype} "
            f"values, got {weights.size} {weights.dtype} values."
        )
    out = np.zeros(len(indices))
    operands = queries, indices, tiles, weights, _check_initial_sums(initial_sums, queries)
    run_parallel_slices(_sum_rows, len(indices), cost, formula_tuple, *operands, out)
    return out


def _check_initial_sums(initial_sums: Array | None, queries: Array) -> Array:
    if initial_sums is None:
        return _ZERO_BY_ITEMSIZE[queries.itemsize]
    if initial_sums.shape != (len(queries),):
        raise ValueError(
            f"Expected one squared norm for each of {len(queries)} rows, got {initial_sums.shape}."
        )
    return initial_sums


def _pack_product_form(
    scaled_rows: Array, squared_norms: Array, indices: IndexArray
) -> tuple[Array, FloatArray]:
    """Return the tiles -2 y and the factors 2 ** -|y|² of the rows y in `scaled_rows[indices]`."""
    tiles = pack_tiles(scaled_rows, indices)
    tiles *= -2
    return tiles, np.exp2(-squared_norms[indices], dtype=np.float64)


def compute_product_form_sums(
    scaled_rows: Array, squared_norms: Array, columns: IndexArray, weights: FloatArray, indices: IndexArray
) -> FloatArray:
    """Return `K[indices, columns] @ weights` for the Gaussian kernel 2 ** -|x - y|² of `scaled_rows`.

    The form 2 ** -(|x|² - 2 x y) * 2 ** -|y|² takes half the operations of the differences. Its relative
    error grows with |y|², so the `columns` must be near the origin.
    """
    tiles, factors = _pack_product_form(scaled_rows, squared_norms, columns)
    padded_weights = pad_weights(weights * factors, tiles)
    return compute_weighted_sums(_PRODUCT_FORM, scaled_rows, tiles, padded_weights, indices, squared_norms)


def compute_padded_matrix(
    formula: PairwiseFormula, queries: Array, tiles: Array, indices: IndexArray | None = None
) -> Array:
    """Return the (n_queries, n_tiles * 64) matrix for `queries[indices]` (default: all)."""
    formula_tuple, indices, cost = check_operands(formula, queries, indices, tiles)
    out = allocate_aligned((len(indices), len(tiles) * TILE_SIZE), tiles.dtype)
    run_parallel_slices(
        fill_matrix_rows, len(indices), cost + 8 * out.shape[1], formula_tuple, queries, indices, tiles, out
    )
    return out


@jit_cached
def _sum_symmetric_panel(
    start: int, stop: int, operands: Any, partial_sums: Array, row_sums: FloatArray, column_sums: FloatArray
) -> None:
    """Accumulate one panel of rows against the column strips [start, stop).

    row_sums : (n_strips, panel_size); column_sums : (n_tiles * 64,); partial_sums : (_PANEL_SIZE,) scratch
    """
    formula, scaled_rows, indices, panel_weights, tiles, weights, initial_sums, strip_size, offset = operands
    n_features = scaled_rows.shape[1]
    step = get_lane_count(tiles) * REGISTERS_PER_WIDE_VECTOR
    column_batch_size = _get_column_batch_size(tiles)
    for strip in range(start, stop):
        for batch_start in range(0, len(indices), TILE_SIZE):
            diagonal_start = (
                offset + batch_start
            )  # the diagonal tile is computed in full, so it adds no column sums
            strip_stop = min((strip + 1) * strip_size, diagonal_start + TILE_SIZE)
            for column_start in range(strip * strip_size, strip_stop, column_batch_size):
                column_stop = min(column_start + column_batch_size, strip_stop)
                for index in range(column_stop - column_start):
                    partial_sums[index] = 0
                for row in range(batch_start, batch_start + TILE_SIZE, 4):
                    query_offsets = _get_query_offsets(indices, row, n_features)
                    initial = _get_initial_sums(initial_sums, indices, row)
                    a = b = c = d = broadcast(tiles, 0)
                    for column in range(column_start, column_stop, step):
                        values = _evaluate_four_queries(
                            formula,
                            tiles,
                            _get_tile_offset(column, n_features),
                            scaled_rows,
                            query_offsets,
                            initial,
                        )
                        weight = load_wide(weights, column)
                        sums = load_wide(partial_sums, column - column_start)
                        a = a + sum_registers(values[0] * weight)
                        b = b + sum_registers(values[1] * weight)
                        c = c + sum_registers(values[2] * weight)
                        d = d + sum_registers(values[3] * weight)
                        weighted_values = fma(
                            values[1],
                            load_scalar(panel_weights, row + 1),
                            values[0] * load_scalar(panel_weights, row),
                        )
                        weighted_values = fma(values[2], load_scalar(panel_weights, row + 2), weighted_values)
                        weighted_values = fma(values[3], load_scalar(panel_weights, row + 3), weighted_values)
                        store(partial_sums, column - column_start, sums + weighted_values)
                    row_sums[strip, row] += reduce_sum(a)
                    row_sums[strip, row + 1] += reduce_sum(b)
                    row_sums[strip, row + 2] += reduce_sum(c)
                    row_sums[strip, row + 3] += reduce_sum(d)
                for index in range(
                    min(column_stop, diagonal_start) - column_start
                ):  # flush to float64 after each tile of rows
                    column_sums[np.uintp(column_start + index)] += partial_sums[index]


def _sum_symmetric_slice(
    start: int, stop: int, operands: Any, row_sums: FloatArray, column_sums: FloatArray
) -> None:
    _, scaled_rows, *_ = operands
    _sum_symmetric_panel(
        start, stop, operands, allocate_aligned((_PANEL_SIZE,), scaled_rows.dtype), row_sums, column_sums
    )


def compute_symmetric_sums(
    formula: PairwiseFormula,
    scaled_rows: Array,
    indices: IndexArray,
    weights: FloatArray,
    squared_norms: Array | None = None,
) -> FloatArray:
    """Return `K @ weights` for the symmetric matrix K of `scaled_rows[indices]`, computing each pair once.

    With `squared_norms`, K is Gaussian and is computed as in `compute_product_form_sums`.
    """
    if squared_norms is None:
        tiles = pack_tiles(scaled_rows, indices)
        factors = np.ones(len(indices))
    else:
        formula = _PRODUCT_FORM
        tiles, factors = _pack_product_form(scaled_rows, squared_norms, indices)
    row_weights = pad_weights(weights, tiles)
    column_weights = pad_weights(weights * factors, tiles)
    initial_sums = _check_initial_sums(squared_norms, scaled_rows)
    sums, column_sums = np.zeros((2, len(tiles) * TILE_SIZE))
    formula_tuple, indices, cost = check_operands(formula, scaled_rows, indices, tiles)
    rows = np.append(indices, np.full(len(sums) - len(indices), indices[-1]))
    # Narrower strips for many features keep the work per slice short.
    strip_size = _PANEL_SIZE // (2 if scaled_rows.shape[1] < TILE_SIZE else 4)
    for batch_start in range(0, len(rows), _PANEL_SIZE):
        panel = slice(batch_start, min(batch_start + _PANEL_SIZE, len(rows)))
        operands = (
            formula_tuple,
            scaled_rows,
            rows[panel],
            row_weights[panel],
            tiles,
            column_weights,
            initial_sums,
            strip_size,
            batch_start,
        )
        row_sums = np.zeros((-(-panel.stop // strip_size), panel.stop - batch_start))
        strip_cost = cost / len(rows) * strip_size * row_sums.shape[1]
        run_parallel_slices(
            _sum_symmetric_slice, len(row_sums), strip_cost, operands, row_sums, column_sums, alignment=1
        )
        sums[panel] += row_sums.sum(axis=0)
    return np.asarray(sums[: len(indices)] + factors * column_sums[: len(indices)])
