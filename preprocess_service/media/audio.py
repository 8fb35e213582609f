"""Reads audio as mono samples at the model's rate."""

from collections.abc import Iterable, Iterator
from itertools import chain

import av
import numpy as np
from numpy.typing import NDArray

from preprocess_service.media.containers import check_complete, check_seconds, declared_seconds, open_container
from tandem.errors import FieldError
from tandem.settings.preprocess import PreprocessSettings
from tandem.tensors import decode_tensor
from tandem.v1 import inputs_pb2 as pb

_EXPECTED = "audio such as WAV, MP3, FLAC, Ogg, M4A or WebM"
_MIN_RATE, _MAX_RATE = 1000, 384_000
_MAX_CHANNELS = 8


class AudioReader:
    def __init__(self, settings: PreprocessSettings) -> None:
        self._max_seconds = settings.max_audio_seconds
        self._max_pixels = settings.max_pixels

    def read(self, media: pb.Media, field: str, rate: int) -> NDArray[np.float32]:
        if media.HasField("tensor"):
            return self._read_samples(media, field, rate)
        return self._read_file(media.data, f"{field}.data", rate)

    def _read_samples(self, media: pb.Media, field: str, rate: int) -> NDArray[np.float32]:
        if not _MIN_RATE <= media.sample_rate <= _MAX_RATE:
            got = media.sample_rate if media.HasField("sample_rate") else "none"
            raise FieldError(f"{field}.sample_rate", f"got {got}; raw samples need one from {_MIN_RATE} to {_MAX_RATE}")
        field = f"{field}.tensor"
        samples = decode_tensor(media.tensor, field)
        if samples.ndim != 1:
            raise FieldError(f"{field}.shape", f"got {list(samples.shape)}; must be [count], in one channel")
        if samples.dtype.kind != "f":
            raise FieldError(f"{field}.dtype", f"got {pb.DataType.Name(media.tensor.dtype)}; must be floats, -1 to 1")
        check_seconds(len(samples) / media.sample_rate, self._max_seconds, field)
        samples = samples.astype(np.float32)
        if media.sample_rate == rate:
            return samples
        frame = av.AudioFrame.from_ndarray(samples[None], format="fltp", layout="mono")
        frame.sample_rate = media.sample_rate
        return self._to_mono([frame], rate, field)

    def _read_file(self, data: bytes, field: str, rate: int) -> NDArray[np.float32]:
        with open_container(data, field, self._max_pixels, _EXPECTED) as container:
            stream = next(iter(container.streams.audio), None)
            if stream is None or stream.codec_context is None:
                raise FieldError(field, f"has no sound that can be decoded; must be {_EXPECTED}")
            declared = declared_seconds(container, stream) if _states_length(container.format.name, data) else 0.0
            check_seconds(declared, self._max_seconds, field)
            samples = self._to_mono(_checked(container.decode(stream), field), rate, field)
        check_complete(data, len(samples) / rate, declared, field)
        return samples

    def _to_mono(self, frames: Iterable[av.AudioFrame], rate: int, field: str) -> NDArray[np.float32]:
        # FFmpeg's own downmix of floats is louder than either channel, so channels are averaged here.
        resampler = av.AudioResampler(format="fltp", rate=rate)
        pieces, count = [], 0
        for frame in chain(frames, [None]):
            for resampled in resampler.resample(frame):
                pieces.append(resampled.to_ndarray().mean(axis=0, dtype=np.float32))
                count += resampled.samples
            # A header can understate the length.
            check_seconds(count / rate, self._max_seconds, field)
        if count == 0:
            raise FieldError(field, "holds no sound; needs at least 1 sample")
        samples: NDArray[np.float32] = np.concatenate(pieces)
        if not np.isfinite(samples).all():
            raise FieldError(field, "holds NaN or infinity; every sample must be finite")
        return samples


def _checked(frames: Iterable[av.AudioFrame], field: str) -> Iterator[av.AudioFrame]:
    for frame in frames:
        if not _MIN_RATE <= frame.sample_rate <= _MAX_RATE:
            raise FieldError(field, f"got a rate of {frame.sample_rate} Hz; must be {_MIN_RATE} to {_MAX_RATE}")
        if frame.layout.nb_channels > _MAX_CHANNELS:
            raise FieldError(field, f"got {frame.layout.nb_channels} channels; at most {_MAX_CHANNELS} are allowed")
        yield frame


def _states_length(format_name: str, data: bytes) -> bool:
    """For bare streams of frames FFmpeg guesses the length from the first bit rate, and can be far out."""
    if format_name != "mp3":
        return format_name not in ("aac", "amr", "mpegts", "wav")
    start = 0
    if data.startswith(b"ID3"):
        start = 10 + sum((byte & 0x7F) << 7 * (3 - index) for index, byte in enumerate(data[6:10]))
    return any(tag in data[start : start + 64] for tag in (b"Xing", b"Info", b"VBRI"))
