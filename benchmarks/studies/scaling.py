"""Time and memory as the context and the number of requests grow, beside the growth of the arithmetic."""

import math
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

from benchmarks import texts
from benchmarks.checks import check
from benchmarks.jobs import Job
from benchmarks.memory import resident_bytes, settled_resident_bytes
from benchmarks.rounds import alternate, medians, progress
from benchmarks.studies.arithmetic import Shape
from benchmarks.systems.tandem import start_tandem
from benchmarks.workloads import NEW_TOKENS, PROMPT_TOKENS, SMOLLM

# Requests, and the tokens in each one's prompt.
SERIES = {"context": [(1, 128), (1, 1280), (1, 8000)], "requests": [(16, 128), (160, 128)]}
# Holds the largest case whole.
CACHE_TOKENS = 32768
# The large cases run for most of a minute, which evens out noise as rounds would.
ROUNDS_A_RUN = 5
SAMPLING_SECONDS = 0.1


def measure(rounds: int) -> dict[str, Any]:
    samples: dict[tuple[int, int], list[dict[str, float]]] = {case: [] for cases in SERIES.values() for case in cases}
    for _, case in alternate(list(samples), math.ceil(rounds / ROUNDS_A_RUN)):
        samples[case].append(_run(*case))
    return {name: [medians(samples[case]) for case in cases] for name, cases in SERIES.items()}


def _run(requests: int, prompt_tokens: int) -> dict[str, float]:
    """On a new server, whose memory no earlier case has touched."""
    rng = random.Random("scaling")
    warm_up = Job(8, prompts=[texts.prompt(SMOLLM, PROMPT_TOKENS, rng)])
    job = Job(NEW_TOKENS, prompts=[texts.prompt(SMOLLM, prompt_tokens, rng) for _ in range(requests)])
    with start_tandem(SMOLLM, "exact", CACHE_TOKENS) as tandem, ThreadPoolExecutor(1) as watcher:
        tandem.run(warm_up)
        processes, finished = tandem.server.process.family(), threading.Event()
        with tandem.server.process.thawed():
            idle = settled_resident_bytes(processes)
        peak = watcher.submit(_peak_bytes, processes, finished)
        try:
            outcome = tandem.run(job)
        finally:
            finished.set()
        check(job, outcome)
        progress(f"scaling  {requests} x {prompt_tokens} tokens: {outcome.seconds:.1f} s")
        return {
            "requests": requests,
            "prompt_tokens": prompt_tokens,
            "operations": requests * Shape.of(SMOLLM).operations(prompt_tokens, NEW_TOKENS),
            "seconds": outcome.seconds,
            "idle_bytes": idle,
            "peak_bytes": peak.result(),
        }


def _peak_bytes(processes: list[psutil.Process], finished: threading.Event) -> int:
    peak = 0
    while not finished.wait(SAMPLING_SECONDS):
        peak = max(peak, resident_bytes(processes))
    return max(peak, resident_bytes(processes))
