"""Positions in time, height and width, for a model that places a picture's tokens on those three axes."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from engine_service.cache.prompt import Prompt
from engine_service.models.base import Cells
from tandem.errors import FieldError
from tandem.tensors import decode_tensor
from tandem.v1 import inputs_pb2 as pb


def place_on_axes(prompt: Prompt, items: Sequence[pb.MultiModalData], cells: Cells, most: int, field: str) -> None:
    """Text counts up on all axes alike. Pictures start at the next position, and text goes on past their largest.

    The items have been checked, and are the prompt's spans.
    """
    grids = {}
    for rank, item in enumerate(items):
        _, height, width, _ = item.features["pixel_values"].shape
        lines, columns = height // cells.size, width // cells.size
        if "second_per_grid_ts" in item.features:
            times = _times(item, cells, most, f"{field}[{rank}]")
            grids[item.placeholders[0].offset] = _grid(times, lines, columns)
        else:
            grids |= dict.fromkeys((run.offset for run in item.placeholders), _grid([0], lines, columns))

    positions = np.empty((3, len(prompt.tokens)), np.int64)
    row = position = 0
    for offset, grid in sorted(grids.items()):
        positions[:, row:offset] = position + np.arange(offset - row)
        position += offset - row
        row = offset + grid.shape[1]
        positions[:, offset:row] = position + grid
        position += int(grid.max()) + 1
    positions[:, row:] = position + np.arange(len(prompt.tokens) - row)
    if positions.max() > most:
        raise FieldError(field, f"its videos take the prompt to position {positions.max()}; the last allowed is {most}")
    prompt.positions, heights, widths = positions.tolist()
    prompt.spatial_positions = heights, widths


def _grid(times: list[int], lines: int, columns: int) -> NDArray[np.int64]:
    return np.stack(np.meshgrid(times, np.arange(lines), np.arange(columns), indexing="ij")).reshape(3, -1)


def _times(video: pb.MultiModalData, cells: Cells, most: int, field: str) -> list[int]:
    """Of each of its pictures, from the first."""
    runs = video.placeholders
    if any(run.offset != runs[0].offset + number * run.length for number, run in enumerate(runs)):
        raise FieldError(f"{field}.placeholders", "must follow each other with no token between them")
    field = f"{field}.features.second_per_grid_ts"
    seconds = decode_tensor(video.features["second_per_grid_ts"], field)
    if seconds.shape != (1,) or seconds.dtype.kind != "f" or not 0 < float(seconds[0]) <= most:
        raise FieldError(field, f"must be one float above 0 and at most {most}: the seconds that a picture lasts")
    assert cells.positions_a_second is not None
    # In float32, to round as transformers does.
    step = np.float32(cells.positions_a_second) * np.float32(seconds[0])
    return [int(time) for time in np.arange(len(runs), dtype=np.float32) * step]
