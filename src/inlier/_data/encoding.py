"""Encoding of a table with numeric, categorical and missing values as a float matrix."""

import warnings
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import validate_data

from inlier import _schema as s
from inlier._data.frames import (
    as_numbers,
    extract_columns,
    flatten_frame,
    has_categories,
    is_all_missing,
    is_column_mapping,
    is_frame,
    is_numeric,
    to_category_label,
)
from inlier._data.text import (
    Vocabulary,
    are_sentences,
    find_canonical_spellings,
    normalize_label,
    normalize_whitespace,
)
from inlier._data.validation import check_fitted, check_rows, check_values
from inlier._schema import exclude_caches_from_pickle
from inlier._schema.estimators import record_training
from inlier._utils.typing import Array, FloatArray, IndexArray

MAX_CATEGORIES_PER_COLUMN = 100
"""Less frequent categories beyond this limit share one one-hot feature with the unseen categories."""

# Categories of one or two characters are case-sensitive, as the genotypes "Aa" and "aa" require.
_MIN_NORMALIZED_LENGTH = 3
# Exceeds any scaled value, so that every method rejects a row with an unseen category.
_ANOMALOUS_UNSEEN_VALUE = 1000.0
# Unseen categories at this frequency would alone exhaust a reject rate of 1%.
_MAX_SINGLETON_FRACTION = 0.01
# A column of mostly distinct strings that are not sentences is an identifier from this fraction of distinct
# values. With fewer rows, ordinary categories are often distinct too.
_IDENTIFIER_FRACTION = 0.9
_MIN_TEXT_ROWS = 10
_TEXT_REMEDY = "To learn from the words, use TextDetector or TextClassifier, or --text COL in a command."


@exclude_caches_from_pickle
@dataclass(frozen=True)
class ColumnEncoding:
    """The encoding of one input column.

    Parameters
    ----------
    name : str
        The column's name.
    categories : tuple of str or None, default=None
        The known categories, indexed by code; an unseen category has the code `len(categories)`. None for a
        numeric column, and empty for a column that was entirely missing in training.
    unseen_value : float, default=1000.0
        The value of the column's last one-hot feature for a rare or unseen category.
    rare_count : int, default=0
        The number of trailing categories that have no dedicated one-hot feature.
    """

    name: str
    categories: tuple[str, ...] | None = None
    unseen_value: float = _ANOMALOUS_UNSEEN_VALUE
    rare_count: int = 0

    @classmethod
    def from_values(cls, name: str, cells: Array) -> Self:
        """Fit the encoding of `cells`: numeric if their dtype is numeric, otherwise categorical."""
        if is_numeric(cells) and not is_all_missing(cells):
            return cls(name)
        raw_counts: Counter[str] = Counter()
        for cell, frequency in Counter(cells.tolist()).items():
            if (label := to_category_label(cell)) is not None:
                raw_counts[normalize_whitespace(label)] += frequency
        counts: Counter[str] = Counter()
        for label, spelling in find_canonical_spellings(raw_counts, _MIN_NORMALIZED_LENGTH).items():
            counts[spelling] += raw_counts[label]
        sorted_counts = sorted(counts.values(), reverse=True)
        max_rare_count = (
            sorted_counts[MAX_CATEGORIES_PER_COLUMN] if len(sorted_counts) > MAX_CATEGORIES_PER_COLUMN else 0
        )
        categories = tuple(
            sorted(counts, key=lambda label: (counts[label] <= max_rare_count, normalize_label(label), label))
        )
        # The singleton fraction estimates the probability of an unseen category (Good-Turing). If it is high,
        # an unseen category must score like a held-out singleton, or the threshold would over-reject.
        is_unseen_common = max_rare_count > 0 or sorted_counts.count(1) > _MAX_SINGLETON_FRACTION * sum(
            sorted_counts
        )
        return cls(
            name,
            categories,
            1.0 if is_unseen_common else _ANOMALOUS_UNSEEN_VALUE,
            sum(frequency <= max_rare_count for frequency in sorted_counts),
        )

    def with_new_categories(self, cells: Array) -> Self:
        """Return a copy with the unseen categories in `cells` appended as rare categories."""
        if self.categories is None:
            return self
        unseen = ColumnEncoding.from_values(
            self.name, cells[self.encode_values(cells) == len(self.categories)].astype(object)
        )
        added = unseen.categories or ()
        return replace(self, categories=self.categories + added, rare_count=self.rare_count + len(added))

    @cached_property
    def _codes(self) -> dict[str | None, int]:
        return {label: code for code, label in enumerate(self.categories or ())}

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.categories or ())

    def encode_value(self, cell: object) -> float:
        """Return the code of `cell`, ignoring case and padding, or NaN if it is missing."""
        label = to_category_label(cell)
        return (
            np.nan if label is None else self._codes.get(self._vocabulary.find_match(label), len(self._codes))
        )

    def encode_values(self, cells: Array) -> FloatArray:
        """Return `cells` as floats: numeric values, or category codes."""
        if self.categories is None:
            return as_numbers(self.name, cells)
        values = cells.tolist()
        codes = {cell: self.encode_value(cell) for cell in dict.fromkeys(values)}
        return np.fromiter(map(codes.__getitem__, values), np.float64, len(values))

    def decode_values(self, codes: FloatArray) -> Array:
        """Invert `encode_values`. An unseen category is decoded as None."""
        if self.categories is None:
            return codes
        labels = np.array([*self.categories, None], dtype=object)
        return labels[np.nan_to_num(codes, nan=-1).astype(np.intp)]

    @property
    def n_features(self) -> int:
        """The number of one-hot features for this column."""
        return 1 if self.categories is None else len(self.categories) - self.rare_count + 1

    def to_one_hot(self, codes: FloatArray) -> FloatArray:
        """Return (n_samples, n_features). A missing value gives NaN, or 0 if `categories` is empty."""
        if self.categories is None:
            return codes[:, None]
        patterns = np.eye(self.n_features + 1, self.n_features)
        patterns[-2, -1] = self.unseen_value
        patterns[-1] = np.nan if self.categories else 0
        return patterns[np.nan_to_num(np.minimum(codes, self.n_features - 1), nan=-1).astype(np.intp)]


@exclude_caches_from_pickle
@dataclass(frozen=True)
class TableEncoding:
    """The encoding of a table's columns as floats.

    A table is a pandas, Polars or Arrow data frame, or a dict from names to 1-D arrays. Numbers pass through,
    a missing value is NaN, and each category of a text, boolean or categorical column is an integer code.
    Spellings that differ in case or padding are one category. For methods without categorical support,
    `to_one_hot` gives an indicator feature for each category and one for all others.

    Parameters
    ----------
    columns : tuple of ColumnEncoding
        The columns, in matrix order.
    """

    columns: tuple[ColumnEncoding, ...]

    @classmethod
    def from_table(cls, table: Any) -> Self:
        """Fit the columns and their categories on `table`."""
        return cls(
            tuple(ColumnEncoding.from_values(name, cells) for name, cells in extract_columns(table).items())
        )

    def with_new_categories(self, table: Any) -> Self:
        """Return a copy with the unseen categories in `table` appended. Existing codes are unchanged."""
        cells = extract_columns(table, self.names)
        return type(self)(tuple(column.with_new_categories(cells[column.name]) for column in self.columns))

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The input column names."""
        return tuple(column.name for column in self.columns)

    @cached_property
    def is_categorical(self) -> Array:
        """A mask of the categorical columns."""
        return np.array([column.categories is not None for column in self.columns], dtype=bool)

    @cached_property
    def _is_all_numeric(self) -> bool:
        return not self.is_categorical.any()

    def encode_table(self, table: Any) -> FloatArray:
        """Return codes of shape (n_samples, n_columns). Columns are matched by name; extras are ignored."""
        if not self.columns:
            raise ValueError("The table has no columns; expected at least 1.")
        if self._is_all_numeric and type(table) is dict:
            with suppress(KeyError, TypeError, ValueError):  # the general path reports the cause
                matrix = np.array([table[name] for name in self.names])
                if matrix.ndim == 2 and is_numeric(matrix):
                    return np.ascontiguousarray(matrix.T, np.float64)
        cells = extract_columns(table, self.names)
        return np.array([column.encode_values(cells[column.name]) for column in self.columns]).T.copy()

    def decode_table(self, codes: FloatArray) -> dict[str, Array]:
        """Invert `encode_table`."""
        return {
            column.name: column.decode_values(column_codes)
            for column, column_codes in zip(self.columns, codes.T, strict=True)
        }

    def to_one_hot(self, codes: FloatArray) -> FloatArray:
        """Expand `codes` (n_samples, n_columns) to one-hot features (n_samples, n_features)."""
        if self._is_all_numeric:
            return codes
        return np.hstack(
            [
                column.to_one_hot(column_codes)
                for column, column_codes in zip(self.columns, codes.T, strict=True)
            ]
        )

    def transform(self, table: Any) -> FloatArray:
        """Return the one-hot features of `table`."""
        return self.to_one_hot(self.encode_table(table))

    @cached_property
    def source_column_indices(self) -> IndexArray:
        """The input column index of each one-hot feature."""
        return np.repeat(np.arange(len(self.columns)), [column.n_features for column in self.columns])

    @property
    def indicator_mask(self) -> Array:
        """A mask of the one-hot features that are category indicators."""
        return self.is_categorical[self.source_column_indices]

    @property
    def feature_names(self) -> list[str]:
        """The name of each one-hot feature, such as "color = red"."""
        return [
            column.name if column.categories is None else f"{column.name} = {label}"
            for column in self.columns
            for label in (*(column.categories or ())[: column.n_features - 1], "other")
        ]

    def sum_by_column(self, per_feature: FloatArray) -> FloatArray:
        """Sum `per_feature` (n_samples, n_features) by input column, to shape (n_samples, n_columns)."""
        return np.add.reduceat(
            per_feature, self.source_column_indices.searchsorted(range(len(self.columns))), axis=1
        )


def check_and_encode_rows(estimator: Any, X: Any, *, reset: bool) -> FloatArray:
    """Validate and encode X for an estimator that supports missing values and categories.

    Return codes of shape (n_samples, n_columns). With `reset`, fit `estimator.encoding_`, which is None for
    an array or a numeric data frame.
    """
    if reset:
        estimator.encoding_ = None
        if type(X) is np.ndarray:  # fast path: data frame detection costs more than validating small input
            return check_rows(estimator, X, reset=True, allow_missing=True)
        X = flatten_frame(X)
        if not is_column_mapping(X) and not has_categories(X):
            rows = check_rows(estimator, X, reset=True, allow_missing=True)
            # An entirely missing column has a numeric dtype, although later values may be text.
            if not is_frame(X) or not np.isnan(rows[:, np.isnan(rows[0])]).all(axis=0).any():
                return rows
        estimator.encoding_ = TableEncoding.from_table(X)
    else:
        check_fitted(estimator)
    encoding: TableEncoding | None = estimator.encoding_
    if encoding is not None and not reset:
        X = flatten_frame(X)
    if is_column_mapping(X):
        encoding = encoding or _build_numeric_encoding(estimator, X)
        if reset:
            estimator.feature_names_in_ = np.array(encoding.names, dtype=object)
            estimator.n_features_in_ = len(encoding.names)
    elif encoding is not None and is_frame(X):
        validate_data(estimator, X, reset=reset, skip_check_array=True)
    else:
        return _check_array(estimator, X, encoding)
    codes = encoding.encode_table(X)
    if not len(codes):
        raise ValueError("The table has no rows; expected at least 1.")
    check_values(estimator, codes, allow_missing=True)
    if reset:
        record_training(estimator, codes)
    return codes


def classify_columns(columns: Mapping[str, Array]) -> tuple[list[str], list[str], bool]:
    """Return the free-text columns, the identifier columns, and whether any other column varies."""
    text_names = []
    unique_names = []
    has_other_variation = False
    for name, cells in columns.items():
        if is_numeric(cells):
            has_other_variation = has_other_variation or bool(np.fmin.reduce(cells) < np.fmax.reduce(cells))
            continue
        counts = Counter(cells.tolist())
        counts.pop(None, None)
        is_mostly_distinct = counts.total() >= _MIN_TEXT_ROWS and 2 * len(counts) > counts.total()
        if is_mostly_distinct and are_sentences(list(map(str, counts))):
            text_names.append(name)
        elif is_mostly_distinct and len(counts) >= _IDENTIFIER_FRACTION * counts.total():
            unique_names.append(name)
        else:
            has_other_variation = has_other_variation or len(counts) > 1
    return text_names, unique_names, has_other_variation


def check_text_columns(columns: Mapping[str, Array]) -> list[str]:
    """Raise if free text or identifiers are the only columns that vary; else return the free-text columns.

    Their values rarely recur, so nearly every new row has an unseen category and gets the same score.
    """
    text_names, unique_names, has_other_variation = classify_columns(columns)
    if (text_names or unique_names) and not has_other_variation:
        raise ValueError(
            f"No column can separate rows: {', '.join(map(repr, text_names + unique_names))} holds free text "
            "or identifiers, and no other column varies. Each distinct string is one category, so all new "
            f"rows would get the same score. {_TEXT_REMEDY}"
        )
    return text_names


def warn_about_text(names: list[str]) -> None:
    """Warn that the content of these free-text columns does not affect the model."""
    for name in names:
        warnings.warn(
            f"Column {name!r} holds free text. Each distinct string is one category, so its words do not "
            f"affect the result. {_TEXT_REMEDY}",
            stacklevel=2,
        )


def _check_array(estimator: Any, X: Any, encoding: TableEncoding | None) -> FloatArray:
    if encoding is not None and any(column.categories for column in encoding.columns):
        raise ValueError(
            f"This model has categorical columns, so it needs a data frame; got {type(X).__name__}."
        )
    rows = check_rows(estimator, X, reset=False, allow_missing=True)
    return rows if encoding is None else encoding.encode_table(dict(zip(encoding.names, rows.T, strict=True)))


def _build_numeric_encoding(estimator: Any, table: Mapping[Any, Any]) -> TableEncoding:
    """Build a numeric encoding for `table`: by the fitted feature names if any, otherwise by position."""
    names = getattr(estimator, "feature_names_in_", table)
    if len(names) != estimator.n_features_in_:
        raise ValueError(
            f"The table has {len(names)} columns, but the model needs {estimator.n_features_in_}."
        )
    return TableEncoding(tuple(ColumnEncoding(str(name)) for name in names))


_COLUMN_CODEC = s.record(
    ColumnEncoding,
    name=s.text,
    categories=s.optional(s.tuple_of(s.text, "categories?")),
    unseen=s.number(above=0, high=1e100).with_attribute("unseen_value"),
    rare=s.count().with_attribute("rare_count"),
).with_constraint(
    lambda column: column.rare_count <= len(column.categories or ()),
    "have no more rare categories than categories",
)


def build_encoding_codec(axis: str) -> s.FieldCodec:
    """Build the codec of a `TableEncoding` whose columns are indexed by `axis`."""
    return s.record(TableEncoding, columns=s.tuple_of(_COLUMN_CODEC, axis)).with_constraint(
        lambda encoding: len(set(encoding.names)) == len(encoding.names), "name each column once"
    )
