"""The fitting procedure of `AutoDetector`: encoding, trimming and the choice of held-out estimate."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from inlier._core.compute import compute_column_ranges, take_columns
from inlier._data.encoding import TableEncoding, check_and_encode_rows, check_text_columns, warn_about_text
from inlier._data.frames import (
    compute_canonical_column_order,
    concatenate_column_mappings,
    extract_columns,
    is_column_mapping,
    is_frame,
)
from inlier._data.indexing import count_rows, take_table_rows
from inlier._data.samples import WeightedSamples, prepare_samples
from inlier._data.scaling import SCALING_METHODS, fit_scaler
from inlier._data.validation import check_number, check_option
from inlier._utils.tags import EstimatorTags
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.calibration.held_out import Calibrator, ScaledScorer, scale_samples
from inlier.calibration.scorer import FitResult
from inlier.detectors.auto.contamination import (
    MAX_ANOMALY_CLUSTER_FRACTION,
    MIN_RETAINED_ROWS,
    compute_trust_weights,
    estimate_contamination,
    is_frequent_duplicate,
    select_most_anomalous,
    select_retained_rows,
)
from inlier.detectors.auto.scaling import TableEmbedding, TailScaler, fit_category_embedding, fit_tail_scaler
from inlier.detectors.auto.scorer import AutoScorer, normalize_row_sums
from inlier.detectors.auto.semi_supervised import SemiSupervisedScorer, SemiSupervisedTrainer
from inlier.detectors.auto.training import (
    MIN_ROWS_PER_CATEGORY,
    build_leave_one_out_estimate,
    can_skip_refits,
    can_stack_folds,
    fit_auto_scorer,
    refit_auto_scorer,
    score_stacked_folds,
)
from inlier.detectors.fitting import FULL_FIT, FitContext
from inlier.detectors.neighbor_base import NeighborDetector

_MIN_SINGLETONS = 10


class AutoDetectorCore(NeighborDetector):
    """The fitting steps of `AutoDetector`. Rows hold category codes; `TableEmbedding` expands them."""

    _estimator_tags = EstimatorTags(
        "detector",
        supports_categorical=True,
        supports_labeled_anomalies=True,
        is_updatable=True,
        is_calibrated=True,
    )

    contamination: float | str
    trim: float

    encoding_: TableEncoding | None
    known_anomalies_: FloatArray
    anomaly_scores_: FloatArray
    set_aside_: IndexArray
    neighbour_rows_: IndexArray

    _small_sample_correction = 0.37

    def _allows_missing(self) -> bool:
        return True

    def _validate_features(self, X: Any, *, reset: bool) -> FloatArray:
        return check_and_encode_rows(self, X, reset=reset)

    def _finalize_features(self, features: FloatArray, weights: FloatArray | None) -> FloatArray:
        if self.encoding_ is None:
            return features
        columns = self.encoding_.decode_table(features)
        training_columns = columns
        if weights is not None and not weights.all():
            # Rows of weight 0, such as labeled anomalies, must not contribute categories.
            training_columns = take_table_rows(columns, np.flatnonzero(weights))
            self.encoding_ = TableEncoding.from_table(training_columns)
            features = self.encoding_.encode_table(columns)
        warn_about_text(check_text_columns(training_columns))
        return features

    def _check_separation(self, rows: WeightedSamples, rate: float) -> None:
        """If only categories vary, raise if every row is accepted or no threshold can give `rate`."""
        if self.encoding_ is None:
            super()._check_separation(rows, rate)
            return
        minima, maxima = compute_column_ranges(rows.values)
        indices = np.flatnonzero(minima < maxima)
        if not len(indices) or not self.encoding_.is_categorical[indices].all():
            return
        columns = [self.encoding_.columns[index] for index in indices]
        unseen_row = np.where(minima == maxima, minima, np.nan)
        unseen_row[indices] = [len(column.categories or ()) for column in columns]
        threshold = self._get_calibration().distribution.compute_threshold(rate)
        scores = self.scorer_.score(self._scale_features(np.vstack([unseen_row, rows.values])))
        # With one column, all unseen values tie. Their frequency is that of the singletons (Good-Turing).
        singleton_count = np.count_nonzero(rows.weights * rows.input_count < 1.5) if len(columns) == 1 else 0
        if scores.min() >= threshold or singleton_count > max(_MIN_SINGLETONS, 2 * rate * rows.input_count):
            raise ValueError(
                f"AutoDetector cannot separate anomalies from normal rows at reject_rate={rate:g}: only "
                f"{', '.join(repr(column.name) for column in columns)} varies, and so many of its training "
                "values are unique that an unseen one is no evidence of an anomaly. "
                "Add numeric columns or more rows."
            )

    def _append_anomalies(self, anomalies: Any) -> Any:
        return self._concatenate_rows(self.known_anomalies_, anomalies if has_rows(anomalies) else None)

    def _validate_anomalies(self, anomalies: Any) -> None:
        self.known_anomalies_ = np.empty((0, self.n_features_in_))
        if has_rows(anomalies):
            try:
                self.known_anomalies_ = self._validate_features(anomalies, reset=False).copy()
            except ValueError as error:
                raise ValueError(
                    f"The known anomalies do not match the columns of the normal rows. {error}"
                ) from None
            if self.encoding_ is not None and _has_column_names(anomalies):
                self.encoding_ = self.encoding_.with_new_categories(anomalies)
                self.known_anomalies_ = self.encoding_.encode_table(anomalies)

    def _append_to_history(self, X: Any) -> Any:
        return self._concatenate_rows(self.history_.values[self.history_.inverse_indices], X)

    def _concatenate_rows(self, codes: FloatArray, table: Any) -> Any:
        """Concatenate encoded rows and `table` as decoded columns, since `table` may add categories."""
        added = codes[:0] if table is None else self._validate_features(table, reset=False)
        if self.encoding_ is None:
            return np.vstack([codes, added])
        names = self.encoding_.names
        stored_columns = self.encoding_.decode_table(codes)
        if table is None:
            return stored_columns
        column_values = None if _has_column_names(table) else np.asarray(table, np.float64).T
        return concatenate_column_mappings(
            stored_columns,
            extract_columns(
                table if column_values is None else dict(zip(names, column_values, strict=True)), names
            ),
        )

    def _prepare_samples(self, X: FloatArray, weights: FloatArray | None) -> WeightedSamples:
        return prepare_samples(X, weights, getattr(self, "feature_names_in_", None))

    def _fit_scaler(self, rows: WeightedSamples, context: FitContext) -> TableEmbedding:
        check_option("scale", self.scale, ("auto", *SCALING_METHODS))
        full_embedding = None if context.full_model is None else context.full_model.scaler_
        if isinstance(full_embedding, TableEmbedding):
            order = full_embedding.column_order
        else:
            order = compute_canonical_column_order(rows.values, getattr(self, "feature_names_in_", None))
        categories = []
        if self.encoding_ is not None:
            for column_index in order[self.encoding_.is_categorical[order]].tolist():
                categories.append(
                    fit_category_embedding(
                        column_index, rows.values[:, column_index], self.encoding_.columns[column_index]
                    )
                )
            order = order[~self.encoding_.is_categorical[order]]
        numeric_values = take_columns(rows.values, order)
        if self.scale is None or not len(order):
            return TableEmbedding(order, None, tuple(categories))
        scaler = (
            fit_tail_scaler(numeric_values)
            if self.scale == "auto"
            else fit_scaler(self.scale, numeric_values, rows.weights)
        )
        return TableEmbedding(order, scaler, tuple(categories))

    def _get_fold_count(self, rows: WeightedSamples) -> int:
        # Large tables are refitted only if they are wide, and then 10% fewer rows barely matters.
        return (
            10
            if len(rows) >= 1000 and rows.values.shape[1] + self._category_count > 50
            else self._default_fold_count
        )

    def _count_scaled_features(self, X: FloatArray) -> int:
        return self.scaler_.n_features if isinstance(self.scaler_, TableEmbedding) else X.shape[1]

    @property
    def _category_count(self) -> int:
        columns = () if self.encoding_ is None else self.encoding_.columns
        return sum(len(column.categories or ()) for column in columns)

    def _fit_features(
        self,
        X: FloatArray,
        weights: FloatArray | None,
        groups: Array | None,
        anomalies: FloatArray | None = None,
        context: FitContext = FULL_FIT,
    ) -> Calibrator:
        known_anomalies = self.known_anomalies_
        calibrator = super()._fit_features(
            X, weights, groups, known_anomalies if len(known_anomalies) else None, context
        )
        self._score_known_anomalies()
        return calibrator

    def _score_known_anomalies(self) -> None:
        """Set `anomaly_scores_` to the held-out scores of `known_anomalies_`."""
        known_anomalies = self.known_anomalies_
        if isinstance(self.scorer_, SemiSupervisedScorer):
            self.anomaly_scores_ = SemiSupervisedTrainer(
                self.scorer_.base_scorer, self._scale_features(known_anomalies)
            ).compute_held_out_scores()
        else:
            self.anomaly_scores_ = (
                self.scorer_.score(self._scale_features(known_anomalies))
                if len(known_anomalies)
                else np.empty(0)
            )

    def _fit_scorer(
        self,
        rows: WeightedSamples,
        context: FitContext,
        gains: FloatArray | None = None,
        trust: FloatArray | None = None,
    ) -> FitResult:
        """Fit the scorer. `gains` are those of the `TailScaler` that scaled the leading features, if any."""
        full_scorer = None if context.full_model is None else context.full_model.scorer_
        full_scorer = (
            full_scorer.base_scorer if isinstance(full_scorer, SemiSupervisedScorer) else full_scorer
        )
        gains = np.empty(0) if gains is None else gains
        if isinstance(full_scorer, AutoScorer):
            base_scorer = refit_auto_scorer(
                rows, gains, full_scorer, context.full_model.neighbour_rows_, trust
            )
        else:
            base_scorer = fit_auto_scorer(rows, gains, trust)
        scorer = (
            base_scorer
            if rows.anomalies is None
            else SemiSupervisedTrainer(base_scorer, rows.anomalies).fit_scorer()
        )
        return FitResult(scorer, lambda: scorer.score(rows.values, np.arange(len(rows))))

    @property
    def _estimates_contamination(self) -> bool:
        return isinstance(self.contamination, str) and self.contamination == "auto"

    def _get_contamination(self) -> float:
        """Return the validated fraction; 0 for "auto"."""
        if self._estimates_contamination:
            return 0.0
        return check_number('contamination, if not "auto",', self.contamination, 0, 0.5, brackets="[)")

    def _get_max_cluster_fraction(self) -> float:
        """Return the fraction of the rows above which a cluster is never trimmed entirely."""
        return max(MAX_ANOMALY_CLUSTER_FRACTION, 1.5 * self._get_contamination())

    def _select_excluded_rows(self, rows: WeightedSamples, context: FitContext) -> IndexArray:
        self.set_aside_ = np.empty(0, np.intp)
        if not (self._get_contamination() or self._estimates_contamination):
            return self.set_aside_
        excluded = self._find_contaminating_rows(rows, context)
        rank = np.full(len(rows), np.inf)
        rank[excluded] = np.arange(len(excluded))
        ranks = rows.expand_to_input_rows(rank, np.inf)
        self.set_aside_ = ranks.argsort(kind="stable")[: np.isfinite(ranks).sum()]
        return excluded

    def _get_excluded_fraction(self) -> float:
        """Return the weighted fraction of the training rows in `set_aside_`."""
        weights = self.history_.weights
        if weights is None:
            return len(self.set_aside_) / len(self.history_.inverse_indices)
        return float(weights[self.set_aside_].sum() / weights.sum())

    def _find_contaminating_rows(self, rows: WeightedSamples, context: FitContext) -> IndexArray:
        """Return the indices of the `rows` that `contamination` excludes, most anomalous first."""
        scorable = np.flatnonzero(~self.completeness_.has_too_few_values(rows.values))
        if len(scorable) <= MIN_RETAINED_ROWS:
            return scorable[:0]
        rows = rows.take(scorable)
        fraction = self._get_contamination()
        fit_result = self._fit_trimmed(rows, min(2 * fraction, 0.5), context).fit_result
        assert fit_result.compute_held_out_scores
        anomaly_scores = -fit_result.compute_held_out_scores()
        if self._estimates_contamination:
            # A frequent duplicate is normal, however it scores without its copies.
            is_frequent = is_frequent_duplicate(rows)
            fraction = estimate_contamination(
                np.where(is_frequent, anomaly_scores.min(), anomaly_scores), rows.weights
            )
        return scorable[
            select_most_anomalous(anomaly_scores, rows, fraction, self._get_max_cluster_fraction())
        ]

    def _fit_scaled_scorer(self, rows: WeightedSamples, context: FitContext) -> ScaledScorer:
        trim = check_number("trim", self.trim, 0, 0.5, brackets="[]")
        if len(rows) == 1:
            fit_result = super()._fit_scaled_scorer(rows, context).fit_result
            return ScaledScorer(
                None,
                replace(fit_result, get_fitted_attributes=lambda: {"neighbour_rows_": rows.first_indices}),
            )
        fitted = self._fit_trimmed(rows, max(self._get_contamination(), trim), context)
        if 2 < len(rows) < MIN_ROWS_PER_CATEGORY * self._category_count:
            return replace(fitted, fit_result=replace(fitted.fit_result, compute_held_out_scores=None))
        if not (context.is_fold or trim or self.contamination):
            return _add_held_out_estimates(fitted, rows, self._category_count)
        return fitted

    def _fit_trimmed(self, rows: WeightedSamples, fraction: float, context: FitContext) -> ScaledScorer:
        """Fit without the most isolated `fraction` of `rows`, and without the rows of trust 0.

        The held-out scores cover all of `rows`.
        """
        full_scaler = self._fit_scaler(rows, context) if self._estimates_contamination else None

        def fit_transformer(subset: WeightedSamples) -> TableEmbedding:
            scaler = self._fit_scaler(subset, context)
            return scaler if full_scaler is None else scaler.with_rare_values_of(full_scaler)

        retained = select_retained_rows(rows, fraction, self._get_max_cluster_fraction(), fit_transformer)
        trust = None
        if self._estimates_contamination:
            trust = compute_trust_weights(rows.take(retained), self._get_excluded_fraction(), fit_transformer)
            retained = retained[trust > 0]
            trust = trust[trust > 0]
        retained_rows = rows if len(retained) == len(rows) else rows.take(retained)
        scaler = fit_transformer(retained_rows)
        gains = scaler.scaler.gain if isinstance(scaler.scaler, TailScaler) else None
        fitted = ScaledScorer(
            scaler, self._fit_scorer(scale_samples(retained_rows, scaler), context, gains, trust)
        )

        def compute_held_out_scores() -> FloatArray:
            assert fitted.fit_result.compute_held_out_scores
            scores = np.empty(len(rows))
            self_indices = np.full(len(rows), -1)
            scores[retained] = fitted.fit_result.compute_held_out_scores()
            self_indices[retained] = np.arange(len(retained))
            if (is_trimmed := self_indices < 0).any():
                scores[is_trimmed] = fitted.score(rows.values[is_trimmed])
            return rescore_singleton_categories(scores, rows, self_indices, fitted)

        fit_result = FitResult(
            fitted.fit_result.scorer,
            compute_held_out_scores,
            lambda: {"neighbour_rows_": retained_rows.first_indices},
        )
        return replace(fitted, fit_result=fit_result)

    def _sum_by_column(self, per_feature: FloatArray) -> FloatArray:
        return (
            self.scaler_.sum_by_column(per_feature)
            if isinstance(self.scaler_, TableEmbedding)
            else per_feature
        )

    def _explain_features(self, X: FloatArray) -> FloatArray:
        contributions = self._sum_by_column(super()._explain_features(X))
        # Rescale the contributions of an incomplete row to its adjusted score.
        if (incomplete := np.isnan(X).any(axis=1)).any():
            contributions[incomplete] = (
                normalize_row_sums(contributions[incomplete])
                * np.abs(self._score_features(X[incomplete]))[:, None]
            )
        return contributions


def rescore_singleton_categories(
    scores: FloatArray, rows: WeightedSamples, self_indices: IndexArray, fitted: ScaledScorer
) -> FloatArray:
    """Correct, in place, the held-out `scores` of the `rows` that alone hold some category.

    self_indices : (n_rows,); each row's index in the scorer, or -1.
    """
    embedding = fitted.scaler
    scorer = fitted.fit_result.scorer
    assert isinstance(embedding, TableEmbedding)
    assert isinstance(scorer, AutoScorer | SemiSupervisedScorer)
    if embedding.category_embeddings:
        indices, features = embedding.transform_singleton_rows(rows.values)
        if len(indices):
            scores[indices] = scorer.score(features, self_indices[indices])
    return scores


def _add_held_out_estimates(fitted: ScaledScorer, rows: WeightedSamples, category_count: int) -> ScaledScorer:
    """Add the leave-one-out estimate and stacked folds, which require complete rows and `scale="auto"`."""
    embedding = fitted.scaler
    fit_result = fitted.fit_result
    scorer = fitted.fit_result.scorer
    if not (
        isinstance(embedding, TableEmbedding)
        and isinstance(scaler := embedding.scaler, TailScaler)
        and isinstance(scorer, AutoScorer)
        and not len(scorer.imputed_values)
    ):
        return fitted

    def compute_held_out_scores() -> FloatArray:
        queries, reducer = build_leave_one_out_estimate(
            take_columns(rows.values, embedding.numeric_columns), scaler, scorer
        )
        scores = -scorer.map_statistics(queries, np.arange(len(rows)), reducer)
        return rescore_singleton_categories(scores, rows, np.arange(len(rows)), fitted)

    if can_skip_refits(scorer.index.rows[:, : len(embedding.numeric_columns)], category_count):
        fit_result = replace(
            fit_result, compute_held_out_scores=compute_held_out_scores, is_scaler_held_out=True
        )
    if not embedding.category_embeddings and can_stack_folds(rows.values):
        fit_result = replace(
            fit_result, score_folds=partial(score_stacked_folds, rows, embedding.numeric_columns, scorer)
        )
    return ScaledScorer(embedding, fit_result)


def has_rows(table: Any) -> bool:
    if table is None:
        return False
    return bool(len(table) if isinstance(table, list | tuple) else count_rows(table))


def _has_column_names(table: Any) -> bool:
    return is_column_mapping(table) or is_frame(table)
