"""Packs the chunks of many sequences into the flat rows of one step."""

from array import array

import numpy as np
from numpy.typing import NDArray

from engine_service.cache.sequence import Sequence
from engine_service.kernels.paging import RowBuffers
from engine_service.scheduler import Chunk

Staging = dict[str, NDArray[np.int32]]


def pack(chunks: list[Chunk], rows: int, buffers: RowBuffers, tile_rows: int) -> int:
    """Loads the buffers, and returns how many rows need logits; they are listed in the field `wanted`."""
    staging = buffers.staging()
    tokens: list[int] = []
    wanted: list[int] = []
    tables, table_starts = array("i"), []
    for sequence, start, end, logits in chunks:
        tokens += sequence.tokens[start:end]
        wanted += range(len(tokens) - logits, len(tokens))
        table_starts.append(len(tables))
        tables += sequence.blocks

    counts = np.array([chunk.end - chunk.start for chunk in chunks])
    ends = np.array([chunk.end for chunk in chunks])
    row_ends = counts.cumsum()
    staging["tokens"][:rows] = tokens
    staging["wanted"][: len(wanted)] = wanted
    staging["table_starts"][:rows] = np.repeat(table_starts, counts)
    staging["lengths"][:rows] = ends.repeat(counts)
    staging["indexes"][:rows] = staging["positions"][:rows] = np.arange(rows) + (ends - row_ends).repeat(counts)
    staging["indexes"][rows:] = -1
    for index, chunk in enumerate(chunks):
        if chunk.sequence.prompt.positions:
            _place(chunk, staging["positions"][row_ends[index] - counts[index] : row_ends[index]])
    if chunks[0].sequence.source is not None:
        _pack_sources(chunks, counts, tables, staging)
    if tile_rows:
        _pack_tiles(counts, row_ends, tile_rows, staging)
    staging["tables"][: len(tables)] = tables
    buffers.upload(len(tables))
    return len(wanted)


def _place(chunk: Chunk, positions: NDArray[np.int32]) -> None:
    prompt = chunk.sequence.prompt
    given = (prompt.positions or [])[chunk.start : chunk.end]
    positions += prompt.position_shift
    positions[: len(given)] = given


def _pack_sources(chunks: list[Chunk], counts: NDArray[np.int64], tables: "array[int]", staging: Staging) -> None:
    # Beams point at one copy of their source's table, which lets the kernel read its blocks once for all.
    start_of: dict[Sequence, int] = {}
    sources = [chunk.sequence.source for chunk in chunks if chunk.sequence.source is not None]
    for source in sources:
        if source not in start_of:
            start_of[source] = len(tables)
            tables += source.blocks
    rows = counts.sum()
    staging["source_starts"][:rows] = np.repeat([start_of[source] for source in sources], counts)
    staging["source_lengths"][:rows] = np.repeat([len(source.tokens) for source in sources], counts)


def _pack_tiles(counts: NDArray[np.int64], row_ends: NDArray[np.int64], tile_rows: int, staging: Staging) -> None:
    tiles = -(-counts // tile_rows)
    total = tiles.sum()
    rank_in_chunk = np.arange(total) - (tiles.cumsum() - tiles).repeat(tiles)
    starts = (row_ends - counts).repeat(tiles) + rank_in_chunk * tile_rows
    staging["tile_starts"][:total] = starts
    staging["tile_counts"][:total] = np.minimum(row_ends.repeat(tiles) - starts, tile_rows)
    staging["tile_counts"][total:] = 0
