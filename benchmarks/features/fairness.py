"""A short request behind another key's batch."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice

from benchmarks.features.common import MODEL, PARAGRAPHS
from benchmarks.ratios import FEWEST_ROUNDS, Ratio
from tandem_client import Client
from tests.support import services

BATCH, NEWCOMERS = 150, 5
_PROMPTS = [f"{number}. {text[:160]}" for number, text in enumerate(islice(cycle(PARAGRAPHS), BATCH))]
_FIXED = {"eos_token_id": [], "use_cache": False}


def _round(heavy: Client, light: Client) -> tuple[float, list[float]]:
    """The seconds of the batch, and until each newcomer's first token."""

    def run_batch() -> float:
        start = time.perf_counter()
        list(heavy.generate_batch(_PROMPTS, max_new_tokens=16, **_FIXED))
        return time.perf_counter() - start

    waits = []
    with ThreadPoolExecutor(1) as pool:
        batch = pool.submit(run_batch)
        for _ in range(NEWCOMERS):
            time.sleep(0.7)
            sent = time.perf_counter()
            light.generate("The capital of France is", max_new_tokens=1, **_FIXED)
            waits.append(time.perf_counter() - sent)
    return batch.result(), waits


def measure() -> dict[str, float | str]:
    """The same requests under one key give the order of arrival to compare with."""
    with (
        services.serve(MODEL, device="cpu", cache_tokens=32768, api_key=["heavy", "light"]) as address,
        Client(address, api_key="heavy") as heavy,
        Client(address, api_key="light") as light,
    ):
        rounds = [(_round(heavy, heavy), _round(heavy, light)) for _ in range(FEWEST_ROUNDS)]
    same, other = zip(*rounds, strict=True)
    return {
        "The batch (s)": statistics.median(seconds for seconds, _ in other),
        "Longest wait for a first token, with the batch's own key (s)": max(max(waits) for _, waits in same),
        "The same, with another key (s)": max(max(waits) for _, waits in other),
        "Its speed when the other key passes it": Ratio.of(
            [each[0] for each in same], [each[0] for each in other]
        ).in_percent,
    }
