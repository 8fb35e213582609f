"""The engine's loop: a model's step, the selection of tokens from its logits, and then the strategies.

On a device that answers late, a step is launched before the tokens of the one before it are collected. Those tokens
go from the selection into the step on the device, and until they are collected a placeholder stands for each.
"""

import contextlib
import gc
import queue
import time
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine_service.cache.sequence import Sequence
from engine_service.loop.parked import Parked
from engine_service.loop.task import Report, Task
from engine_service.plugins.checks import check_work
from engine_service.request.forward import Forward, OutOfCapacity, While
from engine_service.request.work import Choice, Extend
from engine_service.resources import Resources
from engine_service.runtime.embedding import MediaError, MediaPending
from engine_service.runtime.runner import Launched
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
        self._runners |= resources.main.tapped_runners
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._tasks: set[Task] = set()
        # The tasks that have logits, and wait for tokens to be selected from them.
        self._selecting: dict[Task, Item] = {}
        self._parked = Parked()
        self._selector = resources.main.kernels.selector
        # The selection that the device is working on.
        self._in_flight: Selection[Task] | None = None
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
        try:
            with torch.inference_mode():
                while not self._stopped:
                    if not self._tasks and not self._in_flight:
                        self._wait()
                    self.step()
        finally:
            # The thread of a picture that was left midway would keep the process from ending.
            for task in self._tasks:
                self._parked.drop(task)

    def step(self) -> None:
        while not self._inbox.empty():
            self._inbox.get()()
        self._parked.wake(self._flush)
        ahead, placeheld = self._run_ahead()
        plan, started = self.scheduler.plan(), time.monotonic()
        launched = None if plan is None else self._launch_model(plan, ahead)
        # A GPU has its work by now, and what follows may wait for it.
        self._flush()
        for sequence in placeheld:
            sequence.tokens.pop()
        resumed = self._collect()
        if plan is not None and launched is not None:
            self._advance(plan, started)
            self._hand_out(plan, launched, resumed)
        while self.scheduler.oversized:
            task = self.scheduler.oversized.pop()
            if task in self._tasks and task not in resumed:
                self._resume(task, OutOfCapacity())
        while self._selecting:
            items, self._selecting = self._selecting, {}
            self._in_flight = Selection(items, self._selector)
            if self._may_collect_late(items):
                break
            self._collect()
        if not self.scheduler.running:
            self._flush()

    def _may_collect_late(self, items: Collection[Task]) -> bool:
        """Tasks whose strategy must see the token then miss a step, so they have to be the fewer."""
        return self._selector.answers_late and 2 * sum(task.may_run_ahead for task in items) >= len(items)

    def _run_ahead(self) -> tuple[Tensor | None, list[Sequence]]:
        """Asks for the next step of the tasks that will most likely go on. Returns the tokens, and who awaits one."""
        if self._in_flight is None:
            return None, []
        tokens, places = self._in_flight.tokens_ahead()
        placeheld = []
        for task, place in places.items():
            if task.extend is not None and task.may_run_ahead and task in self._tasks:
                sequences = task.extend.branch.sequences
                sequences[0].tokens.append(-1 - place)
                task.want(sequences, 1)
                placeheld += sequences
        return tokens, placeheld

    def _launch_model(self, plan: Plan[Task], ahead: Tensor | None) -> Launched | None:
        runner = self._runners[plan.lane]
        # Placeholders are only in the main lane.
        ahead = ahead if plan.lane is self.resources.main.lane else None
        try:
            if all(share.job.extend for share in plan.shares):
                return runner.decode(plan.chunks, self._flush, ahead)
            return Launched(runner.launch(plan.chunks, self._flush, ahead))
        except torch.AcceleratorError:
            raise
        except MediaError as failure:
            owner = next(share.job for share in plan.shares if failure.sequence.belongs_to(share.job.sequences))
            plan.leave_out(owner)
            if isinstance(failure.error, MediaPending):
                self._parked.add_for_picture(owner, failure.error.work)
            else:
                self._fail(owner, failure.error)
            # A new plan could hold the next request's picture, and so on, while the others never ran.
            return self._launch_model(plan, ahead) if plan.shares else None
        except Exception as error:
            for share in plan.shares:
                self._fail(share.job, error)
        return None

    def _collect(self) -> set[Task]:
        """Waits for the tokens in flight. Returns the tasks whose strategy was resumed, or that have ended."""
        selection, self._in_flight, resumed = self._in_flight, None, set()
        for task, answer in selection.collect() if selection else ():
            if task not in self._tasks:
                resumed.add(task)
            elif task.extend is None or isinstance(answer, BaseException):
                self._resume(task, answer)
                resumed.add(task)
            elif not self._extend(task, task.extend, answer[0]):
                resumed.add(task)
        return resumed

    def _advance(self, plan: Plan[Task], started: float) -> None:
        self.steps += 1
        for chunk in plan.chunks:
            # One that ran ahead may have ended with the token before.
            if not chunk.sequence.is_released:
                chunk.sequence.advance(chunk.end)
        if plan.lane is self.resources.main.lane:
            self.resources.host.load = len(plan.chunks)
        for share in plan.shares:
            if share.job.prefilled_at is None:
                share.job.note_prefill(started, is_done=share.ends_wait)

    def _hand_out(self, plan: Plan[Task], launched: Launched, resumed: set[Task]) -> None:
        """Those in `resumed` ran ahead in vain."""
        logits, row = launched.logits, 0
        for share in plan.shares:
            task = share.job
            if logits is not None and share.logits and task not in resumed:
                if task.extend is not None:
                    self._select(task, Item(task.extend, logits, row, 1, not task.is_custom, launched.best))
                else:
                    task.logits.append(logits[row : row + share.logits])
                    if share.ends_wait:
                        self._resume(task, task.take_logits())
            row += share.logits

    def _extend(self, task: Task, work: Extend, choice: Choice) -> bool:
        """Sends the token and asks for the next, as the task's strategy would have. Returns whether it did ask."""
        try:
            goes_on = work.take(choice.token, choice.logprobs)
            if goes_on and task.is_custom:
                check_work(work, task.request)
        except Exception as error:
            self._resume(task, error)
            return False
        if goes_on:
            task.want(work.branch.sequences, 1)
            self._report_progress(task)
        else:
            self._resume(task, None)
        return goes_on

    def _resume(self, task: Task, answer: Any) -> None:
        """Gives the strategy its answer, or raises it there, and files what the strategy asks for next."""
        task.extend = None
        try:
            work = task.steps.throw(answer) if isinstance(answer, BaseException) else task.steps.send(answer)
            if task.is_custom and not isinstance(work, While):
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
        elif isinstance(work, While):
            self._park(task, work)
            self._report_progress(task)
        else:
            self._select(task, Item.of(work))

    def _park(self, task: Task, work: While) -> None:
        if task.sequences.members:
            return self._parked.add(task, work.holds, partial(self._resume, task, None))
        # Out of the scheduler, or it could keep the request that it waits for from having the pool to itself.
        self.scheduler.remove(task)
        self._parked.add(task, work.holds, partial(self._start, task))

    def _select(self, task: Task, item: Item) -> None:
        task.rest()
        self._selecting[task] = item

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
            self._selecting.pop(task, None)
            self._parked.drop(task)

    def _report_progress(self, task: Task) -> None:
        if task.request.unsent or task.request.unsent_prompt_logprobs:
            self._reports.append(task.report())

    def _flush(self) -> None:
        """Best left until the model runs: the thread that sends reports takes the GIL, which kernels do not need."""
        if self._reports:
            reports, self._reports = self._reports, []
            self._deliver(reports)
