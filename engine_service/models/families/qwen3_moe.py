"""Qwen3 with a mixture of experts in most layers, or in all."""

from typing import Any

from engine_service.kernels.experts import Neurons, Routing
from engine_service.models.activations import activation_named
from engine_service.models.base import Model
from engine_service.models.families import llama
from engine_service.models.mixture import Mixture
from engine_service.models.registry import family
from engine_service.weights.reader import Weights


class Block(llama.Block):
    def feed_forward(self, config: Any, weights: Weights, layer: int) -> llama.FeedForward:
        if not is_sparse(config, weights, layer):
            return super().feed_forward(config, weights, layer)
        return Mixture(
            weights.under("mlp"),
            count=config.num_experts,
            size=config.moe_intermediate_size,
            routing=Routing(config.num_experts_per_tok, renormalizes=config.norm_topk_prob),
            neurons=Neurons(activation_named(config.hidden_act)),
        )


def is_sparse(config: Any, weights: Weights, layer: int) -> bool:
    """Whether this layer has experts. Qwen3-Next and Qwen3-VL say so in the same way."""
    if config.decoder_sparse_step < 1:
        raise weights.refusal("its decoder_sparse_step is not positive")
    return not (layer in config.mlp_only_layers or config.num_experts <= 0 or (layer + 1) % config.decoder_sparse_step)


@family("qwen3_moe", splits=True)
def load(weights: Weights) -> Model:
    return Model(llama.load_decoder(weights, weights.body("model"), Block))
