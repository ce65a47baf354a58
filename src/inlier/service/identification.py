"""The route that searches all subjects. It shares the rejection counts of the claim throttle."""

from fastapi import APIRouter, HTTPException, Request, Response
from starlette.concurrency import run_in_threadpool

from inlier.service.access import create_unauthorized_error
from inlier.service.bodies import JsonRow, RequestRowParser, create_json_response, read_body, to_json_rows
from inlier.service.claims import SUBJECT_INDEX, throttle_verdicts
from inlier.service.openapi import IDENTIFICATION_REQUEST_BODY, VERDICTS_RESPONSES
from inlier.tables.subject_model import IdentificationModel

identification_router = APIRouter(tags=["subjects"])


@identification_router.post(
    "/identify", name="identify", openapi_extra=IDENTIFICATION_REQUEST_BODY, responses=VERDICTS_RESPONSES
)
async def identify_rows(request: Request) -> Response:
    """Find each row's subject, or null, as `inlier predict --identify` does. Requires the token."""
    if not request.scope["has_token"]:
        raise create_unauthorized_error("Identifying a subject")
    state = request.app.state
    loaded_model = state.file.loaded_model
    if loaded_model.subjects_model is None:
        raise HTTPException(409, "This model has no subjects. 'inlier fit DATA --by COL' makes one.")
    rows, explain = await read_body(request)
    model = loaded_model.subjects_model.build_identification_model()
    verdicts = await run_in_threadpool(_compute_verdicts, model, rows)
    # A row counts as a claim of its best candidate, accepted or not, so a delay does not reveal a match.
    candidates = [next(reversed(verdict.values())) or "" for verdict in verdicts]
    if not explain:
        verdicts = [dict(list(verdict.items())[: SUBJECT_INDEX + 1]) for verdict in verdicts]
    if state.is_throttled:
        verdicts = throttle_verdicts(state.state_file, candidates, verdicts, None)
    return create_json_response({"model": loaded_model.id, "verdicts": verdicts})


def _compute_verdicts(model: IdentificationModel, rows: list[JsonRow]) -> list[JsonRow]:
    """Return explained verdicts, whose last field is the candidate."""
    parser = RequestRowParser(model.columns)
    return to_json_rows(model.create_scorer(explain=True)(parser.build_table(parser.validate_rows(rows))))
