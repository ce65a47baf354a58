"""Cohort-normalized scoring: a log ratio of a claim's distances to the population and to its subject.

    score = weight * log(distance to the cohort) - log(distance to the subject) - penalties

The penalties are 0 for nearly all genuine rows. They reject outliers, for which the two distances would
cancel: a large distance, one extreme value, or a category that is new for the subject. They also reject a row
that was fabricated from population statistics; see `residuals`.

A subject's threshold is a pooled one, shifted and scaled by the mean and standard deviation of its scores.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from inlier._data.encoding import TableEncoding
from inlier._schema import exclude_caches_from_pickle
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.calibration.distribution import ScoreDistribution, Threshold
from inlier.subjects.cohort_transform import CohortTransform
from inlier.subjects.residuals import ResidualLimit
from inlier.subjects.samples import (
    COHORT_SAMPLE_SIZE,
    DEFAULT_ACCEPT_RATE,
    DEFAULT_REJECT_RATE,
    MAX_AUTHENTICATION_COST,
    MIN_DISTINCT_ROWS,
    UNWEIGHTED_SAMPLE_SIZE,
    SubjectRows,
)
from inlier.subjects.template import (
    MAX_HELD_OUT_ROWS,
    ClaimBatch,
    ScoreComponents,
    SubjectTemplate,
    compute_independence_mask,
)

FALLBACK_ACCEPT_RATE = 0.001
"""Sets the threshold while no subjects have repeated rows, without which no reject rate can be estimated."""

# The weights of the pooled mean and standard deviation, as counts of a subject's scores.
_MEAN_PRIOR_WEIGHT = 2
_STD_PRIOR_WEIGHT = 20
_PENALTY_SLOPE = 2  # exceeds the cohort's weight, so that the score decreases at any distance
_ATYPICAL_SIGMAS = 2  # an enrollment whose mean impostor score is this far above the cohort's is atypical
_POOLED_ROW_COUNT = 10  # added to a subject's row count in its confidence interval; set by measured coverage


class SubjectStatistics(NamedTuple):
    """The moments of a subject's genuine and impostor scores."""

    effective_row_count: float  # 1 if all rows are duplicates; 0 if too many values are missing
    genuine_mean: float
    genuine_std: float
    impostor_mean: float
    impostor_std: float


@dataclass(frozen=True)
class SizeClass:
    """The pooled calibration for enrollments from `min_row_count` rows up to the next class."""

    min_row_count: int
    mean: float
    std: float
    distance_limit: float
    peak_limit: float
    genuine_distribution: ScoreDistribution | None  # of held-out scores, standardized per subject

    def estimate_genuine_moments(
        self, scores: FloatArray, optimism: float, fitted_fraction: float
    ) -> tuple[float, float]:
        """Shrink the moments of a subject's held-out `scores`, (n_scores,), towards the pooled ones.

        A pair of rows scores higher by `optimism` for each row that the transform was fitted to.
        `fitted_fraction` is the fraction of such rows in the template. The pooled mean assumes a template of
        fitted rows and an unseen claim.
        """
        pooled_mean = self.mean - (1 - fitted_fraction) * optimism
        if len(scores) < 2:
            return pooled_mean, self.std
        degrees_of_freedom = len(scores) - 1
        mean = float(scores.mean()) - fitted_fraction * optimism
        shrunk_mean = (degrees_of_freedom * mean + _MEAN_PRIOR_WEIGHT * pooled_mean) / (
            degrees_of_freedom + _MEAN_PRIOR_WEIGHT
        )
        return shrunk_mean, _shrink_std(scores, degrees_of_freedom, self.std)

    def compute_penalties(self, components: ScoreComponents) -> tuple[FloatArray, FloatArray]:
        distances = components.distances - self.distance_limit
        peaks = components.peak_deviations - self.peak_limit
        return _PENALTY_SLOPE * np.maximum(distances, 0), _PENALTY_SLOPE * np.maximum(peaks, 0)


@dataclass(frozen=True)
class Cohort:
    """The statistics that all subjects share. It contains no rows."""

    transform: CohortTransform
    weight: float  # of the cohort distance in a score, and of a subject's impostor scores in its threshold
    min_cohort_distance: float  # a row nearer to the center resembles every subject, and is penalized
    category_penalties: FloatArray
    size_classes: tuple[SizeClass, ...]
    optimism: float = 0.0  # the in-sample bias of the score of a row that the transform was fitted to
    enrolled_impostor_mean: float = 0.0  # of enrolled subjects' scores against one another
    impostor_mean: float = 0.0  # of the scores of subjects that were held out of the transform
    impostor_std: float = 1.0
    impostor_distribution: ScoreDistribution | None = None  # after `transform_impostor_scores`
    residual_limit: ResidualLimit | None = None

    @property
    def has_genuine_scores(self) -> bool:
        """Whether enough subjects had repeated rows to calibrate a reject rate."""
        return self.size_classes[0].genuine_distribution is not None

    @property
    def impostor_sample_size(self) -> tuple[int, int]:
        """The numbers of impostor subjects and rows that an enrollment is scored against."""
        return COHORT_SAMPLE_SIZE if self.weight else UNWEIGHTED_SAMPLE_SIZE

    def get_size_class(self, row_count: float) -> SizeClass:
        return next(
            size_class
            for size_class in reversed(self.size_classes)
            if size_class.min_row_count <= max(row_count, 1)
        )

    def compute_log_ratios(self, distances: FloatArray, cohort_distances: FloatArray) -> FloatArray:
        central_deficits = np.maximum(self.min_cohort_distance - cohort_distances, 0)
        return (
            self.weight * cohort_distances - distances - (1 - self.weight) * _PENALTY_SLOPE * central_deficits
        )

    def compute_scores(self, components: ScoreComponents, size_class: SizeClass) -> FloatArray:
        distance_penalties, peak_penalties = size_class.compute_penalties(components)
        penalties = distance_penalties + peak_penalties + components.is_new_category @ self.category_penalties
        if self.residual_limit:
            penalties += self.residual_limit.compute_penalties(
                components.residuals, components.subject_residuals
            )
        return np.asarray(
            self.compute_log_ratios(components.distances, components.cohort_distances) - penalties
        )

    def compute_accept_threshold(self, rate: float, mean: float, std: float) -> float:
        """Return the score that `rate` of impostors reach, given their scores' `mean` and `std`."""
        if not self.impostor_distribution:
            return math.inf
        signed_square = -2 * math.log(self.impostor_distribution.compute_threshold(rate))
        return mean + std * math.copysign(math.sqrt(abs(signed_square)), signed_square)

    def can_authenticate(self) -> bool | None:
        """Whether the largest size class separates subjects from impostors; None without genuine scores."""
        size_class = self.size_classes[-1]
        if not size_class.genuine_distribution:
            return None
        threshold = self.compute_accept_threshold(DEFAULT_ACCEPT_RATE, self.impostor_mean, self.impostor_std)
        standardized = np.array([(threshold - size_class.mean) / size_class.std])
        cost = float(
            np.clip(size_class.genuine_distribution.compute_p_values(standardized)[0], 1e-9, 1 - 1e-9)
        )
        # False removes the bound on false accepts, so the whole confidence interval must support it.
        return size_class.genuine_distribution.compute_rate_interval(cost, 0.9)[0] <= MAX_AUTHENTICATION_COST

    def estimate_impostor_moments(self, log_ratios: FloatArray, impostor_count: int) -> tuple[float, float]:
        """Estimate the impostor mean and std. One subject's rows are correlated, so subjects are counted."""
        if not impostor_count:
            return self.impostor_mean, self.impostor_std
        mean = float(log_ratios.mean())
        # An atypical enrollment, such as an average row or a mixture of several people.
        if mean - self.enrolled_impostor_mean > _ATYPICAL_SIGMAS * self.impostor_std:
            return self.impostor_mean + mean - self.enrolled_impostor_mean, max(
                float(log_ratios.std()), self.impostor_std
            )
        if not self.weight:
            return self.impostor_mean, self.impostor_std
        std = _shrink_std(log_ratios, impostor_count - 1, self.impostor_std)
        return (
            self.impostor_mean + self.weight * (mean - self.enrolled_impostor_mean),
            self.impostor_std + self.weight * (std - self.impostor_std),
        )

    def compute_subject_statistics(
        self,
        rows: SubjectRows,
        impostors: ClaimBatch,
        is_impostor: Array,
        impostor_count: int,
        fitted_fraction: float,
    ) -> SubjectStatistics:
        """Score `rows` against themselves, held out, and against the `impostors` where `is_impostor`."""
        recent_template = template = SubjectTemplate.from_rows(rows, self.transform)
        if len(rows) > MAX_HELD_OUT_ROWS:
            recent_template = SubjectTemplate.from_rows(
                rows.take(slice(-MAX_HELD_OUT_ROWS, None)), self.transform
            )
        genuine_scores = self.compute_log_ratios(
            *recent_template.compute_held_out_distances(
                compute_independence_mask(recent_template.enrolled_batch.rows)
            )
        )
        row_count = len(rows) if len(genuine_scores) else 1
        impostor_scores = self.compute_log_ratios(*template.compute_distances(impostors))[is_impostor]
        genuine_moments = self.get_size_class(row_count).estimate_genuine_moments(
            genuine_scores, self.optimism, fitted_fraction
        )
        if template.ignored_mask is not None and row_count < MIN_DISTINCT_ROWS:
            median_value_count = np.median(np.isfinite(impostors.rows.values).sum(axis=1))
            row_count *= bool(2 * np.count_nonzero(~template.ignored_mask) >= median_value_count)
        return SubjectStatistics(
            row_count, *genuine_moments, *self.estimate_impostor_moments(impostor_scores, impostor_count)
        )


@exclude_caches_from_pickle
@dataclass(frozen=True)
class CohortVerifier:
    """A `Verifier` that scores claims against one subject's template and the cohort."""

    cohort: Cohort
    rows: SubjectRows
    statistics: SubjectStatistics
    requested_reject_rate: float | None
    requested_accept_rate: float | None
    has_default_accept_rate: bool = False  # whether `DEFAULT_ACCEPT_RATE` also bounds the threshold

    @property
    def detector(self) -> None:
        return None

    @property
    def excluded_row_indices(self) -> IndexArray:
        return np.empty(0, np.intp)

    @cached_property
    def _template(self) -> SubjectTemplate:
        return SubjectTemplate.from_rows(self.rows, self.cohort.transform)

    @cached_property
    def _size_class(self) -> SizeClass:
        return self.cohort.get_size_class(self.statistics.effective_row_count)

    @cached_property
    def _accept_rate(self) -> float | None:
        """The accept rate that sets the threshold, or None if a reject rate sets it."""
        if self.requested_accept_rate or not self._size_class.genuine_distribution:
            return self.requested_accept_rate or FALLBACK_ACCEPT_RATE
        if not self.has_default_accept_rate:
            return None
        is_stricter = self.compute_accept_threshold(DEFAULT_ACCEPT_RATE) > self._compute_reject_threshold(
            self._target_reject_rate
        )
        return DEFAULT_ACCEPT_RATE if is_stricter else None

    def _compute_reject_threshold(self, rate: float) -> float:
        statistics = self.statistics
        genuine = self._size_class.genuine_distribution
        assert genuine
        return statistics.genuine_mean + statistics.genuine_std * genuine.compute_threshold(rate)

    def compute_accept_threshold(self, rate: float) -> float:
        statistics = self.statistics
        return self.cohort.compute_accept_threshold(rate, statistics.impostor_mean, statistics.impostor_std)

    @cached_property
    def threshold(self) -> float:
        if not self.statistics.effective_row_count:
            return math.inf
        if self._accept_rate:
            return self.compute_accept_threshold(self._accept_rate)
        return self._compute_reject_threshold(self.reject_rate)

    @property
    def far(self) -> float:
        statistics = self.statistics
        impostors = self.cohort.impostor_distribution
        if self._accept_rate or not impostors:
            return self._accept_rate or math.nan
        z_scores = np.array([(self.threshold - statistics.impostor_mean) / statistics.impostor_std])
        return float(impostors.compute_p_values(transform_impostor_scores(z_scores))[0])

    @cached_property
    def reject_rate(self) -> float:
        if not self._size_class.genuine_distribution:
            return math.nan
        return self._compute_reject_rate(self.threshold) if self._accept_rate else self._target_reject_rate

    @cached_property
    def _target_reject_rate(self) -> float:
        genuine = self._size_class.genuine_distribution
        assert genuine
        if self.requested_reject_rate or not is_extrapolated(genuine.effective_size):
            return self.requested_reject_rate or DEFAULT_REJECT_RATE
        # With so few scores, use the rate within the confidence interval that best excludes impostors.
        highest = genuine.compute_rate_interval(DEFAULT_REJECT_RATE, 0.9)[1]
        return min(
            max(
                self._compute_reject_rate(self.compute_accept_threshold(FALLBACK_ACCEPT_RATE)),
                DEFAULT_REJECT_RATE,
            ),
            highest,
        )

    def compute_reject_rate_interval(self, confidence: float = 0.9) -> tuple[float, float]:
        if not (genuine := self._size_class.genuine_distribution):
            return 0.0, 1.0
        effective_size = 1 / (
            1 / genuine.effective_size + 1 / (self.statistics.effective_row_count + _POOLED_ROW_COUNT)
        )
        return replace(genuine, effective_size=effective_size).compute_rate_interval(
            min(max(self.reject_rate, 1e-9), 1 - 1e-9), confidence
        )

    def _compute_genuine_cdf(self, scores: FloatArray) -> FloatArray:
        assert self._size_class.genuine_distribution
        statistics = self.statistics
        return self._size_class.genuine_distribution.compute_p_values(
            (scores - statistics.genuine_mean) / statistics.genuine_std
        )

    def _compute_reject_rate(self, score: float) -> float:
        return float(self._compute_genuine_cdf(np.array([score]))[0])

    def compute_p_values(self, scores: FloatArray) -> FloatArray:
        is_accepted = scores >= self.threshold
        if not self._size_class.genuine_distribution:
            return is_accepted.astype(np.float64)
        p_values = self._compute_genuine_cdf(scores)
        if self._accept_rate:
            return p_values
        return Threshold(self.threshold, self.reject_rate).clamp_p_values(p_values, scores)

    def score(self, rows: SubjectRows) -> FloatArray:
        return self.cohort.compute_scores(
            self._template.compute_score_components(ClaimBatch.from_rows(rows, self.cohort.transform)),
            self._size_class,
        )

    def explain(self, rows: SubjectRows, encoding: TableEncoding | None) -> FloatArray:
        claims = ClaimBatch.from_rows(rows, self.cohort.transform)
        components = self._template.compute_score_components(claims)
        contributions = self._template.compute_feature_contributions(claims)
        peak_columns = np.nan_to_num(self._template.compute_deviations(rows)).argmax(axis=1)
        contributions[np.arange(len(rows)), peak_columns] += self._size_class.compute_penalties(components)[1]
        if encoding is not None:
            contributions[:, encoding.is_categorical] += (
                components.is_new_category * self.cohort.category_penalties
            )
        return contributions

    def find_nearest_rows(self, rows: SubjectRows) -> IndexArray:
        return self._template.find_nearest_rows(ClaimBatch.from_rows(rows, self.cohort.transform), 3)


def is_extrapolated(score_count: float) -> bool:
    """Whether the default reject rate puts the threshold below all of `score_count` held-out scores."""
    return round(score_count) + 1 < 1 / DEFAULT_REJECT_RATE


def transform_impostor_scores(z_scores: FloatArray) -> FloatArray:
    """Map high z-scores towards 0, such that a Gaussian tail becomes exponential in the logarithm."""
    return np.exp(-np.clip(z_scores * np.abs(z_scores) / 2, -600, 600))


def _shrink_std(scores: FloatArray, degrees_of_freedom: int, pooled_std: float) -> float:
    return math.sqrt(
        (degrees_of_freedom * float(scores.var()) + _STD_PRIOR_WEIGHT * pooled_std**2)
        / (degrees_of_freedom + _STD_PRIOR_WEIGHT)
    )
