"""The CPU backend."""

import ctypes

import torch
from torch import Tensor

from engine_service.kernels.cpu import ops, panels
from engine_service.kernels.cpu.build import load_library, reads_faster_from_many_places
from engine_service.kernels.cpu.program import Call, Program
from engine_service.kernels.host_memory import HugePageArena
from engine_service.kernels.interface import Activation, Attention, Kernels, Layers, Linear, Norm, Step, check_width
from engine_service.kernels.layout import LayerCache
from engine_service.kernels.paging import PagedRows, RowBuffers
from engine_service.kernels.quantized import Matrix, dense


class CpuKernels(Kernels):
    device = torch.device("cpu")
    dtype = torch.float32
    batch_invariant = True
    compiles_to = "native program"

    def __init__(self, instruction_set: str, threads: int, layout: panels.Layout | None = None) -> None:
        """With no `layout`, weights keep the type that they are stored in."""
        self.name, self.threads = instruction_set, threads
        self._layout = layout
        self.packs_as_embedding = layout is None
        self._library = load_library(instruction_set)
        self._library.tandem_set_threads(threads)
        self._lanes: int = self._library.tandem_lanes()
        self._arena = HugePageArena()
        self.stripes_apart = reads_faster_from_many_places()
        self._trace: list[Call] | None = None

    def pack(
        self, weight: Matrix, bias: Tensor | None = None, activation: Activation = Activation.NONE, gated: bool = False
    ) -> Linear:
        weight = dense(weight)
        layout = panels.as_stored(weight.dtype) if self._layout is None else self._layout
        outputs, inputs = weight.shape
        packed = panels.pack_panels(weight, layout, self._lanes, gated, self._arena, self.stripes_apart)
        bias = None if bias is None else panels.split_columns(bias.float(), self._lanes, gated).flatten().clone()
        return Linear(packed, bias, inputs, outputs // 2 if gated else outputs, activation, gated, layout)

    def pack_embedding(self, weight: Matrix) -> Linear:
        weight = dense(weight)
        layout = panels.as_stored(weight.dtype)
        packed = panels.pack_panels(weight, layout, self._lanes, False, self._arena, self.stripes_apart)
        return Linear(packed, None, weight.shape[1], weight.shape[0], Activation.NONE, False, layout)

    def embed(self, table: Linear, ids: Tensor) -> Tensor:
        return panels.read_rows(table, ids, self._lanes)

    def product(self, x: Tensor, layer: Linear, norm: Norm | None, residual: Tensor | None) -> Tensor:
        check_width(x, layer.in_features)
        return self._call(ops.linear_op(layer, norm), x, layer.out_features, residual)

    def normalize(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        check_width(x, len(norm.weight))
        return self._call(ops.normalize_op(norm), x, x.shape[1], residual)

    def attention(self, qkv: Tensor, attention: Attention, rows: PagedRows) -> Tensor:
        check_width(qkv, attention.input_width)
        return self._call(ops.attention_op(attention, rows), qkv, attention.output_width)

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

    def _call(self, op: ctypes.Structure, x: Tensor, width: int, residual: Tensor | None = None) -> Tensor:
        check_width(residual, width)
        output = x.new_empty(x.shape[0], width)
        activations = {"input": x.contiguous(), "output": output}
        if residual is not None:
            activations["residual"] = residual.contiguous()
        if any(value.dtype != torch.float32 or value.ndim != 2 for value in activations.values()):
            raise ValueError("the CPU kernels take rows of float32")
        if self._trace is not None:
            self._trace.append(Call(op, activations))
            return output
        for name, value in activations.items():
            setattr(op, name, value.data_ptr())
        self._library.tandem_run(ctypes.byref(ctypes.c_void_p(ctypes.addressof(op))), 1, x.shape[0])
        return output
