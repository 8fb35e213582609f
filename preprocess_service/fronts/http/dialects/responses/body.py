"""The body of a response, and its translation into a request."""

from typing import Annotated, Any, Literal

from pydantic import Field

from preprocess_service.fronts.http.bodies import (
    Body,
    Count,
    Ignored,
    Json,
    JsonObject,
    Many,
    OneOf,
    Refused,
    Replayed,
    TextsByName,
)
from preprocess_service.fronts.http.dialects.chat.body import CacheablePart, ImageDetail, RefusalPart, Verbosity
from preprocess_service.fronts.http.dialects.choices import OpenAIBody, PlainFormat, StreamOptions
from preprocess_service.fronts.http.options import ConversationBody
from preprocess_service.fronts.http.translation import ToolMode, Translation
from preprocess_service.prompts.chat import SYSTEM_ROLES
from tandem.v1.generation_pb2 import GetModelInfoResponse

_SEND_THE_HISTORY = "this server stores nothing. Send the earlier input and output items in `input`"


class InputText(Replayed):
    type: Literal["input_text", "output_text", "text"] = "input_text"
    text: str


class InputImage(CacheablePart):
    type: Literal["input_image"]
    file_id: Annotated[Any, Refused("this server stores no files; send a data: URL in image_url")] = None
    image_url: str
    detail: ImageDetail = None


InputContent = Annotated[str | Many[Annotated[InputText | InputImage | RefusalPart, OneOf()]], OneOf()]


class MessageItem(Replayed):
    type: Literal["message"] = "message"
    role: str
    content: InputContent


class ReasoningText(Replayed):
    text: str


class ReasoningItem(Replayed):
    type: Literal["reasoning"]
    content: Many[ReasoningText] = []
    summary: Many[ReasoningText] = []


class CallItem(Replayed):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class CallOutputItem(Replayed):
    type: Literal["function_call_output"]
    call_id: str
    name: str = ""
    output: InputContent


class ItemReference(Body):
    type: Literal["item_reference"]
    id: Annotated[Any, Refused(f"{_SEND_THE_HISTORY}, as clients do with store: false")]


Item = Annotated[MessageItem | ReasoningItem | CallItem | CallOutputItem | ItemReference, OneOf()]


class FunctionTool(Body):
    type: Literal["function"] = "function"
    name: str
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None
    # It describes the tool's results to code that calls it, which no model here writes.
    output_schema: Ignored = None
    defer_loading: Annotated[Any, Refused("every tool is shown to the model", but=(False,))] = None

    def function(self) -> Json:
        return self.model_dump(include={"name", "description", "parameters", "strict"}, exclude_none=True)


class NamedTool(Body):
    type: Literal["function"]
    name: str


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Many[NamedTool]


class TextSchema(Body):
    type: Literal["json_schema"]
    name: str = "answer"
    value: JsonObject = Field(alias="schema")
    description: str | None = None
    strict: bool | None = None


class TextOptions(Body):
    format: Annotated[PlainFormat | TextSchema, OneOf()] = PlainFormat()
    verbosity: Verbosity = None


class ReasoningOptions(Body):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    # The whole thought is returned, so there is nothing to summarize.
    summary: Ignored = None
    generate_summary: Ignored = None
    context: Annotated[Any, Refused("the chat template decides which thoughts are seen again", but=("auto",))] = None
    mode: Annotated[Any, Refused("set effort instead", but=("standard",))] = None


class ResponseBody(OpenAIBody, ConversationBody):
    # First, because a body that has one of these may lack its input.
    previous_response_id: Annotated[Any, Refused(_SEND_THE_HISTORY)] = None
    conversation: Annotated[Any, Refused(_SEND_THE_HISTORY)] = None
    prompt: Annotated[Any, Refused("this server stores no prompts; send instructions and input")] = None
    background: Annotated[Any, Refused("this server stores nothing; stream the response instead", but=(False,))] = None

    input: Annotated[str | Many[Item], OneOf()]
    instructions: str | None = None
    tools: Many[FunctionTool] = []
    tool_choice: Annotated[ToolMode | NamedTool | AllowedTools, OneOf()] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Many[str] = []
    top_logprobs: Count | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: TextsByName = {}
    stream_options: StreamOptions = StreamOptions()
    # It limits only the calls of OpenAI's own tools.
    max_tool_calls: Ignored = None
    client_metadata: Ignored = None

    def translate(self, info: GetModelInfoResponse) -> Translation:
        translation = self.begin_chat(info.defaults, "input")
        request = translation.request
        if self.instructions:
            translation.add_message("system", "instructions").content = self.instructions
        if isinstance(self.input, str):
            translation.add_message("user", "input").content = self.input
        else:
            for at, item in enumerate(self.input):
                _add_item(translation, item, f"input[{at}]")
        self._read_tools(translation)
        if isinstance(form := self.text.format, TextSchema):
            translation.constrain(form.value, "text.format")
        elif form.type == "json_object":
            translation.constrain({"type": "object"}, "text.format")
        request.prompt.chat.reasoning_effort = self.reasoning.effort or ""
        translation.names["prompt.chat.reasoning_effort"] = "reasoning.effort"
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            request.output.logprobs = self.top_logprobs or 0
            translation.names["output.logprobs"] = "top_logprobs"
        if self.truncation == "auto" and self.truncate_to is None:
            context = info.context_length
            for_output = min(max(request.config.max_new_tokens, 0) or context // 4, context // 2)
            request.prompt.tokenization.truncate_to = context - for_output
            translation.names["prompt.tokenization.truncate_to"] = "truncation"
        return translation

    def _read_tools(self, translation: Translation) -> None:
        choice, name, allowed = self.tool_choice, None, None
        mode: ToolMode
        if isinstance(choice, NamedTool):
            mode, name = "required", choice.name
        elif isinstance(choice, AllowedTools):
            mode, allowed = choice.mode, [tool.name for tool in choice.tools]
        else:
            mode = choice
        translation.add_tools([tool.function() for tool in self.tools], allowed)
        translation.choose_tools(mode, name, parallel=self.parallel_tool_calls)


def _add_item(translation: Translation, item: Item, field: str) -> None:
    if not _joins_last_message(translation, item):
        role = (
            item.role if isinstance(item, MessageItem) else "tool" if isinstance(item, CallOutputItem) else "assistant"
        )
        translation.add_message(role, field)
    message = translation.last_message
    match item:
        case MessageItem():
            _add_content(translation, item.content, f"{field}.content")
        case ReasoningItem():
            message.reasoning += "\n".join(part.text for part in item.content or item.summary)
        case CallItem():
            message.tool_calls.add(id=item.call_id, name=item.name, arguments=item.arguments)
        case CallOutputItem():
            message.tool_call_id, message.name = item.call_id, item.name
            _add_content(translation, item.output, f"{field}.output")


def _joins_last_message(translation: Translation, item: Item) -> bool:
    """A template takes a turn's thought, text and calls as one message, and many take only one system message."""
    last = translation.last_message
    if isinstance(item, MessageItem) and item.role != "assistant":
        is_opening = len(translation.request.prompt.chat.messages) == 1 and last.role in SYSTEM_ROLES
        return is_opening and item.role in SYSTEM_ROLES
    if last.role != "assistant" or isinstance(item, CallOutputItem):
        return False
    if isinstance(item, ReasoningItem):
        return bool(last.tool_calls) and not last.reasoning
    return isinstance(item, CallItem) or bool(last.tool_calls) or not (last.content or last.parts)


def _add_content(translation: Translation, content: InputContent, field: str) -> None:
    if isinstance(content, str):
        translation.add_text(content)
        return
    for at, part in enumerate(content):
        if isinstance(part, InputImage):
            translation.add_media_url(part.image_url, f"{field}[{at}].image_url")
        else:
            translation.add_text(part.text if isinstance(part, InputText) else part.refusal)
