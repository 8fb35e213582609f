"""The tasks that wait for a picture to be embedded. They take turns, one slice between two steps."""

import time
from collections.abc import Callable

from engine_service.cache.sequence import Sequence
from engine_service.loop.task import Task
from engine_service.runtime.slices import SLICE_SECONDS, Sliced


class Pictures:
    def __init__(self) -> None:
        # For each task: the work, and what the task wanted of a step.
        self._waiting: dict[Task, tuple[Sliced, list[Sequence], int]] = {}

    def set_aside(self, task: Task, work: Sliced) -> None:
        self._waiting[task] = work, task.wanted, task.keep
        # Those that it has so far come again.
        task.logits = []
        task.rest()

    def advance(self, before_wait: Callable[[], None]) -> None:
        if not self._waiting:
            return
        before_wait()
        deadline = time.monotonic() + SLICE_SECONDS
        for task, (work, wanted, keep) in list(self._waiting.items()):
            del self._waiting[task]
            if work.advance(deadline):
                task.want(wanted, keep)
            else:
                self._waiting[task] = work, wanted, keep
            if time.monotonic() >= deadline:
                break

    def drop(self, task: Task) -> None:
        if task in self._waiting:
            self._waiting.pop(task)[0].abandon()
