"""Norms and activations."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from engine_service.kernels.operands import Activation, Norm

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.NONE: lambda x: x,
    Activation.RELU: F.relu,
    Activation.SILU: F.silu,
    Activation.GELU: F.gelu,
    Activation.GELU_TANH: lambda x: F.gelu(x, approximate="tanh"),
    Activation.TANH: torch.tanh,
    Activation.SIGMOID: torch.sigmoid,
    Activation.RELU_SQUARED: lambda x: F.relu(x).square(),
}


def normalize(x: Tensor, norm: Norm) -> Tensor:
    wide: Tensor = x.float().unflatten(-1, (norm.groups, -1))
    if norm.centered:
        wide = wide - wide.mean(-1, keepdim=True)
    wide = (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps)).flatten(-2) * norm.weight
    return (wide if norm.bias is None else wide + norm.bias).to(x.dtype)
