"""The formats whose arguments are JSON: Hermes's, Llama 3's and Mistral's."""

import re

from preprocess_service.answers.cursor import Cursor, Malformed, Reading
from preprocess_service.answers.formats.base import NAME, CallFormat
from preprocess_service.answers.lark import Lark
from preprocess_service.answers.tools import Tool
from preprocess_service.answers.transcript import Calls
from preprocess_service.answers.values import (
    JSON,
    has_another,
    normalized,
    quoted,
    read_key,
    read_object,
    read_text,
    read_value,
)

_CALL_ID = re.compile(r"\w{0,64}")
_NINE_CHARACTERS = "/[a-zA-Z0-9]{9}/"


def read_envelope(cursor: Cursor, calls: Calls, *, needs_arguments: bool = False) -> Reading[None]:
    """Reads an object that has a name and arguments, from after its opening brace."""
    name, has_arguments, is_first = None, False, True
    while (yield from has_another(cursor, "}", is_first=is_first)):
        key, is_first = (yield from read_key(cursor, JSON)), False
        if key == "name" and name is None:
            name = yield from read_text(cursor, JSON)
            if has_arguments or not needs_arguments:
                calls.begin(name)
        elif key in ("arguments", "parameters") and not has_arguments:
            has_arguments = True
            if needs_arguments and name is not None:
                calls.begin(name)
            yield from _read_arguments(cursor, calls)
        else:
            yield from read_value(cursor, lambda _: None, JSON)


def _read_arguments(cursor: Cursor, calls: Calls) -> Reading[None]:
    yield from cursor.space()
    if not (yield from cursor.peek('"')):
        yield from read_object(cursor, calls.write, JSON)
    elif (text := normalized((yield from read_text(cursor, JSON)))).startswith("{"):
        # Some models put the JSON in a string, as OpenAI's API does.
        calls.write(text)
    else:
        raise Malformed


def _envelope(lark: Lark, tool: Tool, before: str, key: str = "arguments") -> str:
    head = f'{before}"name": {quoted(tool.name)}, "{key}": '
    return f"{lark.text(head)} {lark.arguments(tool)}"


class Hermes(CallFormat):
    """<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>"""

    openings, closing, separator, quotes_names = ("<tool_call>",), "</tool_call>", "\n", True

    def read(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        yield from cursor.expect("{")
        yield from read_envelope(cursor, calls)
        yield from cursor.close(self.closing)
        calls.end()

    def call(self, lark: Lark, tool: Tool) -> str:
        return _envelope(lark, tool, "\n{") + " " + lark.text("}\n" + self.closing)


class Llama3(CallFormat):
    """{"name": "f", "parameters": {"a": 1}}, as the whole answer."""

    openings, at_start, separator, quotes_names = ("{", "<|python_tag|>{"), True, None, True

    def read(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        while True:
            # No mark tells a call from an answer in JSON, so a name is not enough.
            yield from read_envelope(cursor, calls, needs_arguments=True)
            calls.end()
            yield from cursor.space()
            yield from cursor.take(";")
            yield from cursor.space()
            if not (yield from cursor.take("{")):
                return

    def call(self, lark: Lark, tool: Tool) -> str:
        return _envelope(lark, tool, "", "parameters") + ' "}"'


class Mistral(CallFormat):
    """[TOOL_CALLS]f[ARGS]{"a": 1}, with or without [CALL_ID] and an id after the name."""

    openings, marks = ("[TOOL_CALLS]",), ("[ARGS]", "[CALL_ID]")

    def read(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        yield from cursor.space()
        if (yield from cursor.take("[")):
            return (yield from self._read_list(cursor, calls))
        calls.begin((yield from cursor.run(NAME)))
        if (yield from cursor.take("[CALL_ID]")):
            yield from cursor.run(_CALL_ID)
        yield from cursor.take("[ARGS]")
        yield from read_object(cursor, calls.write, JSON)
        calls.end()

    def _read_list(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        while True:
            yield from cursor.expect("{")
            yield from read_envelope(cursor, calls)
            calls.end()
            yield from cursor.space()
            if not (yield from cursor.take(",")):
                return (yield from cursor.close("]"))

    def call(self, lark: Lark, tool: Tool) -> str:
        call_id = f"({lark.text('[CALL_ID]')} {_NINE_CHARACTERS})?"
        return f"{lark.text(tool.name)} {call_id} {lark.text('[ARGS]')} {lark.arguments(tool)}"


class MistralList(Mistral):
    """[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}], which Mistral's models wrote before 2025."""

    separator, quotes_names = None, True

    def call(self, lark: Lark, tool: Tool) -> str:
        key, quote = lark.text(', "id": "'), lark.text('"')
        return _envelope(lark, tool, "{") + f' ({key} {_NINE_CHARACTERS} {quote})? "}}"'

    def after_opening(self, lark: Lark, tools: list[Tool], *, once: bool) -> str:
        call = super().after_opening(lark, tools, once=once)
        return f'" "? "[" {call} "]"' if once else f'" "? "[" {call} (", " {call})* "]"'
