"""The engine on a GPU. The tests of the Triton kernels run there too."""

import random

import pytest
import torch

from engine_service.runtime.step_size import peak_bytes
from tests.support.adapters import AdaptedOracle, save_all
from tests.support.drawing import draw_prompt
from tests.support.engines import start_engine
from tests.support.family_checks import CASES, QUARTER, answers, draw_cases
from tests.support.oracle import Oracle
from tests.support.services import wait_until

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def _logprobs(result):
    return torch.tensor([entry.logprob for entry in result.prompt_logprobs])


@pytest.mark.parametrize(
    "name",
    [
        *("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3", "gemma4", "gemma4-mixture", "gpt2", "deepseek-v3"),
        *("mixtral", "qwen3-moe", "gpt-oss", "qwen3-next", "qwen3.5-text", "nemotron-h", "lfm2", "granite-hybrid"),
        *("t5", "flan-t5", "mt5", "bart", "mbart", "marian", "m2m-100", "pegasus", "phi3", "qwen2-moe"),
    ],
)
def test_float32_gives_the_tokens_of_generate(tiny, name):
    """A GPU's random draws are not those of torch, so no case samples."""
    oracle, settings = Oracle(tiny(name)), {"step_tokens": 48, "assistant_model": str(tiny(name))}
    cases = draw_cases(oracle, name, 32, ["greedy", "beam", "lookup", "assistant"])
    # A model that forces a token at the end could take none if that were suppressed.
    forced = oracle.model.generation_config.forced_eos_token_id
    cases = [case for case in cases if "seed" not in case[1] and forced not in case[1].get("suppress_tokens", ())]
    with start_engine(tiny(name), device="cuda", precision="exact", **settings) as engine:
        assert engine.info().runtime["step"] == ("eager" if name == "qwen2-moe" else "cuda graphs")
        for (prompt, options), result in zip(cases, engine.all(cases), strict=True):
            oracle.check(result, prompt, **options)
        engine.assert_no_leak()


def test_adapters_that_load_after_the_graphs_are_captured(tiny, tmp_path):
    kinds = {"plain": {}, "dora": {"use_dora": True, "modules_to_save": ["embed_tokens", "lm_head", "norm"]}}
    model, adapters = tiny("llama"), save_all(tiny("llama"), tmp_path, kinds)
    oracles = {name: AdaptedOracle(model, folder) for name, folder in adapters.items()} | {"": Oracle(model)}
    cases = [(name, *case) for name in oracles for case in draw_cases(oracles[name], name, 8, ["greedy", "beam"])]
    cases = [case for case in cases if "seed" not in case[2]]
    with start_engine(model, device="cuda", precision="exact", adapter_dir=str(tmp_path)) as engine:
        results = engine.all([(prompt, options | {"adapter": name}) for name, prompt, options in cases])
    for (name, prompt, options), result in zip(cases, results, strict=True):
        oracles[name].check(result, prompt, **options)


@pytest.mark.parametrize(
    ("settings", "drift"),
    [({}, 0.05), ({"eager": True}, 0.05), ({"precision": "int8"}, 0.1), ({"cache": "quantized"}, 0.1)],
    ids=["half", "eager", "int8", "quantized"],
)
def test_half_precision_stays_close_and_serves_every_mode(tiny, settings, drift):
    model = tiny("llama-wide")
    oracle = Oracle(model)
    prompt = draw_prompt(random.Random(0), oracle.vocab_size, 200)
    expected = oracle.logits(prompt[:-1]).log_softmax(-1)[range(199), prompt[1:]]
    with start_engine(model, device="cuda", assistant_model=str(model), step_tokens=320, **settings) as engine:
        runtime = engine.info().runtime
        assert (runtime["kernels"], runtime["dtype"]) == ("triton", "bfloat16")
        assert runtime["compiled"] == str("eager" not in settings).lower()
        assert (_logprobs(engine.generate(prompt, max_new_tokens=0, prompt_logprobs=0)) - expected).abs().mean() < drift
        for result in engine.all(draw_cases(oracle, 1, 60)):
            assert all(output.token_ids and output.finish_reason for output in result.outputs)
        first, again = (
            engine.generate(prompt, do_sample=True, seed=3, max_new_tokens=8, use_cache=False) for _ in "12"
        )
        assert first.token_ids == again.token_ids
        engine.assert_no_leak()


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("llama", "exact"),
        ("llama", "int8"),
        *((name, "half") for name in ("llama", "gemma3", "mixtral", "deepseek-v3")),
    ],
)
def test_deterministic_gives_a_request_the_bits_that_it_has_alone(tiny, name, precision):
    settings = {"device": "cuda", "precision": precision, "deterministic": True, "assistant_model": str(tiny(name))}
    with start_engine(tiny(name), no_prefix_cache=True, step_tokens=320, **settings) as engine:
        alone = answers(engine.generate(prompt, **options) for prompt, options in CASES)
        assert answers(engine.all(CASES * 2)) == alone * 2
    with start_engine(tiny(name), cache="offloaded", cache_tokens=QUARTER, step_tokens=29, **settings) as engine:
        assert answers(engine.all(CASES * 2)) == alone * 2
        assert engine.info().load.preemptions > 0


def test_a_peak_counts_what_is_freed_again():
    assert 2**28 <= peak_bytes(lambda: torch.empty(2**28, dtype=torch.uint8, device="cuda")[0].item()) < 2**29


@pytest.mark.parametrize("cache", ["dynamic", "offloaded"])
def test_cache_kinds_keep_the_tokens(tiny, cache):
    oracle, rng = Oracle(tiny("llama")), random.Random(1)
    cases = [(draw_prompt(rng, oracle.vocab_size, 40), {"max_new_tokens": 60, "min_new_tokens": 60}) for _ in range(8)]
    with start_engine(
        tiny("llama"), device="cuda", precision="exact", cache=cache, cache_tokens=256, step_tokens=48
    ) as engine:
        for (prompt, options), result in zip(cases, engine.all(cases), strict=True):
            oracle.check(result, prompt, **options)
        assert engine.info().load.preemptions > 0
        if cache == "offloaded":
            assert engine.info().load.restored_blocks > 0
        else:
            wait_until(lambda: engine.info().load.cache_bytes == 0)
            oracle.check(engine.generate(cases[0][0], **cases[0][1]), cases[0][0], **cases[0][1])


def test_dynamic_memory_is_taken_and_given_back_at_one_address():
    from engine_service.kernels.cuda.memory import DeviceMapping

    memory = DeviceMapping(2**31)
    before = torch.cuda.mem_get_info()[0]
    memory.commit(2**30)
    memory.bytes[2**30 - 8 : 2**30] = 7
    assert memory.bytes[2**30 - 1].item() == 7
    taken = torch.cuda.mem_get_info()[0]
    memory.give_back()
    assert min(before, torch.cuda.mem_get_info()[0]) - taken > 2**29
