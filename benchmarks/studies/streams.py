"""Streams one request, noting when its pieces arrive."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from benchmarks.checks import check
from benchmarks.jobs import Job, Outcome
from tandem_client import AsyncClient


@dataclass
class Timeline:
    sent: float
    # One entry for each chunk that held tokens.
    arrivals: list[float]

    @property
    def first_token(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.arrivals)]


async def timed_stream(
    client: AsyncClient,
    prompt: list[int],
    new_tokens: int,
    on_chunk: Callable[[Timeline], None] = lambda _: None,
    **options: Any,
) -> Timeline:
    timeline = Timeline(time.perf_counter(), [])
    stream = client.stream(prompt, max_new_tokens=new_tokens, eos_token_id=[], **options)
    async for chunk in stream:
        if chunk.token_ids:
            timeline.arrivals.append(time.perf_counter())
            on_chunk(timeline)
    result = await stream.result()
    check(Job(new_tokens, prompts=[prompt]), Outcome(0.0, [result.token_ids], cached_tokens=result.usage.cached_tokens))
    return timeline
