"""One request's part in a selection, and the reading of its result."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine_service.request.forward import Work
from engine_service.request.work import Choose, Likeliest, Rank


@dataclass(slots=True, eq=False)
class Item:
    # A Choose, an Extend, a Rank or a Likeliest.
    work: Any
    # Its logits are `count` rows of this tensor, from `first` on.
    logits: Tensor
    first: int
    count: int
    # Whether no strategy has seen its logits, so that the processors may change them in place.
    owns_logits: bool = False
    # The peak and the likeliest token of every row of `logits`, if the model's step has found them.
    best: tuple[Tensor, Tensor] | None = None
    # Under guidance: the logits of the negative prompt.
    negative: Tensor | None = None
    # Its rows in the batch that it is selected in.
    start: int = 0
    end: int = 0
    # What its plugins made of its scores, by stage. They may keep state, so they never see a position twice.
    plugin_scores: dict[str, Tensor] | None = None
    # Set if this request has failed. Its rows stay in the batch, and their results are dropped.
    error: BaseException | None = None
    answer: Any = None
    # Whether the processors have changed its logits in place.
    is_processed: bool = False

    def places(self) -> list[tuple[int, int]]:
        """For each row, the output and the position that its random draws belong to."""
        branches = self.work.branches
        return [
            (each.index, len(each.tokens) + ahead) for each in branches for ahead in range(self.count // len(branches))
        ]

    @staticmethod
    def of(work: Work) -> "Item":
        if isinstance(work, Likeliest):
            return Item(work, work.logits, 0, len(work.logits))
        assert isinstance(work, Choose | Rank)
        return Item(work, work.logits.values, 0, len(work.logits.values), negative=work.logits.negative)


def join_logits(items: list[Item]) -> Tensor:
    """Gives each item its rows in one batch. Adjacent rows of a single tensor are not copied."""
    parts, row = [], 0
    tensor, first, end = items[0].logits, items[0].first, items[0].first
    for item in items:
        if item.logits is not tensor or item.first != end:
            parts.append(tensor[first:end])
            tensor, first = item.logits, item.first
        end = item.first + item.count
        item.start, item.end = row, row + item.count
        row = item.end
    return torch.cat([*parts, tensor[first:end]]) if parts else tensor[first:end].contiguous()


class Reader(NamedTuple):
    """Work that is put off until the device has computed `tensors`. `use` gets them as arrays."""

    items: list[Item]
    use: Callable[..., None]
    tensors: tuple[Tensor, ...]
    # The token of each of the items' rows, if this is what chooses them.
    tokens: Tensor | None = None
