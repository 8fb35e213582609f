"""Fills each step: closes the gap between the tokens that sequences have and those that are cached."""

import itertools
import math
from collections import Counter, defaultdict
from typing import Generic

from engine_service.cache.lane import Lane
from engine_service.cache.pool import BLOCK_TOKENS
from engine_service.scheduling.fairness import PATIENCE, Fairness
from engine_service.scheduling.job import Claim
from engine_service.scheduling.plan import J, Plan
from engine_service.scheduling.waiting import Waiting

# While nothing else changes, jobs that did not fit are looked at again after this many steps.
_RETRY_STEPS = PATIENCE // 4


class Scheduler(Generic[J]):
    def __init__(self, main: Lane) -> None:
        self._main = main
        # Only running jobs hold blocks.
        self.running: dict[J, None] = {}
        self.waiting: Waiting[J] = Waiting()
        # Jobs that the pool cannot hold even alone. The caller must end their wait.
        self.oversized: list[J] = []
        self.preemptions = 0
        self._fairness = Fairness(main.step_rows)
        self._numbers = itertools.count(1)
        self._steps = 0
        # The share of a step that other lanes have used since the main one last ran.
        self._detour = 0.0
        # How many blocks were available when a job last did not fit, and at which step.
        self._refused_at, self._refused_step = -1, 0

    def add(self, job: J) -> None:
        job.number = job.number or next(self._numbers)
        self.waiting.add(job)
        self._refused_at = -1

    def remove(self, job: J) -> None:
        self.running.pop(job, None)
        self.waiting.discard(job)
        job.sequences.release()
        self._refused_at = -1

    def plan(self) -> Plan[J] | None:
        for job in list(self.running):
            self._reserve(job)
        held_back = self._admit() if self.waiting and not self.oversized and self._may_have_room() else set()
        by_lane: defaultdict[Lane, list[J]] = defaultdict(list)
        for job in self.running:
            if job.pending:
                by_lane[job.pending[0].lane].append(job)
        if not by_lane:
            return None
        lane = self._choose_lane(list(by_lane))
        plan = self._fill(lane, by_lane[lane])
        self._settle(plan, by_lane, held_back)
        if lane is self._main:
            self._detour = 0
        else:
            rows = sum(chunk.end - chunk.start for chunk in plan.chunks)
            self._detour += 1 if lane.indivisible else max(rows / lane.step_rows, 1 / 32)
        return plan

    def _reserve(self, job: J) -> None:
        """Preempts until this job has its blocks, has been preempted itself, or is found to be oversized."""
        while job in self.running and not job.reserve(spare=0):
            if len(self.running) > 1:
                self._preempt(self._fairness.victim(self.running))
                self._note_refusal()
                continue
            job.evict()
            if job.has_restarted:
                job.pending = []
                return self.oversized.append(job)
            # The eviction has freed the blocks of the sequences that it is not waiting for.
            job.has_restarted = True

    def _preempt(self, job: J) -> None:
        del self.running[job]
        job.evict()
        job.was_preempted, job.first_since = True, None
        self.waiting.add(job)
        self.preemptions += 1

    def _note_refusal(self) -> None:
        self._refused_at, self._refused_step = self._main.pool.available, self._steps

    def _may_have_room(self) -> bool:
        has_more = self._main.pool.available > self._refused_at
        return not self.running or has_more or self._steps >= self._refused_step + _RETRY_STEPS

    def _admit(self) -> set[Claim]:
        """Starts the jobs that fit and would get rows soon. Returns the claims that wait only for rows."""
        fairness, queues, budget = self._fairness, self.waiting.queues, self._main.step_rows
        loads: Counter[int] = Counter()
        for job in self.running:
            loads[fairness.turn(job.claim)] += self._load_of(job)
        held_back, refused, too_large = set(), [], math.inf
        for claim in sorted(queues, key=lambda claim: (fairness.lead(claim), -claim.share, queues[claim][0].number)):
            turn = fairness.turn(claim)
            for job in queues[claim].copy():
                if sum(load for earlier, load in loads.items() if earlier <= turn) >= budget:
                    held_back.add(claim)
                    break
                # Each try costs a pass over the running jobs, and there may be a claim for every waiting one.
                if self.waiting.size_of(job) < too_large and self._start(job):
                    if self.oversized:
                        return held_back
                    loads[turn] += self._load_of(job)
                    continue
                too_large = min(too_large, self.waiting.size_of(job))
                if job is queues[claim][0]:
                    refused.append(job)
                # Newer jobs would only grow into the room that it has just had to give up.
                if job.was_preempted:
                    break
        if refused and not self._make_room(refused) and not held_back:
            self._note_refusal()
        return held_back

    def _load_of(self, job: J) -> int:
        """A long prompt counts as half a step, so that short ones can pass it."""
        return min(job.rows, -(-self._main.step_rows // 2))

    def _start(self, job: J) -> bool:
        fits = job.reserve(spare=self._headroom(job))
        if not fits and self.running:
            job.evict()
            return False
        self.waiting.discard(job)
        self.running[job] = None
        if not fits:
            self._reserve(job)
        return True

    def _make_room(self, refused: list[J]) -> bool:
        """Starts one of them in the place of others, if any has the right."""
        free = (self._main.pool.available // len(self._main.windows) - len(self.running)) * BLOCK_TOKENS
        found = self._fairness.make_room(refused, self.running, free, self._steps)
        if found is None:
            return False
        job, victims = found
        # It may not have been tried, and a prefix that it shares takes no room.
        if self._start(job):
            return True
        for victim in victims:
            self._preempt(victim)
            if self._start(job):
                return True
        # Sizes are estimates, and this one was wrong.
        job.may_preempt_from = self._steps + PATIENCE
        return False

    def _headroom(self, newcomer: J) -> int:
        """A block for each running table, and the transient slots: with less, it would be preempted at once."""
        if not self.running:
            return 0
        tables = len(self.running) * len(self._main.windows)
        slots = sum(job.transient_slots for job in (*self.running, newcomer))
        return tables + slots * self._main.state_blocks

    def _choose_lane(self, lanes: list[Lane]) -> Lane:
        """Other lanes go first, so that their jobs join the next main step, but delay it by about one step at most."""
        if self._main in lanes and (len(lanes) == 1 or self._detour >= 1):
            return self._main
        return next(lane for lane in lanes if lane is not self._main)

    def _fill(self, lane: Lane, jobs: list[J]) -> Plan[J]:
        plan: Plan[J] = Plan(lane)
        budget = lane.step_rows
        if sum(job.rows for job in jobs) <= budget:
            plan.take(jobs, budget)
        else:
            by_turn: defaultdict[int, list[J]] = defaultdict(list)
            for job in sorted(jobs, key=lambda job: job.last_step):
                by_turn[self._fairness.turn(job.claim)].append(job)
            for _, members in sorted(by_turn.items()):
                # Short waits (decoding) come first, but leave a quarter of the rows to long ones. Each kind rotates.
                short = [job for job in members if job.rows <= lane.step_rows // 8]
                long = [job for job in members if job.rows > lane.step_rows // 8]
                budget -= plan.take(short, budget - budget // 4 if long else budget)
                budget -= plan.take(long, budget)
        self._steps += 1
        for share in plan.shares:
            share.job.last_step = self._steps
        return plan

    def _settle(self, plan: Plan[J], by_lane: dict[Lane, list[J]], held_back: set[Claim]) -> None:
        """Tells the policy who had rows, and who wanted more."""
        done = [share.job for share in plan.shares if share.ends_wait]
        unmet = set(held_back)
        if len(done) < sum(map(len, by_lane.values())):
            unmet |= {job.claim for job in set().union(*by_lane.values()).difference(done)}
        served: defaultdict[Claim, float] = defaultdict(float)
        # Rows count only while someone wants more.
        if unmet:
            for share in plan.shares:
                served[share.job.claim] += share.rows * plan.lane.row_cost
        self._fairness.settle(served, unmet)
