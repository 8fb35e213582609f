"""Replays work as a CUDA graph, captured at start for each of a few row counts."""

import bisect
import contextlib
from collections.abc import Callable
from typing import Generic

import torch
from torch import Tensor

from engine_service.kernels.interface import Kernels, Layers, T
from engine_service.kernels.paging import RowBuffers


def row_buckets(max_rows: int) -> list[int]:
    """Powers of two and points between them, closer together once padding costs arithmetic."""
    sizes = {1, 2, 4, 8, 16, 24, 32, 48, 64, 96}
    size = 128
    while size < max_rows:
        sizes |= {size * quarters // 4 for quarters in (4, 5, 6, 7)}
        size *= 2
    return sorted({size for size in sizes if size < max_rows} | {max_rows})


class Graphs(Generic[T]):
    """What `Kernels.record` gives on a GPU."""

    def __init__(self, work: Callable[[int], T], max_rows: int) -> None:
        self._buckets = row_buckets(max_rows)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, T]] = {}
        memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        # Largest first, so that the smaller graphs fit in its memory. The buffers hold only padding yet.
        with torch.cuda.stream(stream):
            for size in reversed(self._buckets):
                work(size)  # Compiles the kernels, which capturing forbids.
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(memory)
                try:
                    self._graphs[size] = graph, work(size)
                except BaseException:
                    # While a capture is open, every other use of the device fails, and hides this error.
                    with contextlib.suppress(RuntimeError):
                        graph.capture_end()
                    raise
                graph.capture_end()
        stream.synchronize()

    def __call__(self, rows: int) -> T:
        graph, result = self._graphs[self._buckets[bisect.bisect_left(self._buckets, rows)]]
        graph.replay()
        return result


class GraphedStep:
    def __init__(self, kernels: Kernels, layers: Layers, buffers: RowBuffers, width: int) -> None:
        hidden = self._hidden = torch.zeros(buffers.max_rows, width, dtype=kernels.dtype, device=buffers.pool.device)
        self._graphs = Graphs(lambda rows: layers(kernels, hidden[:rows], buffers.rows(rows)), buffers.max_rows)

    def __call__(self, hidden: Tensor) -> Tensor:
        rows = hidden.shape[0]
        self._hidden[:rows] = hidden
        return self._graphs(rows)[:rows]
