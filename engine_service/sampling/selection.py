"""Answers the Choose, Extend, Rank and Likeliest of all requests together."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine_service.output.scores import alternatives, best, to_host, top
from engine_service.output.stream import Logprobs
from engine_service.request.draws import TorchDraws
from engine_service.request.work import Candidate, Choice, Choose, Extend, Likeliest, Rank
from engine_service.sampling.grouping import Group, process
from engine_service.sampling.processing import Item
from tandem.errors import FieldError

# transformers scores the beams that its first step lacks with this.
_ABSENT_BEAM = -1e9
# remove_invalid_values gives forbidden tokens the lowest float instead of minus infinity.
_FORBIDDEN = float(np.finfo(np.float32).min) / 2


class _Readback:
    """Defers everything that needs values from the device, so that one copy serves it all."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Callable[..., None], tuple[Tensor, ...]]] = []

    def then(self, use: Callable[..., None], *tensors: Tensor) -> None:
        self._waiting.append((use, tensors))

    def run(self) -> None:
        if self._waiting:
            arrays = iter(to_host(*(tensor for _, tensors in self._waiting for tensor in tensors)))
            for use, tensors in self._waiting:
                use(*(next(arrays) for _ in tensors))


class _Logprobs:
    """For the rows of a group that asked: the log-probabilities of some of their columns, and the likeliest."""

    def __init__(self, group: Group, logits: Tensor, columns: Tensor, readback: _Readback) -> None:
        self._rows: dict[int, tuple[NDArray[Any], list[tuple[int, float]]]] = {}
        self.are_asked = any(item.work.request.output_options.logprobs is not None for item in group.items)
        spans = group.spans() if self.are_asked else []
        asking = [(item, span) for item, span in spans if item.work.request.output_options.logprobs is not None]
        for processed in (False, True):
            members = [pair for pair in asking if pair[0].work.request.output_options.processed_logprobs == processed]
            if not members:
                continue
            rows = [row for _, span in members for row in range(span.start, span.stop)]
            counts = [
                item.work.request.output_options.logprobs or 0
                for item, _ in members
                for _ in range(item.start, item.end)
            ]
            if processed:
                logprobs, places = group.scores[rows].log_softmax(-1), columns[rows]
            else:
                own = [row for item, _ in members for row in range(item.start, item.end)]
                logprobs, places = logits[own].log_softmax(-1), group.token_at(columns)[rows]
            values, likeliest = top(logprobs, max(counts))
            if processed and group.tokens is not None:
                likeliest = group.tokens[rows].gather(1, likeliest)
            readback.then(self._keeper(rows, counts), logprobs.gather(1, places), values, likeliest)

    def of(self, row: int, column: int, token: int) -> Logprobs | None:
        found = self._rows.get(row)
        return None if found is None else Logprobs(token, float(found[0][column]), found[1])

    def _keeper(self, rows: list[int], counts: list[int]) -> Callable[..., None]:
        def keep(own: NDArray[Any], values: NDArray[Any], tokens: NDArray[Any]) -> None:
            for index, (row, count) in enumerate(zip(rows, counts, strict=True)):
                self._rows[row] = own[index], alternatives(values[index], tokens[index], count)

        return keep


def select(
    works: Sequence[Choose | Rank | Likeliest],
    whole: Tensor | None = None,
    extends: Sequence[Extend] = (),
    next_logits: Tensor | None = None,
) -> list[Any]:
    """Returns the answer to each of `works` and then of `extends`, or the exception that fails its request.

    `whole` is the logits of all `works` in one tensor, if the caller has them so.
    `next_logits` has a row for each Extend, which is answered as a Choose of one row is.
    """
    answers: dict[int, Any] = {}
    readback = _Readback()
    for kind, answer in ((Choose, _choose), (Rank, _rank)):
        items, parts, row = [], [], 0
        for work in works:
            if isinstance(work, kind):
                items.append(Item(work, row, row := row + work.logits.values.shape[0], work.logits.negative))
                parts.append(work.logits.values)
        if items:
            logits = whole if whole is not None and len(items) == len(works) else _joined(parts)
            for group in process(logits, items, ranked=kind is Rank):
                answer(group, logits, readback, answers)
    if next_logits is not None:
        for group in process(next_logits, [Item(work, row, row + 1) for row, work in enumerate(extends)], ranked=False):
            _choose(group, next_logits, readback, answers)
    if guesses := [work for work in works if isinstance(work, Likeliest)]:
        _guess(guesses, readback, answers)
    readback.run()
    return [answers[id(work)] for work in (*works, *extends)]


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)


def _no_token(score: float) -> FieldError:
    if math.isnan(score):
        return FieldError(
            "config", "the scores hold NaN, from the inputs or a processor; remove_invalid_values drops it"
        )
    return FieldError("config", "the logits processors forbid every token")


def _guess(works: list[Likeliest], readback: _Readback, answers: dict[int, Any]) -> None:
    def answer(probabilities: NDArray[Any], tokens: NDArray[Any]) -> None:
        pairs = zip(tokens.tolist(), probabilities.tolist(), strict=True)
        for work in works:
            answers[id(work)] = [next(pairs) for _ in range(len(work.logits))]

    readback.then(answer, *best(_joined([work.logits for work in works]).softmax(-1)))


def _choose(group: Group, logits: Tensor, readback: _Readback, answers: dict[int, Any]) -> None:
    if group.items[0].work.request.options.samples:
        peaks, columns = group.scores.amax(-1), _draw(group)
    else:
        peaks, columns = best(group.scores)
    columns = columns[:, None]
    logprobs = _Logprobs(group, logits, columns, readback)

    def answer(peak_array: NDArray[Any], token_array: NDArray[Any]) -> None:
        tokens, stuck, row = token_array[:, 0].tolist(), np.flatnonzero(~(peak_array > -np.inf)).tolist(), 0
        if isinstance(group.items[0].work, Extend) and not (stuck or logprobs.are_asked):
            for item, token in zip(group.items, tokens, strict=True):
                answers[id(item.work)] = item.error or [(token, None)]
            return
        for item in group.items:
            rows = range(row, row := row + item.end - item.start)
            if stuck and not item.error:
                item.error = next((_no_token(peak_array[index]) for index in stuck if index in rows), None)
            answers[id(item.work)] = item.error or [Choice(tokens[at], logprobs.of(at, 0, tokens[at])) for at in rows]

    readback.then(answer, peaks, group.token_at(columns))


def _draw(group: Group) -> Tensor:
    probabilities = group.scores.softmax(-1)
    races, uniforms = [], []
    for item in group.items:
        work, draws = item.work, item.work.request.draws
        assert not isinstance(work, Rank)
        if isinstance(draws, TorchDraws):
            # generate() goes on drawing for outputs that have ended.
            indexes = [branch.index for branch in work.branches]
            race = draws.race(max(work.request.options.num_return_sequences, max(indexes) + 1), probabilities.shape[1])
            races.append(race[indexes])
        else:
            for branch in work.branches:
                uniforms += [[draws.uniform(branch.index, len(branch.tokens) + ahead)] for ahead in range(work.depth)]
    if races:
        return best(probabilities / _joined(races))[1]
    cumulative = probabilities.cumsum(-1)
    columns = torch.searchsorted(cumulative, cumulative.new_tensor(uniforms) * cumulative[:, -1:], right=True)
    columns = columns.clamp_(max=cumulative.shape[1] - 1)
    # Rounding in the sums must never select a token that was removed.
    possible = probabilities.gather(1, columns)[:, 0] > 0
    return torch.where(possible, columns[:, 0], best(probabilities)[1])


def _rank(group: Group, logits: Tensor, readback: _Readback, answers: dict[int, Any]) -> None:
    """The device shortlists some columns of each row, and the host merges each request's rows."""
    works = [item.work for item in group.items if isinstance(item.work, Rank)]
    count = min(max(work.count for work in works), group.scores.shape[1])
    if works[0].request.options.samples:
        drawn = [_race(work, group.scores[span], count) for work, (_, span) in zip(works, group.spans(), strict=True)]
        keys, columns = (_joined(list(parts)) for parts in zip(*drawn, strict=True))
        scores = group.scores.gather(1, columns)
    else:
        scores, columns = top(group.scores, count)
        keys = scores
    logprobs = _Logprobs(group, logits, columns, readback)

    def answer(all_keys: NDArray[Any], all_scores: NDArray[Any], tokens: NDArray[Any]) -> None:
        for work, (item, span) in zip(works, group.spans(), strict=True):
            with np.errstate(all="ignore"):
                totals = (all_scores[span] + np.array(work.scores, np.float32)[:, None]).ravel()
            order = np.argsort(-(all_keys[span].ravel() if work.request.options.samples else totals), kind="stable")
            candidates = []
            for place in order[: work.count].tolist():
                parent, column = divmod(place, count)
                if totals[place] > _FORBIDDEN and all_keys[span.start + parent, column] > -np.inf:
                    token = int(tokens[span.start + parent, column])
                    found = logprobs.of(span.start + parent, column, token)
                    candidates.append(Candidate(float(totals[place]), parent, token, found))
            candidates.sort(key=lambda candidate: -candidate.score)
            answers[id(work)] = item.error or (_no_token(math.nan) if np.isnan(totals).any() else candidates)

    readback.then(answer, keys, scores, group.token_at(columns))


def _race(work: Rank, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Draws without replacement. Returns keys and columns, `count` a row; the highest keys are the ones drawn."""
    totals, draws = scores + scores.new_tensor(work.scores)[:, None], work.request.draws
    if not isinstance(draws, TorchDraws):
        return top(totals - draws.exponentials(len(work.branches[0].tokens), totals).log(), count)
    # Exactly as generate() does it, on the same shape, since probabilities that underflow to zero tie.
    absent = (scores[:1] + _ABSENT_BEAM).expand(max(work.request.options.num_beams - len(scores), 0), -1)
    probabilities = torch.cat([totals, absent]).view(1, -1).softmax(-1)
    winners = (
        (probabilities / draws.race(*probabilities.shape)).topk(min(work.count, probabilities.shape[1])).indices[0]
    )
    drawn = torch.full((probabilities.shape[1],), -torch.inf)
    drawn[winners] = 0.0
    return top(drawn[: scores.numel()].view_as(scores), count)
