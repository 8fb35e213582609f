"""Reads the fields of a request that hold JSON as text."""

import json
from typing import Any

from tandem.errors import FieldError

_MAX_JSON_LENGTH = 1_000_000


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
