"""Follows one request through the engines: submits it, and moves it when its engine is full, stopping or lost."""

import logging

import grpc

from preprocess_service.engines.fleet import Engines
from preprocess_service.engines.link import EngineLink, EngineLost
from preprocess_service.engines.mailbox import Mailbox
from preprocess_service.engines.replay import Replay
from preprocess_service.metrics import FrontMetrics
from tandem.errors import RequestError
from tandem.telemetry.logs import fields
from tandem.telemetry.observing import Observation
from tandem.v1.engine_pb2 import EngineRequest
from tandem.v1.outputs_pb2 import GenerateResponse

logger = logging.getLogger(__name__)


class Relay:
    def __init__(
        self,
        request: EngineRequest,
        engines: Engines,
        observation: Observation,
        metrics: FrontMetrics | None,
        *,
        streaming: bool,
        max_moves: int,
        max_unread_bytes: int,
    ) -> None:
        self.moves = 0
        self._request, self._engines, self._observation, self._metrics = request, engines, observation, metrics
        self._streaming, self._max_moves, self._max_unread_bytes = streaming, max_moves, max_unread_bytes
        # All that the caller has had. Serializing is the cheapest way to keep it, and only a move reads it.
        self._sent = bytearray()
        self._records = streaming and max_moves > 0
        self._replay: Replay | None = None
        self._tried: list[EngineLink] = []
        if not self._submit(-observation.started):
            raise RequestError(grpc.StatusCode.UNAVAILABLE, engines.problem or "")

    @property
    def engine(self) -> str:
        return self._link.address

    def cancel(self) -> None:
        self._link.cancel(self._handle)

    async def take(self) -> tuple[GenerateResponse, bool]:
        """Returns what the caller has not had, and whether it is the last."""
        while True:
            try:
                taken = await self._mailbox.take()
            except RequestError as error:
                self._move(error)
                continue
            if self._replay is None or self._replay.trim(*taken):
                if self._records:
                    self._sent += taken[0].SerializeToString()
                    if len(self._sent) > self._max_unread_bytes:
                        # Too large to keep, so it can no longer move.
                        self._sent, self._records, self._max_moves = bytearray(), False, 0
                return taken

    def _submit(self, heard_at: float) -> bool:
        link = self._engines.choose(self._request, self._tried)
        if link is None:
            return False
        self._mailbox = Mailbox(streaming=self._streaming, max_bytes=self._max_unread_bytes)
        self._mailbox.heard_at = heard_at
        self._link, self._handle = link, link.submit(self._request, self._mailbox)
        self._tried.append(link)
        return True

    def _move(self, error: RequestError) -> None:
        """Submits the request to another engine, or raises."""
        lost, heard_at = self._link.address, self._mailbox.heard_at
        if not isinstance(error, EngineLost):
            # Only a refusal at an engine's door is worth another try.
            if self._mailbox.is_used or not error.is_transient:
                raise error
            if not self._submit(heard_at):
                if self.moves:
                    problem = f"The request's engine was lost, and no other has room: {error.message}"
                    raise RequestError(grpc.StatusCode.UNAVAILABLE, problem, error.details)
                raise error
            return
        # The limit keeps a request that kills its engine from killing them all.
        self._tried.clear()
        if self.moves >= self._max_moves or not self._submit(heard_at):
            raise error
        self.moves += 1
        self._replay = Replay(bytes(self._sent)) if self._sent else None
        if self._metrics:
            self._metrics.moves += 1
        if self._observation.span:
            self._observation.span.add_event("moved", lost=lost, engine=self.engine)
        facts = fields(request_id=self._observation.request_id, lost=lost, engine=self.engine)
        logger.info("A request has moved to another engine", extra=facts)
