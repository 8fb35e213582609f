"""BART, mBART, Marian and Pegasus, and what M2M100 and Whisper have in common with them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine_service.kernels.attention import Attention
from engine_service.kernels.interface import Kernels
from engine_service.kernels.layout import LayerCache
from engine_service.kernels.operands import Linear
from engine_service.kernels.paging import PagedRows
from engine_service.models.activations import activation_named
from engine_service.models.base import Model
from engine_service.models.registry import family
from engine_service.models.stacks import Block, Decoder, Encoder, embeddings_and_head
from engine_service.weights.reader import Weights

EPS = 1e-5
BLOCKS_A_LAYER = {"encoder": 2, "decoder": 3}
# BART's table of positions begins with two rows that it never reads.
_UNUSED_POSITIONS = 2


class AttentionLayer:
    """BART and Marian norm each sum with the residual. The others norm each layer's input (`norm_first`)."""

    def __init__(self, weights: Weights, attention: Attention, norm_first: bool) -> None:
        name = "encoder_attn" if attention.reads_source else "self_attn"
        projections = ("q_proj",) if attention.reads_source else ("q_proj", "k_proj", "v_proj")
        self.norm, self.norm_first = weights.norm(f"{name}_layer_norm", EPS, centered=True), norm_first
        self.qkv = weights.under(name).linear(*projections)
        self.attention = attention
        self.output = weights.linear(f"{name}.out_proj")

    def forward(self, ops: Kernels, x: Tensor, rows: PagedRows) -> Tensor:
        qkv = ops.linear(x, self.qkv, norm=self.norm if self.norm_first else None)
        x = ops.linear(ops.attention(qkv, self.attention, rows), self.output, residual=x)
        return x if self.norm_first else ops.normalize(x, self.norm)


class FeedForwardLayer:
    def __init__(self, config: Any, weights: Weights, norm_first: bool) -> None:
        self.norm, self.norm_first = weights.norm("final_layer_norm", EPS, centered=True), norm_first
        self.up = weights.linear("fc1", activation=activation_named(config.activation_function))
        self.down = weights.linear("fc2")

    def forward(self, ops: Kernels, x: Tensor, rows: PagedRows) -> Tensor:
        inner = ops.linear(x, self.up, norm=self.norm if self.norm_first else None)
        x = ops.linear(inner, self.down, residual=x)
        return x if self.norm_first else ops.normalize(x, self.norm)


class Stacks(NamedTuple):
    """The fields of an Encoder and of a Decoder."""

    encoder: dict[str, Any]
    decoder: dict[str, Any]


@family("bart", "mbart", "marian", "pegasus")
def load(weights: Weights) -> Model:
    model_type = weights.checkpoint.config.model_type
    is_bart = model_type in ("bart", "mbart")
    parts = read_stacks(
        weights,
        _learned_positions if is_bart else _fixed_positions,
        norm_first=model_type in ("mbart", "pegasus"),
        norms_embeddings=is_bart,
    )
    encoder = Encoder(**parts.encoder)
    return Model(Decoder(**parts.decoder), encoder, encoder.projector())


def read_stacks(
    weights: Weights, read_positions: Callable[[Weights], Tensor], *, norm_first: bool, norms_embeddings: bool
) -> Stacks:
    config, body = weights.checkpoint.config, weights.body("model")
    if not config.is_encoder_decoder:
        raise weights.refusal(f"it is the decoder of a {config.model_type} model, without the encoder")
    if not getattr(config, "share_encoder_decoder_embeddings", True):
        raise weights.refusal("its encoder and decoder have separate vocabularies")
    bias = weights.tensor("final_logits_bias").flatten() if "final_logits_bias" in weights else torch.zeros(1)
    embeddings, head = embeddings_and_head(weights, body, bias if bias.any() else None)
    projections = key_value_projections(body)

    def stack(name: str) -> dict[str, Any]:
        part = body.under(name)
        positions = read_positions(part)
        if positions.shape != (config.max_position_embeddings, config.d_model):
            raise weights.refusal(f"the shape of its {name}'s positions does not match its config.json")
        return {
            "kernels": weights.kernels,
            "width": config.d_model,
            "embedding": embeddings[name],
            "embedding_scale": config.d_model**0.5 if config.scale_embedding else 1.0,
            "positions": positions,
            "first_norm": part.norm("layernorm_embedding", EPS, centered=True) if norms_embeddings else None,
            "blocks": layers(part, list(projections), decodes=name == "decoder", norm_first=norm_first),
            "blocks_a_layer": BLOCKS_A_LAYER[name],
            "last_norm": part.norm("layer_norm", EPS, centered=True) if norm_first else None,
        }

    return Stacks(stack("encoder") | {"key_value_projections": projections}, stack("decoder") | {"head": head})


def key_value_projections(body: Weights) -> dict[LayerCache, Linear]:
    """The cache of each of the decoder's layers, and what fills it from the encoder's result."""
    config = body.checkpoint.config
    heads = config.decoder_attention_heads
    if config.encoder_attention_heads != heads:
        raise body.refusal("its encoder and decoder have different numbers of heads")
    attentions = (body.under(f"decoder.layers.{index}.encoder_attn") for index in range(config.decoder_layers))
    return {LayerCache(heads, config.d_model // heads): each.linear("k_proj", "v_proj") for each in attentions}


def layers(stack: Weights, caches: list[LayerCache], *, decodes: bool, norm_first: bool) -> list[Block]:
    config = stack.checkpoint.config
    result: list[Block] = []
    for index, cache in enumerate(caches if decodes else caches[:1] * config.encoder_layers):
        layer, scale = stack.under(f"layers.{index}"), cache.head_dim**-0.5
        result.append(AttentionLayer(layer, Attention(cache, cache.kv_heads, scale, causal=decodes), norm_first))
        if decodes:
            cross = Attention(cache, cache.kv_heads, scale, causal=False, reads_source=True)
            result.append(AttentionLayer(layer, cross, norm_first))
        result.append(FeedForwardLayer(config, layer, norm_first))
    return result


def _learned_positions(stack: Weights) -> Tensor:
    return stack.table("embed_positions.weight")[_UNUSED_POSITIONS:]


def _fixed_positions(stack: Weights) -> Tensor:
    """All the sines, then all the cosines. Some checkpoints store them."""
    if "embed_positions.weight" in stack:
        return stack.table("embed_positions.weight")
    config, kernels = stack.checkpoint.config, stack.kernels
    exponents = torch.arange(0, config.d_model, 2, dtype=torch.float64) / config.d_model
    angles = torch.arange(config.max_position_embeddings, dtype=torch.float64)[:, None] / 10000**exponents
    table = torch.cat([angles.sin(), angles[:, : config.d_model // 2].cos()], dim=1)
    return table.float().to(kernels.device, kernels.dtype)
