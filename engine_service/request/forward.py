"""The first thing that a strategy yields: a request for logits. `work.py` has the rest."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from engine_service.cache.sequence import Sequence
from engine_service.device.transfer import rows_at


class Work:
    """What a strategy yields. The engine serves each kind for all requests together, and sends the answer back."""

    __slots__ = ()


T = TypeVar("T")
Steps = Generator[Work, Any, T]


@dataclass(slots=True)
class Forward(Work):
    """Runs a model. The answer is the logits of the last `keep` tokens of each sequence, as one tensor."""

    sequences: list[Sequence]
    keep: int = 1


@dataclass(slots=True)
class While(Work):
    """Sits out this step, and the next ones while `holds`. The answer is None.

    A request that waits for another's work must hold no sequence, since the other may need the whole cache.
    """

    holds: Callable[[], bool]


class OutOfCapacity(Exception):
    """Raised at a `Forward` that the cache cannot hold even with no other request in it."""


class Logits(NamedTuple):
    """Float32 rows over the vocabulary. Treat them as read-only."""

    values: Tensor
    # Under guidance: the same rows for the negative prompt.
    negative: Tensor | None = None

    def rows(self, index: slice | list[int]) -> "Logits":
        def of(logits: Tensor) -> Tensor:
            return rows_at(logits, index) if isinstance(index, list) else logits[index]

        return Logits(of(self.values), None if self.negative is None else of(self.negative))
