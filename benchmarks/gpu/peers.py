"""Tandem beside transformers, on the same weights and the same GPU."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.gpu.bench import DEVICE, FULL_BATCH, NEW_TOKENS, ON_GPU, PROMPT_TOKENS, Bench
from benchmarks.gpu.checkpoints import random_checkpoint
from benchmarks.gpu.serving import Generate, served, tandem, throughput

_BEAMS = 4
# The engine would otherwise leave transformers no memory.
_CACHE_TOKENS = _BEAMS * FULL_BATCH * (PROMPT_TOKENS + NEW_TOKENS + 32)


def batching(bench: Bench, name: str) -> None:
    folder = random_checkpoint(name, bench.models)
    with served(folder, cache_tokens=_CACHE_TOKENS) as (_, client):
        model = _load(folder)
        settings = transformers.ContinuousBatchingConfig(max_memory_percent=0.5 if ON_GPU else 0.02)
        context = model.continuous_batching_context_manager(
            model.generation_config, continuous_batching_config=settings
        )
        with context as manager:
            _compare(bench, tandem(client), partial(_continuous, manager), FULL_BATCH, model.config.vocab_size)


def beams(bench: Bench, name: str) -> None:
    folder = random_checkpoint(name, bench.models)
    with served(folder, cache_tokens=_CACHE_TOKENS) as (_, client):
        model = _load(folder)
        for batch in (1, 16 if ON_GPU else 2):
            _compare(bench, tandem(client, num_beams=_BEAMS), partial(_beams, model), batch, model.config.vocab_size)


def _compare(bench: Bench, ours: Generate, theirs: Generate, batch: int, vocab_size: int) -> None:
    own, other = bench.medians(*(partial(throughput, each, batch, vocab_size) for each in (ours, theirs)))
    bench.report(f"batch {batch}, Tandem's tokens/s", own)
    bench.report(f"batch {batch}, transformers' tokens/s", other)
    bench.report(f"batch {batch}, times as fast", own / other)


def _load(folder: Path) -> Any:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    model.generation_config = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=0)
    return model.to(DEVICE)


def _beams(model: Any, inputs: list[list[int]]) -> list[int]:
    ids = torch.tensor(inputs, device=DEVICE)
    output = model.generate(ids, attention_mask=torch.ones_like(ids), num_beams=_BEAMS)
    return [len(row) - PROMPT_TOKENS for row in output.tolist()]


def _continuous(manager: Any, inputs: list[list[int]]) -> list[int]:
    manager.add_requests(inputs, max_new_tokens=NEW_TOKENS)
    counts: list[int] = []
    while len(counts) < len(inputs):
        result = manager.get_result(timeout=120)
        if result is None or result.error:
            raise RuntimeError(f"no result: {result and result.error}")
        counts += [len(result.generated_tokens)] if result.is_finished() else []
    return counts
