"""A request's tokens do not depend on what else is selected with it."""

import pytest

from tests.support.engines import start_engine

PROMPT = [40, 41, 42]
PLAIN = {"max_new_tokens": 30, "eos_token_id": []}


@pytest.mark.parametrize("kind", ["choose", "rank"])
def test_a_request_that_raises_in_a_selection_changes_no_other(llama, kind):
    seeded = PLAIN | {"do_sample": True, "seed": 3}
    cases = [
        (PROMPT, seeded),
        (PROMPT, seeded | {"num_beams": 2}),
        (PROMPT, PLAIN | {"logits_processor": ("counting", {"every": 3})}),
    ]
    alone = [llama.generate(prompt, **options).outputs for prompt, options in cases]
    spoiler = [5], {"max_new_tokens": 60, "custom_generate": ("spoiling", {"kind": kind})}
    *results, spoilt = llama.all([*cases, spoiler])
    assert not isinstance(spoilt, Exception)
    assert [result.outputs for result in results] == alone


@pytest.mark.parametrize("name", ["llama", "llama-wide"])
def test_ties_go_to_the_lower_id_in_any_batch(tiny, name):
    tied = {"max_new_tokens": 3, "eos_token_id": [], "logits_processor": "flat", "processed_logprobs": True}
    narrow = PROMPT, tied | {"num_beams": 3, "num_return_sequences": 3, "logprobs": 2}
    wide = PROMPT, tied | {"num_beams": 7, "logprobs": 9, "max_new_tokens": 9}
    with start_engine(tiny(name), plugin=["tests.support.plugins"]) as engine:
        for result in (engine.all([narrow])[0], engine.all([wide, narrow])[1]):
            assert [output.token_ids for output in result.outputs] == [[0, 0, 0], [0, 0, 1], [0, 0, 2]]
            assert [[other.id for other in entry.top] for entry in result.logprobs] == [[0, 1]] * 3
