"""Gives adapters to the other ranks. These messages go from thread to thread, beside those of the steps."""

import threading
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor

from engine_service.adapters.changes import Change
from engine_service.adapters.placing import place
from engine_service.adapters.settings import Unservable
from engine_service.adapters.sites import find_sites
from engine_service.kernels.interface import Kernels
from engine_service.kernels.terms import TermTable
from engine_service.models.base import Model
from tandem.errors import first_line

_TAG = 1


def share_adapter(slot: int, changes: dict[str, Change]) -> None:
    """For the first rank. Each other rank cuts its own part from the whole."""
    tensors = {"slot": torch.tensor(slot)}
    for module, change in changes.items():
        for part, value in (change._asdict() | {"scale": torch.tensor(change.scale, dtype=torch.float64)}).items():
            if value is not None:
                tensors[f"{module}.{part}"] = value.clone(memory_format=torch.contiguous_format)
    content, others = safetensors.torch.save(tensors), range(1, dist.get_world_size())
    for rank in others:
        _send(content, rank)
    if problems := [f"rank {rank} cannot take it: {said.decode()}" for rank in others if (said := _receive(rank))]:
        raise Unservable(problems[0])


class FollowedAdapters:
    """What another rank keeps of them. It answers the first rank even if its model has not loaded."""

    def __init__(self) -> None:
        self.table: TermTable | None = None
        self._thread = threading.Thread(target=self._serve, name="adapters", daemon=True)

    def in_use(self) -> AbstractContextManager[object]:
        """For each step: this rank may still be in one that the first has finished, and whose slots it has freed."""
        return self.table.lock if self.table else nullcontext()

    def prepare(self, model: Model, kernels: Kernels, slots: int) -> None:
        self._sites, self._kernels = find_sites(model, embeds=False), kernels
        self.table = TermTable(self._sites.operands, self._sites.bare, 1 + slots, kernels.device)

    def start(self) -> None:
        """Once is enough, and twice does no harm."""
        if not self._thread.is_alive():
            self._thread.start()

    @torch.inference_mode()
    def _serve(self) -> None:
        # It ends with the first rank, and the lifeline tells of that.
        with suppress(RuntimeError):
            while True:
                _send(self._take(_receive(0)).encode(), 0)

    def _take(self, content: bytes) -> str:
        """Returns what went wrong. With no table, `Readiness` has a better reason to give."""
        if self.table is None:
            return ""
        try:
            tensors = safetensors.torch.load(content)
            slot = int(tensors.pop("slot"))
            self.table.fill(slot, place(_changes(tensors), self._sites, self._kernels))
        except Exception as error:
            return first_line(error)
        return ""


def _changes(tensors: dict[str, Tensor]) -> dict[str, Change]:
    parts: dict[str, dict[str, Any]] = {}
    for name, tensor in tensors.items():
        module, _, part = name.rpartition(".")
        parts.setdefault(module, {})[part] = float(tensor) if part == "scale" else tensor
    return {module: Change(**own) for module, own in parts.items()}


def _send(content: bytes, rank: int) -> None:
    dist.send(torch.tensor([len(content)]), rank, tag=_TAG)
    if content:
        dist.send(torch.frombuffer(bytearray(content), dtype=torch.uint8), rank, tag=_TAG)


def _receive(rank: int) -> bytes:
    length = torch.zeros(1, dtype=torch.int64)
    dist.recv(length, rank, tag=_TAG)
    content = torch.empty(int(length), dtype=torch.uint8)
    if len(content):
        dist.recv(content, rank, tag=_TAG)
    return content.numpy().tobytes()
