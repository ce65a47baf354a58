"""The routes that read and change a store's subjects, and the handling of idempotency keys."""

import hmac
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from fastapi import APIRouter, Header, HTTPException, Request, Response
from pydantic_core import from_json, to_json
from starlette.concurrency import run_in_threadpool

from inlier._data.text import normalize_whitespace
from inlier.service.access import create_unauthorized_error
from inlier.service.bodies import MAX_TEXT_LENGTH, JsonRow, create_json_response, read_body
from inlier.service.claims import reset_rejection_count
from inlier.service.loaded_model import LOGGER, LoadedModel
from inlier.service.openapi import ROWS_REQUEST_BODY
from inlier.subjects.database import StoreReplacedError
from inlier.subjects.records import assess_enrollment
from inlier.tables.fitting import update_table
from inlier.tables.subject_model import SubjectsModel

MIN_KEY_LENGTH = 16
MAX_KEY_LENGTH = 255
FINGERPRINT_BYTES = 32
REPLAY_HEADERS = {"Idempotent-Replayed": "true"}

type IdempotencyKey = Annotated[
    str | None, Header(description="A new UUID for each change. A retry with the same key is applied once.")
]

subjects_router = APIRouter(prefix="/subjects", tags=["subjects"])


def check_idempotency_key(key: str | None) -> None:
    if key is not None and not MIN_KEY_LENGTH <= len(key) <= MAX_KEY_LENGTH:
        raise HTTPException(
            400,
            f"Idempotency-Key has {len(key)} characters; expected {MIN_KEY_LENGTH} to {MAX_KEY_LENGTH}, "
            "such as a random UUID.",
        )


def compute_fingerprint(key: str, payload: Any) -> bytes:
    """Digest the parsed request, so that whitespace and the order of a row's columns do not matter."""
    return hmac.digest(key.encode(), json.dumps(payload, sort_keys=True).encode(), "sha256")


def check_fingerprint(actual: bytes, expected: bytes) -> None:
    if actual != expected:
        raise HTTPException(
            422, "Idempotency-Key was already used with a different body. Nothing was changed."
        )


def _get_store_model(request: Request) -> tuple[LoadedModel, SubjectsModel]:
    if not request.scope["has_token"]:
        raise create_unauthorized_error("Reading or changing a subject")
    loaded_model: LoadedModel = request.app.state.file.loaded_model
    if loaded_model.subjects_model is None or not loaded_model.is_store:
        raise HTTPException(
            409, "This model is not a subject store. 'inlier update MODEL -o STORE.db' makes one."
        )
    return loaded_model, loaded_model.subjects_model


def _describe_enrollment(model: SubjectsModel, subject: str) -> dict[str, Any]:
    if (record := model.get_record(subject)) is None:
        raise HTTPException(404, "That subject is not enrolled.")
    return {"subject": subject, **vars(assess_enrollment(record, bool(model.recipe.accept_rate)))}


def _commit_change(
    request: Request,
    subject: str,
    key: str | None,
    rows: list[JsonRow],
    apply_change: Callable[[], tuple[int, JsonRow]],
) -> Response:
    """Run `apply_change`, which returns a status and a result, in one transaction and at most once per `key`.

    The response is a success exactly if the transaction is committed.
    """
    loaded_model, model = _get_store_model(request)
    check_idempotency_key(key)
    is_removal = request.method == "DELETE"
    # With the method and subject in the key, a reused key can never suppress another subject's change.
    scoped_key = None if key is None else json.dumps([key, request.method, subject])
    fingerprint = b"" if key is None else compute_fingerprint(key, rows)
    model_id = loaded_model.id
    try:
        with model.estimator.transaction() as transaction:
            if scoped_key and (record := transaction.find_request(scoped_key)):
                result: JsonRow = {"removed" if is_removal else "subject": subject}
                if record.details:  # erased by any later removal or replacement
                    check_fingerprint(fingerprint, record.details[:FINGERPRINT_BYTES])
                    result = from_json(record.details[FINGERPRINT_BYTES:])
                return create_json_response({"model": model_id, **result}, record.status, REPLAY_HEADERS)
            status, result = apply_change()
            if not is_removal:
                result["relearned"] = transaction.has_relearned
            if scoped_key:
                details = b"" if is_removal else fingerprint + to_json(result, inf_nan_mode="null")
                transaction.record_request(scoped_key, status, details)
    except StoreReplacedError:
        raise
    except OSError as error:
        LOGGER.error("A change to the store was rolled back: %s", error)
        detail = "The store cannot be written. Nothing was changed."
        raise HTTPException(503, detail, {"Retry-After": "1"}) from None
    if request.method in ("PUT", "DELETE"):
        result["erased"] = not model.estimator.is_erasure_pending
    with _log_post_commit_error("Reading the store's new id"):
        model_id = loaded_model.id
    if request.app.state.is_throttled and request.method != "PATCH":
        with _log_post_commit_error("Resetting the subject's rejection count"):
            reset_rejection_count(request.app.state.state_file, subject)
    if result.get("relearned"):
        LOGGER.info("The statistics that the subjects share were refitted.")
    return create_json_response({"model": model_id, **result}, status)


@contextmanager
def _log_post_commit_error(action: str) -> Iterator[None]:
    """Log an I/O error instead of raising it, since an error status would deny a committed change."""
    try:
        yield
    except OSError as error:
        LOGGER.error("%s failed after a committed change: %s", action, error)


async def _enroll_rows(
    request: Request, subject: str, key: str | None, *, is_enrolled: bool | None, replaces: bool
) -> Response:
    """Enrol the body's rows. `is_enrolled` is the required prior state of `subject`, or None for either."""
    loaded_model, model = _get_store_model(request)
    subject = normalize_whitespace(subject)
    rows, _ = await read_body(request)
    if not rows or not 0 < len(subject) <= MAX_TEXT_LENGTH:
        raise HTTPException(
            422,
            f"Expected at least 1 row and a subject of 1 to {MAX_TEXT_LENGTH:,} characters; got {len(rows)} "
            f"rows and {len(subject):,} characters.",
        )
    table = await run_in_threadpool(
        lambda: loaded_model.row_parser.build_table(
            loaded_model.row_parser.validate_rows(rows, subject=subject)
        )
    )

    def update_subject() -> tuple[int, JsonRow]:
        was_enrolled = model.get_record(subject) is not None
        if is_enrolled and not was_enrolled:
            raise HTTPException(404, "That subject is not enrolled. POST enrolls it.")
        if is_enrolled is False and was_enrolled:
            raise HTTPException(
                409, "That subject is enrolled already. PATCH adds rows, and PUT replaces them."
            )
        update_table(model, table, replace_subjects=replaces)
        return 200 if was_enrolled else 201, _describe_enrollment(model, subject)

    return await run_in_threadpool(_commit_change, request, subject, key, rows, update_subject)


@subjects_router.get("/{subject:path}")
def read_subject(request: Request, subject: str) -> Response:
    """Return a subject's row count and estimated error rates."""
    loaded_model, model = _get_store_model(request)
    return create_json_response(
        {"model": loaded_model.id, **_describe_enrollment(model, normalize_whitespace(subject))}
    )


@subjects_router.post("/{subject:path}", name="enrol", openapi_extra=ROWS_REQUEST_BODY, status_code=201)
async def enroll_subject(request: Request, subject: str, idempotency_key: IdempotencyKey = None) -> Response:
    """Enrol a new subject. An enrolled name gives 409."""
    return await _enroll_rows(request, subject, idempotency_key, is_enrolled=False, replaces=False)


@subjects_router.patch("/{subject:path}", openapi_extra=ROWS_REQUEST_BODY)
async def add_rows(request: Request, subject: str, idempotency_key: IdempotencyKey = None) -> Response:
    """Add confirmed rows to an enrolled subject."""
    return await _enroll_rows(request, subject, idempotency_key, is_enrolled=True, replaces=False)


@subjects_router.put("/{subject:path}", openapi_extra=ROWS_REQUEST_BODY)
async def replace_rows(request: Request, subject: str, idempotency_key: IdempotencyKey = None) -> Response:
    """Enrol a subject from these rows only, whether or not it was enrolled."""
    return await _enroll_rows(request, subject, idempotency_key, is_enrolled=None, replaces=True)


@subjects_router.delete("/{subject:path}", name="remove")
def delete_subject(request: Request, subject: str, idempotency_key: IdempotencyKey = None) -> Response:
    """Remove a subject, and erase its rows from the file."""
    _, model = _get_store_model(request)
    subject = normalize_whitespace(subject)

    def remove_subject() -> tuple[int, JsonRow]:
        _describe_enrollment(model, subject)
        model.remove_subjects(subject)
        return 200, {"removed": subject}

    return _commit_change(request, subject, idempotency_key, [], remove_subject)
