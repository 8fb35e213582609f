"""Gemma 4 and DeepSeek-V3."""

import torch
import transformers

from tests.support.tiny import DECODER, byte_level_tokenizer, randomize

_SLIDING, _FULL = "sliding_attention", "full_attention"
# Its scores are not scaled down, so that heads of this width have sharp ones.
_GEMMA4 = DECODER | {"head_dim": 10, "global_head_dim": 24, "sliding_window": 11, "final_logit_softcapping": 7.0}
_GEMMA4_SMALL = {
    "num_hidden_layers": 6,
    "layer_types": [_SLIDING, _FULL, _SLIDING, _SLIDING, _SLIDING, _FULL],
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 13,
    "vocab_size_per_layer_input": DECODER["vocab_size"],
}
_GEMMA4_MIXTURE = {
    "layer_types": [_SLIDING, _FULL],
    "num_key_value_heads": 6,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "attention_bias": True,
    "use_bidirectional_attention": "vision",
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 29,
}

_DEEPSEEK = DECODER | {"num_attention_heads": 5, "num_key_value_heads": 5, "first_k_dense_replace": 1}
_DEEPSEEK |= {"kv_lora_rank": 27, "qk_rope_head_dim": 6, "qk_nope_head_dim": 14, "v_head_dim": 11, "rms_norm_eps": 0.01}
_DEEPSEEK |= {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 21}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
_V3 = {
    "q_lora_rank": 35,
    "n_group": 4,
    "topk_group": 2,
    "rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 1.0},
}
_LIGHT = {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "n_shared_experts": 2, "norm_topk_prob": False}

SHAPES = {
    "gemma4": ("gemma4_text", _GEMMA4 | _GEMMA4_SMALL, torch.bfloat16),
    "gemma4-mixture": ("gemma4_text", _GEMMA4 | _GEMMA4_MIXTURE, torch.float32),
    "deepseek-v3": ("deepseek_v3", _DEEPSEEK | _V3, torch.bfloat16),
    "deepseek-v3-light": (
        "deepseek_v3",
        _DEEPSEEK | _LIGHT | {"rope_interleave": False, "attention_bias": True},
        torch.float32,
    ),
}


def save(name, shape, folder):
    model_type, values, dtype = shape
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **values))
    # These are stored, but are no parameters.
    for buffer_name, buffer in model.named_buffers():
        if buffer_name.endswith(("layer_scalar", "e_score_correction_bias")):
            buffer += 0.2 * torch.randn_like(buffer)
    randomize(model).to(dtype).save_pretrained(folder, max_shard_size="100KB")
    byte_level_tokenizer().save_pretrained(folder)
    return folder
