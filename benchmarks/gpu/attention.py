"""Times one layer's attention with other tiles and splits than its own, to show which of them should change."""

from collections.abc import Callable
from unittest import mock

import torch
import triton.testing

from benchmarks.gpu.bench import DEVICE, ON_GPU, Bench, seconds_of
from engine_service.cache.lane import Lane
from engine_service.cache.pool import BlockPool, Storage, blocks_for
from engine_service.cache.prompt import Prompt
from engine_service.cache.sequence_set import SequenceSet
from engine_service.kernels.attention import Attention
from engine_service.kernels.cuda import attention as paged
from engine_service.kernels.cuda.kernels import CudaKernels
from engine_service.kernels.layout import KVLayout, LayerCache
from engine_service.kernels.paging import RowBuffers
from engine_service.runtime.packing import pack
from engine_service.scheduling.job import Job
from engine_service.scheduling.plan import Chunk

# As in the 8B shape.
_HEADS, _KV_HEADS, _HEAD_DIM = (32, 8, 128) if ON_GPU else (1, 1, 16)
# Sequences, the length of each, and how many of its tokens are in the step.
_PREFILLS = [(16, 128, 128), (1, 2048, 2048), (1, 16384, 2048)] if ON_GPU else [(1, 20, 20)]
_DECODES = [(1, 256, 1), (1, 4096, 1), (1, 32768, 1), (8, 4096, 1), (64, 2048, 1)] if ON_GPU else [(1, 20, 1)]
_TILES = (64, 128)
# Splits, and the keys of a span.
_SPLITS = [(1, 1024), (4, 512), (8, 256), (16, 128), (32, 128), (64, 64)] if ON_GPU else [(2, 64)]


def measure(bench: Bench) -> None:
    dtype = torch.bfloat16 if ON_GPU else torch.float32
    usual, fixed = (CudaKernels(dtype, deterministic=each, device=DEVICE) for each in (False, True))
    for shape in (*_DECODES, *_PREFILLS):
        label = "{} sequences of {}, {} new".format(*shape)
        bench.report(f"{label}, µs", _microseconds(usual, *shape))
        bench.report(f"{label}, deterministic, µs", _microseconds(fixed, *shape))
        for tile in _TILES if shape in _PREFILLS else ():
            with mock.patch.object(paged, "LARGE_TILE", tile):
                bench.report(f"{label}, tiles of {tile} queries, µs", _microseconds(usual, *shape))
        for splits, span in _SPLITS if shape in _DECODES else ():
            with mock.patch.object(paged, "_SPLITS", {2**20: (splits, span)}):
                bench.report(f"{label}, {splits} splits with spans of {span}, µs", _microseconds(usual, *shape))
    for shape in _PREFILLS:
        count, length, new = shape
        if length == new:
            bench.report("{} sequences of {}, {} new, torch's SDPA, µs".format(*shape), _sdpa(dtype, count, length))


def _microseconds(kernels: CudaKernels, count: int, length: int, new: int) -> float:
    cache, blocks = LayerCache(_KV_HEADS, _HEAD_DIM), count * blocks_for(length)
    layout, attention = KVLayout([cache], kernels.dtype), Attention(cache, _HEADS, scale=_HEAD_DIM**-0.5)
    pool = torch.randn(blocks, layout.block_bytes // kernels.dtype.itemsize, dtype=kernels.dtype, device=DEVICE)
    lane, job = Lane(BlockPool(blocks, Storage()), count * new, length, layout.windows), Job(SequenceSet())
    sequences = [job.sequences.open(lane, Prompt([0] * length)) for _ in range(count)]
    job.want(sequences, keep=1)
    job.reserve(spare=0)
    buffers = RowBuffers(layout, pool.view(torch.uint8), count * new, blocks)
    chunks = [Chunk(sequence, length - new, length, 0) for sequence in sequences]
    rows = buffers.rows(pack(chunks, buffers, lambda rows: kernels.tile_rows(_HEADS // _KV_HEADS, rows)).rows)
    qkv = torch.randn(count * new, attention.input_width, dtype=kernels.dtype, device=DEVICE)
    return _timed(lambda: kernels.attention(qkv, attention, rows))


def _sdpa(dtype: torch.dtype, count: int, length: int) -> float:
    heads = [torch.randn(count, each, length, _HEAD_DIM, dtype=dtype, device=DEVICE) for each in (_HEADS, _KV_HEADS)]
    attend = torch.nn.functional.scaled_dot_product_attention
    return _timed(lambda: attend(heads[0], heads[1], heads[1], is_causal=True, enable_gqa=True))


def _timed(work: Callable[[], object]) -> float:
    """In a graph, as the engine runs it. Keys that fit in the GPU's L2 cache stay there, unlike in a real step."""
    return float(
        triton.testing.do_bench_cudagraph(work, return_mode="median") * 1e3 if ON_GPU else seconds_of(work) * 1e6
    )
