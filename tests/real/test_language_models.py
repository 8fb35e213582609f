import json
import random

import pytest

from tandem_client import Client
from tests.support import services
from tests.support.calls import generate_at_once
from tests.support.drawing import draw_options
from tests.support.engines import start_engine
from tests.support.oracle import Oracle

SMOLLM2, SMOLLM2_LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
STORY = (
    "The lighthouse keeper climbed the stairs at dusk, as he had done for thirty years. Below him the tide turned, "
    "and the fishing boats were coming home one by one. He wiped the great lens, trimmed the wick, and wrote the hour "
    "in his log. Then he noticed a ship that he had never seen before, lying still beyond the reef with no lamps lit."
)
PROMPTS = [" ".join(STORY.split()[: 1 + 4 * count]) for count in range(16)]


@pytest.fixture(scope="module", params=[SMOLLM2, "distilbert/distilgpt2"], ids=["smollm2", "distilgpt2"])
def model(request):
    return request.param


@pytest.fixture(scope="module")
def oracle(model):
    return Oracle(model)


@pytest.mark.parametrize("samples", [False, True], ids=["greedy", "seeded"])
def test_sixteen_requests_at_once_give_the_tokens_of_generate(client, oracle, samples):
    drawn = [{"do_sample": True, "seed": seed, "temperature": 0.8, "top_p": 0.95} for seed in range(16)]
    cases = [
        (prompt, {"max_new_tokens": 3 + rank % 7, **(drawn[rank] if samples else {})})
        for rank, prompt in enumerate(PROMPTS)
    ]
    for (prompt, options), result in zip(cases, generate_at_once(client, cases), strict=True):
        oracle.check(result, oracle.tokenizer.encode(prompt), **options)
        assert result.text == oracle.tokenizer.decode(result.token_ids, skip_special_tokens=True)


def test_logprobs_have_the_same_bits_alone_in_a_batch_and_after_preemption(client, model):
    options = {"max_new_tokens": 24, "eos_token_id": [], "logprobs": 2, "use_cache": False}
    cases = [(prompt, options) for prompt in PROMPTS[:8]]
    together = [result.logprobs for result in generate_at_once(client, cases)]
    assert [client.generate(prompt, **options).logprobs for prompt in PROMPTS[:8:3]] == together[::3]
    with start_engine(model, cache_tokens=160, step_tokens=19) as engine:
        squeezed = engine.all([(client.preprocess(prompt), options) for prompt, _ in cases])
        assert engine.info().load.preemptions > 0
        assert [result.logprobs for result in squeezed] == together


def check_drawn_options(client, oracle, modes, count):
    rng, cases = random.Random(0), []
    for rank in range(count):
        prompt = oracle.tokenizer.encode(PROMPTS[rank % 5])
        likely = client.generate(prompt, max_new_tokens=6, min_new_tokens=6).token_ids
        cases.append((prompt, draw_options(rng, prompt, likely, oracle.vocab_size, modes[rank % len(modes)], most=7)))
    for (prompt, options), result in zip(cases, generate_at_once(client, cases), strict=True):
        oracle.check(result, prompt, **options)


def test_drawn_options_give_the_tokens_of_generate(client, oracle):
    check_drawn_options(client, oracle, ["greedy", "sample", "beam", "beam_sample", "lookup"], 15)


def test_a_schema_is_obeyed(client):
    schema = {
        "type": "object",
        "properties": {"year": {"type": "integer", "maximum": 3000, "minimum": 0}},
        "required": ["year"],
    }
    result = client.generate(
        "The year as JSON: ", json_schema=schema | {"additionalProperties": False}, num_beams=2, max_new_tokens=60
    )
    assert 0 <= json.loads(result.text)["year"] <= 3000


@pytest.mark.slow
def test_a_real_draft_model():
    oracle = Oracle(SMOLLM2_LARGER)
    with (
        services.serve(SMOLLM2_LARGER, assistant_model=SMOLLM2, cache_tokens=4096) as address,
        Client(address) as client,
    ):
        check_drawn_options(client, oracle, ["assistant"], 10)
        assert client.generate("1, 2, 3, 4,", max_new_tokens=20, use_assistant=True).usage.accepted_tokens > 5


@pytest.mark.slow
def test_a_real_granite():
    name = "ibm-granite/granite-4.0-350m"
    with services.serve(name, cache_tokens=4096) as address, Client(address) as client:
        check_drawn_options(client, Oracle(name), ["greedy", "sample", "beam", "lookup"], 8)
        assert (
            "Paris" in client.generate([{"role": "user", "content": "The capital of France?"}], max_new_tokens=12).text
        )
