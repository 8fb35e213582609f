"""The first half of attention: norms and rotates the heads, and stores keys and values in their blocks."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_service.cache.pool import BLOCK_TOKENS
from engine_service.kernels.attention import Attention
from engine_service.kernels.cuda.overlap import EARLY_START, await_inputs
from engine_service.kernels.layout import LayerCache
from engine_service.kernels.paging import PagedRows

TOKENS = tl.constexpr(BLOCK_TOKENS)


@triton.jit
def _prepare_heads(
    heads: tl.tensor,
    inside: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    rotation: tl.tensor,
    position: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """`heads` points at the start of each head, as a column."""
    d = tl.arange(0, BLOCK_D)[None, :]
    partner = (d + DIM // 2) % DIM
    values = tl.load(heads + d, inside, 0.0).to(tl.float32)
    others = tl.load(heads + partner, inside, 0.0).to(tl.float32)
    if norm_weight is not None:
        scale = tl.rsqrt(tl.sum(values * values, 1) / DIM + eps)[:, None]
        values *= scale * tl.load(norm_weight + d, d < DIM, 0.0)
        others *= scale * tl.load(norm_weight + partner)
    if rotation is not None:
        angles = rotation + position.to(tl.int64) * DIM + d % (DIM // 2)
        values = values * tl.load(angles) + tl.where(d < DIM // 2, -others, others) * tl.load(angles + DIM // 2)
    return values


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
    positions: tl.tensor,
    indexes: tl.tensor,
    table_starts: tl.tensor,
    rotation: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    eps: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    await_inputs()
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    index = tl.load(indexes + row)
    if index < 0:
        return
    position = tl.load(positions + row)
    x = qkv + row * (GROUP + 2) * KV_HEADS * DIM
    d = tl.arange(0, BLOCK_D)[None, :]
    if GROUP > 0:
        member = tl.arange(0, BLOCK_G)[:, None]
        offsets, inside = (kv_head * GROUP + member) * DIM, (member < GROUP) & (d < DIM)
        prepared = _prepare_heads(x + offsets, inside, query_norm, eps, rotation, position, DIM, BLOCK_D)
        tl.store(queries + row * GROUP * KV_HEADS * DIM + offsets + d, prepared, inside)

    key_start = x + (GROUP * KV_HEADS + kv_head) * DIM + tl.zeros((1, 1), tl.int32)
    key = _prepare_heads(key_start, d < DIM, key_norm, eps, rotation, position, DIM, BLOCK_D)
    value = tl.load(key_start + KV_HEADS * DIM + d, d < DIM, 0.0).to(tl.float32)
    block = tl.load(tables + tl.load(table_starts + row) + index // TOKENS).to(tl.int64)
    head, token = block * BLOCK_STRIDE + kv_head * HEAD_STRIDE, index % TOKENS
    at = pool + head + token * PADDED_DIM + d
    scale_at = (head + 2 * TOKENS * PADDED_DIM) // 4 + token
    _store_head(at, key, d < DIM, scales, scale_at)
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
    cache = attention.cache
    group, dim = attention.heads // cache.kv_heads, cache.head_dim
    queries = qkv.new_empty(len(qkv), attention.heads * dim)
    norms = [None if norm is None else norm.weight for norm in (attention.query_norm, attention.key_norm)]
    store_kernel[(len(qkv), cache.kv_heads)](
        *(qkv, queries, *layer_views(cache, rows)),
        *(rows.tables, rows.positions, rows.indexes, rows.starts_of(cache), attention.rotation),
        *(*norms, attention.query_norm.eps if attention.query_norm else 0.0, *strides(cache, rows)),
        *(group, cache.kv_heads, dim, triton.next_power_of_2(max(group, 1)), triton.next_power_of_2(dim)),
        num_warps=2,
        **EARLY_START,
    )
    return queries
