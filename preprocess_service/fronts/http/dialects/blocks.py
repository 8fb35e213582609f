"""What Responses and Messages share: an answer is a row of blocks, each opened, extended and closed in turn."""

from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from preprocess_service.fronts.http.bodies import Json
from preprocess_service.fronts.http.dialects.choices import CUT_SHORT
from preprocess_service.fronts.http.front import Model
from preprocess_service.fronts.http.options import require_one_output
from preprocess_service.fronts.http.running import Answer, Piece, PromptFacts
from preprocess_service.fronts.http.translation import Translation
from tandem.v1 import outputs_pb2 as pb
from tandem.v1.inputs_pb2 import ToolCall

Kind = Literal["thought", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    # The thought, the text, or the call's arguments.
    deltas: list[str] = field(default_factory=list)
    # Known once it is closed. False for a block that a limit cut off, or a call that went wrong.
    is_whole: bool = False

    @property
    def content(self) -> str:
        return "".join(self.deltas)


class BlocksAnswer(Answer):
    def __init__(self, answer_id: str, translation: Translation, model: Model, *, stream: bool) -> None:
        require_one_output(translation, "this API has one output; chat completions take n")
        super().__init__(answer_id, translation, model, stream=stream)
        self.blocks: list[Block] = []
        self.usage = pb.Usage()
        self.finish_reason: int = pb.FINISH_REASON_UNSPECIFIED
        self._open: Block | None = None
        self._has_begun = False
        self._whole_calls: set[str] = set()

    @abstractmethod
    def begun(self, prompt: PromptFacts) -> Iterable[Json]: ...

    @abstractmethod
    def opened(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def extended(self, block: Block, delta: str) -> Iterable[Json]: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def ended(self) -> Iterable[Json]: ...

    @abstractmethod
    def result(self) -> Json: ...

    def events(self, piece: Piece) -> Iterator[Json]:
        if not self._has_begun:
            self._has_begun = True
            yield from self.begun(piece.prompt)
        self.usage.MergeFrom(piece.response.usage)
        for output in piece.response.outputs:
            self.finish_reason = output.finish_reason or self.finish_reason
            yield from self._add(output)

    def closing_events(self) -> Iterator[Json]:
        if not self.blocks:
            # Clients take the first block for granted.
            yield from self._begin("text")
        yield from self._close(is_cut=self.finish_reason in CUT_SHORT)
        yield from self.ended()

    def whole(self, pieces: list[Piece]) -> Json:
        deque(self.events(pieces[0]), maxlen=0)
        deque(self.closing_events(), maxlen=0)
        return self.result()

    def _add(self, output: pb.Output) -> Iterator[Json]:
        self._whole_calls.update(call.id for call in output.tool_calls)
        fragments = deque[ToolCall | pb.ToolCallFragment](
            output.tool_call_fragments if self.stream else output.tool_calls
        )
        # The rest of a call that is open was written before any text that came with it.
        while fragments and not fragments[0].id:
            yield from self._extend(fragments.popleft().arguments)
        written: tuple[tuple[Kind, str], ...] = (("thought", output.reasoning), ("text", output.text))
        for kind, delta in written:
            if delta:
                if self._open is None or self._open.kind != kind:
                    yield from self._begin(kind)
                yield from self._extend(delta)
        for fragment in fragments:
            if fragment.id:
                yield from self._begin("call", fragment.id, fragment.name)
            yield from self._extend(fragment.arguments)

    def _begin(self, kind: Kind, call_id: str = "", name: str = "") -> Iterator[Json]:
        yield from self._close(is_cut=False)
        self._open = Block(kind, len(self.blocks), call_id, name)
        self.blocks.append(self._open)
        yield from self.opened(self._open)

    def _extend(self, delta: str) -> Iterator[Json]:
        if delta:
            self.blocks[-1].deltas.append(delta)
            yield from self.extended(self.blocks[-1], delta)

    def _close(self, *, is_cut: bool) -> Iterator[Json]:
        if block := self._open:
            self._open = None
            block.is_whole = block.call_id in self._whole_calls if block.kind == "call" else not is_cut
            yield from self.closed(block)
