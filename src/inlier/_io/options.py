"""File and column options, input size limits, `TableError` and message formatting."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

MAX_COLUMNS = 10_000
MAX_CATEGORIES = 10_000
MAX_CELLS_IN_MEMORY = 1_000_000_000
MAX_LINE_LENGTH = 16_000_000
MAX_WORKBOOK_BYTES = 2_000_000_000
MAX_GZIP_RATIO = 500
MAX_PARQUET_VALUES_PER_BYTE = 1000

ProgressCallback = Callable[[int, int], None]
"""Called with the completed and the total amount of work. The total is 0 if unknown."""


class TableError(ValueError):
    """Raised for an invalid table or table option. The message names the file, the cause and the remedy.

    Examples
    --------
    >>> from inlier.tables import ColumnOptions, TableError
    >>> try:
    ...     ColumnOptions(normal=("fine",))
    ... except TableError as error:
    ...     print(error)
    --normal needs --label, to say which column holds that value.
    """


def check_column_limit(column_count: int, source: str) -> None:
    """Raise a `TableError` if `column_count` exceeds `MAX_COLUMNS`."""
    if column_count > MAX_COLUMNS:
        raise TableError(f"{source} has {column_count:,} columns; the limit is {MAX_COLUMNS:,}.")


def build_cell_error(source: str, row: int, column: str, problem: str) -> TableError:
    """Build the error for one cell. `row` is 1 for the first data row."""
    return TableError(f"{source}, data row {row}, column {quote_text(column)}: {problem}")


def quote_text(text: str, max_length: int = 40) -> str:
    """Quote `text` for a message, truncated to `max_length` characters with control characters escaped."""
    return repr(text if len(text) <= max_length else text[: max_length - 3] + "...")


def format_quoted_list(texts: Iterable[str], max_count: int = 8) -> str:
    """Quote and join the first `max_count` of `texts`, followed by the count of the remainder."""
    texts = list(texts)
    remainder = f" and {len(texts) - max_count:,} more" if len(texts) > max_count else ""
    return ", ".join(map(quote_text, texts[:max_count])) + remainder


def format_count(count: int, noun: str) -> str:
    """Format `count` with its pluralized `noun`, as in "1 row" or "2,000 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def is_valid_delimiter(text: str) -> bool:
    """Return whether `text` is one character other than a quote or a line break."""
    return len(text) == 1 and text not in '"\r\n'


@dataclass(frozen=True)
class FileDialect:
    """How a table was read. A model saves that of its training table.

    Attributes
    ----------
    column_names : the file's columns, before any vector is expanded.
    delimiter : the delimiter of delimited text.
    sheet, header, skip : the `FileOptions` that were set.
    preamble_row_count : the number of non-blank rows above the header, or else above the first data row.
    """

    column_names: tuple[str, ...] = ()
    delimiter: str | None = None
    sheet: str | None = None
    header: bool | None = None
    skip: int = 0
    preamble_row_count: int = 0


@dataclass(frozen=True)
class ExpectedLayout:
    """The layout of a model's training table. A reader follows it unless the file contradicts it."""

    dialect: FileDialect = FileDialect()
    has_header: bool = True
    numeric_names: tuple[str, ...] = ()
    time_names: tuple[str, ...] = ()

    @property
    def header_names(self) -> tuple[str, ...]:
        """The column names that a header is expected to have."""
        return self.dialect.column_names if self.has_header else ()


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    """Options that override the automatic detection of a file's format.

    Parameters
    ----------
    sheet : str, optional
        The sheet of a workbook, by name or by position from 1.
    header : bool, optional
        Whether the first row holds the column names.
    skip : int, default=0
        Lines to skip at the top of the file.
    delimiter : str, optional
        The character between cells, or "tab". A space matches any run of whitespace.
    decimal : {"point", "comma"}, optional
        The decimal mark, for numbers such as 1,234.
    encoding : str, optional
        The text encoding, such as cp1251 or shift_jis.
    usual_encoding : str, optional
        The preferred encoding if detection is inconclusive. A model sets it to that of its training table.
    usual_layout : object, optional
        The preferred delimiter, sheet and header. A model sets it to those of its training table.

    Examples
    --------
    >>> from inlier.tables import FileOptions
    >>> FileOptions(delimiter="tab", decimal="comma").decimal_mark
    ','
    """

    sheet: str | None = None
    header: bool | None = None
    skip: int = 0
    delimiter: str | None = None
    decimal: Literal["point", "comma"] | None = None
    encoding: str | None = None
    usual_encoding: str | None = None
    usual_layout: ExpectedLayout = field(default=ExpectedLayout(), repr=False)

    def __post_init__(self) -> None:
        if self.skip < 0:
            raise TableError(f"--skip takes a number of lines, not {self.skip}.")
        character = self.delimiter_character
        if character is not None and not is_valid_delimiter(character):
            raise TableError(f'--delimiter takes one character or "tab", not {quote_text(character)}.')

    @property
    def delimiter_character(self) -> str | None:
        """The delimiter as a single character."""
        return "\t" if self.delimiter in ("tab", r"\t") else self.delimiter

    @property
    def decimal_mark(self) -> str | None:
        """The decimal mark as a single character."""
        return {"point": ".", "comma": ",", None: None}[self.decimal]


@dataclass(frozen=True, kw_only=True)
class ColumnOptions:
    """Options that override the inferred roles of a table's columns.

    A column is specified by its name or by its 1-based position.

    Parameters
    ----------
    label : str, optional
        The column that holds each row's class.
    normal : tuple of str, default=()
        The labels of the normal rows. Without them, `label` trains a classifier.
    by : str, optional
        The column that identifies the subject (a person or a machine). One model is fitted per subject.
    group : str, optional
        The column that identifies groups of dependent rows, such as a patient's visits or a log's runs.
    time : str, optional
        The timestamp column, which makes the table a log.
    id : str, optional
        The column that identifies the rows in the output.
    ignore : tuple of str, default=()
        Columns to exclude.
    use : tuple of str, default=()
        Columns to keep as features even if inferred to be ids, dates, counters or labels.
    category : tuple of str, default=()
        Numeric columns to treat as categorical.
    missing : tuple of str, default=()
        Sentinel codes for missing values, such as "-999". Further codes are detected from the values,
        unless "none" is included.
    pivot : str, optional
        For a log in long format, "TAG=VALUE": the column that names each record's sensor, and the column of
        its value. TAG may be several columns, separated by commas.
    resample : str, optional
        For a log, the interval of the time steps, such as "10min".
    max_age : str, optional
        For a pivoted or resampled log, how long a value is carried forward, such as "2h".
    text : tuple of str, default=()
        Columns of free text to learn from. By default free text is used only if no other column varies.

    Examples
    --------
    >>> from inlier.tables import ColumnOptions
    >>> ColumnOptions(label="state", normal=("fine",), group="patient").verbatim_columns
    ['state', 'patient']
    """

    label: str | None = None
    normal: tuple[str, ...] = ()
    by: str | None = None
    group: str | None = None
    time: str | None = None
    id: str | None = None
    ignore: tuple[str, ...] = ()
    use: tuple[str, ...] = ()
    category: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    pivot: str | None = None
    resample: str | None = None
    max_age: str | None = None
    text: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.text and (self.by is not None or self.time is not None):
            raise TableError(
                "--text cannot be combined with --by or --time. For dependent rows, use --group."
            )
        if self.normal and self.label is None:
            raise TableError("--normal needs --label, to say which column holds that value.")

    @property
    def verbatim_columns(self) -> list[str]:
        """The columns whose source text is preserved even for numeric cells."""
        names = self.label, self.by, self.group, self.id, *self.category, *self.text
        return [name for name in names if name is not None]
