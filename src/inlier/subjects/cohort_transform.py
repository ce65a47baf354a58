"""The transform that all subjects share, which makes the within-subject covariance isotropic.

Each column is mapped to normal scores, and the result is whitened by the within-subject covariance. Exact
statistics determine one subject's mean row given all the others, so a transform that must outlive a removal
is masked: it is fitted to random draws instead of the rows themselves.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtri

from inlier._core.compiler import as_readonly, jit_cached
from inlier._schema import exclude_caches_from_pickle
from inlier._utils.typing import FloatArray, IndexArray

MAX_REFITTED_SUBJECTS = 1000
"""Up to this many subjects, erasing rows refits the model. Above it, the shared statistics are masked."""

# These six were chosen on keystrokes, on other splits than those that the benchmark reports.
_MAX_KNOT_COUNT = 21
_ROWS_PER_KNOT = 3
TAIL_SLOPE = 0.5
_MIN_SHRINKAGE = 0.15
_PRIOR_ROW_COUNT = 10
_BETWEEN_SUBJECT_WEIGHT = 0.35  # a subject drifts along the directions in which subjects differ
# Bounds for columns with almost no within-subject variance, which would otherwise dominate the distance.
_MIN_WITHIN_FRACTION = 1e-14
_MAX_SEPARATION = 3.0
# Below this range of a column's within-subject variance fraction, subjects form isolated clusters. Normal
# scores would stretch some and compress others, so the column's map is blended towards a linear one.
_LINEAR_BLEND_RANGE = 0.01, 0.05
_TINY = 1e-200
_MIN_EIGENVALUE = 1e-9
_CLIPPED_FRACTION = 0.005  # at each end of a column: the rows of five in 1,000 subjects
NOISE_FLOOR = 0.1
"""Added to distances, which are typically 1, so that a chance near match is not strong evidence."""


def clip_extremes(X: FloatArray) -> FloatArray:
    """Winsorize each column of `X`, which bounds the influence of an outlying subject."""
    return np.clip(X, *np.quantile(X, [_CLIPPED_FRACTION, 1 - _CLIPPED_FRACTION], axis=0))


def resample_columns(X: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Return an independent bootstrap sample of each column of `X`."""
    return np.take_along_axis(X, rng.integers(len(X), size=X.shape), axis=0)


def draw_synthetic_rows(X: FloatArray, row_counts: IndexArray, rng: np.random.Generator) -> FloatArray:
    """Draw Gaussian subjects with the mean and the between- and within-subject covariances of `X`.

    `X` and the result are (n_rows, n_features), with `row_counts[i]` consecutive rows for subject `i`.
    """
    subject_count = len(row_counts)

    def compute_means(rows: FloatArray) -> FloatArray:
        return np.asarray(np.add.reduceat(rows, row_counts.cumsum() - row_counts) / row_counts[:, None])

    def compute_residuals(rows: FloatArray) -> FloatArray:
        return rows - compute_means(rows).repeat(row_counts, axis=0)

    means = compute_means(X)
    center = means.mean(axis=0)
    synthetic_means = center + _draw_gaussian(means - center, subject_count - 1, rng)
    synthetic = synthetic_means.repeat(row_counts, axis=0)
    if len(X) > subject_count:
        synthetic += compute_residuals(_draw_gaussian(compute_residuals(X), len(X) - subject_count, rng))
    return np.where(np.ptp(X, axis=0) > 0, synthetic, X)


def _draw_gaussian(residuals: FloatArray, degrees_of_freedom: int, rng: np.random.Generator) -> FloatArray:
    """Draw zero-mean rows with the shape and covariance of `residuals`, (n_rows, n_features).

    The covariance is shrunk towards its diagonal as `n_features` approaches `degrees_of_freedom`. Otherwise
    the direction that only one subject contributes would stand out from the span of the others.
    """
    row_count, n_features = residuals.shape
    shrinkage = n_features / (n_features + degrees_of_freedom)
    factor = np.linalg.qr(residuals, mode="r") / np.sqrt(degrees_of_freedom)
    correlated = rng.standard_normal((row_count, len(factor))) @ factor
    independent = rng.standard_normal(residuals.shape) * np.linalg.norm(factor, axis=0)
    return np.asarray(np.sqrt(1 - shrinkage) * correlated + np.sqrt(shrinkage) * independent)


@exclude_caches_from_pickle
@dataclass(frozen=True)
class NormalScoreTransform:
    """For each column, a piecewise linear map onto a standard normal, with logarithmic tails."""

    knots: FloatArray  # (n_knots, n_features), ascending in each column
    scores: FloatArray

    @cached_property
    def _by_column(self) -> tuple[FloatArray, FloatArray]:
        return as_readonly(self.knots.T), as_readonly(self.scores.T)

    def transform(self, X: FloatArray) -> FloatArray:
        """Return the normal scores of `X`. A missing value becomes 0."""
        scores = np.empty(X.shape)
        _interpolate_scores(as_readonly(X), *self._by_column, scores)
        return scores


@jit_cached
def _interpolate_scores(X: FloatArray, knots: FloatArray, levels: FloatArray, scores: FloatArray) -> None:
    """Fill `scores`, shaped like `X` (n_rows, n_features). `knots` and `levels` are (n_features, n_knots)."""
    last = knots.shape[1] - 1
    for row in range(X.shape[0]):
        for column in range(X.shape[1]):
            value = X[row, column]
            low = knots[column, 0]
            high = knots[column, last]
            if math.isnan(value) or not high - low > _TINY:
                scores[row, column] = 0.0
            elif low < value < high:
                segment = 0
                for knot in range(1, last):
                    segment += knots[column, knot] < value
                fraction = (value - knots[column, segment]) / (
                    knots[column, segment + 1] - knots[column, segment]
                )
                scores[row, column] = levels[column, segment] + fraction * (
                    levels[column, segment + 1] - levels[column, segment]
                )
            else:
                end = 0 if value <= low else last
                slope = (levels[column, last] - levels[column, 0]) / (high - low)
                scores[row, column] = levels[column, end] + TAIL_SLOPE * math.asinh(
                    (value - knots[column, end]) * slope
                )


@exclude_caches_from_pickle
@dataclass(frozen=True)
class CohortTransform:
    """Normal scores, then symmetric (ZCA) whitening, so that each coordinate corresponds to a column."""

    normal_scores: NormalScoreTransform
    scales: FloatArray  # each column's inverse within-subject standard deviation; 0 for a constant column
    axes: FloatArray  # (n_features, n_axes), the eigenvectors of the scaled covariance
    gains: FloatArray  # (n_axes,), the whitening factor minus 1
    weights: FloatArray  # (n_features,), higher for coordinates that separate subjects
    center: FloatArray  # of all the subjects' points
    variances: FloatArray  # of all the subjects' points
    point_variances: FloatArray  # of points within a subject
    value_variances: FloatArray  # of the untransformed values within a subject

    @property
    def is_masked(self) -> bool:
        """Whether the fit had an `rng`, which it records by rounding `variances` to float32."""
        return bool(np.array_equal(self.variances, self.variances.astype(np.float32)))

    @cached_property
    def n_varying_features(self) -> int:
        """The number of non-constant columns, and at least 1."""
        return self.count_varying_features(slice(None))

    def count_varying_features(self, columns: Any) -> int:
        return max(int(np.count_nonzero(self.scales[columns])), 1)

    @cached_property
    def _matrix(self) -> FloatArray:
        return _apply_whitening(np.diag(self.scales), self.axes, self.gains) * self.weights

    def transform(self, X: FloatArray) -> FloatArray:
        scores = self.normal_scores.transform(X)
        if 2 * len(self.gains) > len(self.scales):  # one dense product is then cheaper than two low-rank ones
            return scores @ self._matrix
        return _apply_whitening(scores * self.scales, self.axes, self.gains) * self.weights

    def compute_cohort_distances(self, points: FloatArray, columns: Any = slice(None)) -> FloatArray:
        """Return the log mean Manhattan distance to a Gaussian population, in a closed-form approximation.

        It is exact at the population's center and far from it, and at most 10% too large in between.
        """
        column_distances = np.sqrt(np.square(points - self.center) + 2 / np.pi * self.variances)
        return np.asarray(
            np.log(
                column_distances[:, columns].sum(axis=1) / self.count_varying_features(columns) + NOISE_FLOOR
            )
        )


def fit_cohort_transform(
    subjects: Sequence[FloatArray], *, use_repeats: bool = True, rng: np.random.Generator | None = None
) -> CohortTransform:
    """Fit to each subject's (n_rows, n_features) array. Without repeats, the total variance is used.

    With `rng`, the transform is masked: every statistic carries noise of about its standard error.
    """
    X = np.vstack(subjects)
    sorted_values = np.sort(X, axis=0)
    medians = sorted_values[(np.count_nonzero(X == X, axis=0) - 1) // 2, np.arange(X.shape[1])]
    X = np.where(X == X, X, np.nan_to_num(medians))
    group_sizes = np.array([len(rows) for rows in subjects])
    subject_sizes = group_sizes
    repeat_count = int((group_sizes - 1).sum())
    if not (use_repeats and repeat_count):
        group_sizes = np.array([len(X)])
        repeat_count = 0

    def compute_residuals(rows: FloatArray) -> FloatArray:
        means = np.add.reduceat(rows, group_sizes.cumsum() - group_sizes) / group_sizes[:, None]
        return np.asarray(
            (rows - means.repeat(group_sizes, axis=0)) * np.sqrt(len(rows) / (len(rows) - len(group_sizes)))
        )

    def estimate_within_variances(rows: FloatArray, deviations: FloatArray | None = None) -> FloatArray:
        """Return each column's within-subject variance, with its fraction shrunk towards the median."""
        deviations = compute_residuals(rows) if deviations is None else deviations
        total_variances = np.where(np.ptp(rows, axis=0) > 0, rows.var(axis=0), 0)
        log_fractions = np.log(
            np.maximum(_divide_or_zero(deviations.var(axis=0), total_variances), _MIN_WITHIN_FRACTION)
        )
        median_log_fraction = np.median(log_fractions[total_variances > 0]) if total_variances.any() else 0
        return np.asarray(
            total_variances
            * np.exp(
                (repeat_count * log_fractions + _PRIOR_ROW_COUNT * median_log_fraction)
                / (repeat_count + _PRIOR_ROW_COUNT)
            )
        )

    X = X if rng is None else clip_extremes(X)
    values = X if rng is None else resample_columns(X, rng)
    deviations = compute_residuals(X) if rng is None else resample_columns(compute_residuals(X), rng)
    nonlinearity = np.interp(
        _divide_or_zero(deviations.var(axis=0), values.var(axis=0)), _LINEAR_BLEND_RANGE, (0, 1)
    )
    normal_scores = _fit_normal_scores(values, nonlinearity)
    scores = normal_scores.transform(X)
    if rng is not None:
        scores = draw_synthetic_rows(scores, subject_sizes, rng)
    scales = _divide_or_zero(np.ones(X.shape[1]), np.sqrt(estimate_within_variances(scores)))
    n_varying_features = int(np.count_nonzero(scales))
    standardized = _divide_or_zero(scores - scores.mean(axis=0), scores.std(axis=0)) * (scales > 0)
    # Few subjects span only a few directions, so their covariance gets less weight.
    between_weight = _BETWEEN_SUBJECT_WEIGHT * min(1, len(subjects) / (n_varying_features or 1))
    samples = np.vstack(
        [
            math.sqrt(1 - between_weight) * compute_residuals(scores * scales),
            math.sqrt(between_weight) * standardized,
        ]
    )
    axes, gains = _fit_whitening(samples / math.sqrt(len(X)), repeat_count, n_varying_features)
    points = _apply_whitening(scores * scales, axes, gains) * (scales > 0)
    within_stds = np.sqrt(estimate_within_variances(points))
    weights = np.sqrt(np.minimum(_divide_or_zero(points.std(axis=0), within_stds), _MAX_SEPARATION))
    weights *= np.count_nonzero(scales) / (weights @ within_stds or 1)
    points *= weights
    # In a constant column, any change beyond float32 rounding is a large deviation.
    rounding = np.square(np.finfo(np.float32).eps * X[0]) * (scales == 0) + _TINY
    variances = points.var(axis=0)
    if rng is not None:
        variances = variances.astype(np.float32).astype(np.float64)
    value_variances = estimate_within_variances(values, deviations) + rounding
    statistics = points.mean(axis=0), variances, np.square(within_stds * weights), value_variances
    return CohortTransform(normal_scores, scales, axes, gains, weights, *statistics)


def _fit_normal_scores(X: FloatArray, nonlinearity: FloatArray) -> NormalScoreTransform:
    """Fit knots as means of equal-count bins. `nonlinearity`, (n_features,), is 0 for a linear map."""
    bins = np.array_split(np.sort(X, axis=0), np.clip(len(X) // _ROWS_PER_KNOT, 2, _MAX_KNOT_COUNT))
    knots = np.array([np.clip(bin_values.mean(axis=0), bin_values[0], bin_values[-1]) for bin_values in bins])
    sizes = np.array([len(bin_values) for bin_values in bins])
    levels = ndtri((sizes.cumsum() - sizes / 2) / len(X))
    ties = knots[:, None] == knots
    normal = np.einsum("ijc,j->ic", ties, levels) / ties.sum(axis=1)
    linear = _divide_or_zero(knots - X.mean(axis=0), X.std(axis=0))
    return NormalScoreTransform(knots, nonlinearity * normal + (1 - nonlinearity) * linear)


def _fit_whitening(
    factor: FloatArray, repeat_count: int, n_varying_features: int
) -> tuple[FloatArray, FloatArray]:
    """Return the whitening axes and gains for `factor.T @ factor`, shrunk more as features exceed repeats."""
    row_count, n_features = factor.shape
    if not repeat_count or not n_varying_features:
        return np.empty((n_features, 0)), np.empty(0)
    variances, axes = np.linalg.eigh(factor @ factor.T if row_count < n_features else factor.T @ factor)
    is_retained = variances > _MIN_EIGENVALUE
    variances = variances[is_retained]
    axes = axes[:, is_retained]
    if row_count < n_features:
        axes = factor.T @ axes / np.sqrt(variances)
    shrinkage = max(_MIN_SHRINKAGE, n_varying_features / (n_varying_features + repeat_count))
    return np.ascontiguousarray(axes), np.sqrt(shrinkage / (shrinkage + (1 - shrinkage) * variances)) - 1


def _apply_whitening(scores: FloatArray, axes: FloatArray, gains: FloatArray) -> FloatArray:
    return scores + (scores @ axes * gains) @ axes.T


def _divide_or_zero(numerator: FloatArray, denominator: FloatArray) -> FloatArray:
    return np.asarray(
        np.divide(numerator, denominator, out=np.zeros(numerator.shape), where=denominator > _TINY)
    )
