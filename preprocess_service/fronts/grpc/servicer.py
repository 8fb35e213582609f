"""GenerationService: the gRPC front of the pipeline."""

import asyncio
from contextlib import aclosing

from preprocess_service.catalog import Catalog
from tandem.errors import FieldError, RequestError
from tandem.security.keys import Caller
from tandem.serving.server import Context, failures_as_statuses
from tandem.v1 import generation_pb2 as pb
from tandem.v1.config_pb2 import GenerationConfig
from tandem.v1.embeddings_pb2 import EmbedRequest, EmbedResponse, RerankRequest, RerankResponse
from tandem.v1.generation_pb2_grpc import GenerationServiceServicer
from tandem.v1.outputs_pb2 import GenerateResponse


class GenerationServicer(GenerationServiceServicer):
    """gRPC cancels a handler's task when its caller cancels, disconnects or passes its deadline."""

    def __init__(self, catalog: Catalog, max_batch_size: int) -> None:
        self._catalog, self._server = catalog, catalog.server
        self._max_batch_size = max_batch_size

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> GenerateResponse:
        async with failures_as_statuses(context):
            return await self._catalog.find(request.model).generate(request, self._server.caller(context))

    async def GenerateStream(self, request: pb.GenerateRequest, context: Context) -> None:
        async with failures_as_statuses(context):
            stream = self._catalog.find(request.model).stream(request, self._server.caller(context))
            async with aclosing(stream) as responses:
                async for response in responses:
                    await context.write(response)

    async def GenerateBatch(self, request: pb.GenerateBatchRequest, context: Context) -> None:
        async with failures_as_statuses(context):
            count = len(request.requests)
            if not 0 < count <= self._max_batch_size:
                raise FieldError("requests", f"got {count} requests; must be 1 to {self._max_batch_size}")
            places = self._catalog.places_for_batch(count, request.config.ByteSize())
            try:
                place = self._server.admission.place(request.ByteSize(), places)
            except RequestError as error:
                self._server.observer.results[error.code] += count
                raise
            with place:
                await self._run_batch(request, places, context)

    async def Preprocess(self, request: pb.PreprocessRequest, context: Context) -> pb.PreprocessResponse:
        async with failures_as_statuses(context):
            inputs = await self._catalog.find(request.model).preprocess(request.prompt, self._server.caller(context))
            return pb.PreprocessResponse(inputs=inputs)

    async def Detokenize(self, request: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeResponse:
        async with failures_as_statuses(context):
            return pb.DetokenizeResponse(text=await self._catalog.find(request.model).detokenize(request))

    async def GetVocabulary(self, request: pb.GetVocabularyRequest, context: Context) -> pb.GetVocabularyResponse:
        async with failures_as_statuses(context):
            vocabulary = self._catalog.find(request.model).vocabulary
            with self._server.admission.place(0):
                return pb.GetVocabularyResponse(
                    pieces=vocabulary.pieces,
                    special_token_ids=sorted(vocabulary.special_ids),
                    strips_leading_space=vocabulary.strips_leading_space,
                    fingerprint=vocabulary.fingerprint,
                )

    async def Embed(self, request: EmbedRequest, context: Context) -> EmbedResponse:
        async with failures_as_statuses(context):
            pooling = self._catalog.find(request.model).pooling
            return await pooling.embed_as_message(request, self._server.caller(context))

    async def Rerank(self, request: RerankRequest, context: Context) -> RerankResponse:
        async with failures_as_statuses(context):
            return await self._catalog.find(request.model).pooling.rerank(request, self._server.caller(context))

    async def GetModelInfo(self, request: pb.GetModelInfoRequest, context: Context) -> pb.GetModelInfoResponse:
        async with failures_as_statuses(context):
            info = self._catalog.info(request.model)
            info.models.extend(self._catalog.names())
            return info

    async def _run_batch(self, batch: pb.GenerateBatchRequest, places: int, context: Context) -> None:
        caller = self._server.caller(context)
        members = enumerate(batch.requests)
        writing = asyncio.Lock()

        # A place takes its next member only when its last is written, so a stalled reader holds few answers.
        async def work() -> None:
            for index, member in members:
                reply = await self._batch_member(index, member, batch, caller)
                async with writing:
                    await context.write(reply)

        workers = [asyncio.create_task(work()) for _ in range(places)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()

    async def _batch_member(
        self, index: int, member: pb.GenerateRequest, batch: pb.GenerateBatchRequest, caller: Caller
    ) -> pb.GenerateBatchResponse:
        try:
            # A copy, or the batch's message would keep the shared config once for every member.
            request = pb.GenerateRequest()
            request.CopyFrom(member)
            request.model = request.model or batch.model
            _fill_unset(request.config, batch.config)
            response = await self._catalog.find(request.model).generate(request, caller, admitted=True)
            return pb.GenerateBatchResponse(index=index, response=response)
        except Exception as error:
            return pb.GenerateBatchResponse(index=index, failure=RequestError.from_exception(error).to_failure())


def _fill_unset(config: GenerationConfig, shared: GenerationConfig) -> None:
    # MergeFrom would join the lists of both, where a request's own must replace the batch's.
    own = {field.name for field, _ in config.ListFields()}
    inherited = {field.name: value for field, value in shared.ListFields() if field.name not in own}
    config.MergeFrom(GenerationConfig(**inherited))
