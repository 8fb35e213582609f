"""Rotary position embeddings, as a table."""

from typing import Any

import torch
from torch import Tensor

from tandem.errors import StartupError


def rotation_table(config: Any, head_dim: int, positions: int) -> Tensor:
    """[positions, head_dim]: cosines, then sines. The arithmetic is that of transformers, to round alike."""
    kind = config.rope_parameters["rope_type"]
    if kind == "default":
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        frequencies, scale = 1.0 / config.rope_parameters["rope_theta"] ** exponents, 1.0
    else:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        if kind not in ROPE_INIT_FUNCTIONS:
            raise StartupError(f"The model cannot be served: transformers knows no RoPE scaling {kind!r}")
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config)
    if 2 * len(frequencies) != head_dim:
        raise StartupError("The model cannot be served: it rotates only part of each head")
    angles = torch.arange(positions, dtype=torch.float32)[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=1) * float(scale)
