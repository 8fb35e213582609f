"""What each lossy setting costs, against `exact`, on prose.txt."""

import math
import statistics
from typing import Any

import torch

from benchmarks.features.common import MODEL
from benchmarks.texts import PROSE
from engine_service.kernels.cpu.build import supported_instruction_sets
from tandem_client import Client
from tests.support import services

_SETTINGS: dict[str, dict[str, Any]] = {
    "`--precision int8`": {"precision": "int8"},
    "`--precision int8 --kv-bits 32`": {"precision": "int8", "kv_bits": 32},
    "`--kv-bits 16`": {"precision": "exact", "kv_bits": 16},
    "`--cache quantized`": {"cache": "quantized", "precision": "exact"},
    "`int8` and `quantized`": {"precision": "int8", "cache": "quantized"},
}


def _score(model: str, **settings: Any) -> tuple[float, list[int]]:
    """Perplexity, and the likeliest token at each place."""
    with services.serve(model, cache_tokens=4096, **settings) as address, Client(address) as client:
        scored = client.generate(PROSE, max_new_tokens=0, prompt_logprobs=1).prompt_logprobs
    return math.exp(-statistics.mean(entry.logprob for entry in scored)), [entry.top[0].id for entry in scored]


def measure(model: str = MODEL) -> dict[str, float]:
    cases = {name: settings | {"device": "cpu"} for name, settings in _SETTINGS.items()}
    if "avx512-bf16" in supported_instruction_sets():
        cases["`--precision half`"] = {"precision": "half", "device": "cpu"}
        cases["`--precision half --kv-bits 32`"] = {"precision": "half", "kv_bits": 32, "device": "cpu"}
    if torch.cuda.is_available():
        on_gpu = {"`half`": {}, "`int8`": {"precision": "int8"}, "`half` and `quantized`": {"cache": "quantized"}}
        cases |= {f"{name} on a GPU": settings | {"device": "cuda"} for name, settings in on_gpu.items()}
    exact, likeliest = _score(model, device="cpu", precision="exact")
    figures = {"Tokens scored": float(len(likeliest)), "Perplexity in `exact`": exact}
    for name, settings in cases.items():
        perplexity, tokens = _score(model, **settings)
        figures[f"Perplexity, {name} (% change)"] = 100 * (perplexity / exact - 1)
        figures[f"Top-1 agreement, {name} (%)"] = 100 * statistics.mean(map(int.__eq__, tokens, likeliest))
    return figures
