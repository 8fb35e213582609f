"""DeepSeek-V3 and its kin: latent attention, and a mixture with shared experts after the first few layers.

Layers that predict further tokens follow the others in a checkpoint. Like generate(), Tandem does not read them.
"""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from engine_service.kernels.attention import Attention, UpProjections
from engine_service.kernels.experts import Neurons
from engine_service.kernels.interface import Kernels
from engine_service.kernels.layout import LayerCache
from engine_service.kernels.operands import Norm, check_width
from engine_service.kernels.paging import PagedRows
from engine_service.models.activations import activation_named
from engine_service.models.base import Model
from engine_service.models.families.llama import Mlp
from engine_service.models.mixture import Mixture, grouped_routing
from engine_service.models.registry import family
from engine_service.models.rotary import rotation_table
from engine_service.models.stacks import decoder_of
from engine_service.weights.reader import Weights

# transformers does not give the two latent norms the configuration's value.
_LATENT_EPS = 1e-6
# Published configurations have these keys too. transformers computes what these values mean, whatever they are.
_ASSUMED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


class LatentAttention:
    """A token's cache is one latent and one rotated key, for all heads. Each rank holds all of it, and some heads."""

    def __init__(self, config: Any, weights: Weights, rotation: Tensor, input_norm: Norm) -> None:
        from transformers.modeling_rope_utils import yarn_apply_mscale

        heads, rank = config.num_attention_heads, config.kv_lora_rank
        whole = weights.unsplit()
        has_latent_queries = config.q_lora_rank is not None
        # A quantized cache rounds the latent and the rotated key to one scale, and the smaller would be lost. So the
        # latent is stored at the key's size, and the projections that read it apply its norm's weight.
        size = _rotated_key_size(config, weights, input_norm)
        latent_scales = weights.floats("kv_a_layernorm.weight") / size

        self.query_down = whole.linear("q_a_proj") if has_latent_queries else None
        self.query_norm = weights.norm("q_a_layernorm", _LATENT_EPS) if has_latent_queries else None
        self.query = weights.linear("q_b_proj" if has_latent_queries else "q_proj", split=heads)
        self.key_down = whole.linear("kv_a_proj_with_mqa")
        self.store = Attention(
            LayerCache(kv_heads=1, head_dim=rank + config.qk_rope_head_dim, latent_dim=rank),
            heads=0,
            scale=yarn_apply_mscale(config.rope_parameters, config.qk_head_dim**-0.5),
            rotation=rotation,
            rotates_neighbours=bool(config.rope_interleave),
            key_norm=Norm(torch.full_like(latent_scales, size), _LATENT_EPS),
        )
        self.read = dataclasses.replace(
            self.store,
            heads=weights.shard.count(heads),
            shares_keys=True,
            up_projections=_up_projections(config, weights, latent_scales),
        )
        self.output = weights.joining_linear("o_proj", split=heads)

    def forward(self, ops: Kernels, x: Tensor, rows: PagedRows, residual: Tensor) -> Tensor:
        ops.attention(ops.linear(x, self.key_down), self.store, rows)
        if self.query_down is not None:
            x = ops.linear(x, self.query_down)
        queries = ops.linear(x, self.query, norm=self.query_norm)
        return ops.linear(ops.attention(queries, self.read, rows), self.output, residual=residual)


class Block:
    def __init__(self, config: Any, weights: Weights, rotation: Tensor, is_dense: bool) -> None:
        mlp, activation = weights.under("mlp"), activation_named(config.hidden_act)
        self.attention_norm = weights.norm("input_layernorm", config.rms_norm_eps)
        self.attention = LatentAttention(config, weights.under("self_attn"), rotation, self.attention_norm)
        self.mlp_norm = weights.norm("post_attention_layernorm", config.rms_norm_eps)

        self.mlp: Mlp | None = None
        if is_dense:
            self.mlp = Mlp(mlp, config.intermediate_size, activation)
        elif config.n_shared_experts:
            self.mlp = Mlp(
                mlp.under("shared_experts"), config.n_shared_experts * config.moe_intermediate_size, activation
            )
        self.mixture = None if is_dense else _mixture(config, mlp)

    def forward(self, ops: Kernels, x: Tensor, rows: PagedRows) -> Tensor:
        x = self.attention.forward(ops, ops.normalize(x, self.attention_norm), rows, residual=x)
        normed = ops.normalize(x, self.mlp_norm)
        for part in (self.mlp, self.mixture):
            if part is not None:
                x = part.forward(ops, normed, residual=x)
        return x


@family("deepseek_v3", splits=True)
def load(weights: Weights) -> Model:
    config, body = weights.checkpoint.config, weights.body("model")
    for name, assumed in _ASSUMED.items():
        if (value := getattr(config, name, assumed)) != assumed:
            raise weights.refusal(f"its {name} is {value!r}, and only {assumed!r} is served")
    for name in ("v_head_dim", "n_group", "topk_group", "num_experts_per_tok", "first_k_dense_replace"):
        if getattr(config, name) is None:
            raise weights.refusal(f"its {name} is null")
    rotation = rotation_table(weights)
    blocks = [
        Block(config, body.under(f"layers.{index}"), rotation, is_dense=index < config.first_k_dense_replace)
        for index in range(config.num_hidden_layers)
    ]
    last_norm = body.norm("norm", config.rms_norm_eps)
    return Model(decoder_of(weights, body.matrix("embed_tokens.weight"), blocks, last_norm))


def _rotated_key_size(config: Any, weights: Weights, input_norm: Norm) -> float:
    """The root mean square to expect of its entries. As a power of two, it is the same on any machine."""
    rows = weights.floats("kv_a_proj_with_mqa.weight")[-config.qk_rope_head_dim :]
    check_width(rows, len(input_norm.weight))
    variance = float((rows * input_norm.weight).square().sum(1).mean())
    return 2.0 ** math.frexp(math.sqrt(variance))[1]


def _up_projections(config: Any, weights: Weights, latent_scales: Tensor) -> UpProjections:
    heads, sizes = config.num_attention_heads, [config.qk_nope_head_dim, config.v_head_dim]
    both = weights.floats("kv_b_proj.weight")
    if both.shape != (heads * sum(sizes), config.kv_lora_rank):
        raise weights.refusal(f"the shape of {weights.prefix}kv_b_proj does not match its config.json")
    check_width(latent_scales, config.kv_lora_rank)
    both = (both * latent_scales).to(weights.kernels.dtype)
    keys, values = both.unflatten(0, (heads, -1))[weights.shard.part(heads, heads)].split(sizes, dim=1)
    return UpProjections(keys.contiguous(), values.mT.contiguous())


def _mixture(config: Any, weights: Weights) -> Mixture:
    routing = grouped_routing(config, weights)
    neurons = Neurons(activation_named(config.hidden_act))
    count, size = config.n_routed_experts, config.moe_intermediate_size
    return Mixture(weights, count=count, size=size, routing=routing, neurons=neurons)
