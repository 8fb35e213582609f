"""The format of gpt-oss: an answer is several messages, each with a header that names its channel."""

from preprocess_service.answers.cursor import Cursor, Malformed, Reading
from preprocess_service.answers.formats.base import NAME, CallFormat
from preprocess_service.answers.lark import Lark
from preprocess_service.answers.tools import Tool
from preprocess_service.answers.transcript import Calls
from preprocess_service.answers.values import JSON, read_object

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
ENDINGS = (END, "<|call|>", "<|return|>")
RECIPIENT = "to=functions."
_CONSTRAIN = "<|constrain|>"


class Harmony(CallFormat):
    """<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}<|call|>"""

    openings, separator = (RECIPIENT,), None
    marks = (START, CHANNEL, MESSAGE, _CONSTRAIN, *ENDINGS)

    def read(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        name = yield from cursor.run(NAME)
        if (yield from read_header(cursor))[1] != MESSAGE:
            raise Malformed
        calls.begin(name)
        yield from read_object(cursor, calls.write, JSON)
        calls.end()

    def call(self, lark: Lark, tool: Tool) -> str:
        channel, constrain = lark.text(f"{CHANNEL}commentary"), lark.text(_CONSTRAIN)
        header = lark.rule(f'({channel})? ((" " | " "? {constrain}) "json")? {lark.text(MESSAGE)}')
        return f"{lark.text(tool.name)} {header} {lark.arguments(tool)}"

    def forced(self, lark: Lark, tools: list[Tool], *, once: bool) -> str:
        header = lark.text(f" {_CONSTRAIN}json{MESSAGE}")
        calls = [f"{lark.text(tool.name)} {header} {lark.arguments(tool)}" for tool in tools]
        return f"{lark.text(f'{CHANNEL}commentary {RECIPIENT}')} {lark.either(calls)}"


def read_header(cursor: Cursor) -> Reading[tuple[list[str], str | None]]:
    """Returns its words, and what ended it: the message's mark, that of a call, or None for anything else."""
    words: list[str] = []
    while True:
        yield from cursor.space()
        mark = yield from cursor.take(MESSAGE, RECIPIENT, CHANNEL, _CONSTRAIN)
        if mark in (MESSAGE, RECIPIENT):
            return words, mark
        if mark is None:
            if not (word := (yield from cursor.run(NAME))):
                return words, None
            words.append(word)
