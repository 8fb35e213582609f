"""Llama, and its near twins Mistral, Ministral, Qwen2 and Qwen3."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from engine_service.kernels.attention import Attention
from engine_service.kernels.interface import Kernels
from engine_service.kernels.layout import LayerCache
from engine_service.kernels.operands import Activation, Norm
from engine_service.kernels.paging import PagedRows
from engine_service.models.activations import activation_named
from engine_service.models.base import Model
from engine_service.models.registry import family
from engine_service.models.rotary import rotation_table
from engine_service.models.stacks import Decoder, decoder_of
from engine_service.weights.reader import Weights

MODEL_TYPES = ("llama", "mistral", "ministral", "qwen2", "qwen3")


class FeedForward(Protocol):
    def forward(
        self, ops: Kernels, x: Tensor, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor: ...


class Mlp:
    def __init__(self, weights: Weights, neurons: int, activation: Activation) -> None:
        self.gate_and_up = weights.linear("gate_proj", "up_proj", activation=activation, gated=True, split=neurons)
        self.down = weights.joining_linear("down_proj", split=neurons)

    def forward(self, ops: Kernels, x: Tensor, *, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        return ops.linear(ops.linear(x, self.gate_and_up, norm=norm), self.down, residual=residual)


class Block:
    def __init__(self, config: Any, weights: Weights, rotation: Tensor, layer: int) -> None:
        eps, kv_heads = config.rms_norm_eps, config.num_key_value_heads
        head_dim, own_kv_heads = rotation.shape[1], weights.shard.count(kv_heads)
        attention = weights.under("self_attn")
        norms_heads = config.model_type.startswith("qwen3")

        self.attention_norm = weights.norm("input_layernorm", eps)
        self.qkv = attention.linear("q_proj", "k_proj", "v_proj", split=kv_heads)
        self.attention = Attention(
            LayerCache(own_kv_heads, head_dim, self.window(config, layer)),
            heads=config.num_attention_heads // kv_heads * own_kv_heads,
            scale=head_dim**-0.5,
            rotation=rotation,
            query_norm=attention.norm("q_norm", eps) if norms_heads else None,
            key_norm=attention.norm("k_norm", eps) if norms_heads else None,
        )
        self.output = attention.joining_linear("o_proj", split=kv_heads)

        self.mlp_norm = weights.norm("post_attention_layernorm", eps)
        self.mlp = self.feed_forward(config, weights, layer)

    def window(self, config: Any, layer: int) -> int:
        if config.model_type == "llama":
            return 0
        slides_everywhere = config.model_type in ("mistral", "mixtral", "qwen3_moe")
        slides = slides_everywhere or config.layer_types[layer] == "sliding_attention"
        return (config.sliding_window or 0) if slides else 0

    def feed_forward(self, config: Any, weights: Weights, layer: int) -> FeedForward:
        return Mlp(weights.under("mlp"), config.intermediate_size, activation_named(config.hidden_act))

    def forward(self, ops: Kernels, x: Tensor, rows: PagedRows) -> Tensor:
        qkv = ops.linear(x, self.qkv, norm=self.attention_norm)
        x = ops.linear(ops.attention(qkv, self.attention, rows), self.output, residual=x)
        return self.mlp.forward(ops, x, norm=self.mlp_norm, residual=x)


@family(*MODEL_TYPES, splits=True)
def load(weights: Weights) -> Model:
    return Model(load_decoder(weights, weights.body("model")))


def load_decoder(
    weights: Weights, body: Weights, block: Callable[[Any, Weights, Tensor, int], Block] = Block
) -> Decoder:
    """Families that differ only within their blocks pass a subclass."""
    config = weights.checkpoint.text_config
    rotation = rotation_table(weights)
    blocks = [
        block(config, body.under(f"layers.{index}"), rotation, index) for index in range(config.num_hidden_layers)
    ]
    return decoder_of(weights, body.matrix("embed_tokens.weight"), blocks, body.norm("norm", config.rms_norm_eps))
