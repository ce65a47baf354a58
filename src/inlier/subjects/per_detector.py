"""Verification with one detector per subject: a user's detector, or the fallback without a cohort."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.base import clone

from inlier._data.encoding import ColumnEncoding, TableEncoding
from inlier._data.indexing import as_float_matrix
from inlier._features.one_hot import OneHotExtractor
from inlier._utils.tags import check_scores_separate_rows, get_estimator_tags, get_final_estimator
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.detectors.auto.detector import AutoDetector
from inlier.detectors.base import Detector
from inlier.subjects.cohort import is_extrapolated
from inlier.subjects.samples import (
    DEFAULT_ACCEPT_RATE,
    DEFAULT_REJECT_RATE,
    MAX_AUTHENTICATION_COST,
    MIN_DISTINCT_ROWS,
    SubjectRows,
)

_MISSING_CATEGORY = "(blank)"
# A default threshold is at most `_MAX_SCORE_RATIO + _SCORE_RATIO_MARGIN / n_features` times the median
# held-out score, as scores vary more with few features. Chosen on faces, keystrokes and simulated rows of
# 4 to 512 features.
_MAX_SCORE_RATIO = 2
_SCORE_RATIO_MARGIN = 16


@dataclass(frozen=True)
class DetectorVerifier:
    """A `Verifier` that scores claims with a detector fitted to one subject's rows."""

    detector: Any
    columns: tuple[ColumnEncoding, ...] | None  # the model's columns, if any is categorical
    one_hot: TableEncoding | None  # for a detector that does not support categorical columns
    ignored: Array  # (n_features,), true for the columns missing in most of the subject's rows
    distinct_rows: int
    far: float = math.nan
    has_threshold: bool = False

    def _encode_rows(self, rows: SubjectRows) -> Any:
        return OneHotExtractor(self.one_hot).transform(_build_table(rows, self.columns, self.ignored)).values

    @property
    def threshold(self) -> float:
        return float(self.detector.offset_) if self.has_threshold else math.inf

    @property
    def reject_rate(self) -> float:
        return float(self.detector.reject_rate_ or self.compute_p_values(np.array([self.threshold]))[0])

    @property
    def excluded_row_indices(self) -> IndexArray:
        return np.asarray(getattr(self.detector, "set_aside_", []), np.intp)

    def compute_reject_rate_interval(self, confidence: float = 0.9) -> tuple[float, float]:
        low, high = self.detector.reject_rate_interval(confidence)
        return low, high

    def compute_p_values(self, scores: FloatArray) -> FloatArray:
        return np.asarray(self.detector.p_values_of_scores(scores))

    def find_incomplete_rows(self, rows: SubjectRows) -> Array:
        return np.asarray((np.isnan(rows.values) & ~self.ignored).any(axis=1))

    def score(self, rows: SubjectRows) -> FloatArray:
        return np.asarray(self.detector.score_samples(self._encode_rows(rows)))

    def explain(self, rows: SubjectRows, encoding: TableEncoding | None) -> FloatArray:
        contributions = np.asarray(self.detector.explain(self._encode_rows(rows)))
        return OneHotExtractor(self.one_hot).aggregate_contributions(contributions)

    def find_nearest_rows(self, rows: SubjectRows) -> IndexArray:
        if not get_estimator_tags(self.detector).is_updatable:  # only these detectors store their rows
            return np.empty((len(rows), 0), np.intp)
        return np.asarray(self.detector.nearest_rows(self._encode_rows(rows))[1])

    def with_threshold(
        self,
        impostor_scores: FloatArray,
        reject_rate: float | None,
        accept_rate: float | None,
        tightened_rate: float | None,
    ) -> DetectorVerifier:
        """Set the threshold from `impostors`, the scores of other subjects' rows, of shape (n_impostors,).

        `tightened_rate` is the fraction of them to accept so that an unseen impostor's rate is `accept_rate`.
        Without `accept_rate` it stands for `DEFAULT_ACCEPT_RATE`, and can only raise the threshold.
        """
        if accept_rate is None:
            detector = self.detector if reject_rate is None else self.detector.with_reject_rate(reject_rate)
            far = float(np.mean(impostor_scores >= detector.offset_)) if len(impostor_scores) else math.nan
            if (
                tightened_rate is not None
                and len(impostor_scores)
                and self.distinct_rows >= MIN_DISTINCT_ROWS
            ):
                # Extrapolating past the highest impostor score can reject all of a well-separated subject.
                bounded_detector = detector.with_accept_rate_of_scores(
                    max(tightened_rate, 1 / (len(impostor_scores) + 1)), impostor_scores
                )
                if bounded_detector.offset_ > detector.offset_:
                    detector = bounded_detector
                    far = DEFAULT_ACCEPT_RATE
            return replace(
                self, detector=detector, far=far, has_threshold=self.distinct_rows >= MIN_DISTINCT_ROWS
            )
        if tightened_rate is None or not len(impostor_scores) or self.distinct_rows == 1:
            return replace(self, has_threshold=False)
        detector = self.detector.with_accept_rate_of_scores(tightened_rate, impostor_scores)
        return replace(self, detector=detector, far=accept_rate, has_threshold=True)


def has_default_reject_rate(template: Any) -> bool:
    """Whether `template`, a detector, a search over one or None, leaves `reject_rate` at its default."""
    detector = get_final_estimator(template)
    return bool(getattr(detector, "reject_rate", DEFAULT_REJECT_RATE) == DEFAULT_REJECT_RATE)


def can_authenticate(
    verifiers: Sequence[DetectorVerifier], impostor_scores: Sequence[FloatArray]
) -> bool | None:
    """Whether the detectors separate their subjects from impostors; None if none of them can be tested.

    `impostor_scores[i]` holds the scores that `verifiers[i]` gives to the other subjects' rows.
    """
    reject_rates = [
        verifier.compute_p_values(np.quantile(scores, [1 - DEFAULT_ACCEPT_RATE], method="higher"))[0]
        for verifier, scores in zip(verifiers, impostor_scores, strict=True)
        if len(scores) and verifier.distinct_rows >= MIN_DISTINCT_ROWS
    ]
    return bool(np.mean(reject_rates) <= MAX_AUTHENTICATION_COST) if reject_rates else None


def fit_detector_verifier(
    template: Any, subject: Any, rows: SubjectRows, columns: tuple[ColumnEncoding, ...] | None
) -> DetectorVerifier:
    """Fit a clone of `template`, or an `AutoDetector` if it is None. The threshold is set afterwards."""
    ignored = ~rows.compute_required_mask()
    groups = rows.build_group_labels()
    table = _build_table(rows, columns, ignored)
    is_default = template is None
    template = AutoDetector() if template is None else template
    check_scores_separate_rows(template)
    supports_categorical = get_estimator_tags(template).supports_categorical
    one_hot = None if columns is None or supports_categorical else OneHotExtractor().fit(table).encoding
    try:
        features = OneHotExtractor(one_hot).transform(table).values
        detector = clone(template).fit(features, **({} if groups is None else {"groups": groups}))
    except ValueError as error:
        raise ValueError(f"Enrolling {subject!r} from {len(rows):,} rows failed: {error}") from error
    detector = getattr(detector, "best_estimator_", detector)
    if not isinstance(detector, Detector):
        raise TypeError(f"PerSubject requires one of inlier's detectors; got {type(detector).__name__}.")
    distinct_row_count = count_distinct_rows(table)
    if is_default and distinct_row_count >= MIN_DISTINCT_ROWS and is_extrapolated(distinct_row_count):
        detector = _cap_threshold(detector, int(np.count_nonzero(~ignored)))
    return DetectorVerifier(detector, columns, one_hot, ignored, distinct_row_count)


def _cap_threshold(detector: Any, n_features: int) -> Any:
    """Cap an extrapolated threshold, since one outlier among few rows would make it accept every claim."""
    cap = np.nanmedian(detector.training_scores_) * (
        _MAX_SCORE_RATIO + _SCORE_RATIO_MARGIN / max(n_features, 1)
    )
    if not detector.offset_ < cap < 0:
        return detector
    return detector.with_reject_rate(float(detector.p_values_of_scores(np.array([cap]))[0]))


def count_distinct_rows(table: Any) -> int:
    return len(np.unique(np.nan_to_num(as_float_matrix(table), nan=np.inf), axis=0))


def _build_table(rows: SubjectRows, columns: Sequence[ColumnEncoding] | None, ignored: Array) -> Any:
    """Set the `ignored` columns, a mask of shape (n_features,), to NaN, or to a category for missing text."""
    rows = replace(rows, values=np.where(ignored, np.nan, rows.values)) if ignored.any() else rows
    if columns is None:
        return rows.values
    table = rows.to_table(columns)
    for column, is_ignored in zip(columns, ignored, strict=True):
        if is_ignored and column.categories is not None:
            table[column.name] = np.array([text or _MISSING_CATEGORY for text in table[column.name]], object)
    return table
