"""The families with images: the tokens of generate(), and the same bits whatever happens around a request."""

import pytest
import torch
import transformers

from tests.support.engines import start_engine
from tests.support.family_checks import answers
from tests.support.oracle import Oracle
from tests.support.vision import Prompts, noise


def slow(*names):
    return [pytest.param(name, marks=pytest.mark.slow) for name in names]


FAMILIES = ["mistral3", "qwen2.5-vl", "qwen3-vl", "gemma3-vision", "gemma4-vision", "qwen3.5-vision"]
TWINS = ["qwen3-vl-moe", "qwen3.5-moe-vision", "gemma4-large-vision"]
MODES = [
    {},
    {"do_sample": True, "seed": 5},
    {"num_beams": 3},
    {"guidance_scale": 2.0, "negative_prompt_ids": [40, 41]},
    {"use_assistant": True, "assistant_confidence_threshold": 0.0},
    {"prompt_lookup_num_tokens": 3},
]


def scenes(name):
    """Prompts as parts: one image; and two items, of which one is a video if the family takes those."""
    second = noise(5, 22, 30, seed=2) if name.startswith("qwen") else noise(41, 20, seed=2)
    return [["the quick ", noise(33, 50), " brown fox"], [noise(12, 25, seed=1), " and ", second, "jumps"]]


def oracle_of(folder):
    return Oracle(folder, transformers.AutoModelForImageTextToText)


def check_logprobs(engine, oracle, ours, theirs):
    result = engine.generate(ours, max_new_tokens=8, eos_token_id=[], logprobs=0)
    with torch.no_grad():
        run = oracle.model.generate(
            **theirs, max_new_tokens=8, eos_token_id=None, output_logits=True, return_dict_in_generate=True
        )
    assert result.token_ids == run.sequences[0, -8:].tolist()
    expected = torch.cat(run.logits).log_softmax(-1).amax(-1).tolist()
    assert [entry.logprob for entry in result.logprobs] == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize("name", [*FAMILIES, *slow(*TWINS, "ministral3-vision")])
def test_every_mode_gives_the_tokens_of_generate(tiny, name):
    folder = tiny(name)
    prompts, oracle = Prompts(folder), oracle_of(folder)
    pairs = [(prompts.ours(parts), prompts.theirs(parts)) for parts in [*scenes(name), ["the lazy dog"]]]
    cases = [(*pair, {"max_new_tokens": 8, **mode}) for pair in pairs[1:2] for mode in MODES]
    with start_engine(folder, assistant_model=str(folder), step_tokens=23, eager=name == "ministral3-vision") as engine:
        results = engine.all([(ours, options) for ours, _, options in cases])
        for (_, theirs, options), result in zip(cases, results, strict=True):
            oracle.check(result, theirs, **options)
        for ours, theirs in pairs:
            check_logprobs(engine, oracle, ours, theirs)
        assert engine.info().hidden_size == 72
        engine.assert_no_leak()


@pytest.mark.parametrize("name", [*FAMILIES, *slow(*TWINS)])
def test_the_same_bits_when_chunked_preempted_and_found_in_the_cache(tiny, name):
    folder = tiny(name)
    prompts, settings = Prompts(folder), {"assistant_model": str(folder)}
    # The last differs from the first in its pixels alone.
    inputs = [prompts.ours(parts) for parts in [*scenes(name), ["the quick ", noise(33, 50, seed=9), " brown fox"]]]
    modes = [{}, {"num_beams": 2}, {"use_assistant": True}]
    cases = [
        (each, {"max_new_tokens": 70, "eos_token_id": [], "logprobs": 2, **mode}) for each in inputs for mode in modes
    ]
    with start_engine(folder, no_prefix_cache=True, threads=1, eager=True, **settings) as engine:
        alone = answers(engine.generate(prompt, **options) for prompt, options in cases)
    assert alone[0] != alone[6]
    with start_engine(folder, cache_tokens=400, step_tokens=13, threads=2, **settings) as engine:
        assert answers(engine.all(cases * 2)) == alone * 2
        assert engine.info().load.preemptions > 0
        engine.generate(inputs[1], max_new_tokens=1)
        again = engine.generate(inputs[1], **cases[3][1])
        assert again.usage.cached_tokens >= 32
        assert answers([again]) == alone[3:4]
        engine.assert_no_leak()
