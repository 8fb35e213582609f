"""EngineService."""

import asyncio
from collections.abc import AsyncIterator

from engine_service.intake.intake import Intake
from engine_service.loop.engine import Engine
from engine_service.loop.task import Report
from engine_service.resources import Resources
from engine_service.server.metrics import EngineMetrics
from engine_service.server.responses import describe
from engine_service.server.session import Session, Shared, Submission
from tandem.errors import FieldError, RequestError
from tandem.serving.server import Context, Server, failures_as_statuses
from tandem.serving.threads import SharedThreads
from tandem.transport import DRAINING_TRAILER, MAX_MESSAGE_TRAILER
from tandem.v1 import engine_pb2 as pb
from tandem.v1 import engine_pb2_grpc, generation_pb2

_INTAKE_THREADS = 4


class EngineService(engine_pb2_grpc.EngineServiceServicer):
    def __init__(self, resources: Resources, server: Server) -> None:
        loop = asyncio.get_running_loop()
        self.server = server
        self.engine = Engine(resources, lambda reports: loop.call_soon_threadsafe(self._dispatch, reports))
        self.shared = Shared(
            server,
            self.engine,
            Intake(resources, server.listen.max_unread_megabytes * 2**20),
            intake_threads=SharedThreads("intake", for_one_caller=_INTAKE_THREADS),
            metrics=EngineMetrics(self.engine, server) if server.metrics_address else None,
            pieces=resources.host.vocabulary.pieces,
        )
        # How often the engine's loop has sent reports.
        self.deliveries = 0
        self._connected: set[Session] = set()
        self._is_closing = False

    def hang_up(self) -> None:
        """Ends each Connect stream once it has sent what it holds. Preprocessors move the requests that are left."""
        self._is_closing = True
        for session in self._connected:
            session.changed.set()

    async def Generate(self, request: pb.EngineRequest, context: Context) -> None:
        session = Session(self.shared, self.server.caller(context))
        try:
            async with failures_as_statuses(context):
                session.submit(0, request)
                while not session.is_drained:
                    for update in (await session.take()).updates:
                        if update.HasField("failure"):
                            raise RequestError.from_failure(update.failure)
                        update.response.request_id = request.request_id
                        await context.write(update.response)
        finally:
            session.close()

    async def Connect(self, requests: AsyncIterator[pb.ConnectRequest], context: Context) -> None:
        session = Session(self.shared, self.server.caller(context))
        reader = asyncio.create_task(_read(requests, session))
        reader.add_done_callback(lambda _: session.changed.set())
        self._connected.add(session)
        try:
            async with failures_as_statuses(context):
                await context.send_initial_metadata(())
                # A caller that has finished writing still gets its answers.
                while not (reader.done() and (reader.exception() or session.is_drained)):
                    message = await session.take()
                    # Read before the write, during which more may come that must still be sent.
                    is_final = self._is_closing and not session.changed.is_set()
                    if message.updates:
                        await context.write(message)
                    if is_final and session.is_drained:
                        return
                    if is_final:
                        raise RequestError.shutting_down()
                reader.result()
        finally:
            self._connected.remove(session)
            reader.cancel()
            session.close()

    async def GetModelInfo(
        self, request: generation_pb2.GetModelInfoRequest, context: Context
    ) -> generation_pb2.GetModelInfoResponse:
        trailers = [(MAX_MESSAGE_TRAILER, str(self.server.listen.max_message_megabytes * 2**20))]
        if self.server.admission.is_draining:
            trailers.append((DRAINING_TRAILER, "true"))
        context.set_trailing_metadata(trailers)
        adapters = await self.engine.resources.adapters.names()
        info = describe(self.engine)
        info.adapters.extend(adapters)
        return info

    def _dispatch(self, reports: list[Report]) -> None:
        self.deliveries += 1
        if self.shared.metrics:
            self.shared.metrics.note_step()
        for report in reports:
            submission: Submission = report.submission
            submission.session.report(report)


async def _read(requests: AsyncIterator[pb.ConnectRequest], session: Session) -> None:
    async for request in requests:
        if request.HasField("submit"):
            if request.handle in session.running:
                # No update could say which of the two requests it was about.
                raise FieldError("handle", f"got {request.handle}, which names a request that is still running")
            session.submit(request.handle, request.submit)
            await session.wait_for_reader()
        elif request.cancel:
            session.cancel(request.handle)
        elif request.WhichOneof("action") is None:
            raise FieldError("action", "is not set; must be submit or cancel")
