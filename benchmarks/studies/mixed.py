"""Five decoding modes in one batch: the token rate beside the same requests sorted by mode, and latency under load."""

import asyncio
import random
import time
from typing import Any

import numpy as np

from benchmarks import texts
from benchmarks.rounds import alternate
from benchmarks.studies.streams import Timeline, timed_stream
from benchmarks.systems.tandem import CALL_TIMEOUT_SECONDS, start_server
from benchmarks.workloads import NEW_TOKENS, SMOLLM
from tandem_client import AsyncClient

MODES: dict[str, dict[str, Any]] = {
    "greedy": {},
    "sample": {"do_sample": True, "temperature": 0.8, "top_p": 0.95, "seed": 0},
    "beam": {"num_beams": 4},
    "guidance": {"guidance_scale": 1.5},
    "lookup": {"prompt_lookup_num_tokens": 5},
}
# Evenly spaced in the logarithm, and as many as there are modes.
LENGTHS = (32, 76, 181, 431, 1024)
NEGATIVE_TOKENS = 32
# Arrivals as a share of the measured capacity. Near 1, latency would show only the queue.
LOAD = 0.6

# A mode, and the length of a prompt.
Request = tuple[str, int]


def measure(rounds: int) -> dict[str, Any]:
    with start_server("serve", SMOLLM, "exact") as server, server.process.thawed():
        return asyncio.run(_measure(server.address, rounds))


def mixed_wave(number: int) -> list[Request]:
    """Five waves in a row hold each mode at each length once."""
    return [(mode, LENGTHS[(index + number) % len(LENGTHS)]) for index, mode in enumerate(MODES)]


def sorted_wave(number: int) -> list[Request]:
    return [(list(MODES)[number], length) for length in LENGTHS]


async def _measure(address: str, rounds: int) -> dict[str, Any]:
    rng = random.Random("mixed")
    async with AsyncClient(address, timeout=CALL_TIMEOUT_SECONDS) as client:
        await _send(client, [(mode, LENGTHS[0]) for mode in MODES], rng)
        # Both sides send five requests at a time, or the mix would win by its larger batches alone.
        seconds = {mixed_wave: 0.0, sorted_wave: 0.0}
        for number, wave in alternate(list(seconds), len(MODES)):
            seconds[wave] += (await _send(client, wave(number), rng))[0]
        count = len(MODES) * len(LENGTHS)
        arrival_rate = LOAD * count / seconds[mixed_wave]
        requests = [request for number in range(rounds) for request in mixed_wave(number)]
        rng.shuffle(requests)
        poisson_seconds, timelines = await _send(client, requests, rng, arrival_rate)
    without_beams = [timeline for timeline, (mode, _) in zip(timelines, requests, strict=True) if mode != "beam"]
    return {
        "together": count * NEW_TOKENS / seconds[mixed_wave],
        "apart": count * NEW_TOKENS / seconds[sorted_wave],
        "requests": len(requests),
        "arrival_rate": arrival_rate,
        "poisson": len(requests) * NEW_TOKENS / poisson_seconds,
        "latency": {"All": _percentiles(timelines), "All but beams": _percentiles(without_beams)},
    }


async def _send(
    client: AsyncClient, requests: list[Request], rng: random.Random, arrival_rate: float | None = None
) -> tuple[float, list[Timeline]]:
    """At once, or as Poisson arrivals."""

    async def send_after(delay: float, prompt: list[int], options: dict[str, Any]) -> Timeline:
        await asyncio.sleep(delay)
        return await timed_stream(client, prompt, NEW_TOKENS, **options)

    calls, delay = [], 0.0
    for mode, length in requests:
        negative = {"negative_prompt": texts.prompt(SMOLLM, NEGATIVE_TOKENS, rng)} if mode == "guidance" else {}
        calls.append(send_after(delay, texts.prompt(SMOLLM, length, rng), MODES[mode] | negative))
        delay += rng.expovariate(arrival_rate) if arrival_rate else 0.0
    start = time.perf_counter()
    timelines = await asyncio.gather(*calls)
    return time.perf_counter() - start, timelines


def _percentiles(timelines: list[Timeline]) -> list[float]:
    """p50 and p99 of the first token's time, then of the gaps."""
    firsts, gaps = [each.first_token for each in timelines], [gap for each in timelines for gap in each.gaps]
    return [float(value) for samples in (firsts, gaps) for value in np.percentile(samples, [50, 99])]
