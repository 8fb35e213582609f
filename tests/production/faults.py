"""Plugins that stop an engine at an exact token. The test directs them through the folder in TANDEM_TEST_TRAP."""

import os
import time
from pathlib import Path

from engine_service.scheduling.scheduler import Scheduler


def _trap(length):
    """The first engine to reach `length` tokens while the trap is armed names itself, and acts as told."""
    folder = Path(os.environ["TANDEM_TEST_TRAP"])

    def criterion(input_ids, _scores):
        if input_ids.shape[1] >= length and (folder / "armed").exists():
            # Read first: the test may delete the file as soon as it has its new name.
            action, deadline = (folder / "armed").read_text(), time.monotonic() + 2.5
            caught = (folder / "armed").rename(folder / f"caught-{os.getpid()}")
            if action == "crash":
                Scheduler.plan = lambda _: 1 / 0
            while action == "block" and caught.exists():
                time.sleep(0.1)
            while action == "spin" or (action == "toil" and time.monotonic() < deadline):
                pass
        return False

    return criterion


def _quoting():
    def process(_input_ids, _scores):
        raise ValueError(" ".join(["a", "private", "matter"]))

    return process


def register(plugins):
    plugins.add_stopping_criterion("trap", _trap)
    plugins.add_logits_processor("quoting", _quoting)
