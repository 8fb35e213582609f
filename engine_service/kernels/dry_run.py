"""Kernels that compute nothing. They check a forward pass's shapes, and note what it asks of attention."""

import torch
from torch import Tensor

from engine_service.kernels.interface import Attention, Kernels, Linear, Norm, check_width
from engine_service.kernels.layout import LayerCache
from engine_service.kernels.paging import PagedRows


class DryRun(Kernels):
    """Raises ValueError where widths do not match."""

    device = torch.device("meta")

    def __init__(self) -> None:
        self.attentions: list[Attention] = []

    def product(self, x: Tensor, layer: Linear, norm: Norm | None, residual: Tensor | None) -> Tensor:
        check_width(x if norm is None else self.normalize(x, norm), layer.in_features)
        check_width(residual, layer.out_features)
        return x.new_empty(len(x), layer.out_features)

    def join_parts(self, x: Tensor, layer: Linear, norm: Norm | None) -> Tensor:
        """Arithmetic on meta tensors would import torch's compiler, which takes seconds."""
        for part in layer.parts:
            check_width(self.product(x, part, norm, None), (layer if layer.gated else part).out_features)
        return x.new_empty(len(x), layer.out_features)

    def normalize(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        for other in (x, residual, norm.bias):
            check_width(other, len(norm.weight))
        return x

    def attention(self, qkv: Tensor, attention: Attention, rows: PagedRows) -> Tensor:
        check_width(qkv, attention.input_width)
        for norm in (attention.query_norm, attention.key_norm):
            check_width(None if norm is None else norm.weight, attention.cache.head_dim)
        self.attentions.append(attention)
        return qkv.new_empty(len(qkv), attention.output_width)

    def store_kv(self, kv: Tensor, cache: LayerCache, rows: PagedRows) -> None:
        check_width(kv, 2 * cache.kv_heads * cache.head_dim)

    def sum_ranks(self, x: Tensor) -> Tensor:
        return x
