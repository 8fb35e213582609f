"""Tensor parallelism: each rank holds a share of every layer, and of every block of the cache.

The engine is rank 0. It alone schedules, embeds and chooses tokens; the others repeat its steps and its
changes to the cache, which it sends them in order.
"""

import contextlib
import logging
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import threading
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from engine_service.kernels.interface import Step, eager_step
from engine_service.kernels.paging import RowBuffers
from engine_service.models.loading import load_model
from engine_service.runtime.backend import choose_kernels
from engine_service.runtime.capacity import kv_layout, make_storage
from engine_service.runtime.storage import TensorStorage
from engine_service.weights.reader import Shard
from tandem.checkpoint import Checkpoint, first_line
from tandem.errors import StartupError
from tandem.settings.engine import EngineSettings

logger = logging.getLogger(__name__)

_MIRRORED = ("copy", "prepare", "save", "holds", "restore", "give_back")


class Followers:
    """The other ranks, as rank 0 sees them. They end when it does, and it ends when one of them does."""

    def __init__(self, checkpoint: Checkpoint, settings: EngineSettings, device: torch.device) -> None:
        count = settings.tensor_parallel
        if device.type == "cuda" and torch.cuda.device_count() < count:
            raise StartupError(
                f"--tensor-parallel {count} needs as many GPUs, and torch finds {torch.cuda.device_count()}"
            )
        self._count, self._device = count, device
        self._folder = tempfile.TemporaryDirectory(prefix="tandem-")
        self._pipes = []
        self._processes = []
        for rank in range(1, count):
            ours, theirs = multiprocessing.Pipe()
            arguments = checkpoint, settings, rank, self._folder.name, theirs
            process = multiprocessing.get_context("spawn").Process(target=_follow, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def connect(self, blocks: int, buffers: RowBuffers) -> None:
        """Waits for the ranks to load their weights and make their caches."""
        self._send(blocks, buffers.max_rows, buffers.max_table_entries)
        for rank, pipe in enumerate(self._pipes, 1):
            try:
                problem = pipe.recv()
            except (EOFError, OSError):
                problem = "it has died"
            if problem is not None:
                raise StartupError(f"Rank {rank} cannot start: {problem}")
        threading.Thread(target=self._watch, name="ranks", daemon=True).start()
        _join_group(0, self._count, self._folder.name, self._device)
        self._folder.cleanup()

    def lead(self, step: Step, buffers: RowBuffers) -> Step:
        def run(hidden: Tensor) -> Tensor:
            self._send("step", len(hidden), buffers.snapshot())
            dist.broadcast(hidden, 0)
            return step(hidden)

        return run

    def mirror(self, storage: TensorStorage) -> None:
        def mirrored(name: str, own: Any) -> Any:
            def call(*arguments: Any) -> Any:
                self._send(name, *arguments)
                return own(*arguments)

            return call

        for name in _MIRRORED:
            setattr(storage, name, mirrored(name, getattr(storage, name)))

    def _send(self, *command: Any) -> None:
        for pipe in self._pipes:
            # A rank that is gone is reported by `connect` or `_watch`.
            with contextlib.suppress(OSError):
                pipe.send(command)

    def _watch(self) -> None:
        multiprocessing.connection.wait([process.sentinel for process in self._processes])
        if threading.main_thread().is_alive():
            logger.critical("A rank has died, so the engine ends")
            # The engine's thread may be stuck in a sum that will never complete.
            os._exit(1)


def _join_group(rank: int, count: int, folder: str, device: torch.device) -> None:
    # The ranks share a machine, and nothing else should be able to reach their sockets.
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=f"file://{folder}/ranks", rank=rank, world_size=count)
    dist.barrier()


def _follow(checkpoint: Checkpoint, settings: EngineSettings, rank: int, folder: str, pipe: Any) -> None:
    # Ctrl-C reaches the whole process group, and rank 0 needs this one until it has drained.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with torch.inference_mode():
        try:
            kernels, _ = choose_kernels(settings, getattr(checkpoint.config, "dtype", None), rank)
            model = load_model(checkpoint, kernels, Shard(rank, settings.tensor_parallel))
            blocks, max_rows, max_table_entries = pipe.recv()
            layout, stack = kv_layout(model, kernels, settings), model.decoder
            storage = make_storage(settings, blocks, layout.block_bytes, kernels.device)
        except Exception as error:
            return pipe.send(first_line(error))  # type: ignore[no-any-return]
        pipe.send(None)
        _join_group(rank, settings.tensor_parallel, folder, kernels.device)
        buffers = RowBuffers(layout, storage.blocks, max_rows, max_table_entries)
        step = eager_step(stack.forward, buffers) if settings.eager else stack.compile(kernels, buffers)[0]
        with contextlib.suppress(EOFError):
            while True:
                name, *arguments = pipe.recv()
                if name == "step":
                    buffers.restore(arguments[1])
                    hidden = torch.empty(arguments[0], stack.width, dtype=kernels.dtype, device=kernels.device)
                    dist.broadcast(hidden, 0)
                    step(hidden)
                else:
                    getattr(storage, name)(*arguments)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(0)
