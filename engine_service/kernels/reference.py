"""The operators in plain torch. The other backends are tested against these."""

import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from engine_service.cache.pool import BLOCK_TOKENS
from engine_service.kernels.interface import Activation, Attention, Kernels, Linear, Norm
from engine_service.kernels.paging import PagedRows

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.NONE: lambda x: x,
    Activation.RELU: F.relu,
    Activation.SILU: F.silu,
    Activation.GELU: F.gelu,
    Activation.GELU_TANH: lambda x: F.gelu(x, approximate="tanh"),
}
_KEYS, _VALUES = 0, 1


class ReferenceKernels(Kernels):
    name = "reference"

    def __init__(self, device: str = "cpu", dtype: torch.dtype = torch.float32) -> None:
        self.device, self.dtype = torch.device(device), dtype

    def linear(self, x: Tensor, layer: Linear, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        y = F.linear(x if norm is None else self.normalize(x, norm), layer.weight, layer.bias)
        activation = _ACTIVATIONS[layer.activation]
        y = activation(y[:, : layer.out_features]) * y[:, layer.out_features :] if layer.gated else activation(y)
        return y if residual is None else residual + y

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        wide = x.float()
        if norm.centered:
            wide = wide - wide.mean(-1, keepdim=True)
        wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps) * norm.weight
        return (wide if norm.bias is None else wide + norm.bias).to(x.dtype)

    def paged_attention(self, qkv: Tensor, attention: Attention, rows: PagedRows) -> Tensor:
        heads = qkv.unflatten(1, (-1, attention.head_dim))
        queries = self._prepare(heads[:, : attention.heads], attention.query_norm, attention, rows)
        if attention.reads_source:
            starts, lengths = rows.source_starts, rows.source_lengths
        else:
            starts, lengths = rows.table_starts, rows.lengths
            keys, values = heads[:, attention.heads :].chunk(2, dim=1)
            _store(self._prepare(keys, attention.key_norm, attention, rows), values, attention.layer, rows)
        results, first = [], 0
        for (start, length), run in itertools.groupby(zip(starts.tolist(), lengths.tolist(), strict=True)):
            last = first + len(list(run))
            table = rows.tables[start : start + -(-length // BLOCK_TOKENS)]
            keys, values = (_load(kind, table, attention.layer, rows)[:, :length] for kind in (_KEYS, _VALUES))
            results.append(_attend(queries[first:last].float(), rows.indexes[first:last], keys, values, attention))
            first = last
        return torch.cat(results).to(qkv.dtype)

    def store_kv(self, kv: Tensor, layer: int, rows: PagedRows) -> None:
        keys, values = kv.unflatten(1, (-1, rows.layout.head_dim)).chunk(2, dim=1)
        _store(keys, values, layer, rows)

    def _prepare(self, heads: Tensor, norm: Norm | None, attention: Attention, rows: PagedRows) -> Tensor:
        if norm is not None:
            heads = self.normalize(heads, norm)
        if attention.rotation is None:
            return heads
        cos, sin = attention.rotation[rows.positions, None].chunk(2, dim=-1)
        low, high = heads.chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(heads.dtype)


def _attend(queries: Tensor, indexes: Tensor, keys: Tensor, values: Tensor, attention: Attention) -> Tensor:
    group = attention.heads // attention.kv_heads
    scores = queries.transpose(0, 1) @ keys.repeat_interleave(group, 0).mT * attention.scale
    if attention.soft_cap:
        scores = torch.tanh(scores / attention.soft_cap) * attention.soft_cap
    distances = torch.arange(keys.shape[1], device=keys.device) - indexes[:, None]
    if attention.distance_bias is not None:
        reach = attention.distance_bias.shape[1] // 2
        scores = scores + attention.distance_bias[:, distances.clamp(-reach, reach) + reach]
    if attention.causal:
        scores = scores.masked_fill(distances > 0, -torch.inf)
    if attention.window:
        scores = scores.masked_fill(distances <= -attention.window, -torch.inf)
    return (scores.softmax(-1) @ values.repeat_interleave(group, 0)).transpose(0, 1).flatten(1)


def _views(layer: int, rows: PagedRows) -> tuple[Tensor, Tensor]:
    """Elements as [blocks, kv_heads, 2, tokens, head_dim], and scales as [blocks, kv_heads, 2, tokens] if int8."""
    layout = rows.layout
    heads = rows.pool.unflatten(1, (layout.layers, layout.kv_heads, -1))[:, layer]
    split = 2 * BLOCK_TOKENS * layout.padded_dim * layout.dtype.itemsize
    elements = heads[..., :split].view(layout.dtype).unflatten(2, (2, BLOCK_TOKENS, -1))[..., : layout.head_dim]
    scales = heads[..., split:].view(torch.float32).unflatten(2, (2, -1)) if layout.quantized else elements[..., 0]
    return elements, scales


def _store(keys: Tensor, values: Tensor, layer: int, rows: PagedRows) -> None:
    elements, scales = _views(layer, rows)
    blocks, offsets = rows.tables[rows.table_starts + rows.indexes // BLOCK_TOKENS], rows.indexes % BLOCK_TOKENS
    for kind, data in ((_KEYS, keys), (_VALUES, values)):
        if rows.layout.quantized:
            scale = (data.float().abs().amax(-1) / 127).clamp(min=1e-30)
            scales[blocks, :, kind, offsets] = scale
            data = (data / scale[..., None]).round()
        elements[blocks, :, kind, offsets] = data.to(elements.dtype)


def _load(kind: int, table: Tensor, layer: int, rows: PagedRows) -> Tensor:
    elements, scales = _views(layer, rows)
    data = elements[table, :, kind].float()
    if rows.layout.quantized:
        data = data * scales[table, :, kind, :, None]
    return data.transpose(0, 1).flatten(1, 2)
