"""The requests of one call to the engine. What its reader has yet to take is kept here, so the batch never waits."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import grpc

from engine_service.intake.claims import read_claim
from engine_service.intake.intake import Intake
from engine_service.loop.engine import Engine
from engine_service.loop.task import Report, Summary, Task
from engine_service.scheduling.job import Claim
from engine_service.server.metrics import EngineMetrics
from engine_service.server.portions import PORTION_BYTES, first_portion
from engine_service.server.responses import add_reports, estimate_bytes
from tandem.errors import RequestError, overloaded
from tandem.security.keys import Caller, scope_inputs
from tandem.serving.parsing import size_as_sent
from tandem.serving.server import Server
from tandem.serving.threads import SharedThreads
from tandem.telemetry.observing import Observation
from tandem.v1 import engine_pb2 as pb

# A caller that submits without reading is itself no longer read, once this many answers wait for it.
_MAX_UNSENT_ANSWERS = 16384
# Past this a message takes no further answer, since protobuf cannot hold 2 GB.
_MESSAGE_BYTES = 16 * 2**20
# Larger answers share one portion of a message, so that the small ones never wait for more than that to be written.
_SMALL_BYTES = 16 * 2**10


@dataclass
class Shared:
    """What all the sessions of an engine have in common."""

    server: Server
    engine: Engine
    intake: Intake
    intake_threads: SharedThreads
    metrics: EngineMetrics | None
    # The bytes of each token.
    pieces: list[bytes]
    # How many requests have been given to the engine's loop, and have not ended.
    open_tasks: int = 0


@dataclass(eq=False, slots=True)
class Submission:
    """The server's record of one request. The engine's loop never looks inside, and returns it with each report."""

    session: "Session"
    handle: int
    request_id: str
    truncated_tokens: int
    observation: Observation
    claim: Claim = field(default_factory=Claim)
    # What it takes of the server's admission; None if it holds no place.
    admitted_bytes: int | None = None
    # At most one of these is set: intake is at work on another thread, or the engine's loop has the request.
    preparing: asyncio.Task[None] | None = None
    task: Task | None = None
    unsent: list[Report] = field(default_factory=list)
    unsent_bytes: int = 0


class Session:
    def __init__(self, shared: Shared, caller: Caller) -> None:
        # The requests that have not ended, by handle.
        self.running: dict[int, Submission] = {}
        self.changed = asyncio.Event()
        self._shared, self._caller = shared, caller
        self._max_unsent_bytes = shared.server.listen.max_unread_megabytes * 2**20
        self._unsent: list[Submission] = []
        self._taken = asyncio.Event()

    @property
    def is_drained(self) -> bool:
        return not self.running and not self._unsent

    def submit(self, handle: int, message: pb.EngineRequest) -> None:
        shared, caller = self._shared, self._caller
        if message.traceparent:
            caller = caller._replace(traceparent=message.traceparent)
        observation = Observation(shared.server.observer, "tandem.engine", message.request_id, caller)
        submission = Submission(self, handle, message.request_id, message.inputs.truncated_tokens, observation)
        self.running[handle] = submission
        try:
            caller.count_request()
            submission.claim = read_claim(message, caller)
            size = size_as_sent(message)
            shared.server.admission.enter(size, key=submission.claim.name)
            submission.admitted_bytes = size
            scope_inputs(message, caller)
            is_light = Intake.is_light(message, size)
            if is_light and shared.engine.resources.adapters.is_at_hand(message.adapter):
                self._start(submission, shared.intake.accept(message, submission))
            else:
                submission.preparing = asyncio.create_task(self._prepare_off_loop(submission, message, is_light))
        except Exception as error:
            self.report(_failure(submission, error))

    def cancel(self, handle: int) -> None:
        if (submission := self.running.get(handle)) is not None:
            self._abort(submission, grpc.StatusCode.CANCELLED)

    def close(self) -> None:
        for handle in list(self.running):
            self.cancel(handle)
        # A submission and its reports point to each other.
        for submission in self._unsent:
            submission.unsent = []

    def report(self, report: Report) -> None:
        submission: Submission = report.submission
        if self.running.get(submission.handle) is not submission:
            return  # Cancelled while this was on its way.
        is_backlog = bool(submission.unsent)
        if not is_backlog:
            self._unsent.append(submission)
            self.changed.set()
        submission.unsent.append(report)
        if report.error is not None:
            return self._fail(submission, report.error.code)
        # One step's tokens alone are too few to be worth counting.
        if is_backlog or report.prompt_logprobs or (report.deltas and report.deltas[0].logprobs):
            # What a plugin got wrong fails its own request in `take`, and must not stop this step's other reports.
            with suppress(AttributeError, TypeError):
                submission.unsent_bytes += estimate_bytes(report)
            if submission.unsent_bytes > self._max_unsent_bytes:
                return self._overflow(submission)
        if report.summary is not None:
            # Intake has seen to it that these are within the limit.
            submission.unsent_bytes += sum(each.values.nbytes for each in report.summary.internals)
            self._complete(submission, report.summary)

    async def take(self) -> pb.ConnectResponse:
        """Waits for news, and returns it as one message: all of it, unless it is very large."""
        await self.changed.wait()
        self.changed.clear()
        message = pb.ConnectResponse()
        submissions, self._unsent = self._unsent, []
        size, passed_over = 0, []
        for submission in submissions:
            if size > (PORTION_BYTES if submission.unsent_bytes > _SMALL_BYTES else _MESSAGE_BYTES):
                passed_over.append(submission)
                continue
            size += submission.unsent_bytes
            try:
                self._write_unsent(message, submission)
            except Exception as error:
                # A plugin has put something in its output that the schema cannot carry.
                if message.updates and message.updates[-1].handle == submission.handle:
                    del message.updates[-1]
                if submission.unsent:
                    submission.unsent, submission.unsent_bytes = [], 0
                    self._unsent.remove(submission)
                failure = RequestError.from_exception(error)
                message.updates.add(handle=submission.handle, last=True, failure=failure.to_failure())
                if self.running.get(submission.handle) is submission:
                    self._abort(submission, failure.code)
            # What is left for a later message.
            size -= submission.unsent_bytes
        if passed_over:
            self._unsent[:0] = passed_over
            self.changed.set()
        self._taken.set()
        return message

    async def wait_for_reader(self) -> None:
        while len(self._unsent) >= _MAX_UNSENT_ANSWERS:
            self._taken.clear()
            await self._taken.wait()

    def _write_unsent(self, message: pb.ConnectResponse, submission: Submission) -> None:
        reports, size = submission.unsent, submission.unsent_bytes
        submission.unsent, submission.unsent_bytes = [], 0
        if size > PORTION_BYTES:
            reports, submission.unsent = first_portion(reports)
        if submission.unsent:
            submission.unsent_bytes = size - sum(map(estimate_bytes, reports))
            self._unsent.append(submission)
            self.changed.set()
        final = reports[-1]
        if final.error is not None:
            reports.pop()
        if reports:
            update = message.updates.add(handle=submission.handle)
            add_reports(update.response, reports, self._shared.pieces)
            if final.summary is not None:
                update.last = True
                update.response.request_id = submission.request_id
                update.response.usage.truncated_tokens = submission.truncated_tokens
        if final.error is not None:
            message.updates.add(handle=submission.handle, last=True, failure=final.error.to_failure())

    async def _prepare_off_loop(self, submission: Submission, message: pb.EngineRequest, is_light: bool) -> None:
        shared, caller_id = self._shared, submission.claim.caller
        try:
            adapter = await shared.engine.resources.adapters.get(message.adapter)
            accept = partial(shared.intake.accept, message, submission, adapter)
            # One that is here only for its adapter must not queue behind the grammars of others.
            task = accept() if is_light else await shared.intake_threads.run(accept, caller_id)
            self._start(submission, task)
        except Exception as error:
            self.report(_failure(submission, error))

    def _start(self, submission: Submission, task: Task) -> None:
        if task.answer_bytes:
            assert submission.admitted_bytes is not None
            self._shared.server.admission.reserve(task.answer_bytes, key=submission.claim.name)
            submission.admitted_bytes += task.answer_bytes
        submission.task, submission.preparing, task.claim = task, None, submission.claim
        self._shared.open_tasks += 1
        self._shared.engine.submit(task)

    def _overflow(self, submission: Submission) -> None:
        error = overloaded(f"More than {self._max_unsent_bytes} bytes of the answer are waiting for its reader")
        submission.unsent = [_failure(submission, error)]
        self._abort(submission, error.code)

    def _abort(self, submission: Submission, code: grpc.StatusCode) -> None:
        """Stops any work on a request that the engine's loop has not ended by itself."""
        if submission.task is not None:
            self._shared.engine.cancel(submission.task)
        if submission.preparing is not None:
            submission.preparing.cancel()
        self._fail(submission, code)

    def _fail(self, submission: Submission, code: grpc.StatusCode) -> None:
        self._release(submission)
        submission.observation.end(code)

    def _complete(self, submission: Submission, summary: Summary) -> None:
        self._release(submission)
        if self._shared.metrics:
            self._shared.metrics.add(summary, submission.claim.name)
        observation = submission.observation
        if observation.span:
            for phase in ("queue", "prefill", "decode"):
                observation.span.add_phase(phase, getattr(summary, f"{phase}_seconds"))
        mode = summary.options.mode.name.lower() if summary.pooled is None else "pooling"
        observation.end(grpc.StatusCode.OK, mode=mode, generated_tokens=summary.generated_tokens, **vars(summary.usage))

    def _release(self, submission: Submission) -> None:
        del self.running[submission.handle]
        if submission.task is not None:
            self._shared.open_tasks -= 1
        submission.task = submission.preparing = None
        if submission.admitted_bytes is not None:
            self._shared.server.admission.leave(submission.admitted_bytes, key=submission.claim.name)


def _failure(submission: Submission, error: BaseException) -> Report:
    return Report(submission, [], [], error=RequestError.from_exception(error))
