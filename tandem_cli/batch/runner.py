"""Sends the missing lines, a bounded number at a time, and waits out a server that is full or away."""

import asyncio
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import grpc
from google.rpc.status_pb2 import Status
from grpc import StatusCode

from tandem.errors import RequestError
from tandem.transport import channel_options
from tandem.v1.generation_pb2 import GetModelInfoRequest
from tandem.v1.generation_pb2_grpc import GenerationServiceStub
from tandem_cli.batch.ledger import Ledger
from tandem_cli.batch.lines import Format, Json, Line, NativeLines, name_of
from tandem_cli.batch.openai_lines import OpenAILines
from tandem_cli.batch.results_file import ResultsFile
from tandem_client.connection import Access
from tandem_client.errors import from_failure

_TICK_SECONDS = 1.0
_RETRY_SECONDS = 0.5
_AWAY = (StatusCode.UNAVAILABLE, StatusCode.CANCELLED)
_OPTIONS = [
    # gRPC's own pauses grow to two minutes, in which a server that is back would go unnoticed.
    ("grpc.max_reconnect_backoff_ms", 2000),
    # A machine that vanishes closes no connection.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
]


class Stopped(Exception):
    """The run cannot go on, through no fault of a line. What has no result stays missing."""


@dataclass(frozen=True)
class Server:
    target: str
    access: Access
    # For a launched one: why it has ended, if it has.
    failure: Callable[[], str | None] | None = None


@dataclass(frozen=True)
class Pace:
    concurrency: int
    timeout: float | None
    wait_seconds: float


class Runner:
    def __init__(self, server: Server, pace: Pace, ledger: Ledger, results: ResultsFile) -> None:
        self.generated_tokens = 0
        self.first_failure: str | None = None
        # What the latest call was told, if that was to wait.
        self.waiting_for: str | None = None
        self._server, self._pace, self._ledger, self._results = server, pace, ledger, results
        self._places = asyncio.Semaphore(pace.concurrency)
        # For the lines that name none.
        self._model = ""
        self._native = NativeLines(self._send)
        self._openai = OpenAILines(self._send) if ledger.has_openai_lines else None

    async def run(self, default_model: str | None, on_tick: Callable[[], None]) -> None:
        async with self._channel() as channel:
            self._stub = GenerationServiceStub(channel)
            await self._find_model(default_model)
            self._ledger.prepare_output()
            self._lines = self._ledger.missing()
            try:
                async with asyncio.TaskGroup() as group:
                    ticking = group.create_task(self._tick(on_tick))
                    count = min(self._pace.concurrency, self._ledger.counts.missing)
                    await asyncio.wait([group.create_task(self._work()) for _ in range(count)])
                    ticking.cancel()
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None

    def _channel(self) -> grpc.aio.Channel:
        server = self._server
        options = [*channel_options(server.target), *_OPTIONS]
        if server.access.credentials is None:
            return grpc.aio.insecure_channel(server.target, options)
        return grpc.aio.secure_channel(server.target, server.access.credentials, options)

    async def _find_model(self, default_model: str | None) -> None:
        try:
            info = await self._call(self._stub.GetModelInfo, GetModelInfoRequest(model=default_model))
        except RequestError as error:
            if error.code == StatusCode.NOT_FOUND:
                raise ValueError(f"--{error.message}") from None
            advice = " (--launch MODEL starts one)" if error.code == StatusCode.UNAVAILABLE else ""
            raise Stopped(f"Cannot use a server at {self._server.target}{advice}: {error.message}") from None
        self._model = default_model or info.model
        self._ledger.check_model(info.model)

    async def _tick(self, on_tick: Callable[[], None]) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            on_tick()
            await asyncio.to_thread(self._results.sync)

    async def _work(self) -> None:
        counts = self._ledger.counts
        for line in self._lines:
            form: Format = self._openai if self._openai and line.is_openai else self._native
            try:
                result = await _answer(form, line)
            except RequestError as error:
                self._results.append(form.failure(line, error))
                self.first_failure = self.first_failure or f"{name_of(line.label)}: {error.message}"
                counts.failed += 1
                # Lines that fail unsent would otherwise hold up the bar and Ctrl-C.
                await asyncio.sleep(0)
            else:
                self._results.append(result)
                counts.answered += 1

    async def _send(self, method: str, request: Any) -> Any:
        # With the name in each request, a server that comes back with another model answers none of them.
        request.model = request.model or self._model
        away_since = None
        async with self._places:
            while True:
                try:
                    response = await self._call(getattr(self._stub, method), request)
                except RequestError as error:
                    away_since = (away_since or time.monotonic()) if error.code in _AWAY else None
                    await asyncio.sleep(self._pause_after(error, request, away_since))
                else:
                    self.waiting_for = None
                    self.generated_tokens += response.usage.generated_tokens if method == "Generate" else 0
                    return response

    def _pause_after(self, error: RequestError, request: Any, away_since: float | None) -> float:
        """Raises the error if it is the line's own, and Stopped if every line would get it."""
        if away_since is not None:
            if self._server.failure and (cause := self._server.failure()):
                raise Stopped(f"The server has ended: {cause}")
            if time.monotonic() - away_since >= self._pace.wait_seconds:
                raise Stopped(f"The server has been away for {self._pace.wait_seconds:g} s: {error.message}")
            self.waiting_for = "the server is away"
            return random.uniform(_RETRY_SECONDS, 2 * _RETRY_SECONDS)
        if error.retry_seconds is not None:
            self.waiting_for = "the server is full"
            return error.retry_seconds
        lacks_model = error.code == StatusCode.NOT_FOUND and from_failure(error.to_failure()).field == "model"
        if (lacks_model and request.model == self._model) or error.code == StatusCode.UNAUTHENTICATED:
            raise Stopped(f"The server has changed: {error}")
        raise error

    async def _call(self, method: Any, request: Any) -> Any:
        """Raises the error as the server raised it, with the details that the HTTP front's error bodies draw on."""
        try:
            return await method(request, timeout=self._pace.timeout, metadata=self._server.access.metadata)
        except grpc.aio.AioRpcError as error:
            status: Any = error.trailing_metadata().get("grpc-status-details-bin", b"")
            raise RequestError(error.code(), error.details() or "", Status.FromString(status).details) from None


async def _answer(form: Format, line: Line) -> Json:
    if line.problem:
        raise RequestError(StatusCode.INVALID_ARGUMENT, line.problem)
    try:
        return await form.answer(line)
    except (RequestError, Stopped):
        raise
    except Exception as error:
        # Otherwise this line would end every rerun too.
        raise RequestError.from_exception(error) from None
