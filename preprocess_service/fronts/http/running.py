"""Runs a translated body through the pipeline, and sends its dialect's answer, whole or as events.

aiohttp cancels a handler when its caller disconnects, which frees the request's work.
"""

import asyncio
import json
from abc import ABC, abstractmethod
from array import array
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import aclosing, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

from aiohttp import web

from preprocess_service.fronts.http.bodies import Json
from preprocess_service.fronts.http.errors import Failure, in_terms_of
from preprocess_service.fronts.http.front import Model, check_answer_size, json_answer, off_loop
from preprocess_service.fronts.http.translation import Translation
from preprocess_service.pipeline import Pipeline
from tandem.security.keys import Caller
from tandem.v1.generation_pb2 import GenerateRequest
from tandem.v1.inputs_pb2 import ProcessorInputs
from tandem.v1.outputs_pb2 import GenerateResponse, TokenLogprobs

_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


@dataclass
class PromptFacts:
    """What is known of a prompt by the time of its first output."""

    # Which of the body's prompts it is.
    position: int
    # Those that the output continues: a decoder's.
    token_ids: Sequence[int] = ()
    length: int = 0
    # Of each token but the first, if asked for.
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    audio_seconds: float = 0.0

    def note(self, inputs: ProcessorInputs) -> None:
        pair = inputs.encoder_decoder
        # A batch keeps these for all its prompts, and a list would take ten times the room.
        self.token_ids = array("i", inputs.decoder_only.prompt_token_ids or pair.decoder_prompt_token_ids)
        self.length = len(self.token_ids) + len(pair.encoder_prompt_token_ids)
        self.audio_seconds = sum(item.seconds for item in pair.encoder_multi_modal_data)


class Piece(NamedTuple):
    prompt: PromptFacts
    response: GenerateResponse
    # About how many bytes an answer must go through for it.
    size: int


class Answer(ABC):
    """A dialect's part: it has the requests, and makes what the caller is sent out of their responses."""

    # Whether each event is named by its `type`. If not, [DONE] ends the stream.
    names_events = True

    def __init__(self, answer_id: str, translation: Translation, model: Model, *, stream: bool) -> None:
        self.id, self.model, self.stream = answer_id, model, stream
        self.requests, self.names = [translation.request], translation.names
        self.model_name = model.model_info().model
        # If set, what the requests have in common. Each takes its copy only when it runs.
        self.shared: GenerateRequest | None = None
        # The size of them all, if there are several.
        self.batch_bytes = 0
        # Whether the answer repeats its prompts, which makes the first piece of each as large as its prompt.
        self.echoes = False

    @property
    def is_batch(self) -> bool:
        return len(self.requests) > 1

    def request(self, position: int) -> GenerateRequest:
        request = self.requests[position]
        if self.shared is not None:
            request = GenerateRequest()
            request.CopyFrom(self.shared)
            request.MergeFrom(self.requests[position])
        request.request_id = self.id
        return request

    @abstractmethod
    def events(self, piece: Piece) -> Iterable[Json]: ...

    @abstractmethod
    def closing_events(self) -> Iterable[Json]: ...

    @abstractmethod
    def failure_events(self, failure: Failure) -> Iterable[Json]:
        """They end a stream in place of the closing events."""

    @abstractmethod
    def whole(self, pieces: list[Piece]) -> Json:
        """Without streaming, there is one piece for each prompt."""

    async def respond(self, pieces: list[Piece], size: int, max_bytes: int, caller: Caller) -> web.Response:
        return await json_answer(lambda: self.whole(pieces), size, max_bytes, caller)


async def run(
    request: web.Request, answer: Answer, pipeline: Pipeline, caller: Caller, max_bytes: int
) -> web.StreamResponse:
    """`max_bytes` limits an answer that is not streamed."""
    async with aclosing(_pieces(answer, pipeline, caller)) as pieces:
        if answer.stream:
            return await _send_events(request, answer, pieces, caller)
        held, size = [], 0
        async for piece in pieces:
            held.append(piece)
            size += piece.size
            check_answer_size(size, max_bytes)
    held.sort(key=lambda piece: piece.prompt.position)
    return await answer.respond(held, size, max_bytes, caller)


async def _pieces(answer: Answer, pipeline: Pipeline, caller: Caller) -> AsyncGenerator[Piece, None]:
    """Runs the prompts side by side. The first failure ends them all."""
    queue: asyncio.Queue[Piece | Exception | None] = asyncio.Queue(1)
    waiting = iter(range(len(answer.requests)))

    async def work() -> None:
        try:
            with in_terms_of(answer.names):
                for position in waiting:
                    await _follow(answer, position, pipeline, caller, queue)
        except Exception as error:
            await queue.put(error)
        await queue.put(None)

    count = len(answer.requests)
    places = pipeline.places_for_batch(count, answer.shared.ByteSize() if answer.shared else 0)
    # Prompts that wait their turn take memory too. One alone is admitted by the pipeline.
    with pipeline.server.admit_batch(count, answer.batch_bytes, places, caller) if answer.is_batch else nullcontext():
        workers = [asyncio.create_task(work()) for _ in range(places)]
        try:
            for _ in workers:
                while (piece := await queue.get()) is not None:
                    if isinstance(piece, Exception):
                        raise piece
                    yield piece
        finally:
            for worker in workers:
                worker.cancel()


async def _follow(
    answer: Answer, position: int, pipeline: Pipeline, caller: Caller, queue: asyncio.Queue[Piece | Exception | None]
) -> None:
    request, prompt = answer.request(position), PromptFacts(position)
    size = request.prompt.ByteSize() if answer.echoes else 0
    stream = pipeline.stream(request, caller, streaming=answer.stream, admitted=answer.is_batch, on_inputs=prompt.note)
    async with aclosing(stream) as responses:
        async for response in responses:
            prompt.logprobs += response.prompt_logprobs
            if answer.shared is not None and response.HasField("config"):
                response = _without_config(response)
            size += response.ByteSize()
            if response.outputs or response.HasField("usage"):
                await queue.put(Piece(prompt, response, size))
                size = 0


def _without_config(response: GenerateResponse) -> GenerateResponse:
    """Each prompt's response repeats the options. A message frees a field's memory only when it goes itself."""
    response.ClearField("config")
    return GenerateResponse.FromString(response.SerializeToString())


async def _send_events(
    request: web.Request, answer: Answer, pieces: AsyncGenerator[Piece, None], caller: Caller
) -> web.StreamResponse:
    # The status line waits for the first piece, so that a refusal is an HTTP error.
    piece: Piece | None = await anext(pieces)
    response = web.StreamResponse(headers=_STREAM_HEADERS)
    await response.prepare(request)

    async def send(events: Iterable[Json], size: int = 0) -> None:
        frames = _frames(events, named=answer.names_events)
        while frame := await off_loop(lambda: next(frames, b""), size, caller):
            await response.write(frame)

    try:
        while piece is not None:
            await send(answer.events(piece), piece.size)
            piece = await anext(pieces, None)
        await send(answer.closing_events())
    except ConnectionError:
        return response
    except Exception as error:
        await send(answer.failure_events(Failure.of(error)))
    await response.write_eof(b"" if answer.names_events else b"data: [DONE]\n\n")
    return response


def _frames(events: Iterable[Json], *, named: bool) -> Iterator[bytes]:
    for event in events:
        name = f"event: {event['type']}\n" if named else ""
        yield f"{name}data: {json.dumps(event)}\n\n".encode()
