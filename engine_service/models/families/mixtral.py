"""Mistral with a mixture of experts in every layer."""

from typing import Any

from engine_service.kernels.experts import Neurons, Routing
from engine_service.models.activations import activation_named
from engine_service.models.base import Model
from engine_service.models.families import llama
from engine_service.models.mixture import Mixture, Names
from engine_service.models.registry import family
from engine_service.weights.reader import Weights


class Block(llama.Block):
    def feed_forward(self, config: Any, weights: Weights, layer: int) -> Mixture:
        # The published name, or the one that transformers has for it.
        name = "block_sparse_moe" if "block_sparse_moe.gate.weight" in weights else "mlp"
        return Mixture(
            weights.under(name),
            count=config.num_local_experts,
            size=config.intermediate_size,
            routing=Routing(config.num_experts_per_tok),
            neurons=Neurons(activation_named(config.hidden_act)),
            names=Names(apart=("w1", "w3", "w2")),
        )


@family("mixtral", splits=True)
def load(weights: Weights) -> Model:
    return Model(llama.load_decoder(weights, weights.body("model"), Block))
