"""The path of a request, whichever front it came through: admit, preprocess, submit, relay."""

import secrets
import time
import uuid
from collections.abc import AsyncGenerator, Callable
from contextlib import ExitStack, aclosing, nullcontext
from functools import partial

import grpc
from google.protobuf.message import Message

from preprocess_service.answers.parser import AnswerParser
from preprocess_service.answers.planner import AnswerPlanner
from preprocess_service.answers.text import StreamDecoder, detokenize
from preprocess_service.answers.tools import ToolUse
from preprocess_service.engines.fleet import Engines
from preprocess_service.engines.relay import Relay, RelayLimits
from preprocess_service.metrics import FrontMetrics
from preprocess_service.pooling import Pooling
from preprocess_service.prompts.checks import read_in_range
from preprocess_service.prompts.preprocessor import Preprocessor
from preprocess_service.prompts.tool_choice import apply_tool_choice, uses_tools
from preprocess_service.request_ids import check_request_id
from tandem.checkpoint import Checkpoint
from tandem.errors import FieldError, RequestError
from tandem.security.keys import Caller, scope_inputs
from tandem.serving.parsing import size_as_sent
from tandem.serving.server import Server
from tandem.serving.threads import LIGHT_BYTES, off_loop
from tandem.settings.preprocess import PreprocessSettings
from tandem.telemetry.observing import Observation
from tandem.v1.engine_pb2 import EngineRequest
from tandem.v1.generation_pb2 import DetokenizeRequest, GenerateRequest, GetModelInfoResponse
from tandem.v1.inputs_pb2 import ProcessorInputs, Prompt
from tandem.v1.outputs_pb2 import GenerateResponse, Usage
from tandem.vocabulary import load_vocabulary

# As sent. A list of short sequences takes some thirty times as much on its way to the engine.
_SHARED_COPIES_BYTES = 4 * 2**20


class Pipeline:
    """A front calls `identify` first. The other methods apply the limits, and record metrics, traces and logs."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: PreprocessSettings,
        server: Server,
        engines: Engines,
        metrics: FrontMetrics | None,
    ) -> None:
        tokenizer = checkpoint.load_tokenizer()
        self.vocabulary = load_vocabulary(checkpoint, tokenizer)
        self.server = server
        # What callers may call the model itself, besides what its engines call it.
        self.own_names = {checkpoint.name}
        self._settings, self._engines, self._metrics = settings, engines, metrics
        self._relay_limits = RelayLimits(settings.max_moves, server.listen.max_unread_megabytes * 2**20)
        self._preprocessor = Preprocessor(checkpoint, tokenizer, self.vocabulary, settings, server.listen)
        self.pooling = Pooling(checkpoint, tokenizer, settings, engines, self)
        self._planner = AnswerPlanner(self._preprocessor.conventions, self.vocabulary)

    def identify(self, authorization: str | None, traceparent: str | None = None) -> Caller:
        """Takes the values of those two headers. Raises UNAUTHENTICATED."""
        try:
            return self.server.keys.identify(authorization, traceparent)
        except RequestError as error:
            self.server.observer.results[error.code] += 1
            raise

    def model_info(self) -> GetModelInfoResponse:
        """Raises UNAVAILABLE while there is no engine."""
        return self._engines.require_engine()

    def adapters(self) -> list[str]:
        return self._engines.adapters()

    def adapter_of(self, name: str) -> str:
        """Any name but the model's own is sent as an adapter's, so one that has just gone never gets the bare model."""
        return "" if name in self.own_names or self._engines.calls_its_model(name) else name

    def places_for_batch(self, size: int, shared_bytes: int = 0) -> int:
        """How many requests of a batch run at once. Half of the free places are left to other callers.

        Each has its own copy of the `shared_bytes` while it runs.
        """
        copies = _SHARED_COPIES_BYTES // max(shared_bytes, 1)
        return max(1, min(size, copies, self._settings.batch_concurrency, self.server.admission.room // 2))

    async def preprocess(self, prompt: Prompt, caller: Caller) -> ProcessorInputs:
        with self._place(prompt, caller):
            return await self._preprocess(prompt, "prompt", caller)

    async def tokenize(
        self, request: GenerateRequest, caller: Caller, *, add_generation_prompt: bool = True
    ) -> list[int]:
        """The ids that `stream` would run. They need no engine, and may pass the context."""
        with self._place(request, caller):
            if uses_tools(request):
                await self._choose_tools(request, caller)
            prompt = request.prompt
            return await off_loop(
                lambda: self._preprocessor.tokenize(prompt, caller, add_generation_prompt=add_generation_prompt),
                caller,
                is_light=_is_light(prompt),
            )

    async def detokenize(self, request: DetokenizeRequest, caller: Caller) -> str:
        ids, most = request.token_ids, self._settings.max_prompt_length
        if len(ids) > most:
            raise FieldError("token_ids", f"got {len(ids)} ids; at most {most} are allowed")

        def work() -> str:
            read = read_in_range(ids, len(self.vocabulary.pieces), "token_ids")
            return detokenize(self.vocabulary, read, keep_special_tokens=request.keep_special_tokens)

        with self._place(request, caller):
            return await off_loop(work, caller, is_light=len(ids) <= LIGHT_BYTES)

    async def generate(self, request: GenerateRequest, caller: Caller, *, admitted: bool = False) -> GenerateResponse:
        async with aclosing(self.stream(request, caller, streaming=False, admitted=admitted)) as responses:
            response = await anext(responses)
        response.outputs.sort(key=lambda output: output.index)
        return response

    async def stream(
        self,
        request: GenerateRequest,
        caller: Caller,
        *,
        streaming: bool = True,
        admitted: bool = False,
        on_inputs: Callable[[ProcessorInputs], None] | None = None,
    ) -> AsyncGenerator[GenerateResponse, None]:
        """Closing the generator, or cancelling its task, cancels the request in the engine.

        With `admitted`, the front holds a place for the request already. `on_inputs` is shown the preprocessed prompt.
        """
        request_id = request.request_id or uuid.uuid4().hex
        observation = Observation(self.server.observer, "tandem.generate", request_id, caller)
        outcome = grpc.StatusCode.CANCELLED
        usage = relay = None
        try:
            self.pooling.require("generates")
            caller.count_request()
            with nullcontext() if admitted else self._place(request, caller):
                use = await self._choose_tools(request, caller) if uses_tools(request) else None
                engine_request = await self._for_engine(request, request_id, caller)
                parser = await self._plan(engine_request, request.prompt, use, caller)
                if on_inputs:
                    on_inputs(engine_request.inputs)
                relay = self.submit(engine_request, observation, streaming)
                preprocess_seconds = self._note_preprocessed(observation)
                decoder, last = StreamDecoder(), False
                while not last:
                    response, last = await relay.take()
                    decoder.decode(response, last=last)
                    if parser:
                        parser.parse(response, last=last)
                    response.request_id = request_id
                    if last:
                        response.timings.preprocess_seconds = preprocess_seconds
                        outcome, usage = grpc.StatusCode.OK, response.usage
                    yield response
        except Exception as error:
            outcome = error.code if isinstance(error, RequestError) else grpc.StatusCode.INTERNAL
            raise
        finally:
            if relay:
                relay.cancel()
            self.record(observation, outcome, usage, relay)

    def _place(self, request: Message, caller: Caller) -> ExitStack:
        return self.server.admission.place(size_as_sent(request), key=caller.label)

    async def _choose_tools(self, request: GenerateRequest, caller: Caller) -> ToolUse | None:
        choose = partial(
            apply_tool_choice, request, self._preprocessor.conventions.calls, self._settings.max_prompt_length
        )
        return await off_loop(choose, caller, is_light=_is_light(request.prompt))

    async def _plan(
        self, request: EngineRequest, prompt: Prompt, use: ToolUse | None, caller: Caller
    ) -> AnswerParser | None:
        """Only the grammar of tools can take long."""
        plan = partial(self._planner.plan, request, prompt.chat, use)
        return plan() if use is None else await off_loop(plan, caller, is_light=_is_light(prompt))

    def submit(self, request: EngineRequest, observation: Observation, streaming: bool) -> Relay:
        if observation.span:
            request.traceparent = observation.span.traceparent
        return Relay(request, self._engines, self._relay_limits, observation, self._metrics, streaming=streaming)

    def _note_preprocessed(self, observation: Observation) -> float:
        seconds = time.perf_counter() - observation.started
        if self._metrics:
            self._metrics.preprocess.observe(seconds)
        if observation.span:
            observation.span.add_phase("preprocess", seconds)
        return seconds

    def record(
        self, observation: Observation, outcome: grpc.StatusCode, usage: Usage | None, relay: Relay | None
    ) -> None:
        facts: dict[str, str | int] = {"engine": relay.engine, "moves": relay.moves} if relay else {}
        if usage is not None:
            facts |= {name: getattr(usage, name) for name in ("prompt_tokens", "cached_tokens", "generated_tokens")}
            if self._metrics:
                self._metrics.prompt_tokens += usage.prompt_tokens
                self._metrics.generated_tokens += usage.generated_tokens
                self._metrics.total.observe(time.perf_counter() - observation.started)
        observation.end(outcome, **facts)

    async def _preprocess(self, prompt: Prompt, field: str, caller: Caller) -> ProcessorInputs:
        return await off_loop(
            lambda: self._preprocessor.process(prompt, field, caller), caller, is_light=_is_light(prompt)
        )

    async def _for_engine(self, request: GenerateRequest, request_id: str, caller: Caller) -> EngineRequest:
        check_request_id(request_id)
        if request.WhichOneof("input") is None:
            raise FieldError("prompt", "is not set; a request needs prompt or inputs")
        self._engines.require_engine()
        message = EngineRequest(
            output=request.output,
            request_id=request_id,
            random_key=secrets.randbits(64),
            traceparent=caller.traceparent,
            sender=caller.as_sender(),
            adapter=self.adapter_of(request.model),
        )
        # CopyFrom makes one copy of what may be large, where the constructor makes three.
        message.config.CopyFrom(request.config)
        for prompt, inputs in (("prompt", "inputs"), ("negative_prompt", "negative_inputs")):
            if request.HasField(prompt):
                getattr(message, inputs).CopyFrom(await self._preprocess(getattr(request, prompt), prompt, caller))
            elif request.HasField(inputs):
                getattr(message, inputs).CopyFrom(getattr(request, inputs))
        scope_inputs(message, caller)
        return message


def _is_light(prompt: Prompt) -> bool:
    # ByteSize serializes, so what is known to be large is ruled out first.
    if prompt.media or prompt.HasField("embeds") or prompt.encoder_decoder.encoder.media:
        return False
    messages = prompt.chat.messages
    if len(messages) > 1000 or any(len(message.parts) > 100 for message in messages):
        return False
    if any(part.HasField("media") for message in messages for part in message.parts):
        return False
    return prompt.ByteSize() <= LIGHT_BYTES
