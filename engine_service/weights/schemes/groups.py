"""What the schemes have in common: weight = scale * (code - zero point), with those two shared by a group of inputs."""

import functools
import logging
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from engine_service.kernels.quantized import Blocks, Form, Quantized
from engine_service.weights.schemes.scheme import Module
from engine_service.weights.schemes.settings import SchemeError

logger = logging.getLogger(__name__)

_BLOCKS = (32, 64, 128, 256)
# Padded to a block, a smaller group would take more memory than floats.
_SMALLEST_GROUP = 8

# From the first row and the end, gives uint8 [rows, inputs].
ReadCodes = Callable[[int, int], Tensor]


def unpack(words: Tensor, bits: int) -> Tensor:
    """Splits each integer of a matrix into codes of 4 or 8 bits, lowest first."""
    octets = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    if bits == 8:
        return octets
    pairs = octets.to(torch.int16)
    return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)


def float8_codes(module: Module, weight: Tensor) -> ReadCodes:
    def read(first: int, end: int) -> Tensor:
        codes = weight[first:end].view(torch.uint8)
        if (codes & 127).max() == 127:
            raise module.refusal("weight", "has values that are not finite")
        return codes

    return read


def in_groups(
    read_codes: ReadCodes,
    shape: tuple[int, int],
    bits: int,
    scales: Tensor,
    group_size: int,
    *,
    zero_points: Tensor | None = None,
    groups_of_inputs: Tensor | None = None,
    height: int = 1,
    is_float8: bool = False,
) -> Quantized:
    """`scales` and `zero_points` are [outputs / height, groups]. With no zero points, the middle code is zero."""
    inputs, middle = shape[1], 0 if is_float8 else 2 ** (bits - 1)
    group_size = min(group_size, inputs)
    # The columns that a group takes.
    span = group_size + -group_size % _BLOCKS[0]
    block = math.gcd(span, _BLOCKS[-1])
    order = _order(inputs, group_size, span, block, groups_of_inputs)
    columns = inputs + -inputs % block if order is None else len(order)
    group_of_block = torch.arange(0, columns, block) // span
    if zero_points is None or (zero_points == middle).all():
        form = Form(bits, block, scales.dtype, zero=middle, is_float8=is_float8)
    else:
        # A scale times a zero point is exact only in float32.
        form = Form(bits, block, torch.float32, has_offsets=True)

    def read(first: int, end: int) -> Blocks:
        codes = read_codes(first, end)
        codes = F.pad(codes, (0, columns - inputs)) if order is None else codes[:, order.clamp(min=0)]
        own = torch.arange(first, end)[:, None] // height, group_of_block
        own_scales = scales[own].to(form.scale_type)
        if zero_points is None or not form.has_offsets:
            return Blocks(codes, own_scales)
        return Blocks(codes, own_scales, own_scales * zero_points[own])

    return Quantized(form, shape, read, order)


def _order(inputs: int, group_size: int, span: int, block: int, groups_of_inputs: Tensor | None) -> Tensor | None:
    """Brings each group's inputs together, and pads it to `span` columns."""
    plain = torch.arange(inputs)
    order = plain if groups_of_inputs is None else groups_of_inputs.argsort(stable=True)
    if group_size not in (span, inputs):
        _check_padding(group_size, span)
        groups = F.pad(order, (0, -inputs % group_size), value=-1).view(-1, group_size)
        return F.pad(groups, (0, span - group_size), value=-1).flatten().int()
    return None if torch.equal(order, plain) else F.pad(order, (0, -inputs % block), value=-1).int()


@functools.cache
def _check_padding(group_size: int, span: int) -> None:
    """Cached, so that a checkpoint gets one log line."""
    if group_size < _SMALLEST_GROUP:
        raise SchemeError(f"its groups have {group_size} inputs; Tandem serves only {_SMALLEST_GROUP} or more")
    logger.warning("Groups of %d weights are padded to %d, which takes more memory than the file", group_size, span)
