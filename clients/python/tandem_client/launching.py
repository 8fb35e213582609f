"""Starts a private `tandem serve` that lasts as long as its client, and never longer than this process."""

import codecs
import json
import os
import re
import secrets
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tandem_client.client import Client

_READY = re.compile(r"^Tandem is serving .* on (\S+)\n", re.MULTILINE)
_STOP_SECONDS = 15.0
_KEPT_CHARACTERS = 16_000
# These would open the server to others, or shut its client out.
_FIXED = ("host", "port", "api_key", "api_key_file", "tls_cert", "tls_key", "tls_client_ca")
# A variable that is meant for a deployment must not open more ports here, or load more models.
_NOT_INHERITED = {f"TANDEM_{name.upper()}" for name in (*_FIXED, "http_port", "metrics_port", "more_models")}
# The caller may be a rank of a training job, which the server is not.
_NOT_INHERITED.add("TORCHELASTIC_RUN_ID")


class LaunchError(RuntimeError):
    """The server did not start. The message is the cause, and `log` the end of what the server wrote."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log


class _Server:
    def __init__(self, models: list[str], flags: Mapping[str, Any], key: str, *, quiet: bool) -> None:
        self.log = ""
        self._address: str | None = None
        self._quiet, self._owner = quiet, os.getpid()
        self._settled = threading.Event()
        variables = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        self._show(f"Starting {', '.join(models)}\n")
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tandem_cli.launched", str(self._owner), _as_json(flags), *models],
            # Nothing is written to it: the server stops when it closes.
            stdin=subprocess.PIPE,
            # A notebook's streams have no file descriptor to hand on.
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            # Unlike arguments, variables are hidden from other users.
            env=variables | {"TANDEM_API_KEY": key, "PYTHONIOENCODING": "utf-8:backslashreplace"},
            # Ctrl-C and a notebook's interrupt go to a whole group, and are meant for the caller's code alone.
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._relay, name="tandem-launch", daemon=True)
        self._reader.start()

    def wait_for_address(self, seconds: float | None) -> str:
        if not self._settled.wait(seconds):
            raise LaunchError(f"The server was not ready within the start_timeout of {seconds} s", self.log)
        if self._address is None:
            raise LaunchError(self.cause_of_exit(), self.log)
        return self._address

    def cause_of_exit(self) -> str:
        status = self.process.wait()
        self._reader.join(1)
        if status < 0:
            return f"The server was ended by a signal: {signal.strsignal(-status)}"
        lines = self.log.strip().splitlines()
        errors = [line.removeprefix("Error: ") for line in lines if line.startswith("Error: ")]
        return (errors or lines)[-1] if status and lines else f"The server exited with status {status}"

    def stop(self) -> None:
        # A forked child has a copy of this object, and the server is not its own.
        if os.getpid() != self._owner:
            return
        assert self.process.stdin
        self.process.stdin.close()
        self.process.terminate()
        try:
            self.process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        # The engine holds the same pipe, so its end means that both are gone. A finalizer may run on any thread.
        if threading.current_thread() is not self._reader:
            self._reader.join(_STOP_SECONDS)

    def _relay(self) -> None:
        """Reads for as long as the server lives, which would block on a full pipe."""
        assert self.process.stdout
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        with self.process.stdout as output:
            while data := output.read(_KEPT_CHARACTERS):
                text = decoder.decode(data)
                self.log = self.log[-_KEPT_CHARACTERS:] + text
                self._show(text)
                if self._address is None and (ready := _READY.search(self.log)):
                    self._address = ready[1]
                    self._settled.set()
        self._settled.set()

    def _show(self, text: str) -> None:
        if not self._quiet and sys.stderr is not None:
            with suppress(OSError, ValueError):
                sys.stderr.write(text)
                sys.stderr.flush()


class LaunchedClient(Client):
    """Closing it, or dropping it, stops its server. Other clients can reach that with `target` and `api_key`."""

    def __init__(self, server: _Server, target: str, api_key: str, timeout: float | None) -> None:
        super().__init__(target, api_key=api_key, timeout=timeout)
        self.target, self.api_key = target, api_key
        self._server = server
        self._stop = weakref.finalize(self, server.stop)

    @property
    def failure(self) -> str | None:
        """Why the server has ended, or None while it runs."""
        return None if self._server.process.poll() is None else self._server.cause_of_exit()

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._stop()


def launch(
    model: str | os.PathLike[str],
    *more_models: str | os.PathLike[str],
    quiet: bool = False,
    start_timeout: float | None = None,
    timeout: float | None = None,
    **flags: Any,
) -> LaunchedClient:
    """Starts a server for `model`, and returns its client once it is ready. Raises LaunchError.

    `flags` are those of `tandem serve`, as in precision="int8", eager=True or plugin=["a", "b"]. The server's progress
    and log go to sys.stderr, unless `quiet`. `timeout` is the client's default for each call.
    """
    if fixed := flags.keys() & set(_FIXED):
        raise TypeError(f"launch takes no {min(fixed)}: its server is private. For a shared one, run `tandem serve`")
    key = secrets.token_urlsafe(32)
    server = _Server([os.fspath(each) for each in (model, *more_models)], flags, key, quiet=quiet)
    try:
        return LaunchedClient(server, server.wait_for_address(start_timeout), key, timeout)
    except BaseException:
        server.stop()
        raise


def _as_json(flags: Mapping[str, Any]) -> str:
    return json.dumps({name: value for name, value in flags.items() if value is not None}, default=str)
