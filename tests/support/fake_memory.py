"""A KV cache of plain values: each slot holds the tokens that it was computed from, so any mix-up shows."""

from collections import Counter, OrderedDict

from engine_service.cache.pool import BLOCK_TOKENS, Storage


class FakeMemory(Storage):
    def __init__(self, tier_blocks=0):
        self.blocks, self.tier, self.tier_blocks, self.restored = {}, OrderedDict(), tier_blocks, 0

    def copy(self, source, target):
        self.blocks[target] = dict(self.blocks[source])

    def prepare(self, block):
        self.blocks[block] = {}

    def save(self, block, key):
        if self.tier_blocks:
            self.tier[key] = self.blocks[block]
            if len(self.tier) > self.tier_blocks + 1:
                self.tier.popitem(last=False)
        self.blocks[block] = {}

    def holds(self, key):
        if key in self.tier:
            self.tier.move_to_end(key)
        return key in self.tier

    def restore(self, key, block):
        self.blocks[block] = dict(self.tier[key])
        self.restored += 1

    def run(self, sequence, start, end):
        """As a step does: reads all that is before the chunk, and writes the chunk."""
        self.check(sequence, start)
        if sequence.source is not None:
            self.check(sequence.source, len(sequence.source.tokens))
        for index in range(start, end):
            self.blocks[sequence.blocks[index // BLOCK_TOKENS]][index % BLOCK_TOKENS] = _content(sequence, index)

    def check(self, sequence, count):
        for index in range(count):
            assert self.blocks[sequence.blocks[index // BLOCK_TOKENS]][index % BLOCK_TOKENS] == _content(
                sequence, index
            )


def _content(sequence, index):
    seen = sequence.tokens if sequence.lane.indivisible else sequence.tokens[: index + 1]
    return sequence.prompt.scope, sequence.source and tuple(sequence.source.tokens), tuple(seen), index


def check_accounting(pool, sequences):
    references = Counter(block for sequence in sequences for block in sequence.blocks)
    assert pool.held == len(references)
    assert pool.available + pool.held == pool.capacity
    assert all(pool.is_shared(block) == (count > 1) for block, count in references.items())
