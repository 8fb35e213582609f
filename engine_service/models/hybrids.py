"""What the families with recurrent layers have in common."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from engine_service.kernels.attention import Attention
from engine_service.kernels.interface import Kernels
from engine_service.kernels.layout import LayerCache
from engine_service.kernels.operands import Activation, Norm
from engine_service.kernels.paging import PagedRows
from engine_service.kernels.recurrence import Convolution, Rule, Scan
from engine_service.models.stacks import check_layer_types
from engine_service.weights.reader import Shard, Weights


class Mixer(Protocol):
    """The part of a layer that looks at earlier tokens."""

    def forward(self, ops: Kernels, x: Tensor, rows: PagedRows, norm: Norm, residual: Tensor | None) -> Tensor: ...


def check_layers(weights: Weights, known: Collection[str]) -> None:
    config, ranks = weights.checkpoint.text_config, weights.shard.ranks
    check_layer_types(weights, *known)
    if "full_attention" not in config.layer_types:
        raise weights.refusal("none of its layers has attention")
    # The first rank lays out a slot of state for all, so their blocks must be of one size.
    if config.num_key_value_heads % ranks:
        raise weights.refusal(f"its {config.num_key_value_heads} KV heads do not divide among {ranks} ranks")


def splitting(weights: Weights, units: int) -> Weights:
    """A recurrent layer whose units do not divide evenly runs whole on every rank."""
    return weights.unsplit() if units % weights.shard.ranks else weights


def load_convolution(weights: Weights, channels: Sequence[Tensor], activation: Activation) -> Convolution:
    """Takes these channels, in this order, of a depthwise Conv1d."""
    weight, own = weights.floats("weight"), torch.cat(list(channels))
    bias = weights.floats("bias") if "bias" in weights else None
    if (
        weight.ndim != 3
        or weight.shape[1] != 1
        or len(weight) <= own.max()
        or (bias is not None and len(bias) != len(weight))
    ):
        raise ValueError(f"{weights.prefix}weight is {list(weight.shape)}")
    return Convolution(weight[own, 0].T.contiguous(), None if bias is None else bias[own], activation)


def own_channels(shard: Shard, sizes: Sequence[int], units: int) -> list[Tensor]:
    """This rank's channels of each of several runs that lie end to end."""
    return [run[shard.part(len(run), units)] for run in torch.arange(sum(sizes)).split(list(sizes))]


def own_floats(weights: Weights, name: str, units: int) -> Tensor:
    whole = weights.floats(name)
    return whole[weights.shard.part(len(whole), units)]


def attention_of(config: Any, shard: Shard, **arguments: Any) -> Attention:
    """Grouped heads with no window, as this rank has them."""
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    kv_heads = shard.count(config.num_key_value_heads)
    heads = config.num_attention_heads // config.num_key_value_heads * kv_heads
    return Attention(LayerCache(kv_heads, head_dim), heads, **{"scale": head_dim**-0.5, **arguments})


class SelfAttention:
    def __init__(self, config: Any, weights: Weights, output: str = "o_proj", **arguments: Any) -> None:
        """The `arguments` are those of Attention."""
        self.qkv = weights.linear("q_proj", "k_proj", "v_proj", split=config.num_key_value_heads)
        self.attention = attention_of(config, weights.shard, **arguments)
        self.output = weights.joining_linear(output, split=config.num_key_value_heads)

    def forward(self, ops: Kernels, x: Tensor, rows: PagedRows, norm: Norm, residual: Tensor | None) -> Tensor:
        attended = ops.attention(ops.linear(x, self.qkv, norm=norm), self.attention, rows)
        return ops.linear(attended, self.output, residual=residual)


class MambaShape(NamedTuple):
    heads: int
    head_dim: int
    groups: int
    state_size: int


class Mamba:
    """Mamba-2, as linear attention: its C are the queries, its B the keys and its x the values."""

    def __init__(self, config: Any, weights: Weights, shape: MambaShape, activation: Activation, eps: float) -> None:
        groups, weights = shape.groups, splitting(weights, shape.groups)
        shard, inner, keys = weights.shard, shape.heads * shape.head_dim, groups * shape.state_size
        z, x, b, c, steps = weights.projection("in_proj").split([inner, inner, keys, keys, shape.heads])
        self.inward = weights.stacked([part.own(shard, groups) for part in (c, b, x, z, steps)])
        channels = own_channels(shard, [inner, keys, keys], groups)
        self.convolution = load_convolution(weights.under("conv1d"), channels[::-1], activation)
        self.scan = Scan(
            Rule.MAMBA,
            heads=shape.heads // shard.ranks,
            groups=groups // shard.ranks,
            key_dim=shape.state_size,
            value_dim=shape.head_dim,
            rate=-own_floats(weights, "A_log", groups).exp(),
            step_bias=own_floats(weights, "dt_bias", groups),
            skip=own_floats(weights, "D", groups),
            step_limits=config.time_step_limit or (0.0, math.inf),
        )
        self.norm = Norm(own_floats(weights, "norm.weight", groups), eps, groups=groups // shard.ranks)
        self.outward = weights.joining_linear("out_proj", split=groups)

    def forward(self, ops: Kernels, x: Tensor, rows: PagedRows, norm: Norm, residual: Tensor | None) -> Tensor:
        y = ops.convolve(ops.linear(x, self.inward, norm=norm), self.convolution, rows)
        y = ops.normalize(ops.scan(y, self.scan, rows), self.norm)
        return ops.linear(y, self.outward, residual=residual)
