"""A response, and the events that build it."""

import itertools
import time
import uuid
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from preprocess_service.fronts.http.bodies import Json
from preprocess_service.fronts.http.dialects.blocks import Block, BlocksAnswer
from preprocess_service.fronts.http.dialects.choices import CUT_SHORT
from preprocess_service.fronts.http.dialects.logprobs import as_entries
from preprocess_service.fronts.http.dialects.responses.body import ResponseBody
from preprocess_service.fronts.http.errors import Failure
from preprocess_service.fronts.http.front import Model
from preprocess_service.fronts.http.running import Piece, PromptFacts
from tandem.v1.config_pb2 import GenerationConfig

_ID_PREFIXES = {"thought": "rs", "text": "msg", "call": "fc"}
_EVENT_NAMES = {"thought": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_ERROR_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


class ResponseAnswer(BlocksAnswer):
    def __init__(self, body: ResponseBody, model: Model) -> None:
        translation = body.translate(model.model_info())
        self._key = uuid.uuid4().hex
        super().__init__(f"resp_{self._key}", translation, model, stream=body.stream)
        self._head = {"id": self.id, "object": "response", "created_at": int(time.time()), "model": self.model_name}
        self._head |= _settings(body, translation.request.config)
        self._numbers = itertools.count()
        self._items: list[Json] = []
        # By block. Those of tokens that wrote no text wait, and go with the next text.
        self._logprobs: defaultdict[int, list[Json]] = defaultdict(list)
        self._unsent_logprobs: list[Json] = []
        self._has_calls = False

    def events(self, piece: Piece) -> Iterator[Json]:
        for output in piece.response.outputs:
            self._unsent_logprobs += as_entries(output.logprobs)
            self._has_calls |= bool(output.tool_calls or output.tool_call_fragments)
        yield from super().events(piece)

    def begun(self, prompt: PromptFacts) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._response("in_progress"))

    def opened(self, block: Block) -> Iterator[Json]:
        yield self._event("output_item.added", output_index=block.index, item=self._item(block, "in_progress", []))
        if block.kind != "call":
            yield self._block_event("content_part.added", block, part=self._part(block))

    def extended(self, block: Block, delta: str) -> Iterator[Json]:
        if block.kind == "text" and len(block.deltas) == 1 and self.blocks[block.index - 1].kind == "thought":
            # A stream has the count of the thought's tokens only at its end.
            del self._unsent_logprobs[: self.usage.reasoning_tokens or _tokens_before(delta, self._unsent_logprobs)]
        scores = {}
        if block.kind == "text":
            # Tokens before the text may be a call's. Those after it wait, since they may open one.
            start, stop = _tokens_of(delta, self._unsent_logprobs)
            scores["logprobs"] = self._take_logprobs(block, start if self._has_calls else 0, stop)
        yield self._block_event(f"{_EVENT_NAMES[block.kind]}.delta", block, delta=delta, **scores)

    def closed(self, block: Block) -> Iterator[Json]:
        done, parts = f"{_EVENT_NAMES[block.kind]}.done", []
        if block.kind == "call":
            yield self._block_event(done, block, name=block.name, arguments=block.content)
        else:
            if block.kind == "text" and not self._has_calls:
                self._take_logprobs(block, 0, len(self._unsent_logprobs))
            parts = [self._part(block)]
            scores = {"logprobs": self._logprobs[block.index]} if block.kind == "text" else {}
            yield self._block_event(done, block, text=block.content, **scores)
            yield self._block_event("content_part.done", block, part=parts[0])
        self._items.append(self._item(block, "completed" if block.is_whole else "incomplete", parts))
        yield self._event("output_item.done", output_index=block.index, item=self._items[-1])

    def ended(self) -> Iterator[Json]:
        response = self.result()
        yield self._event(response["status"], response=response)

    def failure_events(self, failure: Failure) -> Iterator[Json]:
        error = {"code": _ERROR_CODES.get(failure.status, "server_error"), "message": failure.message}
        yield self._event("failed", response=self._response("failed") | {"error": error})

    def result(self) -> Json:
        usage = self.usage
        counts = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        }
        if self.finish_reason in CUT_SHORT:
            details = {"reason": "max_output_tokens"}
            return self._response("incomplete") | {"usage": counts, "incomplete_details": details}
        return self._response("completed") | {"usage": counts, "completed_at": int(time.time())}

    def _response(self, status: str) -> Json:
        unknown = dict.fromkeys(("error", "incomplete_details", "completed_at", "usage"))
        return self._head | unknown | {"status": status, "output": self._items}

    def _item(self, block: Block, status: str, parts: list[Json]) -> Json:
        item = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.content}
            return item | {"type": "function_call"} | call
        if block.kind == "thought":
            return item | {"type": "reasoning", "summary": [], "content": parts}
        return item | {"type": "message", "role": "assistant", "content": parts}

    def _part(self, block: Block) -> Json:
        if block.kind == "thought":
            return {"type": "reasoning_text", "text": block.content}
        logprobs = self._logprobs[block.index]
        return {"type": "output_text", "text": block.content, "annotations": [], "logprobs": logprobs}

    def _take_logprobs(self, block: Block, start: int, stop: int) -> list[Json]:
        taken, self._unsent_logprobs = self._unsent_logprobs[start:stop], self._unsent_logprobs[stop:]
        self._logprobs[block.index] += taken
        return taken

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._key}{block.index}"

    def _block_event(self, event: str, block: Block, **fields: Any) -> Json:
        place = {} if block.kind == "call" else {"content_index": 0}
        return self._event(event, item_id=self._item_id(block), output_index=block.index, **place, **fields)

    def _event(self, event: str, **fields: Any) -> Json:
        return {"type": f"response.{event}", "sequence_number": next(self._numbers)} | fields


def _tokens_before(text: str, entries: list[Json]) -> int:
    """`text` is what the last of them wrote."""
    pieces = [bytes(entry["bytes"]) for entry in entries]
    start = b"".join(pieces).rfind(text.encode())
    return sum(end <= start for end in itertools.accumulate(map(len, pieces)))


def _tokens_of(text: str, entries: list[Json]) -> tuple[int, int]:
    """Where those that wrote it start and stop. All are its own if it is not in one piece."""
    pieces, data = [bytes(entry["bytes"]) for entry in entries], text.encode()
    if (start := b"".join(pieces).find(data)) < 0:
        return 0, len(entries)
    ends = list(itertools.accumulate(map(len, pieces)))
    return bisect_right(ends, start), bisect_left(ends, start + len(data)) + 1


def _settings(body: ResponseBody, config: GenerationConfig) -> Json:
    """A response repeats what was asked for."""
    repeated = {"instructions", "metadata", "parallel_tool_calls", "text", "tool_choice", "top_logprobs", "truncation"}
    return body.model_dump(include=repeated, by_alias=True) | {
        "tools": [{"type": "function", "parameters": None, "strict": False} | tool.function() for tool in body.tools],
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "max_output_tokens": config.max_new_tokens if config.HasField("max_new_tokens") else None,
        "temperature": config.temperature,
        "top_p": config.top_p if config.HasField("top_p") else 1.0,
        "previous_response_id": None,
        "background": False,
        "store": False,
    }
