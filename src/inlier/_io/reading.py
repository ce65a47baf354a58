"""Read a table from a file, a directory of partitions or standard input.

Text is decoded, split into blocks at row boundaries and parsed one block at a time, so pipes and gzip files
stream like plain files. Workbooks are converted to text and use the same parser.
"""

import itertools
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from io import BufferedReader
from pathlib import Path
from typing import IO, cast
from urllib.parse import unquote

import numpy as np
from duckdb import DuckDBPyConnection

from inlier._data.text import Vocabulary, format_number_label
from inlier._io import formats
from inlier._io.delimited import DelimitedTextParser
from inlier._io.formats import convert_arff_to_csv, read_libsvm_tables, read_npy_tables
from inlier._io.frames import build_raw_column
from inlier._io.layout import count_expected_preamble_lines
from inlier._io.matlab import read_matlab_table
from inlier._io.options import (
    MAX_CELLS_IN_MEMORY,
    FileOptions,
    ProgressCallback,
    TableError,
    format_quoted_list,
    quote_text,
)
from inlier._io.records import VerbatimColumnSelector, connect_duckdb, read_json_tables, read_parquet_tables
from inlier._io.sources import TextDecoder, read_byte_chunks, read_pipe_tables
from inlier._io.table import Table, concatenate_tables, describe_decimal_mismatch, has_fractional_part


def read_table(
    path: str | os.PathLike[str],
    options: FileOptions | None = None,
    *,
    as_typed: Collection[str] | bool = (),
    progress: ProgressCallback | None = None,
) -> Table:
    """Read a table into memory. It must have at least one row.

    The format is detected from the content: delimited or space-aligned text, ARFF, KEEL, JSON Lines or
    LIBSVM, each plain or gzipped; Parquet; a workbook; a NumPy array; or a MAT file.

    Parameters
    ----------
    path : str or path-like
        A file, a directory whose files are the partitions of one table, or "-" for standard input.
    options : FileOptions, optional
        Overrides for format detection.
    as_typed : collection of str or bool, default=()
        Columns, such as ids, whose source text is preserved even for numeric cells; True for all.
    progress : callable, optional
        Called during reading with the completed and the total amount of work.

    Returns
    -------
    Table
        The cells, for `fit_table`, `evaluate_table`, `scan_table`, `update_table` or a model's methods. Its
        ``notes`` list the skipped rows.

    Raises
    ------
    TableError
        If the file is unreadable or ambiguous.

    Examples
    --------
    >>> from pathlib import Path
    >>> from inlier.tables import read_table
    >>> _ = Path("pump.csv").write_text("rpm;heat\\n1.500;61,5\\n980;58\\n")
    >>> read_table("pump.csv").parse_numbers("rpm").tolist()
    [1500.0, 980.0]
    """
    return collect_blocks(read_blocks(path, options, as_typed=as_typed, progress=progress))


def collect_blocks(block_stream: Iterable[Table]) -> Table:
    """Concatenate the blocks of one table, which must have a row and at most `MAX_CELLS_IN_MEMORY` cells."""
    blocks = []
    cell_count = 0
    for block in block_stream:
        cell_count += len(block) * len(block.columns)
        if max(cell_count, block.declared_row_count * len(block.columns)) > MAX_CELLS_IN_MEMORY:
            raise TableError(
                f"{block.source} has over {MAX_CELLS_IN_MEMORY:,} cells, the limit for a table that is "
                "held in memory. Take a sample of its rows; predict has no such limit."
            )
        blocks.append(block)
    if not cell_count:
        raise TableError(f"{blocks[0].source} has a header but no rows.")
    return concatenate_tables(blocks)


def read_blocks(
    path: str | os.PathLike[str],
    options: FileOptions | None = None,
    *,
    as_typed: Collection[str] | bool = (),
    progress: ProgressCallback | None = None,
    directory: Path | None = None,
    streaming: bool = False,
) -> Generator[Table]:
    """Read a table as one or more blocks of rows, in bounded memory. The parameters are `read_table`'s.

    If `path` is a partition under `directory`, each key=value directory between them adds a column.
    With `streaming`, text from a pipe is parsed as it arrives, without waiting for a full block.
    """
    options = options or FileOptions()
    report_progress = progress or (lambda completed, total: None)
    if Path(path).is_dir():
        yield from _propagate_decimal_marks(
            _read_directory_blocks(Path(path), options, as_typed, report_progress)
        )
        return

    def select_verbatim(names: Sequence[str]) -> Collection[str]:
        if isinstance(as_typed, bool):
            return names if as_typed else ()
        vocabulary = Vocabulary(names)
        return {name for name in map(vocabulary.find_match, as_typed) if name}

    partition = _parse_partition_keys(Path(path), directory) if directory else {}
    for table in _read_file_blocks(path, options, select_verbatim, report_progress, streaming):
        keys = {
            key: build_raw_column([value])[np.zeros(len(table), np.intp)] for key, value in partition.items()
        }
        columns = {**keys, **table.columns}
        dialect = replace(
            table.dialect,
            column_names=tuple(columns),
            sheet=options.sheet,
            header=options.header,
            skip=options.skip,
        )
        yield replace(table, columns=columns, dialect=dialect)


def list_partition_files(directory: Path) -> list[Path]:
    """List the files under `directory` in natural order, except hidden ones and markers like _SUCCESS."""

    def compute_sort_key(path: Path) -> list[str]:
        return [re.sub(r"\d+", lambda digits: digits[0].zfill(30), name) for name in path.parts]

    paths = (path for path in directory.rglob("*") if path.is_file())
    visible_paths = [
        path for path in paths if not any(name[0] in "._" for name in path.relative_to(directory).parts)
    ]
    if not visible_paths:
        raise TableError(f"The directory {directory} holds no files.")
    return sorted(visible_paths, key=compute_sort_key)


def _parse_partition_keys(partition_path: Path, directory: Path) -> dict[str, str]:
    """Return the Hive-style key=value pairs in the directories between `directory` and `partition_path`."""
    names = partition_path.absolute().relative_to(directory.absolute()).parts[:-1]
    pairs = (map(unquote, name.split("=", 1)) for name in names if "=" in name)
    return {key: "" if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}


def _read_directory_blocks(
    directory: Path, options: FileOptions, as_typed: Collection[str] | bool, report_progress: ProgressCallback
) -> Iterator[Table]:
    partition_paths = list_partition_files(directory)
    row_count = 0
    names: set[str] | None = None
    for file_count, partition_path in enumerate(partition_paths, start=1):
        row_offset = row_count
        for table in read_blocks(partition_path, options, as_typed=as_typed, directory=directory):
            names = names or set(table.columns)
            if (mismatched_names := names ^ set(table.columns)) and not table.is_sparse:
                raise TableError(
                    f"{partition_path} and {partition_paths[0]} differ in the columns "
                    f"{format_quoted_list(sorted(mismatched_names))}."
                )
            row_count += len(table)
            yield replace(table, source=str(directory), row_numbers=table.row_numbers + row_offset)
        report_progress(file_count, len(partition_paths))


def _propagate_decimal_marks(tables: Iterable[Table]) -> Iterator[Table]:
    """Propagate each column's decimal mark across separately parsed `tables`, and reject a conflict."""
    marks: dict[str, str] = {}
    for table in tables:
        columns = dict(table.columns)
        for name, cells in columns.items():
            if cells.decimal_mark and marks.setdefault(name, cells.decimal_mark) != cells.decimal_mark:
                for index in np.flatnonzero(has_fractional_part(cells.numeric_values)):
                    text = format_number_label(cells.numeric_values[index]).replace(".", cells.decimal_mark)
                    raise table.build_cell_error(
                        int(index), name, describe_decimal_mismatch(text, marks[name])
                    )
            if name in marks:
                columns[name] = replace(cells, decimal_mark=marks[name])
        yield replace(table, columns=columns)


def _read_file_blocks(
    path: str | os.PathLike[str],
    options: FileOptions,
    select_verbatim: VerbatimColumnSelector,
    report_progress: ProgressCallback,
    streaming: bool,
) -> Iterator[Table]:
    """Detect the format of one file or of standard input, and yield its blocks."""
    is_piped = os.fspath(path) == "-"
    source = "standard input" if is_piped else os.fspath(path)
    with ExitStack() as stack:
        temporary_directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="inlier-")))
        file = Path(path)
        stream = cast(BufferedReader, sys.stdin.buffer) if is_piped else stack.enter_context(file.open("rb"))
        file_format = formats.detect_binary_format(stream.peek(8)[:8])
        if file_format not in (None, "gzip") and (is_piped or not stream.seekable()):
            file = temporary_directory / "piped"
            with file.open("wb") as copy:
                shutil.copyfileobj(stream, copy)
            stream = stack.enter_context(file.open("rb"))
        if options.sheet is not None and file_format != "workbook":
            raise TableError(f"{source} is not a workbook, so it has no sheet {quote_text(options.sheet)}.")
        size = os.fstat(stream.fileno()).st_size if stream.seekable() else 0
        if file_format == "workbook":
            for table in _read_workbook_tables(stream, source, temporary_directory, options, select_verbatim):
                report_progress(0, 0)
                yield table
        elif file_format is None and streaming and not stream.seekable():
            bursts = read_pipe_tables(
                stream,
                options,
                lambda chunks, burst_options: _read_text_tables(
                    chunks, source, temporary_directory, connect_duckdb(), burst_options, select_verbatim
                ),
            )
            yield from _propagate_decimal_marks(bursts)
        elif file_format in (None, "gzip"):
            chunks = read_byte_chunks(stream, source, file_format == "gzip")
            for table in _read_text_tables(
                chunks, source, temporary_directory, connect_duckdb(), options, select_verbatim
            ):
                report_progress(stream.tell() if size else 0, size)
                yield table
        elif file_format == "MAT":
            yield read_matlab_table(file, source)
        else:
            decimal = options.decimal_mark
            tables = (
                read_npy_tables(file, source)
                if file_format == "npy"
                else read_parquet_tables(file, source, decimal, select_verbatim)
            )
            for table, fraction in tables:
                report_progress(int(fraction * size), size)
                yield table


def _read_workbook_tables(
    stream: IO[bytes],
    source: str,
    temporary_directory: Path,
    options: FileOptions,
    select_verbatim: VerbatimColumnSelector,
) -> Iterator[Table]:
    from inlier._io.workbooks import read_workbook_blocks

    notes = list[str]()
    expected = options.usual_layout
    blocks = read_workbook_blocks(stream, source, options.sheet, expected.dialect.sheet, notes)
    blocks = _skip_preamble(blocks, options)
    parser = DelimitedTextParser(source, temporary_directory, connect_duckdb(), ",", expected)
    for table in parser.parse_blocks(blocks, options.header, options.decimal_mark, select_verbatim):
        yield replace(table, notes=[*notes, *table.notes], dialect=replace(table.dialect, delimiter=None))
        notes.clear()


def _read_text_tables(
    chunks: Iterator[bytes],
    source: str,
    temporary_directory: Path,
    connection: DuckDBPyConnection,
    options: FileOptions,
    select_verbatim: VerbatimColumnSelector,
) -> Iterator[Table]:
    """Decode `chunks`, detect the text format, and yield the parsed blocks."""
    first_chunk = next(chunks, b"")
    decoder = TextDecoder(source, options)
    if not options.skip:
        formats.check_supported_format(first_chunk, source)
    blocks = _skip_preamble(decoder.decode_blocks(itertools.chain([first_chunk], chunks)), options)
    first_block = next(filter(None, blocks), "")
    blocks = itertools.chain([first_block], blocks)
    file_format = formats.detect_text_format(first_block)
    nominal = set[str]()
    delimiter = options.delimiter_character
    header = options.header
    decimal = options.decimal_mark
    if file_format == "arff":
        (blocks, nominal) = convert_arff_to_csv(blocks, source)
        delimiter = ","
        header = True
        decimal = "."
    if file_format == "jsonl":
        tables = read_json_tables(blocks, source, decimal)
    elif file_format == "libsvm":
        tables = read_libsvm_tables(blocks, source)
    else:
        tables = DelimitedTextParser(
            source, temporary_directory, connection, delimiter, options.usual_layout
        ).parse_blocks(blocks, header, decimal, select_verbatim)
    for table in tables:
        yield replace(
            table,
            notes=[*decoder.notes, *table.notes],
            encoding=decoder.encoding,
            categorical_columns=nominal,
        )
        decoder.notes.clear()


def _skip_preamble(blocks: Iterator[str], options: FileOptions) -> Iterator[str]:
    """Apply `options.skip`, or else the training table's, if the file starts with a similar preamble."""
    line_count = options.skip
    if not line_count and options.usual_layout.dialect.skip:
        first_block = next(blocks, "")
        line_count = count_expected_preamble_lines(first_block, options.usual_layout)
        blocks = itertools.chain([first_block], blocks)
    return _skip_lines(blocks, line_count)


def _skip_lines(blocks: Iterator[str], line_count: int) -> Iterator[str]:
    for block in blocks:
        parts = block.split("\n", line_count)
        line_count -= len(parts) - 1
        yield "" if line_count else parts[-1]
