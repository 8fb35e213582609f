"""A refused call leaves nothing for the garbage collector, whose full passes are rare."""

import asyncio
import gc
import weakref

import grpc
import pytest

from tandem.errors import FieldError
from tandem.serving.server import failures_as_statuses


class Large:
    pass


def test_what_a_refused_call_held_is_freed_with_no_collection():
    alive = weakref.WeakSet()

    async def handler(_, context):
        async with failures_as_statuses(context):
            alive.add(held := Large())
            # As a mailbox keeps its request's error.
            held.error = FieldError("prompt", "is wrong")
            raise held.error

    async def main():
        server, methods = grpc.aio.server(), {"Call": grpc.unary_unary_rpc_method_handler(handler)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Test", methods)])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            with pytest.raises(grpc.RpcError, match="prompt: is wrong"):
                await channel.unary_unary("/Test/Call")(b"")
        await server.stop(5)
        assert not alive

    gc.disable()
    try:
        asyncio.run(main())
    finally:
        gc.enable()
