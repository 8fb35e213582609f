"""Tensor parallelism: each rank holds a share of every layer, and of every block of the cache.

The engine is rank 0. It alone schedules, embeds and chooses tokens; the others repeat its steps and its
changes to the cache, which it sends them in order.
"""

from collections.abc import Callable
from dataclasses import fields
from importlib.metadata import version
from typing import Any, TypeVar

import torch

from engine_service.cache.pool import Storage
from engine_service.kernels.paging import RowBuffers
from engine_service.runtime import rank_messages as messages
from engine_service.runtime.rank_messages import Argument, Readiness, Sizes
from engine_service.runtime.ranks import end_at_once
from tandem.checkpoint import Checkpoint
from tandem.errors import StartupError, first_line
from tandem.settings.engine import EngineSettings
from tandem.settings.torchrun import local_ranks

T = TypeVar("T")

# These name a machine's own cores and files. The weights that they lead to are compared instead.
_MAY_DIFFER = {"threads", "revision", "tokenizer", "assistant_model", "plugin", "adapter", "adapter_dir"}


class Followers:
    """The other ranks, as rank 0 sees them inside `leading_ranks`."""

    def __init__(self, checkpoint: Checkpoint, settings: EngineSettings, device: torch.device) -> None:
        ranks = local_ranks(settings)
        if device.type == "cuda" and (found := torch.cuda.device_count()) < ranks:
            raise StartupError(f"--tensor-parallel needs a GPU for each of {ranks} ranks here, and torch finds {found}")
        self._name, self._own = checkpoint.name, Readiness(version=version("tandem-llm"), settings=settings)
        # They travel with the next step.
        self._storage_calls: list[int] = []

    def expect_weights(self, digest: str) -> None:
        """Each machine reads its own copy of the files. `connect` refuses a rank that found others."""
        self._own.weights_digest = digest

    def connect(self, cache_tokens: int, buffers: RowBuffers) -> None:
        """Waits for the ranks to load their weights and make their caches."""
        messages.send(Sizes(cache_tokens, buffers.max_rows, buffers.max_table_entries))
        for rank, readiness in enumerate(messages.exchange_readiness(self._own)):
            if problem := readiness.problem or self._difference(readiness):
                raise StartupError(f"Rank {rank} cannot start: {problem}")

    def lead(self, step: Callable[..., T], buffers: RowBuffers) -> Callable[..., T]:
        def run_on_every_rank(*arguments: Argument) -> T:
            try:
                self._send(buffers.snapshot(), messages.describe_arguments(arguments))
                messages.send_tensors(arguments)
                return step(*arguments)
            except Exception as error:
                # The others are somewhere in the middle of it, so no later step could be right.
                end_at_once(f"A step of the ranks has failed ({first_line(error)})")

        return run_on_every_rank

    def mirrored(self, storage: Storage) -> Storage:
        return _MirroredStorage(storage, self._call_storage)

    def _difference(self, other: Readiness) -> str | None:
        own = self._own
        if other.version != own.version:
            return f"it runs Tandem {other.version}, and rank 0 runs {own.version}"
        for name in (field.name for field in fields(EngineSettings) if field.name not in _MAY_DIFFER):
            theirs, ours = getattr(other.settings, name), getattr(own.settings, name)
            if theirs != ours:
                return f"its --{name.replace('_', '-')} is {theirs}, and that of rank 0 is {ours}"
        has_folders = [each.settings.adapter_dir is not None for each in (own, other)]
        if len(own.settings.adapter or ()) != len(other.settings.adapter or ()) or len(set(has_folders)) > 1:
            return "it needs as many --adapter as rank 0, and --adapter-dir only if that has it"
        if own.weights_digest and other.weights_digest != own.weights_digest:
            return f"its weights are not those that rank 0 found in {self._name}"
        return None

    def _call_storage(self, method: str, *arguments: int) -> None:
        self._storage_calls += messages.write_storage_call(method, arguments)
        # No step is coming to carry these: the engine is idle, or waits for every rank's answer.
        if method in ("give_back", "secure"):
            self._send((), ())

    def _send(self, buffers: Any, arguments: Any) -> None:
        calls, self._storage_calls = self._storage_calls, []
        messages.send(calls, buffers, arguments)


class _MirroredStorage(Storage):
    """Makes each change on every rank."""

    def __init__(self, own: Storage, tell_others: Callable[..., None]) -> None:
        self._own, self._tell_others = own, tell_others
        self.tier_slots, self.shrinks = own.tier_slots, own.shrinks

    def copy(self, source: int, target: int) -> None:
        self._call("copy", source, target)

    def secure(self, blocks: int) -> int:
        self._tell_others("secure", blocks)
        return self._own.secure(blocks)

    def prepare(self, block: int) -> None:
        self._call("prepare", block)

    def give_back(self) -> None:
        self._call("give_back")

    def save(self, block: int, slot: int) -> None:
        self._call("save", block, slot)

    def restore(self, slot: int, block: int) -> None:
        self._call("restore", slot, block)

    def _call(self, method: str, *arguments: int) -> None:
        # First here, so that the others are not told of a change that fails.
        getattr(self._own, method)(*arguments)
        self._tell_others(method, *arguments)
