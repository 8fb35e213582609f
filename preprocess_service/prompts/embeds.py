"""Checks prompts that are already vectors: input embeddings, and an encoder's outputs."""

from preprocess_service.prompts.checks import Room
from preprocess_service.prompts.tokens import Cut
from tandem.errors import FieldError
from tandem.tensors import decode_tensor
from tandem.v1 import inputs_pb2 as pb


def read_embeds(tensor: pb.Tensor, field: str, width: int, room: Room, cut: Cut | None) -> tuple[pb.Tensor, int]:
    """Returns the tensor, in the type that it came in, and how many rows were cut from it."""
    array = decode_tensor(tensor, field)
    if array.dtype.kind != "f":
        raise FieldError(f"{field}.dtype", f"got {pb.DataType.Name(tensor.dtype)}; must be a floating-point type")
    if array.ndim != 2 or array.shape[1] != width:
        raise FieldError(f"{field}.shape", f"got {list(array.shape)}; must be [length, {width}]")
    length = min(len(array), cut.length) if cut else len(array)
    room.check(length, field)
    if cut is None or length == len(array):
        return tensor, 0
    data = tensor.data
    size = len(data) // len(array) * length
    kept = data[-size:] if cut.side == pb.TRUNCATION_START else data[:size]
    return pb.Tensor(dtype=tensor.dtype, shape=[length, width], data=kept), len(array) - length
