"""The first half of attention: norms and rotates the heads, and stores keys and values in their blocks."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_service.cache.pool import BLOCK_TOKENS
from engine_service.kernels.attention import Attention
from engine_service.kernels.cuda.overlap import EARLY_START, await_inputs
from engine_service.kernels.latent import absorb_key_projection
from engine_service.kernels.layout import LayerCache
from engine_service.kernels.operands import Norm
from engine_service.kernels.paging import PagedRows

TOKENS = tl.constexpr(BLOCK_TOKENS)
# Of a row's queries. More would not fit in a program's registers.
_ENTRIES_AT_ONCE = 2048


@triton.jit
def _prepare_heads(
    heads: tl.tensor,
    inside: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    partner: tl.tensor,
    NORMED_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """`heads` points at the start of each head, as a column. `cos`, `sin` and `partner` come from `_angles`."""
    d = tl.arange(0, BLOCK_D)[None, :]
    values = tl.load(heads + d, inside, 0.0).to(tl.float32)
    if norm_weight is not None:
        scale = tl.rsqrt(tl.sum(tl.where(d < NORMED_DIM, values * values, 0.0), 1) / NORMED_DIM + eps)[:, None]
        values *= tl.where(d < NORMED_DIM, scale * tl.load(norm_weight + d, d < NORMED_DIM, 0.0), 1.0)
    if cos is not None:
        others = tl.load(heads + partner, inside, 0.0).to(tl.float32)
        if norm_weight is not None:
            is_normed = partner < NORMED_DIM
            others *= tl.where(is_normed, scale * tl.load(norm_weight + partner, is_normed, 0.0), 1.0)
        values = values * cos + others * sin
    return values


@triton.jit
def _angles(
    rotation: tl.tensor,
    axes: tl.tensor,
    time: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    FIRST: tl.constexpr,
    ROTATED_DIM: tl.constexpr,
    NEIGHBOURS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For each entry of a head: the factors of itself and of its partner in the rotation, and where that lies."""
    d = tl.arange(0, BLOCK_D)[None, :]
    is_rotated = (d >= FIRST) & (d < FIRST + ROTATED_DIM)
    place = tl.where(is_rotated, d - FIRST, 0)
    angle = place // 2 if NEIGHBOURS else place % (ROTATED_DIM // 2)
    partner = place ^ 1 if NEIGHBOURS else (place + ROTATED_DIM // 2) % ROTATED_DIM
    position = tl.load(time)
    if axes is not None:
        axis = tl.load(axes + angle)
        position = tl.where(axis == 0, position, tl.where(axis == 1, tl.load(height), tl.load(width)))
    at = rotation + position.to(tl.int64) * ROTATED_DIM + angle
    cos, sin = tl.load(at, is_rotated, 1.0), tl.load(at + ROTATED_DIM // 2, is_rotated, 0.0)
    return cos, tl.where(place < partner, -sin, sin), FIRST + partner


@triton.jit
def _store_head(at: tl.tensor, values: tl.tensor, inside: tl.tensor, scales: tl.tensor, scale_at: tl.tensor) -> None:
    if scales is not None:
        step = tl.maximum(tl.max(tl.abs(values)) / 127, 1e-30)
        tl.store(scales + scale_at, step)
        values = tl.floor(values / step + 0.5)
    tl.store(at, values.to(at.dtype.element_ty), inside)


@triton.jit
def store_kernel(
    qkv: tl.tensor,
    queries: tl.tensor,
    pool: tl.tensor,
    scales: tl.tensor,
    tables: tl.tensor,
    indexes: tl.tensor,
    table_starts: tl.tensor,
    positions: tl.tensor,
    height_positions: tl.tensor,
    width_positions: tl.tensor,
    rotation: tl.tensor,
    rotation_axes: tl.tensor,
    query_norm: tl.tensor,
    query_eps: tl.tensor,
    key_norm: tl.tensor,
    key_eps: tl.tensor,
    value_norm: tl.tensor,
    value_eps: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    ROTATED_DIM: tl.constexpr,
    NEIGHBOURS: tl.constexpr,
    STORES: tl.constexpr,
    TAKES_VALUES: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    await_inputs()
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    index = tl.load(indexes + row)
    if index < 0:
        return
    NORMED_DIM: tl.constexpr = LATENT_DIM if LATENT_DIM > 0 else DIM
    cos, sin, partner = None, None, None
    if rotation is not None:
        time, height, width = positions + row, height_positions + row, width_positions + row
        cos, sin, partner = _angles(
            rotation, rotation_axes, time, height, width, LATENT_DIM, ROTATED_DIM, NEIGHBOURS, BLOCK_D
        )
    x = qkv + row * (GROUP + STORES + TAKES_VALUES) * KV_HEADS * DIM
    d = tl.arange(0, BLOCK_D)[None, :]
    for first in range(0, GROUP, BLOCK_G):
        member = first + tl.arange(0, BLOCK_G)[:, None]
        offsets, inside = (kv_head * GROUP + member) * DIM, (member < GROUP) & (d < DIM)
        prepared = _prepare_heads(x + offsets, inside, query_norm, query_eps, cos, sin, partner, NORMED_DIM, BLOCK_D)
        tl.store(queries + row * GROUP * KV_HEADS * DIM + offsets + d, prepared, inside)

    if STORES:
        key_start = x + (GROUP * KV_HEADS + kv_head) * DIM + tl.zeros((1, 1), tl.int32)
        key = _prepare_heads(key_start, d < DIM, key_norm, key_eps, cos, sin, partner, NORMED_DIM, BLOCK_D)
        block = tl.load(tables + tl.load(table_starts + row) + index // TOKENS).to(tl.int64)
        head, token = block * BLOCK_STRIDE + kv_head * HEAD_STRIDE, index % TOKENS
        at = pool + head + token * PADDED_DIM + d
        scale_at = (head + (1 if LATENT_DIM > 0 else 2) * TOKENS * PADDED_DIM) // 4 + token
        _store_head(at, key, d < DIM, scales, scale_at)
        if LATENT_DIM == 0:
            value_start = key_start + TAKES_VALUES * KV_HEADS * DIM
            value = _prepare_heads(value_start, d < DIM, value_norm, value_eps, None, None, None, DIM, BLOCK_D)
            _store_head(at + TOKENS * PADDED_DIM, value, d < DIM, scales, scale_at + TOKENS)


def layer_views(cache: LayerCache, rows: PagedRows) -> tuple[Tensor, Tensor | None]:
    """The pool from this layer of block 0 on: as elements and, if they are int8, as float32 for the scales."""
    layout = rows.layout
    start = rows.pool.view(-1)[layout.places[cache].offset :]
    return start.view(layout.dtype), start.view(torch.float32) if layout.quantized else None


def strides(cache: LayerCache, rows: PagedRows) -> tuple[int, int, int]:
    """Of a block, a head and a token, in elements."""
    layout, size = rows.layout, rows.layout.dtype.itemsize
    return layout.block_bytes // size, layout.head_bytes(cache) // size, cache.padded_dim


def prepare_and_store(qkv: Tensor, attention: Attention, rows: PagedRows) -> Tensor:
    """Returns the queries, normed and rotated."""
    cache, qkv = attention.cache, absorb_key_projection(qkv, attention)
    group, dim = attention.heads // cache.kv_heads, cache.head_dim
    queries = qkv.new_empty(len(qkv), attention.heads * dim)
    block_d = triton.next_power_of_2(dim)
    block_g = min(triton.next_power_of_2(max(group, 1)), max(_ENTRIES_AT_ONCE // block_d, 1))
    store_kernel[(len(qkv), cache.kv_heads)](
        *(qkv, queries, *layer_views(cache, rows), rows.tables, rows.indexes, rows.starts_of(cache)),
        *(rows.positions, rows.height_positions, rows.width_positions, attention.rotation, attention.rotation_axes),
        *(*_norm(attention.query_norm), *_norm(attention.key_norm), *_norm(attention.value_norm)),
        *(*strides(cache, rows), group, cache.kv_heads, dim, cache.latent_dim),
        *(attention.rotated_dim, attention.rotates_neighbours, int(attention.stores), int(attention.takes_values)),
        *(block_g, block_d),
        num_warps=2,
        **EARLY_START,
    )
    return queries


def _norm(norm: Norm | None) -> tuple[Tensor | None, float]:
    return (None, 0.0) if norm is None else (norm.weight, norm.eps)
