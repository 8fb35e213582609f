"""Checks that several kinds of prompt share. Each failure names its field."""

from collections.abc import Sequence
from dataclasses import dataclass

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
        raise FieldError(f"{field}[{index}]", f"got {values[index]}; must be 0 to {end - 1}")
