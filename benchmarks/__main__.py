"""Measures Tandem and its peers, and rewrites the figures in docs/performance.md and README.md."""

import argparse
import shutil
import signal
import sys
from collections.abc import Callable, Collection
from pathlib import Path

from benchmarks import results
from benchmarks.checks import WrongOutcomeError
from benchmarks.comparison import FAILED, compare
from benchmarks.peers.setup import MissingError
from benchmarks.report.pages import UNMEASURED, tables, write_report
from benchmarks.rounds import progress
from benchmarks.studies import hops, machine, mixed, scaling, stall
from benchmarks.systems.catalog import SYSTEMS, System
from benchmarks.systems.process import REPOSITORY, SystemFailedError
from benchmarks.theft import Theft
from benchmarks.workloads import WORKLOADS, Workload
from tandem_client import TandemError

STUDIES = {"machine": machine, "mixed": mixed, "stall": stall, "hops": hops, "scaling": scaling}


def names_from(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if unknown := [name for name in text.split(",") if name not in known]:
            raise argparse.ArgumentTypeError(f"no {unknown[0]!r}; choose from {', '.join(known)}")
        return [name for name in known if name in text.split(",")]

    return parse


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    for flag, known in (("--workloads", [*WORKLOADS, *STUDIES]), ("--systems", list(SYSTEMS))):
        parser.add_argument(flag, type=names_from(known), default=known, help=f"default: {','.join(known)}")
    parser.add_argument("--rounds", type=int, default=5, help="timed rounds after the warm-up; default: 5")
    parser.add_argument("--results", type=Path, default=REPOSITORY / "benchmarks" / "results.json", help="a JSON file")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--no-report", action="store_true", help="leave the docs as they are")
    only.add_argument("--report-only", action="store_true", help="rewrite the docs from the results file")
    only.add_argument("--setup-only", action="store_true", help="install the peers and convert the models")
    flags = parser.parse_args()
    if flags.rounds < 1:
        parser.error("--rounds must be at least 1")
    if "whisper" in flags.workloads and not (flags.report_only or flags.setup_only or shutil.which("espeak-ng")):
        parser.error("whisper needs espeak-ng: install it, or leave whisper out of --workloads")
    return flags


def set_up(workloads: list[Workload], systems: list[System]) -> bool:
    """Says whether every peer is there."""
    complete = True
    for system in systems:
        try:
            for workload in workloads:
                if not system.absence(workload):
                    system.set_up(workload.model)
        except MissingError as error:
            complete = False
            progress(f"{system.name} is missing: {error}")
    return complete


def measure(workloads: list[Workload], systems: list[System], studies: list[str], rounds: int, path: Path) -> bool:
    """Saves each record as it is made, and says whether nothing failed."""
    sound, theft = True, Theft()
    for name, entries in compare(workloads, systems, rounds):
        results.save(path, name, rounds, entries)
        theft.warn(name)
        sound &= all(entry.get("absent") != FAILED for entry in entries.values())
    for name in studies:
        progress(f"Measuring {name}")
        try:
            results.save(path, name, rounds, STUDIES[name].measure(rounds))
        except (WrongOutcomeError, SystemFailedError, TandemError) as error:
            progress(f"{name} failed: {error}")
            sound = False
        theft.warn(name)
    return sound


def main() -> int:
    flags = parse_flags()
    # Unwinds, so that no frozen server is left behind.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    workloads = [WORKLOADS[name] for name in flags.workloads if name in WORKLOADS]
    systems, sound = [SYSTEMS[name] for name in flags.systems], True
    if not flags.report_only:
        # All of it first, so that no build runs between two timings.
        complete = set_up(workloads, systems)
        if flags.setup_only:
            return int(not complete)
        studies = [name for name in flags.workloads if name in STUDIES]
        sound = measure(workloads, systems, studies, flags.rounds, flags.results)
    saved = results.load(flags.results)
    selected = {name: record for name, record in saved.items() if name in flags.workloads}
    print(*(text for text in tables(selected).values() if text != UNMEASURED), sep="\n\n")
    if not flags.no_report:
        write_report(saved, REPOSITORY)
    return int(not sound)


if __name__ == "__main__":
    sys.exit(main())
