"""Idefics3 and SmolVLM: images as square tiles, and the text that frames each tile's tokens."""

from datetime import timedelta

import numpy as np
from num2words import num2words  # type: ignore[import-untyped]
from numpy.typing import NDArray
from PIL import Image

from preprocess_service.media.checkpoint_settings import build_processor, processor_settings
from preprocess_service.media.items import MediaItem
from preprocess_service.media.options import MediaOptions
from preprocess_service.media.video import Video
from tandem.checkpoint import Checkpoint
from tandem.v1 import inputs_pb2 as pb

IMAGE_TOKEN = "<image>"
VIDEO_TOKEN = "<video>"
_BORDER = "<fake_token_around_image>"


class VisionProcessor:
    MODEL_TYPES = ("idefics3", "smolvlm")

    def __init__(self, checkpoint: Checkpoint) -> None:
        # SmolVLM's image processor is a copy of this one.
        from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

        self._processor = build_processor(Idefics3ImageProcessorPil, checkpoint, "image_processor")
        config = checkpoint.config
        patches = self._processor.max_image_size["longest_edge"] // config.vision_config.patch_size
        self.tile_tokens = int(patches**2 // config.scale_factor**2)
        self.image_token_id = int(config.image_token_id)
        self._sampling = processor_settings(checkpoint, "image_processor").get("video_sampling", {})
        self._run = IMAGE_TOKEN * self.tile_tokens
        self._whole = f"{_BORDER}<global-img>{self._run}{_BORDER}"

    def sampling(self, options: MediaOptions) -> tuple[float, int | None]:
        """Frames a second, and the most frames."""
        return options.fps or self._sampling.get("fps", 1), options.num_frames or self._sampling.get("max_frames")

    def process_image(self, image: Image.Image, options: MediaOptions) -> MediaItem:
        tiles, rows, columns = self._tile(image, options, split=options.do_image_splitting)
        grid = "".join(
            "".join(f"{_BORDER}<row_{row + 1}_col_{column + 1}>{self._run}" for column in range(columns)) + "\n"
            for row in range(rows)
        )
        return _item(pb.MODALITY_IMAGE, tiles, f"{grid}\n{self._whole}" if grid else self._whole)

    def process_video(self, video: Video, options: MediaOptions) -> MediaItem:
        tiles, text = [], ""
        for seconds, frame in video.frames:
            tiles += self._tile(frame, options, split=False)[0]
            text += f"\nFrame from {int(seconds // 60):02d}:{int(seconds % 60):02d}:{self._whole}"
        # The wording is the one that the model was trained on.
        count, duration = num2words(len(tiles)), timedelta(seconds=int(video.seconds))
        intro = f"You are provided the following series of {count} frames from a {duration} [H:MM:SS] video.\n"
        return _item(pb.MODALITY_VIDEO, tiles, f"{intro}{text}\n\n")

    def _tile(
        self, image: Image.Image, options: MediaOptions, *, split: bool | None
    ) -> tuple[list[NDArray[np.uint8]], int, int]:
        size = {"longest_edge": options.longest_edge} if options.longest_edge else None
        chosen = {"do_image_splitting": split, "size": size, "resample": options.resample}
        result = self._processor(
            [[image]],
            do_rescale=False,
            do_normalize=False,
            do_pad=False,
            return_row_col_info=True,
            **{name: value for name, value in chosen.items() if value is not None},
        )
        return list(result["pixel_values"][0]), result["rows"][0][0], result["cols"][0][0]


def _item(modality: "pb.Modality", tiles: list[NDArray[np.uint8]], expansion: str) -> MediaItem:
    sizes = np.array([tile.shape[1:] for tile in tiles], np.int32)
    pixels = np.zeros((len(tiles), *sizes.max(axis=0), 3), np.uint8)
    for target, tile in zip(pixels, tiles, strict=True):
        target[: tile.shape[1], : tile.shape[2]] = tile.transpose(1, 2, 0)
    return MediaItem(modality, {"pixel_values": pixels, "valid_sizes": sizes}, expansion, len(tiles))
