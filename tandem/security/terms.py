"""What a key file may say of a key, after it on its line."""

import math
import re
import time
from dataclasses import dataclass, field
from typing import Any

from tandem.errors import StartupError, overloaded
from tandem.options.table import HIGHEST_PRIORITY

LEAST_WEIGHT, MOST_WEIGHT = 0.01, 100.0
# It becomes the label of a metric.
NAME = re.compile(r"[\w.@-]{1,64}")


@dataclass(frozen=True)
class Terms:
    name: str = ""
    weight: float = 1.0
    max_priority: int = 0
    requests_per_minute: float | None = None
    # Whether its line has any, even if they only repeat the defaults.
    are_stated: bool = field(default=False, compare=False)


_NUMBERS = {
    "weight": (float, LEAST_WEIGHT, MOST_WEIGHT),
    "max_priority": (int, -HIGHEST_PRIORITY, HIGHEST_PRIORITY),
    "requests_per_minute": (int, 1, 10**9),
}


def read_terms(words: list[str], where: str) -> Terms:
    """No message quotes a word, as it may be a key that is out of place."""
    values: dict[str, Any] = {}
    for word in words:
        name, _, text = word.partition("=")
        if name not in ("name", *_NUMBERS) or name in values:
            terms = ", ".join(f"{each}=" for each in ("name", *_NUMBERS))
            raise StartupError(f"{where} is not one API key: after a key come only {terms}, each at most once")
        values[name] = _name(text, where) if name == "name" else _number(name, text, where)
    return Terms(**values, are_stated=bool(values))


def _name(text: str, where: str) -> str:
    if not NAME.fullmatch(text):
        raise StartupError(f"{where}: name must be 1 to 64 letters, digits and _.@-")
    return text


def _number(name: str, text: str, where: str) -> float:
    kind, least, most = _NUMBERS[name]
    try:
        value: float = kind(text)
    except ValueError:
        value = math.nan
    if not least <= value <= most:
        raise StartupError(
            f"{where}: {name} must be {'an integer' if kind is int else 'a number'} from {least} to {most}"
        )
    return value


class RateLimit:
    """A minute's requests may come at once. For the event loop's thread only."""

    def __init__(self, per_minute: float) -> None:
        self._per_minute = self._left = per_minute
        self._counted_at = time.monotonic()

    def take(self) -> None:
        now, per_second = time.monotonic(), self._per_minute / 60
        self._left, self._counted_at = min(self._left + (now - self._counted_at) * per_second, self._per_minute), now
        if self._left < 1:
            problem = f"This API key may make {self._per_minute} requests a minute"
            raise overloaded(problem, retry_seconds=(1 - self._left) / per_second)
        self._left -= 1
