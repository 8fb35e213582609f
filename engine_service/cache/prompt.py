"""A validated prompt, and the keys under which its blocks are cached."""

import hashlib
import os
from array import array
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from engine_service.cache.pool import BLOCK_TOKENS


def digest(*parts: bytes) -> bytes:
    """Each part is preceded by its length, so that no two lists of parts hash alike."""
    return hashlib.sha256(b"".join(len(part).to_bytes(8) + part for part in parts)).digest()


def _ints(*values: int) -> bytes:
    return array("q", values).tobytes()


def private_scope() -> bytes:
    return os.urandom(16)


@dataclass(eq=False)
class Span:
    """Rows of a prompt that are not looked up by token id: given embeddings, or media for the model to embed."""

    offset: int
    length: int
    data: NDArray[Any]
    is_media: bool = False
    # What each model has made of the data, by its lane.
    embedded: dict[object, Any] = field(default_factory=dict)

    @property
    def end(self) -> int:
        return self.offset + self.length

    @cached_property
    def media_digest(self) -> bytes:
        return digest(_ints(*self.data.shape), self.data.dtype.str.encode(), self.data.tobytes())

    def content(self, start: int, end: int) -> bytes:
        """Names what lies in rows `start` to `end` of the prompt."""
        first, last = max(start, self.offset) - self.offset, min(end, self.end) - self.offset
        rows = self.media_digest if self.is_media else self.data[first:last].tobytes()
        return digest(_ints(self.offset, first, last, self.is_media), rows)


@dataclass(eq=False)
class Prompt:
    # Zeros where a span of embeddings stands.
    tokens: list[int]
    positions: list[int] | None = None
    token_types: list[int] | None = None
    spans: list[Span] = field(default_factory=list)
    # What the encoder reads.
    source: "Prompt | None" = None
    # For a source: its span is the encoder's result already.
    is_encoded: bool = False
    has_ids: bool = True
    # Blocks are shared only within a scope.
    scope: bytes = field(default_factory=private_scope)
    # Whether to leave blocks in the prefix cache.
    is_shared: bool = False
    # How many tokens the cache supplied when this was first run.
    cached_tokens: int | None = None

    @property
    def position_shift(self) -> int:
        """A generated token's position, less its index."""
        return self.positions[-1] + 1 - len(self.tokens) if self.positions else 0

    @cached_property
    def root_key(self) -> bytes:
        return digest(b"root", self.scope, self.source.whole_key if self.source else b"")

    @cached_property
    def whole_key(self) -> bytes:
        """For a source, each of whose rows depends on all the others."""
        return digest(b"whole", self.scope, _ints(self.is_encoded), self._content(self.tokens, 0, len(self.tokens)))

    def block_key(self, parent: bytes, tokens: list[int], start: int) -> bytes:
        """The key of the block that begins at row `start` of a sequence that begins with this prompt."""
        return digest(parent, self._content(tokens, start, start + BLOCK_TOKENS))

    def _content(self, tokens: list[int], start: int, end: int) -> bytes:
        # Positions and types past the prompt follow from its last, which an earlier key of the chain covers.
        given = [
            array("i", values[start:end]).tobytes() if values else b"" for values in (self.positions, self.token_types)
        ]
        spans = [span.content(start, end) for span in self.spans if span.offset < end and start < span.end]
        return digest(array("i", tokens[start:end]).tobytes(), *given, *spans)
