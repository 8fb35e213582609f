import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tandem.errors import StartupError
from tandem.tensors import encode_tensor
from tandem.v1.inputs_pb2 import ProcessorInputs
from tests.support.engines import start_engine
from tests.support.family_checks import check_all, check_bits, check_every_mode, check_tokens, draw_cases
from tests.support.oracle import Oracle
from tests.support.schemes import fp8, save_checkpoint
from tests.support.shapes.experts import read_checkpoint, write_checkpoint
from tests.support.tiny import DECODER, byte_level_tokenizer

NAMES = ["gemma4", "gemma4-mixture", "deepseek-v3", "deepseek-v3-light"]


def slow_but(*quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in NAMES]


@pytest.mark.parametrize("name", NAMES)
def test_tokens(tiny, name):
    check_tokens(tiny(name), name)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_every_mode(tiny, name):
    check_every_mode(tiny(name), name)


@pytest.mark.parametrize("name", slow_but("gemma4", "deepseek-v3"))
def test_bits(tiny, name):
    check_bits(tiny(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4-mixture", "deepseek-v3"])
def test_bits_in_int8(tiny, name):
    check_bits(tiny(name), precision="int8")


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_two_ranks(tiny, name):
    check_tokens(tiny(name), name, tensor_parallel=2)


@pytest.mark.parametrize(
    ("name", "floats_a_token"),
    # Two latents of 27 + 6, padded to 48. Keys and values of two heads, in the three layers that store any.
    [("deepseek-v3", 2 * 48), ("gemma4", 2 * 2 * (16 + 32 + 16))],
)
def test_latent_and_shared_keys_are_cached_once(tiny, name, floats_a_token):
    with start_engine(tiny(name), cache_tokens=160) as engine:
        assert engine.info().load.cache_bytes == 160 * floats_a_token * 4


@pytest.mark.parametrize("factor", [1 / 32, 32])
def test_a_quantized_cache_keeps_a_latent_of_another_size_than_its_rotated_key(tiny, tmp_path, factor):
    """What the norm loses the projection makes up for, so the model stays the same."""
    config, tensors = read_checkpoint(tiny("deepseek-v3"))
    for name in tensors:
        tensors[name] = tensors[name] * (factor if "kv_a_layernorm" in name else 1 / factor if "kv_b" in name else 1)
    model, prompt = write_checkpoint(tmp_path, config, tensors), list(range(40, 110))
    expected = Oracle(model).logits(prompt[:-1]).log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
    with start_engine(model, cache="quantized") as engine:
        scored = engine.generate(prompt, max_new_tokens=0, prompt_logprobs=0).prompt_logprobs
    assert (torch.tensor([entry.logprob for entry in scored]) - expected).abs().mean() < 0.05


def test_embeddings_are_refused_where_the_layers_need_tokens(tiny):
    embeds = encode_tensor(torch.ones(3, DECODER["hidden_size"]).numpy())
    inputs = ProcessorInputs(decoder_only={"prompt_embeds": embeds})
    with start_engine(tiny("gemma4")) as engine:
        assert engine.refusal(inputs).startswith("inputs.decoder_only.prompt_embeds: is set, but this model has")


def test_deepseek_as_it_is_published(tiny, tmp_path):
    """In FP8, with each expert apart, the older keys in config.json, and a layer that predicts a further token."""
    source, recipe = tiny("deepseek-v3"), fp8()
    config = json.loads((source / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": {"type": rope.pop("rope_type"), **rope}}
    config |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "num_nextn_predict_layers": 1}
    stored, widened = {}, {}
    for name, tensor in (item for file in source.glob("*.safetensors") for item in load_file(file).items()):
        if re.search(r"_proj\w*\.weight", name):
            parts, widened[name] = recipe.quantize(tensor.float())
            stored |= {name.removesuffix("weight") + part: each for part, each in parts.items()}
        else:
            stored[name], widened[name] = tensor, tensor.float()
    assert stored["model.layers.1.mlp.experts.11.up_proj.weight"].dtype == torch.float8_e4m3fn
    stored |= {
        name.replace("layers.1", "layers.2"): each.clone() for name, each in stored.items() if "layers.1" in name
    }
    stored["model.layers.2.enorm.weight"] = torch.ones(config["hidden_size"])
    save_checkpoint(tmp_path / "stored", config | {"quantization_config": recipe.config}, stored)
    save_checkpoint(tmp_path / "widened", config | {"dtype": "float32"}, widened)
    for folder in ("stored", "widened"):
        byte_level_tokenizer().save_pretrained(tmp_path / folder)

    oracle = Oracle(tmp_path / "widened")
    with start_engine(tmp_path / "stored", precision="exact") as engine:
        check_all(engine, oracle, draw_cases(oracle, 0, 8, ["greedy", "sample", "beam"]))


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("gemma4", {"use_bidirectional_attention": "all"}, "looks ahead"),
        ("gemma4", {"num_kv_shared_layers": 6}, "no earlier one whose keys"),
        ("gemma4", {"sliding_window": 0}, "sliding_window is 0"),
        ("gemma4", {"rope_parameters": {"full_attention": None}}, "rope_parameters lack full_attention, sliding"),
        ("deepseek-v3", {"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ("deepseek-v3", {"v_head_dim": 12}, "kv_b_proj does not match"),
    ],
)
def test_what_is_not_served_is_refused(tiny, tmp_path, name, values, reason):
    path = shutil.copytree(tiny(name), tmp_path / name) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))
    with pytest.raises(StartupError, match=reason), start_engine(path.parent):
        pass
