"""Detection of the delimiter, the header and the first data row from the leading rows of a file."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

from inlier._data.text import casefold_text
from inlier._io.header_block import (
    MAX_ANNOTATION_ROWS,
    Row,
    count_required_cells,
    extract_units,
    find_commented_header,
    has_unit_keyword,
    is_annotation_row,
    is_comment,
    is_value,
    resembles_annotation,
    split_comment,
    split_line,
)
from inlier._io.number_parsing import extract_numbers, is_missing_token, is_number
from inlier._io.options import ExpectedLayout, TableError, format_count, quote_text
from inlier._io.table import normalize_column_names, strip_comment_marker
from inlier._io.timestamp_parsing import is_timestamp
from inlier._io.vectors import get_vector_name, is_vector

_TOTALS_LABEL = re.compile(r"(grand )?(totals?|sum|summe|gesamt|合计|总计):?")
_ORANGE_TYPES = {"c", "d", "s", "t", "continuous", "discrete", "string", "time"}
_ORANGE_FLAGS = {"", "class", "meta", "ignore", "weight", "c", "m", "i", "w"}
_MAX_EXAMINED_COLUMNS = 60
_QUOTED_CELL = "\0"  # the placeholder for a quoted cell during delimiter detection


@dataclass(frozen=True)
class Layout:
    """The position and the column names of a table within a file.

    Attributes
    ----------
    column_names : the normalized column names.
    has_header : whether the names come from the file.
    data_start_index : the number of non-blank rows before the first data row.
    notes : messages for the user about skipped rows.
    units : the units that the header block states, by column.
    preamble_row_count : the number of comments and rows above the header, or else above the data.
    has_text_first_column : whether the first column holds neither numbers nor times.
    """

    column_names: list[str]
    has_header: bool
    data_start_index: int
    notes: list[str]
    units: dict[str, str]
    preamble_row_count: int
    has_text_first_column: bool


def select_delimiter(lines: Sequence[str], expected: ExpectedLayout) -> str:
    """Return the training table's delimiter if it fits `lines` better than the detected one does."""
    detected_delimiter = detect_delimiter(lines)
    if expected.dialect.delimiter in (None, detected_delimiter):
        return detected_delimiter

    def score_delimiter(delimiter: str) -> tuple[int, int]:
        rows = [split_line(line, delimiter) for line in lines]
        name_count = max(len(set(map(str.strip, row)).intersection(expected.header_names)) for row in rows)
        return name_count, sum(len(row) == len(expected.dialect.column_names) for row in rows)

    return max(detected_delimiter, str(expected.dialect.delimiter), key=score_delimiter)


def count_expected_preamble_lines(block: str, expected: ExpectedLayout) -> int:
    """Return the number of lines to skip in `block`, given that the training table was read with `skip`."""
    dialect = expected.dialect
    max_line_count = 2 * dialect.skip + 1
    lines = block.split("\n", max_line_count)[:max_line_count]
    if not expected.has_header:
        return 0 if resembles_data(lines[0], expected) else min(dialect.skip, len(lines) - 1)
    names = set(expected.header_names)
    for index, line in enumerate(lines):
        if names <= {
            strip_comment_marker(cell).strip() for cell in split_line(line, dialect.delimiter or ",")
        }:
            return index
    return 0


def resembles_data(line: str, expected: ExpectedLayout) -> bool:
    """Return whether `line` could be a row of the training table, and so does not start a preamble."""
    cells = split_line(line, select_delimiter([line], expected))
    column_count = len(expected.dialect.column_names)
    numeric_count = len(set(map(get_vector_name, expected.numeric_names)))
    if is_comment(line) or not numeric_count <= len(cells) <= column_count:
        return False
    if numeric_count and not any(map(is_value, cells)):
        return False
    word_count = sum(_classify_cell(cell) == "word" and not is_value(cell) for cell in cells)
    text_column_count = count_required_cells(expected.dialect.column_names) - len(expected.time_names)
    return word_count <= min(text_column_count, len(cells)) - numeric_count


def detect_delimiter(lines: Sequence[str]) -> str:
    """Return the delimiter that splits the most `lines` into the same number of cells.

    DuckDB's sniffer maximizes the column count instead, and so picks the comma in files with decimal commas.
    """
    lines = [line for line in re.sub(r'"[^"]*"', _QUOTED_CELL, "\n".join(lines)).split("\n") if line.strip()]

    def count_consistent_lines(delimiter_counts: Iterable[int]) -> int:
        return max(
            (
                line_count
                for delimiter_count, line_count in Counter(delimiter_counts).items()
                if delimiter_count
            ),
            default=0,
        )

    def score_delimiter(delimiter: str) -> int:
        delimiter_counts = [line.count(delimiter) for line in lines]
        # Commas may be decimal marks or padding, so another delimiter wins even with a short header.
        return count_consistent_lines(delimiter_counts) + (
            delimiter != "," and count_consistent_lines(delimiter_counts) > 1 and all(delimiter_counts)
        )

    best_delimiter = max("\t;|,", key=score_delimiter)
    best_line_count = count_consistent_lines(line.count(best_delimiter) for line in lines)
    # "1 234" is one number with digit grouping only if some line rules out two numbers.
    has_digit_grouping = any(re.search(r"^\s*\S+\s*$|\d 0\d\d", line) for line in lines)
    body = lines[len(lines) // 2 :][-12:]
    is_aligned = 2 * sum(_is_aligned(line, best_delimiter, has_digit_grouping) for line in body) > len(body)
    if is_aligned and count_consistent_lines(len(line.split()) - 1 for line in lines) >= best_line_count:
        return " "
    return best_delimiter if _is_delimiter(best_delimiter, lines) else ","


def _is_delimiter(character: str, lines: Sequence[str]) -> bool:
    """Return whether `character` is in the first line, or in most lines from its first occurrence on.

    Otherwise it is punctuation in a single column of text.
    """
    indices = [index for index, line in enumerate(lines) if character in line]
    return indices[:1] == [0] or (len(indices) > 1 and 2 * len(indices) > len(lines) - indices[0])


def _is_aligned(line: str, delimiter: str, has_digit_grouping: bool) -> bool:
    """Return whether whitespace in `line` separates numbers that `delimiter` does not."""

    def is_numeric_token(word: str) -> bool:
        return word[-1] != "," and _classify_cell(word) != "word"

    def has_several_values(text: str) -> bool:
        is_single_number = _classify_cell(text) == "number" and (has_digit_grouping or delimiter in line)
        return len(text.split()) > 1 and (
            "  " in text.strip() or not (is_single_number or is_timestamp(text))
        )

    words = line.split()[:_MAX_EXAMINED_COLUMNS]
    number_count = sum(map(is_numeric_token, words))
    if delimiter not in line:
        is_separated = "  " in line.strip() or _QUOTED_CELL in words
        return number_count >= (1 if is_separated else 2) and has_several_values(line)
    if 2 * number_count <= len(words) or any(
        delimiter in word and not is_numeric_token(word) for word in words
    ):
        return False
    return any(
        has_several_values(cell) and all(map(is_numeric_token, cell.split()))
        for cell in line.split(delimiter)
    )


def is_totals_label(text: str) -> bool:
    """Return whether `text` labels a totals row."""
    return _TOTALS_LABEL.fullmatch(casefold_text(text)) is not None


def detect_layout(
    rows: Sequence[Row],
    comments: Sequence[str],
    delimiter: str,
    source: str,
    header: bool | None,
    expected: ExpectedLayout,
) -> Layout:
    """Detect the layout from a file's leading non-blank `rows` and the `comments` above them.

    `header` overrides detection unless None.
    """
    header_index = _find_expected_header(rows, expected) if header is None else 0 if header else None
    body = rows if header_index is None else rows[header_index + 1 :] or rows
    numeric_indices = _find_numeric_columns(body)
    time_indices = _find_time_columns(body, numeric_indices)
    commented_header = None
    if comments and header is not False and _may_follow_header(rows[0], numeric_indices, expected):
        column_counts = {_get_modal_length(rows), max(map(_get_trimmed_length, rows))}
        commented_header = find_commented_header(comments, delimiter, column_counts, expected.header_names)
    if header is None and header_index is None and commented_header is None:
        if numeric_indices:
            prefers_data = expected.dialect.header is False
            header_index = _find_header_above_numbers(
                rows, numeric_indices, time_indices, source, prefers_data
            )
        elif expected.dialect.header is not False:
            header_index = _find_header_above_text(rows)
    has_header = commented_header is not None or header_index is not None
    if commented_header is not None:
        comment_index, header_cells = commented_header
        title_count = start = 0
    elif header_index is not None:
        comment_index = len(comments)
        first_cell, *other_cells = rows[header_index]
        header_cells = [strip_comment_marker(first_cell), *other_cells]
        title_count = header_index
        start = header_index + 1
    else:
        comment_index = len(comments)
        title_count = start = _count_title_rows(rows, numeric_indices) if header is None else 0
        header_cells = [""] * Counter(map(len, rows[start:])).most_common(1)[0][0]
    column_count = min(len(header_cells), max(map(_get_trimmed_length, [header_cells, *rows[start:]])))
    names = normalize_column_names(header_cells[:column_count])
    preamble = [*([line] for line in comments[:comment_index]), *rows[:title_count]]
    notes = _describe_skipped_rows(preamble)
    annotations = [row for row in rows[:title_count] if has_unit_keyword(row[0])] + [
        split_comment(line, delimiter, column_count)
        for index, line in enumerate(comments)
        if index > comment_index or has_unit_keyword(line)
    ]
    if not has_header:
        if header is None and expected.dialect.header is not False:
            notes.append("has no header, so its columns are called column1, column2, ... (see --header).")
    elif _are_orange_headers(rows[start : start + 2]):
        has_flags = all(casefold_text(cell) in _ORANGE_FLAGS for cell in rows[start + 1])
        notes.append("has Orange's rows of types and flags below the header, which are skipped.")
        start += 1 + has_flags
    else:
        for row in rows[start : start + MAX_ANNOTATION_ROWS]:
            if not (
                _is_horizontal_rule(row, rows[start + 1 :], numeric_indices)
                or is_annotation_row(row, numeric_indices, time_indices)
            ):
                break
            notes.append(
                f"has a row of units or types below the header, which is skipped: {_format_row(row)}."
            )
            annotations.append(row)
            start += 1
    units = extract_units(names, [row for row in annotations if _get_trimmed_length(row) <= column_count])
    has_text_first_column = 0 not in (*numeric_indices, *time_indices)
    return Layout(names, has_header, start, notes, units, len(preamble), has_text_first_column)


def _find_expected_header(rows: Sequence[Row], expected: ExpectedLayout) -> int | None:
    """Return the index of the row that has all of the training table's names, or None."""
    names = set(expected.header_names)
    # Numeric names could also be the values of a data row.
    row_count = 1 if all(map(is_number, names)) else 2 * expected.dialect.preamble_row_count + 1
    indices = (index for index, row in enumerate(rows[:row_count]) if names <= set(map(str.strip, row)))
    return next(indices, None) if names else None


def _may_follow_header(row: Row, numeric_indices: Sequence[int], expected: ExpectedLayout) -> bool:
    """Return whether `row`, the first that is not a comment, is data or an annotation and has no names."""
    type_counts = _count_cell_types(row, numeric_indices)
    if expected.header_names and set(expected.header_names) <= set(map(str.strip, row)):
        return False
    return type_counts["word"] <= type_counts["number"] or resembles_annotation(row)


@lru_cache(maxsize=4096)
def _classify_cell(cell: str) -> str:
    if is_missing_token(cell, in_numeric_column=True):
        return "missing"
    return "number" if is_number(cell) or is_vector(cell) else "word"


def _count_cell_types(row: Row, columns: Sequence[int]) -> Counter[str]:
    return Counter(_classify_cell(row[i]) for i in columns if i < len(row))


def _list_filled_cells(row: Row) -> list[str]:
    return [cell.strip() for cell in row if cell.strip()]


def _get_trimmed_length(row: Row) -> int:
    """Return the number of cells up to and including the last non-empty one."""
    return next((i + 1 for i in reversed(range(len(row))) if row[i].strip()), 0)


def _find_numeric_columns(rows: Sequence[Row]) -> list[int]:
    body = rows[len(rows) // 2 :][-12:]
    columns = range(min(max(map(len, body)), _MAX_EXAMINED_COLUMNS))
    type_counts = [Counter(_classify_cell(row[i]) for row in body if i < len(row)) for i in columns]
    return [
        i for i in columns if type_counts[i]["number"] and type_counts[i]["number"] >= type_counts[i]["word"]
    ]


def _find_time_columns(rows: Sequence[Row], numeric_indices: Sequence[int]) -> list[int]:
    """Return the indices of the columns that have a timestamp in each of the last rows."""
    body = rows[len(rows) // 2 :][-3:]
    columns = range(min(*map(len, body), _MAX_EXAMINED_COLUMNS))
    return [i for i in columns if i not in numeric_indices and all(is_timestamp(row[i]) for row in body)]


def _get_modal_length(rows: Sequence[Row]) -> int:
    return Counter(map(len, rows[len(rows) // 2 :])).most_common(1)[0][0]


def _find_header_above_numbers(
    rows: Sequence[Row],
    numeric_indices: Sequence[int],
    time_indices: Sequence[int],
    source: str,
    prefers_data: bool,
) -> int | None:
    """Return the index of the text row with the most distinct names above the first full numeric row.

    With `prefers_data`, a first row that could be either names or data is data.
    """
    filled_counts = sorted(len(_list_filled_cells(row)) for row in rows[len(rows) // 2 :])
    min_filled_count = 0.75 * filled_counts[len(filled_counts) // 2]
    max_length = _get_modal_length(rows) + 1
    text_row_indices = []
    first_data_index = None
    keyword_index = -1
    for index, row in enumerate(rows):
        type_counts = _count_cell_types(row, numeric_indices)
        if type_counts["word"] > type_counts["number"]:
            text_row_indices.append(index)
        elif type_counts["number"] and len(_list_filled_cells(row)) >= min_filled_count:
            first_data_index = index if first_data_index is None else first_data_index
            # A keyword in a column of numbers or times, as in "Samples, 200, 200", continues the preamble.
            is_keyword = _classify_cell(row[0]) == "word" and not is_value(row[0])
            if not (is_keyword and 0 in (*numeric_indices, *time_indices)):
                break
            keyword_index = index

    def score_names(index: int) -> tuple[bool, int, bool]:
        names = {cell for cell in _list_filled_cells(rows[index]) if _classify_cell(cell) != "number"}
        fits_table = len(names) >= min_filled_count and _get_trimmed_length(rows[index]) <= max_length
        return fits_table, len(names), index > keyword_index

    best_index = max(text_row_indices, key=score_names, default=None)
    if best_index is not None and (len(_list_filled_cells(rows[best_index])) > 1 or min_filled_count <= 1.5):
        return best_index
    if first_data_index is None or prefers_data:
        return None if prefers_data else best_index
    row = rows[first_data_index]
    if _is_numeric_header(row) and not any(map(_is_numeric_header, rows[first_data_index + 1 :][:12])):
        return first_data_index
    if _count_cell_types(row, numeric_indices)["word"]:
        raise TableError(
            f"{source} starts with {_format_row(row)}, which could be column names or data. "
            "Say which with --header or --no-header."
        )
    return None


def _is_numeric_header(row: Row) -> bool:
    """Return whether `row` is an increasing sequence of numeric names, such as indices or wavelengths."""
    values = extract_numbers(row[:200])
    steps = {round(current - previous, 6) for previous, current in pairwise(values)}
    if not steps or min(steps) <= 0:
        return False
    has_names = len(values) < len(_list_filled_cells(row[:200]))
    are_indices = (
        steps == {1} and (values[0] == 0 or values[0] > 1900) and all(c.isdecimal() for c in row[1:-1])
    )
    return (are_indices and len(values) > 2) or len(values) >= (
        10 if len(steps) > 1 else 4 if has_names else 5
    )


def _find_header_above_text(rows: Sequence[Row]) -> int | None:
    """Return the index of the first full-length row, or None if its cells recur below as categories."""
    modal_length = Counter(map(_get_trimmed_length, rows[len(rows) // 2 :])).most_common(1)[0][0]
    index = next(index for index, row in enumerate(rows) if _get_trimmed_length(row) >= modal_length)
    recurring_count = sum(
        any(row[i : i + 1] == [cell] for row in rows[index + 1 :])
        for i, cell in enumerate(rows[index])
        if cell
    )
    return None if 2 * recurring_count > modal_length else index


def _count_title_rows(rows: Sequence[Row], numeric_indices: Sequence[int]) -> int:
    """Count the single-cell title rows above a table without a header."""
    title_flags = (
        len(_list_filled_cells(row)) == 1 and not _count_cell_types(row, numeric_indices)["number"]
        for row in rows
    )
    return (
        next((index for index, is_title in enumerate(title_flags) if not is_title), 0)
        if numeric_indices
        else 0
    )


def _are_orange_headers(rows: Sequence[Row]) -> bool:
    """Return whether `rows` start with Orange's type row, in which a discrete column may list its values."""
    if len(rows) < 2:
        return False
    types = [cell.strip() for cell in rows[0]]
    is_typed = all(cell in _ORANGE_TYPES or " " in cell for cell in types) and len(types) > 1
    is_data = len(_list_filled_cells(rows[1])) == len(types) and not any(
        _classify_cell(cell) == "number" for cell in rows[1]
    )
    return is_typed and not is_data and not _ORANGE_TYPES.isdisjoint(types)


def _is_horizontal_rule(row: Row, rows_below: Sequence[Row], numeric_indices: Sequence[int]) -> bool:
    """Return whether `row` has only dashes that are not missing values."""
    if set("".join(_list_filled_cells(row))) != {"-"}:
        return False
    # Short dashes are missing values, unless the row also lacks a text cell that all rows below have.
    empty = (i for i, cell in enumerate(row) if not cell.strip() and i not in numeric_indices)
    lacks_text_cell = any(all(_list_filled_cells(other[i : i + 1]) for other in rows_below) for i in empty)
    return lacks_text_cell or any("---" in cell for cell in row)


def _format_row(row: Row) -> str:
    return quote_text(", ".join(_list_filled_cells(row)), 60)


def _describe_skipped_rows(rows: Sequence[Row]) -> list[str]:
    if not rows:
        return []
    return [f"has {format_count(len(rows), 'row')} above the table, skipped from {_format_row(rows[0])} on."]
