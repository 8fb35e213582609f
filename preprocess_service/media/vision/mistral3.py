"""Mistral 3: an image at its own size, whose lines of tokens each end in a break."""

from typing import Any

from PIL import Image

from preprocess_service.media.checkpoint_settings import build_processor
from preprocess_service.media.items import MediaItem
from preprocess_service.media.options import RESAMPLE, SIZE, MediaOptions
from preprocess_service.media.vision.base import Mark, VisionProcessor, processor
from preprocess_service.media.vision.resizing import without_copies
from tandem.checkpoint import Checkpoint
from tandem.v1 import inputs_pb2 as pb


@processor("mistral3")
class Mistral3(VisionProcessor):
    rules = SIZE | RESAMPLE

    def __init__(self, checkpoint: Checkpoint, tokenizer: Any) -> None:
        from transformers.models.pixtral.image_processing_pil_pixtral import PixtralImageProcessorPil

        super().__init__(checkpoint, tokenizer)
        self._processor = build_processor(without_copies(PixtralImageProcessorPil), checkpoint, "image_processor")
        settings = checkpoint.read_json("processor_config.json")
        patch, merge = checkpoint.config.vision_config.patch_size, checkpoint.config.spatial_merge_size
        self._require_equal("patch_size", settings.get("patch_size", patch), patch)
        self._require_equal("spatial_merge_size", settings.get("spatial_merge_size", merge), merge)
        self._cell = patch * merge
        self._token = self._spelling("image_token_id")
        self._break = settings.get("image_break_token", "[IMG_BREAK]")
        self._end = settings.get("image_end_token", "[IMG_END]")
        self.marks = [Mark(self._token, self.image_token_id)]

    @classmethod
    def suits(cls, config: Any) -> bool:
        return bool(config.vision_config.model_type == "pixtral")

    def process_image(self, image: Image.Image, options: MediaOptions) -> MediaItem:
        result = self._processor(
            [image], do_rescale=False, do_normalize=False, patch_size=self._cell, **options.for_transformers()
        )
        pixels = result["pixel_values"][0].transpose(1, 2, 0)
        height, width, _ = pixels.shape
        lines = height // self._cell
        line = self._count_tokens(height, width, self._cell) // lines
        expansion = self._break.join([self._token * line] * lines) + self._end
        features = {"pixel_values": pixels[None]}
        return MediaItem(pb.MODALITY_IMAGE, features, expansion, self.image_token_id, [line] * lines)
