"""The stages that an output passes through: a thought, forced marks, free text and constrained text.

A stage knows the one that follows it. Branches share that one, and fork it when they get there.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from engine_service.options.options import Ids
from engine_service.request.spelling import Spelling
from tandem.errors import FieldError

# True for each token that may not come next. None: any may.
Mask = NDArray[np.bool_] | None


class Stage(ABC):
    @abstractmethod
    def advance(self, token: int) -> "Stage":
        """The stage after this token. This one may have changed."""

    @abstractmethod
    def forbidden(self, size: int) -> Mask: ...

    def fork(self) -> "Stage":
        return self

    @property
    def is_broken(self) -> bool:
        """Whether it was given a token that it forbids."""
        return False


class Free(Stage):
    def advance(self, token: int) -> Stage:
        return self

    def forbidden(self, size: int) -> Mask:
        return None


class Broken(Free):
    is_broken = True

    def forbidden(self, size: int) -> Mask:
        return _only([], size)


@dataclass(frozen=True)
class Ended(Stage):
    """The token that leads here is the output's last, unless a plugin's strategy goes on regardless."""

    eos_ids: Ids

    def advance(self, token: int) -> Stage:
        return self

    def forbidden(self, size: int) -> Mask:
        return _only(list(self.eos_ids), size)


@dataclass(frozen=True)
class Matching(Stage):
    """Text that fits a grammar. With `then`, the output goes on there as soon as the grammar is met."""

    matcher: LLMatcher
    field: str
    eos_ids: Ids
    then: Stage | None = None

    def advance(self, token: int) -> Stage:
        self.matcher.consume_token(token)
        return self.then.fork() if self.then and self.matcher.is_accepting() else self

    def forbidden(self, size: int) -> Mask:
        bits = np.frombuffer(self.matcher.compute_bitmask(), np.uint8)
        if self.matcher.is_error():
            raise FieldError(self.field, " ".join(self.matcher.get_error().split()))
        forbidden: NDArray[np.bool_] = np.unpackbits(bits, count=size, bitorder="little") == 0
        forbidden[list(self.eos_ids)] = not self.matcher.is_accepting()
        return forbidden

    def fork(self) -> Stage:
        return replace(self, matcher=self.matcher.deep_copy())

    @property
    def is_broken(self) -> bool:
        return self.matcher.is_error()


@dataclass(frozen=True)
class Forced(Stage):
    spelling: Spelling
    text: bytes
    then: Stage

    def advance(self, token: int) -> Stage:
        piece = self.spelling.piece(token)
        if piece.startswith(self.text):
            return _enter(self.then, piece[len(self.text) :], self.spelling)
        return replace(self, text=self.text[len(piece) :]) if self.text.startswith(piece) else Broken()

    def forbidden(self, size: int) -> Mask:
        return _only(self.spelling.tokens(self.text)[:1], size)


def forced(spelling: Spelling, text: bytes, then: Stage) -> Stage:
    return Forced(spelling, text, then) if text else then


@dataclass(frozen=True)
class Either(Stage):
    """Two ways to go on, until a token fits only one."""

    first: Stage
    second: Stage

    def advance(self, token: int) -> Stage:
        first, second = self.first.advance(token), self.second.advance(token)
        if first.is_broken or second.is_broken:
            return first if second.is_broken else second
        return Either(first, second)

    def forbidden(self, size: int) -> Mask:
        first, second = self.first.forbidden(size), self.second.forbidden(size)
        return None if first is None or second is None else first & second

    def fork(self) -> Stage:
        return Either(self.first.fork(), self.second.fork())


@dataclass(frozen=True)
class MayThink(Stage):
    """The start of an output, while it is not known whether it opens a thought or is the answer."""

    spelling: Spelling
    opening: bytes
    thought: Stage
    answer: Stage
    written: bytes = b""

    def advance(self, token: int) -> Stage:
        written = (self.written + self.spelling.piece(token)).lstrip()
        if written.startswith(self.opening):
            return self.thought
        answer = self.answer.advance(token)
        return replace(self, answer=answer, written=written) if self.opening.startswith(written) else answer

    def forbidden(self, size: int) -> Mask:
        mask = _only([], size) if self.answer.is_broken else self.answer.forbidden(size)
        if mask is not None:
            mask[self.spelling.tokens(self.opening[len(self.written) :])[:1]] = False
        return mask

    def fork(self) -> Stage:
        return replace(self, answer=self.answer.fork())


@dataclass(frozen=True)
class Thinking(Stage):
    spelling: Spelling
    closing: bytes
    # What follows when the model closes its thought, and when the budget does.
    then: Stage
    then_if_cut: Stage
    # The end tokens, if an answer must come first.
    withheld: Ids
    tokens_left: int | None
    # As much of the closing as the text ends with.
    begun: bytes = b""

    def advance(self, token: int) -> Stage:
        text = self.begun + self.spelling.piece(token)
        _, closed, rest = text.partition(self.closing)
        if closed:
            return _enter(self.then, rest, self.spelling)
        left = None if self.tokens_left is None else self.tokens_left - 1
        return replace(self, tokens_left=left, begun=_begun(text, self.closing)).within_budget()

    def within_budget(self) -> Stage:
        if self.tokens_left == 0:
            return Forced(self.spelling, self.closing[len(self.begun) :], self.then_if_cut)
        return self

    def forbidden(self, size: int) -> Mask:
        return _without([*self.withheld, *_breaking(self, self.spelling, self.closing, self.begun)], size)


class Trigger(NamedTuple):
    mark: bytes
    at_start: bool
    # What must follow the mark, if anything must.
    call: Matching | None
    # None: the text is then free again.
    end: Ended | None


@dataclass(frozen=True)
class Watching(Stage):
    """Free text, until the mark of a tool call hands over to its grammar, or ends the output."""

    spelling: Spelling
    triggers: tuple[Trigger, ...]
    # The end of the text, as far back as a mark could have begun.
    tail: bytes = b""

    def advance(self, token: int) -> Stage:
        text = self.tail + self.spelling.piece(token)
        anywhere = tuple(trigger for trigger in self.triggers if not trigger.at_start)
        for trigger in self.triggers:
            before, found, rest = text.partition(trigger.mark)
            if found and not (trigger.at_start and before.strip()):
                then = trigger.end or Watching(self.spelling, anywhere)
                return _enter(replace(trigger.call, then=then) if trigger.call else then, rest, self.spelling)
        if any(trigger.at_start and trigger.mark.startswith(text.lstrip()) for trigger in self.triggers):
            return replace(self, tail=text.lstrip())
        if not anywhere:
            return Free()
        return Watching(self.spelling, anywhere, max((_begun(text, trigger.mark) for trigger in anywhere), key=len))

    def forbidden(self, size: int) -> Mask:
        marks = (trigger.mark for trigger in self.triggers)
        return _without([token for mark in marks for token in _breaking(self, self.spelling, mark, self.tail)], size)


def _enter(stage: Stage, text: bytes, spelling: Spelling) -> Stage:
    """`text` is the rest of the token that ended the stage before."""
    return reduce(lambda stage, token: stage.advance(token), spelling.tokens(text), stage.fork())


def _begun(text: bytes, mark: bytes) -> bytes:
    return next(mark[:size] for size in range(len(mark) - 1, -1, -1) if text.endswith(mark[:size]))


def _breaking(stage: Stage, spelling: Spelling, mark: bytes, tail: bytes) -> Iterable[int]:
    """The tokens that would complete the mark, and go on in a way that the next stage forbids."""
    for written, tokens in enumerate(spelling.overrunning(mark)):
        if tokens and tail.endswith(mark[:written]):
            yield from (token for token in tokens if stage.advance(token).is_broken)


def _only(tokens: list[int], size: int) -> NDArray[np.bool_]:
    mask = np.ones(size, np.bool_)
    mask[tokens] = False
    return mask


def _without(tokens: list[int], size: int) -> Mask:
    return ~_only([token for token in tokens if token < size], size) if tokens else None
