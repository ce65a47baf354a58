"""The scorer of `AutoDetector`: a local reconstruction residual, multiplied by four outlyingness factors.

    anomaly score = cbrt(residual) x center_distance^p x remoteness x isolation x peak

`center_distance` grows with the Manhattan distance from the median. Its exponent is largest for independent
columns, where the neighbors carry little but noise.

The last three factors are 1 for most normal rows, so they preserve the residual's ranking. `remoteness`
compares the Manhattan distance to the nearer half of the neighbors with the Euclidean distance to all k;
it tolerates sparse regions and detects many small differences. `peak` detects one large difference. Anomalies
in the training data reconstruct one another; `isolation`, the radius that covers 3% of the rows, detects such
micro-clusters. It raises an isolated row's score towards a floor, since a dense cluster's residual is
arbitrarily small. Its growth is capped, since rare categories and heavy tails are isolated too.

`python -m benchmarks ablation` measures the effect of each factor. Constants marked "Benchmark" were selected
on its data sets.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from inlier._algorithms.neighbor_index import NeighborIndex, drop_self_neighbors
from inlier._core.compute import TERM_SQUARED_DIFFERENCE, compute_indexed_distances, order_by_locality
from inlier._schema import exclude_caches_from_pickle
from inlier._utils.parallel import limit_threads, run_parallel_slices
from inlier._utils.typing import FloatArray, IndexArray
from inlier.calibration.scorer import ALL_MISSING_SCORE, Scorer
from inlier.detectors.auto.factors import (
    ISOLATION_INDEX,
    RESIDUAL_INDEX,
    ColumnExtremes,
    Landmarks,
    combine_factors,
    compute_distance_statistics,
)
from inlier.detectors.auto.minor_modes import MinorModes, compute_mode_deviations
from inlier.detectors.llr import LocalResidualScorer

# Missing query values are imputed from this many neighbors: few, for locality, but more than one.
IMPUTATION_NEIGHBOR_COUNT = 3
_ROW_BATCH_SIZE = 1024  # fits in the CPU cache
_MIN_SLICE_SIZE = 512  # smaller slices spend most of their time holding the GIL
_CACHED_CELL_COUNT = 40_000  # training values that stay in the L2 cache in any query order
# Up to this size, if every row is a landmark, brute force is faster than the index.
_MAX_BRUTE_FORCE_CELLS = 8192


@dataclass(frozen=True)
class FactorExponents:
    """Each factor's exponent; 0 disables the factor. The defaults were selected on the benchmark."""

    center_distance: float
    residual: float = 1 / 3
    remoteness: float = 3.0
    isolation: float = 1.0
    peak: float = 1.0

    def to_array(self) -> FloatArray:
        """Return the exponents in the row order of `factor_values`."""
        return np.array(
            [self.center_distance, self.remoteness, self.isolation, self.peak, self.residual], np.float64
        )


@dataclass(frozen=True)
class ReferenceQuantiles:
    """The divisor of each statistic: a quantile of its held-out values on the training rows."""

    center_distance: float = 1.0
    remoteness: float = 1.0
    isolation: float = 1.0
    isolation_onset: float = 1.0  # a smaller radius has no effect on the score

    def to_array(self, peak: float) -> FloatArray:
        """Return one row of a `references` array, with `peak` as the reference of the peak factor."""
        return np.array([self.center_distance, self.remoteness, self.isolation, peak, self.isolation_onset])


@dataclass(frozen=True)
class IsolationLimits:
    """The bounds on the effect of isolation; the defaults disable both."""

    local_score_floor: float = 0.0  # the value towards which an isolated row's local score is raised
    max_factor: float = math.inf


class QueryStatistics(NamedTuple):
    """The statistics of a batch of queries, before they are combined into scores."""

    queries: FloatArray
    imputed_queries: FloatArray  # missing values imputed from the neighbors
    self_indices: IndexArray | None
    neighbor_indices: IndexArray
    manhattan_distances: FloatArray  # to the neighbors, ascending
    factor_values: FloatArray  # (5, n_queries), indexed as in `factors`; isolation is at least its onset
    landmark_indices: IndexArray
    extreme_ratios: FloatArray

    @property
    def residuals(self) -> FloatArray:
        return np.asarray(self.factor_values[RESIDUAL_INDEX])

    def take(self, indices: IndexArray) -> QueryStatistics:
        """Return the statistics of the queries at `indices`."""
        return QueryStatistics(
            self.queries[indices],
            self.imputed_queries[indices],
            None if self.self_indices is None else self.self_indices[indices],
            self.neighbor_indices[indices],
            self.manhattan_distances[indices],
            self.factor_values.take(indices, axis=1),
            self.landmark_indices[indices],
            self.extreme_ratios[indices],
        )


type StatisticsReducer = Callable[[QueryStatistics], FloatArray]


@exclude_caches_from_pickle
@dataclass(frozen=True)
class AutoScorer(Scorer):
    """The negative anomaly score that the module docstring defines."""

    residual_scorer: LocalResidualScorer
    imputed_values: FloatArray  # the values that replace the training rows' NaN in the index
    landmarks: Landmarks
    extremes: ColumnExtremes
    center: FloatArray
    reference_quantiles: ReferenceQuantiles
    exponents: FactorExponents
    isolation_limits: IsolationLimits
    minor_modes: MinorModes | None = None

    @property
    def index(self) -> NeighborIndex:
        return self.residual_scorer.index

    def _find_neighbors(
        self, Z: FloatArray, self_indices: IndexArray | None
    ) -> tuple[FloatArray, IndexArray]:
        """Search complete and incomplete rows separately, which is faster and gives identical results."""
        k = min(self.residual_scorer.k, len(self.index.rows) - (self_indices is not None))
        if not math.isnan(Z.sum()):
            return self._search_index(Z, self_indices, k, is_complete=True)
        distances = np.empty((len(Z), k))
        neighbors = np.empty((len(Z), k), np.intp)
        incomplete = np.isnan(Z).any(axis=1)
        for subset, is_complete in (incomplete, False), (~incomplete, True):
            if subset.any():
                subset_self_indices = None if self_indices is None else self_indices[subset]
                distances[subset], neighbors[subset] = self._search_index(
                    Z[subset], subset_self_indices, k, is_complete=is_complete
                )
        return distances, neighbors

    def _search_index(
        self, Z: FloatArray, self_indices: IndexArray | None, k: int, *, is_complete: bool
    ) -> tuple[FloatArray, IndexArray]:
        rows = self.index.rows
        if is_complete and len(self.landmarks.rows) == len(rows) and rows.size <= _MAX_BRUTE_FORCE_CELLS:
            return self.landmarks.find_neighbors(Z, self_indices, k)
        result = self.index.find_neighbors(Z, k + (self_indices is not None))
        return result if self_indices is None else drop_self_neighbors(*result, self_indices)

    def compute_statistics(self, Z: FloatArray, self_indices: IndexArray | None = None) -> QueryStatistics:
        """Compute the statistics of Z. `self_indices` gives each query's training row to exclude, or -1."""
        return self._compute_neighbor_statistics(Z, self_indices, *self._find_neighbors(Z, self_indices))

    @cached_property
    def _stacked_extremes(self) -> FloatArray:
        return np.array([[self.extremes.max_deviations], [self.extremes.second_max_deviations]])

    @cached_property
    def _references_and_exponents(self) -> tuple[FloatArray, FloatArray]:
        return self.reference_quantiles.to_array(self.extremes.reference_peak)[
            None
        ], self.exponents.to_array()

    def _compute_neighbor_statistics(
        self, Z: FloatArray, self_indices: IndexArray | None, distances: FloatArray, neighbors: IndexArray
    ) -> QueryStatistics:
        rows = self.index.rows
        complete = Z
        if math.isnan(Z.sum()):
            is_missing = np.isnan(Z)
            complete = np.where(is_missing, rows[neighbors[:, :IMPUTATION_NEIGHBOR_COUNT]].mean(axis=1), Z)
            is_imputed = is_missing.any(axis=1)
            distances = distances.copy()
            distances[is_imputed] = compute_indexed_distances(
                TERM_SQUARED_DIFFERENCE, complete[is_imputed], rows, neighbors[is_imputed]
            )
        query_arguments = (
            complete,
            np.zeros(len(Z), np.intp),
            np.full(len(Z), -1) if self_indices is None else self_indices,
        )
        factor_values, manhattan_distances, extreme_ratios = compute_distance_statistics(
            *query_arguments, (distances, neighbors), rows, self.center[None], self._stacked_extremes
        )
        factor_values[RESIDUAL_INDEX] = self.residual_scorer.compute_residuals(Z, neighbors, distances)
        factor_values[ISOLATION_INDEX], landmarks = self.landmarks.compute_coverage_radii(
            complete, self_indices, self.reference_quantiles.isolation_onset
        )
        return QueryStatistics(
            Z,
            complete,
            self_indices,
            neighbors,
            manhattan_distances,
            factor_values,
            landmarks,
            extreme_ratios,
        )

    def _combine_factors(self, statistics: QueryStatistics) -> FloatArray:
        return combine_factors(
            statistics.factor_values,
            np.zeros(len(statistics.queries), np.intp),
            *self._references_and_exponents,
            self.isolation_limits.local_score_floor,
            self.isolation_limits.max_factor,
        )

    def compute_local_scores(self, statistics: QueryStatistics) -> FloatArray:
        """Return the anomaly scores without isolation, peak and minor modes."""
        return np.asarray(self._combine_factors(statistics)[0])

    def _compute_stage_scores(self, statistics: QueryStatistics) -> FloatArray:
        """Return (3, n_queries): the local anomaly score, that times isolation, and that times peak."""
        combined = self._combine_factors(statistics)
        stages = combined[:3]
        peaks = combined[3]
        if self.minor_modes is not None and len(
            subset := self.minor_modes.find_cap_candidates(stages[-1], statistics.residuals)
        ):
            caps = self.minor_modes.compute_score_caps(
                *self._compute_subset_deviations(statistics, self.minor_modes, peaks, subset)
            )
            stages[:, subset] = np.fmin(stages[:, subset], caps)
        return stages

    def compute_mode_deviations(self, statistics: QueryStatistics, modes: MinorModes) -> FloatArray:
        """Return the residual and landmark deviations, (n_queries, 2), that score a row within a mode."""
        return self._compute_subset_deviations(
            statistics, modes, self._combine_factors(statistics)[3], np.arange(len(statistics.queries))
        )[0]

    def _compute_subset_deviations(
        self, statistics: QueryStatistics, modes: MinorModes, peaks: FloatArray, subset: IndexArray
    ) -> tuple[FloatArray, IndexArray]:
        """Return the mode deviations of the queries in `subset`, and each one's nearest landmark row."""
        self_indices = (
            None
            if statistics.self_indices is None
            else self.landmarks.find_landmark_indices(statistics.self_indices[subset])
        )
        distances, nearest_landmarks = modes.find_landmarks(statistics.imputed_queries[subset], self_indices)
        return compute_mode_deviations(
            distances, statistics.residuals[subset], peaks[subset]
        ), self.landmarks.training_indices[nearest_landmarks[:, 0]]

    def compute_anomaly_scores(self, statistics: QueryStatistics) -> FloatArray:
        return np.asarray(self._compute_stage_scores(statistics)[-1])

    def map_statistics(
        self,
        Z: FloatArray,
        self_indices: IndexArray | None,
        reduce_statistics: StatisticsReducer,
        result_shape: tuple[int, ...] = (),
    ) -> FloatArray:
        """Apply `reduce_statistics`, which returns (n_queries, *result_shape), to Z in parallel batches."""
        if len(Z) == 1:
            return reduce_statistics(self.compute_statistics(Z, self_indices))
        (distances, neighbors) = self._find_neighbors(Z, self_indices)
        results = np.empty((len(Z), *result_shape))
        is_cached = min(self.index.rows.size, neighbors.size * Z.shape[1] // 2) <= _CACHED_CELL_COUNT
        order = np.arange(len(Z)) if is_cached else order_by_locality(Z)

        def fill_results(start: int, stop: int) -> None:
            with limit_threads(1):
                for batch_start in range(start, stop, _ROW_BATCH_SIZE):
                    subset = order[batch_start : min(batch_start + _ROW_BATCH_SIZE, stop)]
                    subset_self_indices = None if self_indices is None else self_indices[subset]
                    results[subset] = reduce_statistics(
                        self._compute_neighbor_statistics(
                            Z.take(subset, axis=0),
                            subset_self_indices,
                            distances.take(subset, axis=0),
                            neighbors.take(subset, axis=0),
                        )
                    )

        run_parallel_slices(fill_results, len(Z), 20_000 + 1000 * Z.shape[1], alignment=_MIN_SLICE_SIZE)
        return results

    def score(self, Z: FloatArray, self_indices: IndexArray | None = None) -> FloatArray:
        return -self.map_statistics(Z, self_indices, self.compute_anomaly_scores)

    def explain(self, Z: FloatArray) -> FloatArray:
        return self.explain_held_out(Z, None)

    def explain_held_out(self, Z: FloatArray, self_indices: IndexArray | None) -> FloatArray:
        return self.compute_contributions(self.compute_statistics(Z, self_indices))

    def compute_contributions(self, statistics: QueryStatistics) -> FloatArray:
        """Split each stage's increment by residual, offset to the landmark and excess over the extremes."""
        local_scores, isolated_scores, total_scores = self._compute_stage_scores(statistics)[:, :, None]
        isolation_fractions = self.index.metric.compute_feature_fractions(
            statistics.queries, self.landmarks.rows[statistics.landmark_indices]
        )
        peak_fractions = normalize_row_sums(
            np.clip(statistics.extreme_ratios - self.extremes.reference_peak, 0, ALL_MISSING_SCORE)
        )
        residual_fractions = self.residual_scorer.compute_feature_fractions(
            statistics.queries, statistics.neighbor_indices
        )
        return np.asarray(
            residual_fractions * local_scores
            + isolation_fractions * (isolated_scores - local_scores)
            + peak_fractions * (total_scores - isolated_scores)
        )


def normalize_row_sums(values: FloatArray) -> FloatArray:
    """Divide each row by its sum; a row of zeros is unchanged."""
    totals = values.sum(axis=1, keepdims=True)
    return np.asarray(values / np.where(totals > 0, totals, 1))
