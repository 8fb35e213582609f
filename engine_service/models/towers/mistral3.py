"""Mistral 3: Pixtral's encoder, whose patches are then merged in small squares."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from engine_service.models.base import Cells, ImageInput
from engine_service.models.towers.base import CLIP_DEVIATION, CLIP_MEAN, Tower, tower
from engine_service.weights.reader import Weights


@tower("mistral3")
class Mistral3(Tower):
    name = "vision_tower"
    usual_colours = (CLIP_MEAN, CLIP_DEVIATION)

    def __init__(self, weights: Weights) -> None:
        from transformers.models.mistral3.modeling_mistral3 import Mistral3MultiModalProjector
        from transformers.models.pixtral.modeling_pixtral import PixtralVisionModel

        super().__init__(weights)
        vision = self._vision_config()
        self._encoder = self._load(self.name, lambda: PixtralVisionModel(vision))
        self._projector = self._load("multi_modal_projector", lambda: Mistral3MultiModalProjector(self._config))
        # The projector reads what one layer gives, where the first is the input of the encoder's blocks.
        (layer,) = _feature_layers(self._config)
        self._blocks = self._encoder.transformer.layers[: layer % (vision.num_hidden_layers + 1)]

    @classmethod
    def fault(cls, config: Any) -> str | None:
        if config.vision_config.model_type != "pixtral":
            return f"its vision model is {config.vision_config.model_type}, not pixtral"
        layers, count = _feature_layers(config), config.vision_config.num_hidden_layers + 1
        if len(layers) != 1 or not -count <= layers[0] < count:
            return f"its vision_feature_layer is {config.vision_feature_layer}; it must be one of {count} layers"
        return None

    @staticmethod
    def reads(config: Any) -> ImageInput:
        cell = config.vision_config.patch_size * config.spatial_merge_size
        return ImageInput(Cells(cell, breaks_lines=True), config.image_token_id)

    def embed(self, picture: NDArray[Any]) -> Tensor:
        # The encoder's own forward pass would make a mask of patches by patches, 600 MB for a large image.
        encoder = self._encoder
        patches = encoder.patch_conv(self._pixels(picture)[None])
        places = torch.cartesian_prod(*(torch.arange(side, device=patches.device) for side in patches.shape[2:]))
        hidden = encoder.ln_pre(patches.flatten(2).mT)
        rotation = encoder.rotary_emb(hidden, places)
        for block in self._blocks:
            hidden = block(hidden, None, position_embeddings=rotation)
        rows: Tensor = self._projector(hidden[0], [picture.shape[:2]])
        return rows


def _feature_layers(config: Any) -> list[int]:
    chosen = config.vision_feature_layer
    return [chosen] if isinstance(chosen, int) else list(chosen)
