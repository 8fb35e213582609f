"""How keys and values lie in the pool, and how a step's rows point into it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from engine_service.cache.pool import BLOCK_TOKENS

# Kernels read heads in whole vectors.
_HEAD_ALIGNMENT = 16


@dataclass(frozen=True)
class KVLayout:
    """A block is one run of bytes: for each layer and KV head, its keys, its values and, if int8, their scales."""

    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype

    @property
    def quantized(self) -> bool:
        return self.dtype == torch.int8

    @property
    def padded_dim(self) -> int:
        return -(-self.head_dim // _HEAD_ALIGNMENT) * _HEAD_ALIGNMENT

    @property
    def head_bytes(self) -> int:
        scale_bytes = torch.float32.itemsize if self.quantized else 0
        return 2 * BLOCK_TOKENS * (self.padded_dim * self.dtype.itemsize + scale_bytes)

    @property
    def block_bytes(self) -> int:
        return self.layers * self.kv_heads * self.head_bytes


@dataclass(frozen=True)
class PagedRows:
    """One step's tokens as flat rows. A sequence's rows are adjacent. Tensors are int32, with an entry a row."""

    layout: KVLayout
    # uint8 [blocks, layout.block_bytes].
    pool: Tensor
    # The block tables of all sequences, end to end.
    tables: Tensor
    positions: Tensor
    # The row's place in its sequence, which says where its key is stored; -1 for a row of padding.
    indexes: Tensor
    table_starts: Tensor
    # How many keys the row's table holds once this step is done.
    lengths: Tensor
    # The same for the encoder's table that the row reads.
    source_starts: Tensor
    source_lengths: Tensor
    # Runs of rows that a GPU handles together: first row and row count. Unused ones have a count of zero.
    tile_starts: Tensor
    tile_counts: Tensor


ROW_FIELDS = (
    "tokens",
    "positions",
    "indexes",
    "table_starts",
    "lengths",
    "source_starts",
    "source_lengths",
    "tile_starts",
    "tile_counts",
    "wanted",
)


class RowBuffers:
    """The inputs of a step, at addresses that never change, so that a compiled step stays valid."""

    def __init__(self, layout: KVLayout, pool: Tensor, max_rows: int, max_table_entries: int) -> None:
        self.layout, self.pool = layout, pool
        self.max_rows, self.max_table_entries = max_rows, max_table_entries
        # Rounded up so that every field is aligned as Triton expects.
        stride = -(-max_rows // 4) * 4
        self._tables_start = stride * len(ROW_FIELDS)
        self._host = torch.zeros(self._tables_start + max_table_entries, dtype=torch.int32, pin_memory=pool.is_cuda)
        self._device = self._host.to(pool.device)
        self._uploaded = torch.cuda.Event() if pool.is_cuda else None
        spans = {name: slice(rank * stride, rank * stride + max_rows) for rank, name in enumerate(ROW_FIELDS)}
        spans["tables"] = slice(self._tables_start, None)
        self._staging = {name: self._host.numpy()[span] for name, span in spans.items()}
        self.fields = {name: self._device[span] for name, span in spans.items()}
        self._staging["indexes"][:] = -1
        self.upload(0)

    def staging(self) -> dict[str, np.ndarray]:
        """The arrays to fill before `upload`."""
        if self._uploaded is not None:
            self._uploaded.synchronize()
        return self._staging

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
        per_row = {name: self.fields[name][:count] for name in ROW_FIELDS if name not in ("tokens", "wanted")}
        return PagedRows(self.layout, self.pool, self.fields["tables"], **per_row)
