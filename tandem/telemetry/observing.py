"""What a service records of each request: a count by status, and a log line and a span if they are on."""

import logging
import time
from typing import TYPE_CHECKING

import grpc

from tandem.security.keys import Caller
from tandem.settings.listen import ListenSettings
from tandem.telemetry.logs import fields

if TYPE_CHECKING:
    from tandem.telemetry.tracing import RequestSpan, Tracer

logger = logging.getLogger(__name__)

_FAULTS = (grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN)
_MAX_LOGGED_ID_LENGTH = 256


class Observer:
    def __init__(self, service: str, listen: ListenSettings) -> None:
        self.results = dict.fromkeys(grpc.StatusCode, 0)
        self.logs_requests = listen.log_requests
        self.tracer: Tracer | None = None
        if listen.otlp_endpoint:
            from tandem.telemetry import tracing

            self.tracer = tracing.Tracer(service, listen.otlp_endpoint)

    def close(self) -> None:
        if self.tracer:
            self.tracer.close()


class Observation:
    """One request. Nothing that it records comes from a prompt or an output, not even an error's message."""

    def __init__(self, observer: Observer, name: str, request_id: str, caller: Caller) -> None:
        self.started = time.perf_counter()
        self.request_id = request_id[:_MAX_LOGGED_ID_LENGTH]
        self.span: RequestSpan | None = observer.tracer.start(name, caller.traceparent) if observer.tracer else None
        self._observer, self._key = observer, caller.label

    def end(self, code: grpc.StatusCode, **facts: str | int | float) -> None:
        self._observer.results[code] += 1
        is_logged = self._observer.logs_requests or code in _FAULTS
        if not is_logged and not self.span:
            return
        facts = {"request_id": self.request_id, "status": code.name, **facts}
        if self._key:
            facts["key"] = self._key
        if self.span:
            self.span.end(code, facts)
            facts["trace_id"] = self.span.trace_id
        if is_logged:
            level = logging.ERROR if code in _FAULTS else logging.INFO
            seconds = round(time.perf_counter() - self.started, 4)
            logger.log(level, "A request has ended", extra=fields(**facts, seconds=seconds))
