"""The families with recurrent layers."""

import json
import random
import shutil

import pytest
import torch

from tandem.errors import StartupError
from tandem.tensors import encode_tensor
from tandem.v1.inputs_pb2 import ProcessorInputs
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
    # Granite's state is the largest, and four beams must fit.
    draft, cache_tokens = tiny("lfm2"), 960 if "granite" in name else 640
    # By itself, transformers reads the tokenizer of one of these models differently.
    check_bits(tiny(name), draft=draft, cache_tokens=cache_tokens, tokenizer=str(draft))


@pytest.mark.parametrize("name", mostly_slow("qwen3-next"))
def test_two_ranks(tiny, name):
    check_tokens(tiny(name), tensor_parallel=2)


def test_bits_in_a_cache_that_hardly_holds_the_beams(tiny):
    model = tiny("qwen3.5-text")
    with start_engine(model, assistant_model=str(model)) as engine:
        roomy = answers(engine.all(CASES))
    with start_engine(model, assistant_model=str(model), cache="dynamic", cache_tokens=720) as engine:
        assert answers(engine.all(CASES)) == roomy
        assert engine.info().load.preemptions > 0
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
        assert engine.refusal([5] * 33).endswith(f"of which recurrent state takes {state_tokens}")


@pytest.mark.slow
def test_drafts_and_guidance_end_no_sooner_than_the_cache_demands(tiny):
    model, options = tiny("granite-hybrid"), {"max_new_tokens": 20, "eos_token_id": []}
    drafting = {"use_assistant": True, "assistant_confidence_threshold": 0.0}
    guided = {"guidance_scale": 2.0, "negative_prompt_ids": [6] * 40}
    # A sequence takes 64 tokens, and its state the room of 112.
    for cache_tokens, mode in ((176, drafting), (352, guided)):
        with start_engine(model, assistant_model=str(model), cache_tokens=cache_tokens) as engine:
            result = engine.generate([5] * 40, **options, **mode)
        Oracle(model).check(result, [5] * 40, **options, **mode)


def test_given_embeddings_are_scaled_and_steps_are_limited_as_the_configuration_says(tiny, tmp_path):
    model = shutil.copytree(tiny("granite-hybrid-dense"), tmp_path / "model")
    config = model / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"time_step_limit": [0.3, 0.9]}))
    rows = torch.randn(1, 21, 72, generator=torch.Generator().manual_seed(0)) / 5
    with torch.no_grad():
        # With a cache, transformers limits the steps of the prompt only.
        expected = Oracle(model).model(inputs_embeds=rows, use_cache=False).logits[0, -1].log_softmax(-1)
    with start_engine(model) as engine:
        inputs = ProcessorInputs(decoder_only={"prompt_embeds": encode_tensor(rows[0].numpy())})
        result = engine.generate(inputs, max_new_tokens=1, logprobs=0)
    assert result.token_ids == [expected.argmax()]
    assert result.logprobs[0].logprob == pytest.approx(float(expected.max()), abs=5e-4)
