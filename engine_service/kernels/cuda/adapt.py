"""Adds each row's adapter to a projection's results.

Neither a grid nor an argument depends on which adapters a step has: the kernels find them in the table, so one
captured graph serves them all. Neighbouring rows of one slot share the reading of its matrices.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_service.kernels.cuda.overlap import EARLY_START, await_inputs
from engine_service.kernels.operands import SiteKind
from engine_service.kernels.terms import ENTRY_FIELDS, MOST_RANK, PANEL, RowTerms

_DOWN, _UP, _GAIN, _SHIFT, _RANK, _TYPE, _SCALE, _FIRST_OUTPUT, _OUTPUTS = map(tl.constexpr, range(ENTRY_FIELDS))
_FIELDS, _PANEL, _MOST_RANK = tl.constexpr(ENTRY_FIELDS), tl.constexpr(PANEL), tl.constexpr(MOST_RANK)
_TILE_ROWS, _BLOCK_K, _BLOCK_N = tl.constexpr(16), tl.constexpr(64), tl.constexpr(128)
# So many programs share the inputs of a product with `down`, which has too few outputs to fill a GPU.
_SPLITS = tl.constexpr(4)
# Up to this many rows are likely to be of as many requests, so each run of a tile gets a program of its own.
_DECODING_ROWS = 256


@triton.jit
def find_runs(slots: tl.tensor, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's tile of rows, their slots, and which run of equal slots each is in; -1 past the last row."""
    places = tl.arange(0, _TILE_ROWS)
    row = tl.program_id(0) * _TILE_ROWS + places
    own = tl.load(slots + row, row < rows, 0)
    before = tl.load(slots + row - 1, (row < rows) & (places > 0), -1)
    return row.to(tl.int64), own, tl.where(row < rows, tl.cumsum((own != before).to(tl.int32), 0) - 1, -1)


@triton.jit
def in_panels(matrix: tl.tensor, inputs: tl.tensor, outputs: tl.tensor, input_count: tl.tensor) -> tl.tensor:
    """The addresses [inputs, outputs]."""
    panel_starts = (outputs // _PANEL).to(tl.int64) * input_count * _PANEL
    return matrix + inputs[:, None] * _PANEL + (panel_starts + outputs % _PANEL)[None, :]


@triton.jit
def multiply_down(
    x: tl.tensor,
    row: tl.tensor,
    is_own: tl.tensor,
    down: tl.tensor,
    outputs: tl.tensor,
    output_count: tl.tensor,
    split: tl.tensor,
    SPLITS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATHERS: tl.constexpr,
) -> tl.tensor:
    """One split's part of the rows' products with these outputs of `down`."""
    exists = (outputs < output_count)[None, :]
    if GATHERS:
        ids = tl.load(x + row, is_own, 0)
        sums = tl.load(in_panels(down, ids, outputs, INPUTS), exists, 0.0).to(tl.float32)
        sums = tl.where(split == 0, sums, 0.0)
    else:
        sums = tl.zeros((_TILE_ROWS, outputs.shape[0]), tl.float32)
        for first in range(0, INPUTS, SPLITS * _BLOCK_K):
            inputs = first + split * _BLOCK_K + tl.arange(0, _BLOCK_K)
            inside = inputs < INPUTS
            values = tl.load(x + row[:, None] * INPUTS + inputs[None, :], is_own[:, None] & inside[None, :], 0.0)
            weights = tl.load(in_panels(down, inputs, outputs, INPUTS), inside[:, None] & exists, 0.0)
            sums = tl.dot(values, weights, sums, input_precision="ieee")
    return sums


@triton.jit(do_not_specialize=["rows"])
def shrink_kernel(
    x: tl.tensor,
    low: tl.tensor,
    slots: tl.tensor,
    entries: tl.tensor,
    slot_stride: tl.tensor,
    rows: tl.tensor,
    TYPE: tl.constexpr,
    SITES: tl.constexpr,
    INPUTS: tl.constexpr,
    GATHERS: tl.constexpr,
) -> None:
    await_inputs()
    row, own_slots, runs = find_runs(slots, rows)
    site, split = tl.program_id(1) // _SPLITS, tl.program_id(1) % _SPLITS
    for run in range(tl.program_id(2), tl.max(runs) + 1, tl.num_programs(2)):
        is_own = runs == run
        entry = entries + tl.max(tl.where(is_own, own_slots, 0)) * slot_stride + site * _FIELDS
        down, rank = tl.load(entry + _DOWN).to(tl.pointer_type(TYPE)), tl.load(entry + _RANK).to(tl.int32)
        scale = tl.load(entry + _SCALE).to(tl.float64, bitcast=True).to(tl.float32)
        for first in range(0, rank, _PANEL):
            ranks = first + tl.arange(0, _PANEL)
            sums = multiply_down(x, row, is_own, down, ranks, rank, split, _SPLITS, INPUTS, GATHERS)
            at = ((row * SITES + site) * _SPLITS + split) * _MOST_RANK
            tl.store(low + at[:, None] + ranks[None, :], sums * scale, is_own[:, None])


@triton.jit
def multiply_up(
    low: tl.tensor, is_own: tl.tensor, up: tl.tensor, rank: tl.tensor, outputs: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    """`low` is where each row's splits begin."""
    sums = tl.zeros((_TILE_ROWS, _BLOCK_N), tl.float32)
    for first in range(0, rank, _PANEL):
        ranks = first + tl.arange(0, _PANEL)
        values = tl.zeros((_TILE_ROWS, _PANEL), tl.float32)
        for split in tl.static_range(_SPLITS):
            values += tl.load(low[:, None] + split * _MOST_RANK + ranks[None, :], is_own[:, None], 0.0)
        weights = tl.load(in_panels(up, ranks, outputs, rank), (ranks < rank)[:, None] & exists[None, :], 0.0)
        sums = tl.dot(values.to(weights.dtype), weights, sums, input_precision="ieee")
    return sums


@triton.jit(do_not_specialize=["rows"])
def expand_kernel(
    x: tl.tensor,
    low: tl.tensor,
    y: tl.tensor,
    slots: tl.tensor,
    entries: tl.tensor,
    slot_stride: tl.tensor,
    rows: tl.tensor,
    TYPE: tl.constexpr,
    SITES: tl.constexpr,
    INPUTS: tl.constexpr,
    GATHERS: tl.constexpr,
    WIDTH: tl.constexpr,
    HAS_MATRICES: tl.constexpr,
) -> None:
    await_inputs()
    row, own_slots, runs = find_runs(slots, rows)
    site, first = tl.program_id(1) % SITES, tl.program_id(1) // SITES * _BLOCK_N
    outputs = first + tl.arange(0, _BLOCK_N)
    # These two are the same in every slot.
    first_output, count = (
        tl.load(entries + site * _FIELDS + _FIRST_OUTPUT),
        tl.load(entries + site * _FIELDS + _OUTPUTS),
    )
    exists, results = outputs < count, y + row[:, None] * WIDTH + first_output + outputs[None, :]
    for run in range(tl.program_id(2), tl.where(first < count, tl.max(runs) + 1, 0), tl.num_programs(2)):
        is_own = runs == run
        entry = entries + tl.max(tl.where(is_own, own_slots, 0)) * slot_stride + site * _FIELDS
        down, up = tl.load(entry + _DOWN), tl.load(entry + _UP)
        gain, shift = tl.load(entry + _GAIN), tl.load(entry + _SHIFT)
        if (down | gain | shift) != 0:
            inside = is_own[:, None] & exists[None, :]
            values = tl.load(results, inside, 0.0).to(tl.float32)
            if HAS_MATRICES:
                if up != 0:
                    own_low, rank = low + (row * SITES + site) * _SPLITS * _MOST_RANK, tl.load(entry + _RANK)
                    values += multiply_up(own_low, is_own, up.to(tl.pointer_type(TYPE)), rank, outputs, exists)
                elif down != 0:
                    whole = down.to(tl.pointer_type(TYPE))
                    values = multiply_down(x, row, is_own, whole, outputs, count, 0, 1, INPUTS, GATHERS)
            if gain != 0:
                values *= tl.load(gain.to(tl.pointer_type(tl.float32)) + outputs, exists)[None, :]
            if shift != 0:
                values += tl.load(shift.to(tl.pointer_type(tl.float32)) + outputs, exists)[None, :]
            tl.store(results, values, inside)


def adapt(y: Tensor, x: Tensor, terms: RowTerms, dtype: torch.dtype) -> Tensor:
    """`dtype` is that of the terms' matrices."""
    (rows, width), sites, entries = y.shape, terms.sites, terms.entries
    tiles, lanes = triton.cdiv(rows, _TILE_ROWS.value), min(rows, _TILE_ROWS.value) if rows <= _DECODING_ROWS else 2
    matrix_type = getattr(tl, str(dtype).removeprefix("torch."))
    shared = terms.slots, entries, entries.stride(0), rows, matrix_type, len(sites), len(sites[0].inputs)
    gathers, has_matrices = not x.is_floating_point(), sites[0].kind is not SiteKind.NORM
    low = None
    if has_matrices:
        low = y.new_empty(rows, len(sites), _SPLITS.value, MOST_RANK, dtype=torch.float32)
        shrink_kernel[(tiles, len(sites) * _SPLITS.value, lanes)](x, low, *shared, gathers, **EARLY_START)
    blocks = triton.cdiv(max(site.width for site in sites), _BLOCK_N.value)
    expand_kernel[(tiles, len(sites) * blocks, lanes)](x, low, y, *shared, gathers, width, has_matrices, **EARLY_START)
    return y
