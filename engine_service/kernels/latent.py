"""The products on either side of attention over a latent cache, for the backends that leave them to torch."""

import torch
from torch import Tensor

from engine_service.kernels.attention import Attention


def absorb_key_projection(qkv: Tensor, attention: Attention) -> Tensor:
    """The input with queries as wide as the cache's keys: q . (W k) is (q W) . k."""
    if attention.up_projections is None:
        return qkv
    weight = attention.up_projections.keys
    queries, keys = qkv.tensor_split([attention.heads * attention.query_dim], dim=1)
    plain, rotated = queries.unflatten(1, (attention.heads, -1)).tensor_split([weight.shape[1]], dim=2)
    queries = torch.cat([_by_head(plain, weight), rotated], dim=2).flatten(1)
    return torch.cat([queries, keys], dim=1) if attention.stores else queries


def project_values(mixed: Tensor, attention: Attention) -> Tensor:
    if attention.up_projections is None:
        return mixed
    return _by_head(mixed.unflatten(1, (attention.heads, -1)), attention.up_projections.values).flatten(1)


def _by_head(heads: Tensor, weight: Tensor) -> Tensor:
    return torch.bmm(heads.transpose(0, 1), weight).transpose(0, 1)
