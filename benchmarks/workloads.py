"""The work on which systems are compared, and the figure that each yields."""

import random
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks import speech, texts
from benchmarks.jobs import Job, Outcome
from benchmarks.random_models import HYBRID, MIXTURE

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMOLLM_1_7B = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
T5 = "google-t5/t5-small"
WHISPER = "openai/whisper-tiny"

PROMPT_TOKENS, NEW_TOKENS = 128, 64
# Whisper's own limit for a window. Transcripts end long before it.
TRANSCRIPT_TOKENS = 224
# With its new tokens, this fills no block of Tandem's cache, so it leaves no prefix there.
_TOUCH_TOKENS = 12


@dataclass(frozen=True)
class Workload:
    name: str
    model: str
    requests: int
    beams: int = 1
    stream: bool = False
    prompt_tokens: int = PROMPT_TOKENS
    new_tokens: int = NEW_TOKENS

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
        prompts = [texts.prompt(self.model, self.prompt_tokens, rng, task) for _ in range(self.requests)]
        return Job(self.new_tokens, self.beams, self.stream, prompts)

    def touch(self, round_name: str, folder: Path) -> Job:
        """The least job that reads all the weights."""
        least = Workload(f"{self.name} touch", self.model, 1, prompt_tokens=_TOUCH_TOKENS, new_tokens=2)
        return least.job(f"touch-{round_name}", folder)


@dataclass(frozen=True, kw_only=True)
class FileWorkload(Workload):
    """Runs on a GGUF file of the model, and yields a rate for the prompts and one for decoding."""

    kind: str
    precision: str = "auto"
    stream: bool = True

    @property
    def label(self) -> str:
        size = self.model.split("-")[1]
        requests = f"{self.requests} prompts" if self.requests > 1 else "a prompt"
        arithmetic = "" if self.precision == "auto" else f" in `{self.precision}`"
        return f"{size} {self.kind}{arithmetic}, {requests} of {self.prompt_tokens:,}"

    def job(self, round_name: str, folder: Path) -> Job:
        """Keeps its prompts, or llama.cpp would have to read them twice a round, once for each phase's setting."""
        return replace(super().job("every round", folder), cache_salt=round_name)


def rate(job: Job, outcome: Outcome) -> float:
    if job.clips:
        return len(job.clips) * speech.CLIP_SECONDS / outcome.seconds
    if job.stream:
        return _decoding_rate(outcome)
    return sum(map(len, outcome.token_ids)) / outcome.seconds


def prompt_rate(job: Job, outcome: Outcome) -> float:
    return sum(map(len, job.prompts)) / _prompt_seconds(outcome)


def _prompt_seconds(outcome: Outcome) -> float:
    """Until every stream has its first token."""
    return max(times[0] for times in outcome.arrivals)


def _decoding_rate(outcome: Outcome) -> float:
    """From the moment when every stream has its first token, to the last token of all."""
    start, tokens = _prompt_seconds(outcome), 0
    for times in outcome.arrivals:
        # A stream's next chunk may be from the step that ended the prompts, so it is not counted.
        later = [at for at in times if at >= start]
        tokens += sum(at > later[0] for at in later)
    return tokens / (max(times[-1] for times in outcome.arrivals) - start)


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
FILE_WORKLOADS = {
    workload.name: workload
    for workload in (
        FileWorkload("1.7b-q4_k_m", SMOLLM_1_7B, 1, kind="Q4_K_M", prompt_tokens=512),
        FileWorkload("1.7b-q4_0", SMOLLM_1_7B, 1, kind="Q4_0", prompt_tokens=512),
        FileWorkload("1.7b-q8_0", SMOLLM_1_7B, 1, kind="Q8_0", prompt_tokens=512),
        FileWorkload("1.7b-batch", SMOLLM_1_7B, 8, kind="Q4_K_M"),
        FileWorkload("360m-long-q8_0", SMOLLM_360M, 1, kind="Q8_0", prompt_tokens=4096),
        FileWorkload("360m-long-f16", SMOLLM_360M, 1, kind="F16", precision="exact", prompt_tokens=4096),
    )
}
FAMILY_WORKLOADS = {
    workload.name: workload
    for workload in (
        FileWorkload("hybrid", HYBRID, 1, kind="Q4_K_M", prompt_tokens=512),
        FileWorkload("hybrid-batch", HYBRID, 16, kind="Q4_K_M"),
        FileWorkload("mixture", MIXTURE, 1, kind="Q4_K_M", prompt_tokens=512),
        FileWorkload("mixture-batch", MIXTURE, 16, kind="Q4_K_M"),
    )
}
GGUF_WORKLOADS = FILE_WORKLOADS | FAMILY_WORKLOADS
