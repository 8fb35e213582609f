"""Reads a JSON object so that no field is of the wrong type, and none goes unread."""

from typing import Any, TypeVar

from tandem.errors import FieldError

T = TypeVar("T")
_NAMES = {str: "a string", int: "an integer", bool: "true or false", list: "an array", dict: "an object"}


class Fields:
    """null means "not given"."""

    def __init__(self, value: Any, path: str = "") -> None:
        if not isinstance(value, dict):
            raise FieldError(path or "body", f"got {value!r:.80}; must be a JSON object")
        self.left: dict[str, Any] = {name: each for name, each in value.items() if each is not None}
        self._path = path

    def path(self, name: str) -> str:
        return f"{self._path}.{name}" if self._path else name

    def take(self, name: str, kind: type[T]) -> T | None:
        value: T | None = self.left.pop(name, None)
        if value is not None and (type(value) is not kind or (isinstance(value, int) and abs(value) >= 2**64)):
            raise FieldError(self.path(name), f"got {value!r:.80}; must be {_NAMES[kind]}")
        return value

    def need(self, name: str, kind: type[T]) -> T:
        value = self.take(name, kind)
        if value is None:
            raise FieldError(self.path(name), f"is missing; must be {_NAMES[kind]}")
        return value

    def inside(self, name: str) -> "Fields":
        return Fields(self.left.pop(name, {}), self.path(name))

    def each(self, name: str) -> list["Fields"]:
        return [Fields(item, f"{self.path(name)}[{at}]") for at, item in enumerate(self.take(name, list) or [])]

    def one_of(self, name: str, *allowed: Any) -> Any:
        """The first is the default."""
        value = self.left.pop(name, allowed[0])
        if value not in allowed:
            raise FieldError(self.path(name), f"got {value!r:.80}; must be {' or '.join(map(repr, allowed))} here")
        return value

    def finish(self) -> None:
        for name in self.left:
            raise FieldError(self.path(name[:80]), "is not a field that this server supports")
