"""Measures Tandem and its peers, and rewrites the figures in docs/performance.md and README.md."""

import argparse
import signal
import statistics
import sys
from collections.abc import Callable, Collection
from pathlib import Path

from benchmarks import results
from benchmarks.comparison import compare
from benchmarks.systems.catalog import SYSTEMS
from benchmarks.workloads import WORKLOADS


def names_from(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if unknown := [name for name in text.split(",") if name not in known]:
            raise argparse.ArgumentTypeError(f"unknown: {', '.join(unknown)}; choose from {', '.join(known)}")
        return [name for name in known if name in text.split(",")]

    return parse


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--workloads", type=names_from(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--systems", type=names_from(SYSTEMS), default=list(SYSTEMS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results.json"))
    parser.add_argument("--no-report", action="store_true")
    flags = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    workloads, systems = [WORKLOADS[name] for name in flags.workloads], [SYSTEMS[name] for name in flags.systems]
    for name, entries in compare(workloads, systems, flags.rounds):
        results.save(flags.results, name, flags.rounds, entries)
        for system, entry in entries.items():
            print(name, system, entry.get("absent") or f"{statistics.median(entry['rates']):.1f}", flush=True)


if __name__ == "__main__":
    main()
