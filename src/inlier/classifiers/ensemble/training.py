"""AutoClassifier's training set: deduplication, removal of SMOTE-like rows, shuffling and folds."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from inlier._algorithms.neighbor_index import DistanceMetric, NeighborIndex
from inlier._core.compute import find_unique_rows
from inlier._data.frames import compute_canonical_column_order
from inlier._data.indexing import check_per_row_values
from inlier._data.samples import make_batch_slices
from inlier._data.scaling import fit_scaler
from inlier._dependence import DependenceStructure, assign_folds, find_dependence, make_folds
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.classifiers.labels import compute_poststratification_weights, compute_within_class_ranks

_N_SPLITS = 4
_N_ENCODING_FOLDS = 5
_MIN_UNPURGED_FRACTION = 0.5

_MIN_EXPECTED_DUPLICATES = 0.01
_MAX_DISCRETE_PATTERNS = 30

_N_NEIGHBORS = 64
_N_PROBES = 32
_MIN_CLASS_SIZE = 16
_MIN_COLUMNS = 4  # in fewer dimensions, rounded values are collinear by chance
_MIN_COLLINEAR_FRACTION = 0.2
_MAX_ANGLE = 0.02  # radians; allows for rounding after the interpolation


def deduplicate_and_shuffle_rows(
    rows: FloatArray, codes: IndexArray, weights: FloatArray | None = None
) -> tuple[IndexArray, FloatArray]:
    """Return the indices of the rows to fit, shuffled independently of the input order, and their weights.

    In discrete data, identical rows are separate cases that new rows will match too. Otherwise they are
    repeated records, which would leak the label of a held-out row, so they are merged.
    """
    first_indices, inverse = find_unique_rows(rows)
    keys = inverse * (codes.max() + 1) + codes
    _, record_rows, record_ids, duplicate_counts = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    repeats = duplicate_counts.copy()
    if _MAX_DISCRETE_PATTERNS < len(first_indices) < len(rows):
        patterns = inverse[record_rows]
        # Identical rows with different labels must be separate cases.
        repeated = np.flatnonzero((duplicate_counts > 1) & (np.bincount(patterns)[patterns] == 1))
        repeats[repeated[~_is_chance_duplicate(rows, record_rows[repeated], duplicate_counts[repeated])]] = 1
    order = np.random.default_rng(0).permutation(repeats.sum())
    # Separate cases keep their input indices, since they may belong to different groups.
    by_record = np.argsort(record_ids, kind="stable")
    selected = by_record[compute_within_class_ranks(record_ids[by_record]) < repeats[record_ids[by_record]]][
        order
    ]
    row_weights = (np.bincount(record_ids, weights) / repeats)[record_ids[selected]]
    return selected, row_weights / row_weights.mean()


def _is_chance_duplicate(rows: FloatArray, repeated: IndexArray, duplicate_counts: IndexArray) -> Array:
    """Return whether each row at the indices `repeated` could recur under independent columns.

    Value frequencies exclude the row's duplicates. repeated, duplicate_counts : (n_repeated,)
    """
    log_expected = np.full(len(repeated), np.log(len(rows)))
    for column in rows.T:
        sorted_values = np.sort(column)
        values = column[repeated]
        value_counts = sorted_values.searchsorted(values, "right") - sorted_values.searchsorted(values)
        log_expected += np.log((value_counts - duplicate_counts + 1) / (len(rows) - duplicate_counts + 1))
    return np.asarray(log_expected > np.log(_MIN_EXPECTED_DUPLICATES))


def detect_interpolated_rows(numeric_rows: FloatArray, codes: IndexArray) -> Array:
    """Return a mask of the rows that interpolate two rows of their class, as SMOTE's do.

    Such a row leaks the label of its endpoints when they are held out. The segments connect the entire class,
    so the rows cannot be held out together with their endpoints either.

    numeric_rows : (n_samples, n_numeric_features), shuffled; codes : (n_samples,)
    """
    is_interpolated = np.zeros(len(codes), bool)
    is_complete = ~np.isnan(numeric_rows).any(axis=1)
    for code in range(codes.max() + 1 if numeric_rows.shape[1] >= _MIN_COLUMNS else 0):
        members = np.flatnonzero((codes == code) & is_complete)
        if len(members) >= _MIN_CLASS_SIZE:
            is_interpolated[members] = _detect_collinear_rows(numeric_rows[members])
    return is_interpolated


def _detect_collinear_rows(rows: FloatArray) -> Array:
    """Return a mask of the `rows` (n_samples, n_features) that lie between two of their neighbors."""
    rows = fit_scaler("standard", rows, np.full(len(rows), 1 / len(rows))).transform(rows)
    is_interpolated = np.zeros(len(rows), bool)
    tolerance = _estimate_angle_tolerance(rows)
    # The endpoints of a long segment become neighbors once the rows between them are removed.
    while tolerance and len(remaining := np.flatnonzero(~is_interpolated)) > 2:
        index = NeighborIndex(DistanceMetric("euclidean"), rows[remaining])
        n_neighbors = min(_N_NEIGHBORS, len(remaining))
        for batch in make_batch_slices(len(remaining), n_neighbors * max(n_neighbors, rows.shape[1])):
            cosines = _compute_neighbor_cosines(
                index.rows[batch], index.rows[index.find_neighbors(index.rows[batch], n_neighbors)[1]]
            )
            is_interpolated[remaining[batch]] = (cosines < -np.cos(tolerance)).any(axis=(1, 2))
        if not is_interpolated[remaining].any():
            break
    return is_interpolated & ~is_interpolated.all()


def _estimate_angle_tolerance(rows: FloatArray) -> float:
    """Estimate from probe rows the angle by which rounding bends the segments; 0 if there are no segments."""
    probes = rows[:_N_PROBES]
    n_neighbors = min(_N_NEIGHBORS, len(rows))
    distances = np.einsum("rf,rf->r", rows, rows) - 2 * probes @ rows.T  # cheaper than building an index
    cosines = _compute_neighbor_cosines(
        probes, rows[distances.argpartition(n_neighbors - 1)[:, :n_neighbors]]
    )
    angles = np.arccos(np.minimum(-cosines.min(axis=(1, 2)), 1))
    if (angles < _MAX_ANGLE).mean() < _MIN_COLLINEAR_FRACTION:
        return 0
    tolerance = float(np.clip(20 * np.median(angles[angles < _MAX_ANGLE]), 1e-6, _MAX_ANGLE))
    n_within_tolerance, n_within_double = (
        np.count_nonzero(cosines < -np.cos(angle)) for angle in (tolerance, 2 * tolerance)
    )
    # On a manifold, chance collinearity doubles with the tolerance. On a line, all rows are collinear.
    is_line = (np.abs(cosines) > np.cos(2 * _MAX_ANGLE)).mean() > 0.5
    return (
        0
        if is_line or n_within_tolerance < _N_PROBES or n_within_double > 1.3 * n_within_tolerance
        else tolerance
    )


def _compute_neighbor_cosines(rows: FloatArray, neighbors: FloatArray) -> FloatArray:
    """Return the cosine at each row between each pair of its neighbors; 0 if one differs in too few columns.

    rows : (n_samples, n_features); neighbors : (n_samples, n_neighbors, n_features)
    """
    offsets = neighbors - rows[:, None]
    lengths = np.linalg.norm(offsets, axis=2, keepdims=True) + 1e-300
    offsets *= (np.count_nonzero(offsets, axis=2, keepdims=True) >= _MIN_COLUMNS) / lengths
    return np.asarray(offsets @ offsets.transpose(0, 2, 1))


@dataclass(frozen=True)
class EnsembleTrainingSet:
    """Shuffled training rows with their labels, weights and cross-validation splits."""

    rows: FloatArray  # numeric values and category codes
    category_counts: IndexArray  # number of categories in each column; -1 for numeric columns
    class_codes: IndexArray
    weights: FloatArray
    splits: list[tuple[IndexArray, IndexArray]]  # (train, test); each row is tested once
    encoding_fold_ids: IndexArray  # a second partition, for target encoding within a split
    unit_ids: IndexArray | None  # rows of one unit are dependent; None if all rows are independent
    input_indices: IndexArray  # index of each row in the input
    column_order: IndexArray  # index of each column in the input

    @property
    def n_classes(self) -> int:
        return int(self.class_codes.max()) + 1


def prepare_training_set(
    rows: FloatArray,
    category_counts: IndexArray,
    codes: IndexArray,
    weights: FloatArray | None,
    groups: Any,
    positive: int,
) -> tuple[EnsembleTrainingSet, DependenceStructure]:
    """Drop zero-weight and interpolated rows, merge duplicates, shuffle, and build the folds."""
    weighted_rows = np.arange(len(rows)) if weights is None else np.flatnonzero(weights)
    groups = None if groups is None else check_per_row_values("groups", groups, len(rows))[weighted_rows]
    order = compute_canonical_column_order(rows[weighted_rows])
    codes = codes[weighted_rows]
    values = rows[np.ix_(weighted_rows, order)]
    selected, weights = deduplicate_and_shuffle_rows(
        values, codes, None if weights is None else weights[weighted_rows]
    )
    is_interpolated = detect_interpolated_rows(
        values[np.ix_(selected, np.flatnonzero(category_counts[order] < 0))], codes[selected]
    )
    is_original = np.ones(len(values), bool)
    originals = np.flatnonzero(~is_interpolated)
    is_original[selected[is_interpolated]] = False
    weights = compute_poststratification_weights(codes[selected], weights, originals)
    selected = selected[originals]
    row_dependence = find_dependence(
        values[is_original], None if groups is None else groups[is_original], codes[is_original]
    )
    dependence = _restrict_dependence(row_dependence, (is_original.cumsum() - 1)[selected])
    values = values[selected]
    codes = codes[selected]
    weights = weights / weights.mean()
    input_indices = weighted_rows[selected]
    dependence = limit_window(dependence, codes)
    if dependence:
        _check_units(dependence.unit_labels, codes == positive)
    training = EnsembleTrainingSet(
        values,
        category_counts[order],
        codes,
        weights,
        make_folds(dependence, _N_SPLITS, codes),
        assign_folds(dependence, _N_ENCODING_FOLDS, codes),
        dependence.unit_labels if dependence else None,
        input_indices,
        order,
    )
    return training, dependence


def _restrict_dependence(dependence: DependenceStructure, records: IndexArray) -> DependenceStructure:
    """Restrict `dependence` to `records`, treating identical rows that were not merged as independent."""
    singleton_labels = np.arange(len(records))
    subset = dependence.take(records)
    if not dependence:
        return replace(subset, unit_labels=singleton_labels, duplicate_labels=singleton_labels)
    return subset if dependence.summary.n_near_copies else replace(subset, duplicate_labels=singleton_labels)


def limit_window(dependence: DependenceStructure, codes: IndexArray) -> DependenceStructure:
    """Halve the window until purging it leaves each class half of its training rows in every split.

    In a table sorted by class, a window can span a whole minority class. Its rows would then be scored by
    learners that have seen none of them, and the stacker would discard every learner.
    """

    def with_window(window: int) -> DependenceStructure:
        return replace(dependence, summary=replace(dependence.summary, window=window))

    window = dependence.window
    test_sets = [test for _, test in make_folds(dependence, _N_SPLITS, codes)] if window else []

    def count_training_rows(window: int) -> IndexArray:
        training_sets = map(with_window(window).find_independent_rows, test_sets)
        return np.array([np.bincount(codes[train], minlength=codes.max() + 1) for train in training_sets])

    min_counts = _MIN_UNPURGED_FRACTION * count_training_rows(0)
    while window > 1 and (count_training_rows(window) < min_counts).any():
        window //= 2
    return with_window(window)


def _check_units(unit_ids: IndexArray, is_positive: Array) -> None:
    """Raise if there is only one unit, and warn if all positive rows are in one unit."""
    if unit_ids.min() == unit_ids.max():
        raise ValueError("All rows are in one group, so none can be held out; expected at least two groups.")
    if is_positive.sum() > 1 and len(np.unique(unit_ids[is_positive])) == 1:
        warnings.warn(
            "All positive rows are in one group, so the recall on new groups cannot be estimated: "
            "recall_ and min_recall are unreliable. Add positive rows from other groups.",
            stacklevel=5,
        )
