"""Llama, and its near twins Mistral, Qwen2 and Qwen3."""

from typing import Any

from engine_service.kernels.interface import Attention
from engine_service.models.base import Model
from engine_service.models.layers import Sublayer
from engine_service.models.rotary import rotation_table
from engine_service.models.stacks import Decoder, LayerStack
from engine_service.weights.reader import Weights, activation_named
from tandem.checkpoint import Checkpoint
from tandem.errors import StartupError

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")


def load(checkpoint: Checkpoint, weights: Weights, prefix: str = "model") -> Model:
    config, body = checkpoint.text_config, weights.body(prefix)
    heads, kv_heads, eps = config.num_attention_heads, config.num_key_value_heads, config.rms_norm_eps
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    rotation = rotation_table(config, head_dim, checkpoint.context_length).to(weights.kernels.device)
    activation, shard, group = activation_named(config.hidden_act), weights.shard, heads // kv_heads
    if shard.ranks > kv_heads:
        raise StartupError(f"--tensor-parallel is {shard.ranks}; it can be at most the model's {kv_heads} KV heads")
    # Unsplit, a weight is taken whole, so that a shape at odds with the configuration shows.
    queries, keys, inner = (
        shard.part(*size) if shard.ranks > 1 else slice(None)
        for size in ((kv_heads, group * head_dim), (kv_heads, head_dim), (config.intermediate_size, 1))
    )
    kv_heads = len(range(kv_heads)[shard.part(kv_heads)])
    shape = kv_heads * group, kv_heads, head_dim
    sublayers = []
    for index in range(config.num_hidden_layers):
        layer = body.under(f"layers.{index}")
        attend, mlp = layer.under("self_attn"), layer.under("mlp")
        attention = Attention(
            index,
            *shape,
            scale=head_dim**-0.5,
            window=_window(config, index),
            rotation=rotation,
            query_norm=attend.norm("q_norm", eps) if config.model_type == "qwen3" else None,
            key_norm=attend.norm("k_norm", eps) if config.model_type == "qwen3" else None,
        )
        qkv = attend.linear("q_proj", "k_proj", "v_proj", outputs=[queries, keys, keys])
        gate_and_up = mlp.linear("gate_proj", "up_proj", activation=activation, gated=True, outputs=[inner, inner])
        sublayers += [
            Sublayer(layer.norm("input_layernorm", eps), qkv, attend.linear("o_proj", inputs=queries), attention),
            Sublayer(layer.norm("post_attention_layernorm", eps), gate_and_up, mlp.linear("down_proj", inputs=inner)),
        ]
    layers = {"kernels": weights.kernels, "width": config.hidden_size, "shard": shard, "sublayers": sublayers}
    if shard.rank:
        return Model(LayerStack(**layers), config.num_hidden_layers, *shape)
    table = body.tensor("embed_tokens.weight")
    embedding, head = weights.embedding_and_head(table, tied=checkpoint.config.tie_word_embeddings)
    decoder = Decoder(**layers, embedding=embedding, last_norm=body.norm("norm", eps), head=head)
    return Model(decoder, config.num_hidden_layers, *shape)


def _window(config: Any, layer: int) -> int:
    if config.model_type == "llama":
        return 0
    slides = config.model_type == "mistral" or config.layer_types[layer] == "sliding_attention"
    return (config.sliding_window or 0) if slides else 0
