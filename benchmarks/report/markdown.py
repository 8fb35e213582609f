"""Small pieces of Markdown."""

from collections.abc import Iterable

NOT_RUN = "not run"


def table(heading: list[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (heading, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(heading), *lines[1:]])


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def replace_region(text: str, name: str, content: str) -> str:
    """Text with no such region is returned as it is."""
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, _, rest = text.partition(opening)
    _, closed, after = rest.partition(closing)
    return f"{before}{opening}\n{content}\n{closing}{after}" if closed else text
