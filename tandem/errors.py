"""Failures that reach a caller or an operator."""

import logging
import random
from collections.abc import Iterable

import grpc
from google.protobuf import any_pb2
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from tandem.v1.generation_pb2 import Failure

logger = logging.getLogger(__name__)

_CODES = {code.value[0]: code for code in grpc.StatusCode}
# A status travels in a trailer, and gRPC drops calls whose trailers pass 8 KB once percent-encoded.
_MAX_MESSAGE_BYTES = 1000


class StartupError(Exception):
    """A service cannot start. The message is one line for the operator."""


class RequestError(Exception):
    """One request has failed, with a gRPC status."""

    def __init__(self, code: grpc.StatusCode, message: str, details: Iterable[any_pb2.Any] = ()) -> None:
        self.code = code
        self.message = _shorten(message)
        self.details = list(details)
        super().__init__(self.message)

    @staticmethod
    def from_failure(failure: Failure) -> "RequestError":
        return RequestError(_CODES.get(failure.code, grpc.StatusCode.UNKNOWN), failure.message, failure.details)

    @staticmethod
    def from_exception(error: BaseException) -> "RequestError":
        """Anything but a RequestError is a fault of the server, and is logged as one."""
        if isinstance(error, RequestError):
            return error
        logger.error("A request failed unexpectedly", exc_info=error)
        return RequestError(grpc.StatusCode.INTERNAL, f"{type(error).__name__}: {error}")

    @staticmethod
    def shutting_down() -> "RequestError":
        return RequestError(grpc.StatusCode.UNAVAILABLE, "This server is shutting down")

    @property
    def retry_seconds(self) -> float | None:
        """How long to wait before another try, if the server was too busy."""
        return read_retry_seconds(self.details)

    @property
    def is_transient(self) -> bool:
        """Whether another server might take the same request."""
        return self.code == grpc.StatusCode.UNAVAILABLE or self.retry_seconds is not None

    def to_failure(self) -> Failure:
        return Failure(code=self.code.value[0], message=self.message, details=self.details)

    def to_status(self) -> grpc.Status:
        status: grpc.Status = rpc_status.to_status(
            status_pb2.Status(code=self.code.value[0], message=self.message, details=self.details)
        )
        return status


class FieldError(RequestError):
    """A failure that one field of the request caused. The message and the details both name it."""

    def __init__(self, field: str, problem: str, code: grpc.StatusCode = grpc.StatusCode.INVALID_ARGUMENT) -> None:
        self.field = field
        self.problem = problem
        violation = error_details_pb2.BadRequest.FieldViolation(field=field, description=_shorten(problem))
        detail = any_pb2.Any()
        detail.Pack(error_details_pb2.BadRequest(field_violations=[violation]))
        super().__init__(code, f"{field}: {problem}", [detail])


class ContextOverflow(FieldError):
    """A prompt that is too long for the model. Agents shorten their history when they see this reason."""

    REASON = "CONTEXT_LENGTH_EXCEEDED"

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        detail = any_pb2.Any()
        detail.Pack(error_details_pb2.ErrorInfo(reason=self.REASON, domain="tandem"))
        self.details.append(detail)


def overloaded(problem: str, retry_seconds: float = 0.0) -> RequestError:
    retry = error_details_pb2.RetryInfo()
    # Spread out, so that the callers who were refused together do not return together.
    retry.retry_delay.FromMilliseconds(int(retry_seconds * 1000) + random.randint(500, 1500))
    detail = any_pb2.Any()
    detail.Pack(retry)
    return RequestError(grpc.StatusCode.RESOURCE_EXHAUSTED, problem, [detail])


def read_retry_seconds(details: Iterable[any_pb2.Any]) -> float | None:
    retry = error_details_pb2.RetryInfo()
    if any(detail.Unpack(retry) for detail in details):
        return float(retry.retry_delay.ToMilliseconds() / 1000)
    return None


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _shorten(message: str) -> str:
    encoded = message.encode(errors="replace")
    if len(encoded) <= _MAX_MESSAGE_BYTES:
        return encoded.decode()
    return encoded[: _MAX_MESSAGE_BYTES - 3].decode(errors="ignore") + "..."
