"""The path of a request, whichever front it came through: preprocess, submit, relay."""

import asyncio
import secrets
import time
import uuid
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

import grpc

from preprocess_service.detokenize import StreamDecoder, detokenize
from preprocess_service.engine_link import EngineLink
from preprocess_service.mailbox import Mailbox
from preprocess_service.prompts.checks import check_range
from preprocess_service.prompts.preprocessor import Preprocessor
from tandem.checkpoint import Checkpoint
from tandem.errors import FieldError
from tandem.settings.preprocess import PreprocessSettings
from tandem.v1.engine_pb2 import EngineRequest
from tandem.v1.generation_pb2 import DetokenizeRequest, GenerateRequest
from tandem.v1.inputs_pb2 import ProcessorInputs, Prompt
from tandem.v1.outputs_pb2 import GenerateResponse
from tandem.vocabulary import load_vocabulary

_MAX_REQUEST_ID_LENGTH = 256
_LIGHT_PROMPT_BYTES = 64 * 1024


class Pipeline:
    def __init__(self, checkpoint: Checkpoint, settings: PreprocessSettings, link: EngineLink) -> None:
        tokenizer = checkpoint.load_tokenizer()
        self.vocabulary = load_vocabulary(checkpoint, tokenizer)
        self.link = link
        self._model = checkpoint.name
        self._max_ids = settings.max_prompt_length
        self._preprocessor = Preprocessor(checkpoint, tokenizer, self.vocabulary, settings)
        # Two pools, so that an ordinary prompt never queues behind a video or a book.
        self._light = ThreadPoolExecutor(2, "light")
        self._heavy = ThreadPoolExecutor(thread_name_prefix="heavy")

    def close(self) -> None:
        for pool in (self._light, self._heavy):
            pool.shutdown(wait=False, cancel_futures=True)

    async def preprocess(self, prompt: Prompt, field: str = "prompt") -> ProcessorInputs:
        pool = self._light if _is_light(prompt) else self._heavy
        return await asyncio.get_running_loop().run_in_executor(pool, self._preprocessor.process, prompt, field)

    async def detokenize(self, request: DetokenizeRequest) -> str:
        if len(request.token_ids) > self._max_ids:
            raise FieldError("token_ids", f"got {len(request.token_ids)} ids; at most {self._max_ids} are allowed")

        def work() -> str:
            ids = list(request.token_ids)
            check_range(ids, len(self.vocabulary.pieces), "token_ids")
            return detokenize(self.vocabulary, ids, keep_special_tokens=request.keep_special_tokens)

        pool = self._light if len(request.token_ids) <= _LIGHT_PROMPT_BYTES else self._heavy
        return await asyncio.get_running_loop().run_in_executor(pool, work)

    async def generate(self, request: GenerateRequest) -> GenerateResponse:
        async with aclosing(self.stream(request, streaming=False)) as responses:
            response = await anext(responses)
        response.outputs.sort(key=lambda output: output.index)
        return response

    async def stream(
        self, request: GenerateRequest, *, streaming: bool = True
    ) -> AsyncGenerator[GenerateResponse, None]:
        """Closing the generator, or cancelling its task, cancels the request in the engine."""
        started = time.perf_counter()
        request_id = request.request_id or uuid.uuid4().hex
        mailbox, decoder = Mailbox(streaming=streaming), StreamDecoder()
        handle = self.link.submit(await self._for_engine(request, request_id), mailbox)
        preprocess_seconds = time.perf_counter() - started
        try:
            last = False
            while not last:
                response, last = await mailbox.take()
                decoder.decode(response, last=last)
                response.request_id = request_id
                if last:
                    response.timings.preprocess_seconds = preprocess_seconds
                yield response
        finally:
            self.link.cancel(handle)

    async def _for_engine(self, request: GenerateRequest, request_id: str) -> EngineRequest:
        if len(request_id) > _MAX_REQUEST_ID_LENGTH:
            raise FieldError(
                "request_id", f"got {len(request_id)} characters; at most {_MAX_REQUEST_ID_LENGTH} are allowed"
            )
        if request.WhichOneof("input") is None:
            raise FieldError("prompt", "is not set; a request needs prompt or inputs")
        served = self.link.require_engine().model
        if request.model not in ("", served, self._model):
            problem = f"got {request.model[:200]!r}; this server has {served!r}"
            raise FieldError("model", problem, grpc.StatusCode.NOT_FOUND)
        inputs = await self.preprocess(request.prompt) if request.HasField("prompt") else request.inputs
        negative = request.negative_inputs if request.HasField("negative_inputs") else None
        if request.HasField("negative_prompt"):
            negative = await self.preprocess(request.negative_prompt, "negative_prompt")
        return EngineRequest(
            inputs=inputs,
            negative_inputs=negative,
            config=request.config,
            output=request.output,
            request_id=request_id,
            random_key=secrets.randbits(64),
        )


def _is_light(prompt: Prompt) -> bool:
    # ByteSize serializes, so what is known to be large is ruled out first.
    if prompt.media or prompt.HasField("embeds") or prompt.encoder_decoder.encoder.media:
        return False
    messages = prompt.chat.messages
    if len(messages) > 1000 or any(len(message.parts) > 100 for message in messages):
        return False
    if any(part.HasField("media") for message in messages for part in message.parts):
        return False
    return prompt.ByteSize() <= _LIGHT_PROMPT_BYTES
