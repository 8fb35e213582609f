"""gpt-oss: Llama's block with a sink for each head, and a mixture of experts whose gates are clamped."""

import dataclasses
from typing import Any

from torch import Tensor

from engine_service.kernels.experts import Neurons, Routing
from engine_service.kernels.operands import Activation
from engine_service.models.base import Model
from engine_service.models.families import llama
from engine_service.models.mixture import Mixture, Names
from engine_service.models.registry import family
from engine_service.models.stacks import check_layer_types
from engine_service.weights.reader import Weights


class Block(llama.Block):
    def __init__(self, config: Any, weights: Weights, rotation: Tensor, layer: int) -> None:
        super().__init__(config, weights, rotation, layer)
        sinks = weights.floats("self_attn.sinks")
        own = weights.shard.part(len(sinks), config.num_key_value_heads)
        self.attention = dataclasses.replace(self.attention, sinks=sinks[own])

    def feed_forward(self, config: Any, weights: Weights, layer: int) -> Mixture:
        return Mixture(
            weights.under("mlp"),
            count=config.num_local_experts,
            size=config.intermediate_size,
            routing=Routing(config.num_experts_per_tok),
            neurons=Neurons(Activation.SILU, limit=config.swiglu_limit, slope=config.swiglu_alpha, shift=1.0),
            names=Names(router="router", is_transposed=True, is_interleaved=True),
        )


@family("gpt_oss", splits=True)
def load(weights: Weights) -> Model:
    config = weights.checkpoint.config
    check_layer_types(weights, "sliding_attention")
    if config.swiglu_alpha <= 0 or config.swiglu_limit <= 0:
        raise weights.refusal("its swiglu_alpha and swiglu_limit must be positive")
    return Model(llama.load_decoder(weights, weights.body("model"), Block))
