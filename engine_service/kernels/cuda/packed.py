"""Quantized weights on the device, at about their stored size. The kernels widen them in registers."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_service.kernels.cuda.overlap import EARLY_START, await_inputs
from engine_service.kernels.quantized import Blocks, Form, Quantized, row_runs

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
    has_offsets: bool
    has_small_steps: bool


class Packed(NamedTuple):
    """The layout of a quantized `Linear`."""

    arrays: Arrays
    coding: Coding
    columns: int
    # As in `Quantized`.
    order: Tensor | None


class Tile(NamedTuple):
    """A part of the matrix, in registers. A field that its coding lacks repeats the one before it."""

    low_bits: tl.tensor
    high_bits: tl.tensor
    # float32, for each group.
    scales: tl.tensor
    offsets: tl.tensor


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
        # A thread loads at most 16 bytes at once.
        group=form.group or (16 if form.bits == 8 else 32),
        zero=form.zero,
        levels=levels,
        is_float8=form.is_float8,
        has_offsets=form.has_offsets,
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
    """From a byte for each code, by joining neighbours until the bytes are full."""
    codes = codes.contiguous()
    while bits < 8:
        pairs = codes.view(torch.int16)
        codes, bits = (pairs | (pairs >> (8 - bits))).to(torch.uint8), 2 * bits
    return codes.view(torch.int32)


@triton.jit
def _load(
    array: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPAN: tl.constexpr,
    REPEATS: tl.constexpr = 1,
) -> tl.tensor:
    """An element for each SPAN columns. In the array, one stands for REPEATS of those."""
    own = first // SPAN + tl.arange(0, BLOCK_K // SPAN)[None, :]
    at = array + rows[:, None].to(tl.int64) * (COLUMNS // SPAN // REPEATS) + own // REPEATS
    if REPEATS == 1:
        # A thread takes the same 32 columns of every array, so that it needs nothing from another.
        at = tl.max_contiguous(at, [1, 32 // SPAN])
    return tl.load(at, own < COLUMNS // SPAN, 0, eviction_policy="evict_first")


@triton.jit
def load_tile(
    arrays: Arrays,
    rows: tl.tensor,
    first: tl.tensor,
    CODING: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> Tile:
    """Some rows, from the column `first`. Past the last column, scales and offsets are zero."""
    low_bits = _load(arrays.low_bits, rows, first, COLUMNS, BLOCK_K, 32 // CODING.low_bits)
    high_bits = low_bits
    if CODING.high_bits > 0:
        high_bits = _load(arrays.high_bits, rows, first, COLUMNS, BLOCK_K, 32 // CODING.high_bits)

    GROUP: tl.constexpr = CODING.group
    scales = _load(arrays.scales, rows, first, COLUMNS, BLOCK_K, GROUP, CODING.block // GROUP).to(tl.float32)
    if arrays.scale_steps is not None:
        steps = _load(arrays.scale_steps, rows, first, COLUMNS, BLOCK_K, GROUP)
        scales *= (steps & 15) if CODING.has_small_steps else steps
    offsets = scales
    if CODING.has_offsets:
        offsets = _load(arrays.offsets, rows, first, COLUMNS, BLOCK_K, GROUP, CODING.block // GROUP).to(tl.float32)
        if CODING.has_small_steps:
            offsets *= (steps >> 4) & 15
        elif arrays.offset_steps is not None:
            offsets *= _load(arrays.offset_steps, rows, first, COLUMNS, BLOCK_K, GROUP)
    return Tile(low_bits, high_bits, scales, offsets)


@triton.jit
def _split(words: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Halving each word again and again keeps its codes in the thread that loaded it."""
    for halving in tl.static_range(1, 6):
        if 32 >> halving >= BITS:
            words = tl.interleave(words, words >> (32 >> halving))
    return words & (2**BITS - 1)


@triton.jit
def _as_floats(codes: tl.tensor, place: tl.tensor, ZERO: tl.constexpr) -> tl.tensor:
    """Puts codes in the fraction of a float whose bit `place` counts ones, which is faster than converting them."""
    # Zero, as no grid has a third axis. One instruction can mask a code and add the base, but it holds only one
    # constant: so the compiler must not know the base.
    hidden_zero = tl.program_id(2)
    base = (127 + 23 - place + hidden_zero) << 23
    return (codes << place | base).to(tl.float32, bitcast=True) - (base.to(tl.float32, bitcast=True) + ZERO)


@triton.jit
def _levels(tile: Tile, CODING: tl.constexpr) -> tl.tensor:
    """float32 [rows, columns]."""
    codes = _split(tile.low_bits, CODING.low_bits)
    if CODING.high_bits > 0:
        codes |= _split(tile.high_bits, CODING.high_bits) << CODING.low_bits
    if CODING.is_float8:
        # Moved to a float16's places, it is 256 times too small. GPUs before Ada have no conversion of their own.
        bits = ((codes & 127) << 7) | ((codes & 128) << 8)
        levels = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    elif len(CODING.levels) > 0:
        # A code's upper two bits pick a word of the table, and its lower two a byte of that.
        is_odd = (codes & 4) != 0
        low = tl.where(is_odd, CODING.levels[1], CODING.levels[0])
        high = tl.where(is_odd, CODING.levels[3], CODING.levels[2])
        octets = tl.where(codes < 8, low, high) >> ((codes & 3) * 8)
        levels = _as_floats((octets & 255) ^ 128, tl.full((), 0, tl.int32), 128)
    else:
        # Each goes back to where it lay in its half of a word, so that the compiler drops both shifts.
        places = tl.arange(0, codes.shape[1]) * CODING.low_bits % 16
        levels = _as_floats(codes, places[None, :], CODING.zero)
    return levels


@triton.jit
def _by_group(values: tl.tensor, CODING: tl.constexpr) -> tl.tensor:
    return tl.reshape(values, (values.shape[0], values.shape[1] // CODING.group, CODING.group))


@triton.jit
def widen(tile: Tile, CODING: tl.constexpr) -> tl.tensor:
    """float32 [rows, columns]."""
    weights = _by_group(_levels(tile, CODING), CODING) * tile.scales[:, :, None]
    if CODING.has_offsets:
        weights -= tile.offsets[:, :, None]
    return tl.reshape(weights, (weights.shape[0], weights.shape[1] * CODING.group))


@triton.jit
def sum_groups(tile: Tile, x: tl.tensor, CODING: tl.constexpr) -> tl.tensor:
    """[rows, groups]: the products with one row of inputs. A scale is applied once, to its group's sum."""
    sums = tl.sum(_by_group(_levels(tile, CODING) * x[None, :], CODING), 2) * tile.scales
    if CODING.has_offsets:
        sums -= tl.sum(tl.reshape(x, (x.shape[0] // CODING.group, CODING.group)), 1)[None, :] * tile.offsets
    return sums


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
    values = widen(load_tile(arrays, tl.load(ids + row + tl.arange(0, 1)), first, CODING, COLUMNS, BLOCK), CODING)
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
