"""Sequential minimal optimization (SMO) on a dense working set, with second-order pair selection."""

from typing import Any

import numpy as np

from inlier._core.compiler import as_intp, as_readonly, jit_cached, jit_inline
from inlier._core.pairwise import check_indices
from inlier._core.simd import (
    broadcast,
    fma,
    get_lane_count,
    load,
    maximum,
    minimum,
    reduce_min,
    select_less,
    store,
)
from inlier._core.tiles import allocate_aligned
from inlier._utils.typing import Array, FloatArray, IndexArray

# Rows of the scratch array. A barrier is 0 if the variable can move in that direction, and inf otherwise.
_GRADIENT, _UP_BARRIER, _LOW_BARRIER, _HALF_DIAGONAL, _POSITION = range(5)


@jit_inline
def _reduce_argmin(values: Any, positions: Any) -> Any:
    min_value = reduce_min(values)
    return min_value, int(reduce_min(select_less(min_value, values, np.inf, positions)))


@jit_inline
def _update_and_select_first(
    matrix: Array, scratch: Array, up_index: int, low_index: int, step: float
) -> Any:
    """Update the gradient for `step`. Return its minimum and argmin over the variables that can increase."""
    size = matrix.shape[1]
    minima = broadcast(matrix, np.inf)
    position = broadcast(matrix, 0)
    for index in range(0, size, get_lane_count(matrix)):
        change = load(matrix, up_index * size + index) - load(matrix, low_index * size + index)
        gradient = fma(change, step, load(scratch, index))
        store(scratch, index, gradient)
        candidate = gradient + load(scratch, _UP_BARRIER * size + index)
        position = select_less(candidate, minima, load(scratch, _POSITION * size + index), position)
        minima = minimum(candidate, minima)
    return _reduce_argmin(minima, position)


@jit_inline
def _select_second_variable(
    matrix: Array, scratch: Array, up_index: int, min_gradient: float, min_curvature: float
) -> Any:
    """Return the maximal KKT violation, and the variable whose decrease reduces the objective most."""
    size = matrix.shape[1]
    half_diagonal = scratch[_HALF_DIAGONAL, up_index]
    min_slopes = best_changes = position = broadcast(matrix, 0)
    for index in range(0, size, get_lane_count(matrix)):
        slope = minimum(min_gradient - load(scratch, index) + load(scratch, _LOW_BARRIER * size + index), 0)
        curvature = (
            load(scratch, _HALF_DIAGONAL * size + index)
            + half_diagonal
            - load(matrix, up_index * size + index)
        )
        change = slope * abs(slope) / maximum(curvature, min_curvature)
        position = select_less(change, best_changes, load(scratch, _POSITION * size + index), position)
        best_changes = minimum(change, best_changes)
        min_slopes = minimum(slope, min_slopes)
    return -reduce_min(min_slopes), _reduce_argmin(best_changes, position)[1]


@jit_inline
def _set_barriers(
    scratch: Array, index: int, alpha: FloatArray, lower: FloatArray, upper: FloatArray
) -> None:
    scratch[_UP_BARRIER, index] = 0 if alpha[index] < upper[index] else np.inf
    scratch[_LOW_BARRIER, index] = 0 if alpha[index] > lower[index] else np.inf


@jit_cached
def _run_smo(
    matrix: Array,
    scratch: Array,
    gradient: FloatArray,
    alpha: FloatArray,
    lower: FloatArray,
    upper: FloatArray,
    limits: Any,
) -> int:
    """Run SMO steps on `alpha` in place, and return their number. matrix : (size, padded size)"""
    tolerance, max_steps = limits
    size = len(alpha)
    gradient_shift = np.inf
    min_curvature = np.inf
    for index in range(size):
        if alpha[index] < upper[index]:
            gradient_shift = min(gradient_shift, gradient[index])
        if matrix[index, index] > 0:
            min_curvature = min(min_curvature, matrix[index, index])
    min_curvature = (min_curvature if min_curvature < np.inf else 1.0) * (
        1e-7 if matrix.itemsize == 4 else 1e-15
    )
    for index in range(matrix.shape[1]):
        scratch[_POSITION, index] = index
        if index < size:
            scratch[_GRADIENT, index] = gradient[index] - gradient_shift  # centered for float32 precision
            scratch[_HALF_DIAGONAL, index] = matrix[index, index] / 2
            _set_barriers(scratch, index, alpha, lower, upper)
        else:
            scratch[_GRADIENT, index] = scratch[_HALF_DIAGONAL, index] = 0
            scratch[_UP_BARRIER, index] = scratch[_LOW_BARRIER, index] = np.inf
    up_index = low_index = as_intp(0)
    step = 0.0
    for steps in range(max_steps):
        min_gradient, up_index = _update_and_select_first(matrix, scratch, up_index, low_index, step)
        gap, low_index = _select_second_variable(matrix, scratch, up_index, min_gradient, min_curvature)
        if not gap > tolerance:
            return steps
        half_curvature = (
            scratch[_HALF_DIAGONAL, up_index]
            + scratch[_HALF_DIAGONAL, low_index]
            - matrix[up_index, low_index]
        )
        up_slack = upper[up_index] - alpha[up_index]
        low_slack = alpha[low_index] - lower[low_index]
        step = (scratch[_GRADIENT, low_index] - min_gradient) / (2 * max(half_curvature, min_curvature))
        step = min(step, min(up_slack, low_slack))
        # Snap to the bound, also if the two slacks differ only by rounding error.
        snap_step = step * (1 + 1e-12)
        alpha[up_index] = upper[up_index] if snap_step >= up_slack else alpha[up_index] + step
        alpha[low_index] = lower[low_index] if snap_step >= low_slack else alpha[low_index] - step
        _set_barriers(scratch, up_index, alpha, lower, upper)
        _set_barriers(scratch, low_index, alpha, lower, upper)
    return int(max_steps)


def optimize_block(
    matrix: Array,
    gradient: FloatArray,
    alpha: FloatArray,
    lower: FloatArray,
    upper: FloatArray,
    tolerance: float,
) -> int:
    """Optimize `alpha` in place until the KKT gap is within `tolerance` or the step limit is reached.

    matrix : (size, size padded to a multiple of 64); the vectors are (size,). Returns the number of steps.
    """
    size, n_columns = matrix.shape
    lengths = {len(gradient), len(alpha), len(lower), len(upper)}
    if n_columns % 64 or n_columns < size or lengths != {size}:
        raise ValueError(
            f"The working set's arrays differ in size: expected vectors of length {size} and columns padded "
            f"to a multiple of 64, got lengths {sorted(lengths)} and {n_columns} columns."
        )
    limits = (float(tolerance), min(200 * size, 100_000_000 // n_columns))
    return _run_smo(
        matrix, allocate_aligned((5, n_columns), matrix.dtype), gradient, alpha, lower, upper, limits
    )


@jit_cached
def compute_kkt_violations(
    gradient: FloatArray, alpha: FloatArray, lower: FloatArray, upper: FloatArray, keys: FloatArray
) -> tuple[float, float, int]:
    """Return the minimum gradient over I_up, the maximum over I_low, and the number of free variables.

    I_up and I_low are the variables that can increase and decrease. `keys` (2, n_variables) receives the
    gradient on I_up and its negative on I_low, and inf elsewhere, so the worst violators sort first.
    """
    min_up_key = np.inf
    min_low_key = np.inf
    free_count = 0
    for index in range(len(alpha)):
        can_increase = alpha[index] < upper[index]
        can_decrease = alpha[index] > lower[index]
        up_key = gradient[index] if can_increase else np.inf
        low_key = -gradient[index] if can_decrease else np.inf
        keys[0, index] = up_key
        keys[1, index] = low_key
        min_up_key = min(min_up_key, up_key)
        min_low_key = min(min_low_key, low_key)
        free_count += can_increase & can_decrease
    return min_up_key, -min_low_key, free_count


@jit_cached
def _fill_greedily(alpha: FloatArray, order: IndexArray, upper_bounds: FloatArray, amount: float) -> int:
    for position in range(len(order)):
        index = order[position]
        slack = upper_bounds[index] - alpha[index]
        alpha[index] = upper_bounds[index] if slack <= amount + 1e-13 else alpha[index] + amount
        amount -= slack
        if amount <= 1e-13:
            return position
    return len(order)


def fill_to_upper_bounds(
    alpha: FloatArray, order: IndexArray, upper_bounds: FloatArray, amount: float
) -> int:
    """Add `amount` to `alpha[order]` greedily, capping each entry at `upper_bounds`.

    Returns the position in `order` at which `amount` is exhausted.
    """
    if len(alpha) != len(upper_bounds):
        raise ValueError(f"Expected one bound for each variable ({len(alpha)}), got {len(upper_bounds)}.")
    return _fill_greedily(alpha, check_indices(order, len(alpha)), as_readonly(upper_bounds), float(amount))
