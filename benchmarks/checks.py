"""Refuses an outcome that did less work than its figure would count."""

import re

from benchmarks.jobs import Job, Outcome

# whisper-tiny mishears a synthetic voice now and then. Skipped or invented speech costs far more than this.
MOST_WORD_ERRORS = 0.35


class WrongOutcomeError(Exception):
    pass


def check(job: Job, outcome: Outcome) -> None:
    if outcome.cached_tokens:
        raise WrongOutcomeError(f"{outcome.cached_tokens} prompt tokens came from a cache")
    if job.clips:
        if len(outcome.transcripts) != len(job.clips):
            raise WrongOutcomeError(f"got {len(outcome.transcripts)} transcripts of {len(job.clips)} clips")
        if (rate := word_error_rate(job.scripts, outcome.transcripts)) > MOST_WORD_ERRORS:
            raise WrongOutcomeError(f"the transcripts have {rate:.0%} word errors")
        if job.times_words and len(outcome.word_starts) < 0.9 * len(outcome.transcripts[0].split()):
            raise WrongOutcomeError(f"only {len(outcome.word_starts)} words were timed")
        return
    lengths = [len(ids) for ids in outcome.token_ids]
    if lengths != [job.new_tokens] * len(job.prompts):
        raise WrongOutcomeError(f"wanted {len(job.prompts)} outputs of {job.new_tokens} tokens, got {lengths}")
    if not job.stream:
        return
    if (streamed := [len(times) for times in outcome.arrivals]) != lengths:
        raise WrongOutcomeError(f"{sum(streamed)} of {sum(lengths)} tokens were streamed")
    if any(times[0] == times[-1] for times in outcome.arrivals):
        raise WrongOutcomeError("a stream came in one piece")


def word_error_rate(scripts: list[str], transcripts: list[str]) -> float:
    pairs = [(_words(script), _words(heard)) for script, heard in zip(scripts, transcripts, strict=True)]
    return sum(_edit_distance(said, heard) for said, heard in pairs) / sum(len(said) for said, _ in pairs)


def shared_tokens(reference: list[list[int]], outputs: list[list[int]]) -> float:
    """The share of tokens that come before each output first leaves the reference."""
    shared = 0
    for wanted, got in zip(reference, outputs, strict=True):
        shared += next((at for at, (a, b) in enumerate(zip(wanted, got, strict=True)) if a != b), len(wanted))
    return shared / sum(map(len, reference))


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z0-9']+", text.lower())


def _edit_distance(said: list[str], heard: list[str]) -> int:
    costs = list(range(len(heard) + 1))
    for row, word in enumerate(said, 1):
        above, costs = costs, [row]
        for column, other in enumerate(heard):
            costs.append(min(above[column] + (word != other), above[column + 1] + 1, costs[-1] + 1))
    return costs[-1]
