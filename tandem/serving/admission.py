"""The door of a service: counts the requests inside, and refuses more when it is full or draining."""

import asyncio
from collections import Counter
from contextlib import ExitStack

from tandem.errors import RequestError, overloaded


class _Stock:
    """Places or bytes. Past its limit there is a spare eighth, so that one API key cannot lock the others out."""

    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0
        self._by_key: Counter[str] = Counter()

    def has_room(self, wanted: int, key: str) -> bool:
        if self.used + wanted <= self.limit:
            return True
        # A key may hold no more than is left of the spare, so there is always some for the next.
        spare = self.limit // 8 - max(self.used - self.limit, 0)
        return bool(key) and self._by_key[key] + wanted <= spare

    def add(self, amount: int, key: str) -> None:
        self.used += amount
        self._by_key[key] += amount
        if not self._by_key[key]:
            del self._by_key[key]


class Admission:
    """For the event loop's thread only. A `key` stands for the caller's API key, and is empty if there are none."""

    def __init__(self, max_requests: int, max_megabytes: int) -> None:
        self.is_draining = False
        self._places, self._bytes = _Stock(max_requests), _Stock(max_megabytes * 2**20)
        self._empty = asyncio.Event()

    @property
    def requests(self) -> int:
        return self._places.used

    @property
    def room(self) -> int:
        return self._places.limit - self.requests

    def enter(self, size: int, count: int = 1, *, key: str = "") -> None:
        """Each call that returns must be paired with `leave`."""
        if self.is_draining:
            raise RequestError.shutting_down()
        if not self._places.has_room(count, key):
            raise overloaded(f"This server is full: it holds {self.requests} requests")
        # A request that is alone always fits, or it could be retried for ever.
        if self.requests and not self._bytes.has_room(size, key):
            raise overloaded(f"This server is full: its requests take {self._bytes.used} of {self._bytes.limit} bytes")
        self._places.add(count, key)
        self._bytes.add(size, key)

    def reserve(self, size: int, *, key: str = "") -> None:
        """More bytes for a request that has entered, and must leave with them. Half is kept for others to enter."""
        if self.requests > 1 and self._bytes.used + size > self._bytes.limit // 2:
            raise overloaded(f"This server has no room now for an answer of {size} bytes")
        self._bytes.add(size, key)

    def leave(self, size: int, count: int = 1, *, key: str = "") -> None:
        self._places.add(-count, key)
        self._bytes.add(-size, key)
        if self.is_draining and not self.requests:
            self._empty.set()

    def place(self, size: int, count: int = 1, *, key: str) -> ExitStack:
        """Enters now, and leaves at the end of a `with` block."""
        self.enter(size, count, key=key)
        stack = ExitStack()
        stack.callback(self.leave, size, count, key=key)
        return stack

    async def drain(self) -> None:
        """Lets no more in, and returns when all have left."""
        self.is_draining = True
        if self.requests:
            await self._empty.wait()
