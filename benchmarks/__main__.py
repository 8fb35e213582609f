"""Measures Tandem, its peers and an earlier Tandem, and rewrites the figures in the docs and README.md."""

import argparse
import shutil
import signal
import sys
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import baseline, families, real_sizes, results
from benchmarks.checks import WrongOutcomeError
from benchmarks.comparison import FAILED, compare
from benchmarks.peers.setup import MissingError, gguf_file
from benchmarks.report.pages import UNMEASURED, tables, write_report
from benchmarks.rounds import progress
from benchmarks.studies import beams, distance, hops, machine, mixed, resident, scaling, stall, start
from benchmarks.systems.catalog import SYSTEMS, TANDEM, System
from benchmarks.systems.process import REPOSITORY, SystemFailedError
from benchmarks.theft import Theft
from benchmarks.workloads import FAMILY_WORKLOADS, FILE_WORKLOADS, WORKLOADS, Workload
from tandem_client import TandemError

FILE_STUDIES: dict[str, Any] = {
    "distance": distance,
    "long-beams": beams.LONG,
    "hybrid-beams": beams.ON_HYBRID,
    "resident": resident,
    "start": start,
}
STUDIES = {"machine": machine, "mixed": mixed, "stall": stall, "hops": hops, "scaling": scaling, **FILE_STUDIES}
# These choose their own systems. Each takes the rounds, and gives its figures.
STANDALONE: dict[str, Callable[[int], dict[str, Any]]] = {
    **{name: partial(real_sizes.measure, workload) for name, workload in FILE_WORKLOADS.items()},
    **{name: partial(families.measure, workload) for name, workload in FAMILY_WORKLOADS.items()},
    **{name: study.measure for name, study in STUDIES.items()},
}
GROUPS = {"real-sizes": list(FILE_WORKLOADS), "families": list(FAMILY_WORKLOADS), "small-models": list(WORKLOADS)}


def names_from(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if unknown := [name for name in text.split(",") if name not in known]:
            raise argparse.ArgumentTypeError(f"no {unknown[0]!r}; choose from {', '.join(known)}")
        chosen = {member for name in text.split(",") for member in GROUPS.get(name, [name])}
        return [name for name in known if name in chosen]

    return parse


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    every = [*WORKLOADS, *STANDALONE]
    described = f"default: {','.join(every)}; or the groups {', '.join(GROUPS)}"
    parser.add_argument("--workloads", type=names_from([*every, *GROUPS]), default=every, help=described)
    described = f"for small-models; default: {','.join(SYSTEMS)}"
    parser.add_argument("--systems", type=names_from(SYSTEMS), default=list(SYSTEMS), help=described)
    parser.add_argument("--rounds", type=int, default=5, help="timed rounds after the warm-up; default: 5")
    parser.add_argument("--results", type=Path, default=REPOSITORY / "benchmarks" / "results.json", help="a JSON file")
    earlier = parser.add_mutually_exclusive_group()
    earlier.add_argument("--baseline", metavar="REV", help="a git revision to run too; default: the latest release")
    earlier.add_argument("--no-baseline", action="store_true", help="run no earlier Tandem")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--baseline-only", action="store_true", help="run no peer and no study, and leave the docs")
    only.add_argument("--no-report", action="store_true", help="leave the docs as they are")
    only.add_argument("--report-only", action="store_true", help="rewrite the docs from the results file")
    only.add_argument("--setup-only", action="store_true", help="install the peers and convert the models")
    flags = parser.parse_args()
    if flags.rounds < 1:
        parser.error("--rounds must be at least 1")
    if "whisper" in flags.workloads and not (flags.report_only or flags.setup_only or shutil.which("espeak-ng")):
        parser.error("whisper needs espeak-ng: install it, or leave whisper out of --workloads")
    if flags.baseline_only:
        flags.workloads = [name for name in flags.workloads if name in WORKLOADS]
        flags.systems = [name for name in flags.systems if SYSTEMS[name].product == TANDEM]
    flags.commit = None if flags.no_baseline else baseline.find_commit(flags.baseline or baseline.LATEST_RELEASE)
    if flags.baseline and not flags.commit:
        parser.error(f"--baseline: this clone has no revision {flags.baseline!r}")
    if flags.baseline_only and not (flags.commit and flags.workloads and flags.systems):
        parser.error("--baseline-only needs a --baseline, a workload in --workloads and Tandem in --systems")
    if not (flags.commit or flags.no_baseline or flags.report_only):
        progress("This clone lacks the latest release, so there is no baseline; name one with --baseline")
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


def make_files(names: list[str]) -> bool:
    """Says whether the GGUF files that these workloads and studies read are all there."""
    try:
        for name in names:
            if name in FILE_WORKLOADS:
                real_sizes.set_up(FILE_WORKLOADS[name])
            elif name in FAMILY_WORKLOADS:
                families.set_up(FAMILY_WORKLOADS[name])
            elif name in FILE_STUDIES:
                for model, kind in FILE_STUDIES[name].FILES:
                    gguf_file(model, kind)
    except MissingError as error:
        progress(f"A GGUF file is missing: {error}")
        return False
    return True


def measure_workloads(workloads: list[Workload], systems: list[System], flags: argparse.Namespace) -> bool:
    """Saves each record as it is made, and says whether nothing failed or was slower than the baseline."""
    sound, theft, against_baseline = True, Theft(), {}
    for name, entries in compare(workloads, systems, flags.rounds):
        if not flags.baseline_only:
            current = {system: entry for system, entry in entries.items() if system in SYSTEMS}
            results.save(flags.results, name, flags.rounds, current)
        if rows := baseline.rows(entries, flags.commit):
            against_baseline[name] = rows
            results.save(flags.results, baseline.record_name(name), flags.rounds, rows)
        theft.warn(name)
        sound &= all(entry.get("absent") != FAILED for entry in entries.values())
    for name, first in against_baseline.items():
        if (rows := baseline.confirm(WORKLOADS[name], first, flags.rounds)) != first:
            results.save(flags.results, baseline.record_name(name), flags.rounds, rows)
            theft.warn(name)
        sound &= baseline.holds(rows)
    return sound


def measure_standalone(names: list[str], rounds: int, path: Path) -> bool:
    """Saves each record as it is made, and says whether nothing failed."""
    sound, theft = True, Theft()
    for name in names:
        progress(f"Measuring {name}")
        try:
            results.save(path, name, rounds, STANDALONE[name](rounds))
        except (MissingError, WrongOutcomeError, SystemFailedError, TandemError) as error:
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
    if flags.commit:
        systems = baseline.with_baseline(systems, flags.commit)
    if not flags.report_only:
        # All of it first, so that no build runs between two timings.
        complete = set_up(workloads, systems) & make_files(flags.workloads)
        if flags.setup_only:
            return int(not complete)
        sound = measure_workloads(workloads, systems, flags)
        standalone = [name for name in flags.workloads if name in STANDALONE]
        sound &= measure_standalone(standalone, flags.rounds, flags.results)
    saved = results.load(flags.results)
    if not flags.baseline_only:
        selected = {name: record for name, record in saved.items() if name in flags.workloads}
        print(*(text for text in tables(selected).values() if text != UNMEASURED), sep="\n\n", end="\n\n")
    if any(system.commit for system in systems):
        print(baseline.summary(saved, workloads))
    if not (flags.no_report or flags.baseline_only):
        write_report(saved, REPOSITORY)
    return int(not sound)


if __name__ == "__main__":
    sys.exit(main())
