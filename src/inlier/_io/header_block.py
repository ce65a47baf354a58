"""Classification of the lines around a table's data rows: the header block and the trailer.

A header block is a preamble, a row of column names, and annotation rows (units, types or aggregations). Any
of them may be comment lines. A trailer is the comments and the prose after the last data row.
"""

import csv
import re
from collections.abc import Collection, Sequence

from inlier._data.text import casefold_text
from inlier._io.number_parsing import is_missing_token, is_number, is_unit
from inlier._io.table import strip_comment_marker
from inlier._io.timestamp_parsing import is_timestamp
from inlier._io.units import is_quantity
from inlier._io.vectors import is_vector

type Row = Sequence[str]

MAX_ANNOTATION_ROWS = 4
_MAX_TRAILER_LINES = 20
# "#17" is an id.
_COMMENT_MARKER = r'[ \t]*"?(?:#+(?![\d#])|%+(?![\d%])|//)'
_COMMENT_LINE = re.compile(rf"{_COMMENT_MARKER}.*")
_LATER_COMMENT_LINE = re.compile(rf"\n{_COMMENT_MARKER}.*")
_LINE = re.compile(r".*\n")
_UNIT_KEYWORD = re.compile(r"\W*(?:\w+_unit_\w+|units|unit(?=:))\b", re.IGNORECASE)
_TYPE_KEYWORD = re.compile(r"\W*(?:(?:data)?types|datatype)\b", re.IGNORECASE)
_TYPE_OR_AGGREGATION = re.compile(
    r"string|bool(ean)?|u?int(eger)?\d*|float\d*|double|long|real|numeric|enum|avg|smp|tot"
)
_OPTIONAL_COLUMN_NAME = re.compile(r"comments?|notes?|remarks?")


def is_comment(line: str) -> bool:
    """Return whether `line` starts with a comment marker. A spreadsheet error such as #N/A is a cell."""
    return bool(_COMMENT_LINE.match(line)) and not is_missing_token(
        re.split(r'[\s,;|"]', line.lstrip(' \t"'), maxsplit=1)[0], in_numeric_column=True
    )


def split_leading_comments(block: str) -> tuple[list[str], str]:
    """Return the comment lines at the start of `block`, and the remaining text."""
    comments = []
    offset = 0
    while (line := _LINE.match(block, offset)) and (line[0].isspace() or is_comment(line[0])):
        comments += [] if line[0].isspace() else [line[0].strip()]
        offset = line.end()
    is_percent_name = len(comments) == 1 and re.match(r'"?%.*[,;\t]', comments[0])  # as in "% full,level"
    if not comments or is_percent_name or not block[offset : offset + 1000].strip():
        return [], block
    return comments, block[offset:]


def split_line(line: str, delimiter: str) -> list[str]:
    """Split one line into cells, tolerating misplaced quotes. A space delimiter matches any whitespace."""
    line = " ".join(line.split()) if delimiter == " " else line
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return [line]


def split_comment(line: str, delimiter: str, column_count: int) -> list[str]:
    """Split a comment into cells, without its marker and without a keyword such as "fields:" or "#fields"."""
    if delimiter == " ":
        cells = split_line(re.sub(r"^\s*[#%/]+", "", line), delimiter)
        return cells[1:] if cells and cells[0].endswith(":") else cells
    first_cell, *other_cells = split_line(line, delimiter)
    if len(other_cells) == column_count > 0 and other_cells[-1].strip() and len(first_cell.split()) == 1:
        return other_cells
    return [re.sub(r"^\w+:\s+", "", strip_comment_marker(first_cell.removeprefix("% "))), *other_cells]


def is_commented_row(line: str, delimiter: str, column_count: int, has_text_first_column: bool) -> bool:
    """Return whether `line` is a comment, as opposed to a data row that starts with a cell such as #ff0."""
    if not is_comment(line):
        return False
    cells = split_line(line, delimiter)
    is_tag = re.match(r"\s*[#%/]+\S", cells[0]) is not None
    return not (has_text_first_column and is_tag and len(cells) == column_count)


def remove_comments(
    block: str, delimiter: str, column_count: int, has_text_first_column: bool, header_comments: Sequence[str]
) -> tuple[str, list[str]]:
    """Return `block` without its comment lines, and those lines.

    A comment that redeclares the columns differently from `header_comments` is kept, and so is rejected.
    """
    declarations = {
        line.split()[0]: line
        for line in header_comments
        if len(split_line(line, delimiter)) == column_count + 1 > 2 and len(line.split()[0]) > 2
    }
    removed_lines = []
    quote_count = 0
    offset = 0

    def remove_match(match: re.Match[str]) -> str:
        nonlocal quote_count, offset
        quote_count += match.string.count('"', offset, match.start())
        offset = match.start()
        line = match[0].strip()
        if (
            quote_count % 2
            or declarations.get(line.split()[0], line) != line
            or not (
                line in header_comments
                or is_commented_row(line, delimiter, column_count, has_text_first_column)
            )
        ):
            return match[0]
        offset = match.end()
        removed_lines.append(line)
        return "\n"

    return _LATER_COMMENT_LINE.sub(remove_match, "\n" + block)[1:], removed_lines


def split_trailer(
    block: str, delimiter: str, column_count: int, has_text_first_column: bool
) -> tuple[str, list[str]]:
    """Return `block` without its trailer, and the trailer's lines. A truncated data row is not a trailer."""
    trailer: list[str] = []
    end = len(block)
    body_end = end
    for _ in range(_MAX_TRAILER_LINES):
        if (start := block.rfind("\n", 0, end)) < 0:
            break
        line = block[start + 1 : end]
        end = start
        if not line.strip(f" \t{delimiter}"):
            continue
        cells = split_line(line.rstrip(f" {delimiter}"), delimiter)
        is_marked = re.match(r"\s*(?:[*=_~`-]{3}|\(\d+ \w+\))", line) is not None
        if delimiter == " ":  # prose may have any number of words
            is_prose = not any(map(is_number, cells[:2])) and len(cells) > 1
        else:
            is_prose = len(cells) < column_count and not is_timestamp(cells[0])
        is_prose &= cells[0][:1].isalpha() and not is_missing_token(cells[0], in_numeric_column=True)
        if line.count('"') % 2 or not (
            is_commented_row(line, delimiter, column_count, has_text_first_column)
            or (is_marked and len(cells) != column_count)
            or (is_prose and not has_text_first_column)
        ):
            break
        trailer.insert(0, line.strip())
        body_end = start + 1
    return (block[:body_end], trailer) if trailer else (block, [])


def _is_annotation_cell(cell: str) -> bool:
    return is_unit(cell) or _TYPE_OR_AGGREGATION.fullmatch(casefold_text(cell)) is not None


def resembles_annotation(row: Row) -> bool:
    """Return whether `row` has units or types instead of names. A single letter could be either."""
    cells = [cell.strip() for cell in row if cell.strip()]
    symbol_count = sum(len(cell) > 1 and " " not in cell and _is_annotation_cell(cell) for cell in cells)
    return 2 * (symbol_count + len(row) - len(set(cells))) >= len(row)


def find_commented_header(
    comments: Sequence[str], delimiter: str, column_counts: Collection[int], expected_names: Collection[str]
) -> tuple[int, list[str]] | None:
    """Return the index and the cells of the comment that names the columns, or None.

    It is the last of the final comments with one of `column_counts` cells that is not an annotation.
    """
    candidates = []
    for index in reversed(range(len(comments))):
        if not any(map(str.isalnum, comments[index])):
            continue
        rows = (split_comment(comments[index], delimiter, count) for count in sorted(column_counts))
        row = next((row for row in rows if len(row) in column_counts), None)
        if row is None:
            break
        filled_cells = [cell.strip() for cell in row if cell.strip()]
        is_commented_data = all(map(is_number, filled_cells))
        has_keyword = has_unit_keyword(comments[index]) or _TYPE_KEYWORD.match(comments[index])
        if 2 * len(filled_cells) > len(row) and not (is_commented_data or has_keyword):
            candidates.append((index, row))
    return max(
        candidates,
        key=lambda candidate: (
            sum(cell.strip() in expected_names for cell in candidate[1]),
            (True, candidate[0]) if not resembles_annotation(candidate[1]) else (False, -candidate[0]),
        ),
        default=None,
    )


def is_value(cell: str) -> bool:
    """Return whether `cell` is a number, a vector, a quantity or a time, none of which annotates a column."""
    return is_number(cell) or is_vector(cell) or is_quantity(cell) or is_timestamp(cell)


def is_annotation_row(row: Row, numeric_indices: Collection[int], time_indices: Collection[int]) -> bool:
    """Return whether `row`, which is directly below the names or another annotation, is an annotation."""
    cells = (row[index] for index in (*numeric_indices, *time_indices) if index < len(row))
    words = [cell for cell in cells if not is_missing_token(cell, in_numeric_column=True)]
    if not numeric_indices or any(map(is_value, words)):
        return False
    return bool(words) and (bool(time_indices) or is_comment(row[0]) or any(map(_is_annotation_cell, words)))


def has_unit_keyword(line: str) -> bool:
    """Return whether `line` starts with a keyword such as "Units" or "Y_Unit_Label"."""
    return _UNIT_KEYWORD.match(line) is not None


def extract_units(names: Sequence[str], rows: Sequence[Row]) -> dict[str, str]:
    """Return each column's unit, from the annotation row with the most units."""
    best_row = max(
        rows, key=lambda row: sum(map(is_unit, row[1:] or row)) + any(map(is_unit, row)), default=()
    )
    if not any(map(is_unit, best_row)):
        return {}
    cells = ["" if has_unit_keyword(best_row[0]) else strip_comment_marker(best_row[0]), *best_row[1:]]
    units = (re.sub(r"^[(\[](.*)[)\]]$", r"\1", " ".join(cell.split())) for cell in cells)
    return {
        name: unit
        for name, unit in zip(names, units, strict=False)
        if not is_missing_token(unit, in_numeric_column=True)
    }


def count_required_cells(names: Sequence[str]) -> int:
    """Return the minimum cell count of a data row, which may omit a final column of comments."""
    return len(names) - (len(names) > 1 and bool(_OPTIONAL_COLUMN_NAME.fullmatch(casefold_text(names[-1]))))
