"""Adapters in real engines: every decoding mode, the prefix cache, ranks, and both fronts."""

import itertools
import json
import urllib.error
import urllib.request

import grpc
import pytest

from tandem.errors import StartupError
from tandem_client import Client, TandemError
from tests.support import services
from tests.support.adapters import AdaptedOracle, flags, save_all
from tests.support.engines import start_engine
from tests.support.family_checks import CASES, QUARTER, answers, draw_cases
from tests.support.oracle import Oracle

_KINDS = {
    "plain": {},
    "dora": {"use_dora": True, "r": 18, "modules_to_save": ["lm_head", "input_layernorm"]},
    "tables": {"target_modules": ["embed_tokens", "q_proj"]},
}
PROMPT = list(range(5, 60))


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    return save_all(tiny("llama"), tmp_path_factory.mktemp("adapters"), _KINDS)


@pytest.fixture(scope="module")
def engine(tiny, adapters):
    model = str(tiny("llama"))
    settings = {"cache": "offloaded", "cache_tokens": QUARTER, "step_tokens": 29}
    with start_engine(model, adapter=flags(adapters), assistant_model=model, **settings) as engine:
        yield engine


def check_together(engine, base, adapters, count):
    oracles = {name: AdaptedOracle(base, folder) for name, folder in adapters.items()} | {"": Oracle(base)}
    drawn = [[(name, *case) for case in draw_cases(oracles[name], seed, count)] for seed, name in enumerate(oracles)]
    cases = list(itertools.chain(*zip(*drawn, strict=True)))
    results = engine.all([(prompt, options | {"adapter": name}) for name, prompt, options in cases])
    for (name, prompt, options), result in zip(cases, results, strict=True):
        oracles[name].check(result, prompt, **options)
    engine.assert_no_leak()


def test_every_mode_gives_the_tokens_of_peft(tiny, engine, adapters):
    check_together(engine, tiny("llama"), adapters, 8)


def test_the_bits_are_those_of_each_request_alone(tiny, engine, adapters):
    names = itertools.cycle(["", *adapters, "plain"])
    cases = [(prompt, options | {"adapter": next(names)}) for prompt, options in CASES]
    together = answers(engine.all(cases))
    assert engine.info().load.preemptions > 0
    assert together == answers(engine.generate(prompt, **options | {"use_cache": False}) for prompt, options in cases)


def test_a_prefix_is_shared_within_an_adapter_and_never_between_two(engine, adapters):
    cached = [
        engine.generate(PROMPT, max_new_tokens=1, adapter=name).usage.cached_tokens for name in ["", *adapters] * 2
    ]
    assert cached == [0] * 4 + [48] * 4


def test_a_prompt_is_scored_by_its_own_adapter_though_others_have_scored_it(tiny, engine, adapters):
    prompt, base = PROMPT[::-1], tiny("llama")
    oracles = {"": Oracle(base)} | {name: AdaptedOracle(base, folder) for name, folder in adapters.items()}
    results = engine.all([(prompt, {"max_new_tokens": 0, "prompt_logprobs": 0, "adapter": name}) for name in oracles])
    for oracle, result in zip(oracles.values(), results, strict=True):
        expected = oracle.logits(prompt).log_softmax(-1)[range(len(prompt) - 1), prompt[1:]].tolist()
        assert [entry.logprob for entry in result.prompt_logprobs] == pytest.approx(expected, abs=5e-4)


def test_an_unknown_name_is_not_found(engine, adapters):
    assert list(engine.info().adapters) == list(adapters)
    for name in ("other", str(adapters["plain"])):
        assert "adapter: got" in engine.refusal(PROMPT, grpc.StatusCode.NOT_FOUND, adapter=name)


@pytest.mark.parametrize(
    "name",
    ["llama-uneven", *(pytest.param(each, marks=pytest.mark.slow) for each in ("gpt2", "gemma3", "qwen3.5-text"))],
)
def test_two_ranks(tiny, tmp_path, name):
    kinds = {"fixed": {"use_dora": True, "bias": "all"}, "found": {"lora_bias": True, "modules_to_save": ["lm_head"]}}
    model, adapters = str(tiny(name)), save_all(tiny(name), tmp_path, kinds)
    settings = {"adapter": [f"fixed={adapters['fixed']}"], "adapter_dir": str(tmp_path), "assistant_model": model}
    with start_engine(model, tensor_parallel=2, **settings) as engine:
        check_together(engine, model, adapters, 4)


@pytest.mark.slow
def test_an_encoder_and_its_cached_result_have_the_adapter(tiny, tmp_path):
    model, adapters = str(tiny("flan-t5")), save_all(tiny("flan-t5"), tmp_path, {"one": {}, "two": {}})
    with start_engine(model, adapter=flags(adapters)) as engine:
        for name, folder in adapters.items():
            oracle = AdaptedOracle(model, folder)
            for mode in ({}, {"num_beams": 3}, {"guidance_scale": 2.0, "negative_prompt_ids": [9, 8]}):
                result = engine.generate(PROMPT, adapter=name, max_new_tokens=8, **mode)
                oracle.check(result, PROMPT, max_new_tokens=8, **mode)


def call(server, path, body=None):
    request = urllib.request.Request(f"http://{server}{path}", body and json.dumps(body).encode())
    request.add_header("Content-Type", "application/json")
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
        return json.load(answer)


def test_both_fronts_pick_an_adapter_by_model_and_the_model_may_be_one(tiny, adapters):
    served, base = str(adapters["plain"]), tiny("llama")
    expected = {
        model: AdaptedOracle(base, adapters[name]).generate(PROMPT, max_new_tokens=8).rows[0]
        for model, name in (("", "plain"), (served, "plain"), ("dora", "dora"))
    }
    assert expected[""].text != expected["dora"].text
    http = f"127.0.0.1:{(port := services.free_port())}"
    with services.serve(served, adapter=f"dora={adapters['dora']}", cache_tokens=512, http_port=port) as server:
        assert [each["id"] for each in call(http, "/v1/models")["data"]] == [served, "dora"]
        for model, row in expected.items():
            with Client(server, model=model) as client:
                assert client.generate(PROMPT, max_new_tokens=8).token_ids == row.tokens
            answer = call(
                http, "/v1/completions", {"model": model, "prompt": PROMPT, "max_tokens": 8, "temperature": 0}
            )
            assert (answer["model"], answer["choices"][0]["text"]) == (model or served, row.text)
        with pytest.raises(TandemError, match=r"this server has .*'dora'"), Client(server, model="tables") as client:
            client.generate(PROMPT)
        with pytest.raises(urllib.error.HTTPError, match="404"):
            call(http, "/v1/completions", {"model": "tables", "prompt": "a"})


def test_a_model_that_is_not_built_in_takes_none(tiny, adapters):
    with (
        pytest.raises(StartupError, match="olmo2 is no built-in family"),
        start_engine(tiny("olmo2"), adapter=flags(adapters)),
    ):
        pass
