"""A validated prompt, and the keys under which its blocks are cached."""

import hashlib
import os
from array import array
from bisect import bisect_left, bisect_right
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
    # Its rows see each other both ways, in the layers that allow it. A step may start within it, but not end there.
    is_bidirectional: bool = False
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
        return digest(_ints(self.offset, first, last, self.is_media, self.is_bidirectional), rows)


@dataclass(frozen=True, eq=False)
class Adapter:
    """A loaded adapter. It keeps its slot for as long as this object lives."""

    slot: int
    digest: bytes


@dataclass(eq=False)
class Prompt:
    # Zeros where a span of embeddings stands.
    tokens: list[int]
    positions: list[int] | None = None
    token_types: list[int] | None = None
    # In order, and none overlaps another.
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
    # Each token's position in height and in width. They count only beside `positions`, which are then in time.
    spatial_positions: tuple[list[int], list[int]] | None = None
    # How many of its first tokens a pooler leaves out.
    unpooled_tokens: int = 0
    # All rows of its sequences run with this one. Its digest must be part of `scope`.
    adapter: Adapter | None = None

    @property
    def position_shift(self) -> int:
        """A generated token's position, less its index, on the axis where that is most."""
        length = len(self.tokens)
        return max(axis[0] for axis in self.positions_of(length, length + 1)) - length if self.positions else 0

    def positions_of(self, start: int, end: int) -> list[list[int]]:
        """Of these rows, in time, height and width. Past the prompt, each axis counts on from its last."""
        if not self.positions:
            return [list(range(start, end))] * 3
        axes = self.positions, *(self.spatial_positions or (self.positions, self.positions))
        beyond = range(max(start - len(self.positions), 0), end - len(self.positions))
        return [axis[start:end] + [axis[-1] + 1 + step for step in beyond] for axis in axes]

    def spans_in(self, start: int, end: int) -> list[Span]:
        """Those that begin before row `end`, and end after row `start`. A video may have thousands of others."""
        first = bisect_right(self.spans, start, key=lambda span: span.end)
        return self.spans[first : bisect_left(self.spans, end, first, key=lambda span: span.offset)]

    def span_cut_at(self, row: int) -> Span | None:
        """The bidirectional span that has rows both before this one and from it on."""
        return next((span for span in self.spans_in(row, row) if span.is_bidirectional), None)

    @cached_property
    def root_key(self) -> bytes:
        return digest(b"root", self.scope, self.source.whole_key if self.source else b"")

    @cached_property
    def whole_key(self) -> bytes:
        """For a source, each of whose rows depends on all the others."""
        return digest(b"whole", self.scope, _ints(self.is_encoded), self._content(self.tokens, 0, len(self.tokens)))

    def block_key(self, parent: bytes, tokens: list[int], start: int) -> bytes:
        """The key of the block that begins at row `start` of a sequence that begins with this prompt."""
        end = start + BLOCK_TOKENS
        if self.spans and (span := self.span_cut_at(end)):
            # The block's last rows have seen the rest of the span.
            end = span.end
        return digest(parent, self._content(tokens, start, end))

    def _content(self, tokens: list[int], start: int, end: int) -> bytes:
        # Types past the prompt follow from its last, which an earlier key of the chain covers.
        types = array("i", self.token_types[start:end]).tobytes() if self.token_types else b""
        spans = [span.content(start, end) for span in self.spans_in(start, end)]
        return digest(array("i", tokens[start:end]).tobytes(), self._moved_positions(start, end), types, *spans)

    def _moved_positions(self, start: int, end: int) -> bytes:
        """The same whether they were given or counted, so that a chat's next turn finds the blocks of this one."""
        if not self.positions or (axes := self.positions_of(start, end)) == [list(range(start, end))] * 3:
            return b""
        return b"".join(_ints(*axis) for axis in axes)
