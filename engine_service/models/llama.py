"""Llama, and its near twins Mistral, Qwen2 and Qwen3."""

from typing import Any

from engine_service.kernels.interface import Attention
from engine_service.models.base import Model
from engine_service.models.layers import Sublayer
from engine_service.models.rotary import rotation_table
from engine_service.models.stacks import Decoder
from engine_service.models.weights import Weights, activation_named
from tandem.checkpoint import Checkpoint

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")


def load(checkpoint: Checkpoint, weights: Weights, prefix: str = "model") -> Model:
    config, body = checkpoint.text_config, weights.body(prefix)
    heads, kv_heads, eps = config.num_attention_heads, config.num_key_value_heads, config.rms_norm_eps
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    rotation = rotation_table(config, head_dim, checkpoint.context_length).to(weights.kernels.device)
    activation = activation_named(config.hidden_act)
    sublayers = []
    for index in range(config.num_hidden_layers):
        layer = body.under(f"layers.{index}")
        attend, mlp = layer.under("self_attn"), layer.under("mlp")
        attention = Attention(
            *(index, heads, kv_heads, head_dim),
            scale=head_dim**-0.5,
            window=_window(config, index),
            rotation=rotation,
            query_norm=attend.norm("q_norm", eps) if config.model_type == "qwen3" else None,
            key_norm=attend.norm("k_norm", eps) if config.model_type == "qwen3" else None,
        )
        qkv = attend.linear("q_proj", "k_proj", "v_proj")
        gate_and_up = mlp.linear("gate_proj", "up_proj", activation=activation, gated=True)
        sublayers += [
            Sublayer(layer.norm("input_layernorm", eps), qkv, attend.linear("o_proj"), attention),
            Sublayer(layer.norm("post_attention_layernorm", eps), gate_and_up, mlp.linear("down_proj")),
        ]
    embedding, head = weights.embedding_and_head(
        body.tensor("embed_tokens.weight"), tied=checkpoint.config.tie_word_embeddings
    )
    decoder = Decoder(
        kernels=weights.kernels,
        width=config.hidden_size,
        embedding=embedding,
        sublayers=sublayers,
        last_norm=body.norm("norm", eps),
        head=head,
    )
    return Model(decoder, config.num_hidden_layers, heads, kv_heads, head_dim)


def _window(config: Any, layer: int) -> int:
    if config.model_type == "llama":
        return 0
    slides = config.model_type == "mistral" or config.layer_types[layer] == "sliding_attention"
    return (config.sliding_window or 0) if slides else 0
