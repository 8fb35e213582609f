"""Kernels that compute nothing. They check a forward pass's shapes, and note what its layers remember."""

import torch
from torch import Tensor

from engine_service.kernels.attention import Attention
from engine_service.kernels.experts import Experts, Router
from engine_service.kernels.interface import Kernels
from engine_service.kernels.layout import LayerCache, LayerState
from engine_service.kernels.operands import Activation, Linear, Norm, check_width
from engine_service.kernels.paging import PagedRows
from engine_service.kernels.recurrence import Convolution, Scan
from engine_service.kernels.terms import RowTerms


class DryRun(Kernels):
    """Raises ValueError where widths do not match."""

    device = torch.device("meta")

    def __init__(self) -> None:
        self.attentions: list[Attention] = []
        self.states: list[LayerState] = []

    def product(self, x: Tensor, layer: Linear, norm: Norm | None, residual: Tensor | None) -> Tensor:
        check_width(x if norm is None else self.normalize(x, norm), layer.in_features)
        check_width(residual, layer.out_features)
        return x.new_empty(len(x), layer.out_features)

    def join_parts(self, x: Tensor, layer: Linear, norm: Norm | None) -> Tensor:
        """Arithmetic on meta tensors would import torch's compiler, which takes seconds."""
        for part in layer.parts:
            check_width(self.product(x, part, norm, None), (layer if layer.gated else part).out_features)
        return x.new_empty(len(x), layer.out_features)

    def finish(self, products: Tensor, layer: Linear, residual: Tensor | None) -> Tensor:
        return products.new_empty(len(products), layer.out_features)

    def adapt(self, y: Tensor, x: Tensor, terms: RowTerms) -> Tensor:
        return y

    def choose(self, logits: Tensor, router: Router) -> Tensor:
        return logits.new_empty(len(logits), 2 * router.routing.chosen)

    def mix(self, x: Tensor, routes: Tensor, experts: Experts, residual: Tensor | None) -> Tensor:
        for rows in (x, residual):
            check_width(rows, experts.width)
        return x

    def normalize(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        for other in (x, residual, norm.bias):
            check_width(other, len(norm.weight))
        return x

    def columns(self, x: Tensor, start: int, end: int, scale: float = 1.0) -> Tensor:
        if not 0 <= start < end <= x.shape[1]:
            raise ValueError(f"a layer wants values {start} to {end} of rows of {x.shape[1]}")
        return x.new_empty(len(x), end - start)

    def add(self, x: Tensor, residual: Tensor, scale: float = 1.0) -> Tensor:
        check_width(x, residual.shape[1])
        return x

    def multiply(self, gate: Tensor, value: Tensor, activation: Activation = Activation.NONE) -> Tensor:
        check_width(None if gate.shape[1] == 1 else gate, value.shape[1])
        return value

    def convolve(self, x: Tensor, convolution: Convolution, rows: PagedRows) -> Tensor:
        convolution.check(x)
        self.states.append(convolution.state)
        return x

    def scan(self, x: Tensor, scan: Scan, rows: PagedRows) -> Tensor:
        scan.check(x)
        self.states.append(scan.state)
        return x.new_empty(len(x), scan.output_width)

    def attention(self, qkv: Tensor, attention: Attention, rows: PagedRows) -> Tensor:
        attention.check(qkv)
        self.attentions.append(attention)
        return qkv.new_empty(len(qkv), attention.output_width)

    def store_kv(self, kv: Tensor, cache: LayerCache, rows: PagedRows) -> None:
        check_width(kv, 2 * cache.kv_heads * cache.head_dim)

    def sum_ranks(self, x: Tensor) -> Tensor:
        return x
