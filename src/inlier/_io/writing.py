"""Writers for result tables: CSV with spreadsheet formulas escaped, JSON Lines and Parquet."""

import gzip
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any, cast

import duckdb
import numpy as np
from numpy.typing import NDArray

from inlier._io.options import TableError
from inlier._io.records import connect_duckdb, quote_sql_identifier, quote_sql_literal, quote_sql_path
from inlier._io.table import normalize_column_names

Results = Sequence[tuple[str, NDArray[Any]]]
"""Pairs of a column name and a numeric or object array of shape (n_rows,)."""

_FORMULA = r"^(\s*[=+\-@\x{ff1d}\x{ff0b}\x{ff0d}\x{ff20}]|[\t\r])"
_SIGNED_NUMBER = r"\s*[+\-][0-9., ]*([eE][+\-]?[0-9]+)?%?\s*"
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_PARQUET_SUFFIXES = (".parquet", ".pq")
_UNSUPPORTED_SUFFIXES = {
    *(".xlsx", ".xlsm", ".xls", ".ods", ".json", ".html", ".htm", ".xml", ".pdf", ".arff", ".npy", ".npz"),
    *(".feather", ".arrow", ".orc", ".avro", ".h5", ".hdf5", ".mat", ".pkl", ".db", ".sqlite", ".svm"),
    *(".zip", ".bz2", ".xz", ".zst"),
}


def check_output_suffix(name: str | None) -> None:
    """Raise a `TableError` if the suffix of `name` denotes an unsupported output format."""
    suffix, is_gzipped = _split_suffix(name)
    if suffix in _UNSUPPORTED_SUFFIXES or (is_gzipped and suffix in _PARQUET_SUFFIXES):
        raise TableError(
            "Results are written as .csv, .tsv or .jsonl, each also with .gz, or as .parquet; "
            f"not as {suffix}{'.gz' * is_gzipped}."
        )


def write_results(blocks: Iterable[Mapping[str, NDArray[Any]]], stream: IO[bytes], name: str | None) -> None:
    """Write blocks of result columns in the format of the suffix of `name`, by default as CSV."""
    check_output_suffix(name)
    (suffix, is_gzipped) = _split_suffix(name)
    results = (list(block.items()) for block in blocks)
    with cast(IO[bytes], gzip.GzipFile("", "wb", 1, stream)) if is_gzipped else nullcontext(stream) as target:
        if suffix in _PARQUET_SUFFIXES:
            _write_parquet(results, target)
        elif suffix in _JSON_LINES_SUFFIXES:
            _write_json_lines(results, target)
        else:
            write_csv(results, target, "\t" if suffix == ".tsv" else ",")
    stream.flush()


def _split_suffix(name: str | None) -> tuple[str, bool]:
    """Return the lower-case suffix of `name` before any .gz, and whether it ends in .gz."""
    lower = (name or "").lower()
    return Path(lower.removesuffix(".gz")).suffix, lower.endswith(".gz")


def _write_json_lines(blocks: Iterable[Results], stream: IO[bytes]) -> None:
    with connect_duckdb() as connection, tempfile.TemporaryDirectory(prefix="inlier-") as temporary_directory:
        file = Path(temporary_directory, "block.jsonl")
        for block in blocks:
            query = _build_typed_query(connection, block, "isfinite({})")  # JSON has no infinity
            connection.execute(
                f"COPY ({query}) TO {quote_sql_literal(str(file))} (FORMAT json, USE_TMP_FILE false)"
            )
            stream.write(file.read_bytes())
            file.unlink()


def _write_parquet(blocks: Iterable[Results], stream: IO[bytes]) -> None:
    """Stage each block in its own file and merge them, so that memory use is bounded."""
    with connect_duckdb() as connection, tempfile.TemporaryDirectory(prefix="inlier-") as temporary_directory:
        parts = []
        for block_index, block in enumerate(blocks):
            parts.append(Path(temporary_directory, f"{block_index}.parquet"))
            connection.execute(
                f"COPY ({_build_typed_query(connection, block, 'NOT isnan({})')}) TO "
                f"{quote_sql_literal(str(parts[-1]))}"
            )
        merged_path = Path(temporary_directory, "merged.parquet")
        files = ", ".join(map(quote_sql_path, parts))
        connection.execute(
            f"COPY (FROM read_parquet([{files}], hive_partitioning = false)) TO "
            f"{quote_sql_literal(str(merged_path))}"
        )
        with merged_path.open("rb") as file:
            shutil.copyfileobj(file, stream)


def _build_typed_query(connection: duckdb.DuckDBPyConnection, block: Results, predicate: str) -> str:
    """Build a query for `block`, with NULL for empty text and for floats that fail the SQL `predicate`."""
    cells = [
        f"CASE WHEN {predicate.format(name)} THEN {name} END"
        if values.dtype.kind == "f"
        else name
        if values.dtype.kind in "iub"
        else f"nullif({name}::VARCHAR, '')"
        for name, values in _register_block(connection, block).items()
    ]
    names = map(quote_sql_identifier, normalize_column_names(name for name, _ in block))
    return (
        f"SELECT {', '.join(f'{cell} AS {name}' for cell, name in zip(cells, names, strict=True))} FROM block"
    )


def _register_block(connection: duckdb.DuckDBPyConnection, block: Results) -> dict[str, NDArray[Any]]:
    columns = {f"c{i}": np.ascontiguousarray(values) for i, (_, values) in enumerate(block)}
    connection.register("block", columns)
    return columns


def write_csv(blocks: Iterable[Results], stream: IO[bytes], delimiter: str = ",") -> None:
    """Write blocks of rows under one header. NaN is an empty cell; a formula gets a leading apostrophe."""
    with connect_duckdb() as connection, tempfile.TemporaryDirectory(prefix="inlier-") as temporary_directory:
        file = Path(temporary_directory, "block.csv")

        def write_rows(cells: Sequence[str], relation: str = "") -> None:
            connection.execute(
                f"COPY (SELECT {', '.join(f'{cell} AS c{i}' for i, cell in enumerate(cells))} {relation}) "
                f"TO {quote_sql_literal(str(file))} (HEADER false, "
                f"DELIMITER {quote_sql_literal(delimiter)}, USE_TMP_FILE false)"
            )
            stream.write(file.read_bytes())
            file.unlink()

        for block_index, block in enumerate(blocks):
            if block_index == 0:
                write_rows([_build_escaped_text_sql(quote_sql_literal(name)) for name, _ in block])
            if len(block[0][1]):
                columns = _register_block(connection, block)
                write_rows([_build_cell_sql(name, values) for name, values in columns.items()], "FROM block")


def _build_cell_sql(name: str, values: NDArray[Any]) -> str:
    if values.dtype.kind == "f":
        return f"CASE WHEN NOT isnan({name}) THEN {name} + 0.0 END"
    return name if values.dtype.kind in "iu" else _build_escaped_text_sql(f"{name}::VARCHAR")


def _build_escaped_text_sql(cell: str) -> str:
    """Build SQL that prefixes an apostrophe to `cell` if a spreadsheet would evaluate it."""
    return f"""CASE
        WHEN {cell} >= 'A' AND {cell} < '~' THEN {cell}
        WHEN regexp_matches({cell}, '{_FORMULA}') AND NOT regexp_full_match({cell}, '{_SIGNED_NUMBER}')
        THEN '''' || {cell} ELSE nullif({cell}, '') END"""
