"""Runs steps one operator at a time, and keeps the hidden states and attention weights that their sequences ask for.

Such sequences have a lane of their own, so no other step is the slower for it.
"""

import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from engine_service.cache.lane import Lane
from engine_service.cache.prompt import Prompt
from engine_service.kernels.attention import Attention
from engine_service.kernels.interface import Kernels, Step
from engine_service.kernels.layout import LayerCache
from engine_service.kernels.paging import PagedRows, RowBuffers
from engine_service.kernels.reference.attention import attention_weights, prepare_heads
from engine_service.models.base import Stack
from engine_service.runtime.runner import Runner
from engine_service.scheduling.plan import Chunk


@dataclass
class Tap:
    """Room, on the host, for what is wanted of one sequence. A row that runs again is written again."""

    # By layer: [rows, hidden_size], [heads, rows, rows] and [heads, rows, the source's rows].
    hidden_states: dict[int, Tensor] = field(default_factory=dict)
    attentions: dict[int, Tensor] = field(default_factory=dict)
    cross_attentions: dict[int, Tensor] = field(default_factory=dict)
    # Those that the weights need, as [kv_heads, rows, head_dim]. Each backend lays out the pool's in its own way.
    keys: dict[LayerCache, Tensor] = field(default_factory=dict)
    # For a cache that is here, the rest holds only these heads. Each must have its own keys, and no bias or sink.
    only_heads: dict[LayerCache, list[int]] = field(default_factory=dict)


@dataclass(eq=False)
class TappedPrompt(Prompt):
    tap: Tap = field(default_factory=Tap)


class TappedRunner(Runner):
    def __init__(
        self, stack: Stack, kernels: Kernels, lane: Lane, buffers: RowBuffers, on_all_ranks: Callable[[Step], Step]
    ) -> None:
        super().__init__(stack, kernels, lane, buffers, on_all_ranks(self._watched_step))
        self._chunks: list[Chunk] = []

    def launch(self, chunks: list[Chunk], *arguments: Any, **keywords: Any) -> Tensor | None:
        self._chunks = chunks
        try:
            return super().launch(chunks, *arguments, **keywords)
        finally:
            self._chunks = []

    def _watched_step(self, hidden: Tensor) -> Tensor:
        # For self-attention and for cross-attention.
        counters = itertools.count(), itertools.count()

        def attention(qkv: Tensor, attention: Attention, rows: PagedRows) -> Tensor:
            layer = next(counters[attention.reads_source]) if attention.heads else None
            self._note_attention(qkv, attention, rows, layer)
            return self._kernels.attention(qkv, attention, rows)

        def store_kv(kv: Tensor, cache: LayerCache, rows: PagedRows) -> None:
            self._note_attention(kv, Attention(cache, heads=0, scale=1.0), rows, None)
            self._kernels.store_kv(kv, cache, rows)

        ops = copy.copy(self._kernels)
        vars(ops).update(attention=attention, store_kv=store_kv)
        return self._stack.forward_watched(ops, hidden, self._buffers.rows(len(hidden)), self._note_state)

    def _tapped(self) -> Iterator[tuple[TappedPrompt, slice, slice]]:
        """With each prompt, its rows in the step and in its sequence."""
        end = 0
        for chunk in self._chunks:
            start, end = end, end + chunk.end - chunk.start
            assert isinstance(chunk.sequence.prompt, TappedPrompt)
            yield chunk.sequence.prompt, slice(start, end), slice(chunk.start, chunk.end)

    def _note_state(self, layer: int, hidden: Tensor) -> None:
        for prompt, in_step, own in self._tapped():
            if layer in prompt.tap.hidden_states:
                prompt.tap.hidden_states[layer][own] = hidden[in_step]

    def _note_attention(self, qkv: Tensor, attention: Attention, rows: PagedRows, layer: int | None) -> None:
        cache, prepared = attention.cache, None
        for prompt, in_step, own in self._tapped():
            tap, source = prompt.tap, prompt.source
            results = tap.cross_attentions if attention.reads_source else tap.attentions
            keeps_keys = attention.stores and cache in tap.keys
            if not keeps_keys and layer not in results:
                continue
            queries, keys, _ = prepared = prepared or prepare_heads(qkv, attention, rows)
            heads = tap.only_heads.get(cache, slice(None))
            if keeps_keys:
                tap.keys[cache][:, own] = keys[in_step, heads].transpose(0, 1)
            if layer is not None and layer in results:
                if attention.reads_source:
                    assert isinstance(source, TappedPrompt)
                    seen = source.tap.keys[cache]
                else:
                    seen = tap.keys[cache][:, : own.stop]
                key_ends = rows.key_ends if attention.looks_ahead_in_spans else rows.indexes + 1
                places = rows.indexes[in_step], key_ends[in_step]
                weights = attention_weights(queries[in_step, heads].float(), *places, seen.to(qkv.device), attention)
                results[layer][:, own, : seen.shape[1]] = weights
