"""Request and response bodies: size limits, timeouts, and conversion between JSON rows and tables."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, cast

import numpy as np
from fastapi import HTTPException, Request, Response
from pydantic_core import from_json, to_json

from inlier._data.text import Vocabulary, format_number_label
from inlier._io.frames import build_raw_column
from inlier._io.options import TableError, build_cell_error, quote_text
from inlier._io.table import RawColumn, Table
from inlier._io.vectors import VectorFieldExpander
from inlier._utils.typing import Array
from inlier.tables.column_roles import TEXT_ROLE
from inlier.tables.columns import ColumnSchema

MAX_BODY_BYTES = 8 * 2**20
MAX_REQUEST_ROWS = 10_000
MAX_TEXT_LENGTH = 1000
MAX_FREE_TEXT_LENGTH = 100_000
_SOURCE_NAME = "The request"
BODY_TIMEOUT_SECONDS = 60.0
BODY_IDLE_TIMEOUT_SECONDS = 10.0
MAX_SMALL_BODY_BYTES = 64 * 2**10
MAX_CONCURRENT_LARGE_BODIES = 16

type JsonRow = dict[str, Any]

_NUMBER_TYPES = {float, int, type(None)}


def create_json_response(
    content: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(to_json(content, inf_nan_mode="null", fallback=str), status, headers, "application/json")


def to_json_rows(columns: Mapping[str, Array]) -> list[JsonRow]:
    rows = zip(*(cells.tolist() for cells in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


async def read_body(request: Request) -> tuple[list[JsonRow], bool]:
    """Return the request's rows, and whether it sets `explain`."""
    # A browser can send a cross-origin form or plain text without a preflight, but not JSON.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "Send JSON, with the header 'Content-Type: application/json'.")
    content = await receive_body(request)
    try:
        body = from_json(content, allow_inf_nan=False)
    except ValueError as error:
        raise HTTPException(400, f"The body is not JSON: {error}. A missing value is null.") from None
    match body:
        case {"rows": list(rows), **rest} if rest.keys() <= {"explain"}:
            if len(rows) > MAX_REQUEST_ROWS:
                raise HTTPException(413, f"A request may hold {MAX_REQUEST_ROWS:,} rows, not {len(rows):,}.")
            if type(explain := rest.get("explain", False)) is bool:
                return rows, explain or request.query_params.get("explain") in ("true", "1")
    raise HTTPException(
        422, 'The body must be {"rows": [{column: value, ...}]}, and may add "explain": true.'
    )


async def receive_body(request: Request) -> bytearray:
    """Read the body within its size limit and its timeouts."""
    declared_size = int(request.headers.get("content-length", 0))
    _check_size(declared_size)
    if has_permit := declared_size > MAX_SMALL_BODY_BYTES:
        await _acquire_large_body_permit(request)
    loop = asyncio.get_running_loop()
    deadline = loop.time() + BODY_TIMEOUT_SECONDS
    content = bytearray()
    try:
        async with asyncio.timeout(BODY_IDLE_TIMEOUT_SECONDS) as timeout:
            async for chunk in request.stream():
                content += chunk
                _check_size(len(content))
                if len(content) == declared_size:
                    continue
                if len(content) > MAX_SMALL_BODY_BYTES and not has_permit:  # chunked transfer encoding
                    timeout.reschedule(None)
                    await _acquire_large_body_permit(request)
                    has_permit = True
                    deadline = loop.time() + BODY_TIMEOUT_SECONDS
                timeout.reschedule(min(deadline, loop.time() + BODY_IDLE_TIMEOUT_SECONDS))
    except TimeoutError:
        detail = (
            f"The body must arrive within {BODY_TIMEOUT_SECONDS:g} s, with no pause over "
            f"{BODY_IDLE_TIMEOUT_SECONDS:g} s; received {len(content):,} bytes."
        )
        raise HTTPException(408, detail, {"Connection": "close"}) from None
    return content


async def _acquire_large_body_permit(request: Request) -> None:
    """Wait for a permit, which is held until the response. The unread body stays in the socket meanwhile."""
    permits: asyncio.Semaphore = request.app.state.large_body_permits
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            await permits.acquire()
    except TimeoutError:
        detail = f"Too many bodies over {MAX_SMALL_BODY_BYTES:,} bytes are in progress. Retry the request."
        raise HTTPException(503, detail, {"Connection": "close", "Retry-After": "1"}) from None
    request.scope["exit_stack"].callback(permits.release)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(
            413, f"A body may hold {MAX_BODY_BYTES:,} bytes; got at least {size:,}.", {"Connection": "close"}
        )


def get_max_text_length(role: str) -> int:
    """Return the limit on the characters in a cell of a column with `role`."""
    return MAX_FREE_TEXT_LENGTH if role == TEXT_ROLE else MAX_TEXT_LENGTH


class RequestRowParser:
    """Validates rows against a model's columns, and drops all other keys."""

    def __init__(self, columns: ColumnSchema) -> None:
        optional = self._optional_names = columns.select_by_role("blank", "id", "group")
        self.required_columns = [
            name
            for name in (*columns.input_names, *columns.select_by_role("subject", "time"))
            if name not in optional
        ]
        accepted_columns = {*optional, *self.required_columns}
        self.column_names = [name for name in columns.roles if name in accepted_columns]
        self._numeric_names = columns.select_by_role("number")
        self._column_set = set(self.column_names)
        self._vocabulary = Vocabulary(self.column_names)
        self._text_names = columns.select_by_role(TEXT_ROLE, "category", "blank", "subject", "group", "id")
        self._columns = columns
        self.vectors = VectorFieldExpander(self.column_names)

    def validate_rows(self, rows: Sequence[Any], **route_values: Any) -> list[JsonRow]:
        """Return the rows under the model's column names. `route_values` maps roles to the URL's values."""
        fixed_values = {
            name: value for role, value in route_values.items() for name in self._columns.select_by_role(role)
        }
        return [
            self._validate_row(row_number, row, fixed_values) for row_number, row in enumerate(rows, start=1)
        ]

    def _validate_row(self, row_number: int, raw_row: Any, fixed_values: JsonRow) -> JsonRow:
        if type(raw_row) is not dict:
            raise HTTPException(
                422,
                f"{_SOURCE_NAME}, data row {row_number}: expected an object of columns and values; "
                f"got {type(raw_row).__name__}.",
            )
        try:
            raw_row = self.vectors.expand_record(raw_row)
        except ValueError as error:
            raise TableError(f"{_SOURCE_NAME}, data row {row_number}, {error}") from None
        if not fixed_values and self._is_plain_numeric_row(raw_row):
            return cast(JsonRow, raw_row)
        row = {name: raw_row[name] for name in self.column_names if name in raw_row}
        if len(row) < len(raw_row) and not all(
            name in row or name in fixed_values for name in self.required_columns
        ):
            row = {
                name: value for key, value in raw_row.items() if (name := self._vocabulary.find_match(key))
            } | row
        for name, value in row.items():
            if type(value) in _NUMBER_TYPES:
                continue
            max_length = get_max_text_length(self._columns.roles[name])
            if type(value) in (list, dict) or len(str(value)) > max_length:
                problem = f"a value is a number, null, or text of up to {max_length:,} characters."
                raise build_cell_error(_SOURCE_NAME, row_number, name, problem)
        for name in self._text_names:
            if type(value := row.get(name)) in (float, int):
                row[name] = format_number_label(value) if type(value) is float else str(value)
        for name, value in fixed_values.items():
            if row.setdefault(name, value) != value:
                raise build_cell_error(
                    _SOURCE_NAME, row_number, name, f"expected {quote_text(value)}, as in the URL."
                )
        for name in self.required_columns:
            if name not in row:
                raise build_cell_error(
                    _SOURCE_NAME, row_number, name, "the column is absent. A missing value is null."
                )
        return row

    def _is_plain_numeric_row(self, row: JsonRow) -> bool:
        """Whether `row` holds numbers for exactly the model's columns, so that it needs no conversion."""
        has_columns = not self._text_names and row.keys() == self._column_set
        return has_columns and _NUMBER_TYPES.issuperset(map(type, row.values()))

    def can_batch_rows(self, rows: Sequence[JsonRow]) -> bool:
        """Whether parsing is independent of other rows. That of text such as "1.500" is not."""
        return len(self._numeric_names) + len(self._text_names) == len(self.column_names) and all(
            type(row[name]) in _NUMBER_TYPES for row in rows for name in self._numeric_names
        )

    def build_table(self, rows: Sequence[JsonRow], row_numbers: Sequence[int] | None = None) -> Table:
        absent = {name for name in self._optional_names if not any(name in row for row in rows)}
        names = [name for name in self.column_names if name not in absent]
        if not self._columns.has_header:  # columns are matched by position
            names = [
                name for name, role in self._columns.roles.items() if role not in ("label", "label-like")
            ]
        numeric_columns = self._build_numeric_columns(rows)
        columns = {
            name: numeric_columns.get(name) or build_raw_column([row.get(name) for row in rows])
            for name in names
        }
        return Table(_SOURCE_NAME, columns, np.array(row_numbers or range(1, len(rows) + 1), np.int64))

    def _build_numeric_columns(self, rows: Sequence[JsonRow]) -> dict[str, RawColumn]:
        """Convert all numeric columns at once. Return {} if any cell requires `build_raw_column`."""
        cells = [list(map(row.get, self._numeric_names)) for row in rows]
        if _NUMBER_TYPES.issuperset(map(type, chain.from_iterable(cells))):
            with suppress(OverflowError):
                columns = np.array(cells, np.float64).reshape(len(rows), len(self._numeric_names)).T.copy()
                return dict(zip(self._numeric_names, map(RawColumn, columns), strict=True))
        return {}
