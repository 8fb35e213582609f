"""The arguments of the native operators for mixtures: the structures of native/experts.h, field for field."""

from collections.abc import Sequence
from ctypes import Array, Structure, addressof, c_double, c_int64, c_void_p
from typing import NamedTuple

from engine_service.kernels.cpu.ops import LinearOp, linear_op, part_ops
from engine_service.kernels.cpu.structures import Kind, address, fields
from engine_service.kernels.experts import Experts, Router
from engine_service.kernels.operands import Linear


class _ChooseOp(Structure):
    _fields_ = fields(
        (c_int64, "kind"),
        (c_void_p, "input output bias correction expert_scales"),
        (c_int64, "experts chosen sigmoid renormalizes groups kept_groups"),
        (c_double, "scale"),
    )


class _Expert(Structure):
    _fields_ = fields((LinearOp * 2, "inward"), (c_int64, "inward_parts"), (LinearOp, "outward"))


class _ExpertsOp(Structure):
    _fields_ = fields(
        (c_int64, "kind"),
        (c_void_p, "input output residual routes experts"),
        (c_int64, "count chosen activation gated"),
        (c_double, "limit slope shift"),
    )


class NativeExperts(NamedTuple):
    table: Array[_Expert]
    # What the table points into.
    projections: Sequence[tuple[Linear, Linear]]


def native_experts(projections: Sequence[tuple[Linear, Linear]]) -> NativeExperts:
    table = (_Expert * len(projections))()
    for expert, (inward, outward) in zip(table, projections, strict=True):
        parts = part_ops(inward, None) if inward.parts else [linear_op(inward, None)]
        expert.inward, expert.inward_parts, expert.outward = tuple(parts), len(parts), linear_op(outward, None)
    return NativeExperts(table, projections)


def choose_op(router: Router) -> Structure:
    routing = router.routing
    return _ChooseOp(
        kind=Kind.CHOOSE,
        bias=address(router.bias),
        correction=address(routing.correction),
        expert_scales=address(routing.expert_scales),
        experts=router.projection.out_features,
        chosen=routing.chosen,
        sigmoid=routing.sigmoid,
        renormalizes=routing.renormalizes,
        groups=routing.groups,
        kept_groups=routing.kept_groups,
        scale=routing.scale,
    )


def experts_op(experts: Experts, chosen: int) -> Structure:
    neurons = experts.neurons
    return _ExpertsOp(
        kind=Kind.EXPERTS,
        experts=addressof(experts.weights.table),
        count=experts.count,
        chosen=chosen,
        activation=neurons.activation,
        gated=neurons.gated,
        limit=neurons.limit,
        slope=neurons.slope,
        shift=neurons.shift,
    )
