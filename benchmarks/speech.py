"""Clips of speech, made by espeak-ng."""

import io
import random
import subprocess
from pathlib import Path

import av
import numpy as np

from benchmarks.texts import sentence

SAMPLE_RATE = 16_000
CLIP_SECONDS = 20


def write_clip(path: Path, rng: random.Random, seconds: int = CLIP_SECONDS) -> str:
    """Saves as many whole sentences as fit, then silence, and returns what is said."""
    clip, filled, said = np.zeros(seconds * SAMPLE_RATE, np.float32), 0, []
    while True:
        text = sentence(rng)
        samples = _speak(text)
        if filled + len(samples) > len(clip):
            np.save(path, clip)
            return " ".join(said)
        clip[filled : filled + len(samples)] = samples
        filled += len(samples)
        said.append(text)


def _speak(text: str) -> np.ndarray:
    wave = subprocess.run(["espeak-ng", "-v", "en-us", "--stdout", text], capture_output=True, check=True).stdout
    resampler = av.AudioResampler("flt", "mono", SAMPLE_RATE)
    with av.open(io.BytesIO(wave), "r") as container:
        frames = [part for frame in [*container.decode(audio=0), None] for part in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])
