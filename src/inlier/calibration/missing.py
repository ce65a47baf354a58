"""Quantile mapping of the scores of incomplete rows to the scale of complete rows, which share a threshold.

Held-out rows are rescored with some values masked. A score is then mapped to the complete-row score at the
same quantile, so each row is effectively compared with rows that have the same number of observed values.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from inlier._data.frames import compute_canonical_column_order
from inlier._data.validation import CompletenessRule
from inlier._utils.typing import FloatArray, IndexArray
from inlier.calibration.scorer import is_scored

# A fold's scoring function and its test rows.
type HeldOutFold = tuple[Callable[[FloatArray], FloatArray], FloatArray]

MASKING_SAMPLE_SIZE = 1000  # scores per observed count, so that ten are below the 1% quantile
QUANTILE_LEVELS = np.array([0.005, 0.02, 0.05, 0.1, 0.25, 0.5, 0.75, 1.0])
_MEDIAN_LEVEL_INDEX = 5
_MAX_COUNT_GRID_SIZE = 8
_MIN_UNIMPUTED_ROWS = 100  # imputation is skipped if this many rows have enough values: one is below 1%
_MIN_PATTERN_ROWS = 5
_MIN_PATTERN_FRACTION = 0.05
_KS_CRITICAL_VALUE = 1.63  # one-sample test at a significance level of 1%
_GIBBS_SWEEP_COUNT = 20


def impute_gaussian_copula(values: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Sample each missing value conditionally on its row, under a Gaussian copula fitted by stochastic EM.

    Mean imputation would make rows score as more normal than real ones. Sampling has the opposite bias, since
    it ignores all structure beyond correlation, so the resulting threshold is conservative.
    """
    n_samples, n_features = values.shape
    is_missing = np.isnan(values.T)
    sorted_values = np.sort(values.T)
    observed_counts = n_samples - is_missing.sum(axis=1)
    normal_scores = np.zeros((n_features, n_samples))
    grids = [ndtri((np.arange(size) + 0.5) / size) for size in observed_counts]
    for column in np.flatnonzero(observed_counts):
        sorted_observed = sorted_values[column, : observed_counts[column]]
        observed = values[~is_missing[column], column]
        ranks = (
            sorted_observed.searchsorted(observed) + sorted_observed.searchsorted(observed, "right") - 1
        ) // 2
        normal_scores[column, ~is_missing[column]] = grids[column][ranks]
    missing_rows = {
        column: np.flatnonzero(is_missing[column])
        for column in np.flatnonzero(observed_counts * (n_samples - observed_counts))
    }
    for _ in range(_GIBBS_SWEEP_COUNT):
        precision = np.linalg.inv(
            normal_scores @ normal_scores.T / n_samples
            + (n_features / n_samples + 0.01) ** 2 * np.eye(n_features)
        )
        for column, rows in missing_rows.items():
            variance = 1 / precision[column, column]
            noise = rng.normal(scale=np.sqrt(variance), size=len(rows))
            normal_scores[column, rows] += noise - variance * (precision[column] @ normal_scores[:, rows])
    imputed = values.copy()
    for column, rows in missing_rows.items():
        # Impute observed values only, since the column may hold counts or category codes.
        bin_edges = (grids[column][1:] + grids[column][:-1]) / 2
        imputed[rows, column] = sorted_values[column, bin_edges.searchsorted(normal_scores[column, rows])]
    return imputed


@dataclass(frozen=True)
class MissingValueMap:
    """Held-out score quantiles as a function of the number of observed values."""

    observed_counts: FloatArray  # (n_counts,), ascending; the last is that of a complete row
    quantiles: FloatArray  # (n_counts, n_levels), at `QUANTILE_LEVELS`

    def adjust_scores(self, scores: FloatArray, counts: IndexArray) -> FloatArray:
        """Map `scores` of rows with `counts` observed values to the scale of complete rows."""
        scores = scores.copy()
        complete_quantiles = self.quantiles[-1]
        for observed_count in np.unique(counts[counts < self.observed_counts[-1]]):
            quantiles = np.array(
                [np.interp(observed_count, self.observed_counts, level) for level in self.quantiles.T]
            )
            tail_widths = (
                complete_quantiles[_MEDIAN_LEVEL_INDEX] - complete_quantiles[0],
                quantiles[_MEDIAN_LEVEL_INDEX] - quantiles[0],
            )
            slope = tail_widths[0] / tail_widths[1] if min(tail_widths) > 0 else 1.0
            raw_scores = scores[counts == observed_count]
            scores[counts == observed_count] = np.interp(
                raw_scores, quantiles, complete_quantiles
            ) + slope * np.minimum(raw_scores - quantiles[0], 0)
        return scores


def fit_missing_value_map(folds: list[HeldOutFold], completeness: CompletenessRule) -> MissingValueMap | None:
    """Fit the map, or return None if `folds` is empty or `completeness` allows no missing value."""
    n_features = len(completeness.column_indices)
    if not folds or completeness.min_observed_count == n_features:
        return None
    masker = _MaskedScorer(folds, completeness.column_indices)
    counts = np.unique(
        np.geomspace(completeness.min_observed_count, n_features, _MAX_COUNT_GRID_SIZE)
        .round()
        .astype(np.intp)
    )
    counts = np.union1d(counts, masker.find_recurring_counts(completeness.min_observed_count))
    samples = [masker.score_masked_rows(observed_count) for observed_count in counts.tolist()]
    if not all(map(len, samples)):
        return None
    levels = np.maximum(QUANTILE_LEVELS, min(0.5 / len(masker.values), 0.25))
    quantiles = np.array([np.quantile(sample, levels, method="weibull") for sample in samples])
    return MissingValueMap(counts.astype(np.float64), quantiles)


class _MaskedScorer:
    """Scores held-out rows under random masks. With few rows, each is masked several times."""

    def __init__(self, folds: list[HeldOutFold], columns: IndexArray) -> None:
        self.folds = folds
        self.values = np.vstack([rows for _, rows in folds])
        self.fold_indices = np.repeat(np.arange(len(folds)), [len(rows) for _, rows in folds])
        # The random draws must not depend on the order of the columns.
        self.column_indices = columns[compute_canonical_column_order(self.values.take(columns, axis=1))]
        values = self.values[:, self.column_indices]
        rng = np.random.default_rng(0)
        is_missing = np.isnan(values)
        self.repeats = max(MASKING_SAMPLE_SIZE // len(values), 1)
        self.observed_counts = len(columns) - is_missing.sum(axis=1)
        self.max_unimputed_count = np.sort(self.observed_counts)[
            -min(_MIN_UNIMPUTED_ROWS, (len(values) + 1) // 2)
        ]
        self.imputed_values = (
            values if self.max_unimputed_count == len(columns) else impute_gaussian_copula(values, rng)
        )
        # Imputed values are masked first, then those of columns that are often missing in training.
        keys = rng.exponential(size=(len(values), self.repeats, len(columns)))
        keys = np.where(is_missing[:, None], keys, -keys / (is_missing.mean(axis=0) + 0.01))
        self.retention_ranks = keys.argsort().argsort()  # a value is retained if its rank is below the count

    def score_masked_rows(self, observed_count: int) -> FloatArray:
        """Score rows masked to `observed_count` values, imputing only if few rows have that many."""
        repeats = self.repeats if observed_count < len(self.column_indices) else 1
        fold_scores = []
        observed = []
        for fold, (score, _) in enumerate(self.folds):
            row_indices = np.flatnonzero(
                (self.fold_indices == fold)
                & (self.observed_counts >= min(observed_count, self.max_unimputed_count))
            )
            if len(row_indices):
                masked = self.values[row_indices].repeat(repeats, axis=0)
                retained = np.where(
                    self.retention_ranks[row_indices, :repeats] < observed_count,
                    self.imputed_values[row_indices, None],
                    np.nan,
                )
                masked[:, self.column_indices] = retained.reshape(len(masked), -1)
                fold_scores.append(score(masked))
                observed.append(
                    fold_scores[-1][::repeats][self.observed_counts[row_indices] == observed_count]
                )
        scores = np.concatenate(fold_scores)
        observed_scores = np.concatenate(observed)
        return _match_observed_scores(scores[is_scored(scores)], observed_scores[is_scored(observed_scores)])

    def find_recurring_counts(self, minimum: int) -> IndexArray:
        """Return the value counts, from `minimum` up, of the most frequent missingness patterns."""
        patterns, frequencies = np.unique(
            np.isnan(self.values[:, self.column_indices]), axis=0, return_counts=True
        )
        is_recurring = frequencies >= max(_MIN_PATTERN_ROWS, _MIN_PATTERN_FRACTION * len(self.values))
        counts = np.count_nonzero(~patterns[is_recurring], axis=1)
        return np.asarray(counts[counts >= minimum])


def _match_observed_scores(simulated: FloatArray, observed: FloatArray) -> FloatArray:
    """Shift and scale `simulated` scores to the `observed` ones, if a Kolmogorov-Smirnov test separates them.

    `simulated` come from masked rows, and `observed` from rows that had this value count to begin with. They
    differ when missingness is structural, as in an export with one row per form.
    """
    if len(observed) < _MIN_PATTERN_ROWS:
        return simulated
    simulated_cdf, observed_cdf = (
        np.sort(sample).searchsorted(observed, "right") / len(sample) for sample in (simulated, observed)
    )
    if np.abs(simulated_cdf - observed_cdf).max() * np.sqrt(len(observed)) < _KS_CRITICAL_VALUE:
        return simulated
    levels = [max(0.05, 1 / (len(observed) + 1)), 0.5]
    source_low, source_median = np.quantile(simulated, levels, method="weibull")
    target_low, target_median = np.quantile(observed, levels, method="weibull")
    has_spread = source_low < source_median and target_low < target_median
    slope = (target_median - target_low) / (source_median - source_low) if has_spread else 1.0
    return np.asarray(target_median + slope * (simulated - source_median))
