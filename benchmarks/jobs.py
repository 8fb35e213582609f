"""One timed piece of work, and what a system made of it. Both cross to the peers' processes as JSON."""

from dataclasses import dataclass, field
from typing import Protocol


@dataclass
class Job:
    """Requests to be sent at once: token prompts, speech, or texts to embed."""

    new_tokens: int
    beams: int = 1
    # Set where decoding is timed apart from the prompts.
    stream: bool = False
    prompts: list[list[int]] = field(default_factory=list)
    # Files of float32 samples in numpy's format, and what is said in each.
    clips: list[str] = field(default_factory=list)
    scripts: list[str] = field(default_factory=list)
    # Keeps Tandem's prefix cache from knowing prompts that it has seen under another salt.
    cache_salt: str | None = None
    texts: list[str] = field(default_factory=list)
    # Its one clip is a long recording, for each system to cut as it likes.
    times_words: bool = False


@dataclass
class Outcome:
    seconds: float
    token_ids: list[list[int]]
    transcripts: list[str] = field(default_factory=list)
    # For each stream: when each of its tokens arrived, in seconds.
    arrivals: list[list[float]] = field(default_factory=list)
    cached_tokens: int = 0
    logprobs: list[list[float]] = field(default_factory=list)
    # From llama.cpp: the settings that it found faster.
    flash_attention: str = ""
    # Of texts: their embeddings, and the settings that a peer found fastest.
    vectors: list[list[float]] = field(default_factory=list)
    settings: str = ""
    word_starts: list[float] = field(default_factory=list)


class Runner(Protocol):
    # Its version, and how it was built.
    about: str

    def run(self, job: Job) -> Outcome: ...
