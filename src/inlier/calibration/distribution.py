"""A continuous, increasing estimate of the CDF of normal scores, and the threshold derived from it.

The i-th smallest of n held-out scores has the CDF value i / (n + 1), the expected fraction of new samples
below it. The CDF is interpolated between scores and extrapolated below the minimum with an exponential tail.
Both operate on a warped scale that is logarithmic near `score_floor`, so a threshold never reaches the floor,
where it would accept every sample.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import betaincinv, expit, logit

from inlier._schema import exclude_caches_from_pickle
from inlier._utils.linalg import compute_dot_product
from inlier._utils.typing import FloatArray

_TINY = 1e-300
_HUGE = 1e300
# The `corrections` part of the threshold benchmark is the ablation of this constant and the next.
# Tuned on 15 and 30 samples, where linear interpolation rejects up to 20% fewer than `reject_rate`.
_INTERPOLATION_CURVATURE = 1.5
# Held-out scores are correlated: mutual nearest neighbors get similar scores.
# Tuned so that the 90% interval has nearly nominal coverage.
_EFFECTIVE_SIZE_FRACTION = 0.8
# This many distinct scores or fewer cannot identify a heavy tail, and an extrapolated one would accept
# samples 100 ranges away. Multiplying `scale` by `_SCALE_INFLATION` keeps their warp linear.
_MAX_LINEAR_WARP_SCORES = 4
_SCALE_INFLATION = 1000


@dataclass(frozen=True)
class Threshold:
    """A decision threshold: scores below `score` are rejected, at the false-positive rate `reject_rate`."""

    score: float
    reject_rate: float

    def clamp_p_values(self, p_values: FloatArray, scores: FloatArray) -> FloatArray:
        """Correct rounding error, so that `p_values < reject_rate` exactly where `scores < score`."""
        return np.where(
            scores < self.score,
            np.minimum(p_values, math.nextafter(self.reject_rate, 0)),
            np.maximum(p_values, self.reject_rate),
        )


@exclude_caches_from_pickle
@dataclass(frozen=True)
class ScoreDistribution:
    """The estimated CDF of the scores of normal samples."""

    score_floor: float
    median: float  # without a finite floor, the warp is asinh((score - median) / scale)
    scale: float
    knots: FloatArray  # warped scores, ascending
    cdf_values: FloatArray
    tail_mean: float  # mean excess of the lowest `tail_count` knots
    tail_count: int
    effective_size: float  # effective sample size

    def warp_scores(self, scores: FloatArray) -> FloatArray:
        if math.isfinite(self.score_floor):
            return np.log(np.clip(scores - self.score_floor, _TINY, _HUGE))
        with np.errstate(over="ignore"):
            return np.arcsinh(np.clip((scores - self.median) / self.scale, -_HUGE, _HUGE))

    def _to_interpolation_scale(self, warped: FloatArray) -> FloatArray:
        """Map warped scores to the interpolation scale: the density between knots rises toward the median."""
        return (
            warped
            if math.isfinite(self.score_floor)
            else np.asarray(expit(_INTERPOLATION_CURVATURE * warped))
        )

    @cached_property
    def _interpolation_knots(self) -> FloatArray:
        return self._to_interpolation_scale(self.knots)

    def compute_p_values(self, scores: FloatArray) -> FloatArray:
        warped = self.warp_scores(scores)
        with np.errstate(over="ignore"):
            tail_depth = np.maximum(self.knots[0] - warped, 0) / (self.tail_count * self.tail_mean)
        # A Lomax tail accounts for the estimation error of `tail_mean`; an exponential over-rejects.
        p_values = np.interp(
            self._to_interpolation_scale(warped), self._interpolation_knots, self.cdf_values, right=1.0
        )
        p_values *= (1 + tail_depth) ** -self.tail_count
        return np.where(scores > self.score_floor, p_values, 0.0)

    def compute_threshold(self, rate: float) -> float:
        """Return the score whose p-value is `rate`."""
        if rate > self.cdf_values[0]:
            warped = float(np.interp(rate, self.cdf_values, self._interpolation_knots))
            warped = (
                warped if math.isfinite(self.score_floor) else float(logit(warped)) / _INTERPOLATION_CURVATURE
            )
        else:
            tail_depth = math.expm1(min(math.log(self.cdf_values[0] / rate) / self.tail_count, 600))
            warped = self.knots[0] - tail_depth * self.tail_count * self.tail_mean
        warped = min(max(warped, -700), 700)
        if math.isfinite(self.score_floor):
            return max(self.score_floor + math.exp(warped), math.nextafter(self.score_floor, math.inf))
        return max(self.median + self.scale * math.sinh(warped), -_HUGE)

    @cached_property
    def sentinel_score(self) -> float:
        """A score of moderate magnitude that is below all held-out scores and has a tiny p-value."""
        lowest = self.compute_threshold(float(self.cdf_values[0]))
        return min(
            max(self.compute_threshold(1e-6), lowest - 100 * self.typical_difference),
            lowest - self.typical_difference,
        )

    @property
    def typical_difference(self) -> float:
        """The typical difference between two scores: `scale` without `_SCALE_INFLATION`."""
        return (
            self.scale / _SCALE_INFLATION
            if len(self.knots) <= _MAX_LINEAR_WARP_SCORES and self.effective_size > 1
            else self.scale
        )

    def with_small_sample_correction(self, rank_shift: float) -> ScoreDistribution:
        """Lower each CDF value by `rank_shift` times the probability mass of one sample.

        `tail_mean` grows in compensation, with an exponent tuned to preserve the threshold at a rate of 1%.
        """
        step = rank_shift * min(float(self.cdf_values[0]), 1 / (self.effective_size + 1))
        return replace(
            self, cdf_values=self.cdf_values - step, tail_mean=self.tail_mean * (1 - rank_shift) ** -0.8
        )

    def compute_rate_interval(self, rate: float, confidence: float) -> tuple[float, float]:
        """Return an interval for the true rate at `compute_threshold(rate)`, which is beta distributed."""
        levels = np.array([1 - confidence, 1 + confidence]) / 2
        size = _EFFECTIVE_SIZE_FRACTION * self.effective_size + 1
        low, high = betaincinv(rate * size, (1 - rate) * size, levels)
        return float(low), float(high)


def build_degenerate_distribution() -> ScoreDistribution:
    """Return the distribution of a score that is 0 for every normal sample and negative otherwise."""
    return ScoreDistribution(-math.inf, 0.0, 1.0, np.zeros(1), np.ones(1), _TINY, 1, 1.0)


def fit_score_distribution(
    scores: FloatArray, weights: FloatArray, floor: float = -math.inf, design_effect: float = 1.0
) -> ScoreDistribution:
    """Estimate the CDF of weighted `scores`, of which `design_effect` count as one independent score."""
    order = scores.argsort()
    if (effective_count := max(round(len(scores) / design_effect), 2)) < len(scores):
        # Keep the middle score of each run of `design_effect` scores, so dependent samples count once.
        cumulative_weights = weights[order].cumsum()
        order = order[
            cumulative_weights.searchsorted(
                (np.arange(effective_count) + 0.5) / effective_count * cumulative_weights[-1]
            )
        ]
        weights = np.ones(len(scores))
    scores = np.clip(scores[order], -_HUGE, _HUGE)
    weights = weights[order] / weights.mean()
    score_count = len(scores)
    lower_quartile, median, upper_quartile = (
        float(scores[(score_count - 1) * quartile // 4]) for quartile in (1, 2, 3)
    )
    # If all scores are tied, their magnitude is the only available scale.
    candidate_scales = upper_quartile - lower_quartile, float(scores[-1] - scores[0]), abs(median) / 4, 1.0
    scale = next(size for size in candidate_scales if size > 1e-12 * abs(median))
    inflation = (
        _SCALE_INFLATION if np.count_nonzero(np.diff(scores) > 1e-9 * scale) < _MAX_LINEAR_WARP_SCORES else 1
    )
    distribution = replace(
        build_degenerate_distribution(), score_floor=floor, median=median, scale=inflation * scale
    )
    warped = distribution.warp_scores(scores)
    # Scores equal up to rounding share a knot, placed just below them so that they get one verdict.
    is_last = np.append(np.diff(warped) > 1e-12 * np.maximum(np.abs(warped[1:]), 1), True)
    knots = warped[np.roll(is_last, 1)]
    knots -= 1e-13 * np.maximum(np.abs(knots), 1)
    tail_count = max(1, min(len(knots) - 1, max(4, math.isqrt(score_count))))
    # Tied scores carry no information on the tail, which must shorten as their number grows.
    # Two tied distances get a tail mean of their own magnitude, close to Student's t for two samples.
    tied_mean = 1 / score_count if math.isfinite(floor) else (4 / score_count) ** 2 / inflation
    tail_mean = float(knots[tail_count] - knots[:tail_count].mean()) if len(knots) > 1 else tied_mean
    cdf_values = weights.cumsum()[is_last] / (score_count + 1)
    size = score_count**2 / compute_dot_product(weights, weights)
    return replace(
        distribution,
        knots=knots,
        cdf_values=cdf_values,
        tail_mean=tail_mean,
        tail_count=tail_count,
        effective_size=size,
    )
