"""How much a sequence with recurrent state computes again, and what its snapshots cost."""

import pytest

from engine_service.cache.lane import Lane
from engine_service.cache.prompt import Prompt
from engine_service.request.branch import Branch
from engine_service.scheduling.scheduler import Scheduler
from tests.support.fake_memory import LoneRequest, compute

SLOT = 5


class Hybrid(LoneRequest):
    def __init__(self, capacity=200, tier_slots=0):
        super().__init__(capacity, tier_slots)
        self.lane = Lane(self.pool, 50, 1000, state_blocks=SLOT)

    def open(self, tokens):
        return self.job.sequences.open(self.lane, Prompt(list(tokens), scope=b"", is_shared=True))

    def serve(self, prompt, answer=()):
        """Returns the rows that the prompt took."""
        sequence = self.open(prompt)
        rows = self.rows_to_run(sequence)
        self.grow(sequence, answer)
        sequence.release()
        return rows

    def push_out(self):
        self.pool.release([self.pool.allocate() for _ in range(self.pool.available)])

    @property
    def snapshots(self):
        return sum(group == -1 for group, _ in self.pool._block_of)


@pytest.mark.parametrize(("length", "rows"), [(200, 8), (208, 16), (209, 1)])
def test_a_repeated_prompt_runs_its_last_block(length, rows):
    hybrid = Hybrid()
    assert hybrid.serve(range(length), [1] * 40) == length
    assert hybrid.serve(range(length)) == rows


def test_a_second_turn_runs_what_is_new_and_a_long_answer_leaves_one_snapshot():
    hybrid = Hybrid()
    hybrid.serve(range(110), [1] * 140)
    assert hybrid.snapshots == 2
    assert hybrid.serve([*range(110), *[1] * 140, *[2] * 20]) == 270 - 240


@pytest.mark.parametrize("length", [97, 100, 104])
def test_a_second_turn_hits_though_the_template_drops_the_end_of_the_first_prompt(length):
    hybrid, kept = Hybrid(), length - 5
    hybrid.serve(range(length), [1] * 20)
    assert hybrid.serve([*range(kept), *[2] * 30]) == kept % 16 + 30


def test_the_third_prompt_with_a_common_start_resumes_where_the_first_two_parted():
    hybrid = Hybrid()
    assert [hybrid.serve([*range(70), *[token] * 60]) for token in (1, 2, 3)] == [130, 130, 130 - 64]


def test_a_rejected_draft_runs_only_its_accepted_tokens_again():
    hybrid = Hybrid()
    sequence = hybrid.open(range(40))
    hybrid.rows_to_run(sequence)
    rerun = 0
    for accepted in [2, 5, 0, 4, 1, 5, 3, 3, 0, 2] * 3:
        sequence.tokens += [7] * 6
        assert hybrid.rows_to_run(sequence, keep=6) == rerun + 6
        sequence.truncate(len(sequence.tokens) - 5 + accepted)
        # A block's end among them has a snapshot too.
        rerun = min(accepted % 5, len(sequence.tokens) % 16)
    assert hybrid.snapshots <= 4


@pytest.mark.parametrize("slots", [1, 2])
def test_a_draft_runs_only_if_there_is_room_to_take_it_back(slots):
    hybrid = Hybrid(7 + slots * SLOT)
    branch = Branch([hybrid.open(range(100))], None, 0)
    hybrid.rows_to_run(*branch.sequences)
    for token in range(5):
        branch.append(token)
        branch.set_draft([7] * 3)
        if slots == 1:
            assert not compute(hybrid.memory, hybrid.job, branch.sequences, keep=4)
            branch.set_draft([])
        assert hybrid.rows_to_run(*branch.sequences, keep=1 if slots == 1 else 4) == (1 if slots == 1 else 4)


def test_a_draft_model_goes_back_to_the_start_of_its_draft():
    hybrid = Hybrid()
    sequence = hybrid.open(range(43))
    hybrid.rows_to_run(sequence)
    for sequence.drafted in range(1, 25):
        hybrid.grow(sequence, [7])
    sequence.truncate(45)
    sequence.drafted = 0
    sequence.append(8)
    assert hybrid.rows_to_run(sequence) == 3


def test_forks_share_a_slot_until_they_run_and_dropped_ones_leave_nothing():
    hybrid = Hybrid()
    beam = hybrid.open(range(20))
    hybrid.rows_to_run(beam)
    for _ in range(100):
        held = hybrid.pool.held
        forks = [beam.fork() for _ in range(3)]
        assert hybrid.pool.held == held
        for token, fork in enumerate(forks):
            fork.append(token)
        beam.release()
        assert hybrid.rows_to_run(*forks) == 3
        beam = forks.pop()
        for fork in forks:
            fork.release()
    assert hybrid.snapshots == 1 + 3


@pytest.mark.parametrize("length", [1, 16, 17, 130])
def test_a_prompt_runs_in_the_fewest_blocks_that_intake_accepts(length):
    hybrid = Hybrid(Hybrid().lane.least_blocks(length))
    assert hybrid.serve(range(length)) == length


@pytest.mark.parametrize("extra", range(2 * SLOT))
def test_one_prompts_snapshots_do_not_take_the_room_of_a_negative_prompt(extra):
    hybrid = Hybrid(2 * Hybrid().lane.least_blocks(40) + extra)
    scheduler = Scheduler(hybrid.lane)
    hybrid.job.want([hybrid.open([token] * 40) for token in (1, 2)], keep=1)
    scheduler.add(hybrid.job)
    assert scheduler.plan() is not None


def test_an_offloaded_sequence_computes_only_its_partial_block_again():
    hybrid = Hybrid(40, tier_slots=40)
    sequence = hybrid.open(range(100))
    hybrid.rows_to_run(sequence)
    hybrid.grow(sequence, [1] * 50)
    sequence.append(7)
    sequence.evict()
    hybrid.push_out()
    assert hybrid.rows_to_run(sequence) == 151 - 144
    assert hybrid.pool.restored == 9 + SLOT


def test_evicted_beams_share_their_past_again():
    hybrid = Hybrid()
    first = hybrid.open(range(100))
    hybrid.rows_to_run(first)
    second = first.fork()
    hybrid.grow(second, [1] * 50)
    third = second.fork()
    for sequence, token in ((first, 2), (second, 3), (third, 4)):
        hybrid.grow(sequence, [token] * (170 - len(sequence.tokens)))
    hybrid.job.evict()
    hybrid.push_out()
    assert hybrid.rows_to_run(first, second, third) == 170 + (170 - 96) + (170 - 144)
