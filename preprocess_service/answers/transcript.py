"""Collects what a parser finds in one output, until the next message takes it."""

import uuid
from collections.abc import Mapping

from preprocess_service.answers.cursor import Cursor, Malformed, Reading
from preprocess_service.answers.tools import Tool
from tandem.v1.inputs_pb2 import ToolCall
from tandem.v1.outputs_pb2 import Output


class Prose:
    """Text whose trailing space is held, because space before a mark is markup."""

    def __init__(self, marks: tuple[str, ...], *, holds_space: bool) -> None:
        """`marks` are left out."""
        self._marks, self._holds_space = marks, holds_space
        self._new: list[str] = []
        self._shown: list[str] = []
        self._space = ""
        self._cursor = Cursor()
        self._hiding = self._hide()

    def write(self, text: str) -> None:
        body = text.rstrip() if self._holds_space else text
        if body:
            self._new += self._space, body
            self._space = ""
        self._space += text[len(body) :]

    def take_space(self) -> str:
        space, self._space = self._space, ""
        return space

    def take(self, *, last: bool) -> str:
        text = "".join(self._new) + (self.take_space() if last else "")
        self._new.clear()
        if self._marks:
            self._cursor.feed(text, last=last)
            next(self._hiding, None)
            text = "".join(self._shown)
            self._shown.clear()
        return text

    def _hide(self) -> Reading[None]:
        while (yield from self._cursor.until(self._marks, self._shown.append)):
            pass


class Calls:
    """An output's tool calls. Arguments may be written before the call is named."""

    def __init__(self, tools: Mapping[str, Tool], cursor: Cursor, *, in_fragments: bool) -> None:
        self.count = 0
        self._tools, self._cursor, self._in_fragments = tools, cursor, in_fragments
        self._new = Output()
        self._current: ToolCall | None = None
        self._arguments: list[str] = []
        # How many calls have been named, and how many pieces of the current one's arguments are in fragments.
        self._named = self._sent = 0

    @property
    def is_streaming(self) -> bool:
        """Whether the caller has, or will have, fragments of a call that has not ended."""
        return self._in_fragments and self._current is not None

    def begin(self, name: str) -> Tool:
        if name not in self._tools or self._current is not None:
            raise Malformed
        self._current = ToolCall(id=f"call_{uuid.uuid4().hex[:24]}", name=name)
        if self._in_fragments:
            self._new.tool_call_fragments.add(index=self._named, id=self._current.id, name=name)
        self._named += 1
        return self._tools[name]

    def write(self, text: str) -> None:
        if text:
            self._arguments.append(text)

    def end(self) -> None:
        if self._current is None:
            raise Malformed
        self._arguments = self._arguments or ["{}"]
        self._current.arguments = "".join(self._arguments)
        self._new.tool_calls.append(self._current)
        self.count += 1
        self.abandon()
        # What has been read is now a call, whatever follows it.
        self._cursor.record = []

    def abandon(self) -> None:
        self._send_fragment()
        self._current, self._arguments, self._sent = None, [], 0

    def move_to(self, output: Output) -> None:
        self._send_fragment()
        if self._new.tool_calls or self._new.tool_call_fragments:
            output.MergeFrom(self._new)
            self._new = Output()

    def _send_fragment(self) -> None:
        if self.is_streaming and self._sent < len(self._arguments):
            fragments, index = self._new.tool_call_fragments, self._named - 1
            fragment = fragments[-1] if fragments and fragments[-1].index == index else fragments.add(index=index)
            fragment.arguments += "".join(self._arguments[self._sent :])
            self._sent = len(self._arguments)
