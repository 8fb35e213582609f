"""A request's logprobs have the same bits whatever happens around it."""

import random

import psutil
import pytest

from tandem.errors import StartupError
from tests.support.drawing import draw_prompt
from tests.support.engines import start_engine
from tests.support.family_checks import CASES, QUARTER, answers
from tests.support.oracle import Oracle
from tests.support.services import wait_until


@pytest.fixture(scope="module", params=["llama-wide", "flan-t5", "gemma2", "gemma3"])
def model(request, tiny):
    return str(tiny(request.param))


@pytest.fixture(scope="module")
def alone(model):
    with start_engine(model, assistant_model=model, no_prefix_cache=True, threads=1, eager=True) as engine:
        assert engine.info().deterministic
        results = [engine.generate(prompt, **options) for prompt, options in CASES]
        assert not any(result.usage.cached_tokens for result in results)
        return answers(results)


def test_in_a_batch_and_after_a_cache_hit(model, alone):
    with start_engine(model, assistant_model=model, threads=3) as engine:
        assert answers(engine.all(CASES)) == alone
        again = engine.all(CASES)
        assert answers(again) == alone
        assert sum(result.usage.cached_tokens > 0 for result in again) >= len(CASES) - 2


@pytest.mark.parametrize("cache", ["static", "dynamic", "offloaded"])
def test_in_a_quarter_of_the_pool_that_the_load_wants(model, alone, cache):
    with start_engine(model, assistant_model=model, cache=cache, cache_tokens=QUARTER, step_tokens=29) as engine:
        assert answers(engine.all(CASES * 2)) == alone * 2
        load = engine.info().load
        assert load.preemptions > 0
        assert (load.restored_blocks > 0) == (cache == "offloaded")
        engine.assert_no_leak()


@pytest.mark.parametrize("settings", [{"cache": "quantized"}, {"precision": "int8"}], ids=["quantized", "int8"])
def test_lossy_settings_are_close_and_deterministic_too(model, alone, settings):
    with start_engine(model, assistant_model=model, cache_tokens=QUARTER, step_tokens=29, **settings) as engine:
        assert engine.info().deterministic
        apart = [engine.generate(prompt, **options) for prompt, options in CASES]
        assert answers(engine.all(CASES * 2)) == answers(apart) * 2
        assert engine.info().load.preemptions > 0
    # Both are logprobs of the best first token, which a swap of two close tokens hardly changes.
    first_steps = zip(apart, (outputs for outputs, _ in alone), strict=True)
    drift = [abs(ours.logprobs[0].top[0].logprob - exact[0].logprobs[0].top[0].logprob) for ours, exact in first_steps]
    assert 0 < sum(drift) / len(drift) < 0.1


@pytest.mark.parametrize("name", ["llama-long", "gemma3-long"])
def test_forks_that_read_a_long_past_together_have_the_bits_that_they_have_apart(tiny, name):
    rng, options = random.Random(0), {"max_new_tokens": 12, "eos_token_id": [], "logprobs": 2}
    past = draw_prompt(rng, 300, 505)
    cases = [(past + draw_prompt(rng, 300, more), options) for more in (1, 2, 40, 300)]
    cases.append((past, options | {"num_beams": 8}))
    with start_engine(tiny(name), no_prefix_cache=True, threads=1) as engine:
        apart = [engine.generate(prompt, **options) for prompt, options in cases]
    with start_engine(tiny(name), threads=3) as engine:
        for _ in range(2):
            assert answers(engine.all(cases)) == answers(apart)
    Oracle(tiny(name)).check(apart[-1], past, max_new_tokens=12, eos_token_id=[], num_beams=8)


def test_keys_and_values_take_16_bits_where_the_arithmetic_is_lossy_or_on_request(tiny):
    def run(**settings):
        with start_engine(tiny("llama"), cache_tokens=256, eager=True, **settings) as engine:
            return engine.info().load.cache_bytes, engine.generate(CASES[0][0], **CASES[0][1]).logprobs[0].logprob

    exact, narrow, lossy, wide = run(), run(kv_bits="16"), run(precision="int8"), run(precision="int8", kv_bits="32")
    assert exact[0] == wide[0] == 2 * narrow[0] == 2 * lossy[0]
    assert 0 < abs(narrow[1] - exact[1]) < 0.01
    with pytest.raises(StartupError, match="--kv-bits 16 cannot be combined"):
        run(kv_bits="16", cache="quantized")


def test_a_dynamic_cache_grows_with_load_and_shrinks_when_idle(tiny):
    with start_engine(tiny("mistral"), cache="dynamic", cache_tokens=2**18) as engine:
        process, before = psutil.Process(engine.pid), engine.info().load.cache_bytes
        cases = [([token] * 250, {"max_new_tokens": 2}) for token in range(100)]
        first = engine.all(cases)
        grown, resident = engine.info().load.cache_bytes, process.memory_info().rss
        assert before < 2**17 < 100 * 240 * 2560 <= grown
        wait_until(lambda: engine.info().load.cache_bytes == 0)
        assert process.memory_info().rss < resident - grown / 2
        assert answers(engine.all(cases[:3])) == answers(first[:3])
