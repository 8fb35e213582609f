"""The preprocessor's Prometheus metrics."""

import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator, Mapping

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families

from tandem.serving.server import Server
from tandem.telemetry.metrics import Histogram, results_family
from tandem.v1.outputs_pb2 import GenerateResponse

_RELAY_SECONDS = 5.0


class FrontMetrics:
    def __init__(self) -> None:
        self.first_token = Histogram("tandem_first_token_seconds", "From a request's arrival to its first tokens")
        self.inter_token = Histogram("tandem_inter_token_seconds", "Between the steps that gave a request tokens")
        self.preprocess = Histogram("tandem_preprocess_seconds", "Parsing, tokenizing and media, for a request")
        self.total = Histogram("tandem_request_seconds", "From arrival to the end, for a request that succeeded")
        self.prompt_tokens = self.generated_tokens = self.moves = 0

    def read(self, engines_in_use: Callable[[], Mapping[str, bool]]) -> Iterator[Metric]:
        yield from (each.family() for each in (self.first_token, self.inter_token, self.preprocess, self.total))
        yield CounterMetricFamily("tandem_prompt_tokens", "Of requests that succeeded", self.prompt_tokens)
        yield CounterMetricFamily("tandem_generated_tokens", "Of requests that succeeded", self.generated_tokens)
        yield CounterMetricFamily("tandem_moved_requests", "Requests moved from an engine that was lost", self.moves)
        up = GaugeMetricFamily("tandem_link_up", "Whether an engine takes requests", labels=["engine"])
        for address, is_in_use in engines_in_use().items():
            up.add_metric([address], is_in_use)
        yield up


def server_metrics(server: Server) -> Iterator[Metric]:
    """These count the requests for all models together, and those that named none."""
    yield results_family("tandem_requests", server.observer.results)
    yield GaugeMetricFamily("tandem_requests_in_progress", "Requests admitted", server.admission.requests)


class TokenTimer:
    """Times one request's tokens as they come from its engine, however slowly its caller reads them."""

    def __init__(self, metrics: FrontMetrics, arrived_at: float) -> None:
        self._metrics, self._since = metrics, arrived_at
        self._has_tokens = False

    def note(self, response: GenerateResponse) -> None:
        now = time.perf_counter()
        if self._has_tokens:
            self._metrics.inter_token.observe(now - self._since)
        elif response.outputs:
            self._metrics.first_token.observe(now - self._since)
            self._has_tokens = True
        else:
            return
        self._since = now


def relay_metrics(address: str) -> Iterator[Metric]:
    """The metrics of a process that this one started, so that `tandem serve` is one target to scrape."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"http://{address}/metrics", timeout=_RELAY_SECONDS) as page:
            text = page.read().decode()
    except OSError:
        return  # tandem_link_up tells of it.
    yield from (family for family in text_string_to_metric_families(text) if family.name.startswith("tandem_"))


class MetricsPage:
    """Gathers several models' and processes' metrics. A label tells them apart where there is more than one."""

    def __init__(self) -> None:
        self._sources: list[tuple[Callable[[], Iterable[Metric]], dict[str, str]]] = []

    def add(self, read: Callable[[], Iterable[Metric]], labels: dict[str, str]) -> None:
        self._sources.append((read, labels))

    def read(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for read, labels in list(self._sources):
            for family in read():
                whole = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                whole.samples += [sample._replace(labels=sample.labels | labels) for sample in family.samples]
        return families.values()
