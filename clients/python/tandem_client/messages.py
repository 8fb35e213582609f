"""Chat messages, from the dictionaries that transformers and the OpenAI API use."""

import base64
from collections.abc import Mapping
from typing import Any

from tandem.v1 import inputs_pb2 as pb
from tandem.values import to_json, to_list, to_str, wrong_type
from tandem_client.media import Audio, Image, Media, Video

_KEYS = ("role", "content", "tool_calls", "tool_call_id", "name", "reasoning", "reasoning_content")
_KINDS: dict[str, type[Media]] = {"image": Image, "audio": Audio, "video": Video}


def to_message(message: Any, name: str) -> pb.ChatMessage:
    if not isinstance(message, Mapping):
        raise wrong_type(name, message, 'a dictionary such as {"role": "user", "content": "Hello"}')
    others = {key: value for key, value in message.items() if key not in _KEYS and value is not None}
    if any(others.values()) and message.keys().isdisjoint(("content", "tool_calls")):
        # Likelier a misspelling than a field for the template.
        raise ValueError(f"{name} has the key {next(iter(others))!r}, but neither content nor tool_calls")
    result = pb.ChatMessage(
        role=to_str(message.get("role"), f"{name}.role"),
        tool_call_id=to_str(message.get("tool_call_id") or "", f"{name}.tool_call_id"),
        name=to_str(message.get("name") or "", f"{name}.name"),
        reasoning=to_str(message.get("reasoning") or message.get("reasoning_content") or "", f"{name}.reasoning"),
        template_fields=to_json(others, f"The other keys of {name}") if others else "",
    )
    content = message.get("content")
    if isinstance(content, str):
        result.content = to_str(content, f"{name}.content")
    elif content is not None:
        parts = to_list(content, f"{name}.content", "a string or a list of parts")
        result.parts.extend(_part(part, f"{name}.content[{index}]") for index, part in enumerate(parts))
    calls = to_list(message.get("tool_calls") or [], f"{name}.tool_calls", "a list")
    result.tool_calls.extend(_tool_call(call, f"{name}.tool_calls[{index}]") for index, call in enumerate(calls))
    return result


def _part(part: Any, name: str) -> pb.ContentPart:
    if isinstance(part, str):
        return pb.ContentPart(text=to_str(part, name))
    if isinstance(part, Media):
        return pb.ContentPart(media=part.message)
    if not isinstance(part, Mapping):
        raise wrong_type(name, part, "a string, an Image, Audio or Video, or a dictionary with a type")
    label = to_str(part.get("type"), f"{name}.type")
    if label == "text":
        return pb.ContentPart(text=to_str(part.get("text"), f"{name}.text"))
    kind = _KINDS.get(label.removesuffix("_url").removeprefix("input_"))
    if kind is None:
        raise ValueError(f"{name}.type must be text, image, audio or video; got {label!r}")
    source = next((part[key] for key in (label, "url", "path") if part.get(key) is not None), None)
    if isinstance(source, Mapping) and label.endswith("_url"):
        source = source.get("url")
    elif isinstance(source, Mapping) and label == "input_audio":
        source = base64.b64decode(to_str(source.get("data"), f"{name}.input_audio.data"))
    if isinstance(source, Media):
        return pb.ContentPart(media=source.message)
    if source is None and part.get("uuid") is None:
        # As in transformers, a bare {"type": "image"} takes the next item of images=.
        return pb.ContentPart(media=pb.Media(modality=kind.modality))
    return pb.ContentPart(media=kind(source, uuid=part.get("uuid")).message)


def _tool_call(call: Any, name: str) -> pb.ToolCall:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        raise wrong_type(name, call, "a dictionary with a function's name and arguments")
    arguments = function.get("arguments") or {}
    return pb.ToolCall(
        id=to_str(call.get("id") or "", f"{name}.id"),
        name=to_str(function.get("name"), f"{name}.name"),
        arguments=(to_str if isinstance(arguments, str) else to_json)(arguments, f"{name}.arguments"),
    )
