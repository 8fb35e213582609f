"""Models with random weights, for families whose checkpoints are too large to fetch. Run it with NAME FOLDER."""

import sys
from typing import Any

HYBRID, MIXTURE = "Random-Hybrid-0.8B", "Random-Mixture-2B"
# Its ids are the first of each model's far larger vocabulary.
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"

_SHARED = {"hidden_size": 1024, "num_hidden_layers": 24, "max_position_embeddings": 32768, "eos_token_id": 2}
CONFIGS: dict[str, dict[str, Any]] = {
    # The text model of Qwen3.5-0.8B.
    HYBRID: _SHARED
    | {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "tie_word_embeddings": True,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
        },
    },
    MIXTURE: _SHARED
    | {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
}


def save(name: str, folder: str) -> None:
    # Here, since the benchmark's own process needs only the names above.
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**CONFIGS[name])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if name == MIXTURE:
        # With small embeddings all tokens look alike to the routers, and a batch would visit only a few experts.
        torch.nn.init.normal_(model.get_input_embeddings().weight)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)


if __name__ == "__main__":
    save(*sys.argv[1:])
