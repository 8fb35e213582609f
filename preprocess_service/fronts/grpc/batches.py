"""Runs a GenerateBatch. A member is parsed only when its turn comes, so the limits on a request hold for each alone."""

import asyncio
from functools import partial
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from preprocess_service.catalog import Catalog
from tandem.errors import FieldError, RequestError
from tandem.security.keys import Caller
from tandem.serving.server import Context
from tandem.v1 import generation_pb2 as pb
from tandem.v1.config_pb2 import GenerationConfig


def _with_unparsed_requests() -> Any:
    """GenerateBatchRequest, with bytes for its `requests`. On the wire the two are the same."""
    original = pb.GenerateBatchRequest.DESCRIPTOR
    file = descriptor_pb2.FileDescriptorProto(name=f"{__name__}.proto", package=__name__, syntax="proto3")
    file.dependency.append(GenerationConfig.DESCRIPTOR.file.name)
    original.CopyToProto(message := file.message_type.add())
    requests = next(field for field in message.field if field.name == "requests")
    requests.type = requests.TYPE_BYTES
    requests.ClearField("type_name")
    added = descriptor_pool.Default().AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(added.message_types_by_name[original.name])


UnparsedBatch = _with_unparsed_requests()


class Batch:
    def __init__(self, message: Any, catalog: Catalog, caller: Caller) -> None:
        """`message` is an UnparsedBatch."""
        self._message, self._catalog, self._caller = message, catalog, caller
        self._server = catalog.server

    async def run(self, context: Context, max_size: int) -> None:
        members, shared_bytes = self._message.requests, self._message.config.ByteSize()
        if not 0 < len(members) <= max_size:
            raise FieldError("requests", f"got {len(members)} requests; must be 1 to {max_size}")
        sizes = [len(member) for member in members]
        admit = partial(self._server.admit_batch, len(members), shared_bytes + sum(sizes))
        with admit(1, self._caller):
            excess = await self._server.parser.find_excess(members, pb.GenerateRequest.FromString, self._caller)
        # Members that are too much to parse all at once take turns, as copies of large shared options do.
        places = self._catalog.places_for_batch(len(members), shared_bytes + (max(sizes) if excess else 0))
        with admit(places, self._caller):
            await self._write_answers(places, context)

    async def _write_answers(self, places: int, context: Context) -> None:
        waiting, writing = iter(range(len(self._message.requests))), asyncio.Lock()

        # A place takes its next member only when its last is written, so a stalled reader holds few answers.
        async def work() -> None:
            for index in waiting:
                reply = await self._answer(index)
                async with writing:
                    await context.write(reply)

        workers = [asyncio.create_task(work()) for _ in range(places)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()

    async def _answer(self, index: int) -> pb.GenerateBatchResponse:
        batch, caller = self._message, self._caller
        try:
            request = await self._server.parser.parse(batch.requests[index], pb.GenerateRequest.FromString, caller)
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
