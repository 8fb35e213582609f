import numpy as np
import pytest
import torch

from engine_service.kernels.quantized import Quantized, dense
from engine_service.weights.formats import open_weights
from tandem.checkpoint import find_checkpoint
from tandem.errors import StartupError
from tests.engine_service.weights.gguf.test_families import assert_same_logprobs, cases_for, check_int8
from tests.support.engines import start_engine
from tests.support.family_checks import check_all
from tests.support.tiny_gguf import GgufOracle
from tests.support.tiny_gguf_hybrids import lfm2, qwen3_5


def qwen3_5_moe():
    return qwen3_5(has_experts=True)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def opened(made, file):
    return open_weights(find_checkpoint(str(made.write(file)), weights=True))


def join(made, name, parts):
    kinds, rows = zip(*(made.tensors.pop(f"blk.0.{part}.weight") for part in parts), strict=True)
    made.tensors[f"blk.0.{name}.weight"] = kinds[0], np.concatenate(rows)
    return made


@pytest.mark.parametrize(
    ("make", "ranks"), [(qwen3_5_moe, 1), slow(lfm2, 1), slow(qwen3_5, 1), slow(qwen3_5_moe, 2), slow(lfm2, 2)]
)
def test_the_tokens_of_transformers_on_the_same_file(tmp_path, make, ranks):
    file = make().write(tmp_path / "model.gguf")
    oracle = GgufOracle(file)
    cases = cases_for(oracle)
    with start_engine(file, precision="exact", step_tokens=40, tensor_parallel=ranks) as engine:
        check_all(engine, oracle, cases)
        assert_same_logprobs(engine, oracle, cases[-1][0])


@pytest.mark.slow
def test_the_default_is_close_to_exact_and_has_the_same_bits_in_any_batch(tmp_path):
    file = qwen3_5_moe().write(tmp_path / "model.gguf")
    check_int8(file, GgufOracle(file))


def test_experts_and_reordered_heads_stay_quantized(tmp_path):
    source = opened(qwen3_5_moe(), tmp_path / "model.gguf")
    for name in ("mlp.experts.down_proj", "linear_attn.in_proj_qkv.weight", "linear_attn.out_proj.weight"):
        assert isinstance(source.read(f"model.layers.0.{name}"), Quantized)


def test_joined_projections_are_read_as_their_parts(tmp_path):
    apart = opened(qwen3_5(), tmp_path / "apart.gguf")
    made = join(
        join(qwen3_5(), "attn_qkv_gate", ["attn_qkv", "attn_gate"]), "ssm_beta_alpha", ["ssm_beta", "ssm_alpha"]
    )
    joined = opened(made, tmp_path / "joined.gguf")
    assert joined.places.keys() == apart.places.keys()
    assert all(torch.equal(dense(joined.read(name)), dense(apart.read(name))) for name in apart.places)

    kind, rows = made.tensors["blk.0.ssm_beta_alpha.weight"]
    made.tensors["blk.0.ssm_beta_alpha.weight"] = kind, rows[1:]
    with pytest.raises(StartupError, match=r"ssm_beta_alpha.weight has the shape \[15, 256\]"):
        opened(made, tmp_path / "short.gguf")


def test_the_layers_may_be_listed_and_those_that_predict_may_be_left_out(tmp_path):
    made = qwen3_5().set({"full_attention_interval": 4, "attention.recurrent_layers": [True, False, True, False]})
    made.tensors = {name: each for name, each in made.tensors.items() if not name.startswith("blk.3.")}
    assert opened(made, tmp_path / "one.gguf").places.keys() == opened(qwen3_5(), tmp_path / "other.gguf").places.keys()


def test_a_state_that_would_grow_is_refused(tmp_path):
    made = qwen3_5()
    made.tensors["blk.0.ssm_a"][1][3] = 0.5
    with pytest.raises(StartupError, match=r"damaged: the rates of decay .*A_log"):
        opened(made, tmp_path / "model.gguf").read("model.layers.0.linear_attn.A_log")


@pytest.mark.parametrize(
    ("make", "key", "value", "reason"),
    [
        (qwen3_5, "ssm.time_step_rank", 7, "time_step_rank is 7, for 2 key heads and 256 values"),
        (qwen3_5, "ssm.state_size", 2**31, r"attn_qkv.weight has the shape \[352, 256\]"),
        (qwen3_5, "rope.dimension_count", 65, "dimension_count is 65, which heads of 64 cannot rotate"),
        (qwen3_5, "rope.dimension_sections", [2, 2, 2, 2], "must have three axes"),
        (qwen3_5, "nextn_predict_layers", 4, "nextn_predict_layers is 4, of 4 layers"),
        (qwen3_5, "full_attention_interval", 3, r"blk.2.attn_qkv.weight has the shape \[352, 256\]"),
        (qwen3_5, "attention.recurrent_layers", [True], "recurrent_layers has 1 values, for 4 layers"),
        (lfm2, "attention.head_count_kv", [1, 2, 0], r"one positive value for its attention layers, and has \[1, 2\]"),
        (lfm2, "attention.sliding_window", 8, "sets lfm2.attention.sliding_window to 8, which is not served"),
    ],
)
def test_a_setting_that_cannot_be_served(tmp_path, make, key, value, reason):
    with pytest.raises(StartupError, match=reason):
        opened(make().set({key: value}), tmp_path / "model.gguf")
