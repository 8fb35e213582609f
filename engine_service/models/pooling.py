"""Makes one vector of each sequence's rows: an embedding, or a reranker's logit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from engine_service.kernels.interface import Kernels
from engine_service.kernels.operands import Linear
from tandem.sentence_files import PoolingMode


class Rows(NamedTuple):
    """Where a sequence lies in a step. Its rows from `start` to `first_pooled` are a prompt that does not count."""

    start: int
    first_pooled: int
    end: int


@dataclass(frozen=True)
class Pooler:
    reranks: bool
    modes: Sequence[PoolingMode]
    # In turn, after the pooling. None scales to unit length.
    layers: Sequence[Linear | None]
    # Of an embedding, once it is cut as the checkpoint says.
    width: int
    # An encoder's rows see each other both ways, so a sequence runs whole. A decoder needs only its last row.
    is_encoder: bool
    # A decoder's last norm, which is needed for the pooled row alone.
    last_norm: Callable[[Kernels, Tensor], Tensor] | None = None
    token_types: int = 0
    # The positions of these tokens, or None if they count up from zero.
    positions_of: Callable[[list[int]], list[int] | None] = lambda _: None
    # Names the settings, and the weights that are not in the model's own files.
    digest: str = ""

    def pool(self, ops: Kernels, hidden: Tensor, sequences: Sequence[Rows]) -> Tensor:
        """A row of float32 for each sequence, not yet cut."""
        x = torch.cat([_reduce(hidden.float(), sequences, mode) for mode in self.modes], dim=1)
        if self.last_norm is not None:
            x = self.last_norm(ops, x.to(ops.dtype))
        for layer in self.layers:
            x = F.normalize(x.float()) if layer is None else ops.logits(x.to(ops.dtype), layer)
        return x.float()


def _reduce(hidden: Tensor, sequences: Sequence[Rows], mode: PoolingMode) -> Tensor:
    """A bag's rows are summed in their order, so the result does not depend on the other sequences."""
    starts, firsts, ends = np.array(sequences).T
    if mode in ("cls", "lasttoken"):
        return hidden[torch.as_tensor(firsts if mode == "cls" else ends - 1, device=hidden.device)]
    counts = ends - firsts
    offsets = counts.cumsum() - counts
    rows = np.arange(counts.sum()) + (firsts - offsets).repeat(counts)
    bags = torch.as_tensor(rows, device=hidden.device), hidden, torch.as_tensor(offsets, device=hidden.device)
    if mode == "max":
        return F.embedding_bag(*bags, mode="max")
    weights = rows - starts.repeat(counts) + 1 if mode == "weightedmean" else np.ones_like(rows)
    totals = np.add.reduceat(weights, offsets) ** (0.5 if mode == "mean_sqrt_len_tokens" else 1.0)
    sums = F.embedding_bag(*bags, mode="sum", per_sample_weights=hidden.new_tensor(weights))
    return sums / hidden.new_tensor(totals)[:, None]
