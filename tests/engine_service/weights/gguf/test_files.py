"""What a file's tensors are read as, and which files are refused for their tensors."""

import logging

import gguf
import numpy as np
import pytest
import torch

from engine_service.kernels.quantized import Quantized, widen
from engine_service.weights.formats import open_weights
from engine_service.weights.gguf.blocks import BLOCK_TYPES
from tandem.checkpoint import find_checkpoint
from tandem.errors import StartupError
from tests.support.quantized_cases import FORMS
from tests.support.tiny_gguf import HEAD, MIXED, WIDTH, contents

LISTED = [name for name in FORMS if name in gguf.GGMLQuantizationType.__members__]
QUERIES = "model.layers.0.self_attn.q_proj.weight"


def source_of(made, file, **options):
    return open_weights(find_checkpoint(str(made.write(file, **options)), weights=True))


def reference(made, name):
    kind, rows = made.tensors[name]
    return torch.from_numpy(gguf.quants.dequantize(rows, gguf.GGMLQuantizationType[kind]))


@pytest.mark.parametrize(("rows", "blocks"), [(1, 1), (3, 5), (64, 32)])
@pytest.mark.parametrize("name", LISTED)
def test_random_bytes_unpack_to_the_weights_of_the_gguf_package(name, rows, blocks):
    kind = gguf.GGMLQuantizationType[name]
    stored = np.random.default_rng(rows).integers(0, 256, (rows, blocks * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.quants.dequantize(stored, kind)
    form, unpacked = BLOCK_TYPES[kind].form, BLOCK_TYPES[kind].unpack(stored)
    assert form == FORMS[name]
    assert unpacked.codes.int().max() < 2**form.bits
    np.testing.assert_array_equal(widen(unpacked, form).numpy(), expected)


def test_any_rows_of_a_rotated_projection_come_in_the_order_of_transformers(tmp_path):
    made = contents(layers=1)
    expected = reference(made, "blk.0.attn_q.weight").view(-1, HEAD // 2, 2, WIDTH).transpose(1, 2).flatten(0, 2)
    matrix = source_of(made, tmp_path / "model.gguf").read(QUERIES)
    assert isinstance(matrix, Quantized)
    for rows in (slice(None), slice(5, 6), slice(31, 130), slice(64, 128)):
        assert torch.equal(matrix[rows].dequantize(), expected[rows])


@pytest.mark.parametrize("name", ["IQ2_XXS", "IQ3_S", "TQ2_0"])
def test_another_type_is_widened_with_one_line_in_the_log(tmp_path, caplog, name):
    made = contents(types={"v": [name]})
    with caplog.at_level(logging.INFO):
        source = source_of(made, tmp_path / "model.gguf")
        widened = source.read("model.layers.1.self_attn.v_proj.weight")
    assert (source.is_quantized, source.widened_weights) == (True, 2 * widened.numel())
    assert torch.equal(widened, reference(made, "blk.1.attn_v.weight"))
    assert sum(f"The {name} tensors of model.gguf are widened" in line for line in caplog.messages) == 1


@pytest.mark.parametrize(("name", "dtype"), [("F32", torch.float32), ("F16", torch.float16), ("BF16", torch.bfloat16)])
def test_floats_keep_their_type(tmp_path, name, dtype):
    made = contents(layers=1, types={word: [name] for word in MIXED})
    checkpoint = find_checkpoint(str(made.write(tmp_path / "model.gguf")), weights=True)
    source = open_weights(checkpoint)
    table = source.read("model.embed_tokens.weight")
    assert (source.is_quantized, table.dtype, checkpoint.config.dtype) == (False, dtype, dtype)
    assert torch.equal(table.float(), reference(made, "token_embd.weight"))
    assert "lm_head.weight" not in source.places


def test_the_digest_follows_the_weights_and_not_how_they_are_split(tmp_path):
    def digest(name, **options):
        source = source_of(made, tmp_path / name, **options)
        for each in source.places:
            source.read(each)
        return source.digest()

    made = contents(layers=1)
    whole = digest("whole.gguf")
    assert digest("split.gguf", split_max_tensors=3, small_first_shard=True) == whole
    made.tensors["token_embd.weight"][1][-1, 7] ^= 1
    assert digest("changed.gguf") != whole


@pytest.mark.parametrize(("kind", "scale_at"), [("Q8_0", 0), ("Q4_K", 0), ("Q4_K", 2)])
def test_a_scale_that_is_not_finite(tmp_path, kind, scale_at):
    made = contents(layers=1)
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    rows = np.zeros((len(made.tensors["blk.0.attn_q.weight"][1]), WIDTH // weights * size), np.uint8)
    rows[5, scale_at : scale_at + 2] = np.array([np.nan], np.float16).view(np.uint8)
    made.tensors["blk.0.attn_q.weight"] = kind, rows
    with pytest.raises(StartupError, match=r"is damaged: .*q_proj.weight has scales that are not finite"):
        source_of(made, tmp_path / "model.gguf").read(QUERIES).dequantize()


def test_a_file_that_shrinks_after_it_is_opened(tmp_path):
    file = tmp_path / "model.gguf"
    matrix = source_of(contents(layers=1), file).read(QUERIES)
    file.write_bytes(b"")
    with pytest.raises(StartupError, match="truncated while it was being read"):
        matrix.dequantize()


@pytest.mark.parametrize(
    ("name", "tensor", "reason"),
    [
        ("blk.0.ffn_up.weight", None, "lacks the tensor blk.0.ffn_up.weight"),
        ("blk.0.attn_k.weight", ("F32", (64, 256)), r"attn_k.weight has the shape \[64, 256\], .* \[128, 256\]"),
        ("blk.0.attn_q_norm.weight", ("F32", (64,)), "has the tensor blk.0.attn_q_norm.weight, for which llama has no"),
        ("rope_factors_long.weight", ("F32", (32,)), "has the tensor rope_factors_long.weight"),
        ("output_norm.weight", ("I32", (256,)), "output_norm.weight has the type I32, which .* cannot dequantize"),
    ],
)
def test_faulty_tensors_are_refused_before_any_is_read(tmp_path, name, tensor, reason):
    made = contents(layers=1)
    made.tensors.pop(name, None)
    if tensor:
        made.tensors[name] = tensor[0], np.zeros(tensor[1], np.float32)
    with pytest.raises(StartupError, match=reason):
        source_of(made, tmp_path / "model.gguf")
