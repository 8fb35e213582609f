"""Inputs other than a plain list of ids, and what the prefix cache makes of each."""

import shutil

import numpy as np
import pytest
import torch
from transformers.modeling_outputs import BaseModelOutput

from engine_service.cache.prompt import Prompt, Span
from tandem.tensors import encode_tensor
from tandem.v1.inputs_pb2 import ProcessorInputs
from tests.support.engines import start_engine, token_inputs
from tests.support.oracle import Oracle

PROMPT = [(11 * index) % 300 for index in range(50)]
SHORT = {"max_new_tokens": 10}
MODES = [{}, {"do_sample": True, "seed": 1}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 3}, {"use_assistant": True}]


def rows(count, width, seed=0):
    return np.random.default_rng(seed).normal(0, 0.3, (count, width)).astype(np.float32)


def embeds(array, **fields):
    return ProcessorInputs(decoder_only={"prompt_embeds": encode_tensor(array), **fields})


def cached(engine, prompt, **options):
    return engine.generate(prompt, max_new_tokens=1, **options).usage.cached_tokens


@pytest.fixture(scope="module", params=["t5", "bart", "marian"])
def pair(request, tiny):
    with start_engine(tiny(request.param), assistant_model=str(tiny(request.param)), step_tokens=32) as engine:
        yield engine, Oracle(tiny(request.param))


def test_embeddings_under_every_mode_beside_text(llama, oracle):
    array = rows(70, 72)
    modes = [*MODES, {"repetition_penalty": 1.5}, {"guidance_scale": 2.0, "negative_prompt_ids": [5, 6]}]
    modes = [SHORT | mode for mode in modes] + [{"max_length": 75, "min_length": 73}]
    text, *results = llama.all([(PROMPT, SHORT)] + [(embeds(array), mode) for mode in modes])
    oracle.check(text, PROMPT, **SHORT)
    for result, mode in zip(results, modes, strict=True):
        oracle.check(result, {"inputs_embeds": torch.tensor(array)[None]}, **mode)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_positions_and_token_types(tiny, name):
    extras = {"position_ids": [3 * index + 2 for index in range(50)]}
    if name == "gpt2":
        extras["token_type_ids"] = [4] * 30 + [9] * 20
    tensors = {key: torch.tensor([value]) for key, value in (extras | {"input_ids": PROMPT}).items()}
    with start_engine(tiny(name), step_tokens=32) as engine:
        plain = engine.generate(PROMPT, **SHORT)
        result = engine.generate(token_inputs(PROMPT, **extras), **SHORT)
        Oracle(tiny(name)).check(result, tensors, **SHORT)
        assert (result.usage.cached_tokens, result.token_ids != plain.token_ids) == (0, True)
        # The context ends where the positions do.
        assert len(engine.generate(token_inputs(PROMPT, **extras), eos_token_id=[]).token_ids) == 256 - 150


def test_every_kind_of_encoder_input_under_every_mode(pair):
    engine, oracle = pair
    array, ids = rows(37, oracle.model.config.d_model), {"input_ids": torch.tensor([PROMPT])}
    start = oracle.model.generation_config.decoder_start_token_id
    kinds = [
        ({"encoder_prompt_embeds": encode_tensor(array)}, lambda: {"inputs_embeds": torch.tensor(array)[None]}),
        (
            {"encoder_outputs": encode_tensor(array)},
            lambda: {"encoder_outputs": BaseModelOutput(torch.tensor(array)[None])},
        ),
    ]
    for prefix in ([9, 8], [start, 9, 8]):
        theirs = ids | {"decoder_input_ids": torch.tensor([prefix])}
        kinds.append(({"encoder_prompt_token_ids": PROMPT, "decoder_prompt_token_ids": prefix}, theirs.copy))
    cases = [(ProcessorInputs(encoder_decoder=ours), theirs, SHORT | mode) for ours, theirs in kinds for mode in MODES]
    for result, (_, theirs, options) in zip(
        engine.all([(ours, options) for ours, _, options in cases]), cases, strict=True
    ):
        oracle.check(result, theirs(), **options)
    engine.assert_no_leak()


def test_an_encoder_reads_exactly_one_input(pair):
    engine, _ = pair
    both = token_inputs(PROMPT, has_encoder=True, encoder_outputs=encode_tensor(rows(2, 4)))
    assert "got encoder_prompt_token_ids and encoder_outputs; set one of" in engine.refusal(both)
    assert "got nothing to encode" in engine.refusal(token_inputs([], has_encoder=True))
    assert "got 257 tokens; must be from 1 to 256" in engine.refusal([5] * 257)
    assert "guidance needs a negative prompt" in engine.refusal(PROMPT, guidance_scale=2)
    assert engine.generate([5] * 256, max_new_tokens=1).usage.prompt_tokens == 257


def test_an_encoder_input_hits_only_whole(pair):
    engine, _ = pair

    def prompt(source):
        return token_inputs(source, has_encoder=True, decoder_prompt_token_ids=[9] * 40, cache_salt="whole")

    assert [cached(engine, prompt(PROMPT)) for _ in range(2)] == [0, 50 + 32]
    assert cached(engine, prompt([*PROMPT[:-1], 3])) == 0


def test_salts_and_use_cache_keep_prompts_apart(llama):
    one, two, empty = (token_inputs([8, *PROMPT], cache_salt=salt) for salt in ("one", "two", ""))
    assert [cached(llama, one, use_cache=False), cached(llama, one), cached(llama, one)] == [0, 0, 48]
    assert [cached(llama, two), cached(llama, [8, *PROMPT]), cached(llama, empty)] == [0, 0, 0]
    assert [cached(llama, one, use_cache=False), cached(llama, one, prompt_logprobs=0)] == [0, 0]


@pytest.mark.parametrize("mode", [{}, {"num_beams": 2}, {"use_assistant": True}])
def test_a_later_turn_reuses_the_generated_tokens(llama, mode):
    salt = {"cache_salt": f"turns {mode}"}
    reply = llama.generate(token_inputs(PROMPT, **salt), max_new_tokens=40, eos_token_id=[], **mode).token_ids
    assert cached(llama, token_inputs([*PROMPT, *reply, 5, 6], **salt)) == 80


def test_embeddings_hit_up_to_where_they_differ(llama):
    array = rows(60, 72, seed=1)
    other = array.copy()
    other[40, 0] += 1
    assert [cached(llama, embeds(each)) for each in (array, array, other)] == [0, 48, 32]
    assert cached(llama, [0] * 60) == 0


def test_the_same_bytes_in_another_shape_are_other_media():
    pixels = np.arange(48, dtype=np.uint8)
    wide, tall = (
        Prompt([9] * 16, spans=[Span(0, 16, pixels.reshape(*shape, 3), is_media=True)]) for shape in ((2, 8), (8, 2))
    )
    assert wide.block_key(b"", wide.tokens, 0) != tall.block_key(b"", tall.tokens, 0)


def test_a_draft_model_sits_out_a_source_that_it_cannot_hold(tiny, tmp_path):
    draft = shutil.copytree(tiny("t5"), tmp_path / "draft")
    (draft / "config.json").write_text(
        (draft / "config.json").read_text().replace('"n_positions": 256', '"n_positions": 20')
    )
    with start_engine(tiny("t5"), assistant_model=str(draft), step_tokens=16) as engine:
        short, long = (engine.generate(prompt, use_assistant=True, **SHORT) for prompt in (PROMPT[:9], PROMPT))
        assert (short.usage.drafted_tokens > 0, long.usage.drafted_tokens) == (True, 0)
        assert long.outputs == engine.generate(PROMPT, **SHORT).outputs
