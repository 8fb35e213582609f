"""Attention within one picture, in the form that transformers' modules call.

It is the only part of a tower that torch runs on several threads. Activations and sums would round by how their rows
are shared out, and engines with different --threads would then disagree. Projections run on the kernels' threads.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_NAME = "tandem_tower"
# Attention over a large picture takes long, so it runs in parts of about this many scores a head.
_SCORES_AT_ONCE, _LEAST_QUERIES = 2**22, 192
# With fewer patches, changing the count of threads costs more than it saves.
_PATCHES_WORTH_THREADS = 256


def register() -> str:
    """Returns the name by which a configuration asks for it."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, sdpa_mask)
    return _NAME


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    parts, patches, shares_keys = [], query.shape[2], key.shape[1] != query.shape[1]
    at_once = max(_SCORES_AT_ONCE // patches, _LEAST_QUERIES)
    for start in range(0, patches, at_once):
        own = slice(start, start + at_once)
        queries, mask = query[:, :, own], None if attention_mask is None else attention_mask[:, :, own]
        with _threads(module.tandem_threads if patches >= _PATCHES_WORTH_THREADS else 1):
            parts.append(
                F.scaled_dot_product_attention(queries, key, value, mask, scale=scaling, enable_gqa=shares_keys)
            )
        module.note_progress()
    return torch.cat(parts, dim=2).transpose(1, 2).contiguous(), None


@contextmanager
def _threads(least: int) -> Iterator[None]:
    before = torch.get_num_threads()
    if before >= least:
        yield
        return
    torch.set_num_threads(least)
    try:
        yield
    finally:
        torch.set_num_threads(before)
