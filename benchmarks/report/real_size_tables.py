"""The tables of the workloads on GGUF files."""

import statistics
from collections.abc import Iterator
from typing import Any

from benchmarks.ratios import Ratio
from benchmarks.report.markdown import figure, table
from benchmarks.report.peer_tables import conditions
from benchmarks.results import Results
from benchmarks.systems.catalog import LLAMA_CPP, TANDEM
from benchmarks.workloads import FILE_WORKLOADS, FileWorkload


def real_sizes(results: Results) -> str:
    rows = (
        [workload.label, *rate_cells(figures, "prompt_rates", LLAMA_CPP), *rate_cells(figures, "rates", LLAMA_CPP)]
        for workload, figures in _measured(results)
    )
    against = [LLAMA_CPP, "Ratio (spread)"]
    heading = ["SmolLM2, in tokens/s", "Prompt: Tandem", *against, "Decoding: Tandem", *against]
    return f"{table(heading, rows)}\n\n{conditions(results, FILE_WORKLOADS)}"


def memory_limit(results: Results) -> str:
    rows = []
    for workload, figures in _measured(results):
        memory, rates = figures["memory"], figures[TANDEM]["rates"]
        limit = workload.requests * memory["bandwidth"] / (memory["file"] + memory["cache"])
        share = Ratio.of(rates, [limit] * len(rates))
        sizes = [f"{memory[part] / 1e9:.2f}" for part in ("file", "cache")]
        rows.append([workload.name, *sizes, figure(memory["bandwidth"] / 1e9), figure(limit), share.in_percent])
    heading = ["Workload", "File, GB", "Cache, GB", "Bandwidth, GB/s", "Limit, tokens/s", "Tandem's share (spread)"]
    return table(heading, rows)


def same_tokens(results: Results) -> str:
    rows = ([workload.name, f"{figures[TANDEM]['shared_tokens']:.0%}"] for workload, figures in _measured(results))
    return table(["Workload", "Tandem's tokens before it first differs from llama.cpp"], rows)


def _measured(results: Results) -> Iterator[tuple[FileWorkload, dict[str, Any]]]:
    return ((workload, results[name]["figures"]) for name, workload in FILE_WORKLOADS.items() if name in results)


def rate_cells(figures: dict[str, Any], key: str, *peers: str) -> list[str]:
    """Tandem's median, and then each peer's with the ratio."""
    own = figures[TANDEM][key]
    cells = [figure(statistics.median(own))]
    for peer in peers:
        cells += [figure(statistics.median(figures[peer][key])), Ratio.of(own, figures[peer][key]).with_verdict]
    return cells
