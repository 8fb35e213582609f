"""The HTTP listener, on the host and with the TLS of the gRPC server."""

import logging

from aiohttp import web

from tandem.serving.server import Server
from tandem.transport import join_address

logger = logging.getLogger(__name__)

_STOP_GRACE_SECONDS = 2.0
_BACKLOG = 1024


class HttpServer:
    """Takes its port when made, so that a taken one is reported before a model loads."""

    def __init__(self, server: Server, port: int) -> None:
        self._host, self._tls = server.listen.host.strip("[]"), server.tls
        self._runner: web.AppRunner | None = None
        self._socket = server.open_socket(port, "--http-port")

    async def start(self, application: web.Application) -> None:
        self._runner = web.AppRunner(
            application, access_log=None, handler_cancellation=True, shutdown_timeout=_STOP_GRACE_SECONDS
        )
        await self._runner.setup()
        address = join_address(self._host, self._socket.getsockname()[1])
        context = self._tls.for_http() if self._tls else None
        await web.SockSite(self._runner, self._socket, ssl_context=context, backlog=_BACKLOG).start()
        logger.info("The OpenAI API is at %s://%s/v1", "https" if context else "http", address)

    async def stop(self) -> None:
        if self._runner:
            await self._runner.cleanup()
