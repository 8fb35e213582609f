"""Packs the chunks of many sequences into the flat rows of one step."""

from array import array
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine_service.cache.sequence import Sequence
from engine_service.kernels.paging import RowBuffers, Staging
from engine_service.scheduling.plan import Chunk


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
    staging["indexes"][:rows] = staging["positions"][:rows] = ends[chunk_of] - left
    staging["indexes"][rows:] = -1
    for number, chunk in enumerate(chunks):
        if chunk.sequence.prompt.positions:
            staging["positions"][:rows][chunk_of == number] = _given_positions(chunk)
    if tile := tile_rows(rows):
        _pack_tiles(counts[chunk_of] - left, left, tile, staging)
    buffers.upload(_pack_tables([chunk.sequence for chunk in chunks], chunk_of, staging))
    return Packed(rows, len(wanted))


def _given_positions(chunk: Chunk) -> list[int]:
    prompt = chunk.sequence.prompt
    given = (prompt.positions or [])[chunk.start : chunk.end]
    return given + [index + prompt.position_shift for index in range(chunk.start + len(given), chunk.end)]


def _pack_tables(sequences: list[Sequence], chunk_of: NDArray[np.int64], staging: Staging) -> int:
    """Returns how many entries the tables have."""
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
    staging["tables"][: len(entries)] = entries
    return len(entries)


def _pack_tiles(places: NDArray[np.int64], left: NDArray[np.int64], tile_rows: int, staging: Staging) -> None:
    """`places` counts each row from the start of its chunk."""
    (starts,) = (places % tile_rows == 0).nonzero()
    staging["tile_starts"][: len(starts)] = starts
    staging["tile_counts"][: len(starts)] = np.minimum(left[starts], tile_rows)
    staging["tile_counts"][len(starts) :] = 0
