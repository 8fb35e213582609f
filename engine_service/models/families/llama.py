"""Llama, and its near twins Mistral, Ministral, Qwen2 and Qwen3."""

from typing import Any

from torch import Tensor

from engine_service.kernels.attention import Attention
from engine_service.kernels.interface import Kernels
from engine_service.kernels.layout import LayerCache
from engine_service.kernels.paging import PagedRows
from engine_service.models.activations import activation_named
from engine_service.models.base import Model
from engine_service.models.registry import family
from engine_service.models.rotary import rotation_table
from engine_service.models.stacks import Decoder
from engine_service.weights.reader import Weights

MODEL_TYPES = ("llama", "mistral", "ministral", "qwen2", "qwen3")


class Block:
    def __init__(self, config: Any, weights: Weights, rotation: Tensor, window: int) -> None:
        eps, kv_heads, neurons = config.rms_norm_eps, config.num_key_value_heads, config.intermediate_size
        head_dim, own_kv_heads = rotation.shape[1], weights.shard.count(kv_heads)
        attention, mlp = weights.under("self_attn"), weights.under("mlp")
        norms_heads = config.model_type == "qwen3"

        self.attention_norm = weights.norm("input_layernorm", eps)
        self.qkv = attention.linear("q_proj", "k_proj", "v_proj", split=kv_heads)
        self.attention = Attention(
            LayerCache(own_kv_heads, head_dim, window),
            heads=config.num_attention_heads // kv_heads * own_kv_heads,
            scale=head_dim**-0.5,
            rotation=rotation,
            query_norm=attention.norm("q_norm", eps) if norms_heads else None,
            key_norm=attention.norm("k_norm", eps) if norms_heads else None,
        )
        self.output = attention.joining_linear("o_proj", split=kv_heads)

        self.mlp_norm = weights.norm("post_attention_layernorm", eps)
        activation = activation_named(config.hidden_act)
        self.gate_and_up = mlp.linear("gate_proj", "up_proj", activation=activation, gated=True, split=neurons)
        self.down = mlp.joining_linear("down_proj", split=neurons)

    def forward(self, ops: Kernels, x: Tensor, rows: PagedRows) -> Tensor:
        qkv = ops.linear(x, self.qkv, norm=self.attention_norm)
        x = ops.linear(ops.attention(qkv, self.attention, rows), self.output, residual=x)
        gated = ops.linear(x, self.gate_and_up, norm=self.mlp_norm)
        return ops.linear(gated, self.down, residual=x)


@family(*MODEL_TYPES, splits=True)
def load(weights: Weights) -> Model:
    return Model(load_decoder(weights, weights.body("model")))


def load_decoder(weights: Weights, body: Weights) -> Decoder:
    config = weights.checkpoint.text_config
    rotation = rotation_table(weights)
    blocks = [
        Block(config, body.under(f"layers.{index}"), rotation, _window(config, index))
        for index in range(config.num_hidden_layers)
    ]
    tied = weights.checkpoint.config.tie_word_embeddings
    embedding, head = weights.embedding_and_head(body.matrix("embed_tokens.weight"), tied=tied)
    return Decoder(
        kernels=weights.kernels,
        width=config.hidden_size,
        embedding=embedding,
        blocks=blocks,
        last_norm=body.norm("norm", config.rms_norm_eps),
        head=head,
    )


def _window(config: Any, layer: int) -> int:
    if config.model_type == "llama":
        return 0
    slides = config.model_type == "mistral" or config.layer_types[layer] == "sliding_attention"
    return (config.sliding_window or 0) if slides else 0
