"""Sequences of a model with recurrent layers, which can go on only from a length whose state was kept.

Snapshots are taken where a sequence is likely to resume:

- at the prompt's last block boundary, where the same prompt would;
- at the boundary before that too, if the last lies in the few tokens that a chat's next turn may drop;
- where two sequences were seen to part;
- at the latest boundary, for a chat's next turn or after a preemption;
- before a draft. When part of it is rejected, the accepted tokens run again with the next step.

The last two pass: each is forgotten once there is a later one. Only a draft's snapshot is sure to get a slot. The
others are left out when the pool has no room for them.
"""

import bisect
from collections.abc import Container
from typing import Self

from engine_service.cache.lane import Lane
from engine_service.cache.pool import BLOCK_TOKENS
from engine_service.cache.prompt import Prompt
from engine_service.cache.sequence import Owner, Sequence
from engine_service.cache.state import RecurrentState

# Chat templates may end a prompt with a few tokens, such as <think>, which they leave out once that turn is history.
_TEMPLATE_TAIL = 8


class RecurrentSequence(Sequence):
    state: RecurrentState

    def __init__(
        self, owner: Owner, lane: Lane, prompt: Prompt, tokens: list[int], source: Sequence | None = None
    ) -> None:
        super().__init__(owner, lane, prompt, tokens, source)
        self.state = RecurrentState(lane.pool, lane.state_blocks)
        # The lengths at which it leaves a snapshot for good.
        tails = (1, _TEMPLATE_TAIL) if prompt.is_shared else ()
        self._lasting = {_boundary(len(prompt.tokens) - tail) for tail in tails}
        # Those at which other sequences of its request wait for one.
        self._awaited: set[int] = set()
        # The snapshots that pass, with their lengths. Forks share this, so that those of a dropped beam pass too.
        self._passing: dict[bytes, int] = {}
        # How many of its tokens are not a draft.
        self._confirmed = 0

    def fork(self) -> Self:
        twin = super().fork()
        twin.state, twin._passing = self.state.fork(), self._passing
        return twin

    def rewind(self, cached: int) -> None:
        if cached >= self.cached:
            self.state.cancel()
        else:
            self.state.clear()
            cached = self._resume_at_or_before(cached)
        super().rewind(cached)
        if not self.cached:
            self.state.clear()

    def catch_up(self, keep: int, stop_at: Container[bytes | None]) -> None:
        super().catch_up(keep, stop_at)
        # Another sequence has had the same tokens up to here, and left no state.
        self._lasting.add(super()._longest_hit(self._skippable_keys(keep)) * BLOCK_TOKENS)

    def leads(self, other: Sequence, keep: int) -> bool:
        ours, theirs = self._skippable_keys(keep), other._skippable_keys(keep)
        numbers = range(min(len(ours), len(theirs)))
        common = bisect.bisect(numbers, False, key=lambda number: ours[number] != theirs[number]) * BLOCK_TOKENS
        if common <= max(self.cached, other.cached):
            return False
        self._awaited.add(common)
        return True

    def reserve(self, keep: int, spare: int, *, frugal: bool) -> bool:
        self.state.cancel()
        self.writable_until = self.cached
        # Without its snapshot, a rejected draft would have the whole sequence run again.
        lacking = self.state.shortfall() + (self.lane.state_blocks if self.drafted else 0)
        if lacking and not self.lane.pool.has_room(lacking + spare):
            return False
        if not super().reserve(keep, spare + lacking, frugal=frugal):
            return False
        self._confirmed = len(self.tokens) - max(keep - 1, self.drafted)
        # A draft model runs a token at a time, so its state before the draft is the one that it stands on.
        if 0 < self.cached == self._confirmed < len(self.tokens):
            self.state.publish(self._note_snapshot(self.cached))
        self.state.reserve(self.cached, self._wanted_snapshots(frugal), spare)
        return True

    def advance(self, cached: int) -> None:
        lengths = [each for each in sorted(self.state.writes(cached)) if each < cached or self._may_resume_at(each)]
        self.state.advance(cached, {length: self._note_snapshot(length) for length in lengths})
        super().advance(cached)
        if lengths:
            self._forget_passed()
        # Each step needs slots of its own.
        self.writable_until = cached

    def _may_resume_at(self, length: int) -> bool:
        return length % BLOCK_TOKENS == 0 or length == self._confirmed < len(self.tokens)

    def _wanted_snapshots(self, frugal: bool) -> list[int]:
        """The lengths at which its next step should keep or leave one, the most useful first."""
        length = len(self.tokens)
        wanted = [*([self._confirmed] if self.drafted else []), *sorted(self._awaited)]
        if not frugal:
            wanted += [self.cached, *sorted(self._lasting), self._confirmed, _boundary(length)]
        end = min(length, self.cached + self.lane.step_rows)
        inside = (each for each in dict.fromkeys(wanted) if self.cached <= each < end)
        return [each for each in inside if each == self.cached or not self.state.has(self._state_key(each))]

    def _note_snapshot(self, length: int) -> bytes:
        """Returns the key for a snapshot that is about to be published, and lists it if it is to pass."""
        key = self._state_key(length)
        # One that is there already may be another request's.
        if length not in self._lasting | self._awaited and not self.state.has(key):
            self._passing[key] = length
        return key

    def _forget_passed(self) -> None:
        """Keeps the latest snapshot outside a draft, and the latest such at a boundary."""
        confirmed = [length for length in self._passing.values() if length <= self._confirmed]
        latest = (
            max(confirmed, default=0),
            max((length for length in confirmed if length % BLOCK_TOKENS == 0), default=0),
        )
        for key, length in list(self._passing.items()):
            if length <= self._confirmed and length not in latest:
                del self._passing[key]
                self.state.forget(key)

    def _resume_at_or_before(self, most: int) -> int:
        """Takes the latest snapshot that there is, and returns its length."""
        lengths = {*range(BLOCK_TOKENS, most + 1, BLOCK_TOKENS), *self._passing.values()}
        for length in sorted((length for length in lengths if length <= most), reverse=True):
            key = self._state_key(length)
            if self.state.has(key) and (slot := self.state.find(key)):
                self.state.slot = slot
                return length
        return 0

    def _longest_hit(self, keys: list[bytes]) -> int:
        have = self.cached // BLOCK_TOKENS
        counts = range(super()._longest_hit(keys), have, -1)
        return next((count for count in counts if self.state.has(keys[count - 1])), have)

    def _take_hit(self, keys: list[bytes]) -> bool:
        slot = self.state.find(keys[-1])
        if slot is None:
            return False
        if not super()._take_hit(keys):
            self.lane.pool.release(slot)
            return False
        self.state.clear()
        self.state.slot = slot
        return True

    def _state_key(self, length: int) -> bytes:
        count, inside = divmod(length, BLOCK_TOKENS)
        parent = self._block_keys(count)[count - 1] if count else self.prompt.root_key
        return self.prompt.block_key(parent, self.tokens[:length], length - inside) if inside else parent


def _boundary(length: int) -> int:
    return length - length % BLOCK_TOKENS
