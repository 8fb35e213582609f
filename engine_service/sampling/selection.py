"""Answers the Choose, Extend, Rank and Likeliest of all requests together."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

from engine_service.output.scores import to_host
from engine_service.request.work import Choose, Extend, Likeliest, Rank
from engine_service.sampling.choosing import choose, guess
from engine_service.sampling.item import Item, Reader
from engine_service.sampling.ranking import rank

K = TypeVar("K")
# Gives the device its work for some items, and changes no request.
_Launcher = Callable[[list[Item]], list[Reader]]
_LAUNCHERS: dict[type, _Launcher] = {Choose: choose, Extend: choose, Rank: rank, Likeliest: guess}


class Selection(Generic[K]):
    """Making one launches it. Until it is collected, no result is read and no random draw is used up."""

    def __init__(self, items: dict[K, Item]) -> None:
        self._items = items
        by_kind: defaultdict[type, list[Item]] = defaultdict(list)
        for item in items.values():
            by_kind[type(item.work)].append(item)
        self._readers: list[Reader] = []
        for kind, members in by_kind.items():
            launcher = next(launcher for known, launcher in _LAUNCHERS.items() if issubclass(kind, known))
            self._launch(launcher, members)

    def __len__(self) -> int:
        return len(self._items)

    def collect(self) -> list[tuple[K, Any]]:
        """Returns each item's answer, or the exception that fails its request."""
        # In a single copy, as each one waits for the device.
        arrays = iter(to_host(*(tensor for reader in self._readers for tensor in reader.tensors)))
        for reader in self._readers:
            own = [next(arrays) for _ in reader.tensors]
            try:
                reader.use(*own)
            except Exception as error:
                for item in reader.items:
                    item.error = item.error or error
        return [(key, item.error or item.answer) for key, item in self._items.items()]

    def _launch(self, launcher: _Launcher, items: list[Item]) -> None:
        try:
            self._readers += launcher(items)
        except torch.AcceleratorError:
            raise
        except Exception as error:
            if len(items) == 1:
                items[0].error = error
                return
            # Apart, only the request that is at fault fails.
            for item in items:
                self._launch(launcher, [item])
