"""The blocks of the KV cache: who holds each, and which can be found again by their content."""

import heapq
from collections import OrderedDict
from collections.abc import Hashable, Iterable

BLOCK_TOKENS = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class Storage:
    """What the pool asks of the memory behind its blocks."""

    # How many evicted blocks a second tier can keep.
    tier_slots = 0
    # Whether `give_back` frees anything.
    shrinks = False

    def copy(self, source: int, target: int) -> None:
        raise NotImplementedError

    def secure(self, blocks: int) -> int:
        """Takes memory for so many blocks from the first on, if it can. Returns how many now have theirs."""
        return blocks

    def prepare(self, block: int) -> None:
        """The block is about to be written."""

    def give_back(self) -> None:
        """Every block is free."""

    def save(self, block: int, slot: int) -> None:
        raise NotImplementedError

    def restore(self, slot: int, block: int) -> None:
        raise NotImplementedError


class BlockPool:
    """A block is held (it has references), idle (none, but it can be found by its key) or free."""

    def __init__(self, capacity: int, storage: Storage) -> None:
        self.capacity = capacity
        self.restored = 0
        self._storage = storage
        self._references = [0] * capacity
        # A heap, so that use stays packed at the low end of memory.
        self._free = list(range(capacity))
        # The blocks below this one have their memory. All that are held or idle are among them.
        self._secured = 0 if storage.shrinks else capacity
        self._block_of: dict[Hashable, int] = {}
        self._key_of: dict[int, Hashable] = {}
        # Both are in order of use, least recent first.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._tier_slot_of: OrderedDict[Hashable, int] = OrderedDict()

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def held(self) -> int:
        return self.capacity - self.available

    def room_for(self, wanted: int) -> int:
        """How many of `wanted` blocks can be allocated: fewer than are available, if memory is taken late and fails."""
        in_use = self.capacity - len(self._free)
        if (end := min(in_use + wanted, self.capacity)) > self._secured:
            self._secured = self._storage.secure(end)
        return min(wanted, self._secured - in_use + len(self._idle))

    def has_room(self, blocks: int) -> bool:
        return blocks <= self.available and self.room_for(blocks) == blocks

    def allocate(self) -> int:
        """The caller has checked that there is room."""
        if self._free and self._free[0] >= self._secured:
            self.room_for(1)
        if self._free and self._free[0] < self._secured:
            block = heapq.heappop(self._free)
            self._storage.prepare(block)
        else:
            block, _ = self._idle.popitem(last=False)
            self._offload(block, self._withdraw(block))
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

    def is_published(self, block: int) -> bool:
        return block in self._key_of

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

    def publish(self, block: int, key: Hashable) -> int:
        """Lets `find` return a complete block. Returns the block to hold in its place: an earlier copy, if any."""
        if block in self._key_of:
            return block
        if key in self._block_of:
            self.release([block])
            return self._hold(self._block_of[key])
        self._block_of[key], self._key_of[block] = block, key
        return block

    def forget(self, key: Hashable) -> None:
        """No one will look for this block again, so it need not push others out."""
        if (block := self._block_of.get(key)) is not None:
            self._withdraw(block)
            if block in self._idle:
                del self._idle[block]
                heapq.heappush(self._free, block)

    def has(self, key: Hashable) -> bool:
        return key in self._block_of or key in self._tier_slot_of

    def find(self, key: Hashable) -> int | None:
        """Returns the block with this key, now held by the caller too."""
        if key in self._block_of:
            return self._hold(self._block_of[key])
        if key not in self._tier_slot_of or not self.has_room(1):
            return None
        # Making room may offload another block, which must not take this one's slot.
        self._tier_slot_of.move_to_end(key)
        block = self.allocate()
        self._storage.restore(self._tier_slot_of[key], block)
        self.restored += 1
        return self.publish(block, key)

    def shrink(self) -> None:
        """Gives memory back if the storage can, and with it the cached prefixes. No block may be held."""
        if self._storage.shrinks:
            while self._idle:
                self._withdraw(self._idle.popitem()[0])
            self._free, self._secured = list(range(self.capacity)), 0
            self._storage.give_back()

    def _hold(self, block: int) -> int:
        self._idle.pop(block, None)
        self._references[block] += 1
        return block

    def _withdraw(self, block: int) -> Hashable:
        key = self._key_of.pop(block)
        del self._block_of[key]
        return key

    def _offload(self, block: int, key: Hashable) -> None:
        slot_of = self._tier_slot_of
        if key in slot_of:
            slot_of.move_to_end(key)
        elif self._storage.tier_slots:
            is_full = len(slot_of) == self._storage.tier_slots
            slot_of[key] = slot_of.popitem(last=False)[1] if is_full else len(slot_of)
            self._storage.save(block, slot_of[key])
