"""EngineService."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from engine_service.assembly import Assembly
from engine_service.engine import Engine
from engine_service.server.intake import Intake
from engine_service.server.responses import add_report, describe
from engine_service.task import Report, Task
from tandem.errors import FieldError, RequestError
from tandem.serving import Context, failures_as_statuses
from tandem.v1 import engine_pb2 as pb
from tandem.v1 import engine_pb2_grpc, generation_pb2, outputs_pb2

_INTAKE_THREADS = 4


@dataclass(eq=False, slots=True)
class _Ticket:
    session: "_Session"
    handle: int
    request_id: str
    truncated_tokens: int
    task: Task | None = None


class _Session:
    """The requests of one call. What its reader has yet to take is merged, so the batch never waits for it."""

    def __init__(self, service: "EngineService") -> None:
        self._service = service
        self.tickets: dict[int, _Ticket] = {}
        self._outgoing = pb.ConnectResponse()
        self._unsent: dict[_Ticket, pb.Update] = {}
        self._preparing: set[asyncio.Task[None]] = set()
        self.changed = asyncio.Event()

    def submit(self, handle: int, message: pb.EngineRequest) -> None:
        ticket = _Ticket(self, handle, message.request_id, message.inputs.truncated_tokens)
        self.tickets[handle] = ticket
        if not Intake.is_light(message):
            preparing = asyncio.create_task(self._submit_heavy(ticket, message))
            self._preparing.add(preparing)
            return preparing.add_done_callback(self._preparing.discard)
        try:
            self._start(ticket, self._service.intake.accept(message, ticket))
        except Exception as error:
            self.fail(ticket, error)

    def cancel(self, handle: int) -> None:
        ticket = self.tickets.pop(handle, None)
        if ticket is not None and ticket.task is not None:
            self._service.engine.cancel(ticket.task)
            ticket.task = None

    def close(self) -> None:
        for handle in list(self.tickets):
            self.cancel(handle)

    def fail(self, ticket: _Ticket, error: BaseException) -> None:
        self.report(Report(ticket, [], [], error=RequestError.from_exception(error)))

    def report(self, report: Report) -> None:
        ticket = report.ticket
        if self.tickets.get(ticket.handle) is not ticket:
            return
        update = None if report.error else self._unsent.get(ticket)
        if update is None:
            update = self._unsent[ticket] = self._outgoing.updates.add(handle=ticket.handle)
        if report.error is not None:
            update.failure.CopyFrom(report.error.to_failure())
        else:
            add_report(update.response, report, self._service.pieces)
        if report.summary is not None:
            update.response.request_id = ticket.request_id
            update.response.usage.truncated_tokens = ticket.truncated_tokens
        if report.summary is not None or report.error is not None:
            update.last, ticket.task = True, None
            del self.tickets[ticket.handle]
        self.changed.set()

    async def take(self) -> pb.ConnectResponse:
        await self.changed.wait()
        self.changed.clear()
        message, self._outgoing, self._unsent = self._outgoing, pb.ConnectResponse(), {}
        return message

    @property
    def is_drained(self) -> bool:
        return not self.tickets and not self._unsent

    async def _submit_heavy(self, ticket: _Ticket, message: pb.EngineRequest) -> None:
        service = self._service
        try:
            task = await asyncio.get_running_loop().run_in_executor(
                service.threads, service.intake.accept, message, ticket
            )
            self._start(ticket, task)
        except Exception as error:
            self.fail(ticket, error)

    def _start(self, ticket: _Ticket, task: Task) -> None:
        if self.tickets.get(ticket.handle) is ticket:
            ticket.task = task
            self._service.engine.submit(task)


class EngineService(engine_pb2_grpc.EngineServiceServicer):
    def __init__(self, assembly: Assembly) -> None:
        loop = asyncio.get_running_loop()
        self.engine = Engine(assembly, lambda reports: loop.call_soon_threadsafe(self._dispatch, reports))
        self.intake, self.pieces = Intake(assembly), assembly.host.vocabulary.pieces
        self.threads = ThreadPoolExecutor(_INTAKE_THREADS, "intake")

    async def Generate(
        self, request: pb.EngineRequest, context: Context
    ) -> AsyncIterator[outputs_pb2.GenerateResponse]:
        session = _Session(self)
        try:
            async with failures_as_statuses(context):
                session.submit(0, request)
                while not session.is_drained:
                    for update in (await session.take()).updates:
                        if update.HasField("failure"):
                            raise RequestError.from_failure(update.failure)
                        update.response.request_id = request.request_id
                        yield update.response
        finally:
            session.close()

    async def Connect(self, requests: AsyncIterator[pb.ConnectRequest], context: Context) -> None:
        session = _Session(self)
        reader = asyncio.create_task(_read(requests, session))
        reader.add_done_callback(lambda _: session.changed.set())
        try:
            async with failures_as_statuses(context):
                await context.send_initial_metadata(())
                # A caller that has finished writing still gets its answers.
                while not (reader.done() and (reader.exception() or session.is_drained)):
                    if (message := await session.take()).updates:
                        await context.write(message)
                reader.result()
        finally:
            reader.cancel()
            session.close()

    async def GetModelInfo(
        self, request: generation_pb2.GetModelInfoRequest, context: Context
    ) -> generation_pb2.GetModelInfoResponse:
        return describe(self.engine)

    @staticmethod
    def _dispatch(reports: list[Report]) -> None:
        for report in reports:
            ticket = report.ticket
            try:
                ticket.session.report(report)
            except Exception as error:
                # A plugin has put something in its output that the schema cannot carry.
                ticket.session.fail(ticket, error)


async def _read(requests: AsyncIterator[pb.ConnectRequest], session: _Session) -> None:
    async for request in requests:
        if request.HasField("submit"):
            if request.handle in session.tickets:
                # No update could say which of the two requests it was about.
                raise FieldError("handle", f"got {request.handle}, which names a request that is still running")
            session.submit(request.handle, request.submit)
        elif request.cancel:
            session.cancel(request.handle)
        elif request.WhichOneof("action") is None:
            raise FieldError("action", "is not set; must be submit or cancel")
