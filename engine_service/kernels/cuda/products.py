"""The matrix products that cuBLAS does not cover well: one row with everything fused, and int8 weights."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from engine_service.kernels.cuda.overlap import EARLY_START, await_inputs
from engine_service.kernels.cuda.rowwise import activate
from engine_service.kernels.interface import Linear, Norm

GROUP = 32
_GROUP = tl.constexpr(GROUP)


def quantize(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns int8 [outputs, inputs padded to whole groups], and a scale for each group."""
    groups = F.pad(weight.float(), (0, -weight.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    # The margin keeps the peak within 127 steps once the scale is rounded.
    scales = (groups.abs().amax(-1, keepdim=True) * (1.004 / 127)).clamp(min=1e-7).to(dtype)
    return (groups / scales).round().clamp(-127, 127).to(torch.int8).flatten(1), scales[..., 0].contiguous()


@triton.jit
def _load_weights(
    weight: tl.tensor,
    scales: tl.tensor,
    outputs: tl.tensor,
    first: tl.tensor,
    STRIDE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    inputs = first + tl.arange(0, BLOCK_K)
    at = weight + outputs[:, None].to(tl.int64) * STRIDE + inputs[None, :]
    values = tl.load(at, inputs[None, :] < STRIDE, 0, eviction_policy="evict_first")
    if scales is not None:
        groups = first // _GROUP + tl.arange(0, BLOCK_K // _GROUP)
        at_scales = scales + outputs[:, None] * (STRIDE // _GROUP) + groups[None, :]
        steps = tl.load(at_scales, groups[None, :] < STRIDE // _GROUP, 0).to(tl.float32)
        grouped = tl.reshape(values, (BLOCK_N, BLOCK_K // _GROUP, _GROUP)).to(tl.float32) * steps[:, :, None]
        values = tl.reshape(grouped, (BLOCK_N, BLOCK_K))
    return values


@triton.jit
def row_product_kernel(
    x: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    INPUTS: tl.constexpr,
    STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    outputs = tl.minimum(columns, OUTPUTS - 1)
    # The first weights are on their way while the kernel before this one ends.
    weights = _load_weights(weight, scales, outputs, 0, STRIDE, BLOCK_N, BLOCK_K)
    if GATED:
        gated_weights = _load_weights(weight, scales, outputs + OUTPUTS, 0, STRIDE, BLOCK_N, BLOCK_K)
    await_inputs()
    sums = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    gated_sums = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    squares = tl.zeros((BLOCK_K,), tl.float32)
    for first in tl.static_range(0, INPUTS, BLOCK_K):
        inputs = first + tl.arange(0, BLOCK_K)
        values = tl.load(x + inputs, inputs < INPUTS, 0.0).to(tl.float32)
        if norm_weight is not None:
            squares += values * values
            values *= tl.load(norm_weight + inputs, inputs < INPUTS, 0.0)
        if first > 0:
            weights = _load_weights(weight, scales, outputs, first, STRIDE, BLOCK_N, BLOCK_K)
            if GATED:
                gated_weights = _load_weights(weight, scales, outputs + OUTPUTS, first, STRIDE, BLOCK_N, BLOCK_K)
        sums += weights.to(tl.float32) * values[None, :]
        if GATED:
            gated_sums += gated_weights.to(tl.float32) * values[None, :]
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
def int8_product_kernel(
    x: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    INPUTS: tl.constexpr,
    STRIDE: tl.constexpr,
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
        weights = _load_weights(weight, scales, outputs, first, STRIDE, BLOCK_N, BLOCK_K)
        sums = tl.dot(weights.to(values.dtype), values, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + outputs).to(tl.float32)[:, None]
    tl.store(
        out + row[None, :] * OUTPUTS + columns[:, None], sums, (row[None, :] < rows) & (columns[:, None] < OUTPUTS)
    )


def row_blocks(layer: Linear) -> tuple[int, int, int]:
    """Outputs and inputs that a program handles at once, and its warps."""
    outputs = (1 if layer.gated else 2) * (1 if layer.scales is None else 2)
    return outputs, min(2048, max(GROUP, triton.next_power_of_2(layer.in_features))), 4


def row_product(x: Tensor, layer: Linear, norm: Norm | None, residual: Tensor | None, dtype: torch.dtype) -> Tensor:
    """All of `linear` for one row. `norm` is an RMSNorm with no bias."""
    out = x.new_empty(1, layer.out_features, dtype=dtype)
    block_n, block_k, warps = row_blocks(layer)
    row_product_kernel[(triton.cdiv(layer.out_features, block_n),)](
        *(x, out, layer.weight, layer.scales, layer.bias, residual),
        *((None, 0.0) if norm is None else (norm.weight, norm.eps)),
        *(layer.in_features, layer.weight.shape[1], layer.out_features, layer.activation.value, layer.gated),
        *(block_n, block_k),
        num_warps=warps,
        **EARLY_START,
    )
    return out


def int8_product(x: Tensor, layer: Linear, dtype: torch.dtype) -> Tensor:
    """x @ weight.T + bias."""
    rows, (outputs, stride) = len(x), layer.weight.shape
    out = x.new_empty(rows, outputs, dtype=dtype)
    block_m, block_n, block_k = (16, 32, 256) if rows <= 16 else (64, 64, 128) if rows <= 256 else (128, 128, 64)
    int8_product_kernel[(triton.cdiv(rows, block_m), triton.cdiv(outputs, block_n))](
        *(x, out, layer.weight, layer.scales, layer.bias, rows, layer.in_features, stride, outputs),
        *(block_m, block_n, block_k),
        num_warps=8 if rows > 256 else 4,
    )
    return out
