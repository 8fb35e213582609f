"""The first half of attention: norms and rotates the heads, and stores keys and values in their blocks."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_service.cache.pool import BLOCK_TOKENS
from engine_service.kernels.attention import Attention
from engine_service.kernels.cuda.overlap import EARLY_START, await_inputs
from engine_service.kernels.layout import LayerCache
from engine_service.kernels.operands import Norm
from engine_service.kernels.paging import PagedRows

TOKENS = tl.constexpr(BLOCK_TOKENS)
# Of a row's queries. More would not fit in a program's registers.
_ENTRIES_AT_ONCE = 2048


class NewRows(NamedTuple):
    """A step's queries, keys and values, and what it takes to prepare them."""

    qkv: Tensor
    positions: Tensor
    height_positions: Tensor
    width_positions: Tensor
    rotation: Tensor | None
    rotation_axes: Tensor | None
    query_norm: Tensor | None
    query_eps: float
    key_norm: Tensor | None
    key_eps: float
    value_norm: Tensor | None
    value_eps: float


@dataclass(frozen=True)
class Heads:
    """An attention's heads, in its input and in the pool. The kernels are compiled for each."""

    # In elements of the pool.
    block_stride: int
    head_stride: int
    padded_dim: int
    # The query heads that share a KV head.
    group: int
    kv_heads: int
    dim: int
    latent_dim: int
    normed_dim: int
    rotated_dim: int
    rotates_neighbours: bool
    stores: bool
    # From one row of the input to the next, and from a key to its value.
    row_stride: int
    value_offset: int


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
def _prepare_rotated(
    new: NewRows,
    row: tl.tensor,
    heads: tl.tensor,
    inside: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    H: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    cos, sin, partner = None, None, None
    if new.rotation is not None:
        time, height, width = new.positions + row, new.height_positions + row, new.width_positions + row
        cos, sin, partner = _angles(
            new.rotation,
            new.rotation_axes,
            time,
            height,
            width,
            H.latent_dim,
            H.rotated_dim,
            H.rotates_neighbours,
            BLOCK_D,
        )
    return _prepare_heads(heads, inside, norm_weight, eps, cos, sin, partner, H.normed_dim, BLOCK_D)


@triton.jit
def prepare_queries(
    new: NewRows, row: tl.tensor, kv_head: tl.tensor, members: tl.tensor, H: tl.constexpr, BLOCK_D: tl.constexpr
) -> tl.tensor:
    """`members` is a column of places in the KV head's group. Those past its end get zeros."""
    inside = (members < H.group) & (tl.arange(0, BLOCK_D)[None, :] < H.dim)
    heads = new.qkv + row * H.row_stride + (kv_head * H.group + members) * H.dim
    return _prepare_rotated(new, row, heads, inside, new.query_norm, new.query_eps, H, BLOCK_D)


@triton.jit
def store_row(
    new: NewRows,
    pool: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    row: tl.tensor,
    index: tl.tensor,
    kv_head: tl.tensor,
    H: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    d = tl.arange(0, BLOCK_D)[None, :]
    key_start = new.qkv + row * H.row_stride + (H.group * H.kv_heads + kv_head) * H.dim + tl.zeros((1, 1), tl.int32)
    key = _prepare_rotated(new, row, key_start, d < H.dim, new.key_norm, new.key_eps, H, BLOCK_D)
    block = tl.load(table + index // TOKENS).to(tl.int64)
    head, token = block * H.block_stride + kv_head * H.head_stride, index % TOKENS
    at = pool + head + token * H.padded_dim + d
    scale_at = (head + (1 if H.latent_dim > 0 else 2) * TOKENS * H.padded_dim) // 4 + token
    _store_head(at, key, d < H.dim, scales, scale_at)
    if H.latent_dim == 0:
        value_start = key_start + H.value_offset
        value = _prepare_heads(value_start, d < H.dim, new.value_norm, new.value_eps, None, None, None, H.dim, BLOCK_D)
        _store_head(at + TOKENS * H.padded_dim, value, d < H.dim, scales, scale_at + TOKENS)


@triton.jit
def store_kernel(
    new: NewRows,
    queries: tl.tensor,
    pool: tl.tensor,
    scales: tl.tensor,
    tables: tl.tensor,
    indexes: tl.tensor,
    table_starts: tl.tensor,
    H: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    await_inputs()
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    index = tl.load(indexes + row)
    if index < 0:
        return
    d = tl.arange(0, BLOCK_D)[None, :]
    for first in range(0, H.group, BLOCK_G):
        members = first + tl.arange(0, BLOCK_G)[:, None]
        at = queries + ((row * H.kv_heads + kv_head) * H.group + members) * H.dim + d
        tl.store(at, prepare_queries(new, row, kv_head, members, H, BLOCK_D), (members < H.group) & (d < H.dim))
    if H.stores:
        store_row(new, pool, scales, tables + tl.load(table_starts + row), row, index, kv_head, H, BLOCK_D)


def layer_views(cache: LayerCache, rows: PagedRows) -> tuple[Tensor, Tensor | None]:
    """The pool from this layer of block 0 on: as elements and, if they are int8, as float32 for the scales."""
    layout = rows.layout
    start = rows.pool.view(-1)[layout.places[cache].offset :]
    return start.view(layout.dtype), start.view(torch.float32) if layout.quantized else None


def heads_of(attention: Attention, rows: PagedRows) -> Heads:
    cache, layout = attention.cache, rows.layout
    return Heads(
        block_stride=layout.block_bytes // layout.dtype.itemsize,
        head_stride=layout.head_bytes(cache) // layout.dtype.itemsize,
        padded_dim=cache.padded_dim,
        group=attention.heads // cache.kv_heads,
        kv_heads=cache.kv_heads,
        dim=cache.head_dim,
        latent_dim=cache.latent_dim,
        normed_dim=cache.value_dim,
        rotated_dim=attention.rotated_dim,
        rotates_neighbours=attention.rotates_neighbours,
        stores=attention.stores,
        row_stride=(attention.heads + (attention.stores + attention.takes_values) * cache.kv_heads) * cache.head_dim,
        value_offset=attention.takes_values * cache.kv_heads * cache.head_dim,
    )


def new_rows(qkv: Tensor, attention: Attention, rows: PagedRows) -> NewRows:
    return NewRows(
        *(
            qkv,
            rows.positions,
            rows.height_positions,
            rows.width_positions,
            attention.rotation,
            attention.rotation_axes,
        ),
        *(*_norm(attention.query_norm), *_norm(attention.key_norm), *_norm(attention.value_norm)),
    )


def prepare_and_store(qkv: Tensor, attention: Attention, rows: PagedRows) -> Tensor:
    """Returns the queries, normed and rotated. They are as wide as the cache's heads."""
    cache, heads = attention.cache, heads_of(attention, rows)
    queries = qkv.new_empty(len(qkv), attention.heads * heads.dim)
    block_d = triton.next_power_of_2(heads.dim)
    block_g = min(triton.next_power_of_2(max(heads.group, 1)), max(_ENTRIES_AT_ONCE // block_d, 1))
    store_kernel[(len(qkv), cache.kv_heads)](
        *(new_rows(qkv, attention, rows), queries, *layer_views(cache, rows)),
        *(rows.tables, rows.indexes, rows.starts_of(cache), heads, block_g, block_d),
        num_warps=2,
        **EARLY_START,
    )
    return queries


def _norm(norm: Norm | None) -> tuple[Tensor | None, float]:
    return (None, 0.0) if norm is None else (norm.weight, float(norm.eps))
