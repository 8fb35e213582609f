"""A tensor-parallel rank other than the first: it repeats that one's steps, and its changes to the cache."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from engine_service.kernels.paging import RowBuffers
from engine_service.models.loading import load_model
from engine_service.runtime.backend import choose_kernels
from engine_service.runtime.capacity import kv_layout, make_storage
from engine_service.weights.formats import open_weights
from engine_service.weights.reader import Shard, Weights
from tandem.checkpoint import Checkpoint
from tandem.errors import first_line
from tandem.settings.engine import EngineSettings


class Sizes(NamedTuple):
    """The first message. The answer is None, or why the rank cannot start."""

    cache_tokens: int
    max_rows: int
    max_table_entries: int


class RunStep(NamedTuple):
    """The step's hidden rows follow in a broadcast."""

    rows: int
    buffers: np.ndarray


class CallStorage(NamedTuple):
    method: str
    arguments: tuple[int, ...]


@dataclass(frozen=True)
class Group:
    ranks: int
    # Where the ranks find each other.
    folder: str

    def join(self, rank: int, device: torch.device) -> None:
        # The ranks share a machine, and nothing else should be able to reach their sockets.
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, init_method=f"file://{self.folder}/ranks", rank=rank, world_size=self.ranks)
        dist.barrier()


@torch.inference_mode()
def follow(checkpoint: Checkpoint, settings: EngineSettings, group: Group, rank: int, leader: Connection) -> None:
    # Ctrl-C reaches the whole process group, and rank 0 needs this one until it has drained.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        source, stored = open_weights(checkpoint), getattr(checkpoint.config, "dtype", None)
        kernels, _ = choose_kernels(settings, stored, rank, quantized=source.is_quantized)
        model = load_model(Weights(checkpoint, source, kernels, Shard(rank, group.ranks)))
        layout, stack = kv_layout(model, kernels, settings), model.decoder
        sizes: Sizes = leader.recv()
        storage = make_storage(settings, layout, sizes.cache_tokens, kernels.device)
    except Exception as error:
        leader.send(first_line(error))
        return
    leader.send(None)
    group.join(rank, kernels.device)
    buffers = RowBuffers(layout, storage.blocks, sizes.max_rows, sizes.max_table_entries)
    step = kernels.eager_step(stack.forward, buffers) if settings.eager else stack.compile(kernels, buffers)[0]
    storage.take_pages_in_background()
    with contextlib.suppress(EOFError):
        while True:
            match leader.recv():
                case RunStep(rows, snapshot):
                    buffers.restore(snapshot)
                    hidden = torch.empty(rows, stack.width, dtype=kernels.dtype, device=kernels.device)
                    dist.broadcast(hidden, 0)
                    step(hidden)
                case CallStorage(method, arguments):
                    getattr(storage, method)(*arguments)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(0)
