"""Notices when a virtual machine's host gives its cores to others, which spoils a timing."""

import time

import psutil

from benchmarks.rounds import progress

_TOLERATED_SHARE = 0.05


def _stolen_seconds() -> float:
    return getattr(psutil.cpu_times(), "steal", 0.0) / psutil.cpu_count()


class Theft:
    def __init__(self) -> None:
        self._since, self._stolen = time.monotonic(), _stolen_seconds()

    def warn(self, name: str) -> None:
        """Covers the time since the last call."""
        now, stolen = time.monotonic(), _stolen_seconds()
        share = (stolen - self._stolen) / (now - self._since)
        self._since, self._stolen = now, stolen
        if share > _TOLERATED_SHARE:
            progress(f"The host took {share:.0%} of the cores' time during {name}; measure it again")
