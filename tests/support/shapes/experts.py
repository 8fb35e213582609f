"""Mixtures of experts."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support.schemes import save_checkpoint
from tests.support.tiny import DECODER, byte_level_tokenizer, save_shape

_QWEN = DECODER | {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 41, "head_dim": 12}
_SOME_DENSE = {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
_GPT_OSS = DECODER | {"num_local_experts": 5, "num_experts_per_tok": 2, "head_dim": 14, "sliding_window": 11}
_GPT_OSS |= {"swiglu_limit": 2.0}
_GPT_OSS["rope_parameters"] = {"rope_type": "yarn", "factor": 4.0, "truncate": False}
_GPT_OSS["rope_parameters"] |= {"original_max_position_embeddings": 64}
SHAPES = {
    "qwen3-moe": ("qwen3_moe", _QWEN | {"norm_topk_prob": True}, torch.bfloat16),
    "qwen3-moe-sparse": (
        "qwen3_moe",
        _QWEN | _SOME_DENSE | {"use_sliding_window": True, "sliding_window": 13},
        torch.float32,
    ),
    # Packing needs multiples of 8. Two ranks split a group.
    "qwen3-moe-packable": ("qwen3_moe", _QWEN | {"hidden_size": 96, "moe_intermediate_size": 88}, torch.float32),
    "mixtral": ("mixtral", DECODER | {"num_local_experts": 4, "sliding_window": 21}, torch.float16),
    "gpt-oss": ("gpt_oss", _GPT_OSS, torch.bfloat16),
    # MXFP4 needs multiples of 32. Two ranks split a block.
    "gpt-oss-packable": ("gpt_oss", _GPT_OSS | {"hidden_size": 64, "intermediate_size": 96}, torch.float32),
}


def save(name, shape, folder):
    """gpt-oss's experts have biases of two dimensions, which start at zero."""
    save_shape(name, shape, folder)
    for path in folder.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        for bias in (tensor for name, tensor in tensors.items() if name.endswith("_proj_bias")):
            bias.normal_(std=0.2)
        save_file(tensors, path, {"format": "pt"})
    return folder


def read_checkpoint(folder):
    tensors = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
    return json.loads((folder / "config.json").read_text()), tensors


def write_checkpoint(folder, config, tensors):
    save_checkpoint(folder, config, tensors)
    byte_level_tokenizer().save_pretrained(folder)
    return folder
