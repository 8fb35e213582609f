"""The work on which systems are compared, and the figure that each yields."""

import random
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks import speech, texts
from benchmarks.jobs import Job, Outcome

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
T5 = "google-t5/t5-small"
WHISPER = "openai/whisper-tiny"

PROMPT_TOKENS, NEW_TOKENS = 128, 64
# Whisper's own limit for a window. Transcripts end long before it.
TRANSCRIPT_TOKENS = 224


@dataclass(frozen=True)
class Workload:
    name: str
    model: str
    requests: int
    beams: int = 1
    stream: bool = False

    @property
    def unit(self) -> str:
        return "audio s/s" if self.model == WHISPER else "decode tokens/s" if self.stream else "tokens/s"

    def job(self, round_name: str, folder: Path) -> Job:
        """The same for every system in a round, and new in each round, so that no cache can help."""
        rng = random.Random(f"{self.name} {round_name}")
        if self.model == WHISPER:
            paths = [folder / f"{round_name}-{index}.npy" for index in range(self.requests)]
            scripts = [speech.write_clip(path, rng) for path in paths]
            return Job(TRANSCRIPT_TOKENS, self.beams, clips=list(map(str, paths)), scripts=scripts)
        task = "translate English to German: " if self.model == T5 else ""
        prompts = [texts.prompt(self.model, PROMPT_TOKENS, rng, task) for _ in range(self.requests)]
        return Job(NEW_TOKENS, self.beams, self.stream, prompts)


def rate(job: Job, outcome: Outcome) -> float:
    if job.clips:
        return len(job.clips) * speech.CLIP_SECONDS / outcome.seconds
    if job.stream:
        first, last = outcome.arrivals[0], outcome.arrivals[-1]
        return sum(arrival > first for arrival in outcome.arrivals) / (last - first)
    return sum(map(len, outcome.token_ids)) / outcome.seconds


_SINGLE = Workload("single", SMOLLM, 1, stream=True)
_BATCH = Workload("batch", SMOLLM, 16)
WORKLOADS = {
    workload.name: workload
    for workload in (
        _SINGLE,
        _BATCH,
        Workload("beam", SMOLLM, 1, beams=4),
        Workload("t5", T5, 8, beams=4),
        Workload("whisper", WHISPER, 8, beams=5),
        replace(_SINGLE, name="single-360m", model=SMOLLM_360M),
        replace(_BATCH, name="batch-360m", model=SMOLLM_360M),
    )
}
