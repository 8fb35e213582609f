"""Mixtures of experts."""

import torch

from tests.support.tiny import DECODER

_QWEN = DECODER | {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 41, "head_dim": 12}
_SOME_DENSE = {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
SHAPES = {
    "qwen3-moe": ("qwen3_moe", _QWEN | {"norm_topk_prob": True}, torch.bfloat16),
    "qwen3-moe-sparse": (
        "qwen3_moe",
        _QWEN | _SOME_DENSE | {"use_sliding_window": True, "sliding_window": 13},
        torch.float32,
    ),
    "mixtral": ("mixtral", DECODER | {"num_local_experts": 4, "sliding_window": 21}, torch.float16),
}
