"""One Connect stream to one engine, which carries every request and is reopened when it breaks."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import grpc

from preprocess_service.mailbox import Mailbox
from tandem.errors import RequestError
from tandem.transport import CHANNEL_OPTIONS, MAX_MESSAGE_BYTES
from tandem.v1.engine_pb2 import ConnectRequest, ConnectResponse, EngineRequest
from tandem.v1.engine_pb2_grpc import EngineServiceStub
from tandem.v1.generation_pb2 import GetModelInfoRequest, GetModelInfoResponse

logger = logging.getLogger(__name__)

_CONNECT_METHOD = "/tandem.v1.EngineService/Connect"
_HANDSHAKE_SECONDS = 5.0
_RETRY_SECONDS = 0.25
_OPTIONS = [
    *CHANNEL_OPTIONS,
    # A shared subchannel would remember earlier failures, and back off for up to two minutes.
    ("grpc.use_local_subchannel_pool", 1),
    # Notices a machine that vanished without closing the connection.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]


class EngineLink:
    def __init__(self, set_serving: Callable[[bool], Awaitable[None]]) -> None:
        # Why requests cannot be served now; None while they can.
        self.problem: str | None = "This preprocessor has no engine yet"
        self._set_serving = set_serving
        self._info = GetModelInfoResponse()
        self._handles = itertools.count(1)
        self._mailboxes: dict[int, Mailbox] = {}
        self._outbox: asyncio.Queue[bytes] = asyncio.Queue()
        self._tried = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def start(self, address: str, fingerprint: str) -> None:
        """Returns after the first attempt to connect. Later ones go on until `close`."""
        self._task = asyncio.create_task(self._stay_connected(address, fingerprint))
        await self._tried.wait()

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            with suppress(asyncio.CancelledError):
                await self._task

    def require_engine(self) -> GetModelInfoResponse:
        if self.problem:
            raise RequestError(grpc.StatusCode.UNAVAILABLE, self.problem)
        return self._info

    def submit(self, request: EngineRequest, mailbox: Mailbox) -> int:
        """Returns the handle that cancels the request."""
        self.require_engine()
        handle = next(self._handles)
        message = ConnectRequest(handle=handle, submit=request).SerializeToString()
        # gRPC would close the stream over it, and every other request with it.
        if len(message) > MAX_MESSAGE_BYTES:
            raise RequestError(
                grpc.StatusCode.INVALID_ARGUMENT,
                f"The request takes {len(message)} bytes once preprocessed; at most {MAX_MESSAGE_BYTES} are allowed",
            )
        self._mailboxes[handle] = mailbox
        self._outbox.put_nowait(message)
        return handle

    def cancel(self, handle: int) -> None:
        """Does nothing if the request has ended."""
        if self._mailboxes.pop(handle, None) is not None:
            self._outbox.put_nowait(ConnectRequest(handle=handle, cancel=True).SerializeToString())

    async def _stay_connected(self, address: str, fingerprint: str) -> None:
        while True:
            async with grpc.aio.insecure_channel(address, options=_OPTIONS) as channel:
                try:
                    problem = await self._converse(channel, address, fingerprint)
                except grpc.aio.AioRpcError as error:
                    problem = f"The engine at {address} is unavailable: {error.details()}"
                await self._lose_engine(problem)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _converse(self, channel: grpc.aio.Channel, address: str, fingerprint: str) -> str:
        """Returns why it ended."""
        info = await EngineServiceStub(channel).GetModelInfo(GetModelInfoRequest(), timeout=_HANDSHAKE_SECONDS)
        if info.fingerprint != fingerprint:
            return (
                f"The engine at {address} serves {info.model} with another tokenizer or media processor: "
                f"its fingerprint is {info.fingerprint}, and this preprocessor's is {fingerprint}"
            )
        call: Any = channel.stream_stream(_CONNECT_METHOD, response_deserializer=ConnectResponse.FromString)()
        writer = asyncio.create_task(_write(call, self._outbox))
        try:
            self._info, self.problem = info, None
            await self._set_serving(True)
            logger.info("Connected to the engine at %s", address)
            self._tried.set()
            async for message in call:
                self._deliver(message)
        finally:
            writer.cancel()
        return f"The engine at {address} has stopped"

    def _deliver(self, message: ConnectResponse) -> None:
        mailboxes = self._mailboxes
        for update in message.updates:
            last = update.last
            mailbox = mailboxes.pop(update.handle, None) if last else mailboxes.get(update.handle)
            if mailbox is None:
                continue  # Cancelled while this was on its way.
            if last and update.HasField("failure"):
                mailbox.fail(RequestError.from_failure(update.failure))
            else:
                mailbox.put(update.response, last=last)

    async def _lose_engine(self, problem: str) -> None:
        if problem != self.problem:
            logger.warning("%s", problem)
        self.problem = problem
        for mailbox in self._mailboxes.values():
            mailbox.fail(RequestError(grpc.StatusCode.UNAVAILABLE, problem))
        self._mailboxes.clear()
        self._outbox = asyncio.Queue()
        await self._set_serving(False)
        self._tried.set()


async def _write(call: Any, outbox: asyncio.Queue[bytes]) -> None:
    # The reader meets the same failure, and reports it.
    with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
        while True:
            await call.write(await outbox.get())
