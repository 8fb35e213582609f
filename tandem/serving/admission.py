"""The door of a service: counts the requests inside, and refuses more when it is full or draining."""

import asyncio
from contextlib import ExitStack

from tandem.errors import RequestError, overloaded


class Admission:
    """For the event loop's thread only."""

    def __init__(self, max_requests: int, max_megabytes: int) -> None:
        self.requests = 0
        self.is_draining = False
        self._bytes = 0
        self._max_requests, self._max_bytes = max_requests, max_megabytes * 2**20
        self._empty = asyncio.Event()

    @property
    def room(self) -> int:
        return self._max_requests - self.requests

    def enter(self, size: int, count: int = 1) -> None:
        """Each call that returns must be paired with `leave`."""
        if self.is_draining:
            raise RequestError.shutting_down()
        if count > self.room:
            raise overloaded(f"This server is full: it holds {self.requests} requests")
        # A request that is alone always fits, or it could be retried for ever.
        if self.requests and self._bytes + size > self._max_bytes:
            raise overloaded(f"This server is full: its requests take {self._bytes} of {self._max_bytes} bytes")
        self.requests += count
        self._bytes += size

    def reserve(self, size: int) -> None:
        """More bytes for a request that has entered, and must leave with them. Half is kept for others to enter."""
        if self.requests > 1 and self._bytes + size > self._max_bytes // 2:
            raise overloaded(f"This server has no room now for an answer of {size} bytes")
        self._bytes += size

    def leave(self, size: int, count: int = 1) -> None:
        self.requests -= count
        self._bytes -= size
        if self.is_draining and not self.requests:
            self._empty.set()

    def place(self, size: int, count: int = 1) -> ExitStack:
        """Enters now, and leaves at the end of a `with` block."""
        self.enter(size, count)
        stack = ExitStack()
        stack.callback(self.leave, size, count)
        return stack

    async def drain(self) -> None:
        """Lets no more in, and returns when all have left."""
        self.is_draining = True
        if self.requests:
            await self._empty.wait()
