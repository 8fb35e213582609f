"""Tiny models with recurrent layers."""

import torch

from tests.support.tiny import DECODER, save_shape

_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 23}
_DELTA = DECODER | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 11,
    "linear_value_head_dim": 19,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
}
_SHARED = _EXPERTS | {"num_experts": 5, "shared_expert_intermediate_size": 31}
QWEN3_5 = _DELTA | {"rope_parameters": _DELTA["rope_parameters"] | {"mrope_section": [2, 2, 2]}}
_GRANITE = DECODER | {
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "mamba_n_heads": 8,
    "mamba_d_head": 18,
    "mamba_d_state": 9,
    "mamba_chunk_size": 16,
    "shared_intermediate_size": 37,
    "intermediate_size": 23,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.2,
    "logits_scaling": 0.7,
}
_NEMOTRON = {name: value for name, value in DECODER.items() if name != "num_hidden_layers"} | _EXPERTS
_NEMOTRON |= {"head_dim": 20, "mamba_num_heads": 4, "mamba_head_dim": 13, "n_groups": 2, "ssm_state_size": 10}
_NEMOTRON |= {"chunk_size": 16, "n_routed_experts": 6, "moe_shared_expert_intermediate_size": 29}
_NEMOTRON |= {"routed_scaling_factor": 1.5, "time_step_min": 0.01}

SHAPES = {
    "qwen3-next": ("qwen3_next", _DELTA | _SHARED | {"mlp_only_layers": [1], "norm_topk_prob": False}, torch.bfloat16),
    "qwen3.5-text": ("qwen3_5_text", QWEN3_5 | {"tie_word_embeddings": True, "attention_bias": True}, torch.float32),
    "qwen3.5-moe-text": ("qwen3_5_moe_text", QWEN3_5 | _SHARED, torch.bfloat16),
    "lfm2": (
        "lfm2",
        DECODER | {"num_hidden_layers": 3, "full_attn_idxs": [1], "conv_bias": True, "block_multiple_of": 7},
        torch.bfloat16,
    ),
    "granite-hybrid": (
        "granitemoehybrid",
        _GRANITE | {"num_local_experts": 4, "num_experts_per_tok": 2, "position_embedding_type": "nope"},
        torch.bfloat16,
    ),
    "granite-hybrid-dense": (
        "granitemoehybrid",
        _GRANITE
        | {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_n_groups": 2, "mamba_proj_bias": True},
        torch.float32,
    ),
    "nemotron-h": (
        "nemotron_h",
        _NEMOTRON | {"hybrid_override_pattern": "M-*EM", "n_group": 3, "topk_group": 2},
        torch.bfloat16,
    ),
    "nemotron-h-latent": (
        "nemotron_h",
        _NEMOTRON | {"hybrid_override_pattern": "ME*-", "moe_latent_size": 27, "mlp_bias": True, "use_bias": True},
        torch.float32,
    ),
}


def save(name, shape, folder):
    return save_shape(name, shape, folder, adjust=remember_longer)


def remember_longer(model):
    """As they are initialized, most heads forget within a token or two, which would hide a state that is wrong."""
    for name, values in model.state_dict().items():
        if name.endswith("A_log"):
            values.copy_(torch.linspace(-5, 0, len(values)))
        elif name.endswith(("dt_bias", "e_score_correction_bias")):
            values.normal_(std=0.3)
