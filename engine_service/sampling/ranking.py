"""Finds or draws the best continuations of a request's branches.

The device shortlists some columns of each row, and the host merges each request's rows. Ties go to the
earlier branch and then the lower id, so that the answer does not depend on the other requests.
"""

import math
import operator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine_service.device.reductions import top_in_order
from engine_service.device.selector import Selector
from engine_service.device.transfer import column_of
from engine_service.request.draws import TorchDraws
from engine_service.request.work import Candidate, Rank
from engine_service.sampling.choosing import no_token
from engine_service.sampling.grouping import Group, process
from engine_service.sampling.item import Item, Reader, join_logits
from engine_service.sampling.logprobs import GroupLogprobs
from engine_service.sampling.row_blocks import by_row_blocks

# transformers scores the beams that its first step lacks with this.
_ABSENT_BEAM = -1e9
# remove_invalid_values gives forbidden tokens the lowest float instead of minus infinity.
_FORBIDDEN = float(np.finfo(np.float32).min) / 2


def rank(items: list[Item], selector: Selector) -> list[Reader]:
    logits = join_logits(items)
    return [reader for group in process(logits, items, selector, ranked=True) for reader in _rank(group, logits)]


def _rank(group: Group, logits: Tensor) -> list[Reader]:
    width = min(max(operator.index(item.work.count) for item in group.items), group.scores.shape[1])
    branch_scores = np.array([score for item in group.items for score in item.work.scores], np.float32)[:, None]
    if group.samples:
        drawn = [_race(item.work, group.scores[span], width) for item, span in group.spans()]
        keys, columns = (torch.cat(parts) for parts in zip(*drawn, strict=True))
    else:
        scores = group.scores
        keys, columns = by_row_blocks(lambda rows: top_in_order(scores[rows], width), len(scores), scores)
    logprobs = GroupLogprobs(group, logits, columns)

    def answer(key_array: NDArray[Any], scores: NDArray[Any], tokens: NDArray[Any]) -> None:
        with np.errstate(all="ignore"):
            totals = scores + branch_scores
        ranked_by = key_array if group.samples else totals
        for item, span in group.spans():
            # A shortlist is as long as the batch's longest, and a request sees only as much as it would alone.
            own = span, slice(item.work.count)
            if np.isnan(totals[own]).any():
                item.error = item.error or no_token(math.nan)
            candidates = []
            for parent, column in _best_places(ranked_by[own], tokens[own], item.work.count):
                row = span.start + parent
                if totals[row, column] > _FORBIDDEN and key_array[row, column] > -np.inf:
                    token = int(tokens[row, column])
                    found = logprobs.of(row, column, token)
                    candidates.append(Candidate(float(totals[row, column]), parent, token, found))
            item.answer = sorted(candidates, key=lambda candidate: -candidate.score)
        group.use_up_draws()

    shortlist = keys, group.scores.gather(1, columns), group.token_at(columns)
    return [*logprobs.readers, Reader(group.items, answer, shortlist)]


def _best_places(keys: NDArray[Any], tokens: NDArray[Any], count: int) -> list[tuple[int, int]]:
    """The row and the column of each of the highest keys."""
    width, costs = keys.shape[1], -keys.ravel()
    places = np.arange(len(costs))
    if len(costs) > 16 * count:
        # Only what can be among them is sorted, and nothing that is forbidden.
        places = places[~(costs > np.partition(costs, count - 1)[count - 1]) & (costs != np.inf)]
    order = np.lexsort((tokens.ravel()[places], places // width, costs[places]))
    return [divmod(place, width) for place in places[order[:count]].tolist()]


def _race(work: Rank, scores: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Draws without replacement. Returns keys and columns, `width` a row; the highest keys are the ones drawn."""
    totals, draws = scores + column_of(work.scores, scores), work.request.draws
    if not isinstance(draws, TorchDraws):
        return top_in_order(totals - draws.exponentials(len(work.branches[0].tokens), totals).log(), width)
    # Exactly as generate() does it, on the same shape, since probabilities that underflow to zero tie.
    absent = (scores[:1] + _ABSENT_BEAM).expand(max(work.request.options.num_beams - len(scores), 0), -1)
    probabilities = torch.cat([totals, absent]).view(1, -1).softmax(-1)
    speeds = probabilities / draws.race(*probabilities.shape)
    drawn = torch.full((speeds.shape[1],), -torch.inf)
    drawn[speeds.topk(min(work.count, speeds.shape[1])).indices[0]] = 0.0
    return top_in_order(drawn[: scores.numel()].view_as(scores), width)
