"""How far the logprobs of Tandem's default, and of llama.cpp, lie from those of `exact` on the same file."""

import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks import texts
from benchmarks.jobs import Job
from benchmarks.peers import setup
from benchmarks.rounds import progress
from benchmarks.systems.peer import start_peer
from benchmarks.systems.tandem import start_tandem
from benchmarks.workloads import SMOLLM, SMOLLM_1_7B, SMOLLM_360M

FILES = [(model, kind) for model in (SMOLLM, SMOLLM_360M) for kind in ("Q4_K_M", "Q4_0", "Q8_0")]
# The small models' widths are no multiples of 256, so most of their Q4_K_M files is of other types.
FILES.append((SMOLLM_1_7B, "Q4_K_M"))
_CACHE_TOKENS = 4096


def measure(rounds: int) -> dict[str, Any]:
    """One pass, whatever the rounds: nothing here is timed."""
    return {Path(setup.gguf_file(model, kind)).stem: distances(model, kind) for model, kind in FILES}


def distances(model: str, kind: str) -> dict[str, float]:
    tokens = texts.encode(model, texts.PROSE)
    peer = replace(setup.llama_cpp(model, kind), module="score_llama_cpp")
    with start_peer(peer) as llama_cpp:
        flash_on, flash_off = llama_cpp.run(Job(0, prompts=[tokens])).logprobs
    exact, default = (_score(peer.model, precision, tokens) for precision in ("exact", "auto"))
    figures = {
        name: statistics.mean(abs(got - wanted) for got, wanted in zip(logprobs, exact, strict=True))
        for name, logprobs in {"tandem": default, "flash_on": flash_on, "flash_off": flash_off}.items()
    }
    progress(f"distance  {model} {kind}: {figures}")
    return figures | {"tokens": len(exact)}


def _score(file: str, precision: str, tokens: list[int]) -> list[float]:
    with start_tandem(file, precision, _CACHE_TOKENS) as tandem, tandem.server.process.thawed():
        scored = tandem.client.generate(tokens, max_new_tokens=0, prompt_logprobs=0).prompt_logprobs
    return [entry.logprob for entry in scored]
