"""docs/limits.md lists every limit, with its real default."""

import re
from pathlib import Path

import typer

from tandem_cli.app import app

PAGE = Path(__file__).parents[2] / "docs/limits.md"
OTHERS = {"--batch-concurrency", "--media-cache-megabytes", "--drain-seconds", "--engine-timeout-seconds"}


def test_every_limit_is_listed_with_its_default():
    commands = typer.main.get_command(app).commands
    flags = {each.opts[0]: each.default for name in ("engine", "preprocess") for each in commands[name].params}
    limits = {flag: default for flag, default in flags.items() if "-max-" in flag or flag in OTHERS}
    rows = re.findall(r"^\| `(--[a-z-]+)` \| ([\d,.]+) \|", PAGE.read_text(), re.MULTILINE)
    assert {flag: float(default.replace(",", "")) for flag, default in rows} == limits
