"""Host memory: how much there is, and large allocations of it."""

import contextlib
import ctypes
import mmap
import os
import sys
import threading
from pathlib import Path

import psutil
import torch
from torch import Tensor

HUGE_PAGE_BYTES = 2 * 2**20
_MADV_POPULATE_WRITE = 23
# For cgroups v2 and v1: the limit, the usage, and the statistic for cached files that can be dropped.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "total_inactive_file"),
)


def available_host_bytes(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """What this process can still take, within its container's limit."""
    available: int = psutil.virtual_memory().available
    for limit_file, usage_file, reclaimable in _CGROUP_FILES:
        # An unlimited group has no file, or one that says "max".
        with contextlib.suppress(OSError, ValueError):
            limit, usage = (int((cgroup / name).read_text()) for name in (limit_file, usage_file))
            statistics = (cgroup / limit_file).with_name("memory.stat").read_text()
            droppable = int(dict(line.split() for line in statistics.splitlines()).get(reclaimable, 0))
            available = min(available, limit - usage + droppable)
    return available


class Mapping:
    """Address space whose pages are taken when first written. Huge pages spare the TLB when streaming."""

    def __init__(self, size: int) -> None:
        self._map = mmap.mmap(-1, size + HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(AttributeError, OSError):
            self._map.madvise(mmap.MADV_HUGEPAGE)
        whole = torch.frombuffer(self._map, dtype=torch.uint8)
        start = -whole.data_ptr() % HUGE_PAGE_BYTES
        self.bytes = whole[start : start + size]
        self.committed = size

    def commit(self, end: int) -> None:
        """Writing is enough."""

    def take_pages(self) -> None:
        """Changes no byte, so the memory may be in use. It lowers the calling thread's priority for good.

        Where the system lacks this call, pages are still taken when first written.
        """
        if sys.platform != "linux":
            return
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)
        # Through ctypes, which releases the GIL; and by the page, as other threads' mmap() waits for each call.
        madvise = ctypes.CDLL(None).madvise
        for page in self.bytes.split(HUGE_PAGE_BYTES):
            madvise(ctypes.c_void_p(page.data_ptr()), ctypes.c_size_t(len(page)), _MADV_POPULATE_WRITE)

    def pin(self) -> None:
        """Lets a GPU copy to and from it. torch's own pinned memory would be rounded up to a power of two."""
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(self.bytes.data_ptr(), len(self.bytes), 0))

    def give_back(self) -> None:
        self._map.madvise(mmap.MADV_DONTNEED)


class HugePageArena:
    """Places tensors end to end, as most weights are smaller than a huge page."""

    _SLAB_BYTES = 256 * 2**20
    _ALIGNMENT = 128

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        if size > len(self._rest):
            self._rest = Mapping(max(size, self._SLAB_BYTES)).bytes
        taken, self._rest = self._rest[:size], self._rest[size + -size % self._ALIGNMENT :]
        return taken
