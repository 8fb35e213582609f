"""A long list in an option, which the requests of a batch share."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class LongList(tuple[Any, ...]):
    # A GenerationConfig that holds only this option, serialized.
    message: bytes
    derived: dict[Callable[..., Any], Any]
    # About what it takes, with all that is derived from it.
    nbytes: int


def derive(value: tuple[Any, ...], build: Callable[[Any], T]) -> T:
    """`build(value)`, which all the requests that have this list share, and so must not change."""
    if not isinstance(value, LongList):
        return build(value)
    if build not in value.derived:
        value.derived[build] = build(value)
    found: T = value.derived[build]
    return found
