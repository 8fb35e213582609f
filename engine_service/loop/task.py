"""One request inside the engine: its strategy in progress, and what is to be reported of it."""

import time
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine_service.options.options import Mode, Options
from engine_service.options.ranges import check_ids
from engine_service.output.stream import Delta, FinishReason, Logprobs
from engine_service.request.request import Request, Usage
from engine_service.request.work import Choose, Extend, Forward, Likeliest, OutOfCapacity, Rank, Steps, Strategy
from engine_service.scheduling.scheduler import Job
from tandem.errors import RequestError


class Summary(NamedTuple):
    options: Options
    usage: Usage
    generated_tokens: int
    queue_seconds: float
    prefill_seconds: float
    decode_seconds: float


class Report(NamedTuple):
    """What one step has to say of one request. The last has a summary or an error."""

    # Whatever the submitter gave, to know the request by.
    ticket: Any
    deltas: list[Delta]
    prompt_logprobs: list[Logprobs]
    summary: Summary | None = None
    error: RequestError | None = None


class Task(Job):
    def __init__(self, request: Request, strategy: Strategy, ticket: Any) -> None:
        super().__init__(request.sequences)
        self.request, self.ticket = request, ticket
        self.steps = self._run(strategy)
        self.is_custom = request.options.mode is Mode.CUSTOM
        # The logits that have come so far of those it waits for.
        self.logits: list[Tensor] = []
        # What it waits for, if the engine is to go on without the strategy.
        self.extend: Extend | None = None
        self.started_at: float | None = None
        self.prefilled_at: float | None = None

    def evict(self) -> None:
        super().evict()
        self.logits = []

    def take_logits(self) -> Tensor:
        parts, self.logits = self.logits, []
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def report(self, summary: Summary | None = None) -> Report:
        request = self.request
        deltas, scored = list(request.unsent.values()), request.unsent_prompt_logprobs
        request.unsent.clear()
        request.unsent_prompt_logprobs = []
        return Report(self.ticket, deltas, scored, summary)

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

    def check(self, work: object) -> None:
        """A plugin's mistakes must fail its own request here, and not the step that others share."""
        host = self.request.host
        if isinstance(work, Extend):
            work = Forward(work.branch.sequences)
            if len(work.sequences) != 1:
                raise ValueError("Extend needs a branch of one sequence")
        if isinstance(work, Forward):
            sequences, lane = work.sequences, work.sequences[0].lane
            if len(set(sequences)) < len(sequences) or any(not each.belongs_to(self.sequences) for each in sequences):
                raise ValueError("Forward got a sequence twice, or one that was released")
            for sequence in sequences:
                length = len(sequence.tokens)
                if (
                    sequence.lane is not lane
                    or lane.indivisible
                    or type(work.keep) is not int
                    or not 0 < work.keep <= length
                ):
                    raise ValueError("Forward needs sequences of one model, and `keep` from 1 to their length")
                if length + max(sequence.prompt.position_shift, 0) > lane.context_length:
                    raise ValueError(f"a sequence has passed the context of {lane.context_length} tokens")
                new = sequence.tokens[min(sequence.cached, length - work.keep) :]
                if any(type(token) is not int for token in new):
                    raise TypeError("tokens must be of type int")
                check_ids("config.custom_generate", new, host.vocab_size)
            return
        if not isinstance(work, Choose | Rank | Likeliest):
            raise TypeError(
                f"a strategy must yield Forward, Choose, Extend, Rank or Likeliest, not {type(work).__name__}"
            )
        if isinstance(work, Likeliest):
            tensors, rows = [work.logits], len(work.logits)
        else:
            tensors = [part for part in work.logits if part is not None]
            rows = len(work.branches) * (work.depth if isinstance(work, Choose) else 1)
        if not rows or any(part.shape != (rows, host.vocab_size) or part.dtype != torch.float32 for part in tensors):
            raise ValueError(f"{type(work).__name__} needs a float32 row of logits for each branch")
        if isinstance(work, Choose) and work.depth > 1 and not work.request.chooses_ahead:
            raise ValueError("Choose can have a depth only if the request chooses ahead")
        if isinstance(work, Rank):
            if len(work.scores) != rows or work.count < 1:
                raise ValueError("Rank needs a score for each branch, and a count above zero")
            check_ids("config.custom_generate", list(work.bias or ()), host.vocab_size)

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
