"""Recursive median splits, which order rows so that each leaf holds nearby ones.

The tree is implicit: each subtree spans a power of two leaves, and a split is indexed by the first leaf to
its right. The splits affect only the speed of a search, so they need not be exact.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from inlier._core.compiler import as_readonly, jit_cached, jit_inline
from inlier._core.simd import load_scalar, store_scalar
from inlier._utils.parallel import map_parallel, run_parallel_slices
from inlier._utils.typing import FloatArray, IndexArray

_SPLIT_SAMPLE_SIZE = 24
_MAX_SPLIT_VALUE = 1e300  # also replaces NaN, so that every key is finite
_MIN_SPLIT_MAGNITUDE = 1e-300  # a subnormal key would lose its index if another library enables flush-to-zero
_CACHED_ROW_COUNT = 2**13  # one cache line of each row fits in the L2 cache


class Splits(NamedTuple):
    features: IndexArray  # (n_leaves,)
    values: FloatArray


def estimate_median_row(rows: FloatArray) -> FloatArray:
    """Return the column medians of a strided sample, as an origin that is robust to outliers."""
    sample = np.sort(rows[:: len(rows) // 32 + 1], axis=0)
    middle = sample[(len(sample) - 1) // 2]
    return np.where(middle == middle, middle, np.where(sample[0] == sample[0], sample[0], 0))


def estimate_center_and_scale(rows: FloatArray) -> tuple[FloatArray, float]:
    """Return a center and a scale that map a typical row's maximum magnitude to 1, for use in float32."""
    center = estimate_median_row(rows)
    magnitudes = np.fmax.reduce(np.abs(rows[:: len(rows) // 32 + 1] - center), axis=1, initial=0)
    magnitudes = np.sort(magnitudes[magnitudes > 0])
    return center, 1 / float(max(magnitudes[len(magnitudes) // 2], 1e-300)) if len(magnitudes) else 1.0


@jit_inline
def _select_split_feature(
    rows: FloatArray, keys: IndexArray, index_mask: int, start: int, stop: int, moments: FloatArray
) -> int:
    """Return the feature of maximal variance in a sample of the rows of `keys[start:stop]`."""
    n_features = rows.shape[1]
    origin = keys[start] & index_mask
    for feature in range(n_features):
        moments[0, feature] = moments[1, feature] = 0
    for sample in range(_SPLIT_SAMPLE_SIZE):
        row = keys[stop - 1 - sample * (stop - start) // _SPLIT_SAMPLE_SIZE] & index_mask
        for feature in range(n_features):
            difference = rows[row, feature] - rows[origin, feature]
            difference = difference if difference == difference else 0.0
            moments[0, feature] += difference
            moments[1, feature] += difference * difference
    best_feature = 0
    max_spread = -1.0
    for feature in range(n_features):
        spread = moments[1, feature] - moments[0, feature] * moments[0, feature] / _SPLIT_SAMPLE_SIZE
        if spread > max_spread:
            best_feature = feature
            max_spread = spread
    return best_feature


@jit_cached
def _fill_split_keys(
    start: int, stop: int, row_span: int, tree_arrays: Any, index_mask: int, keys: IndexArray
) -> None:
    """Select the split of the subtrees [start, stop) of `row_span` rows, and replace their rows' `keys`.

    A key is the bit pattern of the row's centered value in the split feature, with the row index in place of
    the bits in `index_mask`. Partitioning the keys as floats therefore also permutes the row indices.
    """
    rows, center, features, leaf_size = tree_arrays
    moments = np.empty((2, rows.shape[1]))
    for first in range(start * row_span, stop * row_span, row_span):
        last = min(first + row_span, len(keys))
        feature = _select_split_feature(rows, keys, index_mask, first, last, moments)
        features[(first + row_span // 2) // leaf_size] = feature
        for index in range(first, last):
            row = load_scalar(keys, index) & index_mask
            value = load_scalar(rows, row * rows.shape[1] + feature) - center[feature]
            value = max(value, -_MAX_SPLIT_VALUE) if value < _MAX_SPLIT_VALUE else _MAX_SPLIT_VALUE
            value = value if abs(value) > _MIN_SPLIT_MAGNITUDE else _MIN_SPLIT_MAGNITUDE
            store_scalar(keys, index, np.float64(value).view(np.int64) & ~index_mask | row)


def partition_rows(rows: FloatArray, center: FloatArray, leaf_size: int) -> tuple[IndexArray, Splits]:
    """Return the row indices in leaf order, and the splits. `leaf_size` is a power of two."""
    n_leaves = -(-len(rows) // leaf_size)
    index_mask = (1 << len(rows).bit_length()) - 1
    keys = np.arange(len(rows), dtype=np.int64)
    float_keys = keys.view(np.float64)
    features = np.zeros(n_leaves, np.intp)
    values = np.zeros(n_leaves)

    def split_subtree(subtree: int, root_span: int, min_span: int) -> None:
        """Split a subtree of `root_span` rows, down to subtrees of `min_span` rows."""
        first = subtree * root_span
        last = min(first + root_span, len(rows))
        row_span = root_span
        while row_span > min_span:
            half = row_span // 2
            full_stop = last - last % row_span
            has_partial_split = last - full_stop > half
            subtrees = first // row_span, last // row_span + has_partial_split
            _fill_split_keys(*subtrees, row_span, (rows, center, features, leaf_size), index_mask, keys)
            if full_stop > first:
                float_keys[first:full_stop].reshape(-1, row_span).partition(half)
            if has_partial_split:
                float_keys[full_stop:last].partition(half)
            medians = float_keys[first + half : last : row_span]
            values[(first + half) // leaf_size :: row_span // leaf_size][: len(medians)] = medians
            row_span = half

    row_span = leaf_size << (n_leaves - 1).bit_length()
    while row_span > leaf_size:  # large subtrees are split one level at a time, in parallel within the level
        min_span = row_span // 2 if row_span > _CACHED_ROW_COUNT else leaf_size
        cost = row_span * 150 * (row_span // min_span - 1).bit_length()
        subtrees = range(-(-len(rows) // row_span))
        map_parallel(partial(split_subtree, root_span=row_span, min_span=min_span), subtrees, cost)
        row_span = min_span
    return keys & index_mask, Splits(features, values + center[features])


@jit_cached
def _descend_tree(
    start: int,
    stop: int,
    queries: FloatArray,
    features: IndexArray,
    values: FloatArray,
    query_leaves: IndexArray,
) -> None:
    root_step = 1
    while 2 * root_step < len(features):
        root_step *= 2
    for query in range(start, stop):
        leaf = 0
        step = root_step
        while step:
            middle = min(leaf + step, len(features) - 1)
            to_right = (leaf + step < len(features)) & (not queries[query, features[middle]] < values[middle])
            leaf += step * to_right
            step //= 2
        query_leaves[query] = leaf


def find_leaves(splits: Splits, queries: FloatArray) -> IndexArray:
    """Return the index of the leaf whose cell contains each query."""
    query_leaves = np.empty(len(queries), np.intp)
    run_parallel_slices(_descend_tree, len(queries), 1000, queries, *splits, query_leaves)
    return query_leaves


def order_by_locality(rows: FloatArray) -> IndexArray:
    """Return row indices in which nearby rows are adjacent, so that their neighbors stay in cache."""
    return partition_rows(as_readonly(rows), estimate_median_row(rows), 128)[0]
