"""Norms and activations."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_service.kernels.cuda.overlap import EARLY_START, await_inputs
from engine_service.kernels.operands import Activation, Linear, Norm

_RELU, _SILU = tl.constexpr(Activation.RELU.value), tl.constexpr(Activation.SILU.value)
_GELU, _GELU_TANH = tl.constexpr(Activation.GELU.value), tl.constexpr(Activation.GELU_TANH.value)
_TANH, _SIGMOID = tl.constexpr(Activation.TANH.value), tl.constexpr(Activation.SIGMOID.value)
_RELU_SQUARED = tl.constexpr(Activation.RELU_SQUARED.value)
_FINISH_BLOCK = 1024


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == _RELU:
        x = tl.maximum(x, 0.0)
    elif ACTIVATION == _SILU:
        x = x * tl.sigmoid(x)
    elif ACTIVATION == _GELU:
        x = 0.5 * x * (1.0 + tl.erf(x * 0.70710678))
    elif ACTIVATION == _GELU_TANH:
        x = x * tl.sigmoid(1.59576912 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == _TANH:
        x = 2.0 * tl.sigmoid(2.0 * x) - 1.0
    elif ACTIVATION == _SIGMOID:
        x = tl.sigmoid(x)
    elif ACTIVATION == _RELU_SQUARED:
        x = tl.maximum(x, 0.0) * x
    return x


@triton.jit
def normalize_kernel(
    x: tl.tensor,
    out: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CENTERED: tl.constexpr,
) -> None:
    await_inputs()
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = (tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * WIDTH + columns
    columns += tl.program_id(1) * WIDTH
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    if CENTERED:
        values = tl.where(inside, values - tl.sum(values) / WIDTH, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * tl.load(weight + columns, inside)
    if bias is not None:
        values += tl.load(bias + columns, inside)
    if residual is not None:
        values += tl.load(residual + at, inside).to(tl.float32)
    tl.store(out + at, values, inside)


@triton.jit
def finish_kernel(
    product: tl.tensor,
    out: tl.tensor,
    residual: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    source = product + row * (2 * WIDTH if GATED else WIDTH) + columns
    values = activate(tl.load(source, inside).to(tl.float32), ACTIVATION)
    if GATED:
        values *= tl.load(source + WIDTH, inside).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + row * WIDTH + columns, inside).to(tl.float32)
    tl.store(out + row * WIDTH + columns, values, inside)


@triton.jit
def multiply_kernel(
    gate: tl.tensor,
    value: tl.tensor,
    out: tl.tensor,
    GATES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    shares = activate(tl.load(gate + row * GATES + columns % GATES, inside).to(tl.float32), ACTIVATION)
    tl.store(out + row * WIDTH + columns, shares * tl.load(value + row * WIDTH + columns, inside), inside)


def multiply(gate: Tensor, value: Tensor, activation: Activation) -> Tensor:
    (rows, width), out = value.shape, torch.empty_like(value)
    grid = (rows, triton.cdiv(width, _FINISH_BLOCK))
    multiply_kernel[grid](gate, value, out, gate.shape[1], width, _FINISH_BLOCK, activation.value, **EARLY_START)
    return out


def normalize(x: Tensor, norm: Norm, residual: Tensor | None) -> Tensor:
    width = x.shape[1] // norm.groups
    out, block = torch.empty_like(x), triton.next_power_of_2(width)
    warps = min(max(block // 512, 1), 8)
    normalize_kernel[(len(x), norm.groups)](
        x, out, residual, norm.weight, norm.bias, norm.eps, width, block, norm.centered, num_warps=warps, **EARLY_START
    )
    return out


def finish(product: Tensor, layer: Linear, residual: Tensor | None) -> Tensor:
    """Applies the layer's activation and gate, and adds the residual."""
    if layer.activation == Activation.NONE and not layer.gated and residual is None:
        return product
    out = product.new_empty(len(product), layer.out_features)
    grid = (len(product), triton.cdiv(layer.out_features, _FINISH_BLOCK))
    finish_kernel[grid](
        product, out, residual, layer.out_features, _FINISH_BLOCK, layer.activation.value, layer.gated, **EARLY_START
    )
    return out
