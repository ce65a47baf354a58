"""The stacked ensemble, which maps encoded rows to calibrated class probabilities."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

from inlier._algorithms.neighbor_index import DistanceMetric, NeighborIndex
from inlier._dependence import DependenceSummary
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.calibration.decisions import HeldOutProbabilities
from inlier.classifiers.ensemble.learners import BaseLearners
from inlier.classifiers.ensemble.training import prepare_training_set
from inlier.classifiers.labels import compute_poststratification_weights, select_balanced_sample
from inlier.classifiers.shapley import ShapleyPaths, select_reference_rows

DONORS_PER_ROW = 3
_MAX_DONORS = 1000
_N_DONOR_CANDIDATES = 12
_MIN_Z_SCORE = 2.5
_MIN_MISSING_FRACTION = 0.02  # rarer missingness is always imputed, which adds few false positives

_MEAN_SHRINKAGE = 2.0  # shrinks the learner weights toward their mean, which is hard to beat with few rows
_RIDGE = 0.01
_MIN_LEARNER_WEIGHT = 0.01  # keeps a ranking even if the data supports no learner

_MAX_SMALL_TABLE_ROWS = 2000
_MAX_LOSS_Z_SCORE = 2.0
_MAX_STACKING_ROWS = 8000
_CELL_BATCH_SIZE = 20_000_000


@dataclass(frozen=True)
class Stacker:
    """A softmax over the classes, with one positive weight per base learner and one bias per class."""

    weights: FloatArray
    biases: FloatArray

    @classmethod
    def fit(cls, scores: FloatArray, codes: IndexArray, row_weights: FloatArray) -> Self:
        """Maximize the likelihood of held-out `scores`, of shape (n_samples, n_classes, n_learners)."""
        n_rows, n_classes, n_learners = scores.shape
        scores = scores - scores.mean(axis=1, keepdims=True)
        center = scores.mean(axis=0)
        scale = np.sqrt(((scores - center) ** 2).mean(axis=(0, 1))) + 1e-9
        standardized = np.ascontiguousarray(((scores - center) / scale).T)
        counts = np.bincount(codes, row_weights)
        # Platt's targets: n perfectly separated rows do not support an error probability below 1 / (n + 2).
        error = 1 / (counts[codes] + 2)
        targets = np.tile(error / (n_classes - 1), (n_classes, 1))
        targets[codes, np.arange(n_rows)] = 1 - error

        def compute_loss(parameters: FloatArray) -> tuple[float, FloatArray]:
            weights = parameters[:n_learners]
            biases = parameters[n_learners:]
            logits = np.tensordot(weights, standardized, 1) + biases[:, None]
            logits -= logits.max(axis=0)
            odds = np.exp(logits)
            totals = odds.sum(axis=0)
            residuals = (odds / totals - targets) * row_weights
            shrinkage = _MEAN_SHRINKAGE * (weights - weights.mean()) + _RIDGE * weights
            value = row_weights @ (np.log(totals) - (targets * logits).sum(axis=0)) + weights @ shrinkage
            return value, np.append(
                np.tensordot(standardized, residuals, 2) + 2 * shrinkage, residuals.sum(axis=1)
            )

        parameters = minimize(
            compute_loss,
            np.append(np.full(n_learners, 1 / n_learners), np.log(counts)),
            jac=True,
            method="L-BFGS-B",
            bounds=[(_MIN_LEARNER_WEIGHT, None)] * n_learners + [(None, None)] * n_classes,
            options={"ftol": 1e-8, "maxiter": 200},
        ).x
        weights = parameters[:n_learners] / scale
        return cls(weights, parameters[n_learners:] - center @ weights)

    def compute_probabilities(self, scores: FloatArray) -> FloatArray:
        """Return probabilities of shape (n_samples, n_classes)."""
        probabilities: FloatArray = softmax((scores * self.weights).sum(axis=2) + self.biases, axis=1)
        return probabilities


def select_stacker(score_arrays: list[FloatArray], codes: IndexArray, row_weights: FloatArray) -> Stacker:
    """Fit the stacker to the last of `score_arrays`, unless the first contradicts it; then to the first.

    The first holds out dependent rows together, which makes the stacker underconfident if the dependence is
    weak or extends to new rows. The second, if there is one, is leave-one-out, which may leak labels. A leak
    shows as a significantly higher log loss on the first. Each is (n_samples, n_classes, n_learners).
    """
    purged, *alternatives = (Stacker.fit(scores, codes, row_weights) for scores in score_arrays)
    if not alternatives:
        return purged
    purged_losses, alternative_losses = (
        -np.log(stacker.compute_probabilities(score_arrays[0])[np.arange(len(codes)), codes] + 1e-300)
        for stacker in (purged, alternatives[0])
    )
    differences = alternative_losses - purged_losses
    deviations = row_weights * (differences - np.average(differences, weights=row_weights))
    is_leaky = row_weights @ differences > _MAX_LOSS_Z_SCORE * np.linalg.norm(deviations)
    return purged if is_leaky else alternatives[0]


@dataclass(frozen=True)
class HotDeckImputer:
    """Hot-deck imputation from positive training rows, so that missing values cannot lower the recall.

    Columns whose missingness was associated with the class in training are not imputed.
    """

    donor_rows: FloatArray
    imputable_mask: Array

    @classmethod
    def fit(cls, rows: FloatArray, is_positive: Array) -> Self:
        """Select the donors from the shuffled `rows`, and test each column for informative missingness."""
        is_missing = np.isnan(rows)
        missing_fractions = is_missing.mean(axis=0)
        difference = is_missing[is_positive].mean(axis=0) - is_missing[~is_positive].mean(axis=0)
        standard_error = np.sqrt(
            missing_fractions * (1 - missing_fractions) * (1 / is_positive.sum() + 1 / (~is_positive).sum())
        )
        is_informative = (np.abs(difference) >= _MIN_Z_SCORE * standard_error) & (
            missing_fractions >= _MIN_MISSING_FRACTION
        )
        return cls(rows[is_positive][:_MAX_DONORS], ~is_informative)

    def find_imputable_rows(self, rows: FloatArray) -> Array:
        return np.asarray((np.isnan(rows) & self.imputable_mask).any(axis=1))

    def impute_from_donors(self, rows: FloatArray, embed: Callable[[FloatArray], FloatArray]) -> FloatArray:
        """Return one imputation per nearest donor, of shape (DONORS_PER_ROW, n_samples, n_features).

        `embed` maps rows to the space in which donors are searched.
        """
        imputed = np.tile(rows, (DONORS_PER_ROW, 1, 1))
        is_imputed = np.isnan(rows) & self.imputable_mask
        index = NeighborIndex(DistanceMetric("nan_euclidean"), embed(self.donor_rows))
        nearest = index.find_neighbors(embed(rows), min(_N_DONOR_CANDIDATES, len(self.donor_rows)))[1]
        for column in np.flatnonzero(is_imputed.any(axis=0)):
            # Donors in which the value is also missing are sorted last.
            donor_values = self.donor_rows[nearest[is_imputed[:, column]], column]
            donor_ranks = np.isnan(donor_values).argsort(axis=1, kind="stable")[
                :, np.arange(DONORS_PER_ROW) % donor_values.shape[1]
            ]
            imputed[:, is_imputed[:, column], column] = np.take_along_axis(
                donor_values, donor_ranks, axis=1
            ).T
        return imputed


@dataclass(frozen=True)
class StackedEnsemble:
    """Base learners and their stacker. The canonical `column_order` makes the input order irrelevant."""

    column_order: IndexArray
    learners: BaseLearners
    stacker: Stacker
    held_out: HeldOutProbabilities
    donor_imputer: HotDeckImputer
    reference_rows: FloatArray
    positive_code: int

    @classmethod
    def fit(
        cls,
        rows: FloatArray,
        category_counts: IndexArray,
        codes: IndexArray,
        weights: FloatArray | None,
        groups: Any,
        positive: int,
    ) -> tuple[Self, DependenceSummary, IndexArray]:
        """Return the ensemble, the detected dependence, and the input index of each row of `held_out`.

        `category_counts` is -1 for numeric columns.
        """
        training, dependence = prepare_training_set(rows, category_counts, codes, weights, groups, positive)
        order = training.column_order
        values = training.rows
        codes = training.class_codes
        weights = training.weights
        sample = select_balanced_sample(codes, _MAX_STACKING_ROWS)
        is_small_and_dependent = bool(dependence) and groups is None and len(codes) <= _MAX_SMALL_TABLE_ROWS
        learners, score_arrays = BaseLearners.fit(
            training, sample, also_ignore_dependence=is_small_and_dependent
        )
        sample_codes = codes[sample]
        sample_weights = compute_poststratification_weights(codes, weights, sample)
        stacker = select_stacker(score_arrays, sample_codes, sample_weights)
        probabilities = stacker.compute_probabilities(score_arrays[0])
        is_positive = codes[sample] == positive
        design_effect = dependence.take(sample[is_positive]).estimate_design_effect(
            probabilities[is_positive, positive]
        )
        held_out = HeldOutProbabilities(
            probabilities, sample_codes, sample_weights, probabilities[:0], sample[:0], design_effect
        )
        input_indices = training.input_indices[sample]
        reference_indices = input_indices[select_reference_rows(probabilities[:, positive], held_out.weights)]
        donors = HotDeckImputer.fit(values, codes == positive)
        model = cls(order, learners, stacker, held_out, donors, rows[reference_indices], positive)
        # Estimate the false positives that imputation adds. The learners have not seen the imputed values.
        negatives = np.flatnonzero(~is_positive)
        adjusted, adjusted_indices = model._adjust_probabilities(
            values[sample[negatives]], probabilities[negatives]
        )
        held_out = replace(
            held_out, adjusted_probabilities=adjusted, adjusted_indices=negatives[adjusted_indices]
        )
        return replace(model, held_out=held_out), dependence.summary, input_indices

    @property
    def feature_importances(self) -> FloatArray:
        """The fraction of the learned distance that each input column contributes."""
        learners = self.learners
        contributions = learners.feature_weights * learners.feature_deviations
        return np.asarray(
            np.bincount(
                self.column_order[learners.feature_pipeline.source_columns],
                contributions,
                len(self.column_order),
            ),
            float,
        )

    def compute_probabilities(self, rows: FloatArray, *, preserve_recall: bool = False) -> FloatArray:
        """Return class probabilities. With `preserve_recall`, imputation may raise the positive class's."""
        cells_per_row = (
            len(self.column_order) + len(self.learners.feature_weights) + 10 * len(self.stacker.biases) + 600
        )
        batch_size = max(1, _CELL_BATCH_SIZE // cells_per_row)
        batches = (
            rows[start : start + batch_size].take(self.column_order, axis=1)
            for start in range(0, len(rows), batch_size)
        )
        return np.vstack(
            [
                self._stack_imputed_scores(batch) if preserve_recall else self._stack_scores(batch)
                for batch in batches
            ]
        )

    def compute_path_probabilities(
        self, paths: Sequence[ShapleyPaths], *, preserve_recall: bool
    ) -> FloatArray:
        """Return `compute_probabilities` for the steps of all `paths`, computed incrementally."""
        paths = [path.take_columns(self.column_order) for path in paths]
        probabilities = self.stacker.compute_probabilities(self.learners.compute_path_scores(paths))
        if preserve_recall:
            for path, path_probabilities in zip(paths, np.split(probabilities, len(paths)), strict=True):
                self._adjust_in_place(path.expand_steps(), path_probabilities)
        return probabilities

    def _stack_scores(self, rows: FloatArray) -> FloatArray:
        return self.stacker.compute_probabilities(self.learners.compute_scores(rows))

    def _stack_imputed_scores(self, rows: FloatArray) -> FloatArray:
        probabilities = self._stack_scores(rows)
        self._adjust_in_place(rows, probabilities)
        return probabilities

    def _adjust_in_place(self, rows: FloatArray, probabilities: FloatArray) -> None:
        adjusted, adjusted_indices = self._adjust_probabilities(rows, probabilities)
        probabilities[adjusted_indices] = adjusted

    def _adjust_probabilities(
        self, rows: FloatArray, probabilities: FloatArray
    ) -> tuple[FloatArray, IndexArray]:
        """Return the probabilities that imputation makes more positive, and the indices of their rows."""
        incomplete = np.flatnonzero(self.donor_imputer.find_imputable_rows(rows))
        if not len(incomplete):
            return probabilities[incomplete], incomplete
        pipeline = self.learners.feature_pipeline
        weights = self.learners.feature_weights[: len(pipeline.selected_indices)]
        imputations = self.donor_imputer.impute_from_donors(
            rows[incomplete], lambda subset: pipeline.scale_features(subset) * weights
        )
        # Average the scores, since the mean probability would be dominated by the most positive donor.
        imputed_probabilities = self.stacker.compute_probabilities(
            np.mean(list(map(self.learners.compute_scores, imputations)), axis=0)
        )
        is_higher = (
            imputed_probabilities[:, self.positive_code] > probabilities[incomplete, self.positive_code]
        )
        return imputed_probabilities[is_higher], incomplete[is_higher]

    def find_nearest_rows(self, rows: FloatArray, n_neighbors: int) -> tuple[FloatArray, IndexArray]:
        """Return the distances and indices of the nearest rows of any class, under the learned distance."""
        queries = (
            self.learners.feature_pipeline.transform(rows.take(self.column_order, axis=1))
            * self.learners.feature_weights
        )
        neighbors = [
            class_index.find_neighbors(queries, n_neighbors) for class_index in self.learners.class_searchers
        ]
        distances, input_indices = map(np.hstack, zip(*neighbors, strict=True))
        nearest = distances.argsort(axis=1, kind="stable")[:, :n_neighbors]
        return np.take_along_axis(distances, nearest, 1), np.take_along_axis(input_indices, nearest, 1)
