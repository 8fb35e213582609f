"""transformers' reader loses gpt-oss's experts, and most of Gemma 4's settings.

So these files are made from a checkpoint, as llama.cpp's converter makes them, and the checkpoint is the oracle.
"""

import gguf
import numpy as np
import pytest
import torch
import transformers

from tandem.checkpoint import find_checkpoint
from tandem.errors import StartupError
from tests.engine_service.weights.gguf.test_families import FULL, SLIDES, assert_same_logprobs, cases_for, scaling
from tests.support import tiny
from tests.support.engines import start_engine
from tests.support.family_checks import check_all
from tests.support.oracle import Oracle
from tests.support.tiny_gguf import HEAD, NEURONS, WIDTH, contents

SHAPE = tiny.DECODER | {"hidden_size": WIDTH, "intermediate_size": NEURONS, "num_attention_heads": 4}
SHAPE |= {"head_dim": HEAD, "sliding_window": 11, "rms_norm_eps": 1e-5, "initializer_range": 0.1}
NAMES = {
    "embed_tokens_per_layer": "per_layer_token_embd",
    "embed_tokens": "token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "model.": "",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    "self_attn.sinks": "attn_sinks.weight",
    "self_attn.": "attn_",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "post_per_layer_input_norm": "post_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "layer_scalar": "layer_output_scale.weight",
    "mlp.router": "ffn_gate_inp",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "mlp.experts": "experts",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    **{f"experts.{part}_proj_bias": f"ffn_{part}_exps.bias" for part in ("gate_up", "down")},
    **{f"experts.{part}_proj": f"ffn_{part}_exps.weight" for part in ("gate_up", "down")},
}


def random_model(model_type, **values):
    """Gives it, and its tensors by the file's names."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **SHAPE | values)
    )
    tensors = {}
    for name, tensor in tiny.randomize(model).state_dict().items():
        if name.endswith(("layer_scalar", "proj_bias")):
            tensor += 0.2 * torch.randn_like(tensor)
        for ours, theirs in NAMES.items():
            name = name.replace(ours, theirs)
        tensors[name] = tensor
    return model, tensors


def store(made, tensors, experts):
    """Rounds the model's weights too, of which `tensors` are views."""
    made.tensors.clear()
    for name, tensor in tensors.items():
        is_matrix = tensor.ndim > 1 and name.endswith("weight") and "gate_inp" not in name
        kind = gguf.GGMLQuantizationType[experts if tensor.ndim == 3 else "Q8_0" if is_matrix else "F32"]
        made.tensors[name] = kind.name, gguf.quantize(tensor.contiguous().numpy(), kind)
        tensor.copy_(torch.tensor(gguf.dequantize(made.tensors[name][1], kind)))
    return made.set({"attention.sliding_window": 11})


def gpt_oss():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "truncate": False}
    model, tensors = random_model(
        "gpt_oss", num_local_experts=5, num_experts_per_tok=2, rope_parameters=yarn | {"rope_theta": 5e4}
    )
    for name in [name for name in tensors if "_exps" in name]:
        tensors[name] = tensors[name].mT if name.endswith("weight") else tensors[name]
        if "gate_up" in name:
            both = tensors.pop(name)
            tensors |= {name.replace("gate_up", part): both[:, at::2] for at, part in enumerate(("gate", "up"))}
    made = contents("gpt-oss").set({"expert_count": 5, "expert_used_count": 2, "expert_feed_forward_length": NEURONS})
    return model, store(made.set(scaling("yarn", 4.0, original_context_length=64)), tensors, "MXFP4")


def gemma4(kinds, settings, **values):
    values |= {"num_hidden_layers": len(kinds), "layer_types": kinds, "global_head_dim": 2 * HEAD}
    model, tensors = random_model("gemma4_text", **values, final_logit_softcapping=7.0)
    del tensors["output.weight"]
    made = store(contents("gemma4", layers=len(kinds)), tensors, "Q5_0")
    made.tensors["rope_freqs.weight"] = "F32", np.where(np.arange(HEAD) < HEAD // 4, 1, 1e30).astype(np.float32)
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        made.set({key: 2 * HEAD, f"{key}_swa": HEAD})
    made.set({"rope.freq_base": 1e6, "rope.freq_base_swa": 1e4, "final_logit_softcapping": 7.0})
    return model, made.set(settings | {"attention.sliding_window_pattern": [kind == SLIDES for kind in kinds]})


def gemma4_small():
    settings = {"attention.shared_kv_layers": 2, "embedding_length_per_layer_input": 32}
    settings["feed_forward_length"] = [NEURONS, NEURONS, 2 * NEURONS, 2 * NEURONS]
    inputs = {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": tiny.VOCAB_SIZE}
    return gemma4([SLIDES, FULL] * 2, settings, num_kv_shared_layers=2, use_double_wide_mlp=True, **inputs)


def gemma4_mixture():
    settings = {"expert_count": 5, "expert_used_count": 2, "expert_feed_forward_length": 64}
    settings |= {"attention.head_count_kv": [4, 2], "embedding_length_per_layer_input": 0}
    values = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 64}
    values |= {"attention_k_eq_v": True, "num_key_value_heads": 4, "num_global_key_value_heads": 2}
    return gemma4([SLIDES, FULL], settings, hidden_size_per_layer_input=0, **values)


@pytest.mark.parametrize(
    ("make", "ranks"),
    [
        (gpt_oss, 1),
        (gemma4_small, 1),
        *(pytest.param(make, 2, marks=pytest.mark.slow) for make in (gpt_oss, gemma4_small, gemma4_mixture)),
    ],
)
def test_the_tokens_of_the_checkpoint(tmp_path, make, ranks):
    model, made = make()
    model.save_pretrained(tmp_path / "original")
    tiny.byte_level_tokenizer().save_pretrained(tmp_path / "original")
    oracle = Oracle(tmp_path / "original")
    cases = cases_for(oracle)
    with start_engine(made.write(tmp_path / "model.gguf"), precision="exact", tensor_parallel=ranks) as engine:
        check_all(engine, oracle, cases)
        assert_same_logprobs(engine, oracle, cases[-1][0])


@pytest.mark.parametrize(
    ("key", "value", "reason"),
    [
        ("attention.sliding_window_pattern", [True, False], "has 2 values, for 4 layers"),
        ("attention.sliding_window_pattern", [False, True] * 2, "lets the last layer slide"),
        ("attention.head_count_kv", [2, 2, 4, 2], r"one positive value for its sliding_attention layers, .*\[2, 4\]"),
        ("attention.shared_kv_layers", 4, "is 4, of 4 layers"),
        ("feed_forward_length", [96, 96, 96, 192], "must be 96 or 192 in all layers that share keys"),
        ("rope.dimension_count_swa", 32, "whole heads are rotated"),
    ],
)
def test_a_setting_of_gemma4_that_cannot_be_served(tmp_path, key, value, reason):
    file = gemma4_small()[1].set({key: value}).write(tmp_path / "model.gguf")
    with pytest.raises(StartupError, match=f"gemma4.{key} .*{reason}"):
        _ = find_checkpoint(str(file), weights=True).config
