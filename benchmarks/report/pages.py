"""Rewrites the marked regions of docs/performance.md, docs/measurements.md and README.md, and the plot."""

from pathlib import Path

from benchmarks.report import family_tables, file_study_tables, peer_tables, real_size_tables, study_tables
from benchmarks.report.markdown import replace_region
from benchmarks.report.plot import save_plot
from benchmarks.report.standings import standings
from benchmarks.results import Results
from benchmarks.workloads import FAMILY_WORKLOADS, FILE_WORKLOADS, GGUF_WORKLOADS, WORKLOADS

UNMEASURED = "Not measured yet: run `make bench`."
PLOT = "performance.svg"

# The tables that a set of workloads fills. A region is named after its function.
_WORKLOAD_TABLES = [
    ({*FILE_WORKLOADS}, [real_size_tables.real_sizes, real_size_tables.memory_limit, real_size_tables.same_tokens]),
    ({*WORKLOADS}, [peer_tables.ratios, peer_tables.rates, peer_tables.outputs]),
    ({*FAMILY_WORKLOADS}, [family_tables.families, family_tables.active_weights_limit]),
    ({*GGUF_WORKLOADS, *WORKLOADS}, [peer_tables.flash_attention, peer_tables.versions]),
]
_STUDY_TABLES = (study_tables.machine, study_tables.mixed, study_tables.stall, study_tables.hops, study_tables.scaling)
_FILE_STUDY_TABLES = {
    "distance": file_study_tables.distance,
    "long-beams": file_study_tables.beams,
    "hybrid-beams": file_study_tables.beams,
    "resident": file_study_tables.resident,
    "start": file_study_tables.start,
}


def tables(results: Results) -> dict[str, str]:
    """By the name of their region."""
    regions = {
        make.__name__: UNMEASURED if workloads.isdisjoint(results) else make(results)
        for workloads, makers in _WORKLOAD_TABLES
        for make in makers
    }
    for make in _STUDY_TABLES:
        name = make.__name__
        measured_on = peer_tables.conditions(results, [name])
        regions[name] = f"{make(results)}\n\n{measured_on}" if name in results else UNMEASURED
    for name, make_from_figures in _FILE_STUDY_TABLES.items():
        record = results.get(name)
        regions[name] = (
            f"{make_from_figures(record['figures'])}\n\nMeasured on {record['processor']}." if record else UNMEASURED
        )
    return regions


def write_report(results: Results, root: Path) -> None:
    regions = tables(results) | {"plot": ""}
    headlines = [] if FILE_WORKLOADS.keys().isdisjoint(results) else [regions["real_sizes"]]
    if ranked := standings(results):
        processors = dict.fromkeys(results[each.workload.name]["processor"] for each in ranked)
        save_plot(ranked, "; ".join(processors), root / "docs" / PLOT)
        regions["plot"] = f"![Tandem's speed as a multiple of the best peer's]({PLOT})"
        headlines.append(peer_tables.headline(results))
    if headlines:
        _rewrite(root / "README.md", {"headline": "\n\n".join(headlines)})
    for page in ("performance.md", "measurements.md"):
        _rewrite(root / "docs" / page, regions)


def _rewrite(path: Path, regions: dict[str, str]) -> None:
    text = path.read_text(encoding="utf-8")
    for name, content in regions.items():
        text = replace_region(text, name, content)
    path.write_text(text, encoding="utf-8")
