"""Locally linear reconstruction weights: batched ridge solves, with one query per SIMD lane.

With z_j = neighbor_j - query, minimize |sum w_j z_j|² + r sum w_j² / m_j subject to sum(w) = 1, where m_j is
the multiplicity of neighbor j and r = ridge * sum m_j |z_j|². For Z with rows sqrt(m_j) z_j and s = sqrt(m),
w is proportional to s * (ZZ' + rI)^-1 s. If k > n_features, the system in Z'Z is solved instead.
"""

from typing import Any

import numpy as np

from inlier._core.candidate_buffer import check_neighbor_indices
from inlier._core.compiler import as_intp, as_readonly, jit_cached, jit_inline
from inlier._core.simd import (
    REGISTER_BITS,
    WIDE_FLOAT64_LANES,
    broadcast,
    fma,
    load,
    load_partial,
    load_scalar,
    load_wide,
    maximum,
    select_less,
    sqrt,
    store,
    transpose_block,
)
from inlier._core.tiles import allocate_aligned, prefetch_range
from inlier._utils.parallel import run_parallel_slices
from inlier._utils.typing import FloatArray, IndexArray

_LANES = REGISTER_BITS // 64
_BLOCK_ROWS = 4
_FEATURE_BATCH_SIZE = 32  # the differences of 20 neighbors stay in the L1 cache


@jit_inline
def _compute_dot_product(
    left: FloatArray,
    left_offset: int,
    left_step: int,
    right: FloatArray,
    right_offset: int,
    right_step: int,
    n_terms: int,
) -> Any:
    """Return the per-lane dot product of two strided sequences. Offsets and steps count vectors."""
    even = odd = broadcast(left, 0)
    for _ in range(n_terms):  # two accumulators hide the FMA latency
        even, odd = odd, fma(load(left, left_offset * _LANES), load(right, right_offset * _LANES), even)
        left_offset = left_offset + left_step
        right_offset = right_offset + right_step
    return even + odd


@jit_inline
def _accumulate_gram_matrix(vectors: FloatArray, size: int, n_terms: int, matrix: FloatArray) -> None:
    """Add the lower triangle of a Gram matrix to `matrix`, in blocks of 4 x 2.

    vectors : (terms, padded size, lanes); matrix : (padded size, padded size, lanes)
    """
    stride = matrix.shape[1] * _LANES
    for i in range(0, size, _BLOCK_ROWS):
        for j in range(0, min(i + _BLOCK_ROWS, size), 2):
            offset = i * stride + j * _LANES
            left = _load_column(matrix, offset, stride)
            right = _load_column(matrix, offset + _LANES, stride)
            for term in range(0, n_terms * stride, stride):
                column = _load_column(vectors, term + i * _LANES, as_intp(_LANES))
                left = _add_scaled_column(left, column, load(vectors, term + j * _LANES))
                right = _add_scaled_column(right, column, load(vectors, term + (j + 1) * _LANES))
            _store_column(matrix, offset, stride, left)
            _store_column(matrix, offset + _LANES, stride, right)


@jit_inline
def _load_column(array: FloatArray, offset: int, stride: int) -> Any:
    return (
        load(array, offset),
        load(array, offset + stride),
        load(array, offset + 2 * stride),
        load(array, offset + 3 * stride),
    )


@jit_inline
def _store_column(array: FloatArray, offset: int, stride: int, column: Any) -> None:
    store(array, offset, column[0])
    store(array, offset + stride, column[1])
    store(array, offset + 2 * stride, column[2])
    store(array, offset + 3 * stride, column[3])


@jit_inline
def _add_scaled_column(sums: Any, column: Any, factor: Any) -> Any:
    return (
        fma(column[0], factor, sums[0]),
        fma(column[1], factor, sums[1]),
        fma(column[2], factor, sums[2]),
        fma(column[3], factor, sums[3]),
    )


@jit_inline
def _stage_differences(
    operands: Any, lane_queries: IndexArray, neighbor: int, feature_range: Any, staged: FloatArray
) -> None:
    """Write each lane's weighted differences to `neighbor` in `feature_range` to a row of `staged`."""
    queries, rows, indices, sqrt_counts = operands
    first, last = feature_range
    n_features = rows.shape[1]
    for lane in range(_LANES):
        query = lane_queries[lane]
        factor = load_scalar(sqrt_counts, query * indices.shape[1] + neighbor)
        row_offset = load_scalar(indices, query * indices.shape[1] + neighbor) * n_features
        query_offset = query * n_features
        for feature in range(first, last, WIDE_FLOAT64_LANES):
            count = last - feature
            if count >= WIDE_FLOAT64_LANES:
                difference = load_wide(rows, row_offset + feature) - load_wide(
                    queries, query_offset + feature
                )
            else:
                difference = load_partial(rows, row_offset + feature, count) - load_partial(
                    queries, query_offset + feature, count
                )
            weighted = select_less(-1, abs(difference), difference * factor, 0)  # NaN compares as false
            store(staged, lane * staged.shape[1] + feature - first, weighted)
        if last < n_features:
            prefetch_range(rows, row_offset + last, row_offset + min(2 * last - first, n_features))


@jit_inline
def _solve_cholesky(matrix: FloatArray, size: int, values: FloatArray) -> None:
    """Solve `matrix @ x = values` in place by Cholesky factorization, storing the reciprocal diagonal."""
    one = as_intp(1)
    width = matrix.shape[1]
    stride = width * _LANES
    for j in range(size):
        pivot_offset = j * (width + 1) * _LANES
        pivot = broadcast(matrix, 0)
        for i in range(j - j % _BLOCK_ROWS, size, _BLOCK_ROWS):  # entries above the diagonal are scratch
            offset = i * stride + j * _LANES
            column = _load_column(matrix, offset, stride)
            for term in range(0, j * _LANES, _LANES):
                factor = 0 - load(matrix, j * stride + term)
                column = _add_scaled_column(column, _load_column(matrix, i * stride + term, stride), factor)
            if i <= j:
                _store_column(matrix, offset, stride, column)
                pivot = 1 / sqrt(maximum(load(matrix, pivot_offset), 1e-300))
            scaled = column[0] * pivot, column[1] * pivot, column[2] * pivot, column[3] * pivot
            _store_column(matrix, offset, stride, scaled)
        store(matrix, pivot_offset, pivot)
        partial_sum = _compute_dot_product(matrix, j * width, one, values, as_intp(0), one, j)
        store(values, j * _LANES, (load(values, j * _LANES) - partial_sum) * pivot)
    for i in range(size - 1, -1, -1):
        partial_sum = _compute_dot_product(
            matrix, (i + 1) * width + i, width, values, i + 1, one, size - i - 1
        )
        store(
            values,
            i * _LANES,
            (load(values, i * _LANES) - partial_sum) * load(matrix, i * (width + 1) * _LANES),
        )


@jit_cached
def _reconstruct_queries(start: int, stop: int, operands: Any, ridge: float, scratch: Any, out: Any) -> None:
    """Compute the weights and residuals of queries [start, stop), `_LANES` at a time."""
    _, rows, indices, query_sqrt_counts = operands
    staged, differences, sqrt_counts, matrix, values, lane_weights, lane_queries = scratch
    weights, residuals = out
    k = indices.shape[1]
    n_features = rows.shape[1]
    zero = as_intp(0)
    one = as_intp(1)
    size = min(k, n_features)
    width = matrix.shape[1]
    # `differences` is (a batch of features, neighbors, lanes), or else (neighbors, all features, lanes).
    neighbor_stride = _LANES if k <= n_features else width * _LANES
    feature_stride = width * _LANES if k <= n_features else _LANES
    batch_size = _FEATURE_BATCH_SIZE if k <= n_features else n_features
    for batch_start in range(start, stop, _LANES):
        for lane in range(_LANES):
            lane_queries[lane] = min(batch_start + lane, stop - 1)
            for j in range(k):
                sqrt_counts[j, lane] = query_sqrt_counts[lane_queries[lane], j]
        for offset in range(0, matrix.size, _LANES):
            store(matrix, offset, broadcast(matrix, 0))
        for first in range(0, n_features, batch_size):
            last = min(first + batch_size, n_features)
            for j in range(k):
                _stage_differences(operands, lane_queries, j, (first, last), staged)
                for feature in range(0, last - first, _LANES):
                    target = j * neighbor_stride + feature * feature_stride
                    transpose_block(staged, feature, staged.shape[1], differences, target, feature_stride)
            _accumulate_gram_matrix(differences, size, last - first if k <= n_features else k, matrix)
        trace = broadcast(matrix, 0)
        for i in range(size):
            trace = trace + load(matrix, i * (width + 1) * _LANES)
        inverse_trace = 1 / maximum(trace, 1e-300)
        for i in range(size):
            for offset in range(i * width * _LANES, (i * width + i + 1) * _LANES, _LANES):
                store(matrix, offset, load(matrix, offset) * inverse_trace)
            store(matrix, i * (width + 1) * _LANES, load(matrix, i * (width + 1) * _LANES) + ridge)
            right_hand_side = (
                load(sqrt_counts, i * _LANES)
                if k <= n_features
                else _compute_dot_product(differences, i, width, sqrt_counts, zero, one, k) * inverse_trace
            )
            store(values, i * _LANES, right_hand_side)
        _solve_cholesky(matrix, size, values)
        for j in range(k):
            if k <= n_features:
                store(lane_weights, j * _LANES, load(values, j * _LANES))
            else:
                explained = _compute_dot_product(differences, j * width, one, values, zero, one, n_features)
                store(lane_weights, j * _LANES, (load(sqrt_counts, j * _LANES) - explained) / ridge)
        inverse = 1 / _compute_dot_product(sqrt_counts, zero, one, lane_weights, zero, one, k)
        for j in range(k):
            store(
                lane_weights,
                j * _LANES,
                load(lane_weights, j * _LANES) * load(sqrt_counts, j * _LANES) * inverse,
            )
        store(values, 0, sqrt(trace * inverse))
        for lane in range(min(_LANES, stop - batch_start)):
            residuals[batch_start + lane] = values[0, lane]
            for j in range(k):
                weights[batch_start + lane, j] = lane_weights[j, lane]


def _reconstruct_slice(start: int, stop: int, operands: Any, ridge: float, out: Any) -> None:
    _, rows, indices, _ = operands
    k = indices.shape[1]
    n_features = rows.shape[1]
    width = _round_up(min(k, n_features), max(_BLOCK_ROWS, _LANES))
    staged_width = _FEATURE_BATCH_SIZE if k <= n_features else _round_up(n_features, WIDE_FLOAT64_LANES)
    n_terms = _FEATURE_BATCH_SIZE if k <= n_features else k
    shapes = (n_terms, width), (k,), (width, width), (width,), (k,)
    differences, *vectors = (allocate_aligned((*shape, _LANES), np.float64) for shape in shapes)
    differences.fill(0)  # the padding takes part in the arithmetic
    staged = allocate_aligned((_LANES, staged_width), np.float64)
    scratch = staged, differences, *vectors, np.empty(_LANES, np.intp)
    _reconstruct_queries(start, stop, operands, ridge, scratch, out)


def _round_up(value: int, multiple: int) -> int:
    return value + -value % multiple


def compute_reconstruction_weights(
    queries: FloatArray, rows: FloatArray, indices: IndexArray, ridge: float, counts: FloatArray | None = None
) -> tuple[FloatArray, FloatArray]:
    """Return the (n_queries, k) weights on `rows[indices]`, and the square root of each minimal objective.

    indices, counts : (n_queries, k). A count of 0 excludes a neighbor. Missing values contribute 0.
    """
    indices = check_neighbor_indices(queries, rows, indices)
    counts = np.ones(indices.shape) if counts is None else np.ascontiguousarray(counts, np.float64)
    if counts.shape != indices.shape or not indices.shape[1] or not rows.shape[1]:
        raise ValueError(
            f"Counts of shape {counts.shape} do not fit: expected nonempty shape {indices.shape}."
        )
    if not ridge > 0:
        raise ValueError(f"The ridge must be above 0, not {ridge}.")
    k = indices.shape[1]
    n_features = rows.shape[1]
    out = np.empty(indices.shape), np.empty(len(indices))
    operands = (as_readonly(queries), as_readonly(rows), indices, np.sqrt(counts))
    run_parallel_slices(
        _reconstruct_slice,
        len(indices),
        2 * k * n_features * (min(k, n_features) + 15),
        operands,
        float(ridge),
        out,
        alignment=8,
    )
    return out
