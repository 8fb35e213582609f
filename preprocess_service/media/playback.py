"""Decodes a stream of audio as a player would: past damage, across changes of format, and with its gaps in place."""

from collections.abc import Iterator
from contextlib import suppress

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from preprocess_service.media.containers import check_seconds
from tandem.errors import FieldError

MIN_RATE, MAX_RATE = 1000, 384_000
_MAX_CHANNELS = 8
# Each takes a new resampler.
MAX_FORMAT_CHANGES = 1000
# The other formats' timestamps are FFmpeg's own count, which goes wrong when the rate changes.
_TIMED_FORMATS = {"matroska", "mov", "ogg", "mpegts", "flac"}
# The next three are the limits of FFmpeg's own command. Timestamps jitter by less than the first.
_LEAST_GAP_SECONDS = 0.1
# In a broadcast stream, a longer jump is a new clock.
_LONGEST_BROADCAST_GAP_SECONDS = 10
_MOST_DAMAGED_SHARE = 2 / 3
# Each search for the next packet of a broadcast stream passes over 64 KiB.
_MOST_SEARCHES = 1000


class MonoTrack:
    """Collects frames of any format as one channel at one rate."""

    def __init__(self, rate: int, max_seconds: int, field: str) -> None:
        self.seconds = 0.0
        self._rate, self._max_seconds, self._field = rate, max_seconds, field
        # It grows in place, where joining pieces would hold an hour of sound twice.
        self._samples = bytearray()
        self._resampler: av.AudioResampler | None = None
        self._format: tuple[str, str, int] | None = None
        self._changes = 0

    def add(self, frame: av.AudioFrame) -> None:
        if (own := (frame.format.name, frame.layout.name, frame.sample_rate)) != self._format:
            self._begin(frame)
            self._format = own
        self._lengthen(frame.samples / frame.sample_rate)
        self._resample(frame)

    def add_silence(self, seconds: float) -> None:
        self._lengthen(seconds)
        self._samples += np.zeros(round(seconds * self._rate), np.float32).data

    def finish(self) -> NDArray[np.float32]:
        self._resample(None)
        if self._resampler is None or not self._samples:
            raise FieldError(self._field, "holds no sound; needs at least 1 sample")
        samples = np.frombuffer(self._samples, np.float32)
        if not np.isfinite(samples).all():
            raise FieldError(self._field, "holds NaN or infinity; every sample must be finite")
        return samples

    def _begin(self, frame: av.AudioFrame) -> None:
        field = self._field
        if not MIN_RATE <= frame.sample_rate <= MAX_RATE:
            raise FieldError(field, f"got a rate of {frame.sample_rate} Hz; must be {MIN_RATE} to {MAX_RATE}")
        if frame.layout.nb_channels > _MAX_CHANNELS:
            raise FieldError(field, f"got {frame.layout.nb_channels} channels; at most {_MAX_CHANNELS} are allowed")
        if self._changes > MAX_FORMAT_CHANGES:
            raise FieldError(field, f"changes its rate or channels more than {MAX_FORMAT_CHANGES} times")
        self._resample(None)
        self._resampler = av.AudioResampler(format="fltp", rate=self._rate)
        self._changes += 1

    def _lengthen(self, seconds: float) -> None:
        self.seconds += seconds
        # A header can understate the length.
        check_seconds(self.seconds, self._max_seconds, self._field)

    def _resample(self, frame: av.AudioFrame | None) -> None:
        for resampled in self._resampler.resample(frame) if self._resampler else ():
            # FFmpeg's own downmix of floats is louder than either channel, so channels are averaged here.
            self._samples += resampled.to_ndarray().mean(axis=0, dtype=np.float32).data


def play(container: InputContainer, stream: av.AudioStream, track: MonoTrack, field: str) -> bool:
    """Adds the stream to the track. Returns whether its last packet could be decoded."""
    kind = container.format.name.partition(",")[0]
    longest_gap = _LONGEST_BROADCAST_GAP_SECONDS if kind == "mpegts" else np.inf
    # The file's time at the start of the track. A video's sound may begin after its pictures.
    origin = (container.start_time or 0) / av.time_base - track.seconds
    packets = damaged = 0
    ends_well = True
    for packet, frames in _decoded(container, stream):
        if packet.size:
            packets, ends_well = packets + 1, frames is not None
        if frames is None:
            damaged += 1
            track.add_silence(max(float((packet.duration or 0) * (packet.time_base or 0)), 0))
        for frame in frames or ():
            if kind in _TIMED_FORMATS and frame.time is not None:
                gap = frame.time - origin - track.seconds
                if _LEAST_GAP_SECONDS < gap <= longest_gap:
                    track.add_silence(gap)
                elif abs(gap) > _LEAST_GAP_SECONDS:
                    origin += gap
            track.add(frame)
    if damaged > packets * _MOST_DAMAGED_SHARE:
        raise FieldError(field, f"is truncated or damaged: {damaged} of its {packets} packets cannot be decoded")
    return ends_well


def _decoded(
    container: InputContainer, stream: av.AudioStream
) -> Iterator[tuple["av.Packet[av.AudioStream]", list[av.AudioFrame] | None]]:
    for packet in _packets(container, stream):
        try:
            yield packet, stream.decode(packet)
        except av.FFmpegError:
            yield packet, None


def _packets(container: InputContainer, stream: av.AudioStream) -> Iterator["av.Packet[av.AudioStream]"]:
    for _ in range(_MOST_SEARCHES):
        # FFmpeg says "try again" when a search finds no packet.
        with suppress(BlockingIOError):
            yield from container.demux(stream)
            return
    yield from container.demux(stream)
