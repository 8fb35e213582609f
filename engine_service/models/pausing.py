"""Lets whoever runs a model's long part stop it midway."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_pause: ContextVar[Callable[[], None]] = ContextVar("pause", default=lambda: None)


def may_pause() -> None:
    """Other steps may run before this returns."""
    _pause.get()()


@contextmanager
def pausing_with(pause: Callable[[], None]) -> Iterator[None]:
    token = _pause.set(pause)
    try:
        yield
    finally:
        _pause.reset(token)
