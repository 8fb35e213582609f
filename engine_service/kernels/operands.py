"""The activations, norms and projections that operators take as arguments."""

from dataclasses import dataclass, replace
from enum import Enum, IntEnum, auto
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


class SiteKind(Enum):
    PROJECTION = auto()
    HEAD = auto()
    # As a projection of one-hot rows: its inputs are the tokens.
    EMBEDDING = auto()
    NORM = auto()


@dataclass(frozen=True, eq=False)
class Site:
    """Which part of which module of the checkpoint an operand holds. It is where an adapter can change that module."""

    kind: SiteKind
    module: str
    # Of the whole module: its outputs and inputs.
    shape: tuple[int, int]
    # Those that the operand has, in its order.
    outputs: tuple[range, ...]
    inputs: range
    # What the operand adds to the whole module's results, on the host.
    bias: Tensor | None = None
    # Of the ranks whose results are summed, only one does.
    adds_bias: bool = True
    # Its weight is stored as [inputs, outputs].
    is_transposed: bool = False
    # A norm's weight is (the stored one + offset) * factor.
    offset: float = 0.0
    factor: float = 1.0

    @staticmethod
    def whole(kind: SiteKind, module: str, outputs: int, inputs: int, **others: Any) -> "Site":
        return Site(kind, module, (outputs, inputs), (range(outputs),), range(inputs), **others)

    @property
    def width(self) -> int:
        return sum(map(len, self.outputs))


@dataclass(frozen=True)
class Norm:
    """RMSNorm, or LayerNorm if `centered`. Its tensors are float32."""

    weight: Tensor
    eps: float
    bias: Tensor | None = None
    centered: bool = False
    # For `Kernels.normalize` alone: a row is this many equal runs, each normed by itself.
    groups: int = 1
    site: Site | None = None

    def reweighted(self, weight: Tensor, factor: float) -> "Norm":
        """`weight` is its own times `factor`."""
        return replace(self, weight=weight, site=self.site and replace(self.site, factor=self.site.factor * factor))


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
    # Their outputs lie side by side, and are all of its own before any gating.
    sites: tuple[Site, ...] = ()
    # It was packed as gated, but gives its gates and then its values.
    was_gated: bool = False


def check_width(x: Tensor | None, width: int) -> None:
    """Compiled kernels would read past a tensor of another shape."""
    if x is not None and x.shape[-1] != width:
        raise ValueError(f"a layer for rows of {width} values is given rows of {x.shape[-1]}")
