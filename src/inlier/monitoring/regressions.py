"""Predicts each sensor from its mean, the other sensors, the previous row, and the nearest mode."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from inlier._core.compiler import as_readonly, jit_cached
from inlier._schema import exclude_caches_from_pickle
from inlier._utils.linalg import invert_positive_definite, limit_blas_threads
from inlier._utils.parallel import map_parallel
from inlier._utils.typing import FloatArray, IndexArray
from inlier.monitoring.standardization import RIDGE, MatrixProduct, StandardizedRows, multiply_rows

# No combination of standardized sensors is assumed to hold more closely than this variance.
MIN_VARIANCE = 1e-4
MIN_MODE_VARIANCE = 0.01
_MAX_SEGMENT_COUNT = 12
_MAX_BASIS_SIZE = 320
_ROWS_PER_BASIS_FUNCTION = 20
# Shrinks the vector autoregression towards each sensor's own AR(1).
_STEP_RIDGE = 0.3
_MAX_MODE_COUNT = 32
_ROWS_PER_MODE = 20
_MODE_SAMPLE_SIZE = 1024
_ROW_BATCH_SIZE = 32


class Residuals(NamedTuple):
    """Each has shape (n_rows, n_sensors)."""

    level: FloatArray
    conditional: FloatArray  # of an additive linear-spline regression on all other sensors
    step: FloatArray  # the whitened innovation of a VAR(1)
    mode: FloatArray  # from the nearest k-means center


class _CrossProducts(NamedTuple):
    """Gram matrices whose last column is the intercept. A fold's are subtracted from the total."""

    basis: FloatArray
    row_pairs: FloatArray  # of (previous levels, levels)


@jit_cached
def _fill_basis(levels: FloatArray, knots: FloatArray, out: FloatArray) -> None:
    for row in range(len(levels)):
        for j in range(len(knots)):
            level = levels[row, j]
            out[row, j, 0] = level
            for k in range(1, knots.shape[1]):
                out[row, j, k] = min(max(level, knots[j, k - 1]), knots[j, k])


def _expand_basis(levels: FloatArray, knots: FloatArray) -> FloatArray:
    """Return each sensor's level, followed by that level clipped to each segment between its knots.

    levels : (n_rows, n_sensors). knots : (n_sensors, n_knots). Returns (n_rows, n_sensors * n_knots).
    """
    if knots.shape[1] == 1:
        return levels
    basis = np.empty((*levels.shape, knots.shape[1]))
    _fill_basis(as_readonly(levels), as_readonly(knots), basis)
    return basis.reshape(len(levels), knots.size)


def _compute_cross_products(rows: StandardizedRows, knots: FloatArray) -> _CrossProducts:
    pairs = np.hstack([rows.previous_levels, rows.levels, np.ones((len(rows.levels), 1))])
    is_unpaired = ~np.isfinite(rows.interval_ratios)
    unpaired_rows = pairs[is_unpaired, len(knots) :]
    basis = np.hstack([_expand_basis(rows.levels, knots), pairs[:, -1:]]) if knots.shape[1] > 1 else None
    pairs[is_unpaired] = 0
    pair_gram = pairs.T @ pairs
    if basis is None:  # a linear basis is the second half of the pairs
        return _CrossProducts(
            pair_gram[len(knots) :, len(knots) :] + unpaired_rows.T @ unpaired_rows, pair_gram
        )
    return _CrossProducts(basis.T @ basis, pair_gram)


def _compute_moments(gram: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the mean and covariance from a Gram matrix whose last column is the intercept."""
    row_count = max(gram[-1, -1], 1)
    means = gram[-1, :-1] / row_count
    covariance = gram[:-1, :-1] / row_count
    for start in range(0, len(means), _ROW_BATCH_SIZE):  # the outer product stays in cache
        covariance[start : start + _ROW_BATCH_SIZE] -= np.outer(means[start : start + _ROW_BATCH_SIZE], means)
    return means, covariance


def _fit_conditional_regressions(
    covariance: FloatArray, penalties: FloatArray, sensor_count: int
) -> tuple[FloatArray, FloatArray]:
    """Regress every sensor on the basis functions of all others, by one inverse of the ridged `covariance`.

    Returns the map from the basis to the residuals, (basis_size, n_sensors), and the residual variance per
    unit of each input's variance, (n_sensors, n_sensors).
    """
    group_size = len(covariance) // sensor_count
    block_shape = sensor_count, group_size, sensor_count, group_size
    diagonal = np.arange(sensor_count)
    precision = invert_positive_definite(covariance, penalties)
    pivots = np.linalg.inv(precision.reshape(block_shape)[diagonal, :, diagonal, :])[:, :, 0]
    coefficients = np.einsum("bsk,sk->bs", precision.reshape(-1, sensor_count, group_size), pivots)
    grouped = coefficients.reshape(sensor_count, group_size, sensor_count)
    gains = (grouped * (covariance.reshape(block_shape)[diagonal, :, diagonal, :] @ grouped)).sum(axis=1)
    np.fill_diagonal(gains, 1)
    return np.ascontiguousarray(coefficients), np.maximum(gains, 0)


def _fit_autoregression(pair_gram: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return a VAR(1)'s transition matrix, its intercepts, and the symmetric whitening of its innovations."""
    means, covariance = _compute_moments(pair_gram)
    before = slice(len(means) // 2)
    after = slice(len(means) // 2, None)
    past = covariance[before, before]
    cross = covariance[before, after]
    autocorrelations = np.diag(cross) / np.maximum(np.diag(past), 1e-3)
    correction = invert_positive_definite(past, _STEP_RIDGE) @ (cross - past * autocorrelations)
    transition = np.diag(autocorrelations) + correction
    # By the normal equations, past @ transition == cross - _STEP_RIDGE * correction.
    explained = transition.T @ ((cross + _STEP_RIDGE * correction) / 2)
    innovation_covariance = covariance[after, after] - explained - explained.T
    scales = np.sqrt(np.maximum(np.diag(innovation_covariance), MIN_VARIANCE))
    variances, axes = np.linalg.eigh(innovation_covariance / np.outer(scales, scales))
    axes *= (np.maximum(variances, 0) + MIN_VARIANCE) ** -0.25
    whitening = axes @ axes.T / scales[:, None]
    return transition, means[after] - means[before] @ transition, whitening


def _fit_modes(sample: FloatArray, drift_variances: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return k-means centers of `sample`, and each sensor's scale in distances, which is small if bimodal."""
    from scipy.cluster.vq import kmeans2  # slow to import, and not needed for scoring

    is_high = sample > sample.mean(axis=0)
    high_means, low_means = (
        (sample * side).sum(axis=0) / np.maximum(side.sum(axis=0), 1) for side in (is_high, ~is_high)
    )
    variances = (sample - np.where(is_high, high_means, low_means)).var(axis=0)
    scales = np.sqrt(np.maximum(variances, MIN_MODE_VARIANCE) + drift_variances)
    mode_count = min(_MAX_MODE_COUNT, max(1, len(sample) // _ROWS_PER_MODE))
    centers = kmeans2(sample / scales, mode_count, iter=5, minit="points", rng=0)[0]
    return centers * scales, scales


@exclude_caches_from_pickle
@dataclass(frozen=True)
class Regressions:
    """The part of a monitor that is refitted for each fold."""

    knots: FloatArray  # (n_sensors, n_knots); with one knot the regressions are linear
    means: FloatArray  # (n_sensors,)
    coefficients: FloatArray  # (n_sensors * n_knots, n_sensors)
    intercepts: FloatArray
    variance_gains: FloatArray  # (n_sensors, n_sensors)
    transition: FloatArray  # (n_sensors, n_sensors)
    step_intercepts: FloatArray
    step_whitening: FloatArray  # (n_sensors, n_sensors)
    mode_centers: FloatArray  # (n_modes, n_sensors)
    mode_scales: FloatArray

    @classmethod
    def fit_folds(
        cls, rows: StandardizedRows, folds: Sequence[IndexArray], drift_variances: FloatArray
    ) -> tuple[Regressions, list[Regressions]]:
        """Fit to the rows of all `folds`, and once more without each fold."""
        sample = rows.take(np.concatenate(folds))
        row_count, sensor_count = sample.levels.shape
        basis_size = min(row_count // _ROWS_PER_BASIS_FUNCTION, _MAX_BASIS_SIZE)
        segment_count = min(basis_size // sensor_count, _MAX_SEGMENT_COUNT)
        probabilities = np.linspace(0, 1, segment_count + 1 if segment_count > 1 else 1)
        knots = np.quantile(sample.levels, probabilities, axis=0).T.copy()
        total = _compute_cross_products(sample, knots)
        basis_variances = np.diag(_compute_moments(total.basis)[1])
        penalties = np.repeat(drift_variances + RIDGE, knots.shape[1]) * basis_variances + MIN_VARIANCE

        def fit_without(fold_index: int | None) -> Regressions:
            products = total
            if fold_index is not None:
                excluded = _compute_cross_products(rows.take(folds[fold_index]), knots)
                products = _CrossProducts(
                    *(np.subtract(a, b, out=b) for a, b in zip(total, excluded, strict=True))
                )
            indices = np.concatenate([fold for index, fold in enumerate(folds) if index != fold_index])
            means, covariance = _compute_moments(products.basis)
            coefficients, gains = _fit_conditional_regressions(covariance, penalties, sensor_count)
            mode_sample = rows.levels[indices[:: -(-len(indices) // _MODE_SAMPLE_SIZE)]]
            return cls(
                knots,
                means[:: knots.shape[1]].copy(),
                coefficients,
                means @ coefficients,
                gains,
                *_fit_autoregression(products.row_pairs),
                *_fit_modes(mode_sample, drift_variances),
            )

        # Eigendecompositions scale poorly over BLAS threads, so the folds run in parallel instead.
        with limit_blas_threads(), warnings.catch_warnings(action="ignore"):  # of empty k-means clusters
            regressions, *fold_regressions = map_parallel(
                fit_without, [None, *range(len(folds))], cost=knots.size**3
            )
        return regressions, fold_regressions

    @cached_property
    def _mode_terms(self) -> tuple[FloatArray, FloatArray]:
        """The linear and constant terms of the scaled squared distances to the modes."""
        weighted = self.mode_centers / self.mode_scales**2
        return np.ascontiguousarray(-2 * weighted.T), (weighted * self.mode_centers).sum(axis=1)

    @cached_property
    def step_gains(self) -> FloatArray:
        """The variance of each whitened step per unit of each input's variance."""
        return self.step_whitening**2

    def compute_residuals(self, rows: StandardizedRows, multiply: MatrixProduct = multiply_rows) -> Residuals:
        steps = rows.levels - multiply(rows.previous_levels, self.transition) - self.step_intercepts
        # An imputed step stays in, since whitening would amplify its absence.
        steps /= np.sqrt(np.maximum(rows.interval_ratios, 1))[:, None]
        slopes, constants = self._mode_terms
        nearest_modes = (multiply(rows.levels, slopes) + constants).argmin(axis=1)
        return Residuals(
            rows.levels - self.means,
            multiply(_expand_basis(rows.levels, self.knots), self.coefficients) - self.intercepts,
            multiply(steps, self.step_whitening),
            rows.levels - self.mode_centers[nearest_modes],
        )
