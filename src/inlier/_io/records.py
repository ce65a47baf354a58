"""Readers for Parquet and JSON Lines, and the DuckDB helpers shared by all readers and writers."""

import base64
import functools
import glob
import itertools
import json
import os
import re
import struct
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import msgspec
import nanoarrow
import numpy as np

from inlier._data.frames import MAX_NESTING_DEPTH, NestingError, check_nesting_depth
from inlier._io.frames import assign_column_names, flatten_records
from inlier._io.number_parsing import AMBIGUOUS_NUMBER_PATTERN
from inlier._io.options import (
    MAX_COLUMNS,
    MAX_PARQUET_VALUES_PER_BYTE,
    TableError,
    check_column_limit,
    quote_text,
)
from inlier._io.table import RawColumn, Table, add_missing_columns, concatenate_tables, normalize_column_names

MAX_QUERY_COLUMNS = 2000
"""DuckDB allocates 2,048 rows for each expression, so a much wider query takes gigabytes and minutes."""

_PARQUET_BLOCK_CELL_COUNT = 4_000_000
_MAX_UNCHECKED_VALUES = 10_000_000
_SECONDS_PER_TICK = {"SECOND": "1", "MILLI": "0.001", "MICRO": "0.000001", "NANO": "0.000000001"}

# Tags of the `Type` union and field ids, from Arrow's Schema.fbs and Message.fbs.
_ARROW_INT = 2
_ARROW_LIST = 12
_ARROW_LIST_VIEWS = 25, 26
_MESSAGE_HEADER = 2
_SCHEMA_FIELDS = 1
_FIELD_TYPE_TAG = 2
_FIELD_TYPE = 3
_FIELD_CHILDREN = 5
_INT_BIT_WIDTH = 0

# A batch is made dense before its column count is known, so its row count bounds the memory use.
_JSON_BATCH_SIZE = 2048
_MAX_JSON_TABLE_CELLS = 4_000_000
# Loggers write these with printf: a trailing comma, nan and inf. Strings are matched only to be skipped.
_NONSTANDARD_TOKEN = re.compile(r'("(?:[^"\\]|\\.)*+"?)|,(?=\s*[}\]])|(?i:(-?nan)|(inf(?:inity)?))')

type VerbatimColumnSelector = Callable[[Sequence[str]], Collection[str]]
"""Maps a file's column names to those whose source text is kept even for numeric cells."""


def connect_duckdb() -> duckdb.DuckDBPyConnection:
    """Connect to this process's shared database. Tables and settings need `open_private_database`."""
    return _get_shared_database().cursor()


@functools.cache
def _get_shared_database() -> duckdb.DuckDBPyConnection:
    """Opening a database takes longer than reading a small file."""
    return open_private_database()


if hasattr(os, "register_at_fork"):  # a child would crash when it joins the database's threads
    os.register_at_fork(before=_get_shared_database.cache_clear)


def open_private_database() -> duckdb.DuckDBPyConnection:
    """Open an in-memory database that loads no extensions and writes no temporary files."""
    return duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "enable_external_file_cache": False,
            "temp_directory": "",
        }
    )


def quote_sql_literal(text: str) -> str:
    """Return `text` as an SQL string literal."""
    return "'" + text.replace("'", "''") + "'"


def quote_sql_identifier(name: str) -> str:
    """Return `name` as a quoted SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


def quote_sql_path(path: Path) -> str:
    """Return `path` as an SQL string literal that matches exactly one file."""
    return quote_sql_literal(glob.escape(str(path.absolute())))  # DuckDB treats [ and * as glob patterns


def fetch_raw_columns(
    connection: duckdb.DuckDBPyConnection,
    relation: str,
    decimal_marks: Sequence[str | None],
    verbatim_indices: Collection[int],
    extras: Mapping[str, str],
    marks: str,
) -> tuple[list[RawColumn], dict[str, Any]]:
    """Fetch the VARCHAR columns c0, c1, ... of `relation` as `RawColumn`s, and the raw query result.

    `decimal_marks` has one entry per column. Source text is fetched only for `verbatim_indices` and for
    cells that fail the numeric cast. `extras` maps result names to further SQL expressions. `marks` lists
    which of "." and "_" may occur, so that the per-cell search for the others is skipped.
    """

    def build_cast(i: int) -> str:
        has_commas = decimal_marks[i] == ","
        number = f"try_cast({f"replace(c{i}, ',', '.')" if has_commas else f'c{i}'} AS DOUBLE)"
        # DuckDB would parse the code 1_12 as 112.
        exclusions = [f"contains(c{i}, '{mark}')" for mark in "_" + "." * has_commas if mark in marks]
        return f"CASE WHEN NOT ({' OR '.join(exclusions)}) THEN {number} END" if exclusions else number

    def fetch_columns(selected: Mapping[str, str]) -> dict[str, Any]:
        query = ", ".join(f"{expression} AS {name}" for name, expression in selected.items())
        return connection.execute(f"SELECT {query} FROM {relation}").fetchnumpy()

    column_indices = range(len(decimal_marks))
    numbers = {f"n{i}": f"coalesce({build_cast(i)}, 'NaN')" for i in column_indices}
    ambiguous = {
        f"a{i}": f"CASE WHEN contains(c{i}, '.') "
        f"THEN regexp_full_match(c{i}, '{AMBIGUOUS_NUMBER_PATTERN}') ELSE false END"
        for i in column_indices
        if decimal_marks[i] is None and "." in marks
    }
    result = fetch_columns({**numbers, **ambiguous, **{f"t{i}": f"c{i}" for i in verbatim_indices}, **extras})
    unparsed = {
        f"t{i}": f"CASE WHEN {build_cast(i)} IS NULL THEN c{i} END"
        for i in column_indices
        if i not in verbatim_indices and np.isnan(result[f"n{i}"][: -1 if extras else None]).any()
    }
    result |= fetch_columns(unparsed) if unparsed else {}
    cells = [
        RawColumn(result[f"n{i}"], _unmask_texts(result.get(f"t{i}")), decimal_marks[i], result.get(f"a{i}"))
        for i in column_indices
    ]
    return cells, result


def _unmask_texts(fetched: Any) -> Any:
    """Convert a fetched VARCHAR column to an object array with None for NULL."""
    if fetched is None or not np.ma.is_masked(fetched):
        return None if fetched is None else np.asarray(fetched)
    return np.where(fetched.mask, np.array(None), fetched.data)


def read_parquet_tables(
    path: Path, source: str, decimal: str | None, select_verbatim: VerbatimColumnSelector
) -> Iterator[tuple[Table, float]]:
    """Yield each block of a Parquet file with the fraction of its rows read so far."""
    try:
        connection = open_private_database()
        connection.execute("SET parquet_metadata_cache = true")
        _check_expansion(connection, path, source)
        reader = _ParquetReader(connection, path, source, decimal, select_verbatim)
        block_row_count = max(1, _PARQUET_BLOCK_CELL_COUNT // len(reader.column_names))
        for start in range(0, max(reader.row_count, 1), block_row_count):
            table = reader.read_window(f"LIMIT {block_row_count} OFFSET {start}", start)
            yield table, (start + len(table)) / max(reader.row_count, 1)
    except NestingError as error:
        raise TableError(f"{source}: {error}") from None
    except duckdb.Error as error:
        cause = str(error).splitlines()[0]
        raise TableError(f"{source} cannot be read as Parquet ({cause}). Copy or write it again.") from None


def _check_expansion(connection: duckdb.DuckDBPyConnection, path: Path, source: str) -> None:
    """Reject a small file that declares a huge number of values, before any is decoded."""
    query = f"SELECT coalesce(sum(num_values), 0) FROM parquet_metadata({quote_sql_path(path)})"
    value_count = connection.execute(query).fetchall()[0][0]
    byte_count = path.stat().st_size
    if value_count > max(_MAX_UNCHECKED_VALUES, MAX_PARQUET_VALUES_PER_BYTE * byte_count):
        raise TableError(
            f"{source} expands from {byte_count:,} bytes to {value_count:,} values; past "
            f"{_MAX_UNCHECKED_VALUES:,} values the limit is {MAX_PARQUET_VALUES_PER_BYTE:,} for each byte. "
            "Remove the repeated rows or the constant columns, or save the table as CSV."
        )


def _read_arrow_fields(connection: duckdb.DuckDBPyConnection, path: Path) -> list[Any]:
    """Return the fields of the embedded Arrow schema, which alone records duration units and time zones.

    The schema is optional metadata, so the list is empty if it is absent or cannot be decoded.
    """
    query = f"SELECT value FROM parquet_kv_metadata({quote_sql_path(path)}) WHERE key = 'ARROW:schema'"
    rows = connection.execute(query).fetchall()
    if not rows:
        return []
    try:
        message = _replace_unsupported_types(base64.b64decode(rows[0][0]))
        return list(nanoarrow.ArrayStream.from_readable(message).schema.fields)
    except RuntimeError, ValueError, IndexError, struct.error:
        return []


def _replace_unsupported_types(message: bytes) -> bytes:
    """Declare 128-bit integers as 64-bit, and list views as lists, in an Arrow IPC schema `message`.

    nanoarrow rejects a whole schema for one such field, which would lose the other fields' units and zones.
    Values are unaffected, because DuckDB decodes them from the Parquet schema.
    """
    patched = bytearray(message)

    def read_integer(offset: int, code: str = "<I") -> int:
        return int(struct.unpack_from(code, message, offset)[0])

    def follow_pointer(offset: int) -> int:
        return offset + read_integer(offset)

    def find_member(table: int, field_id: int) -> int:
        """Return the offset of a FlatBuffers table's member, or 0 if it is absent."""
        vtable = table - read_integer(table, "<i")
        entry = 4 + 2 * field_id
        relative_offset = read_integer(vtable + entry, "<H") if entry < read_integer(vtable, "<H") else 0
        return relative_offset and table + relative_offset

    def list_tables(table: int, field_id: int) -> list[int]:
        if not (member := find_member(table, field_id)):
            return []
        vector = follow_pointer(member)
        return [follow_pointer(vector + 4 + 4 * index) for index in range(read_integer(vector))]

    root = follow_pointer(8)  # after the continuation marker and the message length
    pending = list_tables(follow_pointer(find_member(root, _MESSAGE_HEADER)), _SCHEMA_FIELDS)
    field_count = len(pending)
    while pending:
        field = pending.pop()
        tag = find_member(field, _FIELD_TYPE_TAG)
        if message[tag] in _ARROW_LIST_VIEWS:
            patched[tag] = _ARROW_LIST
        elif message[tag] == _ARROW_INT:
            bit_width = find_member(follow_pointer(find_member(field, _FIELD_TYPE)), _INT_BIT_WIDTH)
            if message[bit_width] == 128:
                patched[bit_width] = 64
        pending += (children := list_tables(field, _FIELD_CHILDREN))
        field_count += len(children)
        if field_count > len(message):  # only corrupt offsets can cause this
            raise ValueError(f"The schema has over {len(message)} fields, more than its byte count.")
    return bytes(patched)


def _read_pandas_zones(connection: duckdb.DuckDBPyConnection, path: Path) -> dict[str, str]:
    """Return the time zones in pandas' metadata, for writers without an Arrow schema (fastparquet)."""
    query = f"""SELECT c ->> 'field_name', c -> 'metadata' ->> 'timezone' AS zone FROM (
        SELECT unnest(try_cast(try(decode(value)) AS JSON) -> '$.columns[*]') AS c
        FROM parquet_kv_metadata({quote_sql_path(path)}) WHERE key = 'pandas'
    ) WHERE contains(zone, '/')"""
    return dict(connection.execute(query).fetchall())


def _build_local_time_sql(instant: str, zone: str) -> str:
    """Build SQL that formats `instant` as ISO 8601 in `zone`. DuckDB's cast would use the local zone."""
    if offset_match := re.fullmatch(r"([-+])(\d\d):?(\d\d)", zone):
        offset_minutes = int(offset_match[1] + "1") * (60 * int(offset_match[2]) + int(offset_match[3]))
        local = f"(timezone('UTC', {instant}) + to_minutes({offset_minutes}))"
    else:
        local = f"timezone({quote_sql_literal(zone)}, {instant})"
    minutes = f"((epoch_us({local}) - epoch_us({instant})) // 60000000)"
    offset = f"printf('%s%02d:%02d', if({minutes} < 0, '-', '+'), abs({minutes}) // 60, abs({minutes}) % 60)"
    return f"{local}::VARCHAR || {offset}"


class _FlatColumn(NamedTuple):
    name: str
    expression: str
    sql_type: Any


class _ParquetReader:
    """Reads a Parquet file with one flat column per struct field and per index of a numeric list."""

    def __init__(
        self,
        connection: duckdb.DuckDBPyConnection,
        path: Path,
        source: str,
        decimal: str | None,
        select_verbatim: VerbatimColumnSelector,
    ) -> None:
        self._connection = connection
        self._relation = f"read_parquet({quote_sql_path(path)}, hive_partitioning = false)"
        self._source = source
        self._decimal = decimal
        relation = connection.sql(f"FROM {self._relation}")
        check_column_limit(len(relation.columns), source)
        self.row_count = relation.shape[0]
        arrow_fields = _read_arrow_fields(connection, path)
        self._zones: Mapping[str, str] = {} if arrow_fields else _read_pandas_zones(connection, path)
        fields = _match_fields(list(zip(relation.columns, relation.types, strict=True)), arrow_fields)
        flat_columns = [
            column
            for index, (name, sql_type, arrow_field) in enumerate(fields, start=1)
            for column in self._flatten_column(name, f"#{index}", sql_type, arrow_field)
        ]
        check_column_limit(len(flat_columns), source)
        self.column_names = normalize_column_names(column.name for column in flat_columns)
        self._columns = flat_columns
        self._verbatim_names = set(select_verbatim(self.column_names))

    def _flatten_column(
        self, name: str, expression: str, sql_type: Any, arrow_field: Any, depth: int = 1
    ) -> Iterator[_FlatColumn]:
        """Yield the flat columns of the SQL `expression`. `arrow_field` may be None."""
        check_nesting_depth(depth)
        arrow_children = [] if arrow_field is None else list(arrow_field.fields)
        arrow_type = None if arrow_field is None else arrow_field.type
        if sql_type.id == "struct":
            fields = _match_fields(sql_type.children, arrow_children)
            for (key, _), (field_name, field_type, child) in zip(sql_type.children, fields, strict=True):
                field = f"({expression})[{quote_sql_literal(key)}]"
                yield from self._flatten_column(f"{name}.{field_name}", field, field_type, child, depth + 1)
        elif sql_type.id in ("list", "array") and _is_numeric_type(element_type := sql_type.children[0][1]):
            query = f"SELECT max(len({expression})) FROM {self._relation}"
            max_length = self._connection.execute(query).fetchall()[0][0] or 0
            check_column_limit(max_length, self._source)
            child = next(iter(arrow_children), None)
            for index in range(1, max_length + 1):
                yield from self._flatten_column(
                    f"{name}[{index}]", f"({expression})[{index}]", element_type, child
                )
        elif sql_type.id == "timestamp with time zone":
            zone = arrow_field.timezone if arrow_type == nanoarrow.Type.TIMESTAMP else self._zones.get(name)
            yield _FlatColumn(name, _build_local_time_sql(expression, zone or "UTC"), sql_type)
        elif arrow_type == nanoarrow.Type.DURATION and _is_numeric_type(sql_type):
            seconds = f"({expression})::DECIMAL(28, 0) * {_SECONDS_PER_TICK[arrow_field.unit.name]}"
            yield _FlatColumn(name, f"({seconds})::VARCHAR || ' s'", self._connection.sqltype("VARCHAR"))
        else:
            yield _FlatColumn(
                name, f"({expression} ->> '$')" if str(sql_type) == "JSON" else expression, sql_type
            )

    def read_window(self, window: str, row_offset: int) -> Table:
        """Read the rows selected by the LIMIT/OFFSET clause `window`, numbered from `row_offset + 1`."""
        numbers = dict[str, str]()
        texts = dict[str, str]()
        for i, (name, (_, expression, sql_type)) in enumerate(
            zip(self.column_names, self._columns, strict=True)
        ):
            if not _is_numeric_type(sql_type):
                texts[name] = f"({expression})::VARCHAR"
                continue
            numbers[f"n{i}"] = f"coalesce(({expression})::DOUBLE, 'NaN') AS n{i}"
            if name in self._verbatim_names and sql_type.id != "double":
                numbers[f"t{i}"] = f"({expression})::VARCHAR AS t{i}"
        result = dict[str, Any]()
        text_columns = dict[str, RawColumn]()
        for batch in itertools.batched(numbers.values(), MAX_QUERY_COLUMNS, strict=False):
            query = f"SELECT {', '.join(batch)} FROM {self._relation} {window}"
            result |= self._connection.execute(query).fetchnumpy()
        for names in itertools.batched(texts, MAX_QUERY_COLUMNS, strict=False):
            selected = ", ".join(f"{texts[name]} AS c{index}" for index, name in enumerate(names))
            relation = f"(SELECT {selected} FROM {self._relation} {window})"
            decimals = [self._decimal] * len(names)
            cells, _ = fetch_raw_columns(self._connection, relation, decimals, range(len(names)), {}, "._")
            text_columns.update(zip(names, cells, strict=True))
        columns = {
            name: text_columns.get(name) or RawColumn(result[f"n{i}"], _unmask_texts(result.get(f"t{i}")))
            for i, name in enumerate(self.column_names)
        }
        row_count = len(next(iter(columns.values())).numeric_values)
        rows = np.arange(row_offset + 1, row_offset + row_count + 1)
        return Table(self._source, columns, rows, declared_row_count=self.row_count)


def _match_fields(fields: list[tuple[str, Any]], arrow_fields: list[Any]) -> list[tuple[str, Any, Any]]:
    """Return each field's name, DuckDB type and Arrow field, or None if the Arrow schema does not match.

    The Arrow name is preferred, because DuckDB adds a suffix to names that differ only in case.
    """
    if len(fields) != len(arrow_fields):
        return [(name, sql_type, None) for name, sql_type in fields]
    return [(arrow.name, sql_type, arrow) for (_, sql_type), arrow in zip(fields, arrow_fields, strict=True)]


def _is_numeric_type(sql_type: Any) -> bool:
    return bool(re.search("int$|integer|float|double|decimal", sql_type.id))


def read_json_tables(blocks: Iterator[str], source: str, decimal: str | None) -> Iterator[Table]:
    """Yield one or more tables for each block of text. A key that a row lacks is a missing value."""
    row_count = 0
    names: dict[str, None] = {}
    for block in blocks:
        lines = list(filter(str.strip, block.split("\n")))
        pending: list[Table] = []
        for start in range(0, len(lines), _JSON_BATCH_SIZE):
            batch = _read_batch(lines[start : start + _JSON_BATCH_SIZE], source, decimal, row_count)
            row_count += len(batch)
            names |= dict.fromkeys(batch.columns)
            if len(names) > MAX_COLUMNS:
                raise TableError(
                    f"{source} has too many keys or list elements; the limit is {MAX_COLUMNS:,} columns."
                )
            pending.append(batch)
            is_last = start + _JSON_BATCH_SIZE >= len(lines)
            if is_last or sum(map(len, pending)) * len(names) > _MAX_JSON_TABLE_CELLS:
                if not names:
                    raise TableError(f"{source} cannot be read as JSON Lines: its objects hold no values.")
                yield _drop_null_parents(add_missing_columns(concatenate_tables(pending), names))
                pending = []


def _read_batch(lines: Sequence[str], source: str, decimal: str | None, row_offset: int) -> Table:
    """Convert `lines` to a table. Flattening stops at the first column beyond `MAX_COLUMNS`."""
    records = _decode_standard_lines(lines) or [
        _decode_line(line, f"{source}, data row {row}")
        for row, line in enumerate(lines, start=row_offset + 1)
    ]
    try:
        columns = list(itertools.islice(flatten_records(records, decimal, is_json=True), MAX_COLUMNS + 1))
    except NestingError as error:
        raise TableError(f"{source}: {error}") from None
    return Table(source, assign_column_names(columns), np.arange(row_offset + 1, row_offset + len(lines) + 1))


def _decode_standard_lines(lines: Sequence[str]) -> list[dict[str, Any]] | None:
    """Decode `lines` with msgspec. Return None if one is invalid, holds NaN, or may have a duplicate key."""
    try:
        records = list(map(msgspec.json.Decoder(dict).decode, lines))
        # A duplicate key is dropped in decoding, and its colon with it.
        is_lossless = msgspec.json.encode(records).count(b":") == "".join(lines).count(":")
    except msgspec.MsgspecError, RecursionError:
        return None
    return records if is_lossless else None


def _decode_line(line: str, location: str) -> dict[str, Any]:
    """Decode one object, which may hold NaN or a trailing comma. An error starts with `location`."""

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(fields := dict(pairs)) < len(pairs):
            key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise TableError(f"{location}: the key {quote_text(key)} occurs twice in one object. Rename one.")
        return fields

    try:
        record = json.loads(_NONSTANDARD_TOKEN.sub(_normalize_token, line), object_pairs_hook=build_object)
    except TableError:
        raise
    except RecursionError:
        raise TableError(
            f"{location}: the values are nested over {MAX_NESTING_DEPTH} levels deep, the limit."
        ) from None
    except ValueError:
        record = None
    if not isinstance(record, dict):
        raise TableError(
            f"{location}: {quote_text(line, 60)} is not one whole JSON object. "
            "JSON is read as JSON Lines, with one object on each line."
        )
    return record


def _normalize_token(match: re.Match[str]) -> str:
    return match[1] or ("NaN" if match[2] else "Infinity" if match[3] else "")


def _drop_null_parents(table: Table) -> Table:
    """Drop the empty column `motor` that a batch of nulls leaves beside `motor.amps` or `motor[1]`."""
    parents = {name[: match.start()] for name in table.columns for match in re.finditer(r"[.\[]", name)}
    columns = {
        name: cells
        for name, cells in table.columns.items()
        if name not in parents or cells.raw_texts is not None or not np.isnan(cells.numeric_values).all()
    }
    return replace(table, columns=columns)
