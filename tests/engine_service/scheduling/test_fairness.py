"""Callers who compete for the rows of steps, and for the cache."""

import random
from collections import Counter

import pytest

from engine_service.cache.prompt import Prompt
from engine_service.scheduling.fairness import PATIENCE
from engine_service.scheduling.job import Claim, Job
from engine_service.scheduling.scheduler import Scheduler
from tests.engine_service.scheduling.test_scheduler import Wanderer, make_lane, step
from tests.support.fake_memory import check_accounting

HEAVY, OTHER = Claim("heavy"), Claim("other")


class World:
    def __init__(self, blocks, step_rows=64, seed=0):
        self.lane, self._memory = make_lane(blocks, step_rows)
        self.scheduler, self.rng, self.rows, self.steps = Scheduler(self.lane), random.Random(seed), Counter(), 0
        plan = self.scheduler.plan

        def counted():
            made = plan()
            for share in made.shares if made else ():
                self.rows[share.job.claim] += share.rows
            return made

        self.scheduler.plan = counted

    def add(self, claim, prompt_tokens, new_tokens, widest=1):
        job = Wanderer(self.rng, self.lane, Prompt([1] * prompt_tokens), new_tokens, widest)
        job.claim = claim
        self.scheduler.add(job)
        return job

    def step(self):
        self.steps += 1
        return step(self.scheduler, self._memory)

    def steps_until(self, is_done, most=5000):
        start = self.steps
        while not is_done():
            self.step()
            assert self.steps - start < most
        return self.steps - start


@pytest.mark.parametrize("blocks", [60, 3000], ids=["full cache", "full steps"])
@pytest.mark.parametrize("seed", range(2))
def test_a_newcomer_has_its_first_token_within_a_few_steps(blocks, seed):
    world = World(blocks, seed=seed)
    for _ in range(150):
        world.add(HEAVY, world.rng.randint(40, 120), 100)
    for _ in range(world.rng.randint(10, 300)):
        world.step()
    newcomer = world.add(OTHER, 20, 5)
    assert world.steps_until(lambda: newcomer.steps < 5) <= 4
    assert world.steps_until(lambda: not newcomer.steps) <= 8


@pytest.mark.parametrize("seed", range(3))
def test_rows_follow_the_shares_whatever_they_are_spent_on(seed):
    world = World(20_000, seed=seed)
    claims = [Claim(str(n), weight=world.rng.choice([1, 2]), priority=world.rng.choice([0, 1])) for n in range(3)]
    for _ in range(200):
        world.add(claims[0], 300, 1)
        world.add(claims[1], 2, 300)
        world.add(claims[2], 2, 60, widest=4)
    for _ in range(200):
        world.step()
    assert world.rows.total() >= 0.97 * 200 * 64
    total = sum(claim.share for claim in claims)
    for claim in claims:
        assert world.rows[claim] == pytest.approx(world.rows.total() * claim.share / total, abs=3 * 64)


def test_a_caller_saves_no_credit_while_it_wants_little():
    world = World(20_000)
    world.add(OTHER, 2, 900)
    for claim in (HEAVY, OTHER):
        world.rows.clear()
        for _ in range(100):
            world.add(claim, 300, 1)
        for _ in range(100):
            world.step()
    assert world.rows[OTHER] == pytest.approx(world.rows[HEAVY], abs=5 * 64)


@pytest.mark.parametrize("arrival", range(3, 7))
def test_equals_are_still_equal_after_an_urgent_caller_has_left(arrival):
    world = World(20_000)
    for claim in [HEAVY, OTHER] * 20:
        world.add(claim, 300, 1)
    for _ in range(arrival):
        world.step()
    urgent = world.add(Claim("urgent", priority=5), 5, 4)
    world.steps_until(lambda: not urgent.steps)
    world.rows.clear()
    for _ in range(50):
        world.step()
    assert world.rows[OTHER] == pytest.approx(world.rows[HEAVY], abs=5 * 64)


def test_the_work_of_a_step_is_no_product_of_the_waiting_callers_and_the_running(monkeypatch):
    world, looks, size, reserve = World(40 * 8, 512), [], Job.size.fget, Job.reserve
    for number in range(40):
        world.add(Claim(f"running {number}"), 100, 400)
    for _ in range(15):
        world.step()
    for number in range(100):
        world.add(Claim(f"waiting {number}"), 60, 400)
    monkeypatch.setattr(Job, "size", property(lambda job: looks.append("size") or size(job)))
    monkeypatch.setattr(Job, "reserve", lambda job, spare: looks.append("reserve") or reserve(job, spare))
    world.step()
    assert len(world.scheduler.waiting) == 100
    assert looks.count("size") < 500
    assert looks.count("reserve") < 50


@pytest.mark.parametrize("small_claim", [HEAVY, OTHER, Claim("urgent", priority=2)])
def test_a_prompt_that_does_not_fit_yet_neither_blocks_others_nor_waits_for_ever(small_claim):
    world = World(40)
    world.add(small_claim, 200, 30)
    world.step()
    large, started = world.add(HEAVY, 560, 3), []
    while large.steps:
        if len(world.scheduler.running) + len(world.scheduler.waiting) < 6:
            started.append(world.add(small_claim, 30, 25))
        world.step()
        assert world.steps < 3 * PATIENCE
        assert world.steps != 8 or started[0].steps < 25
    assert sum(not job.steps for job in started) >= 5


def test_urgent_work_takes_the_room_of_a_job_that_fills_the_cache():
    world = World(20)
    filling = world.add(HEAVY, 280, 30)
    world.steps_until(lambda: filling.steps < 30)
    urgent = world.add(Claim("urgent", priority=1), 60, 3)
    assert world.steps_until(lambda: not urgent.steps) <= 4
    world.steps_until(lambda: not filling.steps)


@pytest.mark.parametrize("seed", range(12))
def test_every_job_of_every_caller_ends(seed):
    world, live, arrivals = World(60, random.Random(seed).choice([8, 64]), seed), [], 40
    rng = world.rng
    claims = [Claim(str(n), weight=rng.choice([0.1, 1, 9]), priority=rng.randint(-2, 2)) for n in range(4)]
    while live or arrivals:
        if arrivals and rng.random() < 0.3:
            live.append(world.add(rng.choice(claims), rng.choice([5, 60, 600]), rng.randint(1, 12), rng.choice([1, 3])))
            arrivals -= 1
        for job in world.step():
            assert not job.steps
            live.remove(job)
        assert world.steps < 6000
    check_accounting(world.lane.pool, [])
    assert world.scheduler.preemptions < 120
