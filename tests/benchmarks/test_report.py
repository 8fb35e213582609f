"""The report, from made-up results."""

import shutil
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import pytest

from benchmarks import results
from benchmarks.report.pages import UNMEASURED, tables, write_report
from benchmarks.systems.process import REPOSITORY

PAGES = ("performance.md", "measurements.md")
README = "Before\n<!-- headline -->\nstale\n<!-- /headline -->\nAfter\n"


def record(figures: dict[str, Any]) -> dict[str, Any]:
    return {"processor": "2 cores of Abacus", "rounds": 5, "figures": figures}


def timed(*rates: float) -> dict[str, Any]:
    """Five rounds; a lone rate stands for all of them."""
    return {"about": "1.0", "rates": list(rates) * (5 // len(rates))}


def case(requests: int, operations: float, seconds: float) -> dict[str, float]:
    sizes = {"prompt_tokens": 128, "idle_bytes": 1e9, "peak_bytes": 2e9}
    return {"requests": requests, "operations": operations, "seconds": seconds, **sizes}


def pages(root: Path) -> str:
    return "".join((root / "docs" / page).read_text() for page in PAGES)


RESULTS = {
    "1.7b-batch": record(
        {
            "Tandem": timed(100, 110, 120, 90, 100) | {"prompt_rates": [300] * 5, "shared_tokens": 0.5},
            "llama.cpp": timed(95) | {"prompt_rates": [75] * 5, "flash_attention": "on for prompts, off for decoding"},
            "memory": {"bandwidth": 30e9, "file": 1e9, "cache": 0.2e9},
        }
    )
    | {"processor": "4 cores of Slide Rule"},
    "distance": record({"A-Q4_0": {"tokens": 2000, "tandem": 0.01, "flash_on": 0.03, "flash_off": 0.02}}),
    "long-beams": record({"one": [0.02] * 5, "beams": [0.03] * 5}),
    "hybrid-beams": record({"one": [0.01] * 5, "beams": [0.018] * 5}),
    "mixture": record(
        {
            "Tandem": timed(120) | {"prompt_rates": [900] * 5},
            "llama.cpp": timed(150) | {"prompt_rates": [300] * 5, "flash_attention": "on for prompts, on for decoding"},
            "transformers": timed(10) | {"prompt_rates": [200] * 5},
            "memory": {"bandwidth": 45e9, "active": 0.3e9},
        }
    ),
    "resident": record(
        {"overhead": 3e8, "files": {"A-Q4_0": {"file": 1e9, "cache": 5e7, "steady": 1.4e9, "peak": 1.55e9}}}
    ),
    "start": record({"serving": [5, 7, 6], "first_token": [6, 9, 7]}),
    "single": record(
        {
            "tandem-exact": timed(90, 130, 140, 130, 130),
            "transformers": timed(20),
            "llama.cpp-f16": timed(100),
            "openvino-f16": timed(50),
            "ctranslate2-float32": timed(30),
            "tandem-int8": timed(150),
            "llama.cpp-q8_0": timed(200),
        }
    ),
    "beam": record(
        {
            "tandem-exact": timed(60),
            "transformers": timed(10),
            "llama.cpp-f16": {"absent": "has none"},
            "openvino-f16": {"absent": "missing"},
            "tandem-int8": timed(60, 64, 56, 60, 60),
            "openvino-q8_0": timed(30),
            "ctranslate2-int8": timed(40),
        }
    ),
    "machine": record(
        {"peaks": {"bytes": 52e9, "float32": 1e11, "int8": 4e11}, "work_a_token": {"single": {"weights": 1e8}}}
    ),
    "hops": record({"single, exact": {"engine": [100, 200, 100, 100, 100], "both hops": [90, 160, 90, 95, 90]}}),
    "scaling": record({"requests": [case(16, 1, 2), case(160, 10, 22)]}),
    "stall": record(
        {"usual_gap": 0.02, "longest_gap": 2, "prefill": 2, "tokens_meanwhile": 1, "step_tokens": 256, "chunks": 4}
    ),
    "mixed": record(
        {"together": 90, "apart": 100, "requests": 5, "arrival_rate": 1, "poisson": 60, "latency": {"All": [1] * 4}}
    ),
}


@pytest.fixture
def root(tmp_path: Path) -> Path:
    (tmp_path / "docs").mkdir()
    for page in PAGES:
        shutil.copy(REPOSITORY / "docs" / page, tmp_path / "docs")
    (tmp_path / "README.md").write_text(README)
    return tmp_path


@pytest.mark.parametrize(
    "row",
    [
        "| single | `exact` | 130 | 100 (llama.cpp) | 1.30× (0.90–1.40), level |",
        "| single | `int8` | 150 | 200 (llama.cpp) | 0.75× (0.75–0.75), slower, a peer is absent |",
        "| beam | `int8` | 60.0 | 40.0 (CTranslate2) | 1.50× (1.40–1.60) |",
        "| beam | `exact` | 60.0 | 10.0 (transformers) | 6.00× (6.00–6.00), a peer is absent |",
        "| llama.cpp, f16 | 100 ±0% | has none |",
        "| OpenVINO GenAI, f16 | 50.0 ±0% | missing |",
        "| single | `exact` | Memory | 26.0 GB/s | 50% (35%–54%) |",
        "| single, exact | 100 | 90.0 | 0.90× (0.80–0.95), slower |",
        "| 10.0× | 11.0× | 1.0× |\n",
        "| 4 of 256 tokens | 1 |\n",
        "| 90.0 | 100 | 90% |\n",
        "Measured on 2 cores of Abacus, in 5 rounds.",
        "| 1.7B Q4_K_M, 8 prompts of 128 | 300 | 75.0 | 4.00× (4.00–4.00) | 100 | 95.0 | 1.05× (0.95–1.26), level |",
        "| 1.7b-batch | 1.00 | 0.20 | 30.0 | 200 | 50% (45%–60%) |",
        "| 1.7b-batch | llama.cpp | on for prompts, off for decoding |",
        "| A-Q4_0 | 2,000 | 0.0100 | 0.0300 | 0.0200 |",
        "| 20.0 ms | 30.0 ms | 1.50× (1.50–1.50) |",
        "| 10.0 ms | 18.0 ms | 1.80× (1.80–1.80) |",
        "| mixture | Decoding | 120 | 150 | 0.80× (0.80–0.80), slower | 10.0 | 12.00× (12.00–12.00) |",
        "| mixture | 0.30 | 45.0 | 150 | 80% (80%–80%) |",
        "| A-Q4_0 | 1,000 MB | 50 MB | 1,400 MB (105%) | 1,550 MB (120%) |",
        "| 6.0 s (5.0–7.0) | 7.0 s (6.0–9.0) |",
    ],
)
def test_the_page_shows_wins_losses_and_absences(root: Path, row: str) -> None:
    write_report(RESULTS, root)
    assert row in pages(root)


def test_only_the_marked_regions_change(root: Path) -> None:
    write_report({}, root)
    blank = pages(root)
    assert blank.count(UNMEASURED) == len(tables({}))
    write_report(RESULTS, root)
    assert UNMEASURED not in pages(root)
    readme = (root / "README.md").read_text()
    assert readme.startswith("Before\n<!-- headline -->\n|") and readme.endswith("<!-- /headline -->\nAfter\n")
    assert "stale" not in readme and "1.30× (0.90–1.40) llama.cpp, level" in readme and "Abacus" in readme
    write_report({}, root)
    assert pages(root) == blank


def test_the_headline_leads_with_real_sizes_and_names_the_processor_of_each_table(root: Path) -> None:
    write_report(RESULTS, root)
    readme = (root / "README.md").read_text()
    places = [readme.index(text) for text in ("1.7B Q4_K_M", "Slide Rule", "| single", "Abacus")]
    assert places == sorted(places)


def test_a_readme_without_markers_is_left_alone(root: Path) -> None:
    (root / "README.md").write_text("No figures\n")
    write_report(RESULTS, root)
    assert (root / "README.md").read_text() == "No figures\n"


def test_the_plot_labels_each_ratio(root: Path) -> None:
    write_report(RESULTS, root)
    labels = set(ElementTree.parse(root / "docs" / "performance.svg").getroot().itertext())
    assert {"1.30× (0.90–1.40) llama.cpp, level", "1.50× (1.40–1.60) CTranslate2", "2 cores of Abacus"} <= labels


def test_saving_replaces_one_workload_and_keeps_the_others(tmp_path: Path) -> None:
    path = tmp_path / "results.json"
    results.save(path, "single", 1, {"transformers": timed(1)})
    results.save(path, "beam", 1, {"transformers": timed(2)})
    results.save(path, "single", 1, {"tandem-exact": timed(3)})
    figures = {name: saved["figures"] for name, saved in results.load(path).items()}
    assert figures == {"single": {"tandem-exact": timed(3)}, "beam": {"transformers": timed(2)}}
