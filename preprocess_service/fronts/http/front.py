"""What every endpoint begins with: who is calling, what they sent, and which pipeline serves their model."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from typing import Any, Protocol, TypeVar

from aiohttp import web
from grpc import StatusCode

from preprocess_service.catalog import Catalog
from preprocess_service.fronts.http.bodies import B, Json, parse_body
from preprocess_service.fronts.http.uploads import Form, decode_parts, receive_bytes, receive_parts
from preprocess_service.pipeline import Pipeline
from tandem.errors import FieldError, RequestError, first_line
from tandem.security.keys import Caller
from tandem.serving import threads
from tandem.settings.preprocess import PreprocessSettings
from tandem.v1.generation_pb2 import GetModelInfoResponse
from tandem.vocabulary import Vocabulary

T = TypeVar("T")

# Work on less than this takes less time than a hand-over to a thread.
_TRIVIAL_BYTES = 4096
_UPLOAD_CHECK_SECONDS = 0.1
_UPLOAD_SILENCE_SECONDS = 30
# A trickle would otherwise hold its place for ever.
_SLOWEST_UPLOAD_BYTES_A_SECOND = 4096


class Model(Protocol):
    """All that a dialect knows of the model that a body names."""

    @property
    def vocabulary(self) -> Vocabulary: ...

    def model_info(self) -> GetModelInfoResponse: ...


class NamedModel:
    def __init__(self, catalog: Catalog, name: str) -> None:
        """Raises NOT_FOUND or UNAVAILABLE."""
        self.pipeline = catalog.find(name)
        self.vocabulary, self._info = self.pipeline.vocabulary, catalog.info(name)

    def model_info(self) -> GetModelInfoResponse:
        """Its `model` is the name for the answer to state."""
        return self._info


class Front:
    def __init__(self, catalog: Catalog, settings: PreprocessSettings) -> None:
        self.catalog, self.server, self.settings = catalog, catalog.server, settings
        self.max_body_bytes = self.server.listen.max_message_megabytes * 2**20
        self.max_answer_bytes = self.server.listen.max_unread_megabytes * 2**20

    def identify(self, request: web.Request) -> Caller:
        headers = request.headers
        authorization = headers.get("Authorization") or f"Bearer {headers.get('x-api-key', '')}"
        caller = self.catalog.identify(authorization, headers.get("traceparent"))
        return caller._replace(connection=str(request.get_extra_info("peername")))

    async def read_json(
        self, request: web.Request, caller: Caller, kind: type[B], translate: Callable[[B, NamedModel], T]
    ) -> tuple[T, Pipeline]:
        """Gives what `translate` makes of the body, and the pipeline that its `model` names."""
        async with self._receiving(request, caller, receive_bytes, "readable") as data:
            body: Any = await off_loop(lambda: parse_body(kind, data), len(data), caller)
            model = NamedModel(self.catalog, body.model)
            return await off_loop(lambda: translate(body, model), len(data), caller), model.pipeline

    async def read_form(self, request: web.Request, caller: Caller, translate: Callable[[Form], T]) -> T:
        async with self._receiving(request, caller, receive_parts, "a valid multipart form") as parts:
            return await threads.off_loop(lambda: translate(decode_parts(parts)), caller)

    @asynccontextmanager
    async def _receiving(
        self, request: web.Request, caller: Caller, read: Callable[[web.Request], Awaitable[T]], kind: str
    ) -> AsyncIterator[T]:
        """A body holds a place until it is translated. What is refused here never reaches the pipeline's count."""
        results, size = self.server.observer.results, request.content_length or 0
        if size > self.max_body_bytes:
            results[StatusCode.RESOURCE_EXHAUSTED] += 1
            raise web.HTTPRequestEntityTooLarge(self.max_body_bytes, size)
        try:
            with self.server.admission.place(0, key=caller.label) as place:
                reading = asyncio.create_task(_blaming_the_body(lambda: read(request), kind))
                try:
                    await self._charge_as_it_arrives(request, reading, place, caller.label)
                    received = reading.result()
                finally:
                    # This also marks a failure as seen.
                    reading.cancel()
                    if request.content.exception():
                        # Or aiohttp would read on, meet the fault again, and log it as its own.
                        request.content.feed_eof()
                        request.protocol.close()
                yield received
        except RequestError as error:
            # The catalog counts the names that it does not know.
            if error.code != StatusCode.NOT_FOUND:
                results[error.code] += 1
            raise

    async def _charge_as_it_arrives(
        self, request: web.Request, reading: asyncio.Task[Any], place: ExitStack, key: str
    ) -> None:
        """Only what has come counts, or a few callers could fill the server with what they say they will send."""
        charged = 0
        begun_at = heard_at = time.monotonic()
        while not reading.done():
            await asyncio.wait([reading], timeout=_UPLOAD_CHECK_SECONDS)
            if (size := request.content.total_bytes) > charged:
                place.close()
                place.enter_context(self.server.admission.place(size, key=key))
                charged, heard_at = size, time.monotonic()
            elif time.monotonic() - heard_at > _UPLOAD_SILENCE_SECONDS:
                raise web.HTTPRequestTimeout(text=f"body: nothing more of it came for {_UPLOAD_SILENCE_SECONDS} s")
            seconds = heard_at - begun_at
            if not reading.done() and seconds > _UPLOAD_SILENCE_SECONDS + charged / _SLOWEST_UPLOAD_BYTES_A_SECOND:
                raise web.HTTPRequestTimeout(text=f"body: only {charged} bytes of it came in {seconds:.0f} s")


async def off_loop(work: Callable[[], T], size: int, caller: Caller) -> T:
    """`size` is how many bytes the work goes through."""
    if size <= _TRIVIAL_BYTES:
        return work()
    return await threads.off_loop(work, caller, is_light=size <= threads.LIGHT_BYTES)


async def json_answer(build: Callable[[], Json], size: int, max_bytes: int, caller: Caller) -> web.Response:
    """`size` is about how many bytes the answer is built from."""
    body = await off_loop(lambda: _encode(build(), max_bytes), size, caller)
    return web.Response(body=body, content_type="application/json", charset="utf-8")


def check_answer_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        problem = f"The answer takes more than {max_bytes} bytes; stream it, or ask for fewer choices or logprobs"
        raise RequestError(StatusCode.RESOURCE_EXHAUSTED, problem)


def _encode(body: Json, max_bytes: int) -> bytearray:
    """Bit by bit, which lets the event loop run, and stops at the limit."""
    data = bytearray()
    for text in json.JSONEncoder().iterencode(body):
        data += text.encode()
        check_answer_size(len(data), max_bytes)
    return data


async def _blaming_the_body(read: Callable[[], Awaitable[T]], kind: str) -> T:
    try:
        return await read()
    except (web.HTTPError, OSError):
        raise
    except Exception as error:
        # aiohttp meets a broken encoding or form with errors of many kinds, failed assertions among them.
        raise FieldError("body", f"is not {kind}: {' '.join(str(error).split()) or first_line(error)}") from None
