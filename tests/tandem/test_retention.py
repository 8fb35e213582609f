"""A refused call leaves nothing for the garbage collector, whose full passes are rare."""

import asyncio
import gc
import weakref
from contextlib import suppress

import grpc
import pytest

from tandem.errors import FieldError
from tandem.serving.server import failures_as_statuses
from tandem.serving.threads import SharedThreads
from tests.support.services import wait_until


class Large:
    pass


@pytest.fixture(autouse=True)
def no_collections():
    gc.disable()
    yield
    gc.enable()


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

    asyncio.run(main())


def test_what_failed_work_held_is_freed_with_no_collection():
    alive = weakref.WeakSet()

    def work():
        alive.add(held := Large())
        raise FieldError("prompt", f"is {type(held).__name__}")

    async def main():
        with suppress(FieldError):
            await SharedThreads("test", 1).run(work, "caller")
        # The thread lets go of its work just after it has reported.
        await asyncio.to_thread(wait_until, lambda: not alive)

    asyncio.run(main())
