"""output_hidden_states and output_attentions, against transformers."""

import random

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_array_equal

from engine_service.intake.intake import Intake
from engine_service.loop.engine import Engine
from engine_service.resources import load_resources
from tandem.tensors import encode_tensor
from tandem.v1.engine_pb2 import ConnectRequest, EngineRequest
from tandem.v1.inputs_pb2 import ProcessorInputs
from tandem_client import Audio, Client, TandemError
from tests.support import services, vision
from tests.support.adapters import AdaptedOracle, flags, save_adapter
from tests.support.engines import engine_settings, joined, start_engine, token_inputs
from tests.support.family_checks import CASES
from tests.support.oracle import ROUNDING, Oracle
from tests.support.tiny import GENERIC

BOTH = {"output_hidden_states": True, "output_attentions": True}
PROMPT = random.Random(0).choices(range(3, 330), k=45)
QUICK = ["gemma2", "t5", "gpt-neox"]
OTHERS = ["gpt2", "mistral", "qwen3", "gemma3", "bart", "mbart", "m2m-100", "flan-t5", "deepseek-v3", "gpt-oss"]
OTHERS += ["gemma4-mixture", "qwen3-moe", "qwen3-next", "lfm2", "nemotron-h", "phi3", "granite", "gpt-j"]
OTHERS += ["granite-hybrid", "gemma4"]


def assert_layers(ours, theirs, layers=None):
    """`theirs` has a batch of one for each layer."""
    theirs = [each[0] for each in theirs if each is not None]
    assert list(ours) == list(range(len(theirs)) if layers is None else layers)
    for layer, values in ours.items():
        assert values.shape == theirs[layer].shape
        assert np.abs(values - theirs[layer].numpy()).max() <= ROUNDING * theirs[layer].abs().max(), layer


def check(result, oracle, prompt, **inputs):
    """A pass over a whole output computes what generate() does step by step."""
    model = oracle.model
    for output in result.outputs:
        if oracle.has_encoder:
            ids = [model.generation_config.decoder_start_token_id, *output.token_ids[:-1]]
            inputs |= {"decoder_input_ids": torch.tensor([ids]), "input_ids": torch.tensor([prompt])}
        else:
            inputs |= {"input_ids": torch.tensor([prompt + output.token_ids[:-1]])}
        with torch.no_grad():
            found = model(**inputs, **BOTH, use_cache=False)
        prefix = "decoder_" if oracle.has_encoder else ""
        assert_layers(output.hidden_states, found[f"{prefix}hidden_states"])
        assert_layers(output.attentions, found[f"{prefix}attentions"])
        assert_layers(output.cross_attentions, found.get("cross_attentions", ()))
        assert_layers(result.encoder_hidden_states, found.get("encoder_hidden_states", ()))
        assert_layers(result.encoder_attentions, found.get("encoder_attentions", ()))


@pytest.fixture(scope="module")
def oracle(tiny):
    return Oracle(tiny("llama"))


@pytest.fixture(scope="module")
def engine(tiny):
    settings = {"step_tokens": 32, "cache_tokens": 400, "assistant_model": str(tiny("llama-draft"))}
    with start_engine(tiny("llama"), threads=1, **settings) as started:
        yield started


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)])
def test_family(tiny, name):
    cases = [(PROMPT, {}), (PROMPT[:7], {"num_beams": 2, "num_return_sequences": 2})]
    oracle = Oracle(tiny(name))
    with start_engine(tiny(name), threads=1, step_tokens=19, eager=name in GENERIC) as engine:
        results = engine.all([(prompt, {"max_new_tokens": 9, **BOTH, **options}) for prompt, options in cases])
        for (prompt, _), result in zip(cases, results, strict=True):
            check(result, oracle, prompt)
        engine.assert_no_leak()


@pytest.mark.parametrize("beams", [1, 3])
def test_the_rows_are_the_steps_of_generate(engine, oracle, beams):
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "num_beams": beams, **BOTH}
    result = engine.generate(PROMPT, **options)
    found = oracle.model.generate(torch.tensor([PROMPT]), return_dict_in_generate=True, **options)
    assert result.token_ids == found.sequences[0, len(PROMPT) :].tolist()
    parents = found.beam_indices[0].tolist() if beams > 1 else [0] * 6
    for step, beam in enumerate(parents):
        rows = slice(len(PROMPT) + step - 1 if step else 0, len(PROMPT) + step)
        states = {layer: each[rows] for layer, each in result.hidden_states.items()}
        weights = {layer: each[:, rows, : rows.stop] for layer, each in result.attentions.items()}
        assert_layers(states, [each[beam, None] for each in found.hidden_states[step]])
        assert_layers(weights, [each[beam, None] for each in found.attentions[step]])


def test_every_mode_at_once_in_a_small_cache(engine, oracle):
    plain = engine.all(CASES)
    before = engine.info().load.preemptions
    results = engine.all([*((prompt, options | BOTH) for prompt, options in CASES), *CASES])
    assert engine.info().load.preemptions > before
    assert [each.outputs for each in results] == [each.outputs for each in plain * 2]
    for (prompt, _), result in zip(CASES, results, strict=False):
        check(result, oracle, prompt)
    assert not any(each.hidden_states or each.attentions for each in results[len(CASES) :])
    engine.assert_no_leak()


def test_chosen_layers_and_a_prompt_alone(engine):
    whole = engine.generate(PROMPT, max_new_tokens=3, **BOTH)
    part = engine.generate(PROMPT, max_new_tokens=0, output_hidden_states=[-1, 0, 2], output_attentions=-1)
    assert (list(part.hidden_states), list(part.attentions)) == ([0, 2], [1])
    assert_array_equal(part.hidden_states[2], whole.hidden_states[2][:45])
    np.testing.assert_allclose(part.attentions[1], whole.attentions[1][:, :45, :45], atol=1e-6)
    assert not engine.generate(PROMPT, max_new_tokens=1, output_hidden_states=0).attentions


def test_embeddings_and_positions_as_the_prompt(engine, oracle):
    rows, positions = torch.randn(1, 9, 72, generator=torch.Generator().manual_seed(0)), list(range(0, 27, 3))
    given = {"prompt_embeds": encode_tensor(rows[0].numpy()), "position_ids": positions}
    result = engine.generate(ProcessorInputs(decoder_only=given), max_new_tokens=1, **BOTH)
    inputs = {"position_ids": torch.tensor([positions]), "attention_mask": torch.ones(1, 9)}
    with torch.no_grad():
        found = oracle.model(inputs_embeds=rows, **inputs, **BOTH)
    assert_layers(result.hidden_states, found.hidden_states)
    assert_layers(result.attentions, found.attentions)


def test_an_encoder_with_more_layers_or_with_its_result_given(tiny):
    with start_engine(tiny("t5"), threads=1) as engine:
        whole = engine.generate(PROMPT, max_new_tokens=4, output_hidden_states=[3], output_attentions=[-1])
        assert [list(each) for each in (whole.encoder_hidden_states, whole.hidden_states)] == [[3], []]
        assert [list(each) for each in (whole.encoder_attentions, whole.cross_attentions)] == [[2], [1]]
        given = token_inputs([], has_encoder=True, encoder_outputs=encode_tensor(whole.encoder_hidden_states[3]))
        again = engine.generate(given, max_new_tokens=4, **BOTH)
    assert not again.encoder_hidden_states
    assert_array_equal(again.cross_attentions[1], whole.cross_attentions[1])


def test_a_layer_that_is_not_there(engine):
    assert "output.output_hidden_states: got 3; must be -3 to 2" in engine.refusal(PROMPT, output_hidden_states=3)
    assert "output.output_attentions: got -3; must be -2 to 1" in engine.refusal(PROMPT, output_attentions=[0, -3])


def test_the_answers_in_the_making_take_half_of_what_an_engine_may_hold(engine):
    # Forty outputs of 250 rows, in two layers of six heads: 17 such answers fit in 2048 MB.
    options = {"max_new_tokens": 206, "eos_token_id": [], "do_sample": True, "num_return_sequences": 40}
    large = engine.request(PROMPT, output_attentions=True, **options)
    # What a cancelled request had reserved is free again.
    for _ in range(2):
        call = engine.stub.Connect(ConnectRequest(handle=handle, submit=large) for handle in range(18))
        try:
            ended = next(update for message in call for update in message.updates if update.last)
        finally:
            call.cancel()
        assert ended.handle == 17
        assert "no room now for an answer of 120000000 bytes" in ended.failure.message
        engine.assert_no_leak()


def test_through_both_services_and_under_the_limit(tiny, oracle):
    with services.serve(tiny("llama"), max_unread_megabytes=1, threads=1) as address, Client(address) as client:
        options = {"eos_token_id": [], "output_attentions": True}
        # Two layers of six heads: 147 rows fit.
        with pytest.raises(TandemError, match=r"output_attentions: .* 1048576; .* max_new_tokens to 103 or less"):
            client.generate(PROMPT, **options)
        assert client.generate(PROMPT, max_new_tokens=103, **options).attentions[0].shape == (6, 147, 147)
        options = {"max_new_tokens": 5, "do_sample": True, "seed": 1, "num_return_sequences": 2, **BOTH}
        check(client.generate(PROMPT, **options), oracle, PROMPT)
        check(client.stream(PROMPT, **options).result(), oracle, PROMPT)


@pytest.mark.slow
def test_an_adapter_beside_the_bare_model(tiny, oracle, tmp_path):
    adapter = save_adapter(tiny("llama"), tmp_path, modules_to_save=["norm"])
    with start_engine(tiny("llama"), threads=1, adapter=flags({"own": adapter})) as engine:
        bare, adapted = (engine.request(PROMPT, max_new_tokens=5, **BOTH) for _ in range(2))
        adapted.adapter = "own"
        results = [joined(chunks) for chunks in engine.chunks([bare, adapted])]
    check(results[0], oracle, PROMPT)
    check(results[1], AdaptedOracle(tiny("llama"), adapter), PROMPT)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3-vision", "qwen2.5-vl", "qwen3-vl"])
def test_a_prompt_with_an_image(tiny, name):
    prompts, parts = vision.Prompts(tiny(name)), ["the quick ", vision.noise(33, 50), " brown fox"]
    with start_engine(tiny(name), threads=1, step_tokens=7) as engine:
        result = engine.generate(prompts.ours(parts), max_new_tokens=1, **BOTH)
    with torch.no_grad():
        found = vision.oracle_of(tiny(name)).model(**prompts.theirs(parts), **BOTH)
    assert_layers(result.hidden_states, found.hidden_states)
    assert_layers(result.attentions, found.attentions)


@pytest.mark.slow
def test_whisper():
    name, samples = "openai/whisper-tiny", np.random.default_rng(0).normal(0, 0.1, 16000).astype(np.float32)
    options = {"audio": Audio(samples, sample_rate=16000), "max_new_tokens": 4, "language": "en", "task": "transcribe"}
    with services.serve(name, device="cpu", cache_tokens=8192) as address, Client(address) as client:
        result = client.generate(output_hidden_states=True, output_attentions=-1, **options)
        with pytest.raises(TandemError, match="one window, with no timestamps"):
            client.generate(output_hidden_states=True, return_timestamps=True, **options)
    whisper = Oracle(name, transformers.WhisperForConditionalGeneration)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = extractor(samples, sampling_rate=16000, return_tensors="pt")
    head = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    ids = whisper.tokenizer.convert_tokens_to_ids(head) + result.token_ids[:-1]
    with torch.no_grad():
        found = whisper.model(**features, decoder_input_ids=torch.tensor([ids]), **BOTH)
    assert_layers(result.hidden_states, found.decoder_hidden_states)
    assert_layers(result.encoder_hidden_states, found.encoder_hidden_states)
    assert_layers(result.cross_attentions, found.cross_attentions, [3])


@pytest.mark.slow
def test_the_size_that_is_reserved_for_whisper_covers_its_answer(monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    resources, reports = load_resources("openai/whisper-tiny", engine_settings(eager=True)), []
    engine, intake = Engine(resources, reports.extend), Intake(resources)
    features = {"input_features": encode_tensor(np.zeros((80, 3000), np.float32))}
    inputs = {"encoder_decoder": {"encoder_multi_modal_data": [{"modality": "MODALITY_AUDIO", "features": features}]}}
    for words, length in ((0, {"max_length": 5}), (30, {"max_new_tokens": 5}), (400, {"max_new_tokens": 5})):
        config = {"eos_token_id": {}, "transcription": {"language": "en", "initial_prompt": "fox " * words}, **length}
        request = EngineRequest(inputs=inputs, config=config, output={"output_hidden_states": {"indexes": [-1]}})
        task = intake.accept(request, None)
        engine.submit(task)
        reports.clear()
        with torch.inference_mode():
            while not reports or not (reports[-1].summary or reports[-1].error):
                engine.step()
        assert task.answer_bytes == sum(each.values.nbytes for each in reports[-1].summary.internals)


@pytest.mark.slow
def test_tensor_parallel(tiny, oracle):
    with start_engine(tiny("llama"), tensor_parallel=2, threads=2) as engine:
        result = engine.generate(PROMPT, max_new_tokens=1, output_hidden_states=True)
        assert "no rank has all the heads" in engine.refusal(PROMPT, output_attentions=True)
    with torch.no_grad():
        assert_layers(result.hidden_states, oracle.model(torch.tensor([PROMPT]), **BOTH).hidden_states)
