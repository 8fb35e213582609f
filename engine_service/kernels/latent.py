"""The products on either side of attention over a latent cache."""

from collections.abc import Callable

import torch
from torch import Tensor

from engine_service.kernels.attention import Attention

# [rows, heads, inputs] times [heads, inputs, outputs].
ByHead = Callable[[Tensor, Tensor], Tensor]


def batched_product(heads: Tensor, weight: Tensor) -> Tensor:
    return torch.bmm(heads.transpose(0, 1), weight).transpose(0, 1)


def absorb_key_projection(qkv: Tensor, attention: Attention, by_head: ByHead = batched_product) -> Tensor:
    """The input with queries as wide as the cache's keys: q . (W k) is (q W) . k."""
    if attention.up_projections is None:
        return qkv
    weight = attention.up_projections.keys
    queries, keys = qkv.tensor_split([attention.heads * attention.query_dim], dim=1)
    plain, rotated = queries.unflatten(1, (attention.heads, -1)).tensor_split([weight.shape[1]], dim=2)
    queries = torch.cat([by_head(plain, weight), rotated], dim=2).flatten(1)
    return torch.cat([queries, keys], dim=1) if attention.stores else queries


def project_values(mixed: Tensor, attention: Attention, by_head: ByHead = batched_product) -> Tensor:
    if attention.up_projections is None:
        return mixed
    return by_head(mixed.unflatten(1, (attention.heads, -1)), attention.up_projections.values).flatten(1)
