"""Checks that several kinds of prompt share. Each failure names its field."""

import json
from dataclasses import dataclass
from typing import Any

from tandem.errors import FieldError

_MAX_JSON_LENGTH = 1_000_000


@dataclass(frozen=True)
class Room:
    """How many tokens a prompt may have, and why."""

    tokens: int
    reason: str

    def check(self, length: int, field: str) -> None:
        if length > self.tokens:
            raise self.overflow(field, f"{length} tokens")

    def overflow(self, field: str, size: str) -> FieldError:
        return FieldError(field, f"got {size}; at most {self.tokens} tokens are allowed, {self.reason}")


def check_range(values: list[int], end: int, field: str) -> None:
    if values and (min(values) < 0 or max(values) >= end):
        index = next(index for index, value in enumerate(values) if not 0 <= value < end)
        raise FieldError(f"{field}[{index}]", f"got {values[index]}; must be 0 to {end - 1}")


def parse_json_object(text: str, field: str) -> dict[str, Any]:
    """Empty text is an empty object."""
    if len(text) > _MAX_JSON_LENGTH:
        raise FieldError(field, f"got {len(text)} characters of JSON; at most {_MAX_JSON_LENGTH} are allowed")
    try:
        value = json.loads(text or "{}")
        # JSON's escapes can spell what nothing later can take: infinity, or half of a surrogate pair.
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise FieldError(field, f"got {text[:80]!r}; must be a JSON object ({error})") from error
    if not isinstance(value, dict):
        raise FieldError(field, f"got {text[:80]!r}; must be a JSON object")
    return value
