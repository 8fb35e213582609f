"""Runs one step of one stack over the uncached tokens of many sequences."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from engine_service.cache.lane import Lane
from engine_service.kernels.interface import Kernels, Step
from engine_service.kernels.paging import RowBuffers
from engine_service.models.base import Stack
from engine_service.models.pooling import Pooler, Rows
from engine_service.runtime.embedding import Embedder
from engine_service.runtime.packing import Packed, pack
from engine_service.scheduling.plan import Chunk

# A recording keeps its logits for good. Larger steps are long enough to hide the launch of their head.
_MOST_RECORDED_ROWS = 64


class Launched(NamedTuple):
    logits: Tensor | None
    # `Selector.best` of the logits, if the step has found that already.
    best: tuple[Tensor, Tensor] | None = None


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
        self._ahead = buffers.fields["tokens"].new_zeros(buffers.max_rows)
        self._replay: Callable[[int], tuple[Tensor, Tensor, Tensor]] | None = None

    def record_decoding(self) -> None:
        """Records a whole step of one token for each sequence, from the embedding to the likeliest token."""
        self._replay = self._kernels.record(self._decode, min(_MOST_RECORDED_ROWS, self._buffers.max_rows))

    def decode(self, chunks: list[Chunk], before_wait: Callable[[], None], ahead: Tensor | None) -> Launched:
        """As `launch`, for logits that nothing reads once the next step is launched."""
        rows = len(chunks)
        if self._replay is None or rows > _MOST_RECORDED_ROWS or not all(map(_is_one_generated_token, chunks)):
            return Launched(self.launch(chunks, before_wait, ahead))
        self._load(chunks, ahead)
        logits, peaks, tokens = self._replay(rows)
        return Launched(logits[:rows], (peaks[:rows], tokens[:rows]))

    def launch(
        self, chunks: list[Chunk], before_wait: Callable[[], None] = lambda: None, ahead: Tensor | None = None
    ) -> Tensor | None:
        """Returns the logits of the rows that asked for them, in order. A GPU has yet to compute them.

        `before_wait` is called before anything that keeps this thread for long: media, and a CPU's kernels.
        A token of -1 - n stands for `ahead[n]`, which the host has not seen yet.
        """
        fields = self._buffers.fields
        rows, wanted = self._load(chunks, ahead)
        tokens = fields["tokens"][:rows] if ahead is None else self._tokens(rows)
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

    def _load(self, chunks: list[Chunk], ahead: Tensor | None) -> Packed:
        if ahead is not None:
            self._ahead[: len(ahead)] = ahead
        return pack(chunks, self._buffers, lambda rows: self._kernels.tile_rows(self._queries_a_head, rows))

    def _tokens(self, rows: int) -> Tensor:
        """With each placeholder replaced."""
        tokens = self._buffers.fields["tokens"][:rows]
        return torch.where(tokens < 0, self._ahead.index_select(0, (~tokens).clamp_(min=0)), tokens)

    def _decode(self, rows: int) -> tuple[Tensor, Tensor, Tensor]:
        stack, kernels = self._stack, self._kernels
        hidden = stack.add_positions(stack.embed(self._tokens(rows)), self._buffers.fields["positions"][:rows])
        logits = stack.logits(kernels, stack.forward(kernels, hidden, self._buffers.rows(rows)))
        return logits, *kernels.selector.best(logits)


def _is_one_generated_token(chunk: Chunk) -> bool:
    prompt = chunk.sequence.prompt
    return chunk.end - chunk.start == chunk.logits == 1 and chunk.start >= len(prompt.tokens) and not prompt.token_types


def _rows_to_pool(chunks: list[Chunk]) -> list[Rows]:
    found, end = [], 0
    for chunk in chunks:
        start, end = end, end + chunk.end - chunk.start
        if chunk.logits:
            found.append(Rows(start, start + chunk.sequence.prompt.unpooled_tokens, end))
    return found
