"""One request inside the engine: its strategy in progress, and what is to be reported of it."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from engine_service.options.options import Mode, Options
from engine_service.output.stream import Delta, FinishReason, Logprobs
from engine_service.request.forward import OutOfCapacity, Steps
from engine_service.request.request import Request, Usage
from engine_service.request.work import Extend, Strategy
from engine_service.scheduling.job import Job
from tandem.errors import RequestError


class LayerValues(NamedTuple):
    # None for the encoder's.
    output: int | None
    # Of the answer or its output, such as "hidden_states".
    field: str
    layer: int
    values: NDArray[Any]


class Summary(NamedTuple):
    options: Options
    usage: Usage
    generated_tokens: int
    queue_seconds: float
    prefill_seconds: float
    decode_seconds: float
    # Of a PoolingTask: a row for each of its prompts.
    pooled: NDArray[Any] | None = None
    internals: Sequence[LayerValues] = ()


class Report(NamedTuple):
    """What one step has to say of one request. The last has a summary or an error."""

    # Whatever the submitter gave, to know the request by.
    submission: Any
    deltas: list[Delta]
    prompt_logprobs: list[Logprobs]
    summary: Summary | None = None
    error: RequestError | None = None


class Task(Job):
    def __init__(self, request: Request, strategy: Strategy, submission: Any) -> None:
        super().__init__(request.sequences)
        self.request, self.submission = request, submission
        self.steps = self._run(strategy)
        self.is_custom = request.options.mode is Mode.CUSTOM
        # The logits that have come so far of those it waits for.
        self.logits: list[Tensor] = []
        # What it waits for, if the engine is to go on without the strategy.
        self.extend: Extend | None = None
        self.started_at: float | None = None
        self.prefilled_at: float | None = None
        # The most that it will hold for its summary, where that is far more than the request itself.
        self.answer_bytes = 0

    @property
    def may_run_ahead(self) -> bool:
        """Whether its next step may be launched before its token is known. A plugin might look at the placeholder."""
        work = self.extend
        return work is not None and not self.is_custom and len(work.branch.tokens) + 1 < work.request.lengths.most

    def evict(self) -> None:
        super().evict()
        self.logits = []

    def note_prefill(self, step_started_at: float, *, is_done: bool) -> None:
        self.started_at = self.started_at or step_started_at
        self.prefilled_at = time.monotonic() if is_done else None

    def take_logits(self) -> Tensor:
        parts, self.logits = self.logits, []
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def report(self, summary: Summary | None = None) -> Report:
        request = self.request
        deltas, scored = list(request.unsent.values()), request.unsent_prompt_logprobs
        request.unsent.clear()
        # Only a plugin reads them again, and they take five times what they do in a message.
        if request.output_options.logprobs is not None and not self.is_custom:
            for delta in deltas:
                request.outputs[delta.index].logprobs.clear()
        request.unsent_prompt_logprobs = []
        return Report(self.submission, deltas, scored, summary)

    def summary(self) -> Summary:
        request, now = self.request, time.monotonic()
        started, prefilled = self.started_at or now, self.prefilled_at or now
        generated = sum(len(output.tokens) for output in request.outputs.values())
        return Summary(
            request.options,
            request.usage,
            generated,
            started - request.arrived_at,
            prefilled - started,
            now - prefilled,
        )

    def _run(self, strategy: Strategy) -> Steps[None]:
        request, reason = self.request, FinishReason.LENGTH
        parts = [part for part in (request.prompt, request.prompt.source) if part is not None]
        request.usage.prompt_tokens = sum(len(part.tokens) for part in parts)
        try:
            yield from request.score_prompt()
            if request.lengths.most:
                yield from strategy(request)
        except OutOfCapacity:
            reason = FinishReason.CAPACITY
        for index in range(0 if request.outputs else request.options.num_return_sequences):
            request.output(index)
        for output in request.outputs.values():
            if output.finish_reason is None:
                output.finish(reason)
        request.usage.cached_tokens += sum(part.cached_tokens or 0 for part in parts)
