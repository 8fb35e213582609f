"""The memory behind the blocks of the KV cache."""

import contextlib
import os
import tempfile
import threading
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from engine_service.cache.pool import Storage
from engine_service.kernels.host_memory import Mapping


class TensorStorage(Storage):
    """All of the pool, taken from the start on."""

    _untouched: Mapping | None = None

    def __init__(self, blocks: int, block_bytes: int, device: torch.device) -> None:
        size = blocks * block_bytes
        if device.type == "cpu":
            self._untouched = Mapping(size)
            memory = self._untouched.bytes
        else:
            memory = torch.zeros(size, dtype=torch.uint8, device=device)
        self.blocks = memory.view(blocks, block_bytes)

    def take_pages_in_background(self) -> None:
        """A virtual machine can take seconds over each gigabyte of new pages, which the start need not wait for."""
        if self._untouched:
            threading.Thread(target=self._untouched.take_pages, name="cache pages", daemon=True).start()

    def copy(self, source: int, target: int) -> None:
        self.blocks[target] = self.blocks[source]

    @property
    def resident_bytes(self) -> int:
        return self.blocks.nbytes


class Reservation(Protocol):
    """Addresses that stay fixed while the memory behind them comes and goes."""

    bytes: Tensor

    @property
    def committed(self) -> int: ...

    def commit(self, end: int) -> None:
        """Raises MemoryError if not all of it can be had."""

    def give_back(self) -> None: ...


class DynamicStorage(TensorStorage):
    """Takes memory as blocks are first used. The pool hands out the lowest blocks first, so use is a prefix."""

    shrinks = True

    def __init__(self, blocks: int, block_bytes: int, device: torch.device, *, is_split: bool = False) -> None:
        """If it `is_split` over tensor-parallel ranks, they must all call `secure` together."""
        self._is_split = is_split
        self._memory: Reservation
        if device.type == "cpu":
            self._memory = Mapping(blocks * block_bytes)
        else:
            from engine_service.kernels.cuda.memory import DeviceMapping

            self._memory = DeviceMapping(blocks * block_bytes)
        self.blocks = self._memory.bytes.view(blocks, block_bytes)
        self._used = 0

    def secure(self, blocks: int) -> int:
        block_bytes = self.blocks.shape[1]
        # Another process may have taken what was free at start.
        with contextlib.suppress(MemoryError):
            self._memory.commit(blocks * block_bytes)
        secured = min(self._memory.committed // block_bytes, len(self.blocks))
        return _least_of_ranks(secured) if self._is_split else secured

    def prepare(self, block: int) -> None:
        self._used = max(self._used, block + 1)

    def give_back(self) -> None:
        self._memory.give_back()
        self._used = 0

    @property
    def resident_bytes(self) -> int:
        return self._used * self.blocks.shape[1]


def _least_of_ranks(count: int) -> int:
    least = torch.tensor(count)
    dist.all_reduce(least, dist.ReduceOp.MIN)
    return int(least)


class OffloadedStorage(TensorStorage):
    """Has a second tier for evicted blocks."""

    def __init__(self, blocks: int, block_bytes: int, device: torch.device, tier_blocks: int) -> None:
        super().__init__(blocks, block_bytes, device)
        # One slot more than asked: making room for a block that returns may push another out first.
        slots = self.tier_slots = tier_blocks + 1
        self._tier = _FileTier(slots, block_bytes) if device.type == "cpu" else _PinnedTier(slots, block_bytes)

    def save(self, block: int, slot: int) -> None:
        self._tier.write(slot, self.blocks[block])

    def restore(self, slot: int, block: int) -> None:
        self._tier.read(slot, self.blocks[block])


class _FileTier:
    def __init__(self, slots: int, block_bytes: int) -> None:
        # It has no name, so it is gone with the process, however that ends.
        self._file = tempfile.TemporaryFile(prefix="tandem-", buffering=0)  # noqa: SIM115
        if hasattr(os, "posix_fallocate"):
            # A full disk is then reported at start, and not in a step.
            os.posix_fallocate(self._file.fileno(), 0, slots * block_bytes)

    def write(self, slot: int, block: Tensor) -> None:
        os.pwrite(self._file.fileno(), block.numpy().data, slot * block.nbytes)

    def read(self, slot: int, block: Tensor) -> None:
        os.preadv(self._file.fileno(), [block.numpy().data], slot * block.nbytes)


class _PinnedTier:
    """Its copies run in the order of the steps' stream, so nothing waits for them."""

    def __init__(self, slots: int, block_bytes: int) -> None:
        memory = Mapping(slots * block_bytes)
        memory.pin()
        self._slots = memory.bytes.view(slots, block_bytes)

    def write(self, slot: int, block: Tensor) -> None:
        self._slots[slot].copy_(block, non_blocking=True)

    def read(self, slot: int, block: Tensor) -> None:
        block.copy_(self._slots[slot], non_blocking=True)
