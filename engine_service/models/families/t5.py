"""T5 and Flan-T5."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from engine_service.kernels.interface import Attention
from engine_service.models.base import Model
from engine_service.models.layers import Sublayer
from engine_service.models.stacks import Decoder, Encoder
from engine_service.weights.reader import Weights, activation_named
from tandem.checkpoint import Checkpoint

# See Attention.distance_bias.
_EQUAL_ENDS = 16


def load(checkpoint: Checkpoint, weights: Weights) -> Model:
    config, kernels = checkpoint.config, weights.kernels
    embedding, head = weights.embedding_and_head(weights.tensor("shared.weight"), tied=True)
    layers, eps = config.num_decoder_layers, config.layer_norm_epsilon
    encoder = Encoder(
        kernels=kernels,
        width=config.d_model,
        embedding=embedding,
        sublayers=_sublayers(config, weights.under("encoder"), config.num_layers, decodes=False),
        last_norm=weights.norm("encoder.final_layer_norm", eps),
        key_value_projections=[
            weights.under(f"decoder.block.{index}.layer.1.EncDecAttention").linear("k", "v") for index in range(layers)
        ],
    )
    last_norm = weights.norm("decoder.final_layer_norm", eps)
    if config.scale_decoder_outputs:
        last_norm = dataclasses.replace(last_norm, weight=last_norm.weight * config.d_model**-0.5)
    decoder = Decoder(
        kernels=kernels,
        width=config.d_model,
        embedding=embedding,
        sublayers=_sublayers(config, weights.under("decoder"), layers, decodes=True),
        last_norm=last_norm,
        head=head,
    )
    heads = config.num_heads
    return Model(decoder, layers, heads, heads, config.d_kv, encoder, encoder.projector(), takes_positions=False)


def _sublayers(config: Any, stack: Weights, layers: int, *, decodes: bool) -> list[Sublayer]:
    shape, eps = (config.num_heads, config.num_heads, config.d_kv), config.layer_norm_epsilon
    buckets = stack.floats("block.0.layer.0.SelfAttention.relative_attention_bias.weight")
    bias = _distance_bias(buckets, config.relative_attention_max_distance, two_sided=not decodes)
    sublayers = []
    for index in range(layers):
        parts = [stack.under(f"block.{index}.layer.{part}") for part in range(3 if decodes else 2)]
        norms = [part.norm("layer_norm", eps) for part in parts]
        own = parts[0].under("SelfAttention")
        attention = Attention(index if decodes else 0, *shape, scale=1.0, causal=decodes, distance_bias=bias)
        sublayers.append(Sublayer(norms[0], own.linear("q", "k", "v"), own.linear("o"), attention))
        if decodes:
            cross = parts[1].under("EncDecAttention")
            attention = Attention(index, *shape, scale=1.0, causal=False, reads_source=True)
            sublayers.append(Sublayer(norms[1], cross.linear("q"), cross.linear("o"), attention))
        dense, names = parts[-1].under("DenseReluDense"), ("wi_0", "wi_1") if config.is_gated_act else ("wi",)
        inner = dense.linear(*names, activation=activation_named(config.dense_act_fn), gated=config.is_gated_act)
        sublayers.append(Sublayer(norms[-1], inner, dense.linear("wo")))
    return sublayers


def _distance_bias(by_bucket: Tensor, max_distance: int, *, two_sided: bool) -> Tensor:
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
