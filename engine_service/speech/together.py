"""Runs several strategies of one request side by side, so that their sequences share the model's steps."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from engine_service.cache.sequence_set import SequenceSet
from engine_service.request.forward import Forward, Logits, OutOfCapacity, Steps, Work
from engine_service.request.work import Choose, Extend

T = TypeVar("T")


class SequenceShare(SequenceSet):
    """Some of a request's sequences, which can be released without the others."""

    def __init__(self, whole: SequenceSet) -> None:
        self.members = whole.members

    def release(self) -> None:
        for sequence in [each for each in self.members if each.owner is self]:
            sequence.release()


class _Strand(Generic[T]):
    result: T

    def __init__(self, steps: Steps[T]) -> None:
        self.steps = steps
        # The model's step that it waits for.
        self.forward: Forward | None = None
        self.is_done = False
        self._extend: Extend | None = None

    def resume(self, answer: Any) -> Steps[None]:
        """Runs it until it next needs the model, or ends."""
        if (extend := self._extend) is not None and not isinstance(answer, BaseException):
            (choice,) = yield Choose(extend.request, extend.branches, Logits(answer))
            if extend.take(*choice):
                return
            answer = None
        self.forward = self._extend = None
        while (work := self._next_work(answer)) is not None:
            if isinstance(work, Extend):
                self._extend, work = work, Forward(work.branch.sequences)
            if isinstance(work, Forward):
                self.forward = work
                return
            answer = yield work

    def _next_work(self, answer: Any) -> Work | None:
        try:
            return self.steps.throw(answer) if isinstance(answer, BaseException) else self.steps.send(answer)
        except StopIteration as end:
            self.result, self.is_done = end.value, True
            return None


def side_by_side(parts: Iterator[Steps[T]], width: int, take: Callable[[T], bool]) -> Steps[None]:
    """Runs `width` parts at a time. `take` gets their results in order, and returns whether to go on."""
    strands: deque[_Strand[T]] = deque()
    while True:
        while strands and strands[0].is_done:
            if not take(strands.popleft().result):
                return
        running = [strand for strand in strands if not strand.is_done]
        if len(running) < width and (part := next(parts, None)) is not None:
            strands.append(_Strand(part))
            yield from strands[-1].resume(None)
        elif not running:
            return
        elif not (yield from _step(running[:width])):
            width = max(min(width, len(running)) // 2, 1)


def _step(strands: list[_Strand[T]]) -> Steps[bool]:
    """Gives each strand its logits. Returns False if the cache cannot hold them all at once."""
    alike: defaultdict[object, list[tuple[_Strand[T], Forward]]] = defaultdict(list)
    for strand in strands:
        work = strand.forward
        assert work is not None
        alike[work.sequences[0].lane, work.keep].append((strand, work))
    for group in alike.values():
        keep = group[0][1].keep
        try:
            logits = yield Forward([sequence for _, work in group for sequence in work.sequences], keep)
        except OutOfCapacity as error:
            if len(group) > 1:
                return False
            yield from group[0][0].resume(error)
            continue
        for (strand, _), own in zip(group, logits.split([len(w.sequences) * keep for _, w in group]), strict=True):
            yield from strand.resume(own)
    return True
