"""Prometheus metrics that are cheap enough for the path of every token, and the port that serves them."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate

import grpc
from prometheus_client import REGISTRY, start_http_server
from prometheus_client.metrics_core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from tandem.errors import StartupError
from tandem.transport import join_address

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 25.0, 60.0, 150.0, 600.0)


class Histogram:
    """For one writing thread, so it needs none of the locks that make the library's several times dearer."""

    def __init__(self, name: str, meaning: str, bounds: Sequence[float] = SECONDS) -> None:
        self._name, self._meaning, self._bounds = name, meaning, bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def family(self) -> Metric:
        names = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        buckets = list(zip(names, accumulate(self._counts), strict=True))
        return HistogramMetricFamily(self._name, self._meaning, buckets, self._sum)


def results_family(name: str, results: Mapping[grpc.StatusCode, int]) -> Metric:
    family = CounterMetricFamily(name, "Requests that have ended, by gRPC status", labels=["status"])
    for code, count in results.items():
        family.add_metric([code.name], count)
    return family


class _OnScrape(Collector):
    def __init__(self, read: Callable[[], Iterable[Metric]]) -> None:
        self._read = read

    def describe(self) -> list[Metric]:
        return []

    def collect(self) -> Iterable[Metric]:
        return self._read()


def publish(read: Callable[[], Iterable[Metric]]) -> None:
    """`read` runs at each scrape, on another thread."""
    REGISTRY.register(_OnScrape(read))


def serve_metrics(host: str, port: int) -> str:
    """Returns the address."""
    try:
        server, _ = start_http_server(port, host.strip("[]"))
    except OSError as error:
        raise StartupError(f"Cannot serve metrics on {join_address(host, port)}: {error.strerror}") from error
    return join_address(host, server.server_port)
