"""OpenTelemetry spans. A request has a few, and a token none. Imported only when tracing is on."""

import os
import time
from collections.abc import Mapping

import grpc
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

_W3C = TraceContextTextMapPropagator()
# Also bounds how long a collector that is down can delay an exit.
_EXPORT_SECONDS = 3


class RequestSpan:
    def __init__(self, tracer: trace.Tracer, name: str, traceparent: str) -> None:
        self._tracer, self._phase_start = tracer, time.time_ns()
        parent = _W3C.extract({"traceparent": traceparent})
        self._span = tracer.start_span(name, parent, trace.SpanKind.SERVER, start_time=self._phase_start)
        self._context = trace.set_span_in_context(self._span)

    @property
    def trace_id(self) -> str:
        return trace.format_trace_id(self._span.get_span_context().trace_id)

    @property
    def traceparent(self) -> str:
        carrier: dict[str, str] = {}
        _W3C.inject(carrier, self._context)
        return carrier.get("traceparent", "")

    def add_phase(self, name: str, seconds: float) -> None:
        """Records a child that began where the one before it ended."""
        start, self._phase_start = self._phase_start, self._phase_start + int(seconds * 1e9)
        self._tracer.start_span(name, self._context, start_time=start).end(self._phase_start)

    def add_event(self, name: str, **attributes: str) -> None:
        self._span.add_event(name, attributes)

    def end(self, code: grpc.StatusCode, attributes: Mapping[str, str | int | float]) -> None:
        self._span.set_attributes({f"tandem.{name}": value for name, value in attributes.items()})
        if code not in (grpc.StatusCode.OK, grpc.StatusCode.CANCELLED):
            self._span.set_status(trace.StatusCode.ERROR, code.name)
        self._span.end()


class Tracer:
    """The SDK's own OTEL_ variables set sampling, headers and certificates."""

    def __init__(self, service: str, endpoint: str) -> None:
        resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME", service)})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint, timeout=_EXPORT_SECONDS)))
        self._tracer = self._provider.get_tracer("tandem")

    def start(self, name: str, traceparent: str) -> RequestSpan:
        return RequestSpan(self._tracer, name, traceparent)

    def close(self) -> None:
        self._provider.shutdown()
