"""The scheduler against jobs that fork, draft and encode, in pools too small for them."""

import random

import pytest

from engine_service.cache.lane import Lane
from engine_service.cache.pool import BlockPool
from engine_service.cache.prompt import Prompt
from engine_service.cache.sequence_set import SequenceSet
from engine_service.scheduling.job import Job
from engine_service.scheduling.scheduler import Scheduler
from tests.support.fake_memory import FakeMemory, blocks_of, check_accounting


class Wanderer(Job):
    def __init__(self, rng, lane, prompt, steps, widest=4):
        super().__init__(SequenceSet())
        self.rng, self.steps, self.widest, self.received = rng, steps, widest, 0
        self.want([self.sequences.open(lane, prompt)], 1)

    def evict(self):
        super().evict()
        self.received = 0

    def go_on(self):
        assert self.received == self.keep * len(self.wanted)
        rng, keep = self.rng, self.rng.choice([1, 1, 5]) if self.widest > 1 else 1
        children = [rng.choice(self.wanted).fork() for _ in range(rng.randint(1, self.widest))]
        for parent in self.wanted:
            parent.release()
        for child in children:
            child.truncate(len(child.tokens) - rng.randrange(self.keep))
            child.tokens += rng.choices(range(3), k=keep)
            child.drafted = keep - 1
        self.steps, self.received = self.steps - 1, 0
        self.want(children, keep)


def make_lane(capacity, step_rows, tier_slots=0, windows=(0,), state_blocks=0):
    memory = FakeMemory(tier_slots)
    lane = Lane(BlockPool(capacity * len(windows), memory), step_rows, 1000, windows, state_blocks=state_blocks)
    lane.encoder = Lane(lane.pool, step_rows, 1000, indivisible=True)
    return lane, memory


def step(scheduler, memory):
    """Returns the jobs that have ended."""
    plan, ended = scheduler.plan(), []
    if plan is not None:
        rows = sum(chunk.end - chunk.start for chunk in plan.chunks)
        assert 0 < rows <= plan.lane.step_rows or (plan.lane.indivisible and len(plan.chunks) == 1)
        for chunk in plan.chunks:
            assert chunk.sequence.lane is plan.lane
            memory.run(chunk.sequence, chunk.start, chunk.end)
        for chunk in plan.chunks:
            chunk.sequence.advance(chunk.end)
        for share in plan.shares:
            share.job.received += share.logits
            if share.ends_wait:
                share.job.go_on()
                ended += [share.job] if not share.job.steps else []
    for job in [*ended, *scheduler.oversized]:
        scheduler.remove(job)
    ended, scheduler.oversized = ended + scheduler.oversized, []
    return ended


@pytest.mark.parametrize("seed", range(135))
def test_every_job_ends_and_reads_only_its_own_blocks(seed):
    rng = random.Random(seed)
    capacity = rng.choice([6, 16, 60])
    # Models with an encoder have no windows.
    windows = (0,) if seed % 3 == 0 else rng.choice([(0,), (7,), (0, 20, 20), (0, 1, 33)])
    state_blocks = rng.choice([1, 3]) if seed % 3 == 1 else 0
    lane, memory = make_lane(capacity, rng.choice([3, 16, 50]), rng.choice([0, 30]), windows, state_blocks)
    scheduler, live, arrivals = Scheduler(lane), [], 12
    for _ in range(20_000):
        if arrivals and rng.random() < 0.4:
            source = Prompt([seed % 2] * rng.choice([3, 20]), scope=b"", is_shared=True) if seed % 3 == 0 else None
            prompt = Prompt([1] * rng.randint(1, 60), source=source, scope=b"", is_shared=rng.random() < 0.5)
            live.append(Wanderer(rng, lane, prompt, rng.randint(1, 15)))
            scheduler.add(live[-1])
            arrivals -= 1
        if seed % 5 == 4 and capacity < 60:
            memory.limit = capacity * len(windows) * (2 if arrivals > 4 else 3) // 4
        if live and rng.random() < 0.01:
            scheduler.remove(live.pop(rng.randrange(len(live))))
        for job in step(scheduler, memory):
            # The largest pool holds any one job.
            assert not job.steps or capacity < 60
            live.remove(job)
        check_accounting(lane.pool, [sequence for job in live for sequence in job.sequences.members])
        assert not any(blocks_of(sequence) for job in scheduler.waiting for sequence in job.sequences.members)
        if not live and not arrivals:
            break
    assert not live
    assert lane.pool.held == 0


def test_the_newest_job_is_the_one_preempted():
    lane, memory = make_lane(5, 64)
    scheduler = Scheduler(lane)
    older, newer = (Wanderer(random.Random(0), lane, Prompt([token] * 30), 40, widest=1) for token in (1, 2))
    scheduler.add(older)
    scheduler.add(newer)
    while not scheduler.preemptions:
        step(scheduler, memory)
    assert (list(scheduler.running), list(scheduler.waiting)) == ([older], [newer])


def test_memory_that_cannot_be_had_preempts_and_is_asked_for_again():
    lane, memory = make_lane(100, 64)
    scheduler, memory.limit = Scheduler(lane), 5

    def run_two():
        jobs = [Wanderer(random.Random(0), lane, Prompt([token] * 30), 40, widest=1) for token in (1, 2)]
        for job in jobs:
            scheduler.add(job)
        while scheduler.running or scheduler.waiting:
            step(scheduler, memory)
        assert [job.steps for job in jobs] == [0, 0]

    run_two()
    assert (scheduler.preemptions, memory.secured) == (1, 5)
    memory.limit = 100
    run_two()
    assert (scheduler.preemptions, memory.secured) == (1, 10)


def test_a_long_prompt_neither_starves_nor_is_starved():
    lane, memory = make_lane(200, 32)
    scheduler, rng = Scheduler(lane), random.Random(0)
    long = Wanderer(rng, lane, Prompt([1] * 400), 1, widest=1)
    streams = [Wanderer(rng, lane, Prompt([2]), 1000, widest=1) for _ in range(12)]
    for job in (long, *streams):
        scheduler.add(job)
    steps = next(count for count in range(1, 1000) if step(scheduler, memory))
    assert steps == 400 // (32 - 12)
    assert all(job.steps == 1000 - steps for job in streams)


def test_jobs_that_fork_and_draft_leave_each_other_room_for_their_state():
    lane, memory = make_lane(400, 64, state_blocks=20)
    scheduler, rng, left = Scheduler(lane), random.Random(0), 12
    for token in range(left):
        scheduler.add(Wanderer(rng, lane, Prompt([token] * 60), 40))
    while left:
        left -= len(step(scheduler, memory))
    # With no room left for the slots that a step takes and gives back, there are over 60.
    assert scheduler.preemptions < 30
