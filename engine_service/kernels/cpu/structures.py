"""What the arguments of all native operators are made of. See native/ops.h."""

from ctypes import Structure, c_double, c_int64, c_void_p
from enum import IntEnum
from typing import Any

from torch import Tensor

from engine_service.kernels.operands import Norm


class Kind(IntEnum):
    LINEAR = 0
    NORMALIZE = 1
    ATTENTION = 2
    COMBINE = 3
    CONVOLVE = 4
    SCAN = 5
    CHOOSE = 6
    EXPERTS = 7
    ADAPT = 8
    FINISH = 9


def fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


class NormFields(Structure):
    _fields_ = fields((c_void_p, "weight bias"), (c_double, "eps"), (c_int64, "centered"))


def norm_fields(norm: Norm | None) -> NormFields:
    return (
        NormFields()
        if norm is None
        else NormFields(norm.weight.data_ptr(), address(norm.bias), norm.eps, norm.centered)
    )
