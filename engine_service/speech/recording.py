"""A recording's spectrogram: its windows, which of them are silent, and where it is best cut."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from engine_service.cache.prompt import Prompt, Span
from engine_service.speech.timestamps import FRAMES_A_ROW, SECONDS_A_FRAME

# In the features' scale, where 1 is 40 dB. A tone 64 dB below full scale reaches this.
_AUDIBLE = 0.0
# They hold only mains hum, and a constant offset of the samples.
_LOWEST_BANDS = 2
# Fewer are a click.
_FRAMES_OF_A_SOUND = 5
_FRAMES_OF_A_PAUSE = 30
# Pauses within 2 dB of the quietest are as good.
_AS_QUIET = 0.05


class Recording:
    def __init__(self, source: Prompt, window_frames: int, seconds: float | None = None) -> None:
        """`seconds` is its length without padding."""
        self._source, self._size = source, window_frames
        self._features = source.spans[0].data
        self.is_encoded = source.is_encoded
        self.frames: int = window_frames if source.is_encoded else self._features.shape[1]
        self.is_long = self.frames > window_frames
        self.heard_frames = self.frames
        if seconds is not None:
            self.heard_frames = math.ceil(round(min(seconds / SECONDS_A_FRAME, self.frames), 6))

    def window(self, frames: range, *, pads_with_silence: bool = False) -> Prompt:
        """What the encoder reads. transformers pads with zeros, which are a faint noise."""
        if self.is_encoded:
            return dataclasses.replace(self._source)
        features = self._features[:, frames.start : frames.stop]
        filler = features.min() if pads_with_silence and features.size else 0
        features = np.pad(features, ((0, 0), (0, self._size - features.shape[1])), constant_values=filler)
        rows = self._size // FRAMES_A_ROW
        return dataclasses.replace(self._source, tokens=[0] * rows, spans=[Span(0, rows, features, is_media=True)])

    def is_silent(self, frames: range) -> bool:
        peaks = self._features[_LOWEST_BANDS:, frames.start : frames.stop].max(axis=0)
        return int(np.count_nonzero(peaks > _AUDIBLE)) < _FRAMES_OF_A_SOUND

    def pieces(self) -> Iterator[range]:
        """Each fits a window, and ends in the last of the quietest pauses of that window's second half."""
        start = 0
        while self.frames - start > self._size:
            middle = start + self._size // 2
            loudness = self._features[_LOWEST_BANDS:, middle : start + self._size].max(axis=0)
            pauses = sliding_window_view(loudness, min(_FRAMES_OF_A_PAUSE, len(loudness)))
            levels = pauses.mean(axis=1, dtype=np.float64)
            end = middle + int(np.flatnonzero(levels <= levels.min() + _AS_QUIET)[-1]) + pauses.shape[1] // 2
            end -= end % FRAMES_A_ROW
            yield range(start, end)
            start = end
        yield range(start, self.frames)
