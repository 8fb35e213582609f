"""A request, as the scheduler sees it: the sequences that it waits for, and their blocks."""

from typing import NamedTuple

from engine_service.cache.sequence import Sequence
from engine_service.cache.sequence_set import SequenceSet


class Claim(NamedTuple):
    """One caller's requests of one priority."""

    caller: str = ""
    # What metrics call it.
    name: str = ""
    weight: float = 1.0
    priority: int = 0

    @property
    def share(self) -> float:
        """Priority multiplies the weight, so that no priority starves another."""
        return self.weight * 4.0**self.priority


class Job:
    def __init__(self, sequences: SequenceSet) -> None:
        self.sequences = sequences
        self.claim = Claim()
        # Its place in the order of arrival.
        self.number = 0
        self.was_preempted = False
        # The step from which it has waited for room as its claim's oldest job. After too long, it is overdue: it
        # preempts later jobs, and none of those preempts it.
        self.first_since: int | None = None
        self.is_overdue = False
        self.may_preempt_from = 0
        # The sequences that it waits for, all of one lane, and how many of their last tokens need logits.
        self.wanted: list[Sequence] = []
        self.keep = 0
        # Set by `reserve`: the sequences with tokens to run, in the order that they must run in, and those tokens.
        self.pending: list[Sequence] = []
        self.rows = 0
        self.last_step = 0
        # Whether it has had the pool to itself, and been evicted all the same, since it began to wait. It then
        # takes no block sooner than it must.
        self.has_restarted = False
        # How many slots of recurrent state its forks and drafts may take for a step, and give back after it.
        self.transient_slots = 0
        # The wanted sequences, after the sources that they read.
        self._needed: list[Sequence] = []

    @property
    def size(self) -> int:
        """About how many tokens of the cache it takes when it runs."""
        members = self.sequences.members
        prompts = sum(len(prompt.tokens) for prompt in {each.prompt for each in members})
        return prompts + sum(max(len(each.tokens) - len(each.prompt.tokens), 0) for each in members)

    def want(self, sequences: list[Sequence], keep: int) -> None:
        self.wanted, self.keep, self.has_restarted = sequences, keep, False
        self._needed = sequences
        if len(sequences) > 1 or keep > 1:
            self.transient_slots = max(self.transient_slots, len(sequences))
        if sequences[0].source is not None:
            self._needed = [*dict.fromkeys(each.source for each in sequences if each.source), *sequences]
        for sequence in sequences:
            if sequence.cached > len(sequence.tokens) - keep:
                sequence.rewind(len(sequence.tokens) - keep)

    def rest(self) -> None:
        """It keeps its blocks, and takes no part in a step until it wants something again."""
        self.wanted = self._needed = []

    def evict(self) -> None:
        """Its wait starts over: logits that it has received so far will come again."""
        self.sequences.evict()

    def reserve(self, spare: int) -> bool:
        """Gets it ready for a step, if `spare` blocks remain available after that."""
        for sequence in self._needed:
            if sequence.writable_until < len(sequence.tokens):
                if not self._take_blocks(spare):
                    return False
                break
        self.pending, self.rows = [], 0
        for sequence in self._needed:
            if rows := len(sequence.tokens) - sequence.cached:
                self.pending.append(sequence)
                self.rows += rows
        return True

    def _take_blocks(self, spare: int) -> bool:
        followers = self._catch_up()
        for sequence in self.wanted:
            sequence.slide(self.keep)
        filling = set()
        for sequence in self._needed:
            # Beams that were evicted share their past again: one computes it, and the others catch up.
            if sequence in followers:
                break
            if (key := sequence.next_key(self.keep)) is not None:
                if key in filling:
                    break
                filling.add(key)
            lacks_room = sequence.writable_until < len(sequence.tokens)
            if lacks_room and not sequence.reserve(self.keep, spare, frugal=self.has_restarted):
                return False
            if sequence.prompt.cached_tokens is None:
                sequence.prompt.cached_tokens = min(sequence.cached, len(sequence.prompt.tokens))
        return True

    def _catch_up(self) -> set[Sequence]:
        """Returns those that should wait for an earlier one.

        Comes before any window slides, as a block that one sequence is done with may be what another needs.
        """
        behind = [sequence for sequence in self._needed if sequence.is_behind(self.keep)]
        to_fill = set()
        if behind and len(self.wanted) > 1:
            for sequence in self._needed:
                sequence.publish()
            # One that has lost its window holds back those that share its past, or each would hold its own copy.
            to_fill = {sequence.key_to_fill(self.keep) for sequence in self._needed}
        for sequence in behind:
            sequence.catch_up(self.keep, stop_at=to_fill)
        pairs = ((earlier, sequence) for sequence in behind for earlier in self._needed[: self._needed.index(sequence)])
        return {sequence for earlier, sequence in pairs if earlier.leads(sequence, self.keep)}
