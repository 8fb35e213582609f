"""Works through a large batch of scores a few rows at a time, where that work makes several copies of them."""

from collections.abc import Callable

import torch
from torch import Tensor

_SCORES_AT_ONCE = 2**19


def by_row_blocks(work: Callable[[slice], tuple[Tensor, ...]], rows: int, like: Tensor) -> tuple[Tensor, ...]:
    """Joins what `work` makes of each block of rows as wide as those of `like`. A GPU takes all in one launch."""
    step = max(_SCORES_AT_ONCE // like.shape[1], 1)
    if like.is_cuda or rows <= step:
        return work(slice(rows))
    return tuple(map(torch.cat, zip(*(work(slice(at, at + step)) for at in range(0, rows, step)), strict=True)))
