"""Services in child processes, which end with their parent and can end it.

Each shares a socket with the parent. The kernel closes a side of it however its process dies, SIGKILL included.
"""

import logging
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self

from tandem.errors import StartupError
from tandem.transport import Addresses

logger = logging.getLogger(__name__)

_STOP_SECONDS = 5.0


class Life:
    """The two events of a service in another process."""

    def __init__(self) -> None:
        # Once it is healthy.
        self.ready: Future[Addresses] = Future()
        # What to tell those who still ask for it.
        self.ended: Future[str] = Future()
        # Or a waiter that is cancelled would cancel them for all.
        self.ready.set_running_or_notify_cancel()
        self.ended.set_running_or_notify_cancel()


class Child(Life):
    def __init__(self, subject: str, module: str) -> None:
        super().__init__()
        self.subject = subject
        self.connection, theirs = Pipe()
        self._sending = threading.Lock()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # Ctrl-C then reaches the parent alone, which finishes its calls before it stops its children.
                start_new_session=True,
            )

    def send(self, message: object) -> None:
        # A child that is gone is reported by the thread that watches it.
        with self._sending, suppress(OSError):
            self.connection.send(message)


class Children:
    """When one ends, this process gets SIGTERM. Leaving the context stops them, and raises StartupError if one failed.

    Once all `count` are ready, those that are `independent` end this process only with the last of them.
    """

    def __init__(self, count: int, *, independent: bool = False) -> None:
        self.started: list[Child] = []
        self._count, self._are_independent = count, independent
        self._failure: str | None = None
        self._is_stopping = self._has_signalled = False
        self._ending = threading.Lock()

    def start(
        self, subject: str, module: str, arguments: tuple[Any, ...], on_message: Callable[[Child, Any], None] | None
    ) -> Child:
        """Returns at once. `module` must call `run_child`. `on_message` runs on a thread of that child's own."""
        child = Child(subject, module)
        self.started.append(child)
        child.send(arguments)
        threading.Thread(target=self._watch, args=(child, on_message), daemon=True).start()
        return child

    def ask_to_stop(self) -> None:
        """The first time, they finish their requests. The second time, they do not."""
        number = signal.SIGINT if self._has_signalled else signal.SIGTERM
        self._is_stopping = self._has_signalled = True
        for child in self.started:
            child.process.send_signal(number)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_stopping = True
        if not self.started:
            return
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        self.ask_to_stop()
        deadline = time.monotonic() + _STOP_SECONDS
        for child in self.started:
            with suppress(subprocess.TimeoutExpired):
                child.process.wait(max(deadline - time.monotonic(), 0))
            if not child.ended.done():
                _kill_group(child)
            child.process.wait()
        if self._failure:
            raise StartupError(self._failure)

    def _watch(self, child: Child, on_message: Callable[[Child, Any], None] | None) -> None:
        failure = None
        with suppress(EOFError, OSError):
            while not isinstance(message := child.connection.recv(), StartupError):
                if isinstance(message, Addresses):
                    child.ready.set_result(message)
                if on_message:
                    on_message(child, message)
            failure = str(message) if self._count == 1 else f"{child.subject} cannot start: {message}"
        status = child.process.wait()
        _kill_group(child)
        self._note_end(child, failure or _describe_exit(child.subject, status))

    def _note_end(self, child: Child, failure: str | None) -> None:
        with self._ending:
            child.ended.set_result(failure or f"{child.subject} has stopped")
            if self._is_stopping:
                return
            all_were_ready = sum(each.ready.done() for each in self.started) == self._count
            if self._are_independent and all_were_ready and not all(each.ended.done() for each in self.started):
                logger.error("%s; the others go on", child.ended.result())
                return
            self._failure, self._is_stopping = failure, True
            os.kill(os.getpid(), signal.SIGTERM)


def _kill_group(child: Child) -> None:
    """The group includes any compiler that the child was running."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.process.pid, signal.SIGKILL)


def _describe_exit(subject: str, status: int) -> str | None:
    if status in (0, -signal.SIGTERM):
        return None
    if status == -signal.SIGKILL:
        return f"{subject} was killed (SIGKILL), as happens when memory runs out"
    if status < 0:
        return f"{subject} crashed: {signal.strsignal(-status)}"
    return f"{subject} exited with status {status}"


class Parent:
    """As a child sees it."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._metrics_address: str | None = None
        threading.Thread(target=self._read_until_orphaned, daemon=True).start()

    def receive(self) -> Any:
        return self._inbox.get()

    def send(self, message: object) -> None:
        with suppress(OSError):
            self._connection.send(message)

    def note_metrics(self, address: str) -> None:
        self._metrics_address = address

    def report_ready(self, address: str) -> None:
        self.send(Addresses(address, self._metrics_address))

    def _read_until_orphaned(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._inbox.put(self._connection.recv())
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_STOP_SECONDS)
        os.killpg(0, signal.SIGKILL)


def run_child(serve: Callable[..., None]) -> None:
    """Calls `serve` with the Parent, and then the arguments of `Children.start`."""
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    parent = Parent(Connection(descriptor))
    try:
        with suppress(KeyboardInterrupt):
            serve(parent, *parent.receive())
    except StartupError as error:
        # The parent prints it, so that a fault which several processes meet is reported once.
        parent.send(error)
        sys.exit(1)
