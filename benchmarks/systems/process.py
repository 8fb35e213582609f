"""A child process that is frozen except while it is timed, so that no idle thread spins on another's cores."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

REPOSITORY = Path(__file__).parents[2]


class SystemFailedError(Exception):
    pass


class Process:
    def __init__(self, command: list[str], environment: dict[str, str] | None = None) -> None:
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        # TANDEM_ variables would change the server's defaults unseen.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("TANDEM_")}
        self._child = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            cwd=REPOSITORY,
            env=inherited | (environment or {}),
            process_group=0,
        )

    def write_line(self, line: str) -> None:
        # If the child is gone, the next read says why.
        with suppress(BrokenPipeError):
            print(line, file=self._child.stdin, flush=True)

    def read_line(self) -> str:
        assert self._child.stdout is not None
        if line := self._child.stdout.readline():
            return line
        status = self._child.wait()
        self._log.seek(0)
        raise SystemFailedError(f"exited with status {status}\n{self._log.read()[-2000:]}")

    def family(self) -> list[psutil.Process]:
        try:
            parent = psutil.Process(self._child.pid)
            return [parent, *parent.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []

    def freeze(self) -> None:
        self._signal(signal.SIGSTOP)

    @contextmanager
    def thawed(self) -> Iterator[None]:
        self._signal(signal.SIGCONT)
        try:
            yield
        finally:
            self.freeze()

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        self._child.communicate()
        self._log.close()

    def _signal(self, number: int) -> None:
        for member in self.family():
            with suppress(psutil.NoSuchProcess):
                member.send_signal(number)
