"""The requests of one call to the engine. What its reader has yet to take is kept here, so the batch never waits."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import grpc

from engine_service.intake.intake import Intake
from engine_service.loop.task import Report, Task
from engine_service.server.responses import add_reports, estimate_bytes
from tandem.errors import RequestError, overloaded
from tandem.security.keys import Caller, scope_inputs
from tandem.telemetry.observing import Observation
from tandem.v1 import engine_pb2 as pb

if TYPE_CHECKING:
    from engine_service.server.service import EngineService

# A caller that submits without reading is itself no longer read, once this many answers wait for it.
_MAX_UNSENT_ANSWERS = 16384


@dataclass(eq=False, slots=True)
class Ticket:
    session: "Session"
    handle: int
    request_id: str
    truncated_tokens: int
    observation: Observation
    # What it takes of the service's admission; None if it holds no place.
    size: int | None = None
    task: Task | None = None
    preparing: asyncio.Task[None] | None = None
    unsent: list[Report] = field(default_factory=list)
    unsent_bytes: int = 0


class Session:
    def __init__(self, service: "EngineService", caller: Caller) -> None:
        self.tickets: dict[int, Ticket] = {}
        self.changed = asyncio.Event()
        self._service, self._caller = service, caller
        self._max_unsent_bytes = service.server.listen.max_unread_megabytes * 2**20
        self._unsent: list[Ticket] = []
        self._taken = asyncio.Event()

    @property
    def is_drained(self) -> bool:
        return not self.tickets and not self._unsent

    def submit(self, handle: int, message: pb.EngineRequest) -> None:
        service, caller = self._service, self._caller
        if message.traceparent:
            caller = caller._replace(traceparent=message.traceparent)
        observation = Observation(service.server.observer, "tandem.engine", message.request_id, caller)
        ticket = Ticket(self, handle, message.request_id, message.inputs.truncated_tokens, observation)
        self.tickets[handle] = ticket
        try:
            size = message.ByteSize()
            service.server.admission.enter(size)
            ticket.size = size
            scope_inputs(message, caller)
            if Intake.is_light(message):
                self._start(ticket, service.intake.accept(message, ticket))
            else:
                ticket.preparing = asyncio.create_task(self._submit_heavy(ticket, message))
        except Exception as error:
            self._fail(ticket, error)

    def cancel(self, handle: int) -> None:
        if (ticket := self.tickets.get(handle)) is not None:
            self._stop_work(ticket)
            self._end(ticket, None)

    def close(self) -> None:
        for handle in list(self.tickets):
            self.cancel(handle)
        # A ticket and its reports point to each other.
        for ticket in self._unsent:
            ticket.unsent = []

    def report(self, report: Report) -> None:
        ticket: Ticket = report.ticket
        if self.tickets.get(ticket.handle) is not ticket:
            return
        if not ticket.unsent:
            self._unsent.append(ticket)
            self.changed.set()
        ticket.unsent.append(report)
        if len(ticket.unsent) > 1 or report.prompt_logprobs or (report.deltas and report.deltas[0].logprobs):
            # What a plugin got wrong fails its own request in `take`, and must not stop this step's other reports.
            with suppress(AttributeError, TypeError):
                ticket.unsent_bytes += estimate_bytes(report)
            if ticket.unsent_bytes > self._max_unsent_bytes and report.error is None:
                self._stop_work(ticket)
                error = overloaded(f"More than {self._max_unsent_bytes} bytes of the answer are waiting for its reader")
                report = Report(ticket, [], [], error=error)
                ticket.unsent = [report]
        if report.summary is not None or report.error is not None:
            self._end(ticket, report)

    async def take(self) -> pb.ConnectResponse:
        await self.changed.wait()
        self.changed.clear()
        message, tickets, self._unsent = pb.ConnectResponse(), self._unsent, []
        for ticket in tickets:
            reports, ticket.unsent, ticket.unsent_bytes = ticket.unsent, [], 0
            try:
                self._write(message, ticket, reports)
            except Exception as error:
                # A plugin has put something in its output that the schema cannot carry.
                del message.updates[-1]
                failure = RequestError.from_exception(error)
                message.updates.add(handle=ticket.handle, last=True, failure=failure.to_failure())
                if self.tickets.get(ticket.handle) is ticket:
                    self._stop_work(ticket)
                    self._end(ticket, Report(ticket, [], [], error=failure))
        self._taken.set()
        return message

    async def wait_for_reader(self) -> None:
        while len(self._unsent) >= _MAX_UNSENT_ANSWERS:
            self._taken.clear()
            await self._taken.wait()

    def _write(self, message: pb.ConnectResponse, ticket: Ticket, reports: list[Report]) -> None:
        final = reports[-1]
        if final.error is not None:
            reports.pop()
        if reports:
            update = message.updates.add(handle=ticket.handle)
            add_reports(update.response, reports, self._service.pieces)
            if final.summary is not None:
                update.last, update.response.request_id = True, ticket.request_id
                update.response.usage.truncated_tokens = ticket.truncated_tokens
        if final.error is not None:
            message.updates.add(handle=ticket.handle, last=True, failure=final.error.to_failure())

    def _fail(self, ticket: Ticket, error: BaseException) -> None:
        self.report(Report(ticket, [], [], error=RequestError.from_exception(error)))

    def _stop_work(self, ticket: Ticket) -> None:
        if ticket.task is not None:
            self._service.engine.cancel(ticket.task)
        if ticket.preparing is not None:
            ticket.preparing.cancel()

    def _end(self, ticket: Ticket, report: Report | None) -> None:
        """With no report, it was cancelled."""
        service, observation = self._service, ticket.observation
        del self.tickets[ticket.handle]
        service.started -= ticket.task is not None
        ticket.task = ticket.preparing = None
        if ticket.size is not None:
            service.server.admission.leave(ticket.size)
        if report is None or (summary := report.summary) is None:
            return observation.end(report.error.code if report and report.error else grpc.StatusCode.CANCELLED)
        if service.metrics:
            service.metrics.add(summary)
        if observation.span:
            for phase in ("queue", "prefill", "decode"):
                observation.span.add_phase(phase, getattr(summary, f"{phase}_seconds"))
        mode = summary.options.mode.name.lower()
        observation.end(grpc.StatusCode.OK, mode=mode, generated_tokens=summary.generated_tokens, **vars(summary.usage))

    async def _submit_heavy(self, ticket: Ticket, message: pb.EngineRequest) -> None:
        service, loop = self._service, asyncio.get_running_loop()
        try:
            self._start(ticket, await loop.run_in_executor(service.threads, service.intake.accept, message, ticket))
        except Exception as error:
            self._fail(ticket, error)

    def _start(self, ticket: Ticket, task: Task) -> None:
        ticket.task, ticket.preparing = task, None
        self._service.started += 1
        self._service.engine.submit(task)
