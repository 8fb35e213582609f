"""Runs one step of one stack over the uncached tokens of many sequences."""

from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor

from engine_service.cache.prompt import Prompt, Span
from engine_service.cache.sequence import Lane
from engine_service.kernels.interface import Kernels, Step
from engine_service.kernels.paging import RowBuffers
from engine_service.models.base import Stack
from engine_service.runtime.packing import pack
from engine_service.scheduling.scheduler import Chunk

_MEDIA_CACHE_BYTES = 128 * 2**20


class Runner:
    def __init__(self, stack: Stack, kernels: Kernels, lane: Lane, buffers: RowBuffers, step: Step) -> None:
        self.lane = lane
        self._stack, self._kernels, self._buffers = stack, kernels, buffers
        self._step = step
        # Embedded media by scope and content, least recently used first.
        self._media: OrderedDict[tuple[bytes, bytes], Tensor] = OrderedDict()
        self._media_bytes = 0

    def run(self, chunks: list[Chunk], meanwhile: Callable[[], None] = lambda: None) -> Tensor | None:
        """Returns the logits of the rows that asked for them, in order.

        `meanwhile` wakes work that should overlap the model's. It is called at least once.
        """
        stack, fields = self._stack, self._buffers.fields
        rows = sum(chunk.end - chunk.start for chunk in chunks)
        wanted = pack(chunks, rows, self._buffers, self._kernels.tile_rows(self._buffers.layout, rows))
        unusual = self._unusual(chunks)
        if unusual:
            # Embedding media takes longer than a step.
            meanwhile()
        hidden = stack.embed(fields["tokens"][:rows])
        for first_row, chunk in unusual:
            self._fill_spans(hidden[first_row:], chunk)
        hidden = stack.add_positions(hidden, fields["positions"][:rows])
        for first_row, chunk in unusual:
            self._add_token_types(hidden[first_row:], chunk)
        if not hidden.is_cuda:
            meanwhile()
        hidden, logits = self._step(hidden), None
        if wanted:
            logits = stack.logits(hidden if wanted == rows else hidden.index_select(0, fields["wanted"][:wanted]))
        # A GPU has only been given its work by now.
        meanwhile()
        return logits

    @staticmethod
    def _unusual(chunks: list[Chunk]) -> list[tuple[int, Chunk]]:
        """The chunks whose rows are more than their tokens' embeddings, each with its first row."""
        found, row = [], 0
        for chunk in chunks:
            prompt = chunk.sequence.prompt
            if prompt.token_types or (prompt.spans and chunk.start < len(prompt.tokens)):
                found.append((row, chunk))
            row += chunk.end - chunk.start
        return found

    def _fill_spans(self, hidden: Tensor, chunk: Chunk) -> None:
        prompt = chunk.sequence.prompt
        for span in prompt.spans:
            start, end = max(span.offset, chunk.start), min(span.end, chunk.end)
            if start < end:
                part = slice(start - span.offset, end - span.offset)
                rows = self._embedded(prompt, span)[part] if span.is_media else torch.tensor(span.data[part])
                hidden[start - chunk.start : end - chunk.start] = rows.to(hidden)

    def _embedded(self, prompt: Prompt, span: Span) -> Tensor:
        if self.lane.indivisible:
            # An encoder's whole result is in the prefix cache, so there is nothing to keep here.
            return self._stack.embed_media(span.data)
        if self.lane not in span.embedded:
            span.embedded[self.lane] = self._embed_once(prompt, span)
        rows: Tensor = span.embedded[self.lane]
        return rows

    def _embed_once(self, prompt: Prompt, span: Span) -> Tensor:
        key = prompt.scope, span.media_digest
        if key in self._media:
            self._media.move_to_end(key)
            return self._media[key]
        rows = self._stack.embed_media(span.data)
        if prompt.is_shared:
            self._media[key] = rows
            self._media_bytes += rows.nbytes
            while self._media_bytes > _MEDIA_CACHE_BYTES:
                self._media_bytes -= self._media.popitem(last=False)[1].nbytes
        return rows

    def _add_token_types(self, hidden: Tensor, chunk: Chunk) -> None:
        types = chunk.sequence.prompt.token_types
        if types:
            # Generated tokens keep the type of the prompt's last.
            ids = [types[min(index, len(types) - 1)] for index in range(chunk.start, chunk.end)]
            hidden[: len(ids)] += self._stack.embed(torch.tensor(ids, dtype=torch.int32, device=hidden.device))
