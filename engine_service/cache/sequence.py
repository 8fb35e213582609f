"""Sequences: tokens, how many of them are cached, and the blocks that hold those."""

from array import array
from dataclasses import dataclass

from engine_service.cache.pool import BLOCK_TOKENS, BlockPool, blocks_for
from engine_service.cache.prompt import Prompt


@dataclass(eq=False)
class Lane:
    """A runner, as bookkeeping sees it. The sequences of one lane share steps."""

    pool: BlockPool
    step_rows: int
    context_length: int
    # An encoder runs a sequence whole, as each of its rows attends to all the others.
    indivisible: bool = False
    # For a decoder: the lanes that fill its cross-attention tables, from a prompt and from an encoder's result.
    encoder: "Lane | None" = None
    projector: "Lane | None" = None


class SequenceSet:
    """All the sequences of one request, so that they can be evicted or released together."""

    def __init__(self) -> None:
        self.members: dict[Sequence, None] = {}

    def open(self, lane: Lane, prompt: Prompt) -> "Sequence":
        source = None
        if prompt.source is not None:
            source_lane = lane.projector if prompt.source.is_encoded else lane.encoder
            assert source_lane is not None
            known = (other for other in self.members if other.prompt is prompt.source and other.lane is source_lane)
            source = next(known, None) or Sequence(self, source_lane, prompt.source, list(prompt.source.tokens))
        return Sequence(self, lane, prompt, list(prompt.tokens), source)

    def evict(self) -> None:
        for sequence in self.members:
            sequence.evict()

    def release(self) -> None:
        for sequence in list(self.members):
            sequence.release()


class Sequence:
    __slots__ = (
        "_keys",
        "_owner",
        "_parked",
        "_promised",
        "_published",
        "_readers",
        "blocks",
        "cached",
        "lane",
        "prompt",
        "source",
        "tokens",
    )

    def __init__(
        self, owner: SequenceSet, lane: Lane, prompt: Prompt, tokens: list[int], source: "Sequence | None" = None
    ) -> None:
        self.lane, self.prompt, self.tokens = lane, prompt, tokens
        # The encoder's sequence, whose blocks hold the keys and values for cross-attention.
        self.source = source
        self.cached = 0
        self.blocks = array("i")
        self._owner = owner
        self._keys: list[bytes] = []
        self._published = 0
        # How many tokens were cached at eviction, so that the last, partial block can be found again.
        self._parked = 0
        # Some of the cached tokens are in a sibling's blocks, which it may not have filled yet.
        self._promised = False
        self._readers = 0
        owner.members[self] = None
        if source is not None:
            source._readers += 1

    def belongs_to(self, owner: SequenceSet) -> bool:
        return self in owner.members

    def append(self, token: int) -> None:
        self.tokens.append(token)

    def fork(self) -> "Sequence":
        """The two share their blocks until one of them writes."""
        twin = Sequence(self._owner, self.lane, self.prompt, self.tokens.copy(), self.source)
        twin.cached, twin.blocks = self.cached, self.blocks[: blocks_for(self.cached)]
        twin._keys, twin._published = self._keys.copy(), self._published
        self.lane.pool.retain(twin.blocks)
        return twin

    def truncate(self, length: int) -> None:
        del self.tokens[length:]
        del self._keys[length // BLOCK_TOKENS :]
        self._parked = 0
        self._rewind(min(self.cached, length))

    def release(self) -> None:
        if self not in self._owner.members:
            return
        del self._owner.members[self]
        self._rewind(0)
        if self.source is not None:
            self.source._readers -= 1
            if not self.source._readers:
                self.source.release()

    # The rest is for the scheduler.

    def reserve(self, keep: int, planned: dict[bytes, int], spare: int = 0) -> bool:
        """Takes blocks for every token, of which the last `keep` must be run, if `spare` more remain available.

        `planned` has the blocks that the sequences reserved before this one will have filled by the time it runs.
        """
        length, pool = len(self.tokens), self.lane.pool
        if 0 < self.cached == length - keep < length <= BLOCK_TOKENS * len(self.blocks):
            # Most steps write one more token into a block of the sequence's own.
            if pool.is_private(self.blocks[self.cached // BLOCK_TOKENS]):
                return True
        elif self.cached > length - keep:
            self._rewind(length - keep)
        fresh = self.cached == 0
        if fresh:
            self._rewind(0)
            self._promised = False
            if self.lane.indivisible:
                self._adopt_whole()
            else:
                self._adopt_prefix(length - keep, planned)
        last = self.cached // BLOCK_TOKENS
        rewrites = self.cached % BLOCK_TOKENS > 0 and self.cached < length
        missing = blocks_for(length) - len(self.blocks)
        needed = missing + (rewrites and pool.is_shared(self.blocks[last]))
        if needed and needed + spare > pool.available:
            return False
        if rewrites:
            self.blocks[last] = pool.make_writable(self.blocks[last])
        for _ in range(missing):
            self.blocks.append(pool.allocate())
        if fresh:
            if self.prompt.cached_tokens is None:
                self.prompt.cached_tokens = min(self.cached, len(self.prompt.tokens))
            if not self.lane.indivisible:
                planned.update(zip(self._block_keys(length // BLOCK_TOKENS), self.blocks, strict=False))
        return True

    def advance(self, cached: int) -> None:
        """A step has filled the blocks up to here."""
        self.cached, self._promised = cached, False
        if self.prompt.is_shared and (cached // BLOCK_TOKENS > self._published or self.lane.indivisible):
            self._publish()

    def evict(self) -> None:
        """Gives up every block. What is still in the cache when the sequence runs again is not computed twice."""
        if self.cached and not self._promised:
            self._published = 0
            self._publish()
            if self.cached % BLOCK_TOKENS and not self.lane.indivisible:
                self._parked = self.cached
                self.lane.pool.publish(self.blocks[self.cached // BLOCK_TOKENS], self._parked_key())
        self._rewind(0)

    def _rewind(self, cached: int) -> None:
        kept = blocks_for(cached)
        # Last first, so that a prefix outlives its continuations in the cache.
        self.lane.pool.release(reversed(self.blocks[kept:]))
        del self.blocks[kept:]
        self.cached, self._published = cached, min(self._published, cached // BLOCK_TOKENS)

    def _block_keys(self, count: int) -> list[bytes]:
        """The keys of at least the first `count` full blocks."""
        for start in range(len(self._keys) * BLOCK_TOKENS, count * BLOCK_TOKENS, BLOCK_TOKENS):
            parent = self._keys[-1] if self._keys else self.prompt.root_key
            self._keys.append(self.prompt.block_key(parent, self.tokens, start, start + BLOCK_TOKENS))
        return self._keys

    def _parked_key(self) -> bytes:
        full = self._parked // BLOCK_TOKENS
        parent = self._block_keys(full)[full - 1] if full else self.prompt.root_key
        return self.prompt.block_key(parent, self.tokens, full * BLOCK_TOKENS, self._parked)

    def _publish(self) -> None:
        whole = self.lane.indivisible
        count = blocks_for(self.cached) if whole else self.cached // BLOCK_TOKENS
        keys = self.prompt.source_keys() if whole else self._block_keys(count)
        for index in range(self._published, count):
            self.lane.pool.publish(self.blocks[index], keys[index])
        self._published = count

    def _adopt_prefix(self, most: int, planned: dict[bytes, int]) -> None:
        pool = self.lane.pool
        for key in self._block_keys(most // BLOCK_TOKENS)[: most // BLOCK_TOKENS]:
            block = planned.get(key)
            if block is not None:
                pool.retain((block,))
                self._promised = True
            elif (block := pool.find(key)) is None:
                break
            self.blocks.append(block)
        self.cached = len(self.blocks) * BLOCK_TOKENS
        if self.cached < self._parked <= min(most, self.cached + BLOCK_TOKENS):
            block = pool.find(self._parked_key())
            if block is not None:
                self.blocks.append(block)
                self.cached = self._parked

    def _adopt_whole(self) -> None:
        for key in self.prompt.source_keys():
            block = self.lane.pool.find(key)
            if block is None:
                return self._rewind(0)
            self.blocks.append(block)
        self.cached = len(self.tokens)
