"""Exact nearest-neighbor search in high dimensions, by a scan of quantized rows in three precisions.

1. Sums of bytes give a lower bound on each distance (see `quantization`). A row is a candidate if that bound
   is within the query's limit, which is the k-th smallest upper bound so far.
2. The int16 rows give tight lower and upper bounds for the candidates that are undecided.
3. The remaining candidates, little more than k, are ranked in float64.

Quantization errors mostly cancel, so an optimistic scan takes each upper bound to be just above the estimate
from the bytes, and defers step 2 until the limit is final. Its result is accepted if the exact k-th distance
is within that limit. Other queries get a rigorous scan, which takes its upper bounds from step 2 for every
candidate. So do all queries of a projection, whose estimates are coarse.

Rows and queries are in leaf order (see `partition`), and a batch starts at the leaves nearest to it, so its
limits are tight for most of the scan.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from inlier._core.candidate_buffer import allocate_top_k_buffer, compute_exact_distance, insert_sorted
from inlier._core.compiler import as_intp, as_readonly, jit_cached, jit_inline
from inlier._core.packed_bytes import add_minima, add_products, widen_sums
from inlier._core.partition import find_leaves
from inlier._core.quantization import (
    BLOCK_SIZE,
    CHUNK_WORDS,
    LEAF_SIZE,
    MIN_MAGNITUDE,
    STAT_BASE,
    STAT_ERROR,
    STAT_NORM,
    STAT_SLACK,
    STAT_STEP,
    Int16Rows,
    QuantizedRows,
    Quantizer,
    compute_int16_bounds,
    compute_max_angle,
    compute_relative_error_bound,
    quantize_queries,
)
from inlier._core.simd import (
    broadcast_wide,
    count_trailing_zeros,
    fma,
    load_scalar,
    load_wide,
    mask_less_equal,
    minimum,
    prefetch,
    store,
    store_scalar,
    to_float,
)
from inlier._core.tiles import (
    PREFETCH_DISTANCE,
    TERM_ABSOLUTE_DIFFERENCE,
    TERM_SQUARED_DIFFERENCE,
    allocate_aligned,
    prefetch_row,
)
from inlier._utils.parallel import run_parallel_slices
from inlier._utils.typing import Array, FloatArray, IndexArray

# Queries per micro-kernel: their sums, a block's words and one query word fill the registers.
QUERY_GROUP_SIZE = 6
# About this many queries reuse a block while it is in cache; fewer if their own words would not fit.
_QUERY_BATCH_SIZES = 32 * QUERY_GROUP_SIZE, 64 * QUERY_GROUP_SIZE
_MAX_BATCH_WORDS = 2**15
# Independent errors in d features sum to about 1 / sqrt(2 d) of the worst case; 3 is 4 standard deviations.
_ERROR_BOUND_FACTOR = 3
# `row` is a position in leaf order.
# `lower` and `estimate` exclude the query's BASE. `estimate` is NaN after the int16 refinement.
_CANDIDATE_DTYPE = np.dtype([("lower", np.float32), ("estimate", np.float32), ("row", np.uint32)])
# Columns of the per-query parameters. _LIMIT is the maximal `lower` of a neighbor, and the factors multiply
# the row statistics of the same name.
_LIMIT, _STEP_FACTOR, _NORM_FACTOR, _ERROR_FACTOR = range(4)


class _Screen(NamedTuple):
    """The operands and results of screening one block against a query batch."""

    words: Array  # (n_groups, n_words, 6)
    initial_sums: Array  # (n_groups, n_chunks, 6)
    block_statistics: Array  # (5, BLOCK_SIZE)
    sums: Array  # scratch, (6, BLOCK_SIZE)
    bounds: Array  # (padded n_queries, BLOCK_SIZE)
    hit_groups: IndexArray
    hit_queries: IndexArray


class _ScanState(NamedTuple):
    """Scan state of a query batch."""

    term_type: int
    scale: float
    half_max_angle: float
    error_fraction: float  # fraction of the error bound that an optimistic scan assumes; NaN if rigorous
    queries: FloatArray
    int16_queries: Int16Rows
    statistics: Array
    parameters: Array  # (padded n_queries, 4); NaN in the padding
    upper_bounds: Array  # each query's smallest upper bounds, ascending
    candidate_counts: IndexArray
    candidates: Array  # (n_queries, capacity) of _CANDIDATE_DTYPE
    pending: IndexArray  # scratch: (query, row) of the candidates to refine
    pending_bounds: FloatArray  # scratch: their lower and upper bounds
    distances: FloatArray
    neighbors: IndexArray
    is_verified: Array  # whether the exact k-th distance is within the limit


@jit_inline
def _add_terms(term_type: int, accumulator: Any, row_words: Any, word: int) -> Any:
    if term_type == TERM_ABSOLUTE_DIFFERENCE:
        return add_minima(accumulator, row_words, word)
    return add_products(accumulator, row_words, word)


@jit_inline
def _sum_chunk(term_type: int, blocks: Array, block: int, screen: _Screen, group: int, chunk: int) -> Any:
    """Return the accumulators of a group's six queries over one chunk of a block's words."""
    n_words = blocks.shape[1]
    words = screen.words
    offset = (group * screen.initial_sums.shape[1] + chunk) * QUERY_GROUP_SIZE
    a = broadcast_wide(blocks, load_scalar(screen.initial_sums, offset))
    b = broadcast_wide(blocks, load_scalar(screen.initial_sums, offset + 1))
    c = broadcast_wide(blocks, load_scalar(screen.initial_sums, offset + 2))
    d = broadcast_wide(blocks, load_scalar(screen.initial_sums, offset + 3))
    e = broadcast_wide(blocks, load_scalar(screen.initial_sums, offset + 4))
    f = broadcast_wide(blocks, load_scalar(screen.initial_sums, offset + 5))
    for word in range(chunk * CHUNK_WORDS, min((chunk + 1) * CHUNK_WORDS, n_words)):
        row_words = load_wide(blocks, (block * n_words + word) * BLOCK_SIZE)
        offset = (group * n_words + word) * QUERY_GROUP_SIZE
        a = _add_terms(term_type, a, row_words, load_scalar(words, offset))
        b = _add_terms(term_type, b, row_words, load_scalar(words, offset + 1))
        c = _add_terms(term_type, c, row_words, load_scalar(words, offset + 2))
        d = _add_terms(term_type, d, row_words, load_scalar(words, offset + 3))
        e = _add_terms(term_type, e, row_words, load_scalar(words, offset + 4))
        f = _add_terms(term_type, f, row_words, load_scalar(words, offset + 5))
    return a, b, c, d, e, f


@jit_inline
def _widen_group(accumulators: Any, sums: Array, is_first: bool) -> Any:
    """Return the int32 totals of `accumulators`, plus those of the earlier chunks in `sums`."""
    zero = broadcast_wide(sums, 0)
    return (
        widen_sums(accumulators[0], zero if is_first else load_wide(sums, 0)),
        widen_sums(accumulators[1], zero if is_first else load_wide(sums, BLOCK_SIZE)),
        widen_sums(accumulators[2], zero if is_first else load_wide(sums, 2 * BLOCK_SIZE)),
        widen_sums(accumulators[3], zero if is_first else load_wide(sums, 3 * BLOCK_SIZE)),
        widen_sums(accumulators[4], zero if is_first else load_wide(sums, 4 * BLOCK_SIZE)),
        widen_sums(accumulators[5], zero if is_first else load_wide(sums, 5 * BLOCK_SIZE)),
    )


@jit_inline
def _store_bounds(statistics: Array, parameters: Array, query: int, totals: Any, bounds: Array) -> Any:
    """Write the lower bounds from a block's `statistics` to `bounds[query]`; return them minus the limit."""
    products = to_float(totals) * load_wide(statistics, STAT_STEP * BLOCK_SIZE)
    lower = load_wide(statistics, STAT_BASE * BLOCK_SIZE)
    offset = 4 * query
    lower = fma(
        load_wide(statistics, STAT_NORM * BLOCK_SIZE), load_scalar(parameters, offset + _NORM_FACTOR), lower
    )
    lower = fma(
        load_wide(statistics, STAT_ERROR * BLOCK_SIZE), load_scalar(parameters, offset + _ERROR_FACTOR), lower
    )
    lower = fma(products, load_scalar(parameters, offset + _STEP_FACTOR), lower)
    store(bounds, query * BLOCK_SIZE, lower)
    return lower - load_scalar(parameters, offset + _LIMIT)


@jit_inline
def _screen_groups(term_type: int, blocks: Array, block: int, parameters: Array, screen: _Screen) -> int:
    sums = screen.sums
    statistics = screen.block_statistics
    bounds = screen.bounds
    last_chunk = screen.initial_sums.shape[1] - 1
    hit_count = 0
    for group in range(len(screen.words)):
        chunk = 0
        while True:
            accumulators = _sum_chunk(term_type, blocks, block, screen, group, chunk)
            totals = (
                _widen_group(accumulators, sums, False) if chunk else _widen_group(accumulators, sums, True)
            )
            if chunk == last_chunk:
                break
            store(sums, 0, totals[0])
            store(sums, BLOCK_SIZE, totals[1])
            store(sums, 2 * BLOCK_SIZE, totals[2])
            store(sums, 3 * BLOCK_SIZE, totals[3])
            store(sums, 4 * BLOCK_SIZE, totals[4])
            store(sums, 5 * BLOCK_SIZE, totals[5])
            chunk += 1
        query = group * QUERY_GROUP_SIZE
        margins = broadcast_wide(bounds, np.inf)  # `minimum` skips a NaN in its first operand
        margins = minimum(_store_bounds(statistics, parameters, query, totals[0], bounds), margins)
        margins = minimum(_store_bounds(statistics, parameters, query + 1, totals[1], bounds), margins)
        margins = minimum(_store_bounds(statistics, parameters, query + 2, totals[2], bounds), margins)
        margins = minimum(_store_bounds(statistics, parameters, query + 3, totals[3], bounds), margins)
        margins = minimum(_store_bounds(statistics, parameters, query + 4, totals[4], bounds), margins)
        margins = minimum(_store_bounds(statistics, parameters, query + 5, totals[5], bounds), margins)
        store_scalar(screen.hit_groups, hit_count, group)
        hit_count += mask_less_equal(margins, 0) != 0
    return hit_count


@jit_cached
def _screen_block(term_type: int, blocks: Array, block: int, parameters: Array, screen: _Screen) -> int:
    """Fill `screen.bounds` and `screen.hit_groups`, and return the number of groups that have a candidate."""
    # A constant term type in each call specializes the inner loop, which removes its branches.
    if term_type == TERM_ABSOLUTE_DIFFERENCE:
        return _screen_groups(as_intp(TERM_ABSOLUTE_DIFFERENCE), blocks, block, parameters, screen)
    return _screen_groups(as_intp(TERM_SQUARED_DIFFERENCE), blocks, block, parameters, screen)


@jit_inline
def _find_hit_queries(parameters: Array, screen: _Screen, group_count: int) -> int:
    """Write the queries that have a candidate to `screen.hit_queries`, and return their number."""
    hit_count = 0
    for hit in range(group_count):
        first = load_scalar(screen.hit_groups, hit) * QUERY_GROUP_SIZE
        for query in range(first, first + QUERY_GROUP_SIZE):
            store_scalar(screen.hit_queries, hit_count, query)
            limit = load_scalar(parameters, 4 * query + _LIMIT)
            hit_count += mask_less_equal(load_wide(screen.bounds, query * BLOCK_SIZE), limit) != 0
    return hit_count


@jit_inline
def _convert_to_bound(state: _ScanState, query: int, distance: float) -> float:
    """Convert a scaled distance to the scale of a candidate's `lower`."""
    power = distance if state.term_type == TERM_ABSOLUTE_DIFFERENCE else distance * distance
    return float(power - state.statistics[STAT_BASE, np.uintp(query)])


@jit_inline
def _convert_to_limit(state: _ScanState, query: int, radius: float) -> np.float32:
    """Return the maximal `lower` of a row whose float64 distance, once scaled, is at most `radius`."""
    relative_error = compute_relative_error_bound(state.queries.shape[1])
    return np.float32(_convert_to_bound(state, query, radius * (1 + relative_error) + 3 * MIN_MAGNITUDE))


@jit_inline
def _add_upper_bound(state: _ScanState, query: int, upper: np.float32) -> None:
    """Insert `upper` among the query's upper bounds unless it is NaN, and tighten the limit."""
    slot = np.uintp(query)
    insert_sorted(state.upper_bounds, query, upper)
    kth_upper = state.upper_bounds[slot, np.uintp(state.distances.shape[1] - 1)]
    state.parameters[slot, _LIMIT] = min(state.parameters[slot, _LIMIT], kth_upper)


@jit_inline
def _update_error_factors(state: _ScanState) -> None:
    """Set each query's factors from its current limit. Factors from an earlier limit remain valid."""
    for query in range(len(state.queries)):
        norm = state.statistics[STAT_NORM, query]
        sine = math.sqrt(state.parameters[query, _LIMIT] + norm * norm) / norm
        is_bounded = sine < 1 and state.term_type != TERM_ABSOLUTE_DIFFERENCE
        factor = -2 * ((sine if is_bounded else 1) + state.half_max_angle)
        state.parameters[query, _NORM_FACTOR] = factor * state.statistics[STAT_ERROR, query]
        state.parameters[query, _ERROR_FACTOR] = factor * norm


@jit_inline
def _append_candidate(state: _ScanState, query: int, row: int, lower: float, estimate: float) -> None:
    slot = np.uintp(query)
    entry = state.candidates[slot, np.uintp(state.candidate_counts[slot])]
    entry.lower = lower
    entry.estimate = estimate
    entry.row = row
    state.candidate_counts[slot] += 1


@jit_inline
def _add_candidates(block: int, state: _ScanState, query: int, screen: _Screen, pending_count: int) -> int:
    """Add the block's rows within the query's limit to its candidates, or else to the pending pairs.

    Returns the new `pending_count`.
    """
    slot = np.uintp(query)
    limit = state.parameters[slot, _LIMIT]
    statistics = screen.block_statistics
    mask = mask_less_equal(load_wide(screen.bounds, query * BLOCK_SIZE), limit)
    while mask:
        lane = count_trailing_zeros(mask)
        mask &= mask - 1
        if np.isnan(state.error_fraction):
            _set_pending(state.pending, pending_count, query, block * BLOCK_SIZE + lane)
            pending_count += 1
            continue
        lower = load_scalar(screen.bounds, query * BLOCK_SIZE + lane)
        error = (
            (state.statistics[STAT_SLACK, slot] + load_scalar(statistics, STAT_SLACK * BLOCK_SIZE + lane))
            - state.parameters[slot, _NORM_FACTOR] * load_scalar(statistics, STAT_NORM * BLOCK_SIZE + lane)
            - state.parameters[slot, _ERROR_FACTOR] * load_scalar(statistics, STAT_ERROR * BLOCK_SIZE + lane)
        )
        estimate = lower + error
        _append_candidate(state, query, block * BLOCK_SIZE + lane, np.float64(lower), np.float64(estimate))
        if estimate <= limit:
            _add_upper_bound(state, query, np.float32(estimate + state.error_fraction * error))
    return pending_count


@jit_inline
def _set_pending(pending: IndexArray, position: int, query: int, row: int) -> None:
    store_scalar(pending, 2 * position, query)
    store_scalar(pending, 2 * position + 1, row)


@jit_inline
def _refine_pending(
    rows: Int16Rows, state: _ScanState, pending_count: int, should_prefetch: np.bool_
) -> None:
    """Bound the pending pairs in int16, and make candidates of those within their query's limit."""
    for position in range(-PREFETCH_DISTANCE if should_prefetch else 0, pending_count):
        if should_prefetch and position + PREFETCH_DISTANCE < pending_count:
            row = load_scalar(state.pending, 2 * (position + PREFETCH_DISTANCE) + 1)
            prefetch_row(rows.words, row)
            prefetch(rows.scales, 2 * row)
        if position < 0:
            continue
        query = load_scalar(state.pending, 2 * position)
        row = load_scalar(state.pending, 2 * position + 1)
        distance, upper = compute_int16_bounds(state.term_type, state.int16_queries, query, rows, row)
        store_scalar(state.pending_bounds, 2 * position, distance)
        store_scalar(state.pending_bounds, 2 * position + 1, upper)
    for position in range(pending_count):  # in one loop, these branches would stall the products
        query = load_scalar(state.pending, 2 * position)
        row = load_scalar(state.pending, 2 * position + 1)
        distance = load_scalar(state.pending_bounds, 2 * position)
        upper = load_scalar(state.pending_bounds, 2 * position + 1)
        lower = np.float32(_convert_to_bound(state, query, max(distance, 0.0)))
        if np.isnan(upper):
            _append_candidate(state, query, row, -np.inf, np.nan)
        elif lower <= load_scalar(state.parameters, 4 * query + _LIMIT):
            _append_candidate(state, query, row, np.float64(lower), np.nan)
            _add_upper_bound(state, query, _convert_to_limit(state, query, upper))


@jit_inline
def _prune_candidates(state: _ScanState, query: int) -> int:
    """Remove the candidates whose lower bound exceeds the query's limit, and return the remaining count."""
    slot = np.uintp(query)
    kept_count = 0
    for index in range(state.candidate_counts[slot]):
        state.candidates[slot, np.uintp(kept_count)] = state.candidates[slot, index]
        kept_count += state.candidates[slot, index].lower <= state.parameters[slot, _LIMIT]
    state.candidate_counts[slot] = kept_count
    return kept_count


@jit_inline
def _insert_neighbor(
    distances: FloatArray, neighbors: IndexArray, query: int, distance: float, row: int
) -> None:
    """Insert `row` into the query's neighbors, which are sorted by distance and then by index."""
    k = distances.shape[1]
    rank = k
    while rank and (distance, row) < (distances[query, rank - 1], neighbors[query, rank - 1]):
        rank -= 1
        if rank + 1 < k:
            distances[query, rank + 1] = distances[query, rank]
            neighbors[query, rank + 1] = neighbors[query, rank]
    if rank < k:
        distances[query, rank] = distance
        neighbors[query, rank] = row


@jit_inline
def _rank_candidates(quantized: QuantizedRows, state: _ScanState, query: int) -> None:
    """Refine the query's deferred candidates, and move the survivors from the buffer to its neighbors."""
    pending_count = as_intp(0)
    kept_count = 0
    for index in range(state.candidate_counts[query]):
        entry = state.candidates[query, index]
        is_deferred = entry.estimate > state.parameters[query, _LIMIT]
        _set_pending(state.pending, pending_count, query, as_intp(entry.row))
        state.candidates[query, kept_count] = entry
        pending_count += is_deferred
        kept_count += not is_deferred
    state.candidate_counts[query] = kept_count
    _refine_pending(quantized.int16_rows, state, pending_count, np.bool_(True))
    candidate_count = _prune_candidates(state, query)
    for index in range(-PREFETCH_DISTANCE, candidate_count):
        if index + PREFETCH_DISTANCE < candidate_count:
            position = state.candidates[query, index + PREFETCH_DISTANCE].row
            prefetch_row(quantized.rows, quantized.row_indices[position])
        if index >= 0:
            row = quantized.row_indices[state.candidates[query, index].row]
            distance = compute_exact_distance(state.term_type, state.queries, query, quantized.rows, row)
            _insert_neighbor(state.distances, state.neighbors, query, distance, row)
    limit = _convert_to_limit(state, query, state.distances[query, -1] * state.scale)
    state.is_verified[query] = limit <= state.parameters[query, _LIMIT]
    state.parameters[query, _LIMIT] = min(state.parameters[query, _LIMIT], limit)
    state.candidate_counts[query] = 0


@jit_cached
def _scan_blocks(
    quantized: QuantizedRows, state: _ScanState, screen: _Screen, block_order: IndexArray
) -> None:
    capacity = state.candidates.shape[1]
    for position in range(len(block_order)):
        if position & (position - 1) == 0:  # the limits change slowly after the first blocks
            _update_error_factors(state)
        block = block_order[position]
        for statistic in range(len(quantized.statistics)):
            values = load_wide(
                quantized.statistics, statistic * quantized.statistics.shape[1] + block * BLOCK_SIZE
            )
            store(screen.block_statistics, statistic * BLOCK_SIZE, values)
        group_count = _screen_block(state.term_type, quantized.blocks, block, state.parameters, screen)
        hit_count = _find_hit_queries(state.parameters, screen, group_count)
        pending_count = as_intp(0)
        for hit in range(hit_count):
            pending_count = _add_candidates(block, state, screen.hit_queries[hit], screen, pending_count)
        _refine_pending(quantized.int16_rows, state, pending_count, np.bool_(False))
        is_last = position + 1 == len(block_order)
        for hit in range(len(state.queries) if is_last else hit_count):
            query = hit if is_last else screen.hit_queries[hit]
            is_full = state.candidate_counts[np.uintp(query)] + BLOCK_SIZE > capacity
            if (is_full or is_last) and (2 * _prune_candidates(state, query) > capacity or is_last):
                _rank_candidates(quantized, state, query)


def _order_blocks(n_blocks: int, home_leaf: int) -> IndexArray:
    """Return the blocks in order of their lowest common ancestor with `home_leaf`."""
    blocks = np.arange(1 << max(n_blocks - 1, LEAF_SIZE // BLOCK_SIZE).bit_length())
    blocks ^= home_leaf * (LEAF_SIZE // BLOCK_SIZE)
    return blocks[blocks < n_blocks]


def _interleave_groups(array: Array) -> Array:
    """Reorder (n_groups * 6, n_columns) to (n_groups, n_columns, 6)."""
    return array.reshape(-1, QUERY_GROUP_SIZE, array.shape[1]).transpose(0, 2, 1).copy()


def _scan_batch(
    quantizer: Quantizer,
    quantized: QuantizedRows,
    queries: FloatArray,
    k: int,
    home_leaf: int,
    *,
    is_optimistic: bool,
) -> tuple[FloatArray, IndexArray]:
    """Return the (batch_size, k) distances and row indices for `queries` (batch_size, n_features)."""
    batch_size, n_features = queries.shape
    capacity = 4 * k + 1024
    padded_size = batch_size + -batch_size % QUERY_GROUP_SIZE
    batch = quantize_queries(quantizer, as_readonly(queries), padded_size)
    is_manhattan = quantizer.term_type == TERM_ABSOLUTE_DIFFERENCE
    half_max_angle = 0.0 if is_manhattan else (quantized.max_angle + compute_max_angle(batch.statistics)) / 2
    parameters = np.full((padded_size, 4), np.nan, np.float32)
    parameters[:batch_size, _LIMIT] = np.inf
    parameters[:batch_size, _STEP_FACTOR] = -2 * batch.statistics[STAT_STEP]
    pending_shape = max(batch_size * BLOCK_SIZE, capacity), 2
    state = _ScanState(
        quantizer.term_type,
        quantizer.scale,
        half_max_angle,
        min(1.0, _ERROR_BOUND_FACTOR / math.sqrt(n_features)) if is_optimistic else math.nan,
        as_readonly(queries),
        batch.int16_rows,
        batch.statistics,
        parameters,
        allocate_top_k_buffer(batch_size, k),
        np.zeros(batch_size, np.intp),
        np.empty((batch_size, capacity), _CANDIDATE_DTYPE),
        np.empty(pending_shape, np.intp),
        np.empty(pending_shape),
        np.full((batch_size, k), np.inf),
        np.zeros((batch_size, k), np.intp),
        np.empty(batch_size, np.bool_),
    )
    state.upper_bounds[:] = np.inf
    screen = _Screen(
        _interleave_groups(batch.words),
        _interleave_groups(batch.initial_sums),
        allocate_aligned((len(batch.statistics), BLOCK_SIZE), np.float32),
        allocate_aligned((QUERY_GROUP_SIZE, BLOCK_SIZE), np.int32),
        allocate_aligned((padded_size, BLOCK_SIZE), np.float32),
        np.empty(padded_size, np.intp),
        np.empty(padded_size, np.intp),
    )
    _scan_blocks(quantized, state, screen, _order_blocks(len(quantized.blocks), home_leaf))
    if is_optimistic and (needs_rescan := ~state.is_verified).any():
        state.distances[needs_rescan], state.neighbors[needs_rescan] = _scan_batch(
            quantizer, quantized, queries[needs_rescan], k, home_leaf, is_optimistic=False
        )
    return state.distances, state.neighbors


def query_quantized_rows(
    quantizer: Quantizer, quantized: QuantizedRows, queries: FloatArray, k: int
) -> tuple[FloatArray, IndexArray]:
    """Return (n_queries, k) distances and row indices, bitwise equal to those of `query_tree`."""
    n_rows, n_features = quantized.rows.shape
    if queries.ndim != 2 or queries.shape[1] != n_features or not 0 < k <= n_rows:
        raise ValueError(
            f"Cannot find {k} neighbors of queries {queries.shape} in rows {(n_rows, n_features)}."
        )
    distances = np.empty((len(queries), k))
    neighbors = np.empty((len(queries), k), np.intp)
    leaves = find_leaves(quantized.splits, as_readonly(queries))
    query_order = leaves.argsort()
    target_size = min(
        max(_MAX_BATCH_WORDS // quantizer.n_words, _QUERY_BATCH_SIZES[0]), _QUERY_BATCH_SIZES[1]
    )

    def scan_slice(start: int, stop: int) -> None:
        # Equal batches avoid a pass over the rows for a small remainder.
        batch_count = max(1, round((stop - start) / target_size))
        batch_size = QUERY_GROUP_SIZE * max(1, -(-(stop - start) // (batch_count * QUERY_GROUP_SIZE)))
        for batch_start in range(start, stop, batch_size):
            batch = query_order[batch_start : min(batch_start + batch_size, stop)]
            home_leaf = int(leaves[batch[len(batch) // 2]])
            distances[batch], neighbors[batch] = _scan_batch(
                quantizer, quantized, queries[batch], k, home_leaf, is_optimistic=quantizer.axes is None
            )

    cost = n_rows * (quantizer.n_words + 8) / 2 + 50 * k * n_features
    run_parallel_slices(scan_slice, len(queries), cost, alignment=QUERY_GROUP_SIZE)
    return distances, neighbors
