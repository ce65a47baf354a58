"""The log-determinant (D-optimal design) solver.

Maximize log det(M) + bonus'u with M = sum(u_i f_i f_i') + diag(ridge), subject to sum(u) = 1 and
0 <= u <= upper. The gradient is the leverage f_i' M^-1 f_i plus the bonus, and the Hessian has entries
-(f_i' M^-1 f_j)², so each Newton step is a QP. Large problems are initialized from a fifth of the rows and
optimized on working sets near the boundary, until the KKT conditions hold for all rows.
"""

import warnings
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import brentq
from sklearn.exceptions import ConvergenceWarning

from inlier._algorithms import qp
from inlier._algorithms.kernels import GramOperator, PrecomputedGram
from inlier._algorithms.low_rank import (
    NystromBasis,
    compute_scatter_matrix,
    compute_squared_norms,
    fit_nystrom_basis,
)
from inlier._algorithms.qp import compute_squared_spans
from inlier._core.compute import (
    TILE_SIZE,
    compute_kkt_violations,
    fill_to_upper_bounds,
    get_padded_length,
    optimize_block,
)
from inlier._data.samples import make_batch_slices, sum_weights_by_label
from inlier._utils.linalg import compute_inverse_cholesky, compute_pivoted_cholesky
from inlier._utils.typing import Array, FloatArray, IndexArray

_MAX_DENSE_ROWS = 1000
_MAX_PRECOMPUTED_ROWS = 4000
_MAX_NEWTON_STEPS = 200
_MAX_GRADIENT_STEPS = 40
_MAX_HULL_ROWS = 2000
_MAX_FULLY_ACTIVE_ROWS = 250
_INITIAL_RANK = 64
_INITIAL_TOLERANCE = 0.02


@dataclass(frozen=True)
class Design:
    """The result of `solve_log_det`."""

    features: FloatArray
    bonus: FloatArray
    upper_bounds: FloatArray
    weights: FloatArray
    root: FloatArray  # root' root is the inverse of M
    gradient: FloatArray
    boundary_gradient: float  # maximal gradient among the rows below their upper bound

    def estimate_held_out_gradient(self) -> FloatArray:
        """Estimate each row's leave-one-out gradient."""
        support = np.flatnonzero(self.weights)
        weights = self.weights[support]
        gram = _SquaredGram(self.features[support] @ self.root.T)
        # The span rule of `qp.estimate_held_out_gradient`, without its nearest-neighbor approximation.
        gradient = self.gradient.copy()
        free = np.flatnonzero(weights < self.upper_bounds[support])
        spans = (
            compute_squared_spans(gram, np.arange(len(support)), free[:_MAX_HULL_ROWS])
            if len(free) > 1
            else gram.diagonal
        )
        increase = weights * spans
        # `increase` is the first term of a geometric series, whose sum is exact if no other weight changes.
        leverages = np.maximum(gradient[support] - self.bonus[support], 1e-300)
        gradient[support] += increase / np.maximum(1 - increase / leverages, 1e-9)
        return gradient


class _SquaredGram:
    """The matrix of (f_i'f_j) ** 2."""

    relative_error = 1e-13

    def __init__(self, features: FloatArray) -> None:
        self.features = features
        self.diagonal = compute_squared_norms(features) ** 2
        self.tolerance_scale = max(float(np.median(self.diagonal)), 1e-290)

    def multiply_vector(
        self, columns: IndexArray, weights: FloatArray, rows: IndexArray | None = None
    ) -> FloatArray:
        sources = self.features[columns]
        targets = self.features if rows is None else self.features[rows]
        if len(columns) < sources.shape[1]:
            return np.asarray(np.square(targets @ sources.T) @ weights)
        return np.asarray(np.einsum("ij,ij->i", targets @ ((sources.T * weights) @ sources), targets))

    def compute_block(self, rows: IndexArray, columns: IndexArray, use_float64: bool = False) -> Array:
        padded = np.zeros((get_padded_length(len(columns)), self.features.shape[1]))
        padded[: len(columns)] = self.features[columns]
        products = self.features[rows] @ padded.T
        return np.square(products, out=products)


def solve_log_det(
    features: FloatArray,
    ridge: FloatArray,
    upper: FloatArray,
    tolerance: float,
    *,
    bonus: FloatArray | None = None,
    start: FloatArray | None = None,
) -> Design:
    """Solve until the KKT gap is at most `tolerance` times the boundary gradient.

    features : (n_samples, n_features); ridge : (n_features,); upper, bonus, start : (n_samples,)
    `start` must be feasible.
    """
    bonus = np.zeros(len(upper)) if bonus is None else bonus
    design, gap = _run_newton(features, ridge, bonus, upper, tolerance, start)
    if not gap <= tolerance:
        message = f"The ellipsoid stalled with a gap of {gap:.1e}, above its tolerance of {tolerance:.1e}"
        warnings.warn(f"{message}: raise ridge or tol.", ConvergenceWarning, stacklevel=2)
    return design


def _run_newton(
    features: FloatArray,
    ridge: FloatArray,
    bonus: FloatArray,
    upper: FloatArray,
    tolerance: float,
    start: FloatArray | None = None,
) -> tuple[Design, float]:
    """Run damped Newton steps on working sets. Return the solution and its relative KKT gap."""
    weights = _initialize_weights(features, ridge, bonus, upper) if start is None else start.copy()
    zeros = np.zeros(len(upper))
    keys = np.empty((2, len(upper)))
    support = np.flatnonzero(weights)
    moments = compute_scatter_matrix(features[support], weights[support]) + np.diag(ridge)
    for steps in range(_MAX_NEWTON_STEPS + 1):
        root = compute_inverse_cholesky(moments)
        gradient = _compute_leverages(features, root) + bonus
        low, high, _ = compute_kkt_violations(-gradient, weights, zeros, upper, keys)
        boundary = -min(low, high)
        gap = (high - low) / max(boundary, 1e-300)
        if gap <= tolerance or steps == _MAX_NEWTON_STEPS:
            break
        working_set = _select_working_set(keys)
        inner_tolerance = boundary * max(tolerance / 3, min(gap, 1) * min(gap, 0.1) / 3)
        whitened = features[working_set] @ root.T
        target = _solve_newton_subproblem(
            whitened, gradient[working_set], weights[working_set], upper[working_set], inner_tolerance
        )
        change = target - weights[working_set]
        changed = np.flatnonzero(change)
        if not len(changed):
            break
        moment_change = (whitened[changed].T * change[changed]) @ whitened[changed]
        step_size = _search_step_size(moment_change, float(change @ (gradient[working_set] - boundary)))
        weights[working_set] = target if step_size == 1 else weights[working_set] + step_size * change
        changed_features = features[working_set[changed]]
        moments += (changed_features.T * (step_size * change[changed])) @ changed_features
    return Design(features, bonus, upper, weights, root, gradient, boundary), gap


def _compute_leverages(features: FloatArray, root: FloatArray) -> FloatArray:
    return np.concatenate(
        [compute_squared_norms(features[batch] @ root.T) for batch in make_batch_slices(*features.shape)]
    )


def _initialize_weights(
    features: FloatArray, ridge: FloatArray, bonus: FloatArray, upper: FloatArray
) -> FloatArray:
    """Return feasible initial weights, concentrated on the rows of high leverage."""
    n_samples, n_features = features.shape
    sample_size = n_samples // 5
    if sample_size < max(200, 4 * n_features):
        # Rank the rows by a few multiplicative updates, which need no Hessian.
        weights = upper / upper.sum()
        for _ in range(3):
            gradient = (
                _compute_leverages(
                    features,
                    compute_inverse_cholesky(compute_scatter_matrix(features, weights) + np.diag(ridge)),
                )
                + bonus
            )
            weights = weights * (gradient / gradient.max() + 1e-9)
            weights = np.minimum(weights / weights.sum(), 2 * upper)
        return _distribute_weights(np.argsort(-weights / upper), upper, min(n_samples, 3 * n_features))
    bounds = upper[:sample_size] * (upper.sum() / upper[:sample_size].sum())
    pilot = _run_newton(features[:sample_size], ridge, bonus[:sample_size], bounds, 0.02)[0]
    order = np.argsort(-_compute_leverages(features, pilot.root) - bonus)
    return _distribute_weights(order, upper, int(np.count_nonzero(pilot.weights)))


def _distribute_weights(order: IndexArray, upper: FloatArray, min_support: int) -> FloatArray:
    """Return feasible weights on a prefix of `order`, with `min_support` rows or more if the bounds allow."""
    capacity = np.minimum(upper, 1 / min_support)
    weights = np.zeros(len(upper))
    fill_to_upper_bounds(weights, order, capacity if capacity.sum() >= 1 - 1e-12 else upper, 1.0)
    return weights


def _select_working_set(keys: FloatArray) -> IndexArray:
    """Return the free variables and the worst KKT violators in each direction. keys : (2, n_samples)"""
    n_samples = keys.shape[1]
    if n_samples <= TILE_SIZE:
        return np.arange(n_samples)
    order = keys.argsort(axis=1)
    up_keys, low_keys = np.take_along_axis(keys, order, axis=1)
    per_direction = 3 * np.count_nonzero(up_keys < -low_keys) // 2 + max(TILE_SIZE // 4, n_samples // 200)
    is_selected = keys[0] + keys[1] == 0
    is_selected[order[0, :per_direction][up_keys[:per_direction] < np.inf]] = True
    is_selected[order[1, :per_direction][low_keys[:per_direction] < np.inf]] = True
    return np.flatnonzero(is_selected)


def _solve_newton_subproblem(
    whitened: FloatArray, gradient: FloatArray, weights: FloatArray, upper: FloatArray, inner_tolerance: float
) -> FloatArray:
    """Return the feasible maximizer of the quadratic model. whitened : (n_working_set, n_features)"""
    gram: GramOperator = _SquaredGram(whitened)
    target = weights.copy()
    zeros = np.zeros(len(weights))
    all_indices = np.arange(len(weights))
    if len(weights) <= _MAX_DENSE_ROWS:
        optimize_block(
            gram.compute_block(all_indices, all_indices), -gradient, target, zeros, upper, inner_tolerance
        )
        return target
    n_samples, n_features = whitened.shape
    if n_samples <= min(
        _MAX_PRECOMPUTED_ROWS, 10 * n_features
    ):  # forming the Hessian costs only a few products
        gram = PrecomputedGram(np.square(products := whitened @ whitened.T, out=products))
    if (
        n_features**2 > 12 * n_samples
        and (result := _run_projected_gradient(gram, gradient, weights, upper, inner_tolerance)) is not None
    ):
        return result
    total = float(weights.sum())  # the solver's variables sum to 1
    problem = qp.QPProblem(
        gram, -(gradient + gram.multiply_vector(all_indices, weights)) / total, zeros, upper / total
    )
    alpha = qp.solve_qp(problem, inner_tolerance / total, start=weights / total).alpha
    return np.where(alpha == problem.upper_bounds, upper, alpha * total)


def _run_projected_gradient(
    gram: GramOperator, gradient: FloatArray, weights: FloatArray, upper: FloatArray, inner_tolerance: float
) -> FloatArray | None:
    """Return the Newton target by scaled projected gradient steps, or None if they do not converge.

    With many features the Hessian is nearly diagonal, and a full Hessian-vector product is cheap.
    """
    if not gram.diagonal.min() > 1e-6 * gram.diagonal.max():
        return None
    all_indices = np.arange(len(weights))
    zeros = np.zeros(len(weights))
    keys = np.empty((2, len(weights)))
    scaling = 1 / gram.diagonal
    total = float(weights.sum())
    step_size = 1.0
    for _ in range(_MAX_GRADIENT_STEPS):
        target = _project_to_feasible_set(weights + step_size * scaling * gradient, scaling, upper, total)
        change = target - weights
        if not len(changed := np.flatnonzero(change)):
            return None
        gradient_decrease = gram.multiply_vector(all_indices[changed], change[changed])
        weights = target
        gradient = gradient - gradient_decrease
        low, high, _ = compute_kkt_violations(-gradient, weights, zeros, upper, keys)
        if high - low <= inner_tolerance:
            return weights
        # Barzilai-Borwein step size.
        step_size = min(
            float(change @ (change / scaling)) / max(float(change @ gradient_decrease), 1e-300), 1e3
        )
    return None


def _project_to_feasible_set(
    point: FloatArray, scaling: FloatArray, upper: FloatArray, total: float
) -> FloatArray:
    """Return `clip(point - shift * scaling, 0, upper)` for the shift that makes it sum to `total`."""

    def compute_excess(shift: float) -> float:
        return float(np.clip(point - shift * scaling, 0, upper).sum()) - total

    min_shift = float(((point - upper) / scaling).min())
    max_shift = float((point / scaling).max())
    shift = (
        brentq(compute_excess, min_shift, max_shift, xtol=1e-300, rtol=1e-15, maxiter=500, disp=False)
        if compute_excess(min_shift) > 0
        else min_shift
    )
    return np.clip(point - shift * scaling, 0, upper)


def _search_step_size(moment_change: FloatArray, slope: float) -> float:
    """Backtracking line search. `moment_change` is the full step's change of M in whitened coordinates."""
    if (
        np.vdot(moment_change, moment_change) < 0.25
    ):  # self-concordance guarantees that the full step is an ascent
        return 1.0
    step_size = 1.0
    trace = float(moment_change.trace())
    identity = np.eye(len(moment_change))
    while step_size > 1e-9:
        try:
            gain = 2 * np.log(np.linalg.cholesky(identity + step_size * moment_change).diagonal()).sum()
            if gain - step_size * trace > -0.9 * step_size * slope:
                break
        except np.linalg.LinAlgError:
            pass
        step_size /= 2
    return step_size


@dataclass(frozen=True)
class KernelDesign:
    basis: NystromBasis
    ridge: float
    row_indices: IndexArray  # into the kernel matrix, ascending
    active_indices: IndexArray  # into `row_indices`
    active_design: Design  # on the active rows
    gradient: FloatArray  # squared Mahalanobis distance of every row
    rank: int | None  # None for an exact solution

    @property
    def weights(self) -> FloatArray:
        return sum_weights_by_label(self.active_indices, self.active_design.weights, len(self.gradient))

    @property
    def boundary_gradient(self) -> float:
        """The maximal distance among the rows below their upper bound."""
        return max(
            self.active_design.boundary_gradient,
            float(np.delete(self.gradient, self.active_indices).max(initial=0)),
        )

    def compute_axes(self) -> FloatArray:
        """Return B such that the squared distance of z is (k(z, z) - |B k(landmarks, z)|^2) / ridge."""
        root = self.active_design.root
        order, factor = compute_pivoted_cholesky(np.eye(len(root)) - self.ridge * (root.T @ root), 1e-15)
        return np.asarray(factor @ self.basis.projection[:, order].T)

    def estimate_held_out_gradient(self) -> FloatArray:
        gradient = self.gradient.copy()
        gradient[self.active_indices] = self.active_design.estimate_held_out_gradient()
        if not self.basis.is_exact:
            positions = self.row_indices.searchsorted(self.basis.landmark_indices)
            gradient[positions] += self._compute_landmark_bias(positions)
        return gradient

    def _compute_landmark_bias(self, positions: IndexArray) -> FloatArray:
        """Return the increase in each landmark's distance if its direction is removed from the basis."""
        duals = self.basis.projection
        weights = self.weights[positions]
        root = self.active_design.root
        whitened = self.active_design.features[positions] @ root.T
        whitened_duals = duals @ root.T
        overlap = np.einsum("ij,ij->i", whitened, whitened_duals)
        denominators = np.maximum(1 - weights * compute_squared_norms(whitened), 1e-9)
        current_distances = (overlap / denominators) ** 2 / (
            compute_squared_norms(whitened_duals) + weights * overlap**2 / denominators
        )
        return np.asarray(1 / (self.ridge * compute_squared_norms(duals)) - current_distances)


def solve_kernel_log_det(
    gram: GramOperator,
    rows: IndexArray,
    upper: FloatArray,
    ridge: float,
    rank: int,
    tolerance: float,
    guess: FloatArray | None = None,
) -> KernelDesign:
    """Maximize log det(sum(a_i phi_i phi_i') + ridge * I) over `rows` of the kernel matrix.

    Only the support vectors determine the ellipsoid; orthogonal to their span, only the ridge applies. The
    problem is therefore solved in coordinates on the span of an active set, to which KKT violators are added.
    If the support exceeds `rank`, Nyström landmarks approximate its span. `guess` holds warm-start weights.
    """
    all_indices = np.arange(len(rows))

    def solve_active_set(
        active: IndexArray,
        landmark_weights: FloatArray,
        rank: int,
        inner_tolerance: float,
        start: FloatArray | None,
    ) -> KernelDesign:
        basis = fit_nystrom_basis(
            gram, sum_weights_by_label(rows[active], landmark_weights, len(gram.diagonal)), rank
        )
        features = basis.compute_coordinates(rows)
        gradient = np.maximum(gram.diagonal[rows] - compute_squared_norms(features), 0) / ridge
        ridges = np.full(features.shape[1], ridge)
        active_design = solve_log_det(
            features[active], ridges, upper[active], inner_tolerance, bonus=gradient[active], start=start
        )
        gradient += compute_squared_norms(features @ active_design.root.T)
        return KernelDesign(basis, ridge, rows, active, active_design, gradient, basis.rank)

    if guess is not None:
        weights = np.minimum(guess / max(guess.sum(), 1e-300), upper)
        inner_tolerance = tolerance
        fill_to_upper_bounds(weights, np.argsort(-guess, kind="stable"), upper, max(1 - weights.sum(), 0))
    elif len(rows) <= min(rank, _MAX_FULLY_ACTIVE_ROWS):
        return solve_active_set(all_indices, upper, rank, tolerance, None)
    else:
        weights = _initialize_kernel_weights(gram, rows, upper, ridge)
        inner_tolerance = max(tolerance, _INITIAL_TOLERANCE)
    is_small = len(rows) <= min(rank, _MAX_FULLY_ACTIVE_ROWS // 2)
    active = all_indices if is_small else np.flatnonzero(weights)
    design = None
    while len(active) <= rank:
        design = solve_active_set(active, upper[active], rank, inner_tolerance, weights[active])
        weights = design.weights
        active_design = design.active_design
        inactive = np.delete(all_indices, active)
        inactive = inactive[np.argsort(-design.gradient[inactive])]
        violator_count = np.count_nonzero(design.gradient[inactive] > active_design.boundary_gradient)
        if not violator_count and inner_tolerance == tolerance:
            return design
        support = np.flatnonzero(weights)
        if 5 * violator_count > len(support) and inner_tolerance > tolerance:
            active = np.append(support, inactive[: min(violator_count, max(32, len(support) // 2))])
        else:  # at the final tolerance the active set only grows, which prevents cycling
            kept = (
                active
                if inner_tolerance == tolerance
                else active[
                    (active_design.weights > 0)
                    | (active_design.gradient > 0.9 * active_design.boundary_gradient)
                ]
            )
            active = np.append(kept, inactive[: violator_count + 16])
            inner_tolerance = tolerance
    sampling_weights = weights + 0.1 * upper / upper.sum()
    low_rank_design = solve_active_set(all_indices, sampling_weights, rank, tolerance, weights)
    # With a very small bandwidth, landmarks do not represent other rows, which would attract all the weight.
    if (
        design is not None
        and low_rank_design.weights
        @ (ridge * low_rank_design.active_design.bonus > 0.9 * gram.diagonal[rows])
        > 0.5
    ):
        return replace(design, rank=len(design.basis.landmark_indices))
    return low_rank_design


def _initialize_kernel_weights(
    gram: GramOperator, rows: IndexArray, upper: FloatArray, ridge: float
) -> FloatArray:
    """Return weights on the rows of largest Mahalanobis distance in a low-rank basis."""
    weights = upper / upper.sum()
    features = fit_nystrom_basis(
        gram, sum_weights_by_label(rows, weights, len(gram.diagonal)), _INITIAL_RANK
    ).compute_coordinates(rows)
    root = compute_inverse_cholesky(
        compute_scatter_matrix(features, weights) + ridge * np.eye(features.shape[1])
    )
    distances = (
        compute_squared_norms(features @ root.T)
        + (gram.diagonal[rows] - compute_squared_norms(features)) / ridge
    )
    return _distribute_weights(np.argsort(-distances), upper, 32)
