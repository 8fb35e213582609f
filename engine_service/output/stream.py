"""What a request has produced, and which part of it has yet to be sent."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from tandem.vocabulary import Vocabulary


class FinishReason(Enum):
    EOS = auto()
    LENGTH = auto()
    STOP_STRING = auto()
    TIME = auto()
    CRITERION = auto()
    CAPACITY = auto()


class Logprobs(NamedTuple):
    token: int
    logprob: float
    # The likeliest tokens and their log-probabilities.
    top: list[tuple[int, float]]


class Segment(NamedTuple):
    start_seconds: float
    end_seconds: float
    text: str


@dataclass(slots=True)
class Delta:
    index: int
    tokens: list[int] = field(default_factory=list)
    text: bytes = b""
    logprobs: list[Logprobs] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    score: float | None = None
    segments: list[Segment] = field(default_factory=list)
    language: str = ""


class TextStream:
    """Turns tokens into bytes, holding back whatever may be the beginning of a stop string."""

    def __init__(
        self, vocabulary: Vocabulary, stops: list[bytes], *, include_stop: bool, keep_special: bool, opens_text: bool
    ) -> None:
        self._pieces = vocabulary.pieces
        self._hidden = frozenset() if keep_special else vocabulary.special_ids
        self._stops, self._include_stop = stops, include_stop
        self._strip_space = opens_text and vocabulary.strips_leading_space
        # A stop string can match special tokens too, so they are held with the rest, and marked 0 in `_shown`.
        self._held = self._shown = b""
        self._stopped = False

    def add(self, token: int) -> bytes:
        piece, shown = self._pieces[token], token not in self._hidden
        if not self._stops:
            return self._opened(piece) if shown else b""
        if self._stopped:
            return b""
        self._held += piece
        self._shown += bytes([shown]) * len(piece)
        matches = [(start, start + len(stop)) for stop in self._stops if (start := self._held.find(stop)) >= 0]
        if matches:
            text = self._release(min(matches)[self._include_stop])
            self._held, self._stopped = b"", True
            return text
        starts = range(len(self._held))
        return self._release(next((start for start in starts if self._may_begin_stop(start)), len(self._held)))

    def flush(self) -> bytes:
        return self._release(len(self._held))

    def _may_begin_stop(self, start: int) -> bool:
        rest = self._held[start:]
        return any(stop.startswith(rest) for stop in self._stops)

    def _release(self, count: int) -> bytes:
        text = bytes(byte for byte, shown in zip(self._held[:count], self._shown, strict=False) if shown)
        self._held, self._shown = self._held[count:], self._shown[count:]
        return self._opened(text)

    def _opened(self, text: bytes) -> bytes:
        if self._strip_space and text:
            self._strip_space = False
            return text.removeprefix(b" ")
        return text


class Output:
    """One of a request's returned sequences."""

    def __init__(self, index: int, text: TextStream, unsent: dict[int, Delta]) -> None:
        self.index = index
        self.tokens: list[int] = []
        self.logprobs: list[Logprobs] = []
        self.finish_reason: FinishReason | None = None
        self.score: float | None = None
        self._text, self._unsent = text, unsent

    def emit(self, token: int, logprobs: Logprobs | None = None, *, as_text: bool = True) -> None:
        """Sends a token to the caller. It cannot be taken back."""
        delta, text = self.delta(), self._text.add(token) if as_text else b""
        self.tokens.append(token)
        delta.tokens.append(token)
        delta.text += text
        if logprobs is not None:
            if not isinstance(logprobs, Logprobs):
                raise TypeError(f"logprobs must be Logprobs, not {type(logprobs).__name__}")
            self.logprobs.append(logprobs)
            delta.logprobs.append(logprobs)

    def finish(self, reason: FinishReason, score: float | None = None) -> None:
        delta = self.delta()
        self.flush_text()
        self.finish_reason = delta.finish_reason = FinishReason(reason)
        self.score = delta.score = None if score is None else float(score)

    def flush_text(self) -> bytes:
        """Stops holding back the beginning of a stop string. Returns all the text that is yet to be sent."""
        delta = self.delta()
        delta.text += self._text.flush()
        return delta.text

    def delta(self) -> Delta:
        """What the next message will say of this output."""
        delta = self._unsent.get(self.index)
        if delta is None:
            delta = self._unsent[self.index] = Delta(self.index)
        return delta
