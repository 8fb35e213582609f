"""The preprocessor's Prometheus metrics."""

import urllib.request
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families

from preprocess_service.engines.mailbox import Mailbox
from tandem.serving.server import Server
from tandem.telemetry.metrics import Histogram, results_family
from tandem.v1.engine_pb2 import Update

if TYPE_CHECKING:
    from preprocess_service.engines.fleet import Engines

_RELAY_SECONDS = 5.0


class FrontMetrics:
    def __init__(self) -> None:
        self.first_token = Histogram("tandem_first_token_seconds", "From a request's arrival to its first tokens")
        self.inter_token = Histogram("tandem_inter_token_seconds", "Between the steps that gave a request tokens")
        self.preprocess = Histogram("tandem_preprocess_seconds", "Parsing, tokenizing and media, for a request")
        self.total = Histogram("tandem_request_seconds", "From arrival to the end, for a request that succeeded")
        self.prompt_tokens = self.generated_tokens = self.moves = 0

    def time_tokens(self, updates: Iterable[Update], mailboxes: Mapping[int, Mailbox], now: float) -> None:
        """A mailbox that has had no tokens holds its request's arrival, negated; or 0, if it is not to be timed."""
        observe = self.inter_token.observe
        for update in updates:
            mailbox = mailboxes.get(update.handle)
            if mailbox is None:
                continue
            if mailbox.heard_at > 0:
                observe(now - mailbox.heard_at)
            elif not update.response.outputs:
                continue
            elif mailbox.heard_at:
                self.first_token.observe(now + mailbox.heard_at)
            mailbox.heard_at = now

    def read(self, server: Server, engines: "Engines") -> Iterator[Metric]:
        yield from (each.family() for each in (self.first_token, self.inter_token, self.preprocess, self.total))
        yield results_family("tandem_requests", server.observer.results)
        yield GaugeMetricFamily("tandem_requests_in_progress", "Requests admitted", server.admission.requests)
        yield CounterMetricFamily("tandem_prompt_tokens", "Of requests that succeeded", self.prompt_tokens)
        yield CounterMetricFamily("tandem_generated_tokens", "Of requests that succeeded", self.generated_tokens)
        yield CounterMetricFamily("tandem_moved_requests", "Requests moved from an engine that was lost", self.moves)
        up = GaugeMetricFamily("tandem_link_up", "Whether an engine takes requests", labels=["engine"])
        for link in list(engines.links.values()):
            up.add_metric([link.address], link.problem is None)
        yield up


def relay_engine_metrics(address: str) -> Iterator[Metric]:
    """The metrics of this service's own engine, so that `tandem serve` is one target to scrape."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"http://{address}/metrics", timeout=_RELAY_SECONDS) as page:
            text = page.read().decode()
    except OSError:
        return  # tandem_link_up tells of it.
    yield from (family for family in text_string_to_metric_families(text) if family.name.startswith("tandem_"))
