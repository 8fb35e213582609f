"""Reads the records of text, JSON Lines, JSON (ShareGPT among them) and CSV files, as people save them.

Only one record is in memory at a time, and one that is faulty does not end the reading.
"""

import csv
import json
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from tandem.text_files import decode_text

_DELIMITERS = ",;\t|"
_HEADER_LINES = 20
_SAMPLE_LINES = 200
_BLOCK = 2**16
_ASKERS = ("human", "user")
_OTHER_SPEAKERS = ("system", "gpt", "chatgpt", "assistant", "bing", "bard", "tool")
# Files joined by `cat` have a BOM in the middle, and DOS ends a file with Ctrl-Z.
_BLANK = r"\s\ufeff\x1a"
_SPACE = re.compile(f"[{_BLANK}]*")
# Undecodable bytes are read as halves of characters, which JSON can also spell.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_ADVICE = "save it as UTF-8, or give --encoding"


class Record(NamedTuple):
    # Where it starts, from 1.
    line: int
    # What JSON gave, a line of text, or a row of a table by its columns' names. With a `problem`, the faulty text.
    value: Any
    # Its place in a JSON array, or on a line that it is not the first of.
    item: int | None = None
    # Follows the record's place in a message.
    problem: str | None = None


class Row(dict[str, str]):
    """The cells of a table, which unlike the fields of JSON have no types."""


def read_records(file: Path, encoding: str | None = None) -> Iterator[Record]:
    """The suffix gives the format. Raises ValueError, with the file's name, if the rest cannot be read."""
    try:
        with ExitStack() as stack:
            path = file if file.is_file() else _copy_of_pipe(file, stack)
            text = stack.enter_context(_open_text(path, file, encoding))
            head = text.read(_BLOCK)
            text.seek(0)
            if "\0" in head.partition("\n")[0]:
                raise ValueError(f"is not text: it holds NUL characters; {_ADVICE}")
            suffix = file.suffix.lower()
            if suffix in (".json", ".jsonl", ".ndjson") or re.match(rf'[{_BLANK}]*(\[\s*)?\{{\s*"', head):
                is_document = re.match(rf"[{_BLANK}]*(\[\s*[\]{{\"]|\{{[ \t]*\n)", head)
                yield from _JsonDocument(text).records() if is_document else _from_json_lines(text)
            else:
                lines = (line.replace("\ufeff", "").rstrip("\x1a") for line in text)
                yield from _from_table(lines) if suffix in (".csv", ".tsv") else _from_lines(lines)
    except (OSError, ValueError, LookupError, RecursionError, csv.Error) as error:
        raise ValueError(f"{file}: {getattr(error, 'strerror', None) or error}") from error


def first_question(turns: list[Any]) -> Any:
    """Of one of ShareGPT's conversations. It has some in which nobody asks anything, and those give ""."""
    for turn in turns:
        speaker = str(turn.get("from") if isinstance(turn, dict) else None).strip().lower()
        if speaker in _ASKERS:
            return turn.get("value")
        if speaker not in _OTHER_SPEAKERS:
            raise ValueError(f'has a turn "from" {speaker!r:.40}; expected "human" or "gpt"')
    return ""


def _copy_of_pipe(file: Path, stack: ExitStack) -> Path:
    """Finding the encoding takes a reading of its own."""
    copy = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "copy"
    with file.open("rb") as source, copy.open("wb") as target:
        shutil.copyfileobj(source, target)
    return copy


def _open_text(path: Path, name: Path, encoding: str | None) -> TextIO:
    with path.open("rb") as data:
        head = data.read(8)
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1\x15", b"%PDF-", b"{\\rtf")):
        raise ValueError("is a spreadsheet, document or archive; export it as CSV, JSON Lines or plain text")
    encoding = encoding or _encoding_of(path, name, json.detect_encoding(head))
    return path.open(encoding=encoding, errors="surrogateescape")


def _encoding_of(path: Path, name: Path, unicode: str) -> str:
    """A damaged line must not change how the others are read, so it is the most of them that decide."""
    if unicode != "utf-8":
        return unicode
    with path.open(encoding=unicode, errors="surrogateescape") as text:
        pieces = iter(lambda: text.readline(_BLOCK), "")
        telling = (piece.replace("\0", "") for piece in pieces if not piece.isascii())
        sample = list(islice(telling, _SAMPLE_LINES))
    if 2 * sum(bool(_NOT_TEXT.search(piece)) for piece in sample) <= len(sample):
        return unicode
    try:
        decode_text("".join(sample).encode(unicode, "surrogateescape"), name, or_western=True)
    except ValueError as error:
        raise ValueError(f"{error}; {_ADVICE}") from None
    return "cp1252"


def _checked(record: Record, source: str) -> Record:
    if _NOT_TEXT.search(source):
        return record._replace(value=source, problem=f"holds bytes that are not text; {_ADVICE}")
    return record


def _from_lines(lines: Iterable[str]) -> Iterator[Record]:
    return (_checked(Record(number, text), text) for number, line in enumerate(lines, 1) if (text := line.strip()))


def _past_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position


def _from_json_lines(lines: Iterable[str]) -> Iterator[Record]:
    decoder = json.JSONDecoder()
    for number, line in enumerate(lines, 1):
        # `cat` leaves two records on a line where a file lacked its last line break.
        end, values = 0, []
        try:
            while (start := _past_space(line, end)) < len(line):
                value, end = decoder.raw_decode(line, start)
                values.append(value)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}, at column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            yield _checked(Record(number, line.strip(), problem=f"is not JSON: {cause}"), line.strip())
            continue
        for place, value in enumerate(values, 1):
            yield _checked(Record(number, value, place if place > 1 else None), line.strip())


class _JsonDocument:
    """Arrays of records, or records that span lines. After a fault, nothing says where the next one starts."""

    def __init__(self, text: TextIO) -> None:
        self._text, self._buffer, self._position, self._line = text, "", 0, 1
        self._decoder = json.JSONDecoder()

    def records(self) -> Iterator[Record]:
        count = 0
        while self._peek():
            if not self._take("["):
                yield self._record(count := count + 1)
                continue
            while not self._take("]"):
                yield self._record(count := count + 1)
                if not self._take(",") and self._peek() != "]":
                    raise ValueError(f"line {self._line} is not JSON: Expecting ',' or ']'")

    def _record(self, item: int) -> Record:
        self._peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if may_be_cut and self._read_more():
                    continue
                line = self._line + self._buffer.count("\n", self._position, error.pos)
                raise ValueError(f"line {line} is not JSON: {error.msg}") from None
            if end < len(self._buffer) - 16 or not self._read_more():
                record = _checked(Record(self._line, value, item), self._buffer[self._position : end])
                self._move_to(end)
                return record

    def _peek(self) -> str:
        """The next character that is not space, or "" at the end."""
        while True:
            self._move_to(_past_space(self._buffer, self._position))
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        self._position += found
        return found

    def _move_to(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        # Doubling keeps the work on a long record linear.
        if more := self._text.read(max(_BLOCK, len(self._buffer) - self._position)):
            self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)


def _from_table(lines: Iterator[str]) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)
    header_line, delimiter, header = _find_header(lines)
    # A cell that is never closed swallows this too, which tells it from one that is.
    end = "\0end of the table"
    rows = csv.reader(chain(lines, [end]), delimiter=delimiter, skipinitialspace=True)
    last_line = header_line
    for row in rows:
        line, last_line = last_line + 1, header_line + rows.line_num
        if row == [end]:
            return
        if row and row[-1].endswith(end):
            raise ValueError(f"line {line} has a quoted cell that is never closed")
        cells, source = [cell.strip() for cell in row], delimiter.join(row)
        if any(cells[len(header) :]):
            problem = f"has more cells than the header; put quotes around text that holds {delimiter!r}"
            yield Record(line, source, problem=problem)
        elif any(cells) and [cell.lower() for cell in cells] != header:
            named = {name: cell for name, cell in zip(header, cells, strict=False) if name}
            yield _checked(Record(line, Row({"prompt": ""} | named)), source)


def _find_header(lines: Iterator[str]) -> tuple[int, str, list[str]]:
    """Titles and Excel's `sep=` line may come before it."""
    for number, line in enumerate(islice(lines, _HEADER_LINES), 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [cell.strip().lower() for cell in cells]
            if header.count("prompt") > 1:
                raise ValueError(f'line {number} has two columns named "prompt"')
            if "prompt" in header:
                # With one column, a comma is part of the prompt.
                return number, delimiter if len(header) > 1 else "\x1f", header
    raise ValueError(f'no header with a column named "prompt" is in the first {_HEADER_LINES} lines')
