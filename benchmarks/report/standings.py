"""Tandem against the best peer of its class."""

import statistics
from dataclasses import dataclass

from benchmarks.ratios import FASTER, Ratio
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
    ratio: Ratio
    # False if a peer that could have been faster was missing, failed or left out.
    complete: bool

    @property
    def remarks(self) -> str:
        """What keeps the ratio from being a plain win, to follow it."""
        verdict = "" if self.ratio.verdict == FASTER else f", {self.ratio.verdict}"
        return verdict + ("" if self.complete else ", a peer is absent")

    @property
    def phrase(self) -> str:
        return f"{self.ratio} {self.peer}{self.remarks}"


def rates_of(results: Results, workload: str, system: str) -> list[float]:
    """One a round, or none if the system did not run."""
    return results.get(workload, {}).get("figures", {}).get(system, {}).get("rates", [])


def standing(results: Results, workload: Workload, precision: str) -> Standing | None:
    peers = [
        system
        for system in SYSTEMS.values()
        if system.precision == precision and system.product != TANDEM and not system.absence(workload)
    ]
    measured = {peer.product: rates for peer in peers if (rates := rates_of(results, workload.name, peer.name))}
    own = rates_of(results, workload.name, f"tandem-{precision}")
    if not own or not measured:
        return None
    best = max(measured, key=lambda peer: statistics.median(measured[peer]))
    return Standing(
        workload,
        precision,
        rate=statistics.median(own),
        peer=best,
        peer_rate=statistics.median(measured[best]),
        ratio=Ratio.of(own, measured[best]),
        complete=len(measured) == len(peers),
    )


def standings(results: Results) -> list[Standing]:
    found = (standing(results, workload, precision) for precision in PRECISIONS for workload in WORKLOADS.values())
    return [each for each in found if each]
