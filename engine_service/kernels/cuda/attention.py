"""Paged attention. A program takes a tile of rows and one KV head, with the query heads that share it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_service.kernels.attention import Attention
from engine_service.kernels.cuda.kv_store import TOKENS, layer_views, strides
from engine_service.kernels.cuda.overlap import EARLY_START, await_inputs
from engine_service.kernels.latent import project_values
from engine_service.kernels.paging import PagedRows

# Steps up to this size are mostly one row a sequence, which would leave a larger tile empty.
SMALL_STEP_ROWS = 256
# With few rows, each one's keys are split among programs, to occupy about this many.
_TARGET_PROGRAMS = 256
_MAX_SPLITS = 16
# The sums that a program can keep in registers. A tile of wider heads is divided among several.
_MOST_SUMS = 64 * 256
# Stands for minus infinity, which would give NaN in a tile that sees no key.
_HIDDEN = tl.constexpr(-1e30)


@triton.jit
def attention_kernel(
    queries: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    pool: tl.tensor,
    scales: tl.tensor,
    tables: tl.tensor,
    indexes: tl.tensor,
    key_ends: tl.tensor,
    table_starts: tl.tensor,
    lengths: tl.tensor,
    tile_starts: tl.tensor,
    tile_counts: tl.tensor,
    distance_bias: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    GROUP: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    DIM: tl.constexpr,
    LATENT: tl.constexpr,
    CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    REACH: tl.constexpr,
    SPLITS: tl.constexpr,
    PIECES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> None:
    """Values are `DIM` wide. A latent key is its value and then a rest, which has a product of its own."""
    await_inputs()
    kv_head, piece = tl.program_id(0) // PIECES, tl.program_id(0) % PIECES
    tile, split = tl.program_id(1), tl.program_id(2)
    count = tl.load(tile_counts + tile)
    if count * GROUP <= piece * BLOCK_M:
        return
    first_row = tl.load(tile_starts + tile)
    first_index = tl.load(indexes + first_row)
    table = tables + tl.load(table_starts + first_row)

    m, d = piece * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)
    head, index = kv_head * GROUP + m % GROUP, first_index + m // GROUP
    query_number = (first_row + m // GROUP).to(tl.int64) * HEADS + head
    inside = (m < count * GROUP)[:, None] & (d < DIM)[None, :]
    query_starts = queries + query_number[:, None] * KEY_DIM
    q = tl.load(query_starts + d[None, :], inside, 0.0)
    if LATENT:
        rest = DIM + tl.arange(0, BLOCK_R)[None, :]
        q_rest = tl.load(query_starts + rest, (m < count * GROUP)[:, None] & (rest < KEY_DIM), 0.0)

    # The table may have no blocks before that of the earliest key in the window.
    earliest = tl.maximum(first_index + 1 - WINDOW, 0) if WINDOW > 0 else 0
    begin = earliest // BLOCK_N * BLOCK_N
    end = first_index + count if CAUSAL else tl.load(lengths + first_row)
    if key_ends is not None:
        own_end = tl.load(key_ends + first_row + m // GROUP, m < count * GROUP, 0)
        end = tl.load(key_ends + first_row + count - 1)
    else:
        own_end = index + 1
    if SPLITS > 1:
        share = tl.cdiv(end - begin, SPLITS * BLOCK_N) * BLOCK_N
        begin += split * share
        end = tl.minimum(end, begin + share)

    peak = tl.full((BLOCK_M,), _HIDDEN, tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    if sinks is not None:
        peak = tl.where(split == 0, tl.load(sinks + head), peak)
        total = tl.where(split == 0, 1.0, total)
    mixed = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for first_key in range(begin, end, BLOCK_N):
        key = first_key + tl.arange(0, BLOCK_N)
        stored = (key >= earliest) & (key < end)
        head_start = tl.load(table + key // TOKENS, stored, 0).to(tl.int64) * BLOCK_STRIDE + kv_head * HEAD_STRIDE
        key_starts = pool + (head_start + key % TOKENS * PADDED_DIM)[:, None]
        at = key_starts + d[None, :]
        readable = stored[:, None] & (d < DIM)[None, :]
        keys = tl.load(at, readable, 0).to(q.dtype)
        values = keys if LATENT else tl.load(at + TOKENS * PADDED_DIM, readable, 0).to(q.dtype)
        scale_at = (head_start + (1 if LATENT else 2) * TOKENS * PADDED_DIM) // 4 + key % TOKENS

        scores = tl.dot(q, tl.trans(keys), input_precision="ieee")
        if LATENT:
            keys_rest = tl.load(key_starts + rest, stored[:, None] & (rest < KEY_DIM), 0).to(q.dtype)
            scores = tl.dot(q_rest, tl.trans(keys_rest), scores, input_precision="ieee")
        scores *= scale
        if scales is not None:
            scores *= tl.load(scales + scale_at, stored, 0.0)[None, :]
        if SOFT_CAP > 0:
            scores = (2.0 * tl.sigmoid(scores * (2.0 / SOFT_CAP)) - 1.0) * SOFT_CAP
        distance = key[None, :] - index[:, None]
        if distance_bias is not None:
            nearest = tl.minimum(tl.maximum(distance, -REACH), REACH)
            scores += tl.load(distance_bias + head[:, None] * (2 * REACH + 1) + REACH + nearest)
        visible = stored[None, :] & (key[None, :] < own_end[:, None]) if CAUSAL else stored[None, :]
        if WINDOW > 0:
            visible &= distance > -WINDOW

        new_peak = tl.maximum(peak, tl.max(tl.where(visible, scores, _HIDDEN), 1))
        weights = tl.where(visible, tl.exp(scores - new_peak[:, None]), 0.0)
        shrink = tl.exp(peak - new_peak)
        total = total * shrink + tl.sum(weights, 1)
        if scales is not None:
            weights *= tl.load(scales + scale_at + (0 if LATENT else TOKENS), stored, 0.0)[None, :]
        mixed = tl.dot(weights.to(q.dtype), values, mixed * shrink[:, None], input_precision="ieee")
        peak = new_peak

    total = tl.maximum(total, 1e-30)
    part = query_number * SPLITS + split
    tl.store(out + part[:, None] * DIM + d[None, :], mixed / total[:, None], inside)
    if SPLITS > 1:
        tl.store(log_totals + part, peak + tl.log(total), m < count * GROUP)


@triton.jit
def combine_kernel(
    parts: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    await_inputs()
    query, d = tl.program_id(0), tl.arange(0, BLOCK_D)
    part = query * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(log_totals + part)
    shares = tl.exp(logs - tl.max(logs))
    values = tl.load(parts + part[:, None] * DIM + d[None, :], d[None, :] < DIM, 0.0)
    tl.store(out + query * DIM + d, tl.sum(values * shares[:, None], 0) / tl.sum(shares), d < DIM)


def tile_queries(group: int, rows: int) -> int:
    return int(max(16 if rows <= SMALL_STEP_ROWS else 64, triton.next_power_of_2(group)))


def attend(queries: Tensor, attention: Attention, rows: PagedRows) -> Tensor:
    cache = attention.cache
    count, heads, dim = len(queries), attention.heads, cache.value_dim
    if not heads:
        return queries
    group, block_d = heads // cache.kv_heads, _block_for(dim)
    block_m = min(tile_queries(group, count), max(_MOST_SUMS // block_d, 16))
    pieces = tile_queries(group, count) // block_m
    splits = _split_count(count * cache.kv_heads * pieces)
    out = queries.new_empty(count, heads * dim)
    parts = queries.new_empty(count * heads * splits * dim, dtype=torch.float32) if splits > 1 else out
    log_totals = queries.new_empty(count * heads * splits, dtype=torch.float32) if splits > 1 else None
    reach = 0 if attention.distance_bias is None else attention.distance_bias.shape[1] // 2
    # Wide heads would otherwise outgrow shared memory.
    head_bytes = block_d * queries.element_size()
    block_n = 64 if head_bytes <= 256 else 32 if head_bytes <= 1024 else 16
    attention_kernel[(cache.kv_heads * pieces, count, splits)](
        *(queries, parts, log_totals, *layer_views(cache, rows), rows.tables, rows.indexes),
        *(attention.key_ends_of(rows), *attention.tables_of(rows), rows.tile_starts, rows.tile_counts),
        *(attention.distance_bias, attention.sinks, attention.scale, *strides(cache, rows)),
        *(group, heads, cache.head_dim, dim, cache.latent_dim > 0),
        *(attention.causal, cache.window, attention.soft_cap, reach, splits),
        *(pieces, block_m, block_n, block_d, _block_for(cache.head_dim - dim)),
        num_warps=4 if block_d <= 256 else 8,
        num_stages=3 if head_bytes <= 512 else 2,
        **EARLY_START,
    )
    if splits > 1:
        combine_kernel[(count * heads,)](parts, log_totals, out, dim, splits, block_d, num_warps=2, **EARLY_START)
    return project_values(out, attention)


def _block_for(width: int) -> int:
    """`tl.dot` takes no side under 16."""
    return int(triton.next_power_of_2(max(width, 16)))


def _split_count(programs: int) -> int:
    # Few distinct values, as each is a kernel to compile.
    return next((splits for splits in (_MAX_SPLITS, 4) if programs * splits <= _TARGET_PROGRAMS), 1)
