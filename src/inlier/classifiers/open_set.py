"""Open-set classification: a classifier and a detector that share one calibrated rejection threshold."""

import copy
import math
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.utils import get_tags
from sklearn.utils.validation import has_fit_parameter

from inlier import _schema as s
from inlier._data.indexing import as_float_matrix, as_table, check_per_row_values, count_rows, take_table_rows
from inlier._data.output import FrameOutputMixin, support_frame_output
from inlier._data.validation import check_fitted, check_number, check_weights
from inlier._dependence import DEPENDENCE_CODEC, DependenceStructure, find_dependence, make_folds
from inlier._schema.estimators import get_training_record, set_training_record
from inlier._utils.tags import EstimatorTags, TaggedEstimator, get_estimator_tags
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.calibration.distribution import ScoreDistribution, Threshold, fit_score_distribution
from inlier.calibration.held_out import DISTRIBUTION_CODEC
from inlier.classifiers.auto import AutoClassifier, HeldOutPredictions
from inlier.classifiers.base import Classifier, expand_classifier_docstring
from inlier.classifiers.labels import append_label, check_unknown_label, encode_labels
from inlier.classifiers.voters import TrainTestSplits
from inlier.detectors.auto import AutoDetector
from inlier.detectors.base import Detector

_N_FOLDS = 10
_INPUT_ATTRIBUTES = "n_features_in_", "feature_names_in_"
_MIN_PROBABILITY = 1e-300
# A class's offset is shrunk toward 0 as if it had this many more rows with the overall mean score.
_OFFSET_PRIOR_COUNT = 5.0


def _compute_confidences(probabilities: FloatArray) -> FloatArray:
    """Return the log odds of the most probable class. probabilities : (n_samples, n_classes)."""
    # The other classes are summed directly, since `1 - maximum` rounds to 0 for a confident model.
    ordered = np.sort(probabilities, axis=1)
    return np.asarray(np.log(ordered[:, -1] / np.maximum(ordered[:, :-1].sum(axis=1), _MIN_PROBABILITY)))


def _combine_p_values(first: FloatArray, second: FloatArray) -> FloatArray:
    """Return the sum of the logarithms, which is Fisher's statistic up to a factor of -2."""
    return np.asarray(np.log(np.maximum([first, second], _MIN_PROBABILITY)).sum(axis=0))


@dataclass(frozen=True)
class OpenSetScorer:
    """Fisher's combination of the detector's p-value and the p-value of the classifier's confidence.

    The two are correlated, so the combination is calibrated on held-out rows instead of a chi-squared law.
    Both are lower in a minority class, which would bear most of the false rejections, so each predicted
    class's mean score is subtracted.
    """

    confidence_distribution: ScoreDistribution
    class_offsets: FloatArray  # (n_classes,)
    score_distribution: ScoreDistribution

    @classmethod
    def fit(
        cls, held_out: HeldOutPredictions, detector_p_values: FloatArray, dependence: DependenceStructure
    ) -> Self:
        """Calibrate the score. `detector_p_values` and `dependence` cover the rows of `held_out`."""
        _, probabilities, weights = held_out
        confidences = _compute_confidences(probabilities)
        confidence_distribution = fit_score_distribution(confidences, weights)
        scores = _combine_p_values(detector_p_values, confidence_distribution.compute_p_values(confidences))
        codes = probabilities.argmax(axis=1)
        residuals = scores - np.average(scores, weights=weights)
        sums = np.bincount(codes, residuals, probabilities.shape[1])
        counts = np.bincount(codes, minlength=len(sums)) + _OFFSET_PRIOR_COUNT
        scores -= (sums[codes] - residuals) / (counts[codes] - 1)  # leave-one-out offsets
        design_effect = dependence.estimate_design_effect(scores)
        score_distribution = fit_score_distribution(scores, weights, design_effect=design_effect)
        return cls(confidence_distribution, sums / counts, score_distribution)

    def compute_scores(self, probabilities: FloatArray, detector_p_values: FloatArray) -> FloatArray:
        """Return scores of shape (n_samples,). probabilities : (n_samples, n_classes)."""
        p_values = self.confidence_distribution.compute_p_values(_compute_confidences(probabilities))
        offsets = self.class_offsets[probabilities.argmax(axis=1)]
        return np.asarray(_combine_p_values(detector_p_values, p_values) - offsets)


class OpenSetResult(NamedTuple):
    """The outputs of `OpenSetClassifier` for a batch. Each has one entry for each row."""

    known_labels: Array  # the classifier's predictions, also for the rejected rows
    probabilities: FloatArray
    scores: FloatArray
    p_values: FloatArray
    is_unknown: Array
    is_incomplete: Array  # the rows with too few values, all of which are unknown


@expand_classifier_docstring
class OpenSetClassifier(FrameOutputMixin, ClassifierMixin, TaggedEstimator, BaseEstimator):  # type: ignore[misc]
    """A classifier that predicts `unknown_label` for a row that belongs to none of its classes.

    A row is rejected if it is unlike the training rows, by the detector, or ambiguous between the classes, by
    the classifier. The two are combined into one score, whose threshold is set on held-out training rows.

    Parameters
    ----------
    classifier : estimator or None, default=None
        An unfitted classifier with `predict_proba`; `AutoClassifier()` if None. Any other is fitted ten more
        times, for its held-out probabilities.
    detector : estimator or None, default=None
        An unfitted inlier detector, which is fitted to the rows of all classes; `AutoDetector()` if None. Its
        own threshold is not used.
    reject_rate : float, default=0.05
        The fraction of new rows of the known classes to predict as `unknown_label`.
    unknown_label : object, default="unknown"
        The prediction for a rejected row. It must differ from every class.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted known classes, without `unknown_label`.
    classifier_, detector_ : estimator
        The fitted clones.
    offset_ : float
        A row whose `score_samples` is below this is unknown.
    reject_rate_ : float
        The rate for which `offset_` was set.
    dependence_ : DependenceSummary
        Which training rows were held out together.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from inlier import OpenSetClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> model = OpenSetClassifier().fit(X[50:], y[50:])
    >>> model.predict(X[[0, 60, 120]])
    array(['unknown', 1, 2], dtype=object)
    """

    classifier_: Any
    detector_: Any

    def __init__(
        self,
        classifier: Any = None,
        detector: Any = None,
        reject_rate: float = 0.05,
        unknown_label: Any = "unknown",
    ) -> None:
        self.classifier = classifier
        self.detector = detector
        self.reject_rate = reject_rate
        self.unknown_label = unknown_label

    def _get_templates(self) -> tuple[Any, Any]:
        """Return the unfitted classifier and detector, with the defaults in place of None."""
        return (
            AutoClassifier() if self.classifier is None else self.classifier,
            AutoDetector() if self.detector is None else self.detector,
        )

    @property
    def _estimator_tags(self) -> EstimatorTags:  # type: ignore[override]
        supports_categorical = all(
            get_estimator_tags(template).supports_categorical for template in self._get_templates()
        )
        return EstimatorTags("classifier", supports_categorical=supports_categorical, is_open_set=True)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        input_tags = [get_tags(template).input_tags for template in self._get_templates()]
        tags.input_tags.allow_nan = all(part.allow_nan for part in input_tags)
        tags.input_tags.sparse = all(part.sparse for part in input_tags)
        return tags

    @expand_classifier_docstring
    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit the classifier and the detector, and set the threshold from their held-out outputs.

        Parameters
        ----------
        $labeled_rows
        sample_weight : array-like of shape (n_samples,) or None, default=None
            Population weight of each row, passed to both estimators. Rows of weight 0 are excluded.
        $groups

        $fitted
        """
        check_number("reject_rate", self.reject_rate, 0, 1)
        classifier, detector = map(clone, self._get_templates())
        _check_estimators(classifier, detector)
        table = as_table(X)
        classes, codes = encode_labels(self, y, count_rows(table))
        check_unknown_label(self.unknown_label, classes)
        weights = check_weights(sample_weight, len(codes))
        groups = None if groups is None else check_per_row_values("groups", groups, len(codes))
        training = _TrainingSet(table, classes[codes], weights, groups)
        # The detector is fitted first, since it validates the table.
        detector.fit(table, sample_weight=weights, groups=groups)
        dependence = find_dependence(as_float_matrix(table), groups, codes)
        splits = make_folds(dependence, _N_FOLDS, codes)
        _recalibrate_detector(detector, training, dependence, splits)
        held_out = _fit_classifier(classifier, training, splits)
        detector_scores = detector.training_scores_[held_out.row_indices]
        is_usable = ~np.isnan(detector_scores) & (held_out.weights > 0)
        if is_usable.sum() < 2:
            raise ValueError(
                f"{is_usable.sum()} training rows could be held out; expected at least 2. "
                "Provide more rows or more groups of each class."
            )
        held_out = HeldOutPredictions(*(array[is_usable] for array in held_out))
        self._scorer = OpenSetScorer.fit(
            held_out,
            detector.p_values_of_scores(detector_scores[is_usable]),
            dependence.take(held_out.row_indices),
        )
        self.classifier_ = classifier
        self.detector_ = detector
        self.dependence_ = dependence.summary
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update(
            {name: getattr(detector, name) for name in _INPUT_ATTRIBUTES if hasattr(detector, name)}
        )
        set_training_record(self, get_training_record(detector))
        self._set_threshold()
        return self

    def _set_threshold(self) -> None:
        self.reject_rate_ = check_number("reject_rate", self.reject_rate, 0, 1)
        self.offset_ = self._scorer.score_distribution.compute_threshold(self.reject_rate_)

    @property
    def classes_(self) -> Array:
        return np.asarray(self.classifier_.classes_)

    @property
    def encoding_(self) -> Any:
        return self.classifier_.encoding_

    def _compute_result(self, X: Any) -> OpenSetResult:
        check_fitted(self)
        classifier = self.classifier_
        detector = self.detector_
        probabilities = classifier.predict_proba(X)
        labels = (
            classifier.decide(probabilities) if isinstance(classifier, Classifier) else classifier.predict(X)
        )
        scores = self._scorer.compute_scores(probabilities, detector.p_values(X))
        is_incomplete = detector.lacks_values(X)
        scores[is_incomplete] = np.minimum(scores[is_incomplete], math.nextafter(self.offset_, -math.inf))
        p_values = Threshold(self.offset_, self.reject_rate_).clamp_p_values(
            self._scorer.score_distribution.compute_p_values(scores), scores
        )
        is_unknown = scores < self.offset_
        return OpenSetResult(np.asarray(labels), probabilities, scores, p_values, is_unknown, is_incomplete)

    @expand_classifier_docstring
    def predict(self, X: Any) -> Array:
        """Predict a known class or `unknown_label` for each row. A row that lacks most values is unknown.

        Parameters
        ----------
        $rows

        Returns
        -------
        ndarray of shape (n_samples,)
            Of dtype object if the classes and `unknown_label` differ in type, so that neither is converted.
        """
        result = self._compute_result(X)
        check_unknown_label(self.unknown_label, self.classes_)
        codes = np.where(result.is_unknown, -1, self.classes_.searchsorted(result.known_labels))
        return append_label(self.classes_, self.unknown_label)[codes]

    @expand_classifier_docstring
    def predict_proba(self, X: Any) -> FloatArray:
        """Predict the class probabilities, given that each row belongs to a known class.

        Parameters
        ----------
        $rows

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            Columns follow `classes_`. A row sums to 1 even if it is unknown.
        """
        check_fitted(self)
        return np.asarray(self.classifier_.predict_proba(X))

    @expand_classifier_docstring
    def score_samples(self, X: Any) -> FloatArray:
        """Compute the evidence that each row belongs to a known class.

        Parameters
        ----------
        $rows

        Returns
        -------
        ndarray of shape (n_samples,)
            Below `offset_` for an unknown row.
        """
        return self._compute_result(X).scores

    @expand_classifier_docstring
    def p_values(self, X: Any) -> FloatArray:
        """Estimate, for each row, the probability that a new row of a known class scores no higher.

        Parameters
        ----------
        $rows

        Returns
        -------
        ndarray of shape (n_samples,)
            In [0, 1], and below `reject_rate` exactly for the unknown rows.
        """
        return self._compute_result(X).p_values

    @support_frame_output
    @expand_classifier_docstring
    def explain(self, X: Any) -> FloatArray:
        """Attribute each row's prediction to its columns.

        Parameters
        ----------
        $rows

        Returns
        -------
        ndarray of shape (n_samples, n_features)
            The detector's `explain` for an unknown row, and the classifier's for any other. The two have
            different units, so compare entries only within a row.
        """
        is_unknown = self._compute_result(X).is_unknown
        table = as_table(X)
        contributions = np.empty((len(is_unknown), self.n_features_in_))
        for estimator, mask in (self.detector_, is_unknown), (self.classifier_, ~is_unknown):
            if mask.any():
                contributions[mask] = estimator.explain(take_table_rows(table, np.flatnonzero(mask)))
        return contributions

    @expand_classifier_docstring
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the accuracy, where `unknown_label` is correct for any label outside `classes_`.

        Parameters
        ----------
        $rows
        y : array-like of shape (n_samples,)
            The true labels.
        sample_weight : array-like of shape (n_samples,) or None, default=None
            The weight of each row.

        Returns
        -------
        float
            The fraction of correct predictions.
        """
        predictions = self.predict(X).astype(object)
        known_labels = set(self.classes_.tolist())
        labels = check_per_row_values("y", np.asarray(y, object), len(predictions))
        expected = [label if label in known_labels else self.unknown_label for label in labels]
        weights = check_weights(sample_weight, len(predictions))
        return float(np.average(predictions == np.array(expected, object), weights=weights))

    def with_reject_rate(self, rate: float) -> Self:
        """Return a copy with the threshold set for another reject rate, without refitting.

        Parameters
        ----------
        rate : float
            The fraction of new rows of the known classes to reject.

        Returns
        -------
        OpenSetClassifier
            A copy that shares the fitted estimators.
        """
        check_fitted(self)
        model = copy.copy(self)
        model.set_params(reject_rate=rate)._set_threshold()
        return model

    def reject_rate_interval(self, confidence: float = 0.9) -> tuple[float, float]:
        """Compute a confidence interval for the fraction of known rows that this fitted model rejects.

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
        check_fitted(self)
        low, high = self._scorer.score_distribution.compute_rate_interval(
            self.reject_rate_, check_number("confidence", confidence, 0, 1)
        )
        return 0.0 if self.dependence_.is_short else low, high


class _TrainingSet(NamedTuple):
    """The validated arguments of `fit`."""

    table: Any
    labels: Array
    weights: FloatArray | None
    groups: Array | None

    def fit_classifier(self, classifier: Any, rows: IndexArray) -> Any:
        """Fit `classifier` to the rows at the indices `rows`. It gets `groups` only if it accepts them."""
        arguments = {} if self.weights is None else {"sample_weight": self.weights[rows]}
        if self.groups is not None and has_fit_parameter(classifier, "groups"):
            arguments["groups"] = self.groups[rows]
        return classifier.fit(take_table_rows(self.table, rows), self.labels[rows], **arguments)


def _check_estimators(classifier: Any, detector: Any) -> None:
    if not hasattr(classifier, "predict_proba") or get_estimator_tags(classifier).is_open_set:
        raise TypeError(f"classifier is {classifier!r}; expected a closed-set classifier with predict_proba.")
    if not isinstance(detector, Detector):
        raise TypeError(
            f"detector is {detector!r}; expected an inlier detector of table rows. Wrap another library's "
            "in CalibratedDetector."
        )


def _recalibrate_detector(
    detector: Any, training: _TrainingSet, dependence: DependenceStructure, splits: TrainTestSplits
) -> None:
    """Refit `detector` with the stratified `splits` if its own folds could have held out whole classes.

    Without labels, rows sorted by class resemble a time series, and a compact class a set of near-duplicates.
    """
    cv = detector.cv
    has_own_folds = cv is None or isinstance(cv, Integral)
    if has_own_folds and (dependence.window or detector.dependence_ != dependence.summary):
        detector.set_params(cv=[(train, test) for train, test in splits if len(train) > 1])
        detector.fit(training.table, sample_weight=training.weights, groups=training.groups)
        detector.training_scores_  # noqa: B018  (`reject_rate=None` defers the calibration)
        detector.set_params(cv=cv)


def _fit_classifier(classifier: Any, training: _TrainingSet, splits: TrainTestSplits) -> HeldOutPredictions:
    """Fit `classifier` in place, and return its held-out probabilities: its own, or those of `splits`."""
    if isinstance(classifier, AutoClassifier):
        return classifier._fit_held_out(*training)
    row_count = len(training.labels)
    classes = np.asarray(training.fit_classifier(classifier, np.arange(row_count)).classes_)
    weights = np.ones(row_count) if training.weights is None else training.weights
    probabilities = np.zeros((row_count, len(classes)))
    for train, test in splits:
        if len(np.unique(training.labels[train[weights[train] > 0]])) > 1:
            model = training.fit_classifier(clone(classifier), train)
            probabilities[np.ix_(test, classes.searchsorted(model.classes_))] = model.predict_proba(
                take_table_rows(training.table, test)
            )
    row_indices = np.flatnonzero(probabilities.any(axis=1))
    return HeldOutPredictions(row_indices, probabilities[row_indices], weights[row_indices])


def _check_loaded_model(model: Any) -> None:
    check_unknown_label(model.unknown_label, model.classes_)
    if (offset_count := len(model._scorer.class_offsets)) != len(model.classes_):
        raise ValueError(f"it has {offset_count} class offsets; expected {len(model.classes_)}")
    model._set_threshold()


s.register_schema(
    OpenSetClassifier,
    1,
    s.input_feature_fields("features")
    | {
        "classifier": s.fitted_estimator(Classifier, feature_axis="features"),
        "detector": s.fitted_estimator(Detector, feature_axis="features"),
        "scorer": s.record(
            OpenSetScorer,
            confidence_distribution=DISTRIBUTION_CODEC,
            class_offsets=s.floats("classes", low=-1e30, high=1e30),
            score_distribution=DISTRIBUTION_CODEC,
        ).with_attribute("_scorer"),
        "dependence": DEPENDENCE_CODEC,
    },
    post_load=_check_loaded_model,
)
