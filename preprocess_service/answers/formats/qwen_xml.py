"""The format of Qwen3-Coder, Qwen3.5 and Nemotron 3. Its strings have no quotes, so only the schema gives a type."""

import re
from contextlib import suppress
from typing import Any

from preprocess_service.answers.cursor import Cursor, Malformed, Reading, Sink
from preprocess_service.answers.formats.base import NAME, CallFormat
from preprocess_service.answers.lark import Lark
from preprocess_service.answers.tools import Tool
from preprocess_service.answers.transcript import Calls
from preprocess_service.answers.values import JSON, PYTHON, escaping, quoted, read_object, read_value, scalar

_KEY = re.compile(r"[^<>\n]{0,400}")
_END = "</parameter>"
_NULLS = (f"null\n{_END}", f"None\n{_END}", f"null{_END}", f"None{_END}")


class QwenXml(CallFormat):
    """<tool_call> <function=f> <parameter=a> 1 </parameter> </function> </tool_call>, each on a line."""

    openings, closing, separator = ("<tool_call>",), "</tool_call>", "\n"

    def read(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        yield from cursor.expect("<function=")
        name = yield from cursor.run(NAME)
        yield from cursor.expect(">")
        tool = calls.begin(name)
        yield from cursor.space()
        if (yield from cursor.peek("{")):
            yield from read_object(cursor, calls.write, JSON)
            yield from cursor.expect("</function>")
        else:
            yield from _read_parameters(cursor, calls.write, tool)
        yield from cursor.close(self.closing)
        calls.end()

    def call(self, lark: Lark, tool: Tool) -> str:
        end, line = f"\n{_END}\n", lark.text("\n")

        def value(schema: Any) -> str:
            words = tool.words(schema) if tool.is_enforced else None
            if tool.is_enforced and words is None:
                return f"{lark.json(schema, tool)} {lark.text(end)}"
            if words is None or words.choices is None:
                return f"{lark.any_text_then(_END)} {line}"
            return lark.either([lark.text(word + end) for word in words.choices + ["null"] * words.may_be_null])

        if tool.own_members is None:
            body = f"{lark.arguments(tool)} {line}"
        else:
            body = lark.members(tool.own_members, "<parameter={}>\n", value)
        return " ".join([lark.text(f"\n<function={tool.name}>\n"), body, lark.text(f"</function>\n{self.closing}")])


def _read_parameters(cursor: Cursor, sink: Sink, tool: Tool) -> Reading[None]:
    separator = ""
    sink("{")
    while (yield from cursor.expect("<parameter=", "</function>")) != "</function>":
        key = yield from cursor.run(_KEY)
        yield from cursor.expect(">")
        yield from cursor.take("\n")
        sink(f"{separator}{quoted(key)}: ")
        yield from _read_parameter(cursor, sink, tool, tool.argument(key))
        separator = ", "
    sink("}")


def _read_parameter(cursor: Cursor, sink: Sink, tool: Tool, schema: Any) -> Reading[None]:
    types = tool.types(schema)
    is_json = tool.is_enforced and tool.words(schema) is None
    if is_json or (types & {"array", "object"} and (yield from cursor.peek("{", "["))):
        yield from read_value(cursor, sink, PYTHON)
        yield from cursor.expect(_END)
    elif "null" in types and (yield from cursor.take(*_NULLS)):
        sink("null")
    elif types - {"null"} == {"string"}:
        sink('"')
        yield from _read_to_end(cursor, escaping(sink))
        sink('"')
    else:
        pieces: list[str] = []
        yield from _read_to_end(cursor, pieces.append)
        sink(_guess("".join(pieces)))


def _read_to_end(cursor: Cursor, sink: Sink) -> Reading[None]:
    if not (yield from cursor.until((f"\n{_END}", _END), sink)):
        raise Malformed


def _guess(text: str) -> str:
    """What reads as another type than a string has that type."""
    with suppress(Malformed):
        if not (value := scalar(text.strip(), PYTHON)).startswith('"'):
            return value
    return quoted(text)
