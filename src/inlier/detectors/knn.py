"""One-class k nearest neighbors."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from inlier import _schema as s
from inlier._algorithms.neighbor_index import (
    NeighborIndex,
    compute_mean_distance,
    fit_metric,
    supports_missing_values,
)
from inlier._data.samples import WeightedSamples
from inlier._data.validation import check_count, check_fitted, check_number
from inlier._utils.typing import FloatArray, IndexArray
from inlier.calibration.scorer import FitResult, Scorer
from inlier.detectors.base import POSITIVE_NUMBER_CODEC, register_detector_schema
from inlier.detectors.docstrings import expand_detector_docstring
from inlier.detectors.fitting import FitContext
from inlier.detectors.neighbor_base import (
    HISTORY_FIELDS,
    INDEXED_ROWS_CODEC,
    NEIGHBOR_FIELDS,
    NeighborDetector,
    has_in_sample_bias,
)


def compute_neighbor_weights(duplicate_counts: FloatArray, neighbors: IndexArray, k: int) -> FloatArray:
    """Return each neighbor's fraction of the k slots, (n_queries, k), where each duplicate takes a slot."""
    neighbor_counts = duplicate_counts[neighbors]
    weights: FloatArray = np.minimum(neighbor_counts.cumsum(axis=1), k)
    weights[:, 1:] -= weights[:, :-1].copy()
    weights /= weights.sum(axis=1, keepdims=True)
    return weights


@dataclass(frozen=True)
class NeighborDistanceScorer(Scorer):
    """The negative mean distance m to the k nearest rows, divided by the mean pairwise distance M."""

    index: NeighborIndex
    duplicate_counts: FloatArray | None  # None if no row is repeated
    k: int
    mean_distance: float
    threshold_ratio: float | None

    @property
    def intrinsic_boundary(self) -> float | None:
        return None if self.threshold_ratio is None else -self.threshold_ratio

    def compute_terms(self, distances: FloatArray, neighbors: IndexArray) -> FloatArray:
        """Return each neighbor's term of m / M. distances, neighbors : (n_queries, k)."""
        if self.duplicate_counts is None:
            return distances / float(distances.shape[1] * self.mean_distance)
        weights = compute_neighbor_weights(self.duplicate_counts, neighbors, self.k)
        return np.where(weights > 0, distances, 0) * weights / self.mean_distance

    def _find_neighbors(self, Z: FloatArray) -> tuple[FloatArray, IndexArray]:
        return self.index.find_neighbors(Z, min(self.k, len(self.index.rows)))

    def score(self, Z: FloatArray) -> FloatArray:
        return np.asarray(-self.compute_terms(*self._find_neighbors(Z)).sum(axis=1))

    def explain(self, Z: FloatArray) -> FloatArray:
        distances, neighbors = self._find_neighbors(Z)
        return self.index.compute_feature_contributions(
            Z, neighbors, self.compute_terms(distances, neighbors)
        )


@expand_detector_docstring
class OneClassKNN(NeighborDetector):
    """One-class k nearest neighbors.

    A row scores -m / M: its mean distance to its k nearest training rows, over the mean distance between
    training rows. With `metric="nan_euclidean"` it takes missing values.

    Parameters
    ----------
    n_neighbors : int or "auto", default="auto"
        The number k. "auto" is a twentieth of the distinct rows, from 1 to 5.
    $metric
    ratio : float or None, default=None
        Accept a row if and only if m <= ratio * M. If set, it overrides `reject_rate`.
    $reject_rate
    $scale
    $cv
    $n_jobs

    Attributes
    ----------
    n_neighbors_ : int
        The k in use.
    mean_distance_ : float
        M, over pairs of distinct rows. With more than 500 of them and no `ratio`, it comes from a sample of
        pairs (standard error about 0.3%). For the Manhattan metric it is always exact.
    ratio_ : float
        The threshold, as a ratio.
    $attributes

    Examples
    --------
    >>> import numpy as np
    >>> from inlier import OneClassKNN
    >>> normal = np.random.default_rng(0).normal(size=(200, 2))
    >>> OneClassKNN(reject_rate=0.05).fit(normal).predict([[0.0, 0.0], [6.0, 6.0]]).tolist()
    [1, -1]
    """

    _small_sample_correction = 0.25

    def __init__(
        self,
        n_neighbors: int | str = "auto",
        *,
        metric: Any = "euclidean",
        metric_params: dict[str, Any] | None = None,
        ratio: float | None = None,
        reject_rate: float | None = 0.05,
        scale: str | None = None,
        cv: Any = None,
        n_jobs: int | None = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.metric = metric
        self.metric_params = metric_params
        self.ratio = ratio
        self.reject_rate = reject_rate
        self.scale = scale
        self.cv = cv
        self.n_jobs = n_jobs

    @property
    def ratio_(self) -> float:
        check_fitted(self)
        return -self.offset_

    def _allows_missing(self) -> bool:
        return supports_missing_values(self.metric)

    def _get_requested_reject_rate(self) -> float | None:
        return super()._get_requested_reject_rate() if self.ratio is None else None

    def _clear_boundary_parameters(self) -> None:
        self.ratio = None

    def _fit_scorer(self, rows: WeightedSamples, context: FitContext) -> FitResult:
        if self.n_neighbors == "auto":
            k = min(max(rows.unique_count // 20, 1), 5)
        elif (k := check_count("n_neighbors", self.n_neighbors)) > rows.input_count:
            raise ValueError(
                f"n_neighbors is {k}, but there are only {rows.input_count} rows; expected no more than that."
            )
        ratio = None if self.ratio is None else check_number("ratio", self.ratio, 0, brackets="[)")
        metric = fit_metric(self.metric, self.metric_params, rows.values, rows.weights)
        index = NeighborIndex(metric, rows.values)
        duplicate_counts = rows.duplicate_counts
        mean_distance = compute_mean_distance(index, rows.weights, exact=ratio is not None)
        scorer = NeighborDistanceScorer(
            index, duplicate_counts if duplicate_counts.max() > 1 else None, k, mean_distance, ratio
        )

        def compute_held_out_scores() -> FloatArray:
            return np.asarray(
                -scorer.compute_terms(*index.find_neighbors_excluding_self(min(k, len(rows) - 1))).sum(axis=1)
            )

        is_biased = has_in_sample_bias(metric, rows)
        return FitResult(
            scorer,
            None if is_biased else compute_held_out_scores,
            lambda: {"n_neighbors_": k, "mean_distance_": mean_distance},
        )


_NEIGHBOR_DISTANCE_CODEC = s.record(
    NeighborDistanceScorer,
    **NEIGHBOR_FIELDS,
    mean_distance=POSITIVE_NUMBER_CODEC,
    ratio=s.optional(s.number(low=0)).with_attribute("threshold_ratio"),
)
register_detector_schema(
    OneClassKNN,
    1,
    {"distance": (NeighborDistanceScorer, _NEIGHBOR_DISTANCE_CODEC)},
    HISTORY_FIELDS,
    neighbour_rows=INDEXED_ROWS_CODEC,
    n_neighbors=s.count(low=1),
    mean_distance=POSITIVE_NUMBER_CODEC,
)
