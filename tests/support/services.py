"""Starts real `tandem` services on free ports, for as long as a `with` block lasts."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tandem.transport import CHANNEL_OPTIONS

TANDEM = [sys.executable, "-m", "tandem"]
_READY = re.compile(r" is serving .* on (\S+)\n")


class Service(str):
    """The service's address, which also gives its `process` and its `log()` so far."""

    def log(self):
        return self.log_file.read_text(errors="replace")

    def metrics(self):
        """Needs metrics_port=0. Gives each sample's value by its name and labels, as the page spells them."""
        url = re.search(r"Metrics are at (http://\S+/metrics)", self.log())[1]
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
            samples = [line.rpartition(" ") for line in page.read().decode().splitlines() if line[:1] != "#"]
        return {name: float(value) for name, _, value in samples}


def environment(overrides=None):
    """This process's variables, without any that would set a flag."""
    flags = ("TANDEM_HOST", "TANDEM_PORT", "TANDEM_ENGINE", "TANDEM_TARGET", "TANDEM_MODEL", "TANDEM_API_KEY")
    kept = {name: value for name, value in os.environ.items() if name not in flags}
    # A call that a test left open is not worth waiting for.
    return kept | {"TANDEM_DRAIN_SECONDS": "2"} | (overrides or {})


def as_flags(**values):
    """cache_tokens=64, eager=True, plugin=["a", "b"] gives --cache-tokens 64 --eager --plugin a --plugin b."""
    flags = []
    for name, value in values.items():
        flag = "--" + name.replace("_", "-")
        for item in value if isinstance(value, list) else [value]:
            if item is not None and item is not False:
                flags += [flag] if item is True else [flag, str(item)]
    return flags


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {timeout} s"
        time.sleep(0.02)
    return result


@contextmanager
def start(command, model, *flags, env=None, start_timeout=300, port=0, **settings):
    arguments = [*TANDEM, command, str(model), *map(str, flags), *as_flags(port=port, **settings)]
    with tempfile.NamedTemporaryFile(prefix=f"tandem-{command}-", suffix=".log") as log:
        log_file = Path(log.name)
        process = subprocess.Popen(arguments, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment(env))

        def announced():
            assert process.poll() is None, f"tandem {command} exited:\n{log_file.read_text(errors='replace')}"
            return _READY.search(log_file.read_text(errors="replace"))

        try:
            service = Service(wait_until(announced, start_timeout)[1])
            service.process, service.log_file = process, log_file
            yield service
        finally:
            process.terminate()
            try:
                process.wait(20)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
            # pytest shows this when a test fails.
            sys.stderr.write(log_file.read_text(errors="replace"))


def engine(model, *flags, **settings):
    return start("engine", model, *flags, **settings)


def preprocess(model, *flags, **settings):
    """With engine=ADDRESS of a running engine, the service is SERVING on entry."""
    return start("preprocess", model, *flags, **settings)


def serve(model, *flags, **settings):
    return start("serve", model, *flags, **settings)


def channel(address, *options):
    return grpc.insecure_channel(str(address), options=[*CHANNEL_OPTIONS, *options])


def is_serving(address, service=""):
    with channel(address) as connection:
        try:
            reply = health_pb2_grpc.HealthStub(connection).Check(health_pb2.HealthCheckRequest(service=service))
        except grpc.RpcError:
            return False
    return reply.status == health_pb2.HealthCheckResponse.SERVING


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
