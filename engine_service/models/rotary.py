"""Rotary position embeddings, as a table."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from engine_service.weights.reader import Weights

# 4 GB, which is eight million positions for most models. A longer context is a fault, and would exhaust the memory.
_MAX_ENTRIES = 2**30


def rotation_table(
    weights: Weights, layer_type: str | None = None, *, partial: bool = False, layer_config: Any = None
) -> Tensor:
    """[positions, rotated width]: cosines, then sines. The arithmetic is that of transformers, to round alike.

    `partial` is for the families that can rotate only the first `partial_rotary_factor` of each head, and
    `layer_config` for those whose types of layer differ in their heads.
    """
    config = layer_config or weights.checkpoint.text_config
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    # Some models rotate each type of layer in its own way.
    layer_type = layer_type if layer_type in config.rope_parameters else None
    parameters = config.rope_parameters.get(layer_type, config.rope_parameters)
    kind = parameters["rope_type"]
    if kind == "default":
        width = int(head_dim * parameters.get("partial_rotary_factor", 1.0)) if partial else head_dim
        exponents = torch.arange(0, width, 2, dtype=torch.float32) / width
        frequencies, scale = 1.0 / parameters["rope_theta"] ** exponents, 1.0
    else:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        if kind not in ROPE_INIT_FUNCTIONS:
            raise weights.refusal(f"transformers knows no RoPE scaling {kind!r}")
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    if 2 * len(frequencies) != head_dim and not partial:
        raise weights.refusal("it rotates only part of each head")
    whole = dataclasses.replace(weights, prefix="")
    if "rope_freqs.weight" in whole and layer_type != "sliding_attention":
        # How a GGUF file states the scaling of Llama 3, and that of Gemma 4's full layers.
        frequencies = frequencies / whole.tensor("rope_freqs.weight")
    positions, width = weights.checkpoint.context_length, 2 * len(frequencies)
    if positions * width > _MAX_ENTRIES:
        raise weights.refusal(f"its context is {positions} tokens; at most {_MAX_ENTRIES // width} can be rotated")
    angles = torch.arange(positions, dtype=torch.float32)[:, None] * frequencies
    return (torch.cat([angles.cos(), angles.sin()], dim=1) * float(scale)).to(weights.kernels.device)


def rotation_axes(weights: Weights, rotation: Tensor, default_sections: Sequence[int], *, interleaved: bool) -> Tensor:
    """`Attention.rotation_axes`. `mrope_section` counts the angles of time, height and width.

    They come in runs or, if `interleaved`, by turns, with time taking the turns of an axis that has run out.
    """
    sections = list(weights.checkpoint.text_config.rope_parameters.get("mrope_section", default_sections))
    angles = rotation.shape[1] // 2
    if len(sections) < 3 if interleaved else sum(sections) != angles:
        raise weights.refusal(f"its mrope_section {sections} does not share {angles} angles among three axes")
    if interleaved:
        axes = [angle % 3 if angle // 3 < sections[angle % 3] else 0 for angle in range(angles)]
    else:
        axes = [run % 3 for run, count in enumerate(sections) for _ in range(count)]
    return torch.tensor(axes, dtype=torch.int32, device=rotation.device)
