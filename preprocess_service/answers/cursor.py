"""Reads text that comes in pieces.

A parser is a generator over a cursor, which yields whenever it needs more text to decide. So it is written as if it
had the whole answer, and where the pieces were cut cannot change what it finds.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]

_SPACE = re.compile(r"\s*")


class Malformed(Exception):
    """The text is not the call that it began as."""


class Cursor:
    def __init__(self) -> None:
        self.has_ended = False
        # Whether the text ended where more of it could have made a difference.
        self.is_cut_short = False
        # While a list is here, it gets all the text that is read.
        self.record: list[str] | None = None
        self._text, self._at = "", 0

    def feed(self, text: str, *, last: bool) -> None:
        self._text, self._at, self.has_ended = self._text[self._at :] + text, 0, last

    def peek(self, *options: str) -> Reading[str | None]:
        """The first of the options that comes next."""
        for option in options:
            while len(ahead := self._text[self._at : self._at + len(option)]) < len(option):
                if not (option.startswith(ahead) and (yield from self._more())):
                    break
            if ahead == option:
                return option
        return None

    def take(self, *options: str) -> Reading[str | None]:
        found = yield from self.peek(*options)
        self._read_to(self._at + len(found or ""))
        return found

    def expect(self, *options: str) -> Reading[str]:
        """As `take`, after any space. Raises if none of them comes."""
        yield from self.space()
        if (found := (yield from self.take(*options))) is None:
            raise Malformed
        return found

    def close(self, mark: str) -> Reading[None]:
        """As `expect`, for a mark that the end of the output may cut off."""
        yield from self.space()
        if not (yield from self.take(mark)):
            if not (self.has_ended and mark.startswith(self._text[self._at :])):
                raise Malformed
            self._read_to(len(self._text))

    def run(self, pattern: re.Pattern[str]) -> Reading[str]:
        """`pattern` repeats one class of characters."""
        while True:
            match = pattern.match(self._text, self._at)
            end = match.end() if match else self._at
            if end < len(self._text) or not (yield from self._more()):
                return self._read_to(end)

    def space(self) -> Reading[str]:
        return self.run(_SPACE)

    def characters(self, count: int) -> Reading[str]:
        while len(self._text) < self._at + count:
            if not (yield from self._more()):
                raise Malformed
        return self._read_to(self._at + count)

    def until(self, marks: tuple[str, ...], sink: Sink) -> Reading[str | None]:
        """Gives `sink` the text before the next of the marks, as it comes. Returns that mark, or None at the end."""
        whole, begun, longest = _finders(marks)
        while not (match := whole.search(self._text, self._at)):
            held = begun.search(self._text, max(self._at, len(self._text) - longest))
            sink(self._read_to(held.start() if held else len(self._text)))
            if not (yield from self._more()):
                sink(self._read_to(len(self._text)))
                return None
        sink(self._read_to(match.start()))
        return self._read_to(match.end())

    def _more(self) -> Reading[bool]:
        """Waits for another piece, unless there is none to come."""
        if self.has_ended:
            self.is_cut_short = True
            return False
        yield
        return True

    def _read_to(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        if self.record is not None:
            self.record.append(text)
        return text


@lru_cache(256)
def _finders(marks: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """A pattern for the marks, one for their beginnings at the end of a text, and the length of the longest."""
    whole = "|".join(map(re.escape, marks)) or "(?!)"
    beginnings = "|".join(re.escape(mark[:size]) for mark in marks for size in range(1, len(mark)))
    return re.compile(whole), re.compile(rf"(?:{beginnings})\Z"), max(map(len, marks), default=0)
