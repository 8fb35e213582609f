"""Sends requests on a plan's schedule, and searches for the highest rate."""

import asyncio
import itertools
import math
import random
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from tandem_client.loadtest.grpc_target import GrpcTarget
from tandem_client.loadtest.openai_target import OpenAITarget
from tandem_client.loadtest.plan import Plan
from tandem_client.loadtest.results import Report, Sample, Stage, summarize
from tandem_client.loadtest.workload import workload

_DEFAULT_REQUESTS = 100
# A sweep stops once a rate that failed is this close to one that passed.
_SWEEP_RESOLUTION = 1.05
_SETTINGS = ("requests", "duration", "warmup", "sweep", "prompt_tokens", "chat", "max_new_tokens", "ignore_eos")


@dataclass
class Progress:
    label: str
    completed: int = 0
    failed: int = 0
    output_tokens: int = 0
    seconds: float = 0.0


Watcher = Callable[[Progress], None]


def run(plan: Plan, on_progress: Watcher | None = None) -> Report:
    """Raises ConnectionError if the target cannot be used at all. Requests that fail are counted, not raised."""
    return asyncio.run(run_async(plan, on_progress))


async def run_async(plan: Plan, on_progress: Watcher | None = None) -> Report:
    async with aclosing(_Runner(plan, on_progress)) as runner:
        model = await runner.target.find_model()
        if plan.warmup:
            await runner.warm_up()
        stages: list[Stage] = []
        if plan.sweep:
            while len(stages) < plan.sweep_steps and (rate := next_rate(stages, plan.rate or 1.0)):
                stages.append(await runner.stage(None, rate))
        else:
            stages.append(await runner.stage(None if plan.rate else plan.concurrency or 1, plan.rate))
    settings = {name: getattr(plan, name) for name in _SETTINGS} | {"mix": dict(plan.mix)}
    settings["prompt_tokens"] = None if plan.prompts else list(plan.prompt_tokens or (128, 128))
    passed = [stage.rate for stage in stages if plan.sweep and stage.within_objective and stage.rate]
    return Report(str(plan.target), model, runner.seed, settings, plan.objectives, stages, max(passed, default=None))


def next_rate(stages: Sequence[Stage], first: float) -> float | None:
    """Doubles or halves the rate until the limit is bracketed, then bisects."""
    passed = max((stage.rate or 0.0 for stage in stages if stage.within_objective), default=None)
    failed = min((stage.rate or 0.0 for stage in stages if not stage.within_objective), default=None)
    if failed is None:
        return first if passed is None else passed * 2
    if passed is None:
        return failed / 2
    return math.sqrt(passed * failed) if failed / passed > _SWEEP_RESOLUTION else None


class _Runner:
    def __init__(self, plan: Plan, on_progress: Watcher | None) -> None:
        self._plan, self._on_progress = plan, on_progress
        self.seed = secrets.randbits(32) if plan.seed is None else plan.seed
        self.target = OpenAITarget(plan) if plan.target.startswith(("http://", "https://")) else GrpcTarget(plan)
        self._work, self._gaps = workload(plan, self.seed), random.Random(self.seed)
        self._begin("")

    async def aclose(self) -> None:
        await self.target.close()

    async def warm_up(self) -> None:
        self._begin("Warm-up")
        await self._keep_busy(self._plan.concurrency or 1, self._plan.warmup, math.inf)

    async def stage(self, concurrency: int | None, rate: float | None) -> Stage:
        plan = self._plan
        count = math.inf if plan.duration else plan.requests or _DEFAULT_REQUESTS
        self._begin(f"{rate:.3g} requests/s" if rate else f"{concurrency} at once")
        end = self._start + (plan.duration or math.inf)
        await (self._arrive(rate, count, end) if rate else self._keep_busy(concurrency or 1, count, end))
        return summarize(self._samples, self._start, plan.objectives, concurrency, rate)

    def _begin(self, label: str) -> None:
        self._samples: list[Sample] = []
        self._progress, self._start = Progress(label), time.perf_counter()

    async def _keep_busy(self, concurrency: int, count: float, end: float) -> None:
        async def caller() -> None:
            while not self._samples or (len(self._samples) < count and time.perf_counter() < end):
                await self._send(time.perf_counter())

        await asyncio.gather(*(caller() for _ in range(int(min(concurrency, count)))))

    async def _arrive(self, rate: float, count: float, end: float) -> None:
        """A request is timed from when it was due, so a delay on this side is not hidden from its latency."""
        due = self._start
        async with asyncio.TaskGroup() as group:
            for sent in itertools.count():
                if sent >= count or due > end:
                    break
                await asyncio.sleep(due - time.perf_counter())
                group.create_task(self._send(due))
                due += self._gaps.expovariate(rate)

    async def _send(self, due: float) -> None:
        prompt, mode = next(self._work)
        self._samples.append(sample := Sample(mode, due))
        await self.target.send(prompt, sample)
        sample.ended, progress = time.perf_counter(), self._progress
        progress.completed += sample.status == "OK"
        progress.failed += sample.status != "OK"
        progress.output_tokens += sample.output_tokens
        progress.seconds = sample.ended - self._start
        if self._on_progress:
            self._on_progress(progress)
