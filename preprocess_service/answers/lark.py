"""Writes the Lark grammar of a format's tool calls."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from preprocess_service.answers.tools import Member, Tool
from tandem.errors import FieldError
from tandem.json_schemas import SPACING

# Far past what an engine accepts. Definitions are repeated for each argument, so a small request can reach it.
_MAX_LENGTH = 2**22
_ANY_KEY = "/[A-Za-z_][A-Za-z0-9_]{0,63}/"


class Lark:
    """Each method returns an expression, and keeps the rules that it needs."""

    def __init__(self, special: Mapping[str, int]) -> None:
        """`special` has the special tokens in the format's marks."""
        self._special = special
        self._splitter = re.compile(f"({'|'.join(map(re.escape, special)) or '(?!)'})")
        self._names: dict[tuple[str, str], str] = {}
        self._rules: list[str] = []
        self._length = 0

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def rule(self, body: str, options: str = "") -> str:
        self._length += len(body)
        if self._length > _MAX_LENGTH:
            raise FieldError("prompt.chat.tools", f"need a grammar of more than {_MAX_LENGTH} characters")
        if (body, options) not in self._names:
            self._names[body, options] = name = f"rule{len(self._names)}"
            self._rules.append(f"{name}{options}: {body}")
        return self._names[body, options]

    def either(self, options: list[str]) -> str:
        return self.rule(" | ".join(options))

    def text(self, text: str) -> str:
        parts = filter(None, self._splitter.split(text))
        spelled = (f"<[{self._special[part]}]>" if part in self._special else _literal(part) for part in parts)
        return " ".join(spelled) or '""'

    def any_text_then(self, mark: str) -> str:
        if mark in self._special:
            return f"/(?s:.*)/ {self.text(mark)}"
        escaped = re.sub(r"[^\w<>]", lambda match: f"\\x{ord(match[0]):02x}", mark)
        return self.rule(f"/(?s:.*){escaped}/", "[lazy]")

    def json(self, schema: Any, tool: Tool) -> str:
        """A rule of its own, so that its references keep their root."""
        schema = schema if isinstance(schema, dict) else {"allOf": [schema]}
        if '"$ref"' in json.dumps(schema):
            schema = {key: tool.parameters[key] for key in ("$defs", "definitions") if key in tool.parameters} | schema
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': SPACING})}")

    def arguments(self, tool: Tool) -> str:
        """As one JSON object."""
        return self.json((tool.parameters if tool.is_enforced else {}) | {"type": "object"}, tool)

    def members(self, members: list[Member], key: str, value: Callable[[Any], str], separator: str = "") -> str:
        """In their order, with or without those that are optional. `key` has {} in the place of a name."""
        (before, after), comma = key.split("{}"), self.text(separator)
        # What may follow from each member on: if nothing has been written, and if something has.
        opening = following = '""'
        for member in reversed(members):
            if member.key is None:
                pair = self.rule(f"{self.text(before)} {_ANY_KEY} {self.text(after)} {value(member.schema)}")
                return self.rule(f"({pair} ({comma} {pair})*)?")
            pair = self.rule(f"{self.text(before + member.key + after)} {value(member.schema)}")
            opening = self.rule(f"{pair} {following}" + ("" if member.is_required else f" | {opening}"))
            following = self.rule(f"({comma} {pair}){'' if member.is_required else '?'} {following}")
        return opening


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
