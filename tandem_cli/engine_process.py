"""The engine of `tandem serve`: a child process that ends with its parent, and ends its parent.

They share a socket. The kernel closes a side of it however its process dies, SIGKILL included.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Self

from tandem.errors import StartupError
from tandem.settings.engine import EngineSettings
from tandem.settings.listen import ListenSettings
from tandem.telemetry.logs import start_logging
from tandem.transport import Addresses

_STOP_SECONDS = 5.0


class EngineProcess:
    """Leaving the context stops the engine, or raises StartupError if it had failed."""

    def __init__(self, model: str, listen: ListenSettings, settings: EngineSettings) -> None:
        self._arguments = (model, listen, settings)
        self._process: subprocess.Popen[bytes] | None = None
        self._failure: str | None = None
        self._stopping = False

    def start(self) -> Future[Addresses]:
        """Returns at once. The future gives the engine's addresses when it is healthy."""
        ours, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # Ctrl-C then reaches the parent alone, which finishes its calls before it stops the engine.
                start_new_session=True,
            )
        ours.send(self._arguments)
        address: Future[Addresses] = Future()
        address.set_running_or_notify_cancel()
        threading.Thread(target=self._watch, args=(self._process, ours, address), daemon=True).start()
        return address

    def _watch(self, process: subprocess.Popen[bytes], connection: Connection, address: Future[Addresses]) -> None:
        failure = None
        with suppress(EOFError, OSError):
            report = connection.recv()
            if isinstance(report, Addresses):
                address.set_result(report)
                report = connection.recv()
            failure = str(report)
        status = process.wait()
        if not self._stopping:
            self._failure = failure or _describe_exit(status)
            os.kill(os.getpid(), signal.SIGTERM)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping = True
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        if self._process is not None:
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_STOP_SECONDS)
            # The group includes any compiler that the engine was running.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        if self._failure:
            raise StartupError(self._failure)


def _describe_exit(status: int) -> str | None:
    if status in (0, -signal.SIGTERM):
        return None
    if status == -signal.SIGKILL:
        return "The engine was killed (SIGKILL), as happens when memory runs out"
    if status < 0:
        return f"The engine crashed: {signal.strsignal(-status)}"
    return f"The engine exited with status {status}"


def _stop_when_orphaned(parent: Connection) -> None:
    parent.poll(None)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_STOP_SECONDS)
    os.killpg(0, signal.SIGKILL)


def _run_child(parent: Connection) -> None:
    os.set_inheritable(parent.fileno(), False)
    model, listen, settings = parent.recv()
    threading.Thread(target=_stop_when_orphaned, args=(parent,), daemon=True).start()
    start_logging(listen.log_format)
    from engine_service.main import run

    metrics: list[str] = []

    def announce(address: str) -> None:
        parent.send(Addresses(address, next(iter(metrics), None)))

    try:
        run(model, listen, settings, announce, on_metrics=metrics.append)
    except StartupError as error:
        # The parent prints it, so that a fault which both services meet is reported once.
        parent.send(error)
        sys.exit(1)


if __name__ == "__main__":
    _run_child(Connection(int(sys.argv[1])))
