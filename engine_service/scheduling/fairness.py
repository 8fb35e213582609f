"""Who goes first, and who gives way, when callers want more than there is. It changes no token."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from itertools import takewhile
from typing import Generic

from engine_service.scheduling.job import Claim
from engine_service.scheduling.plan import J

# How many steps a caller's oldest job waits for room, before it takes that of the jobs that came after it.
PATIENCE = 64


class Fairness:
    """Rows of steps and room in the cache are both shared in proportion to `Claim.share`."""

    def __init__(self, step_rows: int) -> None:
        # A caller keeps its turn for two steps' rows, so that prompts are mostly run one after another.
        self._turn_rows = 2 * step_rows
        # How far each claim is ahead of the one that has had least and wants more, in rows for each unit of share.
        self._leads: dict[Claim, float] = {}
        # Of the claims that compete now. Turns are measured in its rows.
        self._largest_share = 1.0

    def lead(self, claim: Claim) -> float:
        return self._leads.get(claim, 0.0)

    def turn(self, claim: Claim) -> int:
        """Claims of one turn share a step, and later turns get what is left of it."""
        return int(self.lead(claim) * self._largest_share // self._turn_rows)

    def settle(self, served: Mapping[Claim, float], unmet: Collection[Claim]) -> None:
        """After a step. What was had while no one else wanted it is not held against anyone."""
        leads, self._leads = self._leads, {}
        if not unmet:
            return
        self._largest_share = max(claim.share for claim in (*served, *unmet))
        for claim, rows in served.items():
            leads[claim] = leads.get(claim, 0.0) + rows / claim.share
        least = min(leads.get(claim, 0.0) for claim in unmet)
        self._leads = {claim: lead - least for claim, lead in leads.items() if lead > least}

    def victim(self, running: Collection[J]) -> J:
        """When the cache is full: the newest job of the claim that holds most for its share."""
        held = _Holdings(running).by_claim
        return max(running, key=lambda job: (not job.is_overdue, 0 if job.is_overdue else held[job.claim], job.number))

    def make_room(self, refused: Iterable[J], running: Collection[J], free: int, step: int) -> tuple[J, list[J]] | None:
        """Of jobs that are first in their claim's queue and do not fit: one that may preempt, and whom, in order.

        `free` is the room that there is, in tokens.
        """
        holdings = _Holdings(running)
        for job in refused:
            if job.number > holdings.oldest.get(job.claim, job.number) or job.first_since is None:
                job.first_since = step
            job.is_overdue = step - job.first_since >= PATIENCE * max(1, 1 / job.claim.share)
            if step < job.may_preempt_from:
                continue
            victims = holdings.later_than(job) if job.is_overdue else holdings.above_their_share(job)
            room = free + sum(holdings.sizes[other] for other in victims)
            if victims and (len(victims) == len(running) or room >= job.size):
                return job, victims
        return None


class _Holdings(Generic[J]):
    """What the running jobs hold. It is worked out once, since every waiting caller may ask about it."""

    def __init__(self, running: Iterable[J]) -> None:
        # In tokens, newest first.
        self.sizes = {job: job.size for job in sorted(running, key=lambda job: -job.number)}
        self.oldest = {job.claim: job.number for job in self.sizes}
        # These two are in tokens for each unit of share.
        self._by_job = {job: size / job.claim.share for job, size in self.sizes.items()}
        self.by_claim: defaultdict[Claim, float] = defaultdict(float)
        for job, held in self._by_job.items():
            self.by_claim[job.claim] += held
        # Those that might give way: not the overdue, and the claims that hold most come first.
        self._yielding = sorted(
            (job for job in self.sizes if not job.is_overdue), key=lambda job: -self.by_claim[job.claim]
        )
        self._most_left = max((self.by_claim[job.claim] - self._by_job[job] for job in self._yielding), default=0.0)
        self._least_priority = min((job.claim.priority for job in self._yielding), default=0)

    def later_than(self, job: J) -> list[J]:
        return list(takewhile(lambda other: other.number > job.number, self.sizes))

    def above_their_share(self, job: J) -> list[J]:
        """Each leaves its claim with as much as the job's would have, so that none can take the room back.

        For a more urgent job, it is enough that the claim has more now.
        """
        wanted = self.by_claim[job.claim] + job.size / job.claim.share
        if self._most_left < wanted and job.claim.priority <= self._least_priority:
            return []
        victims, held = [], dict[Claim, float]()
        for other in takewhile(lambda other: self.by_claim[other.claim] > wanted, self._yielding):
            now = held.get(other.claim, self.by_claim[other.claim])
            left = now - self._by_job[other]
            if left >= wanted or (other.claim.priority < job.claim.priority and now > wanted):
                victims.append(other)
                held[other.claim] = left
        return victims
