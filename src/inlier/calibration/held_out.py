"""Threshold calibration from held-out scores, and the codecs of its results.

Each training sample is scored by a scaler and a scorer fitted without it and without the samples that it
depends on.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np

from inlier import _schema as s
from inlier._data.samples import WeightedSamples
from inlier._data.validation import CompletenessRule, check_count
from inlier._dependence import (
    DEPENDENCE_CODEC,
    DependenceStructure,
    DependenceSummary,
    find_sample_dependence,
    make_folds,
)
from inlier._utils.linalg import compute_dot_product
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.calibration import distribution, missing
from inlier.calibration.distribution import (
    ScoreDistribution,
    build_degenerate_distribution,
    fit_score_distribution,
)
from inlier.calibration.missing import (
    MASKING_SAMPLE_SIZE,
    HeldOutFold,
    MissingValueMap,
    fit_missing_value_map,
)
from inlier.calibration.scorer import (
    ALL_MISSING_SCORE,
    FitResult,
    RowTransformer,
    Scorer,
    SingleSampleScorer,
    is_scored,
)

_MAX_LEAVE_ONE_OUT_UNITS = 40
_MIN_FOLDS = 5
_LARGE_SAMPLE_COUNT = 5000  # from this size, refits are costly and omitting 20% barely changes a score
# Effective sample size of a series whose dependence exceeds the window. Tuned so that the 90% interval has
# at least 80% coverage on 1,000 samples of AR(1) with coefficient 0.99.
_SHORT_SERIES_EFFECTIVE_SIZE = 3.0
# Relative to the median weight. A heuristic: a few duplicates are coincidence, and eight are a point mass.
_RECURRING_WEIGHT_RATIO = 7.5


@dataclass(frozen=True)
class ScaledScorer:
    """A fitted scorer and the scaler that precedes it."""

    scaler: RowTransformer | None
    fit_result: FitResult

    def score(self, X: FloatArray) -> FloatArray:
        return self.fit_result.scorer.score(X if self.scaler is None else self.scaler.transform(X))


@dataclass(frozen=True)
class Calibration:
    """The held-out scores of a fit and their distribution."""

    training_scores: FloatArray  # (n_input_rows,)
    distribution: ScoreDistribution
    dependence: DependenceSummary = field(default_factory=DependenceSummary)
    missing_value_map: MissingValueMap | None = None  # set only if the training data had missing values


@dataclass(frozen=True)
class Calibrator:
    """Computes the `Calibration` of `full_model`, calling `refit` on cross-validation folds."""

    refit: Callable[[WeightedSamples], ScaledScorer]
    full_model: ScaledScorer
    samples: WeightedSamples
    zero_weight_rows: FloatArray  # input rows with sample_weight 0, excluded from every fit
    completeness: CompletenessRule
    cv: Any
    groups: Array | None
    n_folds: int
    small_sample_correction: float  # see `ScoreDistribution.with_small_sample_correction`
    assume_independent: bool = False  # skip dependence detection among distinct rows, as `scan` does
    adjusts_missing: bool = True  # fit a `MissingValueMap`, which scores rows with any column masked

    def compute_calibration(self) -> Calibration:
        samples = self.samples
        missing_value_map = None
        if isinstance(self.full_model.fit_result.scorer, SingleSampleScorer):
            scores = np.zeros(1)
            distribution = build_degenerate_distribution()
            summary = DependenceSummary()
        else:
            scores = self._compute_held_out_scores()
            summary = self._dependence.summary
            if self.adjusts_missing and np.isnan(samples.values.sum()):
                missing_value_map = self.build_missing_value_map()
            scores = self._adjust_scores(scores, samples.values, missing_value_map)
            distribution = self._fit_distribution(scores, missing_value_map)
        training_scores = samples.expand_to_input_rows(scores)
        if len(self.zero_weight_rows):
            zero_weight_scores = self._adjust_scores(
                self.full_model.score(self.zero_weight_rows), self.zero_weight_rows, missing_value_map
            )
            zero_weight_scores[self.completeness.has_too_few_values(self.zero_weight_rows)] = -np.inf
            training_scores[np.asarray(samples.inverse_indices) < 0] = zero_weight_scores
        training_scores[training_scores == -np.inf] = distribution.sentinel_score
        return Calibration(training_scores, distribution, summary, missing_value_map)

    def with_model(self, full_model: ScaledScorer, anomalies: FloatArray | None) -> Calibrator:
        """Return the calibrator of `full_model`, fitted with `anomalies`, with the same dependence."""
        calibrator = replace(self, full_model=full_model, samples=replace(self.samples, anomalies=anomalies))
        vars(calibrator)["_dependence"] = self._dependence
        return calibrator

    def build_missing_value_map(self) -> MissingValueMap | None:
        """Estimate the effect of missing values on scores. It refits, so complete data defers the call."""
        folds: list[HeldOutFold] = []
        for train, test in make_folds(self._dependence, _MIN_FOLDS):
            if len(train) > 1 and sum(len(values) for _, values in folds) < MASKING_SAMPLE_SIZE:
                folds.append(
                    (
                        self.refit(self.samples.take(train)).score,
                        self.samples.values[test[:MASKING_SAMPLE_SIZE]],
                    )
                )
        return fit_missing_value_map(folds, self.completeness)

    def _adjust_scores(
        self, scores: FloatArray, values: FloatArray, missing_value_map: MissingValueMap | None
    ) -> FloatArray:
        """Map `scores` (n_samples,) of `values` (n_samples, n_features) to the scale of complete rows."""
        scores = np.where(scores == -ALL_MISSING_SCORE, -np.inf, scores)
        return (
            scores
            if missing_value_map is None
            else missing_value_map.adjust_scores(scores, self.completeness.count_observed(values))
        )

    @cached_property
    def _dependence(self) -> DependenceStructure:
        """The dependence among distinct rows. A row duplicated across groups belongs to the first."""
        samples = self.samples
        if self._has_splitter or self.assume_independent:
            return DependenceStructure(np.arange(len(samples)), np.arange(len(samples)), DependenceSummary())
        weighted_row_indices = (np.asarray(samples.inverse_indices) >= 0).cumsum() - 1
        return find_sample_dependence(samples, self.groups).take(weighted_row_indices[samples.first_indices])

    @property
    def _has_splitter(self) -> bool:
        return self.cv is not None and not isinstance(self.cv, Integral)

    def _fit_distribution(
        self, scores: FloatArray, missing_value_map: MissingValueMap | None
    ) -> ScoreDistribution:
        """Fit the distribution of the held-out `scores`, of shape (n_distinct_rows,).

        A row with far more than the median weight, such as a machine's idle mode, is a point mass that will
        recur exactly. Its weight above the median is therefore assigned to its score under `full_model`.
        """
        scored_indices = np.flatnonzero(is_scored(scores))
        if not len(scored_indices):
            raise ValueError(
                "No held-out row could be scored; expected at least 1. Provide more rows with values "
                "or more groups, or set cv=None."
            )
        scores = scores[scored_indices]
        weights = self.samples.weights[scored_indices]
        floor = self.full_model.fit_result.scorer.score_floor
        design_effect = self._dependence.take(scored_indices).estimate_design_effect(scores)
        median_weight = np.partition(weights, (len(weights) - 1) // 2)[(len(weights) - 1) // 2]
        is_recurring = weights > _RECURRING_WEIGHT_RATIO * median_weight
        if is_recurring.any():
            held_out_weights = np.where(is_recurring, median_weight, weights)
            values = self.samples.values[scored_indices[is_recurring]]
            scores = np.append(
                scores, self._adjust_scores(self.full_model.score(values), values, missing_value_map)
            )
            effective_size = (
                float(weights.sum() * held_out_weights.sum())
                / compute_dot_product(held_out_weights, held_out_weights)
                / design_effect
            )
            weights = np.append(held_out_weights, (weights - held_out_weights)[is_recurring])
            distribution = replace(
                fit_score_distribution(scores, weights, floor, design_effect), effective_size=effective_size
            )
        else:
            distribution = fit_score_distribution(scores, weights, floor, design_effect)
        if self._dependence.summary.is_short:
            return replace(
                distribution, effective_size=min(distribution.effective_size, _SHORT_SERIES_EFFECTIVE_SIZE)
            )
        if (
            self.small_sample_correction
            and self.full_model.scaler is not None
            and not self._dependence
            and len(self.samples) > 2
        ):
            return distribution.with_small_sample_correction(
                self.small_sample_correction * min(1, math.sqrt(15 / len(self.samples)))
            )
        return distribution

    def _compute_held_out_scores(self) -> FloatArray:
        """Return a held-out score for each distinct row, or NaN for a row in no test fold."""
        samples = self.samples
        compute_leave_one_out = self.full_model.fit_result.compute_held_out_scores
        if self.cv is None and not self._dependence:
            if len(samples) == 2:
                # One row cannot be fitted, so score the reflection of each row about the other.
                return (
                    compute_leave_one_out()
                    if compute_leave_one_out
                    else self.full_model.score(2 * samples.values - samples.values[::-1])
                )
            # From this size, the influence of one row on the scaler does not bias its score.
            is_large = len(samples) >= max(1000, 20 * samples.values.shape[1])
            if compute_leave_one_out and (
                is_large or self.full_model.scaler is None or self.full_model.fit_result.is_scaler_held_out
            ):
                return compute_leave_one_out()
        folds = [(train, test) for train, test in self._generate_splits() if len(train) > 1 and len(test)]
        if not folds:
            return np.full(len(samples), np.nan)
        scores = (self.full_model.fit_result.score_folds or self._score_folds)(folds)
        test_indices = np.concatenate([test for _, test in folds])
        with np.errstate(invalid="ignore"):
            return np.bincount(test_indices, scores, len(samples)) / np.bincount(
                test_indices, minlength=len(samples)
            )

    def _score_folds(self, folds: list[tuple[IndexArray, IndexArray]]) -> FloatArray:
        full_scorer = self.full_model.fit_result.scorer
        fold_scores = []
        for train, test in folds:
            fold_model = self.refit(self.samples.take(train))
            fold_scores.append(
                rescale_fold_scores(
                    full_scorer, fold_model.score(self.samples.values[test]), fold_model.fit_result.scorer
                )
            )
        return np.concatenate(fold_scores)

    def _generate_splits(self) -> Iterator[tuple[IndexArray, IndexArray]]:
        """Yield (train, test) indices of distinct rows. A test row's duplicates are never in `train`."""
        if not self._has_splitter:
            n_folds = self._select_fold_count() if self.cv is None else check_count("cv", self.cv, 2)
            yield from make_folds(self._dependence, n_folds)
            return
        inverse = np.asarray(self.samples.inverse_indices)
        for train, test in (
            self.cv.split(inverse, groups=self.groups) if hasattr(self.cv, "split") else self.cv
        ):
            test_indices = np.setdiff1d(inverse[test], -1)
            yield np.setdiff1d(inverse[train], np.append(test_indices, -1)), test_indices

    def _select_fold_count(self) -> int:
        dependence = self._dependence
        unit_count = int(dependence.unit_labels.max()) + 1
        if dependence and len(self.samples) >= _LARGE_SAMPLE_COUNT:
            return (
                _MIN_FOLDS if dependence.window or unit_count > _MAX_LEAVE_ONE_OUT_UNITS else 2 * _MIN_FOLDS
            )
        if dependence.window:
            # Test blocks span several windows, so that the gaps are a small part of the omitted rows.
            return min(max(unit_count // (4 * dependence.window), _MIN_FOLDS), 2 * _MIN_FOLDS)
        return unit_count if unit_count <= _MAX_LEAVE_ONE_OUT_UNITS else self.n_folds


def rescale_fold_scores(full_scorer: Scorer, scores: FloatArray, fold_scorer: Scorer) -> FloatArray:
    """Map `scores` of `fold_scorer` so that its floor and boundary coincide with those of `full_scorer`."""
    full_boundary = full_scorer.intrinsic_boundary
    fold_boundary = fold_scorer.intrinsic_boundary
    if math.isfinite(full_scorer.score_floor) and math.isfinite(fold_scorer.score_floor):
        full_margin = 0.0 if full_boundary is None else full_boundary - full_scorer.score_floor
        fold_margin = 0.0 if fold_boundary is None else fold_boundary - fold_scorer.score_floor
        ratio = full_margin / fold_margin if full_margin > 0 and fold_margin > 0 else 1.0
        return full_scorer.score_floor + (scores - fold_scorer.score_floor) * ratio
    return (
        scores if full_boundary is None or fold_boundary is None else scores + (full_boundary - fold_boundary)
    )


def warn_if_rate_unattainable(calibration: Calibration, rate: float) -> None:
    floor_fraction = float(np.mean(calibration.training_scores <= calibration.distribution.score_floor))
    if (
        math.isfinite(calibration.distribution.score_floor)
        and floor_fraction > rate + 2 / calibration.distribution.effective_size
    ):
        warnings.warn(
            f"{floor_fraction:.0%} of normal rows get the lowest possible score and are rejected, though "
            f"reject_rate is {rate:g}: the kernel is too narrow. Lower gamma, or set scale.",
            stacklevel=3,
        )


def scale_samples(samples: WeightedSamples, scaler: RowTransformer | None) -> WeightedSamples:
    if scaler is None:
        return samples
    anomalies = None if samples.anomalies is None else scaler.transform(samples.anomalies)
    return replace(samples, values=scaler.transform(samples.values), anomalies=anomalies)


def _is_nondecreasing(values: FloatArray) -> bool:
    return bool((values[1:] >= values[:-1]).all())


# The limit of the score as the distance from the training data grows.
SCORE_FLOOR_CODEC = s.number(low=-math.inf)

DISTRIBUTION_CODEC = s.scoped(
    s.record(
        distribution.ScoreDistribution,
        floor=SCORE_FLOOR_CODEC.with_attribute("score_floor"),
        middle=s.number().with_attribute("median"),
        spread=s.number(above=0).with_attribute("scale"),
        knots=s.floats("knots").with_constraint(_is_nondecreasing, "rise"),
        shares=s.floats("knots", above=0, high=1)
        .with_constraint(_is_nondecreasing, "rise")
        .with_attribute("cdf_values"),
        tail_mean=s.number(above=0),
        tail_count=s.count(low=1, high="knots"),
        effective_size=s.number(above=0).with_attribute("effective_size"),
        bend=s.constant(distribution._INTERPOLATION_CURVATURE),
    )
)

_MISSING_VALUE_MAP_CODEC = s.scoped(
    s.record(
        missing.MissingValueMap,
        counts=s.floats("counts", above=0)
        .with_constraint(_is_nondecreasing, "rise")
        .with_attribute("observed_counts"),
        quantiles=s.floats("counts", len(missing.QUANTILE_LEVELS)).with_constraint(
            lambda quantiles: _is_nondecreasing(quantiles.T), "rise"
        ),
        median_level=s.constant(missing._MEDIAN_LEVEL_INDEX),
    )
)

# The axis "rows" indexes the input training rows, including duplicates.
THRESHOLD_FIELD_CODECS = {
    "calibration": s.record(
        Calibration,
        training_scores=s.floats("rows", missing=True, infinite=True),
        distribution=DISTRIBUTION_CODEC,
        dependence=DEPENDENCE_CODEC,
        missing=s.optional(_MISSING_VALUE_MAP_CODEC).with_attribute("missing_value_map"),
    ).with_attribute("_calibration"),
    "offset": s.number(),
    "reject_rate": s.optional(s.number(above=0, high=1)),
}
