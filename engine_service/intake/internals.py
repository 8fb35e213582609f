"""Validates a request for hidden states or attention weights."""

from bisect import bisect_right
from typing import Any

from engine_service.loop.internals import NOTHING, Chosen, InternalsTask
from engine_service.models.base import Stack
from engine_service.request.request import Request
from engine_service.request.work import Strategy
from engine_service.resources import Resources
from engine_service.speech.controls import Speech
from engine_service.speech.transcribe import Transcriber
from tandem.errors import FieldError
from tandem.v1.outputs_pb2 import OutputOptions

_STATES, _ATTENTIONS = "output_hidden_states", "output_attentions"
# A speech model's prompt gains its language, its task and whether it has timestamps.
_CONTROL_TOKENS = 3


def asks_for_internals(options: OutputOptions) -> bool:
    return options.HasField("output_hidden_states") or options.HasField("output_attentions")


class _Layers:
    """What one stack can give."""

    def __init__(self, stack: Stack) -> None:
        attentions = [each for each in stack.dry_run().attentions if each.heads]
        self._hidden_size = stack.hidden_size
        self._own = [each for each in attentions if not each.reads_source]
        self._cross = [each for each in attentions if each.reads_source]
        self.counts = {_STATES: stack.layer_count + 1, _ATTENTIONS: len(self._own)}

    def choose(self, asked: dict[str, list[int]]) -> Chosen:
        states, attentions = (self._among(asked.get(name), self.counts[name]) for name in (_STATES, _ATTENTIONS))
        cross = {layer: self._cross[layer] for layer in attentions} if self._cross else {}
        return Chosen(self._hidden_size, states, {layer: self._own[layer] for layer in attentions}, cross)

    @staticmethod
    def _among(indexes: list[int] | None, count: int) -> list[int]:
        if indexes is None:
            return []
        return sorted({index % count for index in indexes or range(count) if -count <= index < count})


class InternalsIntake:
    def __init__(self, resources: Resources, max_answer_bytes: int) -> None:
        model = resources.main.model
        self._resources, self._max_bytes = resources, max_answer_bytes
        self._decoder, self._encoder = _Layers(model.decoder), model.encoder and _Layers(model.encoder)

    def accept(self, options: OutputOptions, request: Request, strategy: Strategy, submission: Any) -> InternalsTask:
        asked = {field.name: value for field, value in options.ListFields() if field.name in (_STATES, _ATTENTIONS)}
        asked = {name: list(layers.indexes) for name, layers in asked.items()}
        source = request.prompt.source
        encoder = self._encoder if source is not None and not source.is_encoded else None
        for name, indexes in asked.items():
            self._check_served(name, request, strategy)
            count = max(stack.counts[name] for stack in (self._decoder, encoder) if stack)
            for index in indexes:
                if not -count <= index < count:
                    raise FieldError(f"output.{name}", f"got {index}; must be {-count} to {count - 1}")
        chosen = self._decoder.choose(asked), encoder.choose(asked) if encoder else NOTHING
        size = self._checked_size(f"output.{_ATTENTIONS if _ATTENTIONS in asked else _STATES}", request, *chosen)
        task = InternalsTask(request, strategy, submission, *chosen)
        task.answer_bytes = size
        return task

    def _check_served(self, name: str, request: Request, strategy: Strategy) -> None:
        settings = self._resources.settings
        if isinstance(strategy, Transcriber) and (strategy.has_segments or not request.lengths.most):
            problem = "a speech model gives them only for one window, with no timestamps or thresholds"
        elif settings.tensor_parallel > 1 and name == _ATTENTIONS:
            problem = "under --tensor-parallel no rank has all the heads"
        elif settings.tensor_parallel > 1 and request.host.device.type == "cuda" and not settings.eager:
            problem = "under --tensor-parallel on GPUs it needs --eager"
        else:
            return
        raise FieldError(f"output.{name}", f"is set, but {problem}")

    def _checked_size(self, field: str, request: Request, decoder: Chosen, encoder: Chosen) -> int:
        """By the longest that the outputs may be, so that no request fails after it has been generated."""
        prompt = request.prompt
        prompt_rows, most = len(prompt.tokens), request.lengths.most
        if (speech := self._resources.speech) is not None:
            prompt_rows, most = _spoken_lengths(speech, request)
        source_rows = len(prompt.source.tokens) if prompt.source else 0

        def size(new_tokens: int) -> int:
            each = decoder.bytes_for(prompt_rows + max(new_tokens - 1, 0), source_rows)
            return each * request.options.num_return_sequences + encoder.bytes_for(source_rows)

        if size(most) > self._max_bytes:
            fitting = bisect_right(range(1, most), self._max_bytes, key=size)
            remedy = f"set max_new_tokens to {fitting} or less" if fitting else "send a shorter prompt"
            problem = f"with {most} new tokens the answer would take {size(most)} bytes, and it may take"
            raise FieldError(field, f"{problem} {self._max_bytes}; choose fewer layers, or {remedy}")
        return size(most)


def _spoken_lengths(speech: Speech, request: Request) -> tuple[int, int]:
    """The most that a window's prompt and its output may have. Here max_length counts only the output."""
    options, context = request.options, request.host.lane.context_length
    assert options.transcription is not None
    preamble = speech.preamble(speech.prompt_ids(options.transcription.initial_prompt or ""))
    rows = min(len(preamble), context // 2) + len(request.prompt.tokens)
    return rows + _CONTROL_TOKENS, min(options.max_new_tokens or options.max_length or context, context - rows)
