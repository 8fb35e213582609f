"""Parses a JSON body, once it has been measured: a few bytes of it can become a hundred."""

import json
import re
from collections.abc import Iterable
from typing import Any

from pydantic_core import from_json

from tandem.errors import FieldError

MOST_OF_A_KIND = 1_000_000
_FIELDS_OF_IDS = ("prompt", "input", "tokens")
_OTHER_VALUES = "values, besides the ids of its prompts"
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
# The whole numbers with which an array opens, but for its last.
_LEADING_IDS = re.compile(r"\[[0-9 \t\r\n,]*,")


def parse_json(data: bytes) -> Any:
    try:
        text = data.decode(json.detect_encoding(data))
        if _most_values(text) <= MOST_OF_A_KIND:
            return _parse_strictly(text)
        # Only ids may be this many, so all else is measured and checked without them.
        outline = _LEADING_IDS.sub("[", text, MOST_OF_A_KIND)
        _check_size(outline)
        _parse_strictly(outline)
        return _parse_with_many_ids(text)
    except ValueError as error:
        raise FieldError("body", f"is not valid JSON: {error}") from None


def check_texts(texts: Iterable[str]) -> None:
    """For the fields of a form, which may be JSON."""
    _check_count(sum(map(_most_values, texts)), "quotes, brackets and commas in its fields")


def _most_values(text: str) -> int:
    return sum(map(text.count, '"[{,'))


def _parse_strictly(text: str) -> Any:
    """It takes no NaN, no half of a character, and nothing nested over 200 deep."""
    return from_json(text, allow_inf_nan=False)


def _check_size(outline: str) -> None:
    bare, strings = _STRING.subn("", outline, MOST_OF_A_KIND + 1)
    _check_count(strings + bare.count("[") + bare.count("{"), "strings, arrays and objects")
    _check_count(bare.count(","), _OTHER_VALUES)


def _parse_with_many_ids(text: str) -> Any:
    """Equal numbers share one object, so that an id takes 8 bytes instead of 40. Other threads run between them."""
    known: dict[str, int] = {}
    count = 0

    def number(digits: str) -> int:
        nonlocal count
        count += 1
        if (value := known.get(digits)) is None:
            _check_count(len(known) + 1, "different numbers")
            value = known[digits] = int(digits)
        return value

    body = json.loads(text, parse_int=number)
    ids = sum(_count_ids(body.get(field)) for field in _FIELDS_OF_IDS) if isinstance(body, dict) else 0
    _check_count(count - ids, _OTHER_VALUES)
    return body


def _count_ids(value: Any) -> int:
    """Of one prompt, or of several. Whether they are all ids is for their field to check."""
    if not isinstance(value, list) or not value:
        return 0
    if type(value[0]) is int:
        return len(value)
    return sum(len(each) for each in value if isinstance(each, list))


def _check_count(count: int, kind: str) -> None:
    if count > MOST_OF_A_KIND:
        raise FieldError("body", f"has more than {MOST_OF_A_KIND} {kind}")
