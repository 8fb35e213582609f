"""The working tree against the baseline: Tandem at an earlier commit. None of this goes into the docs."""

import statistics
import subprocess
from dataclasses import asdict, replace
from typing import Any

from benchmarks.comparison import Entry, compare
from benchmarks.ratios import FASTER, LEVEL, SLOWER, Ratio
from benchmarks.report.markdown import figure, table
from benchmarks.results import Results
from benchmarks.rounds import progress
from benchmarks.systems.catalog import PRECISIONS, SYSTEMS, TANDEM, System
from benchmarks.systems.process import REPOSITORY
from benchmarks.workloads import Workload

LATEST_RELEASE = "8330838373753f40acfea72bdc9349783c560063"
NOT_COMPARED = "not compared"

# For one workload and precision: both sides' rates, their ratio and the verdict.
Row = dict[str, Any]


def find_commit(revision: str) -> str | None:
    command = ["git", "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}"]
    try:
        return subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def with_baseline(systems: list[System], commit: str) -> list[System]:
    """Puts the baseline next to Tandem in each precision, so that the two meet the machine in the same state."""
    joined = []
    for system in systems:
        joined.append(system)
        if system.product == TANDEM:
            joined.append(replace(system, name=f"baseline-{system.precision}", commit=commit))
    return joined


def record_name(workload: str) -> str:
    return f"{workload} against the baseline"


def rows(entries: dict[str, Entry], commit: str) -> dict[str, Row]:
    """By precision, from a workload's entries."""
    return {
        precision: {"commit": commit} | _row(entries[f"tandem-{precision}"], entries[f"baseline-{precision}"])
        for precision in PRECISIONS
        if f"baseline-{precision}" in entries
    }


def confirm(workload: Workload, first: dict[str, Row], rounds: int) -> dict[str, Row]:
    """Measures each slower row again, on new servers and in twice the rounds, and takes that verdict.

    One row in 32 looks slower by chance, so among 14 rows a third of all runs would fail without this.
    """
    confirmed = dict(first)
    for precision, row in first.items():
        if row["verdict"] == SLOWER:
            progress(f"{workload.name} looks slower than the baseline in {precision}; measuring it again")
            pair = with_baseline([SYSTEMS[f"tandem-{precision}"]], row["commit"])
            entries = dict(compare([workload], pair, 2 * rounds))[workload.name]
            confirmed[precision] = rows(entries, row["commit"])[precision] | {"first_ratio": row["ratio"]}
    return confirmed


def holds(by_precision: dict[str, Row]) -> bool:
    return all(row["verdict"] in (FASTER, LEVEL) for row in by_precision.values())


def summary(results: Results, workloads: list[Workload]) -> str:
    lines = [
        [workload.name, precision, row["commit"][:7], *_cells(row)]
        for workload in workloads
        for precision, row in results.get(record_name(workload.name), {}).get("figures", {}).items()
    ]
    heading = ["Workload", "Precision", "Commit", "Working tree", "Baseline", "Ratio (spread)", "Rounds", "Verdict"]
    return table(heading, lines) if lines else ""


def _row(own: Entry, baseline: Entry) -> Row:
    if "absent" in own or "absent" in baseline:
        return {"verdict": NOT_COMPARED}
    ratio = Ratio.of(own["rates"], baseline["rates"])
    return {
        "rates": own["rates"],
        "baseline_rates": baseline["rates"],
        "ratio": asdict(ratio),
        "verdict": ratio.verdict,
    }


def _cells(row: Row) -> list[str]:
    if row["verdict"] == NOT_COMPARED:
        return ["", "", "", "", NOT_COMPARED]
    ratio = Ratio(**row["ratio"])
    rates = [figure(statistics.median(row[side])) for side in ("rates", "baseline_rates")]
    first = f"; at first {Ratio(**row['first_ratio'])}" if "first_ratio" in row else ""
    return [*rates, str(ratio), str(ratio.rounds), row["verdict"] + first]
