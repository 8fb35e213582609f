"""What every format of tool calls provides."""

import re
from abc import ABC, abstractmethod

from preprocess_service.answers.cursor import Cursor, Reading
from preprocess_service.answers.lark import Lark
from preprocess_service.answers.tools import Tool
from preprocess_service.answers.transcript import Calls

# A tool's name, where no quotes stand around it.
NAME = re.compile(r"[^\s<>\[\]{}(),\"']{0,256}")


class CallFormat(ABC):
    # Each begins a call. A forced call has the first.
    openings: tuple[str, ...]
    # The other marks that a tokenizer may have made special tokens of.
    marks: tuple[str, ...] = ()
    # What ends each call, if anything does.
    closing = ""
    # Whether an opening counts only at the start of the answer.
    at_start = False
    # What stands before the opening of a further call. None: an answer has only one opening.
    separator: str | None = ""
    # Whether a name stands between quotes, and so may be any text.
    quotes_names = False

    @abstractmethod
    def read(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        """Reads what follows an opening. Raises Malformed."""

    @abstractmethod
    def call(self, lark: Lark, tool: Tool) -> str:
        """The grammar of one call, from after the opening."""

    def after_opening(self, lark: Lark, tools: list[Tool], *, once: bool) -> str:
        return lark.either([self.call(lark, tool) for tool in tools])

    def forced(self, lark: Lark, tools: list[Tool], *, once: bool) -> str:
        """The grammar of an answer that has only calls."""
        call = lark.rule(f"{lark.text(self.openings[0])} {self.after_opening(lark, tools, once=once)}")
        return call if once or self.separator is None else f"{call} ({lark.text(self.separator)} {call})*"
