"""The served model, its reloading, and the batching of concurrent requests."""

import asyncio
import logging
import os
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, Self

from starlette.concurrency import run_in_threadpool

from inlier._features.encoders import with_estimator_encoder
from inlier.persistence import Identity, identity, load
from inlier.persistence.sample_models import SampleKind, find_model_kind
from inlier.persistence.table_models import load_table_model
from inlier.service.bodies import JsonRow, RequestRowParser, to_json_rows
from inlier.subjects import SubjectStore
from inlier.tables.column_roles import TEXT_ROLE
from inlier.tables.model import TableModel
from inlier.tables.prediction import warm_up_model
from inlier.tables.subject_model import SubjectsModel
from inlier.tables.text_models import with_model_encoder

# Enough to detect a shifted column, and to estimate the reject rate to about one percentage point.
_RECENT_ROW_COUNT = 500
# Up to this many rows, dispatching to a thread would cost as much as scoring in the event loop.
_MAX_INLINE_ROWS = 16

# On Windows, st_ctime_ns is the creation time, which a write in place does not change.
_get_file_version = attrgetter("st_ctime_ns", "st_mtime_ns", "st_size")

LOGGER = logging.getLogger("inlier.service")


class _CachedIdentity(NamedTuple):
    change_count: int
    identity: Identity


@dataclass
class LoadedModel:
    """One loaded model. A request uses the same instance throughout, even across a reload."""

    model: TableModel
    row_parser: RequestRowParser
    initial_identity: Identity
    generation: int | None  # a store's `generation` at load time
    _identity_cache: _CachedIdentity
    recent_rows: deque[JsonRow] = field(default_factory=lambda: deque(maxlen=_RECENT_ROW_COUNT))
    recent_predictions: deque[str] = field(default_factory=lambda: deque(maxlen=_RECENT_ROW_COUNT))

    @classmethod
    def from_path(cls, path: str, encoder: str | None = None, device: str | None = None) -> Self:
        model = with_model_encoder(load_table_model(path), encoder, device)
        store = model.estimator if isinstance(model.estimator, SubjectStore) else None
        generation = None if store is None else store.generation
        warm_up_model(model)
        change_count = 0 if store is None else store.changes_
        initial_identity = identity(model)
        cache = _CachedIdentity(change_count, initial_identity)
        return cls(model, RequestRowParser(model.input_columns), initial_identity, generation, cache)

    @property
    def subjects_model(self) -> SubjectsModel | None:
        return self.model if isinstance(self.model, SubjectsModel) else None

    @property
    def is_store(self) -> bool:
        return self.subjects_model is not None and self.subjects_model.is_store

    @property
    def is_monitor(self) -> bool:
        return self.model.task == "monitor"

    @property
    def expected_reject_rate(self) -> float | None:
        """The expected false-positive rate, or None if the model has no single one."""
        if self.subjects_model is not None:
            return self.subjects_model.get_requested_reject_rate()
        estimator = self.model.estimator
        return getattr(estimator, "reject_rate_", None) or getattr(estimator, "false_alarm_rate_", None)

    @property
    def identity(self) -> Identity:
        """The model's identity. A store's reflects the changes made by any process."""
        if not self.is_store:
            return self.initial_identity
        cache = self._identity_cache
        change_count = self.model.estimator.changes_
        if cache.change_count != change_count:
            cache = self._identity_cache = _CachedIdentity(change_count, identity(self.model))
        return cache.identity

    @property
    def id(self) -> str:
        return self.identity.id


@dataclass
class LoadedSampleModel:
    """A loaded detector whose samples are uploaded files."""

    model: Any
    kind: SampleKind
    initial_identity: Identity
    recent_predictions: deque[str] = field(default_factory=lambda: deque(maxlen=_RECENT_ROW_COUNT))

    subjects_model = None
    generation = None
    is_store = False
    is_monitor = False

    @property
    def expected_reject_rate(self) -> float:
        return float(self.model.reject_rate_)

    @property
    def id(self) -> str:
        return self.initial_identity.id


def _load_served_model(path: str, encoder: str | None, device: str | None) -> LoadedModel | LoadedSampleModel:
    if (kind := find_model_kind(path)) is None:
        return LoadedModel.from_path(path, encoder, device)
    detector = with_estimator_encoder(load(path), encoder, device)
    kind.warm_up(detector)
    return LoadedSampleModel(detector, kind, identity(detector))


class ModelReloader:
    """Keeps in `loaded_model` the latest valid model from `path`."""

    def __init__(self, path: str, encoder: str | None = None, device: str | None = None) -> None:
        self.path = path
        self._load_model = partial(_load_served_model, path, encoder, device)
        self._file_stat = Path(path).stat()
        self.loaded_model = self._load_model()

    def reload_if_changed(self) -> str | None:
        """Reload a changed file. Return "loaded" or "refused", or None if it is unchanged."""
        try:
            if not self._has_changed():
                return None
            self.loaded_model = self._load_model()
        except Exception as error:  # after any failure, the current model must stay in service
            error_type = type(error).__name__
            LOGGER.error(
                "%s was refused (%s); model %s stays.",
                self.path,
                error_type,
                self.loaded_model.initial_identity.id,
            )
            return "refused"
        LOGGER.info("Now serving model %s.", self.loaded_model.initial_identity.id)
        return "loaded"

    def _has_changed(self) -> bool:
        previous_stat = self._file_stat
        with suppress(OSError):  # the path may be absent during a rename
            self._file_stat = Path(self.path).stat()
        store = self.loaded_model.model.estimator if self.loaded_model.is_store else None
        is_same_file = os.path.samestat(self._file_stat, previous_stat)
        if store is not None and store.detach_if_replaced():
            store = None
        if is_same_file and _get_file_version(self._file_stat) == _get_file_version(previous_stat):
            return False
        if store is None or not is_same_file:
            return True
        with store.begin_read():  # a store's changes are visible without a reload, unless it was refitted
            return bool(store.generation != self.loaded_model.generation)


@dataclass(frozen=True)
class _PendingRequest:
    rows: list[JsonRow]
    future: asyncio.Future[list[JsonRow]]


def compute_verdicts(
    loaded_model: LoadedModel, rows: list[JsonRow], explain: bool, row_numbers: list[int] | None = None
) -> list[JsonRow]:
    return to_json_rows(
        loaded_model.model.create_scorer(explain=explain)(
            loaded_model.row_parser.build_table(rows, row_numbers)
        )
    )


class BatchingScorer:
    """Scores the requests that the event loop has already read in one batch, without waiting for more."""

    def __init__(self) -> None:
        self._pending_requests: defaultdict[tuple[object, ...], list[_PendingRequest]] = defaultdict(list)

    async def score_rows(
        self, loaded_model: LoadedModel, rows: list[JsonRow], explain: bool
    ) -> list[JsonRow]:
        # A long text, or any text with an encoder, would block the event loop.
        has_text = loaded_model.model.columns.find_by_role(TEXT_ROLE) is not None
        if explain or has_text or len(rows) > _MAX_INLINE_ROWS:
            return await run_in_threadpool(compute_verdicts, loaded_model, rows, explain)
        is_order_dependent = loaded_model.model.task in ("monitor", "series")
        if is_order_dependent or not loaded_model.row_parser.can_batch_rows(rows):
            return compute_verdicts(loaded_model, rows, explain)
        loop = asyncio.get_running_loop()
        # An id column changes the verdicts' first field, so only requests with equal columns are batched.
        key = id(loaded_model), loop, frozenset().union(*rows)
        if key not in self._pending_requests:
            loop.call_soon(self._score_pending_requests, loaded_model, key)
        self._pending_requests[key].append(request := _PendingRequest(rows, loop.create_future()))
        return await request.future

    def _score_pending_requests(self, loaded_model: LoadedModel, key: tuple[object, ...]) -> None:
        _score_batch(
            loaded_model,
            [request for request in self._pending_requests.pop(key) if not request.future.done()],
        )


def _score_batch(loaded_model: LoadedModel, requests: list[_PendingRequest]) -> None:
    """Score `requests` in one call, and resolve their futures."""
    rows = [row for request in requests for row in request.rows]
    try:
        verdicts = compute_verdicts(
            loaded_model,
            rows,
            False,
            [index + 1 for request in requests for index in range(len(request.rows))],
        )
    except Exception as error:
        for request in requests:
            if len(requests) == 1:
                request.future.set_exception(error)
            else:  # an invalid row must fail only its own request
                _score_batch(loaded_model, [request])
        return
    offset = 0
    for request in requests:
        request.future.set_result(verdicts[offset : (offset := offset + len(request.rows))])
