"""The body of a message, and its translation into a request."""

import json
from typing import Annotated, Any, Literal

from pydantic import Field

from preprocess_service.fronts.http.bodies import Body, Count, Ignored, Json, JsonObject, Many, OneOf, Refused, Replayed
from preprocess_service.fronts.http.options import ConversationBody
from preprocess_service.fronts.http.translation import ToolMode, Translation
from tandem.errors import FieldError
from tandem.v1.generation_pb2 import GetModelInfoResponse

_TOOL_MODES: dict[str, ToolMode] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
_KEEP_ALL: tuple[Json, ...] = ({}, {"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]})


class TextBlock(Replayed):
    type: Literal["text"] = "text"
    text: str


class ImageSource(Body):
    type: Literal["base64", "url"]
    media_type: Ignored = None
    data: str = ""
    url: str = ""


class ImageBlock(Body):
    type: Literal["image"]
    source: ImageSource
    cache_control: Ignored = None


class TextSource(Body):
    type: Literal["text"]
    media_type: Ignored = None
    data: str


class DocumentBlock(Body):
    type: Literal["document"]
    source: TextSource
    title: str = ""
    context: str = ""
    citations: Annotated[Any, Refused("no model here cites", but=({}, {"enabled": False}))] = None
    cache_control: Ignored = None


class ThinkingBlock(Replayed):
    type: Literal["thinking"]
    thinking: str


class RedactedThinkingBlock(Replayed):
    """Only Anthropic can read it, so it is left out."""

    type: Literal["redacted_thinking"]


class ToolUseBlock(Replayed):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject


Shown = TextBlock | ImageBlock | DocumentBlock


class ToolResultBlock(Replayed):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[str | Many[Annotated[Shown, OneOf()]], OneOf()] = ""
    is_error: bool = False


ContentBlock = Annotated[Shown | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock | ToolResultBlock, OneOf()]


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[str | Many[ContentBlock], OneOf()]


class CustomTool(Body):
    type: Literal["custom"] = "custom"
    name: str
    description: str = ""
    input_schema: JsonObject
    input_examples: Many[JsonObject] = []
    strict: bool = False
    cache_control: Ignored = None
    eager_input_streaming: Ignored = None
    defer_loading: Annotated[Any, Refused("every tool is shown to the model", but=(False,))] = None

    def function(self) -> Json:
        lines = [
            self.description,
            *(f"Example: {json.dumps(each, ensure_ascii=False)}" for each in self.input_examples),
        ]
        function = {
            "description": "\n".join(filter(None, lines)),
            "parameters": self.input_schema,
            "strict": self.strict,
        }
        return {"name": self.name} | {name: value for name, value in function.items() if value}


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(Body):
    type: Literal["json_schema"]
    value: JsonObject = Field(alias="schema")


class OutputConfig(Body):
    effort: str = ""
    format: OutputFormat | None = None


class MessagesBody(ConversationBody):
    messages: Many[Turn]
    system: Annotated[str | Many[TextBlock], OneOf()] = ""
    tools: Many[CustomTool] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    context_management: Annotated[Any, Refused("this server edits no history; see truncate_to", but=_KEEP_ALL)] = None
    cache_control: Ignored = None
    diagnostics: Ignored = None
    inference_geo: Ignored = None
    speed: Ignored = None

    def translate(self, info: GetModelInfoResponse) -> Translation:
        translation = self.begin_chat(info.defaults, "messages")
        if self.system:
            translation.add_message("system", "system")
            _add_shown(translation, self.system, "system")
        for at, turn in enumerate(self.messages):
            _add_turn(translation, turn, f"messages[{at}]")
        # In this API, a last message of the assistant's is the beginning of the answer.
        last = translation.last_message
        if last.role == "assistant" and not last.tool_calls and "continue_final_message" not in self.model_fields_set:
            if last.content or last.parts:
                translation.request.prompt.chat.continue_final_message = True
            else:
                del translation.request.prompt.chat.messages[-1]

        choice = self.tool_choice
        translation.add_tools([tool.function() for tool in self.tools])
        name = choice.name if choice.type == "tool" else None
        translation.choose_tools(_TOOL_MODES[choice.type], name, parallel=not choice.disable_parallel_tool_use)
        if self.output_config.format:
            translation.constrain(self.output_config.format.value, "output_config.format")
        self._read_thinking(translation)
        return translation

    def _read_thinking(self, translation: Translation) -> None:
        chat, config = translation.request.prompt.chat, translation.request.config
        chat.reasoning_effort = self.output_config.effort
        translation.names |= {
            "prompt.chat.reasoning_effort": "output_config.effort",
            "prompt.chat.enable_thinking": "thinking",
        }
        if self.thinking is None:
            # This API's default, unless another field speaks of thinking.
            if not (chat.reasoning_effort or self.chat_template_kwargs or config.HasField("max_reasoning_tokens")):
                chat.enable_thinking = False
            return
        chat.enable_thinking = self.thinking.type != "disabled"
        if self.thinking.budget_tokens is not None:
            if config.HasField("max_reasoning_tokens"):
                raise FieldError("thinking.budget_tokens", "cannot be combined with max_reasoning_tokens")
            config.max_reasoning_tokens = self.thinking.budget_tokens
            translation.names["config.max_reasoning_tokens"] = "thinking.budget_tokens"


def _add_turn(translation: Translation, turn: Turn, field: str) -> None:
    """Each tool result is a message of its own. Turns of one role in a row are one message, as that API has it."""
    blocks = [TextBlock(text=turn.content)] if isinstance(turn.content, str) else turn.content
    for at, block in enumerate(blocks):
        place = f"{field}.content[{at}]"
        if isinstance(block, ToolResultBlock):
            translation.add_message("tool", place).tool_call_id = block.tool_use_id
            if block.is_error:
                translation.add_text("Error:")
            _add_shown(translation, block.content, f"{place}.content")
            continue
        if translation.last_message.role != turn.role:
            translation.add_message(turn.role, field)
        message = translation.last_message
        if isinstance(block, ToolUseBlock):
            message.tool_calls.add(id=block.id, name=block.name, arguments=json.dumps(block.input, ensure_ascii=False))
        elif isinstance(block, ThinkingBlock):
            # Protobuf keeps every value that a field has had, so joining many would cost their number squared.
            if message.reasoning:
                message = translation.add_message(turn.role, field)
            message.reasoning = block.thinking
        elif not isinstance(block, RedactedThinkingBlock):
            _add_block(translation, block, place)


def _add_shown(translation: Translation, content: str | list[Shown] | list[TextBlock], field: str) -> None:
    for at, block in enumerate([TextBlock(text=content)] if isinstance(content, str) else content):
        _add_block(translation, block, f"{field}[{at}]")


def _add_block(translation: Translation, block: Shown, field: str) -> None:
    if isinstance(block, TextBlock):
        translation.add_text(block.text)
    elif isinstance(block, DocumentBlock):
        translation.add_text("\n".join(filter(None, (block.title, block.context, block.source.data))))
    elif block.source.type == "url":
        translation.add_media_url(block.source.url, f"{field}.source.url")
    else:
        translation.add_media(block.source.data, f"{field}.source.data")
