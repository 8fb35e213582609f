"""Whatever is done to sequences, each reads its own keys, values and state, and every block is accounted for."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from engine_service.cache.lane import Lane
from engine_service.cache.pool import BlockPool
from engine_service.cache.prompt import Prompt
from engine_service.cache.sequence_set import SequenceSet
from engine_service.scheduling.job import Job
from tests.support.fake_memory import FakeMemory, LoneRequest, blocks_of, check_accounting, compute

# Few distinct runs, so that prefixes are often shared.
RUNS = st.lists(st.sampled_from([[1], [2] * 7, [3] * 16, [4] * 17]), min_size=1, max_size=4).map(
    lambda runs: [token for run in runs for token in run]
)
PICKS = st.integers(0, 1000)
has_sequences = precondition(lambda self: self.owner.members)


class PoolMachine(RuleBasedStateMachine):
    @initialize(
        tier_slots=st.sampled_from([0, 4, 40]),
        capacity=st.sampled_from([5, 14]),
        windows=st.sampled_from([(0,), (1,), (20,), (0, 9, 9), (0, 17, 32)]),
        slack=st.sampled_from([0, 5]),
        state_blocks=st.sampled_from([0, 0, 1, 3]),
    )
    def start(self, tier_slots, capacity, windows, slack, state_blocks):
        self.memory, self.owner = FakeMemory(tier_slots), SequenceSet()
        pool = BlockPool(capacity * (len(windows) + state_blocks // 2), self.memory)
        self.lane = Lane(pool, 24, 10_000, windows, slack, state_blocks)

    def pick(self, number):
        return list(self.owner.members)[number % len(self.owner.members)]

    def compute(self, sequence, keep=1):
        compute(self.memory, Job(self.owner), [sequence], min(keep, len(sequence.tokens)))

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
    def shrink_when_idle(self):
        if not self.lane.pool.held:
            self.lane.pool.shrink()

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
TestPool.settings = settings(max_examples=300, stateful_step_count=40, derandomize=True, deadline=None, database=None)


def test_idle_blocks_are_evicted_least_recently_used_first():
    pool = BlockPool(3, FakeMemory())
    for key in (b"a", b"b", b"c"):
        block = pool.allocate()
        pool.publish(block, key)
        pool.release([block])
    pool.release([pool.find(b"a")])
    pool.allocate()
    assert [pool.find(key) is not None for key in (b"a", b"b", b"c")] == [True, False, True]


class Alone(LoneRequest):
    """One request in a pool of its own, with full layers and layers of a window of 32."""

    def __init__(self, capacity=100, tier_slots=0, slack=0):
        super().__init__(capacity, tier_slots)
        self.lane = Lane(self.pool, 16, 1000, windows=(0, 32), slack=slack)

    def open(self, length, **prompt):
        return self.job.sequences.open(self.lane, Prompt(list(range(length)), **prompt))

    def push_out(self, count):
        self.pool.release([self.pool.allocate() for _ in range(count)])


def test_blocks_behind_a_window_go_back_to_the_pool():
    alone = Alone()
    sequence = alone.open(330)
    alone.rows_to_run(sequence)
    assert [len(table.blocks) for table in sequence.tables] == [21, 3]
    assert alone.pool.held == 24


@pytest.mark.parametrize("length", [1, 31, 33, 48, 200])
def test_a_prompt_runs_in_the_fewest_blocks_that_intake_accepts(length):
    alone = Alone(Alone().lane.least_blocks(length))
    assert alone.rows_to_run(alone.open(length)) == length


def test_a_prefix_hits_where_its_window_survives():
    alone, shared = Alone(30), {"scope": b"", "is_shared": True}
    first = alone.open(200, **shared)
    alone.rows_to_run(first)
    first.release()
    # The six free blocks, and the five oldest of the window's.
    alone.push_out(11)
    # The last must compute those five again, and then finds the sixth.
    for length, rows in ((200, 8), (130, 2), (100, 80 + 4)):
        sequence = alone.open(length, **shared)
        assert alone.rows_to_run(sequence) == rows
        sequence.release()


def test_an_offloaded_sequence_computes_only_its_partial_block_again():
    alone = Alone(16, tier_slots=30)
    sequence = alone.open(150)
    alone.rows_to_run(sequence)
    sequence.append(7)
    sequence.evict()
    alone.push_out(16)
    assert alone.rows_to_run(sequence) == 151 - 144
    assert alone.pool.restored == 9 + 2


@pytest.mark.parametrize(("slack", "rows"), [(0, 111), (32, 1)])
def test_going_back_past_a_window_computes_it_again_unless_there_is_slack(slack, rows):
    alone = Alone(slack=slack)
    sequence = alone.open(110)
    alone.rows_to_run(sequence)
    alone.grow(sequence, [5] * 20)
    sequence.truncate(110)
    sequence.append(6)
    assert alone.rows_to_run(sequence) == rows


def test_evicted_beams_share_their_past_again():
    alone = Alone(40)
    first = alone.open(100)
    alone.rows_to_run(first)
    second = first.fork()
    alone.grow(second, [1] * 50)
    third = second.fork()
    for sequence, token in ((first, 2), (second, 3), (third, 4)):
        alone.grow(sequence, [token] * (170 - len(sequence.tokens)))
    held = alone.pool.held
    alone.job.evict()
    alone.push_out(40)
    assert alone.rows_to_run(first, second, third) == 170 + (170 - 96) + (170 - 144)
    assert alone.pool.held <= held
    assert set(blocks_of(first)) & set(blocks_of(second)) & set(blocks_of(third)) == set(first.tables[0].blocks[:6])


def test_a_long_offloaded_prefix_waits_while_there_is_no_room_for_its_window():
    alone = Alone(8, tier_slots=2000)
    alone.lane.windows, alone.lane.context_length = (64,), 20_000
    sequence = alone.open(17_000, scope=b"", is_shared=True)
    # Checking every row of so long a sequence would take seconds.
    alone.memory.run = lambda *_: None
    alone.lane.step_rows = 48
    alone.rows_to_run(sequence)
    sequence.append(7)
    sequence.evict()
    alone.push_out(8)
    for _ in range(5):
        alone.pool.allocate()
    assert not compute(alone.memory, alone.job, [sequence])
    assert alone.pool.restored < 8
