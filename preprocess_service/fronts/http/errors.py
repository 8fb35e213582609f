"""Failures, in the terms of the caller's body and in the form of the caller's API."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from aiohttp import web
from aiohttp.typedefs import Handler
from google.rpc.error_details_pb2 import BadRequest, ErrorInfo
from grpc import StatusCode

from preprocess_service.fronts.http.bodies import Json
from tandem.errors import ContextOverflow, FieldError, RequestError

_STATUSES = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.FAILED_PRECONDITION: 400,
    StatusCode.UNIMPLEMENTED: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_TOO_LONG = "context_length_exceeded"


class Failure(NamedTuple):
    status: int
    message: str
    param: str | None = None
    code: str | None = None

    @staticmethod
    def of(exception: Exception) -> "Failure":
        error = RequestError.from_exception(exception)
        status, param, code = _STATUSES.get(error.code, 500), _field_of(error), error.code.name.lower()
        if status == 429 and not error.is_transient:
            # Clients repeat a request that gets 429, and this one would pass the same limit again.
            status = 400
        elif status == 401:
            code = "invalid_api_key"
        elif status == 404 and param == "model":
            code = "model_not_found"
        elif _is_overflow(error):
            code = _TOO_LONG
        return Failure(status, error.message, param, code)

    def for_openai(self) -> Json:
        kind = "server_error" if self.status >= 500 else _OPENAI_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> Json:
        # That API has no code for it, so its agents look for these words.
        message = f"prompt is too long: {self.message}" if self.code == _TOO_LONG else self.message
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}


def speaks_anthropic(request: web.Request) -> bool:
    return request.path.startswith("/v1/messages") or "anthropic-version" in request.headers


@web.middleware
async def failures_as_bodies(request: web.Request, handler: Handler) -> web.StreamResponse:
    headers = {}
    try:
        return await handler(request)
    except web.HTTPError as error:
        failure = Failure(error.status, error.text or error.reason)
    except ConnectionError:
        # The caller has left, and will read nothing.
        return web.Response(status=499)
    except Exception as error:
        failure = Failure.of(error)
        if failure.status == 401:
            headers["WWW-Authenticate"] = "Bearer"
        if isinstance(error, RequestError) and (seconds := error.retry_seconds) is not None:
            headers["Retry-After"] = str(math.ceil(seconds))
    body = failure.for_anthropic() if speaks_anthropic(request) else failure.for_openai()
    return web.json_response(body, status=failure.status, headers=headers)


@contextmanager
def in_terms_of(names: Mapping[str, str]) -> Iterator[None]:
    """Renames the field of a failure from the pipeline, by a Translation's names."""
    try:
        yield
    except RequestError as error:
        if (field := _field_of(error)) is None:
            raise
        param, problem = _rename(field, names), error.message.removeprefix(f"{field}: ")
        renamed = ContextOverflow(param, problem) if _is_overflow(error) else FieldError(param, problem, error.code)
        raise renamed from None


def _rename(field: str, names: Mapping[str, str]) -> str:
    """By the longest beginning that has a name. An index after it is kept, with what follows."""
    for end in reversed(list(re.finditer(r"[.\[]|$", field))):
        if name := names.get(field[: end.start()]):
            return name + field[end.start() :].replace(".parts[", ".content[") if end[0] == "[" else name
    return re.sub(r"^(config|output|prompt\.tokenization|prompt)\.", "", field)


def _field_of(error: RequestError) -> str | None:
    fault = BadRequest()
    if any(detail.Unpack(fault) for detail in error.details) and fault.field_violations:
        return str(fault.field_violations[0].field)
    return None


def _is_overflow(error: RequestError) -> bool:
    info = ErrorInfo()
    return any(detail.Unpack(info) and info.reason == ContextOverflow.REASON for detail in error.details)
