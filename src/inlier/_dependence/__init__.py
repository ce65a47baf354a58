"""Detection of dependence between rows, and cross-validation folds that keep dependent rows together."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from inlier import _schema as s
from inlier._core.compiler import as_readonly
from inlier._data.indexing import check_per_row_values, compute_dense_ranks, group_indices_by_label
from inlier._data.samples import WeightedSamples, prepare_samples
from inlier._data.scaling import compute_weighted_quantiles
from inlier._dependence.near_duplicates import (
    MIN_DUPLICATE_SETS,
    LazyScaledRows,
    build_lazy_scaled_rows,
    find_near_duplicates,
    label_connected_components,
    probe_neighbors,
)
from inlier._dependence.serial import (
    MAX_SAMPLE_ROWS,
    estimate_batch_window,
    estimate_serial_window,
    find_class_size,
    find_drifting_columns,
)
from inlier._utils.typing import Array, FloatArray, IndexArray

# In a series shorter than this many windows, dependence may extend beyond the measurable range.
_MIN_WINDOW_COUNT = 16
_MEDIAN_SAMPLE_SIZE = 1024


@dataclass(frozen=True)
class DependenceSummary:
    """The dependence between training rows that a fit detected.

    It is truthy if there is any. Exact duplicates are excluded, since they are always merged.

    Attributes
    ----------
    window : int
        The maximum lag at which rows are dependent; 0 if they are exchangeable. With `groups`, the lag is
        measured in groups.
    n_groups : int
        The number of distinct `groups`; 0 if none were passed.
    n_near_copies : int
        The number of distinct rows that have a near-duplicate or belong to a burst.
    n_sets : int
        The number of near-duplicate sets that those rows form.
    is_short : bool
        Whether the series has too few independent segments to calibrate `reject_rate`.
    class_size : int
        The typical number of rows per class if the rows are sorted into many classes, else 0. Such rows
        count as independent, so a model file does not store it.
    """

    window: int = 0
    n_groups: int = 0
    n_near_copies: int = 0
    n_sets: int = 0
    is_short: bool = False
    class_size: int = field(default=0, compare=False)

    def __bool__(self) -> bool:
        return bool(self.window or self.n_groups or self.n_near_copies)

    def describe(self) -> str:
        """Describe the detected dependence.

        Returns
        -------
        str
            A sentence for each finding; empty if there is none.
        """
        sentences = []
        if self.n_groups:
            sentences.append(f"The rows form {self.n_groups:,} groups, and each group is held out as a unit.")
        if self.window:
            sentences.append(
                f"{'Groups' if self.n_groups else 'Rows'} up to {self.window:,} apart in order resemble each "
                "other, so they are held out in contiguous blocks."
            )
        if self.class_size:
            sentences.append(
                f"The rows are sorted into classes of about {self.class_size:,} rows, and new rows are "
                "assumed to come from these classes. If they are sessions that will not recur, pass groups."
            )
        if self.is_short:
            sentences.append(
                "There are too few independent blocks to calibrate reject_rate: provide a longer series."
            )
        if self.n_near_copies:
            sentences.append(
                f"{self.n_near_copies:,} rows form {self.n_sets:,} sets of near-copies, and each set is held "
                "out whole."
            )
        return " ".join(sentences)


@dataclass(frozen=True)
class DependenceStructure:
    """The dependence between the rows of one table. It is truthy if any exists besides exact duplicates."""

    # Each row's unit, numbered from 0, in time order if there is a window. A fold never splits a unit.
    unit_labels: IndexArray
    # Equal for exact and near-duplicates, which user-supplied groups may spread over several units.
    duplicate_labels: IndexArray
    summary: DependenceSummary

    def __len__(self) -> int:
        return len(self.unit_labels)

    def __bool__(self) -> bool:
        return bool(self.summary)

    @property
    def window(self) -> int:
        """The maximum lag, in units, at which rows are dependent."""
        return self.summary.window

    def describe(self) -> str:
        return self.summary.describe()

    def take(self, rows: IndexArray) -> DependenceStructure:
        """Select `rows`. Unit labels are not renumbered, and `summary` still describes the entire table."""
        return replace(self, unit_labels=self.unit_labels[rows], duplicate_labels=self.duplicate_labels[rows])

    def find_independent_rows(self, rows: IndexArray) -> IndexArray:
        """Return the indices of the rows that are independent of all `rows`."""
        unit_count = int(self.unit_labels.max()) + 1
        cumulative_counts = np.append(0, np.bincount(self.unit_labels[rows], minlength=unit_count).cumsum())
        window_starts = np.maximum(self.unit_labels - self.window, 0)
        window_stops = np.minimum(self.unit_labels + self.window + 1, unit_count)
        return np.flatnonzero(
            (cumulative_counts[window_stops] == cumulative_counts[window_starts])
            & ~np.isin(self.duplicate_labels, self.duplicate_labels[rows])
        )

    def estimate_design_effect(self, scores: FloatArray) -> float:
        """Estimate the design effect for the lower half of `scores`, of shape (n_rows,).

        It is the variance of sums over units, or over segments of two windows, relative to independent rows.
        """
        if not self:
            return 1.0
        rank_deficits = np.maximum(0.5 - np.sort(scores).searchsorted(scores) / len(scores), 0)
        rank_deficits -= rank_deficits.mean()
        sums = np.bincount(self.unit_labels, rank_deficits)
        segment_length = 2 * self.window + 1
        cumulative_sums = np.pad(sums, segment_length).cumsum()
        segment_sums = cumulative_sums[segment_length:] - cumulative_sums[:-segment_length]
        # Centering removes the variance of one segment.
        variance_fraction = max(1 - segment_length / (np.count_nonzero(sums) or 1), 0.5)
        return max(
            float(
                segment_sums
                @ segment_sums
                / (segment_length * variance_fraction * (rank_deficits @ rank_deficits) + 1e-300)
            ),
            1.0,
        )


def find_dependence(
    X: FloatArray, groups: Any = None, classes: IndexArray | None = None
) -> DependenceStructure:
    """Detect serial dependence in row order, and near-duplicates and bursts in any order.

    X : (n_samples, n_features), unscaled, and may contain NaN. groups, classes : (n_samples,). With `classes`
    (codes from 0), each class is also searched separately, since a minority class has little effect overall.
    """
    rows = prepare_samples(np.ascontiguousarray(X, np.float64))
    return find_sample_dependence(
        rows, None if groups is None else check_per_row_values("groups", groups, len(X)), classes
    )


def find_sample_dependence(
    rows: WeightedSamples, groups: Array | None = None, classes: IndexArray | None = None
) -> DependenceStructure:
    """`find_dependence` for prepared samples. The result omits input rows of weight 0."""
    assert rows.inverse_indices is not None
    is_kept = slice(None) if rows.input_count == len(rows.inverse_indices) else rows.inverse_indices >= 0
    inverse = rows.inverse_indices[is_kept]
    class_indices = [] if classes is None else group_indices_by_label(classes[rows.first_indices]).values()
    table = build_lazy_scaled_rows(_center_by_class(rows.values, class_indices))
    window, set_labels, class_size = _detect_dependence(
        table, inverse if len(inverse) == len(rows) else rows.first_indices.argsort()
    )
    for row_indices in class_indices:
        if len(row_indices) < len(rows):
            class_table = replace(table, values=as_readonly(table.values[row_indices]))
            class_window, class_set_labels, _ = _detect_dependence(
                class_table, rows.first_indices[row_indices].argsort(), window
            )
            window = window or class_window
            set_labels = (
                set_labels
                if class_set_labels is None
                else _merge_sets(set_labels, row_indices, class_set_labels, len(rows))
            )
    duplicate_labels = inverse
    summary = DependenceSummary(window)
    if set_labels is not None:
        set_labels = _renumber_labels(set_labels)
        sizes = np.bincount(set_labels)
        duplicate_labels = set_labels[inverse]
        summary = DependenceSummary(window, 0, int(sizes[sizes > 1].sum()), int((sizes > 1).sum()))
    unit_labels = duplicate_labels
    if groups is None and not window:
        summary = replace(summary, class_size=class_size)
    if groups is not None:
        unit_labels = compute_dense_ranks("groups", groups[is_kept])[1]
        starts = np.sort(np.unique(unit_labels, return_index=True)[1])
        summary = replace(
            summary, window=estimate_serial_window(table, inverse[starts]), n_groups=len(starts)
        )
    if summary.window:
        unit_labels = _renumber_labels(unit_labels)
        is_short = int(unit_labels.max()) + 1 < _MIN_WINDOW_COUNT * summary.window
        # `estimate_serial_window` ignores a steadily trending column, which resembles a sort key.
        sample = table.values[inverse[:: len(inverse) // MAX_SAMPLE_ROWS + 1]]
        summary = replace(summary, is_short=is_short or bool(find_drifting_columns(sample).size))
    return DependenceStructure(unit_labels, duplicate_labels, summary)


def _detect_dependence(
    table: LazyScaledRows, order: IndexArray, known_window: int = 0
) -> tuple[int, IndexArray | None, int]:
    """Return the window, the near-duplicate labels and the sorted class size of distinct rows in `order`."""
    if len(table) < 2 * MIN_DUPLICATE_SETS:
        return 0, None, 0
    positions = np.empty(len(order), np.intp)
    probes = probe_neighbors(table)
    positions[order] = np.arange(len(order))
    window = known_window or estimate_serial_window(table, order)
    if not window:
        # With interleaved series, the lag to a row's nearest neighbor is usually a multiple of the period.
        lags = sorted(map(abs, (positions[probes.nearest_indices] - positions[probes.row_indices]).tolist()))
        stride = lags[len(lags) // 8]
        half = len(lags) // 2
        if stride > 1 and sum(lag % stride == 0 for lag in lags) > half + half // stride:
            window = estimate_serial_window(table, order, stride)
        if not window and lags[3 * len(lags) // 8] < len(order) / 8:
            window = estimate_batch_window(table, order)
    class_size = find_class_size(table, order, window) if window and not known_window else 0
    window = 0 if class_size else window
    return window, find_near_duplicates(table, probes, positions, window), class_size


def _center_by_class(values: FloatArray, class_indices: Collection[IndexArray]) -> FloatArray:
    """Subtract class medians, so that compact or sorted classes do not resemble duplicates or a series."""
    centered = values.copy() if class_indices else values
    for row_indices in class_indices:
        if len(row_indices) > 1:
            sample = values[row_indices[:_MEDIAN_SAMPLE_SIZE]]
            centered[row_indices] -= compute_weighted_quantiles(sample, np.ones(len(sample)), np.array([0.5]))
    return centered


def _merge_sets(
    labels: IndexArray | None, subset_indices: IndexArray, subset_labels: IndexArray, row_count: int
) -> IndexArray:
    """Merge the sets `labels` (row_count,) with the sets `subset_labels` of the rows `subset_indices`."""
    all_indices = np.arange(row_count)
    representatives = all_indices if labels is None else _find_first_occurrences(labels)
    return label_connected_components(
        np.append(all_indices, subset_indices),
        np.append(representatives, subset_indices[_find_first_occurrences(subset_labels)]),
        row_count,
    )


def _find_first_occurrences(labels: IndexArray) -> IndexArray:
    """Return, for each element of `labels`, the index of its first occurrence."""
    _, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return first[inverse]


def _renumber_labels(labels: IndexArray) -> IndexArray:
    """Renumber `labels` from 0 in order of first occurrence."""
    return np.unique(_find_first_occurrences(labels), return_inverse=True)[1]


DEPENDENCE_CODEC = s.record(
    DependenceSummary,
    window=s.count(),
    n_groups=s.count(),
    n_near_copies=s.count(),
    n_sets=s.count(),
    is_short=s.boolean,
)


def make_folds(
    dependence: DependenceStructure,
    n_folds: int,
    classes: IndexArray | None = None,
    rng: np.random.Generator | None = None,
) -> list[tuple[IndexArray, IndexArray]]:
    """Return up to `n_folds` pairs of (train, test) indices, in which each row is tested once.

    Rows that depend on the test rows are purged from `train`, which may therefore lack a class or be empty.
    The arguments are those of `assign_folds`.
    """
    fold_indices = assign_folds(dependence, n_folds, classes, rng)
    test_masks = (fold_indices == fold for fold in np.flatnonzero(np.bincount(fold_indices)))
    if not dependence.window and np.array_equal(dependence.unit_labels, dependence.duplicate_labels):
        return [((~is_tested).nonzero()[0], is_tested.nonzero()[0]) for is_tested in test_masks]
    return [(dependence.find_independent_rows(test), test) for test in map(np.flatnonzero, test_masks)]


def assign_folds(
    dependence: DependenceStructure,
    n_folds: int,
    classes: IndexArray | None = None,
    rng: np.random.Generator | None = None,
) -> IndexArray:
    """Return each row's fold index. Units are not split, and with a window each fold is a contiguous block.

    With `classes` (codes from 0) the folds are stratified. A class with fewer units than folds appears in
    fewer folds; scikit-learn's StratifiedGroupKFold rejects that case, and is slow with many groups. `rng`
    shuffles the units or shifts the block boundaries. Without it the assignment is deterministic.
    """
    _, units, sizes = np.unique(dependence.unit_labels, return_inverse=True, return_counts=True)
    n_folds = min(n_folds, len(sizes))
    strata = np.zeros(len(sizes), np.intp) if classes is None else _rank_rarest_classes(units, classes)
    fold_indices = np.empty(len(sizes), np.intp)
    if dependence.window or (classes is None and rng is None):
        shift_fraction = 0.0 if rng is None else rng.random()
        for stratum in np.unique(strata):
            unit_indices = np.flatnonzero(strata == stratum)
            fold_indices[np.roll(unit_indices, int(shift_fraction * len(unit_indices)))] = (
                np.arange(len(unit_indices)) * n_folds // len(unit_indices)
            )
    else:
        order = np.arange(len(sizes)) if rng is None else rng.permutation(len(sizes))
        fold_indices[np.lexsort((order, -sizes, strata))] = np.arange(len(sizes)) % n_folds
    return fold_indices[units]


def _rank_rarest_classes(units: IndexArray, classes: IndexArray) -> IndexArray:
    """Return, for each unit, the size rank of its rarest class. units, classes : (n_rows,)."""
    size_ranks = np.bincount(classes).argsort(kind="stable").argsort()
    min_ranks = np.full(units.max() + 1, len(size_ranks))
    np.minimum.at(min_ranks, units, size_ranks[classes])
    return min_ranks
