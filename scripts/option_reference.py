"""Writes what follows from the table of options: the client's typed keywords, and the table in docs/decoding.md.

With --check it writes nothing, and fails if either is stale.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from tandem.options.keywords import KEYWORDS, PARTS
from tandem.options.table import ANY, ENTRIES, POSITIVE, Entry

ROOT = Path(__file__).parents[1]
GENERATED = re.compile(r"(Generated from tandem/options/.*\n)(?s:.*?)(.*End of the generated part)")


def client_keywords() -> Iterator[str]:
    for keyword, form in KEYWORDS.items():
        yield f"    {keyword}: {form.hint}" + ("" if form.hint == "Any" else " | None")


def docs_table() -> Iterator[str]:
    yield from ("", "| Option | Library's default | Range | Conditions |", "|---|---|---|---|")
    for name, entry in ENTRIES.items():
        keywords = ", ".join(f"`{keyword}`" for keyword in PARTS.get(name, [name]))
        default = "" if entry.default in (None, ()) else f"`{entry.default}`"
        conditions = "; ".join(need.remedy for need in entry.needs)
        yield f"| {keywords} | {default} | {_range(entry)} | {conditions} |"
    yield ""


def _range(entry: Entry) -> str:
    bounds = []
    if entry.range is not None:
        bounds.append({ANY: "any", POSITIVE: "above 0"}.get(entry.range, entry.range.describe(with_largest=False)))
    if entry.limit is not None:
        bounds.append(f"within `--{entry.limit.replace('_', '-')}`")
    return ", ".join(bounds)


def rewrite(path: Path, lines: Iterator[str], *, check: bool) -> None:
    text = path.read_text(encoding="utf-8")
    part = GENERATED.search(text)
    if part is None:
        sys.exit(f"{path} has lost the comments that mark its generated part")
    fresh = text[: part.end(1)] + "\n".join(lines) + "\n" + text[part.start(2) :]
    if not check:
        path.write_text(fresh, encoding="utf-8")
    elif fresh != text:
        sys.exit(f"{path} is stale: run make stubs")


if __name__ == "__main__":
    rewrite(ROOT / "clients/python/tandem_client/options.py", client_keywords(), check="--check" in sys.argv)
    rewrite(ROOT / "docs/decoding.md", docs_table(), check="--check" in sys.argv)
