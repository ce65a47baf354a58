"""The Python interface to the compiled loops.

`compute_pairwise`, `sum_kernel` and `find_neighbors` take plain arrays, and hide the tile layout and the
choice of search algorithm. A caller that reuses the same rows passes `prepare_rows(rows)` or
`SearchIndex(rows)` instead of the array. The other Python-level operations of `_core` are re-exported here.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from inlier._core import log_sums, nca, pairwise
from inlier._core.brute_force import BatchedBruteForceIndex, build_batched_index
from inlier._core.candidate_buffer import compute_indexed_distances
from inlier._core.columns import (
    FLOAT32_EPSILON,
    as_float64,
    compute_column_moments,
    compute_column_ranges,
    compute_max_abs,
    find_unique_rows,
    may_have_duplicate_rows,
    normalize_to_unit_length,
    restore_constants,
    take_columns,
    take_rows,
    transpose_matrix,
)
from inlier._core.hyperbolic import apply_asinh, apply_sinh
from inlier._core.kd_tree import MAX_TREE_NEIGHBORS, TiledKDTree, build_tree, query_tree
from inlier._core.linkage import compute_ward_linkage
from inlier._core.pairwise import (
    TRANSFORM_EXP2_NEGATIVE,
    TRANSFORM_IDENTITY,
    TRANSFORM_POLYNOMIAL,
    TRANSFORM_SQRT,
    PairwiseFormula,
    center_and_scale_rows,
    compute_product_form_sums,
    compute_symmetric_sums,
)
from inlier._core.partition import estimate_median_row, order_by_locality
from inlier._core.quantization import QuantizedRows, Quantizer, fit_quantizer, quantize_rows
from inlier._core.quantized_search import QUERY_GROUP_SIZE, query_quantized_rows
from inlier._core.reconstruction import compute_reconstruction_weights
from inlier._core.search_costs import (
    SearchCosts,
    can_scan,
    estimate_projection_break_even,
    estimate_scan_overhead,
    estimate_search_costs,
    select_projection,
)
from inlier._core.smo import compute_kkt_violations, fill_to_upper_bounds, optimize_block
from inlier._core.tiles import (
    TERM_ABSOLUTE_DIFFERENCE,
    TERM_NAN_SQUARED_DIFFERENCE,
    TERM_OBSERVED_SQUARED_DIFFERENCE,
    TERM_PRODUCT,
    TERM_SQUARED_DIFFERENCE,
    TILE_SIZE,
    allocate_aligned,
    count_tiles,
)
from inlier._core.voting import (
    VoteTable,
    build_vote_table,
    compute_class_residuals,
    compute_neighbor_multiplicities,
    compute_vote_fractions,
    sum_leaf_values,
)
from inlier._utils.linalg import limit_blas_threads
from inlier._utils.typing import Array, FloatArray, IndexArray

__all__ = [
    "FLOAT32_EPSILON",
    "TERM_ABSOLUTE_DIFFERENCE",
    "TERM_NAN_SQUARED_DIFFERENCE",
    "TERM_PRODUCT",
    "TERM_SQUARED_DIFFERENCE",
    "TILE_SIZE",
    "TRANSFORM_EXP2_NEGATIVE",
    "TRANSFORM_IDENTITY",
    "TRANSFORM_POLYNOMIAL",
    "TRANSFORM_SQRT",
    "BatchedBruteForceIndex",
    "PairwiseFormula",
    "PreparedRows",
    "SearchIndex",
    "VoteTable",
    "allocate_aligned",
    "apply_asinh",
    "apply_sinh",
    "as_float64",
    "build_batched_index",
    "build_vote_table",
    "center_and_scale_rows",
    "compute_class_residuals",
    "compute_column_moments",
    "compute_column_ranges",
    "compute_distances",
    "compute_indexed_distances",
    "compute_kkt_violations",
    "compute_log_kernel_sums",
    "compute_log_sums_from_distances",
    "compute_max_abs",
    "compute_nca_loss",
    "compute_neighbor_multiplicities",
    "compute_pairwise",
    "compute_product_form_sums",
    "compute_reconstruction_weights",
    "compute_symmetric_sums",
    "compute_vote_fractions",
    "compute_ward_linkage",
    "estimate_median_row",
    "fill_to_upper_bounds",
    "find_neighbors",
    "find_neighbors_by_metric",
    "find_unique_rows",
    "get_padded_length",
    "may_have_duplicate_rows",
    "normalize_to_unit_length",
    "optimize_block",
    "order_by_locality",
    "prepare_rows",
    "restore_constants",
    "sum_kernel",
    "sum_leaf_values",
    "take_columns",
    "take_rows",
    "transpose_matrix",
]

# Within both limits, exhaustive search is faster than building the tree.
_MAX_EXHAUSTIVE_ROWS = 256
_MAX_EXHAUSTIVE_OPERATIONS = 150_000
# An index's first searches are exhaustive up to this total, so that a small fit does not compile the tree.
_INITIAL_EXHAUSTIVE_OPERATIONS = 400_000
_PAIR_BATCH_SIZE = 2_000_000


@dataclass
class PreparedRows:
    """The result of `prepare_rows`: a reusable right operand of `compute_pairwise` and `sum_kernel`."""

    tiles: Array
    n_rows: int
    weights: FloatArray | None
    center: FloatArray | None
    scale: float

    @property
    def dtype(self) -> np.dtype:
        return self.tiles.dtype

    @cached_property
    def _padded_weights(self) -> Array:
        assert self.weights is not None
        return pairwise.pad_weights(self.weights, self.tiles)

    @cached_property
    def _log_weight_offsets(self) -> FloatArray:
        assert self.weights is not None
        return log_sums.compute_log_weight_offsets(self.weights)


def _transform_rows(rows: Array, center: FloatArray | None, scale: float) -> Array:
    """Return `(rows - center) * scale`, or `rows` if `center` is None, as a writable C-contiguous array."""
    if center is not None:
        return center_and_scale_rows(rows, center, scale, np.float64)
    return rows if rows.flags.carray else np.array(rows, order="C")


def prepare_rows(
    rows: Array,
    indices: IndexArray | None = None,
    *,
    weights: FloatArray | None = None,
    center: FloatArray | None = None,
    scale: float = 1.0,
) -> PreparedRows:
    """Pack `rows[indices]` (default: all rows) for reuse. Kernel sums need `weights`, one per packed row.

    With `center`, the rows and all later queries are mapped to `(x - center) * scale` in float64. Without it
    they are used unchanged, and must have the same dtype. `PairwiseFormula.scale` is not applied again.
    """
    indices = np.arange(len(rows)) if indices is None else indices
    tiles = pairwise.pack_tiles(_transform_rows(rows, center, scale), indices)
    return PreparedRows(tiles, len(indices), weights, center, scale)


def get_padded_length(length: int) -> int:
    """Return the column count of a padded matrix with `length` valid columns."""
    return count_tiles(length) * TILE_SIZE


def compute_pairwise(
    formula: PairwiseFormula,
    queries: Array,
    rows: Array | PreparedRows,
    *,
    query_indices: IndexArray | None = None,
    padded: bool = False,
) -> Array:
    """Evaluate `formula` for every pair of `queries[query_indices]` (default: all queries) and `rows`.

    queries : (n_queries, n_features); rows : (n_rows, n_features). Returns (n_queries, n_rows), in float64
    for plain `rows`. With `padded`, the result is C-contiguous with `get_padded_length(n_rows)` columns, and
    the extra columns repeat the last one.
    """
    if not isinstance(rows, PreparedRows):
        rows = prepare_rows(rows, center=np.zeros(rows.shape[1]), scale=formula.scale)
    queries = _transform_rows(queries, rows.center, rows.scale)
    matrix = pairwise.compute_padded_matrix(formula, queries, rows.tiles, query_indices)
    return matrix if padded else matrix[:, : rows.n_rows]


def sum_kernel(
    formula: PairwiseFormula,
    queries: Array,
    rows: Array | PreparedRows,
    weights: FloatArray | None = None,
    *,
    query_indices: IndexArray | None = None,
) -> FloatArray:
    """Return `compute_pairwise(formula, queries, rows) @ weights` without storing the matrix.

    weights : (n_rows,), by default those given to `prepare_rows`. Returns (n_queries,) in float64.
    """
    if not isinstance(rows, PreparedRows):
        rows = prepare_rows(rows, center=np.zeros(rows.shape[1]), scale=formula.scale)
    padded_weights = rows._padded_weights if weights is None else pairwise.pad_weights(weights, rows.tiles)
    queries = _transform_rows(queries, rows.center, rows.scale)
    return pairwise.compute_weighted_sums(formula, queries, rows.tiles, padded_weights, query_indices)


def compute_log_kernel_sums(
    queries: FloatArray, rows: PreparedRows, gamma: float, self_indices: IndexArray | None = None
) -> FloatArray:
    """Return `log(sum(weights * exp(-gamma * squared_distances)))` per query, without underflow.

    self_indices : (n_queries,) row to exclude from each sum, or -1
    """
    queries = _transform_rows(queries, rows.center, rows.scale)
    return log_sums.compute_log_kernel_sums(
        queries, rows.tiles, gamma, rows._log_weight_offsets, self_indices
    )


def compute_log_sums_from_distances(
    squared_distances: FloatArray, rows: PreparedRows, gamma: float
) -> FloatArray:
    """Like `compute_log_kernel_sums`, from a matrix computed by `compute_pairwise(..., padded=True)`."""
    return log_sums.compute_log_sums_from_distances(squared_distances, gamma, rows._log_weight_offsets)


def compute_nca_loss(
    references: Array,
    class_codes: IndexArray,
    reference_weights: FloatArray,
    anchor_indices: IndexArray,
    anchor_weights: FloatArray,
    smoothing: float,
) -> tuple[float, FloatArray]:
    """Return the NCA loss and its gradient by log feature weight; see `nca.compute_nca_loss`."""
    tiles = prepare_rows(references).tiles
    return nca.compute_nca_loss(
        references, tiles, class_codes, reference_weights, anchor_indices, anchor_weights, smoothing
    )


def compute_distances(term_type: int, queries: FloatArray, rows: FloatArray) -> FloatArray:
    """Return the (n_queries, n_rows) Euclidean, Manhattan or NaN-Euclidean distance matrix."""
    transform_type = TRANSFORM_IDENTITY if term_type == TERM_ABSOLUTE_DIFFERENCE else TRANSFORM_SQRT
    return compute_pairwise(PairwiseFormula(term_type, transform_type), queries, rows)


class SearchIndex:
    """Exact neighbor search in `rows`, which must not be mutated. Search structures are built lazily.

    The result does not depend on the algorithm: exhaustive search, k-d tree or quantized scan.
    """

    def __init__(self, rows: FloatArray, term_type: int = TERM_SQUARED_DIFFERENCE) -> None:
        self.rows = rows
        self.term_type = term_type
        is_nan_euclidean = term_type == TERM_NAN_SQUARED_DIFFERENCE
        self._complete_term_type = TERM_SQUARED_DIFFERENCE if is_nan_euclidean else term_type
        self._quantized: tuple[Quantizer, QuantizedRows] | None = None
        self._operation_count = 0
        self._scanned_query_count = 0
        self._may_project = term_type != TERM_ABSOLUTE_DIFFERENCE

    @cached_property
    def _tree(self) -> TiledKDTree:
        return build_tree(self.rows)

    @cached_property
    def _costs(self) -> SearchCosts:
        return estimate_search_costs(self.rows, self._complete_term_type)

    @cached_property
    def _is_complete(self) -> bool:
        return not math.isnan(compute_max_abs(self.rows))

    def find_neighbors(self, queries: FloatArray, k: int) -> tuple[FloatArray, IndexArray]:
        """Return (n_queries, k) distances and row indices, sorted by distance and then by index."""
        term_type = self.term_type
        if term_type == TERM_NAN_SQUARED_DIFFERENCE and self._is_complete:
            has_missing = math.isnan(compute_max_abs(queries))
            term_type = TERM_OBSERVED_SQUARED_DIFFERENCE if has_missing else TERM_SQUARED_DIFFERENCE
        n_rows, n_features = self.rows.shape
        operation_count = len(queries) * n_rows * (n_features + 30)
        self._operation_count += operation_count
        if 0 < k <= n_rows <= _MAX_EXHAUSTIVE_ROWS and (
            operation_count <= _MAX_EXHAUSTIVE_OPERATIONS
            or self._operation_count <= _INITIAL_EXHAUSTIVE_OPERATIONS
        ):
            all_indices = np.arange(n_rows)[None].repeat(len(queries), axis=0)
            distances = compute_indexed_distances(term_type, queries, self.rows, all_indices)
            neighbors = distances.argsort(kind="stable")[:, :k].copy()
            return distances[np.arange(len(distances))[:, None], neighbors], neighbors
        if k > MAX_TREE_NEIGHBORS:
            return find_neighbors_by_metric(queries, self.rows, k, partial(compute_distances, self.term_type))
        if term_type == self._complete_term_type and self._should_scan(k):
            return self._scan_rows(queries, k)
        return query_tree(self._tree, queries, term_type, k)

    def _should_scan(self, k: int) -> bool:
        if k <= 0 or not can_scan(self.rows):
            return False
        overhead = estimate_scan_overhead(self.rows, k)
        return overhead < self.rows.shape[1] and self._costs.scan_cost + overhead < self._costs.tree_cost

    def _scan_rows(self, queries: FloatArray, k: int) -> tuple[FloatArray, IndexArray]:
        """Run the quantized scan. It switches to a projection once the queries so far would have repaid one.

        Concurrent callers may quantize the rows twice, and each result is valid.
        """
        self._scanned_query_count += max(len(queries), QUERY_GROUP_SIZE)
        if self._may_project and self._scanned_query_count > estimate_projection_break_even(self.rows):
            self._may_project = False
            with limit_blas_threads():
                if (axes := select_projection(self.rows, queries, k)) is not None:
                    self._quantized = self._quantize_rows(axes)
        if self._quantized is None:
            self._quantized = self._quantize_rows(None)
        quantizer, quantized = self._quantized
        with nullcontext() if quantizer.axes is None else limit_blas_threads():
            return query_quantized_rows(quantizer, quantized, queries, k)

    def _quantize_rows(self, axes: Array | None) -> tuple[Quantizer, QuantizedRows]:
        quantizer = fit_quantizer(self.rows, self._complete_term_type, axes)
        return quantizer, quantize_rows(quantizer, self.rows)


def find_neighbors(
    queries: FloatArray, rows: FloatArray, k: int, term_type: int = TERM_SQUARED_DIFFERENCE
) -> tuple[FloatArray, IndexArray]:
    """Search `rows` once; see `SearchIndex.find_neighbors`. The default metric is Euclidean."""
    return SearchIndex(rows, term_type).find_neighbors(queries, k)


def find_neighbors_by_metric(
    queries: FloatArray, rows: FloatArray, k: int, metric: Callable[[FloatArray, FloatArray], FloatArray]
) -> tuple[FloatArray, IndexArray]:
    """Like `find_neighbors`, by batched exhaustive search. `metric(queries, rows)` is a distance matrix."""
    distances = np.empty((len(queries), k))
    neighbors = np.empty((len(queries), k), np.intp)
    batch_size = max(16, _PAIR_BATCH_SIZE // len(rows))
    for start in range(0, len(queries), batch_size):
        for query, row_distances in enumerate(metric(queries[start : start + batch_size], rows), start):
            candidates = np.flatnonzero(row_distances <= np.partition(row_distances, k - 1)[k - 1])
            neighbors[query] = candidates[row_distances[candidates].argsort(kind="stable")[:k]]
            distances[query] = row_distances[neighbors[query]]
    return distances, neighbors
