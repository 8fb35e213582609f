"""A request's sequences."""

from engine_service.cache.lane import Lane
from engine_service.cache.prompt import Prompt
from engine_service.cache.recurrent import RecurrentSequence
from engine_service.cache.sequence import Sequence


class SequenceSet:
    """All the sequences of one request, so that they can be evicted or released together."""

    def __init__(self) -> None:
        self.members: dict[Sequence, None] = {}

    def open(self, lane: Lane, prompt: Prompt) -> Sequence:
        source = None
        if prompt.source is not None:
            source_lane = lane.projector if prompt.source.is_encoded else lane.encoder
            assert source_lane is not None
            # A source that is being tapped fills the same blocks as any other.
            lanes = source_lane, source_lane.tapped
            known = (other for other in self.members if other.prompt is prompt.source and other.lane in lanes)
            source = next(known, None) or Sequence(self, source_lane, prompt.source, list(prompt.source.tokens))
        kind = RecurrentSequence if lane.state_blocks else Sequence
        return kind(self, lane, prompt, list(prompt.tokens), source)

    def evict(self) -> None:
        for sequence in self.members:
            sequence.evict()

    def release(self) -> None:
        for sequence in list(self.members):
            sequence.release()
