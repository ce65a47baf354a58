"""Prediction loops of the classifiers: k-nearest-neighbor votes, class residuals, and tree ensembles.

Neighbors are sorted by distance. Each represents `duplicate_counts` identical training rows of one class.
All neighbors tied with the k-th are included.
"""

from typing import Any, NamedTuple

import numpy as np

from inlier._core.candidate_buffer import check_neighbor_indices
from inlier._core.compiler import as_intp, as_readonly, jit_cached, jit_inline
from inlier._utils.parallel import run_parallel_slices
from inlier._utils.typing import Array, FloatArray, IndexArray

_VOTE_TIE_RATIO = 1 - 1e-12
_ROW_BATCH_SIZE = 64
_STEP_COST = 40


class VoteTable(NamedTuple):
    """The class, duplicate count and total vote weight of each unique training row."""

    class_codes: IndexArray
    duplicate_counts: FloatArray
    vote_weights: FloatArray
    n_classes: int


def build_vote_table(
    codes: IndexArray, duplicate_counts: FloatArray, vote_weights: FloatArray, n_classes: int
) -> VoteTable:
    codes = as_readonly(codes, np.intp)
    if (
        not codes.shape == duplicate_counts.shape == vote_weights.shape == (codes.size,)
        or not duplicate_counts.min() >= 1
    ):
        raise ValueError(
            "Expected one class, one count >= 1 and one weight per row, "
            f"got shapes {codes.shape}, {duplicate_counts.shape} and {vote_weights.shape}."
        )
    if not 0 <= codes.min() <= codes.max() < n_classes:
        raise ValueError(f"Expected class codes in [0, {n_classes}), got {codes.min()} to {codes.max()}.")
    return VoteTable(codes, as_readonly(duplicate_counts), as_readonly(vote_weights), int(n_classes))


@jit_inline
def _find_kth_distance(
    distances: FloatArray,
    indices: IndexArray,
    query: int,
    duplicate_counts: FloatArray,
    self_index: int,
    k: int,
) -> float:
    """Return the k-th neighbor distance, counting duplicates; infinite only if no distance is finite."""
    neighbor_count = 0.0
    for rank in range(indices.shape[1]):
        if distances[query, rank] == np.inf and neighbor_count:
            return float(distances[query, rank - 1])
        neighbor_count += duplicate_counts[indices[query, rank]] - (indices[query, rank] == self_index)
        if neighbor_count >= k:
            return float(distances[query, rank])
    return float(distances[query, indices.shape[1] - 1])


@jit_cached
def _count_votes(
    start: int, stop: int, neighbor_data: Any, table: VoteTable, options: Any, out: FloatArray
) -> None:
    """Write the vote fractions of queries [start, stop) to `out` (n_queries, n_classes)."""
    distances, indices, self_indices = neighbor_data
    k, by_distance, tie_tolerance = options
    for query in range(start, stop):
        self_index = self_indices[query]
        max_distance = _find_kth_distance(
            distances, indices, query, table.duplicate_counts, self_index, k
        ) * (1 + tie_tolerance)
        nearest = -1.0
        total_weight = 0.0
        max_vote = 0.0
        end = 0
        while end < indices.shape[1] and distances[query, end] <= max_distance:
            row = indices[query, end]
            distance = distances[query, end]
            end += 1
            if row == self_index and table.duplicate_counts[row] == 1:
                continue
            nearest = distance if nearest < 0 else nearest
            weight = table.vote_weights[row] * (
                1 - 1 / table.duplicate_counts[row] if row == self_index else 1.0
            )
            if by_distance and distance > nearest:
                weight *= nearest / distance
            out[query, table.class_codes[row]] += weight
            total_weight = total_weight + weight
            max_vote = max(max_vote, out[query, table.class_codes[row]])
        winner = -1
        winner_distance = np.inf
        for rank in range(end):
            row = indices[query, rank]
            code = table.class_codes[row]
            if distances[query, rank] > winner_distance:
                break
            if out[query, code] >= max_vote * _VOTE_TIE_RATIO and not (
                row == self_index and table.duplicate_counts[row] == 1
            ):
                winner = code if winner < 0 else min(winner, code)
                winner_distance = min(winner_distance, distances[query, rank] * (1 + tie_tolerance))
        is_tied = False
        for code in range(table.n_classes):
            is_tied |= code != winner and out[query, code] >= max_vote * _VOTE_TIE_RATIO
            out[query, code] = out[query, code] / total_weight if total_weight > 0 else 1 / table.n_classes
        if is_tied and winner >= 0 and total_weight > 0:  # perturb the tie so that argmax selects the winner
            out[query, winner] = max_vote / total_weight * (1 + 1e-15)


def _check_neighbors(
    distances: FloatArray, indices: IndexArray, table: VoteTable
) -> tuple[FloatArray, IndexArray]:
    if distances.shape != indices.shape or not indices.shape[1]:
        raise ValueError(f"Distances of shape {distances.shape} do not fit indices of shape {indices.shape}.")
    return as_readonly(distances), check_neighbor_indices(
        distances[:, :1], table.duplicate_counts[:, None], indices
    )


def compute_vote_fractions(
    distances: FloatArray,
    indices: IndexArray,
    table: VoteTable,
    k: int,
    *,
    weight_by_distance: bool,
    tie_tolerance: float,
    self_indices: IndexArray | None = None,
) -> FloatArray:
    """Return (n_queries, n_classes) vote fractions. Ties go to the nearer class, then to the lower code.

    distances, indices : (n_queries, n_neighbors). With `self_indices`, one duplicate of that training row is
    excluded from each query's vote.
    """
    self_indices = as_readonly(
        np.full(len(indices), -1) if self_indices is None else self_indices.reshape(len(indices)), np.intp
    )
    neighbor_data = *_check_neighbors(distances, indices, table), self_indices
    out = np.zeros((len(indices), table.n_classes))
    options = int(k), bool(weight_by_distance), tie_tolerance
    run_parallel_slices(
        _count_votes,
        len(indices),
        200 * indices.shape[1] + 30 * table.n_classes,
        neighbor_data,
        table,
        options,
        out,
    )
    return out


@jit_cached
def _fill_multiplicities(
    distances: FloatArray,
    indices: IndexArray,
    duplicate_counts: FloatArray,
    k: int,
    tie_tolerance: float,
    out: FloatArray,
) -> None:
    for query in range(len(indices)):
        kth_distance = _find_kth_distance(distances, indices, query, duplicate_counts, as_intp(-1), k)
        remaining_count = float(k)
        tied_count = 0.0
        for rank in range(indices.shape[1]):
            if distances[query, rank] * (1 + tie_tolerance) < kth_distance:
                remaining_count -= duplicate_counts[indices[query, rank]]
            elif distances[query, rank] <= kth_distance * (1 + tie_tolerance):
                tied_count += duplicate_counts[indices[query, rank]]
        for rank in range(indices.shape[1]):
            if distances[query, rank] <= kth_distance * (1 + tie_tolerance):
                fraction = (
                    1.0
                    if distances[query, rank] * (1 + tie_tolerance) < kth_distance
                    else min(remaining_count / tied_count, 1.0)
                )
                out[query, rank] = fraction * duplicate_counts[indices[query, rank]]


def compute_neighbor_multiplicities(
    distances: FloatArray, indices: IndexArray, table: VoteTable, k: int, tie_tolerance: float
) -> FloatArray:
    """Return how many of the k neighbors each entry represents. Ties at the k-th split the remainder."""
    out = np.zeros(indices.shape)
    _fill_multiplicities(
        *_check_neighbors(distances, indices, table), table.duplicate_counts, int(k), tie_tolerance, out
    )
    return out


@jit_cached
def _fill_class_residuals(
    start: int, stop: int, operands: Any, codes: IndexArray, totals: FloatArray, residuals: FloatArray
) -> None:
    queries, rows, indices, weights = operands
    residual_vectors = np.empty((totals.shape[1], rows.shape[1]))
    for query in range(start, stop):
        for rank in range(indices.shape[1]):
            row = indices[query, rank]
            weight = weights[query, rank]
            code = codes[row]
            if weight == 0:
                continue
            if residuals[query, code] == np.inf:
                residuals[query, code] = 0
                for feature in range(rows.shape[1]):
                    residual_vectors[code, feature] = queries[query, feature]
            totals[query, code] += weight
            for feature in range(rows.shape[1]):
                residual_vectors[code, feature] -= weight * rows[row, feature]
        for code in range(totals.shape[1]):
            if residuals[query, code] == 0:
                squared_norm = 0.0
                for feature in range(rows.shape[1]):
                    squared_norm += residual_vectors[code, feature] * residual_vectors[code, feature]
                residuals[query, code] = np.sqrt(squared_norm)


def compute_class_residuals(
    queries: FloatArray, rows: FloatArray, indices: IndexArray, weights: FloatArray, table: VoteTable
) -> tuple[FloatArray, FloatArray]:
    """Return each class's total weight and reconstruction residual norm, both (n_queries, n_classes).

    indices, weights : (n_queries, k). The residual is inf for a class with no neighbor of nonzero weight.
    """
    indices = check_neighbor_indices(queries, rows, indices)
    if weights.shape != indices.shape or len(rows) != len(table.class_codes):
        raise ValueError(
            f"Expected weights of shape {indices.shape} and {len(rows)} class codes, "
            f"got {weights.shape} and {len(table.class_codes)}."
        )
    totals = np.zeros((len(indices), table.n_classes))
    residuals = np.full(totals.shape, np.inf)
    operands = as_readonly(queries), as_readonly(rows), indices, as_readonly(weights)
    cost = indices.shape[1] * (10 * rows.shape[1] + 150)
    run_parallel_slices(
        _fill_class_residuals, len(indices), cost, operands, table.class_codes, totals, residuals
    )
    return totals, residuals


@jit_cached
def _add_leaf_values(
    start: int, stop: int, rows: FloatArray, trees: Array, nodes: Array, values: FloatArray, sums: FloatArray
) -> None:
    # A batch of rows descends one level at a time, so that consecutive loads are independent.
    current_nodes = np.empty(_ROW_BATCH_SIZE, np.uint32)
    for batch_start in range(start, stop, _ROW_BATCH_SIZE):
        batch = rows[batch_start : min(batch_start + _ROW_BATCH_SIZE, stop)]
        totals = sums[batch_start:]
        for tree in range(len(trees)):
            current_nodes[:] = trees[tree, 0]
            for _ in range(trees[tree, 1]):
                for row in range(len(batch)):
                    node = current_nodes[row]
                    value = batch[row, nodes[node, 0]]
                    current_nodes[row] = nodes[node, 1 + (value > values[node]) + 2 * (value != value)]
            for row in range(len(batch)):
                totals[row, trees[tree, 2]] += values[current_nodes[row]]


def sum_leaf_values(
    rows: FloatArray, trees: Array, nodes: Array, values: FloatArray, n_outputs: int
) -> FloatArray:
    """Return the (n_rows, n_outputs) sums of leaf values. Indices are not bounds-checked.

    trees : (n_trees, 3) of (root, depth, output column)
    nodes : (n_nodes, 4) of (feature, child if <= `values[node]`, child if greater, child if missing).
    The children of a leaf are the leaf itself.
    """
    sums = np.zeros((len(rows), n_outputs))
    operands = (
        as_readonly(rows),
        as_readonly(trees, np.uint32),
        as_readonly(nodes, np.uint32),
        as_readonly(values),
    )
    run_parallel_slices(
        _add_leaf_values,
        len(rows),
        _STEP_COST * float(trees[:, 1].sum()),
        *operands,
        sums,
        alignment=_ROW_BATCH_SIZE,
    )
    return sums
