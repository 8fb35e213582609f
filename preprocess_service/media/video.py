"""Reads a video as a few frames, spread over its length."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer
from PIL import Image

from preprocess_service.media.containers import (
    check_complete,
    check_seconds,
    declared_seconds,
    decoder_options,
    open_container,
)
from preprocess_service.media.images import check_pixels, read_pixels
from tandem.errors import FieldError
from tandem.settings.preprocess import PreprocessSettings
from tandem.v1 import inputs_pb2 as pb

_EXPECTED = "an image such as JPEG, PNG, GIF, WebP or TIFF, or a video such as MP4, WebM or AVI"
# Tiny frames cost little to decode but as much as any to walk through.
_MAX_FRAMES_PER_SECOND = 240


class Sampling(NamedTuple):
    """Which of a video's frames a model is shown."""

    fps: float
    # The most frames.
    limit: int | None
    # Gives their indexes in order, from the count of all frames, the seconds, `fps` and the limit.
    pick: Callable[[int, float, float, int], list[int]]


@dataclass(frozen=True)
class Video:
    seconds: float
    # How many frames it has, and which of them are shown.
    total: int
    indexes: list[int]
    # Each of those with its time. They are decoded as they are asked for, so only one is ever held at full size.
    frames: Iterator[tuple[float, Image.Image]]

    @property
    def rate(self) -> float:
        return frame_rate(self.total, self.seconds)


def frame_rate(total: int, seconds: float) -> float:
    # Seven frames in 0.28 seconds are 25 a second, and not just under that.
    return float(f"{total / seconds:.12g}")


class VideoReader:
    def __init__(self, settings: PreprocessSettings) -> None:
        self._settings = settings

    @contextmanager
    def read(self, media: pb.Media, field: str, sampling: Sampling) -> Iterator[Video]:
        most = self._settings.max_video_frames
        fps, limit = sampling.fps, min(sampling.limit or most, most)
        if media.HasField("tensor"):
            yield self._read_frames(media.tensor, f"{field}.tensor", fps, limit)
            return
        data, field = media.data, f"{field}.data"
        total, seconds = self._measure(data, field)
        with open_container(data, field, self._settings.max_pixels, _EXPECTED) as container:
            chosen = sampling.pick(total, seconds, fps, limit)
            yield Video(seconds, total, chosen, self._decode(container, chosen, total / seconds, field))

    def _read_frames(self, tensor: pb.Tensor, field: str, fps: float, limit: int) -> Video:
        """The caller has sampled these already, `fps` to a second."""
        frames = read_pixels(tensor, field, self._settings.max_pixels, frames=True)
        most = self._settings.max_video_frames
        if len(frames) > most:
            raise FieldError(f"{field}.shape", f"got {len(frames)} frames; at most {most} are allowed")
        chosen = np.linspace(0, len(frames) - 1, min(limit, len(frames)), dtype=int).tolist()
        timed = ((index / fps, Image.fromarray(frames[index])) for index in chosen)
        return Video(len(frames) / fps, len(frames), chosen, timed)

    def _measure(self, data: bytes, field: str) -> tuple[int, float]:
        """Counts frames and seconds from the packets, and applies every limit, before any decoding."""
        settings = self._settings
        with open_container(data, field, settings.max_pixels, _EXPECTED) as container:
            stream = _picture_stream(container, field)
            width, height = stream.codec_context.width, stream.codec_context.height
            if width * height == 0:
                raise FieldError(field, f"is damaged, or has frames of more than {settings.max_pixels} pixels")
            check_pixels(width, height, settings.max_pixels, field)
            declared = declared_seconds(container, stream)
            check_seconds(declared, settings.max_video_seconds, field)
            most = min(
                settings.max_video_pixels // (width * height), settings.max_video_seconds * _MAX_FRAMES_PER_SECOND
            )
            total, starts, ends = 0, [], []
            for packet in container.demux(stream):
                if packet.size == 0 or packet.is_discard:
                    continue
                if packet.is_corrupt:
                    raise FieldError(field, f"is truncated or damaged at frame {total}")
                total += 1
                if total > most:
                    raise FieldError(field, f"got over {most} frames; at most {most} of {width} x {height} are allowed")
                if packet.pts is not None:
                    starts.append(packet.pts)
                    ends.append(packet.pts + (packet.duration or 0))
            if total == 0:
                raise FieldError(field, "is truncated or empty: it holds no frame")
            span = float((max(ends) - min(starts)) * (stream.time_base or 0)) if len(starts) == total else 0.0
            seconds = span or total / float(stream.average_rate or 25)
            check_seconds(seconds, settings.max_video_seconds, field)
            # The last frame may be shown for longer than its packet says.
            check_complete(data, seconds + 2 * seconds / total, declared, field)
        return total, seconds

    def _decode(
        self, container: InputContainer, chosen: list[int], rate: float, field: str
    ) -> Iterator[tuple[float, Image.Image]]:
        stream = _picture_stream(container, field)
        stream.codec_context.options = decoder_options(self._settings.max_pixels)
        wanted, pixels, start = set(chosen), 0, None
        for index, frame in enumerate(container.decode(stream)):
            # A stream can change its size after the header that was checked.
            check_pixels(frame.width, frame.height, self._settings.max_pixels, field)
            pixels += frame.width * frame.height
            if pixels > self._settings.max_video_pixels:
                raise FieldError(field, f"has more than the {self._settings.max_video_pixels} pixels allowed in all")
            time = index / rate if frame.pts is None else frame.time
            start = time if start is None else start
            if index in wanted:
                yield max(0.0, time - start), _as_shown(frame)
            if index == chosen[-1]:
                return
        raise FieldError(field, f"is truncated or damaged: frame {chosen[-1]} cannot be decoded")


def _picture_stream(container: InputContainer, field: str) -> av.VideoStream:
    for stream in container.streams.video:
        # A song's cover is a video stream too.
        if stream.codec_context is not None and not stream.disposition & av.stream.Disposition.attached_pic:
            return stream
    raise FieldError(field, f"has no pictures, or is truncated; must be {_EXPECTED}")


def _as_shown(frame: av.VideoFrame) -> Image.Image:
    if any(component.is_alpha for component in frame.format.components):
        layer = Image.fromarray(frame.to_ndarray(format="rgba"))
        image = Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer).convert("RGB")
    else:
        image = Image.fromarray(frame.to_ndarray(format="rgb24"))
    # Phones record sideways, and note the angle.
    return image.rotate(frame.rotation, expand=True) if frame.rotation else image
