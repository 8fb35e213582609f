"""Beam search and beam sampling."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from engine_service.output.stream import FinishReason, Logprobs
from engine_service.request.branch import Branch
from engine_service.request.forward import Logits, OutOfCapacity, Steps, While
from engine_service.request.request import Request
from engine_service.request.work import Candidate, Rank
from tandem.errors import FieldError

# Beams that part early leave most of their tokens to be sent at once, which would hold up the other requests.
_MOST_SENT_A_STEP = 2048


@dataclass
class Hypothesis:
    tokens: list[int]
    # Empty unless the request asked for them.
    logprobs: list[Logprobs]
    # While it runs, the sum of its log-probabilities; once finished, that sum normalised by its length.
    score: float
    finish_reason: FinishReason | None = None


class Beams:
    """The state of one search: the running branches, and the best hypotheses that have finished."""

    def __init__(self, request: Request, width: int, first: Branch) -> None:
        self.request, self.width = request, width
        self.branches = [first]
        self.running = [Hypothesis(first.tokens, [], 0.0)]
        self.finished: list[Hypothesis] = []
        # What the beams took in the last step, even if that step ended the search.
        self.last_tokens: list[int] = []

    def step(self, logits: Logits, bias: Mapping[int, float] | None = None) -> Steps[None]:
        """Extends the branches by one token. None are left once the search is over."""
        request = self.request
        # Enough that a full set goes on even if every branch's best continuations are end tokens.
        count = max(2, 1 + len(request.options.eos_token_id)) * self.width
        scores = [hypothesis.score for hypothesis in self.running]
        candidates: list[Candidate] = yield Rank(request, self.branches, logits, scores, count, bias)
        reasons = self._reasons(candidates)
        for candidate, reason in zip(candidates[: self.width], reasons, strict=False):
            if reason is not None:
                tokens = [*self.branches[candidate.parent].tokens, candidate.token]
                self._finish(Hypothesis(tokens, self._logprobs(candidate), candidate.score), reason)
        survivors = [candidate for candidate, reason in zip(candidates, reasons, strict=False) if reason is None]
        self.last_tokens = [candidate.token for candidate in (survivors or candidates)[: self.width]]
        self._extend(survivors[: self.width] if survivors and self._can_improve(survivors[0]) else [])

    def cut_short(self, reason: FinishReason) -> None:
        for hypothesis in self.running:
            self._finish(hypothesis, reason)
        self._extend([])

    def _reasons(self, candidates: list[Candidate]) -> list[FinishReason | None]:
        """Why each would end, as far as a full set that goes on. Plugins see all of them at once, as in generate()."""
        reasons: list[FinishReason | None] = []
        size = len(candidates) if self.request.criteria else self.width
        while reasons.count(None) < self.width and (some := candidates[len(reasons) : len(reasons) + size]):
            parents = [self.branches[candidate.parent] for candidate in some]
            reasons += self.request.finish_reasons(parents, [candidate.token for candidate in some])
        return reasons

    def _logprobs(self, candidate: Candidate) -> list[Logprobs]:
        return [] if candidate.logprobs is None else [*self.running[candidate.parent].logprobs, candidate.logprobs]

    def _normalized(self, score: float, length: int) -> float:
        with np.errstate(all="ignore"):
            normalized = float(np.float32(score) / np.float32(max(length, 1) ** self.request.options.length_penalty))
        return 0.0 if math.isnan(normalized) else normalized

    def _finish(self, hypothesis: Hypothesis, reason: FinishReason) -> None:
        score = self._normalized(hypothesis.score, len(hypothesis.tokens))
        self.finished.append(Hypothesis(hypothesis.tokens, hypothesis.logprobs, score, reason))
        self.finished.sort(key=lambda finished: -finished.score)
        del self.finished[self.width :]

    def _can_improve(self, best: Candidate) -> bool:
        options = self.request.options
        if len(self.finished) < self.width:
            return True
        if options.early_stopping is True:
            return False
        favours_length = options.early_stopping == "never" and options.length_penalty > 0
        length = self.request.lengths.asked if favours_length else len(self.running[0].tokens) + 1
        return self._normalized(best.score, length) > self.finished[-1].score

    def _extend(self, survivors: list[Candidate]) -> None:
        # A parent's last child takes the parent itself, so that a sole child copies nothing.
        heirs = {candidate.parent: rank for rank, candidate in enumerate(survivors)}
        for index, parent in enumerate(self.branches):
            if index not in heirs:
                parent.release()
        branches, running = [], []
        for rank, candidate in enumerate(survivors):
            parent = self.branches[candidate.parent]
            branch = parent if heirs[candidate.parent] == rank else parent.fork()
            branch.append(candidate.token)
            branches.append(branch)
            running.append(Hypothesis(branch.tokens, self._logprobs(candidate), candidate.score))
        self.branches, self.running = branches, running


class BeamStream:
    """Sends the tokens that every hypothesis agrees on, and at the end the rest of the best ones."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._agreed = 0
        # How many more tokens it may send in this step.
        self._allowance = _MOST_SENT_A_STEP

    def update(self, hypotheses: list[Hypothesis]) -> None:
        first = hypotheses[0]
        for at in range(self._agreed, min(len(hypothesis.tokens) for hypothesis in hypotheses)):
            if any(hypothesis.tokens[at] != first.tokens[at] for hypothesis in hypotheses):
                break
            self._agreed = at + 1
        # An index once used must be finished, and processors can leave a running hypothesis with no token to take.
        certain = sum(
            not self._request.edits_scores or hypothesis.finish_reason is not None for hypothesis in hypotheses
        )
        self._allowance = _MOST_SENT_A_STEP
        for index in range(min(self._request.options.num_return_sequences, max(certain, 1))):
            self._send(index, first, self._agreed)

    def finish(self, hypotheses: list[Hypothesis]) -> None:
        for _ in self.finish_in_steps(hypotheses):
            pass

    def finish_in_steps(self, hypotheses: list[Hypothesis]) -> Steps[None]:
        """As `finish`, but while very many tokens are sent, the other requests go on."""
        if not hypotheses:
            raise FieldError("config", "the logits processors forbid every token")
        best = sorted(hypotheses, key=lambda hypothesis: -hypothesis.score)
        for index, hypothesis in enumerate(best[: self._request.options.num_return_sequences]):
            while not self._send(index, hypothesis, len(hypothesis.tokens)):
                yield While(lambda: False)
                self._allowance = _MOST_SENT_A_STEP
            self._request.output(index).finish(hypothesis.finish_reason or FinishReason.LENGTH, hypothesis.score)

    def _send(self, index: int, hypothesis: Hypothesis, end: int) -> bool:
        """Returns whether the allowance lasted to the end."""
        output = self._request.output(index)
        places = range(len(output.tokens), end)[: self._allowance]
        self._allowance -= len(places)
        for at in places:
            output.emit(hypothesis.tokens[at], hypothesis.logprobs[at] if hypothesis.logprobs else None)
        return len(output.tokens) >= end


def beam_search(request: Request) -> Steps[None]:
    beams, stream = Beams(request, request.options.num_beams, request.branch()), BeamStream(request)
    try:
        while beams.branches:
            stream.update(beams.running + beams.finished)
            yield from beams.step((yield from request.logits(beams.branches)))
    except OutOfCapacity:
        beams.cut_short(FinishReason.CAPACITY)
    yield from stream.finish_in_steps(beams.finished)
