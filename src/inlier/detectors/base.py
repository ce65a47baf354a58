"""The public methods of all detectors, and the schema fields that they share."""

import math
import warnings
from typing import Any, Self

import numpy as np
from sklearn.exceptions import UndefinedMetricWarning

from inlier import _schema as s
from inlier._algorithms.schema import WHITENER_CODEC
from inlier._data.indexing import find_labeled_anomalies
from inlier._data.output import FrameOutputMixin, support_frame_output
from inlier._data.scaling import SCALER_CODEC
from inlier._data.validation import build_completeness_codec, check_number
from inlier._dependence import DependenceSummary
from inlier._utils.typing import Array, FloatArray
from inlier.calibration.discoveries import Drift, detect_drift
from inlier.calibration.distribution import Threshold, fit_score_distribution
from inlier.calibration.held_out import THRESHOLD_FIELD_CODECS
from inlier.calibration.scorer import SingleSampleScorer
from inlier.detectors.docstrings import expand_method_docstring
from inlier.detectors.fitting import DetectorCore

POSITIVE_NUMBER_CODEC = s.number(above=0)
SIZE_LIMIT_CODEC = s.optional(s.count(low=1))
CENTERS_CODEC = s.floats("clusters", "features")
RADII_CODEC = s.floats("clusters", above=0)
WHITENERS_CODEC = s.list_of(WHITENER_CODEC, "clusters")

DUAL_FIELDS = {"support": s.indices("support", into="rows"), "dual_coef": s.floats(1, "support")}
CLUSTER_LABEL_FIELDS = {
    "n_clusters": s.count("clusters"),
    "labels": s.indices("rows", into="clusters", low=-1),
}
WARD_FIELDS = CLUSTER_LABEL_FIELDS | {"merge_distances": s.floats("merges?"), "n_groups": SIZE_LIMIT_CODEC}


class Detector(FrameOutputMixin, DetectorCore):
    """Base class of the one-class detectors. A subclass implements `_fit_scorer`; see `DetectorCore`."""

    @expand_method_docstring
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit the model to normal rows, and set the threshold from their held-out scores.

        Parameters
        ----------
        $training

        Returns
        -------
        Detector
            The fitted detector. If the fit fails, the detector is unchanged.
        """
        return self._fit(X, sample_weight, groups, y=y)

    @expand_method_docstring
    def fit_predict(self, X: Any, y: Any = None, **fit_parameters: Any) -> Array:
        """Fit, and predict the training rows. To rank the rows of one table, use `inlier.scan`.

        Parameters
        ----------
        $X
        y : array-like of shape (n_samples,), default=None
            As in `fit`.
        **fit_parameters : dict
            Passed to `fit`.

        Returns
        -------
        ndarray of shape (n_samples,)
            +1 for a normal row, -1 for an anomaly.
        """
        return self.fit(X, y, **fit_parameters).predict(X)

    @expand_method_docstring
    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Compute the ROC AUC, which `cross_val_score` and `GridSearchCV` use when `scoring` is None.

        Parameters
        ----------
        $X
        y : array-like of shape (n_samples,), default=None
            +1 for a normal row and -1 for an anomaly.
        sample_weight : array-like of shape (n_samples,), default=None
            Each row's weight.

        Returns
        -------
        float
            The ROC AUC of `score_samples`; NaN, with a warning, unless `y` consists of both +1 and -1.
        """
        from sklearn.metrics import roc_auc_score  # deferred: slow to import, and prediction does not need it

        scores = self.score_samples(X)
        is_anomaly = find_labeled_anomalies(y, len(scores))
        if is_anomaly is None or is_anomaly.all() or not is_anomaly.any():
            warnings.warn(
                "ROC AUC is undefined unless y consists of both +1 (normal) and -1 (anomaly). Use these "
                "labels, and cv=StratifiedKFold(...) so that every fold has both.",
                UndefinedMetricWarning,
                stacklevel=2,
            )
            return math.nan
        return float(roc_auc_score(is_anomaly, -scores, sample_weight=sample_weight))

    @expand_method_docstring
    def score_samples(self, X: Any) -> FloatArray:
        """Compute each row's score; higher is more normal. Scores do not depend on the rest of the batch.

        Scores of rows with missing values are mapped to the scale of complete rows, so `offset_` applies to
        both. A row for which `lacks_values` is True scores below the threshold.

        Parameters
        ----------
        $X

        Returns
        -------
        ndarray of shape (n_samples,)
            The scores.
        """
        return self._apply_in_batches(self._score_features, X)

    @support_frame_output
    @expand_method_docstring
    def explain(self, X: Any) -> FloatArray:
        """Compute each feature's contribution to each row's anomaly score.

        Parameters
        ----------
        $X

        Returns
        -------
        ndarray of shape (n_samples, n_features)
            Contributions; a larger entry means that the value is more anomalous.
        """
        return self._apply_in_batches(self._explain_features, X)

    @expand_method_docstring
    def decision_function(self, X: Any) -> FloatArray:
        """Compute `score_samples(X) - offset_`.

        Parameters
        ----------
        $X

        Returns
        -------
        ndarray of shape (n_samples,)
            Below 0 for an anomaly.
        """
        return self.score_samples(X) - self.offset_

    @expand_method_docstring
    def predict(self, X: Any) -> Array:
        """Classify rows as normal or anomalous. Emits a `DriftWarning` if `find_drift` detects drift.

        Parameters
        ----------
        $X

        Returns
        -------
        ndarray of shape (n_samples,)
            +1 for a normal row, -1 for an anomaly.
        """
        scores = self.score_samples(X)
        if drift := self.find_drift(scores):
            warnings.warn(drift.to_warning(), stacklevel=2)
        return np.where(scores >= self.offset_, 1, -1)

    def find_drift(self, scores: FloatArray) -> Drift | None:
        """Find a range of consecutive rows whose scores are not distributed like the training rows' scores.

        Parameters
        ----------
        scores : ndarray of shape (n_samples,)
            From `score_samples`, in row order.

        Returns
        -------
        Drift or None
            The range's `start`, `stop` and `rejected_fraction`. None if there is no such range, if at most
            twice `reject_rate` of the batch is rejected, or if `reject_rate` is None.
        """
        if self.reject_rate_ is None:
            return None
        return detect_drift(np.asarray(scores), self.offset_, self.reject_rate_, self._get_calibration())

    @expand_method_docstring
    def p_values(self, X: Any) -> FloatArray:
        """Estimate, for each row, the probability that a new normal row scores no higher.

        Parameters
        ----------
        $X

        Returns
        -------
        ndarray of shape (n_samples,)
            In [0, 1], and below `reject_rate` exactly for the rows that `predict` rejects.
        """
        return self.p_values_of_scores(self.score_samples(X))

    def p_values_of_scores(self, scores: Any) -> FloatArray:
        """Compute `p_values` from precomputed scores.

        Parameters
        ----------
        scores : array-like of shape (n_samples,)
            From `score_samples`.

        Returns
        -------
        ndarray of shape (n_samples,)
            The p-values.
        """
        scores = np.asarray(scores, np.float64)
        p_values = self._get_calibration().distribution.compute_p_values(scores)
        if self.reject_rate_ is None:
            return p_values
        return Threshold(self.offset_, self.reject_rate_).clamp_p_values(p_values, scores)

    @property
    def training_scores_(self) -> FloatArray:
        """The held-out score of each training row, or an estimate of it."""
        return self._get_calibration().training_scores

    @expand_method_docstring
    def lacks_values(self, X: Any) -> Array:
        """Find the rows with too few observed values to be scored. Such rows are always rejected.

        A row needs half of the columns that were observed in training, or as many values as 99% of the
        training rows had if that is fewer.

        Parameters
        ----------
        $X

        Returns
        -------
        ndarray of shape (n_samples,)
            True for a row with too few observed values.
        """
        return self.completeness_.has_too_few_values(self._validate_features(X, reset=False))

    @property
    def dependence_(self) -> DependenceSummary:
        """The dependence detected among the training rows."""
        return self._get_calibration().dependence

    def with_reject_rate(self, rate: float | None) -> Self:
        """Return a copy with the threshold set for another reject rate, without refitting.

        Parameters
        ----------
        rate : float or None
            The fraction of new normal rows to reject; None for the intrinsic boundary.

        Returns
        -------
        Detector
            A copy that shares the fitted model.
        """
        self._get_calibration()
        model = self._copy_estimator()
        model._clear_boundary_parameters()
        model.reject_rate = rate
        model._set_reject_rate(model._get_requested_reject_rate())
        return model

    def with_accept_rate(self, rate: float, anomalies: Any) -> Self:
        """Return a copy with the threshold set to accept a given fraction of new anomalies.

        Parameters
        ----------
        rate : float
            The fraction of new anomalies to accept, between 0 and 1.
        anomalies : array-like of shape (n_anomalies, n_features)
            Example anomalies that were not used in fitting.

        Returns
        -------
        Detector
            A copy. Its `reject_rate` is the resulting expected false-positive rate.
        """
        return self.with_accept_rate_of_scores(rate, self.score_samples(anomalies))

    def with_accept_rate_of_scores(self, rate: float, scores: FloatArray) -> Self:
        """Apply `with_accept_rate` to precomputed scores.

        Parameters
        ----------
        rate : float
            The fraction of new anomalies to accept, between 0 and 1.
        scores : ndarray of shape (n_anomalies,)
            The anomalies' scores.

        Returns
        -------
        Detector
            A copy that shares the fitted model.
        """
        rate = check_number("The accept rate", rate, 0, 1)
        offset = math.nextafter(
            -fit_score_distribution(-scores, np.ones(len(scores))).compute_threshold(rate), math.inf
        )
        false_positive_rate = float(
            self._get_calibration().distribution.compute_p_values(np.array([offset]))[0]
        )
        model = self._copy_estimator()
        model._clear_boundary_parameters()
        model.offset_ = offset
        model.reject_rate = model.reject_rate_ = min(max(false_positive_rate, 1e-300), math.nextafter(1, 0))
        return model

    def reject_rate_interval(self, confidence: float = 0.9) -> tuple[float, float]:
        """Compute a confidence interval for the false-positive rate of this fitted model.

        `reject_rate` is an average over training sets. With few rows, or few independent segments of a
        time series, the rate of one model can differ widely from it.

        Parameters
        ----------
        confidence : float, default=0.9
            The confidence level, in (0, 1).

        Returns
        -------
        low : float
            The lower bound.
        high : float
            The upper bound.
        """
        distribution = self._get_calibration().distribution
        rate = self.reject_rate_ or float(distribution.compute_p_values(np.array([self.offset_]))[0])
        confidence = check_number("confidence", confidence, 0, 1)
        low, high = distribution.compute_rate_interval(min(max(rate, 1e-9), 1 - 1e-9), confidence)
        return 0.0 if self.dependence_.is_short else low, high


def register_detector_schema(
    cls: type,
    version: int,
    scorer_variants: dict[str, Any],
    history_fields: dict[str, s.FieldCodec] | None = None,
    /,
    **attribute_codecs: s.FieldCodec,
) -> None:
    """Register the schema of detector class `cls`.

    `scorer_variants` maps each saved label to a (scorer class, codec) pair; `SingleSampleScorer` is added.
    `history_fields` are the stored training rows of an updatable detector. `attribute_codecs` describe fitted
    attributes that scoring does not read, which a model of one distinct row omits.
    """
    single_sample_codec = s.record(SingleSampleScorer, row=s.floats("features", missing=True))
    scorer_codec = s.one_of(one_row=(SingleSampleScorer, single_sample_codec), **scorer_variants)
    fields = s.input_feature_fields("features") | THRESHOLD_FIELD_CODECS | (history_fields or {})
    fields |= {"completeness": build_completeness_codec("features"), "scaler": s.optional(SCALER_CODEC)}
    fields |= {"score": scorer_codec.with_attribute("scorer_")}
    fields |= {name: s.omittable(codec) for name, codec in attribute_codecs.items()}
    s.register_schema(cls, version, fields, post_load=_check_index_size if history_fields else None)


def _check_index_size(detector: Any) -> None:
    if isinstance(detector.scorer_, SingleSampleScorer):
        return
    index_size = len(detector.scorer_.index.rows)
    row_count = len(detector._get_indexed_rows())
    if index_size > row_count:
        raise ValueError(f"the neighbor index has {index_size} rows; expected at most {row_count}")
