"""Products of many rows where cuBLAS will not do: with quantized weights, or in a fixed order.

An output's sum runs over the inputs in order, in segments whose sums are then added in order. The segments follow from
the weight's shape, so the bits are the same whether one program takes them all or each has its own.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_service.kernels.cuda.launch import MOST_SPLIT_SUMS, Launch, arrives_last
from engine_service.kernels.cuda.overlap import await_inputs
from engine_service.kernels.cuda.packed import Coding, widen
from engine_service.kernels.cuda.products import load_weights, stored_weight
from engine_service.kernels.cuda.rowwise import activate
from engine_service.kernels.operands import Linear

# Up to so many rows, a product has too few tiles to occupy a GPU, and each segment gets a program.
_FEW_ROWS = 64
_TARGET_PROGRAMS = 256
# Shorter ones would spend more on their sums than on their products.
_LEAST_SEGMENT = 512


class Tile(NamedTuple):
    """What a program handles at once."""

    rows: int
    # Never under 64, so that Hopper uses one kind of matrix instruction for all.
    outputs: int
    inputs: int
    warps: int
    stages: int


@triton.jit
def multiply_tile(weights: tl.tensor, values: tl.tensor, sums: tl.tensor, CODING: tl.constexpr) -> tl.tensor:
    """[outputs, rows], because Hopper's matrix units take only their left operand from registers."""
    wide = weights if CODING is None else widen(weights, CODING)
    return tl.dot(wide.to(values.dtype), values, sums, input_precision="ieee")


@triton.jit(do_not_specialize=["rows"])
def tile_product_kernel(
    x: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    parts: tl.tensor,
    arrivals: tl.tensor,
    rows: tl.tensor,
    CODING: tl.constexpr,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    SEGMENT: tl.constexpr,
    SEGMENTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """With `parts`, all rows are in one tile, and the grid's first axis is the segments instead."""
    await_inputs()
    m, n = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    row = (m if parts is not None else tl.program_id(0) * BLOCK_M + m).to(tl.int64)
    is_row = row < rows
    # A gate and its value are neighbours in the tile.
    SIDES: tl.constexpr = 2 if GATED else 1
    first_output = tl.program_id(1) * (BLOCK_N // SIDES)
    lines = tl.minimum(first_output + n // SIDES, OUTPUTS - 1) + n % SIDES * OUTPUTS

    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for segment in range(SEGMENTS if parts is None else 1):
        start = (segment if parts is None else tl.program_id(0)) * SEGMENT
        sums = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
        for step in range(SEGMENT // BLOCK_K):
            first = start + step * BLOCK_K
            inputs = first + tl.arange(0, BLOCK_K)[:, None]
            values = tl.load(x + row[None, :] * INPUTS + inputs, is_row[None, :] & (inputs < INPUTS), 0.0)
            sums = multiply_tile(load_weights(weight, lines, first, CODING, COLUMNS, BLOCK_K), values, sums, CODING)
        total = total + sums if SEGMENTS > 1 and parts is None else sums

    if parts is not None:
        at = parts + (tl.program_id(1) * SEGMENTS * BLOCK_M + m[None, :]) * BLOCK_N + n[:, None]
        tl.store(at + tl.program_id(0) * BLOCK_M * BLOCK_N, total, is_row[None, :])
        if not arrives_last(arrivals + tl.program_id(1), SEGMENTS):
            return
        total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
        for part in tl.static_range(SEGMENTS):
            total += tl.load(at + part * BLOCK_M * BLOCK_N, is_row[None, :], 0.0, cache_modifier=".cg")

    if bias is not None:
        total += tl.load(bias + lines).to(tl.float32)[:, None]
    if GATED:
        gate, value = tl.split(tl.reshape(tl.trans(total), (BLOCK_M, BLOCK_N // 2, 2)))
        result = activate(gate, ACTIVATION) * value
    else:
        result = activate(tl.trans(total), ACTIVATION)
    columns = first_output + tl.arange(0, BLOCK_N // SIDES)[None, :]
    places, inside = row[:, None] * OUTPUTS + columns, is_row[:, None] & (columns < OUTPUTS)
    if residual is not None:
        result += tl.load(residual + places, inside, 0.0).to(tl.float32)
    tl.store(out + places, result, inside)


def tile_product(x: Tensor, layer: Linear, residual: Tensor | None, dtype: torch.dtype, launch: Launch) -> Tensor:
    """All of `linear` but its norm. `x` is in the order of the layer's columns."""
    (rows, inputs), (weight, coding, columns) = x.shape, stored_weight(layer)
    lines = layer.out_features * (2 if layer.gated else 1)
    tile = choose_tile(rows, coding, x.element_size(), launch)
    segments = _segment_count(lines, inputs) if rows <= _FEW_ROWS or launch.deterministic else 1
    segment = triton.cdiv(inputs, segments * tile.inputs) * tile.inputs
    grid, parts = (triton.cdiv(rows, tile.rows), triton.cdiv(lines, tile.outputs)), None
    if segments > 1 and rows <= _FEW_ROWS:
        assert grid[0] == 1 and grid[1] <= MOST_SPLIT_SUMS
        grid, parts = (segments, grid[1]), x.new_empty(grid[1], segments, tile.rows, tile.outputs, dtype=torch.float32)
    out = x.new_empty(rows, layer.out_features, dtype=dtype)
    tile_product_kernel[grid](
        *(x, out, weight, layer.bias, residual, parts, launch.arrivals, rows),
        *(coding, inputs, columns, layer.out_features, layer.activation.value, layer.gated, segment, segments),
        *(tile.rows, tile.outputs, tile.inputs),
        num_warps=tile.warps,
        num_stages=tile.stages,
        **launch.options,
    )
    return out


def _segment_count(lines: int, inputs: int) -> int:
    return int(max(min(_TARGET_PROGRAMS // triton.cdiv(lines, 64), inputs // _LEAST_SEGMENT, 8), 1))


def choose_tile(rows: int, coding: Coding | None, itemsize: int, launch: Launch) -> Tile:
    """Where the order is fixed, the inputs do not follow the rows."""
    itemsize = launch.operand_bytes(itemsize)
    if rows <= 256 or itemsize == 4:
        block_m, block_n, warps = 16 if rows <= 16 else 64, 64, 4
    else:
        block_m, block_n, warps = 128, 128, 8
    # Codes are narrow, so it takes more of them to keep the memory busy. Without matrix units, registers are short.
    is_deep = coding is not None and itemsize == 2 and (launch.deterministic or block_m < 128)
    block_k = 128 if is_deep else 64 if itemsize == 2 else 32
    weight_bytes = block_n * block_k * itemsize
    # Quantized weights may pass through shared memory a second time, once they are widened.
    stage_bytes = block_m * block_k * itemsize + (weight_bytes if coding is None else block_n * block_k * 5 // 4)
    stages = launch.stages(stage_bytes, 4 if block_m == 16 else 3, 0 if coding is None else weight_bytes)
    return Tile(block_m, block_n, block_k, warps, stages)


@triton.jit(do_not_specialize=["rows"])
def head_product_kernel(
    x: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    rows: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    head, row = tl.program_id(2), (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]).to(tl.int64)
    columns, number = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :], row * tl.num_programs(2) + head
    sums = tl.zeros((BLOCK, BLOCK), tl.float32)
    for first in range(0, INPUTS, BLOCK):
        inputs = first + tl.arange(0, BLOCK)
        values = tl.load(x + number * INPUTS + inputs[None, :], (row < rows) & (inputs[None, :] < INPUTS), 0.0)
        at = weight + (head * INPUTS + inputs[:, None]) * OUTPUTS + columns
        weights = tl.load(at, (inputs[:, None] < INPUTS) & (columns < OUTPUTS), 0.0)
        sums = tl.dot(values, weights, sums, input_precision="ieee")
    tl.store(out + number * OUTPUTS + columns, sums, (row < rows) & (columns < OUTPUTS))


def by_head(heads: Tensor, weight: Tensor, launch: Launch) -> Tensor:
    """[rows, heads, inputs] times [heads, inputs, outputs], with one tile for any number of rows."""
    (rows, count, inputs), outputs = heads.shape, weight.shape[2]
    block = 128 // launch.operand_bytes(heads.element_size())
    out = heads.new_empty(rows, count, outputs)
    head_product_kernel[(triton.cdiv(rows, block), triton.cdiv(outputs, block), count)](
        *(heads.contiguous(), out, weight, rows, inputs, outputs, block),
        num_stages=launch.stages(2 * block * block * heads.element_size(), 3),
        **launch.options,
    )
    return out
