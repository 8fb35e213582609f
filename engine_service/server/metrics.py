"""The engine's Prometheus metrics. Most are read when scraped, and cost the loop nothing."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from engine_service.loop.engine import Engine
from engine_service.loop.task import Summary
from engine_service.server.responses import read_load
from tandem.serving.server import Server
from tandem.telemetry.metrics import Histogram, publish, results_family

_TOKENS = {
    "prompt_tokens": "Prompt tokens",
    "cached_tokens": "Prompt tokens that the prefix cache supplied",
    "generated_tokens": "Generated tokens",
    "drafted_tokens": "Tokens that a draft proposed",
    "accepted_tokens": "Drafted tokens that were accepted",
}
_GAUGES = {
    "running_requests": "Requests that hold blocks",
    "waiting_requests": "Requests in the queue",
    "cache_blocks": "The capacity of the KV cache",
    "held_blocks": "Blocks that requests hold",
    "cache_bytes": "The memory that the KV cache occupies",
    "adapter_bytes": "The memory that the loaded adapters of the folder take",
}
_COUNTERS = {
    "steps": "Steps of any model",
    "preemptions": "Times that a request gave up its blocks",
    "restored_blocks": "Blocks that came back from the offloaded tier",
    "adapter_loads": "Times that an adapter of the folder was loaded",
}
_BY_KEY = {
    "requests": "Finished requests",
    "prompt_tokens": "Prompt tokens of finished requests",
    "generated_tokens": "Generated tokens of finished requests",
    "queue_seconds": "The time that finished requests waited for their first step",
}
# Names come from preprocessors, and each is kept for good.
_MOST_KEY_NAMES = 10_000


class EngineMetrics:
    def __init__(self, engine: Engine, server: Server) -> None:
        self._engine, self._server = engine, server
        self._tokens: Counter[str] = Counter()
        self._by_key: dict[str, dict[str, float]] = {}
        self._queue = Histogram("tandem_engine_queue_seconds", "From a request's arrival to its first step")
        self._prefill = Histogram("tandem_engine_prefill_seconds", "From a request's first step to its first logits")
        self._decode = Histogram("tandem_engine_decode_seconds", "From a request's first logits to its end")
        sizes = [2**power for power in range(12)]
        self._batch = Histogram("tandem_engine_batch_sequences", "Sequences in each step that gave tokens", sizes)
        publish(self._read)

    def note_step(self) -> None:
        self._batch.observe(self._engine.resources.host.load)

    def add(self, summary: Summary, key_name: str) -> None:
        if key_name and (key_name in self._by_key or len(self._by_key) < _MOST_KEY_NAMES):
            totals = self._by_key.setdefault(key_name, dict.fromkeys(_BY_KEY, 0.0))
            amounts = 1, summary.usage.prompt_tokens, summary.generated_tokens, summary.queue_seconds
            for name, amount in zip(_BY_KEY, amounts, strict=True):
                totals[name] += amount
        self._tokens.update(vars(summary.usage), generated_tokens=summary.generated_tokens)
        self._queue.observe(summary.queue_seconds)
        self._prefill.observe(summary.prefill_seconds)
        self._decode.observe(summary.decode_seconds)

    def _read(self) -> Iterator[Metric]:
        yield from (each.family() for each in (self._queue, self._prefill, self._decode, self._batch))
        yield results_family("tandem_engine_requests", self._server.observer.results)
        yield from self._read_by_key()
        load = read_load(self._engine)
        for name, meaning in _GAUGES.items():
            yield GaugeMetricFamily(f"tandem_engine_{name}", meaning, getattr(load, name))
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"tandem_engine_{name}", meaning, getattr(load, name))
        for name, meaning in _TOKENS.items():
            yield CounterMetricFamily(f"tandem_engine_{name}", f"{meaning}, of finished requests", self._tokens[name])

    def _read_by_key(self) -> Iterator[Metric]:
        by_key = self._by_key.copy()
        for name, meaning in _BY_KEY.items():
            counter = CounterMetricFamily(f"tandem_engine_key_{name}", f"{meaning}, by API key", labels=["key"])
            for key_name, totals in by_key.items():
                counter.add_metric([key_name], totals[name])
            yield counter
        waiting = Counter(dict.fromkeys(by_key, 0))
        for claim, count in self._engine.scheduler.waiting.counts():
            waiting[claim.name] += count
        gauge = GaugeMetricFamily("tandem_engine_key_waiting_requests", "Queued requests, by API key", labels=["key"])
        for key_name in filter(None, waiting):
            gauge.add_metric([key_name], waiting[key_name])
        yield gauge
