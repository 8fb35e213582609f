"""The reference backend."""

import torch
import torch.nn.functional as F
from torch import Tensor

from engine_service.kernels.attention import Attention
from engine_service.kernels.experts import Experts, Router
from engine_service.kernels.interface import Kernels
from engine_service.kernels.layout import LayerCache
from engine_service.kernels.operands import Activation, Linear, Norm
from engine_service.kernels.paging import PagedRows
from engine_service.kernels.recurrence import Convolution, Scan
from engine_service.kernels.reference import attention as paged
from engine_service.kernels.reference import recurrence
from engine_service.kernels.reference.adapt import adapt
from engine_service.kernels.reference.experts import choose, fire
from engine_service.kernels.reference.rowwise import ACTIVATIONS, normalize
from engine_service.kernels.terms import RowTerms


class ReferenceKernels(Kernels):
    name = "reference"

    def __init__(self, device: str = "cpu", dtype: torch.dtype = torch.float32) -> None:
        self.device, self.dtype = torch.device(device), dtype

    def product(self, x: Tensor, layer: Linear, norm: Norm | None, residual: Tensor | None) -> Tensor:
        y = F.linear(x if norm is None else self.normalize(x, norm), layer.weight, layer.bias)
        return self.finish(y, layer, residual)

    def adapt(self, y: Tensor, x: Tensor, terms: RowTerms) -> Tensor:
        return adapt(y, x, terms)

    def finish(self, products: Tensor, layer: Linear, residual: Tensor | None) -> Tensor:
        y, activation = products, ACTIVATIONS[layer.activation]
        y = activation(y[:, : layer.out_features]) * y[:, layer.out_features :] if layer.gated else activation(y)
        return y if residual is None else residual + y

    def choose(self, logits: Tensor, router: Router) -> Tensor:
        return choose(logits, router)

    def mix(self, x: Tensor, routes: Tensor, experts: Experts, residual: Tensor | None) -> Tensor:
        numbers, shares = routes.chunk(2, dim=1)
        total = torch.zeros_like(x, dtype=torch.float32)
        for number, (inward, outward) in enumerate(experts.weights):
            rows, places = torch.where(numbers == number)
            result = self.linear(fire(self.linear(x[rows], inward), experts.neurons), outward)
            total[rows] += shares[rows, places, None] * result
        return (total if residual is None else residual + total).to(x.dtype)

    def normalize(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        return normalize(x, norm) if residual is None else residual + normalize(x, norm)

    def columns(self, x: Tensor, start: int, end: int, scale: float = 1.0) -> Tensor:
        return scale * x[:, start:end]

    def add(self, x: Tensor, residual: Tensor, scale: float = 1.0) -> Tensor:
        return residual + scale * x

    def multiply(self, gate: Tensor, value: Tensor, activation: Activation = Activation.NONE) -> Tensor:
        return ACTIVATIONS[activation](gate) * value

    def convolve(self, x: Tensor, convolution: Convolution, rows: PagedRows) -> Tensor:
        return recurrence.convolve(x, convolution, rows)

    def scan(self, x: Tensor, scan: Scan, rows: PagedRows) -> Tensor:
        return recurrence.scan(x, scan, rows)

    def attention(self, qkv: Tensor, attention: Attention, rows: PagedRows) -> Tensor:
        return paged.attend(qkv, attention, rows)

    def store_kv(self, kv: Tensor, cache: LayerCache, rows: PagedRows) -> None:
        paged.store_kv(kv, cache, rows)
