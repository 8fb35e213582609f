"""Tokens without generation: vLLM's /tokenize and /detokenize, and the counts that OpenAI and Anthropic offer."""

import json
from typing import Annotated, Any

from aiohttp import web

from preprocess_service.fronts.http.bodies import Body, JsonObject, Many, described_as, read_ids
from preprocess_service.fronts.http.dialects.chat.body import ChatMessage, ChatTool
from preprocess_service.fronts.http.dialects.logprobs import spell
from preprocess_service.fronts.http.dialects.messages.body import MessagesBody
from preprocess_service.fronts.http.dialects.responses.body import ResponseBody
from preprocess_service.fronts.http.errors import in_terms_of
from preprocess_service.fronts.http.front import Front, check_answer_size, json_answer
from preprocess_service.fronts.http.translation import Translation
from tandem.errors import FieldError
from tandem.v1.generation_pb2 import DetokenizeRequest

# In an answer, with its separator.
_BYTES_PER_ID = 8


class TokenizeBody(Body):
    model: str = ""
    prompt: str | None = None
    messages: Many[ChatMessage] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False
    tools: Many[ChatTool] = []
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: str = ""
    chat_template_kwargs: JsonObject = {}
    mm_processor_kwargs: JsonObject = {}

    def translate(self) -> Translation:
        translation = Translation()
        prompt = translation.request.prompt
        if self.messages is not None:
            if self.prompt is not None:
                raise FieldError("prompt", "cannot be combined with messages")
            self._read_chat(translation, self.messages)
        elif self.prompt is not None:
            for name in ("tools", "continue_final_message", "reasoning_effort", "chat_template_kwargs"):
                if getattr(self, name):
                    raise FieldError(name, "needs messages in place of prompt")
            prompt.text, translation.names["prompt.text"] = self.prompt, "prompt"
        else:
            raise FieldError("prompt", "is missing; send it or messages")
        if self.add_special_tokens is not None:
            prompt.tokenization.add_special_tokens = self.add_special_tokens
        if self.mm_processor_kwargs:
            prompt.mm_processor_kwargs = json.dumps(self.mm_processor_kwargs)
        return translation

    def _read_chat(self, translation: Translation, messages: list[ChatMessage]) -> None:
        translation.begin_chat("messages")
        for at, message in enumerate(messages):
            message.add_to(translation, f"messages[{at}]")
        translation.add_tools([tool.function for tool in self.tools])
        chat = translation.request.prompt.chat
        chat.continue_final_message, chat.reasoning_effort = self.continue_final_message, self.reasoning_effort
        if self.chat_template_kwargs:
            chat.template_kwargs = json.dumps(self.chat_template_kwargs)


class DetokenizeBody(Body):
    model: str = ""
    tokens: Annotated[Any, described_as(list[int])]

    def translate(self, most_ids: int) -> DetokenizeRequest:
        return DetokenizeRequest(token_ids=read_ids(self.tokens, most_ids, "tokens"), keep_special_tokens=True)


async def tokenize(front: Front, request: web.Request) -> web.Response:
    caller = front.identify(request)
    (body, translation, info), pipeline = await front.read_json(
        request, caller, TokenizeBody, lambda body, model: (body, body.translate(), model.model_info())
    )
    with in_terms_of(translation.names):
        ids = await pipeline.tokenize(translation.request, caller, add_generation_prompt=body.add_generation_prompt)
    pieces = pipeline.vocabulary.pieces
    return await json_answer(
        lambda: {
            "count": len(ids),
            "max_model_len": info.context_length,
            "tokens": ids,
            "token_strs": [spell(pieces[token]) for token in ids] if body.return_token_strs else None,
        },
        len(ids) * _BYTES_PER_ID,
        front.max_answer_bytes,
        caller,
    )


async def detokenize(front: Front, request: web.Request) -> web.Response:
    caller = front.identify(request)
    message, pipeline = await front.read_json(
        request, caller, DetokenizeBody, lambda body, _: body.translate(front.settings.max_prompt_length)
    )
    with in_terms_of({"token_ids": "tokens"}):
        text = await pipeline.detokenize(message, caller)
    # One string is encoded in one go, however far past the limit it is.
    check_answer_size(len(text), front.max_answer_bytes)
    return await json_answer(lambda: {"prompt": text}, len(text), front.max_answer_bytes, caller)


async def count_for_message(front: Front, request: web.Request) -> web.Response:
    return web.json_response({"input_tokens": await _count(front, request, MessagesBody)})


async def count_for_response(front: Front, request: web.Request) -> web.Response:
    count = await _count(front, request, ResponseBody)
    return web.json_response({"object": "response.input_tokens", "input_tokens": count})


async def _count(front: Front, request: web.Request, kind: type[MessagesBody | ResponseBody]) -> int:
    caller = front.identify(request)
    translation, pipeline = await front.read_json(
        request, caller, kind, lambda body, model: body.translate(model.model_info())
    )
    with in_terms_of(translation.names):
        return len(await pipeline.tokenize(translation.request, caller))
