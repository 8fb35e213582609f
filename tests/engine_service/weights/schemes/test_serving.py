"""Quantized checkpoints in real engines, against generate() on the float32 weights that they stand for."""

import json
import random

import pytest
import torch

from engine_service.kernels.reference.kernels import ReferenceKernels
from engine_service.models import generic
from engine_service.weights.formats import open_weights
from engine_service.weights.reader import Weights
from tandem.checkpoint import find_checkpoint
from tandem_client import Client
from tests.support import services
from tests.support.drawing import MODES, draw_prompt
from tests.support.engines import start_engine
from tests.support.family_checks import CASES, answers, check_all, draw_cases
from tests.support.oracle import Oracle
from tests.support.schemes import awq, calibrate, compressed, fp8, gptq, save_quantized, tiny_model
from tests.support.tiny import VOCAB_SIZE, byte_level_tokenizer

ACT_ORDER = gptq(desc_act=True, sym=False)
PROMPT = draw_prompt(random.Random(0), VOCAB_SIZE, 40)
WITH_NO_DRAFT = [mode for mode in MODES if mode != "assistant"]


def logprob_errors(engine, oracle):
    result = engine.generate(PROMPT, max_new_tokens=10, min_new_tokens=10, logprobs=0, forced_eos_token_id=[])
    if oracle.has_encoder:
        decoded = [oracle.model.generation_config.decoder_start_token_id, *result.token_ids[:-1]]
        logits = oracle.logits(PROMPT, decoder_input_ids=torch.tensor([decoded]))
    else:
        logits = oracle.logits(PROMPT + result.token_ids[:-1])[len(PROMPT) - 1 :]
    expected = logits.log_softmax(-1)[range(10), result.token_ids]
    return (torch.tensor([entry.logprob for entry in result.logprobs]) - expected).abs()


def assert_exact(engine, oracle, count=8, modes=WITH_NO_DRAFT):
    check_all(engine, oracle, draw_cases(oracle, count, count, modes))
    assert logprob_errors(engine, oracle).max() < 5e-4


@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        ("qwen3", fp8()),
        ("gpt2", gptq(8, 16)),
        ("t5", awq()),
        ("bart", compressed("int-quantized", strategy="channel")),
        # It has no file of its own.
        ("olmo2", gptq()),
    ],
)
def test_exact_gives_the_tokens_of_generate(tmp_path, family, recipe):
    stored, widened = save_quantized(family, recipe, tmp_path)
    with start_engine(stored, precision="exact", eager=family == "olmo2") as engine:
        assert_exact(engine, Oracle(widened))


def test_a_model_of_no_built_in_family_must_fit_once_widened(tmp_path, monkeypatch):
    stored, _ = save_quantized("olmo2", gptq(), tmp_path)
    checkpoint = find_checkpoint(str(stored), weights=True)
    source = open_weights(checkpoint)
    monkeypatch.setattr(generic, "available_host_bytes", lambda: 2 * source.stored_bytes)
    with pytest.raises(MemoryError, match="olmo2 is no built-in family, so its weights are widened to float32"):
        generic.load(Weights(checkpoint, source, ReferenceKernels()))


def test_every_mode_with_a_quantized_draft(tmp_path):
    # Both round to the same weights, so the draft is always right.
    stored, widened = save_quantized("llama", gptq(sym=False), tmp_path / "main")
    draft, _ = save_quantized("llama", awq(), tmp_path / "draft")
    with start_engine(stored, precision="exact", assistant_model=str(draft), step_tokens=37) as engine:
        assert_exact(engine, Oracle(widened), 32, MODES)
        usage = engine.generate(PROMPT, max_new_tokens=30, use_assistant=True, assistant_confidence_threshold=0.0).usage
        assert usage.accepted_tokens == usage.drafted_tokens > 0


@pytest.mark.parametrize(
    ("family", "recipe"), [("llama", ACT_ORDER), pytest.param("gemma2", fp8((16, 64)), marks=pytest.mark.slow)]
)
def test_two_ranks(tmp_path, family, recipe):
    stored, widened = save_quantized(family, recipe, tmp_path)
    with start_engine(stored, precision="exact", tensor_parallel=2) as engine:
        assert_exact(engine, Oracle(widened))


@pytest.mark.parametrize("recipe", [ACT_ORDER, gptq(8, -1), fp8()], ids=["act-order", "8 bits", "fp8"])
def test_the_default_is_close_and_has_the_same_bits_in_any_batch(tmp_path, recipe):
    stored, widened = save_quantized("llama", recipe, tmp_path)
    cases = [(prompt, options | {"max_new_tokens": 10}) for prompt, options in CASES]
    with start_engine(stored, assistant_model=str(stored), step_tokens=29) as engine:
        assert (engine.info().runtime["precision"], engine.info().deterministic) == ("int8", True)
        alone = [engine.generate(prompt, **options | {"use_cache": False}) for prompt, options in cases]
        assert answers(engine.all(cases)) == answers(alone)
        assert 0 < logprob_errors(engine, Oracle(widened)).mean() < 0.15


def test_a_checkpoint_that_compressed_tensors_saved_and_transformers_loads(tmp_path):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    groups = {
        "rest": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32, "symmetric": False}},
        "by pattern": {"targets": ["re:.*(v|down)_proj"], "weights": {"num_bits": 8, "strategy": "channel"}},
        "by name": {"targets": ["model.layers.1.mlp.down_proj"], "weights": {"type": "float", "strategy": "tensor"}},
    }
    model = tiny_model("llama", intermediate_size=160, head_dim=16)
    config = QuantizationConfig(config_groups=groups, ignore=["lm_head", "re:.*0.mlp.gate_proj"])
    apply_quantization_config(model, config, show_progress=False)
    for module in model.modules():
        if hasattr(module, "quantization_scheme"):
            scales, zeros = calibrate(module.weight, module.quantization_scheme.weights)
            module.weight_scale.copy_(scales)
            module.weight_zero_point.copy_(zeros)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    compressor.update_config(tmp_path)
    byte_level_tokenizer().save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]["format"] == "mixed-precision"

    oracle, options = Oracle(tmp_path), {"max_new_tokens": 12, "num_beams": 2}
    with services.serve(tmp_path, device="cpu", precision="exact") as address, Client(address) as client:
        oracle.check(client.generate(PROMPT, **options), PROMPT, **options)
        scored = client.generate(PROMPT, max_new_tokens=0, prompt_logprobs=0).prompt_logprobs
    expected = oracle.logits(PROMPT[:-1]).log_softmax(-1)[range(39), PROMPT[1:]]
    assert [entry.logprob for entry in scored] == pytest.approx(expected.tolist(), abs=5e-4)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("recipe", [ACT_ORDER, awq(), fp8()], ids=["act-order", "awq", "fp8"])
def test_on_a_gpu(tmp_path, recipe):
    stored, widened = save_quantized("llama", recipe, tmp_path)
    oracle = Oracle(widened)
    with start_engine(stored, device="cuda", precision="exact", step_tokens=48) as engine:
        assert logprob_errors(engine, oracle).max() < 5e-4
    with start_engine(stored, device="cuda", assistant_model=str(stored), step_tokens=48) as engine:
        assert (engine.info().runtime["precision"], engine.info().runtime["step"]) == ("half", "cuda graphs")
        assert logprob_errors(engine, oracle).mean() < 0.15
        for result in engine.all(draw_cases(oracle, 1, 24)):
            assert all(output.token_ids and output.finish_reason for output in result.outputs)
