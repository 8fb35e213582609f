"""A KV cache of plain values: each slot holds the tokens that it was computed from, so any mix-up shows."""

import math
from collections import Counter

from engine_service.cache.pool import BLOCK_TOKENS, BlockPool, Storage
from engine_service.cache.sequence_set import SequenceSet
from engine_service.scheduling.job import Job


class FakeMemory(Storage):
    shrinks = True

    def __init__(self, tier_slots=0):
        self.blocks, self.tier, self.tier_slots, self.rows_run = {}, [None] * tier_slots, tier_slots, 0
        # The most blocks that there is memory for, as on a GPU that another process is filling.
        self.limit, self.secured = math.inf, 0

    def secure(self, blocks):
        self.secured = max(self.secured, min(blocks, self.limit))
        return self.secured

    def copy(self, source, target):
        self.blocks[target] = dict(self.blocks[source])

    def prepare(self, block):
        assert block < self.secured
        self.blocks[block] = {}

    def give_back(self):
        self.secured = 0
        self.blocks.clear()

    def save(self, block, slot):
        self.tier[slot], self.blocks[block] = self.blocks[block], {}

    def restore(self, slot, block):
        self.blocks[block] = dict(self.tier[slot])

    def run(self, sequence, start, end):
        """As a step does: reads all that the chunk attends to, and writes the chunk."""
        self.check(sequence, start)
        if sequence.source is not None:
            self.check(sequence.source, len(sequence.source.tokens))
        for group, table in enumerate(sequence.tables):
            for index in range(start, end):
                block = _block(table, index)
                assert not sequence.lane.pool.is_shared(block)
                self.blocks[block].pop("state", None)
                self.blocks[block][index % BLOCK_TOKENS] = _content(sequence, group, index)
        for length, slot in sequence.state.writes(end).items() if sequence.state else ():
            for piece, block in enumerate(slot):
                assert not sequence.lane.pool.is_shared(block)
                assert not sequence.lane.pool.is_published(block)
                self.blocks[block] = {"state": _content(sequence, -1 - piece, length - 1)}
        self.rows_run += end - start

    def check(self, sequence, row):
        """That all is there which this row attends to."""
        if sequence.state:
            expected = [
                _content(sequence, -1 - piece, row - 1) for piece in range(sequence.lane.state_blocks if row else 0)
            ]
            assert [self.blocks[block]["state"] for block in sequence.state.slot] == expected
        for group, table in enumerate(sequence.tables):
            for index in range(max(row + 1 - table.window, 0) if table.window else 0, row):
                assert self.blocks[_block(table, index)][index % BLOCK_TOKENS] == _content(sequence, group, index)


def _block(table, index):
    assert index // BLOCK_TOKENS >= table.first
    return table.blocks[index // BLOCK_TOKENS - table.first]


def _content(sequence, group, index):
    seen = sequence.tokens if sequence.lane.indivisible else sequence.tokens[: index + 1]
    return sequence.prompt.scope, sequence.source and tuple(sequence.source.tokens), tuple(seen), group, index


def blocks_of(sequence):
    in_tables = [block for table in sequence.tables for block in table.blocks]
    return in_tables + (sequence.state.held if sequence.state else [])


def check_accounting(pool, sequences):
    """Every block is held as often as the sequences list it, or is idle, or is free: one of the three."""
    references = Counter(block for sequence in sequences for block in blocks_of(sequence))
    assert pool._references == [references[block] for block in range(pool.capacity)]
    assert sorted([*references, *pool._idle, *pool._free]) == list(range(pool.capacity))
    assert pool.held == len(references)
    assert all(sum(len(table.blocks) for table in each.tables) <= each.lane.most_blocks() for each in sequences)


def compute(memory, job, sequences, keep=1):
    """Runs the sequences to their ends with no scheduler, a step at a time. Returns whether the pool held them."""
    job.want(sequences, keep)
    while job.reserve(spare=0):
        if not job.pending:
            return True
        sequence = job.pending[0]
        end = min(len(sequence.tokens), sequence.writable_until, sequence.cached + sequence.lane.step_rows)
        assert end > sequence.cached
        memory.run(sequence, sequence.cached, end)
        sequence.advance(end)
    return False


class LoneRequest:
    """One request in a pool of its own."""

    def __init__(self, capacity, tier_slots):
        self.memory, self.job = FakeMemory(tier_slots), Job(SequenceSet())
        self.pool = BlockPool(capacity, self.memory)

    def rows_to_run(self, *sequences, keep=1):
        before = self.memory.rows_run
        assert compute(self.memory, self.job, list(sequences), keep)
        return self.memory.rows_run - before

    def grow(self, sequence, tokens):
        for token in tokens:
            sequence.append(token)
            assert self.rows_to_run(sequence) == 1
