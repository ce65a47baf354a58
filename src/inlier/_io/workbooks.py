"""Conversion of one worksheet to comma-separated text."""

import csv
import io
import itertools
import re
import zipfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple
from xml.etree import ElementTree

from python_calamine import CalamineError, CalamineWorkbook, MergedCellsNotSupported, SheetVisibleEnum

from inlier._data.text import Vocabulary
from inlier._io.layout import is_totals_label
from inlier._io.options import MAX_WORKBOOK_BYTES, TableError, format_count, format_quoted_list, quote_text

_BLOCK_ROW_COUNT = 50_000
# Calamine allocates the whole bounding box of the non-empty cells, at 32 bytes per cell.
_MAX_UNCHECKED_CELLS = 2_000_000
_MAX_EXPANSION_RATIO = 50
_FILLED_CELL = re.compile(rb'<c r="([A-Z]+)(\d+)"[^>]*(?<!/)><(?!/c>)')
_FORMULA = re.compile(rb'<c r="([A-Z]+\d+)"([^>]*)><f\b[^>]*?(?:/>|>[^<]*</f>)(?:<v>([^<]*))?')
_ODS_ROW_REPEAT = re.compile(rb"""[^>]*number-rows-repeated=["'](\d{1,18})""")
_ODS_CELL_REPEAT = re.compile(rb"""-columns-repeated=["'](\d{1,18})""")
_ODS_NAMESPACE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"

type _Range = tuple[tuple[int, int], tuple[int, int]]


class _ActiveMerge(NamedTuple):
    """A merged range whose `value` fills `row[start:stop]` up to the row index `bottom`."""

    bottom: int
    start: int
    stop: int
    value: Any


def read_workbook_blocks(
    stream: IO[bytes], source: str, sheet: str | None, preferred_sheet: str | None, notes: list[str]
) -> Iterator[str]:
    """Yield a sheet as blocks of CSV. An automatic choice among several sheets is appended to `notes`.

    Without `sheet`, `preferred_sheet` is read if the workbook has it.
    """
    try:
        workbook = _Workbook(stream, source)
        cells = workbook.select_sheet(
            workbook.find_sheet_name(preferred_sheet) if sheet is None else sheet, notes
        )
    except (CalamineError, zipfile.BadZipFile, ElementTree.ParseError) as error:
        raise TableError(
            f"{source} cannot be read as a workbook ({error}). Save it as xlsx or CSV."
        ) from None
    rows = workbook.iterate_rows(cells) if cells.height else iter(())
    while block := list(itertools.islice(rows, _BLOCK_ROW_COUNT)):
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(map(_format_cell, row) for row in block)
        yield text.getvalue().replace("\r", "")


class _Workbook:
    """Wraps Calamine, and reads sheet sizes, unsaved formulas and ods merges from the archive's XML."""

    def __init__(self, stream: IO[bytes], source: str) -> None:
        self._source = source
        self._part_by_sheet = dict[str, str]()
        self._unsaved_formulas: dict[str, list[str]] = {}
        self._merged_ranges: dict[str, list[_Range]] = {}
        if zipfile.is_zipfile(stream):
            self._archive = zipfile.ZipFile(stream)
            if sum(member.file_size for member in self._archive.infolist()) > MAX_WORKBOOK_BYTES:
                limit = f"{MAX_WORKBOOK_BYTES / 1e9:g} GB"
                raise TableError(f"{source} decompresses to over {limit}, the limit. Save the sheet as CSV.")
            self._find_parts(self._archive.namelist())
        stream.seek(0)
        self._book = CalamineWorkbook.from_filelike(stream)

    def _find_parts(self, members: list[str]) -> None:
        """Validate the archive's `members`, and map each xlsx sheet name to its XML part."""
        if not any(name.startswith(("xl/", "content.xml")) for name in members):
            archive_type = "NumPy .npz" if all(name.endswith(".npy") for name in members) else "ZIP"
            raise TableError(
                f"{self._source} is a {archive_type} archive of {format_quoted_list(members, 3)}; "
                "expected a workbook. Extract the table from it."
            )
        xml = self._archive.read("content.xml") if "content.xml" in members else b""
        _check_ods_size(xml, self._source)
        if re.search(rb'-spanned="(?!1")', xml):
            self._merged_ranges = {
                sheet.get(f"{_ODS_NAMESPACE}name", ""): list(_find_ods_merges(sheet))
                for sheet in ElementTree.fromstring(xml).iter(f"{_ODS_NAMESPACE}table")
            }
        if {"xl/workbook.xml", "xl/_rels/workbook.xml.rels"} <= set(members):
            book = ElementTree.fromstring(self._archive.read("xl/workbook.xml"))
            links = ElementTree.fromstring(self._archive.read("xl/_rels/workbook.xml.rels"))
            targets = {link.get("Id"): "xl/" + link.get("Target", "").removeprefix("/xl/") for link in links}
            for sheet in book.iterfind("{*}sheets/{*}sheet"):
                link = next((value for key, value in sheet.items() if key.endswith("}id")), None)
                if targets.get(link) in members:
                    self._part_by_sheet[sheet.get("name", "")] = targets[link]
            self._awaits_calculation = book.find("{*}calcPr[@fullCalcOnLoad]") is not None

    def find_sheet_name(self, requested: str | None) -> str | None:
        """Return the name of the sheet with the `requested` name or position, or None."""
        names = self._book.sheet_names
        if requested is None:
            return None
        is_position = requested.isdecimal() and 1 <= int(requested) <= len(names)
        return Vocabulary(names).find_match(requested) or (names[int(requested) - 1] if is_position else None)

    def select_sheet(self, requested: str | None, notes: list[str]) -> Any:
        """Load the sheet with the `requested` name or position, or else the only one that holds data."""
        names = self._book.sheet_names
        source = self._source
        if requested is None:
            visible_names = [
                metadata.name
                for metadata in self._book.sheets_metadata
                if metadata.visible == SheetVisibleEnum.Visible
            ]
            nonempty_sheets = [sheet for sheet in map(self._load_sheet, visible_names) if sheet.height]
            if len(nonempty_sheets) < 2:
                return nonempty_sheets[0] if nonempty_sheets else self._load_sheet(names[0])
            numeric_sheets = [sheet for sheet in nonempty_sheets if _has_numeric_cells(sheet)]
            if len(numeric_sheets) != 1:
                raise TableError(
                    f"{source} has the sheets {format_quoted_list(s.name for s in nonempty_sheets)}. "
                    f"Pick with --sheet."
                )
            notes.append(
                f"{source}: reading {quote_text(numeric_sheets[0].name)}, "
                f"the only sheet with numbers (see --sheet)."
            )
            return numeric_sheets[0]
        if name := self.find_sheet_name(requested):
            return self._load_sheet(name)
        raise TableError(
            f"{source} has no sheet {quote_text(requested)}. Its sheets are {format_quoted_list(names)}."
        )

    def _load_sheet(self, name: str) -> Any:
        has_merges = True
        if name in self._part_by_sheet:
            xml = self._archive.read(self._part_by_sheet[name])
            self._check_bounding_box(name, xml)
            has_merges = b"mergeCell" in xml
            self._unsaved_formulas[name] = self._find_unsaved_formulas(xml) if b"</f>" in xml else []
        try:
            sheet = self._book.get_sheet_by_name(name, load_merged_cells=has_merges)
        except MergedCellsNotSupported:
            return self._book.get_sheet_by_name(name, load_merged_cells=False)
        self._merged_ranges[name] = sheet.merged_cell_ranges if has_merges else []
        return sheet

    def _check_bounding_box(self, name: str, xml: bytes) -> None:
        """Reject a sheet whose bounding box is large and mostly empty, before Calamine allocates it."""
        declared = re.search(rb'<dimension ref="\w+:([A-Z]+)(\d+)"', xml[:2000])
        if declared and _parse_column_letters(declared[1]) * int(declared[2]) < max(
            _MAX_UNCHECKED_CELLS, len(xml) // 10
        ):
            return
        references = _FILLED_CELL.findall(xml)
        if not references:
            return
        last_reference = references[-1]
        rightmost_reference = max(references, key=lambda reference: (len(reference[0]), reference[0]))
        if _parse_column_letters(rightmost_reference[0]) * int(last_reference[1]) > max(
            _MAX_UNCHECKED_CELLS, _MAX_EXPANSION_RATIO * len(references)
        ):
            cells = " and ".join(
                dict.fromkeys(
                    b"".join(reference).decode() for reference in (last_reference, rightmost_reference)
                )
            )
            raise TableError(
                f"{self._source}: sheet {quote_text(name)} is mostly empty, but reaches as far as {cells}. "
                "Clear the stray cells outside the table."
            )

    def _find_unsaved_formulas(self, xml: bytes) -> list[str]:
        """List the formula cells without a cached value. Some writers store 0 for all of them instead."""
        formulas = _FORMULA.findall(xml)
        are_zeros = self._awaits_calculation and all(value == b"0" for _, _, value in formulas)
        unsaved = (
            reference
            for reference, attributes, value in formulas
            if are_zeros or not (value or b'"str"' in attributes)
        )
        return [reference.decode() for reference in unsaved]

    def iterate_rows(self, sheet: Any) -> Iterator[list[Any]]:
        """Yield the rows of `sheet`, with the value of each merged range repeated in its cells."""
        unsaved = {
            int(re.sub(r"\D", "", reference)) - 1: reference
            for reference in self._unsaved_formulas.get(sheet.name, [])[::-1]
        }
        merges: dict[int, list[Any]] = {}
        for (top, left), (bottom, right) in self._merged_ranges.get(sheet.name, ()):
            merges.setdefault(top, []).append((bottom, left, right))
        active_merges: list[_ActiveMerge] = []
        for row_index, row in enumerate(sheet.iter_rows(preserve_errors=True)):
            if row_index in unsaved and not is_totals_label(str(next(filter(None, row), ""))):
                raise TableError(
                    f"{self._source}: cell {unsaved[row_index]} holds a formula whose value was never saved. "
                    "Open the workbook in a spreadsheet program, and save it again."
                )
            if active_merges or row_index in merges:
                column_offset = sheet.end[1] + 1 - len(row)
                active_merges = [merge for merge in active_merges if merge.bottom >= row_index]
                for bottom, left, right in merges.get(row_index, ()):
                    if 0 <= left - column_offset < len(row):
                        value = row[left - column_offset]
                        # Text is not repeated across columns, so that a title remains one cell.
                        end = left if isinstance(value, str) else right
                        active_merges.append(
                            _ActiveMerge(
                                bottom, left - column_offset, min(end - column_offset + 1, len(row)), value
                            )
                        )
                for _, start, stop, value in active_merges:
                    row[start:stop] = [value] * (stop - start)
            yield row


def _check_ods_size(xml: bytes, source: str) -> None:
    """Reject sheets whose repeat counts expand past the limit, before the reader allocates their cells."""
    expanded_count = 0
    stored_count = 0
    for sheet in xml.split(b"</table:table>"):
        row_count = 0
        height = 0
        width = 0
        for row in sheet.split(b"<table:table-row")[1:]:
            if row.startswith((b"s", b"-")):  # table-rows and table-row-group only contain rows
                continue
            repeat = _ODS_ROW_REPEAT.match(row)
            row_count += int(repeat[1]) if repeat else 1
            # The reader does not allocate the empty cells that follow the last value.
            last_value = -1
            for marker in b"office:value", b"-value=", b"table:formula":
                last_value = max(last_value, row.rfind(marker, last_value + 1))
            if last_value >= 0:
                end = row.find(b">", last_value)
                cell_count = row.count(b"<table:", 0, end)
                repeats = _ODS_CELL_REPEAT.findall(row, 0, end)
                stored_count += cell_count
                height = row_count
                width = max(width, cell_count + sum(map(int, repeats)) - len(repeats))
        expanded_count += height * width
    if expanded_count > max(_MAX_UNCHECKED_CELLS, _MAX_EXPANSION_RATIO * stored_count):
        raise TableError(
            f"{source} stores {format_count(stored_count, 'cell')} and expands to {expanded_count:,}; past "
            f"{_MAX_UNCHECKED_CELLS:,} cells the limit is {_MAX_EXPANSION_RATIO} for each stored cell. "
            "Clear the repeated or stray cells, or save the sheet as CSV."
        )


def _find_ods_merges(sheet: ElementTree.Element) -> Iterator[_Range]:
    """Yield the corners of each merged range, which Calamine does not report for ods."""

    def read_count(element: ElementTree.Element, attribute: str) -> int:
        text = element.get(f"{_ODS_NAMESPACE}number-{attribute}", "")
        return int(text) if text.isdecimal() else 1

    top = 0
    for row in sheet.iter(f"{_ODS_NAMESPACE}table-row"):
        left = 0
        for cell in row:
            height = read_count(cell, "rows-spanned")
            width = read_count(cell, "columns-spanned")
            if height * width > 1:
                yield (top, left), (top + height - 1, left + width - 1)
            left += read_count(cell, "columns-repeated")
        top += read_count(row, "rows-repeated")


def _parse_column_letters(letters: bytes) -> int:
    return sum(26**exponent * (letter - 64) for exponent, letter in enumerate(reversed(letters)))


def _has_numeric_cells(sheet: Any) -> bool:
    return any(isinstance(cell, int | float) for row in sheet.to_python(nrows=100) for cell in row)


def _format_cell(cell: Any) -> str:
    if type(cell) is float:
        text = repr(cell).removesuffix(".0")
        # A fourth decimal prevents 1.234 from being parsed as 1234 in a column with decimal commas.
        return text + "0" if text[-4:-3] == "." and "e" not in text else text
    return str(getattr(cell, "value", cell))  # an error cell has a value, such as #DIV/0!
