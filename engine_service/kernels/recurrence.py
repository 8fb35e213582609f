"""The arguments of the operators that carry a state from each row of a sequence to the next."""

import math
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

from torch import Tensor

from engine_service.kernels.layout import LayerState
from engine_service.kernels.operands import Activation, Norm, check_width

# The most channels whose history is one piece of state.
_PIECE_CHANNELS = 512
# Kernels take channels and a head's values in runs of this many.
_RUN = 32


def _padded(width: int) -> int:
    return -(-width // _RUN) * _RUN


@dataclass(frozen=True, eq=False)
class Convolution:
    """Each of a row's first channels becomes a weighted sum of its latest values. Any others pass unchanged."""

    # float32 [taps, channels], the oldest tap first.
    weight: Tensor
    bias: Tensor | None = None
    activation: Activation = Activation.NONE

    @property
    def taps(self) -> int:
        return len(self.weight)

    @property
    def channels(self) -> int:
        return self.weight.shape[1]

    @property
    def piece_channels(self) -> int:
        return min(_padded(self.channels), _PIECE_CHANNELS)

    @cached_property
    def state(self) -> LayerState:
        """A piece is [taps - 1, piece_channels]."""
        return LayerState(-(-self.channels // self.piece_channels), (self.taps - 1) * self.piece_channels)

    def check(self, x: Tensor) -> None:
        check_width(self.bias, self.channels)
        if x.shape[1] < self.channels or self.taps < 2:
            raise ValueError(f"{self.taps} taps over {self.channels} channels are given rows of {x.shape[1]}")


class Rule(IntEnum):
    # u = sigmoid(strength) * (v - S'k), with q and k of unit length, and q then divided by the root of its width.
    DELTA = 0
    # u = step * v.
    MAMBA = 1


@dataclass(frozen=True, eq=False)
class Scan:
    """Linear attention, a token at a time. Each head keeps a matrix S of [key_dim, value_dim]:

        step = softplus(step + step_bias), within step_limits
        S = exp(rate * step) * S
        S = S + k u'
        result = norm(S'q + skip * v) * silu(gate)

    A row has side by side: queries and keys for each group of heads; values and gates for each head; a step for each
    head; and under the delta rule a strength for each.
    """

    rule: Rule
    heads: int
    groups: int
    key_dim: int
    value_dim: int
    # These are float32 [heads].
    rate: Tensor
    step_bias: Tensor
    skip: Tensor | None = None
    step_limits: tuple[float, float] = (0.0, math.inf)
    # An RMSNorm of each head.
    norm: Norm | None = None

    @property
    def input_widths(self) -> list[int]:
        keys, strengths = self.groups * self.key_dim, self.heads if self.rule is Rule.DELTA else 0
        return [keys, keys, self.output_width, self.output_width, self.heads, strengths]

    @property
    def output_width(self) -> int:
        return self.heads * self.value_dim

    @cached_property
    def state(self) -> LayerState:
        """A piece is one head's matrix, in an order that each backend chooses."""
        return LayerState(self.heads, self.key_dim * _padded(self.value_dim))

    def check(self, x: Tensor) -> None:
        check_width(x, sum(self.input_widths))
        check_width(None if self.norm is None else self.norm.weight, self.value_dim)
        for each in (self.rate, self.step_bias, self.skip):
            check_width(each, self.heads)
        if self.heads % self.groups:
            raise ValueError(f"{self.heads} heads do not make {self.groups} equal groups")
