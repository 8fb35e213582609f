"""Packs the chunks of many sequences into the flat rows of one step."""

import itertools
from array import array

import numpy as np
from numpy.typing import ArrayLike, NDArray

from engine_service.cache.sequence import Sequence
from engine_service.kernels.paging import RowBuffers
from engine_service.scheduling.scheduler import Chunk

Staging = dict[str, NDArray[np.int32]]


def pack(chunks: list[Chunk], rows: int, buffers: RowBuffers, tile_rows: int) -> int:
    """Loads the buffers, and returns how many rows need logits; they are listed in the field `wanted`."""
    staging = buffers.staging()
    tables, table_starts = array("i"), []
    for chunk in chunks:
        table_starts.append(len(tables))
        tables += chunk.sequence.blocks
    counts = [chunk.end - chunk.start for chunk in chunks]
    ends = [chunk.end for chunk in chunks]
    if rows == len(chunks):
        # Most steps have one row for each sequence, and on a few numbers numpy costs more than it saves.
        tokens = [sequence.tokens[start] for sequence, start, _, _ in chunks]
        indexes = [chunk.start for chunk in chunks]
        wanted = [row for row, chunk in enumerate(chunks) if chunk.logits]
    else:
        tokens, indexes, wanted = [], [], []
        for sequence, start, end, logits in chunks:
            tokens += sequence.tokens[start:end]
            indexes += range(start, end)
            wanted += range(len(tokens) - logits, len(tokens))
    staging["tokens"][:rows] = tokens
    staging["wanted"][: len(wanted)] = wanted
    staging["table_starts"][:rows] = _for_each_row(table_starts, counts, rows)
    staging["lengths"][:rows] = _for_each_row(ends, counts, rows)
    staging["indexes"][:rows] = staging["positions"][:rows] = indexes
    staging["indexes"][rows:] = -1
    for chunk, end_row in zip(chunks, itertools.accumulate(counts), strict=True):
        if chunk.sequence.prompt.positions:
            _place(chunk, staging["positions"][end_row - (chunk.end - chunk.start) : end_row])
    if chunks[0].sequence.source is not None:
        _pack_sources(chunks, counts, tables, staging)
    if tile_rows:
        _pack_tiles(counts, tile_rows, staging)
    staging["tables"][: len(tables)] = tables
    buffers.upload(len(tables))
    return len(wanted)


def _for_each_row(values: list[int], counts: list[int], rows: int) -> ArrayLike:
    return values if rows == len(values) else np.repeat(values, counts)


def _place(chunk: Chunk, positions: NDArray[np.int32]) -> None:
    prompt = chunk.sequence.prompt
    given = (prompt.positions or [])[chunk.start : chunk.end]
    positions += prompt.position_shift
    positions[: len(given)] = given


def _pack_sources(chunks: list[Chunk], counts: list[int], tables: "array[int]", staging: Staging) -> None:
    # Beams point at one copy of their source's table, which lets the kernel read its blocks once for all.
    start_of: dict[Sequence, int] = {}
    sources = [chunk.sequence.source for chunk in chunks if chunk.sequence.source is not None]
    for source in sources:
        if source not in start_of:
            start_of[source] = len(tables)
            tables += source.blocks
    rows = sum(counts)
    staging["source_starts"][:rows] = _for_each_row([start_of[source] for source in sources], counts, rows)
    staging["source_lengths"][:rows] = _for_each_row([len(source.tokens) for source in sources], counts, rows)


def _pack_tiles(counts: list[int], tile_rows: int, staging: Staging) -> None:
    bounds = [0, *itertools.accumulate(counts)]
    if max(counts) > tile_rows:
        bounds = [row for start, end in itertools.pairwise(bounds) for row in range(start, end, tile_rows)] + bounds[
            -1:
        ]
        counts = [end - start for start, end in itertools.pairwise(bounds)]
    staging["tile_starts"][: len(counts)] = bounds[:-1]
    staging["tile_counts"][: len(counts)] = counts
    staging["tile_counts"][len(counts) :] = 0
