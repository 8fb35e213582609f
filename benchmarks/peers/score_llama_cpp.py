"""llama.cpp's logprob of each token of a prompt, given those before it."""

import time

import numpy as np

from benchmarks.jobs import Job, Outcome
from benchmarks.peers.llama_cpp_context import Context, load_model

# llama.cpp's own chunk, which bounds the memory of the logits.
_CHUNK_TOKENS = 512


class Runner:
    """Gives two lists of logprobs: with flash attention on, and off."""

    about = "llama.cpp"

    def __init__(self, model: str, weights: str, threads: int) -> None:
        self._model, self._threads = load_model(model), threads

    def run(self, job: Job) -> Outcome:
        (prompt,) = job.prompts
        start = time.perf_counter()
        logprobs = [_score(Context(self._model, self._threads, 1, len(prompt), on), prompt) for on in (True, False)]
        return Outcome(time.perf_counter() - start, [], logprobs=logprobs)


def _score(context: Context, tokens: list[int]) -> list[float]:
    logprobs: list[float] = []
    given = tokens[:-1]
    for start in range(0, len(given), _CHUNK_TOKENS):
        for logits in context.append([given[start : start + _CHUNK_TOKENS]], all_logits=True):
            shifted = logits.astype(np.float64) - logits.max()
            logprobs.append(float(shifted[tokens[len(logprobs) + 1]] - np.log(np.exp(shifted).sum())))
    return logprobs
