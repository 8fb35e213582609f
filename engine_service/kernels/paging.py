"""How a step's rows point into the pool."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine_service.kernels.layout import KVLayout, LayerCache, LayerState

Staging = dict[str, NDArray[np.int32]]


@dataclass(frozen=True)
class PagedRows:
    """One step's tokens as flat rows. A sequence's rows are adjacent. Tensors are int32, with an entry a row."""

    layout: KVLayout
    # uint8 [blocks, layout.block_bytes].
    pool: Tensor
    # The block tables of all sequences, end to end.
    tables: Tensor
    positions: Tensor
    # On the other two axes, which differ from `positions` only in images and video.
    height_positions: Tensor
    width_positions: Tensor
    # The row's place in its sequence, which says where its key is stored; -1 for a row of padding.
    indexes: Tensor
    # The index after the row's own or, if it lies in a bidirectional span, after that span.
    key_ends: Tensor
    # [groups, rows]: where block 0 of each of the row's tables is in `tables`, or would be if a window has left it.
    table_starts: Tensor
    # How many keys the row's table holds once this step is done.
    lengths: Tensor
    # The same for the encoder's table that the row reads.
    source_starts: Tensor
    source_lengths: Tensor
    # Runs of rows that a GPU handles together: first row and row count. Unused ones have a count of zero.
    tile_starts: Tensor
    tile_counts: Tensor
    # For recurrent layers. On a sequence's first row: how many rows it has, and where in `tables` the slot that they
    # start from is, or -1 to start from zeros. On every other row the count is zero.
    run_lengths: Tensor
    state_reads: Tensor
    # Where the slot is that gets the state after this row, or -1. A sequence's last row always has one.
    state_writes: Tensor
    # `layout.state_places`, as [pieces, 2].
    state_places: dict[LayerState, Tensor]

    def starts_of(self, cache: LayerCache) -> Tensor:
        return self.table_starts[self.layout.places[cache].group]


_ROW_FIELDS = (
    "tokens",
    "positions",
    "height_positions",
    "width_positions",
    "indexes",
    "key_ends",
    "lengths",
    "source_starts",
    "source_lengths",
    "tile_starts",
    "tile_counts",
    "run_lengths",
    "state_reads",
    "state_writes",
    "wanted",
    # The slot of each row's adapter, or zero; and the same for each of the rows that are `wanted`.
    "adapters",
    "wanted_adapters",
)


class RowBuffers:
    """The inputs of a step, at addresses that never change, so that a compiled step stays valid."""

    def __init__(self, layout: KVLayout, pool: Tensor, max_rows: int, max_table_entries: int) -> None:
        self.layout, self.pool = layout, pool
        self.max_rows, self.max_table_entries = max_rows, max_table_entries
        # Rounded up so that every field is aligned as Triton expects.
        stride = -(-max_rows // 4) * 4
        self._tables_start = stride * (len(_ROW_FIELDS) + len(layout.windows))
        self._host = torch.zeros(self._tables_start + max_table_entries, dtype=torch.int32, pin_memory=pool.is_cuda)
        self._device = self._host.to(pool.device)
        self._state_places = {state: self._device.new_tensor(places) for state, places in layout.state_places.items()}
        self._uploaded = torch.cuda.Event() if pool.is_cuda else None

        def fields_of(memory: Tensor) -> dict[str, Tensor]:
            lines = memory[: self._tables_start].view(-1, stride)
            tables = {"table_starts": lines[len(_ROW_FIELDS) :], "tables": memory[self._tables_start :]}
            return dict(zip(_ROW_FIELDS, lines, strict=False)) | tables

        self.fields = fields_of(self._device)
        self._staging: Staging = {name: field.numpy() for name, field in fields_of(self._host).items()}
        self._staging["indexes"][:] = -1
        self.upload(0)

    def staging(self) -> Staging:
        """The arrays to fill before `upload`."""
        if self._uploaded is not None:
            self._uploaded.synchronize()
        return self._staging

    @property
    def has_adapters(self) -> bool:
        """Whether any row that was last uploaded has one."""
        return bool(self._staging["adapters"].any())

    def snapshot(self) -> np.ndarray:
        """What was last uploaded, for another rank to `restore`."""
        return self._host.numpy()[: self._used]

    def restore(self, snapshot: np.ndarray) -> None:
        self.staging()
        self._host.numpy()[: len(snapshot)] = snapshot
        self.upload(len(snapshot) - self._tables_start)

    def upload(self, table_entries: int) -> None:
        used = self._used = self._tables_start + table_entries
        if self._uploaded is not None:
            self._device[:used].copy_(self._host[:used], non_blocking=True)
            self._uploaded.record()

    def rows(self, count: int) -> PagedRows:
        names = self.fields.keys() - {"tokens", "wanted", "adapters", "wanted_adapters", "tables"}
        per_row = {name: self.fields[name][..., :count] for name in names}
        return PagedRows(self.layout, self.pool, self.fields["tables"], state_places=self._state_places, **per_row)
