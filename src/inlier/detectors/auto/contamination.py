"""Contaminated training data: trimming, trust weights, and an estimate of the contaminated fraction."""

from collections.abc import Callable

import numpy as np

from inlier._data.samples import WeightedSamples
from inlier._data.scaling import compute_weighted_quantiles
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.calibration.scorer import RowTransformer
from inlier.detectors.auto.factors import Landmarks, estimate_center, select_landmarks
from inlier.detectors.auto.minor_modes import build_minor_modes, find_minor_modes
from inlier.detectors.llr import impute_from_neighbors

# With contamination, a cluster needs this fraction of the rows to count as a normal mode. Most benchmark
# tables contain a smaller fraction of anomalies.
MAX_ANOMALY_CLUSTER_FRACTION = 0.08
MIN_RETAINED_ROWS = 5
_MIN_DUPLICATE_COUNT = 5
_RESCALING_ITERATIONS = 3
# Benchmark: trust decreases linearly from 1 to 0 between these quantiles of isolation.
_TRUST_QUANTILES = np.array([0.7, 0.9])
# Benchmark: the nearest landmarks' share in a row's isolation. The interior of an anomalous cluster is less
# isolated than its border, and would otherwise keep its trust.
_NEIGHBOR_SHARE = 2 / 3
_SMOOTHING_NEIGHBOR_COUNT = 5
# Benchmark: the null distribution of the log scores is the exponential tail through these two quantiles. A
# Gaussian tail, or a test nearer the bulk, doubles the estimate and adds as much to false rejections.
_NULL_QUANTILES = np.array([0.5, 0.8])
_MAX_NULL_TAIL_PROBABILITY = 0.01
_STANDARD_ERROR_COUNT = 2

type TransformerFitter = Callable[[WeightedSamples], RowTransformer]


def _compute_isolation_radii(
    rows: WeightedSamples, transformer: RowTransformer, coverage_fraction: float
) -> tuple[FloatArray, FloatArray, Landmarks]:
    """Return each row's held-out coverage radius, the scaled and imputed rows, and their landmarks."""
    values = impute_from_neighbors(transformer.transform(rows.values))
    landmarks = select_landmarks(values, rows.weights, estimate_center(values), coverage_fraction)
    return landmarks.compute_coverage_radii(values, np.arange(len(rows)))[0], values, landmarks


def select_retained_rows(
    rows: WeightedSamples, fraction: float, max_cluster_fraction: float, fit_transformer: TransformerFitter
) -> IndexArray:
    """Return the indices of `rows` that remain after trimming the most isolated `fraction`.

    Anomalies inflate the scale estimates, so each iteration refits the scaler without the rows last trimmed.
    """
    row_indices = retained = np.arange(len(rows))
    for _ in range(_RESCALING_ITERATIONS if fraction and len(rows) > MIN_RETAINED_ROWS else 0):
        radii = _compute_isolation_radii(rows, fit_transformer(rows.take(retained)), max_cluster_fraction)[0]
        retained = np.setdiff1d(
            row_indices, select_most_anomalous(radii, rows, fraction, max_cluster_fraction)
        )
    return retained


def select_most_anomalous(
    anomaly_scores: FloatArray, rows: WeightedSamples, fraction: float, max_cluster_fraction: float
) -> IndexArray:
    """Return the most anomalous rows, in order, whose total weight is closest to `fraction`."""
    order = np.argsort(-anomaly_scores, kind="stable")[:-MIN_RETAINED_ROWS]
    order = order[~is_frequent_duplicate(rows, max_cluster_fraction)[order]]
    weight_midpoints = rows.weights[order].cumsum() - rows.weights[order] / 2
    return order[: np.count_nonzero(weight_midpoints < fraction - 1e-12)]


def is_frequent_duplicate(rows: WeightedSamples, fraction: float = MAX_ANOMALY_CLUSTER_FRACTION) -> Array:
    """Return a mask of the rows duplicated often enough to be a normal mode, such as an idle machine."""
    return (rows.weights > fraction) & (rows.duplicate_counts >= _MIN_DUPLICATE_COUNT)


def _compute_quantile_ranks(values: FloatArray, weights: FloatArray) -> FloatArray:
    """Return each value's weighted mid-rank in (0, 1). Equal values share a rank."""
    inverse = np.unique(values, return_inverse=True)[1]
    totals = np.bincount(inverse, weights)
    return np.asarray((totals.cumsum() - totals / 2)[inverse] / totals.sum())


def compute_trust_weights(
    rows: WeightedSamples, excluded_fraction: float, fit_transformer: TransformerFitter
) -> FloatArray:
    """Return each row's trust in [0, 1], which decreases with its isolation and that of its neighbors.

    The rows of a separated cluster above `MAX_ANOMALY_CLUSTER_FRACTION` are ranked among themselves.
    `excluded_fraction` of the table is already absent from `rows`, and counts towards the rows of trust 0.
    """
    trust = np.ones(len(rows))
    if len(rows) <= 2 * MIN_RETAINED_ROWS:
        return trust
    low, high = _TRUST_QUANTILES / (1 - excluded_fraction)
    is_frequent = is_frequent_duplicate(rows)
    modes: list[IndexArray] = []
    for iteration in range(_RESCALING_ITERATIONS):
        radii, values, landmarks = _compute_isolation_radii(
            rows, fit_transformer(rows.take(np.flatnonzero(trust))), MAX_ANOMALY_CLUSTER_FRACTION
        )
        # The held-out radius of a frequent duplicate omits its copies, which alone cover the fraction.
        log_radii = np.log(np.maximum(np.where(is_frequent, radii.min(), radii), 1e-12))
        neighbors = landmarks.find_neighbors(
            values,
            landmarks.find_landmark_indices(np.arange(len(rows))),
            min(_SMOOTHING_NEIGHBOR_COUNT, len(landmarks.rows) - 1),
        )[1]
        neighbor_means = log_radii[landmarks.training_indices][neighbors].mean(axis=1)
        isolation = (1 - _NEIGHBOR_SHARE) * log_radii + _NEIGHBOR_SHARE * neighbor_means
        ranks = _compute_quantile_ranks(isolation, rows.weights)
        if iteration == 0:
            modes = _find_normal_modes(values, rows.weights, landmarks, ranks > low)
        is_majority = np.ones(len(rows), np.bool_)
        for members in modes:
            is_majority[members] = False
        for members in *modes, np.flatnonzero(is_majority):
            ranks[members] = _compute_quantile_ranks(isolation[members], rows.weights[members])
        trust = np.clip((high - ranks) / (high - low), 0, 1)
        trust[is_frequent] = 1
        if np.count_nonzero(trust) < MIN_RETAINED_ROWS:  # a few rows have nearly all the weight
            return np.ones(len(rows))
    return trust


def _find_normal_modes(
    values: FloatArray, weights: FloatArray, landmarks: Landmarks, is_isolated: Array
) -> list[IndexArray]:
    """Return the row indices of each separated, isolated cluster that is too large to be contamination."""
    modes = build_minor_modes(landmarks.rows, np.empty(0), np.empty((0, 2)), 1.0)
    clusters = find_minor_modes(
        modes, landmarks.weights, is_isolated[landmarks.training_indices], values, weights
    )
    return [members for members in clusters if weights[members].sum() > MAX_ANOMALY_CLUSTER_FRACTION]


def estimate_contamination(anomaly_scores: FloatArray, weights: FloatArray) -> float:
    """Return the largest significant excess of the scores' upper tail over a null tail fitted to their bulk.

    This is a lower bound on the contamination: anomalies that score like the normal tail are not counted.
    """
    log_scores = np.log(np.maximum(anomaly_scores, 1e-12))
    low, high = compute_weighted_quantiles(log_scores[:, None], weights, _NULL_QUANTILES)[:, 0]
    if high - low < 1e-9:
        return 0.0
    low_tail, high_tail = 1 - _NULL_QUANTILES
    order = np.argsort(-log_scores)
    null_tails = low_tail * (high_tail / low_tail) ** np.maximum((log_scores[order] - low) / (high - low), 0)
    excess = weights[order].cumsum() - null_tails
    is_significant = (null_tails < _MAX_NULL_TAIL_PROBABILITY) & (
        excess > _STANDARD_ERROR_COUNT * np.sqrt(null_tails / len(weights))
    )
    return float(excess[is_significant].max(initial=0))
