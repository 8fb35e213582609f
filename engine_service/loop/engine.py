"""The engine's loop: plans a step, runs it, lets each strategy choose, and reports."""

import contextlib
import gc
import queue
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from engine_service.loop.task import Report, Task
from engine_service.request.work import Choose, Extend, Forward, Likeliest, OutOfCapacity, Rank
from engine_service.resources import Resources
from engine_service.runtime.storage import DynamicStorage
from engine_service.sampling.selection import select
from engine_service.scheduling.scheduler import Plan, Scheduler
from tandem.errors import RequestError

# How long a dynamic cache is left unused before it gives its memory back, and with it the cached prefixes.
_IDLE_SECONDS = 5.0


class Engine:
    """`submit`, `cancel` and `stop` may be called from any thread. All else happens on the one that calls `run`."""

    def __init__(self, resources: Resources, deliver: Callable[[list[Report]], object]) -> None:
        self.resources, self._deliver = resources, deliver
        self.scheduler: Scheduler[Task] = Scheduler(resources.main.lane)
        self.steps = 0
        self._runners = {lane: runner for model in resources.models for lane, runner in model.runners.items()}
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._tasks: set[Task] = set()
        self._selecting: dict[Task, Choose | Rank | Likeliest] = {}
        self._reports: list[Report] = []
        self._stopped = False
        # A step makes thousands of short-lived objects and no cycles, so frequent collections find nothing.
        gc.set_threshold(50_000, 20, 20)

    def submit(self, task: Task) -> None:
        self._inbox.put(lambda: self._start(task))

    def cancel(self, task: Task) -> None:
        self._inbox.put(lambda: self._end(task))

    def stop(self) -> None:
        self._inbox.put(lambda: setattr(self, "_stopped", True))

    def run(self) -> None:
        with torch.inference_mode():
            while not self._stopped:
                if not self._tasks:
                    self._wait()
                self.step()

    def step(self) -> None:
        while not self._inbox.empty():
            self._inbox.get()()
        self._select()
        plan = self.scheduler.plan()
        if plan is not None:
            self._run(plan)
        while self.scheduler.oversized:
            self._resume(self.scheduler.oversized.pop(), OutOfCapacity())
        self._select()
        if plan is None or not self.scheduler.running:
            self._flush()

    def _wait(self) -> None:
        try:
            self._inbox.get(timeout=_IDLE_SECONDS)()
        except queue.Empty:
            for model in self.resources.models:
                if isinstance(model.storage, DynamicStorage):
                    model.pool.forget_idle()
                    model.storage.give_back()
            self._inbox.get()()

    def _start(self, task: Task) -> None:
        self._tasks.add(task)
        self.scheduler.add(task)
        self._resume(task, None)

    def _run(self, plan: Plan[Task]) -> None:
        started = time.monotonic()
        try:
            logits = self._runners[plan.lane].run(plan.chunks, meanwhile=self._flush)
        except torch.AcceleratorError:
            raise
        except Exception as error:
            for task, _, _ in plan.jobs:
                self._fail(task, error)
            return self._flush()
        self.steps += 1
        for sequence, _, end, _ in plan.chunks:
            sequence.advance(end)
        if plan.lane is self.resources.main.lane:
            self.resources.host.load = len(plan.chunks)
        self._hand_out(plan, logits, started)

    def _hand_out(self, plan: Plan[Task], logits: Tensor | None, started: float) -> None:
        """Gives each strategy its rows. Those of tasks that extend stay together."""
        extending, extending_rows, given, row, now = [], [], [], 0, time.monotonic()
        for task, rows, complete in plan.jobs:
            if not task.prefilled_at:
                task.started_at = task.started_at or started
                task.prefilled_at = now if complete else None
            if task.extend is not None:
                if complete:
                    extending.append(task)
                    extending_rows.append(row)
            else:
                if rows and logits is not None:
                    given.append(logits[row : row + rows])
                    task.logits.append(given[-1])
                if complete:
                    self._resume(task, task.take_logits())
            row += rows
        if logits is not None and extending:
            return self._select(None, extending, _rows(logits, extending_rows))
        # Usually every strategy passes its logits straight on, and they need not be joined again.
        untouched = len(given) == len(self._selecting) and all(
            not isinstance(work, Likeliest) and work.logits.values is part
            for work, part in zip(self._selecting.values(), given, strict=True)
        )
        self._select(logits if untouched else None)

    def _select(
        self, whole: Tensor | None = None, extending: Sequence[Task] = (), next_logits: Tensor | None = None
    ) -> None:
        while self._selecting or extending:
            selecting, self._selecting = self._selecting, {}
            extends = [task.extend for task in extending if task.extend is not None]
            answers = iter(_select_apart_on_failure(list(selecting.values()), whole, extends, next_logits))
            for task in selecting:
                self._resume(task, next(answers))
            for task, work, answer in zip(extending, extends, answers, strict=True):
                self._extend(task, work, answer)
            whole, extending, next_logits = None, (), None

    def _extend(self, task: Task, work: Extend, answer: Any) -> None:
        if isinstance(answer, BaseException):
            return self._resume(task, answer)
        try:
            goes_on = work.take(*answer[0])
            if goes_on and task.is_custom:
                task.check(work)
        except Exception as error:
            return self._resume(task, error)
        if not goes_on:
            return self._resume(task, None)
        task.want(task.wanted, 1)
        if task.request.unsent:
            self._reports.append(task.report())

    def _resume(self, task: Task, answer: Any) -> None:
        """Gives the strategy its answer, or raises it there, and files what the strategy asks for next."""
        task.extend = None
        try:
            work = task.steps.throw(answer) if isinstance(answer, BaseException) else task.steps.send(answer)
            if task.is_custom:
                task.check(work)
        except StopIteration:
            self._end(task)
            self._reports.append(task.report(task.summary()))
            return
        except Exception as error:
            return self._fail(task, error)
        if isinstance(work, Extend):
            task.extend, work = work, Forward(work.branch.sequences)
        if isinstance(work, Forward):
            task.want(work.sequences, work.keep)
            if task.request.unsent or task.request.unsent_prompt_logprobs:
                self._reports.append(task.report())
        else:
            self._selecting[task] = work

    def _fail(self, task: Task, error: BaseException) -> None:
        self._end(task)
        self._reports.append(Report(task.ticket, [], [], error=RequestError.from_exception(error)))

    def _end(self, task: Task) -> None:
        if task in self._tasks:
            self._tasks.remove(task)
            self._selecting.pop(task, None)
            # A plugin's clean-up may raise, and there is no one left to tell.
            with contextlib.suppress(Exception):
                task.steps.close()
            self.scheduler.remove(task)

    def _flush(self) -> None:
        """Best left until the model runs: the thread that sends reports takes the GIL, which kernels do not need."""
        if self._reports:
            reports, self._reports = self._reports, []
            self._deliver(reports)


def _rows(logits: Tensor, rows: list[int]) -> Tensor:
    """Takes rising row numbers, and copies nothing if they are adjacent."""
    return logits[rows[0] : rows[-1] + 1] if rows[-1] - rows[0] < len(rows) else logits[rows]


def _select_apart_on_failure(
    works: list[Choose | Rank | Likeliest], whole: Tensor | None, extends: list[Extend], next_logits: Tensor | None
) -> list[Any]:
    try:
        return select(works, whole, extends, next_logits)
    except torch.AcceleratorError:
        raise
    except Exception as error:
        if len(works) + len(extends) == 1:
            return [error]
    rows = () if next_logits is None else next_logits.split(1)
    return [_select_apart_on_failure([work], None, [], None)[0] for work in works] + [
        _select_apart_on_failure([], None, [work], row)[0] for work, row in zip(extends, rows, strict=True)
    ]
