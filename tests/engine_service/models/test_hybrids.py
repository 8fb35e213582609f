"""The families with recurrent layers."""

import random

import pytest

from tandem.errors import StartupError
from tests.support.drawing import draw_prompt
from tests.support.engines import start_engine
from tests.support.family_checks import CASES, answers, check_bits, check_every_mode, check_tokens
from tests.support.oracle import Oracle
from tests.support.shapes.hybrids import SHAPES


def mostly_slow(*quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in SHAPES]


@pytest.mark.parametrize("name", SHAPES)
def test_tokens(tiny, name):
    check_tokens(tiny(name))


@pytest.mark.parametrize("name", mostly_slow("qwen3.5-text"))
def test_every_mode(tiny, name):
    check_every_mode(tiny(name), seed=name)


@pytest.mark.parametrize("name", mostly_slow("qwen3-next", "nemotron-h"))
def test_bits_with_a_draft_model_that_is_often_wrong(tiny, name):
    check_bits(tiny(name), draft=tiny("lfm2"), cache_tokens=640)


@pytest.mark.parametrize("name", mostly_slow("qwen3-next"))
def test_two_ranks(tiny, name):
    check_tokens(tiny(name), tensor_parallel=2)


def test_bits_in_a_cache_that_hardly_holds_the_beams(tiny):
    model = tiny("qwen3.5-text")
    with start_engine(model, assistant_model=str(model)) as engine:
        roomy = answers(engine.all(CASES))
    with start_engine(model, assistant_model=str(model), cache="dynamic", cache_tokens=720) as engine:
        assert answers(engine.all(CASES)) == roomy
        engine.assert_no_leak()


def test_a_repeated_prompt_and_a_second_turn_run_little_more_than_what_is_new(tiny):
    oracle, options = Oracle(tiny("qwen3.5-text")), {"max_new_tokens": 50, "min_new_tokens": 50}
    prompt = draw_prompt(random.Random(0), oracle.vocab_size, 100)
    with start_engine(tiny("qwen3.5-text")) as engine:
        first, again = (engine.generate(prompt, **options) for _ in range(2))
        turn = [*prompt, *first.token_ids, 5, 6]
        second = engine.generate(turn, max_new_tokens=5)
    assert [result.usage.cached_tokens for result in (first, again, second)] == [0, 96, 144]
    assert again.outputs == first.outputs
    oracle.check(second, turn, max_new_tokens=5)


def test_state_counts_against_the_cache(tiny):
    too_small = start_engine(tiny("qwen3.5-text"), cache_tokens=16)
    with pytest.raises(StartupError, match="recurrent state takes the room of") as refusal, too_small:
        pass
    state_tokens = int(str(refusal.value).split()[-1])
    with start_engine(tiny("qwen3.5-text"), cache_tokens=state_tokens + 32) as engine:
        result = engine.generate([5] * 20, max_new_tokens=30, eos_token_id=[])
        assert (len(result.token_ids), result.finish_reason) == (13, "capacity")
