import pytest
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from engine_service.kernels.cpu.build import supported_instruction_sets
from engine_service.kernels.cpu.kernels import CpuKernels
from engine_service.kernels.reference.kernels import ReferenceKernels
from engine_service.models.loading import load_model
from engine_service.weights.formats import open_weights
from engine_service.weights.reader import Weights
from tandem.checkpoint import find_checkpoint
from tandem.errors import StartupError
from tests.support.engines import start_engine
from tests.support.family_checks import check_all, check_bits, check_every_mode, check_tokens, draw_cases
from tests.support.oracle import Oracle
from tests.support.schemes import awq, compressed, fp8, gptq
from tests.support.shapes.experts import read_checkpoint, write_checkpoint
from tests.support.tiny import byte_level_tokenizer

PROMPT = list(range(40, 80))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def load(folder, kernels=None):
    checkpoint = find_checkpoint(str(folder), weights=True)
    return load_model(Weights(checkpoint, open_weights(checkpoint), kernels or ReferenceKernels()))


def logprobs(engine):
    return [entry.logprob for entry in engine.generate(PROMPT, max_new_tokens=0, prompt_logprobs=0).prompt_logprobs]


def check_against(stored, widened, **settings):
    oracle = Oracle(widened)
    with start_engine(stored, precision="exact", **settings) as engine:
        check_all(engine, oracle, draw_cases(oracle, 0, 4, ["greedy", "sample", "beam"]))
        expected = oracle.logits(PROMPT[:-1]).log_softmax(-1)[range(len(PROMPT) - 1), PROMPT[1:]]
        assert logprobs(engine) == pytest.approx(expected.tolist(), abs=5e-4)


def quantized(tiny, recipe, folder):
    """Gives a checkpoint whose experts are quantized, and the float32 one that it stands for."""
    config, widened = read_checkpoint(tiny("qwen3-moe-packable"))
    stored = dict(widened)
    for name in [name for name in widened if ".experts." in name]:
        parts, widened[name] = recipe.quantize(stored.pop(name))
        stored |= {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
    scheme = {"quantization_config": recipe.config}
    return write_checkpoint(folder / "stored", config | scheme, stored), write_checkpoint(
        folder / "wide", config, widened
    )


def in_mxfp4(tiny):
    """Gives a configuration, its tensors as gpt-oss's are published, and the floats that transformers makes of them."""
    config, widened = read_checkpoint(tiny("gpt-oss-packable"))
    stored, generator = dict(widened), torch.Generator().manual_seed(0)
    for name in [name for name in widened if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=generator).byte()
        scales = torch.randint(120, 125, blocks.shape[:3], generator=generator).byte()
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        widened[name] = convert_moe_packed_tensors(blocks, scales).float()
    return config, stored, widened


MXFP4 = {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}}


@pytest.mark.parametrize("name", ["qwen3-moe", "qwen3-moe-sparse", "mixtral", "gpt-oss"])
def test_tokens(tiny, name):
    check_tokens(tiny(name), name)


@pytest.mark.parametrize("name", ["gpt-oss", slow("qwen3-moe"), slow("mixtral")])
def test_every_mode(tiny, name):
    check_every_mode(tiny(name), name)


@pytest.mark.parametrize(("name", "cache_tokens"), [("qwen3-moe", 400), slow("gpt-oss", 280), slow("mixtral", 224)])
def test_bits(tiny, name, cache_tokens):
    check_bits(tiny(name), cache_tokens=cache_tokens)


@pytest.mark.parametrize("name", ["mixtral", slow("qwen3-moe")])
def test_fused_experts_give_the_bits_of_separate_ones(tiny, tmp_path, name):
    transformers.AutoModelForCausalLM.from_pretrained(tiny(name)).save_pretrained(tmp_path, save_original_format=False)
    byte_level_tokenizer().save_pretrained(tmp_path)
    fused = "model.layers.0.mlp.experts.gate_up_proj"
    assert fused in read_checkpoint(tmp_path)[1].keys() - read_checkpoint(tiny(name))[1].keys()
    with start_engine(tmp_path) as one, start_engine(tiny(name)) as other:
        assert logprobs(one) == logprobs(other)


@pytest.mark.parametrize(
    ("recipe", "ranks"),
    [
        (gptq(desc_act=True, sym=False), 1),
        slow(gptq(desc_act=True, sym=False), 2),
        slow(awq(), 1),
        slow(fp8(), 2),
        slow(compressed("pack-quantized", num_bits=4, strategy="channel"), 1),
    ],
)
def test_quantized_experts(tiny, tmp_path, recipe, ranks):
    check_against(*quantized(tiny, recipe, tmp_path), tensor_parallel=ranks)


@pytest.mark.parametrize("ranks", [1, slow(2)])
def test_mxfp4(tiny, tmp_path, ranks):
    config, stored, widened = in_mxfp4(tiny)
    stored = write_checkpoint(tmp_path / "stored", config | MXFP4, stored)
    check_against(stored, write_checkpoint(tmp_path / "wide", config, widened), tensor_parallel=ranks)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3-moe-sparse", "mixtral", "gpt-oss"])
def test_two_ranks(tiny, name):
    check_against(tiny(name), tiny(name), tensor_parallel=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3-moe", "gpt-oss", "mxfp4", "gptq"])
def test_int8_is_close_to_exact_and_has_the_same_bits_in_any_batch(tiny, tmp_path, name):
    if name == "mxfp4":
        config, stored, _ = in_mxfp4(tiny)
        folder = write_checkpoint(tmp_path, config | MXFP4, stored)
    else:
        folder = quantized(tiny, gptq(desc_act=True), tmp_path)[0] if name == "gptq" else tiny(name)
    cases = [(PROMPT[:length], {"max_new_tokens": 5, "logprobs": 1, "use_cache": False}) for length in (1, 9, 40)]
    with (
        start_engine(folder, precision="int8", step_tokens=29) as lossy,
        start_engine(folder, precision="exact") as exact,
    ):
        alone = [lossy.generate(prompt, **options).outputs for prompt, options in cases]
        assert [result.outputs for result in lossy.all(cases * 3)] == alone * 3
        # Rounding sends the odd token to another expert.
        assert 0 < (torch.tensor(logprobs(lossy)) - torch.tensor(logprobs(exact))).abs().median() < 0.1


def test_fused_experts_in_fp8_are_refused_by_name(tiny, tmp_path):
    config, tensors = read_checkpoint(tiny("gpt-oss-packable"))
    name = "model.layers.0.mlp.experts.down_proj"
    tensors |= {name: tensors[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.ones(5, 1, 1)}
    with pytest.raises(StartupError, match=f"{name} is stored as torch.float8_e4m3fn"):
        load(write_checkpoint(tmp_path, config | {"quantization_config": fp8().config}, tensors))


@pytest.mark.slow
def test_a_layer_that_predicts_further_tokens_is_not_run(tiny, tmp_path):
    original = tiny("qwen3.5-moe-text")
    config, tensors = read_checkpoint(original)
    layer = "model.layers.1."
    tensors |= {name.replace(layer, "mtp.layers.0."): -each for name, each in tensors.items() if layer in name}
    check_against(write_checkpoint(tmp_path, config | {"mtp_num_hidden_layers": 1}, tensors), original)


def test_mxfp4_stays_at_about_its_size(tiny, tmp_path):
    config, stored, _ = in_mxfp4(tiny)
    model = load(write_checkpoint(tmp_path, config | MXFP4, stored), CpuKernels(supported_instruction_sets()[0], 1))
    experts = [pair for block in model.decoder.blocks for pair in block.mlp.experts.weights.projections]
    in_file = sum(tensor.nbytes for name, tensor in stored.items() if name.endswith(("_blocks", "_scales")))
    assert sum(each.weight.nbytes for pair in experts for each in pair) == in_file * 4.5 / 4.25


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("qwen3-moe", {"num_experts_per_tok": 8}, "cannot choose 8 of 7 experts"),
        ("qwen3-moe", {"num_local_experts": 6}, "mlp.gate is not for the 6 experts"),
        ("qwen3-moe", {"moe_intermediate_size": 40}, "the shapes of model.layers.0.mlp.experts do not match"),
        ("gpt-oss", {"intermediate_size": 40}, "the shapes of model.layers.0.mlp.experts do not match"),
        ("gpt-oss", {"swiglu_alpha": 0.0}, "swiglu_alpha"),
    ],
)
def test_a_configuration_that_does_not_fit_is_refused(tiny, tmp_path, name, change, reason):
    config, tensors = read_checkpoint(tiny(name))
    with pytest.raises(StartupError, match=reason):
        load(write_checkpoint(tmp_path, config | change, tensors))


def test_faulty_mxfp4_is_refused(tiny, tmp_path):
    config, stored, _ = in_mxfp4(tiny)
    name = "model.layers.1.mlp.experts.down_proj_scales"
    for number, (settings, tensors, reason) in enumerate(
        [
            ({}, stored, "has no quantization_config"),
            (MXFP4, stored | {name: stored[name] | 255}, f"{name} has values that are not finite"),
            (MXFP4, stored | {name: stored[name][1:]}, f"{name} has the shape"),
            (MXFP4, {key: value for key, value in stored.items() if key != name}, f"lack {name}"),
        ]
    ):
        with pytest.raises(StartupError, match=reason):
            load(write_checkpoint(tmp_path / str(number), config | settings, tensors))
