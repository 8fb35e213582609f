"""A message, and the events that build it."""

import json
import uuid
from collections.abc import Iterator

from preprocess_service.fronts.http.bodies import Json
from preprocess_service.fronts.http.dialects.blocks import Block, BlocksAnswer
from preprocess_service.fronts.http.dialects.choices import CUT_SHORT
from preprocess_service.fronts.http.dialects.messages.body import MessagesBody
from preprocess_service.fronts.http.errors import Failure
from preprocess_service.fronts.http.front import Model
from preprocess_service.fronts.http.running import Piece, PromptFacts
from tandem.v1 import outputs_pb2 as pb

# The type of each kind's delta, and the field that holds it.
_DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
# Anthropic signs a thought to know it again. Nothing is checked here, but some clients drop a thought with none.
_SIGNATURE = "unsigned"


class MessageAnswer(BlocksAnswer):
    def __init__(self, body: MessagesBody, model: Model) -> None:
        info = model.model_info()
        translation = body.translate(info)
        super().__init__(f"msg_{uuid.uuid4().hex}", translation, model, stream=body.stream)
        self._head = {"id": self.id, "type": "message", "role": "assistant", "model": self.model_name}
        self._config, self._context_length = translation.request.config, info.context_length
        self._stops = list(self._config.stop_strings.values)
        self._hides_thoughts = body.thinking is not None and body.thinking.display == "omitted"
        self._token_ids: list[int] = []

    def events(self, piece: Piece) -> Iterator[Json]:
        for output in piece.response.outputs:
            self._token_ids += output.token_ids
        yield from super().events(piece)

    def begun(self, prompt: PromptFacts) -> Iterator[Json]:
        unknown: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = {"input_tokens": prompt.length, "output_tokens": 0}
        yield {"type": "message_start", "message": self._head | unknown | {"usage": usage}}

    def opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": self._content(block)}

    def extended(self, block: Block, delta: str) -> Iterator[Json]:
        if not (block.kind == "thought" and self._hides_thoughts):
            yield _delta(block, *_DELTAS[block.kind], delta)

    def closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "thought":
            yield _delta(block, "signature_delta", "signature", _SIGNATURE)
        yield {"type": "content_block_stop", "index": block.index}

    def ended(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._counts()}
        yield {"type": "message_stop"}

    def failure_events(self, failure: Failure) -> list[Json]:
        return [failure.for_anthropic()]

    def result(self) -> Json:
        return self._head | self._ending() | {"content": list(map(self._content, self.blocks)), "usage": self._counts()}

    def _content(self, block: Block) -> Json:
        if block.kind == "call":
            arguments = json.loads(block.content or "{}")
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
        if block.kind == "thought":
            thought = "" if self._hides_thoughts else block.content
            return {"type": "thinking", "thinking": thought, "signature": _SIGNATURE if block.deltas else ""}
        return {"type": "text", "text": block.content}

    def _ending(self) -> Json:
        reason, stop, usage = "end_turn", None, self.usage
        if self.finish_reason == pb.FINISH_REASON_TOOL_CALLS:
            reason = "tool_use"
        elif self.finish_reason == pb.FINISH_REASON_STOP_STRING and (stop := self._stop_found()) is not None:
            reason = "stop_sequence"
        elif self.finish_reason in CUT_SHORT:
            is_full = usage.prompt_tokens + usage.generated_tokens >= self._context_length
            is_as_asked = usage.generated_tokens == self._config.max_new_tokens
            reason = "model_context_window_exceeded" if is_full and not is_as_asked else "max_tokens"
        return {"stop_reason": reason, "stop_sequence": stop}

    def _stop_found(self) -> str | None:
        """The last token completed it. As in the engine, the first to begin counts, and then the shortest."""
        pieces, stops = self.model.vocabulary.pieces, [stop.encode() for stop in self._stops]
        reach = max(map(len, stops), default=0)
        tail = b"".join(pieces[token] for token in self._token_ids[-reach - 1 :])
        found = [(tail.find(stop), len(stop), stop) for stop in stops if stop in tail]
        return min(found)[2].decode() if found else None

    def _counts(self) -> Json:
        usage = self.usage
        return {
            # In this API, what the cache supplied is counted apart.
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.generated_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _delta(block: Block, kind: str, name: str, value: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, name: value}}
