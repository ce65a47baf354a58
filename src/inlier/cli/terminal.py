"""Terminal output: messages, progress bars and text tables. Only results go to standard output."""

import re
import sys
import unicodedata
from collections.abc import Sequence


def escape_control_characters(text: str) -> str:
    """Escape the control characters in `text`, so that user data cannot inject terminal sequences."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def print_diagnostic(*lines: str) -> None:
    """Print `lines` to standard error."""
    for line in lines:
        print(escape_control_characters(line), file=sys.stderr)


def print_result(*lines: str) -> None:
    """Print `lines` to standard output."""
    for line in lines:
        print(escape_control_characters(line))


def format_percent(fraction: float | None) -> str:
    """Format `fraction` as a percentage, with two significant digits below 0.1%, or "-" if undefined."""
    if fraction is None or fraction != fraction:
        return "-"
    return f"{100 * fraction:.2g}%" if 1e-5 <= fraction < 0.001 else f"{100 * fraction:.1f}%"


def format_text_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], left_aligned_count: int = 1
) -> list[str]:
    """Format a text table whose first `left` columns are left-aligned and the others right-aligned."""
    table = [header, *rows]
    widths = [max(map(_measure_display_width, column)) for column in zip(*table, strict=True)]

    def pad_cell(column_index: int, cell: str) -> str:
        padding = " " * (widths[column_index] - _measure_display_width(cell))
        return cell + padding if column_index < left_aligned_count else padding + cell

    return ["  " + "  ".join(pad_cell(*cell) for cell in enumerate(row)).rstrip() for row in table]


def _measure_display_width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)
