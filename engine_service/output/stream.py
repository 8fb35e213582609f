"""What a request has produced, and which part of it has yet to be sent."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import compress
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


class RatedLogprobs(Logprobs):
    # The token's log-probability after every processor, but at a temperature of 1. Whisper's thresholds go by it.
    rating: float


class Word(NamedTuple):
    start_seconds: float
    end_seconds: float
    text: str


class Segment(NamedTuple):
    start_seconds: float
    end_seconds: float
    text: str
    token_ids: Sequence[int] = ()
    token_timestamps: Sequence[float] = ()
    words: Sequence[Word] = ()
    window_start_seconds: float = 0.0
    temperature: float = 0.0
    avg_logprob: float | None = None
    compression_ratio: float | None = None
    no_speech_prob: float | None = None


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


class _StopMatch(NamedTuple):
    """Where a stop string lies in the held bytes."""

    start: int
    end: int


class TextStream:
    """Turns tokens into bytes, holding back whatever may be the beginning of a stop string."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        stops: list[bytes],
        *,
        include_stop: bool,
        keep_special: bool,
        opens_text: bool,
        shown: frozenset[int] = frozenset(),
    ) -> None:
        self._pieces = vocabulary.pieces
        self._hidden = frozenset() if keep_special else vocabulary.special_ids
        if shown:
            self._hidden -= shown
        self._stops, self._include_stop = stops, include_stop
        self._strip_space = opens_text and vocabulary.strips_leading_space
        # A stop string can match special tokens too, so their bytes are held with the rest.
        self._held = b""
        # For each held byte, 1 if the caller is to see it.
        self._is_shown = b""
        self._stopped = False

    def add(self, token: int) -> bytes:
        """Returns the text that can be sent now."""
        piece, is_shown = self._pieces[token], token not in self._hidden
        if not self._stops:
            return self._opened(piece) if is_shown else b""
        if self._stopped:
            return b""
        self._held += piece
        self._is_shown += bytes([is_shown]) * len(piece)
        match = self._first_stop()
        if match is None:
            return self._release(self._bytes_before_possible_stop())
        text = self._release(match.end if self._include_stop else match.start)
        self._held = self._is_shown = b""
        self._stopped = True
        return text

    def flush(self) -> bytes:
        return self._release(len(self._held))

    def _first_stop(self) -> _StopMatch | None:
        """Of stop strings that start together, the shortest."""
        matches = []
        for stop in self._stops:
            start = self._held.find(stop)
            if start >= 0:
                matches.append(_StopMatch(start, start + len(stop)))
        return min(matches, default=None)

    def _bytes_before_possible_stop(self) -> int:
        for start in range(len(self._held)):
            rest = self._held[start:]
            if any(stop.startswith(rest) for stop in self._stops):
                return start
        return len(self._held)

    def _release(self, count: int) -> bytes:
        """Lets go of the first held bytes, and returns those of them that are shown."""
        text = bytes(compress(self._held[:count], self._is_shown))
        self._held, self._is_shown = self._held[count:], self._is_shown[count:]
        return self._opened(text)

    def _opened(self, text: bytes) -> bytes:
        """Drops the space that opens a text, where the tokenizer's own decoder does."""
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
        text = self._text.add(token) if as_text else b""
        self.tokens.append(token)
        if (delta := self._unsent.get(self.index)) is None:
            delta = self._unsent[self.index] = Delta(self.index, [token], text)
        else:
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
