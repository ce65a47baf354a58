"""The base class of detectors whose samples are not table rows, such as recordings, texts or images."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from inlier import _schema as s
from inlier._data.frames import is_frame
from inlier._data.indexing import check_per_row_values
from inlier._data.samples import prepare_samples
from inlier._data.validation import check_fitted, check_number, fit_completeness_rule
from inlier._features.base import FeatureExtractor, FeatureRows
from inlier._schema.estimators import record_training
from inlier._utils.parallel import limit_threads
from inlier._utils.progress import show_progress_bar
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.calibration.held_out import (
    THRESHOLD_FIELD_CODECS,
    Calibration,
    Calibrator,
    ScaledScorer,
    rescale_fold_scores,
)
from inlier.calibration.scorer import FitResult, Scorer
from inlier.detectors.base import Detector
from inlier.detectors.docstrings import expand_detector_docstring
from inlier.detectors.knn import OneClassKNN

# Every calibration fold needs two distinct samples to fit and one to test.
_MIN_DISTINCT_SAMPLES = 3


@expand_detector_docstring
class FeatureDetector(Detector):
    """A `FeatureExtractor` followed by a detector of rows, with one score and one verdict per sample.

    A subclass implements `_build_extractor` and calls `register_feature_detector`. It may override
    `_build_row_detector`, `_select_rows`, `_validate_samples` and `_sample_batch_size`. The threshold is
    calibrated by holding out whole samples, together with their near-duplicates and their group. A subclass
    without a `row_detector_` overrides `_fit_samples`, `_score_feature_rows` and `_explain_feature_rows`.

    Parameters
    ----------
    reject_rate : float, default=0.05
        The fraction of new normal samples to reject, between 0 and 1.
    $cv
    $n_jobs

    Attributes
    ----------
    extractor_ : FeatureExtractor
        The fitted extractor.
    row_detector_ : Detector
        The detector fitted to the feature rows. Its threshold is not used.
    n_features_in_ : int
        The number of extracted features.
    """

    extractor_: FeatureExtractor
    row_detector_: Detector

    # Samples extracted at a time when scoring, which bounds the memory.
    _sample_batch_size = 64

    def __init__(self, reject_rate: float = 0.05, *, cv: Any = None, n_jobs: int | None = None) -> None:
        self.reject_rate = reject_rate
        self.cv = cv
        self.n_jobs = n_jobs

    def _build_extractor(self) -> FeatureExtractor:
        """Return the unfitted extractor."""
        raise NotImplementedError

    def _build_row_detector(self) -> Detector:
        """Return the unfitted detector of feature rows."""
        return OneClassKNN(scale="standard")

    def _select_rows(self, row_scores: FloatArray) -> IndexArray:
        """Return the indices of the rows whose mean is the sample's score and explanation.

        row_scores : (n_sample_rows,). The default selects the lowest-scoring 1%, and at least one row.
        """
        return row_scores.argsort(kind="stable")[: math.ceil(len(row_scores) / 100)]

    def _validate_samples(self, X: Any) -> list[Any]:
        """Return X as a non-empty list of samples."""
        if isinstance(X, str | bytes | os.PathLike | Mapping) or is_frame(X):
            raise TypeError(f"X must be a sequence of samples; got a {type(X).__name__}.")
        if not (samples := list(X)):
            raise ValueError("X has 0 samples; expected at least 1.")
        return samples

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit to normal samples, and set the threshold from their held-out scores.

        Parameters
        ----------
        X : sequence of length n_samples
            The training samples.
        y : array-like of shape (n_samples,), default=None
            +1 for a normal sample and -1 for an anomaly, which is excluded. Any other `y` is ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            Relative weights. A sample of weight 0 is excluded.
        groups : array-like of shape (n_samples,), default=None
            Samples with the same label are held out together, so that the rate holds for a new group.

        Returns
        -------
        FeatureDetector
            This detector. A failed fit leaves it unchanged.
        """
        fitted = self._copy_estimator(fitted=False)
        with limit_threads(self.n_jobs):
            fitted._fit_samples(self._validate_samples(X), y, sample_weight, groups)
        self.__dict__ = dict(vars(fitted))
        return self

    def score_samples(self, X: Any) -> FloatArray:
        """Score each sample, independently of the rest of its batch.

        Parameters
        ----------
        X : sequence of length n_samples
            The samples.

        Returns
        -------
        ndarray of shape (n_samples,)
            Higher is more normal.
        """
        return np.array([self._aggregate_scores(row_scores) for _, row_scores in self._iter_scored_rows(X)])

    def score_rows(self, X: Any) -> list[FloatArray]:
        """Score each feature row, such as a frame or a patch, to localize anomalies within a sample.

        Parameters
        ----------
        X : sequence of length n_samples
            The samples.

        Returns
        -------
        list of ndarray of shape (n_sample_rows,)
            The row scores of each sample. `offset_` does not apply to them.
        """
        return [row_scores for _, row_scores in self._iter_scored_rows(X)]

    def explain(self, X: Any) -> FloatArray:
        """Compute the feature contributions of the rows that determine each sample's score.

        Parameters
        ----------
        X : sequence of length n_samples
            The samples.

        Returns
        -------
        ndarray of shape (n_samples, n_contributions)
            The contributions, as the extractor aggregates them. Higher is more anomalous.
        """
        with limit_threads(self.n_jobs):
            contributions = [
                self._explain_feature_rows(values[self._select_rows(row_scores)]).mean(axis=0)
                for values, row_scores in self._iter_scored_rows(X)
            ]
        return self.extractor_.aggregate_contributions(np.array(contributions))

    def lacks_values(self, X: Any) -> Array:
        """Find the samples with too many missing values. Extracted features have none.

        Parameters
        ----------
        X : sequence of length n_samples
            The samples.

        Returns
        -------
        ndarray of shape (n_samples,)
            All False.
        """
        check_fitted(self)
        return np.zeros(len(self._validate_samples(X)), bool)

    def _get_requested_reject_rate(self) -> float:
        return check_number("reject_rate", self.reject_rate, 0, 1)

    def _score_feature_rows(self, values: FloatArray) -> FloatArray:
        return self.row_detector_.score_samples(values)

    def _explain_feature_rows(self, values: FloatArray) -> FloatArray:
        return self.row_detector_.explain(values)

    def _resolve_sample_weights(self, samples: list[Any], y: Any, sample_weight: Any) -> FloatArray:
        """Return the weights (n_samples,), with 0 for the samples that `y` labels as anomalies."""
        weights = self._apply_labels(samples, y, len(samples), sample_weight, None)[0]
        return np.ones(len(samples)) if weights is None else weights

    def _aggregate_scores(self, row_scores: FloatArray) -> float:
        return float(row_scores[self._select_rows(row_scores)].mean())

    def _iter_scored_rows(self, X: Any) -> Iterator[tuple[FloatArray, FloatArray]]:
        """Yield each sample's features (n_sample_rows, n_features) and scores (n_sample_rows,)."""
        check_fitted(self)
        samples = self._validate_samples(X)
        for start in range(0, len(samples), self._sample_batch_size):
            indices = np.arange(start, min(start + self._sample_batch_size, len(samples)))
            with limit_threads(self.n_jobs):
                rows = _extract_rows(self.extractor_, samples, indices)
                scores = self._score_feature_rows(rows.values)
            yield from zip(rows.split_by_sample(rows.values), rows.split_by_sample(scores), strict=True)

    def _fit_samples(self, samples: list[Any], y: Any, sample_weight: Any, groups: Any) -> None:
        reject_rate = self._get_requested_reject_rate()
        weights = self._resolve_sample_weights(samples, y, sample_weight)
        groups = None if groups is None else check_per_row_values("groups", groups, len(samples))
        check_sample_count(int(np.count_nonzero(weights)))
        self.extractor_ = self._build_extractor().fit([samples[index] for index in np.flatnonzero(weights)])
        rows = _extract_rows(self.extractor_, samples, np.arange(len(samples)))
        # Dependence is handled between samples below, so the rows skip that search.
        self.row_detector_ = self._build_row_detector()._fit(
            rows.values, weights.repeat(rows.row_counts), None, independent=True
        )
        self.n_features_in_ = rows.values.shape[1]
        blocks = rows.split_by_sample(rows.values)
        self._calibration = self._calibrate_samples(
            np.array(list(map(summarize_rows, blocks))),
            weights,
            groups,
            partial(self._score_fold, samples, blocks, weights),
            lambda index: self._aggregate_scores(self._score_feature_rows(blocks[index])),
            self.row_detector_.scorer_.score_floor,
        )
        self._set_reject_rate(reject_rate)
        record_training(self, rows.values)

    def _calibrate_samples(
        self,
        summaries: FloatArray,
        weights: FloatArray,
        groups: Array | None,
        score_fold: Callable[[IndexArray, IndexArray], list[float]],
        score_sample: Callable[[int], float],
        score_floor: float = -math.inf,
    ) -> Calibration:
        """Estimate the distribution of held-out sample scores. weights, groups : (n_samples,).

        `Calibrator` sees each sample as one row of `summaries`, from `summarize_rows`. From those it finds
        duplicates and serial dependence, and makes folds of whole samples. `score_fold` takes the training
        and test sample indices of a fold, and `score_sample` gives the full model's score of one sample.
        """
        distinct = prepare_samples(summaries, weights)
        check_sample_count(len(distinct))

        def score_folds(folds: list[tuple[IndexArray, IndexArray]]) -> FloatArray:
            scores = []
            with show_progress_bar("Calibrating") as progress:
                for fold_index, (train, test) in enumerate(folds):
                    train_indices = np.flatnonzero(np.isin(np.asarray(distinct.inverse_indices), train))
                    scores += score_fold(train_indices, distinct.first_indices[test])
                    progress(fold_index + 1, len(folds))
            return np.array(scores)

        indices_by_summary = {summary.tobytes(): index for index, summary in enumerate(summaries)}
        scorer = _SummaryScorer(indices_by_summary, score_sample, score_floor)
        model = ScaledScorer(None, FitResult(scorer, score_folds=score_folds))
        calibrator = Calibrator(
            refit=lambda _: model,  # only missing values need it, and summaries have none
            full_model=model,
            samples=distinct,
            zero_weight_rows=summaries[weights == 0],
            completeness=fit_completeness_rule(distinct.values),
            cv=self.cv,
            groups=groups,
            n_folds=self._default_fold_count,
            small_sample_correction=0.0,
        )
        return calibrator.compute_calibration()

    def _score_fold(
        self,
        samples: list[Any],
        blocks: list[FloatArray],
        weights: FloatArray,
        train_indices: IndexArray,
        test_indices: IndexArray,
    ) -> list[float]:
        """Refit to the samples at `train_indices`, and score those at `test_indices`.

        blocks : each sample's features from the full model's extractor. weights : (n_samples,).
        """
        if self.extractor_.is_data_dependent:
            extractor = self._build_extractor().fit([samples[index] for index in train_indices])
            train = _extract_rows(extractor, samples, train_indices)
            test = _extract_rows(extractor, samples, test_indices)
        else:
            train = FeatureRows.from_blocks(blocks[index] for index in train_indices)
            test = FeatureRows.from_blocks(blocks[index] for index in test_indices)
        detector = self._build_row_detector()
        features = detector._validate_features(train.values, reset=True)
        row_weights = weights[train_indices].repeat(train.row_counts)
        # The steps of `fit` before calibration, which a fold does not need.
        calibrator = detector._fit_features(features, row_weights, None, detector._validate_anomalies(None))
        scores = rescale_fold_scores(
            self.row_detector_.scorer_, calibrator.full_model.score(test.values), detector.scorer_
        )
        return list(map(self._aggregate_scores, test.split_by_sample(scores)))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags = replace(tags.input_tags, two_d_array=False, sparse=False)
        return tags


@dataclass(frozen=True)
class _SummaryScorer(Scorer):
    """Gives `Calibrator` the full model's score of a training sample, identified by its summary row."""

    indices_by_summary: dict[bytes, int]
    score_sample: Callable[[int], float]
    floor: float

    @property
    def score_floor(self) -> float:
        return self.floor

    def score(self, Z: FloatArray) -> FloatArray:
        return np.array([self.score_sample(self.indices_by_summary[summary.tobytes()]) for summary in Z])


def summarize_rows(values: Array) -> FloatArray:
    """Return the means, followed by the standard deviations, of one sample's (n_sample_rows, n_features)."""
    return np.append(values.mean(axis=0, dtype=np.float64), values.std(axis=0, dtype=np.float64))


def register_feature_detector(
    cls: type[FeatureDetector], version: int, extractor_class: type[FeatureExtractor]
) -> None:
    """Register the schema of `cls`: its parameters, threshold, extractor and row detector."""
    fields = THRESHOLD_FIELD_CODECS | {
        "extractor": s.scoped(extractor_class.build_codec()),
        "n_features_in": s.count("features", low=1),
        "row_detector": s.fitted_estimator(Detector, feature_axis="features"),
    }
    s.register_schema(cls, version, fields, post_load=_check_feature_count)


def _check_feature_count(detector: FeatureDetector) -> None:
    feature_count = len(detector.extractor_.get_feature_names_out())
    expected = detector.n_features_in_
    if feature_count != expected:
        raise ValueError(f"its extractor has {feature_count} features; expected {expected}")


def check_sample_count(sample_count: int) -> None:
    if sample_count < _MIN_DISTINCT_SAMPLES:
        raise ValueError(
            f"X has {sample_count} distinct normal samples; expected at least {_MIN_DISTINCT_SAMPLES}."
        )


def _extract_rows(extractor: FeatureExtractor, samples: Sequence[Any], indices: IndexArray) -> FeatureRows:
    """Transform the samples at `indices`, and check that each gives at least one row, all finite."""
    rows = extractor.transform([samples[index] for index in indices])
    for index, block in zip(indices, rows.split_by_sample(rows.values), strict=True):
        if not len(block):
            raise ValueError(f"Sample {index} gives 0 feature rows; expected at least 1.")
        if not np.isfinite(block).all():
            raise ValueError(f"Sample {index} gives NaN or infinite features; expected finite values.")
    return rows
