"""The tables of the hybrid and the mixture."""

from benchmarks.ratios import Ratio
from benchmarks.report.markdown import figure, table
from benchmarks.report.peer_tables import conditions
from benchmarks.report.real_size_tables import rate_cells
from benchmarks.results import Results
from benchmarks.systems.catalog import LLAMA_CPP, TANDEM, TRANSFORMERS
from benchmarks.workloads import FAMILY_WORKLOADS

_PHASES = {"Prompt": "prompt_rates", "Decoding": "rates"}
_PEERS = (LLAMA_CPP, TRANSFORMERS)


def families(results: Results) -> str:
    rows = (
        [name, phase, *rate_cells(results[name]["figures"], key, *_PEERS)]
        for name in FAMILY_WORKLOADS
        if name in results
        for phase, key in _PHASES.items()
    )
    heading = ["Workload", "Tokens/s", TANDEM, *(cell for peer in _PEERS for cell in (peer, "Ratio (spread)"))]
    return f"{table(heading, rows)}\n\n{conditions(results, FAMILY_WORKLOADS)}"


def active_weights_limit(results: Results) -> str:
    rows = []
    for name, workload in FAMILY_WORKLOADS.items():
        if name in results and workload.requests == 1:
            figures = results[name]["figures"]
            active, bandwidth = figures["memory"]["active"], figures["memory"]["bandwidth"]
            rates, limit = figures[TANDEM]["rates"], bandwidth / active
            share = Ratio.of(rates, [limit] * len(rates))
            rows.append([name, f"{active / 1e9:.2f}", figure(bandwidth / 1e9), figure(limit), share.in_percent])
    return table(
        ["Workload", "Active weights, GB", "Bandwidth, GB/s", "Limit, tokens/s", "Tandem's share (spread)"], rows
    )
