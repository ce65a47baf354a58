"""Working-set decomposition and safe screening for the QP solver.

Screening skips the exact gradient of samples with `alpha == 0` whose lower bound satisfies the KKT
conditions. For the bound, the support vectors are grouped around seeds, each weighted by its kernel with its
seed s. By Jensen's inequality, a group with total weight w and mean m contributes at least
w k(m, x) / k(m, s) to the Gaussian kernel sum at x, with equality at s. A few hundred means thus bound the
sum over thousands of support vectors, tightly unless the bandwidth is small.
"""

import math
from typing import Any

import numpy as np

from inlier._algorithms.kernels import GramOperator, KernelGram, KernelOperands
from inlier._core.candidate_buffer import compute_exact_distance
from inlier._core.compiler import as_intp, as_readonly, jit_cached
from inlier._core.compute import (
    TERM_SQUARED_DIFFERENCE,
    TILE_SIZE,
    PairwiseFormula,
    compute_kkt_violations,
    compute_pairwise,
    optimize_block,
    prepare_rows,
)
from inlier._data.samples import get_complement_indices
from inlier._utils.typing import Array, FloatArray, IndexArray

# Violators added to a block per direction. The number grows while most of them change.
_MIN_PER_DIRECTION = 96
_MAX_PER_DIRECTION = 256
_MAX_BLOCK_SIZE = 768
_MAX_STALLED_ROUNDS = 100
_GROUP_COUNT_FACTOR = 2.5  # groups per sqrt(n_support); the benchmark time is flat from 1.7 to 4
_MAX_EXPONENT = 200  # rows with a larger exponent are excluded, so that no group weight overflows
_MIN_MEAN_GROUP_SIZE = 3  # limits the cost of an ineffective bound to a third of the exact product
_MIN_SCREENING_OPERATIONS = 5e7
_MIN_ESTIMATION_OPERATIONS = 5e8  # operations of the exact product
_ROW_BATCH_SIZE = 2048
_VALIDATION_SAMPLE_SIZE = 512
_MAX_ESTIMATE_ERROR = 0.03  # relative to the interquartile range; about 1.5 percentiles of rank


def multiply_sparse_weights(
    gram: GramOperator, weights: FloatArray, rows: IndexArray | None = None
) -> FloatArray:
    """Return `Q[rows] @ weights` (default: all rows), skipping the zero weights."""
    nonzero = (weights != 0).nonzero()[0]  # nonzero is much faster on booleans
    if not len(nonzero):
        return np.zeros(len(gram.diagonal if rows is None else rows))
    return gram.multiply_vector(nonzero, weights[nonzero], rows)


class WorkingSetSolver:
    """Decomposition solver that holds at most `cache_size` megabytes of Q.

    With few free variables the problem is ill-conditioned, and a small KKT gap can hide a larger error in the
    other gradients. In that case the tolerance is divided by `polish`, at little cost.
    """

    def __init__(self, gram: GramOperator, cache_size: float, polish: float) -> None:
        self.gram = gram
        self.polish = polish
        self.max_block_size = int(min(max(math.sqrt(cache_size * 2**20 / 8), 64), _MAX_BLOCK_SIZE))

    def optimize_variables(
        self,
        rows: IndexArray | None,
        alpha: FloatArray,
        gradient: FloatArray,
        lower: FloatArray,
        upper: FloatArray,
        tolerance: float,
    ) -> tuple[float, float]:
        """Optimize `alpha` and `gradient` in place, and return the lower and upper end of the KKT gap.

        All arrays have one entry per index in `rows`, or per row of Q if `rows` is None.
        """
        n_variables = len(alpha)
        row_indices = np.arange(n_variables) if rows is None else rows
        keys = np.empty((2, n_variables))
        best_gap = np.inf
        stalled_rounds = 0
        changed_count = 0
        while True:
            low, high, free_count = compute_kkt_violations(gradient, alpha, lower, upper, keys)
            gap = high - low
            target_gap = tolerance / (self.polish if free_count <= _MAX_PER_DIRECTION else 1)
            if gap < 0.99 * best_gap:
                best_gap = gap
                stalled_rounds = 0
            else:
                stalled_rounds += 1
            if (
                not gap > target_gap
                or stalled_rounds > _MAX_STALLED_ROUNDS + 10 * n_variables // self.max_block_size
            ):
                return low, high
            per_direction = min(
                max(2 * changed_count, free_count, _MIN_PER_DIRECTION),
                _MAX_PER_DIRECTION,
                self.max_block_size // 2,
            )
            working_set, is_nested = self._select_working_set(
                keys, (low + high) / 2, free_count, per_direction
            )
            block_alpha = alpha[working_set]
            block_gradient = gradient[working_set]
            block_rows = row_indices[working_set]
            # The subproblem's tolerance scales with the global gap, to avoid solving it too accurately.
            if is_nested:
                block_tolerance = max(tolerance, gap / 100) if free_count > _MAX_PER_DIRECTION else tolerance
                self.optimize_variables(
                    block_rows,
                    block_alpha,
                    block_gradient,
                    lower[working_set],
                    upper[working_set],
                    block_tolerance,
                )
            else:
                block_tolerance = (
                    0.9 * target_gap
                    if len(working_set) == n_variables
                    else max(target_gap / 2, gap / (20 if free_count > per_direction else 500))
                )
                optimize_block(
                    self.gram.compute_block(block_rows, block_rows),
                    block_gradient,
                    block_alpha,
                    lower[working_set],
                    upper[working_set],
                    block_tolerance,
                )
            change = block_alpha - alpha[working_set]
            changed = (change != 0).nonzero()[0]
            if not (changed_count := len(changed)):
                return low, high
            alpha[working_set] = block_alpha
            if is_nested:
                outside = get_complement_indices(n_variables, working_set)
                gradient[working_set] = block_gradient
                gradient[outside] += self.gram.multiply_vector(
                    block_rows[changed], change[changed], row_indices[outside]
                )
            else:
                gradient += self.gram.multiply_vector(block_rows[changed], change[changed], rows)

    def _select_working_set(
        self, keys: FloatArray, gap_midpoint: float, free_count: int, per_direction: int
    ) -> tuple[IndexArray, bool]:
        """Return the next working set, and whether it needs further decomposition. keys : (2, n_variables)"""
        n_variables = keys.shape[1]
        if n_variables <= min(5 * per_direction, self.max_block_size):
            return np.arange(n_variables), False
        is_free = keys[0] == -keys[1]
        if n_variables > 3 * self.max_block_size and 10 * free_count < 7 * n_variables:
            boundary = (
                np.partition(keys[0][is_free], free_count // 2)[free_count // 2]
                if free_count
                else gap_midpoint
            )
            violator_counts = [
                np.count_nonzero((direction_keys < threshold) & ~is_free)
                for direction_keys, threshold in ((keys[0], boundary), (keys[1], -boundary))
            ]
            counts = [
                int(violator_count) // 2 + free_count // 20 + _MAX_PER_DIRECTION
                for violator_count in violator_counts
            ]
            if 10 * (sum(counts) + free_count) < 7 * n_variables:
                return _add_worst_violators(is_free, np.where(is_free, np.inf, keys), counts), True
        if free_count + 2 * per_direction <= self.max_block_size:
            return _add_worst_violators(
                is_free, np.where(is_free, np.inf, keys), [per_direction, per_direction]
            ), False
        return _add_worst_violators(
            np.zeros(n_variables, np.bool_), keys, [per_direction, per_direction]
        ), False


def _add_worst_violators(is_selected: Array, keys: FloatArray, counts: list[int]) -> IndexArray:
    """Return the indices in `is_selected`, plus up to `counts[i]` with the smallest finite `keys[i]`."""
    for direction_keys, max_count in zip(keys, counts, strict=True):
        violators = (direction_keys < np.inf).nonzero()[0]
        if len(violators) > max_count:
            values = direction_keys[violators]
            violators = violators[values <= np.partition(values, max_count - 1)[max_count - 1]]
        is_selected[
            violators
            if len(violators) <= max_count
            else violators[direction_keys[violators].argsort(kind="stable")[:max_count]]
        ] = True
    return is_selected.nonzero()[0]


def compute_product_lower_bounds(
    gram: GramOperator, weights: FloatArray, rows: IndexArray
) -> FloatArray | None:
    """Return lower bounds on `Q[rows] @ weights`, or None if they are unavailable or not much cheaper."""
    if not isinstance(gram, KernelGram) or gram.operands.kernel.name != "rbf" or weights.min() < 0:
        return None
    support = (weights > 0).nonzero()[0]
    operands = gram.operands
    n_groups = TILE_SIZE * max(1, round(_GROUP_COUNT_FACTOR * math.sqrt(len(support)) / TILE_SIZE))
    if (
        len(support) < _MIN_MEAN_GROUP_SIZE * n_groups
        or _count_operations(gram, len(support), len(rows)) < _MIN_SCREENING_OPERATIONS
    ):
        return None
    # In canonical row order, any prefix is a representative sample.
    means, group_weights = _summarize_groups(operands, support, weights, support[:n_groups])
    sources = KernelOperands(operands.kernel, means, operands.center, operands.use_float64).prepare_sources(
        np.arange(len(means)), group_weights * (1 - 10 * gram.relative_error)
    )
    return operands.compute_sums(sources, rows)


def _count_operations(gram: KernelGram, n_columns: int, n_rows: int) -> int:
    return n_columns * n_rows * (len(gram.operands.center) + 8)


@jit_cached
def _add_to_groups(
    rows: FloatArray, support: IndexArray, weights: FloatArray, labels: IndexArray, gamma: float, groups: Any
) -> None:
    """Accumulate each group's kernel-weighted total and offset from its seed. labels : (n_support,)"""
    seeds, totals, shifts = groups
    for index in range(len(support)):
        row = support[index]
        group = labels[index]
        exponent = (
            gamma * compute_exact_distance(as_intp(TERM_SQUARED_DIFFERENCE), rows, row, seeds, group) ** 2
        )
        if exponent < _MAX_EXPONENT:
            weight = weights[row] * math.exp(-exponent)
            totals[group] += weight
            for feature in range(rows.shape[1]):
                shifts[group, feature] += weight * (rows[row, feature] - seeds[group, feature])


def _summarize_groups(
    operands: KernelOperands, support: IndexArray, weights: FloatArray, seeds: IndexArray
) -> tuple[FloatArray, FloatArray]:
    """Assign each support vector to its nearest seed. Return the groups' means and effective weights."""
    seed_rows = prepare_rows(operands.scaled_rows, seeds)
    gamma = operands.kernel.gamma
    origins = operands.rows[seeds]
    totals = np.zeros(len(seeds))
    shifts = np.zeros(origins.shape)
    for start in range(0, len(support), _ROW_BATCH_SIZE):
        batch = support[start : start + _ROW_BATCH_SIZE]
        labels = compute_pairwise(
            PairwiseFormula(TERM_SQUARED_DIFFERENCE),
            operands.scaled_rows,
            seed_rows,
            query_indices=batch,
            padded=True,
        ).argmin(axis=1)
        _add_to_groups(
            as_readonly(operands.rows), batch, as_readonly(weights), labels, gamma, (origins, totals, shifts)
        )
    shifts /= np.maximum(totals, 1e-300)[:, None]
    return origins + shifts, totals * np.exp(gamma * np.einsum("ij,ij->i", shifts, shifts))


def estimate_product(
    gram: GramOperator, weights: FloatArray, rows: IndexArray, bounds: FloatArray
) -> FloatArray:
    """Return `Q[rows] @ weights`, or bias-corrected `bounds` if they are accurate on a validation sample."""
    assert isinstance(gram, KernelGram)
    if (
        len(rows) < 4 * _VALIDATION_SAMPLE_SIZE
        or _count_operations(gram, int(np.count_nonzero(weights)), len(rows)) < _MIN_ESTIMATION_OPERATIONS
    ):
        return multiply_sparse_weights(gram, weights, rows)
    exact = multiply_sparse_weights(gram, weights, rows[:_VALIDATION_SAMPLE_SIZE])
    sample_bounds = bounds[:_VALIDATION_SAMPLE_SIZE]
    correction = np.polynomial.Polynomial.fit(sample_bounds, exact - sample_bounds, 2)
    error = math.sqrt(np.mean((sample_bounds + correction(sample_bounds) - exact) ** 2))
    if not error < _MAX_ESTIMATE_ERROR * np.ptp(np.quantile(exact, [0.25, 0.75])):
        return np.append(exact, multiply_sparse_weights(gram, weights, rows[_VALIDATION_SAMPLE_SIZE:]))
    remaining_bounds = bounds[_VALIDATION_SAMPLE_SIZE:]
    return np.append(
        exact,
        remaining_bounds
        + np.maximum(correction(remaining_bounds.clip(sample_bounds.min(), sample_bounds.max())), 0),
    )
