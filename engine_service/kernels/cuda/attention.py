"""Paged attention. A program takes a tile of rows and one KV head, with the query heads that share it.

Keys lie in spans at fixed positions, which are dealt out to a number of splits in turn. Each split has a softmax of its
own, and those are folded in order. So a sequence has as many splits as its length calls for, which the kernel finds
out for itself inside a captured graph. The bits are the same whether one program takes them all or each has its own.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_service.kernels.attention import Attention
from engine_service.kernels.cuda import kv_store
from engine_service.kernels.cuda.kv_store import TOKENS, NewRows, prepare_queries, store_row
from engine_service.kernels.cuda.launch import Launch, arrives_last
from engine_service.kernels.cuda.overlap import EARLY_START, await_inputs
from engine_service.kernels.paging import PagedRows

# Steps up to this size are mostly one row a sequence, which would leave a larger tile empty.
SMALL_STEP_ROWS = 256
# The queries of a tile, in a small step and in a large one.
SMALL_TILE, LARGE_TILE = 16, 128
# The order of a sum across threads follows the tile's shape, so deterministic steps all have one.
_FIXED_TILE, _FIXED_SPLITS, _FIXED_SPAN = 64, 16, 256
# By the most programs that a step has without them: its splits, and the keys of a span.
_SPLITS = {8: (32, 128), 32: (16, 128), 128: (8, 256), 512: (4, 512)}
# The sums that a warp can keep in registers. A tile of wider heads is divided among several programs.
_SUMS_A_WARP = 32 * 128
# For the compiler's own reductions and barriers.
_SPARE_SHARED_BYTES = 2048
# Stands for minus infinity as a peak, which would give NaN in a tile that sees no key.
_HIDDEN = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(1.4426950408889634)


class Softmax(NamedTuple):
    """Over some of the keys, for each query. Scores are in powers of two."""

    peak: tl.tensor
    total: tl.tensor
    mixed: tl.tensor


class Queries(NamedTuple):
    # The entries that meet a key's value, and for a latent key the rest.
    first: tl.tensor
    rest: tl.tensor
    head: tl.tensor
    index: tl.tensor
    # Where each one's keys end.
    end: tl.tensor


class Keys(NamedTuple):
    table: tl.tensor
    head_offset: tl.tensor
    # Of those that any query of the tile sees.
    begin: tl.tensor
    end: tl.tensor


class Scoring(NamedTuple):
    scale: float
    distance_bias: Tensor | None
    sinks: Tensor | None


@dataclass(frozen=True)
class Variant:
    """What the kernel is compiled for, besides `Heads`. Values are `dim` wide."""

    dim: int
    causal: bool
    window: int
    soft_cap: float
    reach: int
    # Whether a program may have several splits.
    takes_turns: bool
    # Whether the step is one row, whose heads the kernel prepares and stores itself.
    prepares: bool
    pieces: int
    block_m: int
    block_n: int
    block_d: int
    block_r: int


@triton.jit
def _no_keys(V: tl.constexpr) -> Softmax:
    peak, total = tl.full((V.block_m,), _HIDDEN, tl.float32), tl.full((V.block_m,), 0.0, tl.float32)
    return Softmax(peak, total, tl.full((V.block_m, V.block_d), 0.0, tl.float32))


@triton.jit
def _fold(one: Softmax, other: Softmax) -> Softmax:
    """A side with no keys leaves the other's bits as they are. The compiler gets no choice of what to fuse."""
    peak = tl.maximum(one.peak, other.peak)
    own, others = tl.exp2(one.peak - peak), tl.exp2(other.peak - peak)
    mixed = tl.fma(one.mixed, tl.broadcast_to(own[:, None], one.mixed.shape), other.mixed * others[:, None])
    return Softmax(peak, tl.fma(one.total, own, other.total * others), mixed)


@triton.jit
def _blocks_before(block: tl.tensor, split: tl.tensor, splits: tl.tensor, span_blocks: tl.tensor) -> tl.tensor:
    """How many of a split's blocks of keys lie before this one."""
    a_round = splits * span_blocks
    return block // a_round * span_blocks + tl.minimum(
        tl.maximum(block % a_round - split * span_blocks, 0), span_blocks
    )


@triton.jit
def _attend_split(
    q: Queries,
    seen: Keys,
    pool: tl.tensor,
    scales: tl.tensor,
    scoring: Scoring,
    split: tl.tensor,
    splits: tl.tensor,
    span: tl.tensor,
    H: tl.constexpr,
    V: tl.constexpr,
) -> Softmax:
    """A latent key is its value and then a rest, which has a product of its own."""
    LATENT: tl.constexpr = H.latent_dim > 0
    d, span_blocks = tl.arange(0, V.block_d)[None, :], span // V.block_n
    peak, total, mixed = _no_keys(V)
    first = _blocks_before(seen.begin // V.block_n, split, splits, span_blocks)
    for number in range(first, _blocks_before(tl.cdiv(seen.end, V.block_n), split, splits, span_blocks)):
        block = (number // span_blocks * splits + split) * span_blocks + number % span_blocks
        key = block * V.block_n + tl.arange(0, V.block_n)
        stored = (key >= seen.begin) & (key < seen.end)
        head_start = tl.load(seen.table + key // TOKENS, stored, 0).to(tl.int64) * H.block_stride + seen.head_offset
        key_starts = pool + (head_start + key % TOKENS * H.padded_dim)[:, None]
        readable = stored[:, None] & (d < V.dim)
        keys = tl.load(key_starts + d, readable, 0).to(q.first.dtype)
        scale_at = (head_start + (1 if LATENT else 2) * TOKENS * H.padded_dim) // 4 + key % TOKENS

        scores = tl.dot(q.first, tl.trans(keys), input_precision="ieee")
        if LATENT:
            rest = V.dim + tl.arange(0, V.block_r)[None, :]
            keys_rest = tl.load(key_starts + rest, stored[:, None] & (rest < H.dim), 0).to(keys.dtype)
            scores = tl.dot(q.rest, tl.trans(keys_rest), scores, input_precision="ieee")
        if scales is not None:
            scores *= tl.load(scales + scale_at, stored, 0.0)[None, :]
        if V.soft_cap > 0:
            scores = (2.0 * tl.sigmoid(scores * (scoring.scale * 2.0 / V.soft_cap)) - 1.0) * (V.soft_cap * _LOG2_E)
        else:
            scores *= scoring.scale * _LOG2_E
        distance = key[None, :] - q.index[:, None]
        if scoring.distance_bias is not None:
            nearest = tl.minimum(tl.maximum(distance, -V.reach), V.reach)
            scores += tl.load(scoring.distance_bias + q.head[:, None] * (2 * V.reach + 1) + V.reach + nearest) * _LOG2_E
        visible = key[None, :] < q.end[:, None]
        if V.window > 0:
            visible &= distance > -V.window
        scores = tl.where(visible, scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * shrink + tl.sum(weights, 1)
        if scales is not None:
            weights *= tl.load(scales + scale_at + (0 if LATENT else TOKENS), stored, 0.0)[None, :]
        # Only now, so that they can take the keys' place in shared memory.
        values = keys if LATENT else tl.load(key_starts + d + TOKENS * H.padded_dim, readable, 0).to(keys.dtype)
        mixed = tl.dot(weights.to(keys.dtype), values, mixed * shrink[:, None], input_precision="ieee")
        peak = new_peak
    return Softmax(peak, total, mixed)


@triton.jit
def _leave_part(at: tl.tensor, part: Softmax, is_query: tl.tensor, V: tl.constexpr) -> None:
    """`at` has room for each query's sums, and then its peak and its total."""
    tl.store(at[:, None] + tl.arange(0, V.block_d)[None, :], part.mixed, is_query[:, None])
    tl.store(at + V.block_d, part.peak, is_query)
    tl.store(at + V.block_d + 1, part.total, is_query)


@triton.jit
def _fold_parts(first: tl.tensor, count: tl.tensor, is_query: tl.tensor, V: tl.constexpr) -> Softmax:
    peak, total, mixed = _no_keys(V)
    # Unrolled, so that several parts are on their way at once.
    for number in tl.range(count, num_stages=1, loop_unroll_factor=4 if V.block_m * V.block_d <= 2048 else 1):
        at = first + number * (V.block_d + 4)
        part = Softmax(
            tl.load(at + V.block_d, is_query, 0.0, cache_modifier=".cg"),
            tl.load(at + V.block_d + 1, is_query, 0.0, cache_modifier=".cg"),
            tl.load(at[:, None] + tl.arange(0, V.block_d)[None, :], is_query[:, None], 0.0, cache_modifier=".cg"),
        )
        peak, total, mixed = _fold(Softmax(peak, total, mixed), part)
    return Softmax(peak, total, mixed)


class Tiles(NamedTuple):
    """Fields of `PagedRows`, as this attention reads them."""

    starts: Tensor
    counts: Tensor
    indexes: Tensor
    key_ends: Tensor | None
    tables: Tensor
    table_starts: Tensor
    lengths: Tensor


@triton.jit(do_not_specialize=["rows", "splits", "span"])
def attention_kernel(
    queries: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    arrivals: tl.tensor,
    pool: tl.tensor,
    scales: tl.tensor,
    tiles: Tiles,
    new: NewRows,
    scoring: Scoring,
    rows: tl.tensor,
    splits: tl.tensor,
    span: tl.tensor,
    H: tl.constexpr,
    V: tl.constexpr,
) -> None:
    await_inputs()
    kv_head, piece = tl.program_id(0) // V.pieces, tl.program_id(0) % V.pieces
    m, d = piece * V.block_m + tl.arange(0, V.block_m), tl.arange(0, V.block_d)[None, :]
    head = kv_head * H.group + m % H.group
    tile = tl.program_id(1)
    count = tl.load(tiles.counts + tile)
    while count > 0:
        first_row = tl.load(tiles.starts + tile)
        first_index = tl.load(tiles.indexes + first_row)
        is_query, index = m < count * H.group, first_index + m // H.group
        # The table may have no blocks before that of the earliest key in the window.
        begin = tl.maximum(first_index + 1 - V.window, 0) if V.window > 0 else 0
        if tiles.key_ends is not None:
            end = tl.load(tiles.key_ends + first_row + count - 1)
            own_end = tl.load(tiles.key_ends + first_row + m // H.group, is_query, 0)
        elif V.causal:
            end, own_end = first_index + count, index + 1
        else:
            end = tl.load(tiles.lengths + first_row)
            own_end = end + tl.zeros_like(m)
        seen = Keys(tiles.tables + tl.load(tiles.table_starts + first_row), kv_head * H.head_stride, begin, end)

        # The splits that have keys are a run, which may wrap round. The turns take them in the order of their numbers.
        turns = tl.minimum((end - 1) // span - begin // span + 1, splits)
        first_split = begin // span % splits
        wrapped = tl.maximum(first_split + turns - splits, 0)
        if (tl.program_id(2) < turns) & (piece * V.block_m < count * H.group):
            number = (first_row + m // H.group).to(tl.int64) * H.group * H.kv_heads + head
            if not V.prepares:
                query_starts = queries + number[:, None] * H.dim
                q_first = tl.load(query_starts + d, is_query[:, None] & (d < V.dim), 0.0)
                q_rest = q_first
                if H.latent_dim > 0:
                    rest = V.dim + tl.arange(0, V.block_r)[None, :]
                    q_rest = tl.load(query_starts + rest, is_query[:, None] & (rest < H.dim), 0.0)
            else:
                q_first = prepare_queries(new, 0, kv_head, m[:, None], H, V.block_d).to(out.dtype.element_ty)
                q_rest = q_first
            q = Queries(q_first, q_rest, head, index, own_end)

            is_shared = (turns > 1) & (tl.num_programs(2) > 1)
            peak, total, mixed = _no_keys(V)
            for later in range(tl.where(is_shared, 1, turns) if V.takes_turns else 1):
                turn = tl.program_id(2) + later
                split = tl.where(turn < wrapped, turn, first_split + turn - wrapped)
                if V.prepares and H.stores:  # noqa: SIM102
                    if split == first_index // span % splits:
                        store_row(new, pool, scales, seen.table, 0, first_index, kv_head, H, V.block_d)
                        # Other threads are about to read it.
                        tl.debug_barrier()
                part = _attend_split(q, seen, pool, scales, scoring, split, splits, span, H, V)
                peak, total, mixed = _fold(Softmax(peak, total, mixed), part) if V.takes_turns else part

            is_whole = True
            if parts is not None:  # noqa: SIM102
                if is_shared:
                    own_parts = parts + number * splits * (V.block_d + 4)
                    own = Softmax(peak, total, mixed)
                    _leave_part(own_parts + tl.program_id(2) * (V.block_d + 4), own, is_query, V)
                    is_whole = arrives_last(arrivals + tile * tl.num_programs(0) + tl.program_id(0), turns)
                    if is_whole:
                        peak, total, mixed = _fold_parts(own_parts, turns, is_query, V)
            if is_whole:
                if scoring.sinks is not None:
                    total += tl.exp2(tl.load(scoring.sinks + head) * _LOG2_E - peak)
                result = mixed / tl.maximum(total, 1e-30)[:, None]
                tl.store(out + number[:, None] * V.dim + d, result, is_query[:, None] & (d < V.dim))
        tile += tl.num_programs(1)
        count = tl.load(tiles.counts + tile, tile < rows, 0)


def tile_queries(group: int, rows: int, launch: Launch) -> int:
    least = _FIXED_TILE if launch.deterministic else SMALL_TILE if rows <= SMALL_STEP_ROWS else LARGE_TILE
    return int(max(least, triton.next_power_of_2(group)))


def attend(qkv: Tensor, attention: Attention, rows: PagedRows, launch: Launch) -> Tensor:
    """Queries and results are as wide as the cache's heads."""
    cache, count, heads = attention.cache, len(qkv), attention.heads
    # A norm would add up in another order here than in a larger step.
    prepares = count == 1 and heads > 0 and not (attention.reads_source or cache.latent_dim or launch.deterministic)
    queries = qkv if prepares or attention.reads_source else kv_store.prepare_and_store(qkv, attention, rows)
    if not heads:
        return queries
    group = heads // cache.kv_heads
    tile = tile_queries(group, count, launch)
    variant, warps, stages = _variant(
        attention, tile, launch.operand_bytes(qkv.element_size()), launch, prepares=prepares
    )
    # A tile has at least one row, but in a large step few are that short. Programs go on to any that are left.
    tiles = min(count, count // (tile // group) + SMALL_STEP_ROWS)
    splits, span, programs_a_tile = _splits(count * cache.kv_heads * variant.pieces, launch)
    out, parts = qkv.new_empty(count, heads * cache.value_dim), None
    # A deterministic kernel is compiled once for all steps, so it gets `parts` whether it needs them or not.
    if programs_a_tile > 1 or launch.deterministic:
        size = count * heads * splits * (variant.block_d + 4) if programs_a_tile > 1 else 1
        parts = qkv.new_empty(size, dtype=torch.float32)
    key_ends = attention.key_ends_of(rows) if attention.causal else None
    attention_kernel[(cache.kv_heads * variant.pieces, tiles, programs_a_tile)](
        *(queries, out, parts, launch.arrivals, *kv_store.layer_views(cache, rows)),
        Tiles(rows.tile_starts, rows.tile_counts, rows.indexes, key_ends, rows.tables, *attention.tables_of(rows)),
        kv_store.new_rows(qkv, attention, rows) if prepares else None,
        Scoring(float(attention.scale), attention.distance_bias, attention.sinks),
        *(count, splits, span, kv_store.heads_of(attention, rows), variant),
        num_warps=warps,
        num_stages=stages,
        **EARLY_START,
    )
    return out


def _splits(programs: int, launch: Launch) -> tuple[int, int, int]:
    """The splits, the keys of a span, and how many programs share the splits of a tile."""
    splits, span = next((each for most, each in _SPLITS.items() if programs <= most), (1, 1024))
    if launch.deterministic:
        # Programs that find no keys still take their time.
        return _FIXED_SPLITS, _FIXED_SPAN, _FIXED_SPLITS if 2 * splits >= _FIXED_SPLITS else 1
    return splits, span, splits


def _variant(
    attention: Attention, tile: int, itemsize: int, launch: Launch, *, prepares: bool
) -> tuple[Variant, int, int]:
    """The largest blocks that fit in registers and in shared memory, with their warps and stages."""
    cache = attention.cache
    block_d, block_r = _block_for(cache.value_dim), _block_for(cache.head_dim - cache.value_dim)
    # Taking turns needs two sets of sums, and float32 products have no matrix units to hold their operands.
    sums_a_query = block_d * (2 if launch.deterministic else 1) * (2 if itemsize == 4 else 1)
    block_m = max(min(tile, 8 * _SUMS_A_WARP // sums_a_query, 64 if itemsize == 4 else 128), 16)
    block_n = 64 if block_d * itemsize <= 256 else 32 if block_d * itemsize <= 1024 else 16
    query_bytes = (block_d + (block_r if cache.latent_dim else 0)) * itemsize
    key_bytes = query_bytes + block_d * itemsize

    def other_bytes() -> int:
        """The queries, and the weights on their way to the second product."""
        return block_m * (query_bytes + block_n * 4) + _SPARE_SHARED_BYTES

    while other_bytes() + 2 * block_n * key_bytes > launch.shared_bytes and max(block_m, block_n) > 16:
        block_m, block_n = (block_m // 2, block_n) if block_m > block_n else (block_m, block_n // 2)
    if (block_m + block_n) * query_bytes + _SPARE_SHARED_BYTES > launch.shared_bytes:
        block_m //= 2
    reach = 0 if attention.distance_bias is None else attention.distance_bias.shape[1] // 2
    variant = Variant(
        *(cache.value_dim, attention.causal, cache.window, float(attention.soft_cap), reach, launch.deterministic),
        *(prepares, tile // block_m, block_m, block_n, block_d, block_r),
    )
    warps = 8 if block_m * sums_a_query >= 4 * _SUMS_A_WARP + launch.deterministic or block_d > 256 else 4
    return variant, warps, launch.stages(block_n * key_bytes, 3, other_bytes())


def _block_for(width: int) -> int:
    """`tl.dot` sums over no fewer than 16 entries."""
    return int(triton.next_power_of_2(max(width, 16)))
