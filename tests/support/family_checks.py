"""What every family is held to: the tokens of generate(), and the same bits whatever happens around a request."""

import random
import re

import pytest
import torch

from tests.support.drawing import MODES, draw_options, draw_prompt
from tests.support.engines import start_engine
from tests.support.oracle import Oracle

_EVERY_MODE = [
    {},
    {"do_sample": True, "seed": 1, "num_return_sequences": 2},
    {"do_sample": True, "top_p": 0.9, "random_key": 7, "processed_logprobs": True},
    {"do_sample": True, "top_k": 0, "typical_p": 0.9, "random_key": 8, "use_cache": False},
    {"num_beams": 3, "num_return_sequences": 2},
    {"num_beams": 3, "do_sample": True, "seed": 2},
    {"num_beams": 2, "do_sample": True, "random_key": 9},
    {"guidance_scale": 2.0, "negative_prompt_ids": [5] * 20},
    {"prompt_lookup_num_tokens": 4, "do_sample": True, "random_key": 10},
    {"use_assistant": True, "assistant_confidence_threshold": 0.0},
    {"num_beams": 4, "custom_generate": ("diverse_beam_search", {"num_beam_groups": 2, "diversity_penalty": 1.0})},
    {"prompt_logprobs": 2},
]
_RNG = random.Random(0)
CASES = [
    (draw_prompt(_RNG, 331, _RNG.randint(40, 70)), {"max_new_tokens": 40, "eos_token_id": [], "logprobs": 2, **mode})
    for mode in _EVERY_MODE
]
# Run at once, the cases want over 1,600 tokens of cache in a model with no windows.
QUARTER = 400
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


def answers(results):
    return [(result.outputs, result.prompt_logprobs) for result in results]


def check_tokens(model, seed=0, **settings):
    """Greedy, sampled and with beams; and the logprobs of a greedy answer."""
    oracle, rng = Oracle(model), random.Random(seed)
    prompts = [draw_prompt(rng, oracle.vocab_size, length) for length in (1, 19, 90)]
    modes = [{}, {"do_sample": True, "seed": 5}, {"num_beams": 3}]
    with start_engine(model, step_tokens=40, **settings) as engine:
        check_all(engine, oracle, [(prompt, {"max_new_tokens": 12, **mode}) for prompt in prompts for mode in modes])

        result = engine.generate(prompts[-1], max_new_tokens=12, logprobs=0, forced_eos_token_id=[])
        if oracle.has_encoder:
            decoded = [oracle.model.generation_config.decoder_start_token_id, *result.token_ids[:-1]]
            logits = oracle.logits(prompts[-1], decoder_input_ids=torch.tensor([decoded]))
        else:
            logits = oracle.logits(prompts[-1] + result.token_ids[:-1])[len(prompts[-1]) - 1 :]
        expected = logits.log_softmax(-1)[range(len(logits)), result.token_ids].tolist()
        assert [entry.logprob for entry in result.logprobs] == pytest.approx(expected, abs=5e-4)


def check_every_mode(model, seed=0, count=24, **settings):
    """Options drawn at random, with the model as its own draft model; and a constraint."""
    oracle = Oracle(model)
    with start_engine(model, assistant_model=str(model), step_tokens=37, **settings) as engine:
        check_all(engine, oracle, draw_cases(oracle, seed, count))

        pattern, prompt = "[a-z]*", [5, 6, 7]
        pieces = oracle.tokenizer.get_vocab()
        allowed = [oracle.tokenizer.eos_token_id, *(pieces[each] for each in pieces if re.fullmatch(pattern, each))]
        for mode in ({"do_sample": True, "seed": 3}, {"num_beams": 3}):
            result = engine.generate(prompt, regex=pattern, max_new_tokens=8, **mode)
            oracle.check(result, prompt, prefix_allowed_tokens_fn=lambda *_: allowed, max_new_tokens=8, **mode)


def check_bits(model, draft=None, cache_tokens=QUARTER, **settings):
    """Alone, and then in a batch that is chunked, preempted, offloaded and found in the cache."""
    settings |= {"assistant_model": str(draft or model)}
    with start_engine(model, no_prefix_cache=True, threads=1, eager=True, **settings) as engine:
        assert engine.info().deterministic
        alone = answers(engine.generate(prompt, **options) for prompt, options in CASES)
    with start_engine(model, cache="offloaded", cache_tokens=cache_tokens, step_tokens=29, **settings) as engine:
        results = engine.all(CASES * 2)
        assert answers(results) == alone * 2
        load = engine.info().load
        assert load.preemptions > 0
        assert load.restored_blocks > 0
        engine.assert_no_leak()
