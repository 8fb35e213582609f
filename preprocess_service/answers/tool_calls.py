"""Takes tool calls out of an answer's text as it streams."""

import json
import re
import uuid
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from tandem.v1 import outputs_pb2 as pb
from tandem.v1.inputs_pb2 import ToolCall

OPEN, CLOSE = "<tool_call>", "</tool_call>"


class CallParser:
    """For one request. What is not a whole call of a known tool stays text. `hidden` strings are dropped."""

    def __init__(self, names: Collection[str], hidden: Collection[str] = ()) -> None:
        self._outputs: defaultdict[int, _OutputParser] = defaultdict(lambda: _OutputParser(names))
        self._hidden = re.compile("|".join(map(re.escape, hidden))) if hidden else None

    def parse(self, response: pb.GenerateResponse) -> None:
        for output in response.outputs:
            parser = self._outputs[output.index]
            text = self._hidden.sub("", output.text) if self._hidden else output.text
            output.text, calls = parser.feed(text, last=bool(output.finish_reason))
            output.tool_calls.extend(calls)
            if parser.has_called and output.finish_reason in (pb.FINISH_REASON_EOS, pb.FINISH_REASON_STOP_STRING):
                output.finish_reason = pb.FINISH_REASON_TOOL_CALLS


class _Tagged(NamedTuple):
    """What stands between a pair of tags, and the text that leads up to it."""

    before: str
    body: str
    closing: str


class _OutputParser:
    def __init__(self, names: Collection[str]) -> None:
        self._names, self._held = names, ""
        self.has_called = self._follows_call = False

    def feed(self, new: str, *, last: bool) -> tuple[str, list[ToolCall]]:
        """Returns the text that is sure to be text, and the calls that are whole."""
        self._held += new
        text, calls = "", []
        while (tagged := self._take_tagged(last=last)) is not None:
            if call := self._read(tagged.body):
                text += tagged.before.rstrip()
                calls.append(call)
                self.has_called = self._follows_call = True
            else:
                text += tagged.before + OPEN + tagged.body + tagged.closing
        return text + self._take_text(last=last), calls

    def _take_tagged(self, *, last: bool) -> _Tagged | None:
        if self._follows_call:
            self._held = self._held.lstrip()
            self._follows_call = not self._held
        before, opened, inside = self._held.partition(OPEN)
        if not opened:
            return None
        if (end := _end_of_call(inside)) is not None:
            self._held = inside[end + len(CLOSE) :]
            return _Tagged(before, inside[:end], CLOSE)
        if not last:
            return None
        # An output may end between a call's JSON and its closing tag.
        self._held = ""
        return _Tagged(before, inside, "")

    def _take_text(self, *, last: bool) -> str:
        """Space around a call is markup, so trailing space is held until what follows it is known."""
        text = self._held if last else _before_any_tag(self._held).rstrip()
        self._held = self._held[len(text) :]
        return text

    def _read(self, body: str) -> ToolCall | None:
        try:
            call = json.loads(body)
            arguments = call.get("arguments", call.get("parameters", {}))
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if call["name"] not in self._names or not isinstance(arguments, dict):
                return None
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            return ToolCall(id=f"call_{uuid.uuid4().hex[:24]}", name=call["name"], arguments=text)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return None


_STRING_OR_CLOSE = re.compile(rf'"(?:[^"\\]|\\.)*+"?|{CLOSE}', re.DOTALL)


def _before_any_tag(text: str) -> str:
    """The text up to an opening tag, or up to an ending that may yet become one."""
    before, opened, _ = text.partition(OPEN)
    if opened:
        return before
    begun = next(size for size in range(len(OPEN), -1, -1) if text.endswith(OPEN[:size]))
    return text[: len(text) - begun]


def _end_of_call(text: str) -> int | None:
    """The first closing tag that is not inside a JSON string."""
    if CLOSE not in text:
        return None
    return next((match.start() for match in _STRING_OR_CLOSE.finditer(text) if match[0] == CLOSE), None)
