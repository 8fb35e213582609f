"""How long a long prompt holds up the streams that are already running."""

import asyncio
import math
import random
import statistics
from itertools import pairwise
from typing import Any

from benchmarks import texts
from benchmarks.checks import WrongOutcomeError
from benchmarks.rounds import medians
from benchmarks.studies.streams import Timeline, timed_stream
from benchmarks.systems.tandem import CALL_TIMEOUT_SECONDS, start_server
from benchmarks.workloads import NEW_TOKENS, SMOLLM
from tandem_client import AsyncClient

LONG_PROMPT_TOKENS, SHORT_PROMPT_TOKENS, STREAMS = 1024, 32, 4
CHUNKS_BEFORE_THE_PROMPT = 8


def measure(rounds: int) -> dict[str, Any]:
    with start_server("serve", SMOLLM, "exact") as server, server.process.thawed():
        return asyncio.run(_measure(server.address, rounds))


async def _measure(address: str, rounds: int) -> dict[str, Any]:
    rng = random.Random("stall")
    async with AsyncClient(address, timeout=CALL_TIMEOUT_SECONDS) as client:
        step_tokens = int((await client.info()).runtime["step_tokens"])
        _warm_up, *samples = [await _interrupt(client, rng) for _ in range(rounds + 1)]
    return medians(samples) | {"step_tokens": step_tokens, "chunks": math.ceil(LONG_PROMPT_TOKENS / step_tokens)}


async def _interrupt(client: AsyncClient, rng: random.Random) -> dict[str, float]:
    long_prompt, under_way = texts.prompt(SMOLLM, LONG_PROMPT_TOKENS, rng), asyncio.Event()

    def watch(timeline: Timeline) -> None:
        if len(timeline.arrivals) >= CHUNKS_BEFORE_THE_PROMPT:
            under_way.set()

    prompts = [texts.prompt(SMOLLM, SHORT_PROMPT_TOKENS, rng) for _ in range(STREAMS)]
    running = asyncio.gather(*(timed_stream(client, prompt, NEW_TOKENS, watch) for prompt in prompts))
    running.add_done_callback(lambda _: under_way.set())
    await under_way.wait()
    intruder = await timed_stream(client, long_prompt, 1)
    streams, start, end = await running, intruder.sent, intruder.arrivals[0]
    if any(stream.arrivals[-1] < end for stream in streams):
        raise WrongOutcomeError("a stream ended before the long prompt was read")
    gaps = [(earlier, later) for stream in streams for earlier, later in pairwise(stream.arrivals)]
    return {
        "usual_gap": statistics.median(later - earlier for earlier, later in gaps if later < start or earlier > end),
        "longest_gap": max(later - earlier for earlier, later in gaps if later > start and earlier < end),
        "prefill": intruder.first_token,
        "tokens_meanwhile": min(sum(start < at <= end for at in stream.arrivals) for stream in streams),
    }
