"""Qwen3-Next and the text models of Qwen3.5: the gated delta rule in most layers, and gated attention in the rest."""

from typing import Any

from torch import Tensor

from engine_service.kernels.experts import Neurons, Routing
from engine_service.kernels.interface import Kernels
from engine_service.kernels.operands import Activation, Norm
from engine_service.kernels.paging import PagedRows
from engine_service.kernels.recurrence import Rule, Scan
from engine_service.models import hybrids
from engine_service.models.activations import activation_named
from engine_service.models.base import Model
from engine_service.models.families.llama import FeedForward, Mlp
from engine_service.models.families.qwen3_moe import is_sparse
from engine_service.models.mixture import Mixture
from engine_service.models.registry import family
from engine_service.models.rotary import rotation_axes, rotation_table
from engine_service.models.stacks import decoder_of
from engine_service.weights.reader import Projection, Weights

_MROPE_SECTIONS = (11, 11, 10)


class DeltaNet:
    def __init__(self, config: Any, weights: Weights) -> None:
        groups, heads = config.linear_num_key_heads, config.linear_num_value_heads
        keys, values = groups * config.linear_key_head_dim, heads * config.linear_value_head_dim
        weights = hybrids.splitting(weights, groups)
        shard = weights.shard

        if config.model_type == "qwen3_next":
            # Each group's outputs lie together.
            qkvz = _by_kind(weights, "in_proj_qkvz", [keys, keys, values, values], groups)
            strengths, steps = _by_kind(weights, "in_proj_ba", [heads, heads], groups)
            self.inward = weights.stacked([part for kind in (*qkvz, steps, strengths) for part in kind])
        else:
            qkv = weights.projection("in_proj_qkv").split([keys, keys, values])
            others = map(weights.projection, ("in_proj_z", "in_proj_a", "in_proj_b"))
            self.inward = weights.stacked([part.own(shard, groups) for part in (*qkv, *others)])
        channels = hybrids.own_channels(shard, [keys, keys, values], groups)
        self.convolution = hybrids.load_convolution(
            weights.under("conv1d"), channels, activation_named(config.hidden_act)
        )
        self.scan = Scan(
            Rule.DELTA,
            heads=heads // shard.ranks,
            groups=groups // shard.ranks,
            key_dim=config.linear_key_head_dim,
            value_dim=config.linear_value_head_dim,
            rate=-hybrids.own_floats(weights, "A_log", groups).exp(),
            step_bias=hybrids.own_floats(weights, "dt_bias", groups),
            norm=Norm(weights.floats("norm.weight"), config.rms_norm_eps),
        )
        self.outward = weights.joining_linear("out_proj", split=groups)

    def forward(self, ops: Kernels, x: Tensor, rows: PagedRows, norm: Norm, residual: Tensor | None) -> Tensor:
        y = ops.convolve(ops.linear(x, self.inward, norm=norm), self.convolution, rows)
        return ops.linear(ops.scan(y, self.scan, rows), self.outward, residual=residual)


class GatedAttention:
    def __init__(self, config: Any, weights: Weights, rotation: Tensor, axes: Tensor | None) -> None:
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        queries, gates = _by_kind(weights, "q_proj", [heads * config.head_dim] * 2, heads)
        keys_and_values = (weights.projection(name).own(weights.shard, kv_heads) for name in ("k_proj", "v_proj"))
        self.qkv, self.gate = weights.stacked([*queries, *keys_and_values]), weights.stacked(gates)
        self.attention = hybrids.attention_of(
            config,
            weights.shard,
            rotation=rotation,
            rotation_axes=axes,
            query_norm=_norm(config, weights, "q_norm"),
            key_norm=_norm(config, weights, "k_norm"),
        )
        self.output = weights.joining_linear("o_proj", split=kv_heads)

    def forward(self, ops: Kernels, x: Tensor, rows: PagedRows, norm: Norm, residual: Tensor | None) -> Tensor:
        attended = ops.attention(ops.linear(x, self.qkv, norm=norm), self.attention, rows)
        gated = ops.multiply(ops.linear(x, self.gate, norm=norm), attended, Activation.SIGMOID)
        return ops.linear(gated, self.output, residual=residual)


class SharedMixture:
    """Routed experts, and a gated one that every token uses."""

    def __init__(self, config: Any, weights: Weights) -> None:
        activation = activation_named(config.hidden_act)
        renormalizes = config.model_type != "qwen3_next" or config.norm_topk_prob
        self.routed = Mixture(
            weights,
            count=config.num_experts,
            size=config.moe_intermediate_size,
            routing=Routing(config.num_experts_per_tok, renormalizes=renormalizes),
            neurons=Neurons(activation),
        )
        self.shared = Mlp(weights.under("shared_expert"), config.shared_expert_intermediate_size, activation)
        self.shared_gate = weights.unrounded_linear("shared_expert_gate")

    def forward(self, ops: Kernels, x: Tensor, *, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        x = x if norm is None else ops.normalize(x, norm)
        shared = ops.multiply(ops.linear(x, self.shared_gate), self.shared.forward(ops, x), Activation.SIGMOID)
        return self.routed.forward(ops, x, residual=shared if residual is None else ops.add(shared, residual))


class Block:
    def __init__(self, config: Any, weights: Weights, layer: int, rotation: Tensor, axes: Tensor | None) -> None:
        self.mixer_norm = _norm(config, weights, "input_layernorm")
        self.mixer: hybrids.Mixer
        if config.layer_types[layer] == "full_attention":
            self.mixer = GatedAttention(config, weights.under("self_attn"), rotation, axes)
        else:
            self.mixer = DeltaNet(config, weights.under("linear_attn"))

        self.mlp_norm = _norm(config, weights, "post_attention_layernorm")
        self.mlp: FeedForward
        if _has_experts(config, weights, layer):
            self.mlp = SharedMixture(config, weights.under("mlp"))
        else:
            self.mlp = Mlp(weights.under("mlp"), config.intermediate_size, activation_named(config.hidden_act))

    def forward(self, ops: Kernels, x: Tensor, rows: PagedRows) -> Tensor:
        x = self.mixer.forward(ops, x, rows, self.mixer_norm, residual=x)
        return self.mlp.forward(ops, x, norm=self.mlp_norm, residual=x)


@family("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", splits=True)
def load(weights: Weights) -> Model:
    config = weights.checkpoint.text_config
    hybrids.check_layers(weights, ["linear_attention"])
    # Saved apart from its tower, Qwen3.5's text model keeps the names that it had beside it.
    nested = "model.language_model"
    body = weights.body(nested if f"{nested}.norm.weight" in weights else "model")
    rotation, axes = rotation_table(weights, partial=True), None
    if config.model_type != "qwen3_next":
        axes = rotation_axes(weights, rotation, _MROPE_SECTIONS, interleaved=True)
    layers = range(config.num_hidden_layers)
    blocks = [Block(config, body.under(f"layers.{layer}"), layer, rotation, axes) for layer in layers]
    return Model(decoder_of(weights, body.matrix("embed_tokens.weight"), blocks, _norm(config, body, "norm")))


def _has_experts(config: Any, weights: Weights, layer: int) -> bool:
    if config.model_type != "qwen3_next":
        return bool(config.model_type == "qwen3_5_moe_text")
    return is_sparse(config, weights, layer)


def _by_kind(weights: Weights, name: str, sizes: list[int], units: int) -> list[list[Projection]]:
    """Of a projection in which each unit has its share of every kind of output in turn: this rank's, kind by kind."""
    parts = weights.projection(name).split([size // units for size in sizes] * units)
    own = parts[weights.shard.part(len(parts), units)]
    return [own[kind :: len(sizes)] for kind in range(len(sizes))]


def _norm(config: Any, weights: Weights, name: str) -> Norm:
    """Each weight is stored less one."""
    return weights.norm(name, config.rms_norm_eps, offset=1.0)
