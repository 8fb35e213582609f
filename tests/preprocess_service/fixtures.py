"""Services that the tests of the preprocessor, the client and the commands share.

Each folder's conftest imports these, which makes a fixture of its own of each; `_shared` keeps the processes single.
"""

import functools
from contextlib import ExitStack

import pytest

from tests.preprocess_service import helpers
from tests.preprocess_service.scripted_engine import scripted_front
from tests.support import services

__all__ = ["engine", "front", "pair", "shared", "speech", "t5", "text_model", "vision"]


@functools.cache
def _shared(config):
    stack, started = ExitStack(), {}
    config.add_cleanup(stack.close)

    def get(name, start):
        if name not in started:
            started[name] = stack.enter_context(start())
        return started[name]

    return get


@pytest.fixture(scope="session")
def shared(pytestconfig):
    return _shared(pytestconfig)


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    return helpers.save_text_model(tmp_path_factory.mktemp("text-model"))


def _scripted(shared, name, model, **settings):
    service = shared(name, lambda: scripted_front(model, **settings))
    service.engine.reset()
    return service


@pytest.fixture
def front(shared, text_model):
    """A preprocessor for a tiny text model, on a scripted engine."""
    return _scripted(shared, "text", text_model, max_batch_size=64, max_prompt_length=6_000_000)


@pytest.fixture
def engine(front):
    return front.engine


@pytest.fixture
def vision(shared):
    limits = {"max_media_items": 6, "max_pixels": 4_000_000, "max_video_seconds": 20, "max_video_frames": 8}
    return _scripted(shared, "vision", helpers.SMOLVLM, media_cache_megabytes=4, max_video_pixels=10**7, **limits)


@pytest.fixture
def speech(shared):
    return _scripted(shared, "speech", helpers.WHISPER, max_audio_seconds=80)


@pytest.fixture
def t5(shared):
    return _scripted(shared, "t5", helpers.T5)


@pytest.fixture
def pair(shared, tiny):
    """`tandem serve` on a tiny model, with the real engine."""
    return shared("pair", lambda: services.serve(tiny("llama"), eager=True, threads=1, cache_tokens=4096))
