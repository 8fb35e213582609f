"""The path of a call that embeds or reranks: tokenize, spread over the engines in groups, and join the results."""

import asyncio
import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import grpc
import numpy as np
from numpy.typing import NDArray

from preprocess_service.engines.fleet import Engines
from preprocess_service.engines.relay import Relay
from preprocess_service.prompts.sentences import Sentence, SentenceReader, Sentences
from preprocess_service.request_ids import check_request_id
from tandem.checkpoint import Checkpoint
from tandem.errors import FieldError, RequestError
from tandem.security.keys import Caller, scope_inputs, short_salt
from tandem.sentence_files import Normalize, SentenceModel, read_sentence_model
from tandem.serving.parsing import size_as_sent
from tandem.serving.server import Server
from tandem.serving.threads import LIGHT_BYTES, off_loop
from tandem.settings.preprocess import PreprocessSettings
from tandem.telemetry.observing import Observation
from tandem.tensors import decode_tensor
from tandem.v1 import embeddings_pb2 as pb
from tandem.v1.engine_pb2 import EngineRequest
from tandem.v1.outputs_pb2 import Usage

Vectors = NDArray[np.float32]

# An engine has the next group at hand when it ends one, and another caller waits for few of them.
_GROUPS_AN_ENGINE, _STEPS_A_GROUP = 2, 4
# A long query loses its end once for each document, which can pass what Usage holds.
_MOST_COUNTED_TOKENS = 2**31 - 1


class Stages(Protocol):
    """What is borrowed from the pipeline."""

    server: Server

    def adapter_of(self, name: str) -> str: ...

    def submit(self, request: EngineRequest, observation: Observation, streaming: bool) -> Relay: ...

    def record(
        self, observation: Observation, outcome: grpc.StatusCode, usage: Usage | None, relay: Relay | None
    ) -> None: ...


class Pooling:
    def __init__(
        self, checkpoint: Checkpoint, tokenizer: Any, settings: PreprocessSettings, engines: Engines, stages: Stages
    ) -> None:
        self._name, self._settings, self._engines, self._stages = checkpoint.name, settings, engines, stages
        self._model = read_sentence_model(checkpoint)
        if self._model is not None:
            self._reader = SentenceReader(checkpoint, self._model, tokenizer, settings.max_prompt_length)
            self._width = self._model.width(checkpoint.text_config.hidden_size)

    def require(self, task: str) -> None:
        """`task` is "generates", "embeds" or "reranks"."""
        own = "generates" if self._model is None else "reranks" if self._model.reranks else "embeds"
        if task != own:
            problem = f"{self._name} only {own}; this call needs a model that {task}"
            raise FieldError("model", problem, grpc.StatusCode.FAILED_PRECONDITION)

    async def embed(
        self, request: pb.EmbedRequest, caller: Caller, *, value_bytes: int = 4
    ) -> tuple[Vectors, pb.EmbedResponse]:
        """The response lacks only the vectors, which each front writes in its own way, in `value_bytes` a value."""
        response = pb.EmbedResponse()
        with self._call("tandem.embed", request, response, caller) as observation:
            model = self._check("embeds", request)
            width = min(model.truncate_dim or self._width, self._width)
            if request.HasField("dimensions") and not 0 < (width := request.dimensions) <= self._width:
                raise FieldError("dimensions", f"got {width}; must be 1 to {self._width}")
            self._check_answer_size(len(request.inputs), width * value_bytes)
            vectors = await self._run(request, self._reader.for_embedding, width, response, caller, observation)
        has_unit_length = bool(model.layers) and isinstance(model.layers[-1], Normalize)
        is_cut_short = has_unit_length and request.HasField("dimensions") and width < self._width
        if request.normalize or is_cut_short:
            vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.float32(1e-12))
        return vectors, response

    async def embed_as_message(self, request: pb.EmbedRequest, caller: Caller) -> pb.EmbedResponse:
        vectors, response = await self.embed(request, caller)

        def fill() -> None:
            for vector in vectors:
                response.embeddings.add(values=vector.tolist())

        # The largest answer has tens of millions of values, and every other call would wait for them.
        if vectors.nbytes > LIGHT_BYTES:
            await off_loop(fill, caller)
        else:
            fill()
        return response

    async def rerank(self, request: pb.RerankRequest, caller: Caller) -> pb.RerankResponse:
        response = pb.RerankResponse()
        with self._call("tandem.rerank", request, response, caller) as observation:
            model = self._check("reranks", request)
            if request.HasField("top_n") and request.top_n < 1:
                raise FieldError("top_n", f"got {request.top_n}; must be at least 1")
            logits = (await self._run(request, self._reader.for_reranking, 1, response, caller, observation))[:, 0]
        scores = np.exp(-np.logaddexp(0, -logits)) if model.gives_probability or request.normalize else logits
        # By the logits, which still differ where a sigmoid has rounded to one.
        for index in np.argsort(-logits, kind="stable")[: request.top_n or None]:
            response.results.add(index=index, score=scores[index])
        return response

    @contextmanager
    def _call(self, name: str, request: Any, response: Any, caller: Caller) -> Iterator[Observation]:
        server, outcome = self._stages.server, grpc.StatusCode.CANCELLED
        response.request_id = request.request_id or uuid.uuid4().hex
        observation = Observation(server.observer, name, response.request_id, caller)
        try:
            check_request_id(request.request_id)
            caller.count_request()
            with server.admission.place(size_as_sent(request), key=caller.label):
                yield observation
            outcome = grpc.StatusCode.OK
        except Exception as error:
            outcome = error.code if isinstance(error, RequestError) else grpc.StatusCode.INTERNAL
            raise
        finally:
            self._stages.record(observation, outcome, response.usage if outcome is grpc.StatusCode.OK else None, None)

    def _check(self, task: str, request: pb.EmbedRequest | pb.RerankRequest) -> SentenceModel:
        self.require(task)
        assert self._model is not None
        field, most = _inputs_field(request), self._settings.max_batch_size
        count = len(getattr(request, field))
        if not 0 < count <= most:
            raise FieldError(field, f"got {count} {field}; must be 1 to {most}")
        return self._model

    def _check_answer_size(self, count: int, vector_bytes: int) -> None:
        size, most = count * vector_bytes, self._stages.server.listen.max_unread_megabytes * 2**20
        if size > most:
            problem = f"got {count} inputs, whose embeddings take {size} bytes; an answer may take {most}"
            raise FieldError("inputs", problem)

    def _size_when_joined(self, request: Any) -> int:
        """A prompt or a query is sent once, but goes before every text."""
        assert self._model is not None
        prompt = max([request.options.prompt, *self._model.prompts.values()], key=len)
        repeated = len(prompt) + len(getattr(request, "query", ""))
        return size_as_sent(request) + repeated * len(getattr(request, _inputs_field(request)))

    async def _run(
        self,
        request: Any,
        read: Callable[[Any], Sentences],
        width: int,
        response: Any,
        caller: Caller,
        observation: Observation,
    ) -> Vectors:
        info, adapter = self._engines.require_engine(), self._stages.adapter_of(request.model)
        is_light = self._size_when_joined(request) <= LIGHT_BYTES
        sentences, salt = await off_loop(lambda: (read(request), _salt(request.options)), caller, is_light=is_light)
        if observation.span:
            observation.span.add_phase("preprocess", time.perf_counter() - observation.started)
        usage = response.usage
        usage.truncated_tokens = min(sentences.truncated_tokens, _MOST_COUNTED_TOKENS)
        vectors = np.empty((len(sentences.items), width), np.float32)
        groups = _groups(sentences.items, _STEPS_A_GROUP * int(info.runtime["step_tokens"]))

        async def work() -> None:
            for group in groups:
                message = EngineRequest(
                    request_id=response.request_id, traceparent=caller.traceparent, sender=caller.as_sender()
                )
                message.adapter, message.pooling.unpooled_tokens = adapter, sentences.unpooled_tokens
                if request.HasField("priority"):
                    message.config.priority = request.priority
                for ids, types in sentences.items[group]:
                    given = {"prompt_token_ids": ids, "token_type_ids": types, "cache_salt": salt}
                    message.pooling.inputs.add(decoder_only=given)
                scope_inputs(message, caller)
                relay = self._stages.submit(message, observation, streaming=False)
                try:
                    answer, _ = await relay.take()
                except RequestError as error:
                    raise _in_callers_terms(error, _inputs_field(request), group.start) from None
                finally:
                    relay.cancel()
                vectors[group] = decode_tensor(answer.pooled, "pooled")[:, :width]
                usage.prompt_tokens += answer.usage.prompt_tokens
                usage.cached_tokens += answer.usage.cached_tokens

        engines = max(sum(self._engines.in_use().values()), 1)
        workers = [asyncio.create_task(work()) for _ in range(_GROUPS_AN_ENGINE * engines)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
        return vectors


def _salt(options: Any) -> str | None:
    return short_salt(options.cache_salt) if options.HasField("cache_salt") else None


def _inputs_field(request: pb.EmbedRequest | pb.RerankRequest) -> str:
    return "inputs" if isinstance(request, pb.EmbedRequest) else "documents"


def _in_callers_terms(error: RequestError, field: str, first: int) -> RequestError:
    """An engine counts the inputs of one group, which begins at the caller's `first`."""
    if error.message.startswith(priority := "config.priority: "):
        return FieldError("priority", error.message.removeprefix(priority), error.code)
    found = re.fullmatch(r"pooling\.inputs\[(\d+)\]\S*: (.*)", error.message)
    return FieldError(f"{field}[{first + int(found[1])}]", found[2], error.code) if found else error


def _groups(sentences: list[Sentence], tokens: int) -> Iterator[slice]:
    """Runs of about so many tokens."""
    start = size = 0
    for end, sentence in enumerate(sentences, start=1):
        size += len(sentence.ids)
        if size >= tokens or end == len(sentences):
            yield slice(start, end)
            start, size = end, 0
