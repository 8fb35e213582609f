"""Gemma 4: an image in its own proportions, scaled to fill a budget of tokens."""

from typing import Any

import numpy as np
from PIL import Image

from preprocess_service.media.checkpoint_settings import build_processor
from preprocess_service.media.items import MediaItem
from preprocess_service.media.options import RESAMPLE, MediaOptions, one_of
from preprocess_service.media.vision.base import Mark, VisionProcessor, processor
from tandem.checkpoint import Checkpoint
from tandem.v1 import inputs_pb2 as pb


@processor("gemma4")
class Gemma4(VisionProcessor):
    rules = {"max_soft_tokens": one_of(70, 140, 280, 560, 1120)} | RESAMPLE

    def __init__(self, checkpoint: Checkpoint, tokenizer: Any) -> None:
        from transformers.models.gemma4 import image_processing_pil_gemma4 as library

        super().__init__(checkpoint, tokenizer)
        self._settings = build_processor(library.Gemma4ImageProcessorPil, checkpoint, "image_processor")
        self._fit = library.get_aspect_ratio_preserving_size
        for name in ("patch_size", "pooling_kernel_size"):
            self._require_equal(name, getattr(self._settings, name), getattr(checkpoint.config.vision_config, name))
        self._begin, self._token, self._end = map(self._spelling, ("boi_token_id", "image_token_id", "eoi_token_id"))
        self.marks = [Mark(self._token, self.image_token_id)]

    def process_image(self, image: Image.Image, options: MediaOptions) -> MediaItem:
        settings, height, width = self._settings, image.height, image.width
        patch, pool = settings.patch_size, settings.pooling_kernel_size
        if settings.do_resize:
            patches = (options.max_soft_tokens or settings.max_soft_tokens) * pool**2
            height, width = self._fit(height, width, patch, patches, pool)
        tokens = self._count_tokens(height, width, patch * pool)
        pixels = np.asarray(image.resize((width, height), options.resample_or(settings.resample)))
        expansion = self._begin + self._token * tokens + self._end
        return MediaItem(pb.MODALITY_IMAGE, {"pixel_values": pixels[None]}, expansion, self.image_token_id, [tokens])
