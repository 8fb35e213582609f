"""Rotary position embeddings, as a table."""

import torch
from torch import Tensor

from engine_service.weights.reader import Weights

# 4 GB, which is eight million positions for most models. A longer context is a fault, and would exhaust the memory.
_MAX_ENTRIES = 2**30


def rotation_table(weights: Weights, layer_type: str | None = None) -> Tensor:
    """[positions, head_dim]: cosines, then sines. The arithmetic is that of transformers, to round alike."""
    config = weights.checkpoint.text_config
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    # Some models rotate each type of layer in its own way.
    layer_type = layer_type if layer_type in config.rope_parameters else None
    parameters = config.rope_parameters.get(layer_type, config.rope_parameters)
    kind = parameters["rope_type"]
    if kind == "default":
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        frequencies, scale = 1.0 / parameters["rope_theta"] ** exponents, 1.0
    else:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        if kind not in ROPE_INIT_FUNCTIONS:
            raise weights.refusal(f"transformers knows no RoPE scaling {kind!r}")
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    if 2 * len(frequencies) != head_dim:
        raise weights.refusal("it rotates only part of each head")
    if "rope_freqs.weight" in weights:
        # How a GGUF file states Llama 3's scaling.
        frequencies = frequencies / weights.tensor("rope_freqs.weight")
    positions = weights.checkpoint.context_length
    if positions * head_dim > _MAX_ENTRIES:
        raise weights.refusal(f"its context is {positions} tokens; at most {_MAX_ENTRIES // head_dim} can be rotated")
    angles = torch.arange(positions, dtype=torch.float32)[:, None] * frequencies
    return (torch.cat([angles.cos(), angles.sin()], dim=1) * float(scale)).to(weights.kernels.device)
