"""`POST /predict` for a model whose samples are files: the request body is one file."""

import copy
from typing import Any

from fastapi import HTTPException, Request
from starlette.concurrency import run_in_threadpool

from inlier.persistence.sample_models import compute_frame_verdicts, compute_sample_verdicts
from inlier.service.bodies import JsonRow, receive_body, to_json_rows
from inlier.service.loaded_model import LoadedSampleModel

UPLOAD_MEDIA_TYPE = "application/octet-stream"
UPLOAD_PARAMETER_TYPES = {"frames": "boolean", "sample_rate": "number"}


async def score_upload(request: Request, loaded_model: LoadedSampleModel) -> list[JsonRow]:
    """Return the uploaded file's verdict or, with `?frames=true`, the verdict of each frame."""
    # A browser can send a cross-origin form or plain text without a preflight, but not these types.
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type != UPLOAD_MEDIA_TYPE and not media_type.startswith(loaded_model.kind.media_type_prefix):
        raise HTTPException(
            415, f"Send one {loaded_model.kind.noun} as the body, with 'Content-Type: {UPLOAD_MEDIA_TYPE}'."
        )
    kind = loaded_model.kind
    for name in UPLOAD_PARAMETER_TYPES:
        if name in request.query_params and name not in kind.options:
            raise HTTPException(422, f"The query parameter {name} does not apply to {kind.noun}s.")
    detector = loaded_model.model
    if (sample_rate := request.query_params.get("sample_rate")) is not None:
        detector = copy.copy(detector).set_params(sample_rate=_parse_sample_rate(sample_rate))
    has_frames = request.query_params.get("frames") in ("true", "1")
    content = bytes(await receive_body(request))

    def compute_verdicts() -> list[JsonRow]:
        sample: Any = kind.decode_upload(content)
        if has_frames:
            return to_json_rows(compute_frame_verdicts(detector, sample))
        return to_json_rows(compute_sample_verdicts(kind, detector, [sample]))

    return await run_in_threadpool(compute_verdicts)


def _parse_sample_rate(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise HTTPException(422, f"sample_rate must be a number of Hz; got {text[:20]!r}.") from None
