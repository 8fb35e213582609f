"""What the feature measurements share."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from benchmarks import rounds
from benchmarks.texts import PROSE
from tandem_client import Client
from tests.support import services

MODEL, LARGER_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
PARAGRAPHS = PROSE.strip().split("\n\n")
ROUNDS = 5


@contextmanager
def served(model: str = MODEL, **settings: Any) -> Iterator[Client]:
    with services.serve(model, device="cpu", **{"cache_tokens": 8192} | settings) as address, Client(address) as client:
        yield client


def token_ids(client: Client, text: str) -> list[int]:
    return list(client.preprocess(text).decoder_only.prompt_token_ids)


def alternate(*runs: Callable[[], object]) -> list[list[float]]:
    """The seconds of each, in every round."""
    seconds: list[list[float]] = [[] for _ in runs]
    for _, (times, run) in rounds.alternate(list(zip(seconds, runs, strict=True)), ROUNDS):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return seconds
