"""A chat completion, or its chunks."""

from collections.abc import Iterator

from preprocess_service.fronts.http.bodies import Json
from preprocess_service.fronts.http.dialects.chat.body import ChatBody
from preprocess_service.fronts.http.dialects.choices import ChoicesAnswer
from preprocess_service.fronts.http.dialects.logprobs import as_entries, as_ranked
from preprocess_service.fronts.http.front import Model
from preprocess_service.fronts.http.running import Piece, PromptFacts
from tandem.v1.inputs_pb2 import ToolCall
from tandem.v1.outputs_pb2 import Output, ToolCallFragment


class ChatAnswer(ChoicesAnswer):
    def __init__(self, body: ChatBody, model: Model) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__("chatcmpl", kind, body, body.translate(model.model_info()), model)
        self._scores, self._owes_prompt_logprobs = body.logprobs, body.prompt_logprobs is not None

    def choice(self, prompt: PromptFacts, output: Output, *, is_first: bool) -> Json:
        message: Json = {"role": "assistant"} if is_first else {}
        calls = list(map(_fragment, output.tool_call_fragments) if self.stream else map(_call, output.tool_calls))
        message["content"] = output.text or (None if calls or self.stream else "")
        if output.reasoning:
            # Clients are divided over its name.
            message["reasoning"] = message["reasoning_content"] = output.reasoning
        if calls:
            message["tool_calls"] = calls
        logprobs = {"content": as_entries(output.logprobs)} if self._scores else None
        return {"delta" if self.stream else "message": message, "logprobs": logprobs}

    def events(self, piece: Piece) -> Iterator[Json]:
        return (self._with_prompt_logprobs(event, piece) for event in super().events(piece))

    def whole(self, pieces: list[Piece]) -> Json:
        return self._with_prompt_logprobs(super().whole(pieces), pieces[0])

    def _with_prompt_logprobs(self, body: Json, piece: Piece) -> Json:
        if self._owes_prompt_logprobs:
            body["prompt_logprobs"], self._owes_prompt_logprobs = as_ranked(piece.prompt.logprobs), False
        return body


def _call(call: ToolCall | ToolCallFragment) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _fragment(fragment: ToolCallFragment) -> Json:
    entry = _call(fragment) if fragment.id else {"function": {"arguments": fragment.arguments}}
    return {"index": fragment.index} | entry
