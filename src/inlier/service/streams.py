"""The routes of a monitor's named streams. A push loads and saves its stream in the state file."""

import json
import sqlite3
import time
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from fastapi import APIRouter, HTTPException, Request, Response
from pydantic_core import from_json, to_json
from starlette.concurrency import run_in_threadpool

from inlier._utils.records import decode_array_record, encode_array_record
from inlier.monitoring import Monitor, Stream
from inlier.service.bodies import MAX_TEXT_LENGTH, create_json_response, read_body, to_json_rows
from inlier.service.enrollment import (
    REPLAY_HEADERS,
    IdempotencyKey,
    check_fingerprint,
    check_idempotency_key,
    compute_fingerprint,
)
from inlier.service.loaded_model import LOGGER, LoadedModel
from inlier.service.openapi import ROWS_REQUEST_BODY
from inlier.service.state_file import StateFile
from inlier.tables.log_layout import Pivoter
from inlier.tables.log_model import LogModel
from inlier.tables.log_samples import RunKey, format_timestamp, normalize_machine_name
from inlier.tables.log_scorer import LogScorer

MAX_STREAM_COUNT = 10_000
_PIVOT_FIELD = "pivot_state"

streams_router = APIRouter(prefix="/streams", tags=["streams"])

type StreamSummary = dict[str, Any]


class _LoadedStream(NamedTuple):
    stream: Stream
    is_new: bool
    last_row_at: float | None = None  # the Unix time at which it last received a new row
    closed_alarm: dict[str, Any] | None = None  # the open alarm of a state that could not be resumed
    pivot_state: dict[str, Any] | None = None


def _get_log_model(request: Request) -> tuple[LoadedModel, LogModel]:
    loaded_model: LoadedModel = request.app.state.file.loaded_model
    if not isinstance(loaded_model.model, LogModel):
        raise HTTPException(409, "Streams need a model of a log, from 'inlier fit LOG --time COL'.")
    return loaded_model, loaded_model.model


def _resolve_machine(model: LogModel, name: str) -> str | None:
    """Return the machine that the stream `name` belongs to, or None if the model has no machines."""
    if not 0 < len(name) <= MAX_TEXT_LENGTH:
        raise HTTPException(
            422, f"A stream's name has 1 to {MAX_TEXT_LENGTH:,} characters; got {len(name):,}."
        )
    if None in model.monitors:
        return None
    machine = name if name in model.monitors else model.machine_names_by_key.get(normalize_machine_name(name))
    if machine is None:
        raise HTTPException(404, "The model has no monitor for a machine of that name.")
    return machine


def _load_stream(connection: sqlite3.Connection, name: str, monitor: Monitor) -> _LoadedStream:
    """Resume the saved stream `name`. Start a new one if there is none, or `monitor` cannot resume it."""
    saved = connection.execute("SELECT state, summary FROM streams WHERE name = ?", [name]).fetchone()
    if saved is None:
        if connection.execute("SELECT count(*) FROM streams").fetchone()[0] >= MAX_STREAM_COUNT:
            raise HTTPException(
                409, f"There are {MAX_STREAM_COUNT:,} streams, the most allowed. Delete some."
            )
        return _LoadedStream(monitor.stream(), is_new=True)
    state, summary_json = saved
    summary = from_json(summary_json)
    with suppress(ValueError, TypeError):
        fields = from_json(state) if state.startswith(b"{") else decode_array_record(state)
        # Python's `json` keeps NaN, which marks a missing value.
        pivot_state = json.loads(fields[_PIVOT_FIELD].tobytes()) if _PIVOT_FIELD in fields else None
        return _LoadedStream(monitor.stream(fields), False, summary.get("last_row_at"), None, pivot_state)
    LOGGER.warning(
        "A stream restarts, because its saved state is damaged or has other columns than the model."
    )
    closed_alarm = summary["alarm"] and summary["alarm"] | {"is_open": False}
    return _LoadedStream(monitor.stream(), is_new=True, closed_alarm=closed_alarm)


def _encode_state(stream: Stream, pivoter: Pivoter | None) -> bytes:
    """Serialize a stream, with the records of its open time step."""
    fields = stream.state()
    for pivot_state in pivoter.export_states().values() if pivoter else ():
        fields[_PIVOT_FIELD] = np.frombuffer(json.dumps(pivot_state).encode(), np.uint8)
    return encode_array_record(fields)


def _summarize_stream(name: str, stream: Stream) -> StreamSummary:
    alarm = stream.alarm and {
        key: format_timestamp(value) if isinstance(value, np.datetime64) else value
        for key, value in vars(stream.alarm).items()
    }
    return {"stream": name, "rows": stream.rows, "alarm": alarm}


def _decode_summary(content: bytes) -> StreamSummary:
    """Decode a saved summary, and compute its age. That is None if an earlier release saved it."""
    summary: StreamSummary = from_json(content)
    last_row_at = summary.pop("last_row_at", None)
    return summary | {"age_seconds": last_row_at and round(max(time.time() - last_row_at, 0), 3)}


def read_stream_summaries(state_file: StateFile) -> list[StreamSummary]:
    """Return each stream's name, row count, open alarm and age, in the order of the names."""
    with state_file.begin_transaction() as connection:
        rows = connection.execute("SELECT summary FROM streams ORDER BY name").fetchall()
    return [_decode_summary(content) for (content,) in rows]


@streams_router.post("/{name:path}", name="push", openapi_extra=ROWS_REQUEST_BODY)
async def push_rows(request: Request, name: str, idempotency_key: IdempotencyKey = None) -> Response:
    """Score a machine's next rows, in the order given. An invalid row leaves the stream unchanged."""
    loaded_model, model = _get_log_model(request)
    check_idempotency_key(idempotency_key)
    machine = _resolve_machine(model, name)
    name = machine or name
    raw_rows, explain = await read_body(request)

    def extend_stream() -> Response:
        rows = loaded_model.row_parser.validate_rows(raw_rows, subject=machine)
        if group_column := model.columns.find_by_role("group"):
            for row in rows:
                row.pop(group_column, None)  # a stream is one run
        table = loaded_model.row_parser.build_table(rows)
        pivoter = Pivoter(model.scoring_layout) if model.scoring_layout else None
        scorer = LogScorer(model, explain, sort_by_time=False)
        fingerprint = compute_fingerprint(idempotency_key, raw_rows) if idempotency_key else b""
        with request.app.state.state_file.begin_transaction() as connection:
            query = "SELECT fingerprint, response FROM last_pushes WHERE name = ? AND key = ?"
            if last_push := connection.execute(query, [name, idempotency_key]).fetchone():
                last_fingerprint, last_body = last_push
                check_fingerprint(fingerprint, last_fingerprint)
                return Response(last_body, headers=REPLAY_HEADERS, media_type="application/json")
            stream, is_new, last_row_at, closed_alarm, pivot_state = _load_stream(
                connection, name, model.monitors[machine]
            )
            key = RunKey(machine, None)
            scorer.streams[key] = stream
            if pivoter and pivot_state:
                pivoter.restore_state(key, pivot_state)
            previous_late_rows = stream.late_rows
            previous_rows = stream.rows
            verdicts = to_json_rows(scorer(pivoter.push_table(table) if pivoter else table))
            has_new_rows = stream.rows > previous_rows or stream.late_rows == previous_late_rows
            if bool(pivoter.active_machines) if pivoter else has_new_rows:  # not only resent rows
                last_row_at = time.time()
            summary = _summarize_stream(name, stream)
            response = create_json_response(
                {"model": loaded_model.id, **summary, "is_new": is_new}
                | ({"closed_alarm": closed_alarm} if closed_alarm else {})
                | {"verdicts": verdicts}
            )
            connection.execute(
                "REPLACE INTO streams VALUES (?, ?, ?)",
                [name, _encode_state(stream, pivoter), to_json(summary | {"last_row_at": last_row_at})],
            )
            if idempotency_key:
                connection.execute(
                    "REPLACE INTO last_pushes VALUES (?, ?, ?, ?)",
                    [name, idempotency_key, fingerprint, response.body],
                )
        request.app.state.metrics.record_verdicts(loaded_model, rows, verdicts)
        return response

    return await run_in_threadpool(extend_stream)


@streams_router.get("")
def list_streams(request: Request) -> Response:
    """List every stream, with its age, and its open alarm as of its last row."""
    loaded_model, _ = _get_log_model(request)
    summaries = read_stream_summaries(request.app.state.state_file)
    return create_json_response({"model": loaded_model.id, "streams": summaries})


@streams_router.get("/{name:path}")
def read_stream(request: Request, name: str) -> Response:
    """Describe one stream: its age, and its open alarm as of its last row."""
    return _query_stream(request, name, "SELECT summary FROM streams WHERE name = ?")


@streams_router.delete("/{name:path}")
def end_stream(request: Request, name: str) -> Response:
    """Delete a stream. Its next row starts a new one."""
    return _query_stream(request, name, "DELETE FROM streams WHERE name = ? RETURNING summary")


def _query_stream(request: Request, name: str, query: str) -> Response:
    """Run `query`, which takes a stream's name, and respond with the summary that it returns."""
    loaded_model, model = _get_log_model(request)
    with suppress(HTTPException):  # a stream outlives the removal of its machine from the model
        name = _resolve_machine(model, name) or name
    with request.app.state.state_file.begin_transaction() as connection:
        rows = connection.execute(query, [name]).fetchall()
    if not rows:
        raise HTTPException(404, "There is no stream of that name.")
    ((content,),) = rows
    return create_json_response({"model": loaded_model.id, **_decode_summary(content)})
