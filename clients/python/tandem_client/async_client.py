"""The asyncio client. Its methods are those of Client."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal, Self, Unpack, overload

import grpc

from tandem.chunks import merge_chunks
from tandem.transport import channel_options
from tandem.v1 import generation_pb2 as pb
from tandem.v1.generation_pb2_grpc import GenerationServiceStub
from tandem.v1.inputs_pb2 import ProcessorInputs
from tandem.v1.outputs_pb2 import GenerateResponse
from tandem.values import to_ids
from tandem_client import embeddings, requests
from tandem_client.batches import Batch
from tandem_client.client import DEFAULT_TARGET
from tandem_client.connection import Security, read_access
from tandem_client.embeddings import Embeddings, EmbedInputs, EmbedOptions, Ranking, RerankOptions
from tandem_client.errors import TandemError, translated_errors
from tandem_client.options import Options, PromptOptions
from tandem_client.prompts import Ids, Messages, PromptLike
from tandem_client.requests import Deadline
from tandem_client.results import ModelInfo, Result, read_info, read_result
from tandem_client.sent_media import SentMedia, wants_source


class AsyncStream(AsyncIterator[Result]):
    """The chunks of one answer. The request is sent when the first is asked for.

    Cancelling it, leaving its `async with` block or dropping it frees the server's work.
    """

    def __init__(
        self, start: Callable[[pb.GenerateRequest], Any], prepare: Callable[[], Awaitable[list[pb.GenerateRequest]]]
    ) -> None:
        self._start, self._prepare = start, prepare
        self._attempts: list[pb.GenerateRequest] = []
        self._call: Any = None
        self._chunks: list[GenerateResponse] = []
        self._cancelled = False

    async def __anext__(self) -> Result:
        if self._call is None and not self._cancelled:
            self._attempts = await self._prepare()
        while not self._cancelled:
            if self._call is None:
                self._call = self._start(self._attempts.pop(0))
            try:
                with translated_errors():
                    response = await self._call.read()
            except TandemError as error:
                if not (self._attempts and wants_source(error)):
                    raise
                self._call = None
                continue
            except asyncio.CancelledError:
                # gRPC raises this both when the task is cancelled and when only the call is.
                task = asyncio.current_task()
                if not self._cancelled or (task and task.cancelling()):
                    raise
                break
            if response is grpc.aio.EOF:
                break
            self._chunks.append(response)
            return read_result(response)
        raise StopAsyncIteration

    async def result(self) -> Result:
        """Reads to the end, and joins all the chunks, those read earlier too."""
        async for _ in self:
            pass
        return read_result(merge_chunks(self._chunks))

    def cancel(self) -> None:
        self._cancelled = True
        if self._call is not None:
            self._call.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        # Its event loop may be closed by now.
        with suppress(RuntimeError):
            self.cancel()


class AsyncClient:
    """One connection, for the event loop that first uses it."""

    def __init__(
        self,
        target: str = DEFAULT_TARGET,
        *,
        timeout: float | None = None,
        model: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
        metadata: Sequence[tuple[str, str]] = (),
        **security: Unpack[Security],
    ) -> None:
        credentials, metadata = read_access(security, credentials, metadata)
        self._target, self._credentials = str(target), credentials
        self._channel: grpc.aio.Channel | None = None
        self._timeout, self._model, self._metadata = timeout, model, tuple(metadata)
        self._sent = SentMedia()

    async def generate(self, prompt: "PromptLike | None" = None, **options: Unpack[Options]) -> Result:
        """With no prompt at all, starts from the BOS token."""
        deadline = Deadline(options, self._timeout)
        request = await self._completed(requests.build_request(prompt, options, self._model), deadline)
        return read_result(await self._send(self._stub.Generate, request, deadline))

    async def chat(self, messages: Messages, **options: Unpack[Options]) -> Result:
        return await self.generate({"messages": messages}, **options)

    def stream(self, prompt: "PromptLike | None" = None, **options: Unpack[Options]) -> AsyncStream:
        """Takes all that `generate` does, and a list of messages."""
        deadline = Deadline(options, self._timeout)
        request = requests.build_request(prompt, options, self._model)

        async def prepare() -> list[pb.GenerateRequest]:
            return self._sent.attempts(await self._completed(request, deadline))

        return AsyncStream(lambda attempt: self._start(self._stub.GenerateStream, attempt, deadline), prepare)

    @overload
    async def generate_batch(
        self, prompts: Any = None, *, return_exceptions: Literal[False] = False, **options: Unpack[Options]
    ) -> list[Result]: ...

    @overload
    async def generate_batch(
        self, prompts: Any = None, *, return_exceptions: bool, **options: Unpack[Options]
    ) -> list[Result | TandemError]: ...

    async def generate_batch(
        self, prompts: Any = None, *, return_exceptions: bool = False, **options: Unpack[Options]
    ) -> Sequence[Result | TandemError]:
        """Results come in the order of the prompts. The first failure cancels the rest, unless `return_exceptions`."""
        deadline = Deadline(options, self._timeout)
        members = requests.build_batch(prompts, options, self._model)
        batch = Batch(members, self._sent, return_exceptions=return_exceptions)
        for request in batch.rounds():
            call = self._start(self._stub.GenerateBatch, request, deadline)
            try:
                with translated_errors():
                    async for reply in call:
                        batch.receive(reply)
            finally:
                call.cancel()
        return batch.results()

    async def embed(self, inputs: EmbedInputs, **options: Unpack[EmbedOptions]) -> Embeddings:
        """Takes a text, token ids, or a list of those."""
        request, is_single = embeddings.build_embed(inputs, options, self._model)
        response = await self._call(self._stub.Embed, request, Deadline(options, self._timeout))
        return embeddings.read_embeddings(response, is_single=is_single)

    async def rerank(self, query: str, documents: Sequence[str], **options: Unpack[RerankOptions]) -> Ranking:
        request = embeddings.build_rerank(query, documents, options, self._model)
        response = await self._call(self._stub.Rerank, request, Deadline(options, self._timeout))
        return embeddings.read_ranking(response, request)

    async def preprocess(self, prompt: "PromptLike | None" = None, **options: Unpack[PromptOptions]) -> ProcessorInputs:
        """The result can be stored, and given to `generate` in place of the prompt."""
        request, deadline = requests.build_preprocess(prompt, options, self._model), Deadline(options, self._timeout)
        inputs: ProcessorInputs = (await self._send(self._stub.Preprocess, request, deadline)).inputs
        return inputs

    async def detokenize(
        self, token_ids: Ids, *, keep_special_tokens: bool = False, timeout: float | None = None
    ) -> str:
        request = pb.DetokenizeRequest(
            token_ids=to_ids(token_ids, "token_ids"), keep_special_tokens=keep_special_tokens, model=self._model
        )
        reply = await self._call(self._stub.Detokenize, request, Deadline({"timeout": timeout}, self._timeout))
        return str(reply.text)

    async def info(self, *, timeout: float | None = None) -> ModelInfo:
        return await self._info(Deadline({"timeout": timeout}, self._timeout))

    async def close(self) -> None:
        if self._channel is not None:
            await self._channel.close(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @cached_property
    def _stub(self) -> GenerationServiceStub:
        # A channel belongs to the loop that is running when it is made, so the constructor must not make it.
        if self._credentials is None:
            self._channel = grpc.aio.insecure_channel(self._target, channel_options(self._target))
        else:
            self._channel = grpc.aio.secure_channel(self._target, self._credentials, channel_options(self._target))
        return GenerationServiceStub(self._channel)

    async def _info(self, deadline: Deadline) -> ModelInfo:
        return read_info(await self._call(self._stub.GetModelInfo, pb.GetModelInfoRequest(model=self._model), deadline))

    async def _completed(self, request: pb.GenerateRequest, deadline: Deadline) -> pb.GenerateRequest:
        if requests.lacks_prompt(request):
            requests.start_from_bos(request, await self._info(deadline))
        return request

    async def _send(self, method: Any, request: Any, deadline: Deadline) -> Any:
        *light, whole = self._sent.attempts(request)
        for attempt in light:
            try:
                return await self._call(method, attempt, deadline)
            except TandemError as error:
                if not wants_source(error):
                    raise
        return await self._call(method, whole, deadline)

    async def _call(self, method: Any, request: Any, deadline: Deadline) -> Any:
        with translated_errors():
            return await self._start(method, request, deadline)

    def _start(self, method: Any, request: Any, deadline: Deadline) -> Any:
        return method(request, timeout=deadline.left(), metadata=self._metadata)
