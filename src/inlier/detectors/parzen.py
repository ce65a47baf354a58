"""The Parzen window density."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.optimize import minimize_scalar

from inlier import _schema as s
from inlier._algorithms.neighbor_index import DistanceMetric, NeighborIndex
from inlier._algorithms.schema import build_rows_codec
from inlier._core.compute import (
    TERM_SQUARED_DIFFERENCE,
    PairwiseFormula,
    PreparedRows,
    compute_log_kernel_sums,
    compute_log_sums_from_distances,
    compute_pairwise,
    prepare_rows,
)
from inlier._data.samples import (
    WeightedSamples,
    draw_priority_sample,
    resolve_size_limit,
    subsample_rows,
)
from inlier._data.scaling import find_constant_columns
from inlier._data.validation import check_number
from inlier._schema import exclude_caches_from_pickle
from inlier._utils.typing import FloatArray, IndexArray
from inlier.calibration.scorer import FitResult, Scorer
from inlier.detectors.base import SIZE_LIMIT_CODEC, Detector, register_detector_schema
from inlier.detectors.docstrings import expand_published_detector_docstring
from inlier.detectors.fitting import FitContext

_BANDWIDTH_PAIR_COUNT = 9_000_000
_MIN_PROBE_COUNT = 400
# From this row count, one row's influence on the bandwidth does not bias its score.
_MIN_ROWS_FOR_FIXED_BANDWIDTH = 100
_MIN_LOG_DENSITY = -1e300


@exclude_caches_from_pickle
@dataclass(frozen=True)
class ParzenScorer(Scorer):
    """The log density of a weighted sum of Gaussian kernels, one on each of `rows`."""

    rows: FloatArray
    weights: FloatArray
    bandwidth: float

    @cached_property
    def _prepared_rows(self) -> PreparedRows:
        return prepare_rows(self.rows, weights=self.weights)

    @cached_property
    def _index(self) -> NeighborIndex:
        return NeighborIndex(DistanceMetric(), self.rows)

    def find_constants(self) -> FloatArray:
        return find_constant_columns(self.rows)

    def score(self, Z: FloatArray, self_indices: IndexArray | None = None) -> FloatArray:
        """Return log densities. `self_indices` gives each query's kernel to exclude, or -1."""
        variance = self.bandwidth**2
        sums = compute_log_kernel_sums(Z, self._prepared_rows, 0.5 / variance, self_indices)
        sums -= Z.shape[1] / 2 * math.log(2 * math.pi * variance)
        return np.maximum(sums, _MIN_LOG_DENSITY)

    def explain(self, Z: FloatArray) -> FloatArray:
        distances, neighbors = self._index.find_neighbors(Z, min(5, len(self.rows)))
        exponents = np.minimum(distances / self.bandwidth, 1e150) ** 2 / 2
        return self._index.compute_feature_contributions(Z, neighbors, exponents / distances.shape[1])


@expand_published_detector_docstring
class ParzenDensity(Detector):
    """Kernel density estimate: the log density of a Gaussian window on each training row.

    It has no intrinsic boundary, so it needs a `reject_rate`.

    Parameters
    ----------
    bandwidth : float or "auto", default="auto"
        The windows' standard deviation. "auto" takes the one with the greatest leave-one-out likelihood,
        measured on a sample of the rows if there are over 3,000.
    sample_size : int, "auto" or None, default="auto"
        At most this many distinct rows become windows; "auto" is 50,000, and None takes them all.
    $reject_rate
    $scale
    $cv
    $n_jobs

    Attributes
    ----------
    bandwidth_ : float
        The bandwidth in use.
    $sample_size_
    $attributes

    References
    ----------
    .. [1] E. Parzen, "On estimation of a probability density function and mode", Annals of Mathematical
       Statistics, 1962.

    Examples
    --------
    $two_blobs
    >>> inlier.ParzenDensity().fit(X).predict([[12, 0], [6, 0]]).tolist()
    [1, -1]
    """

    def __init__(
        self,
        *,
        bandwidth: float | str = "auto",
        sample_size: int | str | None = "auto",
        reject_rate: float | None = 0.05,
        scale: str | None = None,
        cv: Any = None,
        n_jobs: int | None = None,
    ) -> None:
        self.bandwidth = bandwidth
        self.sample_size = sample_size
        self.reject_rate = reject_rate
        self.scale = scale
        self.cv = cv
        self.n_jobs = n_jobs

    def _fit_scorer(self, rows: WeightedSamples, context: FitContext) -> FitResult:
        sample_size = resolve_size_limit("sample_size", self.sample_size, 50_000, len(rows))
        sample, values, weights = context.warm_start.get_or_compute(subsample_rows, rows, sample_size)
        if self.bandwidth == "auto":
            bandwidth = context.warm_start.get_or_compute(_select_bandwidth, values, weights)
        else:
            bandwidth = check_number('bandwidth, if not "auto",', self.bandwidth, 1e-140, 1e140)
        scorer = ParzenScorer(values, weights, bandwidth)

        def compute_held_out_scores() -> FloatArray:
            self_indices = np.full(len(rows), -1)
            self_indices[sample] = np.arange(sample_size)
            remaining_weights = np.append(_compute_remaining_weights(weights), 1)[self_indices]
            return np.asarray(scorer.score(rows.values, self_indices) - np.log(remaining_weights))

        is_fixed = self.bandwidth != "auto" or not 2 < len(rows) < _MIN_ROWS_FOR_FIXED_BANDWIDTH
        attributes = {
            "bandwidth_": bandwidth,
            "sample_size_": sample_size if sample_size < len(rows) else None,
        }
        return FitResult(scorer, compute_held_out_scores if is_fixed else None, lambda: attributes)


def _compute_remaining_weights(weights: FloatArray) -> FloatArray:
    return np.maximum(1 - weights, 1e-16)


def _select_bandwidth(values: FloatArray, weights: FloatArray) -> float:
    """Maximize the leave-one-out likelihood. values : (n_samples, n_features); weights : (n_samples,)."""
    n_samples, n_features = values.shape
    probes, probe_weights = draw_priority_sample(
        weights, max(_MIN_PROBE_COUNT, _BANDWIDTH_PAIR_COUNT // n_samples)
    )
    prepared_rows = prepare_rows(values, weights=weights)
    squared_distances = compute_pairwise(
        PairwiseFormula(TERM_SQUARED_DIFFERENCE), values, prepared_rows, query_indices=probes, padded=True
    )
    self_pairs = np.arange(len(probes)), probes
    means = (
        np.einsum("ij,j", squared_distances[:, :n_samples], weights)
        / _compute_remaining_weights(weights)[probes]
    )
    squared_distances[self_pairs] = squared_distances[:, n_samples:] = np.inf
    nearest = squared_distances.min(axis=1)
    # Duplicates carry no information on distances to new rows, so cap each row's weight.
    probe_weights = np.minimum(probe_weights, 4 * np.median(probe_weights))
    # One gross outlier would determine the bandwidth: exclude rows far beyond the median pairwise distance.
    probe_weights = probe_weights * (
        nearest
        <= 1e4
        * np.median(np.partition(squared_distances[:64], (n_samples - 2) // 2)[:, (n_samples - 2) // 2])
    )
    probe_weights /= probe_weights.sum()

    def compute_loss(log_variance: float) -> float:
        sums = compute_log_sums_from_distances(
            squared_distances, prepared_rows, 0.5 * math.exp(-log_variance)
        )
        return float(n_features * log_variance / 2 - probe_weights @ np.maximum(sums, _MIN_LOG_DENSITY))

    # The optimal variance is a weighted mean of the squared distances, divided by n_features.
    low, high = (
        math.log(max(float(probe_weights @ bounds) / n_features, 1e-280)) for bounds in (nearest, means)
    )
    best = minimize_scalar(compute_loss, bounds=(low, max(low, high) + 1e-9), options={"xatol": 2e-3}).x
    return math.exp(best / 2)


_BANDWIDTH_CODEC = s.number(low=1e-141, high=1e141)
_PARZEN_CODEC = s.record(
    ParzenScorer,
    rows=build_rows_codec("windows"),
    weights=s.floats("windows", above=0),
    bandwidth=_BANDWIDTH_CODEC,
)
register_detector_schema(
    ParzenDensity,
    1,
    {"windows": (ParzenScorer, _PARZEN_CODEC)},
    bandwidth=_BANDWIDTH_CODEC,
    sample_size=SIZE_LIMIT_CODEC,
)
