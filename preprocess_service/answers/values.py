"""Rewrites a value as JSON while it is being written, from JSON or from a model's dialect of it."""

import json
import re
from typing import NamedTuple

from preprocess_service.answers.cursor import Cursor, Malformed, Reading, Sink

_MAX_DEPTH = 100
_WORD = re.compile(r"[\w.+-]{0,400}")
_BARE_KEY = re.compile(r"[^\s:,{}\[\]]{0,400}")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_ESCAPED = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


class Notation(NamedTuple):
    """What a format allows beyond JSON."""

    # Python's quotes and constants.
    is_python: bool = False
    # A mark on both sides of a string that has no escapes. Keys may then be bare.
    raw_quote: str = ""

    @property
    def quotes(self) -> tuple[str, ...]:
        return ('"', "'") if self.is_python else tuple(filter(None, ('"', self.raw_quote)))


JSON, PYTHON = Notation(), Notation(is_python=True)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def escaping(sink: Sink) -> Sink:
    """Takes the pieces of a string, and passes them on as they stand between JSON's quotes."""
    return lambda text: sink(quoted(text)[1:-1])


def read_value(cursor: Cursor, sink: Sink, notation: Notation, depth: int = 0) -> Reading[None]:
    """What `sink` gets is spaced as json.dumps spaces it."""
    if depth > _MAX_DEPTH:
        raise Malformed
    yield from cursor.space()
    opening = yield from cursor.take("{", "[", *notation.quotes)
    if opening is None:
        sink(scalar((yield from cursor.run(_WORD)), notation))
    elif opening in notation.quotes:
        sink('"')
        yield from _read_string(cursor, opening, escaping(sink), notation)
        sink('"')
    else:
        closing, separator = "}" if opening == "{" else "]", ""
        sink(opening)
        while (yield from has_another(cursor, closing, is_first=not separator)):
            sink(separator + (f"{quoted((yield from read_key(cursor, notation)))}: " if opening == "{" else ""))
            yield from read_value(cursor, sink, notation, depth + 1)
            separator = ", "
        sink(closing)


def read_object(cursor: Cursor, sink: Sink, notation: Notation) -> Reading[None]:
    yield from cursor.space()
    if not (yield from cursor.peek("{")):
        raise Malformed
    yield from read_value(cursor, sink, notation)


def has_another(cursor: Cursor, closing: str, *, is_first: bool) -> Reading[bool]:
    """Reads the comma before a list's next item, or the list's closing."""
    if not is_first and (yield from cursor.expect(",", closing)) == closing:
        return False
    yield from cursor.space()
    return not (yield from cursor.take(closing))


def read_key(cursor: Cursor, notation: Notation) -> Reading[str]:
    """Reads its colon too."""
    if notation.raw_quote and not (yield from cursor.peek(*notation.quotes)):
        key = yield from cursor.run(_BARE_KEY)
    else:
        key = yield from read_text(cursor, notation)
    yield from cursor.expect(":")
    return key


def read_text(cursor: Cursor, notation: Notation) -> Reading[str]:
    pieces: list[str] = []
    yield from _read_string(cursor, (yield from cursor.expect(*notation.quotes)), pieces.append, notation)
    return "".join(pieces)


def scalar(word: str, notation: Notation) -> str:
    return normalized(word if notation == JSON else _CONSTANTS.get(word, word))


def normalized(text: str) -> str:
    try:
        result = json.dumps(json.loads(text), ensure_ascii=False, allow_nan=False)
        # Escapes can spell half of a character, which no message can hold.
        result.encode()
    except (ValueError, RecursionError) as error:
        raise Malformed from error
    return result


def _read_string(cursor: Cursor, quote: str, sink: Sink, notation: Notation) -> Reading[None]:
    marks = (quote,) if quote == notation.raw_quote else (quote, "\\")
    while (mark := (yield from cursor.until(marks, sink))) != quote:
        if mark is None:
            raise Malformed
        sink((yield from _read_escape(cursor, notation)))


def _read_escape(cursor: Cursor, notation: Notation) -> Reading[str]:
    letter = yield from cursor.characters(1)
    if letter in _ESCAPED:
        return _ESCAPED[letter]
    if letter != "u" and not notation.is_python:
        raise Malformed
    if letter not in _HEX_DIGITS:
        return "\\" + letter
    try:
        text = chr(int((yield from cursor.characters(_HEX_DIGITS[letter])), 16))
        if "\ud800" <= text < "\udc00" and (yield from cursor.take("\\u")):
            text += chr(int((yield from cursor.characters(4)), 16))
        return text.encode("utf-16", "surrogatepass").decode("utf-16")
    except (ValueError, OverflowError) as error:
        raise Malformed from error
