"""Translates responses into the objects of OpenAI's completions and chat completions."""

import time
import uuid
from collections import Counter
from typing import Any

from preprocess_service.fronts.http.requests import Job
from tandem.v1 import outputs_pb2 as pb

Json = dict[str, Any]

_FINISH_REASONS = {
    pb.FINISH_REASON_UNSPECIFIED: None,
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_TIME: "length",
    pb.FINISH_REASON_CAPACITY: "length",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
}
# JSON has no infinity; this is what OpenAI reports for a token that cannot occur.
_LOWEST_LOGPROB = -9999.0


class Answer:
    def __init__(self, job: Job, model: str) -> None:
        self._job = job
        self.id = f"{'chatcmpl' if job.is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        chat_kind = "chat.completion.chunk" if job.stream else "chat.completion"
        kind = chat_kind if job.is_chat else "text_completion"
        self._head = {"id": self.id, "object": kind, "created": int(time.time()), "model": model}
        self._usage = pb.Usage()
        self._begun: set[int] = set()
        self._calls: Counter[int] = Counter()
        self._offsets: Counter[int] = Counter()

    def choices(self, position: int, response: pb.GenerateResponse) -> list[Json]:
        """`position` is that of the response's prompt."""
        for field, count in response.usage.ListFields():
            setattr(self._usage, field.name, getattr(self._usage, field.name) + count)
        request, choices = self._job.requests[position], []
        for output in response.outputs:
            index = position * max(request.config.num_return_sequences, 1) + output.index
            is_first = index not in self._begun
            self._begun.add(index)
            choice: Json = {"index": index, "finish_reason": _FINISH_REASONS.get(output.finish_reason, "stop")}
            if self._job.is_chat:
                choice["delta" if self._job.stream else "message"] = self._message(index, output, is_first)
            else:
                choice["text"] = (request.prompt.text if self._job.echo and is_first else "") + output.text
            choice["logprobs"] = self._logprobs(index, output) if request.output.HasField("logprobs") else None
            choices.append(choice)
        return choices

    def body(self, choices: list[Json], *, with_usage: bool) -> Json:
        usage = self._usage
        counts = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.generated_tokens,
            "total_tokens": usage.prompt_tokens + usage.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
        return self._head | {"choices": choices, "usage": counts if with_usage else None}

    def _message(self, index: int, output: pb.Output, is_first: bool) -> Json:
        message: Json = {"role": "assistant"} if is_first else {}
        message["content"] = output.text or (None if output.tool_calls or self._job.stream else "")
        for call in output.tool_calls:
            entry: Json = {"id": call.id, "type": "function"}
            entry["function"] = {"name": call.name, "arguments": call.arguments}
            message.setdefault("tool_calls", []).append(entry)
            if self._job.stream:
                entry["index"] = self._calls[index]
                self._calls[index] += 1
        return message

    def _logprobs(self, index: int, output: pb.Output) -> Json:
        content: list[Json] = [
            _token(each.token) | {"top_logprobs": list(map(_token, each.top))} for each in output.logprobs
        ]
        if self._job.is_chat:
            return {"content": content}
        offsets = []
        for entry in content:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(bytes(entry["bytes"]).decode(errors="replace"))
        return {
            "tokens": [entry["token"] for entry in content],
            "token_logprobs": [entry["logprob"] for entry in content],
            "top_logprobs": [{top["token"]: top["logprob"] for top in entry["top_logprobs"]} for entry in content],
            "text_offset": offsets,
        }


def _token(token: pb.TokenLogprob) -> Json:
    text = token.piece.decode(errors="backslashreplace")
    return {"token": text, "logprob": max(_LOWEST_LOGPROB, token.logprob), "bytes": list(token.piece)}
