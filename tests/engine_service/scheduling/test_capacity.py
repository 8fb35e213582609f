"""Whether a job fits the pool does not depend on the load, on what the cache holds, or on its having more room."""

import random
from typing import NamedTuple

import pytest

from engine_service.cache.lane import Lane
from engine_service.cache.pool import BlockPool, Storage
from engine_service.cache.prompt import Prompt
from engine_service.cache.sequence_set import SequenceSet
from engine_service.scheduling.job import Job
from engine_service.scheduling.scheduler import Scheduler


class NoMemory(Storage):
    def __init__(self, tier_slots):
        self.tier_slots = tier_slots
        self.copy = self.save = self.restore = lambda *_: None


class Spec(NamedTuple):
    mode: str
    prompt_length: int
    steps: int
    width: int = 1
    token: int = 0
    is_shared: bool = True


class Scripted(Job):
    """Forks and grows as its mode would, in the same way on every run."""

    def __init__(self, lane, spec):
        super().__init__(SequenceSet())
        self.spec, self.steps, self.rng = spec, spec.steps, random.Random(spec.token)
        prompts = [[spec.token] * spec.prompt_length]
        if spec.mode == "guided":
            prompts.append([spec.token + 1] * (spec.prompt_length // 2 + 1))
        self.want([self.sequences.open(lane, Prompt(ids, scope=b"", is_shared=spec.is_shared)) for ids in prompts], 1)

    def go_on(self):
        sequences = self.wanted
        if self.spec.mode == "beams" or (self.spec.mode == "samples" and self.steps == self.spec.steps):
            sequences = [self.rng.choice(self.wanted).fork() for _ in range(self.spec.width)]
            for parent in self.wanted:
                parent.release()
        for token, sequence in enumerate(sequences):
            sequence.append(token)
        self.steps -= 1
        self.want(sequences, 1)


def finish(specs, blocks, windows, step_rows, tier_slots=0):
    """Returns whether each job ran all of its steps."""
    lane = Lane(BlockPool(blocks * len(windows), NoMemory(tier_slots)), step_rows, 10**5, windows)
    scheduler, jobs = Scheduler(lane), [Scripted(lane, spec) for spec in specs]
    for job in jobs:
        scheduler.add(job)
    for _ in range(50_000):
        if not scheduler.running and not scheduler.waiting:
            return [not job.steps for job in jobs]
        if plan := scheduler.plan():
            for chunk in plan.chunks:
                chunk.sequence.advance(chunk.end)
            for job in (share.job for share in plan.shares if share.ends_wait):
                job.go_on()
                if not job.steps:
                    scheduler.remove(job)
        while scheduler.oversized:
            scheduler.remove(scheduler.oversized.pop())
    raise AssertionError("the jobs never ended")


@pytest.mark.parametrize("windows", [(0,), (21,), (0, 11), (0, 32, 32), (0, 64, 64, 64, 64, 64)], ids=str)
def test_a_job_that_fits_alone_or_without_windows_fits_under_load(windows):
    rng, refused = random.Random(str(windows)), 0
    for _ in range(150):
        blocks, step_rows, tier_slots = rng.randint(5, 22), rng.choice([16, 64, 256]), rng.choice([0, 0, 9, 90])
        specs = [
            Spec(mode, rng.randint(1, 250), rng.randint(5, 60), rng.randint(2, 4), 2 * number, rng.random() < 0.7)
            for number, mode in enumerate(rng.choices(["plain", "samples", "beams", "guided"], k=3))
        ]
        for spec, finished in zip(specs, finish(specs, blocks, windows, step_rows, tier_slots), strict=True):
            if not finished:
                refused += 1
                assert finish([spec], blocks, windows, step_rows) == [False], (specs, blocks, step_rows, tier_slots)
                assert finish([spec], blocks, (0,), step_rows) == [False], (spec, blocks, step_rows)
    assert 0 < refused < 300


def test_outputs_that_were_preempted_do_not_each_hold_the_prompt():
    assert finish([Spec("plain", 56, 62), Spec("samples", 101, 22, width=3, token=2)], 12, (0, 9), 64) == [True] * 2


def test_a_job_that_fits_a_pool_fits_every_larger_one():
    assert all(finish([Spec("guided", 400, 5)], blocks, (21,), 256) == [True] for blocks in range(6, 30))
