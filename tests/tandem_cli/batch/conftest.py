import json
import os
import subprocess
from contextlib import contextmanager

import pytest
from typer.testing import CliRunner

from tandem_cli.app import app
from tests.support import services
from tests.support.mock_front import MockFront, text_of


class Job:
    """An input, an output and a mock server."""

    def __init__(self, folder, server):
        self.source, self.output, self.server = folder / "in.jsonl", folder / "out.jsonl", server
        self.requests, self.react = [], lambda request: None
        self.connection = ["--target", server.address]
        server.before = self._receive

    def _receive(self, request):
        self.requests.append(request)
        self.react(request)

    @property
    def sent(self):
        return sorted(map(text_of, self.requests))

    def write(self, *lines):
        """Bytes are written as they are."""
        encoded = (line if isinstance(line, bytes) else json.dumps(line).encode() for line in lines)
        self.source.write_bytes(b"".join(line + b"\n" for line in encoded))

    def arguments(self, *flags):
        return ["batch", *map(str, [self.source, self.output, *self.connection, *flags])]

    def run(self, *flags, status=0):
        """Gives what it printed."""
        self.requests.clear()
        done = CliRunner().invoke(app, self.arguments(*flags), catch_exceptions=False)
        assert done.exit_code == status, done.output
        return done.output

    @contextmanager
    def process(self, *flags, **options):
        options = {"stderr": subprocess.PIPE, "text": True, "env": services.environment()} | options
        with subprocess.Popen([*services.TANDEM, *self.arguments(*flags)], **options) as process:
            try:
                yield process
            finally:
                process.kill()

    def count(self):
        return self.output.read_bytes().count(b"\n") if self.output.exists() else 0

    def results(self):
        """By line number or id; none may come twice."""
        lines = [json.loads(line, parse_constant=pytest.fail) for line in self.output.read_bytes().splitlines()]
        named = {each.get("item") or each.get("line") or each.get("custom_id") or each["id"]: each for each in lines}
        assert len(named) == len(lines)
        return named

    def texts(self):
        return {name: result.get("text") for name, result in self.results().items()}


@pytest.fixture
def job(tmp_path, monkeypatch):
    for name in os.environ.keys() - services.environment().keys():
        monkeypatch.delenv(name)
    with MockFront() as server:
        yield Job(tmp_path, server)
