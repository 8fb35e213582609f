"""Temperature and the truncations of sampling, in transformers' order, for all requests at once.

Each truncation takes rows of scores, with each row's setting and `keep`, and removes entries in place. None of
them looks at token ids, so they also work on rows that top-k has narrowed to a few candidates.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from engine_service.device.reductions import top
from engine_service.device.selector import Selector
from engine_service.device.transfer import column_of, upload
from engine_service.options.options import Options

_TOP_H_CANDIDATES = 100
_FLOAT32_MAX = torch.finfo(torch.float32).max
# Dividing by less would turn every score into an infinity.
_LEAST_TEMPERATURE = 1e-30


class Row(NamedTuple):
    options: Options
    # However tight the truncations, this many tokens survive. Beams need some that are not end tokens.
    keep: int
    # Whether XTC's draw has it remove the top choices here.
    excludes_top: bool = False

    @property
    def top_k(self) -> int:
        return max(self.options.top_k, self.keep) if self.options.top_k else 0


def _kth_best(scores: Tensor, ranks: list[int]) -> Tensor:
    ranks = [min(rank, scores.shape[1]) for rank in ranks]
    if max(ranks) == 1:
        return scores.amax(-1, keepdim=True)
    return top(scores, max(ranks))[0].gather(1, upload(ranks, scores)[:, None] - 1)


def _entropy(logits: Tensor) -> Tensor:
    logprobs = logits - logits.logsumexp(-1, keepdim=True)
    return -(logprobs.clamp(min=-_FLOAT32_MAX) * logprobs.softmax(-1)).sum(-1, keepdim=True)


def _top_h(scores: Tensor, shares: list[float], _: list[int]) -> None:
    values, places = top(scores, _TOP_H_CANDIDATES)
    probabilities = (values - values.logsumexp(-1, keepdim=True)).softmax(-1)
    kept = (-probabilities * probabilities.log()).cumsum(-1) <= _entropy(values) * column_of(shares, scores)
    kept[:, 0].fill_(True)
    scores.fill_(-torch.inf).scatter_(1, places, values.masked_fill(~kept, -torch.inf))


def _top_k(scores: Tensor, ranks: list[float], _: list[int]) -> None:
    scores.masked_fill_(scores < _kth_best(scores, [int(rank) for rank in ranks]), -torch.inf)


def _remove_unlikely(scores: Tensor, probabilities: Tensor, cutoffs: Tensor, keep: list[int]) -> None:
    scores.masked_fill_((probabilities < cutoffs) & (scores < _kth_best(scores, keep)), -torch.inf)


def _min_p(scores: Tensor, shares: list[float], keep: list[int]) -> None:
    probabilities = scores.softmax(-1)
    cutoffs = column_of(shares, scores) * probabilities.amax(-1, keepdim=True)
    if max(keep) > 1:
        return _remove_unlikely(scores, probabilities, cutoffs, keep)
    # The likeliest token always reaches its own share.
    scores.masked_fill_(probabilities < cutoffs, -torch.inf)


def _epsilon(scores: Tensor, cutoffs: list[float], keep: list[int]) -> None:
    _remove_unlikely(scores, scores.softmax(-1), column_of(cutoffs, scores), keep)


def _eta(scores: Tensor, cutoffs: list[float], keep: list[int]) -> None:
    most = column_of(cutoffs, scores)
    _remove_unlikely(scores, scores.softmax(-1), most.minimum(most.sqrt() * (-_entropy(scores)).exp()), keep)


def _xtc(scores: Tensor, thresholds: list[float], keep: list[int]) -> None:
    """Of the tokens that reach the threshold, leaves the least likely."""
    possible = scores > -torch.inf
    reaching = possible & (scores.softmax(-1) >= column_of(thresholds, scores))
    removed = scores > scores.masked_fill(~reaching, torch.inf).amin(-1, keepdim=True)
    leaves_enough = (possible & ~removed).sum(-1, keepdim=True) >= column_of(keep, scores)
    scores.masked_fill_(removed & leaves_enough, -torch.inf)


_Truncation = Callable[[Tensor, list[float], list[int]], None]
# Gives a row's setting, or None where the truncation is off.
_Setting = Callable[[Row], float | None]


def _truncations(selector: Selector) -> list[tuple[_Truncation, _Setting]]:
    return [
        (_top_k, lambda row: row.top_k or None),
        (selector.cut_tail, lambda row: 1 - row.options.top_p if row.options.top_p < 1 else None),
        (_min_p, lambda row: row.options.min_p or None),
        (selector.keep_typical, lambda row: row.options.typical_p if row.options.typical_p < 1 else None),
        (_epsilon, lambda row: row.options.epsilon_cutoff or None),
        (_eta, lambda row: row.options.eta_cutoff or None),
        (_xtc, lambda row: row.options.xtc_threshold if row.excludes_top else None),
    ]


def _truncate(scores: Tensor, rows: list[Row], truncation: _Truncation, setting_of: _Setting) -> None:
    active = {index: setting for index, row in enumerate(rows) if (setting := setting_of(row)) is not None}
    settings, keep = list(active.values()), [rows[index].keep for index in active]
    if len(active) == len(rows):
        truncation(scores, settings, keep)
    elif active:
        places = upload(list(active), scores)
        part = scores[places]
        truncation(part, settings, keep)
        scores[places] = part


def temper(scores: Tensor, rows: list[Row]) -> Tensor:
    """Temperature and top-h, into a new tensor."""
    temperatures = column_of((max(row.options.temperature, _LEAST_TEMPERATURE) for row in rows), scores)
    scores = (scores / temperatures).clamp_(max=_FLOAT32_MAX)
    _truncate(scores, rows, _top_h, lambda row: row.options.top_h)
    return scores


def truncate(scores: Tensor, rows: list[Row], selector: Selector) -> None:
    """Top-k and all that follows it, in place."""
    for truncation, setting_of in _truncations(selector):
        _truncate(scores, rows, truncation, setting_of)
