"""Checks a conversation, and renders it with the model's chat template."""

import inspect
import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from transformers.utils.chat_template_utils import render_jinja_template

from preprocess_service.answers.conventions import choose_conventions
from preprocess_service.answers.planner import thinking_switch
from preprocess_service.json_fields import parse_json_object
from preprocess_service.media.items import MediaItem, MediaSource
from preprocess_service.prompts.history import add_history, takes_calls, without_cut_arguments
from preprocess_service.prompts.template_file import read_template
from preprocess_service.prompts.tools import read_tool
from tandem.checkpoint import Checkpoint
from tandem.errors import FieldError, first_line
from tandem.settings.preprocess import PreprocessSettings
from tandem.v1 import inputs_pb2 as pb
from tandem.vocabulary import Vocabulary

_USUAL_ROLES = ("system", "user", "assistant", "tool")
SYSTEM_ROLES = ("system", "developer")
# About what a template writes around a message or a part, so that a flood of empty ones counts too.
_MARKUP_CHARACTERS = 32
_PROBE = "0123456789"
_OWN_FIELDS = ("role", "content", "tool_calls")
_ONE_WORD = re.compile(r"[\w-]{1,64}")
_THINKING_SWITCHES = ("enable_thinking", "thinking")


class _Message(NamedTuple):
    for_template: dict[str, Any]
    media: list[MediaItem]

    @property
    def role(self) -> str:
        return str(self.for_template["role"])


@dataclass(frozen=True)
class Conversation:
    messages: list[_Message]
    tools: list[dict[str, Any]]
    variables: dict[str, Any]
    continue_final_message: bool

    @property
    def media(self) -> list[MediaItem]:
        return [item for message in self.messages for item in message.media]

    @property
    def turn_starts(self) -> list[int]:
        """A turn is a user's message and all that answers it, tool calls and their results included."""
        return [index for index, message in enumerate(self.messages) if message.role == "user"]

    def from_message(self, start: int) -> "Conversation":
        system = [message for message in self.messages[:start] if message.role in SYSTEM_ROLES]
        return replace(self, messages=system + self.messages[start:])


class ChatTemplate:
    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Any,
        vocabulary: Vocabulary,
        settings: PreprocessSettings,
        *,
        takes_parts: bool,
    ) -> None:
        self._model = checkpoint.name
        self._tokenizer = tokenizer
        self._max_length = settings.max_prompt_length
        self._has_media = takes_parts
        # A media processor's template is kept apart from the tokenizer's, and is the one that knows about images.
        own = checkpoint.read_json("chat_template.json").get("chat_template") or tokenizer.chat_template
        found = read_template(settings.chat_template) if settings.chat_template else (own or {})
        self._templates: dict[str, str] = {"default": found} if isinstance(found, str) else found
        self.conventions = choose_conventions(
            "".join(self._templates.values()), vocabulary, settings.tool_call_format, settings.reasoning_format
        )
        # What a template never mentions, it cannot render.
        self._words = {name: set(re.findall(r"\w+", text)) for name, text in self._templates.items()}
        # These would steer transformers rather than fill the template; chat_template would even be run as code.
        parameters = {*inspect.signature(tokenizer.apply_chat_template).parameters}
        parameters |= {*inspect.signature(render_jinja_template).parameters, "messages", "self"}
        self._reserved = parameters - {"documents"}

    def media_of(self, chat: pb.Chat, field: str) -> list[MediaSource]:
        """Checks the size of the whole first, so that nothing walks a conversation that is far too long."""
        length = _MARKUP_CHARACTERS * (len(chat.messages) + len(chat.tools))

        def count(characters: int) -> None:
            nonlocal length
            length += characters
            if length > self._max_length:
                raise FieldError(field, f"got {length} characters or more; at most {self._max_length} are allowed")

        count(len(chat.template_kwargs))
        count(sum(map(len, chat.tools)))
        media = []
        for index, message in enumerate(chat.messages):
            count(len(message.content) + _MARKUP_CHARACTERS * (len(message.parts) + len(message.tool_calls)))
            count(len(message.reasoning) + len(message.template_fields))
            count(sum(len(call.name) + len(call.arguments) for call in message.tool_calls))
            for number, part in enumerate(message.parts):
                count(len(part.text))
                if part.HasField("media"):
                    media.append(MediaSource(part.media, f"{field}.messages[{index}].parts[{number}].media"))
        return media

    def read(self, chat: pb.Chat, items: list[MediaItem], field: str) -> Conversation:
        """`items` are those of `media_of`, processed."""
        words = self._words.get(self._template_name(bool(chat.tools)))
        if words is None:
            raise FieldError(
                field, f"{self._model} has no chat template; send text, or start the server with --chat-template"
            )
        if not chat.messages:
            raise FieldError(f"{field}.messages", "is empty; a chat needs at least 1 message")
        if chat.tools and "tools" not in words:
            raise self._unsupported(f"{field}.tools", "tools")
        remaining = iter(items)
        messages = []
        for index, message in enumerate(chat.messages):
            own = [next(remaining) for part in message.parts if part.HasField("media")]
            messages.append(_Message(self._message(message, own, words, f"{field}.messages[{index}]"), own))
        tools = [read_tool(text, f"{field}.tools[{index}]") for index, text in enumerate(chat.tools)]
        if self.conventions.has_channels:
            # Its template fails on a tool that has none.
            tools = [tool | {"function": {"description": ""} | tool["function"]} for tool in tools]
        variables = parse_json_object(chat.template_kwargs, f"{field}.template_kwargs")
        for name in variables:
            if name in self._reserved or name not in words:
                problem = f"got {name[:80]!r}; keys must be further variables that the chat template reads"
                raise FieldError(f"{field}.template_kwargs", problem)
        variables = self._thinking_variables(chat, words, field) | variables
        return Conversation(messages, tools, variables, chat.continue_final_message)

    def render(self, conversation: Conversation, field: str, *, add_generation_prompt: bool = True) -> str:
        messages = [message.for_template for message in conversation.messages]
        try:
            return self._render(messages, conversation, field, add_generation_prompt)
        except FieldError:
            if (mended := [without_cut_arguments(message) for message in messages]) == messages:
                raise
            return self._render(mended, conversation, field, add_generation_prompt)

    def _render(
        self, messages: list[dict[str, Any]], conversation: Conversation, field: str, add_generation_prompt: bool
    ) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tools=conversation.tools or None,
                chat_template=self._templates[self._template_name(bool(conversation.tools))],
                add_generation_prompt=add_generation_prompt and not conversation.continue_final_message,
                continue_final_message=conversation.continue_final_message,
                tokenize=False,
                **conversation.variables,
            )
        except Exception as error:
            # A template can raise anything when a conversation is not of the shape that it expects.
            raise FieldError(field, f"the chat template refused it: {first_line(error)}") from error
        return text

    @cached_property
    def _reads_only_parts(self) -> bool:
        """A vision model's template may drop plain text. Its GGUF file has the template, but only the text model."""
        return not self._shows(user=_PROBE) and self._shows(user=[{"type": "text", "text": _PROBE}])

    @cached_property
    def _reads_any_role(self) -> bool:
        """Some templates write whatever role they are given, and others drop the message."""
        return self._shows(user=self._as_content("Hello"), narrator=self._as_content(_PROBE))

    @cached_property
    def _reads_developer(self) -> bool:
        """A template may have the word only in its prose, or write it for a system message."""
        return self._shows(developer=self._as_content(_PROBE), user=self._as_content("Hello"))

    def _as_content(self, text: str) -> Any:
        return [{"type": "text", "text": text}] if self._reads_only_parts else text

    def _takes_custom_role(self, role: str) -> bool:
        is_misspelt = role.lower() in _USUAL_ROLES
        return bool(_ONE_WORD.fullmatch(role)) and not is_misspelt and self._reads_any_role

    def _shows(self, **contents: Any) -> bool:
        """Whether the probe comes through, in a conversation that has these contents by role."""
        messages = [_Message({"role": role, "content": content}, []) for role, content in contents.items()]
        try:
            return _PROBE in self.render(Conversation(messages, [], {}, False), "chat")
        except FieldError:
            return False

    def _thinking_variables(self, chat: pb.Chat, words: set[str], field: str) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        if effort := chat.reasoning_effort:
            if not _ONE_WORD.fullmatch(effort):
                raise FieldError(f"{field}.reasoning_effort", f"got {effort[:80]!r}; must be a word, such as low")
            if chat.enable_thinking and effort == "none":
                raise FieldError(f"{field}.reasoning_effort", "got 'none', which contradicts enable_thinking")
            # gpt-oss knows nothing lower.
            is_too_low = self.conventions.has_channels and effort in ("none", "minimal")
            variables["reasoning_effort"] = "low" if is_too_low else effort
        if (switch := thinking_switch(chat)) is not None:
            variables[next((name for name in _THINKING_SWITCHES if name in words), "enable_thinking")] = switch
        return variables

    def _template_name(self, has_tools: bool) -> str:
        return "tool_use" if has_tools and "tool_use" in self._templates else "default"

    def _unsupported(self, field: str, what: str) -> FieldError:
        return FieldError(field, f"the chat template of {self._model} has no place for {what}; see --chat-template")

    def _message(self, message: pb.ChatMessage, items: list[MediaItem], words: set[str], field: str) -> dict[str, Any]:
        role = message.role
        if role == "developer" and not (role in words and self._reads_developer):
            role = "system"
        if role not in _USUAL_ROLES and role not in words and not self._takes_custom_role(role):
            allowed = f"{', '.join(_USUAL_ROLES)}, developer, or a word that the chat template takes for a role"
            raise FieldError(f"{field}.role", f"got {role[:80]!r}; must be {allowed}")
        if message.content and message.parts:
            raise FieldError(f"{field}.content", "is set together with parts; a message takes one of them")
        if message.tool_calls and not takes_calls(words, self.conventions):
            raise self._unsupported(f"{field}.tool_calls", "tool calls")
        result = (
            parse_json_object(message.template_fields, f"{field}.template_fields") if message.template_fields else {}
        )
        if taken := [name for name in _OWN_FIELDS if name in result]:
            raise FieldError(f"{field}.template_fields", f"has the key {taken[0]!r}, which is a field of the message")
        result |= {"role": role, "content": self._content(message, items, words, field)}
        add_history(result, message, words, self.conventions, field)
        return result | ({"name": message.name} if message.name else {})

    def _content(self, message: pb.ChatMessage, items: list[MediaItem], words: set[str], field: str) -> Any:
        remaining = iter(items)
        parts = []
        for index, part in enumerate(message.parts):
            if part.WhichOneof("kind") is None:
                raise FieldError(f"{field}.parts[{index}]", "is empty; must be text or media")
            if part.HasField("text"):
                parts.append({"type": "text", "text": part.text})
            elif next(remaining).modality == pb.MODALITY_IMAGE:
                parts.append({"type": "image"})
            else:
                # Templates from before video was added would drop the part.
                parts.append({"type": "video"} if "video" in words else {"type": "text", "text": "<video>"})
        if (self._has_media and parts) or self._reads_only_parts:
            return parts or [{"type": "text", "text": message.content}]
        return message.content or "\n".join(part["text"] for part in parts)
