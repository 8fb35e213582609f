"""Spans whose rows see each other both ways, in small steps and small pools, and through the prefix cache."""

import random

import numpy as np
import pytest

from engine_service.cache.lane import Lane
from engine_service.cache.pool import BLOCK_TOKENS, BlockPool
from engine_service.cache.prompt import Prompt, Span
from engine_service.cache.sequence_set import SequenceSet
from engine_service.scheduling.job import Job
from engine_service.scheduling.scheduler import Scheduler
from tests.support.fake_memory import FakeMemory, check_accounting

LONGEST = 45


class SpanMemory(FakeMemory):
    """A slot holds the data of the spans that its row has seen, as far as the step that computed it went."""

    def run(self, sequence, start, end):
        for table in sequence.tables:
            first = max(start + 1 - table.window, 0) if table.window else 0
            for row in range(first, end):
                block = table.blocks[row // BLOCK_TOKENS - table.first]
                if row >= start:
                    assert not sequence.lane.pool.is_shared(block)
                    self.blocks[block][row % BLOCK_TOKENS] = seen(sequence.prompt, row, end)
                assert self.blocks[block][row % BLOCK_TOKENS] == seen(sequence.prompt, row, len(sequence.tokens))


def seen(prompt, row, end):
    return row, [(span.offset, span.data[: end - span.offset].tolist()) for span in prompt.spans if span.offset <= row]


def draw_prompt(rng):
    """Spans that differ only in their last row, so that a key which left that out would be found."""
    spans, length = [], 0
    for _ in range(rng.randint(0, 3)):
        offset, rows = length + rng.choice([0, 5]), rng.choice([20, LONGEST])
        spans.append(Span(offset, rows, np.array([0] * (rows - 1) + [rng.randrange(2)]), is_bidirectional=True))
        length = offset + rows
    return Prompt([1] * (length + rng.choice([0, 0, 9]) or 1), spans=spans, scope=b"", is_shared=True)


@pytest.mark.parametrize("seed", range(30))
def test_a_step_never_ends_within_a_span_and_every_job_ends(seed):
    rng = random.Random(seed)
    windows, memory = rng.choice([(0,), (7,), (0, 20, 20)]), SpanMemory(rng.choice([0, 30]))
    pool = BlockPool(rng.choice([12, 60]) * len(windows), memory)
    lane = Lane(pool, rng.choice([3, 16, 50]), 1000, windows, longest_span=LONGEST)
    scheduler, steps_left = Scheduler(lane), {}
    for _ in range(12):
        job = Job(SequenceSet())
        job.want([job.sequences.open(lane, draw_prompt(rng))], keep=1)
        scheduler.add(job)
        steps_left[job] = rng.randint(1, 25)
    while steps_left:
        plan = scheduler.plan()
        assert 0 < sum(chunk.end - chunk.start for chunk in plan.chunks) <= lane.step_rows + LONGEST
        for chunk in plan.chunks:
            memory.run(chunk.sequence, chunk.start, chunk.end)
        for chunk in plan.chunks:
            chunk.sequence.advance(chunk.end)
        for job in (share.job for share in plan.shares if share.ends_wait):
            steps_left[job] -= 1
            job.wanted[0].append(2)
            # Asking for the logits of earlier rows again goes back, at times into a span.
            job.want(job.wanted, keep=min(rng.choice([1, 1, 12]), len(job.wanted[0].tokens)))
            if not steps_left[job]:
                del steps_left[job]
                scheduler.remove(job)
        check_accounting(pool, [sequence for job in steps_left for sequence in job.sequences.members])
    assert pool.held == 0


def keys_of(prompt, tokens):
    return [prompt.block_key(b"", tokens, start) for start in range(0, len(tokens), BLOCK_TOKENS)]


def test_keys_cover_each_axis_and_a_next_turn_has_the_keys_of_generated_rows():
    def prompt(length, width_at_20=18):
        axes = [[*range(16), *range(14, length - 2)] for _ in range(3)]
        axes[2][20] = width_at_20
        return Prompt([1] * length, axes[0], spatial_positions=(axes[1], axes[2]))

    tokens = [1] * 64
    assert keys_of(prompt(40), tokens) == keys_of(prompt(64), tokens)
    assert keys_of(prompt(40), tokens)[0] == keys_of(Prompt(tokens), tokens)[0]
    assert keys_of(prompt(40), tokens)[1] != keys_of(prompt(40, width_at_20=3), tokens)[1]


def test_generated_tokens_count_on_from_the_last_position_of_each_axis():
    prompt = Prompt([1] * 3, [0, 1, 1], spatial_positions=([0, 1, 2], [0, 1, 7]))
    assert prompt.positions_of(2, 5) == [[1, 2, 3], [2, 3, 4], [7, 8, 9]]
    assert prompt.position_shift == 5


def test_a_block_or_a_step_looks_at_few_of_a_long_videos_frames(monkeypatch):
    prompt = Prompt([0] * 4096, spans=[Span(row, 1, np.zeros(1), is_media=True) for row in range(4096)])
    looked_at = set()
    monkeypatch.setattr(Span, "end", property(lambda span: looked_at.add(span) or span.offset + span.length))
    prompt.block_key(b"", prompt.tokens, 4000)
    assert prompt.spans_in(4000, 4003) == prompt.spans[4000:4003]
    assert len(looked_at) < 50
