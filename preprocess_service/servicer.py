"""GenerationService: the gRPC front of the pipeline."""

import asyncio
from contextlib import aclosing

from preprocess_service.pipeline import Pipeline
from tandem.errors import FieldError, RequestError
from tandem.serving import Context, failures_as_statuses
from tandem.v1 import generation_pb2 as pb
from tandem.v1.config_pb2 import GenerationConfig
from tandem.v1.generation_pb2_grpc import GenerationServiceServicer
from tandem.v1.outputs_pb2 import GenerateResponse


class GenerationServicer(GenerationServiceServicer):
    """gRPC cancels a handler's task when its caller cancels, disconnects or passes its deadline."""

    def __init__(self, pipeline: Pipeline, max_batch_size: int) -> None:
        self._pipeline = pipeline
        self._max_batch_size = max_batch_size

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> GenerateResponse:
        async with failures_as_statuses(context):
            return await self._pipeline.generate(request)

    async def GenerateStream(self, request: pb.GenerateRequest, context: Context) -> None:
        async with failures_as_statuses(context), aclosing(self._pipeline.stream(request)) as responses:
            async for response in responses:
                await context.write(response)

    async def GenerateBatch(self, request: pb.GenerateBatchRequest, context: Context) -> None:
        async with failures_as_statuses(context):
            count = len(request.requests)
            if not 0 < count <= self._max_batch_size:
                raise FieldError("requests", f"got {count} requests; must be 1 to {self._max_batch_size}")
            tasks = [
                asyncio.create_task(self._batch_member(index, member, request.config))
                for index, member in enumerate(request.requests)
            ]
            try:
                for finished in asyncio.as_completed(tasks):
                    await context.write(await finished)
            finally:
                for task in tasks:
                    task.cancel()

    async def Preprocess(self, request: pb.PreprocessRequest, context: Context) -> pb.PreprocessResponse:
        async with failures_as_statuses(context):
            return pb.PreprocessResponse(inputs=await self._pipeline.preprocess(request.prompt))

    async def Detokenize(self, request: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeResponse:
        async with failures_as_statuses(context):
            return pb.DetokenizeResponse(text=await self._pipeline.detokenize(request))

    async def GetModelInfo(self, request: pb.GetModelInfoRequest, context: Context) -> pb.GetModelInfoResponse:
        async with failures_as_statuses(context):
            return self._pipeline.link.require_engine()

    async def _batch_member(
        self, index: int, request: pb.GenerateRequest, shared: GenerationConfig
    ) -> pb.GenerateBatchResponse:
        try:
            _fill_unset(request.config, shared)
            return pb.GenerateBatchResponse(index=index, response=await self._pipeline.generate(request))
        except Exception as error:
            return pb.GenerateBatchResponse(index=index, failure=RequestError.from_exception(error).to_failure())


def _fill_unset(config: GenerationConfig, shared: GenerationConfig) -> None:
    # MergeFrom would join the lists of both, where a request's own must replace the batch's.
    own = {field.name for field, _ in config.ListFields()}
    inherited = {field.name: value for field, value in shared.ListFields() if field.name not in own}
    config.MergeFrom(GenerationConfig(**inherited))
