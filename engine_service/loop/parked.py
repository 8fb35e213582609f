"""The tasks that sit out steps while they wait: for another request's work, or for a picture to be embedded."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from engine_service.loop.task import Task
from engine_service.runtime.slices import SLICE_SECONDS, Sliced


class _Wait(NamedTuple):
    holds: Callable[[], bool]
    then: Callable[[], None]


class Parked:
    def __init__(self) -> None:
        self._waits: dict[Task, _Wait] = {}
        # In the order of their turns. Tasks that have the same picture have the same work.
        self._pictures: dict[Task, Sliced] = {}

    def add(self, task: Task, holds: Callable[[], bool], then: Callable[[], None]) -> None:
        self._waits[task] = _Wait(holds, then)
        task.rest()

    def add_for_picture(self, task: Task, work: Sliced) -> None:
        """Afterwards it asks for the same step, and the logits that it has so far come again."""
        self._pictures[task], task.logits = work, []
        self.add(task, lambda: not work.result.done(), partial(task.want, task.wanted, task.keep))

    def wake(self, before_wait: Callable[[], None]) -> None:
        """Gives the pictures one slice between them, and ends each wait that is over."""
        if self._pictures:
            before_wait()
            self._embed_until(time.monotonic() + SLICE_SECONDS)
        for task, wait in list(self._waits.items()):
            if not wait.holds():
                self.drop(task)
                wait.then()

    def drop(self, task: Task) -> None:
        self._waits.pop(task, None)
        work = self._pictures.pop(task, None)
        if work is not None and work not in self._pictures.values():
            work.abandon()

    def _embed_until(self, deadline: float) -> None:
        for task in list(self._pictures):
            work = self._pictures[task] = self._pictures.pop(task)
            work.advance(deadline)
            if time.monotonic() >= deadline:
                break
