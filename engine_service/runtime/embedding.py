"""Makes the rows that enter a stack: from tokens, given embeddings and media, with their positions and types."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import cachetools
import torch
from torch import Tensor

from engine_service.cache.lane import Lane
from engine_service.cache.prompt import Prompt, Span
from engine_service.cache.sequence import Sequence
from engine_service.device.transfer import upload
from engine_service.models.base import Stack
from engine_service.runtime.slices import SLICE_SECONDS, Sliced
from engine_service.scheduling.plan import Chunk

_MEDIA_CACHE_BYTES = 128 * 2**20


class MediaError(Exception):
    """The model could not embed this sequence's media, or not yet. Nothing of the step has run."""

    def __init__(self, sequence: Sequence, error: Exception) -> None:
        self.sequence, self.error = sequence, error


class MediaPending(Exception):
    """The `error` of a picture that takes more than a step's share of time. Once `work` has ended, a step can run."""

    def __init__(self, work: Sliced) -> None:
        self.work = work


class Embedder:
    def __init__(self, stack: Stack, lane: Lane) -> None:
        self._stack, self._lane = stack, lane
        # Embedded media, by scope and content.
        self._media = cachetools.LRUCache[Any, Tensor](_MEDIA_CACHE_BYTES, getsizeof=lambda rows: rows.nbytes)
        self._begun = WeakValueDictionary[Any, Sliced]()
        # When this step's time for pictures ends. None on a GPU, where the host only launches the work.
        self._deadline: float | None = None

    def embed(self, chunks: list[Chunk], tokens: Tensor, positions: Tensor, before_wait: Callable[[], None]) -> Tensor:
        hidden = self._stack.embed(tokens)
        typed, row = [], 0
        self._deadline = None if hidden.is_cuda else time.monotonic() + SLICE_SECONDS
        for chunk in chunks:
            prompt = chunk.sequence.prompt
            if prompt.spans and chunk.start < len(prompt.tokens):
                before_wait()
                self._fill_spans(hidden, row, chunk)
            if prompt.token_types:
                typed.append((row, _token_types(prompt.token_types, chunk)))
            row += chunk.end - chunk.start
        hidden = self._stack.add_positions(hidden, positions)
        for row, types in typed:
            # In their own rows, since each row is embedded with its own adapter.
            hidden[row : row + len(types)] += self._stack.embed_types(upload([0] * row + types, tokens, tokens.dtype))[
                row:
            ]
        return hidden

    def _fill_spans(self, hidden: Tensor, row: int, chunk: Chunk) -> None:
        prompt, hidden = chunk.sequence.prompt, hidden[row:]
        for span in prompt.spans_in(chunk.start, chunk.end):
            start, end = max(span.offset, chunk.start), min(span.end, chunk.end)
            part = slice(start - span.offset, end - span.offset)
            try:
                rows = self._embedded(prompt, span, row)[part] if span.is_media else torch.tensor(span.data[part])
                target = hidden[start - chunk.start : end - chunk.start]
                target[:, : rows.shape[1]] = rows.to(hidden)
            except torch.AcceleratorError:
                raise
            except Exception as error:
                raise MediaError(chunk.sequence, error) from error

    def _embedded(self, prompt: Prompt, span: Span, row: int) -> Tensor:
        """`row` is any of the step's that is this prompt's."""
        if self._lane.indivisible:
            # An encoder's whole result is in the prefix cache, so there is nothing to keep here.
            return self._stack.embed_media(span.data)
        key = prompt.scope, span.media_digest
        rows: Tensor | None = span.embedded.get(self._lane, self._media.get(key))
        if rows is None:
            rows = self._run_tower(span, key)
            if prompt.is_shared and rows.nbytes <= _MEDIA_CACHE_BYTES:
                self._media[key] = rows
        if len(rows) < span.length:
            rows = self._with_line_breaks(rows, prompt.tokens[span.offset : span.end], row)
        span.embedded[self._lane] = rows
        span.embedded.pop((self._lane, Sliced), None)
        return rows

    def _run_tower(self, span: Span, key: Any) -> Tensor:
        if self._deadline is None:
            return self._stack.embed_media(span.data)
        work = self._begun.get(key)
        if work is None or work.result.cancelled():
            work = self._begun[key] = Sliced(partial(self._stack.embed_media, span.data))
        if not work.advance(self._deadline):
            # It lasts until each span that waits for it has its rows.
            span.embedded[self._lane, Sliced] = work
            raise MediaPending(work)
        return work.result.result()

    def _with_line_breaks(self, rows: Tensor, tokens: list[int], row: int) -> Tensor:
        """Tokens that stand among a picture's placeholders keep their own embeddings."""
        ids = torch.tensor(tokens, dtype=torch.int32, device=rows.device)
        whole = torch.empty(len(ids), self._stack.width, dtype=rows.dtype, device=rows.device)
        for token in set(tokens) - {tokens[0]}:
            whole[ids == token] = self._stack.embed(ids.new_full((row + 1,), token))[row].to(whole)
        whole[ids == tokens[0]] = rows.to(whole)
        return whole


def launch_when_embedded(launch: Callable[[list[Chunk]], Tensor | None], chunks: list[Chunk]) -> Tensor | None:
    """For a caller with nothing else to do meanwhile."""
    while True:
        try:
            return launch(chunks)
        except MediaError as failure:
            if not isinstance(failure.error, MediaPending):
                raise
            failure.error.work.advance(math.inf)


def _token_types(given: list[int], chunk: Chunk) -> list[int]:
    """Generated tokens keep the type of the prompt's last."""
    return [given[min(index, len(given) - 1)] for index in range(chunk.start, chunk.end)]
