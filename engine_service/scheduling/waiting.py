"""The jobs that hold no blocks."""

import bisect
from collections.abc import Iterator
from typing import Generic

from engine_service.scheduling.job import Claim
from engine_service.scheduling.plan import J


class Waiting(Generic[J]):
    """Other threads may take its length and its `counts`."""

    def __init__(self) -> None:
        # Each in the order of arrival.
        self.queues: dict[Claim, list[J]] = {}
        # Each job's `size`, which does not change while it waits.
        self.sizes: dict[J, int] = {}

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[J]:
        return iter(self.sizes)

    def counts(self) -> list[tuple[Claim, int]]:
        return [(claim, len(queue)) for claim, queue in self.queues.copy().items()]

    def add(self, job: J) -> None:
        bisect.insort(self.queues.setdefault(job.claim, []), job, key=lambda each: each.number)
        self.sizes[job] = 0

    def size_of(self, job: J) -> int:
        size = self.sizes[job] = self.sizes[job] or job.size
        return size

    def discard(self, job: J) -> None:
        if self.sizes.pop(job, None) is not None:
            queue = self.queues[job.claim]
            queue.remove(job)
            if not queue:
                del self.queues[job.claim]
