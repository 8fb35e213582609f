"""Which adapters an engine has by name, and which of them are in memory."""

import asyncio
import functools
import gc
import itertools
import logging
import os
import time
import weakref
from collections.abc import Callable, Mapping, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, TypeVar

import cachetools
import grpc

from engine_service.adapters.changes import Change
from engine_service.adapters.files import weights_file
from engine_service.adapters.settings import Unservable
from engine_service.cache.prompt import Adapter, digest
from engine_service.kernels.operands import Site
from engine_service.kernels.terms import Term
from tandem.checkpoint import ADAPTER_CONFIG, Checkpoint
from tandem.errors import FieldError

logger = logging.getLogger(__name__)

T = TypeVar("T")
# Changes whenever an adapter's files do.
Stamp = tuple[tuple[int, ...], ...]

# The most adapters of the folder that are in memory at once, however small they are.
FOLDER_SLOTS = 256
_WAIT_SECONDS = 0.02
_WAITS_A_COLLECTION = 50
# How long unchanged files are refused without being read again. Not for good, as memory may have been short.
_REFUSED_SECONDS = 30


@dataclass(frozen=True)
class Prepared:
    """An adapter that has been read and checked, on the host."""

    digest: bytes
    changes: dict[str, Change]
    terms: dict[Site, Term]

    @property
    def nbytes(self) -> int:
        return sum(term.nbytes for term in self.terms.values())


class Loader(Protocol):
    def prepare(self, adapter: Checkpoint) -> Prepared: ...

    def fill(self, slot: int, prepared: Prepared | None) -> None:
        """None empties the slot."""


@dataclass(eq=False)
class _Resident:
    name: str
    stamp: Stamp
    slot: int
    digest: bytes
    nbytes: int
    used_at: float = field(default_factory=time.monotonic)
    # Every prompt that has it holds this one object, so it lives until no step can have the slot.
    _lent: Callable[[], Adapter | None] = lambda: None

    @property
    def is_idle(self) -> bool:
        return self._lent() is None

    def lend(self) -> Adapter:
        adapter = self._lent() or Adapter(self.slot, self.digest)
        self._lent, self.used_at = weakref.ref(adapter), time.monotonic()
        return adapter


class AdapterFolder:
    """Loads a folder's adapters as they are asked for. Its state is changed only on the event loop."""

    def __init__(self, folder: Path, loader: Loader, first_slot: int, most_bytes: int) -> None:
        self._folder, self._loader, self._most_bytes = folder, loader, most_bytes
        self._slots = range(first_slot, first_slot + FOLDER_SLOTS)
        self.loads = 0
        self._resident: list[_Resident] = []
        # Those that new requests get. The others are outdated or evicted, and stay only for requests that run.
        self._current: dict[str, _Resident] = {}
        self._under_way: dict[tuple[str, Stamp], asyncio.Task[Adapter]] = {}
        self._faults: MutableMapping[tuple[str, Stamp], str] = cachetools.TTLCache(FOLDER_SLOTS, _REFUSED_SECONDS)
        # Loads take turns, so one that waits for room is not overtaken.
        self._turn = asyncio.Lock()
        self._thread = ThreadPoolExecutor(1, "adapters")

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in list(self._resident))

    def names(self) -> list[str]:
        with suppress(OSError):
            return sorted(name for name in os.listdir(self._folder) if self._stamp(name) is not None)
        return []

    async def get(self, name: str) -> Adapter | None:
        """None if the folder has no such adapter."""
        stamp, current = await asyncio.to_thread(self._stamp, name), self._current.get(name)
        if current is not None and current.stamp == stamp:
            return current.lend()
        self._current.pop(name, None)
        if stamp is None:
            return None
        if (fault := self._faults.get((name, stamp))) is not None:
            raise _refusal(fault)
        if (load := self._under_way.get((name, stamp))) is None:
            load = self._under_way[name, stamp] = asyncio.create_task(self._load(name, stamp))
            load.add_done_callback(functools.partial(self._forget, name, stamp))
        # A caller that gives up leaves the load to the others, and to its own next try.
        return await asyncio.shield(load)

    def _stamp(self, name: str) -> Stamp | None:
        """A name is never a path: only what lies directly in the folder, and is not hidden, has a stamp."""
        if not name.isprintable() or name.startswith(".") or Path(name).name != name:
            return None
        folder, stamp = self._folder / name, []
        with suppress(OSError):
            for file in (folder / ADAPTER_CONFIG, weights_file(folder)):
                status = file.stat()
                stamp.append((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        return tuple(stamp) or None

    def _forget(self, name: str, stamp: Stamp, load: asyncio.Task[Adapter]) -> None:
        del self._under_way[name, stamp]
        if not load.cancelled() and (error := load.exception()):
            logger.warning("%s", error)
            if isinstance(error, FieldError):
                self._faults[name, stamp] = error.problem

    async def _load(self, name: str, stamp: Stamp) -> Adapter:
        async with self._turn:
            try:
                prepared = await self._off_loop(self._loader.prepare, Checkpoint(name, self._folder / name, ""))
                if await self._off_loop(self._stamp, name) != stamp:
                    # The settings might be of one version, and the tensors of another.
                    stamp = ()
                    prepared = await self._off_loop(self._prepare_at_rest, name)
                await self._make_room(prepared.nbytes)
                slot = min(set(self._slots) - {each.slot for each in self._resident})
                await self._off_loop(self._loader.fill, slot, prepared)
            except Unservable as error:
                raise _refusal(f"the adapter {name!r} cannot be served: {error}") from None
            resident = self._current[name] = _Resident(name, stamp, slot, prepared.digest, prepared.nbytes)
            self._resident.append(resident)
            self.loads += 1
            logger.info("Loaded the adapter %r (%.1f MB)", name, resident.nbytes / 2**20)
            return resident.lend()

    def _prepare_at_rest(self, name: str) -> Prepared:
        before, prepared = self._stamp(name), self._loader.prepare(Checkpoint(name, self._folder / name, ""))
        if self._stamp(name) != before:
            raise Unservable("its files are still being written")
        return prepared

    async def _make_room(self, size: int) -> None:
        """Unloads idle adapters, the least recently used first. Where that is too little, it waits for busy ones."""
        if size > self._most_bytes:
            raise Unservable(f"it takes {size / 2**20:.1f} MB, and --adapter-megabytes is {self._most_bytes // 2**20}")
        for waits in itertools.count(1):
            for each in sorted(self._resident, key=lambda each: (self._is_current(each), each.used_at)):
                if each.is_idle and not (self._is_current(each) and self._fits(size, self._resident)):
                    await self._unload(each)
            if self._fits(size, self._resident):
                return
            # New requests would keep a busy one busy for ever, so they wait their turn to load it again.
            while not self._fits(size, list(self._current.values())):
                del self._current[min(self._current.values(), key=lambda each: each.used_at).name]
            await asyncio.sleep(_WAIT_SECONDS)
            if not waits % _WAITS_A_COLLECTION:
                # The traceback of a failed request may hold its prompt in a cycle.
                gc.collect()

    async def _unload(self, resident: _Resident) -> None:
        if self._is_current(resident):
            del self._current[resident.name]
        self._resident.remove(resident)
        await self._off_loop(self._loader.fill, resident.slot, None)
        logger.info("Unloaded the adapter %r", resident.name)

    def _is_current(self, resident: _Resident) -> bool:
        return self._current.get(resident.name) is resident

    def _fits(self, size: int, beside: list[_Resident]) -> bool:
        return len(beside) < len(self._slots) and size + sum(each.nbytes for each in beside) <= self._most_bytes

    async def _off_loop(self, work: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)


def _refusal(problem: str) -> FieldError:
    return FieldError("adapter", problem, grpc.StatusCode.FAILED_PRECONDITION)


@dataclass(frozen=True)
class AdapterStore:
    # Loaded at start, for good. The one named "" is the model itself, where that is an adapter.
    fixed: Mapping[str, Adapter] = field(default_factory=dict)
    folder: AdapterFolder | None = None

    async def names(self) -> list[str]:
        found = await asyncio.to_thread(self.folder.names) if self.folder else []
        return list(filter(None, dict.fromkeys([*self.fixed, *found])))

    def digest_with(self, weights_digest: str) -> str:
        """Engines that agree on this give one answer to each fixed name."""
        parts = [part for name in sorted(self.fixed) for part in (name.encode(), self.fixed[name].digest)]
        return digest(weights_digest.encode(), *parts).hex()[:32] if parts else weights_digest

    def is_at_hand(self, name: str) -> bool:
        """Whether `fixed` alone answers for this name."""
        return not name or name in self.fixed

    def at_hand(self, name: str) -> Adapter | None:
        """None stands for the bare model."""
        if not self.is_at_hand(name):
            raise FieldError("adapter", f"got {name[:200]!r}; this engine has none so named", grpc.StatusCode.NOT_FOUND)
        return self.fixed.get(name)

    async def get(self, name: str) -> Adapter | None:
        if self.folder is None or self.is_at_hand(name):
            return self.at_hand(name)
        return await self.folder.get(name) or self.at_hand(name)
