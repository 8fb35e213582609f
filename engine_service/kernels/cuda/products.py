"""The product of one row, with its norm, activation and residual in the same kernel."""

import triton
import triton.language as tl
from torch import Tensor

from engine_service.kernels.cuda.overlap import EARLY_START, await_inputs
from engine_service.kernels.cuda.packed import Arrays, Coding, load_tile, sum_groups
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
def _mean_and_divisor(
    x: tl.tensor, eps: tl.tensor, CENTERED: tl.constexpr, INPUTS: tl.constexpr, BLOCK_K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Of the row's norm. The divisor is given as its inverse."""
    sums, squares = tl.zeros((BLOCK_K,), tl.float32), tl.zeros((BLOCK_K,), tl.float32)
    if CENTERED:
        for first in tl.static_range(0, INPUTS, BLOCK_K):
            inputs = first + tl.arange(0, BLOCK_K)
            sums += tl.load(x + inputs, inputs < INPUTS, 0.0).to(tl.float32)
    mean = tl.sum(sums) / INPUTS
    for first in tl.static_range(0, INPUTS, BLOCK_K):
        inputs = first + tl.arange(0, BLOCK_K)
        values = tl.where(inputs < INPUTS, tl.load(x + inputs, inputs < INPUTS, 0.0).to(tl.float32) - mean, 0.0)
        squares += values * values
    return mean, tl.rsqrt(tl.sum(squares) / INPUTS + eps)


@triton.jit
def row_product_kernel(
    x: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    eps: tl.tensor,
    CENTERED: tl.constexpr,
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
    NORMS_FIRST: tl.constexpr = CENTERED or norm_bias is not None
    if NORMS_FIRST:
        mean, inverse = _mean_and_divisor(x, eps, CENTERED, INPUTS, BLOCK_K)
    for first in tl.static_range(0, INPUTS, BLOCK_K):
        inputs = first + tl.arange(0, BLOCK_K)
        values = tl.load(x + inputs, inputs < INPUTS, 0.0).to(tl.float32)
        if NORMS_FIRST:
            values = (values - mean) * inverse * tl.load(norm_weight + inputs, inputs < INPUTS, 0.0)
            if norm_bias is not None:
                values += tl.load(norm_bias + inputs, inputs < INPUTS, 0.0)
        elif norm_weight is not None:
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
    scale = tl.rsqrt(tl.sum(squares) / INPUTS + eps) if norm_weight is not None and not NORMS_FIRST else 1.0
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


def stored_weight(layer: Linear) -> tuple[Tensor | Arrays, Coding | None, int]:
    """For `load_weights`: the weight, its coding and its columns."""
    if layer.layout is None:
        return layer.weight, None, layer.in_features
    return layer.layout.arrays, layer.layout.coding, layer.layout.columns


def row_blocks(coding: Coding | None, inputs: int, gated: bool) -> tuple[int, int, int]:
    """Outputs and inputs that a program handles at once, and its warps."""
    if coding is None:
        return 1 if gated else 2, min(2048, max(32, triton.next_power_of_2(inputs))), 4
    # A thread has its columns of all the outputs, so that it widens and normalizes each input once for them all.
    a_warp = 32 * (16 if coding.low_bits == 8 else 32)
    warps = min(4, triton.next_power_of_2(triton.cdiv(inputs, a_warp)))
    return 4 if gated else 8, warps * a_warp, warps


def row_product(x: Tensor, out: Tensor, layer: Linear, norm: Norm | None, residual: Tensor | None) -> Tensor:
    """All of `linear` for one row, which is in the order of the layer's columns. Fills `out` and returns it."""
    inputs, (weight, coding, columns) = x.shape[1], stored_weight(layer)
    block_n, block_k, warps = row_blocks(coding, inputs, layer.gated)
    row_product_kernel[(triton.cdiv(layer.out_features, block_n),)](
        *(x, out, weight, layer.bias, residual),
        *((None, None, 0.0, False) if norm is None else (norm.weight, norm.bias, norm.eps, norm.centered)),
        *(coding, inputs, columns, layer.out_features, layer.activation.value, layer.gated),
        *(block_n, block_k),
        num_warps=warps,
        **EARLY_START,
    )
    return out
