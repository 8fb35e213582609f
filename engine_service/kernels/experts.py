"""The arguments of `route` and `experts`, the two operators of a mixture of experts."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from engine_service.kernels.operands import Activation, Linear
from engine_service.kernels.quantized import Matrix


@dataclass(frozen=True)
class Routing:
    """How a row's logits choose its experts, and give each a share. Its tensors are float32, with a value an expert.

    The best-scored are chosen, and of equals the first. A softmax of only the chosen logits is the default here.
    """

    chosen: int
    # A score is the sigmoid of a logit, and not its part of the softmax.
    sigmoid: bool = False
    # A share is the expert's score, divided by the sum of the chosen ones if this is set, and then scaled.
    renormalizes: bool = True
    scale: float = 1.0
    expert_scales: Tensor | None = None
    # Added to sigmoid scores while choosing. It is no part of a share.
    correction: Tensor | None = None
    # Sigmoid scores may form equal runs. Only the runs whose two best add up to the most are chosen from.
    groups: int = 1
    kept_groups: int = 1


@dataclass(frozen=True)
class Router:
    projection: Linear
    # float32, added to the logits.
    bias: Tensor | None
    routing: Routing


@dataclass(frozen=True)
class Neurons:
    """What lies between an expert's projections: activation(gate) * value, or the activation alone."""

    activation: Activation
    gated: bool = True
    # For gpt-oss: with the gate kept below `limit` and the value within it,
    # activation(slope * gate) / slope * (value + shift).
    limit: float = math.inf
    slope: float = 1.0
    shift: float = 0.0


class StoredExpert(NamedTuple):
    """Its matrices are [outputs, inputs], in the type or the form that they are stored in."""

    # The gate's, if there is one, and the value's.
    inward: tuple[Matrix, ...]
    outward: Matrix
    # The gate's and the value's, end to end.
    inward_bias: Tensor | None = None
    outward_bias: Tensor | None = None


@dataclass(frozen=True)
class Experts:
    """The experts of one layer, laid out for one backend by `Kernels.pack_experts`."""

    count: int
    # Of the rows that go in and come out.
    width: int
    neurons: Neurons
    # The backend's own.
    weights: Any
    # Set if the tensor-parallel ranks each hold some of every expert's neurons, so that their results must be summed.
    rank: int | None = None
