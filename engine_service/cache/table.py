"""The blocks in which one group of layers remembers one sequence."""

from array import array

from engine_service.cache.pool import BLOCK_TOKENS, BlockPool, blocks_for


class BlockTable:
    """Holds a run of a sequence's blocks, from number `first` on. Only a window lets the run start past zero."""

    __slots__ = ("_pool", "blocks", "first", "window")

    def __init__(self, pool: BlockPool, window: int) -> None:
        self._pool = pool
        # How many of the latest tokens its layers attend to; zero for all of them.
        self.window = window
        self.first = 0
        self.blocks = array("i")

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)

    def first_needed(self, row: int) -> int:
        """The number of the earliest block that this row attends to."""
        return max(row + 1 - self.window, 0) // BLOCK_TOKENS if self.window else 0

    def fork(self, cached: int) -> "BlockTable":
        twin = BlockTable(self._pool, self.window)
        twin.first, twin.blocks = self.first, self.blocks[: blocks_for(cached) - self.first]
        self._pool.retain(twin.blocks)
        return twin

    def drop_from(self, end: int) -> None:
        kept = max(end - self.first, 0)
        # Last first, so that a prefix outlives its continuations in the cache.
        self._pool.release(reversed(self.blocks[kept:]))
        del self.blocks[kept:]
        self.first = min(self.first, end)

    def drop_before(self, first: int) -> None:
        if first > self.first:
            self._pool.release(self.blocks[: first - self.first])
            del self.blocks[: first - self.first]
            self.first = first

    def shortfall(self, start: int, end: int) -> int:
        """How many blocks `make_writable` would take from the pool."""
        copies = self._is_partial(start) and self._pool.is_shared(self.blocks[start // BLOCK_TOKENS - self.first])
        return max(blocks_for(end) - self.end, 0) + copies

    def make_writable(self, start: int, end: int) -> None:
        """Gives rows `start` to `end` blocks that no other table holds."""
        if self._is_partial(start):
            at = start // BLOCK_TOKENS - self.first
            self.blocks[at] = self._pool.make_writable(self.blocks[at])
        for _ in range(self.end, blocks_for(end)):
            self.blocks.append(self._pool.allocate())

    @staticmethod
    def _is_partial(row: int) -> bool:
        return row % BLOCK_TOKENS > 0
