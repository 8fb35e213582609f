"""Layers with a window give their old blocks back, and the answers stay those of generate()."""

import random

from tests.support.engines import start_engine
from tests.support.oracle import Oracle

WINDOW = 64
CONTEXT = 16 * WINDOW


def prompts(count, length):
    rng = random.Random(0)
    return [rng.choices(range(3, 300), k=length) for _ in range(count)]


def test_at_16_windows_the_cache_holds_three_times_the_sequences_that_whole_layers_would(tiny):
    options = {"max_new_tokens": 100, "eos_token_id": []}
    with start_engine(tiny("gemma3-long"), cache_tokens=4 * CONTEXT, step_tokens=1024) as engine:
        requests = [engine.request(prompt, **options) for prompt in prompts(12, CONTEXT - 100)]
        timings = [chunks[-1].timings for chunks in engine.chunks(requests)]
        load = engine.info().load
        # 6 layers of float32 keys and values, in 2 heads of 16.
        assert load.cache_bytes == 4 * CONTEXT * 6 * 4 * 2 * 2 * 16
        assert (len(timings), load.preemptions) == (12, 0)
        # Had any request waited for another to end, there would be two rounds of 100 steps.
        assert load.steps < 150


def test_a_prompt_longer_than_cache_tokens_is_served_and_a_chat_reuses_it(tiny):
    oracle, (prompt,) = Oracle(tiny("gemma3-long")), prompts(1, CONTEXT)
    with start_engine(tiny("gemma3-long"), cache_tokens=CONTEXT // 2) as engine:
        first = engine.generate(prompt, max_new_tokens=40, min_new_tokens=40)
        oracle.check(first, prompt, max_new_tokens=40, min_new_tokens=40)
        turn = [*prompt, *first.token_ids, 5, 6]
        second = engine.generate(turn, max_new_tokens=5, num_beams=2)
        oracle.check(second, turn, max_new_tokens=5, num_beams=2)
        assert second.usage.cached_tokens == CONTEXT + 32
        engine.assert_no_leak()
