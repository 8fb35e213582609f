"""Puts what a model wrote earlier, its thoughts and its calls, in the form that its template reads."""

import hashlib
from typing import Any

from preprocess_service.answers.conventions import Conventions
from preprocess_service.answers.formats.json_calls import Mistral
from preprocess_service.answers.formats.lfm2 import Lfm2
from preprocess_service.json_fields import parse_json_object
from tandem.errors import FieldError
from tandem.v1 import inputs_pb2 as pb

Message = dict[str, Any]

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_MISTRAL_ID_LENGTH = 9


def takes_calls(words: set[str], conventions: Conventions) -> bool:
    return "tool_calls" in words or isinstance(conventions.calls, Lfm2)


def add_history(
    result: Message, message: pb.ChatMessage, words: set[str], conventions: Conventions, field: str
) -> None:
    """`result` has the message's role and content. `words` are those of the template."""
    calls = [
        _tool_call(call, conventions, f"{field}.tool_calls[{index}]") for index, call in enumerate(message.tool_calls)
    ]
    if calls and isinstance(conventions.calls, Lfm2) and "tool_calls" not in words:
        _add_text(result, after=conventions.calls.write([call["function"] for call in calls]))
    elif calls:
        result["tool_calls"] = calls
    if message.tool_call_id:
        result["tool_call_id"] = _call_id(message.tool_call_id, conventions)
    if not (reasoning := message.reasoning):
        return
    if conventions.has_channels and calls and isinstance(result["content"], str):
        # Its template has one place for both.
        reasoning, result["content"] = f"{reasoning}\n{result['content']}".rstrip(), ""
    marks = conventions.thought
    if isinstance(conventions.calls, Mistral) and marks and "THINK" in words and "reasoning_content" not in words:
        _add_text(result, before=marks.opening + reasoning + marks.closing)
    else:
        result |= dict.fromkeys(_REASONING_KEYS, reasoning)


def without_cut_arguments(message: Message) -> Message:
    """For a template that can write arguments only from an object."""
    if "tool_calls" not in message:
        return message
    calls = [
        call | {"function": call["function"] | {"arguments": {}}} if _is_cut(call) else call
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}


def _is_cut(call: dict[str, Any]) -> bool:
    return isinstance(call["function"]["arguments"], str)


def _add_text(message: Message, *, before: str = "", after: str = "") -> None:
    content = message["content"]
    if isinstance(content, str):
        message["content"] = before + content + after
    else:
        content.insert(0 if before else len(content), {"type": "text", "text": before or after})


def _tool_call(call: pb.ToolCall, conventions: Conventions, field: str) -> dict[str, Any]:
    if not call.name:
        raise FieldError(f"{field}.name", "is empty; must name the function that was called")
    arguments: Any
    try:
        arguments = parse_json_object(call.arguments, field)
    except FieldError:
        # Such as those of a call that was cut off.
        arguments = call.arguments
    result = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
    return result | ({"id": _call_id(call.id, conventions)} if call.id else {})


def _call_id(given: str, conventions: Conventions) -> str:
    """Mistral's templates refuse an id of any other length."""
    if isinstance(conventions.calls, Mistral) and len(given) != _MISTRAL_ID_LENGTH:
        return hashlib.sha256(given.encode()).hexdigest()[:_MISTRAL_ID_LENGTH]
    return given
