"""A table's rows as samples (features, ids, subjects, labels, groups, times), and as estimator input."""

import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from inlier._data.encoding import ColumnEncoding, TableEncoding, check_text_columns, classify_columns
from inlier._data.frames import is_all_missing, is_numeric
from inlier._data.text import normalize_label, unify_spellings
from inlier._data.timestamps import Timestamps
from inlier._dependence import find_dependence
from inlier._features.one_hot import OneHotExtractor
from inlier._features.text_columns import TextEstimator
from inlier._io.number_parsing import is_missing_token
from inlier._io.options import ColumnOptions, TableError, build_cell_error, format_quoted_list, quote_text
from inlier._io.table import Table, TextArray, compute_missing_mask, map_distinct_values
from inlier._utils.tags import get_estimator_tags, get_final_estimator
from inlier._utils.typing import Array, IndexArray
from inlier.tables.column_checks import check_excluded_data, detect_label_leakage
from inlier.tables.column_roles import TEXT_ROLE, find_definite_label_columns, is_free_text_column
from inlier.tables.columns import ColumnSchema, FeatureValues

# An id with fewer distinct values names machines or sites that new rows also come from, so holding one out
# would estimate the wrong rate. Ten is the usual fold count.
_MIN_GROUP_COUNT = 10
_MAX_UNDATED_FRACTION = 0.1
_DEPENDENCE_SAMPLE_SIZE = 5000
# This many classes are accepted even with fewer than two rows per class.
_MAX_SMALL_TABLE_CLASSES = 20


@dataclass(frozen=True)
class DependenceColumns:
    """The names of the columns that give the rows' groups and times, or None."""

    group_column: str | None = None
    time_column: str | None = None

    @classmethod
    def from_table(cls, table: Table, columns: ColumnSchema) -> Self:
        """Select the user's columns, or else the repeating id with the fewest values and the finest date."""
        id_counts = {
            name: len(set(table.normalize_texts(name))) for name in columns.select_by_role("id", "identifier")
        }
        repeating = [
            name
            for name, id_count in id_counts.items()
            if _MIN_GROUP_COUNT <= id_count < _count_non_missing(table, name)
        ]
        date_counts = {
            name: _count_distinct_dates(table, name, columns) for name in columns.select_by_role("date")
        }
        return cls(
            columns.find_by_role("group") or min(repeating, key=id_counts.__getitem__, default=None),
            columns.find_by_role("time")
            or max(filter(date_counts.get, date_counts), key=date_counts.__getitem__, default=None),
        )

    def read_groups(self, table: Table) -> Array | None:
        """Return each row's group as text, with "" for a missing value."""
        if self.group_column is None or self.group_column not in table.columns:
            return None
        labels = table.parse_categories(self.group_column)
        return np.where(np.equal(labels, np.array(None)), "", labels)

    def read_timestamps(self, table: Table, columns: ColumnSchema) -> Timestamps | None:
        """Return each row's time, or None if the table has no readable time column."""
        if self.time_column is None or self.time_column not in table.columns:
            return None
        if self.time_column == columns.find_by_role("time"):
            return columns.read_zoned_timestamps(table, self.time_column)
        with suppress(TableError):  # an inferred column must not make an update fail
            return Timestamps(_read_inferred_times(table, self.time_column, columns))
        return None


def _count_non_missing(table: Table, name: str) -> int:
    return int(np.not_equal(table.parse_categories(name), np.array(None)).sum())


def _read_inferred_times(table: Table, name: str, columns: ColumnSchema) -> Array:
    """Read the column's timestamps, forward-filling up to `_MAX_UNDATED_FRACTION` missing values."""
    cells = table.columns[name]
    is_dated = ~(
        np.isnan(cells.numeric_values)
        if cells.raw_texts is None
        else compute_missing_mask(table.parse_categories(name))
    )
    if is_dated.all() or is_dated.mean() < 1 - _MAX_UNDATED_FRACTION:
        return columns.read_timestamps(table, name)
    return columns.read_timestamps(table[is_dated], name)[np.maximum(is_dated.cumsum() - 1, 0)]


def _count_distinct_dates(table: Table, name: str, columns: ColumnSchema) -> int:
    """Count the distinct timestamps; 0 if the column is ambiguous, often missing, or a time of day."""
    with suppress(TableError):
        times = _read_inferred_times(table, name, columns)
        is_date = times.dtype.kind != "M" or times.min() > np.datetime64("1900-01-02")
        if is_date and not _breaks_serial_dependence(times, table, columns):
            return len(np.unique(times))
    return 0


def _breaks_serial_dependence(times: Array, table: Table, columns: ColumnSchema) -> bool:
    """Return whether sorting by `times` destroys the file order's serial dependence, as birth dates do."""
    numbers = [
        table.columns[name].numeric_values[:_DEPENDENCE_SAMPLE_SIZE]
        for name in columns.select_by_role("number")
    ]
    if not numbers or (times[:-1] <= times[1:]).all():
        return False
    values = np.column_stack(numbers)
    order = times[:_DEPENDENCE_SAMPLE_SIZE].argsort(kind="stable")
    return bool(find_dependence(values).window and not find_dependence(values[order]).window)


@dataclass(frozen=True)
class TableSamples:
    """Rows of a table.

    Parameters
    ----------
    values : the feature columns.
    row_numbers : each row's number in its table.
    ids : each row's unparsed id, if the table has ids.
    subjects : each row's subject, if there are subjects.
    labels : each row's class, or for a detector +1 for a normal row and -1 for an anomaly.
    groups : each row's value in the --group column, or else in an id column whose values repeat.
    times : each row's time, if there is a time column.
    utc_offsets : each time's UTC offset in seconds, or NaN for a naive time. Only monitors use them.
    """

    values: FeatureValues
    row_numbers: Array
    ids: Array | None
    subjects: Array | None
    labels: Array
    groups: Array | None = None
    times: Array | None = None
    utc_offsets: Array | None = None

    @property
    def timestamps(self) -> Timestamps:
        """`times`, which must not be None, with their UTC offsets."""
        assert self.times is not None
        return Timestamps(self.times, self.utc_offsets)

    def __len__(self) -> int:
        return len(self.row_numbers)

    def __getitem__(self, indices: Any) -> Self:
        arrays = (None if array is None else array[indices] for array in self._get_row_arrays())
        return type(self)({name: column[indices] for name, column in self.values.items()}, *arrays)  # type: ignore[arg-type]

    def __add__(self, other: Self) -> Self:
        values = {name: np.concatenate([column, other.values[name]]) for name, column in self.values.items()}
        has_ids = self.ids is not None or other.ids is not None
        groups = [
            np.full(len(samples), "", object) if samples.groups is None else samples.groups
            for samples in (self, other)
        ]
        return type(self)(
            values,
            np.concatenate([self.row_numbers, other.row_numbers]),
            np.concatenate([self.get_row_names(), other.get_row_names()]) if has_ids else None,
            None if self.subjects is None else np.concatenate([self.subjects, other.subjects]),
            np.concatenate([self.labels, other.labels]),
            None if self.groups is None and other.groups is None else np.concatenate(groups),
            _concatenate_times(self.times, other.times),
            _concatenate_times(self.utc_offsets, other.utc_offsets),
        )

    def sort_by_time(self) -> Self:
        """Return the rows in time order, which the detection of serial dependence requires."""
        if self.times is None or (self.times[:-1] <= self.times[1:]).all():
            return self
        return self[self.times.argsort(kind="stable")]

    def encode_groups(self) -> IndexArray | None:
        """Return integer `groups` for `fit`. Each row with a missing group gets a unique code."""
        if self.groups is None:
            return None
        codes = np.unique(self.groups, return_inverse=True)[1]
        return np.where(self.groups == "", len(self) + np.arange(len(self)), codes)

    def check_columns(self, encoding: TableEncoding) -> None:
        """Raise `ValueError` if loaded rows do not match the columns of `encoding`."""
        if tuple(self.values) != encoding.names:
            raise ValueError(f"its rows have the columns {tuple(self.values)}; expected {encoding.names}")
        for column in encoding.columns:
            if column.categories is None and self.values[column.name].dtype == object:
                raise ValueError(f"its rows have text in the column {column.name!r}; expected numbers")

    def _get_row_arrays(self) -> list[Array | None]:
        return [getattr(self, field.name) for field in fields(self)[1:]]

    def filter_rows(self, keep: Array) -> Self:
        """Return the rows where the mask `keep` is true."""
        return self if keep.all() else self[keep]

    def get_row_names(self, indices: Any = slice(None)) -> TextArray:
        """Return the rows' ids, or their row numbers as text if there are no ids."""
        return np.asarray(
            self.row_numbers[indices].astype(str) if self.ids is None else self.ids[indices], object
        )


def _concatenate_times(*parts: Array | None) -> Array | None:
    """Concatenate timestamps. Return None, which keeps arrival order, if any is None or the types differ."""
    present = [part for part in parts if part is not None]
    have_same_type = len(present) == len(parts) and len({part.dtype.kind == "M" for part in present}) == 1
    return np.concatenate(present) if have_same_type else None


def infer_column_schema(table: Table, options: ColumnOptions, *, assume_normal: bool) -> ColumnSchema:
    """Infer the column schema and warn with its notes. With `assume_normal`, a label column is an error."""
    if options.pivot or options.resample or options.max_age:  # `prepare_log` has consumed those of a log
        raise TableError(
            "--pivot, --resample and --max-age need --time COL, and the default method or subsequence."
        )
    columns = ColumnSchema.from_table(table, options)
    if assume_normal:
        check_no_label_columns(table, columns.select_by_role("label-like"), suggest_use_option=True)
    if options.by is None and options.time is None and not options.text:
        columns = _use_text_if_alone(table, columns)
    if columns.input_names == columns.select_by_role("blank"):
        description = ", ".join(
            f"{quote_text(name)} ({role})" for name, role in list(columns.roles.items())[:8]
        )
        raise TableError(
            f"{table.source} has no column to learn from: {description}. Keep one with --use or --text, "
            "or if the cells were not split correctly, pass --delimiter."
        )
    notes = check_excluded_data(table, columns, options) if options.by is not None else []
    for note in notes + columns.build_notes(table):
        warnings.warn(note, stacklevel=3)
    return columns


def _use_text_if_alone(table: Table, columns: ColumnSchema) -> ColumnSchema:
    """Return `columns` with the free text as features if no other feature varies, and else unchanged."""
    names = [name for name in columns.select_by_role("text") if is_free_text_column(table, name)]
    if not names or (columns.input_names and classify_columns(columns.read_features(table))[2]):
        return columns
    return replace(columns, roles=columns.roles | dict.fromkeys(names, TEXT_ROLE))


def check_no_label_columns(table: Table, names: Sequence[str], *, suggest_use_option: bool) -> None:
    """Raise `TableError` if one of `names` marks rows as anomalies, which would be learned as normal."""
    for name in find_definite_label_columns(table, names):
        values = [value for value, _ in Counter(table.parse_categories(name).tolist()).most_common() if value]
        raise TableError(
            f"{table.source}: column {quote_text(name)} looks like a label "
            f"({format_quoted_list(values, 4)}), so some rows "
            f"may not be normal. Pass --label {quote_text(name)} --normal VALUE to take the normal rows, "
            f"or if all are normal, --ignore {quote_text(name)}"
            f"{f' or --use {quote_text(name)}' * suggest_use_option}."
        )


def read_samples(
    table: Table,
    columns: ColumnSchema,
    label: str | None,
    normal: Sequence[str],
    ties: DependenceColumns | None = None,
) -> TableSamples:
    """Read the samples of an aligned table. `label` without `normal` gives class labels."""
    ties = ties or DependenceColumns.from_table(table, columns)
    identifier = columns.find_by_role("id")
    subject = columns.find_by_role("subject")
    values = columns.read_features(table, is_training=True)
    ids = read_row_ids(table, identifier) if identifier and identifier in table.columns else None
    subjects = table.parse_subjects(subject) if subject else None
    labels = _read_labels(table, label, normal) if label else np.ones(len(table), np.int8)
    samples = TableSamples(values, table.row_numbers, ids, subjects, labels, ties.read_groups(table))
    times = ties.read_timestamps(table, columns)
    return samples if times is None else replace(samples, times=times.values, utc_offsets=times.utc_offsets)


def read_training_samples(
    table: Table, columns: ColumnSchema, normal: Sequence[str]
) -> tuple[TableSamples, DependenceColumns]:
    """Read training samples in time order, and warn about label leakage."""
    ties = DependenceColumns.from_table(table, columns)
    label = columns.find_by_role("label")
    samples = read_samples(table, columns, label, normal, ties).sort_by_time()
    try:
        if columns.find_by_role(TEXT_ROLE) is None:
            check_text_columns(samples.filter_rows(samples.labels == 1).values if normal else samples.values)
    except ValueError as error:
        raise TableError(f"{table.source}: {error}") from None
    for leak in detect_label_leakage(samples.values, samples.labels) if label else ():
        warnings.warn(leak, stacklevel=4)
    return samples, ties


def read_row_ids(table: Table, name: str) -> TextArray:
    """Return the column's unparsed text, without surrounding whitespace."""
    return np.fromiter(map(str.strip, table.columns[name].to_texts()), dtype=object, count=len(table))


def _read_labels(table: Table, name: str, normal: Sequence[str]) -> Array:
    """Return +1 and -1 if `normal` is given, else class labels, as integers if all are canonical integers."""
    labels = unify_spellings(table.normalize_texts(name))
    distinct = sorted(set(labels.tolist()))
    normal_labels = {normalize_label(value) for value in normal}
    for missing_label in (
        label for label in distinct if is_missing_token(label) and normalize_label(label) not in normal_labels
    ):
        problem = f"the label is missing ({quote_text(missing_label)}). Fill it in, or delete the row."
        raise table.build_cell_error(int((labels == missing_label).argmax()), name, problem)
    if normal:
        unmatched = normal_labels - set(map(normalize_label, distinct))
        # A misspelled --normal value would turn its rows into anomalies.
        if unmatched and any(normalize_label(label) not in normal_labels for label in distinct):
            raise TableError(
                f"{table.source}: no row has {format_quoted_list(sorted(unmatched))} "
                f"in column {quote_text(name)}. "
                f"Give --normal one of {format_quoted_list(distinct)}."
            )
        return map_distinct_values(
            labels, lambda label: 1 if normalize_label(label) in normal_labels else -1, np.int8
        )
    if len(distinct) == 1:
        raise TableError(
            f"{table.source}: column {quote_text(name)} has the one class "
            f"{format_quoted_list(distinct)}, and a classifier "
            f"needs two. For a detector, add --normal {format_quoted_list(distinct)}."
        )
    if len(distinct) > max(_MAX_SMALL_TABLE_CLASSES, len(table) / 2):
        raise TableError(
            f"{table.source}: column {quote_text(name)} has {len(distinct):,} values in {len(table):,} rows, "
            "so it does not hold classes. Give --label another column."
        )
    are_integers = all(len(label) < 16 and label.removeprefix("-").isdecimal() for label in distinct)
    if are_integers and all(str(int(label)) == label for label in distinct):
        return map_distinct_values(labels, int, np.int64)
    return labels.astype(str)


def build_training_input(
    estimator: Any, samples: TableSamples, source: str
) -> tuple[TableEncoding | None, Any]:
    """Return the encoding of the training rows, and the input for `estimator.fit`.

    The encoding is None if the estimator learns the categories itself; use its `encoding_` after the fit.
    """
    if isinstance(estimator, TextEstimator):
        return build_table_encoding(samples.values, estimator.text_columns or ()), samples.values
    if get_estimator_tags(estimator).supports_categorical and any(
        not is_numeric(column) or is_all_missing(column) for column in samples.values.values()
    ):
        return None, samples.values
    encoding = TableEncoding.from_table(samples.values)
    return encoding, build_estimator_input(estimator, encoding, samples.values, source, samples.row_numbers)


def build_table_encoding(values: FeatureValues, text_names: Collection[str]) -> TableEncoding:
    """Fit the encoding of `values`, in which the columns `text_names` have no known categories."""
    return TableEncoding(
        tuple(
            ColumnEncoding(name, ()) if name in text_names else ColumnEncoding.from_values(name, cells)
            for name, cells in values.items()
        )
    )


def build_estimator_input(
    estimator: Any, encoding: TableEncoding, values: FeatureValues, source: str, row_numbers: Array
) -> Any:
    """Return `values` if they have categories that `estimator` supports, and else their one-hot matrix.

    A missing value that `estimator` does not support raises an error that names its row in `source`.
    """
    if encoding.is_categorical.any() and get_estimator_tags(estimator).supports_categorical:
        return values
    X = OneHotExtractor(encoding).transform(values).values
    final_estimator = get_final_estimator(estimator)
    if np.isnan(X).any() and not final_estimator.__sklearn_tags__().input_tags.allow_nan:
        row_index, feature_index = np.argwhere(np.isnan(X))[0]
        raise build_cell_error(
            source,
            row_numbers[row_index],
            encoding.names[encoding.source_column_indices[feature_index]],
            f"the cell is empty, and {type(final_estimator).__name__} takes no missing values. "
            "Fill it in, or train with --method auto.",
        )
    return X


def check_estimator_feature_count(estimator: Any, encoding: TableEncoding) -> None:
    """Raise `ValueError` if a loaded estimator does not accept the output of `build_estimator_input`."""
    supports_categorical = get_estimator_tags(estimator).supports_categorical
    expected = len(encoding.columns if supports_categorical else encoding.source_column_indices)
    if estimator.n_features_in_ != expected:
        raise ValueError(f"its estimator has {estimator.n_features_in_} features; expected {expected}")


def get_column_categories(encoding: TableEncoding) -> dict[str, tuple[str, ...]]:
    """Return the known categories of each categorical column."""
    return {column.name: column.categories for column in encoding.columns if column.categories}
