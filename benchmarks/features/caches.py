"""The prefix cache, and how much the quantized cache holds."""

import itertools
import statistics

from benchmarks.features.common import MODEL, alternate, served, token_ids
from benchmarks.ratios import Ratio
from benchmarks.texts import PROSE
from tests.support.engines import start_engine

_PREFIX_TOKENS = 2000


def _bytes_a_token(cache: str) -> float:
    with start_engine(MODEL, cache=cache) as engine:
        load = engine.info().load
        return float(load.cache_bytes / (load.cache_blocks * load.block_tokens))


def measure() -> dict[str, float | Ratio]:
    with served() as client:
        prefix, numbers = token_ids(client, PROSE)[:_PREFIX_TOKENS], itertools.count(100)

        def first_token(*, hit: bool) -> None:
            # A new question of 16 tokens each time.
            result = client.generate(prefix + [next(numbers)] * 16, max_new_tokens=1, use_cache=hit)
            if result.usage.cached_tokens != _PREFIX_TOKENS * hit:
                raise RuntimeError(f"{result.usage.cached_tokens} tokens were cached")

        client.generate(prefix, max_new_tokens=1)
        cold, warm = alternate(lambda: first_token(hit=False), lambda: first_token(hit=True))
    return {
        "First token after a 2,000-token prefix, not cached (ms)": statistics.median(cold) * 1e3,
        "The same, cached (ms)": statistics.median(warm) * 1e3,
        "Prefix cache (times sooner)": Ratio.of(cold, warm),
        "Tokens in the same bytes, `quantized` (times float32)": _bytes_a_token("static") / _bytes_a_token("quantized"),
    }
