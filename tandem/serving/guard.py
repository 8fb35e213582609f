"""Stands before every handler: asks for a key, and turns bytes that are no message into a clear refusal."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from tandem.errors import RequestError
from tandem.security.keys import ApiKeys, Caller
from tandem.serving.admission import Admission
from tandem.serving.parsing import Parser, parse

_HEALTH = "/grpc.health.v1.Health/"


def identify(keys: ApiKeys, metadata: Iterable[Any] | None) -> Caller:
    headers = dict(metadata or ())
    return keys.identify(headers.get("authorization"), headers.get("traceparent"))


def caller_of(keys: ApiKeys, context: Any) -> Caller:
    return identify(keys, context.invocation_metadata())._replace(connection=context.peer())


async def abort(context: Any, error: BaseException) -> None:
    failure = RequestError.from_exception(error)
    status = failure.to_status()
    trailers = tuple(status.trailing_metadata)
    if (seconds := failure.retry_seconds) is not None:
        # What gRPC's own retry policies read.
        trailers += (("grpc-retry-pushback-ms", str(round(seconds * 1000))),)
    try:
        await context.abort(status.code, status.details or "", trailers)
    except grpc.aio.AbortError as aborted:
        _forget_frames_later(aborted, error)
        raise


def _forget_frames_later(*errors: BaseException) -> None:
    """gRPC keeps them with the call, and their frames keep the call: its request would stay until a full collection."""

    def forget(_: object) -> None:
        for error in errors:
            error.__traceback__ = error.__context__ = error.__cause__ = None

    if (task := asyncio.current_task()) is not None:
        task.add_done_callback(forget)


class Guard(grpc.aio.ServerInterceptor):
    def __init__(
        self,
        service_name: str,
        keys: ApiKeys,
        parser: Parser,
        admission: Admission,
        results: dict[grpc.StatusCode, int],
    ) -> None:
        self._prefix, self._keys, self._results = f"/{service_name}/", keys, results
        self._parser, self._admission = parser, admission
        self._handlers: dict[str, Any] = {}
        # By a method's name, in place of the one that its stub has.
        self.deserializers: dict[str, Callable[[bytes], Any]] = {}

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        method = handler_call_details.method
        if self._keys.are_required and not method.startswith(_HEALTH):
            try:
                identify(self._keys, handler_call_details.invocation_metadata)
            except RequestError as error:
                self._results[error.code] += 1
                return _refusing(error)
        if method in self._handlers:
            return self._handlers[method]
        handler = await continuation(handler_call_details)
        if handler is not None and method.startswith(self._prefix):
            deserialize = self.deserializers.get(method.removeprefix(self._prefix), handler.request_deserializer)
            handler = self._handlers[method] = _parsing(handler, deserialize, self._parse)
        return handler

    async def _parse(self, data: bytes, deserialize: Callable[[bytes], Any], context: Any) -> Any:
        if not self._parser.must_measure(len(data)):
            return parse(data, deserialize)
        caller = caller_of(self._keys, context)
        try:
            # It waits for a thread, so without a place any number of them could pile up.
            with self._admission.place(len(data), key=caller.label):
                return await self._parser.parse(data, deserialize, caller)
        except RequestError as error:
            self._results[error.code] += 1
            raise


@contextmanager
def _caller_may_leave() -> Iterator[None]:
    """A write can fail just before gRPC learns of a cancel, and gRPC would log that as the server's fault."""
    try:
        yield
    except grpc.aio.InternalError:
        raise asyncio.CancelledError from None


def _refusing(error: RequestError) -> Any:
    async def refuse(_: Any, context: Any) -> None:
        with _caller_may_leave():
            await abort(context, error)

    # As a stream, it runs before any message is read.
    return grpc.stream_stream_rpc_method_handler(refuse)


def _parsing(handler: Any, deserialize: Callable[[bytes], Any], parse_one: Callable[..., Awaitable[Any]]) -> Any:
    """gRPC would answer a message that it cannot parse with UNKNOWN, and log a traceback."""

    async def parse_each(stream: AsyncIterator[bytes]) -> AsyncIterator[Any]:
        async for data in stream:
            yield parse(data, deserialize)

    async def with_one(data: bytes, context: Any) -> Any:
        with _caller_may_leave():
            try:
                request = await parse_one(data, deserialize, context)
            except RequestError as error:
                return await abort(context, error)
            return await (handler.unary_unary or handler.unary_stream)(request, context)

    async def with_many(stream: AsyncIterator[bytes], context: Any) -> None:
        with _caller_may_leave():
            await handler.stream_stream(parse_each(stream), context)

    if handler.request_streaming:
        return grpc.stream_stream_rpc_method_handler(with_many, None, handler.response_serializer)
    if handler.response_streaming:
        return grpc.unary_stream_rpc_method_handler(with_one, None, handler.response_serializer)
    return grpc.unary_unary_rpc_method_handler(with_one, None, handler.response_serializer)
