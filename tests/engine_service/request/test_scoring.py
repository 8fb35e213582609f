"""The continuations of one context score it once."""

import random

import pytest

from tandem.v1 import engine_pb2
from tests.support.drawing import draw_prompt
from tests.support.engines import joined, start_engine
from tests.support.oracle import Oracle

SCORE = {"max_new_tokens": 0, "prompt_logprobs": 1}


def continuations(seed):
    rng = random.Random(seed)
    context = draw_prompt(rng, 300, 300)
    return [(context + draw_prompt(rng, 300, length), SCORE) for length in (1, 4, 20, 37)]


@pytest.mark.parametrize("name", ["llama-long", "gemma3-long"])
def test_continuations_sent_together_run_their_context_once(tiny, name):
    cases, oracle = continuations(0), Oracle(tiny(name))
    with start_engine(tiny(name), no_prefix_cache=True) as engine:
        apart = engine.all(cases)
    with start_engine(tiny(name)) as engine:
        together = engine.all(cases)
        engine.assert_no_leak()
    assert [each.prompt_logprobs for each in together] == [each.prompt_logprobs for each in apart]
    assert sorted(each.usage.cached_tokens for each in together) == [0, 272, 272, 272]
    prompt = cases[-1][0]
    expected = oracle.logits(prompt).log_softmax(-1)[range(len(prompt) - 1), prompt[1:]].tolist()
    assert [entry.logprob for entry in together[-1].prompt_logprobs] == pytest.approx(expected, abs=5e-4)


def test_scores_are_shared_only_with_as_many_alternatives_and_within_a_scope(llama):
    prompt = draw_prompt(random.Random(1), 300, 64)
    first = llama.generate(prompt, **SCORE)
    again = llama.generate(prompt, **SCORE)
    assert (again.prompt_logprobs, again.usage.cached_tokens) == (first.prompt_logprobs, 64)
    assert {
        len(entry.top) for entry in llama.generate(prompt, max_new_tokens=0, prompt_logprobs=3).prompt_logprobs
    } == {3}
    assert llama.generate([*prompt, 5], use_cache=False, **SCORE).usage.cached_tokens == 0
    assert llama.generate([*prompt, 5], **SCORE).usage.cached_tokens == 48


def test_those_that_wait_go_on_when_the_first_is_cancelled_or_the_pool_is_small(tiny):
    cases = continuations(2)
    with start_engine(tiny("llama-long"), cache_tokens=352, step_tokens=8) as engine:
        requests = [engine.request(prompt, **options) for prompt, options in cases]
        calls = [engine_pb2.ConnectRequest(handle=handle, submit=each) for handle, each in enumerate(requests)]
        messages = engine.stub.Connect(iter([*calls, engine_pb2.ConnectRequest(handle=0, cancel=True)]))
        updates = [update for message in messages for update in message.updates]
        for handle in (1, 2, 3):
            result = joined([update.response for update in updates if update.handle == handle])
            assert [entry.id for entry in result.prompt_logprobs] == cases[handle][0][1:]
        engine.assert_no_leak()
