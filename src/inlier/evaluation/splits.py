"""Dependence-aware train/test splits of the normal rows, and their parallel evaluation."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.utils import get_tags

from inlier._data.indexing import (
    as_float_matrix,
    as_table,
    check_per_row_values,
    check_table_values,
    compute_dense_ranks,
    count_rows,
    group_indices_by_label,
    take_table_rows,
)
from inlier._data.validation import check_count, check_number
from inlier._dependence import DependenceStructure, DependenceSummary, find_dependence
from inlier._features.text_columns import (
    DEFAULT_COLUMN_NAME,
    TextEstimator,
    compute_text_only_sketches,
    is_table,
    read_text_sequence,
    split_recurring_sets,
)
from inlier._utils.parallel import JobProgressCallback, run_jobs
from inlier._utils.tags import check_scores_separate_rows, get_final_estimator
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.evaluation.results import DetectorEvaluation, compute_period_rates, summarize_trials
from inlier.evaluation.trials import Trial, TrialSplit, build_groups_kwargs, merge_test_indices, run_trials
from inlier.subjects.model import PerSubject

EMPTY_INDICES = np.empty(0, np.intp)


class RoundSplit(NamedTuple):
    """The training and test indices of one repetition."""

    round_index: int
    train_indices: IndexArray
    test_indices: IndexArray


@dataclass(frozen=True)
class EvaluationDataset:
    """The input table, with its validated `groups` and `order`."""

    table: Any
    values: FloatArray
    groups: IndexArray | None
    unique_timestamps: Array | None  # the distinct values of `order`, ascending
    time_ranks: IndexArray | None  # each row's index into `timestamps`
    is_text: bool = False  # whether `values` are sketches of texts, which may recur

    @classmethod
    def from_inputs(cls, estimator: Any, X: Any, groups: Any, order: Any, train_first: int | None) -> Self:
        if hasattr(estimator, "__sklearn_tags__") and get_tags(estimator).input_tags.pairwise:
            raise ValueError(
                "A precomputed kernel cannot be split into rows: pass features, and name a kernel."
            )
        if train_first is not None:
            check_count("train_first", train_first, 2)
        check_scores_separate_rows(estimator)
        final = get_final_estimator(estimator)
        if isinstance(final, TextEstimator) and not is_table(X):
            X = {DEFAULT_COLUMN_NAME: np.array(read_text_sequence(X), dtype=object)}
        table = as_table(X)
        check_table_values(
            get_final_estimator(final.detector) if isinstance(final, PerSubject) else final, table
        )
        n_samples = count_rows(table)
        if groups is not None:
            groups = compute_dense_ranks("groups", check_per_row_values("groups", groups, n_samples))[1]
        sketches = compute_text_only_sketches(final, table)
        values = as_float_matrix(table) if sketches is None else sketches
        if order is None:
            return cls(table, values, groups, None, None, sketches is not None)
        timestamps, time_ranks = compute_dense_ranks("order", check_per_row_values("order", order, n_samples))
        return cls(table, values, groups, timestamps, time_ranks, sketches is not None)

    def __len__(self) -> int:
        return len(self.values)

    def sort_by_time(self, rows: IndexArray) -> IndexArray:
        return rows if self.time_ranks is None else rows[self.time_ranks[rows].argsort(kind="stable")]

    def detect_dependence(self, rows: IndexArray, classes: IndexArray | None = None) -> DependenceStructure:
        """Detect dependence among the time-ordered indices `rows`. `classes` covers the full table."""
        groups = None if self.groups is None else self.groups[rows]
        dependence = find_dependence(self.values[rows], groups, None if classes is None else classes[rows])
        return split_recurring_sets(dependence, groups is not None) if self.is_text else dependence

    def get_fit_groups(self, rows: IndexArray) -> IndexArray | None:
        """Return the `groups` to pass to `fit` for `rows`, or None if they span fewer than two groups."""
        return self.groups[rows] if self.groups is not None and np.ptp(self.groups[rows]) else None


def split_chronologically(dependence: DependenceStructure, size: float) -> tuple[IndexArray, IndexArray]:
    """Return the first `size` rows (a count or a fraction), and the later rows that do not duplicate them.

    Later rows of a training group are excluded too, unless none would remain: then the groups are concurrent,
    as machines are, and future rows will belong to the same groups.
    """
    train, later = np.split(np.arange(len(dependence)), [_resolve_train_count(size, len(dependence))])
    later = later[~np.isin(dependence.duplicate_labels[later], dependence.duplicate_labels[train])]
    is_new = ~np.isin(dependence.unit_labels[later], dependence.unit_labels[train])
    return train, later[is_new] if is_new.any() else later


def split_randomly(
    dependence: DependenceStructure, size: float, rng: np.random.Generator, phase: float = 0.0
) -> tuple[IndexArray, IndexArray]:
    """Return the rows of `size` random units (a count or a fraction), and the rows independent of them.

    Under serial dependence each side is one circular block. `phase`, in [0, 1), rotates the blocks, and the
    rows adjacent to the smaller block are removed from the larger.
    """
    units, unit_indices = np.unique(dependence.unit_labels, return_inverse=True)
    n_units = len(units)
    unit_ranks = (
        np.roll(np.arange(n_units), int(phase * n_units)) if dependence.window else rng.permutation(n_units)
    )
    is_training = unit_ranks[unit_indices] < _resolve_train_count(size, n_units)
    train = np.flatnonzero(is_training)
    test = np.flatnonzero(~is_training)
    if dependence.window and len(train) > len(test):
        return dependence.find_independent_rows(test), test
    return train, dependence.find_independent_rows(train)


def check_train_size(size: Any) -> float:
    if isinstance(size, Integral):
        return check_count("train_size, if not a fraction,", size, 2)
    return check_number("train_size, if not an integer,", size, 0, 1)


def _resolve_train_count(size: float, n_available: int) -> int:
    """Convert `size` to a count. A fraction is clipped to leave two training units and one test unit."""
    return size if isinstance(size, int) else min(max(round(size * n_available), 2), n_available - 1)


def describe_excluded_rows(count: int) -> str:
    """Return the protocol sentence that reports `count` excluded rows, or "" if there are none."""
    return f" Left out as copies of training rows, or for sharing their group: {count:,}." if count else ""


def describe_size(size: float, noun: str) -> str:
    return f"{size:,} {noun}" if isinstance(size, int) else f"{size:.0%} of the {noun}"


@dataclass
class SplitPlan:
    """Generates the splits of the normal rows, and records what the protocol description needs."""

    dataset: EvaluationDataset
    train_size: float
    n_repeats: int
    is_chronological: bool
    rng: np.random.Generator
    excluded_row_count: int = 0  # total over the splits generated so far
    dependence_summaries: list[DependenceSummary] = field(
        default_factory=list
    )  # one per call of `generate_splits`

    @classmethod
    def from_inputs(
        cls, dataset: EvaluationDataset, size: float, repeats: int, train_first: int | None, seed: int | None
    ) -> SplitPlan:
        is_chronological = dataset.time_ranks is not None or train_first is not None
        size = check_train_size(size) if train_first is None else int(train_first)
        repeats = 1 if is_chronological else check_count("repeats", repeats)
        return cls(dataset, size, repeats, is_chronological, np.random.default_rng(seed))

    def generate_splits(self, rows: IndexArray) -> Iterator[RoundSplit]:
        """Yield one split of the indices `rows` per round, skipping rounds with too few rows."""
        if not len(rows):
            return
        rows = self.dataset.sort_by_time(rows)
        dependence = self.dataset.detect_dependence(rows)
        self.dependence_summaries.append(dependence.summary)
        for round_index in range(self.n_repeats):
            if self.is_chronological:
                train, test = split_chronologically(dependence, self.train_size)
            else:
                train, test = split_randomly(
                    dependence, self.train_size, self.rng, round_index / self.n_repeats
                )
            if len(train) > 1 and len(test):
                if self.is_chronological or not dependence.window:
                    self.excluded_row_count += len(rows) - len(train) - len(test)
                yield RoundSplit(round_index, rows[train], rows[test])

    @property
    def training_set_description(self) -> str:
        if self.is_chronological:
            return f"the first {describe_size(self.train_size, 'normal rows')}"
        noun = "normal rows" if self.dataset.groups is None else "groups of normal rows"
        is_random = not any(summary.window for summary in self.dependence_summaries)
        return "a random " * is_random + describe_size(self.train_size, noun)

    @property
    def protocol_notes(self) -> str:
        """Sentences that describe the detected dependence and the excluded rows."""
        dependent = [summary for summary in self.dependence_summaries if summary]
        description = ""
        if dependent and not self.is_chronological:
            description = f" {dependent[0].describe()}"
            if len(self.dependence_summaries) > 1:
                description = (
                    f" For {len(dependent):,} of {len(self.dependence_summaries):,} subjects, rows that "
                    "depend on each other are held out together."
                )
        return description + describe_excluded_rows(self.excluded_row_count)

    @property
    def test_set_qualifier(self) -> str:
        return "later" if self.is_chronological else "other"

    @property
    def repeats_suffix(self) -> str:
        return f"; {self.n_repeats} rounds" if self.n_repeats > 1 else ""

    @property
    def requirement_description(self) -> str:
        description = (
            f"to learn from {self.training_set_description} (at least two) "
            "and test on another that does not depend on them"
        )
        return description + (
            f". {self.dependence_summaries[0].describe()[:-1]}"
            if len(self.dependence_summaries) == 1 and self.dependence_summaries[0]
            else ""
        )


def compute_normal_mask(y: Any, normal: Any, n_samples: int) -> Array:
    """Return a mask of the `n_samples` rows whose label is `normal` (+1 if None); all rows if `y` is None."""
    if y is None:
        return np.ones(n_samples, np.bool_)
    labels = check_per_row_values("y", y, n_samples)
    if normal is None and (labels.dtype.kind not in "if" or not (np.abs(labels) == 1).all()):
        raise ValueError(
            "y must be +1 (normal) or -1 (anomaly); for other labels, name the normal one with normal=."
        )
    is_normal = np.asarray(labels == (1 if normal is None else normal))
    if not is_normal.any():
        label_list = ", ".join(map(repr, list(group_indices_by_label(labels))[:10]))
        raise ValueError(
            f"No row has the normal label {1 if normal is None else normal!r}; y holds {label_list}."
        )
    return is_normal


def run_splits(
    detector: Any,
    dataset: EvaluationDataset,
    jobs: list[list[TrialSplit]],
    n_jobs: int | None,
    progress: JobProgressCallback,
) -> list[list[Trial]]:
    """Run one trial per split, with `jobs` in parallel. A job's splits differ only in their anomalies."""
    table = dataset.table

    def build_arguments(splits: list[TrialSplit]) -> tuple[Any, ...]:
        train_indices = splits[0].train_indices
        groups_kwargs = build_groups_kwargs(detector, dataset.get_fit_groups(train_indices))
        fit_arguments = [
            groups_kwargs | {"anomalies": take_table_rows(table, split.known_anomaly_indices)}
            if len(split.known_anomaly_indices)
            else groups_kwargs
            for split in splits
        ]
        return (
            detector,
            splits,
            take_table_rows(table, train_indices),
            take_table_rows(table, merge_test_indices(splits)),
            fit_arguments,
        )

    return run_jobs(run_trials, map(build_arguments, jobs), len(jobs), n_jobs, progress)


def build_detector_evaluation(
    trials: list[Trial],
    plan: SplitPlan,
    protocol: str,
    skipped: tuple[Any, ...],
    positions: IndexArray | None = None,
) -> DetectorEvaluation:
    """Aggregate `trials`. positions : (n_samples,), the index of each row within its subject."""
    dataset = plan.dataset
    timestamps = dataset.unique_timestamps
    time_ranks = dataset.time_ranks
    unit = "date" if timestamps is not None and timestamps.dtype.kind == "M" else "value of order"
    if timestamps is None or time_ranks is None:
        # Without `order`, a row's time is its 1-based number within its subject.
        timestamps = np.arange(1, len(dataset) + 1)
        unit = "row number" if positions is None else "row number within the subject"
        time_ranks = np.arange(len(dataset)) if positions is None else positions
    periods = compute_period_rates(trials, timestamps, time_ranks) if plan.is_chronological else ()
    protocol += plan.protocol_notes
    return DetectorEvaluation(protocol, *summarize_trials(trials), skipped, periods, tuple(trials), unit)
