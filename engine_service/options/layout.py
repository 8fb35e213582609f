"""The parts of an answer, as the schema's AnswerLayout describes them."""

from typing import NamedTuple


class Thought(NamedTuple):
    opening: bytes
    closing: bytes
    sequel: bytes
    is_open: bool


class CallTrigger(NamedTuple):
    mark: bytes
    at_start: bool
    grammar: str
    ends_output: bool


class Layout(NamedTuple):
    thought: Thought | None = None
    header: bytes = b""
    triggers: tuple[CallTrigger, ...] = ()
    calls: str = ""
    shown_tokens: frozenset[int] = frozenset()
