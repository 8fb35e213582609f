"""The engine's loop. A step is launched on the device, and then its tokens are collected."""

import contextlib
import gc
import queue
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from engine_service.loop.task import Report, Task
from engine_service.plugins.checks import check_work
from engine_service.request.forward import Forward, OutOfCapacity
from engine_service.request.work import Choice, Extend
from engine_service.resources import Resources
from engine_service.runtime.embedding import MediaError
from engine_service.sampling.item import Item
from engine_service.sampling.selection import Selection
from engine_service.scheduling.plan import Plan
from engine_service.scheduling.scheduler import Scheduler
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
        # The tasks that have logits, and wait for tokens to be selected from them.
        self._selecting: dict[Task, Item] = {}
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
        self._collect(self._launch())
        if not self.scheduler.running:
            self._flush()

    def _launch(self) -> Selection[Task]:
        """Gives the device a step of a model, and the selection of tokens from its logits."""
        plan = self.scheduler.plan()
        if plan is not None:
            self._launch_model(plan)
        else:
            self._flush()
        while self.scheduler.oversized:
            self._resume(self.scheduler.oversized.pop(), OutOfCapacity())
        return self._launch_selection()

    def _collect(self, selection: Selection[Task]) -> None:
        """Waits for the tokens, and lets each strategy go on until it needs the model again."""
        while selection:
            for task, answer in selection.collect():
                if task.extend is None or isinstance(answer, BaseException):
                    self._resume(task, answer)
                else:
                    self._extend(task, task.extend, answer[0])
            selection = self._launch_selection()

    def _launch_selection(self) -> Selection[Task]:
        items, self._selecting = self._selecting, {}
        return Selection(items)

    def _launch_model(self, plan: Plan[Task]) -> None:
        started = time.monotonic()
        try:
            logits = self._runners[plan.lane].launch(plan.chunks, before_wait=self._flush)
        except torch.AcceleratorError:
            raise
        except MediaError as failure:
            # The others are planned again.
            owner = next(share.job for share in plan.shares if failure.sequence.belongs_to(share.job.sequences))
            return self._fail(owner, failure.error)
        except Exception as error:
            for share in plan.shares:
                self._fail(share.job, error)
            return
        # A GPU has its work by now, and a strategy that is resumed may wait for it.
        self._flush()
        self.steps += 1
        for chunk in plan.chunks:
            chunk.sequence.advance(chunk.end)
        if plan.lane is self.resources.main.lane:
            self.resources.host.load = len(plan.chunks)
        for share in plan.shares:
            if share.job.prefilled_at is None:
                share.job.note_prefill(started, is_done=share.ends_wait)
        if logits is not None:
            self._hand_out(plan, logits)

    def _hand_out(self, plan: Plan[Task], logits: Tensor) -> None:
        row = 0
        for share in plan.shares:
            task = share.job
            if share.logits and task.extend is not None:
                self._selecting[task] = Item(task.extend, logits, first=row, count=1)
            elif share.logits:
                task.logits.append(logits[row : row + share.logits])
                if share.ends_wait:
                    self._resume(task, task.take_logits())
            row += share.logits

    def _extend(self, task: Task, work: Extend, choice: Choice) -> None:
        """Sends the token and asks for the next, as the task's strategy would have."""
        try:
            goes_on = work.take(choice.token, choice.logprobs)
            if goes_on and task.is_custom:
                check_work(work, task.request)
        except Exception as error:
            return self._resume(task, error)
        if not goes_on:
            return self._resume(task, None)
        task.want(task.wanted, 1)
        self._report_progress(task)

    def _resume(self, task: Task, answer: Any) -> None:
        """Gives the strategy its answer, or raises it there, and files what the strategy asks for next."""
        task.extend = None
        try:
            work = task.steps.throw(answer) if isinstance(answer, BaseException) else task.steps.send(answer)
            if task.is_custom:
                check_work(work, task.request)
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
            self._report_progress(task)
        else:
            self._selecting[task] = Item.of(work)

    def _wait(self) -> None:
        try:
            self._inbox.get(timeout=_IDLE_SECONDS)()
        except queue.Empty:
            for model in self.resources.models:
                model.pool.shrink()
            self._inbox.get()()

    def _start(self, task: Task) -> None:
        self._tasks.add(task)
        self.scheduler.add(task)
        self._resume(task, None)
        # The scheduler takes only tasks that wait for a model, and a plugin may begin with a selection.
        self._collect(self._launch_selection())

    def _fail(self, task: Task, error: BaseException) -> None:
        self._end(task)
        self._reports.append(Report(task.submission, [], [], error=RequestError.from_exception(error)))

    def _end(self, task: Task) -> None:
        if task in self._tasks:
            self._tasks.remove(task)
            # A plugin's clean-up may raise, and there is no one left to tell.
            with contextlib.suppress(Exception):
                task.steps.close()
            self.scheduler.remove(task)

    def _report_progress(self, task: Task) -> None:
        if task.request.unsent or task.request.unsent_prompt_logprobs:
            self._reports.append(task.report())

    def _flush(self) -> None:
        """Best left until the model runs: the thread that sends reports takes the GIL, which kernels do not need."""
        if self._reports:
            reports, self._reports = self._reports, []
            self._deliver(reports)
