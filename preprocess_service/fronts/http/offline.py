"""Answers the bodies of HTTP requests on the caller's side, by way of a server's gRPC front. `tandem batch` uses it."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from grpc import StatusCode

from preprocess_service.fronts.http.bodies import Body, Json, parse_body
from preprocess_service.fronts.http.dialects.chat.answer import ChatAnswer
from preprocess_service.fronts.http.dialects.chat.body import ChatBody
from preprocess_service.fronts.http.dialects.completions import CompletionAnswer, CompletionBody
from preprocess_service.fronts.http.dialects.embeddings import NAMES as POOLING_NAMES
from preprocess_service.fronts.http.dialects.embeddings import EmbeddingBody, RerankBody
from preprocess_service.fronts.http.dialects.messages.answer import MessageAnswer
from preprocess_service.fronts.http.dialects.messages.body import MessagesBody
from preprocess_service.fronts.http.dialects.responses.answer import ResponseAnswer
from preprocess_service.fronts.http.dialects.responses.body import ResponseBody
from preprocess_service.fronts.http.errors import Failure, in_terms_of
from preprocess_service.fronts.http.options import GenerationBody
from preprocess_service.fronts.http.running import Answer, Piece, PromptFacts
from tandem.errors import FieldError, RequestError
from tandem.settings.preprocess import PreprocessSettings
from tandem.transport import MAX_MESSAGE_BYTES
from tandem.v1 import generation_pb2 as pb
from tandem.values import shown
from tandem.vocabulary import Vocabulary

# Calls the RPC of that name, and raises its failure as a RequestError.
Send = Callable[[str, Any], Awaitable[Any]]

# What a dialect reads of a front. These bound the memory of one body.
_LIMITS: Any = SimpleNamespace(
    settings=PreprocessSettings, max_body_bytes=MAX_MESSAGE_BYTES, max_answer_bytes=MAX_MESSAGE_BYTES
)


@dataclass(frozen=True)
class _Model:
    info: pb.GetModelInfoResponse
    vocabulary: Vocabulary

    def model_info(self) -> pb.GetModelInfoResponse:
        return self.info


class OfflineFront:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._models: dict[str, _Model] = {}
        # By fingerprint, since the adapters of a model share one.
        self._vocabularies: dict[str, Vocabulary] = {}
        self._asking = asyncio.Lock()
        self._routes: dict[str, tuple[type[Body], Callable[[Any, _Model], Awaitable[Json]]]] = {
            "/v1/chat/completions": (ChatBody, partial(self._generate, ChatAnswer)),
            "/v1/completions": (CompletionBody, partial(self._generate, partial(CompletionAnswer, front=_LIMITS))),
            "/v1/responses": (ResponseBody, partial(self._generate, ResponseAnswer)),
            "/v1/messages": (MessagesBody, partial(self._generate, MessageAnswer)),
            "/v1/embeddings": (EmbeddingBody, self._embed),
            "/v1/rerank": (RerankBody, self._rerank),
        }

    async def answer(self, url: str, given: Json) -> Json:
        """What a POST to the HTTP front would give. Raises RequestError, for `describe_failure`."""
        if url not in self._routes:
            problem = f"got {shown(url)}; must be one of {', '.join(self._routes)}"
            raise FieldError("url", problem, StatusCode.NOT_FOUND)
        kind, handle = self._routes[url]
        body: Any = parse_body(kind, json.dumps(given).encode())
        return await handle(body, await self._find(body.model))

    async def _embed(self, body: EmbeddingBody, model: _Model) -> Json:
        request = body.translate(_LIMITS.settings)
        with in_terms_of(POOLING_NAMES):
            response = await self._send("Embed", request)
        vectors = np.array([each.values for each in response.embeddings], np.float32)
        return body.answer(vectors, response, model.info.model)

    async def _rerank(self, body: RerankBody, model: _Model) -> Json:
        request = body.translate()
        with in_terms_of(POOLING_NAMES):
            return body.answer(await self._send("Rerank", request), model.info.model)

    async def _generate(self, translate: Callable[..., Answer], body: GenerationBody, model: _Model) -> Json:
        if body.stream:
            raise FieldError("stream", "must be false: a batch holds whole answers")
        answer = translate(body, model)
        needs_ids = isinstance(body, CompletionBody) and (body.echo or body.logprobs is not None)
        tasks = [asyncio.create_task(self._piece(answer, at, needs_ids)) for at in range(len(answer.requests))]
        try:
            with in_terms_of(answer.names):
                return answer.whole(await asyncio.gather(*tasks))
        finally:
            for task in tasks:
                task.cancel()

    async def _piece(self, answer: Answer, position: int, needs_ids: bool) -> Piece:
        request = answer.request(position)
        response = await self._send("Generate", request)
        prompt = PromptFacts(position, length=response.usage.prompt_tokens, logprobs=list(response.prompt_logprobs))
        if needs_ids:
            reply = await self._send("Preprocess", pb.PreprocessRequest(prompt=request.prompt, model=request.model))
            prompt.note(reply.inputs)
        return Piece(prompt, response, size=0)

    async def _find(self, name: str) -> _Model:
        if name not in self._models:
            info = await self._send("GetModelInfo", pb.GetModelInfoRequest(model=name))
            async with self._asking:
                if info.fingerprint not in self._vocabularies:
                    reply = await self._send("GetVocabulary", pb.GetVocabularyRequest(model=name))
                    self._vocabularies[info.fingerprint] = Vocabulary(
                        list(reply.pieces),
                        frozenset(reply.special_token_ids),
                        reply.strips_leading_space,
                        reply.fingerprint,
                    )
            self._models[name] = _Model(info, self._vocabularies[info.fingerprint])
        return self._models[name]


def describe_failure(url: str, error: RequestError) -> tuple[int, Json]:
    """The status and the body of the HTTP front's refusal."""
    failure = Failure.of(error)
    return failure.status, failure.for_anthropic() if url == "/v1/messages" else failure.for_openai()
