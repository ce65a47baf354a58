"""From sensor features to standard scores with an input variance: adaptation, imputation and directions.

Drift, rounding, imputation and a moved baseline each add to the variance of an input. That variance
propagates to the residuals, and is the only mechanism that widens a limit.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from inlier._core.compiler import as_readonly, jit_cached
from inlier._schema import exclude_caches_from_pickle
from inlier._utils.linalg import invert_positive_definite
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.monitoring.sensors import MonitorState

FULL_TURN = 360.0
RIDGE = 1e-3
MAX_STANDARD_SCORE = 1e12
# The standard deviation that adaptation adds, per standard deviation that the baseline has moved; at most 1.
ADAPTATION_TOLERANCE = 0.5
# A linear ramp through the training log gets limits about sqrt(20) times wider than a stationary sensor's.
_DRIFT_VARIANCE_FACTOR = 20.0
_MIN_DRIFT_FRACTION = 0.2
_MAX_COVARIANCE_ROWS = 10_000

type MatrixProduct = Callable[[FloatArray, FloatArray], FloatArray]
"""`multiply_rows` in a stream, and the faster `numpy.matmul` in a fit, whose batches are fixed."""


class StandardizedRows(NamedTuple):
    """Arrays have shape (n_rows, n_sensors), in standard deviations; `interval_ratios` has (n_rows,)."""

    levels: FloatArray  # with missing values imputed
    variances: FloatArray  # of rounding, imputation and adaptation
    is_known: Array
    previous_levels: FloatArray
    previous_variances: FloatArray
    has_step: Array  # whether this value and the previous one are known, with no pause between them
    interval_ratios: FloatArray

    def take(self, indices: slice | Array) -> StandardizedRows:
        return StandardizedRows(*(array[indices] for array in self))


@jit_cached
def _impute_levels(levels: FloatArray, is_known: Array, precision: FloatArray, variances: FloatArray) -> None:
    """Replace unknown `levels` by their Gaussian conditional means, and write their conditional variances."""
    sensor_count = levels.shape[1]
    unknown = np.empty(sensor_count, np.intp)
    gradient = np.empty(sensor_count)
    covariance = np.empty((0, 0))
    for row in range(len(levels)):
        unknown_count = 0
        is_same_pattern = True
        for j in range(sensor_count):
            if not is_known[row, j]:
                is_same_pattern &= unknown_count < len(covariance) and unknown[unknown_count] == j
                unknown[unknown_count] = j
                unknown_count += 1
                levels[row, j] = 0.0
        if not (is_same_pattern and unknown_count == len(covariance)):
            covariance = np.empty((unknown_count, unknown_count))
            for a in range(unknown_count):
                for b in range(unknown_count):
                    covariance[a, b] = precision[unknown[a], unknown[b]]
            # Gauss-Jordan inversion in place. A positive definite matrix needs no pivoting.
            for pivot in range(unknown_count):
                reciprocal = 1 / covariance[pivot, pivot]
                covariance[pivot, pivot] = 1.0
                for b in range(unknown_count):
                    covariance[pivot, b] *= reciprocal
                for a in range(unknown_count):
                    if a != pivot:
                        factor = covariance[a, pivot]
                        covariance[a, pivot] = 0.0
                        for b in range(unknown_count):
                            covariance[a, b] -= factor * covariance[pivot, b]
        for a in range(unknown_count):
            gradient[a] = 0.0
            for j in range(sensor_count):
                gradient[a] += precision[unknown[a], j] * levels[row, j]
        for a in range(unknown_count):
            for b in range(unknown_count):
                levels[row, unknown[a]] -= covariance[a, b] * gradient[b]
            variances[row, unknown[a]] = covariance[a, a]


@jit_cached
def _accumulate_products(left: FloatArray, right: FloatArray, out: FloatArray) -> None:
    """Add `left @ right` to `out`, four terms at a time, for blocks of rows that stay in cache."""
    term_count, column_count = right.shape
    for start in range(0, len(left), 32):
        for j in range(0, term_count, 4):
            first = right[j]
            second = right[min(j + 1, term_count - 1)]
            third = right[min(j + 2, term_count - 1)]
            fourth = right[min(j + 3, term_count - 1)]
            for row in range(start, min(start + 32, len(left))):
                a = left[row, j]
                b = left[row, j + 1] if j + 1 < term_count else 0.0
                c = left[row, j + 2] if j + 2 < term_count else 0.0
                d = left[row, j + 3] if j + 3 < term_count else 0.0
                if a or b or c or d:
                    sums = out[row]
                    for k in range(column_count):
                        sums[k] += (a * first[k] + b * second[k]) + (c * third[k] + d * fourth[k])


def multiply_rows(left: FloatArray, right: FloatArray) -> FloatArray:
    """Return `left @ right`, summed in an order that, unlike BLAS's, does not depend on the row count."""
    if left.shape[1] != len(right):
        raise ValueError(f"left has {left.shape[1]} columns; expected {len(right)}.")
    product = np.zeros((len(left), right.shape[1]))
    _accumulate_products(as_readonly(left), as_readonly(right), product)
    return product


def compute_mean_square(values: FloatArray, is_known: Array) -> FloatArray:
    """Return the mean square of each column's known values, or 0 if it has none."""
    return np.asarray((np.where(is_known, values, 0) ** 2).sum(axis=0) / np.maximum(is_known.sum(axis=0), 1))


def _compute_means(values: FloatArray) -> FloatArray:
    return np.asarray(np.nansum(values, axis=0) / np.maximum((~np.isnan(values)).sum(axis=0), 1))


def _estimate_drift_variances(levels: FloatArray) -> FloatArray:
    """Return the variance that further drift may add to each column of `levels`; 0 for a stationary one."""
    between_blocks = np.std([block.mean(axis=0) for block in np.array_split(levels, 5)], axis=0)
    time_correlation = np.linspace(-math.sqrt(3), math.sqrt(3), len(levels)) @ levels / len(levels)
    fraction = between_blocks * np.abs(time_correlation)
    excess = np.maximum(fraction - _MIN_DRIFT_FRACTION, 0) / (1 - _MIN_DRIFT_FRACTION)
    return np.asarray(_DRIFT_VARIANCE_FACTOR * fraction * excess)


def _estimate_covariance(levels: FloatArray) -> FloatArray:
    """Use the complete rows of `levels` (n_rows, n_sensors) if they are the majority, and else all values."""
    is_complete = ~np.isnan(levels).any(axis=1)
    levels = levels[is_complete] if is_complete.mean() > 0.5 else levels
    is_known = ~np.isnan(levels)
    filled = np.where(is_known, levels, 0) / np.sqrt(np.maximum(is_known.sum(axis=0), 1))
    return np.asarray(filled.T @ filled)


@exclude_caches_from_pickle
@dataclass(frozen=True)
class Standardizer:
    """Arrays have shape (n_sensors,) unless stated."""

    adaptation_row_count: int  # the window of the trailing median; 0 without adaptation
    direction_signs: FloatArray  # +1 to alarm on high values only, -1 on low values only, 0 on both
    angle_indices: IndexArray
    feature_means: FloatArray
    centers: FloatArray  # of the features less their trailing median
    scales: FloatArray
    drift_variances: FloatArray
    precision: FloatArray  # (n_sensors, n_sensors), for imputation

    @classmethod
    def from_training_data(
        cls,
        runs: Sequence[FloatArray],
        is_counter: Array,
        adaptation_row_count: int,
        direction_signs: FloatArray,
        angle_indices: IndexArray,
    ) -> Self:
        """Fit to the features of each run, of shape (n_rows, n_sensors)."""
        means = _compute_means(np.concatenate(runs))
        empty = np.empty(0)
        model = cls(adaptation_row_count, direction_signs, angle_indices, means, empty, empty, empty, empty)
        adapted = np.concatenate([run - model._compute_offsets(run, model.create_state()) for run in runs])
        centers = _compute_means(adapted)
        deviations = np.sqrt(compute_mean_square(adapted - centers, ~np.isnan(adapted)))
        # A steady counter's increments carry the rounding error of its far larger level.
        is_varying = deviations > np.where(is_counter, 1e-6, 1e-12) * np.abs(means)
        scales = np.where(is_varying, deviations, np.where(means != 0, np.abs(means), 1) * 1e-3)
        levels = (adapted - centers) / scales
        drift_variances = _estimate_drift_variances(np.nan_to_num(levels))
        # An angle that drifts may reach any point of the circle, so it gets a uniform angle's variance.
        drifting_angles = angle_indices[drift_variances[angle_indices] > 0]
        drift_variances[drifting_angles] = (FULL_TURN / scales[drifting_angles]) ** 2 / 12
        covariance = _estimate_covariance(levels[:: max(1, len(levels) // _MAX_COVARIANCE_ROWS)])
        precision = invert_positive_definite(covariance, drift_variances + RIDGE)
        return replace(
            model, centers=centers, scales=scales, drift_variances=drift_variances, precision=precision
        )

    def create_state(self) -> MonitorState:
        sensor_count = len(self.feature_means)
        # Padding that alternates between the extremes leaves the median that of the rows seen so far.
        padding = np.resize([-1e300, 1e300], self.adaptation_row_count)[::-1]
        return {
            "previous_levels": np.zeros((1, sensor_count)),
            "previous_variances": np.zeros((1, sensor_count)),
            "was_known": np.zeros((1, sensor_count), bool),
            "last_known_features": self.feature_means[None].copy(),
            "adaptation_history": padding[:, None].repeat(sensor_count, axis=1),
        }

    def _compute_offsets(self, features: FloatArray, state: MonitorState) -> FloatArray | float:
        """Return each row's trailing median, in which a missing value repeats the last known one."""
        if not (window := self.adaptation_row_count):
            return 0.0
        from scipy.ndimage import median_filter

        filled = np.concatenate([state["last_known_features"], features])
        if (is_missing := np.isnan(filled)).any():
            indices = np.where(is_missing, 0, np.arange(len(filled))[:, None])
            filled = np.take_along_axis(filled, np.maximum.accumulate(indices), axis=0)
        history = np.concatenate([state["adaptation_history"], filled[1:]])
        state["last_known_features"] = filled[-1:].copy()
        state["adaptation_history"] = history[-window:].copy()
        if len(features) == 1:
            return np.partition(history[1:].T, window // 2)[None, :, window // 2]
        medians = [median_filter(column, window, origin=(window - 1) // 2) for column in history.T]
        return np.column_stack(medians)[window:]

    @cached_property
    def _has_directions(self) -> bool:
        return bool(self.direction_signs.any())

    def transform(
        self,
        features: FloatArray,
        rounding_units: FloatArray | float,
        interval_ratios: FloatArray,
        state: MonitorState,
    ) -> StandardizedRows:
        """Standardize the next rows of a run, of shape (n_rows, n_sensors), and advance `state`."""
        offsets = self._compute_offsets(features, state)
        levels = np.ascontiguousarray((features - offsets - self.centers) / self.scales)
        levels = np.minimum(np.maximum(levels, -MAX_STANDARD_SCORE), MAX_STANDARD_SCORE)
        variances = np.zeros(levels.shape)
        is_known = ~np.isnan(levels)
        if not is_known.all():
            _impute_levels(levels, is_known, as_readonly(self.precision), variances)
        if self._has_directions:
            # A value on the ignored side, both marginally and given the others, must not affect any chart.
            conditional_errors = multiply_rows(levels, self.precision)
            is_known &= (self.direction_signs * levels >= 0) | (
                self.direction_signs * conditional_errors >= 0
            )
            _impute_levels(levels, is_known, as_readonly(self.precision), variances)
        # The greatest squared rounding error, rather than its mean, since the error may persist.
        variances += (rounding_units / (2 * self.scales)) ** 2
        if self.adaptation_row_count:
            baseline_shifts = (offsets - self.feature_means) / self.scales
            variances += np.minimum((ADAPTATION_TOLERANCE * baseline_shifts) ** 2, 1)

        previous_levels = _shift_rows(levels, state, "previous_levels")
        if len(self.angle_indices):  # a step between two angles takes the shorter arc
            periods = FULL_TURN / self.scales[self.angle_indices]
            turn_counts = np.round((levels - previous_levels)[:, self.angle_indices] / periods)
            previous_levels[:, self.angle_indices] += periods * turn_counts
        previous_variances = _shift_rows(variances, state, "previous_variances")
        has_step = (
            is_known & _shift_rows(is_known, state, "was_known") & np.isfinite(interval_ratios)[:, None]
        )
        return StandardizedRows(
            levels, variances, is_known, previous_levels, previous_variances, has_step, interval_ratios
        )


def _shift_rows(rows: Array, state: MonitorState, key: str) -> Array:
    """Return each row's predecessor. `state[key]`, of shape (1, n_sensors), carries it between calls."""
    predecessors = np.concatenate([state[key], rows[:-1]])
    state[key] = rows[-1:].copy()
    return predecessors
