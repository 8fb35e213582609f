"""Threads for the work that an event loop must not do, shared between callers."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from weakref import WeakValueDictionary

from tandem.security.keys import Caller

T = TypeVar("T")

# Work on more than this is heavy.
LIGHT_BYTES = 64 * 1024


class SharedThreads:
    """A caller's backlog waits outside the pool, so that another's work starts at once, or is served in turn."""

    def __init__(self, name: str, for_one_caller: int) -> None:
        self._pool = ThreadPoolExecutor(for_one_caller + max(for_one_caller // 2, 1), name)
        self._for_one_caller = for_one_caller
        self._turns: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    async def run(self, work: Callable[[], T], caller_id: str) -> T:
        turns = self._turns.setdefault(caller_id, asyncio.Semaphore(self._for_one_caller))
        await turns.acquire()
        # No name here holds the job: with its exception, which holds this frame, that would make a cycle.
        return await self._start(work, turns)

    def _start(self, work: Callable[[], T], turns: asyncio.Semaphore) -> asyncio.Future[T]:
        loop, job = asyncio.get_running_loop(), self._pool.submit(work)
        # A cancel does not stop work that has begun, and so must not end its turn.
        job.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(turns.release))
        return asyncio.wrap_future(job)


# Two pools, so that an ordinary prompt never queues behind a video or a book.
_LIGHT, _HEAVY = SharedThreads("light", 2), SharedThreads("heavy", min((os.cpu_count() or 1) + 4, 32))


async def off_loop(work: Callable[[], T], caller: Caller, *, is_light: bool = False) -> T:
    return await (_LIGHT if is_light else _HEAVY).run(work, caller.id)
