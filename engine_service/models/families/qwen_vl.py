"""The text models of Qwen2-VL, Qwen2.5-VL and Qwen3-VL: Qwen2 and Qwen3, with positions in time, height and width."""

import dataclasses
from typing import Any

from torch import Tensor

from engine_service.kernels.experts import Neurons, Routing
from engine_service.models.activations import activation_named
from engine_service.models.base import Model
from engine_service.models.families import llama
from engine_service.models.families.qwen3_moe import is_sparse
from engine_service.models.mixture import Mixture, Names
from engine_service.models.registry import family
from engine_service.models.rotary import rotation_axes
from engine_service.weights.reader import Weights


class Qwen2Block(llama.Block):
    def __init__(self, config: Any, weights: Weights, rotation: Tensor, layer: int) -> None:
        super().__init__(config, weights, rotation, layer)
        axes = rotation_axes(weights, rotation, [16, 24, 24], interleaved=False)
        self.attention = dataclasses.replace(self.attention, rotation_axes=axes)


class Qwen3Block(llama.Block):
    def __init__(self, config: Any, weights: Weights, rotation: Tensor, layer: int) -> None:
        super().__init__(config, weights, rotation, layer)
        axes = rotation_axes(weights, rotation, [24, 20, 20], interleaved=True)
        self.attention = dataclasses.replace(self.attention, rotation_axes=axes)

    def window(self, config: Any, layer: int) -> int:
        return 0


class Qwen3MixtureBlock(Qwen3Block):
    def feed_forward(self, config: Any, weights: Weights, layer: int) -> llama.FeedForward:
        if not is_sparse(config, weights, layer):
            return super().feed_forward(config, weights, layer)
        mlp, down = weights.under("mlp"), "experts.down_proj"
        # The published checkpoints have their experts transposed, and only the shapes tell.
        is_transposed = down in mlp and mlp.matrix(down).shape[1] != config.hidden_size
        return Mixture(
            mlp,
            count=config.num_experts,
            size=config.moe_intermediate_size,
            routing=Routing(config.num_experts_per_tok, renormalizes=True),
            neurons=Neurons(activation_named(config.hidden_act)),
            names=Names(is_transposed=is_transposed),
        )


_BLOCKS: dict[str, type[llama.Block]] = {
    "qwen2_vl_text": Qwen2Block,
    "qwen2_5_vl_text": Qwen2Block,
    "qwen3_vl_text": Qwen3Block,
    "qwen3_vl_moe_text": Qwen3MixtureBlock,
}


@family(*_BLOCKS, splits=True)
def load(weights: Weights) -> Model:
    block = _BLOCKS[weights.checkpoint.config.model_type]
    return Model(llama.load_decoder(weights, weights.body("model"), block))
