"""Column scaling fitted on weighted rows. NaN is ignored when fitting and preserved by `transform`."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from inlier import _schema as s
from inlier._core.compute import compute_column_moments, compute_column_ranges, restore_constants
from inlier._utils.typing import Array, FloatArray

SCALING_METHODS = (None, "standard", "minmax", "robust")

# Scaled values are clipped to this magnitude, so that their squares are finite.
_MAX_SCALED_VALUE = 1e140


@dataclass(frozen=True)
class Scaler:
    center: FloatArray
    scale: FloatArray

    def transform(self, X: FloatArray) -> FloatArray:
        scaled = X - self.center
        with np.errstate(over="ignore"):
            scaled /= self.scale
        return np.clip(scaled, -_MAX_SCALED_VALUE, _MAX_SCALED_VALUE, out=scaled)

    def find_constants(self, centers: FloatArray) -> FloatArray:
        """Return each constant column's value, and NaN elsewhere, for a standard scaler.

        `centers` of shape (n_centers, n_features) are weighted means of the scaled training rows. A constant
        column has `scale == 1` and is 0 in all of them.
        """
        return np.where((self.scale == 1) & (np.abs(centers) < 1e-12).all(axis=0), self.center, np.nan)


def find_constant_columns(rows: FloatArray) -> FloatArray:
    """Return the value of each column that is constant over two or more rows, and NaN for the others."""
    low, high = compute_column_ranges(rows)
    return np.where((low == high) & (len(rows) > 1), low, np.nan)


def has_only_integers(rows: FloatArray) -> Array:
    """Return a mask of the rows whose non-missing values are all integers."""
    return np.asarray(~(np.abs(rows - np.rint(rows)) > 0).any(axis=1))


@dataclass(frozen=True)
class ConstantColumns:
    """Undoes an export's rounding of the columns that were constant in training.

    A constant column has no variance to absorb a rounding error, so the error would dominate the score.
    """

    values: FloatArray  # NaN for a column that varies
    # True if the other training columns hold only integers, so an all-integer row is no evidence of rounding.
    is_integer_table: bool = False

    @cached_property
    def _single_precision_values(self) -> Array:
        with np.errstate(over="ignore"):
            return self.values.astype(np.float32)

    @cached_property
    def _can_be_rounded(self) -> bool:
        return bool(((self.values % 1 > 0) | (np.abs(self.values - self._single_precision_values) > 0)).any())

    def restore_values(self, X: FloatArray) -> FloatArray:
        """Return X, of shape (n_samples, n_features), with rounded constants replaced by the exact ones."""
        if not self._can_be_rounded:
            return X
        is_rounded = has_only_integers(X)[:, None] & (np.abs(X - self.values) <= 0.5)
        if self.is_integer_table:
            is_rounded &= X != 0  # a drop to 0 is the usual sensor failure
        is_rounded |= self._single_precision_values == X
        return restore_constants(np.where(is_rounded, self.values, X), self.values)


def fit_scaler(scale: str, values: FloatArray, weights: FloatArray) -> Scaler:
    """Fit the method `scale`. A constant column has scale 1; a zero IQR falls back to standard deviation."""
    low, high = compute_column_ranges(values)
    varies = high > low
    span = np.where(varies, high - low, 1)
    low = np.where(low <= high, low, 0)
    if scale == "minmax":
        return Scaler(low, span)
    # The moments of a column with a tiny range would underflow.
    unit = np.where(span < 1e-120, span, 1)
    center, variance = compute_weighted_moments(values / unit if unit.min() < 1 else values, weights)
    center = center * unit
    spread = np.sqrt(variance) * unit
    if scale == "robust":
        lower_quartile, center, upper_quartile = compute_weighted_quantiles(
            values, weights, np.array([0.25, 0.5, 0.75])
        )
        spread = np.where(upper_quartile > lower_quartile, upper_quartile - lower_quartile, spread)
    return Scaler(np.where(varies, center, low), np.where(varies & (spread > 0), spread, span))


def compute_weighted_moments(values: FloatArray, weights: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return each column's weighted mean and variance, which are 0 for an entirely missing column."""
    mean, variance = compute_column_moments(values, weights)
    for column in np.flatnonzero(np.isnan(mean)):
        is_observed = ~np.isnan(values[:, column])
        mean[column] = variance[column] = 0
        if is_observed.any():
            normalized_weights = weights[is_observed] / weights[is_observed].sum()
            (mean[column],), (variance[column],) = compute_column_moments(
                values[is_observed, column, None], normalized_weights
            )
    return mean, variance


def compute_weighted_quantiles(values: FloatArray, weights: FloatArray, levels: FloatArray) -> FloatArray:
    """Return weighted quantiles (n_levels, n_features), averaging the two values at a CDF step."""
    columns = np.ascontiguousarray(values.T)
    tolerance = 1e-10 * np.array([-1, 1])[:, None]
    if weights.min() == weights.max():
        sorted_values = np.sort(columns)
        observed_counts = np.count_nonzero(sorted_values == sorted_values, axis=1)
        indices = ((levels + tolerance)[:, None] * observed_counts[:, None]).astype(np.intp)
    else:
        order = columns.argsort()
        sorted_values = np.take_along_axis(columns, order, axis=1)
        cumulative_weights = np.cumsum(weights[order] * (sorted_values == sorted_values), axis=1)
        indices = np.stack(
            [mass.searchsorted((levels + tolerance) * mass[-1]) for mass in cumulative_weights], axis=1
        )
    below, above = np.take_along_axis(sorted_values[None], np.clip(indices, 0, len(values) - 1), axis=2)
    return np.asarray((below + above).T / 2)


SCALER_CODEC = s.record(
    Scaler,
    centre=s.floats("features").with_attribute("center"),
    spread=s.floats("features", above=0).with_attribute("scale"),
)
