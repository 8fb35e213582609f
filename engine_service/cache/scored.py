"""The logprobs of prompts that were scored, so that the continuations of one context score it once."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import cachetools

# A block's key in the prefix cache, and how many alternatives each of its tokens comes with.
ScoreKey = tuple[bytes, int]
# Tokens and their alternatives. Each takes about 150 bytes.
_MOST_KEPT = 2**18


class ScoredBlocks:
    def __init__(self) -> None:
        self._blocks = cachetools.LRUCache[ScoreKey, tuple[int, list[Any]]](_MOST_KEPT, lambda block: block[0])
        self._claimed: set[ScoreKey] = set()

    def find(self, key: ScoreKey) -> list[Any] | None:
        return self._blocks[key][1] if key in self._blocks else None

    def keep(self, key: ScoreKey, logprobs: list[Any]) -> None:
        if (size := len(logprobs) * (1 + key[1])) <= _MOST_KEPT:
            self._blocks[key] = size, logprobs
        self._claimed.discard(key)

    def is_claimed(self, key: ScoreKey) -> bool:
        return key in self._claimed

    @contextmanager
    def claim(self, keys: Iterable[ScoreKey]) -> Iterator[None]:
        """Tells others that these are being scored, until each is kept or this ends."""
        own = set(keys) - self._claimed
        self._claimed |= own
        try:
            yield
        finally:
            self._claimed -= own
