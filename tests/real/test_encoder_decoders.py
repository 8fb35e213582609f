import pytest

from tests.support.calls import generate_at_once
from tests.support.oracle import Oracle

PROMPTS = [
    "translate English to German: The house is wonderful.",
    "summarize: The council met on Tuesday and, after four hours of debate, voted to rebuild the old bridge over the "
    "river. Work is to begin in spring and will close the road for most of a year, which shop owners fear.",
    "Hello",
]


@pytest.fixture(
    scope="module",
    params=[
        "google-t5/t5-small",
        "google/flan-t5-small",
        pytest.param("facebook/bart-large-cnn", marks=pytest.mark.slow),
    ],
)
def model(request):
    return request.param


def test_every_mode_gives_the_tokens_of_generate(client, model):
    oracle = Oracle(model)
    modes = [{"num_beams": 1}, {"num_beams": 1, "do_sample": True, "seed": 3}, {"num_beams": 4}]
    modes += [{"num_beams": 1, "prompt_lookup_num_tokens": 4}]
    cases = [(prompt, {"max_new_tokens": 12, **mode}) for prompt in PROMPTS for mode in modes]
    if "bart" in model:
        cases.append((PROMPTS[1], {}))
    for (prompt, options), result in zip(cases, generate_at_once(client, cases), strict=True):
        oracle.check(result, oracle.tokenizer.encode(prompt), **options)
        decoded = oracle.tokenizer.decode(
            result.token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        assert result.text == decoded


def test_choices_are_spelt_with_the_models_own_tokens(client):
    choices = ["Das Haus", "ein Baum"]
    assert client.generate(PROMPTS[0], choices=choices, num_beams=1, min_length=0).text in choices
