"""The arguments of the native operators: the structures of native/ops.h, field for field."""

from ctypes import Structure, c_double, c_int64, c_void_p

from torch import Tensor

from engine_service.kernels.cpu.panels import CHUNK, Layout
from engine_service.kernels.cpu.quantized_panels import QuantizedLayout
from engine_service.kernels.cpu.structures import Kind, NormFields, address, fields, norm_fields
from engine_service.kernels.operands import Activation, Linear, Norm

_QUANTIZED = len(Layout)


class LinearOp(Structure):
    _fields_ = fields(
        (c_int64, "kind"),
        (c_void_p, "input output residual weight bias order routines"),
        (c_int64, "inputs outputs panels chunks stripe_bytes panel_bytes chunk_bytes layout activation gated"),
        (c_int64, "output_width first_output scales_output parts_halves"),
        (NormFields, "norm"),
    )


class _NormalizeOp(Structure):
    _fields_ = fields(
        (c_int64, "kind"), (c_void_p, "input output residual"), (c_int64, "width groups"), (NormFields, "norm")
    )


class _CombineOp(Structure):
    _fields_ = fields(
        (c_int64, "kind"),
        (c_void_p, "input output residual"),
        (c_int64, "width input_width first_input activation multiplies"),
        (c_double, "scale"),
    )


# The builders leave `input`, `output` and `residual` for whoever places the activations.


def linear_op(layer: Linear, norm: Norm | None) -> Structure:
    weight, layout = layer.weight, layer.layout
    op = LinearOp(
        kind=Kind.LINEAR,
        weight=weight.data_ptr(),
        bias=address(layer.bias),
        inputs=layer.in_features,
        outputs=layer.out_features,
        output_width=layer.out_features,
        activation=layer.activation,
        gated=layer.gated,
        parts_halves=layer.was_gated,
        norm=norm_fields(norm),
    )
    if isinstance(layout, QuantizedLayout):
        op.layout, op.routines = _QUANTIZED, layout.library.tandem_routines()
        op.panels, op.chunks, op.panel_bytes = len(weight), layout.columns // CHUNK, weight.stride(0)
        op.order = address(layout.order)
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
    return _NormalizeOp(kind=Kind.NORMALIZE, width=len(norm.weight), groups=norm.groups, norm=norm_fields(norm))


def combine_op(
    x: Tensor, width: int, *, first: int = 0, scale: float = 1.0, gate: Activation | None = None
) -> Structure:
    """Scales `width` columns of x. The residual is added to them or, given a `gate`, multiplied."""
    return _CombineOp(
        kind=Kind.COMBINE,
        width=width,
        input_width=x.shape[1],
        first_input=first,
        activation=gate or Activation.NONE,
        multiplies=gate is not None,
        scale=scale,
    )
