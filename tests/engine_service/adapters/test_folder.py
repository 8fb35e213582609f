"""--adapter-dir: loading on first use, reloading, eviction, and what is refused."""

import asyncio
import itertools
import json
import os
import shutil
import threading
from unittest.mock import Mock

import grpc
import pytest
import torch
from safetensors.torch import load_file, save_file

from engine_service.adapters.settings import Unservable
from engine_service.adapters.store import AdapterFolder
from engine_service.resources import load_resources
from tandem.errors import FieldError, StartupError
from tests.support.adapters import AdaptedOracle, change_settings, save_adapter, save_all
from tests.support.engines import engine_settings, start_engine
from tests.support.family_checks import CASES

PROMPT = list(range(5, 45))
OPTIONS = {"max_new_tokens": 6, "min_new_tokens": 6}
WEIGHTS = "adapter_model.safetensors"
_QUERIES = "base_model.model.model.layers.0.self_attn.q_proj"
_SHORT_NAMES = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


@pytest.fixture(scope="module")
def made(tiny, tmp_path_factory):
    """A large one takes over 0.4 MB, so the engine holds two of them. It holds a whole one alone."""
    kinds = {f"large{number}": {"r": 56} for number in range(4)} | {"small": {}, "other": {}, "huge": {"r": 200}}
    kinds |= {"whole0": {"r": 100}, "whole1": {"r": 100}}
    return save_all(tiny("llama"), tmp_path_factory.mktemp("made"), kinds, spread=0.05)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("served")


@pytest.fixture(scope="module")
def engine(tiny, folder):
    """Its steps overlap and are replayed, as on a GPU."""
    settings = {"adapter_dir": str(folder), "adapter_megabytes": 1, "plugin": ["tests.support.late"]}
    with start_engine(tiny("llama"), **settings) as engine:
        yield engine


@pytest.fixture(scope="module")
def expected(tiny, made):
    return lambda name, **options: (
        AdaptedOracle(tiny("llama"), made[name]).generate(PROMPT, **OPTIONS | options).tokens[0]
    )


def put(source, target):
    return shutil.copytree(source, target, dirs_exist_ok=True)


def test_an_adapter_comes_changes_and_goes_while_the_engine_runs(engine, folder, made, expected):
    def generate():
        result = engine.generate(PROMPT, adapter="nightly run", **OPTIONS)
        return result.token_ids, result.usage.cached_tokens

    own = folder / "nightly run"
    engine.refusal(PROMPT, grpc.StatusCode.NOT_FOUND, adapter=own.name)
    put(made["small"], own)
    assert own.name in engine.info().adapters
    assert [generate(), generate()] == [(expected("small"), 0), (expected("small"), 32)]

    put(made["other"], own)
    assert expected("other") != expected("small")
    assert generate() == (expected("other"), 0)
    change_settings(own, lora_alpha=0)
    assert generate() == (engine.generate(PROMPT, **OPTIONS).token_ids, 0)

    shutil.rmtree(own)
    assert own.name not in engine.info().adapters
    engine.refusal(PROMPT, grpc.StatusCode.NOT_FOUND, adapter=own.name)


def test_a_running_request_keeps_the_version_that_it_began_with(engine, folder, made, expected):
    long = {"max_new_tokens": 200, "min_new_tokens": 200}
    put(made["small"], folder / "moving")
    stream = engine.stub.Generate(engine.request(PROMPT, adapter="moving", **long))
    responses = [next(stream)]
    put(made["other"], folder / "moving")
    assert engine.generate(PROMPT, adapter="moving", **OPTIONS).token_ids == expected("other")
    tokens = [token for response in [*responses, *stream] for output in response.outputs for token in output.token_ids]
    assert tokens == expected("small", **long)


def test_more_adapters_than_the_budget_holds_take_turns(engine, folder, made, expected):
    names = [name for name in made if name.startswith("large")]
    for name in [*names, "huge"]:
        put(made[name], folder / name)
    tokens = [expected(name) for name in names]
    for _ in range(2):
        results = engine.all([(PROMPT, OPTIONS | {"adapter": name}) for name in names * 3])
        assert [result.token_ids for result in results] == tokens * 3
        load = engine.info().load
        assert 2**19 < load.adapter_bytes <= 2**20
    assert load.adapter_loads >= 6
    assert "--adapter-megabytes is 1" in engine.refusal(PROMPT, grpc.StatusCode.FAILED_PRECONDITION, adapter="huge")
    engine.assert_no_leak()


def test_no_request_holds_its_adapter_once_it_has_ended_in_any_way(engine, folder, made):
    """Or the next one would wait for ever."""
    names = itertools.cycle([put(made[name], folder / name).name for name in ("whole0", "whole1")])
    loads, cases = engine.info().load.adapter_loads, [case for case in CASES if "use_assistant" not in case[1]]
    for prompt, options in cases:
        engine.generate(prompt, **options | {"max_new_tokens": 3, "adapter": next(names)})
    engine.refusal([10**6], adapter=next(names))
    stream = engine.stub.Generate(engine.request(PROMPT, adapter=next(names), min_new_tokens=200, max_new_tokens=200))
    next(stream)
    stream.cancel()
    engine.generate(PROMPT, adapter=next(names), **OPTIONS)
    assert engine.info().load.adapter_loads == loads + len(cases) + 3


def test_a_slow_load_holds_up_no_other_request(engine, folder, made, expected):
    """Its weights are a pipe, which gives nothing until this test writes to it."""
    own = put(made["small"], folder / "slow")
    (own / WEIGHTS).unlink()
    os.mkfifo(own / WEIGHTS)
    put(made["other"], folder / "quick")
    engine.generate(PROMPT, adapter="quick", **OPTIONS)
    waiting = threading.Thread(target=engine.all, args=([(PROMPT, {"adapter": "slow", **OPTIONS})],))
    waiting.start()
    # This returns once the engine has opened the other end.
    with (own / WEIGHTS).open("wb"):
        assert engine.generate(PROMPT, adapter="quick", **OPTIONS).token_ids == expected("other")
        assert waiting.is_alive()
        shutil.rmtree(own)
    waiting.join()


def test_a_name_is_never_a_path(engine, folder, made):
    put(made["small"], folder / "outer" / "inner")
    put(made["small"], folder / ".hidden")
    beside = os.path.relpath(made["small"], folder)
    for name in ("outer", "outer/inner", ".hidden", ".", "..", beside, str(made["small"]), "a\0b", "n" * 5000):
        engine.refusal(PROMPT, grpc.StatusCode.NOT_FOUND, adapter=name)
    assert not {"outer", ".hidden"} & set(engine.info().adapters)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_as_editors_save_them(engine, folder, made, expected, encoding):
    path = put(made["small"], folder / encoding) / "adapter_config.json"
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert engine.generate(PROMPT, adapter=encoding, **OPTIONS).token_ids == expected("small")


def test_a_faulty_adapter_is_read_again_only_once_it_has_changed(tmp_path, made):
    own, loader = put(made["small"], tmp_path / "own"), Mock(**{"prepare.side_effect": Unservable("it is faulty")})

    async def ask():
        store = AdapterFolder(tmp_path, loader, 1, 2**20)
        for alpha in (1, 100):
            change_settings(own, lora_alpha=alpha)
            for _ in range(3):
                with pytest.raises(FieldError, match="'own' cannot be served: it is faulty"):
                    await store.get("own")

    asyncio.run(ask())
    assert loader.prepare.call_count == 2


def with_tensors(change):
    return lambda own: save_file(change(load_file(own / WEIGHTS)), own / WEIGHTS)


def with_more(name, *shape):
    return with_tensors(lambda tensors: tensors | {name: torch.ones(shape)})


def setting(**values):
    return lambda own: change_settings(own, **values)


def as_pickle(own):
    (own / WEIGHTS).unlink()
    torch.save({"not a tensor": own}, own / "adapter_model.bin")


_FAULTS = {
    "its peft_type is 'IA3'": setting(peft_type="IA3"),
    "its task_type is 'SEQ_CLS'": setting(task_type="SEQ_CLS"),
    "its r is 0": setting(r=0),
    "its rank_pattern is '('": setting(rank_pattern={"(": 3}),
    "its init_lora_weights is 'pissa_niter_4'": setting(init_lora_weights="pissa_niter_4"),
    "it sets alora_invocation_tokens": setting(alora_invocation_tokens=[5]),
    "it sets layer_replication": setting(layer_replication=[[0, 2]]),
    "it sets target_parameters": setting(target_parameters=["mlp.experts.down_proj"]),
    "it sets trainable_token_indices": setting(trainable_token_indices=[3]),
    "it sets of_a_later_release": setting(of_a_later_release=True),
    "0.mlp.down_proj, which its target_modules leaves out": setting(target_modules=["q_proj", "n_proj"]),
    "1.mlp.down_proj, which its target_modules leaves out": setting(target_modules=r".*\.0\..*"),
    "0.self_attn.v_proj, which its exclude_modules leaves out": setting(exclude_modules=["v_proj"]),
    "1.mlp.down_proj, which its layers_to_transform leaves out": setting(
        target_modules=_SHORT_NAMES, layers_to_transform=0
    ),
    "its use_dora is on, but it lacks lora_magnitude_vector": setting(use_dora=True),
    "its use_dora is off, but it has lora_magnitude_vector": with_more(f"{_QUERIES}.lora_magnitude_vector", 72),
    "its lora_bias is off, but it has lora_B.bias": with_more(f"{_QUERIES}.lora_B.bias", 72),
    "settings needs [6, ": setting(r=6),
    "for a vocabulary of another size": with_more("base_model.model.lm_head.weight", 340, 72),
    "it changes score": with_more("base_model.model.score.weight", 2, 72),
    "it has a bias for model.layers.0.self_attn.q_proj": with_more(f"{_QUERIES}.base_layer.bias", 72),
    "it has a tensor model.layers.0.self_attn.q_proj.lora_E": with_more(f"{_QUERIES}.lora_E", 5),
    "it lacks lora_A or lora_B": with_tensors(
        lambda all: {key: all[key] for key in all if "0.mlp.up_proj.lora_B" not in key}
    ),
    "other than finite floats": with_tensors(lambda all: {key: value / 0 for key, value in all.items()}),
    "it has no lora_A": with_tensors(lambda _: {}),
    "damaged, or is still being written": lambda own: os.truncate(own / WEIGHTS, 9000),
    "cannot be read: No such file": lambda own: (own / WEIGHTS).unlink(),
    "its adapter_config.json is not valid JSON": lambda own: (own / "adapter_config.json").write_text("{"),
    "which could run code": as_pickle,
}


@pytest.mark.parametrize("reason", _FAULTS)
def test_what_cannot_be_served_is_refused_by_name_and_harms_no_other_request(engine, folder, made, reason):
    shutil.rmtree(folder / "faulty", ignore_errors=True)
    _FAULTS[reason](put(made["small"], folder / "faulty"))
    refused, other = engine.all([(PROMPT, {"adapter": "faulty"}), (PROMPT, OPTIONS)])
    assert refused.code == grpc.StatusCode.FAILED_PRECONDITION
    assert reason in refused.message
    assert str(folder) not in refused.message
    assert len(other.token_ids) == 6


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"adapter": ["SMALL"]}, "must be NAME=FOLDER"),
        ({"adapter": ["a=SMALL", "a=SMALL"]}, "the name 'a' is taken"),
        ({"adapter": ["a=SMALL/.."]}, "--adapter a: .* is not an adapter"),
        ({"adapter_dir": "SMALL/missing"}, "is not a folder"),
        ({"adapter_megabytes": 5}, "needs --adapter-dir"),
        ({"assistant_model": "SMALL"}, "it is an adapter"),
    ],
)
def test_faulty_flags(tiny, made, settings, reason):
    settings = json.loads(json.dumps(settings).replace("SMALL", str(made["small"])))
    with pytest.raises(StartupError, match=reason):
        load_resources(str(tiny("llama")), engine_settings(**settings))


def test_a_norm_inside_attention_is_refused_at_start(tiny, tmp_path):
    save_adapter(tiny("qwen3"), tmp_path, modules_to_save=["q_norm"])
    with pytest.raises(StartupError, match=r"it changes model\.layers\.0\.self_attn\.q_norm"):
        load_resources(str(tiny("qwen3")), engine_settings(adapter=[f"a={tmp_path}"]))
