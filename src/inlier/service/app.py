"""The ASGI application: the common routes, the middleware, and the model file watcher."""

import asyncio
import os
import threading
import time
import traceback
import weakref
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from fastapi import APIRouter, FastAPI, HTTPException, Request, Response
from fastapi.routing import iter_route_contexts
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import State
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from inlier._schema.archive import ModelFileError
from inlier.persistence.sample_models import summarize_sample_model
from inlier.service import bodies, streams
from inlier.service.access import AccessPolicy
from inlier.service.bodies import create_json_response, read_body
from inlier.service.claims import verify_claims
from inlier.service.enrollment import subjects_router
from inlier.service.identification import identification_router
from inlier.service.loaded_model import LOGGER, BatchingScorer, LoadedModel, LoadedSampleModel, ModelReloader
from inlier.service.metrics import ServiceMetrics, get_multiprocess_directory
from inlier.service.openapi import ROWS_REQUEST_BODY, VERDICTS_RESPONSES, build_openapi_schema
from inlier.service.state_file import StateFile, StateFileError
from inlier.service.uploads import score_upload
from inlier.subjects.database import StoreReplacedError
from inlier.tables.fitting import summarise

_POLL_INTERVAL_SECONDS = 0.25
_POLLS_PER_GAUGE_REFRESH = 20
_ROUTES = {"predict", "identify", "health", "model", "metrics", "subjects", "streams"}

router = APIRouter()


@router.post("/predict", openapi_extra=ROWS_REQUEST_BODY, responses=VERDICTS_RESPONSES)
async def predict(request: Request) -> Response:
    """Score rows, as `inlier predict` does."""
    state = request.app.state
    if isinstance(sample_model := state.file.loaded_model, LoadedSampleModel):
        verdicts = await score_upload(request, sample_model)
        state.metrics.record_upload_verdicts(sample_model, verdicts)
        return create_json_response({"model": sample_model.id, "verdicts": verdicts})
    raw_rows, explain = await read_body(request)
    loaded_model: LoadedModel | LoadedSampleModel = state.file.loaded_model
    if isinstance(loaded_model, LoadedSampleModel):
        raise HTTPException(409, "The model was replaced during the request by one that takes files.")
    rows = loaded_model.row_parser.validate_rows(raw_rows)
    if loaded_model.subjects_model is None:
        verdicts = await state.scorer.score_rows(loaded_model, rows, explain)
    else:
        has_token = request.scope["has_token"]
        throttle_state = state.state_file if state.is_throttled else None
        verdicts = await verify_claims(loaded_model, state.scorer, throttle_state, rows, explain, has_token)
    state.metrics.record_verdicts(loaded_model, rows, verdicts)
    return create_json_response({"model": loaded_model.id, "verdicts": verdicts})


@router.get("/health", name="health")
async def get_health(request: Request) -> Response:
    """200 once the model is loaded and compiled; 503 while a required state file cannot be written."""
    state = request.app.state
    model_id = state.file.loaded_model.id
    if _requires_state_file(state):
        try:
            await run_in_threadpool(state.state_file.check_writable)
        except StateFileError as error:
            LOGGER.error("%s", error)
            detail = "The state file cannot be written, so claims and pushes are refused."
            return create_json_response({"status": "unavailable", "model": model_id, "detail": detail}, 503)
    return create_json_response({"status": "ready", "model": model_id})


def _requires_state_file(state: State) -> bool:
    loaded_model: LoadedModel = state.file.loaded_model
    return loaded_model.is_monitor or (loaded_model.subjects_model is not None and state.is_throttled)


@router.get("/model", name="model")
def describe_model(request: Request) -> Response:
    """Describe the model as `inlier info --json` does. A subject model needs the token for its details."""
    loaded_model: LoadedModel | LoadedSampleModel = request.app.state.file.loaded_model
    if isinstance(loaded_model, LoadedSampleModel):
        return create_json_response(summarize_sample_model(loaded_model.kind, loaded_model.model))
    if loaded_model.subjects_model is not None and not request.scope["has_token"]:
        return create_json_response(
            {"id": loaded_model.id, "kind": "detector", "columns": loaded_model.model.columns.roles}
        )
    return create_json_response(summarise(loaded_model.model) | vars(loaded_model.identity))


@router.get("/metrics", name="metrics")
def get_metrics(request: Request) -> Response:
    """Report request counts, latencies, reject rates, shifted columns, and each stream's alarm and age."""
    state = request.app.state
    state.metrics.refresh_gauges(loaded_model := state.file.loaded_model)
    # Shifted columns would tell an impostor which values to correct.
    with_shifts = loaded_model.subjects_model is None or request.scope["has_token"]
    summaries = None
    if loaded_model.is_monitor:
        with suppress(StateFileError):  # /health reports it, and the other metrics must stay available
            summaries = streams.read_stream_summaries(state.state_file)
    return Response(state.metrics.render_exposition(with_shifts, summaries), media_type=CONTENT_TYPE_LATEST)


class _RequestMiddleware:
    """Authenticates and times each request, and converts errors to responses without logging their text."""

    def __init__(self, app: ASGIApp, access: AccessPolicy, metrics: ServiceMetrics) -> None:
        self._app = app
        self._access = access
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start = time.perf_counter()
        route_path = _get_route_path(scope)
        route = route_path.removeprefix("/").partition("/")[0]
        scope["app"].state.watcher.start()  # a mounted application receives no lifespan events

        async def send_and_record(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.record_request(
                    route if route in _ROUTES else "other", message["status"], time.perf_counter() - start
                )
            await send(message)

        try:
            scope["has_token"] = self._access.authenticate_request(scope, route_path)
            with ExitStack() as scope["exit_stack"]:
                if (
                    route_path == "/predict" and scope["method"] == "POST"
                ):  # the router adds 1/6 to the latency
                    return await (await predict(Request(scope, receive)))(scope, receive, send_and_record)
                return await self._app(scope, receive, send_and_record)
        except ClientDisconnect:
            return None
        except Exception as error:
            return await _create_error_response(error)(scope, receive, send_and_record)


def _get_route_path(scope: Scope) -> str:
    """Return the request path relative to `root_path`, which a proxy may already have removed."""
    path: str = scope["path"]
    root_path = scope.get("root_path", "")
    return path.removeprefix(root_path) if path.startswith(f"{root_path}/") else path


async def _handle_method_not_allowed(request: Request, _: Exception) -> Response:
    """List the methods of every route that matches the path; the router lists only the first route's."""
    route_path = _get_route_path(request.scope)
    methods = {
        method
        for route in iter_route_contexts(request.app.routes)
        if route.path_regex.match(route_path)
        for method in route.methods or ()
    }
    if "GET" in methods:
        methods.add("HEAD")
    return create_json_response({"detail": "Method Not Allowed"}, 405, {"Allow": ", ".join(sorted(methods))})


def _create_error_response(error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return create_json_response({"detail": error.detail}, error.status_code, error.headers)
    if isinstance(error, ValueError) and not isinstance(error, ModelFileError):
        return create_json_response({"detail": str(error)}, 422)
    if isinstance(error, StoreReplacedError):
        detail = "The store's file has been replaced or deleted. Nothing was changed."
        return create_json_response({"detail": detail}, 503, {"Retry-After": "1"})
    if isinstance(error, StateFileError):
        LOGGER.error("%s", error)
        detail = "The state file cannot be written. Nothing was changed, and no verdict is given."
        return create_json_response({"detail": detail}, 503, {"Retry-After": "1"})
    _log_failure(error)
    return create_json_response({"detail": "Internal error. The service's log has the traceback."}, 500)


def _log_failure(error: Exception) -> None:
    # The message may quote a row, so only the exception type and the traceback are logged.
    LOGGER.error("%s\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))


class _ModelWatcher:
    """Polls the model file in one thread per process, since a thread does not survive a fork."""

    def __init__(self, app: FastAPI) -> None:
        self._app = weakref.ref(app)  # the thread ends with an application that had no lifespan
        self._pid: int | None = None
        self._stopped = threading.Event()

    def start(self) -> None:
        """Start the thread, unless it is running in this process."""
        if self._pid != os.getpid():
            self._pid = os.getpid()
            self._stopped = threading.Event()
            threading.Thread(target=self._run_poll_loop, args=[self._stopped], daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        self._pid = None

    def _run_poll_loop(self, stopped: threading.Event) -> None:
        poll_count = 0
        while not stopped.wait(_POLL_INTERVAL_SECONDS) and (app := self._app()) is not None:
            try:
                _poll_model_file(app.state, refreshes_gauges=poll_count % _POLLS_PER_GAUGE_REFRESH == 0)
            except Exception as error:  # polling must continue
                _log_failure(error)
            poll_count += 1
            del app


def _poll_model_file(state: State, *, refreshes_gauges: bool) -> None:
    if outcome := state.file.reload_if_changed():
        state.metrics.reload_counter.labels(outcome).inc()
    # A scrape reaches one worker, so the others refresh their own gauges.
    if (outcome or refreshes_gauges) and get_multiprocess_directory() is not None:
        state.metrics.refresh_gauges(state.file.loaded_model)


@asynccontextmanager
async def _manage_lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.watcher.start()
    yield
    app.state.watcher.stop()
    app.state.state_file.close()


def build_app(
    path: str,
    token: str | None,
    is_public: bool,
    state: str | os.PathLike[str] | None,
    throttle: bool,
    encoder: str | None,
    device: str | None,
) -> FastAPI:
    access = AccessPolicy(token, is_public)
    # FastAPI's documentation pages load third-party scripts, and its traces would name subjects.
    telemetry: Any = dict.fromkeys(("auto_configure", "tracing", "metrics", "logs"), False)
    app = FastAPI(docs=None, lifespan=_manage_lifespan, telemetry=telemetry)
    app.state.file = ModelReloader(str(Path(path).absolute()), encoder, device)
    app.state.state_file = StateFile(state or f"{path}.state")
    app.state.is_throttled = throttle
    app.state.scorer = BatchingScorer()
    app.state.metrics = ServiceMetrics()
    app.state.watcher = _ModelWatcher(app)
    app.state.large_body_permits = asyncio.Semaphore(bodies.MAX_CONCURRENT_LARGE_BODIES)
    if _requires_state_file(app.state):
        app.state.state_file.check_writable()  # report an unwritable directory at startup
        app.state.state_file.close()  # an SQLite connection must not cross a fork
    for routes in (router, identification_router, subjects_router, streams.streams_router):
        app.include_router(routes)
    app.add_middleware(_RequestMiddleware, access, app.state.metrics)
    app.add_exception_handler(405, _handle_method_not_allowed)

    def get_openapi_schema() -> dict[str, Any]:
        return build_openapi_schema(app, app.state.file.loaded_model)

    app.openapi = get_openapi_schema  # type: ignore[method-assign]
    return app
