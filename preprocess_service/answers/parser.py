"""Takes the thought and the tool calls out of an answer's text as it streams."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from preprocess_service.answers.conventions import Conventions, ThoughtMarks
from preprocess_service.answers.cursor import Cursor, Malformed, Reading
from preprocess_service.answers.formats import harmony
from preprocess_service.answers.tools import Tool
from preprocess_service.answers.transcript import Calls, Prose
from tandem.v1 import outputs_pb2 as pb

_BETWEEN_MESSAGES = (harmony.START, harmony.CHANNEL, *harmony.ENDINGS)


@dataclass(frozen=True)
class Expected:
    """What one request's outputs may hold, and what its caller wants of them."""

    conventions: Conventions
    tools: Mapping[str, Tool] = field(default_factory=dict)
    # None if there can be no thought.
    thought: ThoughtMarks | None = None
    thought_is_open: bool = False
    is_constrained: bool = False
    separates_reasoning: bool = False
    wants_fragments: bool = False
    # The special tokens that the engine shows only for the parser's sake.
    hidden: tuple[str, ...] = ()


class AnswerParser:
    """For one request. What is not a whole call of a known tool stays text."""

    def __init__(self, expected: Expected, pieces: Sequence[bytes]) -> None:
        self._expected, self._pieces = expected, pieces
        self._outputs: dict[int, _OutputParser] = {}
        self._reasoning_tokens = 0

    def parse(self, response: pb.GenerateResponse, *, last: bool) -> None:
        for output in response.outputs:
            if output.index not in self._outputs:
                self._outputs[output.index] = _OutputParser(self._expected)
            self._outputs[output.index].parse(output)
            if output.finish_reason:
                self._forget(output.index)
        if last:
            # A plugin's strategy need not give each output a reason.
            for index, parser in list(self._outputs.items()):
                rest = pb.Output(index=index)
                parser.parse(rest, last=True)
                self._forget(index)
                if rest != pb.Output(index=index):
                    response.outputs.append(rest)
            response.usage.reasoning_tokens = self._reasoning_tokens

    def _forget(self, index: int) -> None:
        parser, marks = self._outputs.pop(index), self._expected.thought
        if marks and parser.has_thought and self._expected.separates_reasoning:
            pieces = [self._pieces[token] for token in parser.tokens]
            thought, closing, _ = b"".join(pieces).partition(marks.closing.encode())
            last_token = bisect_left(list(accumulate(map(len, pieces))), len(thought + closing))
            self._reasoning_tokens += last_token + 1 if closing else len(pieces)


class _OutputParser:
    def __init__(self, expected: Expected) -> None:
        self.tokens: list[int] = []
        self.has_thought = False
        self._expected, self._format = expected, expected.conventions.calls
        self._cursor = Cursor()
        self._text = Prose(expected.hidden, holds_space=bool(expected.tools))
        self._reasoning = Prose(expected.hidden, holds_space=True)
        self._calls = Calls(expected.tools, self._cursor, in_fragments=expected.wants_fragments)
        self._reading = self._read_messages() if expected.conventions.has_channels else self._read()

    def parse(self, output: pb.Output, *, last: bool = False) -> None:
        last = last or bool(output.finish_reason)
        self.tokens += output.token_ids
        self._cursor.feed(output.text, last=last)
        next(self._reading, None)
        output.text = self._text.take(last=last)
        if self.has_thought:
            output.reasoning = self._reasoning.take(last=last)
        self._calls.move_to(output)
        if self._calls.count and output.finish_reason in (pb.FINISH_REASON_EOS, pb.FINISH_REASON_STOP_STRING):
            output.finish_reason = pb.FINISH_REASON_TOOL_CALLS

    def _read(self) -> Reading[None]:
        cursor, expected = self._cursor, self._expected
        if marks := expected.thought:
            space = "" if expected.thought_is_open else (yield from cursor.space())
            if expected.thought_is_open:
                yield from self._read_thought("", marks.closing)
            elif (yield from cursor.take(marks.opening)):
                yield from self._read_thought(space + marks.opening, marks.closing)
            else:
                self._text.write(space)
            if self.has_thought and expected.separates_reasoning:
                # Any further space is the constraint's own.
                yield from cursor.take(marks.sequel) if expected.is_constrained else cursor.space()
        openings = self._format.openings if expected.tools else ()
        if openings and self._format.at_start:
            self._text.write((yield from cursor.space()))
            if opening := (yield from cursor.take(*openings)):
                yield from self._read_call(opening)
            openings = ()
        while opening := (yield from cursor.until(openings, self._text.write)):
            yield from self._read_call(opening)

    def _read_thought(self, opening: str, closing: str) -> Reading[None]:
        follows_thought, self.has_thought = self.has_thought, True
        if self._expected.separates_reasoning:
            yield from self._cursor.space()
            self._reasoning.write("\n" if follows_thought else "")
            yield from self._cursor.until((closing,), self._reasoning.write)
            self._reasoning.take_space()
        else:
            self._text.write(opening)
            self._text.write((yield from self._cursor.until((closing,), self._text.write)) or "")

    def _read_call(self, opening: str) -> Reading[None]:
        cursor, calls = self._cursor, self._calls
        cursor.record = [self._text.take_space(), opening]
        try:
            yield from self._format.read(cursor, calls)
            yield from cursor.space()
        except Malformed:
            if calls.is_streaming and cursor.is_cut_short:
                # The caller has it in fragments.
                yield from cursor.until((), lambda _: None)
            else:
                self._text.write("".join(cursor.record))
            calls.abandon()
        cursor.record = None

    def _read_messages(self) -> Reading[None]:
        """The prompt ends inside the first message's header, unless it continues a message."""
        cursor = self._cursor
        if self._expected.thought_is_open:
            yield from self._read_thought("", harmony.END)
        mark = yield from cursor.peek(harmony.RECIPIENT, " " + harmony.RECIPIENT)
        while mark := mark or (yield from cursor.until(_BETWEEN_MESSAGES, self._text.write)):
            if mark not in harmony.ENDINGS:
                yield from self._read_message()
            mark = None

    def _read_message(self) -> Reading[None]:
        """Leaves the body of a message to the user unread."""
        words, mark = yield from harmony.read_header(self._cursor)
        if mark == harmony.RECIPIENT:
            yield from self._read_call(mark)
        elif mark == harmony.MESSAGE and "analysis" in words:
            yield from self._read_thought("", harmony.END)
        elif mark is None and not self._cursor.is_cut_short:
            self._text.write(" ".join(words))
