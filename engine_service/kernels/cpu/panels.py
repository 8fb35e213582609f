"""Lays weights out in the panels that native/products.h reads."""

from enum import IntEnum

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from engine_service.kernels.interface import Linear
from engine_service.memory import HugePageArena

CHUNK = 32
# Bounds the temporary copies that packing makes.
_WEIGHTS_AT_ONCE = 2**21


class Layout(IntEnum):
    FLOAT32 = 0
    FLOAT16 = 1
    BFLOAT16 = 2
    INT8 = 3
    BFLOAT16_DOT = 4


def as_stored(dtype: torch.dtype) -> Layout:
    return {torch.bfloat16: Layout.BFLOAT16, torch.float16: Layout.FLOAT16}.get(dtype, Layout.FLOAT32)


def split_columns(outputs: Tensor, lanes: int, gated: bool) -> Tensor:
    """[outputs, ...] as [panels, 2, lanes, ...]. A gated panel has gates in one half and their values in the other."""
    if gated:
        return torch.stack([_pad(half, lanes).unflatten(0, (-1, lanes)) for half in outputs.chunk(2)], dim=1)
    return _pad(outputs, 2 * lanes).reshape(-1, 2, lanes, *outputs.shape[1:])


def pack_panels(weight: Tensor, layout: Layout, lanes: int, gated: bool, arena: HugePageArena) -> Tensor:
    """Returns uint8 [panels, bytes]."""
    halves = weight.chunk(2) if gated else (weight,)
    per_panel = lanes if gated else 2 * lanes
    at_once = max(1, _WEIGHTS_AT_ONCE // (2 * lanes * weight.shape[1]))
    panels = -(-len(halves[0]) // per_panel)
    packed = None
    for first in range(0, panels, at_once):
        part = torch.cat([half[first * per_panel : (first + at_once) * per_panel] for half in halves])
        part = _arrange(split_columns(F.pad(part, (0, -part.shape[1] % CHUNK)), lanes, gated), layout)
        if packed is None:
            packed = arena.take(panels * part.shape[1]).view(panels, -1)
        packed[first : first + at_once] = part
    assert packed is not None
    return packed


def read_rows(table: Linear, ids: Tensor, lanes: int) -> Tensor:
    """Rows of the original weight, as float32. In numpy, which is quicker than torch for a handful."""
    panel, column = np.divmod(ids.numpy(), 2 * lanes)
    data = table.weight.numpy()
    if table.layout == Layout.BFLOAT16:
        bits = data.view(np.uint16).reshape(len(data), -1, lanes, 2)[panel, :, column % lanes, column // lanes]
        rows = (bits.astype(np.uint32) << 16).view(np.float32)
    else:
        stored = {Layout.FLOAT32: np.float32, Layout.FLOAT16: np.float16}[Layout(table.layout)]
        rows = data.view(stored).reshape(len(data), -1, 2 * lanes)[panel, :, column]
    return torch.from_numpy(np.ascontiguousarray(rows[:, : table.in_features], dtype=np.float32))


def _pad(outputs: Tensor, multiple: int) -> Tensor:
    return F.pad(outputs, (0, 0) * (outputs.ndim - 1) + (0, -len(outputs) % multiple))


def _as_bytes(panels: Tensor, kept_dimensions: int = 1) -> Tensor:
    return panels.contiguous().flatten(kept_dimensions).view(torch.uint8)


def _arrange(panels: Tensor, layout: Layout) -> Tensor:
    """`panels` is [panels, 2, lanes, inputs]."""
    if layout == Layout.BFLOAT16:
        return _as_bytes(panels.permute(0, 3, 2, 1))
    if layout == Layout.BFLOAT16_DOT:
        return _as_bytes(panels.bfloat16().unflatten(3, (-1, 2)).permute(0, 3, 1, 2, 4))
    if layout == Layout.INT8:
        groups = panels.float().unflatten(3, (-1, CHUNK))
        # The margin keeps the peak within 127 steps once the scale is rounded to bfloat16.
        scales = (groups.abs().amax(-1, keepdim=True) * (1.004 / 127)).clamp(min=1e-30).bfloat16()
        steps = ((groups / scales).round() + 128).to(torch.uint8).unflatten(4, (-1, 4))
        parts = [_as_bytes(steps.permute(0, 3, 4, 1, 2, 5), 2), _as_bytes(scales[..., 0].permute(0, 3, 2, 1), 2)]
        return torch.cat(parts, dim=2).flatten(1)
    return _as_bytes(panels.to(torch.float16 if layout == Layout.FLOAT16 else torch.float32).permute(0, 3, 1, 2))
