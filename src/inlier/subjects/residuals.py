"""Detects rows that were fabricated from population statistics instead of measured from a subject.

Without knowing a subject, an attacker can submit `offset + gain * profile`, where the profile holds one
quantile of every column. That family includes constant rows, and medians or means at any scale. Such a row
has no within-subject noise, so it lies nearer to many subjects than a real impostor's row does. The same
absence of noise identifies it: its residual from the family is smaller than a measured row's.
"""

import math
from dataclasses import dataclass

import numpy as np

from inlier._core.compiler import as_readonly, jit_cached
from inlier._utils.typing import FloatArray
from inlier.subjects.cohort_transform import NormalScoreTransform

# Chosen on keystrokes and voices, on other splits than the benchmark's. Larger values raise the EER.
_PENALIZED_FRACTION = 0.01
_PENALTY_SLOPE = 0.5
_MIN_SCALE = 0.1
_MIN_RESIDUAL = 1e-12  # above rounding error, so that all exact fits tie
_MIN_COLUMN_COUNT = 3  # an offset and a gain fit any two columns exactly


@dataclass(frozen=True)
class ResidualLimit:
    """The log residual below which a claim is penalized."""

    limit: float
    scale: float  # the distance from `limit` to the median log residual

    def compute_penalties(self, residuals: FloatArray, subject_residuals: FloatArray) -> FloatArray:
        """Both arguments have shape (n_claims,); NaN gives no penalty.

        `subject_residuals` is the claimed subject's median. It lowers the limit, so that a subject whose
        own rows belong to the family, such as an idle machine's zeros, is not rejected.
        """
        deficits = np.minimum(self.limit, subject_residuals) - residuals
        return np.asarray(_PENALTY_SLOPE * np.fmax(deficits, 0) / self.scale)


def fit_residual_limit(residuals: FloatArray) -> ResidualLimit | None:
    """Fit to the enrolled rows' log residuals. Return None if none of them is defined."""
    residuals = residuals[np.isfinite(residuals)]
    if not len(residuals):
        return None
    limit, median = np.quantile(residuals, [_PENALIZED_FRACTION, 0.5]).tolist()
    return ResidualLimit(limit, max(median - limit, _MIN_SCALE))


def compute_log_residuals(X: FloatArray, normal_scores: NormalScoreTransform) -> FloatArray:
    """Return the log of each row's relative residual from its best `offset + gain * profile`.

    `X` has shape (n_rows, n_features), and the profiles are the knots of `normal_scores`. Columns are divided
    by their spread; missing and constant ones are skipped. The result is NaN with too few columns left.
    """
    residuals = np.empty(len(X))
    _fit_profiles(
        as_readonly(X), as_readonly(normal_scores.knots), as_readonly(normal_scores.scores), residuals
    )
    return residuals


@jit_cached
def _fit_profiles(X: FloatArray, knots: FloatArray, levels: FloatArray, residuals: FloatArray) -> None:
    """Weighted least squares of each row on a constant and one profile, by Gram-Schmidt."""
    n_features = X.shape[1]
    columns = np.empty(n_features, np.intp)
    weights = np.empty(n_features)
    target = np.empty(n_features)
    profile = np.empty(n_features)
    for row in range(X.shape[0]):
        column_count = 0
        weight_norm = 0.0
        target_dot = 0.0
        target_norm = 0.0
        for column in range(n_features):
            knot_range = knots[-1, column] - knots[0, column]
            if knot_range > 0 and not math.isnan(X[row, column]):
                weight = (levels[-1, column] - levels[0, column]) / knot_range
                columns[column_count] = column
                weights[column_count] = weight
                target[column_count] = weight * X[row, column]
                weight_norm += weight * weight
                target_dot += weight * target[column_count]
                target_norm += abs(target[column_count])
                column_count += 1
        if column_count < _MIN_COLUMN_COUNT:
            residuals[row] = math.nan
            continue
        for index in range(column_count):
            target[index] -= target_dot / weight_norm * weights[index]
        min_error = math.inf
        for knot in range(knots.shape[0]):
            profile_dot = 0.0
            for index in range(column_count):
                profile[index] = weights[index] * knots[knot, columns[index]]
                profile_dot += weights[index] * profile[index]
            offset = profile_dot / weight_norm
            covariance = 0.0
            variance = 0.0
            for index in range(column_count):
                profile[index] -= offset * weights[index]
                covariance += profile[index] * target[index]
                variance += profile[index] * profile[index]
            gain = covariance / variance if variance > 0 else 0.0
            error = 0.0
            for index in range(column_count):
                error += abs(target[index] - gain * profile[index])
            min_error = min(min_error, error)
        residuals[row] = math.log(max(min_error / target_norm if target_norm > 0 else 0.0, _MIN_RESIDUAL))
