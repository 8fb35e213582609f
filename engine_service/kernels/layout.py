"""What each layer remembers, and where that lies in the pool's blocks."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from engine_service.cache.pool import BLOCK_TOKENS, blocks_for

# Kernels read heads in whole vectors.
_HEAD_ALIGNMENT = 16
# The share of the pool that may be padding. Allowing less makes for smaller blocks, and more tables to keep.
_MOST_WASTE = 0.05


@dataclass(frozen=True, eq=False)
class LayerCache:
    """The keys and values that one layer keeps. Attentions that are given the same object use the same memory."""

    kv_heads: int
    head_dim: int
    # It keeps only the latest `window` tokens, a query's own included; zero for all of them.
    window: int = 0
    # If set, it keeps keys alone: so many of a key's first entries are its value too.
    latent_dim: int = 0

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim

    @property
    def parts(self) -> int:
        """How many vectors it keeps for a token and a head."""
        return 1 if self.latent_dim else 2

    @property
    def padded_dim(self) -> int:
        return -(-self.head_dim // _HEAD_ALIGNMENT) * _HEAD_ALIGNMENT


class Place(NamedTuple):
    # Which of a sequence's tables lists the layer's blocks.
    group: int
    # In bytes, from the start of each of those blocks.
    offset: int


class KVLayout:
    """Sorts the layers into groups that have one window and fill one block, so that all draw on a single pool.

    A block is one run of bytes: for each layer and KV head, its keys, its values and, if int8, their scales.
    """

    def __init__(self, caches: Iterable[LayerCache], dtype: torch.dtype) -> None:
        self.dtype, self.quantized = dtype, dtype == torch.int8
        sizes = {cache: cache.kv_heads * self.head_bytes(cache) for cache in caches}
        for layers in range(len(sizes), 0, -1):
            groups = _grouped(sizes, layers * max(sizes.values()))
            self.block_bytes = max(sum(sizes[cache] for cache in group) for group in groups)
            if len(groups) * self.block_bytes <= (1 + _MOST_WASTE) * sum(sizes.values()):
                break
        self.windows = tuple(group[0].window for group in groups)
        self.places: dict[LayerCache, Place] = {}
        for number, group in enumerate(groups):
            offset = 0
            for cache in group:
                self.places[cache] = Place(number, offset)
                offset += sizes[cache]

    def blocks_for(self, tokens: int) -> int:
        """The blocks that hold this many tokens in every layer."""
        return blocks_for(tokens) * len(self.windows)

    def bytes_for(self, tokens: int) -> int:
        return self.blocks_for(tokens) * self.block_bytes

    def head_bytes(self, cache: LayerCache) -> int:
        scale_bytes = torch.float32.itemsize if self.quantized else 0
        return cache.parts * BLOCK_TOKENS * (cache.padded_dim * self.dtype.itemsize + scale_bytes)


def _grouped(sizes: dict[LayerCache, int], most_bytes: int) -> list[list[LayerCache]]:
    by_window: defaultdict[int, list[list[LayerCache]]] = defaultdict(lambda: [[]])
    for cache, size in sizes.items():
        groups = by_window[cache.window]
        if sum(sizes[member] for member in groups[-1]) + size > most_bytes:
            groups.append([])
        groups[-1].append(cache)
    return [group for window in sorted(by_window) for group in by_window[window]]
