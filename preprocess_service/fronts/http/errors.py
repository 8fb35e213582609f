"""Failures as OpenAI's error bodies."""

import math
import re
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from google.rpc.error_details_pb2 import BadRequest
from grpc import StatusCode

from tandem.errors import RequestError, read_retry_seconds
from tandem.options.keywords import OPENAI_NAMES

_STATUSES = {
    StatusCode.INVALID_ARGUMENT: (400, "invalid_request_error"),
    StatusCode.FAILED_PRECONDITION: (400, "invalid_request_error"),
    StatusCode.UNIMPLEMENTED: (400, "invalid_request_error"),
    StatusCode.UNAUTHENTICATED: (401, "authentication_error"),
    StatusCode.NOT_FOUND: (404, "invalid_request_error"),
    StatusCode.RESOURCE_EXHAUSTED: (429, "rate_limit_error"),
    StatusCode.UNAVAILABLE: (503, "server_error"),
    StatusCode.DEADLINE_EXCEEDED: (504, "server_error"),
}
_PARAMS = {own: name for name, own in reversed(OPENAI_NAMES.items())} | {"prompt.media[0].data": "file"}


def describe(error: RequestError) -> tuple[int, dict[str, Any]]:
    status, kind = _STATUSES.get(error.code, (500, "server_error"))
    message, param, fault = error.message, None, BadRequest()
    if any(detail.Unpack(fault) for detail in error.details) and fault.field_violations:
        field = fault.field_violations[0].field
        param = re.sub(r"^(config|output|prompt\.chat)\.", "", field).replace(".parts[", ".content[")
        param = _PARAMS.get(param, param)
        message = message.replace(field, param, 1)
    code = "invalid_api_key" if status == 401 else "model_not_found" if status == 404 and param == "model" else None
    return status, _body(message, kind, param, code or error.code.name.lower())


@web.middleware
async def failures_as_bodies(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPError as error:
        body = _body(error.text or error.reason, "invalid_request_error", None, None)
        return web.json_response(body, status=error.status)
    except ConnectionError:
        # The caller has left, and will read nothing.
        return web.Response(status=499)
    except Exception as error:
        failure = RequestError.from_exception(error)
        status, body = describe(failure)
        headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
        if (seconds := read_retry_seconds(failure.details)) is not None:
            headers["Retry-After"] = str(math.ceil(seconds))
        return web.json_response(body, status=status, headers=headers)


def _body(message: str, kind: str, param: str | None, code: str | None) -> dict[str, Any]:
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}
