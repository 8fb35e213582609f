"""The blocks in which recurrent layers remember one sequence.

A slot is the blocks that hold the state of all those layers, after some number of rows. A step reads one slot and may
write others, so neither a fork nor a snapshot copies anything. A snapshot is a slot that the pool can find by its key.
No one holds it: like any cached block, it may be lost.
"""

from collections.abc import Hashable

from engine_service.cache.pool import BlockPool

Slot = list[int]


class RecurrentState:
    __slots__ = ("_pool", "_size", "_stops", "_target", "slot")

    def __init__(self, pool: BlockPool, size: int) -> None:
        self._pool, self._size = pool, size
        # The state after the sequence's cached rows. Before the first row it is empty, which stands for zeros.
        self.slot: Slot = []
        # Reserved for the next step: the slot for its last row, and those for snapshots on its way, by their length.
        self._target: Slot | None = None
        self._stops: dict[int, Slot] = {}

    @property
    def held(self) -> list[int]:
        reserved = [*self._stops.values(), *([self._target] if self._target and self._target is not self.slot else [])]
        return [block for slot in (self.slot, *reserved) for block in slot]

    def fork(self) -> "RecurrentState":
        self.cancel()
        twin = RecurrentState(self._pool, self._size)
        twin.slot = self.slot[:]
        self._pool.retain(twin.slot)
        return twin

    def shortfall(self) -> int:
        """How many blocks `reserve` cannot do without."""
        return self._size if not self.slot or any(map(self._pool.is_shared, self.slot)) else 0

    def reserve(self, start: int, snapshots: list[int], spare: int) -> None:
        """Takes slots for a step from length `start`, and for the first of these snapshots that leave `spare` blocks.

        A snapshot at `start` is the one that it stands on. To keep that, the step must write to another slot.
        """
        shortfall = self.shortfall()
        if shortfall or not self._pool.is_published(self.slot[0]):
            snapshots = [length for length in snapshots if length != start]
        room = self._pool.room_for(shortfall + spare + len(snapshots) * self._size)
        snapshots = snapshots[: max(room - shortfall - spare, 0) // self._size]
        if shortfall or start in snapshots:
            self._target = self._allocate()
        else:
            for block in self.slot:
                self._pool.make_writable(block)
            self._target = self.slot
        self._stops = {length: self._allocate() for length in snapshots if length != start}

    def writes(self, end: int) -> dict[int, Slot]:
        """The slots that a step up to `end` fills, by the length whose state each gets."""
        assert self._target is not None
        return {end: self._target} | {length: slot for length, slot in self._stops.items() if length <= end}

    def advance(self, end: int, keys: dict[int, bytes]) -> None:
        """The step has run. What it wrote at the lengths in `keys` become snapshots."""
        written = self.writes(end)
        for length, key in keys.items():
            self._publish(written[length], key)
        self._pool.retain(slot := written[end])
        self.clear()
        self.slot = slot

    def publish(self, key: bytes) -> None:
        self._publish(self.slot, key)

    def has(self, key: bytes) -> bool:
        return all(map(self._pool.has, self._block_keys(key)))

    def find(self, key: bytes) -> Slot | None:
        """The snapshot, now held by the caller. None if it is lost, or offloaded and there is no room for it."""
        slot: Slot = []
        for block_key in self._block_keys(key):
            if (block := self._pool.find(block_key)) is None:
                self._pool.release(slot)
                return None
            slot.append(block)
        return slot

    def forget(self, key: bytes) -> None:
        for block_key in self._block_keys(key):
            self._pool.forget(block_key)

    def cancel(self) -> None:
        """Gives up what `reserve` took."""
        if self._target is not None and self._target is not self.slot:
            self._pool.release(self._target)
        for slot in self._stops.values():
            self._pool.release(slot)
        self._target, self._stops = None, {}

    def clear(self) -> None:
        self.cancel()
        self._pool.release(self.slot)
        self.slot = []

    def _allocate(self) -> Slot:
        return [self._pool.allocate() for _ in range(self._size)]

    def _publish(self, slot: Slot, key: bytes) -> None:
        for at, block_key in enumerate(self._block_keys(key)):
            slot[at] = self._pool.publish(slot[at], block_key)

    def _block_keys(self, key: bytes) -> list[Hashable]:
        """Tables number theirs from zero up."""
        return [(-1 - at, key) for at in range(self._size)]
