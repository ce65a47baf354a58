"""The OpenAPI schema, with the served model's columns."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

import inlier
from inlier._io.vectors import get_vector_name
from inlier.service.bodies import MAX_REQUEST_ROWS, RequestRowParser, get_max_text_length
from inlier.service.claims import SUBJECT_INDEX
from inlier.service.loaded_model import LoadedModel, LoadedSampleModel
from inlier.service.uploads import UPLOAD_MEDIA_TYPE, UPLOAD_PARAMETER_TYPES


def _build_json_content(schema: str) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": {"$ref": f"#/components/schemas/{schema}"}}}}


ROWS_REQUEST_BODY = {"requestBody": {"required": True, **_build_json_content("Rows")}}
IDENTIFICATION_REQUEST_BODY = {"requestBody": {"required": True, **_build_json_content("UnclaimedRows")}}
VERDICTS_RESPONSES: dict[int | str, dict[str, Any]] = {200: _build_json_content("Verdicts")}

_UPLOAD_OPERATION = {
    "description": "Score one uploaded file, as `inlier predict` does.",
    "requestBody": {"required": True, "content": {UPLOAD_MEDIA_TYPE: {}}},
}
_UPLOAD_VERDICT_PROPERTIES = {name: {"type": "string"} for name in ("prediction", "reasons")} | {
    name: {"type": "number"} for name in ("score", "p_value", "start", "stop")
}

_ROLE_DESCRIPTIONS = {
    "days": "A date.",
    "duration": "A duration, such as 1:02:03.",
    "pair": "Two numbers, such as 120/80.",
    "category": "A category.",
    "text feature": "Free text.",
    "blank": "Always missing in training.",
    "subject": "Whose row this is. A route that names the subject or machine does not need it.",
    "time": "When the row was taken, written as in training.",
    "group": "The run that the row belongs to.",
    "id": "Names the row in the verdicts.",
}


def build_openapi_schema(app: FastAPI, loaded_model: LoadedModel | LoadedSampleModel) -> dict[str, Any]:
    api = get_openapi(title="inlier", version=inlier.__version__, routes=app.routes)
    for prefix, is_available in (
        ("/identify", loaded_model.subjects_model is not None),
        ("/subjects", loaded_model.is_store),
        ("/streams", loaded_model.is_monitor),
    ):
        api["paths"] = {
            path: item for path, item in api["paths"].items() if is_available or prefix not in path
        }
    components = api.setdefault("components", {})
    components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    schemas = components.setdefault("schemas", {})
    if isinstance(loaded_model, LoadedSampleModel):
        api["paths"]["/predict"]["post"] |= _UPLOAD_OPERATION | {
            "parameters": [
                {"name": name, "in": "query", "schema": {"type": json_type}}
                for name, json_type in UPLOAD_PARAMETER_TYPES.items()
                if name in loaded_model.kind.options
            ]
        }
        schemas["Verdict"] = _build_object_schema(_UPLOAD_VERDICT_PROPERTIES, [])
    else:
        schemas |= _build_row_schemas(loaded_model)
    schemas["Verdicts"] = _build_object_schema(
        {"model": {"type": "string"}, "verdicts": _build_array_schema("Verdict")}, ["model", "verdicts"]
    )
    return api | {"security": [{}, {"token": []}]}


def _build_row_schemas(loaded_model: LoadedModel) -> dict[str, Any]:
    row_parser = loaded_model.row_parser
    roles = loaded_model.model.input_columns.roles
    verdict = loaded_model.model.create_scorer()(row_parser.build_table([]))
    json_types = {"f": ["number", "null"], "i": "integer"}
    properties = {
        name: {"type": json_types.get(cells.dtype.kind, "string")} for name, cells in verdict.items()
    }
    schemas = _build_request_schemas("Row", row_parser, roles)
    if loaded_model.subjects_model is not None:
        columns = loaded_model.subjects_model.build_identification_model().columns
        schemas |= _build_request_schemas("UnclaimedRow", RequestRowParser(columns), roles)
        properties[list(properties)[SUBJECT_INDEX]] = {"type": ["string", "null"]}
        description = "Only on a throttled claim, whose verdict is withheld: the seconds to wait."
        properties["retry_after"] = {"type": "integer", "description": description}
    return schemas | {"Verdict": _build_object_schema(properties, [])}


def _build_request_schemas(
    row_name: str, row_parser: RequestRowParser, roles: dict[str, str]
) -> dict[str, Any]:
    """Return the schemas of a row and of a request body, whose name is the plural of `row_name`."""
    lengths = row_parser.vectors.lengths
    properties = {name: _build_cell_schema(roles[name]) for name in row_parser.column_names}
    properties |= {name: _build_vector_schema(name, length) for name, length in lengths.items()}
    required = [name for name in row_parser.required_columns if get_vector_name(name) not in lengths]
    return {
        row_name: _build_object_schema(properties, required),
        f"{row_name}s": _build_object_schema(
            {
                "rows": _build_array_schema(row_name) | {"maxItems": MAX_REQUEST_ROWS},
                "explain": {"type": "boolean"},
            },
            ["rows"],
        ),
    }


def _build_vector_schema(name: str, length: int) -> dict[str, Any]:
    return {
        "type": ["array", "string", "null"],
        "items": _build_cell_schema("number"),
        "minItems": length,
        "maxItems": length,
        "description": f"A vector. A row needs either this or all of {name}[1] to {name}[{length}].",
    }


def _build_cell_schema(role: str) -> dict[str, Any]:
    if role == "number":
        return {"type": ["number", "null"]}
    return {
        "type": ["string", "number", "null"],
        "maxLength": get_max_text_length(role),
        "description": _ROLE_DESCRIPTIONS[role],
    }


def _build_object_schema(properties: dict[str, Any], required: list[str]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": required}


def _build_array_schema(schema: str) -> dict[str, Any]:
    return {"type": "array", "items": {"$ref": f"#/components/schemas/{schema}"}}
