"""A subject's template: its rows in the cohort's coordinates, and the distances of claims from them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from inlier._core.compute import restore_constants
from inlier._data.encoding import ColumnEncoding
from inlier._dependence import DependenceStructure, find_dependence, make_folds
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.subjects.cohort_transform import NOISE_FLOOR, CohortTransform
from inlier.subjects.residuals import compute_log_residuals
from inlier.subjects.samples import SubjectRows

# Chosen on keystrokes, where the error rate is insensitive to each of these three.
_POWER_MEAN_EXPONENT = 6  # a power mean with exponent -6 is dominated by the nearest few rows
_RECENCY_DECAY = 3  # the first row has e^-3 of the last row's weight, since subjects drift
_PRIOR_ROW_COUNT = 5  # the weight, in rows, of the pooled variance in a subject's variance
MAX_HELD_OUT_ROWS = 200
SUBJECT_FOLD_COUNT = 5
_MIN_DEPENDENCE_ROWS = 8  # with fewer rows, serial dependence is not statistically detectable
_PAIR_BATCH_SIZE = 1_000_000
_RESIDUAL_ROW_COUNT = 15  # bounds the cost of a subject's first check


@dataclass(frozen=True)
class ClaimBatch:
    """Transformed rows, with the cached quantities that do not depend on the claimed subject."""

    rows: SubjectRows
    points: FloatArray
    transform: CohortTransform

    @classmethod
    def from_rows(cls, rows: SubjectRows, transform: CohortTransform) -> ClaimBatch:
        return cls(rows, transform.transform(rows.values), transform)

    @cached_property
    def cohort_distances(self) -> FloatArray:
        return self.transform.compute_cohort_distances(self.points)

    @cached_property
    def residuals(self) -> FloatArray:
        return compute_log_residuals(self.rows.values, self.transform.normal_scores)


class ScoreComponents(NamedTuple):
    """The inputs of each claim's score. Distances, peaks and residuals are logarithms."""

    distances: FloatArray
    cohort_distances: FloatArray
    peak_deviations: FloatArray  # the largest deviation of one value, in the subject's standard deviations
    is_new_category: Array  # (n_claims, n_categorical)
    residuals: FloatArray  # from the nearest row that population statistics alone can produce
    subject_residuals: FloatArray  # the median residual of the claimed subject's rows


@dataclass(frozen=True)
class SubjectTemplate:
    """One subject's transformed rows, with per-feature `scales` and per-row recency `weights`."""

    transform: CohortTransform
    enrolled_batch: ClaimBatch
    ignored_mask: Array | None  # the columns missing in most of the subject's rows, which are not scored
    scales: FloatArray
    points: FloatArray
    weights: FloatArray

    @classmethod
    def from_rows(cls, rows: SubjectRows, transform: CohortTransform) -> SubjectTemplate:
        row_count = len(rows)
        has_missing = np.isnan(rows.values).any()
        ignored_mask = ~rows.compute_required_mask() if has_missing else None
        enrolled_batch = ClaimBatch.from_rows(impute_subject_rows(rows) if has_missing else rows, transform)
        pooled_variances = transform.point_variances + 1e-200
        scales = np.sqrt(pooled_variances) / _estimate_moments(enrolled_batch.points, pooled_variances)[1]
        weights = np.exp(_RECENCY_DECAY / row_count * np.arange(row_count))
        return cls(transform, enrolled_batch, ignored_mask, scales, enrolled_batch.points * scales, weights)

    def _mask_ignored_columns(self, claims: ClaimBatch) -> ClaimBatch:
        if self.ignored_mask is None or not self.ignored_mask.any():
            return claims
        values = np.where(self.ignored_mask, np.nan, claims.rows.values)
        return ClaimBatch.from_rows(replace(claims.rows, values=values), self.transform)

    @property
    def _n_scored_features(self) -> int:
        """The number of scored columns. Dividing by it keeps ignored columns from shrinking distances."""
        return (
            self.transform.n_varying_features
            if self.ignored_mask is None
            else self.transform.count_varying_features(~self.ignored_mask)
        )

    def _compute_pair_distances(self, points: FloatArray) -> FloatArray:
        """Return mean Manhattan distances from `points`, (n_claims, n_features), to each enrolled row."""
        return np.asarray(cdist(points * self.scales, self.points, "cityblock") / self._n_scored_features)

    @property
    def _duplicate_distance(self) -> float:
        """The distance that defines near-duplicates. At most 2 in 10,000 pairs are so close by chance."""
        return float(NOISE_FLOOR ** max(1, 4 / self._n_scored_features))

    def drop_near_duplicates(self) -> SubjectRows:
        is_near = self._compute_pair_distances(self.enrolled_batch.points) <= self._duplicate_distance
        return self.enrolled_batch.rows.take(~np.triu(is_near, 1).any(axis=1))

    def compute_distances(
        self, claims: ClaimBatch, allowed_mask: Array | bool | None = None
    ) -> tuple[FloatArray, FloatArray]:
        """Return each claim's log distance to the subject, and to the cohort.

        `allowed_mask` is (n_claims, n_rows), or True for all rows. With it, a claim uses only allowed rows
        that are not its near-duplicates, and gets NaN if there are none.
        """
        claims = self._mask_ignored_columns(claims)
        batch_size = _PAIR_BATCH_SIZE // len(self.points) + 1
        means = np.empty(len(claims.points))
        for start in range(0, len(means), batch_size):
            pair_distances = self._compute_pair_distances(claims.points[start : start + batch_size])
            inverse_powers = (pair_distances + NOISE_FLOOR) ** -_POWER_MEAN_EXPONENT
            if allowed_mask is None:
                means[start : start + batch_size] = inverse_powers @ self.weights / self.weights.sum()
            else:
                weights = self.weights * (allowed_mask & (pair_distances > self._duplicate_distance))
                with np.errstate(invalid="ignore"):
                    means[start : start + batch_size] = (inverse_powers * weights).sum(axis=1) / weights.sum(
                        axis=1
                    )
        if self.ignored_mask is None:
            return np.log(means) / -_POWER_MEAN_EXPONENT, claims.cohort_distances
        return np.log(means) / -_POWER_MEAN_EXPONENT, self.transform.compute_cohort_distances(
            claims.points, ~self.ignored_mask
        )

    def compute_held_out_distances(self, independence_mask: Array) -> tuple[FloatArray, FloatArray]:
        """Return the distances of the enrolled rows, each from the rows that are independent of it."""
        distances, cohort_distances = self.compute_distances(self.enrolled_batch, independence_mask)
        is_defined = ~np.isnan(distances)
        return distances[is_defined], cohort_distances[is_defined]

    def compute_score_components(
        self, claims: ClaimBatch, allowed_mask: bool | None = None
    ) -> ScoreComponents:
        peaks = np.log(np.fmax.reduce(self.compute_deviations(claims.rows), axis=1, initial=1))
        return ScoreComponents(
            *self.compute_distances(claims, allowed_mask),
            peaks,
            self._find_new_categories(claims.rows),
            self._mask_ignored_columns(claims).residuals,
            np.full(len(peaks), self._median_residual),
        )

    @cached_property
    def _median_residual(self) -> float:
        latest_rows = self.enrolled_batch.rows.values[-_RESIDUAL_ROW_COUNT:]
        return float(
            np.sort(compute_log_residuals(latest_rows, self.transform.normal_scores))[len(latest_rows) // 2]
        )

    def compute_deviations(self, rows: SubjectRows) -> FloatArray:
        """Return each value's absolute z-score under the subject's moments; NaN where ignored."""
        means, stds = self._moments
        values = rows.values
        if not self.transform.scales.all():
            values = restore_constants(values, np.where(self.transform.scales, np.nan, means))
        return np.asarray(np.abs(values - means) / stds)

    @cached_property
    def _moments(self) -> tuple[FloatArray, FloatArray]:
        return _estimate_moments(self.enrolled_batch.rows.values, self.transform.value_variances)

    @cached_property
    def _category_encodings(self) -> list[ColumnEncoding]:
        assert self.enrolled_batch.rows.categories is not None
        return [ColumnEncoding.from_values("", texts) for texts in self.enrolled_batch.rows.categories.T]

    def _find_new_categories(self, rows: SubjectRows) -> Array:
        if rows.categories is None:
            return np.zeros((len(rows), 0), np.bool_)
        columns = zip(self._category_encodings, rows.categories.T, strict=True)
        return np.array(
            [column.encode_values(texts) == len(column.categories or ()) for column, texts in columns]
        ).T

    def find_nearest_rows(self, claims: ClaimBatch, n_neighbors: int) -> IndexArray:
        return self._compute_pair_distances(self._mask_ignored_columns(claims).points).argsort(
            axis=1, kind="stable"
        )[:, :n_neighbors]

    def compute_feature_contributions(self, claims: ClaimBatch) -> FloatArray:
        """Return each column's contribution to the distance from the nearest enrolled row."""
        points = self._mask_ignored_columns(claims).points * self.scales
        return np.abs(points - self.points[self.find_nearest_rows(claims, 1)[:, 0]]) / self._n_scored_features


def impute_subject_rows(rows: SubjectRows) -> SubjectRows:
    """Hot-deck impute the required columns from the subject's other rows, and set the other columns to NaN.

    Mean imputation would underestimate the subject's variance.
    """
    is_required = rows.compute_required_mask()
    is_missing = np.isnan(rows.values)
    values = np.where(is_required, rows.values, np.nan)
    for column in np.flatnonzero(is_required & is_missing.any(axis=0)):
        missing_indices = np.flatnonzero(is_missing[:, column])
        donor_indices = np.flatnonzero(~is_missing[:, column])
        values[missing_indices, column] = values[
            donor_indices[
                (donor_indices.searchsorted(missing_indices) + len(donor_indices) // 2) % len(donor_indices)
            ],
            column,
        ]
    return replace(rows, values=values)


def detect_subject_dependence(rows: SubjectRows) -> DependenceStructure:
    return find_dependence(rows.values, rows.build_group_labels())


def make_ordered_folds(dependence: DependenceStructure) -> list[tuple[IndexArray, IndexArray]]:
    """Return contiguous folds, so that they reflect even a drift that is too small to detect."""
    _, first_indices, units = np.unique(dependence.unit_labels, return_index=True, return_inverse=True)
    return make_folds(
        replace(dependence, unit_labels=first_indices.argsort().argsort()[units]), SUBJECT_FOLD_COUNT
    )


def compute_independence_mask(rows: SubjectRows) -> Array:
    """Return an (n_rows, n_rows) mask whose entry (i, j) is true if row j may be used to test row i."""
    independence_mask = ~np.eye(len(rows), dtype=np.bool_)
    if (len(rows) >= _MIN_DEPENDENCE_ROWS or rows.groups is not None) and (
        dependence := detect_subject_dependence(rows)
    ):
        independence_mask[:] = False
        for train, test in make_ordered_folds(dependence):
            independence_mask[np.ix_(test, train)] = True
    return independence_mask


def _estimate_moments(rows: FloatArray, pooled_variances: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return each column's mean, and its standard deviation shrunk towards the pooled one."""
    means = rows.sum(axis=0) / len(rows)
    squares = np.square(rows - means).sum(axis=0) + _PRIOR_ROW_COUNT * pooled_variances
    return means, np.sqrt(squares / (len(rows) - 1 + _PRIOR_ROW_COUNT))
