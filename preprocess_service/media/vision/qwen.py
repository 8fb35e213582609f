"""Qwen2.5-VL, Qwen3-VL and Qwen3.5: images and video at their own sizes. A video is read a few frames at a time."""

import math
from abc import abstractmethod
from dataclasses import dataclass, fields
from itertools import chain
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from preprocess_service.media.checkpoint_settings import build_processor
from preprocess_service.media.items import MediaItem
from preprocess_service.media.options import AREA, COUNT, FLAG, FPS, RESAMPLE, MediaOptions
from preprocess_service.media.video import Sampling, Video, frame_rate
from preprocess_service.media.vision.base import Mark, UnfitError, VisionProcessor, processor
from tandem.checkpoint import Checkpoint
from tandem.errors import StartupError
from tandem.v1 import inputs_pb2 as pb

_MAX_ASPECT_RATIO = 200


@dataclass(frozen=True)
class _VideoSettings:
    """Those of transformers' video processors, which cannot be loaded without torch."""

    min_pixels: int
    max_pixels: int
    max_video_tokens: int
    cap_pixels_per_frame: bool = False
    do_resize: bool = True
    resample: int = Image.Resampling.BICUBIC.value
    # transformers shows Qwen2.5-VL every frame unless told otherwise, which few contexts could hold.
    do_sample_frames: bool = True
    fps: float = 2
    num_frames: int | None = None
    min_frames: int = 4
    max_frames: int = 768

    def __post_init__(self) -> None:
        counts = ("min_pixels", "max_pixels", "max_video_tokens", "num_frames", "min_frames", "max_frames")
        flags = ("cap_pixels_per_frame", "do_resize", "do_sample_frames")
        rules = dict.fromkeys(counts, COUNT) | dict.fromkeys(flags, FLAG) | RESAMPLE | FPS
        for name, (allowed, accepts) in rules.items():
            if (value := getattr(self, name)) is not None and not accepts(value):
                raise StartupError(f"The checkpoint's video settings have {name} {value!r}; it must be {allowed}")


class _Qwen(VisionProcessor):
    modalities = (pb.MODALITY_IMAGE, pb.MODALITY_VIDEO)
    rules = AREA | RESAMPLE
    _VIDEO_DEFAULTS: ClassVar[dict[str, Any]]

    def __init__(self, checkpoint: Checkpoint, tokenizer: Any) -> None:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

        super().__init__(checkpoint, tokenizer)
        self._images = build_processor(Qwen2VLImageProcessorPil, checkpoint, "image_processor")
        video, tower = checkpoint.processor_settings("video_processor"), checkpoint.config.vision_config
        self._video = _read_video_settings(video, self._VIDEO_DEFAULTS)
        self._cell, self._depth = tower.patch_size * tower.spatial_merge_size, tower.temporal_patch_size
        cuts = {"patch_size": tower.patch_size, "merge_size": tower.spatial_merge_size}
        for name, needed in (cuts | {"temporal_patch_size": self._depth}).items():
            self._require_equal(name, getattr(self._images, name), needed)
            self._require_equal(name, video.get(name, needed), needed)
        self._video_token_id = int(checkpoint.config.video_token_id)
        self._image_token, self._video_token = map(self._spelling, ("image_token_id", "video_token_id"))
        self._start, self._end = map(self._spelling, ("vision_start_token_id", "vision_end_token_id"))
        self.marks = [
            Mark(self._image_token, self.image_token_id),
            Mark(self._video_token, self._video_token_id, is_video=True),
        ]

    def own_mark(self, *, is_video: bool) -> str:
        return self._start + (self._video_token if is_video else self._image_token) + self._end

    def process_image(self, image: Image.Image, options: MediaOptions) -> MediaItem:
        settings, height, width = self._images, image.height, image.width
        if settings.do_resize:
            least = options.min_pixels or settings.size.shortest_edge
            height, width = _fit(height, width, self._cell, least, options.max_pixels or settings.size.longest_edge)
        tokens = self._count_tokens(height, width, self._cell)
        pixels = np.asarray(image.resize((width, height), options.resample_or(settings.resample)))
        features = {"pixel_values": pixels[None]}
        return MediaItem(pb.MODALITY_IMAGE, features, self._image_token * tokens, self.image_token_id, [tokens])

    def sampling(self, options: MediaOptions) -> Sampling:
        settings = self._video
        limit = options.num_frames or settings.num_frames or settings.max_frames
        has_fixed_count = settings.num_frames and not options.fps
        wants_all = not (settings.do_sample_frames or options.fps or options.num_frames)

        def pick(total: int, seconds: float, fps: float, limit: int) -> list[int]:
            if wants_all:
                return list(range(total)) if total <= limit else self._spread(total, limit)
            wanted = limit if has_fixed_count else int(total / frame_rate(total, seconds) * fps)
            return self._spread(total, min(max(wanted, settings.min_frames), limit, total))

        return Sampling(options.fps or settings.fps, limit, pick)

    def process_video(self, video: Video, options: MediaOptions) -> MediaItem:
        settings, count = self._video, len(video.indexes)
        frames = (frame for _, frame in video.frames)
        first = next(frames)
        height, width = first.height, first.width
        if settings.do_resize:
            least, most = options.min_pixels or settings.min_pixels, options.max_pixels or settings.max_pixels
            height, width = self._fit_frames(count, height, width, least, most)
        groups = math.ceil(count / self._depth)
        tokens = self._count_tokens(height, width, self._cell, groups)
        if (size := groups * self._depth * height * width * 3) > self.max_bytes:
            raise UnfitError(
                f"at {width} x {height} its frames take {size} bytes; at most {self.max_bytes} are allowed"
            )
        pixels = np.empty((groups * self._depth, height, width, 3), np.uint8)
        resample = options.resample_or(settings.resample)
        for index, frame in enumerate(chain([first], frames)):
            # The width first, as in torchvision. Pillow picks its own order, which shows at sharp edges.
            pixels[index] = frame.resize((width, frame.height), resample).resize((width, height), resample)
        # The last frame fills up the last group.
        pixels[count:] = pixels[count - 1]
        expansion, timing = self._tell_time(video, self._video_token * tokens, groups)
        features = {"pixel_values": pixels, **timing}
        return MediaItem(pb.MODALITY_VIDEO, features, expansion, self._video_token_id, [tokens] * groups)

    @abstractmethod
    def _spread(self, total: int, count: int) -> list[int]:
        """Picks about `count` of a video's frames."""

    @abstractmethod
    def _fit_frames(self, count: int, height: int, width: int, least: int, most: int) -> tuple[int, int]: ...

    @abstractmethod
    def _tell_time(self, video: Video, run: str, groups: int) -> tuple[str, dict[str, NDArray[Any]]]:
        """The video's text, given the `run` of one group of frames, and any features that say when those are."""


@processor("qwen2_5_vl")
class Qwen2(_Qwen):
    """Its limits on pixels are for each frame, and time is in the tokens' positions."""

    _VIDEO_DEFAULTS: ClassVar = {"min_pixels": 128 * 28**2, "max_pixels": 768 * 28**2, "max_video_tokens": 128_000}

    def _spread(self, total: int, count: int) -> list[int]:
        count = count // self._depth * self._depth or count
        return [int(np.float32(index * (total / count))) for index in range(count)]

    def _fit_frames(self, count: int, height: int, width: int, least: int, most: int) -> tuple[int, int]:
        if self._video.cap_pixels_per_frame:
            budget = int(self._video.max_video_tokens * self._cell**2 * 0.9)
            most = max(min(most, budget * self._depth // count), int(least * 1.05))
        return _fit(height, width, self._cell, least, most)

    def _tell_time(self, video: Video, run: str, groups: int) -> tuple[str, dict[str, NDArray[Any]]]:
        shown_rate = len(video.indexes) / video.total * video.rate
        return run * groups, {"second_per_grid_ts": np.array([self._depth / shown_rate], np.float32)}


@processor("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
class Qwen3(_Qwen):
    """Its limits on pixels are for the whole video, and time is written out before each group of frames."""

    _VIDEO_DEFAULTS: ClassVar = {"min_pixels": 128 * 32**2, "max_pixels": 768 * 32**2, "max_video_tokens": 768}

    def __init__(self, checkpoint: Checkpoint, tokenizer: Any) -> None:
        super().__init__(checkpoint, tokenizer)
        # Each group has a start and an end of its own, which replace those of the chat template.
        self.marks.insert(0, Mark(self.own_mark(is_video=True), self._video_token_id, is_video=True))

    def _spread(self, total: int, count: int) -> list[int]:
        return [round(place) for place in np.linspace(0, total - 1, count).tolist()]

    def _fit_frames(self, count: int, height: int, width: int, least: int, most: int) -> tuple[int, int]:
        if self._video.cap_pixels_per_frame:
            most = count * max(min(self._video.max_video_tokens * self._cell**2, most // count), int(least * 1.05))
        if (scale := self._cell / min(height, width)) > 1:
            height, width = int(height * scale), int(width * scale)
        return _fit(height, width, self._cell, least, most, frames=math.ceil(count / self._depth) * self._depth)

    def _tell_time(self, video: Video, run: str, groups: int) -> tuple[str, dict[str, NDArray[Any]]]:
        text = ""
        for start in range(0, len(video.indexes), self._depth):
            times = [index / video.rate for index in video.indexes[start : start + self._depth]]
            text += f"<{(times[0] + times[-1]) / 2:.1f} seconds>{self._start}{run}{self._end}"
        return text, {}


def _fit(height: int, width: int, cell: int, least: int, most: int, frames: int = 1) -> tuple[int, int]:
    """The nearest size in whole cells, scaled if need be so that all the frames have `least` to `most` pixels."""
    if max(height, width) > _MAX_ASPECT_RATIO * min(height, width):
        raise UnfitError(f"it is {width} x {height}; one side may be at most {_MAX_ASPECT_RATIO} times the other")
    rows, columns = round(height / cell), round(width / cell)
    if frames * rows * columns * cell**2 > most:
        shrink = math.sqrt(frames * height * width / most)
        rows, columns = (max(1, math.floor(side / shrink / cell)) for side in (height, width))
    elif frames * rows * columns * cell**2 < least:
        grow = math.sqrt(least / (frames * height * width))
        rows, columns = (math.ceil(side * grow / cell) for side in (height, width))
    return rows * cell, columns * cell


def _read_video_settings(stated: dict[str, Any], defaults: dict[str, Any]) -> _VideoSettings:
    size = stated.get("size") or {}
    from_size = {"min_pixels": size.get("shortest_edge"), "max_pixels": size.get("longest_edge")}
    named = {each.name: stated.get(each.name) for each in fields(_VideoSettings)}
    values = dict(defaults)
    for source in (from_size, named):
        values |= {name: value for name, value in source.items() if value is not None}
    return _VideoSettings(**values)
