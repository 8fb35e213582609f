"""Each scheme's tensors are read as the matrix that they stand for, and faulty ones are refused at once."""

import copy
import json
import logging
import os
import tempfile
from pathlib import Path

import pytest
import torch

from engine_service.weights.formats import open_weights
from tandem.checkpoint import find_checkpoint
from tandem.errors import StartupError
from tests.support.schemes import awq, compressed, fp8, gptq, save_checkpoint

MODULE = "model.layers.0.mlp.up_proj"
W4A16 = compressed("pack-quantized", num_bits=4, group_size=128)
W4A16_ASYMMETRIC = compressed("pack-quantized", num_bits=4, group_size=64, symmetric=False)
W4A16_ACT_ORDER = compressed("pack-quantized", num_bits=4, group_size=32, symmetric=False, act_order=True)
W8A8 = compressed("int-quantized", num_bits=8, strategy="channel")
FP8 = compressed("float-quantized", type="float", strategy="channel")
# name: (recipe, the block that it is read into, whether that has offsets)
RECIPES = {
    "gptq": (gptq(group_size=128), 128, False),
    "gptq 8 bits": (gptq(8, 64), 64, False),
    "gptq asymmetric": (gptq(sym=False), 32, True),
    "gptq asymmetric 8 bits": (gptq(8, sym=False), 32, True),
    "gptq v2": (gptq(checkpoint_format="gptq_v2"), 32, False),
    "gptq v2 asymmetric": (gptq(sym=False, checkpoint_format="gptq_v2"), 32, True),
    "gptq act-order": (gptq(desc_act=True, sym=False), 32, True),
    "gptq act-order with a short last group": (gptq(8, 256, desc_act=True), 256, False),
    "gptq by rows": (gptq(group_size=-1, sym=False), 128, True),
    "gptq with groups longer than a block": (gptq(group_size=192), 64, False),
    "gptq with groups longer than a row": (gptq(group_size=1024), 128, False),
    "gptq with groups of 16": (gptq(group_size=16, sym=False), 32, True),
    "gptq act-order with groups of 40": (gptq(group_size=40, desc_act=True), 64, False),
    "awq": (awq(128), 128, True),
    "awq by rows": (awq(-1), 128, True),
    "awq with no zero points": (awq(zero_point=False), 32, False),
    "fp8": (fp8((16, 128)), 128, False),
    "fp8 with short last blocks": (fp8((128, 256), scale_type=torch.bfloat16), 256, False),
    "fp8 with powers of two": (fp8(scale_type=torch.float8_e8m0fnu), 32, False),
    "fp8 by matrices": (fp8(None, "weight_scale"), 128, False),
    "W4A16": (W4A16, 128, False),
    "W4A16 asymmetric": (W4A16_ASYMMETRIC, 64, True),
    "W4A16 act-order": (W4A16_ACT_ORDER, 32, True),
    "W4A8": (compressed("int-quantized", num_bits=4, group_size=128), 128, False),
    "W8A16": (compressed("pack-quantized", num_bits=8, group_size=128), 128, False),
    "W8A16 asymmetric": (compressed("pack-quantized", num_bits=8, strategy="channel", symmetric=False), 128, True),
    "W8A16 by matrices": (compressed("pack-quantized", strategy="tensor", symmetric=False), 128, True),
    "W8A8": (W8A8, 128, False),
    "W8A8 asymmetric": (compressed("int-quantized", strategy="channel", symmetric=False), 128, True),
    "FP8 by rows": (FP8, 128, False),
    "FP8 by matrices": (compressed("naive-quantized", type="float"), 128, False),
    "FP8 by blocks": (compressed("float-quantized", type="float", strategy="block", block_structure=[16, 64]), 64, 0),
}


def matrix(outputs=40, inputs=384):
    weight = torch.randn(outputs, inputs, generator=torch.Generator().manual_seed(0))
    # These put zero points at both ends of their range.
    weight[1], weight[2] = weight[1].abs(), -weight[2].abs()
    return weight


@pytest.fixture
def opened(tmp_path):
    """Saves a configuration with some modules' tensors, and opens that."""

    def open_saved(config, tensors, others=None, *, key="quantization_config", beside=None):
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        named = {f"{MODULE}.{part}": tensor for part, tensor in tensors.items() if tensor is not None}
        save_checkpoint(folder, {"model_type": "llama"} | ({key: config} if config else {}), named | (others or {}))
        if beside:
            (folder / "quantize_config.json").write_text(json.dumps(beside))
        return open_weights(find_checkpoint(str(folder), weights=True))

    return open_saved


def assert_reads(source, expected, module=MODULE):
    assert torch.equal(source.read(f"{module}.weight").dequantize(), expected)


@pytest.mark.parametrize("name", RECIPES)
def test_a_module_is_read_exactly(opened, name):
    recipe, block, has_offsets = RECIPES[name]
    tensors, expected = recipe.quantize(matrix())
    source = opened(recipe.config, tensors)
    assert (list(source.places), source.is_quantized) == ([f"{MODULE}.weight"], True)
    weight = source.read(f"{MODULE}.weight")
    assert (weight.form.block, weight.form.has_offsets) == (block, has_offsets)
    assert (weight.order is None) == ("act-order" not in name and "of 16" not in name)
    assert torch.equal(weight.dequantize(), expected)
    for rows in (slice(3, 4), slice(13, 35)):
        assert torch.equal(weight[rows].dequantize(), expected[rows])


@pytest.mark.parametrize(
    "recipe", [W8A8, FP8, fp8(), compressed("pack-quantized", num_bits=4, strategy="channel", symmetric=False)]
)
def test_odd_sizes(opened, recipe):
    tensors, expected = recipe.quantize(matrix(37, 77))
    assert_reads(opened(recipe.config, tensors), expected)


def test_awq_as_compressed_tensors_converts_it(opened):
    from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter

    tensors, expected = awq(128).quantize(matrix())
    converter = AutoAWQConverter.from_autoawq_config(awq(128).config | {"version": "gemm"})
    converted = converter.process({f"{MODULE}.{part}": tensor.contiguous() for part, tensor in tensors.items()})
    assert_reads(opened(converter.update_config(None).model_dump(mode="json"), {}, converted), expected)


def test_fp8_as_transformers_widens_it(opened):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    tensors, _ = fp8((8, 128)).quantize(matrix())
    assert_reads(opened(fp8((8, 128)).config, tensors), Fp8Dequantize(None).convert(tensors)["weight"])


def test_older_files(opened):
    recipe = gptq(8, 64)
    tensors, expected = recipe.quantize(matrix())
    assert_reads(opened(None, tensors | {"g_idx": None}, beside={"bits": 8, "group_size": 64}), expected)
    assert_reads(opened({"quant_method": "gptq", "bits": 8}, tensors, beside={"bits": 4, "group_size": 64}), expected)
    assert not opened(None, {"weight": expected}, beside={"bits": 8}).is_quantized

    tensors, expected = W4A16.quantize(matrix())
    unpacked_zeros = {"weight_zero_point": torch.zeros(40, 3, dtype=torch.int8)}
    assert_reads(opened(W4A16.config, tensors | unpacked_zeros, key="compression_config"), expected)


def test_dynamic_rules(opened):
    rules = {r"-:.*\.1\.": {}, r"+:.*\.up_proj": {"bits": 8, "group_size": 64}, r".*\.0\.": {"sym": False}}
    recipes = {MODULE: gptq(8, 64), "model.layers.0.mlp.gate_proj": gptq(sym=False), "lm_head": gptq()}
    saved = {module: recipe.quantize(matrix()) for module, recipe in recipes.items()}
    tensors = {f"{module}.{part}": each for module, (parts, _) in saved.items() for part, each in parts.items()}
    source = opened(gptq().config | {"dynamic": rules}, {}, tensors | {"model.layers.1.mlp.up_proj.weight": matrix()})
    for module, (_, expected) in saved.items():
        assert_reads(source, expected, module)
    assert torch.equal(source.read("model.layers.1.mlp.up_proj.weight"), matrix())


def test_a_target_may_be_the_class_of_a_table(opened):
    table, expected = W8A8.quantize(matrix())
    tables = W8A8.config["config_groups"]["group_0"] | {"targets": ["Embedding"], "format": "int-quantized"}
    config = edited(W4A16.config, {"config_groups.tables": tables})
    others = {f"model.embed_tokens.{part}": tensor for part, tensor in table.items()}
    assert_reads(opened(config, W4A16.quantize(matrix())[0], others), expected, "model.embed_tokens")


def test_the_digest_covers_every_tensor_and_what_it_means(opened):
    def digest(config, tensors):
        source = opened(config, tensors)
        source.read(f"{MODULE}.weight")
        return source.digest()

    recipe = gptq(sym=False, desc_act=True)
    tensors, _ = recipe.quantize(matrix())
    digests = [digest(recipe.config, tensors | {part: tensor.flip(0)}) for part, tensor in tensors.items()]
    digests += [digest(recipe.config | {"checkpoint_format": "gptq_v2"}, tensors), digest(recipe.config, tensors)]
    assert len(set(digests)) == 6
    assert digest(recipe.config | {"damp_percent": 0.2}, tensors) == digests[-1]


def edited(config, changes):
    """A key may be a path, such as weights.type in the only group."""
    config = copy.deepcopy(config)
    for path, value in changes.items():
        *parents, key = (
            path.replace("weights.", "group.weights.").replace("group.", "config_groups.group_0.").split(".")
        )
        place = config
        for parent in parents:
            place = place[parent]
        place[key] = value
    return config


def test_what_is_not_applied_is_logged(opened, caplog):
    caplog.set_level(logging.INFO)
    tensors, expected = W8A8.quantize(matrix())
    opened(W8A8.config, tensors)
    assert "not applied" not in caplog.text

    rounding = {"num_bits": 8, "strategy": "tensor"}
    config = edited(W8A8.config, {"group.input_activations": rounding, "sparsity_config": {"format": "dense"}})
    source = opened(config, tensors | {"input_scale": torch.ones(1), "input_zero_point": torch.ones(1).char()})
    assert_reads(source, expected)
    assert ("activation scheme" in caplog.text, "KV-cache scheme" in caplog.text) == (True, False)

    config = {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": rounding}
    assert not opened(config, {"weight": expected}).is_quantized
    assert "KV-cache scheme" in caplog.text

    caplog.clear()
    opened(gptq().config | {"activation": "w4afp8"}, gptq().quantize(matrix())[0])
    assert "activation scheme" in caplog.text

    opened(gptq(group_size=24).config, gptq(group_size=24).quantize(matrix())[0])
    assert "Groups of 24 weights are padded to 32" in caplog.text


@pytest.mark.parametrize(
    ("recipe", "changes", "reason"),
    [
        (gptq(), {"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'; Tandem serves only gptq, awq"),
        (W8A8, {"quant_method": None}, "quant_method is missing"),
        (gptq(), {"bits": 3}, "bits is 3; Tandem serves only 4, 8"),
        (gptq(), {"bits": "4"}, "bits is '4'; it must be of type int"),
        (gptq(), {"bits": 8}, r"g_idx has the shape \[384\], and its scheme calls for \[192\]"),
        (gptq(), {"group_size": 0}, "group_size is 0; it must be positive"),
        (gptq(), {"group_size": 64}, "g_idx is out of range"),
        (gptq(group_size=4), {}, "its groups have 4 inputs"),
        (gptq(), {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (gptq(), {"checkpoint_format": None, "format": "bitblas"}, "format is 'bitblas'"),
        (gptq(), {"is_marlin_format": True}, "Marlin's layout"),
        (gptq(), {"checkpoint_format": "gptq_v2"}, "qzeros is off by one"),
        (gptq(checkpoint_format="gptq_v2"), {"checkpoint_format": "gptq"}, "qzeros is off by one"),
        (gptq(), {"pack_dtype": "int16"}, "pack_dtype is 'int16'"),
        (gptq(), {"rotation": "hadamard"}, "rotated weights"),
        (gptq(), {"adapter": {"name": "lora"}}, "adapters"),
        (gptq(), {"dynamic": {"+:.*": {"bits": 2}}}, r"dynamic.\+:.\*.bits is 2"),
        (gptq(), {"dynamic": {"-:.*up_proj": {}}}, "dynamic rules of its configuration leave it out"),
        (gptq(), {"dynamic": {"+:(": {}}}, "no regular expression"),
        (awq(), {"version": "gemv"}, "version is 'gemv'; Tandem serves only gemm"),
        (awq(), {"backend": "llm-awq"}, "only the gemm layout"),
        (awq(), {"bits": 8}, "bits is 8"),
        (awq(), {"group_size": 128}, r"scales has the shape \[12, 40\], and its scheme calls for \[3, 40\]"),
        (awq(), {"quant_method": "gptq"}, "scales has the shape"),
        (fp8(), {"fmt": "e5m2"}, "fmt is 'e5m2'"),
        (fp8(), {"weight_scale_semantics": "inverse"}, "weight_scale_semantics is 'inverse'"),
        (fp8(), {"weight_block_size": [128]}, "two positive integers"),
        (fp8(), {"weight_block_size": [128, 128]}, "weight_scale_inv has the shape"),
        (fp8(), {"quant_method": "awq"}, "weight is stored as torch.float8_e4m3fn, but has no scales"),
        (W4A16, {"format": "marlin-24"}, "format is 'marlin-24'"),
        (W4A16, {"format": "dense"}, "format is 'dense'"),
        (W4A16, {"group.format": "nvfp4-pack-quantized"}, "group_0.format is 'nvfp4-pack-quantized'"),
        (W4A16, {"weights.num_bits": 2}, "num_bits is 2"),
        (W4A16, {"weights.num_bits": 8}, "weight_packed has the shape"),
        (W4A16, {"weights.type": "float"}, "type is 'float'"),
        (W4A16, {"weights.strategy": "tensor_group"}, "strategy is 'tensor_group'"),
        (W4A16, {"weights.symmetric": False}, "lack .*weight_zero_point"),
        (W4A16, {"weights.actorder": "group"}, "lack .*weight_g_idx"),
        (W4A16, {"weights.dynamic": True}, "weights.dynamic is set"),
        (W4A16, {"transform_config": {"config_groups": {"R4": {"type": "hadamard"}}}}, "does not serve transforms"),
        (W4A16, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "format is 'sparse-24-bitmask'"),
        (W4A16, {"moe_sparsity_config": {"method": "prune"}}, "pruned experts"),
        (W4A16, {"ignore": ["re:.*mlp"]}, "is on the ignore list"),
        (W4A16, {"ignore": [3]}, "a list of names"),
        (W4A16, {"group.targets": ["re:.*q_proj"]}, "none of its config_groups"),
        (W4A16, {"config_groups": {"W4A16": ["Linear"]}}, "W4A16 is .*; it must be of type dict"),
    ],
)
def test_faulty_configurations(opened, recipe, changes, reason):
    with pytest.raises(StartupError, match=f"cannot be served: .*{reason}"):
        opened(edited(recipe.config, changes), recipe.quantize(matrix())[0])


@pytest.mark.parametrize(
    ("recipe", "part", "spoil", "reason"),
    [
        (gptq(), "scales", None, f"its weights lack {MODULE}.scales"),
        (gptq(), "qweight", None, "lack .*qweight"),
        (gptq(), "qweight", lambda words: words[:0], r"qweight has the shape \[0, 40\]"),
        (gptq(), "qweight", lambda words: words.flatten(), "qweight has the shape"),
        (gptq(), "qweight", lambda words: words.short(), "qweight is stored as torch.int16, not as torch.int32"),
        (gptq(), "qzeros", lambda words: words[1:], "qzeros has the shape"),
        (gptq(), "scales", lambda scales: scales / 0, "scales has values that are not finite"),
        (gptq(desc_act=True), "g_idx", None, "lack .*g_idx"),
        (gptq(), "g_idx", lambda groups: groups + 1, "g_idx is out of range: the groups are 0 to 11"),
        (gptq(), "g_idx", lambda groups: groups - 1, "g_idx is out of range"),
        (gptq(), "g_idx", lambda groups: groups // 2, "g_idx does not put 32 inputs in each group"),
        (awq(), "qzeros", None, "lack .*qzeros"),
        (fp8(), "weight_scale_inv", None, "has no scales"),
        (fp8(), "weight", lambda weight: weight.bfloat16(), "weight is stored as torch.bfloat16"),
        (fp8(), "weight_scale_inv", lambda scales: scales.byte(), "weight_scale_inv is stored as torch.uint8"),
        (awq(), "pre_quant_scale", lambda _: torch.ones(384), "pre_quant_scale is no part of its scheme"),
        (FP8, "weight_global_scale", lambda _: torch.ones(1), "weight_global_scale is no part of its scheme"),
        (W8A8, "weight_scale", None, "weight is stored as torch.int8, but has no scales"),
        (W4A16, "weight_scale", None, "lack .*weight_scale"),
        (W4A16, "weight_shape", lambda shape: shape * 2**40, "weight_packed has the shape"),
        (W4A16, "weight_shape", lambda shape: -shape, "weight_packed has the shape"),
        (W4A16_ASYMMETRIC, "weight_zero_point", lambda words: words.T, "weight_zero_point has the shape"),
        (W4A16_ACT_ORDER, "weight_g_idx", lambda groups: groups * 2, "weight_g_idx is out of range"),
        (FP8, "weight_zero_point", lambda _: torch.ones(40, 1).char(), "only symmetric 8-bit floats"),
    ],
)
def test_faulty_tensors_are_refused_before_any_is_loaded(opened, recipe, part, spoil, reason):
    tensors, _ = recipe.quantize(matrix())
    with pytest.raises(StartupError, match=f"cannot be served: .*{reason}"):
        opened(recipe.config, tensors | {part: spoil and spoil(tensors.get(part))})


def test_faulty_codes_are_refused_as_they_are_read(opened):
    tensors, expected = fp8().quantize(matrix())
    tensors["weight"][39, 5] = torch.nan
    with pytest.raises(StartupError, match=f"{MODULE}.weight has values that are not finite"):
        assert_reads(opened(fp8().config, tensors), expected)
    with pytest.raises(StartupError, match="weight has values that do not fit in 4 bits"):
        assert_reads(opened(edited(W8A8.config, {"weights.num_bits": 4}), W8A8.quantize(matrix())[0]), expected)


@pytest.mark.parametrize("recipe", [awq(), fp8(), FP8, W4A16])
def test_quantized_tensors_with_no_configuration(opened, recipe):
    with pytest.raises(StartupError, match=f"{MODULE}.* is part of a quantized weight, but .* no quantization_config"):
        opened(None, recipe.quantize(matrix())[0])


def test_widened_weights_that_kept_their_scales(opened):
    tensors, expected = FP8.quantize(matrix())
    assert torch.equal(opened(None, tensors | {"weight": expected}).read(f"{MODULE}.weight"), expected)


def test_a_type_that_torch_lacks(opened):
    file, _ = opened(FP8.config, FP8.quantize(matrix())[0]).places[f"{MODULE}.weight"]
    header = json.dumps({f"{MODULE}.weight": {"dtype": "F6_E2M3", "shape": [2, 4], "data_offsets": [0, 6]}}).encode()
    file.write_bytes(len(header).to_bytes(8, "little") + header + bytes(6))
    with pytest.raises(StartupError, match=r"model\.safetensors .*F6_E2M3"):
        open_weights(find_checkpoint(str(file.parent), weights=True))


def test_other_faulty_files(opened):
    tensors, expected = awq().quantize(matrix())
    with pytest.raises(StartupError, match="none of its weights are"):
        opened(awq().config, {"weight": expected})
    with pytest.raises(StartupError, match=r"act\.scales rescales an activation"):
        opened(awq().config, tensors, {"model.layers.0.mlp.act.scales": torch.ones(40)})
    file, _ = opened(awq().config, tensors).places[f"{MODULE}.weight"]
    os.truncate(file, file.stat().st_size - 9)
    with pytest.raises(StartupError, match=r"model\.safetensors is damaged"):
        open_weights(find_checkpoint(str(file.parent), weights=True))
