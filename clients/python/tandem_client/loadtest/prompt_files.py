"""Reads prompts from text, JSON Lines, JSON (ShareGPT among them) and CSV files, as people save them."""

import csv
import io
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tandem.text_files import decode_text, with_plain_lines

_DELIMITERS = ",;\t|"
_HEADER_LINES = 20
_ASKERS = ("human", "user")
_OTHER_SPEAKERS = ("system", "gpt", "chatgpt", "assistant", "bing", "bard", "tool")
_SPACE = re.compile(r"\s*")


def read_prompts(path: str | os.PathLike[str], encoding: str | None = None) -> list[str]:
    """The suffix gives the format. Raises ValueError with the file's name and the cause."""
    file = Path(path)
    try:
        # DOS ends a file with Ctrl-Z.
        text = _decode(file, encoding).rstrip("\x1a")
        suffix = file.suffix.lower()
        if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', text):
            found = _from_json(text)
        else:
            found = _from_table(text) if suffix in (".csv", ".tsv") else iter(text.split("\n"))
        prompts = [prompt.strip() for prompt in found if prompt.strip()]
        # JSON can spell half a character, which no request can carry.
        "".join(prompts).encode()
    except (OSError, ValueError, LookupError, RecursionError, csv.Error) as error:
        raise ValueError(f"{file}: {getattr(error, 'strerror', None) or error}") from error
    if not prompts:
        raise ValueError(f"{file} holds no prompts")
    return prompts


def _decode(file: Path, encoding: str | None) -> str:
    data = file.read_bytes()
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1\x15", b"%PDF-", b"{\\rtf")):
        raise ValueError("is a spreadsheet, document or archive; export it as CSV, JSON Lines or plain text")
    if encoding:
        return with_plain_lines(data.decode(encoding))
    try:
        return decode_text(data, file, or_western=True)
    except ValueError as error:
        raise ValueError(f"{error}; save it as UTF-8, or give --encoding") from None


def _from_json(text: str) -> Iterator[str]:
    decoder, position, count = json.JSONDecoder(), 0, 0
    while (space := _SPACE.match(text, position)) and space.end() < len(text):
        try:
            value, position = decoder.raw_decode(text, space.end())
        except json.JSONDecodeError as error:
            raise ValueError(f"line {error.lineno}, column {error.colno} is not JSON: {error.msg}") from None
        for record in value if isinstance(value, list) else [value]:
            count += 1
            yield _prompt_of(record, count)


def _prompt_of(record: Any, number: int) -> str:
    if isinstance(record, dict):
        fields = {key.strip().lower(): value for key, value in record.items()}
        record = fields.get("prompt")
        if record is None and isinstance(turns := fields.get("conversations"), list):
            record = _first_question(turns, number)
    if not isinstance(record, str):
        raise ValueError(f'record {number} needs text under "prompt", or ShareGPT\'s "conversations"')
    return record


def _first_question(turns: list[Any], number: int) -> Any:
    for turn in turns:
        speaker = str(turn.get("from") if isinstance(turn, dict) else None).strip().lower()
        if speaker in _ASKERS:
            return turn.get("value")
        if speaker not in _OTHER_SPEAKERS:
            raise ValueError(f'record {number} has a turn "from" {speaker!r:.40}; expected "human" or "gpt"')
    # ShareGPT has conversations in which nobody asks anything.
    return ""


def _from_table(text: str) -> Iterator[str]:
    lines = text.split("\n")
    start, delimiter, header = _find_header(lines)
    column = header.index("prompt")
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    rows = csv.reader(io.StringIO("\n".join(lines[start:])), delimiter=delimiter, skipinitialspace=True)
    if text.count('"') % 2 and re.search(rf'(^|[{delimiter}])"[^"]*\Z', text, re.MULTILINE):
        raise ValueError("a quoted cell is never closed")
    for row in rows:
        if any(cell.strip() for cell in row[len(header) :]):
            problem = f"has more cells than the header; put quotes around text that holds {delimiter!r}"
            raise ValueError(f"line {start + rows.line_num} {problem}")
        if column < len(row) and [cell.strip().lower() for cell in row] != header:
            yield row[column]


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """Titles and Excel's `sep=` line may come before it."""
    for number, line in enumerate(lines[:_HEADER_LINES], 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [cell.strip().lower() for cell in cells]
            if header.count("prompt") > 1:
                raise ValueError(f'line {number} has two columns named "prompt"')
            if "prompt" in header:
                # With one column, a comma is part of the prompt.
                return number, delimiter if len(header) > 1 else "\x1f", header
    raise ValueError(f'no header with a column named "prompt" is in the first {_HEADER_LINES} lines')
