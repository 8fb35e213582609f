"""Fills each step: closes the gap between the tokens that sequences have and those that are cached."""

from collections import deque
from typing import Generic, NamedTuple, TypeVar

from engine_service.cache.sequence import Lane, Sequence, SequenceSet


class Job:
    """A request, as the scheduler sees it."""

    def __init__(self, sequences: SequenceSet) -> None:
        self.sequences = sequences
        # The sequences that it waits for, all of one lane, and how many of their last tokens need logits.
        self.wanted: list[Sequence] = []
        self.keep = 0
        self.reserved = False
        self.last_step = 0
        # How far reserving has got, so that it can go on once a preemption has made room.
        self._reserved_count = 0
        self._planned: dict[bytes, int] = {}

    def want(self, sequences: list[Sequence], keep: int) -> None:
        self.wanted, self.keep = sequences, keep
        self.reserved, self._reserved_count = False, 0
        self._planned.clear()

    def evict(self) -> None:
        """Its wait starts over: logits that it has received so far will come again."""
        self.sequences.evict()
        self.want(self.wanted, self.keep)

    def pending(self) -> list[Sequence]:
        """What must run next, in order: sources come before the sequences that read them."""
        if self.wanted[0].source is not None:
            sources = [source for source in self._sources() if source.cached < len(source.tokens)]
            if sources:
                return [source for source in sources if source.lane is sources[0].lane]
        return [sequence for sequence in self.wanted if sequence.cached < len(sequence.tokens)]

    def reserve(self, spare: int) -> bool:
        if self.wanted[0].source is not None and not all(source.reserve(0, {}, spare) for source in self._sources()):
            return False
        for sequence in self.wanted[self._reserved_count :]:
            if not sequence.reserve(self.keep, self._planned, spare):
                return False
            self._reserved_count += 1
        self.reserved = True
        return True

    def _sources(self) -> list[Sequence]:
        return list({sequence.source: None for sequence in self.wanted if sequence.source is not None})


J = TypeVar("J", bound=Job)


class Chunk(NamedTuple):
    sequence: Sequence
    start: int
    end: int
    # How many of its last rows need logits.
    logits: int


class Plan(NamedTuple, Generic[J]):
    lane: Lane
    chunks: list[Chunk]
    # In the order of their chunks: each job, its rows of logits, and whether this step completes its wait.
    jobs: list[tuple[J, int, bool]]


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
        # How many blocks were available when admission last failed.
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
        self._reserve_running()
        work = [(job, job.pending()) for job in self.running if job.reserved]
        if self.waiting and not self.oversized:
            self._admit(work)
        if not work:
            return None
        lane = self._choose_lane(work)
        plan = self._fill(lane, [(job, pending) for job, pending in work if pending[0].lane is lane])
        if lane is self._main:
            self._detour = 0
        else:
            rows = sum(chunk.end - chunk.start for chunk in plan.chunks)
            self._detour += 1 if lane.indivisible else max(rows / lane.step_rows, 1 / 32)
        return plan

    def _reserve_running(self) -> None:
        for job in list(self.running):
            while not job.reserved and job in self.running and not job.reserve(spare=0):
                newest = next(reversed(self.running))
                newest.evict()
                if len(self.running) > 1:
                    del self.running[newest]
                    self.waiting.appendleft(newest)
                    self.preemptions += 1
                    self._refused_at = -1
                # Alone, and rid of the blocks of sequences that it is not waiting for.
                elif not job.reserve(spare=0):
                    self._give_up(job)
                    break

    def _admit(self, work: list[tuple[J, list[Sequence]]]) -> None:
        budget = self._main.step_rows
        # A long prompt counts as half a step, so that short ones can pass it.
        load = sum(min(_rows(pending), -(-budget // 2)) for _, pending in work)
        while self.waiting and load < budget and (not self.running or self._main.pool.available > self._refused_at):
            job = self.waiting[0]
            # A block to spare for each running job keeps the newcomer from being preempted at once.
            fits = job.reserve(spare=len(self.running))
            if not fits and self.running:
                job.evict()
                self._refused_at = self._main.pool.available
                return
            self.running[self.waiting.popleft()] = None
            if not fits:
                return self._give_up(job)
            work.append((job, job.pending()))
            load += min(_rows(work[-1][1]), -(-budget // 2))

    def _give_up(self, job: J) -> None:
        job.evict()
        self.oversized.append(job)

    def _choose_lane(self, work: list[tuple[J, list[Sequence]]]) -> Lane:
        """Other lanes go first, so that their jobs join the next main step, but delay it by about one step at most."""
        lanes = {pending[0].lane: None for _, pending in work}
        if self._main in lanes and (len(lanes) == 1 or self._detour >= 1):
            return self._main
        return next(lane for lane in lanes if lane is not self._main)

    def _fill(self, lane: Lane, work: list[tuple[J, list[Sequence]]]) -> Plan[J]:
        self._steps += 1
        plan: Plan[J] = Plan(lane, [], [])
        budget = lane.step_rows
        sizes = [_rows(pending) for _, pending in work]
        if sum(sizes) == len(work) <= budget and not lane.indivisible and self._take_one_row_each(plan, work):
            return plan
        if sum(sizes) <= budget:
            self._take(plan, work, budget)
            return plan
        # Short waits (decoding) come first, but leave a quarter of the step to long ones. Each kind takes turns.
        by_turn = sorted(zip(work, sizes, strict=True), key=lambda item: item[0][0].last_step)
        short = [item for item, size in by_turn if size <= budget // 8]
        long = [item for item, size in by_turn if size > budget // 8]
        used = self._take(plan, short, budget - budget // 4 if long else budget)
        self._take(plan, long, budget - used)
        return plan

    def _take_one_row_each(self, plan: Plan[J], work: list[tuple[J, list[Sequence]]]) -> bool:
        """A quicker `_take` for the usual step. Returns False if a row may be media, which has its own limit."""
        for job, (sequence,) in work:
            start = sequence.cached
            if sequence.prompt.spans and start < len(sequence.prompt.tokens):
                del plan.chunks[:], plan.jobs[:]
                return False
            job.last_step = self._steps
            plan.chunks.append(Chunk(sequence, start, start + 1, 1))
            plan.jobs.append((job, 1, True))
        return True

    def _take(self, plan: Plan[J], work: list[tuple[J, list[Sequence]]], budget: int) -> int:
        """Adds chunks while the budget lasts, and returns how much of it they used."""
        left, lane = budget, plan.lane
        for job, pending in work:
            logits, complete, before = 0, not lane.indivisible, len(plan.chunks)
            for sequence in pending:
                start, length = sequence.cached, len(sequence.tokens)
                if lane.indivisible:
                    end = length if length <= left or not plan.chunks else start
                else:
                    end = min(length, start + left)
                if sequence.prompt.spans and not lane.indivisible:
                    end = _limit_media(plan, sequence, start, end)
                if end > start:
                    rows = 0 if lane.indivisible else max(0, end - max(start, length - job.keep))
                    plan.chunks.append(Chunk(sequence, start, end, rows))
                    left, logits = left - (end - start), logits + rows
                if end < length:
                    # Later sequences may read blocks that this one has yet to fill.
                    complete = False
                    break
            if len(plan.chunks) > before:
                job.last_step = self._steps
                plan.jobs.append((job, logits, complete))
        return budget - left


def _rows(sequences: list[Sequence]) -> int:
    if len(sequences) == 1:
        return len(sequences[0].tokens) - sequences[0].cached
    return sum(len(sequence.tokens) - sequence.cached for sequence in sequences)


def _unembedded(sequence: Sequence, start: int, end: int) -> list[int]:
    """Where the media begins that these rows would have the model embed."""
    spans = (span for span in sequence.prompt.spans if span.offset < end and start < span.end)
    return [max(span.offset, start) for span in spans if span.is_media and sequence.lane not in span.embedded]


def _limit_media(plan: Plan[J], sequence: Sequence, start: int, end: int) -> int:
    """Embedding a piece of media costs more than a whole step, so a step takes one at most."""
    starts = _unembedded(sequence, start, end)
    if starts and not any(_unembedded(chunk.sequence, chunk.start, chunk.end) for chunk in plan.chunks):
        del starts[0]
    return starts[0] if starts else end
