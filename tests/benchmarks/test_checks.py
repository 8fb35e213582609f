"""The checks that stand between a system's output and its figure."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest

from benchmarks.checks import WrongOutcomeError, check, shared_tokens, word_error_rate
from benchmarks.comparison import measure
from benchmarks.jobs import Job, Outcome
from benchmarks.workloads import FILE_WORKLOADS, WORKLOADS, prompt_rate, rate

BATCH = Job(3, prompts=[[1], [2]])
STREAM = Job(3, stream=True, prompts=[[1]])
SPEECH = Job(224, clips=["a", "b"], scripts=["The cat sat.", "A dog ran."])


@pytest.mark.parametrize(
    ("job", "outcome", "problem"),
    [
        (BATCH, Outcome(1, [[4, 5, 6], [4, 5]]), r"got \[3, 2\]"),
        (BATCH, Outcome(1, [[4, 5, 6], [4, 5, 6, 7]]), r"got \[3, 4\]"),
        (BATCH, Outcome(1, [[4, 5, 6]]), "wanted 2 outputs"),
        (BATCH, Outcome(1, [[4, 5, 6]] * 2, cached_tokens=16), "from a cache"),
        (STREAM, Outcome(1, [[4, 5, 6]], arrivals=[[0.1, 0.2]]), "2 of 3"),
        (STREAM, Outcome(1, [[4, 5, 6]], arrivals=[[0.3] * 3]), "one piece"),
        (SPEECH, Outcome(1, [], ["the cat sat"]), "1 transcripts of 2"),
        (SPEECH, Outcome(1, [], ["the cat sat", ""]), "50% word errors"),
    ],
)
def test_work_that_was_not_done_is_refused(job: Job, outcome: Outcome, problem: str) -> None:
    with pytest.raises(WrongOutcomeError, match=problem):
        check(job, outcome)


def test_rates_count_what_each_workload_defines() -> None:
    assert rate(BATCH, Outcome(2, [[4, 5, 6]] * 2)) == 3
    assert rate(SPEECH, Outcome(4, [])) == 10
    assert rate(STREAM, Outcome(11, [[4, 5, 6]], arrivals=[[10, 10.5, 11]])) == 2
    # Tokens that came with the first were made before the clock started.
    assert rate(STREAM, Outcome(11, [[4, 5, 6]], arrivals=[[10, 10, 11]])) == 1


def test_several_streams_divide_their_phases_at_the_last_first_token() -> None:
    job = Job(4, stream=True, prompts=[[1] * 6] * 2)
    in_step = Outcome(5, [], arrivals=[[2, 3, 4, 5]] * 2)
    assert (prompt_rate(job, in_step), rate(job, in_step)) == (6, 2)
    # The first stream decodes during the second's prompt. Its token of the step that ends it arrives a little late.
    staggered = Outcome(6, [], arrivals=[[1, 2, 3.001, 4], [3, 4, 5, 6]])
    assert (prompt_rate(job, staggered), rate(job, staggered)) == (4, 4 / 3)


def test_outputs_are_compared_by_words_and_by_leading_tokens() -> None:
    assert word_error_rate(["The cat sat down."], [" the bat, sat down now"]) == 0.5
    assert shared_tokens([[1, 2, 3, 4], [5, 6, 7, 8]], [[1, 2, 3, 4], [5, 0, 7, 8]]) == 5 / 8


@dataclass
class Scripted:
    answer: Callable[[Job], Outcome]
    about: str = "1.0"

    def run(self, job: Job) -> Outcome:
        return self.answer(job)


def test_a_system_that_stops_early_gets_no_figure(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("benchmarks.texts.prompt", lambda model, length, rng, task: [rng.randrange(10**9)] * length)
    seen: list[int] = []

    def whole(job: Job) -> Outcome:
        seen.extend(prompt[0] for prompt in job.prompts if len(prompt) == 128)
        return Outcome(2, [[0] * job.new_tokens for _ in job.prompts])

    def early(job: Job) -> Outcome:
        return Outcome(1, [[0] * min(job.new_tokens, 63) for _ in job.prompts])

    entries = measure(WORKLOADS["batch"], {"whole": Scripted(whole), "early": Scripted(early)}, rounds=3)
    assert entries == {"whole": {"about": "1.0", "rates": [512] * 3}, "early": {"absent": "failed"}}
    assert len(set(seen)) == 16 * 4


def test_each_timed_job_follows_a_touch_and_has_a_salt_of_its_own(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("benchmarks.texts.prompt", lambda model, length, rng, task: [rng.randrange(10**9)] * length)
    jobs: list[Job] = []

    def answer(job: Job) -> Outcome:
        jobs.append(job)
        return Outcome(1, [[0] * job.new_tokens], arrivals=[[2 + at / 8 for at in range(job.new_tokens)]])

    entries = measure(FILE_WORKLOADS["1.7b-q4_0"], {"only": Scripted(answer)}, rounds=2)
    assert entries == {"only": {"about": "1.0", "rates": [8, 8], "prompt_rates": [256, 256]}}
    assert [(len(job.prompts[0]), job.new_tokens) for job in jobs] == [(12, 2), (512, 8), *[(12, 2), (512, 64)] * 2]
    assert len({job.cache_salt for job in jobs[1::2]}) == 3
