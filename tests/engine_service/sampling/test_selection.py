"""A request's tokens do not depend on what else is selected with it."""

import pytest
import torch

from engine_service.device.reductions import top_in_order
from engine_service.sampling.row_blocks import by_row_blocks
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


def test_a_large_batch_is_read_in_blocks_with_the_same_result():
    scores, blocks = torch.randn(21, 2**16, generator=torch.Generator().manual_seed(0)), []

    def likeliest(rows):
        blocks.append(len(scores[rows]))
        return top_in_order(scores[rows].log_softmax(-1), 5)

    found = by_row_blocks(likeliest, len(scores), scores)
    assert blocks == [8, 8, 5]
    assert all(map(torch.equal, found, likeliest(slice(None))))
