"""Tandem from one folder of source: both services, and the client that times them."""

import atexit
import os
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

from benchmarks.systems.tandem import start_tandem

_PACKAGES = ("tandem", "tandem_client", "preprocess_service", "engine_service")


class Runner:
    def __init__(self, model: str, precision: str, threads: int) -> None:
        # The services inherit this process's path. What the folder lacks would come from the installed Tandem unseen.
        source = Path(os.environ["BENCHMARK_SOURCE"])
        for package in _PACKAGES:
            spec = find_spec(package)
            if not (spec and spec.origin and Path(spec.origin).is_relative_to(source)):
                raise SystemExit(f"{package} would not be imported from {source}")
        stack = ExitStack()
        # Or a job that fails would leave the services behind, frozen.
        atexit.register(stack.close)
        tandem = stack.enter_context(start_tandem(model, precision))
        self.about, self.run = tandem.about, tandem.run
