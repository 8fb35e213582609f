"""The endpoints. aiohttp cancels a handler when its caller disconnects, which frees the request's work."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager
from functools import partial
from typing import Any, NamedTuple

from aiohttp import web
from aiohttp.http import HttpProcessingError
from grpc import StatusCode

from preprocess_service.fronts.http.answers import Answer
from preprocess_service.fronts.http.errors import describe, failures_as_bodies
from preprocess_service.fronts.http.fields import Fields
from preprocess_service.fronts.http.requests import Job, parse_body, read_chat, read_completion
from preprocess_service.fronts.http.transcription import read_transcription, transcript
from preprocess_service.pipeline import Pipeline
from tandem.errors import FieldError, RequestError
from tandem.security.keys import Caller
from tandem.settings.preprocess import PreprocessSettings
from tandem.v1.outputs_pb2 import GenerateResponse


class Piece(NamedTuple):
    # Which of the job's prompts this answers.
    position: int
    response: GenerateResponse


class Routes:
    def __init__(self, pipeline: Pipeline, settings: PreprocessSettings) -> None:
        self._pipeline, self._server, self._settings = pipeline, pipeline.server, settings
        self._max_bytes = pipeline.server.listen.max_message_megabytes * 2**20
        self._started = int(time.time())

    def application(self) -> web.Application:
        completion = partial(read_completion, max_prompts=self._settings.max_batch_size, max_bytes=self._max_bytes)
        application = web.Application(middlewares=[failures_as_bodies], client_max_size=self._max_bytes)
        application.router.add_get("/v1/models", self._models)
        application.router.add_get("/v1/models/{name:.+}", self._models)
        application.router.add_post("/v1/completions", partial(self._generate, completion))
        application.router.add_post("/v1/chat/completions", partial(self._generate, read_chat))
        application.router.add_post("/v1/audio/transcriptions", self._transcribe)
        return application

    async def _models(self, request: web.Request) -> web.Response:
        self._identify(request)
        served, asked = self._pipeline.model_info().model, request.match_info.get("name")
        if asked not in (None, served):
            raise FieldError("model", f"got {asked!r:.200}; this server has {served!r}", StatusCode.NOT_FOUND)
        model = {"id": served, "object": "model", "created": self._started, "owned_by": "tandem"}
        return web.json_response(model if asked else {"object": "list", "data": [model]})

    async def _transcribe(self, request: web.Request) -> web.Response:
        caller = self._identify(request)
        with self._receiving(request):
            try:
                form = await request.post()
            except (ValueError, LookupError, HttpProcessingError) as error:
                raise FieldError("body", f"is not a valid multipart form: {error}") from None
            message, kind = await asyncio.to_thread(read_transcription, form)
        return transcript((await self._pipeline.generate(message, caller)).outputs[0], kind)

    async def _generate(self, translate: Callable[[Fields], Job], request: web.Request) -> web.StreamResponse:
        caller = self._identify(request)
        with self._receiving(request):
            data = await request.read()
            job = await asyncio.to_thread(lambda: translate(parse_body(data)))
            answer = Answer(job, self._pipeline.model_info().model)
        for message in job.requests:
            message.request_id = answer.id
        async with aclosing(self._pieces(job, caller)) as pieces:
            if job.stream:
                return await _send_events(request, job, answer, pieces)
            choices = [choice async for piece in pieces for choice in answer.choices(*piece)]
        return web.json_response(answer.body(sorted(choices, key=lambda choice: choice["index"]), with_usage=True))

    def _identify(self, request: web.Request) -> Caller:
        return self._pipeline.identify(request.headers.get("Authorization"), request.headers.get("traceparent"))

    @contextmanager
    def _receiving(self, request: web.Request) -> Iterator[None]:
        """A body holds a place while it is read. What is refused here never reaches the pipeline's count."""
        size = request.content_length
        try:
            if size is not None and size > self._max_bytes:
                self._server.observer.results[StatusCode.RESOURCE_EXHAUSTED] += 1
                raise web.HTTPRequestEntityTooLarge(self._max_bytes, size)
            with self._server.admission.place(self._max_bytes if size is None else size):
                yield
        except RequestError as error:
            self._server.observer.results[error.code] += 1
            raise

    async def _pieces(self, job: Job, caller: Caller) -> AsyncGenerator[Piece, None]:
        """Runs the prompts side by side. The first failure ends them all."""
        queue: asyncio.Queue[Piece | Exception | None] = asyncio.Queue(1)
        waiting = enumerate(job.requests)

        async def work() -> None:
            try:
                for position, message in waiting:
                    async with aclosing(self._pipeline.stream(message, caller, streaming=job.stream)) as responses:
                        async for response in responses:
                            await queue.put(Piece(position, response))
            except Exception as error:
                await queue.put(error)
            await queue.put(None)

        count = self._pipeline.places_for_batch(len(job.requests))
        workers = [asyncio.create_task(work()) for _ in range(count)]
        try:
            for _ in workers:
                while (piece := await queue.get()) is not None:
                    if isinstance(piece, Exception):
                        raise piece
                    yield piece
        finally:
            for worker in workers:
                worker.cancel()


async def _send_events(
    request: web.Request, job: Job, answer: Answer, pieces: AsyncGenerator[Piece, None]
) -> web.StreamResponse:
    # The status line waits for the first piece, so that a refusal is an HTTP error.
    piece: Piece | None = await anext(pieces)
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    response = web.StreamResponse(headers=headers)
    await response.prepare(request)

    async def send(event: Any) -> None:
        await response.write(f"data: {json.dumps(event)}\n\n".encode())

    try:
        while piece is not None:
            for choice in answer.choices(*piece):
                await send(answer.body([choice], with_usage=False))
            piece = await anext(pieces, None)
        if job.include_usage:
            await send(answer.body([], with_usage=True))
    except ConnectionError:
        return response
    except Exception as error:
        await send(describe(RequestError.from_exception(error))[1])
    await response.write_eof(b"data: [DONE]\n\n")
    return response
