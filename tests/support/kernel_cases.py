"""Inputs for the operators, which give the same values on any backend."""

import dataclasses

import torch

from engine_service.cache.lane import Lane
from engine_service.cache.pool import BlockPool, Storage
from engine_service.cache.prompt import Prompt
from engine_service.cache.sequence import SequenceSet
from engine_service.kernels.attention import Attention
from engine_service.kernels.layout import KVLayout, LayerCache
from engine_service.kernels.operands import Activation, Norm
from engine_service.kernels.paging import RowBuffers
from engine_service.runtime.packing import pack
from engine_service.scheduling.job import Job
from engine_service.scheduling.plan import Chunk

_BLOCKS, _TOKENS = 320, 1536

LINEAR_CASES = {
    "plain": {},
    "gated": {"activation": Activation.SILU, "gated": True, "norm": "rms"},
    "gated with bias": {"activation": Activation.GELU_TANH, "gated": True, "bias": True, "stored": torch.float16},
    "layer norm": {"activation": Activation.GELU, "norm": "layer", "bias": True, "stored": torch.float32},
    "residual": {"residual": True},
    "capped": {"activation": Activation.TANH, "norm": "rms"},
    "relu": {"activation": Activation.RELU, "residual": True, "bias": True},
}
ATTENTION_CASES = {
    "grouped": {"heads": 6, "kv_heads": 2, "head_dim": 64, "rotates": True},
    "odd width": {"heads": 7, "kv_heads": 1, "head_dim": 22, "rotates": True, "norms": True},
    "window and cap": {"heads": 2, "kv_heads": 1, "head_dim": 80, "window": 19, "soft_cap": 1.5},
    "distance bias": {"heads": 2, "kv_heads": 2, "head_dim": 10, "biased": True},
    "encoder": {"heads": 1, "kv_heads": 1, "head_dim": 16, "biased": True, "causal": False},
    "cross": {"heads": 2, "kv_heads": 2, "head_dim": 24, "causal": False, "reads_source": True},
}


def _values(*shape, seed):
    """Exact in bfloat16, so that every precision starts from the same numbers."""
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).bfloat16().float()


def _norm(kernels, width, kind, seed):
    weight, bias = (_values(width, seed=seed + offset).to(kernels.device) * 0.2 for offset in (0, 1))
    return Norm(weight + 1, 1e-5, bias if kind == "layer" else None, centered=kind == "layer")


def run_linear(
    kernels, rows, inputs=77, outputs=43, *, activation=Activation.NONE, gated=False, bias=False, norm=None,
    residual=False, stored=torch.bfloat16,
):  # fmt: skip
    """`rows` picks from a fixed set of inputs."""
    width = outputs * (1 + gated)
    weight = (_values(width, inputs, seed=1) / 8).to(stored)
    layer = kernels.pack(weight, _values(width, seed=2) if bias else None, activation, gated)
    x, added = (_values(300, size, seed=size)[rows].to(kernels.device, kernels.dtype) for size in (inputs, outputs))
    return kernels.linear(x, layer, norm and _norm(kernels, inputs, norm, 3), added if residual else None).float().cpu()


def run_normalize(kernels, rows, width, kind):
    x, added = (_values(300, width, seed=seed)[rows].to(kernels.device, kernels.dtype) for seed in (1, 2))
    return kernels.normalize(x, _norm(kernels, width, kind, 3), added).float().cpu()


def run_attention(
    kernels, lengths, steps, *, heads, kv_heads, head_dim, window=0, quantized=False, rotates=False, norms=False,
    biased=False, kv_type=None, **values,
):  # fmt: skip
    """Each step lists how far each sequence gets. Returns each sequence's results."""
    cache, dim, device = LayerCache(kv_heads, head_dim, window), head_dim, kernels.device
    attention = Attention(cache, heads, scale=dim**-0.5, **values)
    if rotates:
        angles = _values(_TOKENS, dim // 2, seed=4).to(device)
        attention = dataclasses.replace(attention, rotation=torch.cat([angles.cos(), angles.sin()], dim=1))
    if norms:
        query_norm, key_norm = (_norm(kernels, dim, "rms", seed) for seed in (5, 7))
        attention = dataclasses.replace(attention, query_norm=query_norm, key_norm=key_norm)
    if biased:
        bias = _values(heads, 19, seed=9)[:, torch.arange(-16, 35).clamp(0, 18)]
        attention = dataclasses.replace(attention, distance_bias=bias.to(device).contiguous())

    # Other layers put it inside a block and, if it has a window, in the second table.
    others = [LayerCache(kv_heads, dim), LayerCache(kv_heads, dim), LayerCache(kv_heads, dim, window)]
    layout = KVLayout([*others, cache], torch.int8 if quantized else kv_type or kernels.dtype)
    # All ones is NaN in every float type, so reading what was never written shows.
    pool = torch.full((_BLOCKS, layout.block_bytes), 255, dtype=torch.uint8, device=device)
    buffers = RowBuffers(layout, pool, _TOKENS, _TOKENS)
    lane = Lane(BlockPool(_BLOCKS, Storage()), _TOKENS, _TOKENS, layout.windows)
    lane.encoder = Lane(lane.pool, 512, 512, indivisible=True)

    def load(chunks):
        return buffers.rows(pack(chunks, buffers, lambda rows: kernels.tile_rows(heads // kv_heads, rows)).rows)

    job, source = Job(SequenceSet()), Prompt([0] * 45) if attention.reads_source else None
    opened = [job.sequences.open(lane, Prompt([0] * length, source=source)) for length in lengths]
    job.want(opened, keep=1)
    assert job.reserve(spare=0)
    if source:
        kv = _values(45, 2 * kv_heads * dim, seed=10).to(device, kernels.dtype)
        kernels.store_kv(kv, cache, load([Chunk(opened[0].source, 0, 45, 0)]))
    width = attention.input_width
    inputs = {sequence: _values(len(sequence.tokens), width, seed=len(sequence.tokens)) for sequence in opened}
    results = {sequence: [] for sequence in opened}
    for before, after in zip([[0] * len(lengths), *steps], steps, strict=False):
        chunks = [Chunk(*part, 0) for part in zip(opened, before, after, strict=True) if part[1] < part[2]]
        qkv = torch.cat([inputs[chunk.sequence][chunk.start : chunk.end] for chunk in chunks]).to(device, kernels.dtype)
        parts = kernels.attention(qkv, attention, load(chunks)).split([chunk.end - chunk.start for chunk in chunks])
        for chunk, part in zip(chunks, parts, strict=True):
            results[chunk.sequence].append(part.float().cpu())
            chunk.sequence.advance(chunk.end)
            # What has left the window is as good as never written.
            held = {block for table in chunk.sequence.tables for block in table.blocks}
            chunk.sequence.slide(keep=0)
            pool[list(held.difference(*(table.blocks for table in chunk.sequence.tables)))] = 255
    return [torch.cat(parts) for parts in results.values()]


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())
