"""What the command says of itself."""

import re
import subprocess
import tomllib
from pathlib import Path

import pytest

from tests.support import services


def tandem(*arguments):
    return subprocess.run([*services.TANDEM, *arguments], capture_output=True, text=True, check=True).stdout


def test_version():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert tandem("--version") == f"tandem {project['version']}\n"


@pytest.mark.parametrize(
    ("command", "others"),
    [
        *((command, []) for command in ("serve", "engine", "preprocess", "chat", "batch")),
        *((command, ["--json"]) for command in ("generate", "info")),
        ("loadtest", ["--json", "--report"]),
        ("health", ["--liveness"]),
    ],
)
def test_every_flag_has_a_heading(command, others):
    grouped, _, rest = tandem(command, "--help").partition("Other options:")
    assert "--tls-cert" in grouped
    assert re.findall(r"^  (--[\w-]+)", rest, re.MULTILINE) == [*others, "--help"]
