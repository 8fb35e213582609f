"""Whisper: audio as a log-mel spectrogram."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from preprocess_service.media.checkpoint_settings import build_processor
from preprocess_service.media.items import MediaItem
from preprocess_service.media.options import MediaOptions
from tandem.checkpoint import Checkpoint
from tandem.v1 import inputs_pb2 as pb

_FRAMES_AT_ONCE = 512


class SpeechProcessor:
    """Gives the values of transformers' feature extractor.

    Without torch, that one loops over frames in Python, which stalls every stream, and needs gigabytes for an hour.
    """

    MODEL_TYPES = ("whisper",)

    def __init__(self, checkpoint: Checkpoint) -> None:
        from transformers.models.whisper.feature_extraction_whisper import WhisperFeatureExtractor

        self._extractor = build_processor(WhisperFeatureExtractor, checkpoint, "feature_extractor")
        self.sample_rate = int(self._extractor.sampling_rate)
        self._window = np.hanning(self._extractor.n_fft + 1)[:-1]

    def process(self, samples: NDArray[np.float32], options: MediaOptions) -> MediaItem:
        """It may write to `samples`, since a copy of an hour takes 230 MB."""
        if options.do_normalize:
            samples -= samples.mean(dtype=np.float64)
            samples /= np.sqrt(np.einsum("i,i", samples, samples, dtype=np.float64) / len(samples) + 1e-7)
        seconds = len(samples) / self.sample_rate
        # A clip is padded to one window. Longer audio stays as it is, for the engine to walk through.
        if len(samples) < self._extractor.n_samples:
            samples = np.pad(samples, (0, self._extractor.n_samples - len(samples)))
        return MediaItem(pb.MODALITY_AUDIO, {"input_features": self._log_mel(samples)}, seconds=seconds)

    def _log_mel(self, samples: NDArray[np.float32]) -> NDArray[np.float32]:
        filters, count = self._extractor.mel_filters, len(samples) // self._extractor.hop_length
        mel = np.empty((filters.shape[1], count), np.float32)
        for start in range(0, count, _FRAMES_AT_ONCE):
            spectrum = np.fft.rfft(self._frames(samples, start, min(start + _FRAMES_AT_ONCE, count)) * self._window)
            power = (spectrum.real**2 + spectrum.imag**2) @ filters
            mel[:, start : start + _FRAMES_AT_ONCE] = np.log10(np.maximum(power, 1e-10)).T
        np.maximum(mel, mel.max() - 8, out=mel)
        mel += 4
        mel /= 4
        return mel

    def _frames(self, samples: NDArray[np.float32], start: int, stop: int) -> NDArray[np.float32]:
        """Each is centred on its hop, and sees the sound mirrored past either end."""
        width, hop, last = len(self._window), self._extractor.hop_length, len(samples) - 1
        places = np.abs(np.arange(start * hop, (stop - 1) * hop + width) - width // 2)
        return sliding_window_view(samples[np.minimum(places, 2 * last - places)], width)[::hop]
