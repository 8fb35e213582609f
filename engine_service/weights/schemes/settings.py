"""Reads a quantization_config, which may hold anything."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from tandem.errors import StartupError

_T = TypeVar("_T")


class SchemeError(StartupError):
    """Why a checkpoint cannot be served."""


@dataclass(frozen=True)
class Settings:
    """An object in the configuration. A value of null counts as missing."""

    values: dict[str, Any]
    # Where it is, for messages.
    path: str

    def refusal(self, key: str, expected: str) -> SchemeError:
        value = self.values.get(key)
        return SchemeError(f"{self.path}.{key} is {'missing' if value is None else repr(value)[:80]}; {expected}")

    def get(self, key: str, kind: type[_T], default: _T | None = None) -> _T:
        value = default if self.values.get(key) is None else self.values[key]
        if type(value) is not kind:
            raise self.refusal(key, f"it must be of type {kind.__name__}")
        return value

    def choice(self, key: str, served: Collection[_T], default: _T | None = None) -> _T:
        """Names are in any case."""
        value: Any = self.get(key, type(next(iter(served))), default)
        choice = cast(_T, value.lower() if isinstance(value, str) else value)
        if choice not in served:
            raise self.refusal(key, f"Tandem serves only {', '.join(map(str, served))}")
        return choice

    def part(self, key: str) -> "Settings":
        return Settings(self.get(key, dict, {}), f"{self.path}.{key}")

    def names(self, key: str) -> list[str]:
        names: list[str] = self.get(key, list, [])
        if not all(isinstance(name, str) for name in names):
            raise self.refusal(key, "it must be a list of names")
        return names

    def group_size(self) -> int | None:
        """None if a whole row is one group."""
        size = self.get("group_size", int, 128)
        if size < 1 and size != -1:
            raise self.refusal("group_size", "it must be positive, or -1")
        return None if size == -1 else size

    def block_size(self, key: str) -> tuple[int, int]:
        sizes = self.get(key, list)
        if len(sizes) != 2 or not all(type(size) is int and size > 0 for size in sizes):
            raise self.refusal(key, "it must be two positive integers")
        return sizes[0], sizes[1]

    def forbid(self, key: str, feature: str) -> None:
        if self.values.get(key):
            raise SchemeError(f"{self.path}.{key} is set, and Tandem does not serve {feature}")

    def pattern(self, expression: str) -> re.Pattern[str]:
        try:
            return re.compile(expression)
        except re.error as error:
            raise SchemeError(f"{self.path} has {expression!r}, which is no regular expression: {error}") from error
