"""Replays a model's layers as a CUDA graph, captured at start for each of a few row counts."""

import bisect

import torch
from torch import Tensor

from engine_service.kernels.interface import Kernels, Layers
from engine_service.kernels.paging import RowBuffers


def row_buckets(max_rows: int) -> list[int]:
    """Powers of two and points between them, closer together once padding costs arithmetic."""
    sizes = {1, 2, 4, 8, 16, 24, 32, 48, 64, 96}
    size = 128
    while size < max_rows:
        sizes |= {size * quarters // 4 for quarters in (4, 5, 6, 7)}
        size *= 2
    return sorted({size for size in sizes if size < max_rows} | {max_rows})


class GraphedStep:
    def __init__(self, kernels: Kernels, layers: Layers, buffers: RowBuffers, width: int) -> None:
        self._buckets = row_buckets(buffers.max_rows)
        self._hidden = torch.zeros(buffers.max_rows, width, dtype=kernels.dtype, device=buffers.pool.device)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        # Largest first, so that the smaller graphs fit in its memory. The buffers hold only padding yet.
        with torch.cuda.stream(stream):
            for size in reversed(self._buckets):
                hidden, rows, graph = self._hidden[:size], buffers.rows(size), torch.cuda.CUDAGraph()
                layers(kernels, hidden, rows)  # Compiles the kernels, which capturing forbids.
                graph.capture_begin(memory)
                result = layers(kernels, hidden, rows)
                graph.capture_end()
                self._graphs[size] = graph, result
        stream.synchronize()

    def __call__(self, hidden: Tensor) -> Tensor:
        rows = hidden.shape[0]
        graph, result = self._graphs[self._buckets[bisect.bisect_left(self._buckets, rows)]]
        self._hidden[:rows] = hidden
        graph.replay()
        return result[:rows]
