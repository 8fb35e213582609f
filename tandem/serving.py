"""The gRPC server that both services run: options, health, reflection, errors and shutdown."""

import asyncio
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tandem.errors import RequestError, StartupError
from tandem.transport import SERVER_OPTIONS, join_address

Context = grpc.aio.ServicerContext[Any, Any]

_STOP_GRACE_SECONDS = 2.0


class Server:
    """Takes its port when made, so that a taken one is reported before a model loads."""

    def __init__(self, service_name: str, host: str, port: int) -> None:
        self.grpc = grpc.aio.server(options=SERVER_OPTIONS)
        self._service_name = service_name
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc)
        reflection.enable_server_reflection([service_name, health.SERVICE_NAME, reflection.SERVICE_NAME], self.grpc)
        try:
            self.port = self.grpc.add_insecure_port(join_address(host, port))
        except RuntimeError as error:
            raise StartupError(
                f"Cannot listen on {join_address(host, port)}: the port is taken, or the host is not this machine"
            ) from error
        self.address = join_address(host, self.port)

    async def start(self, *, serving: bool) -> None:
        await self.set_serving(serving)
        await self.grpc.start()

    async def set_serving(self, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in ("", self._service_name):
            await self._health.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)

    async def stop(self) -> None:
        await self._health.enter_graceful_shutdown()
        await self.grpc.stop(_STOP_GRACE_SECONDS)


def stop_on_signals(stop: asyncio.Event) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)


@asynccontextmanager
async def failures_as_statuses(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except grpc.aio.BaseError:
        raise
    except Exception as error:
        status = RequestError.from_exception(error).to_status()
        await context.abort(status.code, status.details or "", status.trailing_metadata)
