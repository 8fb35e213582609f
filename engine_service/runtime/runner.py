"""Runs one step of one stack over the uncached tokens of many sequences."""

from collections.abc import Callable

import torch
from torch import Tensor

from engine_service.cache.lane import Lane
from engine_service.kernels.interface import Kernels, Step
from engine_service.kernels.paging import RowBuffers
from engine_service.models.base import Stack
from engine_service.models.pooling import Pooler, Rows
from engine_service.runtime.embedding import Embedder
from engine_service.runtime.packing import pack
from engine_service.scheduling.plan import Chunk


class Runner:
    def __init__(
        self, stack: Stack, kernels: Kernels, lane: Lane, buffers: RowBuffers, step: Step, pooler: Pooler | None = None
    ) -> None:
        """With a `pooler`, what stands for a sequence's logits is its one pooled row."""
        self._pooler = pooler
        self._stack, self._kernels, self._buffers, self._step = stack, kernels, buffers, step
        self._embedder = Embedder(stack, lane)
        attentions = stack.dry_run().attentions
        self._queries_a_head = max((each.heads // each.cache.kv_heads for each in attentions), default=1)

    def launch(
        self, chunks: list[Chunk], before_wait: Callable[[], None] = lambda: None, ahead: Tensor | None = None
    ) -> Tensor | None:
        """Returns the logits of the rows that asked for them, in order. A GPU has yet to compute them.

        `before_wait` is called before anything that keeps this thread for long: media, and a CPU's kernels.
        A token of -1 - n stands for `ahead[n]`, which the host has not seen yet.
        """
        fields = self._buffers.fields
        rows, wanted = pack(chunks, self._buffers, lambda rows: self._kernels.tile_rows(self._queries_a_head, rows))
        tokens = fields["tokens"][:rows]
        if ahead is not None:
            tokens.copy_(torch.where(tokens < 0, ahead[(-1 - tokens).clamp_(min=0)], tokens))
        hidden = self._embedder.embed(chunks, tokens, fields["positions"][:rows], before_wait)
        if not hidden.is_cuda:
            before_wait()
        hidden = self._step(hidden)
        if not wanted:
            return None
        if self._pooler is not None:
            return self._pooler.pool(self._kernels, hidden, _rows_to_pool(chunks))
        if wanted < rows:
            hidden = hidden.index_select(0, fields["wanted"][:wanted])
        return self._stack.logits(self._kernels, hidden)


def _rows_to_pool(chunks: list[Chunk]) -> list[Rows]:
    found, end = [], 0
    for chunk in chunks:
        start, end = end, end + chunk.end - chunk.start
        if chunk.logits:
            found.append(Rows(start, start + chunk.sequence.prompt.unpooled_tokens, end))
    return found
