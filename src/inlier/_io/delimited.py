"""Parser for delimited text, which converts blocks of text to tables."""

import csv
import itertools
import re
import statistics
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from inlier._io.formats import quote_csv_cell
from inlier._io.header_block import (
    count_required_cells,
    has_unit_keyword,
    is_comment,
    remove_comments,
    split_leading_comments,
    split_line,
    split_trailer,
)
from inlier._io.layout import detect_layout, is_totals_label, select_delimiter
from inlier._io.number_parsing import detect_decimal_mark, is_missing_token, is_number
from inlier._io.options import (
    MAX_LINE_LENGTH,
    ExpectedLayout,
    FileDialect,
    TableError,
    check_column_limit,
    format_count,
    quote_text,
)
from inlier._io.records import (
    MAX_QUERY_COLUMNS,
    VerbatimColumnSelector,
    fetch_raw_columns,
    quote_sql_literal,
    quote_sql_path,
)
from inlier._io.table import RawColumn, Table
from inlier._io.timestamp_parsing import is_timestamp

_HEAD_ROW_COUNT = 100
# DuckDB drops the rows after an unclosed quote. This sentinel row shows that none was dropped.
_SENTINEL = "\x03"
_NUMERIC_CODE = re.compile(r"\s*(0\d+|\d{16,})\s*")


def _detect_decimal_marks(
    rows: Sequence[Sequence[str]], column_count: int, default_mark: str | None
) -> list[str | None]:
    """Return the decimal mark of each of `column_count` columns, detected from the leading `rows`."""
    if default_mark != "," and not any("," in cell for row in rows for cell in row):
        dotted_cells = [cell for row in rows for cell in row if "." in cell][:200]
        return [default_mark or detect_decimal_mark(dotted_cells)] * column_count
    columns = itertools.islice(itertools.zip_longest(*rows, fillvalue=""), column_count)
    detected_marks = [detect_decimal_mark(column) for column in columns]
    return _fill_decimal_marks(detected_marks + [None] * (column_count - len(detected_marks)), default_mark)


def _fill_decimal_marks(marks: Sequence[str | None], default_mark: str | None = None) -> list[str | None]:
    """Replace each None in `marks` with `default_mark`, or else with the most common mark."""
    fallback_mark = default_mark or (max(".,", key=marks.count) if any(marks) else None)
    return [mark or fallback_mark for mark in marks]


class DelimitedTextParser:
    """Parses the blocks of one file with the dialect and the header detected in its first block."""

    def __init__(
        self,
        source: str,
        temporary_directory: Path,
        connection: duckdb.DuckDBPyConnection,
        delimiter: str | None,
        expected: ExpectedLayout,
    ) -> None:
        self._source = source
        self._staging_path = temporary_directory / "block.csv"
        self._delimiter = delimiter
        self._connection = connection
        self._expected = expected
        self._header_comments: list[str] = []
        self._required_cell_count = 0
        self._slot_count = 0
        self._has_quotes = False
        self._is_padded = False
        self._present_marks = ""

    def parse_blocks(
        self,
        blocks: Iterator[str],
        header: bool | None,
        decimal: str | None,
        select_verbatim: VerbatimColumnSelector,
    ) -> Iterator[Table]:
        """Yield one table per block. `header` and `decimal` override detection unless None."""
        block = next((block for block in blocks if not block.isspace() and block), "")
        block, comments = self._split_header_comments(block)
        rows = self._read_head(block)
        delimiter = str(self._delimiter)
        comments = self._header_comments + list(filter(has_unit_keyword, comments))
        layout = detect_layout(rows, comments, delimiter, self._source, header, self._expected)
        names = layout.column_names
        dialect = FileDialect(delimiter=delimiter, preamble_row_count=layout.preamble_row_count)
        self._required_cell_count = count_required_cells(names)
        row_shape = delimiter, len(names), layout.has_text_first_column
        body = rows[layout.data_start_index :]
        check_column_limit(len(names), self._source)
        decimal_marks = _detect_decimal_marks(body, len(names), decimal)
        verbatim_names = set(select_verbatim(names))
        verbatim_indices = {i for i, name in enumerate(names) if name in verbatim_names}
        verbatim_indices |= {
            i for row in body[:10] for i, cell in enumerate(row[: len(names)]) if _is_text_cell(cell)
        }
        notes = [f"{self._source} {note}" for note in layout.notes]
        row_offset = 0
        start = layout.data_start_index
        is_staged = True
        for next_block in itertools.chain(blocks, [None]):
            if self._header_comments and not is_staged:
                block, _ = remove_comments(block, *row_shape, self._header_comments)
            if next_block is None:
                table_block, trailer = split_trailer(block, *row_shape)
                if trailer and (row_offset or len(trailer) < len(body)):
                    block = table_block
                    is_staged = False
                    notes.append(
                        f"{self._source} has {format_count(len(trailer), 'line')} below the table, "
                        f"skipped from {quote_text(trailer[0], 60)} on."
                    )
            if not is_staged:
                self._stage_block(block)
            cells = self._fetch_cells(start, row_offset, decimal_marks, verbatim_indices, layout.has_header)
            if row_offset == 0 and not any(decimal_marks) and self._present_marks:
                inferred_marks = [
                    None if np.isnan(column.numeric_values).all() else column.infer_decimal_mark()
                    for column in cells
                ]
                if any(decimal_marks := _fill_decimal_marks(inferred_marks)):
                    cells = self._fetch_cells(
                        start, row_offset, decimal_marks, verbatim_indices, layout.has_header
                    )
            row_numbers = np.arange(row_offset + 1, row_offset + 1 + len(cells[0].numeric_values))
            if empty_row_count := self._count_empty_rows(block, len(names)):
                notes.append(
                    f"{self._source} has {format_count(empty_row_count, 'row')} with every cell empty, "
                    f"skipped."
                )
            columns = dict(zip(names, cells, strict=True))
            table = Table(
                self._source,
                columns,
                row_numbers,
                layout.has_header,
                notes,
                delimiter,
                units=layout.units,
                dialect=dialect,
            )
            if next_block is None:
                yield _drop_totals_row(table)
                return
            yield table
            is_staged = False
            block = next_block
            row_offset = row_offset + len(table)
            start = 0
            notes = []

    def _count_empty_rows(self, block: str, column_count: int) -> int:
        """Count the rows whose cells are all empty, excluding trailing ones, which are blank lines."""
        empty_row_pattern = re.escape(str(self._delimiter) * (column_count - 1)) or '(?:"")?'
        return sum(
            1 for _ in re.finditer(f"\n{empty_row_pattern}(?=\n)", block.rstrip(f"\n{self._delimiter}"))
        )

    def _list_head_lines(self, block: str) -> list[str]:
        """Return the leading non-blank lines of `block`, of which there must be at least one."""
        lines = block[:4_000_000].split("\n", 4 * _HEAD_ROW_COUNT)[: 4 * _HEAD_ROW_COUNT]
        if not (lines := list(filter(str.strip, lines))):
            raise TableError(f"{self._source} is empty.")
        return lines

    def _split_header_comments(self, block: str) -> tuple[str, list[str]]:
        """Select the delimiter, and return the first `block` without comments, and its later comments.

        Only a file that starts with a comment may have comments between its rows.
        """
        if declaration := re.match(r'\s*"?sep=(.)"? *(?:\n|$)', block):
            self._delimiter = self._delimiter or declaration[1]
            block = block[declaration.end() :]
        self._header_comments, block = split_leading_comments(block)
        lines = self._list_head_lines(block)
        names = self._expected.header_names
        if (
            names
            and all(map(is_comment, lines))
            and any(all(name in line for name in names) for line in lines)
        ):
            self._delimiter = self._delimiter or "\t"  # a commented header block with no rows
            return self._delimiter.join(map(quote_csv_cell, names)), []
        self._delimiter = self._delimiter or select_delimiter(lines, self._expected)
        if not self._header_comments:
            return block, []
        rows = [split_line(line, self._delimiter) for line in lines if not is_comment(line)] or [[""]]
        row = statistics.median_high([(len(row), index, row) for index, row in enumerate(rows)])[-1]
        has_text_first_column = not (is_number(row[0]) or is_timestamp(row[0]))
        return remove_comments(block, self._delimiter, len(row), has_text_first_column, self._header_comments)

    def _read_head(self, block: str) -> list[list[str]]:
        """Stage `block`, and return its leading non-blank rows as lists of cells."""
        assert self._delimiter is not None
        lines = self._list_head_lines(block)
        # A spreadsheet that opens a semicolon-delimited file as CSV pads its lines with commas.
        self._is_padded = self._delimiter == ";" and any(line.endswith((",,", ";,")) for line in lines)
        lines = self._normalize_block("\n".join(lines)).split("\n")
        lines = [re.sub(r'"[^"]*"', "q", line) for line in lines]
        max_cell_count = max(line.count(self._delimiter) for line in lines) + 1
        column_count = max(line.removesuffix(self._delimiter).count(self._delimiter) for line in lines) + 1
        check_column_limit(column_count, self._source)
        self._slot_count = max_cell_count + 2
        self._stage_block(block)
        limit = max(20, min(_HEAD_ROW_COUNT, 20_000 // max_cell_count))
        query = f"FROM {self._build_relation_sql()} LIMIT {limit}"
        rows = (
            self._split_wide_rows(limit)
            if self._slot_count > MAX_QUERY_COLUMNS
            else self._run_query(lambda: self._connection.execute(query).fetchall())
        )
        rows = [[cell for cell in row if cell is not None] for row in rows if row[0] != _SENTINEL]
        if not any(rows):
            raise TableError(f"{self._source} has no filled cells, or starts with a quote that never closes.")
        return [row for row in rows if row]

    def _normalize_block(self, block: str) -> str:
        """Collapse runs of whitespace in space-delimited text, or strip the commas that pad lines."""
        if self._delimiter == " ":
            if '"' in block:
                return re.sub(
                    r'(?m)("[^"]*")|^[ \t]+|[ \t]+$|([ \t])+', lambda m: m[1] or " " * bool(m[2]), block
                )
            return "\n".join([" ".join(line.split()) for line in block.split("\n")])
        return re.sub(r"(?m),+$", "", block) if self._is_padded else block

    def _stage_block(self, block: str) -> None:
        """Write `block` and the sentinel row to the staging file, and record which marks occur in it."""
        block = self._normalize_block(block)
        self._has_quotes = '"' in block
        first_line = block[: max(0, block.find("\n"))]
        # Marks in the header are ignored, since they would enable the slower numeric cast.
        body_offset = 0 if re.search(r"\d[._,]\d", first_line) else len(first_line)
        marks = "._," if self._has_quotes or self._delimiter != "," else "._"
        self._present_marks = "".join(mark for mark in marks if block.find(mark, body_offset) >= 0)
        self._staging_path.unlink(missing_ok=True)  # some file systems flush an overwritten file to disk
        with self._staging_path.open("wb") as file:
            file.write(block.encode().replace(b"\0", b""))
            file.write(f"\n{_SENTINEL}\n".encode())

    def _build_relation_sql(self) -> str:
        columns = ", ".join(f"c{i}: 'VARCHAR'" for i in range(self._slot_count))
        # Cells past the end of a row are NULL and empty cells are '', so short rows are detectable.
        return f"""read_csv(
            {quote_sql_path(self._staging_path)}, auto_detect = false, header = false,
            columns = {{{columns}}},
            delim = {quote_sql_literal(self._delimiter or ",")}, quote = '"', escape = '"', nullstr = chr(1),
            null_padding = true, parallel = {not self._has_quotes}, hive_partitioning = false,
            max_line_size = {MAX_LINE_LENGTH}
        ) WHERE CASE WHEN c0 > '!' AND c0 < '~' THEN true
            ELSE trim(concat(*COLUMNS(*)), ' \t\xa0') <> '' END"""

    def _fetch_cells(
        self,
        start: int,
        row_offset: int,
        decimal_marks: Sequence[str | None],
        verbatim_indices: Collection[int],
        has_header: bool,
    ) -> list[RawColumn]:
        """Fetch the staged block from row index `start` on. `row_offset` counts the preceding data rows."""
        if self._slot_count > MAX_QUERY_COLUMNS:
            return self._fetch_wide_cells(start, row_offset, decimal_marks, verbatim_indices, has_header)
        column_count = len(decimal_marks)
        has_extra_cells = " OR ".join(f"trim(c{i}) <> ''" for i in range(column_count, self._slot_count))
        extras = {
            "ragged": f"c{self._required_cell_count - 1} IS NULL OR coalesce({has_extra_cells}, false)",
            "is_end": f"coalesce(c0 = {quote_sql_literal(_SENTINEL)}, false)",
        }
        relation = f"{self._build_relation_sql()} OFFSET {start}" if start else self._build_relation_sql()
        cells, result = self._run_query(
            lambda: fetch_raw_columns(
                self._connection, relation, decimal_marks, verbatim_indices, extras, self._present_marks
            )
        )
        ragged = result["ragged"] & ~result["is_end"]
        if not result["is_end"][-1:].any():
            row = row_offset + int(ragged.argmax() if ragged.any() else len(ragged)) + 1
            raise self._build_quote_error(row)
        if ragged.any():
            index = int(ragged.argmax())
            query = f"FROM {self._build_relation_sql()} LIMIT 1 OFFSET {start + index}"
            row_cells = [cell for cell in self._connection.execute(query).fetchall()[0] if cell is not None]
            raise self._build_ragged_row_error(
                f"data row {row_offset + index + 1}", row_cells, column_count, has_header
            )
        return [column[:-1] for column in cells]

    def _split_wide_rows(self, limit: int | None = None) -> list[list[str]]:
        """Split the first `limit` non-blank rows of the staged block, which is too wide for DuckDB."""
        rows: list[list[str]] = []
        with self._staging_path.open(encoding="utf-8", newline="") as file, suppress(csv.Error):
            # An unclosed quote exceeds the field size limit, and then the sentinel is absent from `rows`.
            reader = csv.reader(file, delimiter=self._delimiter or ",", skipinitialspace=True)
            rows.extend(itertools.islice((row for row in reader if any(map(str.strip, row))), limit))
        return rows

    def _fetch_wide_cells(
        self,
        start: int,
        row_offset: int,
        decimal_marks: Sequence[str | None],
        verbatim_indices: Collection[int],
        has_header: bool,
    ) -> list[RawColumn]:
        """`_fetch_cells` for a wide block. Columns with the same conversion are stacked into one column."""
        column_count = len(decimal_marks)
        rows = self._split_wide_rows()[start:]
        if rows[-1:] != [[_SENTINEL]]:
            is_last_row_open = bool(rows) and _SENTINEL in rows[-1][-1]
            raise self._build_quote_error(row_offset + len(rows) + (not is_last_row_open))
        rows.pop()
        for row_number, row in enumerate(rows, start=row_offset + 1):
            row += [""] * (len(row) == self._required_cell_count < column_count)
            if len(row) < column_count or any(map(str.strip, row[column_count:])):
                raise self._build_ragged_row_error(f"data row {row_number}", row, column_count, has_header)
        groups: dict[tuple[str | None, bool], list[int]] = {}
        for index, decimal in enumerate(decimal_marks):
            groups.setdefault((decimal, index in verbatim_indices), []).append(index)
        path = self._staging_path.with_name("stacked.csv")
        relation = f"""read_csv(
            {quote_sql_path(path)}, auto_detect = false, header = false, columns = {{c0: 'VARCHAR'}},
            quote = '"', escape = '"', nullstr = chr(1), parallel = false, hive_partitioning = false)"""
        columns: dict[int, RawColumn] = {}
        for (decimal, is_verbatim), indices in groups.items():
            path.unlink(missing_ok=True)
            with path.open("w", encoding="utf-8", newline="") as file:
                writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL)
                writer.writerows((row[index],) for row in rows for index in indices)
            (stacked,), _ = fetch_raw_columns(
                self._connection, relation, [decimal], [0] * is_verbatim, {}, self._present_marks
            )
            for offset, index in enumerate(indices):
                cells = stacked[offset :: len(indices)]
                columns[index] = (
                    cells
                    if is_verbatim or np.isnan(cells.numeric_values).any()
                    else replace(cells, raw_texts=None)
                )
        return [columns[index] for index in range(column_count)]

    def _build_quote_error(self, row_number: int) -> TableError:
        return TableError(
            f"{self._source}, data row {row_number}: a quote opens and never closes. Close or remove it."
        )

    def _build_ragged_row_error(
        self, location: str, cells: Sequence[str], column_count: int, has_header: bool
    ) -> TableError:
        delimiter = self._delimiter or ","
        hint = (
            "Complete the row, or delete it."
            if len(cells) < column_count
            else "Quote cells that hold the delimiter."
        )
        if delimiter == "\t" and "" in cells[:-1] and len(cells) > column_count:
            hint = "If runs of tabs align the columns, pass --delimiter ' '."
        if column_count == 1 and delimiter == ",":
            hint = "If it is one column with decimal commas, pass --delimiter ';'."
        return TableError(
            f"{self._source}, {location}: {format_count(len(cells), 'cell')} where "
            f"{'the header has' if has_header else 'other rows have'} {column_count} "
            f"({quote_text(delimiter.join(cells), 60)}). {hint}"
        )

    def _run_query(self, query: Callable[[], Any]) -> Any:
        """Call `query`, translating DuckDB's CSV errors to `TableError`."""
        try:
            return query()
        except duckdb.InvalidInputException as error:
            line = re.search(r"Original Line: \s*(.*)", str(error))
            location = f"in the row {quote_text(line[1], 60)}" if line else "in one row"
            cause = (
                "there are more cells than in the rows above. Quote cells that hold the delimiter"
                if "Expected Number of Columns" in str(error)
                else "the line is too long"
                if "line size" in str(error)
                else 'a quote is misplaced. Inside a quoted cell, write a quote as ""'
            )
            raise TableError(f"{self._source}: {location}, {cause}.") from None


def _is_text_cell(cell: str) -> bool:
    """Return whether `cell` is a word, or a code such as 007 that numeric conversion would alter."""
    return bool(_NUMERIC_CODE.fullmatch(cell)) or (cell[:1].isalpha() and not is_missing_token(cell))


def _drop_totals_row(table: Table) -> Table:
    """Drop the last row if its first non-empty cell is a totals label that occurs only once."""
    if len(table) <= 2:
        return table
    last = ((cells, cells[-1:].to_texts()[0]) for cells in table.columns.values())
    cells, label = next(((cells, text) for cells, text in last if text.strip()), (None, ""))
    if cells is None or not is_totals_label(label) or np.count_nonzero(cells.raw_texts == label) > 1:
        return table
    note = f"{table.source} ends with a row of totals (data row {table.row_numbers[-1]}), which is skipped."
    return replace(table[:-1], notes=[*table.notes, note])
