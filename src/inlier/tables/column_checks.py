"""Column-level checks: label leakage and excluded data in training, and distribution shift in a batch."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from inlier._data.text import normalize_label
from inlier._io.options import ColumnOptions, TableError, format_quoted_list, quote_text
from inlier._io.table import Table, compute_missing_mask
from inlier._utils.typing import Array, FloatArray
from inlier.tables.columns import ColumnSchema

MIN_SHIFT_ROWS = 10
"""The smallest batch that is tested for distribution shift."""

_LEAKAGE_SIGNIFICANCE = 0.01  # the probability of a false warning per table
_SHIFT_SIGNIFICANCE = 1e-6  # the probability that a column of a normal batch is empty or constant
_BATCH_SAMPLE_SIZE = 2000
_TRAINING_SAMPLE_SIZE = 20_000
_SIZE_SAMPLE_ROWS = 50
_MAX_ID_LENGTH = 64  # a SHA-256 digest in hexadecimal


def check_excluded_data(table: Table, columns: ColumnSchema, options: ColumnOptions) -> list[str]:
    """Reject an automatically excluded column that has more characters than all the features together.

    Subjects would be verified without most of their data. Cells short enough to be ids give a warning.
    """
    names = columns.select_by_role("text", "identifier", *["id"] * (options.id is None))
    if not names:
        return []
    sample = table[:: len(table) // _SIZE_SAMPLE_ROWS + 1]

    def compute_mean_length(name: str) -> float:
        return sum(map(len, sample.columns[name].to_texts())) / len(sample)

    name = max(names, key=compute_mean_length)
    if compute_mean_length(name) <= sum(map(compute_mean_length, columns.input_names)):
        return []
    message = (
        f"{quote_text(name)} holds most of the data, but its cells, such as "
        f"{quote_text(max(sample.columns[name].to_texts(), key=len))}, are not numbers or vectors of one "
        f"length, so it is left out. Write a vector as [0.1, 0.2, ...], or pass --ignore {quote_text(name)}."
    )
    if compute_mean_length(name) > _MAX_ID_LENGTH:
        raise TableError(f"{table.source}: column {message}")
    return [f"Column {message}"]


def detect_label_leakage(values: Mapping[str, Array], labels: Array) -> list[str]:
    """Return a warning that names the columns set only in one class, or an empty list if there are none."""
    classes = np.unique(labels, return_inverse=True)[1]
    class_sizes = np.bincount(classes)
    log_significance = np.log(_LEAKAGE_SIGNIFICANCE / max(1, len(values)))

    def is_class_specific(is_set: Array) -> bool:
        counts = np.bincount(classes[is_set], minlength=len(class_sizes))
        if np.count_nonzero(counts) != 1:
            return False
        class_index = counts.argmax()
        set_count = counts.max()
        if class_sizes[class_index] == class_sizes.max() and set_count < 0.9 * class_sizes[class_index]:
            return False  # rare values fall in the majority class by chance
        draw_indices = np.arange(set_count)
        return bool(
            np.log((class_sizes[class_index] - draw_indices) / (len(classes) - draw_indices)).sum()
            < log_significance
        )

    def matches_rarest_class(column: Array) -> bool:
        """Return whether one category occurs in all rows of the rarest class and in no other row."""
        is_rarest = classes == class_sizes.argmin()
        is_equal = column == column[is_rarest.argmax()]
        return column.dtype == object and np.array_equal(is_equal, is_rarest) and is_class_specific(is_equal)

    if len(class_sizes) < 2:
        return []
    names = [
        name
        for name, column in values.items()
        if any(map(is_class_specific, _compute_set_masks(column))) or matches_rarest_class(column)
    ]
    message = (
        f"{format_quoted_list(names, 20)} {'is' if len(names) == 1 else 'are'} set only in the rows of one "
        "class. A value that is recorded together with the label leaks it, and inflates the metrics. "
        "If that applies here, pass --ignore."
    )
    return [message] if names else []


def _compute_set_masks(column: Array) -> list[Array]:
    """Return masks of the rows where `column` is non-missing, and where it differs from a default value."""
    is_present = ~compute_missing_mask(column)
    if column.dtype == object:
        return [is_present, is_present & (column != Counter(column.tolist()).most_common(1)[0][0])]
    median = np.median(column[is_present]) if is_present.any() else 0
    return [is_present, is_present & (column != 0), is_present & (column != median)]


@dataclass(frozen=True)
class TableProfile:
    """Training statistics of each feature column, for detecting distribution shift in a batch.

    Parameters
    ----------
    column_statistics : for each column, whichever of these entries apply:
        "empty_rows" and "constant_rows", the batch sizes from which an empty or constant column is
        significant; "range", the 0.5% and 99.5% quantiles; "sizes", bounds on the median absolute value;
        "categories", the normalized labels.
    """

    column_statistics: dict[str, dict[str, Any]]

    @classmethod
    def from_values(cls, values: Mapping[str, Array], groups: Array | None = None) -> Self:
        """Profile the training rows. A batch may contain only one of the `groups`, such as subjects."""
        order = slice(None) if groups is None else np.argsort(groups.astype(str), kind="stable")
        return cls({name: _profile_column(column[order]) for name, column in values.items()})

    def detect_shifts(self, values: Mapping[str, Array]) -> dict[str, str]:
        """Return a message for each column whose distribution differs clearly from the training rows'."""
        shifts = {
            name: _describe_shift(self.column_statistics[name], column)
            for name, column in values.items()
            if len(column) >= MIN_SHIFT_ROWS and name in self.column_statistics
        }
        return {name: f"Column {quote_text(name)} {shift}" for name, shift in shifts.items() if shift}


def _profile_column(column: Array) -> dict[str, Any]:
    """Return the `column_statistics` entry of one column of shape (n_samples,)."""
    is_missing = compute_missing_mask(column)
    present = column[~is_missing]
    if not len(present):
        return {}
    longest_missing_run = _measure_longest_run(np.where(is_missing, -1, np.arange(len(column))))
    profile: dict[str, Any] = {
        "empty_rows": _compute_significant_length(is_missing.mean(), longest_missing_run)
    }
    if column.dtype == object:
        counts = Counter(present.tolist())
        # Good-Turing estimate: the fraction of singletons is the expected fraction of unseen categories.
        if sum(count == 1 for count in counts.values()) < 0.1 * len(present):
            profile["categories"] = sorted(set(map(normalize_label, counts)))
        return profile
    sample = np.sort(present[:: max(1, len(present) // _TRAINING_SAMPLE_SIZE)])
    if sample[0] < sample[-1]:
        profile["constant_rows"] = _compute_significant_length(
            _measure_longest_run(sample) / len(sample), _measure_longest_run(present)
        )
    tail_count = len(sample) // 200
    return (
        profile
        | {"range": sample[[tail_count, -1 - tail_count]].tolist()}
        | _compute_magnitude_bounds(present)
    )


def _compute_magnitude_bounds(present: FloatArray) -> dict[str, list[float]]:
    """Bound the median absolute value, to detect a unit change that stays within a skewed column's range.

    The bounds cover every block of training rows, since a log may stay in one mode for an entire batch.
    """
    magnitudes = np.abs(present[present != 0])
    blocks = magnitudes[: len(magnitudes) // MIN_SHIFT_ROWS * MIN_SHIFT_ROWS].reshape(-1, MIN_SHIFT_ROWS)
    if len(blocks) < 2:
        return {}
    log_magnitudes = np.log(blocks[:: max(1, len(magnitudes) // _TRAINING_SAMPLE_SIZE)])
    medians = np.median(log_magnitudes, axis=1)
    margin = max(np.log(1.5), log_magnitudes.std() / 2)
    lower, upper = np.quantile(log_magnitudes, [0.05, 0.95])
    bounds = min(lower, medians.min() - margin), max(upper, medians.max() + margin)
    return {"sizes": np.exp(np.clip(bounds, -700, 700)).tolist()}


def _measure_longest_run(values: Array) -> int:
    return int(np.diff(np.flatnonzero(np.r_[True, values[1:] != values[:-1], True])).max())


def _compute_significant_length(fraction: float, longest_run: int) -> int:
    """Return the run length that is significant for a value of frequency `fraction`."""
    significant_length = np.log(_SHIFT_SIGNIFICANCE) / np.log(fraction) if fraction else 0
    return int(max(MIN_SHIFT_ROWS, significant_length, 3 * longest_run))


def _describe_shift(profile: Mapping[str, Any], column: Array) -> str | None:
    """Describe how `column`, of shape (n_samples,), differs from `profile`; None if it does not."""
    present = column[~compute_missing_mask(column)]
    if not len(present) and len(column) >= profile.get("empty_rows", np.inf):
        return "is empty in the new rows, unlike in training. Check the export."
    if len(present) < MIN_SHIFT_ROWS:
        return None
    sample = present[:: max(1, len(present) // _BATCH_SAMPLE_SIZE)]
    if "categories" in profile:
        known = set(profile["categories"])
        unseen = Counter(
            {
                text: text_count
                for text, text_count in Counter(sample.tolist()).items()
                if normalize_label(text) not in known
            }
        )
        if 2 * unseen.total() > len(sample):
            examples = format_quoted_list((text for text, _ in unseen.most_common()), 3)
            return f"mostly holds categories that training never saw: {examples}. Check how they are spelled."
    if "range" not in profile:
        return None
    if len(present) >= profile.get("constant_rows", np.inf) and present.min() == present.max():
        return f"is {present[0]:g} in every new row, but varied in training. Check the sensor."
    low, high = profile["range"]
    median = np.median(sample)
    magnitudes = np.abs(sample[sample != 0])
    smallest, largest = profile.get("sizes", (0, np.inf))
    is_rescaled = (
        2 * len(magnitudes) >= max(len(sample), 2 * MIN_SHIFT_ROWS)
        and not smallest <= np.median(magnitudes) <= largest
    )
    if is_rescaled or max(low - median, median - high) > (high - low) / 2:
        lower, upper = np.quantile(sample, [0.05, 0.95])
        return (
            f"now lies mostly in {lower:.6g} to {upper:.6g}, but in training in {low:.6g} to {high:.6g}. "
            "Check its units; if it counts or names the rows, fit again with --ignore."
        )
    return None
