"""The semi-supervised extension of `AutoScorer`, which uses a few known anomalies.

Three signals measure a row's similarity to them. Each is standardized on held-out normal rows, and added to
the normal quantile of the row's base anomaly score:

    proximity  log ratio of the Manhattan distances to the nearest normal rows and to the nearest anomalies
    columns    log of the row's offsets from its neighbors, weighted by the columns in which anomalies deviate
    kernel     a kernel ridge regression of the label, which fits a boundary once there are many labels

The last two are clipped below at their mean, so that dissimilarity does not mask an anomaly of another type.
The constants were selected with `python -m benchmarks anomalies`, on the data sets that are not held out.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import ndtri

from inlier._algorithms.kernels import Kernel, KernelExpansion
from inlier._algorithms.neighbor_index import DistanceMetric, NeighborIndex
from inlier._data.samples import prepare_samples
from inlier._dependence import find_dependence, make_folds
from inlier._utils.linalg import compute_inverse_cholesky
from inlier._utils.typing import FloatArray, IndexArray
from inlier.calibration.scorer import ALL_MISSING_SCORE, Scorer
from inlier.detectors.auto.scorer import AutoScorer, QueryStatistics, normalize_row_sums

NORMAL_NEIGHBOR_COUNT = 3
ANOMALY_NEIGHBOR_COUNT = 2
LOCAL_MEAN_NEIGHBOR_COUNT = 5
COLUMN_SIGNAL_OFFSET = 0.1
# The kernel signal's weight grows with the square root of the anomaly count, up to 100 anomalies.
_SIGNAL_WEIGHTS = np.array([0.5, 0.5, 0.3])
_MAX_WEIGHTED_ANOMALIES = 100
_RIDGE = 0.1
# These bound the run time: the regression is cubic in their sum.
_NORMAL_SAMPLE_SIZE = 512
_MAX_REGRESSION_ANOMALIES = 1024
_FOLD_COUNT = 5


@dataclass(frozen=True)
class AnomalySimilarity:
    """The fitted state of the three similarity signals."""

    anomaly_index: NeighborIndex  # distinct anomalies, with missing values imputed
    input_indices: IndexArray  # each anomaly's index among those passed to `fit`
    nearest_normal_distances: FloatArray  # each anomaly's distance from the nearest normal row
    distance_offset: float  # added to distances, so that an exact duplicate has a finite logarithm
    column_weights: FloatArray
    regression: KernelExpansion
    held_out_predictions: FloatArray  # leave-one-out predictions for the leading training rows

    def compute_signals(self, statistics: QueryStatistics, normal_rows: FloatArray) -> FloatArray:
        """Return the three signals, (n_queries, 3). normal_rows : (n_training_rows, n_features)."""
        anomaly_distances = self.anomaly_index.find_neighbors(
            statistics.imputed_queries, min(ANOMALY_NEIGHBOR_COUNT, len(self.nearest_normal_distances))
        )[0].mean(axis=1)
        normal_distances = statistics.manhattan_distances[:, :NORMAL_NEIGHBOR_COUNT].mean(axis=1)
        proximity = np.log(normal_distances + self.distance_offset) - np.log(
            anomaly_distances + self.distance_offset
        )
        columns = np.log(
            (np.abs(_compute_local_offsets(statistics, normal_rows)) * self.column_weights).sum(axis=1)
            + COLUMN_SIGNAL_OFFSET
        )
        kernel = np.empty(len(columns))
        is_seen = np.zeros(len(columns), np.bool_)
        if (self_indices := statistics.self_indices) is not None:
            is_seen = (self_indices >= 0) & (self_indices < len(self.held_out_predictions))
            kernel[is_seen] = self.held_out_predictions[self_indices[is_seen]]
        if not is_seen.all():
            kernel[~is_seen] = self.regression(statistics.imputed_queries[~is_seen])
        return np.column_stack([proximity, columns, kernel])


def _compute_local_offsets(statistics: QueryStatistics, normal_rows: FloatArray) -> FloatArray:
    """Return each query's offset from the mean of its nearest normal rows, (n_queries, n_features)."""
    nearest = statistics.neighbor_indices[:, :LOCAL_MEAN_NEIGHBOR_COUNT].T
    return np.asarray(
        statistics.imputed_queries
        - sum(normal_rows.take(indices, axis=0) for indices in nearest) / len(nearest)
    )


@dataclass(frozen=True)
class SemiSupervisedScorer(Scorer):
    """The combined score. On normal rows its logarithm has the base score's mean and standard deviation."""

    base_scorer: AutoScorer
    similarity: AnomalySimilarity
    knots: FloatArray  # the log anomaly scores of held-out normal rows, ascending
    signal_means: FloatArray  # of the signals
    signal_weights: FloatArray  # divided by the signals' standard deviations
    slope: float = 1.0
    intercept: float = 0.0

    @property
    def index(self) -> NeighborIndex:
        return self.base_scorer.index

    def _compute_terms(
        self, statistics: QueryStatistics, base_scores: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the base scores' normal quantiles, extrapolated linearly, and the summed signals."""
        return self._standardize_terms(
            base_scores, self.similarity.compute_signals(statistics, self.index.rows)
        )

    def _standardize_terms(
        self, base_scores: FloatArray, signals: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        logs = _compute_log_scores(base_scores)
        knots = self.knots
        quantiles = np.interp(logs, knots, ndtri(np.arange(1, len(knots) + 1) / (len(knots) + 1)))
        quantiles += (logs - np.clip(logs, knots[0], knots[-1])) / _compute_safe_std(knots)
        signals = (signals - self.signal_means) * self.signal_weights
        return quantiles, signals[:, 0] + np.maximum(signals[:, 1:], 0).sum(axis=1)

    def _convert_to_scores(self, total: FloatArray) -> FloatArray:
        return np.asarray(
            np.exp(np.minimum(self.intercept + self.slope * total, np.log(ALL_MISSING_SCORE) - 1))
        )

    def compute_anomaly_scores(self, statistics: QueryStatistics) -> FloatArray:
        base_scores = self.base_scorer.compute_anomaly_scores(statistics)
        return np.where(
            statistics.residuals < ALL_MISSING_SCORE,
            self._convert_to_scores(np.add(*self._compute_terms(statistics, base_scores))),
            base_scores,
        )

    def score(self, Z: FloatArray, self_indices: IndexArray | None = None) -> FloatArray:
        return -self.base_scorer.map_statistics(Z, self_indices, self.compute_anomaly_scores)

    def explain(self, Z: FloatArray) -> FloatArray:
        return self.explain_held_out(Z, None)

    def explain_held_out(self, Z: FloatArray, self_indices: IndexArray | None) -> FloatArray:
        """Attribute the added score to the features closer to a known anomaly than to normal rows."""
        statistics = self.base_scorer.compute_statistics(Z, self_indices)
        quantiles, evidence = self._compute_terms(
            statistics, self.base_scorer.compute_anomaly_scores(statistics)
        )
        total_scores = self._convert_to_scores(quantiles + evidence)
        base_fractions = normalize_row_sums(self.base_scorer.compute_contributions(statistics))
        anomalies = self.similarity.anomaly_index
        anomaly_rows = anomalies.rows[anomalies.find_neighbors(statistics.imputed_queries, 1)[1][:, 0]]
        similarity_fractions = normalize_row_sums(
            np.fmax(np.abs(_compute_local_offsets(statistics, self.index.rows)) - np.abs(Z - anomaly_rows), 0)
        )
        increments = np.where(
            similarity_fractions.any(axis=1),
            np.maximum(total_scores - self._convert_to_scores(quantiles), 0),
            0,
        )
        return np.asarray(
            base_fractions * (total_scores - increments)[:, None] + similarity_fractions * increments[:, None]
        )

    def find_similar_anomalies(self, statistics: QueryStatistics) -> FloatArray:
        """Return the index of the nearest known anomaly if it is closer than any normal row, else -1.

        The distance is also bounded, so that a row far from all data matches no anomaly.
        """
        distances, nearest = self.similarity.anomaly_index.find_neighbors(statistics.imputed_queries, 1)
        distances = distances[:, 0]
        nearest = nearest[:, 0]
        is_similar = distances < np.minimum(
            statistics.manhattan_distances[:, 0], 2 * self.similarity.nearest_normal_distances[nearest]
        )
        return np.where(
            is_similar & (statistics.residuals < ALL_MISSING_SCORE),
            self.similarity.input_indices[nearest],
            -1.0,
        )


class SemiSupervisedTrainer:
    """Fits `SemiSupervisedScorer` on one base scorer, with all or a subset of the scaled anomalies."""

    def __init__(self, base_scorer: AutoScorer, anomalies: FloatArray) -> None:
        self._base_scorer = base_scorer
        self._anomalies = anomalies
        self_indices = np.arange(min(len(base_scorer.index.rows), _NORMAL_SAMPLE_SIZE))
        self._normal_statistics = base_scorer.compute_statistics(
            base_scorer.index.rows[self_indices], self_indices
        )
        self._normal_scores = base_scorer.compute_anomaly_scores(self._normal_statistics)

    @cached_property
    def _anomaly_statistics(self) -> QueryStatistics:
        return self._base_scorer.compute_statistics(self._anomalies)

    @cached_property
    def _offset_scales(self) -> FloatArray:
        """Each feature's typical local offset, padded so that a nearly constant one cannot dominate."""
        offsets = _compute_local_offsets(self._normal_statistics, self._base_scorer.index.rows)
        scales = np.sqrt(np.square(offsets).mean(axis=0))
        return np.asarray(scales + (0.2 * scales.mean() or 1.0))

    @cached_property
    def _distance_offset(self) -> float:
        distances = self._normal_statistics.manhattan_distances[:, :NORMAL_NEIGHBOR_COUNT].mean(axis=1)
        return 0.01 * float(np.median(distances)) or 1e-9

    @cached_property
    def _normal_gram(self) -> tuple[Kernel, FloatArray]:
        """The Laplacian kernel of the regression, and its matrix on the normal sample."""
        rows = self._normal_statistics.imputed_queries
        mean_distance = float(np.abs(rows - np.roll(rows, 1, axis=0)).sum(axis=1).mean())
        kernel = Kernel("laplacian", 1 / max(mean_distance, 1e-100))
        return kernel, kernel.compute_matrix(rows, rows)

    def fit_scorer(self, anomaly_indices: IndexArray | None = None) -> SemiSupervisedScorer | AutoScorer:
        anomaly_indices = np.arange(len(self._anomalies)) if anomaly_indices is None else anomaly_indices
        if not len(
            anomaly_indices := anomaly_indices[~np.isnan(self._anomalies[anomaly_indices]).all(axis=1)]
        ):
            return self._base_scorer
        distinct = prepare_samples(self._anomalies[anomaly_indices])
        input_indices = anomaly_indices[distinct.first_indices]
        similarity = self._fit_similarity(self._anomaly_statistics.take(input_indices), input_indices)
        signals = similarity.compute_signals(self._normal_statistics, self._base_scorer.index.rows)
        weights = _SIGNAL_WEIGHTS / [_compute_safe_std(signal) for signal in signals.T]
        weights[-1] *= np.sqrt(min(len(distinct), _MAX_WEIGHTED_ANOMALIES))
        knots = np.sort(_compute_log_scores(self._normal_scores))
        scorer = SemiSupervisedScorer(self._base_scorer, similarity, knots, signals.mean(axis=0), weights)
        totals = np.add(*scorer._standardize_terms(self._normal_scores, signals))
        slope = _compute_safe_std(knots) / _compute_safe_std(totals)
        return replace(scorer, slope=slope, intercept=float(knots.mean() - slope * totals.mean()))

    def compute_held_out_scores(self) -> FloatArray:
        """Score each anomaly with a model fitted without it and without the anomalies that depend on it."""
        scores = np.empty(len(self._anomalies))
        for train, test in make_folds(find_dependence(self._anomalies), _FOLD_COUNT):
            scores[test] = -self.fit_scorer(train).compute_anomaly_scores(self._anomaly_statistics.take(test))
        return scores

    def _fit_similarity(
        self, anomaly_statistics: QueryStatistics, input_indices: IndexArray
    ) -> AnomalySimilarity:
        rows = self._base_scorer.index.rows
        offset_scales = self._offset_scales
        weights = (
            normalize_row_sums(
                np.square(_compute_local_offsets(anomaly_statistics, rows) / offset_scales)
            ).mean(axis=0)
            / offset_scales
        )
        index = NeighborIndex(DistanceMetric("manhattan"), anomaly_statistics.imputed_queries)
        regression = _fit_kernel_ridge(
            self._normal_statistics.imputed_queries,
            anomaly_statistics.imputed_queries[:_MAX_REGRESSION_ANOMALIES],
            *self._normal_gram,
        )
        return AnomalySimilarity(
            index,
            input_indices,
            anomaly_statistics.manhattan_distances[:, 0].copy(),
            self._distance_offset,
            weights,
            *regression,
        )


def _fit_kernel_ridge(
    normal_rows: FloatArray, anomaly_rows: FloatArray, kernel: Kernel, normal_gram: FloatArray
) -> tuple[KernelExpansion, FloatArray]:
    """Fit a kernel ridge regression of the label; also return the normal rows' leave-one-out values."""
    rows = np.vstack([normal_rows, anomaly_rows])
    normal_count = len(normal_gram)
    is_anomaly = np.arange(len(rows)) >= normal_count
    gram = np.empty((len(rows), len(rows)))
    gram[:normal_count, :normal_count] = normal_gram
    gram[normal_count:] = kernel.compute_matrix(anomaly_rows, rows)
    gram[:, normal_count:] = gram[normal_count:].T
    gram.flat[:: len(rows) + 1] += _RIDGE * np.where(is_anomaly, 1, np.sqrt(len(rows) / len(anomaly_rows)))
    inverse_cholesky = compute_inverse_cholesky(gram.T)  # Fortran order saves a transposition
    # The factor is lower triangular, so only the anomalies' rows have entries in their columns.
    anomaly_factor = inverse_cholesky[normal_count:]
    weights = np.einsum("i,ij->j", anomaly_factor[:, normal_count:].sum(axis=1), anomaly_factor)
    held_out = -(weights / np.einsum("ij,ij->j", inverse_cholesky, inverse_cholesky))[:normal_count]
    return KernelExpansion(kernel, rows, weights, rows[0], use_float64=True), held_out


def _compute_log_scores(anomaly_scores: FloatArray) -> FloatArray:
    return np.log(np.maximum(anomaly_scores, 1e-12))


def _compute_safe_std(values: FloatArray) -> float:
    """Return the standard deviation as a divisor: 1 if it is negligible."""
    return deviation if (deviation := float(values.std())) > 1e-9 else 1.0
