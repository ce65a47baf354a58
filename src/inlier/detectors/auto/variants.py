"""Joint fitting and scoring of `AutoDetector` variants, which differ only in their known anomalies.

Known anomalies affect neither the scaler nor the base scorer. The variants therefore share both, and every
neighbor search for a normal row. The results equal those of independent fits.
"""

from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import clone

from inlier._utils.parallel import limit_threads
from inlier._utils.typing import FloatArray, IndexArray
from inlier.calibration.held_out import Calibrator, ScaledScorer
from inlier.calibration.scorer import FitResult
from inlier.detectors.auto.detector import AutoDetector
from inlier.detectors.auto.fitting import rescore_singleton_categories
from inlier.detectors.auto.scaling import TableEmbedding, TailScaler
from inlier.detectors.auto.scorer import AutoScorer, StatisticsReducer
from inlier.detectors.auto.semi_supervised import SemiSupervisedScorer, SemiSupervisedTrainer
from inlier.detectors.auto.training import Folds, build_leave_one_out_estimate


def fit_variants(detector: Any, X: Any, groups: Any, anomaly_tables: list[Any]) -> list[AutoDetector] | None:
    """Fit one clone of `detector` per entry of `anomaly_tables`, which is a table or None.

    Returns None if the fits cannot be shared: for another estimator, `trim`, `contamination`, a `cv`
    splitter, a single distinct row, or anomalies that add a category.
    """
    if type(detector) is not AutoDetector or detector.trim or detector.contamination:
        return None
    if not isinstance(detector.cv, Integral | None):
        return None
    base_model = clone(detector)
    rate = base_model._get_requested_reject_rate()
    with limit_threads(detector.n_jobs):
        calibrator = base_model._fit_uncalibrated(X, None, None, groups, None)
        models = [base_model._copy_estimator() for _ in anomaly_tables]
        for model, anomalies in zip(models, anomaly_tables, strict=True):
            model._validate_anomalies(anomalies)
        if not isinstance(base_model.scorer_, AutoScorer) or any(
            model._category_count != base_model._category_count for model in models
        ):
            return None
        joint_fit = _JointFit(calibrator, [model.known_anomalies_ for model in models])
        for index, model in enumerate(models):
            model.scorer_ = joint_fit.scorers[index]
            model._score_known_anomalies()
            model._fit_threshold(joint_fit.build_calibrator(index), rate)
    return models


def score_variants(models: list[AutoDetector], X: Any) -> FloatArray:
    """Return `score_samples(X)` of each result of one `fit_variants` call, as (n_models, n_samples)."""
    scorers: list[Any] = [model.scorer_ for model in models]
    base_scorer = scorers[0].base_scorer if isinstance(scorers[0], SemiSupervisedScorer) else scorers[0]

    def score_batch(rows: FloatArray) -> FloatArray:
        reducers = [scorer.compute_anomaly_scores for scorer in scorers]
        scores = _score_jointly(base_scorer, models[0]._scale_features(rows), None, reducers)
        return np.column_stack(
            [model._adjust_incomplete_scores(rows, row) for model, row in zip(models, scores, strict=True)]
        )

    return models[0]._apply_in_batches(score_batch, X).T


def _score_jointly(
    base_scorer: AutoScorer, Z: FloatArray, self_indices: IndexArray | None, reducers: list[StatisticsReducer]
) -> FloatArray:
    """Return the scores, (n_reducers, n_queries), from one neighbor search for Z."""
    return -base_scorer.map_statistics(
        Z,
        self_indices,
        lambda statistics: np.column_stack([reducer(statistics) for reducer in reducers]),
        (len(reducers),),
    ).T


class _JointFit:
    """The variants' scorers, and their held-out scores, which the first request computes for all variants.

    `calibrator` is that of the fit without anomalies. `anomaly_sets` holds each variant's encoded anomalies.
    """

    def __init__(self, calibrator: Calibrator, anomaly_sets: list[FloatArray]) -> None:
        base_scorer = calibrator.full_model.fit_result.scorer
        embedding = calibrator.full_model.scaler
        assert isinstance(base_scorer, AutoScorer)
        assert isinstance(embedding, TableEmbedding)
        self._calibrator = calibrator
        self._anomaly_sets = anomaly_sets
        self._base_scorer = base_scorer
        self._embedding = embedding
        self._fold_scores: FloatArray | None = None
        self.scorers = [
            SemiSupervisedTrainer(base_scorer, embedding.transform(anomalies)).fit_scorer()
            if len(anomalies)
            else base_scorer
            for anomalies in anomaly_sets
        ]

    def build_calibrator(self, index: int) -> Calibrator:
        """Return the calibrator of variant `index`."""
        base_result = self._calibrator.full_model.fit_result
        scorer = self.scorers[index]
        fit_result = base_result if scorer is self._base_scorer else FitResult(scorer)
        fit_result = replace(
            fit_result,
            compute_held_out_scores=(
                None
                if base_result.compute_held_out_scores is None
                else partial(self._compute_held_out_scores, index)
            ),
            score_folds=fit_result.score_folds or partial(self._score_folds, index),
        )
        anomalies = self._anomaly_sets[index]
        return self._calibrator.with_model(
            ScaledScorer(self._embedding, fit_result), anomalies if len(anomalies) else None
        )

    @cached_property
    def _leave_one_out_scores(self) -> FloatArray:
        """(n_variants, n_rows), before the correction for singleton categories."""
        values = self._calibrator.samples.values
        base_scorer = self._base_scorer
        embedding = self._embedding
        self_indices = np.arange(len(values))
        reducers: list[StatisticsReducer] = [scorer.compute_anomaly_scores for scorer in self.scorers]
        if not self._calibrator.full_model.fit_result.is_scaler_held_out:
            return _score_jointly(base_scorer, embedding.transform(values), self_indices, reducers)
        # Only the base scorer corrects for a row's effect on the scaler. That changes few queries.
        assert isinstance(embedding.scaler, TailScaler)
        queries, adjusted_reducer = build_leave_one_out_estimate(
            values.take(embedding.numeric_columns, axis=1), embedding.scaler, base_scorer
        )
        scores = _score_jointly(base_scorer, queries, self_indices, [adjusted_reducer, *reducers])
        rows = base_scorer.index.rows
        if len(changed := np.flatnonzero((queries != rows).any(axis=1))):
            scores[1:, changed] = _score_jointly(base_scorer, rows[changed], changed, reducers)
        is_base = np.array([scorer is base_scorer for scorer in self.scorers])
        return np.where(is_base[:, None], scores[0], scores[1:])

    def _compute_held_out_scores(self, index: int) -> FloatArray:
        samples = self._calibrator.samples
        return rescore_singleton_categories(
            self._leave_one_out_scores[index].copy(),
            samples,
            np.arange(len(samples)),
            ScaledScorer(self._embedding, FitResult(self.scorers[index])),
        )

    def _score_folds(self, index: int, folds: Folds) -> FloatArray:
        """Return the test scores of variant `index`. All variants must pass the same `folds`."""
        if self._fold_scores is None:
            self._fold_scores = np.hstack([self._score_fold(train, test) for train, test in folds])
        return np.asarray(self._fold_scores[index])

    def _score_fold(self, train: IndexArray, test: IndexArray) -> FloatArray:
        """Refit the base scorer once on `train`, and return the scores of `test`, (n_variants, n_test)."""
        samples = self._calibrator.samples
        fold_model = self._calibrator.refit(samples.take(train))
        base_scorer = fold_model.fit_result.scorer
        embedding = fold_model.scaler
        assert isinstance(base_scorer, AutoScorer)
        assert embedding is not None
        trainer = SemiSupervisedTrainer(base_scorer, embedding.transform(np.vstack(self._anomaly_sets)))
        offsets = np.cumsum([0, *map(len, self._anomaly_sets)])
        reducers: list[StatisticsReducer] = [
            trainer.fit_scorer(np.arange(start, stop)).compute_anomaly_scores
            for start, stop in pairwise(offsets)
        ]
        return _score_jointly(base_scorer, embedding.transform(samples.values[test]), None, reducers)
