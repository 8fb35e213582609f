"""T5, Flan-T5 and mT5."""

import math
from typing import Any

import torch
from torch import Tensor

from engine_service.kernels.attention import Attention
from engine_service.kernels.interface import Kernels
from engine_service.kernels.layout import LayerCache
from engine_service.kernels.paging import PagedRows
from engine_service.models.activations import activation_named
from engine_service.models.base import Model
from engine_service.models.registry import family
from engine_service.models.stacks import Block, Decoder, Encoder, embeddings_and_head
from engine_service.weights.reader import Weights

# See Attention.distance_bias.
_EQUAL_ENDS = 16


class AttentionLayer:
    def __init__(self, config: Any, weights: Weights, attention: Attention) -> None:
        projections = weights.under("EncDecAttention" if attention.reads_source else "SelfAttention")
        self.norm = weights.norm("layer_norm", config.layer_norm_epsilon)
        self.qkv = projections.linear("q") if attention.reads_source else projections.linear("q", "k", "v")
        self.attention = attention
        self.output = projections.linear("o")

    def forward(self, ops: Kernels, x: Tensor, rows: PagedRows) -> Tensor:
        qkv = ops.linear(x, self.qkv, norm=self.norm)
        return ops.linear(ops.attention(qkv, self.attention, rows), self.output, residual=x)


class FeedForwardLayer:
    def __init__(self, config: Any, weights: Weights) -> None:
        dense, names = weights.under("DenseReluDense"), ("wi_0", "wi_1") if config.is_gated_act else ("wi",)
        self.norm = weights.norm("layer_norm", config.layer_norm_epsilon)
        self.up = dense.linear(*names, activation=activation_named(config.dense_act_fn), gated=config.is_gated_act)
        self.down = dense.linear("wo")

    def forward(self, ops: Kernels, x: Tensor, rows: PagedRows) -> Tensor:
        return ops.linear(ops.linear(x, self.up, norm=self.norm), self.down, residual=x)


@family("t5", "mt5")
def load(weights: Weights) -> Model:
    config = weights.checkpoint.config
    embeddings, head = embeddings_and_head(weights, weights)
    caches = [LayerCache(config.num_heads, config.d_kv) for _ in range(config.num_decoder_layers)]
    encoder = Encoder(
        kernels=weights.kernels,
        width=config.d_model,
        embedding=embeddings["encoder"],
        blocks=_layers(config, weights.under("encoder"), caches[:1] * config.num_layers, decodes=False),
        blocks_a_layer=2,
        last_norm=weights.norm("encoder.final_layer_norm", config.layer_norm_epsilon),
        key_value_projections={
            cache: weights.under(f"decoder.block.{index}.layer.1.EncDecAttention").linear("k", "v")
            for index, cache in enumerate(caches)
        },
    )
    last_norm = weights.norm("decoder.final_layer_norm", config.layer_norm_epsilon)
    scale = config.d_model**-0.5 if config.model_type == "t5" and config.scale_decoder_outputs else 1.0
    decoder = Decoder(
        kernels=weights.kernels,
        width=config.d_model,
        embedding=embeddings["decoder"],
        blocks=_layers(config, weights.under("decoder"), caches, decodes=True),
        blocks_a_layer=3,
        last_norm=last_norm.reweighted(last_norm.weight * scale, scale),
        last_norm_scale=scale,
        head=head,
    )
    return Model(decoder, encoder, encoder.projector(), takes_positions=False)


def _layers(config: Any, stack: Weights, caches: list[LayerCache], *, decodes: bool) -> list[Block]:
    buckets = stack.floats("block.0.layer.0.SelfAttention.relative_attention_bias.weight")
    bias = distance_bias(buckets, config.relative_attention_max_distance, two_sided=not decodes)
    layers: list[Block] = []
    for index, cache in enumerate(caches):
        block = stack.under(f"block.{index}.layer")
        own = Attention(cache, config.num_heads, scale=1.0, causal=decodes, distance_bias=bias)
        layers.append(AttentionLayer(config, block.under("0"), own))
        if decodes:
            cross = Attention(cache, config.num_heads, scale=1.0, causal=False, reads_source=True)
            layers.append(AttentionLayer(config, block.under("1"), cross))
        layers.append(FeedForwardLayer(config, block.under("2" if decodes else "1")))
    return layers


def distance_bias(by_bucket: Tensor, max_distance: int, *, two_sided: bool) -> Tensor:
    """Near distances have a bucket each; farther ones share buckets that widen geometrically."""
    reach = max_distance + _EQUAL_ENDS
    signed = torch.arange(-reach, reach + 1)
    count = len(by_bucket) // 2 if two_sided else len(by_bucket)
    distances, near = signed.abs() if two_sided else (-signed).clamp(min=0), count // 2
    share = torch.log(distances.clamp(min=1).float() / near) / math.log(max_distance / near)
    buckets = torch.where(distances < near, distances, (near + (share * (count - near)).long()).clamp(max=count - 1))
    if two_sided:
        buckets += (signed > 0) * count
    return by_bucket[buckets.to(by_bucket.device)].T.contiguous()
