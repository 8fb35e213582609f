"""The HTTP listener, on the host and with the TLS of the gRPC server."""

import logging
import socket

from aiohttp import web

from tandem.errors import StartupError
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
        family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
        try:
            self._socket = socket.create_server((self._host, port), family=family, dualstack_ipv6=self._host == "::")
        except OSError as error:
            raise StartupError(f"--http-port: cannot listen on {join_address(self._host, port)}: {error}") from error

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
