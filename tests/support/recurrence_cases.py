"""Inputs for convolutions and scans, which give the same values on any backend."""

import torch

from engine_service.cache.lane import Lane
from engine_service.cache.pool import BlockPool, Storage
from engine_service.cache.prompt import Prompt
from engine_service.cache.sequence_set import SequenceSet
from engine_service.kernels.layout import KVLayout, LayerCache, LayerState
from engine_service.kernels.operands import Activation, Norm
from engine_service.kernels.paging import RowBuffers
from engine_service.kernels.recurrence import Convolution, Rule, Scan
from engine_service.runtime.packing import pack
from engine_service.scheduling.job import Job
from engine_service.scheduling.plan import Chunk

_BLOCKS = 200


def _values(*shape, seed, device="cpu"):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).to(device)


def _convolution(device, taps, channels, passed, activation=Activation.NONE):
    bias = _values(channels, seed=2, device=device) if activation else None
    return Convolution(_values(taps, channels, seed=1, device=device), bias, activation), channels + passed


def scan_case(device, rule, heads, groups, key_dim, value_dim):
    rate, step_bias, skip, weight = (
        _values(size, seed=seed, device=device) for seed, size in enumerate([heads] * 3 + [value_dim])
    )
    more = {"norm": Norm(weight, 1e-6)} if rule is Rule.DELTA else {"skip": skip, "step_limits": (0.05, 1.5)}
    scan = Scan(rule, heads, groups, key_dim, value_dim, -0.2 * rate.abs(), step_bias - 1, **more)
    return scan, sum(scan.input_widths)


# From a device: the operator's argument, and the width of its rows.
RECURRENCE_CASES = {
    "short convolution": lambda device: _convolution(device, 3, 43, 0),
    "convolution of some channels": lambda device: _convolution(device, 4, 550, 9, Activation.SILU),
    "delta rule": lambda device: scan_case(device, Rule.DELTA, 4, 2, 22, 37),
    "mamba": lambda device: scan_case(device, Rule.MAMBA, 3, 1, 16, 10),
}


def run_recurrence(kernels, case, lengths, steps):
    """Each step lists how far each sequence gets, and may be before the last. Returns each sequence's results."""
    operand, width = case(kernels.device)
    operator = kernels.scan if isinstance(operand, Scan) else kernels.convolve
    # Another layer's state puts this one's inside its blocks.
    layout = KVLayout([LayerCache(4, 16)], torch.float32, [LayerState(1, 1600), operand.state])
    # All ones is NaN, so reading what was never written shows.
    pool = torch.full((_BLOCKS, layout.block_bytes), 255, dtype=torch.uint8, device=kernels.device)
    buffers = RowBuffers(layout, pool, 256, 1024)
    lane = Lane(BlockPool(_BLOCKS, Storage()), 256, 256, state_blocks=layout.state_blocks)
    job = Job(SequenceSet())
    opened = [job.sequences.open(lane, Prompt([0] * length)) for length in lengths]
    inputs = {sequence: _values(len(sequence.tokens), width, seed=len(sequence.tokens)) for sequence in opened}
    results = {sequence: torch.empty(0) for sequence in opened}
    for ends in steps:
        for sequence, end in zip(opened, ends, strict=True):
            if end < sequence.cached:
                sequence.rewind(end)
        job.want([sequence for sequence, end in zip(opened, ends, strict=True) if sequence.cached < end], keep=1)
        assert job.reserve(spare=0)
        chunks = [Chunk(sequence, sequence.cached, ends[opened.index(sequence)], 0) for sequence in job.wanted]
        x = torch.cat([inputs[chunk.sequence][chunk.start : chunk.end] for chunk in chunks])
        rows = buffers.rows(pack(chunks, buffers, lambda _: 0).rows)
        y = operator(x.to(kernels.device, kernels.dtype), operand, rows).float().cpu()
        for chunk, part in zip(chunks, y.split([chunk.end - chunk.start for chunk in chunks]), strict=True):
            results[chunk.sequence] = torch.cat([results[chunk.sequence][: chunk.start], part])
            chunk.sequence.advance(chunk.end)
    return list(results.values())
