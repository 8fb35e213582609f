"""Packs the chunks of many sequences into the flat rows of one step."""

from array import array
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine_service.cache.sequence import Sequence
from engine_service.kernels.paging import RowBuffers, Staging
from engine_service.scheduling.plan import Chunk

_AXES = ("positions", "height_positions", "width_positions")


class Packed(NamedTuple):
    rows: int
    # How many of the rows need logits. The buffers list them in the field `wanted`.
    wanted: int


def pack(chunks: list[Chunk], buffers: RowBuffers, tile_rows: Callable[[int], int]) -> Packed:
    """`tile_rows` is `Kernels.tile_rows`, given the rows of the step."""
    staging = buffers.staging()
    tokens: list[int] = []
    for chunk in chunks:
        tokens += chunk.sequence.tokens[chunk.start : chunk.end]
    rows = len(tokens)
    ends = np.array([chunk.end for chunk in chunks])
    counts = ends - [chunk.start for chunk in chunks]
    # The chunk that each row belongs to, and how many rows of that chunk are left from it on.
    chunk_of = np.arange(len(chunks)).repeat(counts)
    left = counts.cumsum()[chunk_of] - np.arange(rows)
    (wanted,) = (left <= np.array([chunk.logits for chunk in chunks])[chunk_of]).nonzero()

    staging["tokens"][:rows] = tokens
    staging["wanted"][: len(wanted)] = wanted
    staging["lengths"][:rows] = ends[chunk_of]
    indexes = staging["indexes"][:rows]
    indexes[:] = ends[chunk_of] - left
    staging["indexes"][rows:] = -1
    staging["key_ends"][:rows] = indexes + 1
    for axis in _AXES:
        staging[axis][:rows] = indexes
    first_row = 0
    for chunk in chunks:
        if chunk.sequence.prompt.positions:
            _pack_positions(chunk, first_row, staging)
        if chunk.sequence.prompt.spans:
            _pack_key_ends(chunk, first_row, staging)
        first_row += chunk.end - chunk.start
    _pack_adapters(chunks, chunk_of, wanted, staging)
    if tile := tile_rows(rows):
        _pack_tiles(counts[chunk_of] - left, left, tile, staging)
    entries = _pack_tables([chunk.sequence for chunk in chunks], chunk_of, staging)
    if buffers.layout.state_blocks:
        _pack_states(chunks, entries, staging)
    staging["tables"][: len(entries)] = entries
    buffers.upload(len(entries))
    return Packed(rows, len(wanted))


def _pack_adapters(
    chunks: list[Chunk], chunk_of: NDArray[np.int64], wanted: NDArray[np.intp], staging: Staging
) -> None:
    # Rows of padding too, as an earlier step's slot may be changing hands.
    staging["adapters"][:] = staging["wanted_adapters"][:] = 0
    adapters = [chunk.sequence.prompt.adapter for chunk in chunks]
    if any(adapters):
        slots = np.array([adapter.slot if adapter else 0 for adapter in adapters])[chunk_of]
        staging["adapters"][: len(slots)], staging["wanted_adapters"][: len(wanted)] = slots, slots[wanted]


def _pack_positions(chunk: Chunk, first_row: int, staging: Staging) -> None:
    for axis, positions in zip(_AXES, chunk.sequence.prompt.positions_of(chunk.start, chunk.end), strict=True):
        staging[axis][first_row : first_row + len(positions)] = positions


def _pack_key_ends(chunk: Chunk, first_row: int, staging: Staging) -> None:
    for span in chunk.sequence.prompt.spans_in(chunk.start, chunk.end):
        if span.is_bidirectional:
            start, end = max(span.offset, chunk.start), min(span.end, chunk.end)
            staging["key_ends"][first_row + start - chunk.start : first_row + end - chunk.start] = end


def _pack_tables(sequences: list[Sequence], chunk_of: NDArray[np.int64], staging: Staging) -> "array[int]":
    """Returns the tables, end to end."""
    entries, rows = array("i"), len(chunk_of)
    for group, table_starts in enumerate(staging["table_starts"]):
        starts = []
        for sequence in sequences:
            table = sequence.tables[group]
            # Where block 0 would be. Kernels never look behind the window.
            starts.append(len(entries) - table.first)
            entries += table.blocks
        table_starts[:rows] = np.array(starts)[chunk_of]
    if sequences[0].source is not None:
        sources = [sequence.source for sequence in sequences if sequence.source is not None]
        # Beams point at one copy of their source's table, which lets the kernel read its blocks once for all.
        start_of = {}
        for source in dict.fromkeys(sources):
            (table,) = source.tables
            start_of[source] = len(entries)
            entries += table.blocks
        staging["source_starts"][:rows] = np.array([start_of[source] for source in sources])[chunk_of]
        staging["source_lengths"][:rows] = np.array([len(source.tokens) for source in sources])[chunk_of]
    return entries


def _pack_states(chunks: list[Chunk], entries: "array[int]", staging: Staging) -> None:
    """Adds the slots that the step reads and writes to the tables."""
    staging["run_lengths"][:], staging["state_writes"][:] = 0, -1
    row = 0
    for chunk in chunks:
        state = chunk.sequence.state
        assert state is not None
        staging["run_lengths"][row] = chunk.end - chunk.start
        staging["state_reads"][row] = len(entries) if state.slot else -1
        entries.extend(state.slot)
        for length, slot in state.writes(chunk.end).items():
            staging["state_writes"][row + length - chunk.start - 1] = len(entries)
            entries.extend(slot)
        row += chunk.end - chunk.start


def _pack_tiles(places: NDArray[np.int64], left: NDArray[np.int64], tile_rows: int, staging: Staging) -> None:
    """`places` counts each row from the start of its chunk."""
    (starts,) = (places % tile_rows == 0).nonzero()
    staging["tile_starts"][: len(starts)] = starts
    staging["tile_counts"][: len(starts)] = np.minimum(left[starts], tile_rows)
    staging["tile_counts"][len(starts) :] = 0
