"""The highest few scores of each row."""

from collections.abc import Callable

import torch
from torch import Tensor

_GROUP = 64
_Pick = Callable[[Tensor, int], tuple[Tensor, Tensor]]


def top(scores: Tensor, count: int, pick: _Pick = torch.topk) -> tuple[Tensor, Tensor]:
    """As `topk`, but several times quicker: the best entries lie in the groups that have the best peaks."""
    rows, width = scores.shape
    groups = width // _GROUP
    if not 0 < count * 4 <= groups:
        values, places = pick(scores, min(count, width))
        return values, places
    peaks = scores[:, : groups * _GROUP].unflatten(1, (groups, _GROUP)).amax(-1)
    starts = pick(peaks, count)[1].sort().values * _GROUP
    places = (starts[..., None] + torch.arange(_GROUP, device=scores.device)).flatten(1)
    if width % _GROUP:
        places = torch.cat([places, torch.arange(groups * _GROUP, width, device=scores.device).expand(rows, -1)], dim=1)
    values, order = pick(scores.gather(1, places), count)
    return values, places.gather(1, order)


def top_in_order(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """As `top`, but ties go to the lower place, so that the first few are the same whatever `count` is."""
    return top(scores, count, _topk_in_order if count else torch.topk)


def _topk_in_order(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    # A float's bits, less its sign, order as its magnitude does. NaN counts as highest.
    magnitudes = scores.abs().view(torch.int32).long()
    keys = torch.where(scores < 0, -magnitudes, magnitudes) * scores.shape[1]
    places = keys.sub_(torch.arange(scores.shape[1], device=scores.device)).topk(count).indices
    return scores.gather(1, places), places
