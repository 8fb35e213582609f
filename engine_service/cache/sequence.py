"""Sequences: tokens, how many of them are cached, and the blocks that hold those."""

from collections.abc import Container
from typing import Protocol, Self

from engine_service.cache.lane import Lane
from engine_service.cache.pool import BLOCK_TOKENS, blocks_for
from engine_service.cache.prefixes import longest_hit, take_hit
from engine_service.cache.prompt import Prompt
from engine_service.cache.state import RecurrentState
from engine_service.cache.table import BlockTable


class Owner(Protocol):
    # Its live sequences, in the order that they were made.
    members: "dict[Sequence, None]"


class Sequence:
    # Only a RecurrentSequence has one.
    state: RecurrentState | None = None

    def __init__(
        self, owner: Owner, lane: Lane, prompt: Prompt, tokens: list[int], source: "Sequence | None" = None
    ) -> None:
        self.lane, self.prompt, self.tokens = lane, prompt, tokens
        # The encoder's sequence, whose blocks hold the keys and values for cross-attention.
        self.source = source
        self.tables = [BlockTable(lane.pool, window) for window in lane.windows]
        # Rows before `cached` are computed. Those from there to `writable_until` lie in blocks that it alone holds.
        self.cached = self.writable_until = 0
        # How many of its last tokens are a draft that may be taken back.
        self.drafted = 0
        self._owner = owner
        self._keys: list[bytes] = []
        # How many of its blocks the pool has been told the keys of.
        self._published = 0
        self._readers = 0
        owner.members[self] = None
        if source is not None:
            source._readers += 1

    @property
    def owner(self) -> Owner:
        return self._owner

    def belongs_to(self, owner: Owner) -> bool:
        return self in owner.members

    @property
    def is_released(self) -> bool:
        return self not in self._owner.members

    def append(self, token: int) -> None:
        self.tokens.append(token)

    def fork(self) -> Self:
        """The two share their blocks until one of them writes."""
        twin = type(self)(self._owner, self.lane, self.prompt, self.tokens.copy(), self.source)
        twin.tables = [table.fork(self.cached) for table in self.tables]
        twin.cached = twin.writable_until = self.writable_until = self.cached
        twin._keys, twin._published, twin.drafted = self._keys.copy(), self._published, self.drafted
        return twin

    def truncate(self, length: int) -> None:
        self.drafted = max(self.drafted - len(self.tokens[length:]), 0)
        del self.tokens[length:]
        del self._keys[length // BLOCK_TOKENS :]
        if length < self.cached:
            self.rewind(length)

    def evict(self) -> None:
        """Gives up every block. Full ones that are still in the cache when it runs again are not computed twice."""
        self._published = 0
        self.publish()
        self.rewind(0)

    def release(self) -> None:
        if self.is_released:
            return
        del self._owner.members[self]
        self.rewind(0)
        if self.source is not None:
            self.source._readers -= 1
            if not self.source._readers:
                self.source.release()

    # The rest is for the scheduler. Its `keep` is how many of the last tokens must run, as their logits are wanted.

    def rewind(self, cached: int) -> None:
        """Forgets what was computed from here on, or all of it if a window has moved too far to go on from here."""
        if any(table.first > table.first_needed(cached) for table in self.tables):
            cached = 0
        for table in self.tables:
            table.drop_from(blocks_for(cached))
        self.cached = self.writable_until = cached
        self._published = min(self._published, cached // BLOCK_TOKENS)

    def key_to_fill(self, keep: int) -> bytes | None:
        """The key of the next block that it must compute itself, unless that holds a row whose logits are wanted."""
        number = self._longest_hit(self._skippable_keys(keep)) if self.is_behind(keep) else self.cached // BLOCK_TOKENS
        return self._key_at(number, keep)

    def next_key(self, keep: int) -> bytes | None:
        """The same, of the block that it stands in."""
        return self._key_at(self.cached // BLOCK_TOKENS, keep)

    def is_behind(self, keep: int) -> bool:
        """Whether it stands before a block that it has not begun, and that the cache might supply."""
        number, inside = divmod(self.cached, BLOCK_TOKENS)
        return self.writable_until == self.cached and not inside and number < self._skippable_blocks(keep)

    def catch_up(self, keep: int, stop_at: Container[bytes | None]) -> None:
        """Skips the blocks that the cache can supply, up to the first with one of these keys. It `is_behind`."""
        have, keys = self.cached // BLOCK_TOKENS, self._skippable_keys(keep)
        keys = keys[: next((number for number in range(have, len(keys)) if keys[number] in stop_at), None)]
        # Taking a hit from the second tier can push its end out, and what is left is then a shorter one.
        for _ in range(2):
            count = self._longest_hit(keys)
            if count <= have or self._take_hit(keys[:count]):
                return

    def leads(self, other: "Sequence", keep: int) -> bool:
        """Whether it has yet to reach a point from which the other could go on, and undertakes to keep that."""
        return False

    def slide(self, keep: int) -> None:
        """Releases the blocks behind each window."""
        # Drafted tokens among the last `keep` may be taken back, so the window waits for them, for up to a step.
        drafts_run = max(self.cached - (len(self.tokens) - keep), 0)
        row = self.cached - min(drafts_run, self.lane.step_rows) - self.lane.slack
        # After an eviction it would resume from the start of a block.
        row -= row % BLOCK_TOKENS
        for table in self.tables:
            table.drop_before(table.first_needed(row))

    def uncut_end(self, row: int) -> int:
        """The first place from this row on at which a step may leave it, or its end if that comes sooner."""
        span = self.prompt.span_cut_at(row) if self.lane.longest_span else None
        return min(span.end if span else row, len(self.tokens))

    def reserve(self, keep: int, spare: int, *, frugal: bool) -> bool:
        """Takes blocks for its uncached tokens, if `spare` more remain available.

        A table with a window takes only enough for that, and for one step more or, if `frugal`, one row.
        """
        length, ahead = len(self.tokens), 1 if frugal else self.lane.step_rows
        ends = {
            table: self.uncut_end(max(self.cached, table.window) + ahead) if table.window else length
            for table in self.tables
        }
        needed = sum(table.shortfall(self.cached, end) for table, end in ends.items())
        if needed and not self.lane.pool.has_room(needed + spare):
            return False
        for table, end in ends.items():
            table.make_writable(self.cached, end)
        self.writable_until = min(table.end for table in self.tables) * BLOCK_TOKENS
        return True

    def advance(self, cached: int) -> None:
        """A step has filled the blocks up to here."""
        self.cached = cached
        if self.prompt.is_shared and (cached // BLOCK_TOKENS > self._published or self.lane.indivisible):
            self.publish()

    def publish(self) -> None:
        """Lets other sequences find its complete blocks."""
        count = blocks_for(self.cached) if self.lane.indivisible else self.cached // BLOCK_TOKENS
        keys = self._block_keys(count)
        for group, table in enumerate(self.tables):
            for number in range(max(self._published, table.first), count):
                at = number - table.first
                table.blocks[at] = self.lane.pool.publish(table.blocks[at], (group, keys[number]))
        self._published = count

    def _take_hit(self, keys: list[bytes]) -> bool:
        """Goes on after the last of these blocks, if they can still be had."""
        found, count = take_hit(self.lane.pool, self.tables, keys, self.cached // BLOCK_TOKENS), len(keys)
        if found is None:
            return False
        self.rewind(self.cached)
        for table, blocks in zip(self.tables, found, strict=True):
            if count - len(blocks) > table.end:
                # All that it holds lies behind the window now.
                table.drop_before(count - len(blocks))
            table.blocks.extend(blocks)
        self.cached = self.writable_until = min(count * BLOCK_TOKENS, len(self.tokens))
        return True

    def _longest_hit(self, keys: list[bytes]) -> int:
        count = longest_hit(self.lane.pool, self.tables, keys, self.cached // BLOCK_TOKENS)
        return 0 if self.lane.indivisible and count < blocks_for(len(self.tokens)) else count

    def _key_at(self, number: int, keep: int) -> bytes | None:
        is_skippable = self.cached < len(self.tokens) and number < self._skippable_blocks(keep)
        return self._block_keys(number + 1)[number] if is_skippable else None

    def _skippable_keys(self, keep: int) -> list[bytes]:
        count = self._skippable_blocks(keep)
        return self._block_keys(count)[:count]

    def _skippable_blocks(self, keep: int) -> int:
        if self.lane.pools:
            return 0
        return blocks_for(len(self.tokens)) if self.lane.indivisible else (len(self.tokens) - keep) // BLOCK_TOKENS

    def _block_keys(self, count: int) -> list[bytes]:
        """The keys of at least the first `count` blocks. Each is a hash of all that the block depends on."""
        for number in range(len(self._keys), count):
            root = self.prompt.whole_key if self.lane.indivisible else self.prompt.root_key
            parent = self._keys[-1] if number else root
            self._keys.append(self.prompt.block_key(parent, self.tokens, number * BLOCK_TOKENS))
        return self._keys
