"""A report as one HTML page, with SVG plots, no script and no outside resource."""

import math
from html import escape

from tandem_client.loadtest.results import Report
from tandem_client.loadtest.tables import Rows, tables

Series = dict[str, list[tuple[float, float]]]

_COLOURS = ("#0072b2", "#d55e00")
_MOST_POINTS = 2000
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; max-width: 1040px; margin: 2em auto; padding: 0 1em }
main { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr)); gap: 0 3em }
h2 { font-size: 1.05em } table { border-collapse: collapse; width: 100% } p, td { overflow-wrap: anywhere }
th, td { text-align: right; padding: .2em .5em; border-bottom: 1px solid #ddd; font-variant-numeric: tabular-nums }
tr > :first-child { text-align: left; white-space: nowrap } svg { width: 100%; font-size: 12px }
"""


def render_page(report: Report) -> str:
    sections = {title: _table(rows) for title, rows in tables(report).items()}
    timeline = report.main.timeline
    columns = {"First token": 1, "Total": 2}
    if timeline:
        over_time = {name: [(row[0], row[at] * 1000) for row in timeline] for name, at in columns.items()}
        sections["Latency through the run"] = _plot(over_time, "Seconds from the start", "ms", joined=False)
        ranked = {
            name: [(100 * rank / len(points), ms) for rank, ms in enumerate(sorted(ms for _, ms in points), 1)]
            for name, points in over_time.items()
        }
        sections["Latency by percentile"] = _plot(ranked, "Percent of requests", "ms")
    if len(report.stages) > 1:
        stages = sorted(report.stages, key=lambda stage: stage.rate or 0)
        rates = {
            "Completed": [(stage.rate or 0, stage.requests_per_second) for stage in stages],
            "Goodput": [(stage.rate or 0, stage.goodput) for stage in stages],
        }
        sections["Throughput by load"] = _plot(rates, "Requests offered/s", "Requests/s")
    body = "".join(f"<section><h2>{escape(title)}</h2>{content}</section>" for title, content in sections.items())
    settings = " ".join(_flag(name, value) for name, value in report.settings.items() if value)
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>Load test</title><style>{_STYLE}</style><h1>Load test</h1>"
        f"<p>{escape(report.model)} at {escape(report.target)}<br>{escape(f'{settings} --seed {report.seed}')}</p>"
        f"<main>{body}</main></html>\n"
    )


def _flag(name: str, value: object) -> str:
    if isinstance(value, dict):
        value = ",".join(f"{mode}={weight:g}" for mode, weight in value.items())
    elif isinstance(value, list):
        value = "-".join(map(str, dict.fromkeys(value)))
    return f"--{name.replace('_', '-')}" + ("" if value is True else f" {value}")


def _table(rows: Rows) -> str:
    def row(cells: list[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return "<table>" + row(rows[0], "th") + "".join(row(cells, "td") for cells in rows[1:]) + "</table>"


def _plot(series: Series, x_label: str, y_label: str, *, joined: bool = True) -> str:
    x_ticks, y_ticks = (_ticks(max(point[axis] for each in series.values() for point in each)) for axis in (0, 1))

    def place(x: float, y: float) -> tuple[float, float]:
        return round(60 + 400 * x / x_ticks[-1], 1), round(240 - 205 * y / y_ticks[-1], 1)

    parts = [f'<text x="260" y="280" text-anchor="middle">{x_label}</text><text x="10" y="16">{y_label}</text>']
    for tick in y_ticks:
        y = place(0, tick)[1]
        parts.append(f'<path d="M60 {y}H460" stroke="#ddd"/><text x="54" y="{y + 4}" text-anchor="end">{tick:g}</text>')
    parts += [f'<text x="{place(tick, 0)[0]}" y="258" text-anchor="middle">{tick:g}</text>' for tick in x_ticks]
    for index, (name, points) in enumerate(series.items()):
        colour = _COLOURS[index]
        placed = [place(*point) for point in [*points[: -1 : 1 + len(points) // _MOST_POINTS], points[-1]]]
        parts.append(f'<text x="{280 + 100 * index}" y="16" fill="{colour}">● {name}</text>')
        parts += [f'<circle cx="{x}" cy="{y}" r="2.2" fill="{colour}"/>' for x, y in placed]
        if joined:
            parts.append(
                f'<polyline points="{" ".join(f"{x},{y}" for x, y in placed)}" fill="none" stroke="{colour}"/>'
            )
    return f'<svg viewBox="0 0 480 290" role="img" aria-label="{y_label} by {x_label}">{"".join(parts)}</svg>'


def _ticks(highest: float) -> list[float]:
    """Round numbers from zero that cover `highest`."""
    highest = highest or 1.0
    unit = 10.0 ** math.floor(math.log10(highest / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor * 5 >= highest)
    return [step * index for index in range(math.ceil(highest / step) + 1)]
