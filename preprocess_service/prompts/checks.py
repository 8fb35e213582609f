"""Checks that several kinds of prompt share. Each failure names its field."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from tandem.errors import ContextOverflow, FieldError


@dataclass(frozen=True)
class Room:
    """How many tokens a prompt may have, and why."""

    tokens: int
    reason: str

    def check(self, length: int, field: str) -> None:
        if length > self.tokens:
            raise self.overflow(field, f"{length} tokens")

    def overflow(self, field: str, size: str) -> FieldError:
        return ContextOverflow(field, f"got {size}; at most {self.tokens} tokens are allowed, {self.reason}")


def check_range(values: Sequence[int], end: int, field: str) -> None:
    if values and (min(values) < 0 or max(values) >= end):
        index = next(index for index, value in enumerate(values) if not 0 <= value < end)
        raise _out_of_range(values, index, end, field)


def read_in_range(values: Sequence[int], end: int, field: str) -> list[int]:
    """Copies a message's list. Equal values share one object, or each would take four times its place in the copy."""
    known: dict[int, int] = {}
    read = [known.setdefault(value, value) for value in takewhile(range(end).__contains__, values)]
    if (index := len(read)) < len(values):
        raise _out_of_range(values, index, end, field)
    return read


def _out_of_range(values: Sequence[int], index: int, end: int, field: str) -> FieldError:
    return FieldError(f"{field}[{index}]", f"got {values[index]}; must be 0 to {end - 1}")
