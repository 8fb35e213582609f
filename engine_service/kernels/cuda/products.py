"""The matrix products that cuBLAS does not cover well: one row with everything fused, and quantized weights."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_service.kernels.cuda.overlap import EARLY_START, await_inputs
from engine_service.kernels.cuda.packed import Arrays, Coding, Packed, load_tile, sum_groups, widen
from engine_service.kernels.cuda.rowwise import activate
from engine_service.kernels.operands import Linear, Norm


@triton.jit
def load_weights(
    weight: tl.tensor,
    outputs: tl.tensor,
    first: tl.tensor,
    CODING: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    if CODING is None:
        inputs = first + tl.arange(0, BLOCK_K)
        at = weight + outputs[:, None].to(tl.int64) * COLUMNS + inputs[None, :]
        values = tl.load(at, inputs[None, :] < COLUMNS, 0, eviction_policy="evict_first")
    else:
        values = load_tile(weight, outputs, first, CODING, COLUMNS, BLOCK_K)
    return values


@triton.jit
def multiply_row(weights: tl.tensor, x: tl.tensor, CODING: tl.constexpr) -> tl.tensor:
    """Terms that add up to each output."""
    return weights.to(tl.float32) * x[None, :] if CODING is None else sum_groups(weights, x, CODING)


@triton.jit
def row_product_kernel(
    x: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    CODING: tl.constexpr,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    outputs = tl.minimum(columns, OUTPUTS - 1)
    # The first weights are on their way while the kernel before this one ends.
    weights = load_weights(weight, outputs, 0, CODING, COLUMNS, BLOCK_K)
    if GATED:
        gated_weights = load_weights(weight, outputs + OUTPUTS, 0, CODING, COLUMNS, BLOCK_K)
    await_inputs()
    TERMS: tl.constexpr = BLOCK_K if CODING is None else BLOCK_K // CODING.group
    sums = tl.zeros((BLOCK_N, TERMS), tl.float32)
    gated_sums = tl.zeros((BLOCK_N, TERMS), tl.float32)
    squares = tl.zeros((BLOCK_K,), tl.float32)
    for first in tl.static_range(0, INPUTS, BLOCK_K):
        inputs = first + tl.arange(0, BLOCK_K)
        values = tl.load(x + inputs, inputs < INPUTS, 0.0).to(tl.float32)
        if norm_weight is not None:
            squares += values * values
            values *= tl.load(norm_weight + inputs, inputs < INPUTS, 0.0)
        if first > 0:
            weights = load_weights(weight, outputs, first, CODING, COLUMNS, BLOCK_K)
            if GATED:
                gated_weights = load_weights(weight, outputs + OUTPUTS, first, CODING, COLUMNS, BLOCK_K)
        sums += multiply_row(weights, values, CODING)
        if GATED:
            gated_sums += multiply_row(gated_weights, values, CODING)
    # RMSNorm's divisor is the same for every input, so it can wait until the sums are done.
    scale = tl.rsqrt(tl.sum(squares) / INPUTS + eps) if norm_weight is not None else 1.0
    result = tl.sum(sums, 1) * scale
    if bias is not None:
        result += tl.load(bias + outputs).to(tl.float32)
    result = activate(result, ACTIVATION)
    if GATED:
        value = tl.sum(gated_sums, 1) * scale
        if bias is not None:
            value += tl.load(bias + OUTPUTS + outputs).to(tl.float32)
        result *= value
    if residual is not None:
        result += tl.load(residual + outputs).to(tl.float32)
    tl.store(out + columns, result, columns < OUTPUTS)


@triton.jit(do_not_specialize=["rows"])
def packed_product_kernel(
    x: tl.tensor,
    out: tl.tensor,
    arrays: Arrays,
    bias: tl.tensor,
    rows: tl.tensor,
    CODING: tl.constexpr,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    outputs = tl.minimum(columns, OUTPUTS - 1)
    # Transposed, because Hopper's matrix units take only their left operand from registers.
    sums = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for first in range(0, INPUTS, BLOCK_K):
        inputs = first + tl.arange(0, BLOCK_K)
        values = tl.load(
            x + row[None, :] * INPUTS + inputs[:, None], (row[None, :] < rows) & (inputs[:, None] < INPUTS), 0.0
        )
        weights = widen(load_tile(arrays, outputs, first, CODING, COLUMNS, BLOCK_K), CODING)
        sums = tl.dot(weights.to(values.dtype), values, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + outputs).to(tl.float32)[:, None]
    tl.store(
        out + row[None, :] * OUTPUTS + columns[:, None], sums, (row[None, :] < rows) & (columns[:, None] < OUTPUTS)
    )


def row_blocks(coding: Coding | None, inputs: int, gated: bool) -> tuple[int, int, int]:
    """Outputs and inputs that a program handles at once, and its warps."""
    if coding is None:
        return 1 if gated else 2, min(2048, max(32, triton.next_power_of_2(inputs))), 4
    # A thread has its columns of all the outputs, so that it widens and normalizes each input once for them all.
    a_warp = 32 * (16 if coding.low_bits == 8 else 32)
    warps = min(4, triton.next_power_of_2(triton.cdiv(inputs, a_warp)))
    return 4 if gated else 8, warps * a_warp, warps


def row_product(x: Tensor, layer: Linear, norm: Norm | None, residual: Tensor | None, dtype: torch.dtype) -> Tensor:
    """All of `linear` for one row, which is in the order of the layer's columns. `norm` is an RMSNorm with no bias."""
    out, inputs = x.new_empty(1, layer.out_features, dtype=dtype), x.shape[1]
    weight, coding, columns = layer.weight, None, inputs
    if layer.layout is not None:
        weight, coding, columns = layer.layout.arrays, layer.layout.coding, layer.layout.columns
    block_n, block_k, warps = row_blocks(coding, inputs, layer.gated)
    row_product_kernel[(triton.cdiv(layer.out_features, block_n),)](
        *(x, out, weight, layer.bias, residual),
        *((None, 0.0) if norm is None else (norm.weight, norm.eps)),
        *(coding, inputs, columns, layer.out_features, layer.activation.value, layer.gated),
        *(block_n, block_k),
        num_warps=warps,
        **EARLY_START,
    )
    return out


def _tile_blocks(rows: int) -> tuple[int, int, int, int]:
    """Rows, outputs and inputs that a program handles at once, and its warps."""
    if rows <= 16:
        return 16, 32, 256, 4
    if rows <= 256:
        return 64, 64, 128, 4
    return 128, 128, 64, 8


def packed_product(x: Tensor, weight: Packed, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """x @ weight.T + bias. `x` is in the order of the weight's columns."""
    (rows, inputs), outputs = x.shape, len(weight.arrays.scales)
    out = x.new_empty(rows, outputs, dtype=dtype)
    block_m, block_n, block_k, warps = _tile_blocks(rows)
    packed_product_kernel[(triton.cdiv(rows, block_m), triton.cdiv(outputs, block_n))](
        *(x, out, weight.arrays, bias, rows, weight.coding, inputs, weight.columns, outputs),
        *(block_m, block_n, block_k),
        num_warps=warps,
    )
    return out
