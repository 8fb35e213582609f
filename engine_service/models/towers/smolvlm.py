"""SmolVLM and Idefics3: square tiles, of which a picture may fill only a corner."""

import importlib
from typing import Any

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from engine_service.models.base import ImageInput, Tiles
from engine_service.models.towers.base import Tower, tower
from engine_service.weights.reader import Weights

_CLASS_PREFIXES = {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}


@tower(*_CLASS_PREFIXES)
class SmolVlm(Tower):
    name = "vision_model"
    needs_settings = False

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        config, vision = self._config, self._vision_config()
        source = importlib.import_module(f"transformers.models.{config.model_type}.modeling_{config.model_type}")
        prefix = _CLASS_PREFIXES[config.model_type]
        self._encoder = self._load(self.name, lambda: getattr(source, f"{prefix}VisionTransformer")(vision))
        self._connector = self._load("connector", lambda: getattr(source, f"{prefix}Connector")(config))
        self._size, self._patch = vision.image_size, vision.patch_size

    @staticmethod
    def reads(config: Any) -> ImageInput:
        vision = config.vision_config
        tokens = (vision.image_size // vision.patch_size // config.scale_factor) ** 2
        tiles = Tiles(vision.image_size, tokens, may_be_smaller=True)
        return ImageInput(tiles, config.image_token_id, video_token_id=config.image_token_id)

    def embed(self, picture: NDArray[Any]) -> Tensor:
        height, width, _ = picture.shape
        pixels = F.pad(self._pixels(picture), (0, self._size - width, 0, self._size - height))
        corners = torch.arange(0, self._size - self._patch + 1, self._patch, device=pixels.device)
        filled = (corners < height)[:, None] & (corners < width)
        rows: Tensor = self._connector(self._encoder(pixels[None], filled[None]).last_hidden_state)[0]
        return rows
