"""Whisper's tests of a decoded window: whether to try again at a higher temperature, or to drop it."""

import dataclasses
import math
import zlib
from statistics import fmean
from typing import NamedTuple

from engine_service.options.options import Options
from engine_service.output.stream import Output, RatedLogprobs
from tandem.errors import FieldError
from tandem.options.table import Transcription


class Quality(NamedTuple):
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float

    def is_poor(self, wanted: Transcription) -> bool:
        most = wanted.compression_ratio_threshold
        return self._is_unsure(wanted) or (most is not None and self.compression_ratio > most)

    def has_no_speech(self, wanted: Transcription) -> bool:
        most = wanted.no_speech_threshold
        return self._is_unsure(wanted) and most is not None and self.no_speech_prob > most

    def _is_unsure(self, wanted: Transcription) -> bool:
        return wanted.logprob_threshold is not None and self.avg_logprob < wanted.logprob_threshold


def has_thresholds(wanted: Transcription) -> bool:
    return wanted.compression_ratio_threshold is not None or wanted.logprob_threshold is not None


def measure(result: Output, vocab_size: int, no_speech_prob: float) -> Quality:
    """As in transformers, the end token counts, and what is compressed is the ids, not the text."""
    ratings = [each.rating for each in result.logprobs if isinstance(each, RatedLogprobs)]
    if len(ratings) < len(result.tokens):
        raise FieldError("config.custom_generate", "emits tokens without their logprobs, which the thresholds need")
    width = int(math.log2(vocab_size) / 8) + 1
    data = b"".join(token.to_bytes(width, "little") for token in result.tokens)
    return Quality(fmean(ratings or [0.0]), len(data) / len(zlib.compress(data)), no_speech_prob)


def at_temperature(options: Options, temperature: float) -> Options:
    """Sampling takes the place of beams."""
    if temperature > 0:
        return dataclasses.replace(options, do_sample=True, temperature=temperature, num_beams=1)
    return dataclasses.replace(options, do_sample=False, temperature=1.0)
