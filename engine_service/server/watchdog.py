"""Tells an engine's loop that hangs from one that is only slow: a slow step burns CPU, and a blocked one does not."""

import asyncio
import threading
import time
from collections.abc import Callable

from engine_service.runtime.slices import Sliced
from engine_service.server.service import EngineService
from tandem.settings.limits import RequestLimits

_TICK_SECONDS = 0.25
# Below this share of a core, the loop is waiting rather than computing.
_WAITING_SHARE = 0.01


async def wait_for_hang(service: EngineService, thread: threading.Thread, limits: RequestLimits) -> str:
    """Returns what was seen. It counts ticks, so that time for which the whole process was paused is not held."""
    engine, cpu_seconds = service.engine, _cpu_clock(thread)
    progress, used = (0, 0, 0), 0.0
    stalled = blocked = 0.0
    while True:
        await asyncio.sleep(_TICK_SECONDS)
        embedded = sum(each.model.progress() for each in engine.resources.models)
        before, progress = progress, (engine.steps, service.deliveries, embedded)
        used_before, used = used, cpu_seconds() + Sliced.cpu_seconds
        if progress != before or not (service.shared.open_tasks or engine.scheduler.running):
            stalled = blocked = 0.0
            continue
        stalled += _TICK_SECONDS
        blocked = blocked + _TICK_SECONDS if used - used_before < _WAITING_SHARE * _TICK_SECONDS else 0.0
        if blocked >= limits.max_blocked_seconds:
            return f"it has been blocked for {blocked:g} s (--max-blocked-seconds)"
        if stalled >= limits.max_step_seconds:
            return f"one step has taken {stalled:g} s (--max-step-seconds)"


def _cpu_clock(thread: threading.Thread) -> Callable[[], float]:
    if not hasattr(time, "pthread_getcpuclockid") or thread.ident is None:
        return time.process_time
    clock = time.pthread_getcpuclockid(thread.ident)

    def read() -> float:
        try:
            return time.clock_gettime(clock)
        except OSError:
            return 0.0  # The thread has ended.

    return read
