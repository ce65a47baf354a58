"""One-class local linear reconstruction."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from inlier import _schema as s
from inlier._algorithms.neighbor_index import (
    DistanceMetric,
    NeighborIndex,
    drop_self_neighbors,
    fit_metric,
    supports_missing_values,
)
from inlier._core.compiler import jit_cached
from inlier._core.compute import (
    TERM_NAN_SQUARED_DIFFERENCE,
    TERM_SQUARED_DIFFERENCE,
    compute_indexed_distances,
    compute_reconstruction_weights,
)
from inlier._data.samples import WeightedSamples
from inlier._data.scaling import compute_weighted_moments
from inlier._data.validation import check_count, check_number
from inlier._utils.typing import FloatArray, IndexArray
from inlier.calibration.scorer import ALL_MISSING_SCORE, FitResult, Scorer
from inlier.detectors.base import POSITIVE_NUMBER_CODEC, register_detector_schema
from inlier.detectors.docstrings import expand_detector_docstring
from inlier.detectors.fitting import FitContext
from inlier.detectors.knn import compute_neighbor_weights
from inlier.detectors.neighbor_base import (
    HISTORY_FIELDS,
    INDEXED_ROWS_CODEC,
    NEIGHBOR_FIELDS,
    NeighborDetector,
    has_in_sample_bias,
)

# Large enough that a row is not reconstructed too well by the neighbors whose values it imputed.
_IMPUTATION_NEIGHBOR_COUNT = 20
SHARED_PENALTY_FRACTION = 0.1


@dataclass(frozen=True)
class LocalResidualScorer(Scorer):
    """Minus the root of min |sum w_j z_j|² + ridge sum w_j² c_j, over weights with sum(w) = 1.

    z_j is the offset from the row to its j-th neighbor, and c_j is |z_j|² + 0.1 mean |z|², scaled so
    that |z_j|² / c_j averages 1. The penalty grows with distance, and a single neighbor, even an identical
    one, cannot reduce the residual to 0.
    """

    index: NeighborIndex  # its rows are complete
    duplicate_counts: FloatArray | None  # None if no row is repeated
    k: int
    ridge: float

    def find_neighbors(self, Z: FloatArray, self_indices: IndexArray | None = None) -> IndexArray:
        """Return neighbor indices, (n_queries, k). `self_indices` holds the rows to exclude, or -1."""
        if self_indices is not None:
            return _find_other_neighbors(self.index, Z, self_indices, self.k)
        return self.index.find_neighbors(Z, min(self.k, len(self.index.rows)))[1]

    def _compute_distances(
        self, queries: FloatArray, neighbors: IndexArray, precomputed: FloatArray | None = None
    ) -> FloatArray:
        """Return the Euclidean distances, (n_queries, k), of embedded queries over observed features."""
        rows = self.index.embedded_rows
        distances = (
            compute_indexed_distances(TERM_SQUARED_DIFFERENCE, queries, rows, neighbors)
            if precomputed is None
            else precomputed
        )
        if math.isnan(queries.sum()):
            observed_fractions = 1 - np.isnan(queries).mean(axis=1, keepdims=True)
            distances = distances.copy()
            is_incomplete = observed_fractions[:, 0] < 1
            rescaled = compute_indexed_distances(
                TERM_NAN_SQUARED_DIFFERENCE, queries[is_incomplete], rows, neighbors[is_incomplete]
            )
            distances[is_incomplete] = np.where(observed_fractions[is_incomplete] > 0, rescaled, 0) * np.sqrt(
                observed_fractions[is_incomplete]
            )
        return distances

    def _reconstruct_rows(
        self, queries: FloatArray, neighbors: IndexArray, distances: FloatArray
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the weights and unnormalized inverse penalties, (n_queries, k), and the residuals."""
        neighbor_weights = (
            np.empty((0, 0))
            if self.duplicate_counts is None
            else compute_neighbor_weights(self.duplicate_counts, neighbors, self.k)
        )
        _compute_inverse_penalties(
            distances, neighbor_weights, inverse_penalties := np.empty(distances.shape)
        )
        ridge = self.ridge / neighbors.shape[1]
        weights, residuals = compute_reconstruction_weights(
            queries, self.index.embedded_rows, neighbors, ridge, inverse_penalties
        )
        return weights, inverse_penalties, residuals

    def compute_residuals(
        self, Z: FloatArray, neighbors: IndexArray, distances: FloatArray | None = None
    ) -> FloatArray:
        """Return residuals, (n_queries,). Precomputed Euclidean `distances` are reused for complete rows."""
        queries = self.index.metric.embed_rows(Z)
        residuals = self._reconstruct_rows(
            queries, neighbors, self._compute_distances(queries, neighbors, distances)
        )[-1]
        return _rescale_incomplete_residuals(Z, residuals) if math.isnan(Z.sum()) else residuals

    def compute_feature_fractions(self, Z: FloatArray, neighbors: IndexArray) -> FloatArray:
        """Return each feature's fraction of the squared residual, (n_queries, n_features)."""
        queries = self.index.metric.embed_rows(Z)
        distances = self._compute_distances(queries, neighbors)
        weights, inverse_penalties, residuals = self._reconstruct_rows(queries, neighbors, distances)
        squares = np.square(distances)
        penalties = 1 / inverse_penalties
        penalties *= self.ridge * np.square(weights) * (squares / penalties).mean(axis=1, keepdims=True)
        penalties /= np.maximum(np.square(residuals), 1e-300)[:, None]
        reconstructed = sum(
            weight[:, None] * self.index.rows[column]
            for weight, column in zip(weights.T, neighbors.T, strict=True)
        )
        error_fractions = self.index.metric.compute_feature_fractions(Z, np.asarray(reconstructed))
        error_fractions *= np.maximum(1 - penalties.sum(axis=1, keepdims=True), 0)
        return error_fractions + self.index.compute_feature_contributions(Z, neighbors, penalties)

    def score(self, Z: FloatArray) -> FloatArray:
        return -self.compute_residuals(Z, self.find_neighbors(Z))

    def explain(self, Z: FloatArray) -> FloatArray:
        return self.explain_held_out(Z, None)

    def explain_held_out(self, Z: FloatArray, self_indices: IndexArray | None) -> FloatArray:
        neighbors = self.find_neighbors(Z, self_indices)
        return self.compute_feature_fractions(Z, neighbors) * self.compute_residuals(Z, neighbors)[:, None]


@jit_cached
def _compute_inverse_penalties(distances: FloatArray, neighbor_weights: FloatArray, out: FloatArray) -> None:
    """Write the inverse penalties 1 / c_j, up to a factor per query, to `out`. All are (n_queries, k).

    An empty `neighbor_weights` means uniform weights in the mean squared distance.
    """
    n_queries, k = distances.shape
    for query in range(n_queries):
        mean_square = 0.0
        max_square = 0.0
        for slot in range(k):
            square = distances[query, slot] * distances[query, slot]
            mean_square = mean_square + square * (
                neighbor_weights[query, slot] if len(neighbor_weights) else 1 / k
            )
            max_square = max(max_square, square)
        shared_penalty = SHARED_PENALTY_FRACTION * mean_square
        max_square = max(max_square + shared_penalty, 1e-300)
        for slot in range(k):
            out[query, slot] = min(
                max_square / (distances[query, slot] * distances[query, slot] + shared_penalty), 1e100
            )


def fit_residual_scorer(
    metric: DistanceMetric, rows: WeightedSamples, k: int, ridge: float
) -> LocalResidualScorer:
    index = NeighborIndex(metric, impute_from_neighbors(rows.values))
    counts = rows.duplicate_counts
    return LocalResidualScorer(index, counts if counts.max() > 1 else None, k, ridge)


def _rescale_incomplete_residuals(Z: FloatArray, residuals: FloatArray) -> FloatArray:
    observed_fractions = 1 - np.isnan(Z).mean(axis=1)
    return np.where(
        observed_fractions > 0, residuals / np.sqrt(np.maximum(observed_fractions, 1e-9)), ALL_MISSING_SCORE
    )


def _find_other_neighbors(
    index: NeighborIndex, queries: FloatArray, self_indices: IndexArray, k: int
) -> IndexArray:
    return drop_self_neighbors(*index.find_neighbors(queries, min(k + 1, len(index.rows))), self_indices)[1]


def impute_from_neighbors(values: FloatArray) -> FloatArray:
    """Impute each NaN with the mean of the nearest rows that observe it, or else with the column mean.

    Without imputation, a row with few observed values would be a near neighbor of almost any query.
    """
    is_missing = np.isnan(values)
    incomplete = np.flatnonzero(is_missing.any(axis=1))
    if not len(incomplete):
        return values
    imputed = np.where(
        is_missing, compute_weighted_moments(values, np.full(len(values), 1 / len(values)))[0], values
    )
    index = NeighborIndex(DistanceMetric("nan_euclidean"), imputed)
    donors = _find_other_neighbors(index, values[incomplete], incomplete, _IMPUTATION_NEIGHBOR_COUNT)
    totals, counts = np.zeros((2, len(incomplete), values.shape[1]))
    for donor in donors.T:
        totals += np.nan_to_num(values[donor])
        counts += ~is_missing[donor]
    has_donor = is_missing[incomplete] & (counts > 0)
    imputed[incomplete] = np.where(has_donor, totals / np.maximum(counts, 1), imputed[incomplete])
    return imputed


@expand_detector_docstring
class OneClassLLR(NeighborDetector):
    """One-class local linear reconstruction.

    The score is the negative error of reconstructing a row as a weighted mean of its nearest training rows.
    It detects rows off the manifold of the normal rows even when they are close to it. Duplicated training
    rows count as one neighbor. The residual is Euclidean regardless of the metric that selects the
    neighbors: between whitened rows for "mahalanobis", and between unit vectors for "cosine".

    Parameters
    ----------
    n_neighbors : int, default=20
        The number of neighbors in the reconstruction, capped at the number of distinct rows.
    ridge : float, default=0.2
        The penalty on a neighbor, as a fraction of its squared distance. A small ridge gives the distance
        to the neighbors' affine hull; a large one, a soft distance to the nearest row.
    $metric
    $reject_rate
    scale : {"standard", "minmax", "robust"} or None, default="standard"
        How to scale the columns, which is a step of the method; None leaves them unscaled.
    $cv
    $n_jobs

    Attributes
    ----------
    $attributes

    References
    ----------
    .. [1] Wen Haibiao, 2018: the classifier by local linear reconstruction (LLRKNN), which this adapts.

    Examples
    --------
    >>> import numpy as np
    >>> from inlier import OneClassLLR
    >>> x = np.random.default_rng(0).uniform(-1, 1, size=200)
    >>> model = OneClassLLR().fit(np.column_stack([x, x**2]))
    >>> model.predict([[0.5, 0.25], [0.5, 0.4]]).tolist()
    [1, -1]
    """

    def __init__(
        self,
        n_neighbors: int = 20,
        *,
        ridge: float = 0.2,
        metric: Any = "euclidean",
        metric_params: dict[str, Any] | None = None,
        reject_rate: float | None = 0.05,
        scale: str | None = "standard",
        cv: Any = None,
        n_jobs: int | None = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.ridge = ridge
        self.metric = metric
        self.metric_params = metric_params
        self.reject_rate = reject_rate
        self.scale = scale
        self.cv = cv
        self.n_jobs = n_jobs

    def _allows_missing(self) -> bool:
        return supports_missing_values(self.metric)

    def _fit_scorer(self, rows: WeightedSamples, context: FitContext) -> FitResult:
        k = check_count("n_neighbors", self.n_neighbors)
        ridge = check_number("ridge", self.ridge, 0)
        metric = fit_metric(self.metric, self.metric_params, rows.values, rows.weights)
        scorer = fit_residual_scorer(metric, rows, k, ridge)

        def compute_held_out_scores() -> FloatArray:
            return -scorer.compute_residuals(
                rows.values, scorer.find_neighbors(rows.values, np.arange(len(rows)))
            )

        estimate_held_out = None if has_in_sample_bias(metric, rows) else compute_held_out_scores
        return FitResult(scorer, estimate_held_out)


_RESIDUAL_CODEC = s.record(
    LocalResidualScorer,
    **NEIGHBOR_FIELDS,
    ridge=POSITIVE_NUMBER_CODEC,
    common_cost=s.constant(SHARED_PENALTY_FRACTION),
)
register_detector_schema(
    OneClassLLR,
    1,
    {"residual": (LocalResidualScorer, _RESIDUAL_CODEC)},
    HISTORY_FIELDS,
    neighbour_rows=INDEXED_ROWS_CODEC,
)
