"""Resident memory."""

import time

import psutil

_QUIET_SECONDS, _QUIET_BYTES = 2, 1e6


def resident_bytes(processes: list[psutil.Process]) -> int:
    return sum(process.memory_info().rss for process in processes)


def settled_resident_bytes(processes: list[psutil.Process]) -> int:
    """Waits for it to stop growing: an engine takes its static cache's pages after it starts to serve."""
    before = resident_bytes(processes)
    while True:
        time.sleep(_QUIET_SECONDS)
        if (now := resident_bytes(processes)) < before + _QUIET_BYTES:
            return now
        before = now
