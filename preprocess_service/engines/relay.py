"""Follows one request through the engines: submits it, and moves it when its engine is full, stopping or lost."""

import logging
from typing import NamedTuple

import grpc

from preprocess_service.engines.fleet import Engines
from preprocess_service.engines.link import EngineLink, EngineLost
from preprocess_service.engines.mailbox import Mailbox
from preprocess_service.engines.replay import Replay
from preprocess_service.metrics import FrontMetrics, TokenTimer
from tandem.errors import RequestError
from tandem.telemetry.logs import fields
from tandem.telemetry.observing import Observation
from tandem.v1.engine_pb2 import EngineRequest
from tandem.v1.outputs_pb2 import GenerateResponse

logger = logging.getLogger(__name__)


class RelayLimits(NamedTuple):
    # This keeps a request that kills its engine from killing them all.
    max_moves: int
    # Bounds both what waits for a slow reader, and what is kept for a move.
    max_held_bytes: int


class _Attempt(NamedTuple):
    """The request's stay on one engine."""

    link: EngineLink
    handle: int
    mailbox: Mailbox


class Relay:
    def __init__(
        self,
        request: EngineRequest,
        engines: Engines,
        limits: RelayLimits,
        observation: Observation,
        metrics: FrontMetrics | None,
        *,
        streaming: bool,
    ) -> None:
        self.moves = 0
        self._request, self._streaming = request, streaming
        self._engines, self._limits = engines, limits
        self._observation, self._metrics = observation, metrics
        self._timer = TokenTimer(metrics, observation.started) if metrics else None
        self._can_move = limits.max_moves > 0
        # All that a stream's caller has had. Serializing is the cheapest way to keep it, and only a move reads it.
        self._sent = bytearray()
        self._replay: Replay | None = None
        # The engines that have had their turn since the last move.
        self._tried: list[EngineLink] = []
        self._attempt: _Attempt
        if not self._submit():
            raise RequestError(grpc.StatusCode.UNAVAILABLE, engines.problem or "")

    @property
    def engine(self) -> str:
        return self._attempt.link.address

    def cancel(self) -> None:
        self._attempt.link.cancel(self._attempt.handle)

    async def take(self) -> tuple[GenerateResponse, bool]:
        """Returns what the caller has not had, and whether it is the last."""
        while True:
            try:
                response, last = await self._attempt.mailbox.take()
            except EngineLost as error:
                self._move(error)
                continue
            except RequestError as error:
                self._try_another(error)
                continue
            if self._replay is not None and not self._replay.trim(response, last):
                continue
            if self._streaming and self._can_move and not last:
                self._sent += response.SerializeToString()
                if len(self._sent) > self._limits.max_held_bytes:
                    self._sent, self._can_move = bytearray(), False
            return response, last

    def _submit(self) -> bool:
        """Returns False if no engine is left to try."""
        link = self._engines.choose(self._request, without=self._tried)
        if link is None:
            return False
        mailbox = Mailbox(streaming=self._streaming, max_bytes=self._limits.max_held_bytes, timer=self._timer)
        self._attempt = _Attempt(link, link.submit(self._request, mailbox), mailbox)
        self._tried.append(link)
        return True

    def _try_another(self, error: RequestError) -> None:
        """Raises, unless an engine that was full or stopping refused the request before it began."""
        if self._attempt.mailbox.has_had_response or not error.is_transient:
            raise error
        if self._submit():
            return
        if self.moves:
            problem = f"The request's engine was lost, and no other has room: {error.message}"
            raise RequestError(grpc.StatusCode.UNAVAILABLE, problem, error.details)
        raise error

    def _move(self, error: EngineLost) -> None:
        """Starts the request again on another engine, or raises."""
        lost = self.engine
        self._tried.clear()
        if not self._can_move or not self._submit():
            raise error
        self.moves += 1
        self._can_move = self.moves < self._limits.max_moves
        self._replay = Replay(bytes(self._sent)) if self._sent else None
        self._report_move(lost)

    def _report_move(self, lost: str) -> None:
        if self._metrics:
            self._metrics.moves += 1
        if self._observation.span:
            self._observation.span.add_event("moved", lost=lost, engine=self.engine)
        facts = fields(request_id=self._observation.request_id, lost=lost, engine=self.engine)
        logger.info("A request has moved to another engine", extra=facts)
