"""The services and prompts that a release is recorded with, and that today's Tandem is then given."""

import re
import shutil
from contextlib import contextmanager

import numpy as np

from tandem_client import Audio, Chat, EmbedsPrompt, EncoderDecoderPrompt, TextPrompt, TokensPrompt
from tests.support import services

_PICTURE = np.full((8, 8, 3), (200, 30, 30), np.uint8)
_TONE = np.sin(np.arange(1600, dtype=np.float32) / 5)
_ASKED = [{"type": "image", "image": _PICTURE}, {"type": "text", "text": "What colour is this?"}]

TINY = ("llama", "t5")
# By model, then by the name that the ProcessorInputs are stored under: the arguments of a call.
PROMPTS = {
    "llama": {
        "text": {"prompt": TextPrompt("the quick fox"), "cache_salt": "ours"},
        "chat": {"prompt": Chat([{"role": "user", "content": "the lazy dog"}])},
        "tokens": {"prompt": TokensPrompt([40, 41, 42], position_ids=[0, 5, 9])},
        "embeds": {"prompt": EmbedsPrompt(np.linspace(-1, 1, 2 * 72, dtype=np.float32).reshape(2, 72))},
    },
    "t5": {"encoder-decoder": {"prompt": EncoderDecoderPrompt("the green hills", [40, 41])}},
    "HuggingFaceTB/SmolVLM-256M-Instruct": {
        "image": {
            "prompt": Chat([{"role": "user", "content": _ASKED}]),
            "mm_processor_kwargs": {"do_image_splitting": False},
        }
    },
    "openai/whisper-tiny": {"audio": {"audio": Audio(_TONE, 16000)}},
}


def with_tokenizer(checkpoint, tokenizer_file, folder):
    """A fingerprint depends on the tokenizer, so the one that the release saw is kept with its record."""
    shutil.copytree(checkpoint, folder, dirs_exist_ok=True)
    shutil.copy(tokenizer_file, folder / "tokenizer.json")
    return folder


@contextmanager
def serve(model):
    settings = {"device": "cpu", "eager": True, "cache_tokens": 4096, "http_port": 0, "metrics_port": 0}
    with services.serve(model, **settings) as server:
        server.model = str(model)
        server.url = re.search(r"http://\S+/v1", server.log())[0]
        # The engine announces its own page first, and the preprocessor's includes it.
        server.metrics_url = re.findall(r"http://\S+/metrics", server.log())[-1]
        yield server
