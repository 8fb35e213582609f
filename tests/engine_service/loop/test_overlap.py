"""On a device that answers late, a step is launched before the last one's tokens are known. No answer changes."""

import queue

import pytest

from tandem.v1 import engine_pb2
from tests.support.engines import joined, start_engine
from tests.support.family_checks import CASES, GROWING, QUARTER, answers, check_all, draw_cases
from tests.support.oracle import Oracle

LATE = ["tests.support.late", "tests.support.plugins"]
MORE_GROWING = [([token + 20], options) for (token,), options in GROWING]
PLAIN = {"max_new_tokens": 60, "eos_token_id": []}


@pytest.mark.parametrize("name", ["llama", "t5", "gemma2", "qwen3.5-text"])
def test_the_tokens_are_those_of_generate_in_a_pool_that_preempts(tiny, name):
    model, oracle = tiny(name), Oracle(tiny(name))
    with start_engine(model, assistant_model=str(model), plugin=LATE, cache_tokens=640, step_tokens=37) as engine:
        # The plain requests are the more, so the others have their tokens collected late too.
        check_all(
            engine,
            oracle,
            GROWING + MORE_GROWING + draw_cases(oracle, name, 24) + draw_cases(oracle, 1, 12, ["greedy"]),
        )
        assert engine.info().load.preemptions > 0


def test_every_mode_has_the_bits_that_it_has_alone(tiny):
    model = str(tiny("llama"))
    with start_engine(model, assistant_model=model, plugin=LATE, cache_tokens=2 * QUARTER, step_tokens=29) as engine:
        alone = answers(engine.generate(prompt, **options) for prompt, options in CASES)
        assert answers(engine.all(GROWING + CASES))[len(GROWING) :] == alone
        engine.assert_no_leak()


@pytest.fixture(scope="module")
def late(tiny):
    with start_engine(tiny("llama"), plugin=LATE, cache_tokens=256) as engine:
        yield engine


def test_a_request_that_ends_with_a_step_in_flight_ends_as_it_would_have(late, llama):
    whole = llama.generate([40, 41], **PLAIN)
    endings = [
        {"eos_token_id": [whole.token_ids[9]]},
        {"stop_strings": [whole.text[12:15]]},
        {"regex": "[a-z]{9}", "eos_token_id": [2]},
        {"stopping_criteria": ("max_length", {"max_length": 9})},
        {"logits_processor": ("counting", {"every": 3})},
        {"repetition_penalty": 1.4, "no_repeat_ngram_size": 2, "logprobs": 1},
    ]
    cases = [([40, 41], PLAIN | ending) for ending in endings]
    assert answers(late.all(cases)) == answers(llama.all(cases))
    # What ran ahead in vain has left nothing wrong in the prefix cache.
    follow_up = [40, 41, *whole.token_ids[:40]]
    assert late.generate(follow_up, **PLAIN).token_ids == llama.generate(follow_up, **PLAIN).token_ids
    late.assert_no_leak()


def test_a_request_that_outgrows_the_pool_keeps_every_token(late, tiny):
    options = {"max_new_tokens": 400, "eos_token_id": []}
    with start_engine(tiny("llama"), cache_tokens=256) as prompt_engine:
        expected = prompt_engine.generate([40], **options)
    assert len(expected.token_ids) < 400
    assert late.generate([40], **options).outputs == expected.outputs


def test_cancels_in_flight_harm_no_one(late, llama):
    calls, kept = queue.SimpleQueue(), []
    for handle in range(6):
        calls.put(engine_pb2.ConnectRequest(handle=handle, submit=late.request([40 + handle], **PLAIN)))
    for message in late.stub.Connect(iter(calls.get, None)):
        for update in message.updates:
            if update.handle:
                calls.put(engine_pb2.ConnectRequest(handle=update.handle, cancel=True))
                continue
            kept.append(update.response)
            if update.response.HasField("usage"):
                calls.put(None)
    assert joined(kept).outputs == llama.generate([40], **PLAIN).outputs
    late.assert_no_leak()
