"""Translates the bodies of /v1/completions and /v1/chat/completions into requests."""

import base64
import json
from dataclasses import dataclass

from preprocess_service.fronts.http.fields import Fields
from preprocess_service.fronts.http.options import assign, read_options
from tandem.errors import FieldError
from tandem.v1 import generation_pb2 as pb
from tandem.v1.inputs_pb2 import MODALITY_IMAGE, ChatMessage, ContentPart

_DEFAULT_COMPLETION_TOKENS = 16


@dataclass
class Job:
    requests: list[pb.GenerateRequest]
    stream: bool
    include_usage: bool
    is_chat: bool
    echo: bool = False


def parse_body(data: bytes) -> Fields:
    try:
        value = json.loads(data)
        # JSON can spell what no message can hold: NaN, or half of a character.
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise FieldError("body", f"is not valid JSON: {error}") from None
    return Fields(value)


def read_completion(body: Fields, max_prompts: int, max_bytes: int) -> Job:
    shared = pb.GenerateRequest()
    body.one_of("best_of", 1, body.left.get("n", 1))
    read_options(body, shared)
    if not (shared.config.HasField("max_new_tokens") or shared.config.HasField("max_length")):
        shared.config.max_new_tokens = _DEFAULT_COMPLETION_TOKENS
    assign(shared.output, "logprobs", body.take("logprobs", int), "logprobs")
    given = body.left.pop("prompt", None)
    prompts = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
    if len(prompts) > max_prompts:
        raise FieldError("prompt", f"got {len(prompts)} prompts; at most {max_prompts} are allowed")
    if len(prompts) * (size := shared.ByteSize()) > max_bytes:
        problem = f"got {len(prompts)} prompts, each with {size} bytes of options; the limit is {max_bytes} in all"
        raise FieldError("prompt", problem)
    echo = bool(body.take("echo", bool))
    requests = []
    for prompt in prompts:
        if not isinstance(prompt, str | list):
            raise FieldError("prompt", f"got {prompt!r:.80}; must be a string, token ids, or an array of either")
        if echo and (isinstance(prompt, list) or shared.output.HasField("logprobs")):
            raise FieldError("echo", "is supported only for text prompts without logprobs")
        requests.append(request := pb.GenerateRequest())
        request.CopyFrom(shared)
        kind, value = ("text", prompt) if isinstance(prompt, str) else ("tokens", {"ids": prompt})
        assign(request.prompt, kind, value, "prompt")
    return _job(body, requests, is_chat=False, echo=echo)


def read_chat(body: Fields) -> Job:
    request = pb.GenerateRequest()
    read_options(body, request)
    chat = request.prompt.chat
    chat.SetInParent()
    for message in body.each("messages"):
        _read_message(message, chat.messages.add())
    chat.continue_final_message = bool(body.take("continue_final_message", bool))
    if variables := body.take("chat_template_kwargs", dict):
        chat.template_kwargs = json.dumps(variables)
    top = body.take("top_logprobs", int)
    if body.take("logprobs", bool):
        assign(request.output, "logprobs", top or 0, "top_logprobs")
    elif top:
        raise FieldError("top_logprobs", "needs logprobs to be true")
    _read_tools(body, request)
    for name, neutral in (("store", False), ("modalities", ["text"]), ("service_tier", "auto")):
        body.one_of(name, neutral)
    return _job(body, [request], is_chat=True)


def _job(body: Fields, requests: list[pb.GenerateRequest], *, is_chat: bool, echo: bool = False) -> Job:
    stream, options = bool(body.take("stream", bool)), body.inside("stream_options")
    if options.left and not stream:
        raise FieldError("stream_options", "needs stream to be true")
    include_usage = bool(options.take("include_usage", bool))
    options.finish()
    body.finish()
    return Job(requests, stream, include_usage, is_chat, echo)


def _read_tools(body: Fields, request: pb.GenerateRequest) -> None:
    tools, choice = request.prompt.chat.tools, request.tool_choice
    for tool in body.each("tools"):
        tools.append(json.dumps({"type": tool.one_of("type", "function"), "function": tool.need("function", dict)}))
        tool.finish()
    if isinstance(body.left.get("tool_choice"), dict):
        named = body.inside("tool_choice")
        named.one_of("type", "function")
        choice.name = named.inside("function").need("name", str)
        choice.mode = pb.TOOL_MODE_REQUIRED
        named.finish()
    elif (mode := body.one_of("tool_choice", "auto", "none", "required")) != "auto":
        choice.mode = pb.TOOL_MODE_NONE if mode == "none" else pb.TOOL_MODE_REQUIRED
    if body.take("parallel_tool_calls", bool) is False and tools:
        choice.single_call = True


def _read_message(given: Fields, message: ChatMessage) -> None:
    role = given.need("role", str)
    message.role = "system" if role == "developer" else role
    message.name, message.tool_call_id = given.take("name", str) or "", given.take("tool_call_id", str) or ""
    if isinstance(given.left.get("content"), list):
        for part in given.each("content"):
            _read_part(part, message.parts.add())
    else:
        message.content = (given.take("content", str) or "") if role == "assistant" else given.need("content", str)
    for call in given.each("tool_calls"):
        call.one_of("type", "function")
        function = call.inside("function")
        name, arguments = function.need("name", str), function.need("arguments", str)
        message.tool_calls.add(id=call.take("id", str), name=name, arguments=arguments)
    # Clients send an answer back as it came, with what they derived from it.
    given.one_of("annotations", [])
    given.left.pop("parsed", None)
    given.finish()


def _read_part(given: Fields, part: ContentPart) -> None:
    if given.one_of("type", "text", "image_url") == "text":
        part.text = given.need("text", str)
    else:
        image = given.inside("image_url")
        header, _, data = image.need("url", str).partition(",")
        if not (header.startswith("data:") and header.endswith(";base64")):
            raise FieldError(image.path("url"), "must be a base64 data: URL; this server fetches nothing")
        try:
            part.media.data = base64.b64decode("".join(data.split()), validate=True)
        except ValueError as error:
            raise FieldError(image.path("url"), f"is not valid base64: {error}") from None
        part.media.modality = MODALITY_IMAGE
        image.one_of("detail", "auto")
        image.finish()
    given.finish()
