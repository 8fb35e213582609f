"""What each layer remembers, and where that lies in the pool's blocks."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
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


@dataclass(frozen=True, eq=False)
class LayerState:
    """What a recurrent operator keeps of a sequence: equal pieces of float32, each of which lies in one block."""

    pieces: int
    # A multiple of 16.
    piece_floats: int

    @property
    def piece_bytes(self) -> int:
        return self.piece_floats * torch.float32.itemsize


class Place(NamedTuple):
    # Which of a sequence's tables lists the layer's blocks.
    group: int
    # In bytes, from the start of each of those blocks.
    offset: int


class KVLayout:
    """Sorts the layers into groups that have one window and fill one block, so that all draw on a single pool.

    A block is one run of bytes: for each layer and KV head, its keys, its values and, if int8, their scales.
    Or else it holds pieces of recurrent state, of which a sequence has one slot of `state_blocks` blocks.
    """

    def __init__(self, caches: Iterable[LayerCache], dtype: torch.dtype, states: Sequence[LayerState] = ()) -> None:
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
        self.block_bytes = max([self.block_bytes, *(state.piece_bytes for state in states)])
        self.state_places = _placed(states, self.block_bytes)
        self.state_blocks = max((block + 1 for places in self.state_places.values() for block, _ in places), default=0)

    @property
    def state_tokens(self) -> int:
        """How many tokens' keys and values take as much room as one slot of state."""
        return -(-self.state_blocks // len(self.windows)) * BLOCK_TOKENS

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


def _placed(states: Sequence[LayerState], block_bytes: int) -> dict[LayerState, list[tuple[int, int]]]:
    """For each piece: which of a slot's blocks it is in, and at what byte. Small ones fill what large ones leave."""
    places: dict[LayerState, list[tuple[int, int]]] = {state: [] for state in states}
    used: defaultdict[int, int] = defaultdict(int)
    for state in sorted(states, key=lambda state: -state.piece_bytes):
        block = 0
        for _ in range(state.pieces):
            while used[block] + state.piece_bytes > block_bytes:
                block += 1
            places[state].append((block, used[block]))
            used[block] += state.piece_bytes
    return places
