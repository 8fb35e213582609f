"""Answers the Choose, Extend, Rank and Likeliest of all requests together."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from engine_service.device.selector import Selector
from engine_service.device.transfer import Download
from engine_service.request.work import Choose, Extend, Likeliest, Rank
from engine_service.sampling.choosing import choose, guess
from engine_service.sampling.grouping import process_in_place
from engine_service.sampling.item import Item, Reader
from engine_service.sampling.ranking import rank

K = TypeVar("K")
# Gives the device its work for some items, and changes no request.
_Launcher = Callable[[list[Item], Selector], list[Reader]]
_LAUNCHERS: dict[type, _Launcher] = {Choose: choose, Extend: choose, Rank: rank, Likeliest: guess}


class Selection(Generic[K]):
    """Making one launches it. Until it is collected, no result is read and no random draw is used up."""

    def __init__(self, items: dict[K, Item], selector: Selector) -> None:
        self._items, self._selector = items, selector
        self._process([item for item in items.values() if item.owns_logits and item.work.request.edits_in_place])
        by_kind: defaultdict[type, list[Item]] = defaultdict(list)
        for item in items.values():
            by_kind[type(item.work)].append(item)
        self._readers: list[Reader] = []
        for kind, members in by_kind.items():
            launcher = next(launcher for known, launcher in _LAUNCHERS.items() if issubclass(kind, known))
            self._launch(launcher, members)
        self._download = Download(tensor for reader in self._readers for tensor in reader.tensors)

    def __len__(self) -> int:
        return len(self._items)

    def tokens_ahead(self) -> tuple[Tensor | None, dict[K, int]]:
        """The tokens of the Extend items, which may be yet to be computed, and each item's place among them."""
        chosen = [
            (reader.items, reader.tokens)
            for reader in self._readers
            if reader.tokens is not None and isinstance(reader.items[0].work, Extend)
        ]
        if not chosen:
            return None, {}
        place_of = {item: place for place, item in enumerate(item for items, _ in chosen for item in items)}
        places = {key: place_of[item] for key, item in self._items.items() if item in place_of and not item.error}
        return chosen[0][1] if len(chosen) == 1 else torch.cat([tokens for _, tokens in chosen]), places

    def collect(self) -> list[tuple[K, Any]]:
        """Returns each item's answer, or the exception that fails its request."""
        arrays = iter(self._download.wait())
        for reader in self._readers:
            own = [next(arrays) for _ in reader.tensors]
            try:
                reader.use(*own)
            except Exception as error:
                for item in reader.items:
                    item.error = item.error or error
        return [(key, item.error or item.answer) for key, item in self._items.items()]

    def _process(self, items: list[Item]) -> None:
        if not items:
            return
        try:
            process_in_place(items, self._selector)
        except torch.AcceleratorError:
            raise
        except Exception as error:
            # Their logits are spoilt. What one request alone can cause, in a grammar or a plugin, never gets here.
            for item in items:
                item.error = error

    def _launch(self, launcher: _Launcher, items: list[Item]) -> None:
        try:
            self._readers += launcher(items, self._selector)
        except torch.AcceleratorError:
            raise
        except Exception as error:
            if len(items) == 1:
                items[0].error = error
                return
            # Apart, only the request that is at fault fails.
            for item in items:
                self._launch(launcher, [item])
