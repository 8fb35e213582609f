"""Gemma 3: SigLIP on a square of one size, whose patches are averaged down to a fixed count of tokens."""

import math
from typing import Any

import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from engine_service.kernels.operands import Norm
from engine_service.models.base import ImageInput, Tiles
from engine_service.models.towers.base import Tower, tower
from engine_service.weights.reader import Weights


@tower("gemma3")
class Gemma3(Tower):
    name = "vision_tower"

    def __init__(self, weights: Weights) -> None:
        from transformers import SiglipVisionModel

        super().__init__(weights)
        vision = self._vision_config()
        # Gemma reads the patches, and not their summary.
        vision.vision_use_head = False
        self._encoder = self._load(self.name, lambda: SiglipVisionModel(vision))
        projector = self._part("multi_modal_projector")
        self._norm = Norm(projector.floats("mm_soft_emb_norm.weight") + 1, vision.layer_norm_eps)
        projection = projector.tensor("mm_input_projection_weight")
        shapes = (*self._norm.weight.shape, *projection.shape)
        if shapes != (vision.hidden_size, vision.hidden_size, self._config.text_config.hidden_size):
            raise weights.refusal("the shapes of its multi_modal_projector do not match its config.json")
        self._projection = self._kernels.pack(projection.T.contiguous())
        self._side = vision.image_size // vision.patch_size
        self._pool = self._side // math.isqrt(self._config.mm_tokens_per_image)

    @staticmethod
    def reads(config: Any) -> ImageInput:
        tiles = Tiles(config.vision_config.image_size, config.mm_tokens_per_image)
        return ImageInput(tiles, config.image_token_id, is_seen_whole=True)

    @classmethod
    def text_settings(cls, config: Any) -> dict[str, Any]:
        return {"final_logit_softcapping": None}

    def embed(self, picture: NDArray[Any]) -> Tensor:
        patches = self._encoder(self._pixels(picture)[None]).last_hidden_state[0]
        pooled = F.avg_pool2d(patches.T.reshape(-1, self._side, self._side), self._pool)
        return self._kernels.linear(pooled.flatten(1).T.contiguous(), self._projection, norm=self._norm)
