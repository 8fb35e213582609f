"""The encoders BERT, RoBERTa, XLM-RoBERTa, CamemBERT and MPNet. They embed and rerank: see `sentence_models.py`."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from engine_service.kernels.attention import Attention
from engine_service.kernels.interface import Kernels
from engine_service.kernels.layout import LayerCache
from engine_service.kernels.operands import Activation, Linear, Norm
from engine_service.kernels.paging import PagedRows
from engine_service.kernels.quantized import Quantized
from engine_service.models.activations import activation_named
from engine_service.models.families.t5 import distance_bias
from engine_service.models.stacks import BlockStack
from engine_service.weights.reader import Weights
from tandem.checkpoint import ENCODERS, padding_position

# transformers' MPNet has these two fixed, whatever the configuration says.
_BUCKETS, _MAX_DISTANCE = 32, 128


class Block:
    def __init__(self, config: Any, weights: Weights, attention: Attention) -> None:
        own = weights.under("attention")
        if config.model_type == "mpnet":
            self.qkv, self.output = own.linear("attn.q", "attn.k", "attn.v"), own.linear("attn.o")
            self.attention_norm = _norm(own)
        else:
            self.qkv, self.output = own.linear("self.query", "self.key", "self.value"), own.linear("output.dense")
            self.attention_norm = _norm(own.under("output"))
        self.attention = attention
        self.up = weights.linear("intermediate.dense", activation=activation_named(config.hidden_act))
        self.down = weights.linear("output.dense")
        self.output_norm = _norm(weights.under("output"))

    def forward(self, ops: Kernels, x: Tensor, rows: PagedRows) -> Tensor:
        attended = ops.attention(ops.linear(x, self.qkv), self.attention, rows)
        x = ops.normalize(ops.linear(attended, self.output, residual=x), self.attention_norm)
        return ops.normalize(ops.linear(ops.linear(x, self.up), self.down, residual=x), self.output_norm)


@dataclass(kw_only=True)
class TextEncoder(BlockStack):
    # In place of `embedding`. No head shares it, and whole rows are far quicker to read than those of a packed matrix.
    words: Tensor | None
    # What each type of token adds beyond type 0, which is part of `positions`.
    types: Tensor
    # If set, this token takes the last row of `positions`, and is not counted.
    pad_id: int | None

    def embed(self, ids: Tensor) -> Tensor:
        return super().embed(ids) if self.words is None else self.words.index_select(0, ids).to(self.kernels.dtype)

    def embed_types(self, types: Tensor) -> Tensor:
        return self.types.index_select(0, types)

    def positions_of(self, tokens: list[int]) -> list[int] | None:
        if self.pad_id is None or self.pad_id not in tokens:
            return None
        assert self.positions is not None
        counted, of_pad = itertools.count(), len(self.positions) - 1
        return [of_pad if token == self.pad_id else next(counted) for token in tokens]


def load_encoder(weights: Weights) -> TextEncoder:
    config, body, kernels = weights.checkpoint.config, _body(weights), weights.kernels
    if getattr(config, "is_decoder", False) or getattr(config, "is_causal", None):
        raise weights.refusal(f"it is a {config.model_type} model whose attention does not look ahead (is_decoder)")
    if (kind := getattr(config, "position_embedding_type", None) or "absolute") != "absolute":
        raise weights.refusal(f"its position_embedding_type is {kind!r}, and only 'absolute' is served")
    tables, width, heads = body.under("embeddings"), config.hidden_size, config.num_attention_heads
    words, positions = tables.matrix("word_embeddings.weight"), tables.floats("position_embeddings.weight")
    is_mpnet = config.model_type == "mpnet"
    types = positions.new_zeros(1, width) if is_mpnet else tables.floats("token_type_embeddings.weight")
    shapes = tuple(words.shape), positions.shape, types.shape[1]
    if shapes != ((config.vocab_size, width), (config.max_position_embeddings, width), width):
        raise weights.refusal("the shapes of its embeddings do not match its config.json")
    if (pad_id := padding_position(config)) is not None:
        positions = torch.cat([positions[pad_id + 1 :], positions[pad_id, None]])

    # No later token needs a layer's keys, so all the layers take turns in one place.
    cache = LayerCache(heads, width // heads)
    bias = _relative_bias(body, heads) if is_mpnet else None
    attention = Attention(cache, heads, cache.head_dim**-0.5, causal=False, distance_bias=bias)
    layers = (body.under(f"encoder.layer.{index}") for index in range(config.num_hidden_layers))
    return TextEncoder(
        kernels=kernels,
        width=width,
        words=None if isinstance(words, Quantized) else words.to(kernels.device, copy=True),
        embedding=kernels.pack_embedding(words) if isinstance(words, Quantized) else None,
        positions=(positions + types[0]).to(kernels.dtype),
        types=(types - types[0]).to(kernels.dtype),
        pad_id=pad_id,
        first_norm=_norm(tables),
        blocks=[Block(config, layer, attention) for layer in layers],
    )


def load_classifier(weights: Weights) -> list[Linear]:
    """From the first token's row to the logits."""
    if weights.checkpoint.config.model_type == "bert":
        return [_body(weights).linear("pooler.dense", activation=Activation.TANH), weights.linear("classifier")]
    return [weights.linear("classifier.dense", activation=Activation.TANH), weights.linear("classifier.out_proj")]


def _body(weights: Weights) -> Weights:
    return weights.body(ENCODERS[weights.checkpoint.config.model_type])


def _relative_bias(body: Weights, heads: int) -> Tensor:
    table = body.floats("encoder.relative_attention_bias.weight")
    if len(table) < _BUCKETS or table.shape[1] != heads:
        raise body.refusal(f"its relative_attention_bias does not have {_BUCKETS} buckets for each of its heads")
    return distance_bias(table[:_BUCKETS], _MAX_DISTANCE, two_sided=True)


def _norm(weights: Weights) -> Norm:
    """Checkpoints that came from TensorFlow have older names."""
    names = ("gamma", "beta") if "LayerNorm.gamma" in weights else ("weight", "bias")
    weight, bias = (weights.floats(f"LayerNorm.{name}") for name in names)
    return Norm(weight, weights.checkpoint.config.layer_norm_eps, bias, centered=True)
