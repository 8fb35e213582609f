"""Converts between numpy arrays and Tensor messages."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tandem.errors import FieldError
from tandem.v1 import inputs_pb2 as pb

_DTYPES: dict["pb.DataType", np.dtype[Any]] = {
    pb.DATA_TYPE_FLOAT32: np.dtype("<f4"),
    pb.DATA_TYPE_FLOAT16: np.dtype("<f2"),
    pb.DATA_TYPE_UINT8: np.dtype("u1"),
    pb.DATA_TYPE_INT32: np.dtype("<i4"),
    pb.DATA_TYPE_INT64: np.dtype("<i8"),
    pb.DATA_TYPE_BOOL: np.dtype("?"),
}
_BFLOAT16_BITS = np.dtype("<u2")
_MAX_DIMENSIONS = 8


def encode_tensor(array: NDArray[Any]) -> pb.Tensor:
    write_tensor(tensor := pb.Tensor(), array)
    return tensor


def write_tensor(tensor: pb.Tensor, array: NDArray[Any]) -> None:
    """float64 is narrowed to float32, as the schema has nothing wider."""
    dtype = np.dtype("<f4") if array.dtype == np.float64 else array.dtype.newbyteorder("<")
    for code, known in _DTYPES.items():
        if dtype == known:
            tensor.dtype, tensor.shape[:] = code, array.shape
            tensor.data = array.astype(dtype, copy=False).tobytes()
            return
    raise TypeError(f"an array of {array.dtype} cannot be sent; use one of {', '.join(map(str, _DTYPES.values()))}")


def decode_tensor(tensor: pb.Tensor, field: str) -> NDArray[Any]:
    """Returns a read-only array; bfloat16 is widened to float32. Refuses NaN and infinity."""
    is_bfloat16 = tensor.dtype == pb.DATA_TYPE_BFLOAT16
    dtype = _BFLOAT16_BITS if is_bfloat16 else _DTYPES.get(tensor.dtype)
    if dtype is None:
        raise FieldError(f"{field}.dtype", f"got {tensor.dtype}; must be a DataType other than UNSPECIFIED")
    if not 0 < len(tensor.shape) <= _MAX_DIMENSIONS or min(tensor.shape) < 1:
        raise FieldError(f"{field}.shape", f"got {tensor.shape[:16]}; must be 1 to {_MAX_DIMENSIONS} positive sizes")
    shape, data = list(tensor.shape), tensor.data
    expected = math.prod(shape) * dtype.itemsize
    if len(data) != expected:
        raise FieldError(f"{field}.data", f"got {len(data)} bytes; shape {shape} needs {expected}")
    array: NDArray[Any] = np.frombuffer(data, dtype).reshape(shape)
    if is_bfloat16:
        array = (array.astype(np.uint32) << 16).view(np.float32)
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise FieldError(f"{field}.data", "holds NaN or infinity; every value must be finite")
    return array
