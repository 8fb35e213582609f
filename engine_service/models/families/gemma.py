"""Gemma 2 and the text model of Gemma 3: a norm on each side of attention and of the MLP, and layers with windows."""

from typing import Any

from torch import Tensor

from engine_service.kernels.attention import Attention
from engine_service.kernels.interface import Kernels
from engine_service.kernels.layout import LayerCache
from engine_service.kernels.operands import Norm
from engine_service.kernels.paging import PagedRows
from engine_service.models.activations import activation_named
from engine_service.models.base import Model
from engine_service.models.registry import family
from engine_service.models.rotary import rotation_table
from engine_service.models.stacks import Decoder, check_layer_types, decoder_of
from engine_service.weights.reader import Weights


class Block:
    def __init__(self, config: Any, weights: Weights, rotation: Tensor, window: int) -> None:
        kv_heads, neurons = config.num_key_value_heads, config.intermediate_size
        own_kv_heads = weights.shard.count(kv_heads)
        attention, mlp = weights.under("self_attn"), weights.under("mlp")
        # Gemma 2 caps its attention scores. Gemma 3 norms the heads instead.
        caps_scores = config.model_type == "gemma2"

        self.before_attention = _norm(config, weights, "input_layernorm")
        self.qkv = attention.linear("q_proj", "k_proj", "v_proj", split=kv_heads)
        self.attention = Attention(
            LayerCache(own_kv_heads, config.head_dim, window),
            heads=config.num_attention_heads // kv_heads * own_kv_heads,
            scale=config.query_pre_attn_scalar**-0.5,
            looks_ahead_in_spans=True,
            soft_cap=(config.attn_logit_softcapping or 0.0) if caps_scores else 0.0,
            rotation=rotation,
            query_norm=None if caps_scores else _norm(config, attention, "q_norm"),
            key_norm=None if caps_scores else _norm(config, attention, "k_norm"),
        )
        self.output = attention.joining_linear("o_proj", split=kv_heads)
        self.after_attention = _norm(config, weights, "post_attention_layernorm")

        self.before_mlp = _norm(config, weights, "pre_feedforward_layernorm")
        activation = activation_named(config.hidden_activation)
        self.gate_and_up = mlp.linear("gate_proj", "up_proj", activation=activation, gated=True, split=neurons)
        self.down = mlp.joining_linear("down_proj", split=neurons)
        self.after_mlp = _norm(config, weights, "post_feedforward_layernorm")

    def forward(self, ops: Kernels, x: Tensor, rows: PagedRows) -> Tensor:
        qkv = ops.linear(x, self.qkv, norm=self.before_attention)
        attended = ops.linear(ops.attention(qkv, self.attention, rows), self.output)
        x = ops.normalize(attended, self.after_attention, residual=x)
        gated = ops.linear(x, self.gate_and_up, norm=self.before_mlp)
        return ops.normalize(ops.linear(gated, self.down), self.after_mlp, residual=x)


@family("gemma2", "gemma3_text", splits=True)
def load(weights: Weights) -> Model:
    return Model(load_decoder(weights, weights.body("model")))


def load_decoder(weights: Weights, body: Weights) -> Decoder:
    config = weights.checkpoint.text_config
    if getattr(config, "use_bidirectional_attention", False):
        raise weights.refusal("its attention looks ahead (use_bidirectional_attention)")
    windows = {"full_attention": 0, "sliding_attention": config.sliding_window}
    check_layer_types(weights, *windows)
    rotations = {kind: rotation_table(weights, kind) for kind in set(config.layer_types)}
    blocks = [
        Block(config, body.under(f"layers.{index}"), rotations[kind], windows[kind])
        for index, kind in enumerate(config.layer_types)
    ]
    decoder = decoder_of(weights, body.matrix("embed_tokens.weight"), blocks, _norm(config, body, "norm"))
    decoder.embedding_scale = config.hidden_size**0.5
    decoder.cap_logits(config.final_logit_softcapping)
    return decoder


def _norm(config: Any, weights: Weights, name: str) -> Norm:
    """Gemma stores each weight less one."""
    return weights.norm(name, config.rms_norm_eps, offset=1.0)
