"""Exhaustive SIMD search in a batch of small tables, such as the landmarks or training rows of each fold.

For a few hundred rows, this is faster than building and querying a tree. Each query has a table in
`table_indices` and a row to exclude (or -1) in `self_indices`. These are internal, and not bounds-checked.
"""

from typing import Any, NamedTuple

import numpy as np

from inlier._core.compiler import as_readonly, jit_cached, jit_inline
from inlier._core.simd import (
    WIDE_FLOAT64_LANES,
    broadcast_wide,
    count_trailing_zeros,
    fma,
    load_scalar,
    load_wide,
    mask_less_equal,
    minimum,
    popcount,
    reduce_min,
    select_less,
    store,
)
from inlier._core.tiles import allocate_aligned
from inlier._utils.parallel import run_parallel_slices
from inlier._utils.typing import FloatArray, IndexArray

_BLOCK_SIZE = WIDE_FLOAT64_LANES
# Successive argmin steps are data-dependent, so this many queries are interleaved to hide latency.
_QUERY_BATCH_SIZE = 8


class BatchedBruteForceIndex(NamedTuple):
    """Tables of equal shape without missing values."""

    tiles: FloatArray  # (n_tables, n_blocks, n_features, block size)
    weights: FloatArray  # (n_tables, n_padded_rows); rows of weight 0 are never returned
    row_counts: IndexArray  # (n_tables,) number of rows with positive weight

    def with_weights(self, weights: FloatArray) -> BatchedBruteForceIndex:
        padded = np.zeros((len(self.tiles), self.tiles.shape[1] * _BLOCK_SIZE))
        padded[:, : weights.shape[1]] = weights
        return BatchedBruteForceIndex(self.tiles, padded, (weights > 0).sum(axis=1))

    def compute_squared_distances(self, queries: FloatArray, table_indices: IndexArray) -> FloatArray:
        """Return (n_queries, n_padded_rows) squared distances, with inf in the padding columns."""
        out = np.empty((len(queries), self.weights.shape[1]))
        self._run_loop(_fill_squared_distances, queries, table_indices, table_indices, out)
        return out

    def find_neighbors(
        self, queries: FloatArray, table_indices: IndexArray, self_indices: IndexArray, k: int
    ) -> tuple[FloatArray, IndexArray]:
        """Return (n_queries, k) Euclidean distances and row indices, sorted by distance and then by index."""
        out = np.empty((len(queries), k)), np.empty((len(queries), k), np.intp)
        self._run_loop(_find_nearest_rows, queries, table_indices, self_indices, *out)
        return out

    def find_quantile_neighbor(
        self,
        queries: FloatArray,
        table_indices: IndexArray,
        self_indices: IndexArray,
        fraction: float,
        min_distance: float,
    ) -> tuple[FloatArray, IndexArray]:
        """Return the Manhattan distance that covers `fraction` of the weight or rows, and the row at it.

        A distance below `min_distance` is returned as `min_distance` with an arbitrary row (early exit).
        """
        out = np.empty(len(queries)), np.empty(len(queries), np.intp)
        self._run_loop(
            _find_quantile_rows,
            queries,
            table_indices,
            self_indices,
            self.row_counts,
            float(fraction),
            float(min_distance),
            *out,
        )
        return out

    def _run_loop(
        self,
        loop: Any,
        queries: FloatArray,
        table_indices: IndexArray,
        self_indices: IndexArray,
        *arguments: Any,
    ) -> None:
        n_queries = len(queries)
        n_features = self.tiles.shape[2]
        n_padded_rows = self.weights.shape[1]
        if (
            queries.shape[1] != n_features
            or len(table_indices) != n_queries
            or len(self_indices) != n_queries
        ):
            raise ValueError(
                f"Queries of shape {queries.shape} do not fit the index: "
                f"expected ({len(table_indices)}, {n_features}), with {len(self_indices)} self indices."
            )
        operands = self.tiles, self.weights, as_readonly(queries), table_indices, self_indices
        shape = (_QUERY_BATCH_SIZE, n_padded_rows)
        cost = 2 * n_padded_rows * (n_features + 30)
        run_parallel_slices(
            lambda start, stop: loop(start, stop, operands, np.empty(shape), *arguments), n_queries, cost
        )


def build_batched_index(rows: FloatArray, weights: FloatArray) -> BatchedBruteForceIndex:
    """Build the index. rows : (n_tables, n_rows, n_features); weights : (n_tables, n_rows)"""
    n_tables, n_rows, n_features = rows.shape
    n_blocks, remainder = divmod(n_rows, _BLOCK_SIZE)
    tiles = allocate_aligned((n_tables, n_blocks + bool(remainder), n_features, _BLOCK_SIZE), np.float64)
    by_row = tiles.swapaxes(2, 3)
    by_row[:, :n_blocks] = rows[:, : n_rows - remainder].reshape(n_tables, n_blocks, _BLOCK_SIZE, n_features)
    if remainder:
        tiles[:, -1] = 0
        by_row[:, -1, :remainder] = rows[:, -remainder:]
    return BatchedBruteForceIndex(tiles, weights, np.empty(0, np.intp)).with_weights(weights)


@jit_inline
def _compute_block_distances(operands: Any, query: int, first_row: int, is_manhattan: bool) -> Any:
    tiles, weights, queries, table_indices, _ = operands
    n_features = queries.shape[1]
    row_offset = load_scalar(table_indices, query) * weights.shape[1] + first_row
    tile_offset = row_offset * n_features
    query_offset = query * n_features
    even = select_less(0, load_wide(weights, row_offset), 0, np.inf)
    odd = broadcast_wide(weights, 0)  # two accumulators hide the latency of the additions
    for feature in range(0, n_features - 1, 2):
        even = _add_term(tiles, tile_offset, queries, query_offset, feature, even, is_manhattan)
        odd = _add_term(tiles, tile_offset, queries, query_offset, feature + 1, odd, is_manhattan)
    if n_features % 2:
        even = _add_term(tiles, tile_offset, queries, query_offset, n_features - 1, even, is_manhattan)
    return even + odd


@jit_inline
def _add_term(
    tiles: FloatArray,
    tile_offset: int,
    queries: FloatArray,
    query_offset: int,
    feature: int,
    sums: Any,
    is_manhattan: bool,
) -> Any:
    differences = load_wide(tiles, tile_offset + feature * _BLOCK_SIZE) - load_scalar(
        queries, query_offset + feature
    )
    return sums + abs(differences) if is_manhattan else fma(differences, differences, sums)


@jit_inline
def _pop_minimum(sums: FloatArray, slot: int) -> tuple[float, int]:
    """Return the minimum of `sums[slot]` and its first index, and replace that entry with inf."""
    minima = broadcast_wide(sums, np.inf)
    n_columns = sums.shape[1]
    for offset in range(0, n_columns, _BLOCK_SIZE):
        minima = minimum(load_wide(sums, slot * n_columns + offset), minima)
    min_sum = reduce_min(minima)
    argmin = 0
    for offset in range(n_columns - _BLOCK_SIZE, -1, -_BLOCK_SIZE):
        bits = mask_less_equal(load_wide(sums, slot * n_columns + offset), min_sum)
        argmin = offset + count_trailing_zeros(bits) if bits else argmin
    sums[np.uintp(slot), np.uintp(argmin)] = np.inf
    return min_sum, argmin


@jit_cached
def _fill_squared_distances(start: int, stop: int, operands: Any, _: FloatArray, out: FloatArray) -> None:
    for query in range(start, stop):
        for offset in range(0, out.shape[1], _BLOCK_SIZE):
            store(
                out, query * out.shape[1] + offset, _compute_block_distances(operands, query, offset, False)
            )


@jit_cached
def _find_nearest_rows(
    start: int, stop: int, operands: Any, sums: FloatArray, distances: FloatArray, neighbors: IndexArray
) -> None:
    _, _, _, _, self_indices = operands
    n_columns = sums.shape[1]
    for batch_start in range(start, stop, len(sums)):
        batch_size = min(len(sums), stop - batch_start)
        for offset in range(0, n_columns, _BLOCK_SIZE):  # the batch reuses each block while it is in cache
            for slot in range(batch_size):
                block = _compute_block_distances(operands, batch_start + slot, offset, False)
                store(sums, slot * n_columns + offset, block)
        for slot in range(batch_size):
            if self_indices[batch_start + slot] >= 0:
                sums[slot, self_indices[batch_start + slot]] = np.inf
        for rank in range(neighbors.shape[1]):
            for slot in range(batch_size):
                squared_distance, neighbors[batch_start + slot, rank] = _pop_minimum(sums, slot)
                distances[batch_start + slot, rank] = np.sqrt(squared_distance)


@jit_cached
def _find_quantile_rows(
    start: int,
    stop: int,
    operands: Any,
    sums: FloatArray,
    row_counts: IndexArray,
    fraction: float,
    min_distance: float,
    distances: FloatArray,
    neighbors: IndexArray,
) -> None:
    _, weights, _, table_indices, self_indices = operands
    n_columns = sums.shape[1]
    uncovered_counts = np.empty(len(sums), np.intp)
    for batch_start in range(start, stop, len(sums)):
        batch_size = min(len(sums), stop - batch_start)
        for slot in range(batch_size):
            query = batch_start + slot
            required_count = int(fraction * row_counts[table_indices[query]]) + 1
            uncovered_counts[slot] = required_count + (self_indices[query] >= 0)
        for offset in range(0, n_columns, _BLOCK_SIZE):  # the batch reuses each block while it is in cache
            for slot in range(batch_size):
                if uncovered_counts[slot] > 0:
                    block = _compute_block_distances(operands, batch_start + slot, offset, True)
                    store(sums, slot * n_columns + offset, block)
                    uncovered_counts[slot] -= popcount(mask_less_equal(block, min_distance))
        for slot in range(batch_size):
            query = batch_start + slot
            table = table_indices[query]
            distance = min_distance
            row = 0
            if self_indices[query] >= 0:
                sums[slot, self_indices[query]] = np.inf
            covered_weight = 0.0
            for _ in range(int(fraction * row_counts[table]) + 1 if uncovered_counts[slot] > 0 else 0):
                next_distance, next_row = _pop_minimum(sums, slot)
                if covered_weight > fraction or next_distance == np.inf:
                    break
                distance = next_distance
                row = next_row
                covered_weight = covered_weight + weights[table, next_row]
            distances[query] = max(distance, min_distance)
            neighbors[query] = row
