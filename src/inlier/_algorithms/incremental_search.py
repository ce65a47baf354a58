"""Exhaustive search and kernel sums for queries that each differ from the previous one in few features.

The previous query's distance sums are updated in the changed features only, so a query costs O(n_rows)
instead of O(n_rows * n_features). The previous query's neighbors bound the next one's.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from inlier._algorithms.neighbor_index import NeighborIndex
from inlier._core.compiler import as_intp, as_readonly, jit_cached, jit_inline
from inlier._core.compute import TERM_ABSOLUTE_DIFFERENCE, TERM_SQUARED_DIFFERENCE, transpose_matrix
from inlier._core.simd import (
    WIDE_FLOAT64_LANES,
    broadcast_wide,
    count_trailing_zeros,
    exp2_negative,
    fma,
    load_scalar,
    load_wide,
    mask_less_equal,
    minimum,
    reduce_min,
    reduce_sum,
    select_less,
    store,
)
from inlier._utils.parallel import run_parallel_slices
from inlier._utils.typing import FloatArray, IndexArray

_BLOCK_SIZE = WIDE_FLOAT64_LANES
# Rounding error grows with the distance that the query has moved since a sum was last computed in full. A
# block is recomputed when that exceeds any of its sums by this factor, so relative errors are about 1e-12.
_MAX_DISPLACEMENT_RATIO = 1000.0
_MAX_RECOMPUTED_BLOCKS = 8  # if more are affected, all sums are recomputed
_OPERATIONS_PER_UPDATE = 10
_LOG2_E = math.log2(math.e)


class QueryChanges(NamedTuple):
    """Delta-encoded queries: query i sets `features[j]` to `values[j]` for j in `offsets[i : i + 2]`."""

    offsets: IndexArray  # (n_queries + 1,)
    features: IndexArray
    values: FloatArray

    @classmethod
    def from_queries(cls, queries: FloatArray) -> QueryChanges:
        """Encode `queries` (n_queries, n_features). The first sets every feature."""
        is_changed = np.ones(queries.shape, bool)
        np.not_equal(queries[1:], queries[:-1], out=is_changed[1:])
        indices, features = np.divmod(np.flatnonzero(is_changed), queries.shape[1])
        return cls(indices.searchsorted(np.arange(len(queries) + 1)), features, queries[indices, features])

    @classmethod
    def concatenate(cls, parts: Sequence[QueryChanges]) -> QueryChanges:
        offsets, features, values = zip(*parts, strict=True)
        change_counts = np.concatenate(list(map(np.diff, offsets)))
        return cls(np.append(0, change_counts.cumsum()), np.concatenate(features), np.concatenate(values))

    def scale_features(self, weights: FloatArray) -> QueryChanges:
        return self._replace(values=self.values * weights[self.features])

    @property
    def feature_count(self) -> int:
        return int(self.offsets[1])

    @property
    def query_count(self) -> int:
        return len(self.offsets) - 1


@jit_inline
def _compute_term(difference: Any, is_squared: bool) -> Any:
    return difference * difference if is_squared else abs(difference)


@jit_inline
def apply_changes(changes: QueryChanges, start: int, stop: int, query: FloatArray) -> None:
    """Apply the changes of the queries `start` to `stop` to `query`, of shape (n_features,)."""
    for change in range(changes.offsets[start], changes.offsets[stop]):
        query[changes.features[change]] = changes.values[change]


@jit_inline
def _add_changed_terms(
    columns: FloatArray, feature: int, old: float, new: float, is_squared: bool, sums: FloatArray
) -> float:
    """Replace the terms of the value `old` in `sums` with those of `new`, and return the smallest sum."""
    minima = broadcast_wide(sums, np.inf)
    for row in range(0, len(sums), _BLOCK_SIZE):
        values = load_wide(columns, feature * len(sums) + row)
        difference = _compute_term(values - new, is_squared) - _compute_term(values - old, is_squared)
        updated = load_wide(sums, row) + difference
        store(sums, row, updated)
        minima = minimum(updated, minima)
    return float(reduce_min(minima))


@jit_inline
def _recompute_sums(
    columns: FloatArray, query: FloatArray, is_squared: bool, start: int, stop: int, sums: FloatArray
) -> None:
    """Compute `sums[start:stop]` from all features. The infinite sums of the padding are kept."""
    for row in range(start, stop, _BLOCK_SIZE):
        store(sums, row, select_less(load_wide(sums, row), np.inf, 0, np.inf))
    for feature in range(len(query)):
        value = query[feature]
        for row in range(start, stop, _BLOCK_SIZE):
            terms = _compute_term(load_wide(columns, feature * len(sums) + row) - value, is_squared)
            store(sums, row, load_wide(sums, row) + terms)


@jit_inline
def _advance_sums(
    changes: QueryChanges,
    index: int,
    query: FloatArray,
    columns: FloatArray,
    is_squared: bool,
    sums: FloatArray,
    displacement: float,
) -> float:
    """Advance `query` and `sums` (padded n_rows,) to the query `index`. columns : (n_features, len(sums))

    `displacement` sums the terms between successive queries since `sums` were computed in full, and infinity
    forces that computation. Return its new value.
    """
    change_range = range(changes.offsets[index], changes.offsets[index + 1])
    if displacement < np.inf and 2 * len(change_range) < len(query):
        min_sum = np.inf
        for change in change_range:
            feature = changes.features[change]
            new = changes.values[change]
            displacement += _compute_term(new - query[feature], is_squared)
            min_sum = _add_changed_terms(columns, feature, query[feature], new, is_squared, sums)
            query[feature] = new
        limit = displacement / _MAX_DISPLACEMENT_RATIO
        recomputed_count = 0
        for row in range(0, len(sums) if min_sum <= limit else 0, _BLOCK_SIZE):
            if mask_less_equal(load_wide(sums, row), limit) and recomputed_count <= _MAX_RECOMPUTED_BLOCKS:
                _recompute_sums(columns, query, is_squared, row, row + _BLOCK_SIZE, sums)
                recomputed_count += 1
        if recomputed_count <= _MAX_RECOMPUTED_BLOCKS:
            return displacement
    apply_changes(changes, index, index + 1, query)
    _recompute_sums(columns, query, is_squared, as_intp(0), len(sums), sums)
    return 0.0


@jit_inline
def _insert_row(sums: FloatArray, row: int, nearest: IndexArray, position: int) -> None:
    """Insert `row` into `nearest[:position]`, sorted by sum and then by index. It may fall off the end."""
    value = load_scalar(sums, row)
    while position and (value, row) < (load_scalar(sums, nearest[position - 1]), nearest[position - 1]):
        if position < len(nearest):
            nearest[position] = nearest[position - 1]
        position -= 1
    if position < len(nearest):
        nearest[position] = row


@jit_cached
def _fill_neighbors(
    start: int,
    stop: int,
    changes: QueryChanges,
    columns: FloatArray,
    initial_sums: FloatArray,
    is_squared: bool,
    nearest_sums: FloatArray,
    nearest_rows: IndexArray,
) -> None:
    """Fill rows `start` to `stop` of `nearest_sums` and `nearest_rows`: (n_queries, k)."""
    k = nearest_rows.shape[1]
    query = np.empty(len(columns))
    sums = initial_sums.copy()
    nearest = np.arange(k)
    last_ranked = np.empty(len(sums), np.intp)  # the last query for which each row was inserted
    last_ranked[:] = -1
    apply_changes(changes, 0, start, query)
    displacement = np.inf
    for index in range(start, stop):
        displacement = _advance_sums(changes, index, query, columns, is_squared, sums, displacement)
        for rank in range(k):  # the previous neighbors are nearly sorted
            last_ranked[nearest[rank]] = index
            _insert_row(sums, nearest[rank], nearest, rank)
        bound = sums[nearest[k - 1]]
        for first_row in range(0, len(sums), _BLOCK_SIZE):
            candidates = mask_less_equal(load_wide(sums, first_row), bound)
            while candidates:
                row = first_row + count_trailing_zeros(candidates)
                candidates &= candidates - 1
                if load_scalar(last_ranked, row) != index:
                    _insert_row(sums, row, nearest, k)
                    bound = sums[nearest[k - 1]]
        for rank in range(k):
            nearest_rows[index, rank] = nearest[rank]
            nearest_sums[index, rank] = load_scalar(sums, nearest[rank])


@jit_cached
def _fill_kernel_sums(
    start: int,
    stop: int,
    changes: QueryChanges,
    columns: FloatArray,
    initial_sums: FloatArray,
    is_squared: bool,
    coefficients: FloatArray,
    totals: FloatArray,
) -> None:
    """Fill rows `start` to `stop` of `totals`. `coefficients` is padded like `columns`."""
    query = np.empty(len(columns))
    sums = initial_sums.copy()
    similarities = np.empty(len(sums))
    apply_changes(changes, 0, start, query)
    displacement = np.inf
    for index in range(start, stop):
        displacement = _advance_sums(changes, index, query, columns, is_squared, sums, displacement)
        for row in range(0, len(sums), _BLOCK_SIZE):
            store(similarities, row, exp2_negative(load_wide(sums, row) * _LOG2_E))
        for output in range(len(coefficients)):
            products = broadcast_wide(sums, 0.0)
            for row in range(0, len(sums), _BLOCK_SIZE):
                weights = load_wide(coefficients, output * len(sums) + row)
                products = fma(load_wide(similarities, row), weights, products)
            totals[index, output] = reduce_sum(products)


class PaddedColumns(NamedTuple):
    """Rows in feature-major order, padded to whole blocks."""

    columns: FloatArray  # (n_features, padded n_rows)
    initial_sums: FloatArray  # (padded n_rows,): 0, and infinite in the padding

    @classmethod
    def from_rows(cls, rows: FloatArray) -> PaddedColumns:
        padding = -len(rows) % _BLOCK_SIZE
        return cls(transpose_matrix(rows, padding), np.append(np.zeros(len(rows)), np.full(padding, np.inf)))


def find_incremental_neighbors(
    changes: QueryChanges, rows: FloatArray | PaddedColumns, k: int, *, is_squared: bool
) -> tuple[FloatArray, IndexArray]:
    """Return the Euclidean or Manhattan distances and the indices of the `k` nearest `rows` to each query."""
    padded = rows if isinstance(rows, PaddedColumns) else PaddedColumns.from_rows(rows)
    row_count = int(np.count_nonzero(padded.initial_sums == 0))
    if not 0 < k <= row_count:
        raise ValueError(f"Cannot find {k} neighbors among {row_count} rows.")
    sums = np.empty((changes.query_count, k))
    neighbors = np.zeros(sums.shape, np.intp)
    arguments = changes, *padded, is_squared, sums, neighbors
    run_parallel_slices(_fill_neighbors, len(sums), _OPERATIONS_PER_UPDATE * row_count, *arguments)
    return np.sqrt(sums) if is_squared else sums, neighbors


def compute_incremental_kernel_sums(
    changes: QueryChanges, rows: FloatArray, coefficients: FloatArray, *, is_squared: bool
) -> FloatArray:
    """Return `K @ coefficients.T`, where K is exp(-squared Euclidean distance) or exp(-Manhattan distance).

    rows : (n_rows, n_features); coefficients : (n_outputs, n_rows)
    """
    totals = np.zeros((changes.query_count, len(coefficients)))
    padded = as_readonly(np.pad(coefficients, [(0, 0), (0, -len(rows) % _BLOCK_SIZE)]))
    arguments = changes, *PaddedColumns.from_rows(rows), is_squared, padded, totals
    run_parallel_slices(_fill_kernel_sums, len(totals), _OPERATIONS_PER_UPDATE * len(rows), *arguments)
    return totals


@dataclass(frozen=True)
class IncrementalIndex(NeighborIndex):
    """A `NeighborIndex` that searches with `find_incremental_neighbors`."""

    @classmethod
    def from_index(cls, index: NeighborIndex) -> NeighborIndex:
        """Return the incremental form of `index`, or `index` if its metric is no sum over the features."""
        metric = index.metric
        is_sum = metric.term_type in (TERM_ABSOLUTE_DIFFERENCE, TERM_SQUARED_DIFFERENCE)
        is_embedded = metric.name in ("mahalanobis", "cosine")
        return cls(metric, index.rows) if is_sum and not is_embedded else index

    @cached_property
    def _columns(self) -> PaddedColumns:
        return PaddedColumns.from_rows(self.rows)

    def _search_embedded(self, embedded: FloatArray, k: int) -> tuple[FloatArray, IndexArray]:
        is_squared = self.metric.term_type == TERM_SQUARED_DIFFERENCE
        changes = QueryChanges.from_queries(embedded)
        return find_incremental_neighbors(changes, self._columns, k, is_squared=is_squared)
