"""One Connect stream to one engine, which carries all its requests and is reopened when it breaks."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import grpc

from preprocess_service.engines.mailbox import Mailbox
from tandem.errors import FieldError, RequestError
from tandem.transport import DRAINING_TRAILER, MAX_MESSAGE_BYTES, MAX_MESSAGE_TRAILER, channel_options
from tandem.v1.engine_pb2 import ConnectRequest, ConnectResponse, EngineRequest
from tandem.v1.engine_pb2_grpc import EngineServiceStub
from tandem.v1.generation_pb2 import GetModelInfoRequest, GetModelInfoResponse

logger = logging.getLogger(__name__)

_CONNECT_METHOD = "/tandem.v1.EngineService/Connect"
_RETRY_SECONDS = 0.25
_POLL_SECONDS = 0.5
_OPTIONS: list[tuple[str, Any]] = [
    # A shared subchannel would remember earlier failures, and back off for up to two minutes.
    ("grpc.use_local_subchannel_pool", 1),
    # With a small, fixed window, steps that this process is behind on wait in the engine, which joins them.
    # In gRPC's buffers they would stay apart, and each would cost a write to every caller.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 16 * 1024),
]


class EngineLost(RequestError):
    """The engine died or hung while it had the request."""

    def __init__(self, problem: str) -> None:
        super().__init__(grpc.StatusCode.UNAVAILABLE, problem)


@dataclass(frozen=True)
class LinkSettings:
    """What the links to all engines share."""

    fingerprint: str
    credentials: grpc.ChannelCredentials | None
    metadata: tuple[tuple[str, str], ...]
    timeout: float
    on_change: Callable[[], Awaitable[None]]


class EngineLink:
    def __init__(self, address: str, authority: str, settings: LinkSettings) -> None:
        """`authority` is the name that the engine's certificate must have."""
        self.address = address
        # Why it can take no new request; None while it can.
        self.problem: str | None = f"The engine at {address} has not answered yet"
        # What it last said of itself. Kept while it is down.
        self.info = GetModelInfoResponse()
        self.tried = asyncio.Event()
        self._authority, self._settings = authority, settings
        self._handles = itertools.count(1)
        self._mailboxes: dict[int, Mailbox] = {}
        # By handle, so that a request which is cancelled before it is sent takes no more memory.
        self._outbox: dict[int, bytes] = {}
        self._has_outgoing = asyncio.Event()
        self._others_load = 0
        self._messages = 0
        self._max_message_bytes, self._is_draining = MAX_MESSAGE_BYTES, False
        self._task = asyncio.create_task(self._stay_connected())

    @property
    def own_load(self) -> int:
        return len(self._mailboxes)

    @property
    def load(self) -> int:
        """This preprocessor's requests now, and other callers' as of the last poll."""
        return len(self._mailboxes) + self._others_load

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        self._fail_all("This preprocessor is shutting down")

    def submit(self, request: EngineRequest, mailbox: Mailbox) -> int:
        """Returns the handle that cancels the request."""
        handle = next(self._handles)
        envelope = ConnectRequest(handle=handle)
        envelope.submit.CopyFrom(request)
        message = envelope.SerializeToString()
        # gRPC would close the stream over it, and every other request with it.
        if len(message) > (most := self._max_message_bytes):
            raise FieldError("prompt", f"takes {len(message)} bytes once preprocessed; at most {most} are allowed")
        self._mailboxes[handle], self._outbox[handle] = mailbox, message
        self._has_outgoing.set()
        return handle

    def cancel(self, handle: int) -> None:
        """Does nothing if the request has ended."""
        if self._mailboxes.pop(handle, None) is None:
            return
        was_sent = self._outbox.pop(handle, None) is None
        if was_sent:
            self._outbox[handle] = ConnectRequest(handle=handle, cancel=True).SerializeToString()
            self._has_outgoing.set()

    async def _stay_connected(self) -> None:
        while True:
            async with self._open_channel() as channel:
                try:
                    problem = await self._converse(channel)
                except grpc.aio.AioRpcError as error:
                    is_silent = error.code() == grpc.StatusCode.DEADLINE_EXCEEDED
                    reason = f"no answer in {self._settings.timeout:g} s" if is_silent else error.details()
                    problem = f"The engine at {self.address} is unavailable: {reason}"
                self._fail_all(problem)
                await self._set_problem(problem)
            await asyncio.sleep(_RETRY_SECONDS)

    def _open_channel(self) -> grpc.aio.Channel:
        options = [*channel_options(self.address), *_OPTIONS]
        if self._settings.credentials is None:
            return grpc.aio.insecure_channel(self.address, options)
        options.append(("grpc.ssl_target_name_override", self._authority))
        return grpc.aio.secure_channel(self.address, self._settings.credentials, options)

    async def _converse(self, channel: grpc.aio.Channel) -> str:
        """Returns why it ended."""
        stub, settings = EngineServiceStub(channel), self._settings
        info = await self._ask(stub)
        if info.fingerprint != settings.fingerprint:
            self.info = GetModelInfoResponse()
            return (
                f"The engine at {self.address} serves {info.model} with another tokenizer or media processor: "
                f"its fingerprint is {info.fingerprint}, and this preprocessor's is {settings.fingerprint}"
            )
        connect: Any = channel.stream_stream(_CONNECT_METHOD, response_deserializer=ConnectResponse.FromString)
        call = connect(metadata=settings.metadata)
        tasks = [asyncio.create_task(work) for work in (self._read(call), self._poll(stub, info))]
        writer = asyncio.create_task(self._write(call))
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            errors = [error for task in done if (error := task.exception())]
            if errors:
                raise errors[0]
        finally:
            for task in (*tasks, writer):
                task.cancel()
        return f"The engine at {self.address} has stopped"

    async def _ask(self, stub: EngineServiceStub) -> GetModelInfoResponse:
        settings = self._settings
        call = stub.GetModelInfo(GetModelInfoRequest(), timeout=settings.timeout, metadata=settings.metadata)
        info: GetModelInfoResponse = await call
        trailers = dict(tuple(await call.trailing_metadata()))
        self._max_message_bytes = int(trailers.get(MAX_MESSAGE_TRAILER, MAX_MESSAGE_BYTES))
        self._is_draining = DRAINING_TRAILER in trailers
        return info

    async def _poll(self, stub: EngineServiceStub, info: GetModelInfoResponse) -> None:
        """Learns the engine's load and whether it drains. Raises when it has fallen silent."""
        while True:
            self.info = info
            requests = info.load.running_requests + info.load.waiting_requests
            self._others_load = max(requests - self.own_load, 0)
            await self._set_problem(f"The engine at {self.address} is shutting down" if self._is_draining else None)
            await asyncio.sleep(_POLL_SECONDS)
            heard = self._messages
            try:
                info = await self._ask(stub)
            except grpc.aio.AioRpcError:
                # The answer may have queued behind large messages, or the engine is sending its last ones.
                if self._messages == heard:
                    raise

    async def _write(self, call: Any) -> None:
        # The reader meets the same failure, and reports it.
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while True:
                await self._has_outgoing.wait()
                self._has_outgoing.clear()
                while self._outbox:
                    oldest = next(iter(self._outbox))
                    await call.write(self._outbox.pop(oldest))

    async def _read(self, call: Any) -> None:
        async for message in call:
            self._messages += 1
            self._deliver(message)

    def _deliver(self, message: ConnectResponse) -> None:
        mailboxes = self._mailboxes
        for update in message.updates:
            last = update.last
            mailbox = mailboxes.pop(update.handle, None) if last else mailboxes.get(update.handle)
            if mailbox is None:
                continue  # Cancelled while this was on its way.
            if last and update.HasField("failure"):
                mailbox.fail(RequestError.from_failure(update.failure))
            elif not mailbox.put(update.response, last):
                self.cancel(update.handle)

    def _fail_all(self, problem: str) -> None:
        for mailbox in self._mailboxes.values():
            mailbox.fail(EngineLost(problem))
        self._mailboxes.clear()
        self._outbox.clear()

    async def _set_problem(self, problem: str | None) -> None:
        self.tried.set()
        if problem != self.problem:
            self.problem = problem
            if problem:
                logger.warning("%s", problem)
            else:
                logger.info("Connected to the engine at %s", self.address)
            await self._settings.on_change()
