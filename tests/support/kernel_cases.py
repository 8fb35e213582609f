"""Inputs for the operators, which give the same values on any backend."""

import dataclasses

import numpy as np
import torch

from engine_service.cache.lane import Lane
from engine_service.cache.pool import BlockPool, Storage
from engine_service.cache.prompt import Prompt, Span
from engine_service.cache.sequence_set import SequenceSet
from engine_service.kernels.attention import Attention, UpProjections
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
    "sinks, partly rotated": {"heads": 4, "kv_heads": 2, "head_dim": 22, "rotates": 10, "norms": True, "sinks": True},
    "three axes": {"heads": 2, "kv_heads": 1, "head_dim": 40, "rotates": 36, "axes": True},
    "spans": {"heads": 3, "kv_heads": 1, "head_dim": 12, "window": 19, "spans": [(2, 9), (11, 26), (40, 28)]},
    "wide and shared": {"heads": 2, "kv_heads": 1, "head_dim": 512, "rotates": True, "norms": True}
    | {"keys_as_values": True, "shares_keys": True},
    "latent": {"heads": 5, "kv_heads": 1, "head_dim": 81, "latent_dim": 75, "rotates": 6, "norms": True}
    | {"rotates_neighbours": True},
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


def make_attention(
    kernels, cache, heads, *, rotates=False, axes=False, norms=False, biased=False, sinks=False, **values
):
    """`rotates` is a width, or True for a whole head."""
    device = kernels.device
    if rotates:
        angles = _values(_TOKENS, (cache.head_dim if rotates is True else rotates) // 2, seed=4).to(device)
        values["rotation"] = torch.cat([angles.cos(), angles.sin()], dim=1)
    if axes:
        values["rotation_axes"] = torch.arange(rotates // 2, dtype=torch.int32, device=device) % 4 % 3
    if norms:
        values["key_norm"] = _norm(kernels, cache.value_dim, "rms", 7)
        values["query_norm"] = None if cache.latent_dim else _norm(kernels, cache.head_dim, "rms", 5)
        values["value_norm"] = _norm(kernels, cache.head_dim, "rms", 11) if values.get("keys_as_values") else None
    if biased:
        bias = _values(heads, 19, seed=9)[:, torch.arange(-16, 35).clamp(0, 18)]
        values["distance_bias"] = bias.to(device).contiguous()
    if sinks:
        values["sinks"] = 2 * _values(heads, seed=13).to(device)
    if cache.latent_dim:
        shapes = (heads, 14, cache.latent_dim), (heads, cache.latent_dim, 19)
        weights = (_values(*shape, seed=14).to(device, kernels.dtype) / 4 for shape in shapes)
        values["up_projections"] = UpProjections(*weights)
    return Attention(cache, heads, scale=cache.head_dim**-0.5, **values)


def _prompt(length, source, spans, axes):
    whole = (Span(offset, rows, np.zeros(rows), is_bidirectional=True) for offset, rows in spans)
    prompt = Prompt([0] * length, spans=[span for span in whole if span.end <= length], source=source)
    if axes:
        prompt.positions, *prompt.spatial_positions = ([row // run for row in range(length)] for run in (7, 3, 2))
    return prompt


def _attend(kernels, qkv, attention, rows):
    """For an attention that shares keys, one with no heads stores them first."""
    if attention.shares_keys:
        qkv, kv = qkv.tensor_split([attention.input_width], dim=1)
        kernels.attention(kv, dataclasses.replace(attention, heads=0, shares_keys=False, up_projections=None), rows)
    attention.check(qkv)
    return kernels.attention(qkv, attention, rows)


def run_attention(
    kernels, lengths, steps, *, heads, kv_heads, head_dim, window=0, latent_dim=0, quantized=False, kv_type=None,
    spans=(), **values,
):  # fmt: skip
    """Each step lists how far each sequence gets. Returns each sequence's results. A span is an offset and a length."""
    cache, dim, device = LayerCache(kv_heads, head_dim, window, latent_dim), head_dim, kernels.device
    attention = make_attention(kernels, cache, heads, looks_ahead_in_spans=bool(spans), **values)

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
    opened = [job.sequences.open(lane, _prompt(length, source, spans, values.get("axes"))) for length in lengths]
    job.want(opened, keep=1)
    assert job.reserve(spare=0)
    if source:
        kv = _values(45, 2 * kv_heads * dim, seed=10).to(device, kernels.dtype)
        kernels.store_kv(kv, cache, load([Chunk(opened[0].source, 0, 45, 0)]))
    width = dataclasses.replace(attention, shares_keys=False).input_width
    inputs = {sequence: _values(len(sequence.tokens), width, seed=len(sequence.tokens)) for sequence in opened}
    results = {sequence: [] for sequence in opened}
    for before, after in zip([[0] * len(lengths), *steps], steps, strict=False):
        chunks = [Chunk(*part, 0) for part in zip(opened, before, after, strict=True) if part[1] < part[2]]
        qkv = torch.cat([inputs[chunk.sequence][chunk.start : chunk.end] for chunk in chunks]).to(device, kernels.dtype)
        counts = [chunk.end - chunk.start for chunk in chunks]
        parts = _attend(kernels, qkv, attention, load(chunks)).split(counts)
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
