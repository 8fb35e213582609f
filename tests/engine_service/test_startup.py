"""What cannot be served is refused at start, in one line that gives the reason."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine_service.kernels.cpu.build import supported_instruction_sets
from engine_service.kernels.host_memory import available_host_bytes
from engine_service.runtime.cores import available_cores
from tandem.errors import StartupError
from tests.support.engines import start_engine
from tests.support.oracle import Oracle

PROMPT = [40, 41, 42]


def refusal(model, **settings):
    with pytest.raises(StartupError) as caught, start_engine(model, **settings):
        pass
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "model")


def edit_config(folder, **values):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("mamba", "recurrent layers"),
        ("bloom", "attention interface"),
        ("falcon-alibi", "ALiBi"),
        ("bert", "looks ahead"),
    ],
)
def test_a_model_that_paged_attention_does_not_cover(tiny, name, reason):
    with pytest.raises(StartupError, match=f"cannot be served: .*({reason})"), start_engine(tiny(name)):
        pass


def test_faulty_checkpoints(folder):
    shard = min(folder.glob("*.safetensors"))
    tensors = load_file(shard)
    save_file({name: tensor.clone() for name, tensor in list(tensors.items())[1:]}, shard)
    assert f"its weights lack {next(iter(tensors))}" in refusal(folder)
    shard.write_bytes(shard.read_bytes()[:-9])
    assert f"{shard} is damaged" in refusal(folder)
    shard.unlink()
    assert f"has no {shard.name}" in refusal(folder)


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"model_type": "unheard-of"}, "knows no model type 'unheard-of'"),
        ({"model_type": "vit"}, "cannot be served"),
        ({"hidden_act": "mish"}, "its activation 'mish'"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "stored quantized"),
        ({"num_key_value_heads": 3}, "do not match its config.json"),
        ({"vocab_size": 400}, "do not match its config.json"),
    ],
)
def test_faulty_configurations(folder, values, reason):
    edit_config(folder, **values)
    assert reason in refusal(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_files_read_the_same_however_they_were_saved(folder, llama, encoding):
    for name in ("config.json", "generation_config.json", "model.safetensors.index.json"):
        (folder / name).write_text("\n" + (folder / name).read_text(), encoding=encoding, newline="\r\n")
    with start_engine(folder) as engine:
        assert engine.generate(PROMPT, max_new_tokens=5).outputs == llama.generate(PROMPT, max_new_tokens=5).outputs


def test_a_faulty_generation_config(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": 9999}')
    assert "generation_config.json" in refusal(folder)


def test_a_draft_with_another_vocabulary(tiny):
    assert "its vocabulary is different" in refusal(tiny("llama"), assistant_model=str(tiny("llama-wide")))


def test_too_little_memory(tiny):
    assert refusal(tiny("llama"), cache_tokens=2**40).startswith("Too little memory: a cache of")


def test_settings_that_this_machine_cannot_honour(tiny):
    assert "needs --cache offloaded" in refusal(tiny("llama"), offload_tokens=64)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_without_a_gpu(tiny):
    assert "--device cuda needs a GPU" in refusal(tiny("llama"), device="cuda")


@pytest.mark.skipif("avx512-bf16" in supported_instruction_sets(), reason="the processor has them")
def test_half_without_bfloat16_instructions(tiny):
    assert "needs AVX-512 bfloat16 instructions" in refusal(tiny("llama"), precision="half")


def test_with_no_compiler_the_reference_runs(tiny, tmp_path):
    with start_engine(tiny("t5"), env={"CXX": "no-such-compiler", "XDG_CACHE_HOME": str(tmp_path)}) as engine:
        info = engine.info()
        assert (info.runtime["kernels"], info.runtime["compiled"], info.deterministic) == ("reference", "false", False)
        Oracle(tiny("t5")).check(
            engine.generate(PROMPT, max_new_tokens=9, num_beams=2), PROMPT, max_new_tokens=9, num_beams=2
        )


def test_longrope_ends_the_context_where_it_would_change(folder):
    factors = {"short_factor": [1.5] * 6, "long_factor": [4.0] * 6, "original_max_position_embeddings": 64}
    edit_config(folder, rope_parameters={"rope_type": "longrope", "rope_theta": 1e4, "factor": 4.0, **factors})
    with start_engine(folder) as engine:
        assert engine.info().context_length == 64
        Oracle(folder).check(engine.generate(PROMPT, min_length=64), PROMPT, min_length=64, max_length=64)


def test_container_limits_are_heeded(tmp_path):
    files = {
        "memory.max": "5000",
        "memory.current": "3000",
        "memory.stat": "anon 1\ninactive_file 500",
        "cpu.max": "50 100",
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content + "\n")
    assert (available_host_bytes(tmp_path), available_cores(tmp_path / "cpu.max")) == (2500, 1)
    (tmp_path / "memory.max").write_text("max\n")
    assert available_host_bytes(tmp_path) > 10**6
