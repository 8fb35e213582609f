"""A failure that the server, or the way to it, reported."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from google.protobuf import any_pb2
from google.rpc import error_details_pb2, status_pb2

from tandem.errors import RequestError, read_retry_seconds
from tandem.v1.generation_pb2 import Failure


class TandemError(Exception):
    """`field` is the field of the request at fault, if one is. A server that is too busy sets `retry_seconds`."""

    def __init__(
        self, code: grpc.StatusCode, message: str, field: str | None = None, retry_seconds: float | None = None
    ) -> None:
        super().__init__(code, message, field, retry_seconds)
        self.code = code
        self.message = message
        self.field = field
        self.retry_seconds = retry_seconds

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


def from_failure(failure: Failure) -> TandemError:
    error = RequestError.from_failure(failure)
    return TandemError(error.code, failure.message, _field(failure.details), error.retry_seconds)


@contextmanager
def translated_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise _from_rpc_error(error) from None


def _from_rpc_error(error: Any) -> TandemError:
    statuses = [value for key, value in error.trailing_metadata() or () if key == "grpc-status-details-bin"]
    details = status_pb2.Status.FromString(statuses[0]).details if statuses else ()
    return TandemError(error.code(), error.details() or "", _field(details), read_retry_seconds(details))


def _field(details: Iterable[any_pb2.Any]) -> str | None:
    for detail in details:
        request = error_details_pb2.BadRequest()
        if detail.Unpack(request) and request.field_violations:
            return str(request.field_violations[0].field)
    return None
