"""Bars of Tandem's speed as a multiple of the best peer's, a panel for each precision."""

from html import escape

from benchmarks.report.standings import Standing
from benchmarks.systems.catalog import PRECISIONS

WIDTH, LEFT, BARS_WIDTH, ROW = 780, 120, 360, 26
MET, SHORT, SLOWER, INK = "#2b7bba", "#e69f00", "#c0392b", "#222"


def plot(standings: list[Standing], caption: str) -> str:
    scale = BARS_WIDTH / max([1.0, *(max(each.ratio, each.target) for each in standings)])
    parts, y = (
        [_text(16, 26, "Tandem's speed as a multiple of the best peer's", 'font-size="16" font-weight="600"')],
        40,
    )
    for precision in PRECISIONS:
        rows = [each for each in standings if each.precision == precision]
        if not rows:
            continue
        parts.append(_text(16, y + 18, precision, 'font-weight="600"'))
        top = y = y + ROW
        for each in rows:
            parts += _row(each, y, scale)
            y += ROW
        parts.append(f'<path d="M{LEFT + scale:.1f} {top - 4}V{y}" stroke="{INK}" stroke-dasharray="3 3"/>')
    for x, colour, meaning in ((16, MET, "Reaches the target"), (176, SHORT, "Short of it"), (286, SLOWER, "Slower")):
        parts += [_box(x, y + 15, 12, 12, colour), _text(x + 18, y + 26, meaning)]
    parts.append(_text(380, y + 26, "Solid mark: the target. Dashed line: the best peer."))
    parts.append(_text(16, y + 50, caption, 'font-size="12"'))
    height = y + 64
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" '
        f'font-family="sans-serif" font-size="13" fill="{INK}">'
    )
    # Its own background keeps it readable on a dark page.
    return "\n".join([opening, _box(0, 0, WIDTH, height, "#fff"), *parts, "</svg>\n"])


def _row(each: Standing, y: int, scale: float) -> list[str]:
    colour = SLOWER if each.ratio < 1 else SHORT if each.ratio < each.target else MET
    label = f"{each.ratio:.2f}× {each.peer}" + ("" if each.complete else " (a peer is absent)")
    return [
        _text(LEFT - 8, y + 15, each.workload.name, 'text-anchor="end"'),
        _box(LEFT, y + 2, each.ratio * scale, 18, colour),
        _box(LEFT + each.target * scale - 1, y, 2, 22, INK),
        _text(LEFT + max(each.ratio, each.target) * scale + 8, y + 15, label),
    ]


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def _text(x: float, y: float, content: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {attributes}>{escape(content)}</text>'
