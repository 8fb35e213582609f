"""The blocking client."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, Self, Unpack, overload

import grpc

from tandem.chunks import merge_chunks
from tandem.transport import DEFAULT_PORT, channel_options
from tandem.v1 import generation_pb2 as pb
from tandem.v1.generation_pb2_grpc import GenerationServiceStub
from tandem.v1.inputs_pb2 import ProcessorInputs
from tandem.v1.outputs_pb2 import GenerateResponse
from tandem.values import to_ids
from tandem_client import embeddings, requests
from tandem_client.batches import Batch
from tandem_client.connection import Security, read_access
from tandem_client.embeddings import Embeddings, EmbedInputs, EmbedOptions, Ranking, RerankOptions
from tandem_client.errors import TandemError, translated_errors
from tandem_client.options import Options, PromptOptions
from tandem_client.prompts import Ids, Messages, PromptLike
from tandem_client.requests import Deadline
from tandem_client.results import ModelInfo, Result, read_info, read_result
from tandem_client.sent_media import SentMedia, wants_source

DEFAULT_TARGET = f"127.0.0.1:{DEFAULT_PORT}"


class Stream(Iterator[Result]):
    """The chunks of one answer. Cancelling it, leaving its `with` block or dropping it frees the server's work."""

    def __init__(self, start: Callable[[pb.GenerateRequest], Any], attempts: list[pb.GenerateRequest]) -> None:
        self._start, self._attempts = start, attempts
        self._call = start(attempts.pop(0))
        self._chunks: list[GenerateResponse] = []
        self._cancelled = False

    def __next__(self) -> Result:
        while not self._cancelled:
            try:
                with translated_errors():
                    response = next(self._call, None)
            except TandemError as error:
                if self._attempts and wants_source(error):
                    self._call = self._start(self._attempts.pop(0))
                elif not self._cancelled:
                    raise
                continue
            if response is None:
                break
            self._chunks.append(response)
            return read_result(response)
        raise StopIteration

    def result(self) -> Result:
        """Reads to the end, and joins all the chunks, those read earlier too."""
        for _ in self:
            pass
        return read_result(merge_chunks(self._chunks))

    def cancel(self) -> None:
        self._cancelled = True
        self._call.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


class Client:
    """One connection, which any number of threads may share.

    `timeout` is the default for every call. `model` chooses among the server's; one that it lacks is NOT_FOUND.
    `api_key` and the `tls` options are those of Security. `credentials` and `metadata` are for what they cannot say.
    """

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
        options = channel_options(str(target))
        if credentials is None:
            self._channel = grpc.insecure_channel(str(target), options)
        else:
            self._channel = grpc.secure_channel(str(target), credentials, options)
        self._stub = GenerationServiceStub(self._channel)
        self._timeout, self._model, self._metadata = timeout, model, tuple(metadata)
        self._sent = SentMedia()

    def generate(self, prompt: "PromptLike | None" = None, **options: Unpack[Options]) -> Result:
        """With no prompt at all, starts from the BOS token."""
        deadline = Deadline(options, self._timeout)
        return read_result(self._send(self._stub.Generate, self._request(prompt, options, deadline), deadline))

    def chat(self, messages: Messages, **options: Unpack[Options]) -> Result:
        return self.generate({"messages": messages}, **options)

    def stream(self, prompt: "PromptLike | None" = None, **options: Unpack[Options]) -> Stream:
        """Takes all that `generate` does, and a list of messages."""
        deadline = Deadline(options, self._timeout)
        attempts = self._sent.attempts(self._request(prompt, options, deadline))
        return Stream(lambda request: self._start(self._stub.GenerateStream, request, deadline), attempts)

    @overload
    def generate_batch(
        self, prompts: Any = None, *, return_exceptions: Literal[False] = False, **options: Unpack[Options]
    ) -> list[Result]: ...

    @overload
    def generate_batch(
        self, prompts: Any = None, *, return_exceptions: bool, **options: Unpack[Options]
    ) -> list[Result | TandemError]: ...

    def generate_batch(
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
                    for reply in call:
                        batch.receive(reply)
            finally:
                call.cancel()
        return batch.results()

    def embed(self, inputs: EmbedInputs, **options: Unpack[EmbedOptions]) -> Embeddings:
        """Takes a text, token ids, or a list of those."""
        request, is_single = embeddings.build_embed(inputs, options, self._model)
        response = self._start(self._stub.Embed, request, Deadline(options, self._timeout))
        return embeddings.read_embeddings(response, is_single=is_single)

    def rerank(self, query: str, documents: Sequence[str], **options: Unpack[RerankOptions]) -> Ranking:
        request = embeddings.build_rerank(query, documents, options, self._model)
        response = self._start(self._stub.Rerank, request, Deadline(options, self._timeout))
        return embeddings.read_ranking(response, request)

    def preprocess(self, prompt: "PromptLike | None" = None, **options: Unpack[PromptOptions]) -> ProcessorInputs:
        """The result can be stored, and given to `generate` in place of the prompt."""
        request, deadline = requests.build_preprocess(prompt, options, self._model), Deadline(options, self._timeout)
        inputs: ProcessorInputs = self._send(self._stub.Preprocess, request, deadline).inputs
        return inputs

    def detokenize(self, token_ids: Ids, *, keep_special_tokens: bool = False, timeout: float | None = None) -> str:
        request = pb.DetokenizeRequest(
            token_ids=to_ids(token_ids, "token_ids"), keep_special_tokens=keep_special_tokens, model=self._model
        )
        return str(self._start(self._stub.Detokenize, request, Deadline({"timeout": timeout}, self._timeout)).text)

    def info(self, *, timeout: float | None = None) -> ModelInfo:
        return self._info(Deadline({"timeout": timeout}, self._timeout))

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _info(self, deadline: Deadline) -> ModelInfo:
        return read_info(self._start(self._stub.GetModelInfo, pb.GetModelInfoRequest(model=self._model), deadline))

    def _request(self, prompt: Any, options: Options, deadline: Deadline) -> pb.GenerateRequest:
        request = requests.build_request(prompt, options, self._model)
        if requests.lacks_prompt(request):
            requests.start_from_bos(request, self._info(deadline))
        return request

    def _send(self, method: Any, request: Any, deadline: Deadline) -> Any:
        *light, whole = self._sent.attempts(request)
        for attempt in light:
            try:
                return self._start(method, attempt, deadline)
            except TandemError as error:
                if not wants_source(error):
                    raise
        return self._start(method, whole, deadline)

    def _start(self, method: Any, request: Any, deadline: Deadline) -> Any:
        with translated_errors():
            return method(request, timeout=deadline.left(), metadata=self._metadata)
