"""The body of a chat completion, and its translation into a request."""

import json
from typing import Annotated, Any, Literal

from pydantic import ConfigDict

from preprocess_service.fronts.http.bodies import Body, Count, Ignored, JsonObject, Many, OneOf, Refused, Replayed
from preprocess_service.fronts.http.dialects.choices import ChoicesBody
from preprocess_service.fronts.http.options import ConversationBody
from preprocess_service.fronts.http.translation import ToolMode, Translation
from tandem.errors import FieldError
from tandem.v1.generation_pb2 import GetModelInfoResponse
from tandem.v1.inputs_pb2 import MODALITY_VIDEO

ImageDetail = Annotated[Any, Refused("the model and mm_processor_kwargs set an image's size", but=("auto", "high"))]
Verbosity = Annotated[Any, Refused("ask for a length in the prompt", but=("medium",))]


class CacheablePart(Body):
    cache_control: Ignored = None
    prompt_cache_breakpoint: Ignored = None


class TextPart(CacheablePart):
    type: Literal["text"] = "text"
    text: str


class RefusalPart(Body):
    type: Literal["refusal"]
    refusal: str


class MediaUrl(Body):
    url: str
    detail: ImageDetail = None


class ImagePart(CacheablePart):
    type: Literal["image_url"]
    image_url: MediaUrl


class VideoPart(CacheablePart):
    type: Literal["video_url"]
    video_url: MediaUrl


ChatPart = Annotated[TextPart | RefusalPart | ImagePart | VideoPart, OneOf()]


class CalledFunction(Replayed):
    name: str
    arguments: str | JsonObject


class ChatToolCall(Replayed):
    type: Literal["function"] = "function"
    id: str = ""
    function: CalledFunction


class ChatMessage(Body):
    """Any other field is passed to the chat template."""

    model_config = ConfigDict(extra="allow")

    role: str
    content: Annotated[str | Many[ChatPart], OneOf()] | None = None
    name: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: Many[ChatToolCall] = []
    tool_call_id: str = ""

    def add_to(self, translation: Translation, field: str) -> None:
        if self.content is None and self.role != "assistant":
            raise FieldError(f"{field}.content", "is missing; must be a string or an array of parts")
        message = translation.add_message(self.role)
        message.name, message.tool_call_id = self.name, self.tool_call_id
        message.reasoning = self.reasoning or self.reasoning_content
        if self.model_extra:
            message.template_fields = json.dumps(self.model_extra)
        for call in self.tool_calls:
            given = call.function.arguments
            arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
            message.tool_calls.add(id=call.id, name=call.function.name, arguments=arguments)
        if isinstance(self.content, str):
            message.content = self.content
            return
        for at, part in enumerate(self.content or ()):
            if isinstance(part, ImagePart):
                translation.add_media_url(part.image_url.url, f"{field}.content[{at}].image_url.url")
            elif isinstance(part, VideoPart):
                translation.add_media_url(part.video_url.url, f"{field}.content[{at}].video_url.url", MODALITY_VIDEO)
            else:
                translation.add_text(part.text if isinstance(part, TextPart) else part.refusal)


class ChatTool(CacheablePart):
    type: Literal["function"] = "function"
    function: JsonObject


class FunctionName(Replayed):
    name: str


class NamedFunction(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedFunctions(Body):
    mode: ToolMode = "auto"
    tools: Many[NamedFunction]


class AllowedChatTools(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedFunctions


class ChatBody(ChoicesBody, ConversationBody):
    messages: Many[ChatMessage]
    tools: Many[ChatTool] = []
    tool_choice: Annotated[ToolMode | NamedFunction | AllowedChatTools, OneOf()] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str = ""
    logprobs: bool = False
    top_logprobs: Count = 0
    add_generation_prompt: bool | None = None
    prediction: Ignored = None
    verbosity: Verbosity = None
    modalities: Annotated[Any, Refused("answers are text", but=(["text"],))] = None
    functions: Annotated[Any, Refused("send them as tools", but=([],))] = None

    def translate(self, info: GetModelInfoResponse) -> Translation:
        translation = self.begin_chat(info.defaults, "messages")
        self.read_answer_form(translation, has_encoder=info.is_encoder_decoder)
        request = translation.request
        for at, message in enumerate(self.messages):
            message.add_to(translation, f"messages[{at}]")
        request.prompt.chat.reasoning_effort = self.reasoning_effort
        if self.add_generation_prompt == self.continue_final_message:
            raise FieldError("add_generation_prompt", "must be the opposite of continue_final_message")
        if self.logprobs:
            request.output.logprobs = self.top_logprobs
            translation.names["output.logprobs"] = "top_logprobs"
        elif self.top_logprobs:
            raise FieldError("top_logprobs", "needs logprobs to be true")
        self._read_tools(translation)
        return translation

    def _read_tools(self, translation: Translation) -> None:
        choice, name, allowed = self.tool_choice, None, None
        mode: ToolMode
        if isinstance(choice, NamedFunction):
            mode, name = "required", choice.function.name
        elif isinstance(choice, AllowedChatTools):
            mode, allowed = choice.allowed_tools.mode, [tool.function.name for tool in choice.allowed_tools.tools]
        else:
            mode = choice
        translation.add_tools([tool.function for tool in self.tools], allowed)
        translation.choose_tools(mode, name, parallel=self.parallel_tool_calls)
