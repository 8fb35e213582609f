"""The CPU backend."""

import ctypes
import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from engine_service.kernels.attention import Attention
from engine_service.kernels.cpu import ops, panels, quantized_panels, recurrence
from engine_service.kernels.cpu.adapt import adapt_op, finish_op
from engine_service.kernels.cpu.attention import attention_op
from engine_service.kernels.cpu.build import load_library, reads_faster_from_many_places
from engine_service.kernels.cpu.experts import choose_op, experts_op, native_experts
from engine_service.kernels.cpu.program import Call, Program
from engine_service.kernels.cpu.quantized_panels import QuantizedLayout
from engine_service.kernels.cpu.selection import CpuSelector
from engine_service.kernels.experts import Experts, Neurons, Router, StoredExpert
from engine_service.kernels.host_memory import HugePageArena
from engine_service.kernels.interface import Kernels, Layers, Step
from engine_service.kernels.layout import LayerCache
from engine_service.kernels.operands import Activation, Linear, Norm, check_width
from engine_service.kernels.paging import PagedRows, RowBuffers
from engine_service.kernels.quantized import Matrix, Quantized, as_int8
from engine_service.kernels.recurrence import Convolution, Scan
from engine_service.kernels.terms import RowTerms


class CpuKernels(Kernels):
    device = torch.device("cpu")
    dtype = torch.float32
    batch_invariant = True
    compiles_to = "native program"

    def __init__(self, instruction_set: str, threads: int, layout: panels.Layout | None = None) -> None:
        """With no `layout`, weights keep the type that they are stored in. Quantized ones always keep their form."""
        self.name, self.threads = instruction_set, threads
        self._layout = layout
        self.is_lossy, self.packs_as_embedding = layout is not None, layout is None
        self._library = load_library(instruction_set)
        self._library.tandem_set_threads(threads)
        self.selector = CpuSelector(self._library)
        self._lanes: int = self._library.tandem_lanes()
        self._arena = HugePageArena()
        self.stripes_apart = reads_faster_from_many_places()
        self._trace: list[Call] | None = None

    def pack(
        self, weight: Matrix, bias: Tensor | None = None, activation: Activation = Activation.NONE, gated: bool = False
    ) -> Linear:
        outputs, inputs = weight.shape
        packed, layout = self._panels(weight, self._layout, gated)
        bias = None if bias is None else panels.split_columns(bias.float(), self._lanes, gated).flatten().clone()
        return Linear(packed, bias, inputs, outputs // 2 if gated else outputs, activation, gated, layout)

    def pack_embedding(self, weight: Matrix) -> Linear:
        if isinstance(weight, Quantized):
            return self.pack(weight)
        packed, layout = self._panels(weight, None, gated=False)
        return Linear(packed, None, weight.shape[1], len(weight), Activation.NONE, False, layout)

    def pack_experts(self, stored: Sequence[StoredExpert], neurons: Neurons) -> Experts:
        experts = super().pack_experts(stored, neurons)
        return dataclasses.replace(experts, weights=native_experts(experts.weights))

    def embed(self, table: Linear, ids: Tensor) -> Tensor:
        if isinstance(table.layout, QuantizedLayout):
            return quantized_panels.read_rows(table.weight, table.layout, ids, table.in_features)
        return panels.read_rows(table, ids, self._lanes)

    def product(self, x: Tensor, layer: Linear, norm: Norm | None, residual: Tensor | None) -> Tensor:
        check_width(x, layer.in_features)
        return self._call([ops.linear_op(layer, norm)], x, layer.out_features, residual)

    def join_parts(self, x: Tensor, layer: Linear, norm: Norm | None) -> Tensor:
        check_width(x, layer.in_features)
        return self._call(ops.part_ops(layer, norm), x, layer.out_features)

    def finish(self, products: Tensor, layer: Linear, residual: Tensor | None) -> Tensor:
        if layer.activation == Activation.NONE and not layer.gated and residual is None:
            return products
        return self._call([finish_op(layer)], products, layer.out_features, residual)

    def adapt(self, y: Tensor, x: Tensor, terms: RowTerms) -> Tensor:
        gathers = not x.is_floating_point()
        inputs = x.float()[:, None] if gathers else x
        return self._call([adapt_op(terms, y.shape[1], gathers=gathers)], inputs, y.shape[1], output=y)

    def term_type(self, stored: torch.dtype) -> torch.dtype:
        """Decoding waits for these matrices to come from memory, so a lossy precision halves them too."""
        return torch.bfloat16 if self.is_lossy and stored == torch.float32 else stored

    def choose(self, logits: Tensor, router: Router) -> Tensor:
        return self._call([choose_op(router)], logits, 2 * router.routing.chosen)

    def mix(self, x: Tensor, routes: Tensor, experts: Experts, residual: Tensor | None) -> Tensor:
        check_width(x, experts.width)
        return self._call([experts_op(experts, routes.shape[1] // 2)], x, experts.width, residual, routes=routes)

    def normalize(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        check_width(x, len(norm.weight))
        return self._call([ops.normalize_op(norm)], x, x.shape[1], residual)

    def columns(self, x: Tensor, start: int, end: int, scale: float = 1.0) -> Tensor:
        return self._call([ops.combine_op(x, end - start, first=start, scale=scale)], x, end - start)

    def add(self, x: Tensor, residual: Tensor, scale: float = 1.0) -> Tensor:
        return self._call([ops.combine_op(x, x.shape[1], scale=scale)], x, x.shape[1], residual)

    def multiply(self, gate: Tensor, value: Tensor, activation: Activation = Activation.NONE) -> Tensor:
        width = value.shape[1]
        check_width(None if gate.shape[1] == 1 else gate, width)
        return self._call([ops.combine_op(gate, width, gate=activation)], gate, width, value)

    def convolve(self, x: Tensor, convolution: Convolution, rows: PagedRows) -> Tensor:
        convolution.check(x)
        return self._call([recurrence.convolve_op(convolution, x.shape[1], rows)], x, x.shape[1])

    def scan(self, x: Tensor, scan: Scan, rows: PagedRows) -> Tensor:
        scan.check(x)
        return self._call([recurrence.scan_op(scan, rows)], x, scan.output_width)

    def attention(self, qkv: Tensor, attention: Attention, rows: PagedRows) -> Tensor:
        check_width(qkv, attention.input_width)
        return self._call([attention_op(attention, rows)], qkv, attention.output_width)

    def store_kv(self, kv: Tensor, cache: LayerCache, rows: PagedRows) -> None:
        self.attention(kv, Attention(cache, heads=0, scale=1.0), rows)

    def sum_ranks(self, x: Tensor) -> Tensor:
        if self._trace is None:
            return super().sum_ranks(x)
        self._trace.append(Call(super().sum_ranks, {"input": x}))
        return x

    def compile(self, layers: Layers, buffers: RowBuffers, width: int) -> Step:
        source = torch.empty(1, width, device="meta")
        calls = self._trace = []
        try:
            result = layers(self, source, buffers.rows(buffers.max_rows))
        finally:
            self._trace = None
        return Program(self._library, calls, source, result, buffers.max_rows)

    def _panels(
        self, weight: Matrix, layout: panels.Layout | None, gated: bool
    ) -> tuple[Tensor, panels.Layout | QuantizedLayout]:
        if isinstance(weight, Tensor):
            layout = panels.as_stored(weight.dtype) if layout is None else layout
            return panels.pack_panels(weight, layout, self._lanes, gated, self._arena, self.stripes_apart), layout
        integer = layout is panels.Layout.INT8
        if integer and weight.form.is_float8:
            weight = as_int8(weight)
        library = quantized_panels.form_library(self.name, weight.form, integer)
        packed = quantized_panels.pack_panels(weight, library, self._lanes, gated, self._arena, self.threads)
        order = None if weight.order is None else weight.order.int().contiguous()
        return packed, QuantizedLayout(library, weight.columns, order)

    def _call(
        self, operators: list[ctypes.Structure], x: Tensor, width: int, residual: Tensor | None = None, **others: Tensor
    ) -> Tensor:
        check_width(residual, width)
        activations = {"input": x.contiguous()} | {name: others[name].contiguous() for name in others}
        # An operator that works in place is given its output.
        output = activations.setdefault("output", x.new_empty(x.shape[0], width))
        if residual is not None:
            activations["residual"] = residual.contiguous()
        if any(value.dtype != torch.float32 or value.ndim != 2 for value in activations.values()):
            raise ValueError("the CPU kernels take rows of float32")
        for op in operators:
            if self._trace is not None:
                self._trace.append(Call(op, activations))
                continue
            for name, value in activations.items():
                setattr(op, name, value.data_ptr())
            self._library.tandem_run(ctypes.byref(ctypes.c_void_p(ctypes.addressof(op))), 1, x.shape[0])
        return output
