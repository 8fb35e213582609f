"""Overloads a server for a long time, with cancels, stalled readers and bad requests, and checks that it holds.

    python -m benchmarks.soak [--seconds 900] [--model MODEL]

It starts its own `tandem serve` on loopback, prints one JSON object, and exits with 1 if a check fails.
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import grpc
import psutil

from tandem.v1.generation_pb2 import GenerateRequest
from tandem.v1.generation_pb2_grpc import GenerationServiceStub
from tests.support import services

# Small, so that the queues fill and the cache preempts at a low rate.
CAPACITY = {"max_requests": 8, "max_engine_requests": 6, "cache_tokens": 640}
# Calls come at the high rate until enough have been refused, so the overload holds however fast the machine is.
OVERLOAD, LOW_RATE, HIGH_RATE = 2.3, 20.0, 500.0
# They slow down while this many are unanswered, as their refusals may only be late.
MOST_OPEN_CALLS = 40
# However short the run, it goes on until every kind of call has been taken, and this many answers have been compared
# with an earlier one.
LEAST_REPEATS = 20
CALL_SECONDS = 120
ALLOWED_GROWTH_MEGABYTES = 10

CONFIGS: list[dict[str, Any]] = [
    {"do_sample": False},
    {"do_sample": True, "seed": 1},
    {"do_sample": False, "num_beams": 3},
    {"do_sample": True, "seed": 2, "num_return_sequences": 2},
    {"do_sample": False, "prompt_lookup_num_tokens": 3},
    {"do_sample": False, "constraint": {"regex": "[a-z ]{300}"}},
]
BAD: list[dict[str, Any]] = [
    {"prompt": {"text": ""}},
    {"prompt": {"tokens": {"ids": [-1]}}},
    {"prompt": {"text": "a"}, "config": {"do_sample": True, "temperature": float("nan")}},
    {"prompt": {"text": "a"}, "config": {"num_beams": 10**6}},
    {"prompt": {"text": "a"}, "config": {"constraint": {"regex": "("}}},
]
# How often each kind of call is made, and how it may end besides being refused.
KINDS = {
    "whole": (60, {"OK"}),
    "cancelled": (20, {"CANCELLED", "OK"}),
    "stalled": (8, {"OK"}),
    "abandoned": (4, {"CANCELLED"}),
    "bad": (8, {"INVALID_ARGUMENT"}),
}
REFUSED = "RESOURCE_EXHAUSTED"


class Soak:
    def __init__(self, address: str, seed: int) -> None:
        self.sent = self.refused = self.tokens = self.repeats = self.wrong_answers = 0
        self.outcomes: Counter[tuple[str, str]] = Counter()
        self._random = random.Random(seed)
        self._answers: dict[tuple[int, int], dict[int, list[int]]] = {}
        # A small fixed window, so that a reader who stops soon holds up the server's writes.
        narrow = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
        self._channels = [grpc.aio.insecure_channel(address, options) for options in ([], narrow)]
        self._stub, self._narrow_stub = map(GenerationServiceStub, self._channels)

    @property
    def overload(self) -> float:
        """Calls made for each that the server took."""
        return self.sent / max(self.sent - self.refused, 1)

    @property
    def took_every_kind(self) -> bool:
        return {kind for kind, outcome in self.outcomes if outcome != REFUSED} == KINDS.keys()

    async def run(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        async with asyncio.TaskGroup() as calls:
            while (overtime := time.monotonic() - end) < CALL_SECONDS:
                is_overloaded = self.overload >= OVERLOAD
                if overtime >= 0 and is_overloaded and self.took_every_kind and self.repeats >= LEAST_REPEATS:
                    break
                can_wait = is_overloaded or self.sent - self.outcomes.total() >= MOST_OPEN_CALLS
                await asyncio.sleep(self._random.expovariate(LOW_RATE if can_wait else HIGH_RATE))
                self.sent += 1
                calls.create_task(self._call(*self._random.choices(list(KINDS), [each[0] for each in KINDS.values()])))
        for channel in self._channels:
            await channel.close()

    async def _call(self, kind: str) -> None:
        try:
            outcome = await self._converse(kind)
        except grpc.aio.AioRpcError as error:
            outcome = error.code().name
        self.outcomes[kind, outcome] += 1
        self.refused += outcome == REFUSED

    async def _converse(self, kind: str) -> str:
        if kind == "bad":
            await self._stub.Generate(GenerateRequest(**self._random.choice(BAD)), timeout=CALL_SECONDS)
            return "OK"
        case = self._random.randrange(10), self._random.randrange(len(CONFIGS))
        stalls = kind in ("stalled", "abandoned")
        request = GenerateRequest(
            prompt={"text": f"{case[0] % 5} the quick brown fox jumps over the lazy dog " * 2 + str(case[0])},
            config=CONFIGS[case[1]] | {"max_new_tokens": 120, "min_new_tokens": 120},
            output={"logprobs": 10} if stalls else None,
        )
        call = (self._narrow_stub if stalls else self._stub).GenerateStream(request, timeout=CALL_SECONDS)
        answer: dict[int, list[int]] = {}
        chunks, wanted = 0, self._random.randrange(1, 30)
        while (chunk := await call.read()) is not grpc.aio.EOF:
            chunks += 1
            for output in chunk.outputs:
                answer.setdefault(output.index, []).extend(output.token_ids)
                self.tokens += len(output.token_ids)
            if stalls and chunks == 1:
                await asyncio.sleep(self._random.uniform(0.5, 2))
            if kind == "abandoned" or (kind == "cancelled" and chunks == wanted):
                call.cancel()
                return "CANCELLED"
        self.repeats += case in self._answers
        self.wrong_answers += self._answers.setdefault(case, answer) != answer
        return "OK"


async def _load(server: Any, seconds: float, seed: int) -> tuple[Soak, dict[str, list[float]]]:
    front = psutil.Process(server.process.pid)
    processes = {"preprocessor": [front], "engine": front.children(recursive=True)}
    memory: dict[str, list[float]] = {name: [] for name in processes}
    soak = Soak(str(server), seed)
    running = asyncio.create_task(soak.run(seconds))
    while not running.done():
        for name, group in processes.items():
            memory[name].append(sum(process.memory_info().rss for process in group) / 1e6)
        await asyncio.wait([running], timeout=seconds / 200)
    running.result()
    return soak, memory


def _quarters(samples: list[float]) -> list[float]:
    size = len(samples) // 4
    return [round(statistics.median(samples[at * size : (at + 1) * size]), 1) for at in range(4)]


def _settled_metrics(server: Any) -> dict[str, float]:
    deadline = time.monotonic() + 10
    while (found := server.metrics())["tandem_engine_held_blocks"] or found["tandem_requests_in_progress"]:
        if time.monotonic() > deadline:
            break
        time.sleep(0.1)
    return dict(found)


def run_soak(model: str, seconds: float, threads: int, seed: int) -> dict[str, Any]:
    with services.serve(model, threads=threads, metrics_port=0, **CAPACITY) as server:
        soak, memory = asyncio.run(_load(server, seconds, seed))
        metrics, log = _settled_metrics(server), server.log()
    quarters = {name: _quarters(samples) for name, samples in memory.items()}
    checks = {
        "twice_capacity": soak.overload >= 2,
        "every_kind_of_call_was_taken": soak.took_every_kind,
        "the_cache_preempted": metrics["tandem_engine_preemptions_total"] > 0,
        "every_call_ended_as_it_should": all(outcome in {REFUSED, *KINDS[kind][1]} for kind, outcome in soak.outcomes),
        "the_server_counted_every_call": soak.sent
        == sum(value for name, value in metrics.items() if name.startswith("tandem_requests_total")),
        "equal_requests_got_equal_answers": soak.wrong_answers == 0 and soak.repeats >= LEAST_REPEATS,
        "no_leaked_block": metrics["tandem_engine_held_blocks"] == 0,
        "no_leaked_place": metrics["tandem_requests_in_progress"] == 0,
        # The first quarter is left for warming up.
        "flat_memory": all(each[3] - each[1] <= ALLOWED_GROWTH_MEGABYTES for each in quarters.values()),
        "no_error_logged": "Traceback" not in log and " ERROR " not in log,
    }
    return {
        "seconds": seconds,
        "calls": soak.sent,
        "offered_over_taken": round(soak.overload, 2),
        "tokens": soak.tokens,
        "preemptions": int(metrics["tandem_engine_preemptions_total"]),
        "outcomes": {f"{kind} {outcome}": count for (kind, outcome), count in sorted(soak.outcomes.items())},
        "megabytes_by_quarter": quarters,
        "checks": checks,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seconds", type=float, default=900)
    parser.add_argument("--model", help="a decoder-only model; default: a tiny one with random weights")
    parser.add_argument("--threads", type=int, default=1, help="the engine's threads")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if not arguments.seconds >= 1:
        parser.error(f"--seconds: got {arguments.seconds}; must be at least 1")
    with tempfile.TemporaryDirectory() as folder:
        model = arguments.model
        if model is None:
            from tests.support.tiny import save_tiny

            model = str(save_tiny("llama", Path(folder)))
        report = run_soak(model, arguments.seconds, arguments.threads, arguments.seed)
    print(json.dumps(report, indent=2))
    sys.exit(0 if all(report["checks"].values()) else 1)


if __name__ == "__main__":
    main()
