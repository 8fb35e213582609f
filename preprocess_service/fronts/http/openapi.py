"""The OpenAPI description, made from the table of endpoints and the models of their bodies."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from aiohttp.typedefs import Handler
from pydantic.json_schema import models_json_schema

from preprocess_service.fronts.http.bodies import Body, Json

_PARAMETER = re.compile(r"\{(\w+)[^}]*\}")
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}
_OBJECT = {"schema": {"type": "object"}}
_TEXT = {"schema": {"type": "string"}}


class Endpoint(NamedTuple):
    method: str
    # In aiohttp's syntax.
    path: str
    summary: str
    handler: Handler
    body: type[Body] | None = None
    is_form: bool = False
    streams: bool = False
    needs_key: bool = True


def describe(endpoints: Sequence[Endpoint]) -> Json:
    bodies = [each.body for each in endpoints if each.body]
    references, schemas = models_json_schema(
        [(body, "validation") for body in bodies], ref_template="#/components/schemas/{model}"
    )
    paths: dict[str, Json] = {}
    for each in endpoints:
        operation = _operation(each, references[each.body, "validation"] if each.body else None)
        paths.setdefault(_PARAMETER.sub(r"{\1}", each.path), {})[each.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Tandem", "version": "1", "description": "In a body, null means that a field is not given."},
        "paths": paths,
        "components": {"schemas": schemas["$defs"], "securitySchemes": _KEYS},
    }


def _operation(endpoint: Endpoint, body: Json | None) -> Json:
    content: Json = {"application/json": _OBJECT}
    if endpoint.streams:
        content["text/event-stream"] = _TEXT
    if endpoint.is_form:
        content["text/plain"] = _TEXT
    operation: Json = {
        "summary": endpoint.summary,
        "parameters": [
            {"name": name, "in": "path", "required": True} | _TEXT for name in _PARAMETER.findall(endpoint.path)
        ],
        "security": [{name: []} for name in _KEYS if endpoint.needs_key],
        "responses": {
            "200": {"description": "The answer", "content": content},
            "default": {"description": "A failure", "content": {"application/json": _OBJECT}},
        },
    }
    if body:
        kind = "multipart/form-data" if endpoint.is_form else "application/json"
        operation["requestBody"] = {"required": True, "content": {kind: {"schema": body}}}
    return operation
