"""Reads audio as mono samples at the model's rate."""

import av
import numpy as np
from numpy.typing import NDArray

from preprocess_service.media.containers import (
    check_complete,
    check_seconds,
    declared_seconds,
    ogg_links,
    open_container,
)
from preprocess_service.media.playback import MAX_FORMAT_CHANGES, MAX_RATE, MIN_RATE, MonoTrack, play
from tandem.errors import FieldError
from tandem.settings.preprocess import PreprocessSettings
from tandem.tensors import decode_tensor
from tandem.v1 import inputs_pb2 as pb

_EXPECTED = "audio such as WAV, MP3, FLAC, Ogg, M4A or WebM"


class AudioReader:
    def __init__(self, settings: PreprocessSettings) -> None:
        self._max_seconds = settings.max_audio_seconds
        self._max_pixels = settings.max_pixels

    def read(self, media: pb.Media, field: str, rate: int) -> NDArray[np.float32]:
        if media.HasField("tensor"):
            return self._read_samples(media, field, rate)
        return self._read_file(media.data, f"{field}.data", rate)

    def _read_samples(self, media: pb.Media, field: str, rate: int) -> NDArray[np.float32]:
        if not MIN_RATE <= media.sample_rate <= MAX_RATE:
            got = media.sample_rate if media.HasField("sample_rate") else "none"
            raise FieldError(f"{field}.sample_rate", f"got {got}; raw samples need one from {MIN_RATE} to {MAX_RATE}")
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
        track = MonoTrack(rate, self._max_seconds, field)
        track.add(frame)
        return track.finish()

    def _read_file(self, data: bytes, field: str, rate: int) -> NDArray[np.float32]:
        track, links = MonoTrack(rate, self._max_seconds, field), ogg_links(data)
        if len(links) > MAX_FORMAT_CHANGES:
            raise FieldError(field, f"is a chain of {len(links)} streams; at most {MAX_FORMAT_CHANGES} are allowed")
        for link in links:
            self._add_file(link, field, track)
        return track.finish()

    def _add_file(self, data: bytes, field: str, track: MonoTrack) -> None:
        before = track.seconds
        with open_container(data, field, self._max_pixels, _EXPECTED) as container:
            stream, kind = next(iter(container.streams.audio), None), container.format.name
            if stream is None or stream.codec_context is None:
                raise FieldError(field, f"has no sound that can be decoded; must be {_EXPECTED}")
            declared = declared_seconds(container, stream) if _states_length(kind, data) else 0.0
            check_seconds(declared, self._max_seconds, field)
            ends_well = play(container, stream, track, field)
        # With no length to go by, half a packet is the only sign of a cut. An MP3 often ends with a tag.
        if not (ends_well or declared or kind == "mp3"):
            raise FieldError(field, f"is truncated: it ends abruptly after {track.seconds:.1f} seconds")
        check_complete(data, track.seconds, before + declared, field)


def _states_length(format_name: str, data: bytes) -> bool:
    """For bare streams of frames FFmpeg guesses the length from the first bit rate, and can be far out."""
    if format_name != "mp3":
        return format_name not in ("aac", "amr", "mpegts", "wav")
    start = 0
    if data.startswith(b"ID3"):
        start = 10 + sum((byte & 0x7F) << 7 * (3 - index) for index, byte in enumerate(data[6:10]))
    for tag, size_at in ((b"Xing", 12), (b"Info", 12), (b"VBRI", 10)):
        if (at := data.find(tag, start, start + 64)) >= 0:
            # FFmpeg sets the tag aside if a sixteenth more follows than it states, as when files are joined.
            size = int.from_bytes(data[at + size_at : at + size_at + 4])
            return len(data) - start <= size + size // 16
    return False
