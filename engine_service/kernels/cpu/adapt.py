"""The arguments of native/adapt.h, field for field."""

from ctypes import Structure, c_int64, c_void_p

from engine_service.kernels.cpu.structures import Kind, fields
from engine_service.kernels.operands import Linear
from engine_service.kernels.terms import ENTRY_FIELDS, RowTerms


class _AdaptOp(Structure):
    _fields_ = fields(
        (c_int64, "kind"),
        (c_void_p, "input output slots terms"),
        (c_int64, "terms_a_slot sites inputs width gathers"),
    )


class _FinishOp(Structure):
    _fields_ = fields((c_int64, "kind"), (c_void_p, "input output residual"), (c_int64, "width activation gated"))


def adapt_op(terms: RowTerms, width: int, *, gathers: bool) -> Structure:
    entries = terms.entries
    return _AdaptOp(
        kind=Kind.ADAPT,
        slots=terms.slots.data_ptr(),
        terms=entries.data_ptr(),
        terms_a_slot=entries.stride(0) // ENTRY_FIELDS,
        sites=len(terms.sites),
        inputs=len(terms.sites[0].inputs),
        width=width,
        gathers=gathers,
    )


def finish_op(layer: Linear) -> Structure:
    return _FinishOp(kind=Kind.FINISH, width=layer.out_features, activation=layer.activation, gated=layer.gated)
