"""Builds a request for the pipeline, and remembers which field of the body each of its parts came from."""

import base64
import json
import string
from typing import Any, Literal

from google.protobuf.json_format import ParseDict, ParseError
from google.protobuf.message import Message

from preprocess_service.fronts.http.bodies import Json
from tandem.errors import FieldError
from tandem.v1 import generation_pb2 as pb
from tandem.v1.inputs_pb2 import MODALITY_IMAGE, ChatMessage, Modality
from tandem.values import shown

ToolMode = Literal["auto", "none", "required"]
_NO_WHITESPACE = str.maketrans("", "", string.whitespace)
_TOOL_MODES = {"none": pb.TOOL_MODE_NONE, "required": pb.TOOL_MODE_REQUIRED}


class Translation:
    def __init__(self) -> None:
        self.request = pb.GenerateRequest()
        # The body's name for each field of the request, so that a fault found later is told in the caller's terms.
        self.names: dict[str, str] = {}

    def begin_chat(self, field: str) -> None:
        """`field` holds the conversation."""
        self.request.prompt.chat.SetInParent()
        self.request.output.separate_reasoning = True
        self.names |= {
            "prompt.chat": field,
            "prompt.chat.messages": field,
            "prompt.chat.tools": "tools",
            "prompt.chat.template_kwargs": "chat_template_kwargs",
            "prompt.chat.continue_final_message": "continue_final_message",
        }

    @property
    def last_message(self) -> ChatMessage:
        messages = self.request.prompt.chat.messages
        return messages[-1] if messages else ChatMessage()

    def add_message(self, role: str, field: str | None = None) -> ChatMessage:
        """The methods below add to this message. It needs no `field` if it has the same place in the body."""
        message = self.request.prompt.chat.messages.add(role=role)
        if field:
            self.names[self._last_path()] = field
        return message

    def add_text(self, text: str) -> None:
        message = self.last_message
        if message.content or message.parts:
            self._as_parts().parts.add(text=text)
        else:
            message.content = text

    def add_media_url(self, url: str, field: str, modality: Modality = MODALITY_IMAGE) -> None:
        header, _, data = url.partition(",")
        if not (header.startswith("data:") and header.endswith(";base64")):
            raise FieldError(field, "must be a base64 data: URL; this server fetches nothing")
        self.add_media(data, field, modality)

    def add_media(self, encoded: str, field: str, modality: Modality = MODALITY_IMAGE) -> None:
        try:
            data = base64.b64decode(encoded.translate(_NO_WHITESPACE), validate=True)
        except ValueError as error:
            raise FieldError(field, f"is not valid base64: {error}") from None
        parts = self._as_parts().parts
        self.names[f"{self._last_path()}.parts[{len(parts)}]"] = field
        parts.add(media={"modality": modality, "data": data})

    def add_tools(self, functions: list[Json], allowed: list[str] | None = None) -> None:
        """With `allowed`, the model is shown only the tools of those names."""
        known = {str(function.get("name")) for function in functions}
        wanted = known if allowed is None else set(allowed)
        if unknown := wanted - known:
            raise FieldError("tool_choice", f"allows {shown(min(unknown))}, which is not one of the tools")
        tools = self.request.prompt.chat.tools
        for at, function in enumerate(functions):
            if str(function.get("name")) in wanted:
                self.names[f"prompt.chat.tools[{len(tools)}]"] = f"tools[{at}]"
                tools.append(json.dumps({"type": "function", "function": function}))

    def choose_tools(self, mode: ToolMode, name: str | None = None, *, parallel: bool) -> None:
        """Comes after `add_tools`."""
        choice = self.request.tool_choice
        if name == "":
            raise FieldError("tool_choice", "has an empty name; it must name one of the tools")
        if name:
            choice.name = name
        if mode != "auto":
            choice.mode = _TOOL_MODES[mode]
        if not parallel and self.request.prompt.chat.tools:
            choice.single_call = True

    def constrain(self, schema: Json, field: str) -> None:
        """Comes after the options."""
        if self.request.config.HasField("constraint"):
            raise FieldError(field, f"cannot be combined with {self.names['config.constraint']}")
        self.request.config.constraint.json_schema = json.dumps(schema)
        self.names["config.constraint"] = field

    def _last_path(self) -> str:
        return f"prompt.chat.messages[{len(self.request.prompt.chat.messages) - 1}]"

    def _as_parts(self) -> ChatMessage:
        message = self.last_message
        if message.content:
            message.parts.add(text=message.content)
            message.content = ""
        return message


def assign(message: Message, name: str, value: Any, field: str) -> None:
    """Sets a field from its value in protobuf's JSON."""
    try:
        ParseDict({name: value}, message)
    except (ParseError, OverflowError) as error:
        raise FieldError(field, f"got {shown(value)}: {str(error).rpartition('field: ')[2]:.200}") from None
