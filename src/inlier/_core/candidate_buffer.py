"""Per-query candidate buffers: screening in float32 and exact reranking in float64.

Each query keeps its k smallest float32 sums in sorted order. Its bound is the k-th sum plus the worst-case
rounding error. Every row within the bound is buffered, so the buffer contains the true k nearest neighbors.
Exact distances are computed only for the candidates within the final bound.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from inlier._core.compiler import as_intp, as_readonly, jit_cached, jit_inline
from inlier._core.simd import (
    REGISTER_BITS,
    WIDE_FLOAT64_LANES,
    broadcast,
    broadcast_wide,
    count_trailing_zeros,
    fma,
    get_lane_count,
    load,
    load_partial,
    load_scalar,
    load_wide,
    mask_less_equal,
    maximum,
    minimum,
    popcount,
    prefetch,
    reduce_min,
    reduce_sum,
    select_less,
    shift_lanes,
    store,
    store_scalar,
)
from inlier._core.tiles import (
    TERM_ABSOLUTE_DIFFERENCE,
    TERM_NAN_SQUARED_DIFFERENCE,
    TERM_SQUARED_DIFFERENCE,
    TILE_SIZE,
    allocate_aligned,
)
from inlier._utils.parallel import run_parallel_slices
from inlier._utils.typing import Array, FloatArray, IndexArray

FLOAT32_UNIT_ROUNDOFF = 2.0**-24
# Above this, float32 bounds are unreliable, and all rows are reranked.
MAX_RELIABLE_FLOAT32 = 1e25
_FLOAT32_LANES = REGISTER_BITS // 32


class CandidateBuffers(NamedTuple):
    k: int
    term_type: int
    relative_error_factor: float  # relative error of a float32 distance
    absolute_errors: FloatArray  # (n_queries,)
    bounds: Array
    smallest_sums: Array  # (n_queries, k padded to a multiple of the lane count)
    candidate_counts: IndexArray
    candidate_sums: Array  # (n_queries, capacity)
    candidate_lanes: Array  # positions in `TiledKDTree.row_indices`
    tile_sums: Array  # four queries' sums for one tile
    exact_distances: FloatArray  # scratch for `rerank_candidates`
    exact_row_indices: IndexArray
    ranks: IndexArray


def allocate_candidate_buffers(n_queries: int, n_features: int, term_type: int, k: int) -> CandidateBuffers:
    capacity = 2 * (k + TILE_SIZE)
    return CandidateBuffers(
        k,
        term_type,
        1 + 2.1 * FLOAT32_UNIT_ROUNDOFF * (n_features + 8),
        np.empty(n_queries),
        np.empty(n_queries, np.float32),
        allocate_top_k_buffer(n_queries, k),
        np.empty(n_queries, np.intp),
        np.empty((n_queries, capacity), np.float32),
        np.empty((n_queries, capacity), np.uint32),
        np.empty(4 * TILE_SIZE, np.float32),
        np.empty(capacity + TILE_SIZE),
        np.empty(capacity, np.intp),
        np.empty(capacity, np.intp),
    )


@jit_inline
def _sum_differences(term_type: int, queries: FloatArray, query: int, rows: FloatArray, row: int) -> Any:
    """Return the sum of the terms, and the number of features that are missing in either operand."""
    n_features = rows.shape[1]
    query_offset = query * n_features
    row_offset = row * n_features
    totals = broadcast_wide(rows, 0), broadcast_wide(rows, 0)
    tail = (n_features - 1) & -WIDE_FLOAT64_LANES
    for index in range(0, tail, WIDE_FLOAT64_LANES):
        differences = load_wide(queries, query_offset + index) - load_wide(rows, row_offset + index)
        totals = _add_differences(term_type, differences, totals)
    differences = load_partial(queries, query_offset + tail, n_features - tail) - load_partial(
        rows, row_offset + tail, n_features - tail
    )
    sums, missing_counts = _add_differences(term_type, differences, totals)
    return reduce_sum(sums), reduce_sum(missing_counts)


@jit_inline
def _add_differences(term_type: int, differences: Any, totals: Any) -> Any:
    sums, missing_counts = totals
    if term_type == TERM_ABSOLUTE_DIFFERENCE:
        return sums + abs(differences), missing_counts
    if term_type == TERM_NAN_SQUARED_DIFFERENCE:  # NaN compares as false
        missing_counts = select_less(-1, abs(differences), missing_counts, missing_counts + 1)
        differences = select_less(-1, abs(differences), differences, 0)
    return fma(differences, differences, sums), missing_counts


@jit_inline
def compute_exact_distance(
    term_type: int, queries: FloatArray, query: int, rows: FloatArray, row: int
) -> float:
    """Return the float64 distance between `queries[query]` and `rows[row]`."""
    # A constant term type in each call specializes the inner loop, which removes its branches.
    if term_type == TERM_ABSOLUTE_DIFFERENCE:
        return float(_sum_differences(as_intp(TERM_ABSOLUTE_DIFFERENCE), queries, query, rows, row)[0])
    if term_type == TERM_SQUARED_DIFFERENCE:
        return math.sqrt(_sum_differences(as_intp(TERM_SQUARED_DIFFERENCE), queries, query, rows, row)[0])
    total, missing_count = _sum_differences(as_intp(TERM_NAN_SQUARED_DIFFERENCE), queries, query, rows, row)
    if missing_count:
        observed_count = rows.shape[1] - missing_count
        total = total * rows.shape[1] / observed_count if observed_count else np.inf
    return math.sqrt(total)


@jit_inline
def count_smaller_values(values: FloatArray, count: int, value: float) -> int:
    """Return the number of `values[:count]` below `value`. A wide vector of inf must follow them."""
    smaller_count = 0
    for offset in range(0, count, WIDE_FLOAT64_LANES):
        smaller_count += WIDE_FLOAT64_LANES - popcount(
            mask_less_equal(broadcast_wide(values, value), load_wide(values, offset))
        )
    return smaller_count


def allocate_top_k_buffer(n_queries: int, k: int) -> Array:
    """Allocate float32 storage for each query's k smallest values, padded to a multiple of the lane count."""
    return allocate_aligned((n_queries, -(-k // _FLOAT32_LANES) * _FLOAT32_LANES), np.float32)


@jit_inline
def insert_sorted(buffer: Array, row: int, value: float | np.float32) -> None:
    """Insert `value` into the ascending `buffer[row]` without branching, and drop its last value."""
    previous = broadcast(buffer, -np.inf)
    for index in range(row * buffer.shape[1], (row + 1) * buffer.shape[1], get_lane_count(buffer)):
        current = load(buffer, index)
        store(buffer, index, minimum(maximum(shift_lanes(previous, current), value), current))
        previous = current


@jit_inline
def add_candidates(
    buffers: CandidateBuffers, slot: int, candidate_mask: int, sums_offset: int, first_lane: int
) -> None:
    """Append the `tile_sums` selected by `candidate_mask` to the candidates, and tighten the bound."""
    smallest_sums = buffers.smallest_sums
    stride = buffers.smallest_sums.shape[1]
    candidate_count = buffers.candidate_counts[slot]
    while candidate_mask:
        lane = count_trailing_zeros(candidate_mask)
        candidate_mask &= candidate_mask - 1
        value = load_scalar(buffers.tile_sums, sums_offset + lane)
        buffers.candidate_sums[np.uintp(slot), np.uintp(candidate_count)] = value
        buffers.candidate_lanes[np.uintp(slot), np.uintp(candidate_count)] = first_lane + lane
        candidate_count += 1
        insert_sorted(smallest_sums, slot, value)
    buffers.candidate_counts[slot] = candidate_count
    buffers.bounds[slot] = min(
        buffers.bounds[slot],
        _compute_bound(buffers, slot, load_scalar(smallest_sums, slot * stride + buffers.k - 1)),
    )


@jit_inline
def _compute_bound(buffers: CandidateBuffers, slot: int, kth_sum: float) -> float:
    """Return the largest float32 sum of a true neighbor, given that k rows have sums up to `kth_sum`."""
    max_distance = (
        (kth_sum if buffers.term_type == TERM_ABSOLUTE_DIFFERENCE else math.sqrt(kth_sum))
        + buffers.absolute_errors[slot]
    ) * buffers.relative_error_factor
    bound = max_distance if buffers.term_type == TERM_ABSOLUTE_DIFFERENCE else max_distance * max_distance
    return bound if bound < MAX_RELIABLE_FLOAT32 else np.inf


@jit_inline
def compute_candidate_mask(buffers: CandidateBuffers, slot: int, sums: Any, valid_mask: int) -> int:
    """Return the bits of `valid_mask` whose lanes may be neighbors."""
    candidate_mask = valid_mask & mask_less_equal(sums, load_scalar(buffers.bounds, slot))
    if (
        candidate_mask and popcount(candidate_mask) > buffers.k + 8
    ):  # bisecting for the k-th is faster than inserting all
        low = reduce_min(sums)
        high = min(-reduce_min(0 - sums), load_scalar(buffers.bounds, slot))
        for _ in range(7):
            middle = low + (high - low) * np.float32(0.35)
            covers_k = popcount(candidate_mask & mask_less_equal(sums, middle)) >= buffers.k
            low = low if covers_k else middle
            high = middle if covers_k else high
        if popcount(candidate_mask & mask_less_equal(sums, high)) >= buffers.k:
            buffers.bounds[slot] = min(buffers.bounds[slot], _compute_bound(buffers, slot, high))
            candidate_mask &= mask_less_equal(sums, load_scalar(buffers.bounds, slot))
    return int(candidate_mask)


@jit_inline
def prune_candidates(buffers: CandidateBuffers, slot: int) -> None:
    """Remove the candidates whose sum exceeds the current bound."""
    kept_count = 0
    bound = buffers.bounds[slot]
    capacity = buffers.candidate_sums.shape[1]
    for index in range(slot * capacity, slot * capacity + buffers.candidate_counts[slot]):
        value = load_scalar(buffers.candidate_sums, index)
        lane = load_scalar(buffers.candidate_lanes, index)
        buffers.candidate_sums[np.uintp(slot), np.uintp(kept_count)] = value
        buffers.candidate_lanes[np.uintp(slot), np.uintp(kept_count)] = lane
        kept_count += value <= bound
    buffers.candidate_counts[slot] = kept_count


@jit_inline
def is_buffer_full(buffers: CandidateBuffers, slot: int) -> bool:
    return bool(buffers.candidate_counts[slot] + TILE_SIZE > buffers.candidate_sums.shape[1])


@jit_inline
def rerank_candidates(
    buffers: CandidateBuffers,
    slot: int,
    queries: FloatArray,
    query: int,
    rows: FloatArray,
    order: IndexArray,
    out: Any,
) -> None:
    """Write the exact k nearest candidates to `out` (ties by row index), and discard the others."""
    distances, neighbors = out
    candidate_count = buffers.candidate_counts[slot]
    exact_distances = buffers.exact_distances
    row_indices = buffers.exact_row_indices
    first = slot * buffers.candidate_sums.shape[1]
    for index in range(candidate_count):
        row = load_scalar(order, load_scalar(buffers.candidate_lanes, first + index))
        prefetch(rows, row * rows.shape[1])
        row_indices[index] = row
    for index in range(candidate_count):
        exact_distances[index] = compute_exact_distance(
            buffers.term_type, queries, query, rows, row_indices[index]
        )
    store(exact_distances, candidate_count, broadcast_wide(exact_distances, np.inf))
    # Rank sort: an entry's rank is the number of entries that precede it. Ties lower the sum of the ranks.
    ranks = buffers.ranks
    rank_sum = 0
    for index in range(candidate_count):
        ranks[index] = count_smaller_values(exact_distances, candidate_count, exact_distances[index])
        rank_sum += ranks[index]
    for index in range(candidate_count if 2 * rank_sum < candidate_count * (candidate_count - 1) else 0):
        distance = exact_distances[index]
        row = row_indices[index]
        tie_rank = 0
        for other in range(candidate_count if ranks[index] < buffers.k else 0):
            tie_rank += (exact_distances[other] == distance) & (row_indices[other] < row)
        ranks[index] += tie_rank
    kept_count = 0
    for index in range(candidate_count):
        if ranks[index] < buffers.k:
            store_scalar(distances, query * buffers.k + ranks[index], exact_distances[index])
            store_scalar(neighbors, query * buffers.k + ranks[index], row_indices[index])
            target = first + kept_count
            store_scalar(buffers.candidate_sums, target, load_scalar(buffers.candidate_sums, first + index))
            store_scalar(buffers.candidate_lanes, target, load_scalar(buffers.candidate_lanes, first + index))
            kept_count += 1
    buffers.candidate_counts[slot] = kept_count


@jit_cached
def _fill_indexed_distances(
    start: int,
    stop: int,
    term_type: int,
    queries: FloatArray,
    rows: FloatArray,
    indices: IndexArray,
    out: FloatArray,
) -> None:
    for query in range(start, stop):
        for index in range(indices.shape[1]):
            out[query, index] = compute_exact_distance(term_type, queries, query, rows, indices[query, index])


def check_neighbor_indices(queries: FloatArray, rows: FloatArray, indices: IndexArray) -> IndexArray:
    """Validate neighbor indices of shape (n_queries, k), and return them as a read-only intp array."""
    indices = as_readonly(indices, np.intp)
    if (
        queries.ndim != 2
        or queries.shape[1:] != rows.shape[1:]
        or indices.ndim != 2
        or len(indices) != len(queries)
    ):
        raise ValueError(
            f"Queries {queries.shape}, rows {rows.shape} and indices {indices.shape} do not fit: "
            "expected (n_queries, n_features), (n_rows, n_features) and (n_queries, k)."
        )
    if indices.size and indices.view(np.uintp).max() >= len(rows):
        raise IndexError(f"Expected row indices in [0, {len(rows)}), got {indices.min()} to {indices.max()}.")
    return indices


def compute_indexed_distances(
    term_type: int, queries: FloatArray, rows: FloatArray, indices: IndexArray
) -> FloatArray:
    """Return the exact distances from `queries[i]` to `rows[indices[i]]`, with the shape of `indices`."""
    indices = check_neighbor_indices(queries, rows, indices)
    out = np.empty(indices.shape)
    cost = indices.shape[1] * (15 * rows.shape[1] + 150)
    run_parallel_slices(
        _fill_indexed_distances,
        len(queries),
        cost,
        term_type,
        as_readonly(queries),
        as_readonly(rows),
        indices,
        out,
    )
    return out
