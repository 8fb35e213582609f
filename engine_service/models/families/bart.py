"""BART and Marian, and the layers that Whisper has in common with them."""

from typing import Any

import torch
from torch import Tensor

from engine_service.kernels.interface import Attention, Linear
from engine_service.models.base import Model
from engine_service.models.layers import Sublayer
from engine_service.models.stacks import Decoder, Encoder
from engine_service.weights.reader import Weights, activation_named
from tandem.checkpoint import Checkpoint
from tandem.errors import StartupError

EPS = 1e-5
# BART's table of positions begins with two rows that it never reads.
_UNUSED_POSITIONS = 2


def load(checkpoint: Checkpoint, weights: Weights) -> Model:
    config, body = checkpoint.config, weights.body("model")
    if not getattr(config, "share_encoder_decoder_embeddings", True):
        raise StartupError(f"{checkpoint.name} cannot be served: its encoder and decoder have separate vocabularies")
    names = ("shared.weight", "decoder.embed_tokens.weight", "encoder.embed_tokens.weight")
    table = body.tensor(next((name for name in names if name in body), names[0]))
    bias = weights.tensor("final_logits_bias").flatten() if "final_logits_bias" in weights else torch.zeros(1)
    embedding, head = weights.embedding_and_head(
        table, tied=config.tie_word_embeddings, bias=bias if bias.any() else None
    )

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
            "sublayers": sublayers(config, part, decodes=name == "decoder", norm_first=False),
        }

    encoder = Encoder(**stack("encoder"), key_value_projections=key_value_projections(config, body))
    decoder = Decoder(**stack("decoder"), head=head)
    return Model(decoder, config.decoder_layers, *head_shape(config), encoder, encoder.projector())


def head_shape(config: Any) -> tuple[int, int, int]:
    heads = config.decoder_attention_heads
    if config.encoder_attention_heads != heads:
        raise StartupError("The model cannot be served: its encoder and decoder have different numbers of heads")
    return heads, heads, config.d_model // heads


def key_value_projections(config: Any, body: Weights) -> list[Linear]:
    layers = (body.under(f"decoder.layers.{index}.encoder_attn") for index in range(config.decoder_layers))
    return [layer.linear("k_proj", "v_proj") for layer in layers]


def sublayers(config: Any, stack: Weights, *, decodes: bool, norm_first: bool) -> list[Sublayer]:
    shape, activation = head_shape(config), activation_named(config.activation_function)
    scale = shape[2] ** -0.5
    result = []
    for index in range(config.decoder_layers if decodes else config.encoder_layers):
        layer = stack.under(f"layers.{index}")
        own = Attention(index if decodes else 0, *shape, scale=scale, causal=decodes)
        attentions: list[tuple[str, tuple[str, ...], Attention]] = [("self_attn", ("q_proj", "k_proj", "v_proj"), own)]
        if decodes:
            cross = Attention(index, *shape, scale=scale, causal=False, reads_source=True)
            attentions.append(("encoder_attn", ("q_proj",), cross))
        for name, projections, attention in attentions:
            norm, part = layer.norm(f"{name}_layer_norm", EPS, centered=True), layer.under(name)
            result.append(Sublayer(norm, part.linear(*projections), part.linear("out_proj"), attention, norm_first))
        norm = layer.norm("final_layer_norm", EPS, centered=True)
        result.append(Sublayer(norm, layer.linear("fc1", activation=activation), layer.linear("fc2"), None, norm_first))
    return result


def _sinusoids(positions: int, width: int) -> Tensor:
    """Marian puts all the sines before all the cosines."""
    exponents = torch.arange(0, width, 2, dtype=torch.float64) / width
    angles = torch.arange(positions, dtype=torch.float64)[:, None] / 10000**exponents
    return torch.cat([angles.sin(), angles[:, : width // 2].cos()], dim=1).float()
