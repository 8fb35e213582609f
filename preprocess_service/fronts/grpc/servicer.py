"""GenerationService: the gRPC front of the pipeline."""

from contextlib import aclosing
from typing import Any

from preprocess_service.catalog import Catalog
from preprocess_service.fronts.grpc.batches import Batch, UnparsedBatch
from tandem.serving.server import Context, failures_as_statuses
from tandem.v1 import generation_pb2 as pb
from tandem.v1.embeddings_pb2 import EmbedRequest, EmbedResponse, RerankRequest, RerankResponse
from tandem.v1.generation_pb2_grpc import GenerationServiceServicer, add_GenerationServiceServicer_to_server
from tandem.v1.outputs_pb2 import GenerateResponse


class GenerationServicer(GenerationServiceServicer):
    """gRPC cancels a handler's task when its caller cancels, disconnects or passes its deadline."""

    def __init__(self, catalog: Catalog, max_batch_size: int) -> None:
        self._catalog, self._server = catalog, catalog.server
        self._max_batch_size = max_batch_size

    def add_to_server(self) -> None:
        self._server.guard.deserializers["GenerateBatch"] = UnparsedBatch.FromString
        add_GenerationServiceServicer_to_server(self, self._server.grpc)

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> GenerateResponse:
        async with failures_as_statuses(context):
            return await self._catalog.find(request.model).generate(request, self._server.caller(context))

    async def GenerateStream(self, request: pb.GenerateRequest, context: Context) -> None:
        async with failures_as_statuses(context):
            stream = self._catalog.find(request.model).stream(request, self._server.caller(context))
            async with aclosing(stream) as responses:
                async for response in responses:
                    await context.write(response)

    async def GenerateBatch(self, request: Any, context: Context) -> None:
        async with failures_as_statuses(context):
            await Batch(request, self._catalog, self._server.caller(context)).run(context, self._max_batch_size)

    async def Preprocess(self, request: pb.PreprocessRequest, context: Context) -> pb.PreprocessResponse:
        async with failures_as_statuses(context):
            inputs = await self._catalog.find(request.model).preprocess(request.prompt, self._server.caller(context))
            return pb.PreprocessResponse(inputs=inputs)

    async def Detokenize(self, request: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeResponse:
        async with failures_as_statuses(context):
            text = await self._catalog.find(request.model).detokenize(request, self._server.caller(context))
            return pb.DetokenizeResponse(text=text)

    async def GetVocabulary(self, request: pb.GetVocabularyRequest, context: Context) -> pb.GetVocabularyResponse:
        async with failures_as_statuses(context):
            vocabulary = self._catalog.find(request.model).vocabulary
            with self._server.admission.place(0, key=self._server.caller(context).label):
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
