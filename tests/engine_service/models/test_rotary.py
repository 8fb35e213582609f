"""Tables and axes against transformers' own rotary embeddings."""

import pytest
import torch
import transformers
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VLRotaryEmbedding
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5TextRotaryEmbedding

from engine_service.kernels.reference.kernels import ReferenceKernels
from engine_service.models.rotary import rotation_axes, rotation_table
from engine_service.weights.formats import open_weights
from engine_service.weights.reader import Weights
from tandem.checkpoint import find_checkpoint
from tandem.errors import StartupError


def weights_with(tiny, model_type, **rope):
    checkpoint = find_checkpoint(str(tiny("llama")), weights=True)
    rope = {"rope_type": "default", "rope_theta": 100.0} | rope
    sizes = {"hidden_size": 80, "num_attention_heads": 2, "head_dim": 40, "max_position_embeddings": 50}
    vars(checkpoint)["text_config"] = transformers.AutoConfig.for_model(model_type, rope_parameters=rope, **sizes)
    return Weights(checkpoint, open_weights(checkpoint), ReferenceKernels())


@pytest.mark.parametrize(
    ("model_type", "theirs", "rope"),
    [
        ("qwen2_5_vl_text", Qwen2_5_VLRotaryEmbedding, {"mrope_section": [5, 7, 8]}),
        ("qwen3_5_text", Qwen3_5TextRotaryEmbedding, {"mrope_section": [5, 3, 2], "partial_rotary_factor": 0.5}),
    ],
)
def test_each_angle_is_that_of_its_axis(tiny, model_type, theirs, rope):
    weights, is_newer = weights_with(tiny, model_type, **rope), model_type == "qwen3_5_text"
    table = rotation_table(weights, partial=is_newer)
    axes = rotation_axes(weights, table, [], interleaved=is_newer)
    positions = torch.tensor([3, 17, 41])
    cos, sin = theirs(weights.checkpoint.text_config)(table, positions[:, None, None])
    expected = torch.cat([cos[0, 0, : len(axes)], sin[0, 0, : len(axes)]])
    assert torch.equal(table[positions[axes.repeat(2)], range(table.shape[1])], expected)


def test_a_family_that_rotates_whole_heads_refuses_a_part(tiny):
    weights = weights_with(tiny, "llama", rope_type="linear", factor=2.0, partial_rotary_factor=0.5)
    with pytest.raises(StartupError, match="only part of each head"):
        rotation_table(weights)
    assert rotation_table(weights, partial=True).shape == (50, 20)
