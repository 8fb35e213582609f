"""The format of LFM2: a list of calls in Python's syntax. It is read, and never run."""

import json
import re
from typing import Any

from preprocess_service.answers.cursor import Cursor, Malformed, Reading, Sink
from preprocess_service.answers.formats.base import NAME, CallFormat
from preprocess_service.answers.formats.json_calls import read_envelope
from preprocess_service.answers.lark import Lark
from preprocess_service.answers.tools import Tool
from preprocess_service.answers.transcript import Calls
from preprocess_service.answers.values import PYTHON, has_another, quoted, read_object, read_value

_KEYWORD = re.compile(r"[\w.-]{0,400}")


class Lfm2(CallFormat):
    """<|tool_call_start|>[f(a=1, b="text")]<|tool_call_end|>, or JSON between those marks."""

    openings, closing, separator = ("<|tool_call_start|>",), "<|tool_call_end|>", None

    def read(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        yield from cursor.space()
        yield from cursor.take("[")
        while True:
            yield from cursor.space()
            if (yield from cursor.take("{")):
                yield from read_envelope(cursor, calls)
            else:
                name = yield from cursor.run(NAME)
                yield from cursor.expect("(")
                calls.begin(name)
                yield from _read_keywords(cursor, calls.write)
            calls.end()
            yield from cursor.space()
            if not (yield from cursor.take(",")):
                break
        yield from cursor.take("]")
        yield from cursor.close(self.closing)

    def call(self, lark: Lark, tool: Tool) -> str:
        def value(schema: Any) -> str:
            if tool.keywords(schema) == {"type": "boolean"}:
                return lark.either(['"True"', '"False"'])
            return lark.json(schema, tool)

        if tool.own_members is None:
            body = f'"**" {lark.arguments(tool)}'
        else:
            body = lark.members(tool.own_members, "{}=", value, ", ")
        return f'{lark.text(tool.name + "(")} {body} ")"'

    def after_opening(self, lark: Lark, tools: list[Tool], *, once: bool) -> str:
        call = super().after_opening(lark, tools, once=once)
        calls = call if once else f'{call} (", " {call})*'
        return f'"[" {calls} "]" {lark.text(self.closing)}'

    def write(self, functions: list[dict[str, Any]]) -> str:
        """For the first LFM2 template, which expects earlier calls in a message's text."""
        calls = []
        for function in functions:
            given = function["arguments"]
            if isinstance(given, dict):
                given = ", ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in given.items())
            calls.append(f"{function['name']}({given})")
        return f"{self.openings[0]}[{', '.join(calls)}]{self.closing}"


def _read_keywords(cursor: Cursor, sink: Sink) -> Reading[None]:
    if (yield from cursor.take("**")):
        yield from read_object(cursor, sink, PYTHON)
        yield from cursor.expect(")")
        return
    separator = ""
    sink("{")
    while (yield from has_another(cursor, ")", is_first=not separator)):
        if not (key := (yield from cursor.run(_KEYWORD))):
            raise Malformed
        yield from cursor.expect("=")
        sink(f"{separator}{quoted(key)}: ")
        yield from read_value(cursor, sink, PYTHON)
        separator = ", "
    sink("}")
