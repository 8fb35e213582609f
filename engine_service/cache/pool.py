"""The blocks of the KV cache: who holds each, and which can be found again by their content."""

import heapq
from collections import OrderedDict
from collections.abc import Iterable

BLOCK_TOKENS = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class Storage:
    """What the pool asks of the memory behind its blocks. The cache kinds differ here and nowhere else."""

    def copy(self, source: int, target: int) -> None:
        raise NotImplementedError

    def prepare(self, block: int) -> None:
        """The block is about to be written."""

    def save(self, block: int, key: bytes) -> None:
        """The block is being evicted; a second tier may keep it."""

    def holds(self, key: bytes) -> bool:
        return False

    def restore(self, key: bytes, block: int) -> None:
        raise NotImplementedError


class BlockPool:
    """A block is held (it has references), idle (none, but it can be found by its key) or free."""

    def __init__(self, capacity: int, storage: Storage) -> None:
        self.capacity = capacity
        self._storage = storage
        self._references = [0] * capacity
        # A heap, so that use stays packed at the low end of memory.
        self._free = list(range(capacity))
        # Least recently used first.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def held(self) -> int:
        return self.capacity - self.available

    def allocate(self) -> int:
        """The caller has checked `available`."""
        if self._free:
            block = heapq.heappop(self._free)
            self._storage.prepare(block)
        else:
            block, _ = self._idle.popitem(last=False)
            self._storage.save(block, self._withdraw(block))
        self._references[block] = 1
        return block

    def retain(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._references[block] += 1

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._references[block] -= 1
            if self._references[block] == 0:
                if block in self._key_of:
                    self._idle[block] = None
                else:
                    heapq.heappush(self._free, block)

    def is_shared(self, block: int) -> bool:
        return self._references[block] > 1

    def is_private(self, block: int) -> bool:
        return self._references[block] == 1 and block not in self._key_of

    def make_writable(self, block: int) -> int:
        """Returns the block to write in place of one that the caller holds: a copy, if it is shared."""
        if not self.is_shared(block):
            if block in self._key_of:
                self._withdraw(block)
            return block
        copy = self.allocate()
        self._storage.copy(block, copy)
        self._references[block] -= 1
        return copy

    def publish(self, block: int, key: bytes) -> None:
        """Lets `find` return a held block, whose content is complete."""
        if key not in self._block_of and block not in self._key_of:
            self._block_of[key], self._key_of[block] = block, key

    def find(self, key: bytes) -> int | None:
        """Returns the block with this key, now held by the caller too."""
        block = self._block_of.get(key)
        if block is not None:
            self._idle.pop(block, None)
            self._references[block] += 1
        elif self.available and self._storage.holds(key):
            block = self.allocate()
            self._storage.restore(key, block)
            self.publish(block, key)
        return block

    def forget_idle(self) -> None:
        self._free += self._idle
        heapq.heapify(self._free)
        while self._idle:
            self._withdraw(self._idle.popitem()[0])

    def _withdraw(self, block: int) -> bytes:
        key = self._key_of.pop(block)
        del self._block_of[key]
        return key
