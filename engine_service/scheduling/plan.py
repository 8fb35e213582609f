"""What one step runs."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

from engine_service.cache.lane import Lane
from engine_service.cache.sequence import Sequence
from engine_service.scheduling.job import Job

J = TypeVar("J", bound=Job)


@dataclass(slots=True)
class Chunk:
    """Rows `start` to `end` of a sequence."""

    sequence: Sequence
    start: int
    end: int
    # How many of its last rows need logits.
    logits: int


@dataclass(slots=True)
class Share(Generic[J]):
    """A job's part in a step."""

    job: J
    rows: int
    # How many of the step's rows of logits are its own.
    logits: int
    ends_wait: bool


@dataclass
class Plan(Generic[J]):
    lane: Lane
    chunks: list[Chunk] = field(default_factory=list)
    # In the order of their chunks.
    shares: list[Share[J]] = field(default_factory=list)

    def take(self, jobs: list[J], budget: int) -> int:
        """Adds the jobs' chunks while the budget of rows lasts, and returns how much of it they used.

        The last chunk may go past the budget, to the end of a bidirectional span.
        """
        left = budget
        for job in jobs:
            if job.rows == job.keep == 1 and left > 0 and self._take_next_token(job):
                left -= 1
                continue
            logits, before, ends_wait = 0, left, True
            for sequence in job.pending:
                start, length = sequence.cached, len(sequence.tokens)
                end = self._chunk_end(sequence, length, left)
                if end > start:
                    first_kept = length if self.lane.indivisible and not self.lane.pools else length - job.keep
                    kept = end - start if first_kept <= start else max(end - first_kept, 0)
                    self.chunks.append(Chunk(sequence, start, end, kept))
                    left -= end - start
                    logits += kept
                if end < length:
                    # Logits must come in the order of their sequences.
                    ends_wait = False
                    break
            if left < before:
                self.shares.append(Share(job, before - left, logits, ends_wait))
        return budget - left

    def leave_out(self, job: J) -> None:
        self.chunks = [chunk for chunk in self.chunks if not chunk.sequence.belongs_to(job.sequences)]
        self.shares = [share for share in self.shares if share.job is not job]

    def _take_next_token(self, job: J) -> bool:
        """The commonest share by far, in a fraction of the time. Returns whether this job's is one."""
        sequence = job.pending[0]
        start = sequence.cached
        if not len(sequence.prompt.tokens) <= start < sequence.writable_until:
            return False
        self.chunks.append(Chunk(sequence, start, start + 1, 1))
        self.shares.append(Share(job, 1, 1, True))
        return True

    def _chunk_end(self, sequence: Sequence, length: int, budget: int) -> int:
        start = sequence.cached
        end = length if length <= sequence.writable_until else sequence.writable_until
        if sequence.lane is not self.lane:
            return start
        if self.lane.indivisible:
            return end if length <= budget or not self.chunks else start
        if end - start > budget:
            end = start + budget
        if end <= start or not sequence.prompt.spans:
            return end
        return self._limit_media(sequence, start, _outside_spans(sequence, start, end))

    def _limit_media(self, sequence: Sequence, start: int, end: int) -> int:
        """Embedding a piece of media costs more than a whole step, so a step takes one at most."""
        starts = _unembedded(sequence, start, end)
        if starts and not any(_unembedded(chunk.sequence, chunk.start, chunk.end) for chunk in self.chunks):
            del starts[0]
        return starts[0] if starts else end


def _outside_spans(sequence: Sequence, start: int, end: int) -> int:
    """Moves an end out of a bidirectional span: past it, or before it if its last rows have no blocks yet."""
    whole = sequence.uncut_end(end)
    span = sequence.prompt.span_cut_at(end)
    return max(span.offset, start) if span and whole > sequence.writable_until else whole


def _unembedded(sequence: Sequence, start: int, end: int) -> list[int]:
    """Where the media begins that these rows would have the model embed."""
    spans = sequence.prompt.spans_in(start, end)
    return [max(span.offset, start) for span in spans if span.is_media and sequence.lane not in span.embedded]
