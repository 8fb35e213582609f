"""The endpoints: one table, from which both the router and the OpenAPI description are made."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial

from aiohttp import web

from preprocess_service.catalog import Catalog
from preprocess_service.fronts.http.bodies import B, Json
from preprocess_service.fronts.http.cors import allow_origins
from preprocess_service.fronts.http.dialects import embeddings, tokens
from preprocess_service.fronts.http.dialects.chat.answer import ChatAnswer
from preprocess_service.fronts.http.dialects.chat.body import ChatBody
from preprocess_service.fronts.http.dialects.completions import CompletionAnswer, CompletionBody
from preprocess_service.fronts.http.dialects.messages.answer import MessageAnswer
from preprocess_service.fronts.http.dialects.messages.body import MessagesBody
from preprocess_service.fronts.http.dialects.responses.answer import ResponseAnswer
from preprocess_service.fronts.http.dialects.responses.body import ResponseBody
from preprocess_service.fronts.http.dialects.transcription import TranscriptionBody, transcribe, translate_speech
from preprocess_service.fronts.http.errors import failures_as_bodies, speaks_anthropic
from preprocess_service.fronts.http.front import Front, NamedModel
from preprocess_service.fronts.http.openapi import Endpoint, describe
from preprocess_service.fronts.http.running import Answer, run
from tandem.errors import RequestError
from tandem.settings.preprocess import PreprocessSettings


class Routes:
    def __init__(self, catalog: Catalog, settings: PreprocessSettings) -> None:
        self._front = front = Front(catalog, settings)
        self._started = int(time.time())
        self._description: Json | None = None
        self._endpoints = [
            Endpoint("GET", "/v1/models", "List the models", self._models),
            Endpoint("GET", "/v1/models/{name:.+}", "Describe a model", self._models),
            self._generating("/v1/completions", "A completion", CompletionBody, partial(CompletionAnswer, front=front)),
            self._generating("/v1/chat/completions", "A chat completion", ChatBody, ChatAnswer),
            self._generating("/v1/responses", "A response, which is not stored", ResponseBody, ResponseAnswer),
            self._generating("/v1/messages", "A message, in Anthropic's form", MessagesBody, MessageAnswer),
            self._post("/v1/responses/input_tokens", "Count a prompt", ResponseBody, tokens.count_for_response),
            self._post("/v1/messages/count_tokens", "Count a prompt", MessagesBody, tokens.count_for_message),
            self._audio("/v1/audio/transcriptions", "A transcription", transcribe),
            self._audio("/v1/audio/translations", "A translation into English", translate_speech),
            self._post("/v1/embeddings", "Embeddings", embeddings.EmbeddingBody, embeddings.embed),
            self._post("/v1/rerank", "Rank documents, in Cohere's form", embeddings.RerankBody, embeddings.rerank),
            self._post("/v2/rerank", "The same, for Cohere's later clients", embeddings.RerankBody, embeddings.rerank),
            self._post("/tokenize", "Turn text or a chat into ids", tokens.TokenizeBody, tokens.tokenize),
            self._post("/detokenize", "Turn ids into text", tokens.DetokenizeBody, tokens.detokenize),
            Endpoint("GET", "/health", "Whether requests can be served", self._health, needs_key=False),
            Endpoint("GET", "/openapi.json", "This description", self._openapi),
        ]

    def application(self) -> web.Application:
        application = web.Application(middlewares=[failures_as_bodies], client_max_size=self._front.max_body_bytes)
        application.add_routes(web.route(each.method, each.path, each.handler) for each in self._endpoints)
        allow_origins(application, self._front.settings.cors_origin or [])
        return application

    def _post(
        self,
        path: str,
        summary: str,
        body: type[B],
        handle: Callable[[Front, web.Request], Awaitable[web.StreamResponse]],
        *,
        is_form: bool = False,
    ) -> Endpoint:
        return Endpoint("POST", path, summary, partial(handle, self._front), body, is_form=is_form)

    def _audio(
        self, path: str, summary: str, handle: Callable[[Front, web.Request], Awaitable[web.StreamResponse]]
    ) -> Endpoint:
        return self._post(path, summary, TranscriptionBody, handle, is_form=True)._replace(streams=True)

    def _generating(
        self, path: str, summary: str, body: type[B], translate: Callable[[B, NamedModel], Answer]
    ) -> Endpoint:
        async def handle(request: web.Request) -> web.StreamResponse:
            caller = self._front.identify(request)
            answer, pipeline = await self._front.read_json(request, caller, body, translate)
            return await run(request, answer, pipeline, caller, self._front.max_answer_bytes)

        return Endpoint("POST", path, summary, handle, body, streams=True)

    async def _models(self, request: web.Request) -> web.Response:
        self._front.identify(request)
        if name := request.match_info.get("name"):
            return web.json_response(self._model(request, name))
        names = self._front.catalog.names()
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]} if speaks_anthropic(request) else {}
        return web.json_response({"object": "list", "data": [self._model(request, name) for name in names]} | page)

    def _model(self, request: web.Request, name: str) -> Json:
        info = self._front.catalog.info(name)
        if speaks_anthropic(request):
            created = datetime.fromtimestamp(self._started, UTC).isoformat()
            facts = {"display_name": info.model, "created_at": created, "max_input_tokens": info.context_length}
            return {"id": info.model, "type": "model", "lifecycle": "active"} | facts
        facts = {"created": self._started, "owned_by": "tandem", "max_model_len": info.context_length}
        return {"id": info.model, "object": "model"} | facts

    async def _health(self, request: web.Request) -> web.Response:
        try:
            self._front.catalog.names()
        except RequestError:
            # The cause would tell a caller with no key where the engines are.
            return web.json_response({"status": "no engine"}, status=503)
        if self._front.server.admission.is_draining:
            return web.json_response({"status": "stopping"}, status=503)
        return web.json_response({"status": "ok"})

    async def _openapi(self, request: web.Request) -> web.Response:
        self._front.identify(request)
        self._description = self._description or await asyncio.to_thread(describe, self._endpoints)
        return web.json_response(self._description)
