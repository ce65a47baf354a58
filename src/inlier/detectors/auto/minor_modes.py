"""Minor modes: clusters that are separated from the other training rows and hold at least 3% of them.

Such a mode is far from the center and sparse, so its rows would account for most false positives. Their
anomaly score is therefore capped by the larger of two deviations, each relative to its quantile in the mode:
the residual, and the distance from the mode's landmarks.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from inlier._algorithms.neighbor_index import drop_self_neighbors
from inlier._core.compiler import as_readonly, jit_cached, jit_inline
from inlier._core.compute import (
    BatchedBruteForceIndex,
    SearchIndex,
    apply_sinh,
    build_batched_index,
    compute_ward_linkage,
)
from inlier._schema import exclude_caches_from_pickle
from inlier._utils.parallel import map_parallel
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.calibration.scorer import ALL_MISSING_SCORE

MIN_MODE_FRACTION = 0.03
# The quantile at which a mode's scores are matched to those of all rows. Four rows suffice to estimate it.
MODE_MATCHING_QUANTILE = 0.8
# Below that quantile, a mode's scores decrease with this exponent, which is enough to preserve their order.
MODE_INTERIOR_EXPONENT = 1 / 8
# A mode's size is estimated on landmarks and may miss a row, so a slightly smaller one is accepted.
_MIN_ASSIGNED_FRACTION = 0.9 * MIN_MODE_FRACTION
# This many of a member's nearest neighbors must belong to its mode: all the others, in the smallest mode.
_MODE_NEIGHBOR_COUNT = 6
# Benchmark: with more violations or a smaller margin, contaminating anomalies and tails are taken for modes.
_MAX_VIOLATIONS = 2
_SEPARATION_MARGIN = 3.0
_MIN_MODE_SIZE = 3
_ROW_BATCH_SIZE = 1024
_MAX_BRUTE_FORCE_CELLS = 2**15  # larger landmark tables are searched faster in float32
# A Gaussian column's gain, which preserves the relative weight of categories, and its median deviation.
GAUSSIAN_GAIN = 1 / 3
GAUSSIAN_MEDIAN_DEVIATION = 0.42


@exclude_caches_from_pickle
@dataclass(frozen=True)
class MinorModes:
    """The landmarks and per-row scales that cap the anomaly score inside minor modes."""

    gains: FloatArray  # of the `TailScaler`
    feature_weights: FloatArray  # of the features that the `TailScaler` produced
    landmarks: FloatArray  # with the asinh transform inverted
    # (n_training_rows, 2): the reciprocal of each deviation's quantile in the row's mode; infinite if none.
    inverse_scales: FloatArray
    reference_score: float  # the anomaly score at `MODE_MATCHING_QUANTILE`

    def compute_score_caps(self, deviations: FloatArray, nearest_rows: IndexArray) -> FloatArray:
        """Return upper bounds on the anomaly score. deviations : (n_queries, 2); nearest_rows : (n_queries,).

        A mode is brought within the threshold but still ranks high, since anomalies may resemble it.
        """
        with np.errstate(over="ignore", invalid="ignore"):
            ratios = np.maximum(*(self.inverse_scales[nearest_rows] * deviations).T)
            return np.asarray(self.reference_score * np.maximum(ratios, ratios**MODE_INTERIOR_EXPONENT))

    def find_cap_candidates(self, anomaly_scores: FloatArray, residuals: FloatArray) -> IndexArray:
        """Return the indices of the rows that a cap may affect. The residual alone excludes most, cheaply."""
        min_caps = self.reference_score * (self._min_inverse_scale * residuals) ** MODE_INTERIOR_EXPONENT
        return ((anomaly_scores > min_caps) & (residuals < ALL_MISSING_SCORE)).nonzero()[0]

    @cached_property
    def _min_inverse_scale(self) -> float:
        return min(float(self.inverse_scales[:, 0].min()), 1e100)

    def find_landmarks(
        self, Z: FloatArray, self_indices: IndexArray | None = None
    ) -> tuple[FloatArray, IndexArray]:
        """Return the distances and indices of the two nearest landmarks, excluding `self_indices`."""
        linearized = _invert_asinh(Z, self.gains, self.feature_weights)
        model_indices = np.zeros(len(Z), np.intp)
        if self.landmarks.size <= _MAX_BRUTE_FORCE_CELLS:
            return self.landmark_index.find_neighbors(
                linearized, model_indices, model_indices - 1 if self_indices is None else self_indices, 2
            )
        if self_indices is None:
            return self._search_index.find_neighbors(linearized, 2)
        return drop_self_neighbors(*self._search_index.find_neighbors(linearized, 3), self_indices)

    @cached_property
    def _search_index(self) -> SearchIndex:
        return SearchIndex(self.landmarks)

    @cached_property
    def landmark_index(self) -> BatchedBruteForceIndex:
        return build_batched_index(self.landmarks[None], np.ones((1, len(self.landmarks))))


def compute_mode_deviations(distances: FloatArray, residuals: FloatArray, peaks: FloatArray) -> FloatArray:
    """Return (n_queries, 2): the residual and the mean of the two landmark `distances`, times `peaks`."""
    with np.errstate(over="ignore", invalid="ignore"):
        return (np.array([residuals, (distances[:, 0] + distances[:, 1]) / 2]) * peaks).T


def build_minor_modes(
    landmarks: FloatArray, gains: FloatArray, inverse_scales: FloatArray, reference_score: float
) -> MinorModes:
    linearized, weights = _linearize_stack(landmarks[None], np.ones((1, len(landmarks))), gains[None])
    return MinorModes(gains, weights[0], linearized[0], inverse_scales, reference_score)


def find_stacked_mode_landmarks(
    rows: FloatArray, landmark_weights: FloatArray, gains: FloatArray, Z: FloatArray, tables: IndexArray
) -> tuple[FloatArray, IndexArray]:
    """Apply `build_minor_modes` and `find_landmarks` to a stack of tables, (n_tables, n_rows, n_features)."""
    linearized, weights = _linearize_stack(rows, landmark_weights, gains)
    queries = _invert_asinh(Z, gains[tables], weights[tables])
    return build_batched_index(linearized, landmark_weights).find_neighbors(
        queries, tables, np.full(len(Z), -1), 2
    )


def _linearize_stack(
    rows: FloatArray, landmark_weights: FloatArray, gains: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return `rows`, (n_tables, n_rows, n_features), with the asinh inverted, and the feature weights.

    A mode inflates the mean deviation by which its column was scaled; the median deviation corrects that.
    """
    linearized = _invert_asinh(rows, gains[:, None], 1.0)
    linear = linearized[..., : gains.shape[1]]
    absolute_values = np.abs(linear.swapaxes(1, 2), order="C")
    absolute_values.swapaxes(1, 2)[landmark_weights == 0] = np.inf
    absolute_values.sort()
    tables = np.arange(len(rows))
    counts = (landmark_weights > 0).sum(axis=1)
    deviations = (absolute_values[tables, :, (counts - 1) // 2] + absolute_values[tables, :, counts // 2]) / 2
    weights = (
        GAUSSIAN_GAIN
        * GAUSSIAN_MEDIAN_DEVIATION
        / deviations.clip(GAUSSIAN_MEDIAN_DEVIATION / 2, GAUSSIAN_MEDIAN_DEVIATION)
    )
    linear *= weights[:, None]
    return linearized, weights


def _invert_asinh(Z: FloatArray, gains: FloatArray, weights: FloatArray | float) -> FloatArray:
    """Invert the asinh on the leading features, since it compresses a mode separated in one column."""
    linear = np.divide(Z[..., : gains.shape[-1]], gains, order="C")
    apply_sinh(linear)
    linear *= weights
    return linear if linear.shape == Z.shape else np.concatenate([linear, Z[..., gains.shape[-1] :]], axis=-1)


def find_minor_modes(
    modes: MinorModes, landmark_weights: FloatArray, is_high: Array, rows: FloatArray, weights: FloatArray
) -> Iterator[IndexArray]:
    """Yield the row indices of each mode in which at least a third of the landmarks are marked `is_high`.

    The candidate modes are the nodes of the Ward tree on the landmarks.
    """
    landmark_count = len(landmark_weights)
    nearest_rows = None
    if landmark_count <= 2 * _MIN_MODE_SIZE:
        return
    ones = np.ones(landmark_count)
    squared_distances = modes.landmark_index.compute_squared_distances(
        modes.landmarks, np.zeros(landmark_count, np.intp)
    )
    merges = as_readonly(compute_ward_linkage(squared_distances.copy(), ones)[0][::-1], np.intp)
    groups = np.zeros((landmark_count - 1, landmark_count), np.bool_)
    totals = np.array([ones, landmark_weights, is_high])
    _mark_mode_candidates(
        squared_distances, merges, len(rows) / landmark_count, np.arange(landmark_count), totals, groups
    )
    for group in groups[groups.any(axis=1)]:
        if nearest_rows is None:
            batches = [
                rows[start : start + _ROW_BATCH_SIZE] for start in range(0, len(rows), _ROW_BATCH_SIZE)
            ]
            results = map_parallel(modes.find_landmarks, batches, 2 * len(batches[0]) * modes.landmarks.size)
            nearest_rows = np.concatenate([indices[:, 0] for _, indices in results])
        members = np.flatnonzero(group[nearest_rows])
        if weights[members].sum() >= _MIN_ASSIGNED_FRACTION:
            yield members


@jit_cached
def _mark_mode_candidates(
    squared_distances: FloatArray,
    merges: IndexArray,
    rows_per_landmark: float,
    labels: IndexArray,
    totals: FloatArray,
    groups: Array,
) -> None:
    """Mark in `groups`, (n_merges, n_landmarks), the members of each merge that qualifies as a mode.

    totals : (3, n_landmarks); each label's size, weight and count of high scores, updated in place.
    """
    for merge in range(len(merges)):
        merged_label = labels[merges[merge, 0]]
        label = labels[merges[merge, 1]]
        for landmark in range(len(labels)):
            labels[landmark] = label if labels[landmark] == merged_label else labels[landmark]
        for field in range(3):
            totals[field, label] += totals[field, merged_label]
        size = int(totals[0, label])
        weight = totals[1, label]
        high_count = totals[2, label]
        is_candidate = (
            size >= _MIN_MODE_SIZE and 3 * high_count >= size and MIN_MODE_FRACTION / 2 < weight < 0.5
        )
        # Small groups are more likely to form by chance, so they need a wider margin.
        if is_candidate and _is_separated(
            squared_distances, labels, label, size, 1 + _SEPARATION_MARGIN / (size * rows_per_landmark)
        ):
            for landmark in range(len(labels)):
                groups[merge, landmark] = labels[landmark] == label


@jit_inline
def _is_separated(
    squared_distances: FloatArray, labels: IndexArray, label: int, size: int, margin: float
) -> bool:
    """Return whether nearly all members have their nearest neighbors in the cluster, half by `margin`."""
    neighbor_count = min(size - 1, _MODE_NEIGHBOR_COUNT)
    violation_count = 0
    margin_violation_count = 0
    for member in range(len(labels)):
        if labels[member] != label:
            continue
        nearest_outside = np.inf
        nearer_count = 0
        margin_count = 0
        for other in range(len(labels)):
            nearest_outside = min(
                nearest_outside, np.inf if labels[other] == label else squared_distances[member, other]
            )
        for other in range(len(labels)):  # includes the member itself
            square = max(squared_distances[member, other], 1e-200)
            nearer_count += square < nearest_outside
            margin_count += square * margin * margin < nearest_outside
        violation_count = violation_count + (nearer_count <= neighbor_count)
        margin_violation_count = margin_violation_count + (margin_count <= neighbor_count)
        if (
            violation_count > min(size // (_MODE_NEIGHBOR_COUNT + 1), _MAX_VIOLATIONS)
            or margin_violation_count > size // 2
        ):
            return False
    return True
