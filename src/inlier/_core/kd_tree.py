"""Exact k-nearest-neighbor search in a k-d tree whose leaves are tiles.

The leaves come from `partition`. Each leaf and each branch of 64 leaves has a bounding box. Boxes are also
packed as tiles, so one pass bounds a query's distance to 64 of them.

Nearby queries are searched as a batch. Each gets an initial bound from the leaf that contains it. Each other
leaf is then scanned for the queries whose bound intersects its box, four at a time. In low dimensions few
leaves are visited; in high dimensions the search degrades to a tiled exhaustive search.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from inlier._core.candidate_buffer import (
    FLOAT32_UNIT_ROUNDOFF,
    MAX_RELIABLE_FLOAT32,
    CandidateBuffers,
    add_candidates,
    allocate_candidate_buffers,
    compute_candidate_mask,
    is_buffer_full,
    prune_candidates,
    rerank_candidates,
)
from inlier._core.compiler import as_intp, as_readonly, jit_cached, jit_inline
from inlier._core.partition import Splits, estimate_center_and_scale, find_leaves, partition_rows
from inlier._core.simd import (
    REGISTERS_PER_WIDE_VECTOR,
    broadcast,
    broadcast_wide,
    count_trailing_zeros,
    fma,
    get_lane_count,
    load,
    load_scalar,
    load_wide,
    mask_less_equal,
    maximum,
    minimum,
    reduce_min,
    store,
)
from inlier._core.tiles import (
    PREFETCH_DISTANCE,
    TERM_ABSOLUTE_DIFFERENCE,
    TERM_NAN_SQUARED_DIFFERENCE,
    TERM_OBSERVED_SQUARED_DIFFERENCE,
    TERM_SQUARED_DIFFERENCE,
    TILE_SIZE,
    accumulate_four_queries,
    accumulate_one_query,
    add_terms,
    allocate_aligned,
    count_tiles,
    prefetch_row,
    transpose_rows,
    write_scaled_row,
)
from inlier._utils.parallel import run_parallel_slices
from inlier._utils.typing import Array, FloatArray, IndexArray

# The candidate buffer costs O(k²); for larger k, partitioning rows of the distance matrix is faster.
MAX_TREE_NEIGHBORS = 512

_QUERY_BATCH_SIZE = 128
_EARLY_EXIT_INTERVAL = 32


class TiledKDTree(NamedTuple):
    rows: FloatArray  # (n_rows, n_features), unscaled
    row_indices: IndexArray  # the row in each lane of the tiles
    center: FloatArray
    scale: float
    tiles: Array  # (n_leaves, n_features, 64) float32, centered and scaled
    leaf_boxes: Array  # (n_branches, 2, n_features, 64) lower and upper corners
    branch_boxes: Array  # (n_groups, 2, n_features, 64), for groups of 64 branches
    splits: Splits


@jit_cached
def _pack_leaves(start: int, stop: int, tree_arrays: Any) -> None:
    rows, order, center, scale, tiles, boxes = tree_arrays
    n_features = rows.shape[1]
    staged = np.empty((TILE_SIZE, n_features), np.float32)
    for leaf in range(start, stop):
        for lane in range(TILE_SIZE):  # the last row pads the last leaf
            prefetch_row(rows, order[min(leaf * TILE_SIZE + lane + 2 * PREFETCH_DISTANCE, len(order) - 1)])
            row = order[min(leaf * TILE_SIZE + lane, len(order) - 1)]
            write_scaled_row(rows, row, center, scale, staged, lane)
        offset = leaf * n_features * TILE_SIZE
        transpose_rows(staged, as_intp(TILE_SIZE), n_features, tiles, offset, as_intp(TILE_SIZE))
        for feature in range(n_features):
            minima = negated_maxima = broadcast(tiles, np.inf)
            for lane in range(0, TILE_SIZE, get_lane_count(tiles)):
                values = load(tiles, offset + feature * TILE_SIZE + lane)
                # `maximum` maps NaN to -inf, so a missing value makes the box unbounded.
                minima = minimum(maximum(values, -np.inf), minima)
                negated_maxima = minimum(maximum(0 - values, -np.inf), negated_maxima)
            boxes[leaf // TILE_SIZE, 0, feature, leaf % TILE_SIZE] = reduce_min(minima)
            boxes[leaf // TILE_SIZE, 1, feature, leaf % TILE_SIZE] = -reduce_min(negated_maxima)


def _allocate_boxes(n_boxes: int, n_features: int) -> Array:
    boxes = allocate_aligned((count_tiles(n_boxes), 2, n_features, TILE_SIZE), np.float32)
    boxes[:, 0] = np.inf
    boxes[:, 1] = -np.inf
    return boxes


def build_tree(rows: FloatArray) -> TiledKDTree:
    if rows.ndim != 2 or not rows.size:
        raise ValueError(f"Cannot search rows of shape {rows.shape}: expected a nonempty 2-D array.")
    rows = as_readonly(rows)
    n_features = rows.shape[1]
    n_leaves = count_tiles(len(rows))
    center, scale = estimate_center_and_scale(rows)
    order, splits = partition_rows(rows, center, TILE_SIZE)
    tiles = allocate_aligned((n_leaves, n_features, TILE_SIZE), np.float32)
    leaf_boxes = _allocate_boxes(n_leaves, n_features)
    run_parallel_slices(
        _pack_leaves, n_leaves, 50 * TILE_SIZE * n_features, (rows, order, center, scale, tiles, leaf_boxes)
    )
    branch_boxes = _allocate_boxes(len(leaf_boxes), n_features)
    group, lane = np.divmod(np.arange(len(leaf_boxes)), TILE_SIZE)
    branch_boxes[group, 0, :, lane] = leaf_boxes[:, 0].min(axis=2)
    branch_boxes[group, 1, :, lane] = leaf_boxes[:, 1].max(axis=2)
    return TiledKDTree(rows, order, center, scale, tiles, leaf_boxes, branch_boxes, splits)


@jit_inline
def _compute_box_mask(
    buffers: CandidateBuffers, boxes: Array, group: int, scaled_queries: Array, slot: int, gaps: Array
) -> int:
    """Return a bit mask of the group's 64 boxes within the query's bound; write the sums to `gaps[slot]`."""
    n_features = scaled_queries.shape[1]
    mask = 0
    for lane in range(0, TILE_SIZE, get_lane_count(boxes) * REGISTERS_PER_WIDE_VECTOR):
        offset = group * 2 * n_features * TILE_SIZE + lane
        sums = broadcast_wide(boxes, 0)
        for feature in range(n_features):
            value = load_scalar(scaled_queries, slot * n_features + feature)
            below = load_wide(boxes, offset + feature * TILE_SIZE) - value
            above = value - load_wide(boxes, offset + (n_features + feature) * TILE_SIZE)
            gap = maximum(maximum(below, above), 0)
            sums = sums + gap if buffers.term_type == TERM_ABSOLUTE_DIFFERENCE else fma(gap, gap, sums)
        store(gaps, slot * TILE_SIZE + lane, sums)
        mask |= mask_less_equal(sums, load_scalar(buffers.bounds, slot)) << lane
    return mask


@jit_inline
def _make_low_mask(bit_count: int) -> int:
    return -1 if bit_count >= 64 else (1 << max(bit_count, 0)) - 1


@jit_inline
def _screen_four_queries(
    buffers: CandidateBuffers, tiles: Array, offset: int, scaled_queries: Array, slots: Any
) -> bool:
    """Return whether any of four queries has a row within its bound, and if so store their `tile_sums`."""
    n_features = scaled_queries.shape[1]
    zero = broadcast_wide(tiles, 0)
    bounds = buffers.bounds
    query_offsets = (
        slots[0] * n_features,
        slots[1] * n_features,
        slots[2] * n_features,
        slots[3] * n_features,
    )
    sums = (zero, zero, zero, zero)
    for feature_start in range(0, n_features, _EARLY_EXIT_INTERVAL):
        feature_range = (feature_start, min(feature_start + _EARLY_EXIT_INTERVAL, n_features))
        if buffers.term_type == TERM_OBSERVED_SQUARED_DIFFERENCE:
            term_type = as_intp(TERM_OBSERVED_SQUARED_DIFFERENCE)
            sums = add_terms(term_type, tiles, offset, scaled_queries, query_offsets, feature_range, sums)
        else:
            sums = accumulate_four_queries(
                buffers.term_type, tiles, offset, scaled_queries, query_offsets, feature_range, sums
            )
        candidate_mask = mask_less_equal(sums[0], load_scalar(bounds, slots[0])) | mask_less_equal(
            sums[1], load_scalar(bounds, slots[1])
        )
        candidate_mask |= mask_less_equal(sums[2], load_scalar(bounds, slots[2])) | mask_less_equal(
            sums[3], load_scalar(bounds, slots[3])
        )
        if not candidate_mask:  # early exit: partial sums are nondecreasing
            return False
    store(buffers.tile_sums, 0, sums[0])
    store(buffers.tile_sums, TILE_SIZE, sums[1])
    store(buffers.tile_sums, 2 * TILE_SIZE, sums[2])
    store(buffers.tile_sums, 3 * TILE_SIZE, sums[3])
    return True


@jit_inline
def _scan_leaf(
    buffers: CandidateBuffers,
    tree: TiledKDTree,
    batch: Any,
    leaf: int,
    active_slots: IndexArray,
    active_count: int,
) -> None:
    """Add the rows of `leaf` to the candidates of the queries in `active_slots[:active_count]`."""
    queries, query_indices, scaled_queries, out = batch
    n_features = scaled_queries.shape[1]
    step = get_lane_count(tree.tiles) * REGISTERS_PER_WIDE_VECTOR
    for lane in range(0, TILE_SIZE, step):
        offset = leaf * n_features * TILE_SIZE + lane
        first_lane = leaf * TILE_SIZE + lane
        valid_mask = _make_low_mask(len(tree.row_indices) - first_lane)
        position = 0
        while position < active_count:
            group_size = (
                1 if buffers.term_type == TERM_NAN_SQUARED_DIFFERENCE else min(4, active_count - position)
            )
            last_position = position + group_size - 1
            if group_size == 1:
                store(
                    buffers.tile_sums,
                    0,
                    accumulate_one_query(
                        buffers.term_type,
                        tree.tiles,
                        offset,
                        scaled_queries,
                        load_scalar(active_slots, position) * n_features,
                    ),
                )
                has_candidates = True
            else:
                second = load_scalar(active_slots, position + 1)
                third = load_scalar(active_slots, min(position + 2, last_position))
                slots = (
                    load_scalar(active_slots, position),
                    second,
                    third,
                    load_scalar(active_slots, last_position),
                )
                has_candidates = _screen_four_queries(buffers, tree.tiles, offset, scaled_queries, slots)
            for member in range(group_size if has_candidates else 0):
                slot = load_scalar(active_slots, position + member)
                candidate_mask = compute_candidate_mask(
                    buffers, slot, load_wide(buffers.tile_sums, member * TILE_SIZE), valid_mask
                )
                if candidate_mask:
                    add_candidates(buffers, slot, candidate_mask, member * TILE_SIZE, first_lane)
                    if is_buffer_full(buffers, slot):
                        prune_candidates(buffers, slot)
                        if is_buffer_full(buffers, slot):  # these rows are tied in float32
                            rerank_candidates(
                                buffers, slot, queries, query_indices[slot], tree.rows, tree.row_indices, out
                            )
            position += group_size


@jit_inline
def _initialize_query(
    buffers: CandidateBuffers,
    tree: TiledKDTree,
    queries: FloatArray,
    query: int,
    scaled_queries: Array,
    slot: int,
) -> None:
    """Scale a query into `scaled_queries[slot]`, and reset its error bound and candidate buffer."""
    write_scaled_row(queries, query, tree.center, tree.scale, scaled_queries, slot)
    n_features = scaled_queries.shape[1]
    maxima = broadcast(scaled_queries, 0)
    vectorized_stop = n_features - n_features % get_lane_count(scaled_queries)
    for offset in range(
        slot * n_features, slot * n_features + vectorized_stop, get_lane_count(scaled_queries)
    ):
        maxima = maximum(abs(load(scaled_queries, offset)), maxima)
    largest = -reduce_min(0 - maxima)
    for offset in range(slot * n_features + vectorized_stop, (slot + 1) * n_features):
        magnitude = abs(load_scalar(scaled_queries, offset))
        largest = magnitude if magnitude > largest else largest
    # Rounding displaces the query, and a row near it, by at most the unit roundoff times the query's norm.
    norm_bound = largest * (
        math.sqrt(n_features) if buffers.term_type == TERM_SQUARED_DIFFERENCE else n_features
    )
    buffers.absolute_errors[slot] = (
        4.1 * FLOAT32_UNIT_ROUNDOFF * norm_bound + 1e-18 if largest < MAX_RELIABLE_FLOAT32 else np.inf
    )
    buffers.bounds[slot] = np.inf
    buffers.candidate_counts[slot] = 0
    for offset in range(buffers.smallest_sums.shape[1]):
        buffers.smallest_sums[slot, offset] = np.inf


@jit_inline
def _find_nearest_bit(bits: int, home: int) -> int:
    """Return the index of the set bit that has the lowest common ancestor with `home`."""
    span = 1
    while not bits & (_make_low_mask(span) << (home & -span)):
        span *= 2
    return int(count_trailing_zeros(bits & (_make_low_mask(span) << (home & -span))))


@jit_cached
def _search_batches(
    start: int, stop: int, tree: TiledKDTree, operands: Any, buffers: CandidateBuffers, scratch: Any
) -> None:
    """Search for the queries `query_order[start:stop]`, in batches."""
    queries, query_order, query_leaves, out = operands
    query_indices, scaled_queries, branch_gaps, leaf_gaps, leaf_queues, queue_lengths, active_slots = scratch
    batch = (queries, query_indices, scaled_queries, out)
    n_leaves = len(tree.tiles)
    seed_count = 1  # number of leaves around the query's leaf that provide the initial bound
    while seed_count * TILE_SIZE < 2 * buffers.k:
        seed_count *= 2
    for batch_start in range(start, stop, len(query_indices)):
        batch_size = min(len(query_indices), stop - batch_start)
        active_count = 0
        for slot in range(batch_size):
            query_indices[slot] = query_order[batch_start + slot]
            _initialize_query(buffers, tree, queries, query_indices[slot], scaled_queries, slot)
            active_slots[active_count] = slot
            active_count += 1
            seed = query_leaves[query_indices[slot]] & -seed_count
            if (
                slot + 1 == batch_size
                or query_leaves[query_order[batch_start + slot + 1]] & -seed_count != seed
            ):
                for leaf in range(seed, min(seed + seed_count, n_leaves)):
                    _scan_leaf(buffers, tree, batch, leaf, active_slots, active_count)
                active_count = 0

        home = query_leaves[query_indices[batch_size // 2]]
        for group_offset in range(len(tree.branch_boxes) if seed_count < n_leaves else 0):
            group = (home // (TILE_SIZE * TILE_SIZE) + group_offset) % len(tree.branch_boxes)
            branches = 0
            for slot in range(batch_size):
                if n_leaves <= TILE_SIZE:  # the only branch contains the initial leaves
                    branches = 1
                    branch_gaps[slot, 0] = 0
                else:
                    branches |= _compute_box_mask(
                        buffers, tree.branch_boxes, group, scaled_queries, slot, branch_gaps
                    )
            branches &= _make_low_mask(len(tree.leaf_boxes) - group * TILE_SIZE)
            while branches:
                bit = _find_nearest_bit(branches, home // TILE_SIZE % TILE_SIZE)
                branches &= ~(1 << bit)
                branch = group * TILE_SIZE + bit
                pending_leaves = 0
                for slot in range(batch_size):
                    if branch_gaps[slot, bit] <= buffers.bounds[slot]:
                        leaf_mask = _compute_box_mask(
                            buffers, tree.leaf_boxes, branch, scaled_queries, slot, leaf_gaps
                        )
                        leaf_mask &= _make_low_mask(n_leaves - branch * TILE_SIZE)
                        seed = query_leaves[query_indices[slot]] & -seed_count
                        if seed // TILE_SIZE == branch:
                            leaf_mask &= ~(_make_low_mask(seed_count) << (seed % TILE_SIZE))
                        pending_leaves |= leaf_mask
                        while leaf_mask:
                            lane = count_trailing_zeros(leaf_mask)
                            leaf_mask &= leaf_mask - 1
                            leaf_queues[lane, queue_lengths[lane]] = slot
                            queue_lengths[lane] += 1
                while pending_leaves:
                    lane = _find_nearest_bit(pending_leaves, home % TILE_SIZE)
                    pending_leaves &= ~(1 << lane)
                    active_count = 0
                    # The bounds may have tightened since the boxes were tested.
                    for index in range(queue_lengths[lane]):
                        slot = load_scalar(leaf_queues, lane * len(query_indices) + index)
                        active_slots[np.uintp(active_count)] = slot
                        active_count += load_scalar(leaf_gaps, slot * TILE_SIZE + lane) <= load_scalar(
                            buffers.bounds, slot
                        )
                    queue_lengths[lane] = 0
                    _scan_leaf(buffers, tree, batch, branch * TILE_SIZE + lane, active_slots, active_count)

        for slot in range(batch_size):
            prune_candidates(buffers, slot)
            rerank_candidates(buffers, slot, queries, query_indices[slot], tree.rows, tree.row_indices, out)


def _search_slice(start: int, stop: int, tree: TiledKDTree, operands: Any, term_type: int, k: int) -> None:
    batch_size = min(_QUERY_BATCH_SIZE, stop - start)
    n_features = tree.rows.shape[1]
    scratch = (
        np.empty(batch_size, np.intp),
        np.empty((batch_size, n_features), np.float32),
        np.empty((batch_size, TILE_SIZE), np.float32),
        np.empty((batch_size, TILE_SIZE), np.float32),
        np.empty((TILE_SIZE, batch_size), np.intp),
        np.zeros(TILE_SIZE, np.intp),
        np.empty(batch_size, np.intp),
    )
    _search_batches(
        start, stop, tree, operands, allocate_candidate_buffers(batch_size, n_features, term_type, k), scratch
    )


def query_tree(
    tree: TiledKDTree, queries: FloatArray, term_type: int, k: int
) -> tuple[FloatArray, IndexArray]:
    """Return (n_queries, k) distances and row indices, sorted by distance and then by index."""
    n_rows, n_features = tree.rows.shape
    if queries.ndim != 2 or queries.shape[1] != n_features or not 0 < k <= min(n_rows, MAX_TREE_NEIGHBORS):
        raise ValueError(f"Cannot find {k} neighbors of queries {queries.shape} in rows {tree.rows.shape}.")
    queries = as_readonly(queries)
    query_leaves = find_leaves(tree.splits, queries)
    out = np.full((len(queries), k), np.inf), np.zeros((len(queries), k), np.intp)
    # Upper estimate: with leaves of 64 rows, pruning becomes ineffective at about 16 features.
    visited_count = min(n_rows, (k + TILE_SIZE) * 2.0 ** min(n_features, 40))
    cost = visited_count * (n_features + 4) + 3000 * k
    operands = (queries, query_leaves.argsort(), query_leaves, out)
    if len(queries):
        run_parallel_slices(
            _search_slice, len(queries), cost, tree, operands, int(term_type), int(k), alignment=32
        )
    return out
