"""Gaussian kernel sums in the log domain, by streaming log-sum-exp, which cannot underflow."""

from typing import Any

import numpy as np

from inlier._core.compiler import as_intp, as_readonly, jit_cached, jit_inline
from inlier._core.pairwise import PairwiseFormula, check_operands, fill_matrix_rows
from inlier._core.simd import (
    REGISTERS_PER_WIDE_VECTOR,
    broadcast_wide,
    exp2_negative,
    fma,
    get_lane_count,
    load_wide,
    maximum,
    minimum,
    reduce_min,
    reduce_sum,
)
from inlier._core.tiles import (
    TERM_SQUARED_DIFFERENCE,
    TILE_SIZE,
    allocate_aligned,
)
from inlier._utils.parallel import run_parallel_slices
from inlier._utils.typing import FloatArray, IndexArray

_QUERY_BATCH_SIZE = 32
_TILE_BATCH_SIZE = 16
# Even a million terms that are 2 ** -75 times the largest are below its rounding error.
_NEGLIGIBLE_EXPONENT = 75.0


@jit_inline
def _accumulate_log_sum(
    squared_distances: FloatArray, row: int, factor: float, offsets: FloatArray, column_range: Any, sums: Any
) -> Any:
    """One streaming log-sum-exp step: add `2 ** -(factor * squared_distances[row] + offsets)` to `sums`.

    `sums` is (shift, mantissa) and represents `mantissa * 2 ** -shift`. `column_range` is (start, length).
    """
    column_start, n_columns = column_range
    shift, mantissa = sums
    row_offset = row * squared_distances.shape[1]
    step = get_lane_count(squared_distances) * REGISTERS_PER_WIDE_VECTOR
    minima = broadcast_wide(squared_distances, np.inf)
    for column in range(0, n_columns, step):
        minima = minimum(
            fma(
                load_wide(squared_distances, row_offset + column),
                factor,
                load_wide(offsets, column_start + column),
            ),
            minima,
        )
    min_exponent = reduce_min(minima)
    if not min_exponent < shift + _NEGLIGIBLE_EXPONENT:
        return shift, mantissa
    if min_exponent < shift:
        mantissa = mantissa * 2.0 ** (min_exponent - shift)
        shift = min_exponent
    terms = broadcast_wide(squared_distances, 0)
    for column in range(0, n_columns, step):
        exponents = fma(
            load_wide(squared_distances, row_offset + column),
            factor,
            load_wide(offsets, column_start + column),
        )
        terms = terms + exp2_negative(maximum(exponents - shift, 0))
    return shift, mantissa + reduce_sum(terms)


@jit_cached
def _compute_row_log_sums(
    start: int, stop: int, squared_distances: FloatArray, factor: float, offsets: FloatArray, sums: FloatArray
) -> None:
    for row in range(start, stop):
        column_range = (np.intp(0), len(offsets))
        sums[row, 0], sums[row, 1] = _accumulate_log_sum(
            squared_distances, row, factor, offsets, column_range, (np.inf, 0.0)
        )


@jit_cached
def _accumulate_row_log_sums(
    squared_distances: FloatArray,
    factor: float,
    offsets: FloatArray,
    column_range: Any,
    self_indices: IndexArray,
    sums: FloatArray,
) -> None:
    column_start, n_columns = column_range
    for row in range(len(sums)):
        if column_start <= self_indices[row] < column_start + n_columns:
            squared_distances[row, self_indices[row] - column_start] = np.inf
        sums[row, 0], sums[row, 1] = _accumulate_log_sum(
            squared_distances, row, factor, offsets, column_range, (sums[row, 0], sums[row, 1])
        )


@jit_cached
def _compute_query_log_sums(
    formula: Any,
    queries: FloatArray,
    indices: IndexArray,
    tiles: FloatArray,
    factor: float,
    offsets: FloatArray,
    self_indices: IndexArray,
    scratch: FloatArray,
    sums: FloatArray,
) -> None:
    for batch_start in range(0, len(indices), _QUERY_BATCH_SIZE):
        batch_stop = min(batch_start + _QUERY_BATCH_SIZE, len(indices))
        for tile in range(0, len(tiles), _TILE_BATCH_SIZE):
            batch = tiles[tile : tile + _TILE_BATCH_SIZE]
            fill_matrix_rows(
                as_intp(0),
                batch_stop - batch_start,
                formula,
                queries,
                indices[batch_start:batch_stop],
                batch,
                scratch,
            )
            column_range = (tile * TILE_SIZE, len(batch) * TILE_SIZE)
            _accumulate_row_log_sums(
                scratch,
                factor,
                offsets,
                column_range,
                self_indices[batch_start:batch_stop],
                sums[batch_start:batch_stop],
            )


def compute_log_weight_offsets(weights: FloatArray) -> FloatArray:
    """Return `-log2(weights)`, padded with inf to a multiple of 64."""
    return as_readonly(np.append(-np.log2(weights), np.full(-len(weights) % TILE_SIZE, np.inf)))


def _convert_to_logarithms(sums: FloatArray) -> FloatArray:
    return np.asarray(np.log(np.maximum(sums[:, 1], 0.5)) - np.log(2) * sums[:, 0])


def compute_log_sums_from_distances(
    squared_distances: FloatArray, gamma: float, offsets: FloatArray
) -> FloatArray:
    """Return `log(sum(weights * exp(-gamma * squared_distances)))` for each row of a padded matrix."""
    if (
        offsets.shape != squared_distances.shape[1:]
        or len(offsets) % TILE_SIZE
        or not squared_distances.flags.c_contiguous
    ):
        raise ValueError(
            f"The distances and weights are not padded alike: expected a C-contiguous matrix with a multiple "
            f"of {TILE_SIZE} columns and one weight per column, "
            f"got shapes {squared_distances.shape} and {offsets.shape}."
        )
    sums = np.empty((len(squared_distances), 2))
    run_parallel_slices(
        _compute_row_log_sums,
        len(squared_distances),
        20 * len(offsets),
        squared_distances,
        gamma / np.log(2),
        offsets,
        sums,
    )
    return _convert_to_logarithms(sums)


def compute_log_kernel_sums(
    queries: FloatArray,
    tiles: FloatArray,
    gamma: float,
    offsets: FloatArray,
    self_indices: IndexArray | None = None,
) -> FloatArray:
    """Return the Gaussian log sums of `queries` over `tiles`, excluding `self_indices` (-1 for none)."""
    formula, indices, cost = check_operands(PairwiseFormula(TERM_SQUARED_DIFFERENCE), queries, None, tiles)
    self_indices = np.full(len(queries), -1) if self_indices is None else self_indices
    if offsets.shape != (len(tiles) * TILE_SIZE,) or self_indices.shape != indices.shape:
        raise ValueError(
            f"The weights are not padded to the tiles: expected {len(tiles) * TILE_SIZE} weights and "
            f"{len(indices)} self indices, got {offsets.size} and {self_indices.size}."
        )
    sums = np.zeros((len(queries), 2))
    factor = gamma / np.log(2)
    sums[:, 0] = np.inf

    def sum_slice(start: int, stop: int) -> None:
        batch = slice(start, stop)
        # Eight extra columns prevent cache-set conflicts between the scratch rows.
        scratch = allocate_aligned(
            (min(_QUERY_BATCH_SIZE, stop - start), _TILE_BATCH_SIZE * TILE_SIZE + 8),
            np.float64,
        )
        _compute_query_log_sums(
            formula,
            queries,
            indices[batch],
            tiles,
            factor,
            offsets,
            self_indices[batch],
            scratch,
            sums[batch],
        )

    run_parallel_slices(sum_slice, len(queries), cost)
    return _convert_to_logarithms(sums)
