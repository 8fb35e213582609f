"""Attention over the pool's blocks."""

import itertools

import torch
from torch import Tensor

from engine_service.cache.pool import BLOCK_TOKENS, blocks_for
from engine_service.kernels.attention import Attention
from engine_service.kernels.layout import LayerCache
from engine_service.kernels.operands import Norm
from engine_service.kernels.paging import PagedRows
from engine_service.kernels.reference.rowwise import normalize

_KEYS, _VALUES = 0, 1


def attend(qkv: Tensor, attention: Attention, rows: PagedRows) -> Tensor:
    cache = attention.cache
    heads = qkv.unflatten(1, (-1, cache.head_dim))
    queries = _prepare(heads[:, : attention.heads], attention.query_norm, attention, rows)
    if not attention.reads_source:
        keys, values = heads[:, attention.heads :].chunk(2, dim=1)
        _store(_prepare(keys, attention.key_norm, attention, rows), values, cache, rows)
    starts, lengths = attention.tables_of(rows)
    results, first = [], 0
    for (start, length), run in itertools.groupby(zip(starts.tolist(), lengths.tolist(), strict=True)):
        own = slice(first, first + len(list(run)))
        # The table has no blocks behind the window of the first of these rows.
        skipped = max(int(rows.indexes[first]) + 1 - cache.window, 0) // BLOCK_TOKENS if cache.window else 0
        table, origin = rows.tables[start + skipped : start + blocks_for(length)], skipped * BLOCK_TOKENS
        keys, values = (_load(kind, table, cache, rows)[:, : length - origin] for kind in (_KEYS, _VALUES))
        results.append(_attend_to(queries[own].float(), rows.indexes[own] - origin, keys, values, attention))
        first = own.stop
    return torch.cat(results).to(qkv.dtype)


def store_kv(kv: Tensor, cache: LayerCache, rows: PagedRows) -> None:
    keys, values = kv.unflatten(1, (-1, cache.head_dim)).chunk(2, dim=1)
    _store(keys, values, cache, rows)


def _prepare(heads: Tensor, norm: Norm | None, attention: Attention, rows: PagedRows) -> Tensor:
    if norm is not None:
        heads = normalize(heads, norm)
    if attention.rotation is None:
        return heads
    cos, sin = attention.rotation[rows.positions, None].chunk(2, dim=-1)
    low, high = heads.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(heads.dtype)


def _attend_to(queries: Tensor, indexes: Tensor, keys: Tensor, values: Tensor, attention: Attention) -> Tensor:
    group = attention.heads // attention.cache.kv_heads
    scores = queries.transpose(0, 1) @ keys.repeat_interleave(group, 0).mT * attention.scale
    if attention.soft_cap:
        scores = torch.tanh(scores / attention.soft_cap) * attention.soft_cap
    distances = torch.arange(keys.shape[1], device=keys.device) - indexes[:, None]
    if attention.distance_bias is not None:
        reach = attention.distance_bias.shape[1] // 2
        scores = scores + attention.distance_bias[:, distances.clamp(-reach, reach) + reach]
    if attention.causal:
        scores = scores.masked_fill(distances > 0, -torch.inf)
    if attention.cache.window:
        scores = scores.masked_fill(distances <= -attention.cache.window, -torch.inf)
    return (scores.softmax(-1) @ values.repeat_interleave(group, 0)).transpose(0, 1).flatten(1)


def _views(cache: LayerCache, rows: PagedRows) -> tuple[Tensor, Tensor]:
    """Elements as [blocks, kv_heads, 2, tokens, head_dim], and scales as [blocks, kv_heads, 2, tokens] if int8."""
    layout, offset = rows.layout, rows.layout.places[cache].offset
    heads = rows.pool[:, offset : offset + cache.kv_heads * layout.head_bytes(cache)].unflatten(1, (cache.kv_heads, -1))
    split = 2 * BLOCK_TOKENS * cache.padded_dim * layout.dtype.itemsize
    elements = heads[..., :split].view(layout.dtype).unflatten(2, (2, BLOCK_TOKENS, -1))[..., : cache.head_dim]
    scales = heads[..., split:].view(torch.float32).unflatten(2, (2, -1)) if layout.quantized else elements[..., 0]
    return elements, scales


def _store(keys: Tensor, values: Tensor, cache: LayerCache, rows: PagedRows) -> None:
    elements, scales = _views(cache, rows)
    blocks, offsets = rows.tables[rows.starts_of(cache) + rows.indexes // BLOCK_TOKENS], rows.indexes % BLOCK_TOKENS
    for kind, data in ((_KEYS, keys), (_VALUES, values)):
        if rows.layout.quantized:
            scale = (data.float().abs().amax(-1) / 127).clamp(min=1e-30)
            scales[blocks, :, kind, offsets] = scale
            data = (data / scale[..., None]).round()
        elements[blocks, :, kind, offsets] = data.to(elements.dtype)


def _load(kind: int, table: Tensor, cache: LayerCache, rows: PagedRows) -> Tensor:
    elements, scales = _views(cache, rows)
    data = elements[table, :, kind].float()
    if rows.layout.quantized:
        data = data * scales[table, :, kind, :, None]
    return data.transpose(0, 1).flatten(1, 2)
