"""Parses a live feed's lines into tables. Each line is one row, so a malformed line affects no other."""

import csv
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from inlier._data.frames import MAX_NESTING_DEPTH, NestingError, check_nesting_depth
from inlier._data.text import Vocabulary
from inlier._io import formats
from inlier._io.frames import build_raw_column
from inlier._io.header_block import (
    MAX_ANNOTATION_ROWS,
    count_required_cells,
    extract_units,
    has_unit_keyword,
    is_annotation_row,
    is_comment,
    is_commented_row,
    split_comment,
    split_line,
)
from inlier._io.layout import is_totals_label, resembles_data, select_delimiter
from inlier._io.number_parsing import detect_decimal_mark, is_number
from inlier._io.options import MAX_LINE_LENGTH, FileOptions, TableError, format_count, quote_text
from inlier._io.sources import TextDecoder
from inlier._io.table import Table, normalize_column_names, strip_comment_marker
from inlier._io.vectors import VectorFieldExpander, get_vector_name

_DECIMAL_MARK_SAMPLE_ROWS = 20
_MAX_HEADER_SEARCH_LINES = 100
_SEPARATORS = ',;|\t" '
_JSON_OBJECT_START = re.compile(r"\{(?!\s*[-+.\d])")  # {1,2} is a PostgreSQL array
# NumPy wraps a long vector, so that its quoted cell spans several lines.
_OPEN_VECTOR = re.compile(r'"(?:array\()?\[[-+.,\d\senaif]*$')
_VECTOR_CONTINUATION = re.compile(rb'\s*(?:[-+.,\d\senaif]*+(?:$|\].*")|dtype=.*")')


@dataclass(frozen=True)
class MalformedLine:
    """A line that cannot be parsed as a row."""

    row_number: int
    message: str


@dataclass(frozen=True)
class _Row:
    row_number: int
    column_names: tuple[str, ...]
    cells: list[Any]
    units: dict[str, str]


type _ParsedLine = _Row | Table | MalformedLine


@dataclass
class ParserState:
    """What a `LineParser` has learned from the lines so far. The field names are saved by `inlier watch`."""

    line_count: int = 0
    row_count: int = 0
    column_names: tuple[str, ...] = ()
    header_text: str = ""
    delimiter: str | None = None
    decimal_mark: str | None = None
    units: dict[str, str] = field(default_factory=dict)
    unit_lines: list[str] = field(default_factory=list)  # of a header block that has not ended
    preamble_lines_left: int = 0
    annotation_lines_left: int = 0
    open_row_text: str = ""  # the start of a row whose vector continues on the next line


class LineParser:
    """Parses lines of delimited text or of JSON.

    A header is a line that has at least half of `required_names`. It may recur or change when a log is
    rotated. Until there is one, columns are matched by position. `known_names` are all the model's columns.
    Comments, and the preamble and the annotations of a header block, give no rows.
    """

    def __init__(
        self,
        source: str,
        options: FileOptions,
        required_names: Sequence[str],
        known_names: Sequence[str],
        state: ParserState | None = None,
    ) -> None:
        self._source = source
        self._options = options
        self._required_names = required_names
        self._required_header_names = set(map(get_vector_name, required_names))
        self._vectors = VectorFieldExpander(known_names)
        self._vocabulary = Vocabulary([*known_names, *self._vectors.lengths])
        self.state = state or ParserState()

    def parse_lines(
        self, lines: list[bytes], *, emit_rows: bool = True, fragment: bytes = b"", starts_file: bool = False
    ) -> Iterator[Table | MalformedLine]:
        """Yield the rows of `lines`, in order. A header gives an empty table, even without `emit_rows`.

        `fragment` is the unterminated last line of the previous file, which `lines[0]` may complete.
        Unless it does, `starts_file` applies the option `skip` again.
        """
        if fragment.strip():
            if self._completes_fragment(fragment, lines[0]):
                lines = [fragment + lines[0], *lines[1:]]
                starts_file = False
            else:
                yield self._reject_truncated_line(fragment.decode(errors="replace"))
        if starts_file:
            self.state.line_count = 0
        if lines and not self.state.line_count:
            _check_text_format(lines[0], self._source)
            self.state.preamble_lines_left = self._measure_preamble(lines[self._options.skip :])
        items = (item for line in lines for item in self._parse_line(line, emit_rows))
        for layout, group in itertools.groupby(items, _get_row_layout):
            members: list[Any] = list(group)
            if layout is None:
                yield from members
            else:
                yield self._build_table(*layout, members)

    def _measure_preamble(self, lines: list[bytes]) -> int:
        """Return the maximum line count of the preamble of a file that starts with `lines`."""
        expected = self._options.usual_layout
        texts = [line[:10_000].decode(errors="replace") for line in lines[:_MAX_HEADER_SEARCH_LINES]]
        texts = [text for text in texts if text.strip()]
        if not texts or self._options.header is not None or texts[0].lstrip().startswith("{"):
            return 0
        for index, text in enumerate(texts):
            if (
                self._find_commented_header(text)
                or self._has_required_names(split_line(text, self._get_delimiter(text)))
                or (resembles_data(text, expected) and not (index and expected.dialect.skip))
            ):
                return index
        # The header has not arrived yet, or the table has none.
        line_count = (
            0 if self._options.skip else expected.dialect.skip
        ) + expected.dialect.preamble_row_count
        return 2 * line_count if expected.has_header else line_count

    def _completes_fragment(self, fragment: bytes, line: bytes) -> bool:
        """Return whether `line` is the rest of `fragment`: together they have exactly one row's cells."""
        with suppress(ValueError):
            text = self._decode_line(fragment + line)
            if _JSON_OBJECT_START.match(text):
                return bool(self._parse_json_object(text))
            cells = self._split_cells(self._decode_line(line))
            is_header = bool(cells) and self._is_header(cells)
            joined_count = len(self._split_cells(text))
            if self.state.column_names:
                return not is_header and joined_count == len(self.state.column_names)
            return not is_header and len(cells) < len(self._required_names)
        return False

    def _reject_line(self, problem: object) -> MalformedLine:
        self.state.row_count += 1
        return MalformedLine(
            self.state.row_count, f"{self._source}, data row {self.state.row_count}: {problem}"
        )

    def _reject_truncated_line(self, text: str) -> MalformedLine:
        return self._reject_line(f"the line {quote_text(text, 60)} was cut off before its end.")

    def _parse_line(self, line: bytes, emit_rows: bool) -> Iterator[_ParsedLine]:
        state = self.state
        state.line_count += 1
        if state.line_count <= self._options.skip or not line.strip():
            return
        is_preamble = state.preamble_lines_left > 0
        state.preamble_lines_left -= is_preamble
        if open_text := state.open_row_text:
            state.open_row_text = ""
            if not _VECTOR_CONTINUATION.match(line) or len(open_text) > MAX_LINE_LENGTH:
                yield from [self._reject_truncated_line(open_text)] if emit_rows else ()
                open_text = ""
        try:
            text = f"{open_text} {self._decode_line(line)}".lstrip(" ")
            if self._vectors.lengths and text.count('"') % 2 and _OPEN_VECTOR.match(text, text.rfind('"')):
                state.open_row_text = text
                return
            if self._ends_with_header(text):
                # A logger that died within a line appends its header to it on restarting.
                truncated_text = text.removesuffix(state.header_text).removesuffix("\ufeff")
                if truncated_text and emit_rows:
                    yield self._reject_truncated_line(truncated_text)
                self._begin_annotations()
                return
            if _JSON_OBJECT_START.match(text):
                cells = self._parse_json_object(text)
            elif is_comment(text) and (header := self._find_commented_header(text)):
                yield self._accept_header(header[0], text, header[1])
                return
            elif self._skips_line(text, is_preamble):
                return
            elif self._is_header(cells := self._split_cells(text)):
                yield self._accept_header(cells, text, self._get_delimiter(text))
                return
            elif state.column_names:
                cells = self._check_cell_count(cells, text)
        except ValueError as error:
            if emit_rows and not is_preamble:
                yield self._reject_line(error)
            return
        self._end_header_block()
        if emit_rows:
            state.row_count += 1
            yield _Row(state.row_count, state.column_names, cells, state.units)

    def _ends_with_header(self, text: str) -> bool:
        """Return whether `text` ends with the current header. A data row may end with numeric names."""
        header_text = self.state.header_text
        if len(self.state.column_names) < 2 or not header_text or not text.endswith(header_text):
            return False
        return text == header_text or any(map(str.isalpha, header_text))

    def _find_commented_header(self, text: str) -> tuple[list[str], str] | None:
        """Return the names in the comment `text` and their delimiter, or None if it is no header."""
        if not is_comment(text) or self._options.header is False:
            return None
        for delimiter in self._get_delimiter(text), self._options.delimiter_character or " ":
            cells = split_line(text, delimiter)
            if not self._vocabulary.find_match(cells[0]):
                has_keyword = not self._vocabulary.find_match(strip_comment_marker(cells[0]))
                cells = split_comment(text, delimiter, len(cells) - has_keyword)
            names = set(map(self._vocabulary.find_match, cells))
            is_prose = delimiter == " " and 2 * len(names - {None}) <= len(cells)
            if self._has_required_names(cells) and not is_prose:
                return cells, delimiter
        return None

    def _skips_line(self, text: str, is_preamble: bool) -> bool:
        """Return whether `text` is empty, totals, a comment, or a part of a preamble or of annotations."""
        state = self.state
        filled_text = text.lstrip(_SEPARATORS)
        if not filled_text and len(state.column_names) != 1:
            return True
        if filled_text[:1].isalpha() and self._is_totals_row(text):
            return True
        if not (is_preamble or state.annotation_lines_left or is_comment(text)):
            return False
        expected = self._options.usual_layout
        delimiter = self._get_delimiter(text)
        cells = split_line(text, delimiter)
        names = list(map(self._vocabulary.find_match, state.column_names or expected.dialect.column_names))
        numeric_indices, time_indices = (
            [index for index, name in enumerate(names) if name in typed_names]
            for typed_names in ({*expected.numeric_names, *self._vectors.lengths}, set(expected.time_names))
        )
        has_text_first_column = 0 not in numeric_indices + time_indices
        is_commented = is_commented_row(text, delimiter, len(names), has_text_first_column)
        # Short dashes in all numeric columns, and nothing else, are missing values.
        is_rule = set("".join(cells)) == {"-"} and ("---" in text or len(numeric_indices) < len(cells))
        is_annotation = state.annotation_lines_left > 0 and (
            is_commented or is_rule or is_annotation_row(cells, numeric_indices, time_indices)
        )
        if is_annotation or has_unit_keyword(text):
            state.unit_lines = [*state.unit_lines[-MAX_ANNOTATION_ROWS:], text]
        state.annotation_lines_left -= is_annotation
        if is_preamble and not expected.dialect.skip and resembles_data(text, expected):
            state.preamble_lines_left = 0
            return False
        return is_commented or is_annotation or (is_preamble and not self._has_required_names(cells))

    def _is_totals_row(self, text: str) -> bool:
        """Return whether the first filled cell is a totals label, and cannot be a category or a subject."""
        if not is_totals_label(re.split(r'[,;|\t"]', text.lstrip(_SEPARATORS), maxsplit=1)[0]):
            return False
        cells = split_line(text, self._get_delimiter(text))
        name = next((name for name, cell in zip(self.state.column_names, cells, strict=False) if cell), None)
        expected = self._options.usual_layout
        text_names = set(self._required_names).difference(expected.numeric_names, expected.time_names)
        return name is not None and self._vocabulary.find_match(name) not in text_names

    def _begin_annotations(self) -> None:
        self.state.preamble_lines_left = 0
        self.state.annotation_lines_left = MAX_ANNOTATION_ROWS

    def _end_header_block(self) -> None:
        """Take the units from the header block, if the current data row is the first below one."""
        state = self.state
        if state.unit_lines and state.delimiter:
            rows = [
                split_comment(text, state.delimiter, len(state.column_names))
                if is_comment(text)
                else split_line(text, state.delimiter)
                for text in state.unit_lines
            ]
            state.units = extract_units(state.column_names, rows) or state.units
        state.unit_lines = []
        state.annotation_lines_left = 0

    def _accept_header(self, cells: list[str], text: str, delimiter: str) -> Table:
        state = self.state
        self._begin_annotations()
        state.units = {}
        if not state.column_names:
            state.row_count = 0  # titles above the first header are not rows
        state.column_names = tuple(normalize_column_names(cells))
        state.header_text = text
        state.decimal_mark = None
        state.delimiter = delimiter
        return self._build_table(state.column_names, len(cells), [])

    def _decode_line(self, line: bytes) -> str:
        if len(line) > MAX_LINE_LENGTH:
            raise ValueError(f"the line has over {MAX_LINE_LENGTH:,} characters, the limit.")
        text = (
            line.decode()
            if line.isascii()
            else "".join(TextDecoder("the line", self._options).decode_blocks(iter([line])))
        )
        return text.replace("\0", "").strip(" ")

    def _get_delimiter(self, text: str) -> str:
        """Return the delimiter for `text`. A line that lacks the current one may be a new header."""
        delimiter = self.state.delimiter
        is_known = delimiter is not None and (delimiter in text or len(self.state.column_names) == 1)
        return (
            self._options.delimiter_character
            or (delimiter if is_known else None)
            or select_delimiter([text], self._options.usual_layout)
        )

    def _split_cells(self, text: str) -> list[str]:
        delimiter = self._get_delimiter(text)
        try:
            lines = [text.replace("\t", " ") if delimiter == " " else text]
            return next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), [])
        except csv.Error as error:
            raise ValueError(f"{quote_text(text, 60)} cannot be split into cells ({error}).") from None

    def _is_header(self, cells: list[str]) -> bool:
        names = self.state.column_names
        if self._options.header is False or (self._options.header and not names):
            return self._options.header
        if len(cells) == len(names) and cells[0] and not self._vocabulary.find_match(cells[0]):
            return tuple(normalize_column_names(cells[:2])) == names[:2]
        return self._has_required_names(cells)

    def _has_required_names(self, cells: list[str]) -> bool:
        names = {get_vector_name(name) for name in map(self._vocabulary.find_match, cells) if name}
        if all(map(is_number, names)):  # the values of a data row may equal some numeric names
            return names >= self._required_header_names
        return 2 * len(names & self._required_header_names) >= len(self._required_header_names)

    def _check_cell_count(self, cells: list[str], text: str) -> list[str]:
        """Return one cell for each column of the header. Only empty extra cells are allowed."""
        column_count = len(self.state.column_names)
        if len(cells) < column_count and len(cells) == count_required_cells(self.state.column_names):
            return [*cells, ""]
        if len(cells) < column_count or any(cells[column_count:]):
            raise ValueError(
                f"{format_count(len(cells), 'cell')} where the header has {column_count} "
                f"({quote_text(text, 60)})."
            )
        return cells[:column_count]

    def _parse_json_object(self, text: str) -> list[Any]:
        """Return an object's values. The first object sets the columns; an absent key is missing."""
        try:
            record = dict(_flatten_json("", json.loads(text)))
        except NestingError, RecursionError:
            raise ValueError(
                f"the values are nested over {MAX_NESTING_DEPTH} levels deep, the limit."
            ) from None
        except ValueError:
            raise ValueError(f"{quote_text(text, 60)} is not one complete JSON object.") from None
        record = self._vectors.expand_record(record)
        fields = {}
        for key, value in record.items():
            name = self._vocabulary.find_match(key) or key
            fields[key if name in record else name] = value  # the key t must not overwrite the key T
        if fields.keys().isdisjoint(self._required_names):
            raise ValueError(f"{quote_text(text, 60)} has none of the model's columns.")
        state = self.state
        state.column_names = state.column_names or tuple(dict.fromkeys([*fields, *self._required_names]))
        return [fields.get(name) for name in state.column_names]

    def _infer_decimal_mark(self, rows: Sequence[_Row]) -> str | None:
        """Return "," if the feed uses decimal commas. All columns vote, since 52,316 is ambiguous."""
        state = self.state
        if self._options.decimal_mark or state.delimiter == ",":
            return self._options.decimal_mark
        texts = [
            cell for row in rows[:_DECIMAL_MARK_SAMPLE_ROWS] for cell in row.cells if isinstance(cell, str)
        ]
        state.decimal_mark = detect_decimal_mark(texts) or state.decimal_mark
        # Semicolons are the delimiter where the comma is the decimal mark.
        if (self._options.delimiter_character or state.delimiter) == ";" and not state.decimal_mark:
            state.decimal_mark = "," if any("," in text and is_number(text) for text in texts) else None
        return "," if state.decimal_mark == "," else None

    def _build_table(self, names: tuple[str, ...], column_count: int, rows: Sequence[_Row]) -> Table:
        decimal_mark = self._infer_decimal_mark(rows)
        units = rows[0].units if rows else {}
        columns = {
            name: build_raw_column([row.cells[index] for row in rows], decimal_mark)
            for index, name in enumerate(names or normalize_column_names([""] * column_count))
        }
        row_numbers = np.array([row.row_number for row in rows], np.int64)
        delimiter = self._options.delimiter_character or self.state.delimiter
        return Table(self._source, columns, row_numbers, bool(names), delimiter=delimiter, units=units)


def _get_row_layout(item: _ParsedLine) -> tuple[tuple[str, ...], int] | None:
    return (item.column_names, len(item.cells)) if isinstance(item, _Row) else None


def _flatten_json(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield nested values under the column names that the JSON Lines reader gives them."""
    check_nesting_depth(depth)
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _flatten_json(f"{name}.{key}" if name else key, member, depth + 1)
    elif isinstance(value, list) and not any(isinstance(member, str | dict | list) for member in value):
        yield from ((f"{name}[{index}]", member) for index, member in enumerate(value, start=1))
    else:
        yield name, value


def _check_text_format(first_line: bytes, source: str) -> None:
    if formats.detect_binary_format(first_line) or first_line.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise TableError(
            f"{source} is compressed, binary or UTF-16, so it has no lines to follow. Use 'inlier predict'."
        )
