"""The QP solver: minimize a'Qa / 2 + p'a subject to sum(a) = 1 and lower <= a <= upper.

A model fitted on a subsample ranks the rows, and the subproblem of the rows near the boundary is solved
first. `WorkingSetSolver` then continues from that nearly optimal point until the KKT conditions hold for all
rows. For rows far inside the boundary, a lower bound on the gradient suffices (safe screening).
"""

import math
import warnings
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from inlier._algorithms.kernels import GramOperator
from inlier._algorithms.working_set import (
    WorkingSetSolver,
    compute_product_lower_bounds,
    estimate_product,
    multiply_sparse_weights,
)
from inlier._core.compute import fill_to_upper_bounds
from inlier._data.samples import get_complement_indices
from inlier._utils.linalg import limit_blas_threads
from inlier._utils.typing import FloatArray, IndexArray

_MIN_ROWS_FOR_SUBSAMPLING = 2500
_INITIAL_SAMPLE_SIZE = 64
_MIN_DIFFUSE_FREE_COUNT = 256
_MAX_HULL_ROWS = 128
_RIDGE = 1e-3
_ROW_BATCH_SIZE = 4096


@dataclass(frozen=True)
class QPProblem:
    gram: GramOperator
    linear_term: FloatArray
    lower_bounds: FloatArray
    upper_bounds: FloatArray


@dataclass(frozen=True)
class QPSolution:
    problem: QPProblem
    alpha: FloatArray
    gradient_lower_bounds: FloatArray  # Qa + p, except for a lower bound at `screened_indices`
    boundary_gradient: float  # gradient of the free variables; minimal among those below their upper bound
    screened_indices: IndexArray = field(default_factory=lambda: np.empty(0, np.intp))  # all have alpha == 0

    @cached_property
    def gradient(self) -> FloatArray:
        """Qa + p."""
        gradient = self.gradient_lower_bounds.copy()
        screened = self.screened_indices
        if len(screened):
            gradient[screened] = (
                multiply_sparse_weights(self.problem.gram, self.alpha, screened)
                + self.problem.linear_term[screened]
            )
        return gradient

    def estimate_gradient(self) -> FloatArray:
        """Return Qa + p, with approximate values at `screened_indices` if those are much cheaper."""
        gradient = self.gradient_lower_bounds.copy()
        screened = self.screened_indices
        linear = self.problem.linear_term[self.screened_indices]
        if len(screened):
            gradient[screened] = (
                estimate_product(self.problem.gram, self.alpha, screened, gradient[screened] - linear)
                + linear
            )
        return gradient

    @property
    def support_indices(self) -> IndexArray:
        return np.flatnonzero(self.alpha)

    @property
    def free_indices(self) -> IndexArray:
        return np.flatnonzero(
            (self.alpha > self.problem.lower_bounds) & (self.alpha < self.problem.upper_bounds)
        )


def solve_qp(
    problem: QPProblem,
    tolerance: float,
    *,
    start: QPSolution | FloatArray | None = None,
    cache_size: float = 200,
    polish: float = 1,
) -> QPSolution:
    """Solve `problem` until the maximal KKT violation of any pair of variables is within `tolerance`.

    `start` is the solution, or only the `alpha`, of a similar problem on the same rows; it may be
    infeasible. `cache_size` limits the part of Q in memory, in megabytes. If few variables are free,
    `tolerance` is divided by `polish`.
    """
    if problem.upper_bounds.sum() < 1 - 1e-9 or (problem.lower_bounds > problem.upper_bounds).any():
        raise ValueError(
            "The bounds leave no solution: expected lower <= upper and upper bounds that sum to at least 1, "
            f"got a sum of {problem.upper_bounds.sum():g}."
        )
    solver = WorkingSetSolver(problem.gram, cache_size, polish)
    if start is None:
        alpha, gradient, screened = _compute_cold_start(problem, solver, tolerance, None)
    else:
        alpha, gradient = _compute_warm_start(problem, start)
        screened = np.empty(0, np.intp)
    low, high, screened = _optimize_with_screening(problem, solver, tolerance, alpha, gradient, screened)
    if not high - low <= tolerance:
        message = f"The solver stalled with a gap of {high - low:.1e}, above its tolerance of {tolerance:.1e}"
        warnings.warn(f"{message}: scale the features, or raise tol.", ConvergenceWarning, stacklevel=2)
    boundary = high if low == np.inf else min(low, (low + high) / 2)
    return QPSolution(
        problem, alpha, gradient, boundary - problem.gram.relative_error * abs(boundary), screened
    )


def _optimize_with_screening(
    problem: QPProblem,
    solver: WorkingSetSolver,
    tolerance: float,
    alpha: FloatArray,
    gradient: FloatArray,
    screened: IndexArray,
) -> tuple[float, float, IndexArray]:
    """Optimize in place until all rows satisfy KKT. Return the gap's ends and the still screened indices."""
    gram = problem.gram
    while len(screened):
        rows = get_complement_indices(len(alpha), screened)
        previous_alpha = alpha[rows]
        active_alpha = alpha[rows]
        active_gradient = gradient[rows]
        low, high = solver.optimize_variables(
            rows,
            active_alpha,
            active_gradient,
            problem.lower_bounds[rows],
            problem.upper_bounds[rows],
            tolerance,
        )
        change = active_alpha - previous_alpha
        bounds = gradient[screened]
        boundary = max(low, high)
        # By Cauchy-Schwarz, no Gaussian kernel sum changes by more than the model's feature-space step.
        squared_step = (change * (active_gradient - gradient[rows])).sum()
        drift = math.sqrt(max(squared_step, 0) + gram.relative_error * np.abs(change).sum())
        alpha[rows] = active_alpha
        gradient[rows] = active_gradient
        changed = (change != 0).nonzero()[0]
        if np.count_nonzero(bounds - drift <= boundary) * np.count_nonzero(active_alpha) <= len(
            screened
        ) * len(changed):
            bounds -= drift
        elif len(changed):
            bounds += gram.multiply_vector(rows[changed], change[changed], screened)
        gradient[screened] = bounds
        is_screened = bounds > boundary
        if is_screened.all():
            return low, high, screened
        unscreened = screened[~is_screened]
        screened = screened[is_screened]
        gradient[unscreened] = (
            multiply_sparse_weights(gram, alpha, unscreened) + problem.linear_term[unscreened]
        )
    return *solver.optimize_variables(
        None, alpha, gradient, problem.lower_bounds, problem.upper_bounds, tolerance
    ), screened


def _compute_cold_start(
    problem: QPProblem, solver: WorkingSetSolver, tolerance: float, rows: IndexArray | None
) -> tuple[FloatArray, FloatArray, IndexArray]:
    """Return a nearly optimal `alpha`, its gradient and the screened indices. `rows` is a prefix or None."""
    gram = problem.gram
    n_rows = len(problem.upper_bounds if rows is None else rows)
    linear, lower, upper = _get_prefix_problem(problem, n_rows)
    bounded_count = n_rows / upper.sum()
    pilot_alpha, partial_gradient, free_count = _fit_pilot_model(
        problem, solver, tolerance, n_rows, bounded_count
    )
    expected_support_count = min(int(free_count * math.sqrt(n_rows / len(pilot_alpha))), n_rows - 1)
    is_diffuse = free_count > _MIN_DIFFUSE_FREE_COUNT and expected_support_count > bounded_count
    support_count = int(np.count_nonzero(pilot_alpha))

    def compute_margin(boundary_rank: float) -> int:
        """Return the number of ranks around `boundary_rank` within which the ranking may be wrong."""
        return int(3 * boundary_rank / math.sqrt(support_count)) + 150 + 10 * free_count

    boundary_rank = support_count * n_rows // len(pilot_alpha)
    scores, order = _rank_rows(
        gram,
        linear,
        pilot_alpha,
        partial_gradient,
        1 if is_diffuse else (boundary_rank + compute_margin(boundary_rank)) / n_rows,
    )
    alpha = np.zeros(n_rows)
    if is_diffuse:  # small bandwidth: spread the weight over many rows, decreasing with rank
        margins = np.maximum(scores[order[expected_support_count]] - scores, 0)
        alpha = np.minimum(margins / max(margins.sum(), 1e-300), upper)
    boundary_rank = fill_to_upper_bounds(alpha, order, upper, max(1 - alpha.sum(), 0))
    boundary_rows = order[
        max(boundary_rank - compute_margin(boundary_rank), 0) : boundary_rank + compute_margin(boundary_rank)
    ]
    if is_diffuse or n_rows < _MIN_ROWS_FOR_SUBSAMPLING or 2 * len(boundary_rows) > n_rows:
        return alpha, multiply_sparse_weights(gram, alpha, rows) + linear, np.empty(0, np.intp)

    is_active = (alpha != 0) | (lower != 0)
    is_active[boundary_rows] = True
    active = is_active.nonzero()[0]
    inactive = (~is_active).nonzero()[0]
    gradient = np.empty(n_rows)
    active_alpha = alpha[active]
    partial_gradient = multiply_sparse_weights(gram, alpha, active) + linear[active]
    _, boundary = solver.optimize_variables(
        active, active_alpha, partial_gradient, lower[active], upper[active], tolerance
    )
    alpha[active] = active_alpha
    gradient[active] = partial_gradient
    screened = np.empty(0, np.intp)
    if rows is None and (bounds := compute_product_lower_bounds(gram, alpha, inactive)) is not None:
        bounds += linear[inactive]
        gradient[inactive] = bounds
        screened = inactive[bounds > boundary]
        inactive = inactive[bounds <= boundary]
    gradient[inactive] = multiply_sparse_weights(gram, alpha, inactive) + linear[inactive]
    return alpha, gradient, screened


def _rank_rows(
    gram: GramOperator,
    linear: FloatArray,
    pilot_alpha: FloatArray,
    pilot_gradient: FloatArray,
    fraction: float,
) -> tuple[FloatArray, IndexArray]:
    """Return the pilot model's gradients and their argsort, both exact only in the lowest `fraction`."""
    scores = linear.copy()
    remaining = np.arange(len(pilot_gradient), len(linear))
    cutoff = np.inf
    scores[: len(pilot_gradient)] = pilot_gradient
    scores[: len(pilot_alpha)] -= (
        pilot_alpha * gram.diagonal[: len(pilot_alpha)]
    )  # remove the bias of each row's self-term
    if (cutoff_rank := int(fraction * len(pilot_gradient))) < len(pilot_gradient) // 2:
        cutoff = np.partition(scores[: len(pilot_gradient)], cutoff_rank)[cutoff_rank]
    if cutoff < np.inf and (bounds := compute_product_lower_bounds(gram, pilot_alpha, remaining)) is not None:
        scores[len(pilot_gradient) :] += bounds
        remaining = remaining[scores[len(pilot_gradient) :] <= cutoff]
        scores[remaining] = linear[remaining] + multiply_sparse_weights(gram, pilot_alpha, remaining)
    else:
        scores[len(pilot_gradient) :] += multiply_sparse_weights(gram, pilot_alpha, remaining)
    is_low = scores <= cutoff
    low_indices = is_low.nonzero()[0]
    return scores, np.concatenate([low_indices[scores[low_indices].argsort()], (~is_low).nonzero()[0]])


def _fit_pilot_model(
    problem: QPProblem, solver: WorkingSetSolver, tolerance: float, n_rows: int, bounded_count: float
) -> tuple[FloatArray, FloatArray, int]:
    """Fit a subsample of the first `n_rows` rows. Return `alpha`, its gradient and the free count."""
    sample = np.arange(int(n_rows * min(0.2, math.sqrt(40 / bounded_count))))
    if n_rows < _MIN_ROWS_FOR_SUBSAMPLING or not problem.upper_bounds[: len(sample)].any():
        size = min(n_rows, _INITIAL_SAMPLE_SIZE)
        return np.full(size, 1 / size), np.empty(0), 0
    _, lower, upper = _get_prefix_problem(problem, len(sample))
    pilot_alpha, gradient, _ = _compute_cold_start(problem, solver, 10 * tolerance, sample)
    solver.optimize_variables(sample, pilot_alpha, gradient, lower, upper, 100 * tolerance)
    return pilot_alpha, gradient, int(np.count_nonzero((pilot_alpha > 0) & (pilot_alpha < upper)))


def _get_prefix_problem(problem: QPProblem, n_rows: int) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the linear term and bounds of the first `n_rows` rows, preserving the upper bounds' sum."""
    upper = problem.upper_bounds[:n_rows]
    if n_rows == len(problem.upper_bounds):
        return problem.linear_term, problem.lower_bounds, upper
    return problem.linear_term[:n_rows], np.zeros(n_rows), upper * (problem.upper_bounds.sum() / upper.sum())


def _compute_warm_start(problem: QPProblem, start: QPSolution | FloatArray) -> tuple[FloatArray, FloatArray]:
    """Clip `start` to the bounds, and restore sum(alpha) = 1 in gradient order. Return alpha and gradient."""
    gram = problem.gram
    previous_alpha = start.alpha if isinstance(start, QPSolution) else start
    if previous_alpha.shape != problem.upper_bounds.shape:
        raise ValueError(f"start has shape {previous_alpha.shape}; expected {problem.upper_bounds.shape}.")
    alpha = np.clip(previous_alpha, problem.lower_bounds, problem.upper_bounds)
    if isinstance(start, QPSolution) and start.problem.gram is gram:
        gradient = start.gradient + (problem.linear_term - start.problem.linear_term)
    else:
        previous_alpha = alpha.copy()
        gradient = multiply_sparse_weights(gram, alpha) + problem.linear_term
    excess = alpha.sum() - 1
    if excess < -1e-12:
        fill_to_upper_bounds(alpha, gradient.argsort(), problem.upper_bounds, -excess)
    elif excess > 1e-12:
        alpha = -alpha
        fill_to_upper_bounds(alpha, gradient.argsort()[::-1], -problem.lower_bounds, excess)
        alpha = -alpha
    if np.count_nonzero(alpha != previous_alpha) < np.count_nonzero(alpha):
        return alpha, gradient + multiply_sparse_weights(gram, alpha - previous_alpha)
    return alpha, multiply_sparse_weights(gram, alpha) + problem.linear_term


def solve_along_path(
    previous: QPSolution | None, problem: QPProblem, tolerance: float, cache_size: float, polish: float
) -> QPSolution:
    """Solve the next problem on a regularization path, such as increasing nu, starting from `previous`."""
    return solve_qp(
        problem, tolerance, start=_rescale_warm_start(previous, problem), cache_size=cache_size, polish=polish
    )


def _rescale_warm_start(previous: QPSolution | None, problem: QPProblem) -> QPSolution | None:
    """Return a warm start for `problem` from the `previous` solution.

    If the upper bounds shrink uniformly and most weight is at a bound, `alpha` is scaled by the same factor.
    The gradient then scales too, so kernel values are needed only for rows that receive the missing weight.
    """
    if previous is None or previous.problem.gram is not problem.gram:
        return previous
    previous_problem = previous.problem
    is_at_bound = previous.alpha == previous.problem.upper_bounds
    factor = float(problem.upper_bounds.sum() / previous_problem.upper_bounds.sum())
    is_uniform = (
        np.abs(problem.upper_bounds - factor * previous_problem.upper_bounds).max()
        < 1e-14 * problem.upper_bounds.max()
    )
    if factor >= 1 or not is_uniform or previous.alpha @ is_at_bound < 0.5:
        return previous
    alpha = np.where(is_at_bound, problem.upper_bounds, factor * previous.alpha)
    return QPSolution(
        previous_problem,
        alpha,
        factor * (previous.gradient - previous_problem.linear_term) + previous_problem.linear_term,
        previous.boundary_gradient,
    )


@limit_blas_threads()
def estimate_held_out_gradient(solution: QPSolution) -> FloatArray:
    """Estimate each row's leave-one-out gradient with the span rule of Vapnik and Chapelle.

    Removing a support vector redistributes its weight to the free support vectors. Its gradient decreases by
    its weight times its squared feature-space distance to their affine hull. If there are many free support
    vectors, the hull is approximated by the nearest ones.
    """
    gram = solution.problem.gram
    support = solution.support_indices
    free = solution.free_indices
    if len(free) < 2:
        free = support[
            np.abs(solution.gradient_lower_bounds[support] - solution.boundary_gradient).argsort()[:2]
        ]
    spans = np.empty(len(support))
    if len(free) <= _MAX_HULL_ROWS:
        spans[:] = compute_squared_spans(gram, support, free)
    else:
        anchors = free[: min(2 * len(free) // _MAX_HULL_ROWS, 32)]
        nearest_anchors = np.concatenate(
            [
                _compute_relative_distances(gram, batch, anchors).argmin(axis=1)
                for batch in _split_into_batches(support)
            ]
        )
        hulls = _compute_relative_distances(gram, anchors, free).argpartition(_MAX_HULL_ROWS, axis=1)[
            :, :_MAX_HULL_ROWS
        ]
        for anchor in np.unique(nearest_anchors):
            spans[nearest_anchors == anchor] = compute_squared_spans(
                gram, support[nearest_anchors == anchor], free[hulls[anchor]]
            )
    gradient = solution.estimate_gradient()
    gradient[support] -= solution.alpha[support] * spans
    return gradient


def _split_into_batches(rows: IndexArray) -> list[IndexArray]:
    return [rows[start : start + _ROW_BATCH_SIZE] for start in range(0, len(rows), _ROW_BATCH_SIZE)]


def _compute_relative_distances(gram: GramOperator, rows: IndexArray, columns: IndexArray) -> FloatArray:
    """Return squared feature-space distances up to an additive constant per row."""
    column_diagonal = gram.diagonal[columns]
    return np.asarray(
        (column_diagonal - column_diagonal.min()) - 2 * gram.compute_block(rows, columns)[:, : len(columns)]
    )


def compute_squared_spans(gram: GramOperator, rows: IndexArray, hull: IndexArray) -> FloatArray:
    """Return the squared feature-space distance from each of `rows` to the affine hull of `hull`."""
    size = len(hull)
    ridge = _RIDGE * gram.tolerance_scale
    if size < 2:
        return np.zeros(len(rows))
    bordered = np.ones((size + 1, size + 1))
    bordered[:size, :size] = gram.compute_block(hull, hull, use_float64=True)[:, :size] + ridge * np.eye(size)
    bordered[size, size] = 0
    inverse = np.linalg.inv(bordered)
    explained = []
    for batch in _split_into_batches(rows):
        right_hand_sides = np.ones((len(batch), size + 1))
        right_hand_sides[:, :size] = gram.compute_block(batch, hull, use_float64=True)[:, :size]
        explained.append(np.einsum("ij,ij->i", right_hand_sides @ inverse, right_hand_sides))
    spans: FloatArray = gram.diagonal[rows] - np.concatenate(explained)
    _, members, hull_positions = np.intersect1d(rows, hull, assume_unique=True, return_indices=True)
    spans[members] = 1 / inverse.diagonal()[hull_positions] - ridge  # leave-one-out distance of a hull member
    return np.maximum(spans, 0)
