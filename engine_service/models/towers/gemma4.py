"""Gemma 4: patches with a learned place along each side, which are then averaged in small squares."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from engine_service.models.base import Cells, ImageInput
from engine_service.models.towers.base import Tower, tower
from engine_service.weights.reader import Weights

# The largest budget that its processor has.
_MAX_TOKENS = 1120


@tower("gemma4")
class Gemma4(Tower):
    name = "vision_tower"
    usual_colours = (0.0, 1.0)
    usually_normalizes = False

    def __init__(self, weights: Weights) -> None:
        from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder, Gemma4VisionModel

        super().__init__(weights)
        self._vision = vision = self._vision_config()
        self._encoder = self._load(self.name, lambda: Gemma4VisionModel(vision))
        self._projector = self._load("embed_vision", lambda: Gemma4MultimodalEmbedder(vision, self._config.text_config))

    @staticmethod
    def reads(config: Any) -> ImageInput:
        vision, pool = config.vision_config, config.vision_config.pooling_kernel_size
        cells = Cells(vision.patch_size * pool, max_tokens=_MAX_TOKENS, max_side=vision.position_embedding_size // pool)
        is_seen_whole = config.text_config.use_bidirectional_attention == "vision"
        return ImageInput(cells, config.image_token_id, is_seen_whole=is_seen_whole)

    @classmethod
    def text_settings(cls, config: Any) -> dict[str, Any]:
        ids = config.image_token_id, config.video_token_id, config.audio_token_id
        return {"media_token_ids": tuple(each for each in ids if each is not None)}

    def embed(self, picture: NDArray[Any]) -> Tensor:
        encoder, patch, pool = self._encoder, self._vision.patch_size, self._vision.pooling_kernel_size
        rows, columns = picture.shape[0] // patch, picture.shape[1] // patch
        patches = self._pixels(picture).reshape(3, rows, patch, columns, patch).permute(1, 3, 2, 4, 0)
        # Across, then down.
        places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1)[None].to(patches.device)
        is_padding = torch.zeros_like(places[..., 0], dtype=torch.bool)
        hidden = encoder.patch_embedder(patches.reshape(1, rows * columns, -1), places, is_padding)
        hidden = encoder.encoder(hidden, None, places).last_hidden_state
        squares = hidden.view(rows // pool, pool, columns // pool, pool, -1).transpose(1, 2).flatten(2, 3)
        pooled = squares.float().mean(2).flatten(0, 1) * self._vision.hidden_size**0.5
        if self._vision.standardize:
            pooled = (pooled - encoder.std_bias.float()) * encoder.std_scale.float()
        embedded: Tensor = self._projector(pooled.to(hidden.dtype))
        return embedded
