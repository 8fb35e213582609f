"""Tensor parallelism: each rank holds a share of every layer, and of every block of the cache.

The engine is rank 0. It alone schedules, embeds and chooses tokens; the others repeat its steps and its
changes to the cache, which it sends them in order.
"""

import contextlib
import logging
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import threading
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from engine_service.cache.pool import Storage
from engine_service.kernels.interface import Step
from engine_service.kernels.paging import RowBuffers
from engine_service.runtime.follower import CallStorage, Group, RunStep, Sizes, follow
from tandem.checkpoint import Checkpoint
from tandem.errors import StartupError
from tandem.settings.engine import EngineSettings

logger = logging.getLogger(__name__)


class Followers:
    """The other ranks, as rank 0 sees them. They end when it does, and it ends when one of them does."""

    def __init__(self, checkpoint: Checkpoint, settings: EngineSettings, device: torch.device) -> None:
        ranks = settings.tensor_parallel
        if device.type == "cuda" and (found := torch.cuda.device_count()) < ranks:
            raise StartupError(f"--tensor-parallel {ranks} needs as many GPUs, and torch finds {found}")
        self._folder = tempfile.TemporaryDirectory(prefix="tandem-")
        self._group, self._device = Group(ranks, self._folder.name), device
        self._pipes = []
        self._processes = []
        for rank in range(1, ranks):
            ours, theirs = multiprocessing.Pipe()
            arguments = checkpoint, settings, self._group, rank, theirs
            process = multiprocessing.get_context("spawn").Process(target=follow, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def connect(self, cache_tokens: int, buffers: RowBuffers) -> None:
        """Waits for the ranks to load their weights and make their caches."""
        self._send(Sizes(cache_tokens, buffers.max_rows, buffers.max_table_entries))
        for rank, pipe in enumerate(self._pipes, 1):
            try:
                problem = pipe.recv()
            except (EOFError, OSError):
                problem = "it has died"
            if problem is not None:
                raise StartupError(f"Rank {rank} cannot start: {problem}")
        threading.Thread(target=self._watch, name="ranks", daemon=True).start()
        self._group.join(0, self._device)
        self._folder.cleanup()

    def lead(self, step: Step, buffers: RowBuffers) -> Step:
        def run_on_every_rank(hidden: Tensor) -> Tensor:
            self._send(RunStep(len(hidden), buffers.snapshot()))
            dist.broadcast(hidden, 0)
            return step(hidden)

        return run_on_every_rank

    def mirrored(self, storage: Storage) -> Storage:
        return _MirroredStorage(storage, self._send)

    def _send(self, message: Sizes | RunStep | CallStorage) -> None:
        for pipe in self._pipes:
            # A rank that is gone is reported by `connect` or `_watch`.
            with contextlib.suppress(OSError):
                pipe.send(message)

    def _watch(self) -> None:
        multiprocessing.connection.wait([process.sentinel for process in self._processes])
        if threading.main_thread().is_alive():
            logger.critical("A rank has died, so the engine ends")
            # The engine's thread may be stuck in a sum that will never complete.
            os._exit(1)


class _MirroredStorage(Storage):
    """Makes each change on every rank."""

    def __init__(self, own: Storage, send: Callable[[CallStorage], None]) -> None:
        self._own, self._send = own, send
        self.tier_slots, self.shrinks = own.tier_slots, own.shrinks

    def copy(self, source: int, target: int) -> None:
        self._call("copy", source, target)

    def prepare(self, block: int) -> None:
        self._call("prepare", block)

    def give_back(self) -> None:
        self._call("give_back")

    def save(self, block: int, slot: int) -> None:
        self._call("save", block, slot)

    def restore(self, slot: int, block: int) -> None:
        self._call("restore", slot, block)

    def _call(self, method: str, *arguments: int) -> None:
        self._send(CallStorage(method, arguments))
        getattr(self._own, method)(*arguments)
