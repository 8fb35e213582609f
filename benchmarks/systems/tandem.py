"""Tandem as its users run it: `tandem serve`, called through the Python client."""

import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import numpy as np

from benchmarks.jobs import Job, Outcome
from benchmarks.memory import settled_resident_bytes
from benchmarks.random_models import HYBRID
from benchmarks.speech import SAMPLE_RATE
from benchmarks.systems.process import Process
from benchmarks.workloads import WHISPER
from tandem_client import Audio, Client, Result

# Room for a whole workload with no preemption. The default would take much of the memory that the peers need.
CACHE_TOKENS, SPEECH_CACHE_TOKENS = 8192, 32768
# A slot of its state takes the room of 1,700 tokens, and a request leaves snapshots too.
HYBRID_CACHE_TOKENS = 131072
CALL_TIMEOUT_SECONDS = 900


@dataclass
class Server:
    process: Process
    address: str


@contextmanager
def start_server(command: str, model: str, precision: str, cache_tokens: int = CACHE_TOKENS) -> Iterator[Server]:
    """`command` is serve or engine. The server is handed over frozen, once it has taken its cache's pages."""
    flags = ["--port", "0", "--device", "cpu", "--precision", precision, "--cache-tokens", str(cache_tokens)]
    with closing(Process([sys.executable, "-m", "tandem", command, model, *flags])) as process:
        address = announced_address(process)
        settled_resident_bytes(process.family())
        process.freeze()
        yield Server(process, address)


def announced_address(process: Process) -> str:
    """Waits until the process is serving."""
    while " is serving " not in (line := process.read_line()):
        pass
    return line.split()[-1]


class Tandem:
    def __init__(self, server: Server, client: Client) -> None:
        self.server, self.client = server, client
        with server.process.thawed():
            self.about = f"{version('tandem-llm')}, {client.info().runtime.get('kernels', '')}"

    def run(self, job: Job) -> Outcome:
        with self.server.process.thawed():
            # Untimed: lets both services wake, and reconnects if the channel has gone idle.
            self.client.info()
            if job.times_words:
                return self._time_words(job)
            if job.texts:
                return self._embed(job)
            return self._stream(job) if job.stream else self._batch(job)

    def _time_words(self, job: Job) -> Outcome:
        audio, beams = Audio(np.load(job.clips[0]), SAMPLE_RATE), job.beams
        options: dict[str, Any] = {"num_beams": beams, "early_stopping": True} if beams > 1 else {}
        # The peer measures what the thresholds need, and never falls back.
        options |= {"split_at_silences": True, "return_token_timestamps": True, "logprob_threshold": -1.0}
        start = time.perf_counter()
        result = self.client.generate(audio, language="en", max_new_tokens=job.new_tokens, **options)
        seconds, starts = time.perf_counter() - start, [word.start_seconds for word in result.words]
        return Outcome(seconds, [result.token_ids], [result.text], word_starts=starts)

    def _embed(self, job: Job) -> Outcome:
        start = time.perf_counter()
        vectors = self.client.embed(job.texts).vectors
        return Outcome(time.perf_counter() - start, [], vectors=vectors.tolist())

    def _stream(self, job: Job) -> Outcome:
        def follow(prompt: list[int]) -> tuple[Result, list[float]]:
            arrivals: list[float] = []
            stream = self.client.stream(prompt, max_new_tokens=job.new_tokens, eos_token_id=[], **salt)
            for chunk in stream:
                arrivals += [time.perf_counter() - start] * len(chunk.token_ids)
            return stream.result(), arrivals

        salt: dict[str, Any] = {"cache_salt": job.cache_salt} if job.cache_salt else {}
        with ThreadPoolExecutor(len(job.prompts)) as readers:
            start = time.perf_counter()
            streams = list(readers.map(follow, job.prompts))
        return Outcome(
            time.perf_counter() - start,
            [result.token_ids for result, _ in streams],
            arrivals=[arrivals for _, arrivals in streams],
            cached_tokens=sum(result.usage.cached_tokens for result, _ in streams),
        )

    def _batch(self, job: Job) -> Outcome:
        prompts = job.prompts or [Audio(np.load(path), SAMPLE_RATE) for path in job.clips]
        options: dict[str, Any] = {"language": "en", "early_stopping": True} if job.clips else {"eos_token_id": []}
        start = time.perf_counter()
        results = self.client.generate_batch(prompts, max_new_tokens=job.new_tokens, num_beams=job.beams, **options)
        return Outcome(
            time.perf_counter() - start,
            [result.token_ids for result in results],
            [result.text for result in results] if job.clips else [],
            cached_tokens=sum(result.usage.cached_tokens for result in results),
        )


@contextmanager
def start_tandem(model: str, precision: str, cache_tokens: int | None = None) -> Iterator[Tandem]:
    usual = SPEECH_CACHE_TOKENS if model == WHISPER else HYBRID_CACHE_TOKENS if HYBRID in model else CACHE_TOKENS
    with (
        start_server("serve", model, precision, cache_tokens or usual) as server,
        Client(server.address, timeout=CALL_TIMEOUT_SECONDS) as client,
    ):
        yield Tandem(server, client)
