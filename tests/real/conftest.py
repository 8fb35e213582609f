"""Real checkpoints, through both services. They are downloaded on first use."""

import os
import shutil
import subprocess

import av
import numpy as np
import pytest

from tandem_client import Client
from tests.support import services


@pytest.fixture(scope="module")
def client(model):
    """Each module has a fixture `model`."""
    with services.serve(model, device="cpu", cache_tokens=8192) as address, Client(address) as connected:
        yield connected


@pytest.fixture(scope="module")
def speak(tmp_path_factory):
    if not shutil.which("espeak-ng") and not os.environ.get("CI"):
        pytest.skip("needs espeak-ng")

    def samples(text, voice="en-us"):
        path = tmp_path_factory.mktemp("speech") / "speech.wav"
        subprocess.run(["espeak-ng", "-v", voice, "-s", "140", "-w", path, text], check=True)
        resampler = av.AudioResampler("flt", "mono", 16000)
        with av.open(str(path)) as file:
            return np.concatenate(
                [out.to_ndarray()[0] for frame in file.decode(audio=0) for out in resampler.resample(frame)]
            )

    return samples
