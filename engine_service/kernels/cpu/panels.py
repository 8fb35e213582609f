"""Lays weights out in the panels that native/products.h reads."""

from enum import IntEnum

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from engine_service.kernels.host_memory import HugePageArena
from engine_service.kernels.operands import Linear
from engine_service.kernels.quantized import round_to_int8

CHUNK, STRIPES = 32, 8
_PAGE_BYTES = 4096
# Bounds the temporary copies that packing makes.
_WEIGHTS_AT_ONCE = 2**21


class Layout(IntEnum):
    FLOAT32 = 0
    FLOAT16 = 1
    BFLOAT16 = 2
    INT8 = 3
    BFLOAT16_DOT = 4


_WEIGHT_BYTES = {Layout.FLOAT32: 4, Layout.FLOAT16: 2, Layout.BFLOAT16: 2, Layout.INT8: 1, Layout.BFLOAT16_DOT: 2}


def as_stored(dtype: torch.dtype) -> Layout:
    return {torch.bfloat16: Layout.BFLOAT16, torch.float16: Layout.FLOAT16}.get(dtype, Layout.FLOAT32)


def split_columns(outputs: Tensor, lanes: int, gated: bool) -> Tensor:
    """[outputs, ...] as [panels, 2, lanes, ...]. A gated panel has gates in one half and their values in the other."""
    if gated:
        return torch.stack([_pad(half, lanes).unflatten(0, (-1, lanes)) for half in outputs.chunk(2)], dim=1)
    return _pad(outputs, 2 * lanes).reshape(-1, 2, lanes, *outputs.shape[1:])


def pack_panels(weight: Tensor, layout: Layout, lanes: int, gated: bool, arena: HugePageArena, apart: bool) -> Tensor:
    """Returns uint8 [stripes, panels, chunks, bytes], with the stripes `apart` in memory or interleaved."""
    halves = weight.chunk(2) if gated else (weight,)
    per_panel = lanes if gated else 2 * lanes
    at_once = max(1, _WEIGHTS_AT_ONCE // (2 * lanes * weight.shape[1]))
    panels = -(-len(halves[0]) // per_panel)
    chunks = -(-weight.shape[1] // CHUNK)
    packed, packed_scales = _allocate(panels, chunks, layout, lanes, arena, apart)
    for first in range(0, panels, at_once):
        part = torch.cat([half[first * per_panel : (first + at_once) * per_panel] for half in halves])
        part = split_columns(F.pad(part, (0, -part.shape[1] % CHUNK)), lanes, gated)
        if layout == Layout.INT8:
            part, scales = _quantize(part)
            packed_scales[first : first + at_once] = scales.view(len(part), chunks, -1)
        pieces = _arrange(part, layout).contiguous().flatten(1).view(torch.uint8).view(len(part), chunks, STRIPES, -1)
        packed[:, first : first + at_once] = pieces.permute(2, 0, 1, 3)
    return packed


def read_rows(table: Linear, ids: Tensor, lanes: int) -> Tensor:
    """Rows of the original weight, as float32. In numpy, which is quicker than torch for a handful."""
    panel, column = np.divmod(ids.numpy(), 2 * lanes)
    stored = {Layout.FLOAT32: np.float32, Layout.FLOAT16: np.float16, Layout.BFLOAT16: np.uint16}[Layout(table.layout)]
    data = table.weight.numpy().view(stored).reshape(*table.weight.shape[:3], CHUNK // STRIPES, 2 * lanes)
    if table.layout == Layout.BFLOAT16:
        rows = (data[:, panel, :, :, column % lanes * 2 + column // lanes].astype(np.uint32) << 16).view(np.float32)
    else:
        rows = data[:, panel, :, :, column]
    # From [row, stripe, chunk, input of a piece].
    rows = rows.swapaxes(1, 2).reshape(len(panel), -1)
    return torch.from_numpy(np.ascontiguousarray(rows[:, : table.in_features], dtype=np.float32))


def _allocate(
    panels: int, chunks: int, layout: Layout, lanes: int, arena: HugePageArena, apart: bool
) -> tuple[Tensor, Tensor]:
    """Room for the weights, and for the scales of int8 ones, which lie where one more stripe would."""
    piece_bytes = CHUNK // STRIPES * 2 * lanes * _WEIGHT_BYTES[layout]
    scale_bytes = 4 * lanes if layout == Layout.INT8 else 0
    shape = STRIPES, panels, chunks, piece_bytes
    if apart:
        # Stripes start at different places in a page, so that they do not compete for the same sets of the cache.
        stripe_bytes = -(-panels * chunks * piece_bytes // _PAGE_BYTES) * _PAGE_BYTES + _PAGE_BYTES // STRIPES
        memory = arena.take(STRIPES * stripe_bytes + panels * chunks * scale_bytes)
        stripes, scales = memory.tensor_split([STRIPES * stripe_bytes])
        strides = stripe_bytes, chunks * piece_bytes, piece_bytes, 1
        return stripes.as_strided(shape, strides), scales.view(panels, chunks, scale_bytes)
    chunk_bytes = STRIPES * piece_bytes + scale_bytes
    memory = arena.take(panels * chunks * chunk_bytes)
    scales = memory.view(panels, chunks, chunk_bytes)[..., STRIPES * piece_bytes :]
    return memory.as_strided(shape, (piece_bytes, chunks * chunk_bytes, chunk_bytes, 1)), scales


def _pad(outputs: Tensor, multiple: int) -> Tensor:
    return F.pad(outputs, (0, 0) * (outputs.ndim - 1) + (0, -len(outputs) % multiple))


def _quantize(panels: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the weights plus 128, and the bytes of each panel's scales."""
    codes, scales = round_to_int8(panels.float().unflatten(3, (-1, CHUNK)))
    return codes.flatten(3), _arrange(scales, Layout.BFLOAT16).contiguous().flatten(1).view(torch.uint8)


def _arrange(panels: Tensor, layout: Layout) -> Tensor:
    """Takes [panels, 2, lanes, inputs] to the order that the kernel reads it in."""
    if layout == Layout.BFLOAT16:
        return panels.permute(0, 3, 2, 1)
    stored = {Layout.FLOAT32: torch.float32, Layout.FLOAT16: torch.float16, Layout.BFLOAT16_DOT: torch.bfloat16}
    inputs_a_lane = {Layout.BFLOAT16_DOT: 2, Layout.INT8: 4}.get(layout, 1)
    panels = panels.to(stored.get(layout, torch.uint8))
    return panels.reshape(*panels.shape[:3], -1, inputs_a_lane).permute(0, 3, 1, 2, 4)
