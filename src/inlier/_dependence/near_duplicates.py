"""Detection of near-duplicates and bursts: small sets of rows much closer to each other than to other rows.

For independent rows of local dimension m, with r_k the distance to the k-th neighbor, k m log(r_k+1 / r_k) is
a standard exponential variable. A row with k near-duplicates has an improbably large jump at rank k.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from inlier._core.compiler import as_intp, as_readonly, jit_cached, jit_inline
from inlier._core.compute import (
    TERM_SQUARED_DIFFERENCE,
    TILE_SIZE,
    SearchIndex,
    allocate_aligned,
    compute_column_ranges,
)
from inlier._core.simd import (
    REGISTERS_PER_WIDE_VECTOR,
    broadcast_wide,
    get_lane_count,
    load_scalar,
    load_wide,
    minimum,
    prefetch,
    select_less,
    store,
)
from inlier._core.tiles import accumulate_four_queries
from inlier._utils.typing import Array, FloatArray, IndexArray

_SCALE_SAMPLE_SIZE = 64
_MIN_BLOCKS_PER_NEIGHBOR = 8  # so that only 6% of the nearest rows share a block with a nearer one
_MAX_SCALED_VALUE = 1e15  # so that squared distances fit in float32
_MIN_SCALE = 1e-300

_PROBE_COUNT = 24
_ROWS_PER_OUTLIER = 8
# Fewer sets than this, or sets of over 3% of the rows and over 20 rows, are clusters that will recur.
MIN_DUPLICATE_SETS = 8
_MAX_SET_FRACTION = 0.03
MAX_BURST_SIZE = 20
_MAX_SET_SIZE = 200
# A set larger than MAX_BURST_SIZE is a recurring class, unless its spacing is this many times its diameter.
_MAX_CLASS_SEPARATION = 20
# An independent row has such a jump with probability sum(exp(-4) / k²), or 3%.
_JUMP_CRITICAL_VALUE = 4.0
# Real tables have micro-clusters even when their rows are independent. So either the first fraction of the
# outlying rows must have the same set size as their nearest neighbor, or the second must have a jump of
# `_TIGHT_RATIO`. Both lie between the values for the benchmark's shuffled tables and for simulated bursts.
_MIN_AGREEING_FRACTION = 0.35
_MIN_TIGHT_FRACTION = 0.12
_TIGHT_RATIO = 8


@dataclass(frozen=True)
class LazyScaledRows:
    """Distinct rows that are scaled on access, so a large table is never copied.

    Any prefix of the rows is a uniform sample. A missing value is imputed with its column's center.
    """

    values: FloatArray  # (n_rows, n_features), unscaled
    centers: FloatArray
    inverse_scales: FloatArray

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: IndexArray | slice) -> FloatArray:
        """Return a scaled copy of `rows`."""
        selected = as_readonly(self.values[rows])
        scaled = np.empty(selected.shape)
        _scale_rows(selected, self.centers, self.inverse_scales, scaled)
        return scaled

    def find_neighbors(self, rows: IndexArray, n_neighbors: int) -> tuple[IndexArray, Array]:
        """Return the nearest other row and the `n_neighbors` smallest squared distances of up to 64 `rows`.

        In a large table, only the nearest row of each block of consecutive rows is a candidate. This is fast,
        and subsamples the neighbors uniformly, since the rows of a block are in pseudorandom order.
        """
        n_features = len(self.centers)
        block_size = max(len(self) // (_MIN_BLOCKS_PER_NEIGHBOR * n_neighbors), 1)
        block_minima = np.empty((len(rows), -(-len(self) // block_size)), np.float32)
        tile = allocate_aligned((1, n_features, TILE_SIZE), np.float64)
        staged = np.empty((4, n_features))
        state = allocate_aligned((4, TILE_SIZE), np.float64)
        _fill_block_minima(
            self.values,
            self.centers,
            self.inverse_scales,
            rows,
            block_size,
            tile,
            staged,
            state,
            block_minima,
        )
        block_minima.partition(n_neighbors - 1, axis=1)
        return state[3, : len(rows)].astype(np.intp), np.sort(block_minima[:, :n_neighbors], axis=1)


def build_lazy_scaled_rows(values: FloatArray) -> LazyScaledRows:
    """Scale each column by the interdecile range of a sample, or by its full range if that is 0."""
    sample = np.sort(values[:_SCALE_SAMPLE_SIZE], axis=0)
    centers, inverse_scales = np.empty((2, values.shape[1]))
    if not _estimate_scales(sample, centers, inverse_scales):
        low, high = compute_column_ranges(values)
        ranges = np.where(high > low, np.maximum(high - low, _MIN_SCALE), 1)
        centers = np.where(np.isnan(centers), np.where(high >= low, low, 0), centers)
        inverse_scales = np.where(inverse_scales > 0, inverse_scales, 1 / ranges)
    return LazyScaledRows(as_readonly(values), centers, inverse_scales)


@jit_cached
def _estimate_scales(sample: FloatArray, centers: FloatArray, inverse_scales: FloatArray) -> bool:
    """Fill `centers` and `inverse_scales` (0 if constant) from sorted `sample`. Return whether all vary."""
    all_vary = True
    for column in range(len(centers)):
        last = len(sample) - 1
        while last and math.isnan(sample[last, column]):
            last -= 1
        spread = sample[last - last // 10, column] - sample[last // 10, column]
        centers[column] = sample[last // 2, column]
        inverse_scales[column] = 1 / spread if spread > _MIN_SCALE else 0
        all_vary &= spread > _MIN_SCALE
    return all_vary


@jit_inline
def _scale_row(
    values: FloatArray, row: int, centers: FloatArray, inverse_scales: FloatArray, out: FloatArray, slot: int
) -> None:
    for column in range(len(centers)):
        value = (values[row, column] - centers[column]) * inverse_scales[column]
        value = _MAX_SCALED_VALUE if value > _MAX_SCALED_VALUE else value
        value = -_MAX_SCALED_VALUE if value < -_MAX_SCALED_VALUE else value
        out[slot, column] = value if value == value else 0.0


@jit_cached
def _scale_rows(values: FloatArray, centers: FloatArray, inverse_scales: FloatArray, out: FloatArray) -> None:
    for row in range(len(values)):
        _scale_row(values, row, centers, inverse_scales, out, row)


@jit_cached
def _fill_block_minima(
    values: FloatArray,
    centers: FloatArray,
    inverse_scales: FloatArray,
    rows: IndexArray,
    block_size: int,
    tile: FloatArray,
    staged: FloatArray,
    state: FloatArray,
    block_minima: Array,
) -> None:
    """Fill `block_minima` (len(rows), n_blocks) with the minimum squared distance to each block of rows.

    tile : (1, n_features, TILE_SIZE), staged : (4, n_features) and state : (4, TILE_SIZE) are workspaces.
    On return, `state[3]` holds the index of each query's nearest other row.
    """
    row_count = len(values)
    n_features = len(centers)
    step = get_lane_count(tile) * REGISTERS_PER_WIDE_VECTOR
    query_rows = state[0]
    block_minimum = state[1]
    overall_minimum = state[2]
    nearest = state[3]
    for lane in range(min(len(rows) + step, TILE_SIZE)):
        row = rows[min(lane, len(rows) - 1)]
        query_rows[lane] = row
        block_minimum[lane] = np.inf
        overall_minimum[lane] = np.inf
        nearest[lane] = 0
        _scale_row(values, row, centers, inverse_scales, staged, as_intp(0))
        for column in range(n_features):
            tile[0, column, lane] = staged[0, column]
    starts = (0, n_features, 2 * n_features, 3 * n_features)
    span = (as_intp(0), n_features)
    zero = broadcast_wide(tile, 0)
    for start in range(0, row_count, 4):
        for slot in range(4):
            _scale_row(values, min(start + slot, row_count - 1), centers, inverse_scales, staged, slot)
        for offset in range((start + 8) * n_features, min(start + 12, row_count) * n_features, 8):
            prefetch(values, offset)
        for lane in range(0, len(rows), step):
            sums = accumulate_four_queries(
                as_intp(TERM_SQUARED_DIFFERENCE), tile, lane, staged, starts, span, (zero, zero, zero, zero)
            )
            block_index = start // block_size
            stop = (start // block_size + 1) * block_size
            for slot in range(min(4, row_count - start)):
                row = start + slot
                squared_distances = select_less(
                    abs(load_wide(query_rows, lane) - row), 0.5, np.inf, sums[slot]
                )
                previous_minimum = load_wide(overall_minimum, lane)
                store(
                    nearest,
                    lane,
                    select_less(squared_distances, previous_minimum, row, load_wide(nearest, lane)),
                )
                store(overall_minimum, lane, minimum(squared_distances, previous_minimum))
                store(block_minimum, lane, minimum(squared_distances, load_wide(block_minimum, lane)))
                if row + 1 == min(stop, row_count):
                    for query in range(lane, min(lane + step, len(rows))):
                        block_minima[np.uintp(query), np.uintp(block_index)] = load_scalar(
                            block_minimum, query
                        )
                    store(block_minimum, lane, broadcast_wide(tile, np.inf))
                    block_index = block_index + 1
                    stop = stop + block_size


@dataclass(frozen=True)
class NeighborProbes:
    """The neighbors of a few rows, which suffice to decide whether a full search is needed."""

    row_indices: IndexArray
    nearest_indices: IndexArray
    log_distances: FloatArray  # (n_probes, 2 * max_set_size): log distances to the nearest rows, ascending


def probe_neighbors(table: LazyScaledRows) -> NeighborProbes:
    # Outlying rows determine the threshold, and bursts are best separated among them.
    return _probe_rows(
        _find_outlying_rows(table.take(slice(_ROWS_PER_OUTLIER * _PROBE_COUNT)), _PROBE_COUNT), table
    )


def _find_outlying_rows(values: FloatArray, row_count: int) -> IndexArray:
    return np.argsort(np.vecdot(values, values))[-row_count:]


def _probe_rows(rows: IndexArray, table: LazyScaledRows) -> NeighborProbes:
    row_count = len(table)
    size_limit = max(int(_MAX_SET_FRACTION * row_count), MAX_BURST_SIZE)
    n_neighbors = 2 * min(row_count // MIN_DUPLICATE_SETS, size_limit, _MAX_SET_SIZE)
    nearest, squared_distances = table.find_neighbors(rows, n_neighbors)
    return NeighborProbes(rows, nearest, np.log(squared_distances.astype(np.float64) + 1e-300) / 2)


def _find_distance_jumps(
    log_distances: FloatArray,
    n_neighbors: int,
    dimension: float,
    critical_value: float = _JUMP_CRITICAL_VALUE,
) -> tuple[IndexArray, FloatArray]:
    """Return the rank and height of the largest significant jump in `log_distances[:, :n_neighbors]`."""
    sizes = np.zeros(len(log_distances), np.intp)
    jumps = np.zeros(len(log_distances))
    _fill_distance_jumps(log_distances, n_neighbors, dimension, critical_value, sizes, jumps)
    return sizes, jumps


@jit_cached
def _fill_distance_jumps(
    log_distances: FloatArray,
    n_neighbors: int,
    dimension: float,
    critical_value: float,
    sizes: IndexArray,
    jumps: FloatArray,
) -> None:
    for row in range(len(log_distances)):
        distinct_count = 0
        for size in range(1, n_neighbors):
            jump = log_distances[row, size] - log_distances[row, size - 1]
            # Equidistant neighbors indicate a lattice, where a jump to the next distance is expected.
            distinct_count += jump > 1e-6
            if jump > jumps[row] and jump * distinct_count * dimension > critical_value + 2 * math.log(size):
                sizes[row] = size
                jumps[row] = jump


def find_near_duplicates(
    table: LazyScaledRows, probes: NeighborProbes, positions: IndexArray, window: int
) -> IndexArray | None:
    """Return a label per row, shared by near-duplicates, or None if too few rows have any.

    Pairs whose `positions` differ by at most `window` are ignored, since folds already keep them together.
    """

    def are_apart(rows: IndexArray, others: IndexArray) -> Array:
        return np.asarray(np.abs(positions[rows] - positions[others]) > window)

    def classify_sets(rows: IndexArray, nearest: IndexArray, jumps: FloatArray) -> tuple[Array, Array]:
        """Return masks of the rows in a set and in a tight set. Equal binary columns alone form no set."""
        differing_counts = np.count_nonzero(table.take(rows) != table.take(nearest), axis=1)
        # For rows with mostly equal columns, the local dimension is the number of differing columns.
        min_jumps = np.maximum(_JUMP_CRITICAL_VALUE / np.maximum(differing_counts, 1), tight_jump / 2) * (
            2 * differing_counts < n_features
        )
        has_set = (jumps > min_jumps) & are_apart(rows, nearest)
        return has_set, has_set & (jumps > tight_jump)

    max_set_size = probes.log_distances.shape[1] // 2
    n_features = len(table.centers)
    tight_jump = math.log(_TIGHT_RATIO)
    log_doubling_ratio = sorted(
        (probes.log_distances[:, -1] - probes.log_distances[:, max_set_size - 1]).tolist()
    )[len(probes.row_indices) // 2]
    # Tied distances, as between counts or codes, would give an unbounded dimension estimate.
    dimension = min(max(math.log(2) / max(log_doubling_ratio, 1e-9), 1.0), float(n_features))
    set_sizes, jumps = _find_distance_jumps(probes.log_distances, max_set_size, dimension)
    # There are few probes, so they need only approach the fractions required of all rows.
    relaxed_count = 2 / 3 * len(set_sizes)
    if np.count_nonzero(set_sizes) < _MIN_TIGHT_FRACTION * len(set_sizes):
        return None
    is_in_class = (set_sizes >= MAX_BURST_SIZE) & (jumps < math.log(_MAX_CLASS_SEPARATION))
    if 2 * np.count_nonzero(is_in_class) > np.count_nonzero(set_sizes):
        return None
    has_set, is_tight = classify_sets(probes.row_indices, probes.nearest_indices, jumps)
    if np.count_nonzero(is_tight) < _MIN_TIGHT_FRACTION * len(set_sizes):
        if np.count_nonzero(has_set) < _MIN_AGREEING_FRACTION * relaxed_count:
            return None
        neighbor_set_sizes = _find_distance_jumps(
            _probe_rows(probes.nearest_indices, table).log_distances, max_set_size, dimension
        )[0]
        if (
            np.count_nonzero(has_set & (set_sizes == neighbor_set_sizes))
            < _MIN_AGREEING_FRACTION * relaxed_count
        ):
            return None

    values = table.take(slice(None))
    n_neighbors = min(2 * int(set_sizes.max()) + 2, max_set_size)
    index = SearchIndex(values)
    distances = np.empty((len(values), n_neighbors + 1))
    neighbors = np.full(distances.shape, -1)

    def compute_jumps(
        rows: IndexArray, critical_value: float = _JUMP_CRITICAL_VALUE
    ) -> tuple[IndexArray, FloatArray]:
        """Return the set sizes and jumps of `rows`, searching only for those without cached neighbors."""
        if len(pending := np.unique(rows[neighbors[rows, 0] < 0])):
            distances[pending], neighbors[pending] = index.find_neighbors(values[pending], n_neighbors + 1)
        log_distances = np.log(np.maximum(distances[rows, 1:], 1e-300))
        return _find_distance_jumps(log_distances, n_neighbors, dimension, critical_value)

    # The outlying rows are tested first: if they fail, the search for all other rows is skipped.
    outlying = _find_outlying_rows(values, max(len(values) // _ROWS_PER_OUTLIER, 2 * _PROBE_COUNT))
    set_sizes, jumps = compute_jumps(outlying)
    nearest = neighbors[outlying, 1]
    has_set, is_tight = classify_sets(outlying, nearest, jumps)
    are_sets_common = (
        np.mean(has_set) >= _MIN_AGREEING_FRACTION
        and np.mean(has_set & (set_sizes == compute_jumps(nearest)[0])) >= _MIN_AGREEING_FRACTION
    )
    if not are_sets_common and np.mean(is_tight) < _MIN_TIGHT_FRACTION:
        return None
    all_rows = np.arange(len(values))
    set_sizes = compute_jumps(all_rows)[0]
    # One micro-cluster can account for all probes.
    if np.count_nonzero(set_sizes) < _MIN_TIGHT_FRACTION * len(set_sizes):
        return None
    if are_sets_common:
        # Given that sets are common, a smaller jump is more likely a set boundary than noise.
        set_sizes = compute_jumps(all_rows, _JUMP_CRITICAL_VALUE / 2)[0]
    rows, ranks = np.nonzero(np.arange(n_neighbors) < set_sizes[:, None])
    others = neighbors[rows, ranks + 1]
    # An isolated row near a burst also has a jump after it, so require the link to be mutual.
    is_linked = (distances[rows, ranks + 1] <= distances[others, set_sizes[rows]]) & are_apart(rows, others)
    labels = label_connected_components(rows[is_linked], others[is_linked], len(values))
    member_counts = np.bincount(labels)
    is_set = (member_counts > 1) & (member_counts <= 2 * max_set_size)
    if is_set.sum() < MIN_DUPLICATE_SETS:
        return None
    return np.where(is_set[labels], labels, len(values) + all_rows)


def label_connected_components(rows: IndexArray, others: IndexArray, row_count: int) -> IndexArray:
    """Label the connected components of `row_count` nodes joined by the edges (`rows`, `others`)."""
    graph = coo_array((np.ones(len(rows), np.bool_), (rows, others)), shape=(row_count, row_count))
    return np.asarray(connected_components(graph, directed=False)[1], np.intp)
