"""Attention over the pool's blocks."""

import itertools

import torch
from torch import Tensor

from engine_service.cache.pool import BLOCK_TOKENS, blocks_for
from engine_service.kernels.attention import Attention
from engine_service.kernels.latent import absorb_key_projection, project_values
from engine_service.kernels.layout import LayerCache
from engine_service.kernels.operands import Norm
from engine_service.kernels.paging import PagedRows
from engine_service.kernels.reference.rowwise import normalize

_KEYS, _VALUES = 0, 1


def attend(qkv: Tensor, attention: Attention, rows: PagedRows) -> Tensor:
    cache = attention.cache
    queries, keys, values = prepare_heads(qkv, attention, rows)
    if attention.stores:
        _store(keys, values, cache, rows)
    if not attention.heads:
        return qkv[:, :0]
    key_ends = rows.key_ends if attention.looks_ahead_in_spans else rows.indexes + 1
    starts, lengths = attention.tables_of(rows)
    results, first = [], 0
    for (start, length), run in itertools.groupby(zip(starts.tolist(), lengths.tolist(), strict=True)):
        own = slice(first, first + len(list(run)))
        # The table has no blocks behind the window of the first of these rows.
        skipped = max(int(rows.indexes[first]) + 1 - cache.window, 0) // BLOCK_TOKENS if cache.window else 0
        table, origin = rows.tables[start + skipped : start + blocks_for(length)], skipped * BLOCK_TOKENS
        keys = _load(_KEYS, table, cache, rows)[:, : length - origin]
        values = keys if cache.latent_dim else _load(_VALUES, table, cache, rows)[:, : length - origin]
        places = rows.indexes[own] - origin, key_ends[own] - origin
        results.append(_attend_to(queries[own].float(), *places, keys, values[..., : cache.value_dim], attention))
        first = own.stop
    return project_values(torch.cat(results).to(qkv.dtype), attention)


def prepare_heads(qkv: Tensor, attention: Attention, rows: PagedRows) -> tuple[Tensor, Tensor, Tensor]:
    """The rows' queries, keys and values, normed and rotated, as [rows, heads, head_dim]. Any may have no heads."""
    kv_heads = attention.cache.kv_heads
    heads = absorb_key_projection(qkv, attention).unflatten(1, (-1, attention.cache.head_dim))
    queries, stored = heads.tensor_split([attention.heads], dim=1)
    if attention.heads:
        queries = _rotated(_normed(queries, attention.query_norm), attention, rows)
    if not attention.stores:
        return queries, stored, stored
    keys = _rotated(_normed(stored[:, :kv_heads], attention.key_norm), attention, rows)
    return queries, keys, _normed(stored[:, -kv_heads:], attention.value_norm)


def store_kv(kv: Tensor, cache: LayerCache, rows: PagedRows) -> None:
    keys, values = kv.unflatten(1, (-1, cache.head_dim)).chunk(2, dim=1)
    _store(keys, values, cache, rows)


def _normed(heads: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return heads
    normed, rest = heads.tensor_split([len(norm.weight)], dim=-1)
    return torch.cat([normalize(normed, norm), rest], dim=-1)


def _rotated(heads: Tensor, attention: Attention, rows: PagedRows) -> Tensor:
    if attention.rotation is None:
        return heads
    angles = attention.rotation[rows.positions]
    if attention.rotation_axes is not None:
        for axis, positions in enumerate((rows.height_positions, rows.width_positions), 1):
            angles = torch.where(attention.rotation_axes.repeat(2) == axis, attention.rotation[positions], angles)
    cos, sin = angles[:, None].chunk(2, dim=-1)
    first = attention.cache.latent_dim
    before, part, after = heads.tensor_split([first, first + attention.rotated_dim], dim=-1)
    low, high = (part[..., ::2], part[..., 1::2]) if attention.rotates_neighbours else part.chunk(2, dim=-1)
    turned = low * cos - high * sin, high * cos + low * sin
    part = torch.stack(turned, dim=-1 if attention.rotates_neighbours else -2).flatten(-2)
    return torch.cat([before, part.to(heads.dtype), after], dim=-1)


def _attend_to(
    queries: Tensor, indexes: Tensor, key_ends: Tensor, keys: Tensor, values: Tensor, attention: Attention
) -> Tensor:
    weights = attention_weights(queries, indexes, key_ends, keys, attention)
    return (weights @ values.repeat_interleave(attention.heads // len(values), 0)).transpose(0, 1).flatten(1)


def attention_weights(queries: Tensor, indexes: Tensor, key_ends: Tensor, keys: Tensor, attention: Attention) -> Tensor:
    """[heads, queries, keys], of one sequence's keys as [kv_heads, keys, head_dim]."""
    group = attention.heads // attention.cache.kv_heads
    scores = queries.transpose(0, 1) @ keys.repeat_interleave(group, 0).mT * attention.scale
    if attention.soft_cap:
        scores = torch.tanh(scores / attention.soft_cap) * attention.soft_cap
    distances = torch.arange(keys.shape[1], device=keys.device) - indexes[:, None]
    if attention.distance_bias is not None:
        reach = attention.distance_bias.shape[1] // 2
        scores = scores + attention.distance_bias[:, distances.clamp(-reach, reach) + reach]
    if attention.causal:
        scores = scores.masked_fill(distances >= (key_ends - indexes)[:, None], -torch.inf)
    if attention.cache.window:
        scores = scores.masked_fill(distances <= -attention.cache.window, -torch.inf)
    if attention.sinks is not None:
        scores = torch.cat([scores, attention.sinks[:, None, None].expand(-1, len(queries), 1)], dim=-1)
    return scores.softmax(-1)[..., : keys.shape[1]]


def _views(cache: LayerCache, rows: PagedRows) -> tuple[Tensor, Tensor]:
    """Elements as [blocks, kv_heads, parts, tokens, head_dim] and, if they are int8, a scale for each token."""
    layout, offset = rows.layout, rows.layout.places[cache].offset
    heads = rows.pool[:, offset : offset + cache.kv_heads * layout.head_bytes(cache)].unflatten(1, (cache.kv_heads, -1))
    split = cache.parts * BLOCK_TOKENS * cache.padded_dim * layout.dtype.itemsize
    elements = heads[..., :split].view(layout.dtype).unflatten(2, (cache.parts, BLOCK_TOKENS, -1))
    scales = heads[..., split:].view(torch.float32).unflatten(2, (cache.parts, -1)) if layout.quantized else elements
    return elements[..., : cache.head_dim], scales


def _store(keys: Tensor, values: Tensor, cache: LayerCache, rows: PagedRows) -> None:
    elements, scales = _views(cache, rows)
    blocks, offsets = rows.tables[rows.starts_of(cache) + rows.indexes // BLOCK_TOKENS], rows.indexes % BLOCK_TOKENS
    for kind, data in ((_KEYS, keys), (_VALUES, values))[: cache.parts]:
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
