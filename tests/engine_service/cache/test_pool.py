"""Whatever is done to sequences, each reads its own keys and values, and every block is accounted for."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from engine_service.cache.pool import BlockPool
from engine_service.cache.prompt import Prompt
from engine_service.cache.sequence import Lane, SequenceSet
from tests.support.fake_memory import FakeMemory, check_accounting

# Few distinct runs, so that prefixes are often shared.
RUNS = st.lists(st.sampled_from([[1], [2] * 7, [3] * 16, [4] * 17]), min_size=1, max_size=4).map(
    lambda runs: [token for run in runs for token in run]
)
PICKS = st.integers(0, 1000)
has_sequences = precondition(lambda self: self.owner.members)


class PoolMachine(RuleBasedStateMachine):
    @initialize(tier_blocks=st.sampled_from([0, 3, 40]), capacity=st.sampled_from([5, 14]))
    def start(self, tier_blocks, capacity):
        self.memory, self.owner = FakeMemory(tier_blocks), SequenceSet()
        self.lane = Lane(BlockPool(capacity, self.memory), step_rows=64, context_length=1000)

    def pick(self, number):
        return list(self.owner.members)[number % len(self.owner.members)]

    def compute(self, sequence, keep=1):
        if sequence.reserve(min(keep, len(sequence.tokens)), {}):
            self.memory.run(sequence, sequence.cached, len(sequence.tokens))
            sequence.advance(len(sequence.tokens))

    @rule(tokens=RUNS, scope=st.sampled_from([b"a", b"b"]), shared=st.booleans())
    def open(self, tokens, scope, shared):
        self.compute(self.owner.open(self.lane, Prompt(tokens, scope=scope, is_shared=shared)))

    @has_sequences
    @rule(number=PICKS, tokens=RUNS, keep=st.sampled_from([1, 3, 20]))
    def grow(self, number, tokens, keep):
        self.pick(number).tokens += tokens
        self.compute(self.pick(number), keep)

    @has_sequences
    @rule(number=PICKS)
    def fork(self, number):
        self.pick(number).fork()

    @has_sequences
    @rule(number=PICKS, length=PICKS)
    def truncate(self, number, length):
        self.pick(number).truncate(1 + length % len(self.pick(number).tokens))

    @has_sequences
    @rule(number=PICKS)
    def release(self, number):
        self.pick(number).release()

    @has_sequences
    @rule(number=PICKS)
    def evict(self, number):
        self.pick(number).evict()

    @rule()
    def forget_idle(self):
        self.lane.pool.forget_idle()

    @invariant()
    def every_sequence_reads_its_own(self):
        check_accounting(self.lane.pool, self.owner.members)
        for sequence in self.owner.members:
            self.memory.check(sequence, sequence.cached)

    def teardown(self):
        if hasattr(self, "owner"):
            self.owner.release()
            assert self.lane.pool.held == 0


TestPool = PoolMachine.TestCase
TestPool.settings = settings(max_examples=120, stateful_step_count=40, derandomize=True, deadline=None, database=None)


def test_idle_blocks_are_evicted_least_recently_used_first():
    pool = BlockPool(3, FakeMemory())
    for key in (b"a", b"b", b"c"):
        block = pool.allocate()
        pool.publish(block, key)
        pool.release([block])
    pool.release([pool.find(b"a")])
    pool.allocate()
    assert [pool.find(key) is not None for key in (b"a", b"b", b"c")] == [True, False, True]


def test_an_offloaded_sequence_returns_whole():
    memory, owner = FakeMemory(tier_blocks=8), SequenceSet()
    lane = Lane(BlockPool(3, memory), step_rows=64, context_length=1000)
    sequence = owner.open(lane, Prompt(list(range(40))))
    sequence.reserve(1, {})
    memory.run(sequence, 0, 40)
    sequence.advance(40)
    sequence.append(7)
    sequence.evict()
    lane.pool.release([lane.pool.allocate() for _ in range(3)])
    assert sequence.reserve(1, {})
    assert (sequence.cached, memory.restored) == (40, 3)
    memory.check(sequence, 40)
