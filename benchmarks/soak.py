"""Overloads a server for long, with cancels, stalled readers, bad requests and a crash, and checks that it holds.

    python -m benchmarks.soak [--seconds 900] [--model MODEL]

It starts a preprocessor and two engines on loopback, and kills one engine midway and starts it again. It prints one
JSON object, and exits with 1 if a check fails.
"""

import argparse
import asyncio
import json
import math
import random
import statistics
import sys
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import grpc
import psutil

from tandem.v1.generation_pb2 import GenerateRequest
from tandem.v1.generation_pb2_grpc import GenerationServiceStub
from tests.production import cluster
from tests.support import services

# Small, so that the queues fill and the cache preempts at a low rate.
MOST_REQUESTS, CACHE_TOKENS = 8, 640
# Calls come at the high rate until enough have been refused, so the overload holds however fast the machine is.
OVERLOAD, LOW_RATE, HIGH_RATE = 2.3, 20.0, 500.0
# They slow down while this many are unanswered, as their refusals may only be late.
MOST_OPEN_CALLS = 40
# However short the run, it goes on until every kind of call has been taken, and this many answers have been compared
# with an earlier one.
LEAST_REPEATS = 20
CALL_SECONDS = 120
ALLOWED_GROWTH_MEGABYTES = 10

_GROUPS = '{"num_beam_groups": 2, "diversity_penalty": 1.0}'
# Drafting stops where it does not pay, so its cases must be easy to guess.
_FEW_TOKENS = {"values": [{"ids": [token], "bias": 100} for token in (40, 41)]}
CONFIGS: list[dict[str, Any]] = [
    {"do_sample": False},
    {"do_sample": True, "seed": 1},
    {"do_sample": False, "num_beams": 3},
    {"do_sample": True, "seed": 2, "num_return_sequences": 2},
    {"do_sample": False, "prompt_lookup_num_tokens": 3, "sequence_bias": _FEW_TOKENS},
    {"do_sample": False, "constraint": {"regex": "[a-z ]{300,}"}},
    {"do_sample": True, "seed": 3, "num_beams": 2},
    {"do_sample": False, "num_beams": 2, "custom_generate": {"name": "diverse_beam_search", "arguments": _GROUPS}},
    {"do_sample": True, "seed": 4, "use_assistant": True, "top_k": 2, "temperature": 0.1, "num_return_sequences": 2},
    {"do_sample": False, "guidance_scale": 1.5},
    {"do_sample": True, "seed": 5, "dry_multiplier": 0.8, "xtc_probability": 0.5, "repetition_penalty": 1.2},
    {"do_sample": False, "no_repeat_ngram_size": 3, "bad_words_ids": {"values": [{"ids": [5, n]} for n in range(300)]}},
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
_PRIORITIES = (-1, 0, 0, 1)
_MOST_KILLS = 8
_RUNNING = "tandem_engine_running_requests"
_BLOCKS, _PLACES = (
    "tandem_engine_held_blocks",
    ("tandem_requests_in_progress", "tandem_engine_waiting_requests", _RUNNING),
)

# The tokens of each output, by its index.
Answer = dict[int, list[int]]


class Case(NamedTuple):
    prompt: int
    config: int
    # An adapter's name, or empty.
    model: str

    def request(self, *, with_logprobs: bool = False, **config: Any) -> GenerateRequest:
        """No argument may change a token."""
        return GenerateRequest(
            prompt={"text": f"{self.prompt % 2} the quick brown fox jumps over the lazy dog " * 2 + str(self.prompt)},
            config=CONFIGS[self.config] | {"max_new_tokens": 120, "min_new_tokens": 120} | config,
            output={"logprobs": 10, "prompt_logprobs": 1} if with_logprobs else None,
            model=self.model,
        )


class Soak:
    def __init__(self, address: str, adapters: list[str], seed: int) -> None:
        self._models = ["", *adapters]
        self.sent = self.sent_alone = self.refused = self.tokens = self.repeats = self.wrong_answers = 0
        self.drafted_tokens = dict.fromkeys(("prompt_lookup_num_tokens", "use_assistant"), 0)
        self.outcomes: Counter[tuple[str, str]] = Counter()
        self.surprises: Counter[str] = Counter()
        # When each request that was read to its end had its first token, by its id.
        self.begun_at: dict[str, float] = {}
        self._random = random.Random(seed)
        self._answers: dict[Case, Answer] = {}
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

    @property
    def answered_every_mode(self) -> bool:
        configs, models = {case.config for case in self._answers}, {case.model for case in self._answers}
        return len(configs) == len(CONFIGS) and len(models) == len(self._models) and all(self.drafted_tokens.values())

    async def run(self, seconds: float, has_crashed: Callable[[], bool]) -> None:
        end = time.monotonic() + seconds
        async with asyncio.TaskGroup() as calls:
            while (overtime := time.monotonic() - end) < CALL_SECONDS:
                is_overloaded = self.overload >= OVERLOAD
                has_proved = self.took_every_kind and self.answered_every_mode and self.repeats >= LEAST_REPEATS
                if overtime >= 0 and is_overloaded and has_proved and has_crashed():
                    break
                can_wait = is_overloaded or self.sent - self.outcomes.total() >= MOST_OPEN_CALLS
                await asyncio.sleep(self._random.expovariate(LOW_RATE if can_wait else HIGH_RATE))
                self.sent += 1
                calls.create_task(self._call(*self._random.choices(list(KINDS), [each[0] for each in KINDS.values()])))

    async def repeat_alone(self) -> None:
        """Asks again for each answer, with the server to itself and nothing from the prefix cache."""
        for case, answer in self._answers.items():
            alone = await self._stub.Generate(case.request(use_cache=False), timeout=CALL_SECONDS)
            self.wrong_answers += answer != {output.index: list(output.token_ids) for output in alone.outputs}
            self.sent_alone += 1
        for channel in self._channels:
            await channel.close()

    async def _call(self, kind: str) -> None:
        try:
            outcome = await self._converse(kind)
        except grpc.aio.AioRpcError as error:
            if (outcome := error.code().name) not in {REFUSED, *KINDS[kind][1]}:
                self.surprises[f"{outcome} {error.details()}"] += 1
        self.outcomes[kind, outcome] += 1
        self.refused += outcome == REFUSED

    async def _converse(self, kind: str) -> str:
        if kind == "bad":
            await self._stub.Generate(GenerateRequest(**self._random.choice(BAD)), timeout=CALL_SECONDS)
            return "OK"
        # Few cases at first, so that even a short run repeats each.
        prompt, config = self._random.randrange(1 + min(self.repeats // 100, 9)), self._random.randrange(len(CONFIGS))
        case, stalls = Case(prompt, config, self._random.choice(self._models)), kind in ("stalled", "abandoned")
        request = case.request(with_logprobs=stalls, priority=self._random.choice(_PRIORITIES))
        request.request_id = uuid.uuid4().hex
        call = (self._narrow_stub if stalls else self._stub).GenerateStream(request, timeout=CALL_SECONDS)
        answer: Answer = {}
        chunks, wanted, begun_at = 0, self._random.randrange(1, 30), math.inf
        while (chunk := await call.read()) is not grpc.aio.EOF:
            chunks += 1
            for name in self.drafted_tokens.keys() & CONFIGS[config]:
                self.drafted_tokens[name] += chunk.usage.drafted_tokens
            for output in chunk.outputs:
                answer.setdefault(output.index, []).extend(output.token_ids)
                self.tokens += len(output.token_ids)
                begun_at = min(begun_at, time.monotonic())
            if stalls and chunks == 1:
                await asyncio.sleep(self._random.uniform(0.5, 2))
            if kind == "abandoned" or (kind == "cancelled" and chunks == wanted):
                call.cancel()
                self.wrong_answers += not begins_with(self._answers.get(case, answer), answer)
                return "CANCELLED"
        self.begun_at[request.request_id] = begun_at
        self.repeats += case in self._answers
        self.wrong_answers += self._answers.setdefault(case, answer) != answer
        return "OK"


def begins_with(whole: Answer, part: Answer) -> bool:
    return all(whole.get(index, [])[: len(tokens)] == tokens for index, tokens in part.items())


class Deployment:
    """A preprocessor and two engines, of which the `victim` is to be killed."""

    def __init__(self, stack: ExitStack, model: str, settings: dict[str, Any]) -> None:
        usual = {"eager": False, "plugin": [], "assistant_model": model, "cache_tokens": CACHE_TOKENS}
        self._start = lambda **more: stack.enter_context(cluster.engine(model, **usual | settings | more))
        self.survivor, self.victim = self._start(), self._start()
        self.front = stack.enter_context(cluster.front(model, self.survivor, self.victim, max_requests=MOST_REQUESTS))
        self.started = [self.front, self.survivor, self.victim]
        self._moved_at: dict[str, float] = {}
        self._wait_for_links()

    def crash(self, soak: Soak) -> None:
        """Again, if it happened to break off no answer, but not for ever."""
        while not self.resumed_answers(soak) and len(self.started) < 3 + _MOST_KILLS:
            services.wait_until(lambda: self.victim.metrics()[_RUNNING])
            # Requests gather on an engine that has just stopped answering.
            psutil.Process(self.victim.process.pid).suspend()
            time.sleep(0.5)
            killed_at = time.monotonic()
            self.victim.process.kill()
            self.victim.process.join()
            self.victim = self._start(port=self.victim.port)
            self.started.append(self.victim)
            self._wait_for_links()
            self._moved_at = dict.fromkeys(cluster.moved_ids(self.front), killed_at) | self._moved_at

    def resumed_answers(self, soak: Soak) -> int:
        """Those begun on one engine and ended on another. A request that moves sooner, or is cancelled, shows less."""
        return sum(soak.begun_at.get(name, math.inf) < moved_at for name, moved_at in self._moved_at.items())

    def _wait_for_links(self) -> None:
        names = [f'tandem_link_up{{engine="{each}"}}' for each in (self.survivor, self.victim)]
        services.wait_until(lambda: all(map(self.front.metrics().get, names)))


async def _load(servers: Deployment, soak: Soak, seconds: float) -> dict[str, list[float]]:
    async def crash_midway() -> None:
        await asyncio.sleep(seconds / 2)
        await asyncio.to_thread(servers.crash, soak)

    watched = {"preprocessor": servers.front, "engine": servers.survivor}
    memory: dict[str, list[float]] = {name: [] for name in watched}
    crashing = asyncio.create_task(crash_midway())
    running = asyncio.create_task(soak.run(seconds, crashing.done))
    while not running.done():
        for name, service in watched.items():
            memory[name].append(psutil.Process(service.process.pid).memory_info().rss / 1e6)
        await asyncio.wait([running], timeout=seconds / 200)
    await asyncio.gather(running, crashing)
    await soak.repeat_alone()
    return memory


def _quarters(samples: list[float]) -> list[float]:
    size = len(samples) // 4
    return [round(statistics.median(samples[at * size : (at + 1) * size]), 1) for at in range(4)]


def _settled_metrics(servers: Deployment) -> dict[str, float]:
    """Summed over the services. In a plain dict, so that a metric that has gone does not read as zero."""
    deadline = time.monotonic() + 10
    while True:
        found: Counter[str] = Counter()
        for service in (servers.front, servers.survivor, servers.victim):
            found.update(service.metrics())
        if not any(found[name] for name in (_BLOCKS, *_PLACES)) or time.monotonic() > deadline:
            return dict(found)
        time.sleep(0.1)


def save_models(folder: Path) -> tuple[str, dict[str, Path]]:
    """A tiny GPTQ model with random weights, and two adapters of it."""
    from tests.support import adapters, schemes

    quantized, widened = schemes.save_quantized("llama", schemes.gptq(), folder)
    return str(quantized), adapters.save_all(widened, folder, {"narrow": {"r": 2}, "wide": {"r": 9}})


def run_soak(model: str, adapters: dict[str, Path], seconds: float, seed: int, **settings: Any) -> dict[str, Any]:
    """`settings` are the engines'."""

    async def load() -> tuple[Soak, dict[str, list[float]]]:
        soak = Soak(str(servers.front), list(adapters), seed)
        return soak, await _load(servers, soak, seconds)

    with ExitStack() as stack:
        servers = Deployment(stack, model, settings | {"adapter": [f"{name}={at}" for name, at in adapters.items()]})
        soak, memory = asyncio.run(load())
        metrics, log = _settled_metrics(servers), "".join(each.log() for each in servers.started)
    quarters = {name: _quarters(samples) for name, samples in memory.items()}
    checks = {
        "twice_capacity": soak.overload >= 2,
        "every_kind_of_call_was_taken": soak.took_every_kind,
        "every_mode_and_adapter_was_answered": soak.answered_every_mode,
        "an_answer_outlived_its_engine": servers.resumed_answers(soak) > 0,
        "the_cache_preempted": metrics["tandem_engine_preemptions_total"] > 0,
        "every_call_ended_as_it_should": all(outcome in {REFUSED, *KINDS[kind][1]} for kind, outcome in soak.outcomes),
        "the_server_counted_every_call": soak.sent + soak.sent_alone
        == sum(value for name, value in metrics.items() if name.startswith("tandem_requests_total")),
        "equal_requests_got_equal_answers": soak.wrong_answers == 0 and soak.repeats >= LEAST_REPEATS,
        "no_leaked_block": metrics[_BLOCKS] == 0,
        "no_leaked_place": not any(metrics[name] for name in _PLACES),
        # The first quarter is left for warming up.
        "flat_memory": all(each[3] - each[1] <= ALLOWED_GROWTH_MEGABYTES for each in quarters.values()),
        "no_error_logged": "Traceback" not in log and " ERROR " not in log,
    }
    return {
        "seconds": seconds,
        "calls": soak.sent,
        "offered_over_taken": round(soak.overload, 2),
        "tokens": soak.tokens,
        "compared_answers": soak.repeats + soak.sent_alone,
        "drafted_tokens": soak.drafted_tokens,
        "moves": int(metrics["tandem_moved_requests_total"]),
        "resumed_answers": servers.resumed_answers(soak),
        "preemptions": int(metrics["tandem_engine_preemptions_total"]),
        "outcomes": {f"{kind} {outcome}": count for (kind, outcome), count in sorted(soak.outcomes.items())},
        "unexpected_errors": soak.surprises,
        "megabytes_by_quarter": quarters,
        "checks": checks,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seconds", type=float, default=900)
    parser.add_argument("--model", help="a decoder-only model; default: a tiny quantized one, with adapters")
    parser.add_argument("--threads", type=int, default=1, help="the engine's threads")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if not arguments.seconds >= 1:
        parser.error(f"--seconds: got {arguments.seconds}; must be at least 1")
    with tempfile.TemporaryDirectory() as folder:
        model, adapters = (arguments.model, {}) if arguments.model else save_models(Path(folder))
        report = run_soak(model, adapters, arguments.seconds, arguments.seed, threads=arguments.threads)
    print(json.dumps(report, indent=2))
    sys.exit(0 if all(report["checks"].values()) else 1)


if __name__ == "__main__":
    main()
