"""The tokens of generate(), on tiny models, for requests that all run at once."""

import random

import pytest
import torch

from tests.support import tiny as tiny_models
from tests.support.drawing import MODES, draw_options, draw_prompt
from tests.support.engines import start_engine
from tests.support.oracle import Oracle

FAMILIES = [
    *(name for name in tiny_models.CAUSAL if name != "llama-draft"),
    *tiny_models.GENERIC,
    *tiny_models.ENCODER_DECODER,
]

# These start small and grow to about a thousand tokens together, so a smaller pool must preempt.
GROWING = [([token], {"max_new_tokens": 120, "min_new_tokens": 120}) for token in range(3, 11)]


def draw_cases(oracle, seed, count, modes=MODES):
    rng, cases = random.Random(seed), []
    for _ in range(count // 4):
        prompt = draw_prompt(rng, oracle.vocab_size)
        (likely,) = oracle.generate(prompt, max_new_tokens=10, min_new_tokens=10).tokens
        for _ in range(4):
            mode = rng.choice(modes)
            cases.append(
                (prompt, draw_options(rng, prompt, likely, oracle.vocab_size, mode, has_encoder=oracle.has_encoder))
            )
    return cases


def check_all(engine, oracle, cases):
    for (prompt, options), result in zip(cases, engine.all(cases), strict=True):
        oracle.check(result, prompt, **options)
    engine.assert_no_leak()


@pytest.mark.parametrize("seed", range(3))
def test_any_combination_of_options(llama, oracle, seed):
    check_all(llama, oracle, draw_cases(oracle, seed, 100))


@pytest.mark.parametrize(
    ("name", "draft"), [("llama-wide", "llama-wide"), ("gpt2", "llama-draft"), ("t5", "t5-draft"), ("bart", "bart")]
)
def test_any_combination_of_options_in_a_small_pool(tiny, name, draft):
    oracle = Oracle(tiny(name))
    with start_engine(tiny(name), assistant_model=str(tiny(draft)), cache_tokens=640, step_tokens=37) as engine:
        check_all(engine, oracle, GROWING + draw_cases(oracle, name, 60))
        assert engine.info().load.preemptions > 0


def test_given_the_same_logits_the_tokens_are_the_same(llama, oracle):
    cases = draw_cases(oracle, "same logits", 24)
    with oracle.on_tandem_logits():
        for (prompt, options), result in zip(cases, llama.all(cases), strict=True):
            assert [output.token_ids for output in result.outputs] == oracle.generate(prompt, **options).tokens


@pytest.mark.parametrize("name", FAMILIES)
def test_family(tiny, name):
    oracle, rng = Oracle(tiny(name)), random.Random(name)
    prompts = [draw_prompt(rng, oracle.vocab_size, length) for length in (1, 19, 90)]
    modes = [{}, {"do_sample": True, "seed": 5}, {"num_beams": 3}]
    # torch.compile takes long, and has a test of its own.
    with start_engine(tiny(name), step_tokens=40, eager=name in tiny_models.GENERIC) as engine:
        check_all(engine, oracle, [(prompt, {"max_new_tokens": 12, **mode}) for prompt in prompts for mode in modes])

        result = engine.generate(prompts[-1], max_new_tokens=12, logprobs=0, forced_eos_token_id=[])
        if oracle.has_encoder:
            decoded = [oracle.model.generation_config.decoder_start_token_id, *result.token_ids[:-1]]
            logits = oracle.logits(prompts[-1], decoder_input_ids=torch.tensor([decoded]))
        else:
            logits = oracle.logits(prompts[-1] + result.token_ids[:-1])[len(prompts[-1]) - 1 :]
        expected = logits.log_softmax(-1)[range(len(logits)), result.token_ids].tolist()
        assert [entry.logprob for entry in result.logprobs] == pytest.approx(expected, abs=5e-4)


def test_a_generic_family_is_compiled(tiny):
    oracle = Oracle(tiny("mixtral"))
    with start_engine(tiny("mixtral")) as engine:
        assert engine.info().runtime["step"] == "torch.compile"
        assert not engine.info().deterministic
        check_all(engine, oracle, draw_cases(oracle, 0, 8, ["greedy", "sample", "beam", "lookup"]))
