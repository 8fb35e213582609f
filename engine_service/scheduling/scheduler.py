"""Fills each step: closes the gap between the tokens that sequences have and those that are cached."""

from collections import defaultdict, deque
from typing import Generic

from engine_service.cache.lane import Lane
from engine_service.scheduling.plan import J, Plan


class Scheduler(Generic[J]):
    def __init__(self, main: Lane) -> None:
        self._main = main
        # Oldest first. Only running jobs hold blocks.
        self.running: dict[J, None] = {}
        self.waiting: deque[J] = deque()
        # Jobs that the pool cannot hold even alone. The caller must end their wait.
        self.oversized: list[J] = []
        self.preemptions = 0
        self._steps = 0
        # The share of a step that other lanes have used since the main one last ran.
        self._detour = 0.0
        # How many blocks were available when a job last did not fit.
        self._refused_at = -1

    def add(self, job: J) -> None:
        self.waiting.append(job)

    def remove(self, job: J) -> None:
        if job in self.running:
            del self.running[job]
        elif job in self.waiting:
            self.waiting.remove(job)
        job.sequences.release()
        self._refused_at = -1

    def plan(self) -> Plan[J] | None:
        ready = [job for job in list(self.running) if self._reserve(job)]
        if self.waiting and not self.oversized:
            self._admit(ready)
        ready = [job for job in ready if job.pending]
        if not ready:
            return None
        by_lane: defaultdict[Lane, list[J]] = defaultdict(list)
        for job in ready:
            by_lane[job.pending[0].lane].append(job)
        lane = self._choose_lane(list(by_lane))
        plan = self._fill(lane, by_lane[lane])
        if lane is self._main:
            self._detour = 0
        else:
            rows = sum(chunk.end - chunk.start for chunk in plan.chunks)
            self._detour += 1 if lane.indivisible else max(rows / lane.step_rows, 1 / 32)
        return plan

    def _reserve(self, job: J) -> bool:
        """Preempts the newest jobs until this one has its blocks, or has been preempted itself."""
        while job in self.running:
            if job.reserve(spare=0):
                return True
            if len(self.running) > 1:
                self._preempt_newest()
            elif not job.has_restarted:
                # This frees the blocks of the sequences that it is not waiting for.
                job.evict()
                job.has_restarted = True
            else:
                job.evict()
                self.oversized.append(job)
                break
        return False

    def _preempt_newest(self) -> None:
        newest, _ = self.running.popitem()
        newest.evict()
        self.waiting.appendleft(newest)
        self.preemptions += 1
        self._refused_at = self._main.pool.available

    def _admit(self, ready: list[J]) -> None:
        budget = self._main.step_rows
        # A long prompt counts as half a step, so that short ones can pass it.
        half = -(-budget // 2)
        load = sum(min(job.rows, half) for job in ready)
        while self.waiting and load < budget and (not self.running or self._main.pool.available > self._refused_at):
            job = self.waiting[0]
            fits = job.reserve(spare=self._headroom(job))
            if not fits and self.running:
                job.evict()
                self._refused_at = self._main.pool.available
                return
            self.running[self.waiting.popleft()] = None
            if not (fits or self._reserve(job)):
                return
            ready.append(job)
            load += min(job.rows, half)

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
            # Short waits (decoding) come first, but leave a quarter of the step to long ones. Each kind takes turns.
            by_turn = sorted(jobs, key=lambda job: job.last_step)
            short = [job for job in by_turn if job.rows <= budget // 8]
            long = [job for job in by_turn if job.rows > budget // 8]
            used = plan.take(short, budget - budget // 4 if long else budget)
            plan.take(long, budget - used)
        self._steps += 1
        for share in plan.shares:
            share.job.last_step = self._steps
        return plan
