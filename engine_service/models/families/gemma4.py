"""The text model of Gemma 4. Its sizes differ in which of these they have:

- an embedding of each token for each layer,
- last layers that read the keys and values of earlier ones,
- full layers whose keys are their values too,
- a mixture of experts beside each MLP.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from engine_service.kernels.attention import Attention
from engine_service.kernels.experts import Neurons, Routing
from engine_service.kernels.interface import Kernels
from engine_service.kernels.layout import LayerCache
from engine_service.kernels.operands import Linear, Norm
from engine_service.kernels.paging import PagedRows
from engine_service.models.activations import activation_named
from engine_service.models.base import Model
from engine_service.models.families.llama import Mlp
from engine_service.models.mixture import Mixture, Names
from engine_service.models.registry import family
from engine_service.models.rotary import rotation_table
from engine_service.models.stacks import Decoder, check_layer_types, decoder_of
from engine_service.weights.reader import Weights, as_embedding_of


class SelfAttention:
    def __init__(self, config: Any, weights: Weights, rotation: Tensor, cache: LayerCache, shares_keys: bool) -> None:
        eps, kv_heads, slides = config.rms_norm_eps, config.num_key_value_heads, cache.window > 0
        keys_as_values = config.attention_k_eq_v and not slides
        stored = () if shares_keys else ("k_proj",) if keys_as_values else ("k_proj", "v_proj")

        self.qkv = weights.linear("q_proj", *stored, split=kv_heads)
        self.attention = Attention(
            cache,
            heads=config.num_attention_heads // kv_heads * cache.kv_heads,
            scale=1.0,
            looks_ahead_in_spans=slides and config.use_bidirectional_attention == "vision",
            rotation=rotation,
            query_norm=weights.norm("q_norm", eps),
            key_norm=None if shares_keys else weights.norm("k_norm", eps),
            value_norm=Norm(torch.ones(cache.head_dim, device=rotation.device), eps),
            keys_as_values=keys_as_values,
            shares_keys=shares_keys,
        )
        self.output = weights.joining_linear("o_proj", split=kv_heads)

    def forward(self, ops: Kernels, x: Tensor, norm: Norm, rows: PagedRows) -> Tensor:
        return ops.linear(ops.attention(ops.linear(x, self.qkv, norm=norm), self.attention, rows), self.output)


class ExpertsBesideMlp:
    def __init__(self, config: Any, weights: Weights) -> None:
        eps = config.rms_norm_eps
        self.after_mlp = weights.norm("post_feedforward_layernorm_1", eps)
        self.before_router = Norm(weights.floats("router.scale") * config.hidden_size**-0.5, eps)
        self.before_experts = weights.norm("pre_feedforward_layernorm_2", eps)
        self.mixture = Mixture(
            weights,
            count=config.num_experts,
            size=config.moe_intermediate_size,
            routing=Routing(config.top_k_experts, expert_scales=weights.floats("router.per_expert_scale")),
            neurons=Neurons(activation_named(config.hidden_activation)),
            names=Names(router="router.proj"),
        )
        self.after_experts = weights.norm("post_feedforward_layernorm_2", eps)

    def forward(self, ops: Kernels, x: Tensor, mlp_result: Tensor) -> Tensor:
        routes = ops.route(x, self.mixture.router, self.before_router)
        mixed = ops.experts(ops.normalize(x, self.before_experts), routes, self.mixture.experts)
        return ops.normalize(mixed, self.after_experts, residual=ops.normalize(mlp_result, self.after_mlp))


class LayerInputGate:
    """Lets a layer's own embedding of the token in."""

    def __init__(self, config: Any, weights: Weights) -> None:
        whole = weights.unsplit()
        self.gate = whole.linear("per_layer_input_gate", activation=activation_named(config.hidden_activation))
        self.output = whole.linear("per_layer_projection")
        self.norm = weights.norm("post_per_layer_input_norm", config.rms_norm_eps)

    def forward(self, ops: Kernels, x: Tensor, layer_input: Tensor) -> Tensor:
        gated = ops.multiply(ops.linear(x, self.gate), layer_input)
        return ops.normalize(ops.linear(gated, self.output), self.norm, residual=x)


class Block:
    def __init__(self, config: Any, weights: Weights, rotation: Tensor, cache: LayerCache, shares_keys: bool) -> None:
        eps = config.rms_norm_eps
        self.before_attention = weights.norm("input_layernorm", eps)
        self.attention = SelfAttention(config, weights.under("self_attn"), rotation, cache, shares_keys)
        self.after_attention = weights.norm("post_attention_layernorm", eps)

        neurons = config.intermediate_size * (2 if config.use_double_wide_mlp and shares_keys else 1)
        self.before_mlp = weights.norm("pre_feedforward_layernorm", eps)
        self.mlp = Mlp(weights.under("mlp"), neurons, activation_named(config.hidden_activation))
        self.experts = ExpertsBesideMlp(config, weights) if config.enable_moe_block else None
        self.after_mlp = weights.norm("post_feedforward_layernorm", eps)

        self.input_gate = LayerInputGate(config, weights) if config.hidden_size_per_layer_input else None
        self.scale = float(weights.floats("layer_scalar").flatten()[0])

    def forward(self, ops: Kernels, x: Tensor, rows: PagedRows, layer_input: Tensor | None = None) -> Tensor:
        x = ops.normalize(self.attention.forward(ops, x, self.before_attention, rows), self.after_attention, residual=x)
        fed = self.mlp.forward(ops, x, norm=self.before_mlp)
        if self.experts is not None:
            fed = self.experts.forward(ops, x, fed)
        x = ops.normalize(fed, self.after_mlp, residual=x)
        if self.input_gate is not None and layer_input is not None:
            x = self.input_gate.forward(ops, x, layer_input)
        return ops.columns(x, 0, x.shape[1], self.scale)


@dataclass(kw_only=True)
class Gemma4Decoder(Decoder):
    pad_token_id: int
    # The placeholders of a checkpoint with towers, which are embedded as the pad token is.
    media_token_ids: tuple[int, ...]

    def embed(self, ids: Tensor) -> Tensor:
        return super().embed(self._padded(ids))

    def _padded(self, ids: Tensor) -> Tensor:
        for media_token_id in self.media_token_ids:
            ids = ids.masked_fill(ids == media_token_id, self.pad_token_id)
        return ids


@dataclass(kw_only=True)
class DecoderWithLayerInputs(Gemma4Decoder):
    """A row is a token's embedding, and then its embedding for each layer."""

    blocks: list[Block]
    layer_embedding: Linear
    # To each layer's embedding is added a part of this projection of the token's own, normed.
    projection: Linear
    projection_norm: Norm

    @property
    def hidden_size(self) -> int:
        return self.projection.in_features

    def embed(self, ids: Tensor) -> Tensor:
        return torch.cat([super().embed(ids), self.kernels.embed(self.layer_embedding, self._padded(ids))], dim=1)

    def forward(self, ops: Kernels, hidden: Tensor, rows: PagedRows) -> Tensor:
        size = self.projection.out_features // len(self.blocks)
        x = ops.columns(hidden, 0, self.hidden_size)
        embedded = ops.columns(hidden, self.hidden_size, self.width, scale=size**0.5)
        inputs = ops.normalize(ops.linear(x, self.projection), self.projection_norm, residual=embedded)
        for index, block in enumerate(self.blocks):
            x = block.forward(ops, x, rows, ops.columns(inputs, index * size, (index + 1) * size, scale=2**-0.5))
        return x


@family("gemma4_text", splits=True)
def load(weights: Weights) -> Model:
    decoder = load_decoder(weights, weights.body("model"))
    return Model(decoder, takes_embeds=not isinstance(decoder, DecoderWithLayerInputs))


def load_decoder(weights: Weights, body: Weights) -> Decoder:
    config = weights.checkpoint.text_config
    _check(config, weights)
    last_norm = body.norm("norm", config.rms_norm_eps)
    decoder = Gemma4Decoder(
        **vars(decoder_of(weights, body.matrix("embed_tokens.weight"), _blocks(config, body), last_norm)),
        pad_token_id=config.pad_token_id or 0,
        media_token_ids=getattr(config, "media_token_ids", ()),
    )
    decoder.embedding_scale = config.hidden_size**0.5
    decoder.cap_logits(config.final_logit_softcapping)
    return _with_layer_inputs(decoder, config, body) if config.hidden_size_per_layer_input else decoder


def _check(config: Any, weights: Weights) -> None:
    if config.use_bidirectional_attention == "all":
        raise weights.refusal("its attention looks ahead (use_bidirectional_attention)")
    check_layer_types(weights, "sliding_attention")
    if "sliding_attention" in config.layer_types and config.sliding_window < 1:
        raise weights.refusal(f"its sliding_window is {config.sliding_window}")
    if kinds := {kind for kind in config.layer_types if not config.rope_parameters.get(kind)}:
        raise weights.refusal(f"its rope_parameters lack {', '.join(sorted(kinds))}")
    if others := set(config.per_layer_attributes or ()) - {"head_dim", "num_key_value_heads"}:
        raise weights.refusal(f"its layers differ in {', '.join(sorted(others))}")
    layers = zip(config.layer_types, config.per_layer_config, strict=True)
    shapes = {(kind, layer.head_dim, layer.num_key_value_heads) for kind, layer in layers}
    if len(shapes) > len(set(config.layer_types)):
        raise weights.refusal("its layers of one type differ in their heads")
    storing = config.layer_types[: max(config.num_hidden_layers - config.num_kv_shared_layers, 0)]
    if set(storing) != set(config.layer_types):
        raise weights.refusal("some of its layers have no earlier one whose keys they can share (num_kv_shared_layers)")
    if config.enable_moe_block and None in (config.num_experts, config.top_k_experts, config.moe_intermediate_size):
        raise weights.refusal("enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size")
    # Otherwise the ranks could sort their layers into different groups of the cache.
    for layer in config.per_layer_config:
        if layer.num_key_value_heads % (ranks := weights.shard.ranks):
            raise weights.refusal(f"--tensor-parallel {ranks} does not divide its {layer.num_key_value_heads} KV heads")


def _blocks(config: Any, body: Weights) -> list[Block]:
    blocks, rotations, caches = [], {}, {}
    for index, (kind, layer) in enumerate(zip(config.layer_types, config.per_layer_config, strict=True)):
        if kind not in rotations:
            rotations[kind] = rotation_table(body, kind, layer_config=layer)
        shares_keys = index >= config.num_hidden_layers - config.num_kv_shared_layers
        if not shares_keys:
            window = config.sliding_window if kind == "sliding_attention" else 0
            caches[kind] = LayerCache(body.shard.count(layer.num_key_value_heads), layer.head_dim, window)
        blocks.append(Block(layer, body.under(f"layers.{index}"), rotations[kind], caches[kind], shares_keys))
    return blocks


def _with_layer_inputs(decoder: Gemma4Decoder, config: Any, body: Weights) -> Decoder:
    layers, table = config.num_hidden_layers, body.matrix("embed_tokens_per_layer.weight")
    if len(table) < config.vocab_size or table.shape[1] != layers * config.hidden_size_per_layer_input:
        raise body.refusal("embed_tokens_per_layer lacks the embeddings of some tokens or layers")
    # The projection is divided by the root of the hidden size before its norm, which only makes `eps` count more.
    weight = body.floats("per_layer_projection_norm.weight").repeat(layers)
    return DecoderWithLayerInputs(
        **vars(decoder) | {"width": config.hidden_size + table.shape[1]},
        # Only the first rank embeds.
        layer_embedding=as_embedding_of(
            "embed_tokens_per_layer", body.kernels.pack_embedding(table[:1] if body.shard.rank else table)
        ),
        projection=body.unsplit().linear("per_layer_model_projection"),
        projection_norm=Norm(weight, config.rms_norm_eps * config.hidden_size, groups=layers),
    )
