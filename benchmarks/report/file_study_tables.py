"""The tables of docs/measurements.md about GGUF files. Each function takes its study's figures."""

import statistics
from typing import Any

from benchmarks.ratios import Ratio
from benchmarks.report.markdown import figure, table


def distance(figures: dict[str, Any]) -> str:
    rows = (
        [file, f"{each['tokens']:,}", *(f"{each[system]:.4f}" for system in ("tandem", "flash_on", "flash_off"))]
        for file, each in figures.items()
    )
    return table(["File", "Tokens", "Tandem's default", "llama.cpp, flash attention on", "Off"], rows)


def beams(figures: dict[str, Any]) -> str:
    steps = [f"{figure(statistics.median(figures[key]) * 1e3)} ms" for key in ("one", "beams")]
    ratio = Ratio.of(figures["beams"], figures["one"])
    return table(["A step of one sequence", "A step of the beams", "Ratio (spread)"], [[*steps, str(ratio)]])


def resident(figures: dict[str, Any]) -> str:
    rows = []
    for file, each in figures["files"].items():
        cells = [file, _megabytes(each["file"]), _megabytes(each["cache"])]
        for moment in ("steady", "peak"):
            weights = each[moment] - each["cache"] - figures["overhead"]
            cells.append(f"{_megabytes(each[moment])} ({weights / each['file']:.0%})")
        rows.append(cells)
    heading = ["File", "Its size", "Cache", "Steady (share of the file)", "Peak (share of the file)"]
    return f"{table(heading, rows)}\n\nThe fixed overhead is {_megabytes(figures['overhead'])}."


def start(figures: dict[str, Any]) -> str:
    cells = [
        f"{statistics.median(seconds):.1f} s ({min(seconds):.1f}–{max(seconds):.1f})"
        for seconds in (figures["serving"], figures["first_token"])
    ]
    return table(["Serving (range)", "First token (range)"], [cells])


def _megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB"
