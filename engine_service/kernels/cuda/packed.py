"""Quantized weights on the device, at about their stored size. The kernels widen them in registers."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_service.kernels.cuda.overlap import EARLY_START, await_inputs
from engine_service.kernels.quantized import Blocks, Form, Quantized, row_runs

# The bits of the float 2**23, whose lowest bit counts ones. Putting a code there is faster than converting it.
_BIG_BITS, _BIG = tl.constexpr(0x4B000000), tl.constexpr(2.0**23)
_COPY_BLOCK = 1024


class Arrays(NamedTuple):
    """Each has a row for each output."""

    # int32, with the first code lowest. A code of 3, 5 or 6 bits is split, so that none lies across two words.
    low_bits: Tensor
    high_bits: Tensor | None
    scales: Tensor
    offsets: Tensor | None
    # With small steps, an offset's step is in the high half of its scale's.
    scale_steps: Tensor | None
    offset_steps: Tensor | None


@dataclass(frozen=True)
class Coding:
    """A `Form` as the kernels need it. They are compiled for each."""

    low_bits: int
    high_bits: int
    block: int
    # The columns that have one scale and offset once their steps are applied.
    group: int
    zero: int
    # The table of levels, as four words of int8.
    levels: tuple[int, ...]
    is_float8: bool
    has_small_steps: bool


class Packed(NamedTuple):
    """The layout of a quantized `Linear`."""

    arrays: Arrays
    coding: Coding
    columns: int
    # As in `Quantized`.
    order: Tensor | None


def pack(matrix: Quantized, device: torch.device) -> Packed:
    """Only a few rows at a time are in the host's memory."""
    coding, rows = _coding(matrix.form), len(matrix)
    sample = _arrays(matrix.read(0, 1), coding)
    arrays = Arrays._make(
        None if each is None else each.new_empty(rows, each.shape[1], device=device) for each in sample
    )
    for run in row_runs(rows, matrix.columns):
        for whole, part in zip(arrays, _arrays(matrix.read(run.start, run.stop), coding), strict=True):
            if whole is not None and part is not None:
                whole[run] = part
    return Packed(arrays, coding, matrix.columns, None if matrix.order is None else matrix.order.to(device))


def _coding(form: Form) -> Coding:
    low_bits = 2 ** (form.bits.bit_length() - 1)
    levels = tuple(torch.tensor(form.levels, dtype=torch.int8).view(torch.int32).tolist()) if form.levels else ()
    return Coding(
        low_bits=low_bits,
        high_bits=form.bits - low_bits,
        block=form.block,
        group=form.group or 32,
        zero=form.zero,
        levels=levels,
        is_float8=form.is_float8,
        has_small_steps=form.has_small_steps,
    )


def _arrays(blocks: Blocks, coding: Coding) -> Arrays:
    codes, scales, offsets, scale_steps, offset_steps = blocks
    if coding.has_small_steps and scale_steps is not None and offset_steps is not None:
        scale_steps, offset_steps = scale_steps | (offset_steps << 4), None
    high_bits = _words(codes >> coding.low_bits, coding.high_bits) if coding.high_bits else None
    low_bits = _words(codes & (2**coding.low_bits - 1), coding.low_bits)
    return Arrays(low_bits, high_bits, scales, offsets, scale_steps, offset_steps)


def _words(codes: Tensor, bits: int) -> Tensor:
    codes = codes.contiguous()
    while bits < 8:
        pairs = codes.view(torch.int16)
        codes, bits = (pairs | (pairs >> (8 - bits))).to(torch.uint8), 2 * bits
    return codes.view(torch.int32)


@triton.jit
def _load_codes(
    words: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    BITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    PER_WORD: tl.constexpr = 32 // BITS
    own = first // PER_WORD + tl.arange(0, BLOCK_K // PER_WORD)[None, :]
    at = words + rows[:, None].to(tl.int64) * (COLUMNS // PER_WORD) + own
    codes = tl.load(at, own < COLUMNS // PER_WORD, 0, eviction_policy="evict_first")
    # Halving each word again and again keeps its codes in the thread that loaded it.
    for halving in tl.static_range(1, 6):
        if 32 >> halving >= BITS:
            codes = tl.interleave(codes, codes >> (32 >> halving))
    return codes & (2**BITS - 1)


@triton.jit
def _as_floats(codes: tl.tensor, ZERO: tl.constexpr) -> tl.tensor:
    return (codes | _BIG_BITS).to(tl.float32, bitcast=True) - (_BIG + ZERO)


@triton.jit
def _levels(codes: tl.tensor, CODING: tl.constexpr) -> tl.tensor:
    if CODING.is_float8:
        # Moved to a float16's places, it is 256 times too small. GPUs before Ada have no conversion of their own.
        bits = ((codes & 127) << 7) | ((codes & 128) << 8)
        levels = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    elif len(CODING.levels) > 0:
        is_odd = (codes & 4) != 0
        low, high = (
            tl.where(is_odd, CODING.levels[1], CODING.levels[0]),
            tl.where(is_odd, CODING.levels[3], CODING.levels[2]),
        )
        octets = tl.where(codes < 8, low, high) >> (codes & 3) * 8
        levels = _as_floats(octets & 255 ^ 128, 128)
    else:
        levels = _as_floats(codes, CODING.zero)
    return levels


@triton.jit
def widen(
    arrays: Arrays,
    rows: tl.tensor,
    first: tl.tensor,
    CODING: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """float32 [BLOCK_N, BLOCK_K]: these rows, from the column `first`. Past the last column they are zero."""
    codes = _load_codes(arrays.low_bits, rows, first, CODING.low_bits, COLUMNS, BLOCK_K)
    if arrays.high_bits is not None:
        codes |= _load_codes(arrays.high_bits, rows, first, CODING.high_bits, COLUMNS, BLOCK_K) << CODING.low_bits

    GROUP: tl.constexpr = CODING.group
    groups = first // GROUP + tl.arange(0, BLOCK_K // GROUP)[None, :]
    inside = groups < COLUMNS // GROUP
    at_block = rows[:, None] * (COLUMNS // CODING.block) + groups // (CODING.block // GROUP)
    at_group = rows[:, None] * (COLUMNS // GROUP) + groups
    scales = tl.load(arrays.scales + at_block, inside, 0.0).to(tl.float32)
    if arrays.scale_steps is not None:
        steps = tl.load(arrays.scale_steps + at_group, inside, 0)
        scales *= steps & 15 if CODING.has_small_steps else steps
    weights = tl.reshape(_levels(codes, CODING), (BLOCK_N, BLOCK_K // GROUP, GROUP)) * scales[:, :, None]
    if arrays.offsets is not None:
        offsets = tl.load(arrays.offsets + at_block, inside, 0.0).to(tl.float32)
        if CODING.has_small_steps:
            offsets *= steps >> 4 & 15
        elif arrays.offset_steps is not None:
            offsets *= tl.load(arrays.offset_steps + at_group, inside, 0)
        weights -= offsets[:, :, None]
    return tl.reshape(weights, (BLOCK_N, BLOCK_K))


@triton.jit
def embed_kernel(
    ids: tl.tensor,
    out: tl.tensor,
    arrays: Arrays,
    order: tl.tensor,
    CODING: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    values = widen(arrays, tl.load(ids + row + tl.arange(0, 1)), first, CODING, COLUMNS, 1, BLOCK)
    places = first + tl.arange(0, BLOCK)[None, :]
    if order is not None:
        places = tl.load(order + places, places < COLUMNS, -1)
    tl.store(out + row * WIDTH + places, values, (places >= 0) & (places < WIDTH))


@triton.jit
def reorder_kernel(
    x: tl.tensor, out: tl.tensor, order: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inputs = tl.load(order + columns, columns < COLUMNS, -1)
    await_inputs()
    tl.store(out + row * COLUMNS + columns, tl.load(x + row * WIDTH + inputs, inputs >= 0, 0.0), columns < COLUMNS)


def embed(table: Packed, ids: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    out = ids.new_empty(len(ids), width, dtype=dtype)
    embed_kernel[(len(ids), triton.cdiv(table.columns, _COPY_BLOCK))](
        ids.contiguous(), out, table.arrays, table.order, table.coding, width, table.columns, _COPY_BLOCK
    )
    return out


def reorder(x: Tensor, order: Tensor) -> Tensor:
    """Puts the inputs in the order of the stored columns. In a product, every program would do so again."""
    out = x.new_empty(len(x), len(order))
    reorder_kernel[(len(x), triton.cdiv(len(order), _COPY_BLOCK))](
        x, out, order, x.shape[1], len(order), _COPY_BLOCK, **EARLY_START
    )
    return out
