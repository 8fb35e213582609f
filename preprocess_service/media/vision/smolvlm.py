"""Idefics3 and SmolVLM: images as square tiles, and the text that frames each tile's tokens."""

from dataclasses import replace
from datetime import timedelta
from typing import Any

import numpy as np
from num2words import num2words  # type: ignore[import-untyped]
from numpy.typing import NDArray
from PIL import Image

from preprocess_service.media.checkpoint_settings import build_processor
from preprocess_service.media.items import MediaItem
from preprocess_service.media.options import FLAG, RESAMPLE, SIZE, MediaOptions
from preprocess_service.media.video import Sampling, Video
from preprocess_service.media.vision.base import Mark, VisionProcessor, processor
from preprocess_service.media.vision.resizing import without_copies
from tandem.checkpoint import Checkpoint
from tandem.v1 import inputs_pb2 as pb

_TOKEN = "<image>"
_BORDER = "<fake_token_around_image>"


@processor("idefics3", "smolvlm")
class SmolVlm(VisionProcessor):
    modalities = (pb.MODALITY_IMAGE, pb.MODALITY_VIDEO)
    rules = {"do_image_splitting": FLAG} | SIZE | RESAMPLE

    def __init__(self, checkpoint: Checkpoint, tokenizer: Any) -> None:
        # SmolVLM's image processor is a copy of this one.
        from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

        super().__init__(checkpoint, tokenizer)
        self._processor = build_processor(without_copies(Idefics3ImageProcessorPil), checkpoint, "image_processor")
        config = checkpoint.config
        patches = self._processor.max_image_size["longest_edge"] // config.vision_config.patch_size
        self._tile_tokens = int(patches**2 // config.scale_factor**2)
        self.marks = [Mark(_TOKEN, self.image_token_id), Mark("<video>", self.image_token_id, is_video=True)]
        self._sampling = checkpoint.processor_settings("image_processor").get("video_sampling", {})
        self._run = _TOKEN * self._tile_tokens
        self._whole = f"{_BORDER}<global-img>{self._run}{_BORDER}"

    def sampling(self, options: MediaOptions) -> Sampling:
        limit = options.num_frames or self._sampling.get("max_frames")
        return Sampling(options.fps or self._sampling.get("fps", 1), limit, sample_frames)

    def process_image(self, image: Image.Image, options: MediaOptions) -> MediaItem:
        tiles, rows, columns = self._tile(image, options, split=options.do_image_splitting)
        grid = "".join(
            "".join(f"{_BORDER}<row_{row + 1}_col_{column + 1}>{self._run}" for column in range(columns)) + "\n"
            for row in range(rows)
        )
        return self._item(pb.MODALITY_IMAGE, tiles, f"{grid}\n{self._whole}" if grid else self._whole)

    def process_video(self, video: Video, options: MediaOptions) -> MediaItem:
        tiles, text = [], ""
        for seconds, frame in video.frames:
            tiles += self._tile(frame, options, split=False)[0]
            text += f"\nFrame from {int(seconds // 60):02d}:{int(seconds % 60):02d}:{self._whole}"
        # The wording is the one that the model was trained on.
        count, duration = num2words(len(tiles)), timedelta(seconds=int(video.seconds))
        intro = f"You are provided the following series of {count} frames from a {duration} [H:MM:SS] video.\n"
        return self._item(pb.MODALITY_VIDEO, tiles, f"{intro}{text}\n\n")

    def _tile(
        self, image: Image.Image, options: MediaOptions, *, split: bool | None
    ) -> tuple[list[NDArray[np.uint8]], int, int]:
        chosen = replace(options, do_image_splitting=split).for_transformers()
        result = self._processor(
            [[image]],
            do_rescale=False,
            do_normalize=False,
            do_pad=False,
            return_row_col_info=True,
            **chosen,
        )
        return list(result["pixel_values"][0]), result["rows"][0][0], result["cols"][0][0]

    def _item(self, modality: "pb.Modality", tiles: list[NDArray[np.uint8]], expansion: str) -> MediaItem:
        sizes = np.array([tile.shape[1:] for tile in tiles], np.int32)
        pixels = np.zeros((len(tiles), *sizes.max(axis=0), 3), np.uint8)
        for target, tile in zip(pixels, tiles, strict=True):
            target[: tile.shape[1], : tile.shape[2]] = tile.transpose(1, 2, 0)
        features = {"pixel_values": pixels, "valid_sizes": sizes}
        return MediaItem(modality, features, expansion, self.image_token_id, [self._tile_tokens] * len(tiles))


def sample_frames(total: int, seconds: float, fps: float, limit: int) -> list[int]:
    """The frames that SmolVLM's video processor picks."""
    count = max(1, min(round(fps * seconds), limit))
    first, last = 0, total - 1
    # A long video loses its first and last second, which are often blank.
    if seconds - 2 > limit * fps:
        rate = total / seconds
        if int(rate) < min(last, int(total - rate)):
            first, last = int(rate), min(last, int(total - rate))
    return sorted(set(np.linspace(first, last, count, dtype=int).tolist()))
