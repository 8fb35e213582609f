"""The tables that compare systems."""

import statistics
from collections.abc import Callable, Iterable
from typing import Any

from benchmarks.report.markdown import NOT_RUN, figure, table
from benchmarks.report.standings import rates_of, standing, standings
from benchmarks.results import Results
from benchmarks.systems.catalog import LLAMA_CPP, PRECISIONS, SYSTEMS
from benchmarks.workloads import GGUF_WORKLOADS, WORKLOADS


def conditions(results: Results, names: Iterable[str]) -> str:
    """Names the processor, and says which figures are whose if the runs differ."""
    groups: dict[tuple[str, int], list[str]] = {}
    for name in names:
        if record := results.get(name):
            groups.setdefault((record["processor"], record["rounds"]), []).append(f"`{name}`")
    return " ".join(
        f"Measured on {processor}, in {rounds} round{'s' * (rounds > 1)}"
        + (f": {', '.join(members)}." if len(groups) > 1 else ".")
        for (processor, rounds), members in groups.items()
    )


def headline(results: Results) -> str:
    compared = {name: results[name] for name in WORKLOADS if name in results}
    rows = []
    for name in compared:
        cells = [f"{name} ({WORKLOADS[name].unit})"]
        for precision in PRECISIONS:
            if each := standing(results, WORKLOADS[name], precision):
                cells += [figure(each.rate), each.phrase]
            else:
                own = rates_of(results, name, f"tandem-{precision}")
                cells += [figure(statistics.median(own)) if own else NOT_RUN, "no comparison"]
        rows.append(cells)
    heading = ["Workload", *(cell for name in PRECISIONS for cell in (f"`{name}`", "Against the best peer (spread)"))]
    return f"{table(heading, rows)}\n\n{conditions(results, WORKLOADS)}"


def ratios(results: Results) -> str:
    rows = (
        [
            each.workload.name,
            f"`{each.precision}`",
            figure(each.rate),
            f"{figure(each.peer_rate)} ({each.peer})",
            f"{each.ratio}{each.remarks}",
        ]
        for each in standings(results)
    )
    heading = ["Workload", "Precision", "Tandem", "Best peer", "Ratio (spread)"]
    return f"{conditions(results, WORKLOADS)}\n\n{table(heading, rows)}"


def rates(results: Results) -> str:
    def cell(entry: dict[str, Any]) -> str:
        middle = statistics.median(entry["rates"])
        return f"{figure(middle)} ±{(max(entry['rates']) - min(entry['rates'])) / 2 / middle:.0%}"

    return _by_system(results, cell)


def outputs(results: Results) -> str:
    def cell(entry: dict[str, Any]) -> str:
        if "word_errors" in entry:
            return f"{entry['word_errors']:.1%} errors"
        return f"{entry['shared_tokens']:.0%}" if "shared_tokens" in entry else "no reference"

    return _by_system(results, cell)


def versions(results: Results) -> str:
    found: dict[str, set[str]] = {}
    for workload in results.keys() & {*WORKLOADS, *GGUF_WORKLOADS}:
        for name, entry in results[workload]["figures"].items():
            if "about" in entry:
                product = SYSTEMS[name].product if workload in WORKLOADS else name
                found.setdefault(product, set()).add(entry["about"])
    return table(["System", "Version"], ([product, "; ".join(sorted(found[product]))] for product in sorted(found)))


def flash_attention(results: Results) -> str:
    rows = (
        [workload, system, entry.get("flash_attention", "on; off was not tried")]
        for workload in (*GGUF_WORKLOADS, *WORKLOADS)
        for system, entry in results.get(workload, {}).get("figures", {}).items()
        if system.startswith(LLAMA_CPP) and "rates" in entry
    )
    return table(["Workload", "System", "Flash attention"], rows)


def _by_system(results: Results, cell: Callable[[dict[str, Any]], str]) -> str:
    names = [name for name in WORKLOADS if name in results]
    rows = []
    for system in SYSTEMS.values():
        entries = (results[name]["figures"].get(system.name, {"absent": NOT_RUN}) for name in names)
        rows.append([system.label, *(entry.get("absent") or cell(entry) for entry in entries)])
    return table(["System", *names], rows)
