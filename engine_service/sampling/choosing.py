"""Takes or draws one token for each row."""

import math
from functools import partial
from itertools import repeat
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from engine_service.device.selector import Selector
from engine_service.request.draws import TorchDraws
from engine_service.request.work import Choice
from engine_service.sampling.grouping import Group, process
from engine_service.sampling.item import Item, Reader, join_logits
from engine_service.sampling.logprobs import GroupLogprobs
from tandem.errors import FieldError


def choose(items: list[Item], selector: Selector) -> list[Reader]:
    logits = join_logits(items)
    if all(item.work.request.takes_likeliest for item in items):
        known = items[0].best if len(items) == len(items[0].logits) else None
        peaks, tokens = known or selector.best(logits)
        return [Reader(items, partial(_answer, items, None), (peaks, tokens), tokens)]
    groups = process(logits, items, selector, ranked=False)
    return [reader for group in groups for reader in _choose(group, logits, selector)]


def guess(items: list[Item], selector: Selector) -> list[Reader]:
    def answer(probabilities: NDArray[Any], tokens: NDArray[Any]) -> None:
        pairs = list(zip(tokens.tolist(), probabilities.tolist(), strict=True))
        for item in items:
            item.answer = pairs[item.start : item.end]

    return [Reader(items, answer, selector.best(join_logits(items).softmax(-1)))]


def no_token(score: float) -> FieldError:
    """Why a row with this best score has no token to take."""
    if math.isnan(score):
        problem = "the scores hold NaN, from the inputs or a processor; remove_invalid_values drops it"
        return FieldError("config", problem)
    return FieldError("config", "the logits processors forbid every token")


def _choose(group: Group, logits: Tensor, selector: Selector) -> list[Reader]:
    peaks, columns = (group.scores.amax(-1), _draw(group, selector)) if group.samples else selector.best(group.scores)
    logprobs = GroupLogprobs(group, logits, columns[:, None])

    def answer(peak_array: NDArray[Any], token_array: NDArray[Any]) -> None:
        _answer(group.items, logprobs, peak_array, token_array)
        group.use_up_draws()

    chosen = group.token_at(columns[:, None])[:, 0]
    return [*logprobs.readers, Reader(group.items, answer, (peaks, chosen), chosen)]


def _answer(items: list[Item], logprobs: GroupLogprobs | None, peaks: NDArray[Any], tokens: NDArray[Any]) -> None:
    ids = tokens.tolist()
    choices = list(map(Choice, ids, logprobs.of_each(ids) if logprobs else repeat(None)))
    has_failures, row = not peaks.min() > -math.inf, 0
    for item in items:
        end = row + item.count
        item.answer = choices[row:end]
        if has_failures and not (lowest := peaks[row:end].min()) > -math.inf:
            item.error = item.error or no_token(lowest)
        row = end


def _draw(group: Group, selector: Selector) -> Tensor:
    probabilities = group.scores.softmax(-1)
    races, uniforms = [], []
    for item in group.items:
        work, draws = item.work, item.work.request.draws
        if isinstance(draws, TorchDraws):
            # generate() goes on drawing for outputs that have ended.
            indexes = [branch.index for branch in work.branches]
            outputs = max(work.request.options.num_return_sequences, max(indexes) + 1)
            races.append(draws.race(outputs, probabilities.shape[1])[indexes])
        else:
            uniforms += [draws.uniform(*place) for place in item.places()]
    if races:
        return selector.best(probabilities / torch.cat(races))[1]
    return selector.draw(probabilities, uniforms)
