"""VUS-PR (Paparrizos et al., VLDB 2022), with the conventions of the TSB-AD benchmark."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.signal import argrelmax

from inlier._features.windows import compute_autocovariance
from inlier._utils.typing import Array, FloatArray, IndexArray

_THRESHOLD_COUNT = 250
# TSB-AD's constants for deriving the buffer length from the autocorrelation.
_PREFIX_LENGTH = 20_000
_MIN_SEARCH_LAG = 3
_MAX_SEARCH_LAG = 400
_MIN_BUFFER_LENGTH = 6
_MAX_BUFFER_LENGTH = 303
_DEFAULT_BUFFER_LENGTH = 125


def estimate_buffer_length(series: ArrayLike) -> int:
    """Return TSB-AD's buffer length: the lag of the highest autocorrelation peak, or 125 if out of range.

    Parameters
    ----------
    series : array-like of shape (n_steps,)
        The whole series, including its training part.

    Returns
    -------
    int
        The buffer length, in steps.
    """
    values = np.asarray(series, dtype=np.float64)
    if values.ndim != 1:
        raise ValueError(f"Expected a 1-D series, got shape {values.shape}.")
    autocovariance = compute_autocovariance(values[:_PREFIX_LENGTH])[_MIN_SEARCH_LAG : _MAX_SEARCH_LAG + 1]
    (peaks,) = argrelmax(autocovariance)
    if len(peaks) == 0:
        return _DEFAULT_BUFFER_LENGTH
    lag = int(peaks[autocovariance[peaks].argmax()]) + _MIN_SEARCH_LAG
    return lag if _MIN_BUFFER_LENGTH <= lag <= _MAX_BUFFER_LENGTH else _DEFAULT_BUFFER_LENGTH


def compute_vus_pr(labels: ArrayLike, scores: ArrayLike, buffer_length: int) -> float:
    """Return the mean range-based average precision over the buffer lengths 0 to `buffer_length`.

    Parameters
    ----------
    labels : array-like of shape (n_steps,)
        1 for an anomalous step and 0 for a normal one.
    scores : array-like of shape (n_steps,)
        Anomaly scores; higher is more anomalous.
    buffer_length : int
        The largest buffer. Half of it extends each side of an anomalous range.

    Returns
    -------
    float
        The volume under the precision-recall surface, from 0 to 1.
    """
    label_array = np.asarray(labels)
    score_array = np.asarray(scores, dtype=np.float64)
    if label_array.ndim != 1 or label_array.shape != score_array.shape:
        raise ValueError(
            f"Expected 1-D labels and scores of one length, got {label_array.shape} and {score_array.shape}."
        )
    is_anomalous = label_array == 1
    if not is_anomalous.any() or not (is_anomalous | (label_array == 0)).all():
        raise ValueError(f"Expected labels of 0 and 1 with at least one 1, got {np.unique(label_array)}.")
    if np.isnan(score_array).any():
        raise ValueError(f"Expected no NaN in scores, got {np.isnan(score_array).sum()}.")
    if buffer_length < 0:
        raise ValueError(f"Expected buffer_length >= 0, got {buffer_length}.")
    return float(_compute_average_precisions(is_anomalous, score_array, np.arange(buffer_length + 1)).mean())


def find_ranges(mask: Array) -> tuple[IndexArray, IndexArray]:
    """Return the starts and the exclusive stops of the runs of True in `mask` (n_steps,)."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return edges[::2], edges[1::2]


def _compute_average_precisions(
    is_anomalous: Array, scores: FloatArray, buffer_lengths: IndexArray
) -> FloatArray:
    """Return one average precision per buffer length; `is_anomalous` and `scores` are (n_steps,).

    Each step gets the index of the first (highest) threshold that flags it, so one cumulative histogram
    gives a count at every threshold. Only steps within the largest buffer of an anomaly are visited.
    """
    step_count = len(scores)
    sorted_negatives = np.sort(-scores)
    negative_thresholds = sorted_negatives[np.linspace(0, step_count - 1, _THRESHOLD_COUNT).astype(np.intp)]
    flagged_counts = np.searchsorted(sorted_negatives, negative_thresholds, side="right")

    starts, stops = find_ranges(is_anomalous)
    ends = stops - 1
    max_margin = buffer_lengths.max() // 2
    coverage = np.zeros(step_count + 1, np.intp)
    np.add.at(coverage, np.maximum(starts - max_margin, 0), 1)
    np.add.at(coverage, np.minimum(ends + max_margin + 1, step_count), -1)
    steps = np.flatnonzero(coverage.cumsum())
    threshold_indices = np.searchsorted(negative_thresholds, -scores[steps])

    is_buffer = ~is_anomalous[steps]
    buffer_indices = threshold_indices[is_buffer]
    first_distances, second_distances = _measure_range_distances(steps[is_buffer], starts, ends)
    anomalous_counts = _accumulate_histogram(threshold_indices[~is_buffer])
    # reduceat needs the exclusive end of the last range to be a valid index.
    padded_indices = np.append(threshold_indices, _THRESHOLD_COUNT)

    average_precisions = np.empty(len(buffer_lengths))
    for index, length in enumerate(buffer_lengths):
        margin = length // 2
        is_inside = first_distances <= margin
        # A buffer weight is at least sqrt(1/2), so two overlapping buffers reach the cap of 1.
        weights = np.where(
            second_distances[is_inside] <= margin, 1.0, np.sqrt(1 - first_distances[is_inside] / length)
        )
        buffer_counts = _accumulate_histogram(buffer_indices[is_inside], weights)
        true_positives = anomalous_counts + buffer_counts
        recall = np.minimum(true_positives / (anomalous_counts[-1] + buffer_counts / 2), 1)

        is_separate = starts[1:] - ends[:-1] > 2 * margin
        merged_starts = starts[np.append(True, is_separate)] - margin
        merged_stops = ends[np.append(is_separate, True)] + margin + 1
        bounds = np.searchsorted(steps, np.column_stack([merged_starts, merged_stops]).ravel())
        detection_indices = np.minimum.reduceat(padded_indices, bounds)[::2]
        detected_fraction = _accumulate_histogram(detection_indices) / len(detection_indices)

        recall_increments = np.diff(recall * detected_fraction, prepend=0)
        average_precisions[index] = recall_increments @ (true_positives / flagged_counts)
    return average_precisions


def _measure_range_distances(steps: IndexArray, starts: IndexArray, ends: IndexArray) -> FloatArray:
    """Return the distances (2, len(steps)) from normal steps to their two nearest anomalous ranges."""
    next_range = np.searchsorted(starts, steps)
    padded_starts = np.append(starts, [np.inf, np.inf])
    padded_ends = np.append([-np.inf, -np.inf], ends)
    candidates = next_range + np.arange(2)[:, None]
    distances = np.vstack([padded_starts[candidates] - steps, steps - padded_ends[candidates]])
    return np.sort(distances, axis=0)[:2]


def _accumulate_histogram(threshold_indices: IndexArray, weights: FloatArray | None = None) -> FloatArray:
    """Return the total weight flagged at each threshold, shape (_THRESHOLD_COUNT,)."""
    return np.bincount(threshold_indices, weights, _THRESHOLD_COUNT).cumsum(dtype=np.float64)
