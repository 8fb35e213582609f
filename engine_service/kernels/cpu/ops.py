"""The arguments of the native operators: the structures of native/ops.h, field for field."""

from ctypes import Structure, c_double, c_int64, c_void_p, cast
from typing import Any

from torch import Tensor

from engine_service.kernels.cpu.panels import CHUNK, Layout
from engine_service.kernels.cpu.quantized_panels import QuantizedLayout
from engine_service.kernels.interface import Attention, Linear, Norm
from engine_service.kernels.paging import PagedRows

_LINEAR, _NORMALIZE, _ATTENTION = range(3)
_QUANTIZED = len(Layout)


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


class _Norm(Structure):
    _fields_ = _fields((c_void_p, "weight bias"), (c_double, "eps"), (c_int64, "centered"))


def _norm(norm: Norm | None) -> _Norm:
    return _Norm() if norm is None else _Norm(norm.weight.data_ptr(), _address(norm.bias), norm.eps, norm.centered)


class _LinearOp(Structure):
    _fields_ = _fields(
        (c_int64, "kind"),
        (c_void_p, "input output residual weight bias order kernel"),
        (c_int64, "inputs outputs panels chunks stripe_bytes panel_bytes chunk_bytes layout activation gated"),
        (c_int64, "output_width first_output scales_output"),
        (_Norm, "norm"),
    )


class _NormalizeOp(Structure):
    _fields_ = _fields((c_int64, "kind"), (c_void_p, "input output residual"), (c_int64, "width"), (_Norm, "norm"))


class _AttentionOp(Structure):
    _fields_ = _fields(
        (c_int64, "kind"),
        (c_void_p, "input output layer_start"),
        (c_int64, "block_bytes head_bytes element_bytes heads kv_heads head_dim padded_dim stores causal window"),
        (c_double, "scale soft_cap"),
        (c_void_p, "distance_bias"),
        (c_int64, "reach"),
        (c_void_p, "rotation"),
        (_Norm, "query_norm key_norm"),
        (c_void_p, "tables positions indexes table_starts lengths"),
    )


# The builders leave `input`, `output` and `residual` for whoever places the activations.


def linear_op(layer: Linear, norm: Norm | None) -> Structure:
    weight, layout = layer.weight, layer.layout
    op = _LinearOp(
        kind=_LINEAR,
        weight=weight.data_ptr(),
        bias=_address(layer.bias),
        inputs=layer.in_features,
        outputs=layer.out_features,
        output_width=layer.out_features,
        activation=layer.activation,
        gated=layer.gated,
        norm=_norm(norm),
    )
    if isinstance(layout, QuantizedLayout):
        op.layout, op.kernel = _QUANTIZED, cast(layout.library.tandem_linear, c_void_p)
        op.panels, op.chunks, op.panel_bytes = len(weight), layout.columns // CHUNK, weight.stride(0)
        op.order = _address(layout.order)
    else:
        op.layout, op.panels, op.chunks = layout, weight.shape[1], weight.shape[2]
        op.stripe_bytes, op.panel_bytes, op.chunk_bytes = weight.stride()[:3]
    return op


def part_ops(layer: Linear, norm: Norm | None) -> list[Structure]:
    """They share one output."""
    ops, filled = [linear_op(part, norm) for part in layer.parts], 0
    for op in ops:
        op.output_width = layer.out_features
        if layer.gated:
            op.scales_output = filled > 0
        else:
            op.first_output = filled
        filled += op.outputs
    return ops


def normalize_op(norm: Norm) -> Structure:
    return _NormalizeOp(kind=_NORMALIZE, width=len(norm.weight), norm=_norm(norm))


def attention_op(attention: Attention, rows: PagedRows) -> Structure:
    layout, cache = rows.layout, attention.cache
    table_starts, lengths = attention.tables_of(rows)
    return _AttentionOp(
        kind=_ATTENTION,
        layer_start=rows.pool.data_ptr() + layout.places[cache].offset,
        block_bytes=layout.block_bytes,
        head_bytes=layout.head_bytes(cache),
        element_bytes=layout.dtype.itemsize,
        heads=attention.heads,
        kv_heads=cache.kv_heads,
        head_dim=cache.head_dim,
        padded_dim=cache.padded_dim,
        stores=not attention.reads_source,
        causal=attention.causal,
        window=cache.window,
        scale=attention.scale,
        soft_cap=attention.soft_cap,
        distance_bias=_address(attention.distance_bias),
        reach=0 if attention.distance_bias is None else attention.distance_bias.shape[1] // 2,
        rotation=_address(attention.rotation),
        query_norm=_norm(attention.query_norm),
        key_norm=_norm(attention.key_norm),
        tables=rows.tables.data_ptr(),
        positions=rows.positions.data_ptr(),
        indexes=rows.indexes.data_ptr(),
        table_starts=table_starts.data_ptr(),
        lengths=lengths.data_ptr(),
    )
