"""The activations, norms and projections that operators take as arguments."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from torch import Tensor


class Activation(IntEnum):
    NONE = 0
    RELU = 1
    SILU = 2
    GELU = 3
    GELU_TANH = 4
    TANH = 5
    SIGMOID = 6
    RELU_SQUARED = 7


@dataclass(frozen=True)
class Norm:
    """RMSNorm, or LayerNorm if `centered`. Its tensors are float32."""

    weight: Tensor
    eps: float
    bias: Tensor | None = None
    centered: bool = False
    # For `Kernels.normalize` alone: a row is this many equal runs, each normed by itself.
    groups: int = 1


@dataclass(frozen=True)
class Linear:
    """A projection, laid out for one backend by `Kernels.pack`."""

    weight: Tensor
    bias: Tensor | None
    in_features: int
    out_features: int
    activation: Activation
    # The weight is a gate stacked on a value, and the result is activation(gate) * value.
    gated: bool
    # The backend's own description of how `weight` is laid out.
    layout: Any = None
    # Of quantized weights, where the backend keeps them apart.
    scales: Tensor | None = None
    # Set if the tensor-parallel ranks each hold some of the inputs, so that their results must be summed.
    rank: int | None = None
    # In place of `weight`, where a file stores stacked projections in different forms. Their results lie side by
    # side or, if gated, are multiplied.
    parts: tuple["Linear", ...] = ()


def check_width(x: Tensor | None, width: int) -> None:
    """Compiled kernels would read past a tensor of another shape."""
    if x is not None and x.shape[-1] != width:
        raise ValueError(f"a layer for rows of {width} values is given rows of {x.shape[-1]}")
