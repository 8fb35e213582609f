"""BART and Marian, and the layers that Whisper has in common with them."""

from typing import Any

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
from engine_service.models.stacks import Block, Decoder, Encoder
from engine_service.weights.reader import Weights

EPS = 1e-5
# BART's table of positions begins with two rows that it never reads.
_UNUSED_POSITIONS = 2


class AttentionLayer:
    """BART norms each sum with the residual. Whisper norms each layer's input (`norm_first`)."""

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


@family("bart", "marian")
def load(weights: Weights) -> Model:
    config, body = weights.checkpoint.config, weights.body("model")
    if not getattr(config, "share_encoder_decoder_embeddings", True):
        raise weights.refusal("its encoder and decoder have separate vocabularies")
    names = ("shared.weight", "decoder.embed_tokens.weight", "encoder.embed_tokens.weight")
    table = body.matrix(next((name for name in names if name in body), names[0]))
    bias = weights.tensor("final_logits_bias").flatten() if "final_logits_bias" in weights else torch.zeros(1)
    embedding, head = weights.embedding_and_head(
        table, tied=config.tie_word_embeddings, bias=bias if bias.any() else None
    )
    projections = key_value_projections(body)

    def stack(name: str) -> dict[str, Any]:
        part = body.under(name)
        if config.model_type == "bart":
            positions = part.table("embed_positions.weight")[_UNUSED_POSITIONS:]
        else:
            positions = _sinusoids(config.max_position_embeddings, config.d_model)
        return {
            "kernels": weights.kernels,
            "width": config.d_model,
            "embedding": embedding,
            "embedding_scale": config.d_model**0.5 if config.scale_embedding else 1.0,
            "positions": positions.to(weights.kernels.device, weights.kernels.dtype),
            "first_norm": part.norm("layernorm_embedding", EPS, centered=True) if config.model_type == "bart" else None,
            "blocks": layers(part, list(projections), decodes=name == "decoder", norm_first=False),
        }

    encoder = Encoder(**stack("encoder"), key_value_projections=projections)
    return Model(Decoder(**stack("decoder"), head=head), encoder, encoder.projector())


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


def _sinusoids(positions: int, width: int) -> Tensor:
    """Marian puts all the sines before all the cosines."""
    exponents = torch.arange(0, width, 2, dtype=torch.float64) / width
    angles = torch.arange(positions, dtype=torch.float64)[:, None] / 10000**exponents
    return torch.cat([angles.sin(), angles[:, : width // 2].cos()], dim=1).float()
