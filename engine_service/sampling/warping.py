"""Temperature and the truncations of sampling, in transformers' order, for all requests at once.

Each truncation takes rows of scores and a column of settings, and returns which entries to remove. None of
them looks at token ids, so they also work on rows that top-k has narrowed to a few candidates.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine_service.options.options import Options
from engine_service.output.scores import top

_TOP_H_CANDIDATES = 100
_FLOAT32_MAX = torch.finfo(torch.float32).max
# Dividing by less would turn every score into an infinity.
_LEAST_TEMPERATURE = 1e-30


class Row(NamedTuple):
    options: Options
    # However tight the truncations, this many tokens survive. Beams need some that are not end tokens.
    keep: int

    @property
    def top_k(self) -> int:
        return max(self.options.top_k, self.keep) if self.options.top_k else 0


def _kth_best(scores: Tensor, ranks: list[int]) -> Tensor:
    ranks = [min(rank, scores.shape[1]) for rank in ranks]
    return top(scores, max(ranks))[0].gather(1, torch.tensor(ranks, device=scores.device)[:, None] - 1)


def _entropy(logits: Tensor) -> Tensor:
    logprobs = logits - logits.logsumexp(-1, keepdim=True)
    return -(logprobs.clamp(min=-_FLOAT32_MAX) * logprobs.softmax(-1)).sum(-1, keepdim=True)


def _top_h(scores: Tensor, share: Tensor, _: list[int]) -> Tensor:
    values, places = top(scores, _TOP_H_CANDIDATES)
    probabilities = (values - values.logsumexp(-1, keepdim=True)).softmax(-1)
    kept = (-probabilities * probabilities.log()).cumsum(-1) <= _entropy(values) * share
    kept[:, 0] = True
    return torch.ones_like(scores, dtype=torch.bool).scatter_(1, places, ~kept)


def _top_p(scores: Tensor, tail_mass: Tensor, keep: list[int]) -> Tensor:
    # Only values are sorted, which numpy does twenty times quicker than torch sorts values with their places.
    ascending = scores.sort().values if scores.is_cuda else torch.from_numpy(np.sort(scores.numpy()))
    most = (scores.shape[1] - torch.tensor(keep, device=scores.device)[:, None]).clamp(min=0)
    removed = (ascending.softmax(-1).cumsum(-1) <= tail_mass).sum(-1, keepdim=True).minimum(most)
    edge = ascending.gather(1, removed)
    below, ties = scores < edge, scores == edge
    # Of equal scores, a stable sort would have removed the first.
    return below | (ties & (ties.cumsum(-1) <= removed - below.sum(-1, keepdim=True)))


def _min_p(scores: Tensor, share: Tensor, keep: list[int]) -> Tensor:
    probabilities = scores.softmax(-1)
    return (probabilities < share * probabilities.amax(-1, keepdim=True)) & (scores < _kth_best(scores, keep))


def _typical(scores: Tensor, mass: Tensor, keep: list[int]) -> Tensor:
    logprobs = scores.log_softmax(-1)
    entropy = -(logprobs * logprobs.exp()).nansum(-1, keepdim=True)
    distances, order = (-logprobs - entropy).abs().sort(stable=True)
    last = (scores.gather(1, order).softmax(-1).cumsum(-1) < mass).sum(-1, keepdim=True).clamp(max=scores.shape[1] - 1)
    spared = torch.arange(scores.shape[1], device=scores.device) < torch.tensor(keep, device=scores.device)[:, None]
    removed = (distances > distances.gather(1, last)) & ~spared
    return removed.scatter(1, order, removed)


def _epsilon(scores: Tensor, cutoff: Tensor, keep: list[int]) -> Tensor:
    return (scores.softmax(-1) < cutoff) & (scores < _kth_best(scores, keep))


def _eta(scores: Tensor, cutoff: Tensor, keep: list[int]) -> Tensor:
    return _epsilon(scores, cutoff.minimum(cutoff.sqrt() * (-_entropy(scores)).exp()), keep)


_Truncation = Callable[[Tensor, Tensor, list[int]], Tensor]
# Each with the function that gives a request's setting, or None where it is off.
_AFTER_TOP_K: list[tuple[_Truncation, Callable[[Options], float | None]]] = [
    (_top_p, lambda options: 1 - options.top_p if options.top_p < 1 else None),
    (_min_p, lambda options: options.min_p or None),
    (_typical, lambda options: options.typical_p if options.typical_p < 1 else None),
    (_epsilon, lambda options: options.epsilon_cutoff or None),
    (_eta, lambda options: options.eta_cutoff or None),
]


def _truncate(scores: Tensor, rows: list[Row], truncation: _Truncation, settings: list[float | None]) -> None:
    active = [index for index, setting in enumerate(settings) if setting is not None]
    if active:
        part = scores if len(active) == len(rows) else scores[active]
        column = scores.new_tensor([[settings[index]] for index in active])
        part.masked_fill_(truncation(part, column, [rows[index].keep for index in active]), -torch.inf)
        if part is not scores:
            scores[active] = part


def temper(scores: Tensor, rows: list[Row]) -> Tensor:
    """Temperature and top-h, into a new tensor."""
    temperatures = scores.new_tensor([[max(row.options.temperature, _LEAST_TEMPERATURE)] for row in rows])
    scores = (scores / temperatures).clamp_(max=_FLOAT32_MAX)
    _truncate(scores, rows, _top_h, [row.options.top_h for row in rows])
    return scores


def truncate(scores: Tensor, rows: list[Row]) -> None:
    """Top-k and all that follows it, in place."""
    ranks = [row.top_k for row in rows]
    if any(ranks):
        cutoffs = _kth_best(scores, [rank or 1 for rank in ranks])
        if not all(ranks):
            cutoffs[[index for index, rank in enumerate(ranks) if not rank]] = -torch.inf
        scores.masked_fill_(scores < cutoffs, -torch.inf)
    for truncation, setting in _AFTER_TOP_K:
        _truncate(scores, rows, truncation, [setting(row.options) for row in rows])
