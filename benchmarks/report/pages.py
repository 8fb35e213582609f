"""Rewrites the marked regions of docs/performance.md and README.md, and the plot."""

from pathlib import Path

from benchmarks.report import peer_tables, study_tables
from benchmarks.report.markdown import replace_region
from benchmarks.report.plot import save_plot
from benchmarks.report.standings import standings
from benchmarks.results import Results
from benchmarks.workloads import WORKLOADS

UNMEASURED = "Not measured yet: run `make bench`."
PLOT = "performance.svg"

_PEER_TABLES = (peer_tables.ratios, peer_tables.rates, peer_tables.outputs, peer_tables.versions)
_STUDY_TABLES = (study_tables.machine, study_tables.mixed, study_tables.stall, study_tables.hops, study_tables.scaling)


def tables(results: Results) -> dict[str, str]:
    """By the name of their region."""
    documented = {*WORKLOADS, *(make.__name__ for make in _STUDY_TABLES)}
    results = {name: record for name, record in results.items() if name in documented}
    compared = not WORKLOADS.keys().isdisjoint(results)
    regions = {make.__name__: make(results) if compared else UNMEASURED for make in _PEER_TABLES}
    return regions | {
        make.__name__: make(results) if make.__name__ in results else UNMEASURED for make in _STUDY_TABLES
    }


def write_report(results: Results, root: Path) -> None:
    regions = tables(results) | {"plot": ""}
    if ranked := standings(results):
        processors = dict.fromkeys(results[each.workload.name]["processor"] for each in ranked)
        save_plot(ranked, "; ".join(processors), root / "docs" / PLOT)
        regions["plot"] = f"![Tandem's speed as a multiple of the best peer's]({PLOT})"
        _rewrite(root / "README.md", {"headline": peer_tables.headline(results)})
    _rewrite(root / "docs" / "performance.md", regions)


def _rewrite(path: Path, regions: dict[str, str]) -> None:
    text = path.read_text(encoding="utf-8")
    for name, content in regions.items():
        text = replace_region(text, name, content)
    path.write_text(text, encoding="utf-8")
