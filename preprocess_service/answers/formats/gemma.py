"""The format of Gemma 4 and FunctionGemma: JSON with bare keys, and a special token for a quote."""

from typing import Any

from preprocess_service.answers.cursor import Cursor, Reading
from preprocess_service.answers.formats.base import NAME, CallFormat
from preprocess_service.answers.lark import Lark
from preprocess_service.answers.tools import Member, Tool
from preprocess_service.answers.transcript import Calls
from preprocess_service.answers.values import Notation, read_object

# Deeper values are written as JSON, which also ends a schema that refers to itself.
_NATIVE_DEPTH = 3


class Gemma(CallFormat):
    """<|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>"""

    def __init__(self, opening: str, closing: str, quote: str) -> None:
        self.openings, self.closing, self.marks = (opening,), closing, (quote,)
        self._quote = quote

    def read(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        yield from cursor.expect("call:")
        calls.begin((yield from cursor.run(NAME)))
        yield from read_object(cursor, calls.write, Notation(raw_quote=self._quote))
        yield from cursor.close(self.closing)
        calls.end()

    def call(self, lark: Lark, tool: Tool) -> str:
        text = f"{lark.text(self._quote)} {lark.any_text_then(self._quote)}"
        # References can make a small schema name one definition very many times.
        known: dict[tuple[int, int], str] = {}

        def value(schema: Any, depth: int) -> str:
            if (id(schema), depth) not in known:
                known[id(schema), depth] = lark.either(alternatives(schema, depth))
            return known[id(schema), depth]

        def alternatives(schema: Any, depth: int) -> list[str]:
            keywords = tool.keywords(schema)
            if words := tool.words(schema):
                choices = [lark.text(self._quote + word + self._quote) for word in words.choices or []]
                return (choices or [text]) + ['"null"'] * words.may_be_null
            if keywords == {}:
                nested = [listing(True, depth), record([Member(None, True, False)], depth)] if depth else []
                return [text, lark.json({"type": ["number", "boolean", "null"]}, tool), *nested]
            if depth and keywords:
                if keywords.get("type") == "array" and keywords.keys() <= {"type", "items"}:
                    return [listing(keywords.get("items", True), depth)]
                if keywords.get("type") == "object" and (members := tool.members(schema)) is not None:
                    return [record(members, depth)]
            return [lark.json(schema, tool)]

        def listing(items: Any, depth: int) -> str:
            item = value(items, depth - 1)
            return f'"[" ({item} ("," {item})*)? "]"'

        def record(members: list[Member], depth: int) -> str:
            # The template sorts the keys, so the model has learned to.
            in_order = sorted(members, key=lambda member: str(member.key).lower())
            return f'"{{" {lark.members(in_order, "{}:", lambda schema: value(schema, depth - 1), ",")} "}}"'

        body = lark.arguments(tool) if tool.own_members is None else record(tool.own_members, _NATIVE_DEPTH + 1)
        return f"{lark.text(f'call:{tool.name}')} {body} {lark.text(self.closing)}"
