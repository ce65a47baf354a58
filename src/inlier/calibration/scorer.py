"""The `Scorer` interface and the `FitResult` that each detection method returns to the detector base."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from inlier._utils.typing import Array, FloatArray, IndexArray

# The anomaly score of a row with no observed value: finite, and above that of every other row.
ALL_MISSING_SCORE = 1e150


def is_scored(scores: FloatArray) -> Array:
    """Return False for rows that were not scored or share no observed column with the training rows."""
    return np.asarray(np.isfinite(scores) & (scores != -ALL_MISSING_SCORE))


class RowTransformer(Protocol):
    def transform(self, X: FloatArray) -> FloatArray: ...


class Scorer:
    """A fitted scoring function of scaled rows. Subclasses are frozen dataclasses."""

    @property
    def score_floor(self) -> float:
        """The limit of the score as the distance from the training data grows."""
        return -math.inf

    @property
    def intrinsic_boundary(self) -> float | None:
        """The threshold that the method itself defines, or None."""
        return None

    def score(self, Z: FloatArray) -> FloatArray:
        """Return scores, higher for more normal rows. A row's score must not depend on its batch."""
        raise NotImplementedError

    def explain(self, Z: FloatArray) -> FloatArray:
        """Return each feature's contribution to the anomaly score, of shape (n_samples, n_features)."""
        raise NotImplementedError

    def find_constants(self) -> FloatArray | None:
        """Return each feature's scaled value if it was constant in training, else NaN; None if unknown."""
        return None


@dataclass(frozen=True)
class FitResult:
    """A fitted scorer, with optional fast paths for calibration."""

    scorer: Scorer
    # Returns leave-one-out scores of the training rows. If None, the method is refitted on folds.
    compute_held_out_scores: Callable[[], FloatArray] | None = None
    # Returns public fitted attributes, such as `support_`. Not called for a fold.
    get_fitted_attributes: Callable[[], dict[str, Any]] = field(default=dict)
    # Returns the concatenated test scores of (train, test) folds: equivalent to refitting, but faster.
    score_folds: Callable[[list[tuple[IndexArray, IndexArray]]], FloatArray] | None = None
    # Whether `compute_held_out_scores` also excludes each row from the scaler.
    is_scaler_held_out: bool = False


@dataclass(frozen=True)
class SingleSampleScorer(Scorer):
    """The scorer of every method for a single distinct training row: only that row is normal."""

    row: FloatArray

    @property
    def intrinsic_boundary(self) -> float:
        return 0.0

    def score(self, Z: FloatArray) -> FloatArray:
        return np.asarray(-self.explain(Z).sum(axis=1))

    def explain(self, Z: FloatArray) -> FloatArray:
        return np.nan_to_num(np.abs(Z - self.row))


def explain_by_substitution(
    score: Callable[[FloatArray], FloatArray], Z: FloatArray, typical: FloatArray
) -> FloatArray:
    """Explain any `score` by its increase when one feature of `Z` is replaced by its `typical` value."""
    gains = np.empty(Z.shape)
    substituted = Z.copy()
    baseline_scores = score(Z)
    for feature in range(Z.shape[1]):
        substituted[:, feature] = typical[..., feature]
        with np.errstate(invalid="ignore"):
            gains[:, feature] = score(substituted) - baseline_scores
        substituted[:, feature] = Z[:, feature]
    return np.nan_to_num(gains, copy=False)
