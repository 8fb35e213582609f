"""The CUDA backend: cuBLAS and Triton."""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from engine_service.kernels.attention import Attention
from engine_service.kernels.cuda import attention as paged
from engine_service.kernels.cuda import experts as grouped
from engine_service.kernels.cuda import kv_store, packed, products, recurrence, rowwise, tiles
from engine_service.kernels.cuda.adapt import adapt
from engine_service.kernels.cuda.graphs import GraphedStep, Graphs
from engine_service.kernels.cuda.launch import Launch
from engine_service.kernels.cuda.selection import CudaSelector
from engine_service.kernels.experts import Experts, Neurons, Router, StoredExpert
from engine_service.kernels.interface import Kernels, Layers, Step, T
from engine_service.kernels.latent import absorb_key_projection, batched_product, project_values
from engine_service.kernels.layout import LayerCache
from engine_service.kernels.operands import Activation, Linear, Norm
from engine_service.kernels.paging import PagedRows, RowBuffers
from engine_service.kernels.quantized import Matrix, as_int8
from engine_service.kernels.recurrence import Convolution, Scan
from engine_service.kernels.terms import RowTerms


class CudaKernels(Kernels):
    name = "triton"
    compiles_to = "cuda graphs"
    row_cost = 0.004
    selector = CudaSelector()

    def __init__(
        self,
        dtype: torch.dtype,
        *,
        int8: bool = False,
        deterministic: bool = False,
        device: str = "cuda",
        shared_bytes: int | None = None,
    ) -> None:
        """Triton's interpreter runs these kernels with "cpu" as the device. `shared_bytes` overrides a GPU's own."""
        self.device, self.dtype, self._int8 = torch.device(device), dtype, int8
        self.packs_as_embedding, self.batch_invariant = not int8, deterministic
        self._launch = Launch.on(self.device, deterministic=deterministic, shared_bytes=shared_bytes)
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False

    def pack(
        self, weight: Matrix, bias: Tensor | None = None, activation: Activation = Activation.NONE, gated: bool = False
    ) -> Linear:
        if self._int8 and isinstance(weight, Tensor):
            weight = as_int8(weight)
        return self._pack_as_it_is(weight, bias, activation, gated)

    def pack_embedding(self, weight: Matrix) -> Linear:
        return self._pack_as_it_is(weight, None, Activation.NONE, gated=False)

    def pack_experts(self, stored: Sequence[StoredExpert], neurons: Neurons) -> Experts:
        stacks = grouped.pack(stored, self.device, self.dtype, self._int8)
        return Experts(len(stored), len(stored[0].outward), neurons, stacks)

    def embed(self, table: Linear, ids: Tensor) -> Tensor:
        if table.layout is None:
            return super().embed(table, ids)
        return packed.embed(table.layout, ids, table.in_features, self.dtype)

    def product(self, x: Tensor, layer: Linear, norm: Norm | None, residual: Tensor | None) -> Tensor:
        if not self._uses_cublas(x, layer):
            return self._own_product(x, layer, norm, residual, self.dtype)
        x = self._inputs(x, layer, norm)
        if residual is not None and layer.bias is None and layer.activation == Activation.NONE and not layer.gated:
            return residual.addmm_(x, layer.weight.T)
        return rowwise.finish(F.linear(x, layer.weight, layer.bias), layer, residual)

    def join_parts(self, x: Tensor, layer: Linear, norm: Norm | None) -> Tensor:
        if layer.gated or not self._is_one_row(x):
            return super().join_parts(x, layer, norm)
        out = x.new_empty(1, layer.out_features)
        for part, own in zip(layer.parts, out.split([part.out_features for part in layer.parts], 1), strict=True):
            self._one_row(x, own, part, norm, None)
        return out

    def logits(self, x: Tensor, head: Linear, norm: Norm | None = None) -> Tensor:
        if not self._uses_cublas(x, head):
            return self._own_product(x, head, norm, None, torch.float32)
        x = self._inputs(x, head, norm)
        if self.dtype == torch.float32:
            logits = F.linear(x, head.weight, head.bias)
        else:
            logits = torch.mm(x, head.weight.T, out_dtype=torch.float32)
            logits = logits if head.bias is None else logits.add_(head.bias)
        return rowwise.finish(logits, head, None)

    def finish(self, products: Tensor, layer: Linear, residual: Tensor | None) -> Tensor:
        return rowwise.finish(products, layer, residual)

    def adapt(self, y: Tensor, x: Tensor, terms: RowTerms) -> Tensor:
        return adapt(y.contiguous(), x.contiguous(), terms, self.dtype)

    def choose(self, logits: Tensor, router: Router) -> Tensor:
        return grouped.choose(logits, router)

    def mix(self, x: Tensor, routes: Tensor, experts: Experts, residual: Tensor | None) -> Tensor:
        return grouped.mix(x.contiguous(), routes, experts, residual, self._launch)

    def normalize(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        return rowwise.normalize(x.contiguous(), norm, residual)

    def columns(self, x: Tensor, start: int, end: int, scale: float = 1.0) -> Tensor:
        return scale * x[:, start:end]

    def add(self, x: Tensor, residual: Tensor, scale: float = 1.0) -> Tensor:
        return residual.add(x, alpha=scale)

    def multiply(self, gate: Tensor, value: Tensor, activation: Activation = Activation.NONE) -> Tensor:
        return rowwise.multiply(gate.contiguous(), value.contiguous(), activation)

    def convolve(self, x: Tensor, convolution: Convolution, rows: PagedRows) -> Tensor:
        return recurrence.convolve(x.contiguous(), convolution, rows)

    def scan(self, x: Tensor, scan: Scan, rows: PagedRows) -> Tensor:
        return recurrence.scan(x.contiguous(), scan, rows)

    def attention(self, qkv: Tensor, attention: Attention, rows: PagedRows) -> Tensor:
        by_head = functools.partial(tiles.by_head, launch=self._launch) if self.batch_invariant else batched_product
        qkv = absorb_key_projection(qkv.contiguous(), attention, by_head)
        return project_values(paged.attend(qkv, attention, rows, self._launch), attention, by_head)

    def store_kv(self, kv: Tensor, cache: LayerCache, rows: PagedRows) -> None:
        kv_store.prepare_and_store(kv, Attention(cache, heads=0, scale=1.0), rows)

    def compile(self, layers: Layers, buffers: RowBuffers, width: int) -> Step:
        return GraphedStep(self, layers, buffers, width)

    def record(self, work: Callable[[int], T], max_rows: int) -> Callable[[int], T] | None:
        return Graphs(work, max_rows)

    def tile_rows(self, queries_a_head: int, rows: int) -> int:
        return paged.tile_queries(queries_a_head, rows, self._launch) // queries_a_head

    def _is_one_row(self, x: Tensor) -> bool:
        """Whether it gets the kernels for a single row, which add in an order of their own."""
        return len(x) == 1 and not self.batch_invariant

    def _uses_cublas(self, x: Tensor, layer: Linear) -> bool:
        return len(x) > 1 and layer.layout is None and not self.batch_invariant

    def _own_product(
        self, x: Tensor, layer: Linear, norm: Norm | None, residual: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        if self._is_one_row(x):
            return self._one_row(x, x.new_empty(1, layer.out_features, dtype=dtype), layer, norm, residual)
        return tiles.tile_product(self._inputs(x, layer, norm), layer, residual, dtype, self._launch)

    def _one_row(self, x: Tensor, out: Tensor, layer: Linear, norm: Norm | None, residual: Tensor | None) -> Tensor:
        if _order(layer) is not None:
            x, norm = self._inputs(x, layer, norm), None
        return products.row_product(x.contiguous(), out, layer, norm, residual)

    def _inputs(self, x: Tensor, layer: Linear, norm: Norm | None) -> Tensor:
        """Normalized, and in the order of the layer's columns."""
        x, order = x.contiguous() if norm is None else self.normalize(x, norm), _order(layer)
        return x if order is None else packed.reorder(x, order)

    def _pack_as_it_is(self, weight: Matrix, bias: Tensor | None, activation: Activation, gated: bool) -> Linear:
        if isinstance(weight, Tensor):
            return super().pack(weight, bias, activation, gated)
        (outputs, inputs), layout = weight.shape, packed.pack(weight, self.device)
        bias = None if bias is None else bias.to(self.device, self.dtype, copy=True)
        width = outputs // 2 if gated else outputs
        return Linear(layout.arrays.low_bits, bias, inputs, width, activation, gated, layout)


def _order(layer: Linear) -> Tensor | None:
    return None if layer.layout is None else layer.layout.order
