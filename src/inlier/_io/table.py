"""`Table` and `RawColumn`: parsed cells in memory, before column roles are inferred."""

import difflib
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from inlier._data.text import Vocabulary, casefold_text, format_number_label, normalize_whitespace
from inlier._io.number_parsing import (
    detect_decimal_mark,
    find_currency_symbols,
    is_missing_token,
    parse_missing_codes,
    parse_number_candidates,
)
from inlier._io.options import FileDialect, TableError, build_cell_error, format_quoted_list, quote_text
from inlier._utils.typing import FloatArray

TextArray = NDArray[np.object_]

_MIN_FORMAT_RUN_LENGTH = 5


def map_distinct_values(
    texts: TextArray, convert: Callable[[Any], Any], dtype: type = object
) -> NDArray[Any]:
    """Apply `convert` elementwise to `texts`, evaluating it once per distinct value."""
    cells = texts.tolist()
    converted = {text: convert(text) for text in dict.fromkeys(cells)}
    return np.fromiter(map(converted.__getitem__, cells), dtype=dtype, count=len(cells))


def compute_missing_mask(column: NDArray[Any]) -> NDArray[np.bool_]:
    """Return the mask of NaN values in a numeric column, or of None in an object column."""
    return np.asarray(np.equal(column, np.array(None)) if column.dtype == object else np.isnan(column))


def has_fractional_part(numbers: FloatArray) -> NDArray[np.bool_]:
    """Return the mask of the non-integer values, excluding NaN."""
    return np.floor(numbers) < numbers


@dataclass(frozen=True)
class RawColumn:
    """The cells of one column. All arrays have the shape (n_rows,).

    Attributes
    ----------
    numeric_values : the cells that parse directly as floats, and NaN for the others.
    raw_texts : the source text, with None where only the number was kept; None if that holds for all cells.
    decimal_mark : the column's decimal mark, or None if undetermined.
    ambiguous_mask : while `decimal_mark` is None, marks cells such as 1.500, stored provisionally as 1.5.
    """

    numeric_values: FloatArray
    raw_texts: TextArray | None = None
    decimal_mark: str | None = None
    ambiguous_mask: NDArray[np.bool_] | None = None

    @classmethod
    def from_constant(cls, number: float, length: int) -> Self:
        """Create a constant column. NaN gives a column of missing values."""
        return cls(np.full(length, number))

    def __getitem__(self, rows: Any) -> Self:
        raw_texts, ambiguous = (
            None if part is None else part[rows] for part in (self.raw_texts, self.ambiguous_mask)
        )
        return type(self)(self.numeric_values[rows], raw_texts, self.decimal_mark, ambiguous)

    def mask_missing_codes(self, codes: Collection[str]) -> Self:
        """Return a copy in which the cells equal to one of `codes` are missing."""
        is_code = np.isin(self.numeric_values, parse_missing_codes(codes))
        raw_texts = self.raw_texts
        if raw_texts is not None:
            words = {casefold_text(code) for code in codes}
            is_code |= map_distinct_values(raw_texts, lambda text: casefold_text(text or "") in words, bool)
            raw_texts = np.where(is_code, "", raw_texts)
        return replace(
            self, numeric_values=np.where(is_code, np.nan, self.numeric_values), raw_texts=raw_texts
        )

    def compute_decimal_point_mask(self) -> NDArray[np.bool_]:
        """Return the mask of the cells that require a decimal point, while `decimal_mark` is None."""
        return (
            np.zeros(len(self.numeric_values), bool)
            if self.ambiguous_mask is None
            else has_fractional_part(self.numeric_values) & ~self.ambiguous_mask
        )

    def infer_decimal_mark(self) -> str | None:
        """Return `decimal_mark`, or else the mark implied by the cells, or None."""
        if self.decimal_mark or self.compute_decimal_point_mask().any():
            return self.decimal_mark or "."
        return detect_decimal_mark(self.unparsed_counts)

    def to_texts(self) -> TextArray:
        """Return every cell as text, with "" for an empty cell."""
        texts = np.full(len(self.numeric_values), None) if self.raw_texts is None else self.raw_texts.copy()
        lacks_text = np.equal(texts, np.array(None))
        distinct, inverse_indices = np.unique(self.numeric_values[lacks_text], return_inverse=True)
        texts[lacks_text] = np.array([format_number_label(number) for number in distinct], dtype=object)[
            inverse_indices
        ]
        return texts

    @cached_property
    def unparsed_counts(self) -> Counter[str]:
        """The count of each text that is neither a directly parsed number nor a missing-value token."""
        if self.raw_texts is None:
            return Counter()
        counts = Counter(self.raw_texts[np.isnan(self.numeric_values)].tolist())
        return Counter({text: n for text, n in counts.items() if text and not is_missing_token(text, True)})


@dataclass(frozen=True)
class Table:
    """A table, or a block of its rows.

    Attributes
    ----------
    source : the table's name in messages, usually its file name.
    columns : the cells by column name.
    row_numbers : the 1-based data row number of each row.
    has_header : False if the column names are generated because the file has none.
    notes : messages for the user about how the file was read.
    delimiter, encoding : the dialect of a text file.
    categorical_columns : the columns that the file declares as categorical.
    is_sparse : whether the format omits zeros, so that an absent column is all zeros.
    declared_row_count : the row count of the whole file if its metadata states it, else 0.
    units : the units that the header block states, by column.
    dialect : how the file was read.
    label_columns : the columns that the file's format defines as labels.
    positional_names : the columns before vectors were expanded, to which positions refer; else empty.
    """

    source: str
    columns: Mapping[str, RawColumn]
    row_numbers: NDArray[np.int64]
    has_header: bool = True
    notes: Sequence[str] = field(default=(), compare=False)
    delimiter: str | None = None
    encoding: str | None = None
    categorical_columns: Collection[str] = ()
    is_sparse: bool = False
    declared_row_count: int = 0
    units: Mapping[str, str] = field(default_factory=dict)
    dialect: FileDialect = field(default=FileDialect(), compare=False)
    label_columns: Collection[str] = ()
    positional_names: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.row_numbers)

    def __getitem__(self, rows: Any) -> Self:
        columns = {name: cells[rows] for name, cells in self.columns.items()}
        return replace(self, columns=columns, row_numbers=self.row_numbers[rows])

    def resolve_column(self, name: str, option: str) -> str:
        """Resolve `name`, a column name or 1-based position passed to `option`, to the exact column name."""
        vocabulary = Vocabulary(self.columns)
        column_name = vocabulary.find_match(name) or vocabulary.find_match(strip_comment_marker(name))
        names = self.positional_names or list(self.columns)
        if column_name is None and name.isdecimal() and 1 <= int(name) <= len(names):
            column_name = names[int(name) - 1]
        if column_name is None:
            raise TableError(
                f"{self.source} has no column {quote_text(name)} for {option}. "
                f"{self.format_column_suggestion(name)}"
            )
        return column_name

    def format_column_suggestion(self, name: str) -> str:
        """Suggest the closest match for the unknown column `name`, or list the columns."""
        matches = difflib.get_close_matches(name, list(self.columns), n=1, cutoff=0.75)
        return (
            f"Did you mean {quote_text(matches[0])}?"
            if matches
            else f"Its columns are {format_quoted_list(self.columns)}."
        )

    def build_cell_error(self, row_index: int, name: str, problem: str) -> TableError:
        """Build the error for the cell of column `name` at `row_index`."""
        return build_cell_error(self.source, self.row_numbers[row_index], name, problem)

    def parse_numbers(
        self,
        name: str,
        hint: str = "Correct the cell, or empty it.",
        *,
        default_decimal_mark: str | None = None,
    ) -> FloatArray:
        """Parse column `name` as floats, with NaN for missing values.

        Any other cell raises a `TableError` that names its row and ends with `hint`.
        `default_decimal_mark` applies if the file determines none.
        """
        cells = self.columns[name]
        numbers = cells.numeric_values
        if cells.raw_texts is not None or cells.ambiguous_mask is not None:
            self._check_decimal_convention(name, default_decimal_mark)
            default_decimal_mark = cells.decimal_mark or default_decimal_mark or cells.infer_decimal_mark()
            numbers = self.convert_unparsed_cells(
                name,
                lambda text: _parse_number(text, default_decimal_mark, self.delimiter == ";"),
                lambda text: _describe_invalid_number(text, default_decimal_mark, hint),
                self.resolve_ambiguous_numbers(name, default_decimal_mark),
            )
            self._check_scale_change(name, numbers)
            self.check_currency(name)
        if np.isinf(numbers).any():
            raise self.build_cell_error(
                int(np.isinf(numbers).argmax()), name, f"the number is infinite. {hint}"
            )
        return numbers

    def check_currency(self, name: str, expected_symbol: str | None = None) -> None:
        """Reject a currency symbol other than `expected_symbol`, which defaults to the column's first."""
        cells = self.columns[name]
        symbols = list(
            dict.fromkeys([*(expected_symbol or ""), *find_currency_symbols(cells.unparsed_counts)])
        )
        if len(symbols) > 1:
            text = next(text for text in cells.unparsed_counts if symbols[1] in find_currency_symbols([text]))
            problem = (
                f"the currency changes: {quote_text(text)} is not in {symbols[0]}, as "
                f"{'the training rows' if expected_symbol else 'those above'} are. "
                f"Convert the column to one currency."
            )
            raise self.build_cell_error(int(np.argmax(cells.raw_texts == text)), name, problem)

    def _check_scale_change(self, name: str, numbers: FloatArray) -> None:
        """Reject a run like 5,123 or 5.1% beside a run like 5.12: the format changed, not the magnitude."""
        cells = self.columns[name]
        if cells.raw_texts is None or not cells.unparsed_counts:
            return
        parsed_indices, unparsed_indices = (
            np.flatnonzero((np.isnan(cells.numeric_values) == is_unparsed) & ~np.isnan(numbers))
            for is_unparsed in (False, True)
        )
        if min(len(parsed_indices), len(unparsed_indices)) < _MIN_FORMAT_RUN_LENGTH or (
            unparsed_indices[0] < parsed_indices[-1] and parsed_indices[0] < unparsed_indices[-1]
        ):
            return
        low = numbers[parsed_indices].min()
        high = numbers[parsed_indices].max()
        median = np.median(numbers[unparsed_indices])
        is_percent = all("%" in text for text in cells.unparsed_counts)
        is_comma = has_fractional_part(numbers[parsed_indices]).any() and all(
            len(parse_number_candidates(text)) == 2 for text in cells.unparsed_counts
        )
        unscaled = median * 100 if is_percent else median / 1000
        if (is_percent or is_comma) and low <= unscaled <= high and not low <= median <= high:
            problem = (
                f"the number format changes here, between cells like "
                f"{format_number_label(numbers[parsed_indices[0]])} "
                f"and like {quote_text(cells.raw_texts[unparsed_indices[0]])}. "
                f"Use one format for the whole column."
            )
            raise self.build_cell_error(int(max(unparsed_indices[0], parsed_indices[0])), name, problem)

    def _check_decimal_convention(self, name: str, default_mark: str | None) -> None:
        """Reject 1,500 or 1.500 if the delimiter implies another decimal mark than `default_mark`."""
        cells = self.columns[name]
        if cells.infer_decimal_mark() or self.delimiter is None:
            return
        if default_mark == "." and self.delimiter != ",":
            for text in (text for text in cells.unparsed_counts if "," in text):
                raise self.build_cell_error(
                    int(np.argmax(cells.raw_texts == text)), name, _describe_invalid_number(text, None, "")
                )
        if (
            default_mark == ","
            and self.delimiter == ","
            and len(self.columns) > 1
            and cells.ambiguous_mask is not None
        ):
            for index in np.flatnonzero(cells.ambiguous_mask):
                raise self.build_cell_error(
                    int(index), name, _describe_invalid_number(f"{cells.numeric_values[index]:.3f}", None, "")
                )

    def resolve_ambiguous_numbers(self, name: str, decimal: str | None) -> FloatArray:
        """Return the numeric values of column `name`, with cells such as 1.500 resolved by `decimal`."""
        cells = self.columns[name]
        if cells.ambiguous_mask is None or decimal == ".":
            return cells.numeric_values
        if decimal == ",":
            for index in np.flatnonzero(cells.compute_decimal_point_mask()):
                raise self.build_cell_error(
                    int(index),
                    name,
                    describe_decimal_mismatch(format_number_label(cells.numeric_values[index]), ","),
                )
            return np.where(cells.ambiguous_mask, np.round(1000 * cells.numeric_values), cells.numeric_values)
        # Semicolons imply decimal commas. A writer that formats a fraction as 1.035 would also write 978.000.
        has_commas = self.delimiter == "," and len(self.columns) > 1
        is_mixed = (
            self.delimiter
            and not has_commas
            and np.any(np.abs(cells.numeric_values[~cells.ambiguous_mask]) > 0)
        )
        if self.delimiter == ";" or is_mixed:
            for index in np.flatnonzero(cells.ambiguous_mask):
                raise self.build_cell_error(
                    int(index), name, _describe_invalid_number(f"{cells.numeric_values[index]:.3f}", None, "")
                )
        return cells.numeric_values

    def convert_unparsed_cells(
        self,
        name: str,
        convert: Callable[[str], float | None],
        describe_error: Callable[[str], str],
        numeric_values: FloatArray,
    ) -> FloatArray:
        """Fill the unparsed cells of `numeric_values` with `convert(text)`.

        A result of None raises a `TableError` with the message `describe_error(text)`.
        """
        cells = self.columns[name]
        if cells.raw_texts is None or not cells.unparsed_counts:
            return numeric_values
        values = {text: convert(text) for text in cells.unparsed_counts}
        for text, value in values.items():
            if value is None:
                raise self.build_cell_error(
                    int((cells.raw_texts == text).argmax()), name, describe_error(text)
                )
        numbers = numeric_values.copy()
        is_unparsed = np.isnan(cells.numeric_values)
        numbers[is_unparsed] = [values.get(text, math.nan) for text in cells.raw_texts[is_unparsed]]
        return numbers

    def parse_categories(self, name: str) -> TextArray:
        """Return column `name` as whitespace-normalized text, with None for missing values."""
        return map_distinct_values(
            self.columns[name].to_texts(), lambda t: None if is_missing_token(t) else normalize_whitespace(t)
        )

    def normalize_texts(self, name: str) -> TextArray:
        """Return column `name` as whitespace-normalized text, keeping tokens such as "NA" as values."""
        return map_distinct_values(self.columns[name].to_texts(), normalize_whitespace)

    def parse_subjects(self, name: str) -> TextArray:
        """Return the subject identifiers in column `name`. An empty cell raises a `TableError`."""
        subjects = self.normalize_texts(name)
        if (empty := subjects == "").any():
            problem = f"the subject is missing ({empty.sum():,} in all). Fill it in, or delete the row."
            raise self.build_cell_error(int(empty.argmax()), name, problem)
        return subjects


def _parse_number(text: str, decimal: str | None, has_semicolons: bool) -> float | None:
    candidates = parse_number_candidates(text)
    if decimal is None and "," not in text and not (has_semicolons and "." in text):
        decimal = "."
    return candidates.get(decimal or "")


def _describe_invalid_number(text: str, decimal: str | None, hint: str) -> str:
    candidates = parse_number_candidates(text)
    if len(candidates) == 2:
        alternatives = " or ".join(map(format_number_label, candidates.values()))
        return (
            f"{quote_text(text)} could be {alternatives}. Say which with --decimal point or --decimal comma."
        )
    return (
        describe_decimal_mismatch(text, decimal)
        if candidates
        else f"{quote_text(text)} is not a number. {hint}"
    )


def describe_decimal_mismatch(text: str, decimal: str | None) -> str:
    """Describe a number `text` that conflicts with its column's decimal mark, `decimal`."""
    actual_mark, expected_mark = ("point", "comma") if decimal == "," else ("comma", "point")
    return (
        f"the number format changes: {quote_text(text)} needs a decimal {actual_mark}, "
        f"but other numbers a decimal "
        f"{expected_mark}. Write the whole column in one way; if it is, pass --decimal {actual_mark}."
    )


def concatenate_tables(tables: Sequence[Table]) -> Table:
    """Concatenate consecutive blocks of one table. Absent columns are filled by `add_missing_columns`."""
    if len(tables) == 1:
        return tables[0]
    names = dict.fromkeys(name for table in tables for name in table.columns)
    completed = [add_missing_columns(table, names) for table in tables]
    columns = {name: _concatenate_column(completed, name) for name in names}
    rows = np.concatenate([table.row_numbers for table in tables])
    notes = [note for table in tables for note in table.notes]
    return replace(tables[0], columns=columns, row_numbers=rows, notes=notes, encoding=tables[-1].encoding)


def _concatenate_column(tables: Sequence[Table], name: str) -> RawColumn:
    """Concatenate column `name`, resolving ambiguous cells with the first decimal mark of any block."""
    parts = [table.columns[name] for table in tables]
    decimal = next((part.decimal_mark for part in parts if part.decimal_mark), None)

    def concatenate_optional(arrays: Sequence[Any], fill_value: Any) -> Any:
        if all(array is None for array in arrays):
            return None
        pairs = zip(arrays, parts, strict=True)
        return np.concatenate(
            [
                np.full(len(part.numeric_values), fill_value) if array is None else array
                for array, part in pairs
            ]
        )

    raw_texts = concatenate_optional([part.raw_texts for part in parts], None)
    if decimal:
        return RawColumn(
            np.concatenate([table.resolve_ambiguous_numbers(name, decimal) for table in tables]),
            raw_texts,
            decimal,
        )
    numeric_values = np.concatenate([part.numeric_values for part in parts])
    return RawColumn(
        numeric_values, raw_texts, None, concatenate_optional([part.ambiguous_mask for part in parts], False)
    )


def add_missing_columns(table: Table, names: Iterable[str]) -> Table:
    """Add the `names` that `table` lacks, filled with NaN, or with zeros if the table is sparse."""
    filler = RawColumn.from_constant(0.0 if table.is_sparse else np.nan, len(table))
    return replace(table, columns={**table.columns, **{n: filler for n in names if n not in table.columns}})


def strip_comment_marker(name: str) -> str:
    """Remove the marker from the first name of a commented header. "#" and "# of parts" are whole names."""
    return re.sub(r"^\s*(?:#++|//)\s*+(?!of\b)(?=.)", "", name)


def normalize_column_names(header: Iterable[str]) -> list[str]:
    """Normalize whitespace and deduplicate with ".1", ".2" as pandas does. An empty name becomes columnN."""
    names: dict[str, None] = {}
    for position, cell in enumerate(header, start=1):
        stem = " ".join(cell.split()) or f"column{position}"
        name = stem
        duplicate_count = 0
        while name in names:
            duplicate_count += 1
            name = f"{stem}.{duplicate_count}"
        names[name] = None
    return list(names)
