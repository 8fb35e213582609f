"""Gemma 3: an image as one square, and with pan and scan some crops of it as well."""

from typing import Any

import numpy as np
from PIL import Image

from preprocess_service.media.checkpoint_settings import build_processor
from preprocess_service.media.items import MediaItem
from preprocess_service.media.options import FLAG, RESAMPLE, MediaOptions
from preprocess_service.media.vision.base import Mark, UnfitError, VisionProcessor, processor
from preprocess_service.media.vision.resizing import without_copies
from tandem.checkpoint import Checkpoint
from tandem.v1 import inputs_pb2 as pb

# Published checkpoints leave these null, and transformers' processor supplies them.
_PAN_AND_SCAN = {
    "pan_and_scan_min_crop_size": 256,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}


@processor("gemma3")
class Gemma3(VisionProcessor):
    rules = {"do_pan_and_scan": FLAG} | RESAMPLE

    def __init__(self, checkpoint: Checkpoint, tokenizer: Any) -> None:
        from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil

        super().__init__(checkpoint, tokenizer)
        self._processor = build_processor(Gemma3ImageProcessorPil, checkpoint, "image_processor")
        self._uncropped = build_processor(without_copies(Gemma3ImageProcessorPil), checkpoint, "image_processor")
        self._cropping = {name: getattr(self._processor, name) or usual for name, usual in _PAN_AND_SCAN.items()}
        self._side, self._tokens = checkpoint.config.vision_config.image_size, checkpoint.config.mm_tokens_per_image
        size, stated = self._processor.size, checkpoint.read_json("processor_config.json")
        self._require_equal("size", (size.height, size.width), (self._side, self._side))
        self._require_equal("image_seq_length", stated.get("image_seq_length", self._tokens), self._tokens)
        begin, token, end = map(self._spelling, ("boi_token_id", "image_token_id", "eoi_token_id"))
        self._square = f"\n\n{begin}{token * self._tokens}{end}\n\n"
        self.marks = [Mark(begin, self.image_token_id)]

    def process_image(self, image: Image.Image, options: MediaOptions) -> MediaItem:
        chosen = self._cropping | options.for_transformers()
        may_crop = chosen.get("do_pan_and_scan", self._processor.do_pan_and_scan)
        process = self._processor if may_crop else self._uncropped
        squares = process([image], do_rescale=False, do_normalize=False, **chosen)["pixel_values"]
        if any(square.shape[1:] != (self._side, self._side) for square in squares):
            raise UnfitError(f"the checkpoint's do_resize is false, so it must be {self._side} x {self._side}")
        expansion = self._square
        if crops := " ".join([self._square] * (len(squares) - 1)):
            # The wording is the one that the model was trained on.
            expansion = f"Here is the original image {expansion} and here are some crops to help you see better {crops}"
        features = {"pixel_values": np.stack(squares).transpose(0, 2, 3, 1)}
        return MediaItem(pb.MODALITY_IMAGE, features, expansion, self.image_token_id, [self._tokens] * len(squares))
