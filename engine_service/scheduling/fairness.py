"""Who goes first, and who gives way, when callers want more than there is. It changes no token."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

from engine_service.scheduling.job import Claim, Job

J = TypeVar("J", bound=Job)
# How many steps a caller's oldest job waits for room, before it takes that of the jobs that came after it.
PATIENCE = 64


class Fairness:
    """Rows of steps and room in the cache are both shared in proportion to `Claim.share`."""

    def __init__(self, step_rows: int) -> None:
        # A caller keeps its turn for two steps' rows, so that prompts are mostly run one after another.
        self._turn_rows = 2 * step_rows
        # How many rows each claim is ahead of the one that has had least and wants more.
        self._leads: dict[Claim, float] = {}

    def lead(self, claim: Claim) -> float:
        return self._leads.get(claim, 0.0)

    def turn(self, claim: Claim) -> int:
        """Claims of one turn share a step, and later turns get what is left of it."""
        return int(self.lead(claim) // self._turn_rows)

    def settle(self, served: Mapping[Claim, float], unmet: Collection[Claim]) -> None:
        """After a step. What was had while no one else wanted it is not held against anyone."""
        leads, self._leads = self._leads, {}
        if not unmet:
            return
        largest = max(claim.share for claim in (*served, *unmet))
        for claim, rows in served.items():
            leads[claim] = leads.get(claim, 0.0) + rows * largest / claim.share
        least = min(leads.get(claim, 0.0) for claim in unmet)
        self._leads = {claim: lead - least for claim, lead in leads.items() if lead > least}

    def victim(self, running: Collection[J]) -> J:
        """When the cache is full: the newest job of the claim that holds most for its share."""
        held = _holdings(running)
        return max(running, key=lambda job: (not job.is_overdue, 0 if job.is_overdue else held[job.claim], job.number))

    def make_room(self, refused: Iterable[J], running: Collection[J], free: int, step: int) -> tuple[J, list[J]] | None:
        """Of jobs that are first in their claim's queue and do not fit: one that may preempt, and whom, in order.

        `free` is the room that there is, in tokens.
        """
        held, newest_first = _holdings(running), sorted(running, key=lambda job: -job.number)
        oldest, most = {job.claim: job.number for job in newest_first}, max(held.values(), default=0.0)
        for job in refused:
            if job.number > oldest.get(job.claim, job.number) or job.first_since is None:
                job.first_since = step
            job.is_overdue = step - job.first_since >= PATIENCE * max(1, 1 / job.claim.share)
            wanted = held.get(job.claim, 0.0) + job.size / job.claim.share
            if step < job.may_preempt_from:
                continue
            if job.is_overdue:
                victims = [other for other in newest_first if other.number > job.number]
            else:
                victims = _above_their_share(job, wanted, newest_first, dict(held)) if most > wanted else []
            if victims and (len(victims) == len(running) or free + sum(other.size for other in victims) >= job.size):
                return job, victims
        return None


def _holdings(running: Iterable[Job]) -> dict[Claim, float]:
    """In tokens, for each unit of share."""
    tokens: Counter[Claim] = Counter()
    for job in running:
        tokens[job.claim] += job.size
    return {claim: count / claim.share for claim, count in tokens.items()}


def _above_their_share(job: J, wanted: float, newest_first: list[J], held: dict[Claim, float]) -> list[J]:
    """Each leaves its claim with as much as the job's would have, so that none can take the room back.

    For a more urgent job, it is enough that the claim has more now.
    """
    victims = []
    for other in sorted(newest_first, key=lambda other: -held[other.claim]):
        left = held[other.claim] - other.size / other.claim.share
        is_less_urgent = other.claim.priority < job.claim.priority and held[other.claim] > wanted
        if not other.is_overdue and (left >= wanted or is_less_urgent):
            victims.append(other)
            held[other.claim] = left
    return victims
