"""Validation of input matrices, sample weights and parameters, and the rule for incomplete rows."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_array, validate_data

from inlier import _schema as s
from inlier._core.compute import as_float64, compute_max_abs
from inlier._data.frames import flatten_frame
from inlier._schema.estimators import record_training
from inlier._utils.typing import Array, FloatArray, IndexArray

# Between these magnitudes, sums of squared differences neither overflow nor underflow in float64.
MAX_ABS_VALUE = 1e100
_MIN_DATA_MAGNITUDE = 1e-100
_MAX_DENSIFIED_ELEMENTS = 500_000_000

_INCOMPLETE_ROW_QUANTILE = 0.01
_CHECK_ARRAY_OPTIONS: dict[str, Any] = {"dtype": np.float64, "order": "C", "ensure_all_finite": False}


def check_rows(estimator: Any, X: Any, *, reset: bool, allow_missing: bool = False) -> FloatArray:
    """Return X as a C-contiguous float64 matrix, which may share memory with X.

    With `reset`, record the input features on `estimator`, as in `fit`. Otherwise X must match them.
    """
    if not reset:
        check_fitted(estimator)
    rows = _convert_common_input(estimator, X, reset)
    if rows is None:
        X = flatten_frame(X)
        rows = _to_dense(
            validate_data(estimator, X, reset=reset, accept_sparse="csr", **_CHECK_ARRAY_OPTIONS)
        )
    max_abs = check_values(estimator, rows, allow_missing=allow_missing)
    if reset and 0 < max_abs < _MIN_DATA_MAGNITUDE:
        raise ValueError(
            f"The largest absolute value, {max_abs:g}, is too small to square; expected at least "
            f"{_MIN_DATA_MAGNITUDE:g}. Rescale the data."
        )
    if reset:
        record_training(estimator, rows)
    return rows


def check_fitted(estimator: Any) -> None:
    if not hasattr(estimator, "n_features_in_"):
        raise NotFittedError(f"This {type(estimator).__name__} is not fitted yet: call fit first.")


def _convert_common_input(estimator: Any, X: Any, reset: bool) -> FloatArray | None:
    """Fast path for common inputs, where scikit-learn's validation would dominate. Return None for others."""
    names = getattr(estimator, "feature_names_in_", None)
    if names is None and not reset and sparse.issparse(X) and X.ndim == 2 and X.dtype.kind in "fiu":
        X = _to_dense(X)
    if names is not None:
        if reset or not hasattr(X, "iloc") or X.ndim != 2 or X.columns.tolist() != names.tolist():
            return None
        X = X.to_numpy()
    if type(X) is not np.ndarray or X.ndim != 2 or X.dtype.kind not in "fiu" or not X.size:
        return None
    if reset:
        estimator.n_features_in_ = X.shape[1]
    return as_float64(X) if X.shape[1] == estimator.n_features_in_ else None


def _to_dense(X: Any) -> FloatArray:
    if sparse.issparse(X) and math.prod(X.shape) > _MAX_DENSIFIED_ELEMENTS:
        raise ValueError(
            f"Densifying a sparse matrix of {X.shape[0]:,} x {X.shape[1]:,} is over the limit of "
            f"{_MAX_DENSIFIED_ELEMENTS:,} cells: pass fewer rows at a time, or reduce the columns first."
        )
    return np.ascontiguousarray(X.toarray() if sparse.issparse(X) else X)


def check_values(estimator: Any, rows: FloatArray, *, allow_missing: bool) -> float:
    """Raise for an infinite, oversized or disallowed missing value. Return the maximum absolute value."""
    max_abs = compute_max_abs(rows)
    if allow_missing and math.isnan(max_abs):
        max_abs = float(np.fmax.reduce(np.abs(rows), axis=None, initial=0))
    if max_abs <= MAX_ABS_VALUE:
        return max_abs
    is_invalid = np.abs(rows) > MAX_ABS_VALUE if allow_missing else ~(np.abs(rows) <= MAX_ABS_VALUE)
    row, column = np.argwhere(is_invalid)[0]
    names = getattr(estimator, "feature_names_in_", None)
    location = f"Row {row}, column {column if names is None else repr(names[column])}"
    if math.isnan(rows[row, column]):
        raise ValueError(
            f"{location} is missing (NaN), and this {type(estimator).__name__} does not support missing "
            "values: impute it, or use AutoDetector, AutoClassifier or metric='nan_euclidean'."
        )
    raise ValueError(
        f"{location} holds {rows[row, column]:g}; values must be finite and within ±{MAX_ABS_VALUE:g}."
    )


def check_weights(sample_weight: Any, row_count: int) -> FloatArray | None:
    if sample_weight is None:
        return None
    if isinstance(sample_weight, Real):
        sample_weight = np.full(row_count, sample_weight)
    weights: FloatArray = check_array(
        sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight"
    )
    if weights.shape != (row_count,):
        raise ValueError(
            f"sample_weight has shape {weights.shape}; expected ({row_count},), one weight per row."
        )
    if weights.min() < 0:
        raise ValueError(
            f"sample_weight is negative in row {weights.argmin()}: got {weights.min():g}; expected >= 0."
        )
    if not weights.any():
        raise ValueError("Every sample weight is zero: at least one must be above zero.")
    return weights


def check_number(name: str, value: Any, low: float, high: float = math.inf, *, brackets: str = "()") -> float:
    """Return `value` as a float if it is in the interval. In `brackets`, "[" or "]" includes that bound."""
    if isinstance(value, (float, Real)) and not isinstance(value, bool):
        number = float(value)
        if low < number < high or (number, brackets[0]) == (low, "[") or (number, brackets[1]) == (high, "]"):
            return number
    raise ValueError(
        f"{name} must be a number in {brackets[0]}{low:g}, {high:g}{brackets[1]}, not {value!r}."
    )


def check_count(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, (int, Integral)) and not isinstance(value, bool) and int(value) >= minimum:
        return int(value)
    raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}.")


def check_option(name: str, value: Any, options: Collection[Any]) -> None:
    if not isinstance(value, (str, type(None))) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}.")


@dataclass(frozen=True)
class CompletenessRule:
    """The minimum number of observed (non-NaN) values that a row needs in order to be scored."""

    column_indices: IndexArray  # columns with an observed value in training; the others are ignored
    min_observed_count: int

    def count_observed(self, X: FloatArray) -> IndexArray:
        """Return the number of observed values in each row."""
        if not math.isnan(compute_max_abs(X)):
            return np.full(len(X), len(self.column_indices))
        is_missing = np.isnan(X if len(self.column_indices) == X.shape[1] else X[:, self.column_indices])
        return np.asarray(len(self.column_indices) - np.count_nonzero(is_missing, axis=1))

    def has_too_few_values(self, X: FloatArray) -> Array:
        """Return a mask of the rows with fewer than `min_observed_count` observed values."""
        return self.count_observed(X) < self.min_observed_count


def fit_completeness_rule(X: FloatArray, weights: FloatArray | None = None) -> CompletenessRule:
    """Require half of the columns, or the 1% quantile of the training rows' value counts if that is lower.

    With `weights` of shape (n_samples,), the lower of the weighted and unweighted quantiles applies, so a
    recurring missingness pattern counts even if its rows are duplicates that were merged.
    """
    if not math.isnan(compute_max_abs(X)):
        return CompletenessRule(np.arange(X.shape[1]), (X.shape[1] + 1) // 2)
    is_observed = ~np.isnan(X)
    columns = np.flatnonzero(is_observed.any(axis=0))
    counts = np.count_nonzero(is_observed, axis=1)
    if not len(columns):
        raise ValueError("Every value is missing; expected at least one observed value in X.")
    minimum = (len(columns) + 1) // 2
    for sample_weights in None, weights:
        cumulative = np.bincount(counts, sample_weights)[1:].cumsum()
        minimum = min(
            minimum, 1 + int(np.argmax(cumulative > (_INCOMPLETE_ROW_QUANTILE + 1e-12) * cumulative[-1]))
        )
    return CompletenessRule(columns, minimum)


def build_completeness_codec(axis: str) -> s.FieldCodec:
    """Build the codec of a `CompletenessRule` whose columns are indexed by `axis`."""
    columns = s.indices("known columns", into=axis)
    return s.scoped(
        s.record(
            CompletenessRule,
            columns=columns.with_attribute("column_indices"),
            fewest=s.count(low=1, high="known columns").with_attribute("min_observed_count"),
        )
    )
