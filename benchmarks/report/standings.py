"""Tandem against the best peer of its class."""

import statistics
from dataclasses import dataclass

from benchmarks.results import Results
from benchmarks.systems.catalog import PRECISIONS, SYSTEMS, TANDEM
from benchmarks.workloads import WORKLOADS, Workload


@dataclass(frozen=True)
class Standing:
    workload: Workload
    precision: str
    rate: float
    peer: str
    peer_rate: float
    # False if a peer that could have been faster was missing, failed or left out.
    complete: bool

    @property
    def ratio(self) -> float:
        return self.rate / self.peer_rate

    @property
    def target(self) -> float:
        return self.workload.targets[self.precision]

    @property
    def verdict(self) -> str:
        if self.ratio < 1:
            return "**missed, and slower**"
        if self.ratio < self.target:
            return "**missed**"
        return "met" if self.complete else "unproven: a peer is absent"


def median_rate(results: Results, workload: str, system: str) -> float | None:
    rates = results.get(workload, {}).get("figures", {}).get(system, {}).get("rates")
    return statistics.median(rates) if rates else None


def standing(results: Results, workload: Workload, precision: str) -> Standing | None:
    peers = [
        system
        for system in SYSTEMS.values()
        if system.precision == precision and system.product != TANDEM and not system.absence(workload)
    ]
    rates = {peer.product: rate for peer in peers if (rate := median_rate(results, workload.name, peer.name))}
    own = median_rate(results, workload.name, f"tandem-{precision}")
    if not own or not rates:
        return None
    best = max(rates, key=rates.__getitem__)
    return Standing(workload, precision, own, best, rates[best], len(rates) == len(peers))


def standings(results: Results) -> list[Standing]:
    found = (standing(results, workload, precision) for precision in PRECISIONS for workload in WORKLOADS.values())
    return [each for each in found if each]
