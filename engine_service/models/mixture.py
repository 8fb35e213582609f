"""A mixture of experts, for any family."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine_service.kernels.experts import Experts, Neurons, Router, Routing, StoredExpert
from engine_service.kernels.interface import Kernels
from engine_service.kernels.operands import Norm
from engine_service.kernels.quantized import Matrix, Quantized
from engine_service.weights.reader import Weights


class Names(NamedTuple):
    """What a family's checkpoints call the parts of a mixture. Each may have any of three layouts."""

    router: str = "gate"
    # Each expert apart, as `experts.N.NAME.weight`. Only experts that are gated have the first.
    apart: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    # All in two tensors of [experts, outputs, inputs], with an expert's gates before its values.
    fused: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj")
    # Fused floats are [experts, inputs, outputs].
    is_transposed: bool = False
    # Fused gates and values alternate.
    is_interleaved: bool = False


# The third layout has a tensor for each projection. GGUF files have it, and fused experts that are not gated.
_STACKED = ("experts.gate_proj", "experts.up_proj", "experts.down_proj")
_USUAL_NAMES = Names()


class _Projection(NamedTuple):
    weight: Matrix
    bias: Tensor | None

    def outputs(self, own: slice) -> "_Projection":
        return _Projection(self.weight[own], None if self.bias is None else self.bias[own])


class Mixture:
    """A router and its experts. Tensor-parallel ranks share out the neurons of every expert.

        self.mixture = Mixture(
            weights.under("mlp"),
            count=config.num_experts,
            size=config.moe_intermediate_size,
            routing=Routing(config.num_experts_per_tok, renormalizes=config.norm_topk_prob),
            neurons=Neurons(activation_named(config.hidden_act)),
        )
        ...
        x = self.mixture.forward(ops, x, norm=self.mlp_norm, residual=x)

    A shared expert's result can be the residual. Where the router has an input of its own, a family calls
    `ops.route(y, mixture.router, norm)` and `ops.experts(x, routes, mixture.experts)` itself.
    """

    def __init__(
        self,
        weights: Weights,
        *,
        count: int,
        size: int,
        routing: Routing,
        neurons: Neurons,
        names: Names = _USUAL_NAMES,
    ) -> None:
        """There are `count` experts, with `size` neurons each."""
        self.router = _load_router(weights, names.router, count, routing)
        self.experts = _load_experts(weights, names, count, size, neurons)

    def forward(self, ops: Kernels, x: Tensor, *, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        x = x if norm is None else ops.normalize(x, norm)
        return ops.experts(x, ops.route(x, self.router), self.experts, residual)


def grouped_routing(config: Any, weights: Weights) -> Routing:
    """DeepSeek-V3's, which other families have taken over with its names."""
    return Routing(
        config.num_experts_per_tok,
        sigmoid=True,
        renormalizes=bool(config.norm_topk_prob),
        scale=config.routed_scaling_factor,
        correction=weights.floats("gate.e_score_correction_bias"),
        groups=config.n_group,
        kept_groups=config.topk_group,
    )


def _load_router(weights: Weights, name: str, count: int, routing: Routing) -> Router:
    groups, kept = routing.groups, routing.kept_groups
    if not 1 <= kept <= groups or count % groups or (kept < groups and count < 2 * groups):
        raise weights.refusal(f"its {count} experts cannot form {groups} groups, of which a token keeps {kept}")
    if not 1 <= routing.chosen <= (eligible := count // groups * kept):
        raise weights.refusal(f"a token cannot choose {routing.chosen} of {eligible} experts")
    shape = weights.matrix(f"{name}.weight").shape
    bias = weights.floats(f"{name}.bias") if f"{name}.bias" in weights else None
    vectors = [each for each in (bias, routing.correction, routing.expert_scales) if each is not None]
    if shape[:-1] != (count,) or any(each.shape != (count,) for each in vectors):
        raise weights.refusal(f"{weights.prefix}{name} is not for the {count} experts of its config.json")
    # Like a table, it is never rounded: that would send tokens to other experts.
    return Router(weights.unrounded_linear(name), bias, routing)


def _load_experts(weights: Weights, names: Names, count: int, size: int, neurons: Neurons) -> Experts:
    first = 0 if neurons.gated else 1
    if f"experts.0.{names.apart[-1]}.weight" in weights:
        kinds = [[_apart(weights, f"experts.{n}.{name}") for n in range(count)] for name in names.apart[first:]]
    elif _STACKED[1] in weights or not neurons.gated:
        kinds = [_stacked(weights, name, count) for name in _STACKED[first:]]
    else:
        # transformers can also save any family under its own names.
        fused = _USUAL_NAMES.fused if _USUAL_NAMES.fused[0] in weights else names.fused
        both, outward = (_stacked(weights, name, count, names.is_transposed) for name in fused)
        halves = (slice(0, None, 2), slice(1, None, 2)) if names.is_interleaved else (slice(size), slice(size, None))
        kinds = [*([each.outputs(half) for each in both] for half in halves), outward]

    width = len(kinds[-1][0].weight)
    for kind in kinds:
        shape = (width, size) if kind is kinds[-1] else (size, width)
        if any(each.weight.shape != shape or (each.bias is not None and each.bias.shape != shape[:1]) for each in kind):
            raise weights.refusal(f"the shapes of {weights.prefix}experts do not match its config.json")
    stored = [_own_part(weights, expert[:-1], expert[-1]) for expert in zip(*kinds, strict=True)]
    experts = weights.kernels.pack_experts(stored, neurons)
    return experts if weights.shard.ranks == 1 else dataclasses.replace(experts, rank=weights.shard.rank)


def _apart(weights: Weights, name: str) -> _Projection:
    bias = weights.tensor(f"{name}.bias").float() if f"{name}.bias" in weights else None
    return _Projection(weights.matrix(f"{name}.weight"), bias)


def _stacked(weights: Weights, name: str, count: int, is_transposed: bool = False) -> list[_Projection]:
    """A quantized one is a matrix of [experts * outputs, inputs]."""
    whole = weights.matrix(name)
    biases = weights.tensor(f"{name}_bias").float() if f"{name}_bias" in weights else [None] * count
    matrices: Sequence[Matrix] = []
    if isinstance(whole, Quantized) and len(whole) % count == 0:
        outputs = len(whole) // count
        matrices = [whole[first : first + outputs] for first in range(0, len(whole), outputs)]
    elif isinstance(whole, Tensor) and whole.ndim == 3:
        matrices = (whole.mT if is_transposed else whole).unbind()
    if not len(matrices) == len(biases) == count:
        raise weights.refusal(f"{weights.prefix}{name} is not for the {count} experts of its config.json")
    return list(map(_Projection, matrices, biases))


def _own_part(weights: Weights, inward: Sequence[_Projection], outward: _Projection) -> StoredExpert:
    shard, (down, down_bias) = weights.shard, outward
    if shard.ranks > 1:
        own = shard.part(down.shape[1], down.shape[1])
        inward = [each.outputs(own) for each in inward]
        down = down.with_inputs(own) if isinstance(down, Quantized) else down[:, own]
    bias = None
    if any(each.bias is not None for each in inward):
        bias = torch.cat([torch.zeros(len(each.weight)) if each.bias is None else each.bias for each in inward])
    return StoredExpert(tuple(each.weight for each in inward), down, bias, None if shard.rank else down_bias)
