"""Bars of Tandem's speed as a multiple of the best peer's, a panel for each precision."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.ratios import FASTER, SLOWER
from benchmarks.report.standings import Standing

_COLOURS, _GREY, _INK = {FASTER: "#5aa2d6", SLOWER: "#e06c5f"}, "#bbb", "#222"
_KEY = "Whiskers: the spread. Dashed line: the best peer. Grey: level with it."
# Text stays text, and the same results give the same file.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "tandem", "font.size": 9}


def save_plot(standings: list[Standing], caption: str, path: Path) -> None:
    precisions = list(dict.fromkeys(each.precision for each in standings))
    with rc_context(_STYLE):
        figure = Figure(figsize=(8, 1.6 + 0.28 * len(standings)), layout="constrained")
        panels = figure.subplots(len(precisions), sharex=True, squeeze=False)[:, 0]
        for axes, precision in zip(panels, precisions, strict=True):
            axes.set_title(precision, loc="left", fontweight="bold")
            _draw_bars(axes, [each for each in standings if each.precision == precision])
        figure.suptitle("Tandem's speed as a multiple of the best peer's", fontweight="bold")
        figure.supxlabel(f"{_KEY}\n{caption}", fontsize=9)
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _draw_bars(axes: Axes, standings: list[Standing]) -> None:
    for each in standings:
        ratio, name = each.ratio, each.workload.name
        whiskers = [[ratio.median - ratio.low], [ratio.high - ratio.median]]
        axes.barh(name, ratio.median, xerr=whiskers, color=_COLOURS.get(ratio.verdict, _GREY), ecolor=_INK, capsize=3)
        # In a column to the right of the bars.
        axes.text(1.01, name, each.phrase, transform=axes.get_yaxis_transform(), verticalalignment="center")
    axes.axvline(1, color=_INK, linestyle="--", linewidth=1)
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.spines[["top", "right"]].set_visible(False)
