"""SmolVLM and Idefics3: a Llama that reads image tiles through transformers' own vision tower."""

import importlib
from typing import Any

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from engine_service.models.adapters import use_kernels
from engine_service.models.base import ImageInput, Model
from engine_service.models.families import llama
from engine_service.models.registry import family
from engine_service.weights.reader import Weights

_CLASS_PREFIXES = {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}


class VisionTower:
    """Embeds one tile at a time, so that its result does not depend on what else there is to embed."""

    def __init__(self, weights: Weights) -> None:
        checkpoint, config, self._kernels = weights.checkpoint, weights.checkpoint.config, weights.kernels
        source = importlib.import_module(f"transformers.models.{config.model_type}.modeling_{config.model_type}")
        prefix = _CLASS_PREFIXES[config.model_type]
        config.vision_config._attn_implementation = "sdpa"
        with torch.device("meta"):
            self._tower = getattr(source, f"{prefix}VisionTransformer")(config.vision_config)
            self._connector = getattr(source, f"{prefix}Connector")(config)
        for name, module in (("vision_model", self._tower), ("connector", self._connector)):
            part = weights.under(f"model.{name}")
            module.load_state_dict({key: part.tensor(key) for key in module.state_dict()}, assign=True)
            use_kernels(module, self._kernels)
        self._size, self._patch = config.vision_config.image_size, config.vision_config.patch_size

        settings = checkpoint.read_json("processor_config.json").get("image_processor")
        settings = settings or checkpoint.read_json("preprocessor_config.json")
        self._rescale = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1.0
        normalizes = settings.get("do_normalize", True)
        self._mean = torch.tensor(settings.get("image_mean", 0.5) if normalizes else 0.0)
        self._deviation = torch.tensor(settings.get("image_std", 0.5) if normalizes else 1.0)

    def __call__(self, tile: NDArray[Any]) -> Tensor:
        """`tile` is uint8 [height, width, 3], no larger than the tower's size."""
        height, width, _ = tile.shape
        pixels = (torch.tensor(tile * self._rescale).float() - self._mean) / self._deviation
        pixels = F.pad(pixels.permute(2, 0, 1), (0, self._size - width, 0, self._size - height))
        corners = torch.arange(0, self._size - self._patch + 1, self._patch)
        filled = (corners < height)[:, None] & (corners < width)
        device, threads = self._kernels.device, torch.get_num_threads()
        # The tower's attention is torch's, which otherwise has one thread.
        torch.set_num_threads(max(self._kernels.threads, threads))
        try:
            hidden = self._tower(pixels[None].to(device, self._kernels.dtype), filled[None].to(device))
            rows: Tensor = self._connector(hidden.last_hidden_state)[0]
        finally:
            torch.set_num_threads(threads)
        return rows


@family(*_CLASS_PREFIXES)
def load(weights: Weights) -> Model:
    config, vision = weights.checkpoint.config, weights.checkpoint.config.vision_config
    if config.text_config.model_type not in llama.MODEL_TYPES:
        raise weights.refusal(f"its text model is {config.text_config.model_type}, not a Llama")
    decoder = llama.load_decoder(weights, weights.body("model.text_model"))
    decoder.media_tower = VisionTower(weights)
    tokens = (vision.image_size // vision.patch_size // config.scale_factor) ** 2
    return Model(decoder, images=ImageInput(config.image_token_id, vision.image_size, tokens))
