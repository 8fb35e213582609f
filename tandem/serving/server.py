"""The gRPC server that both services run: security, health, reflection, metrics, errors and shutdown."""

import asyncio
import ipaddress
import logging
import signal
import socket
from collections.abc import AsyncIterator, Awaitable
from contextlib import ExitStack, asynccontextmanager
from enum import Enum, auto
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tandem.errors import RequestError, StartupError
from tandem.security.keys import ApiKeys, Caller, read_keys_with_terms
from tandem.security.tls import server_tls
from tandem.serving.admission import Admission
from tandem.serving.guard import Guard, abort, caller_of
from tandem.serving.parsing import Parser
from tandem.settings.listen import ListenSettings
from tandem.telemetry.metrics import serve_metrics
from tandem.telemetry.observing import Observer
from tandem.transport import join_address, server_options

logger = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]

# The name under which health is SERVING for as long as the process answers, for liveness probes.
LIVENESS = "liveness"
_STOP_GRACE_SECONDS = 2.0


class Sharing(Enum):
    """Whether other processes of the same command listen on a server's ports. The kernel deals out the connections."""

    ALONE = auto()
    FIRST = auto()
    # It takes its gRPC port only at `start`, so that no caller waits for it to load. Its metrics are for the first.
    LATER = auto()


class Server:
    """Reads its files and takes its ports when made, so that a fault in them is reported before a model loads."""

    def __init__(
        self,
        service_name: str,
        short_name: str,
        listen: ListenSettings,
        max_requests: int,
        sharing: Sharing = Sharing.ALONE,
        parser: Parser | None = None,
    ) -> None:
        self.listen, self.sharing, self.parser = listen, sharing, parser or Parser()
        # What `open_socket` has taken, by flag.
        self.other_ports: dict[str, int] = {}
        self.keys = ApiKeys(read_keys_with_terms(listen.api_key or (), listen.api_key_file, "--api-key"))
        self.tls = server_tls(listen.tls_cert, listen.tls_key, listen.tls_client_ca)
        self.admission = Admission(max_requests, listen.max_held_megabytes)
        self.observer = Observer(short_name, listen)
        self.guard = Guard(service_name, self.keys, self.parser, self.admission, self.observer.results)
        self.grpc = grpc.aio.server(
            options=server_options(listen.max_message_megabytes * 2**20, shares_port=sharing is not Sharing.ALONE),
            interceptors=[self.guard],
        )
        self._service_name = service_name
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc)
        reflection.enable_server_reflection([service_name, health.SERVICE_NAME, reflection.SERVICE_NAME], self.grpc)
        if sharing is Sharing.FIRST:
            self._require_free(listen.port, "--port")
        self.port = listen.port if sharing is Sharing.LATER else self._take_port()
        self.address = join_address(listen.host, self.port)
        metrics_host = "127.0.0.1" if sharing is Sharing.LATER else listen.host
        self.metrics_address = None if listen.metrics_port is None else serve_metrics(metrics_host, listen.metrics_port)
        if sharing is not Sharing.LATER and not _is_loopback(listen.host):
            self._warn_of_exposure()

    def caller(self, context: Context) -> Caller:
        return caller_of(self.keys, context)

    def admit_batch(self, members: int, size: int, places: int, caller: Caller) -> ExitStack:
        """As `Admission.place`. A refusal counts as the result of every member."""
        try:
            return self.admission.place(size, places, key=caller.label)
        except RequestError as error:
            self.observer.results[error.code] += members
            raise

    def open_socket(self, port: int, flag: str) -> socket.socket:
        """Listens on another port of the same host."""
        if self.sharing is Sharing.FIRST:
            self._require_free(port, flag)
        opened = self._bind(port, flag, is_shared=self.sharing is not Sharing.ALONE)
        self.other_ports[flag] = opened.getsockname()[1]
        return opened

    def announce_metrics(self) -> None:
        if self.metrics_address:
            logger.info("Metrics are at http://%s/metrics", self.metrics_address)

    async def start(self, *, serving: bool) -> None:
        await self._health.set(LIVENESS, health_pb2.HealthCheckResponse.SERVING)
        await self.set_serving(serving)
        if self.sharing is Sharing.LATER:
            self._take_port()
        await self.grpc.start()

    async def set_serving(self, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        serving = serving and not self.admission.is_draining
        for name in ("", self._service_name):
            await self._health.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)

    async def drain(self, *peers: Awaitable[object]) -> None:
        """Refuses new requests, and waits for the others, and for `peers`, until the time is up or Ctrl-C is hit."""
        self.admission.is_draining = True
        await self.set_serving(False)
        if self.admission.requests:
            logger.info("Finishing %d requests; Ctrl-C stops at once", self.admission.requests)
        if self.admission.requests or peers:
            draining = asyncio.create_task(_all_of(self.admission.drain(), *peers))
            asyncio.get_running_loop().add_signal_handler(signal.SIGINT, draining.cancel)
            await asyncio.wait([draining], timeout=self.listen.drain_seconds)
            draining.cancel()

    async def stop(self) -> None:
        await self._health.enter_graceful_shutdown()
        await self.grpc.stop(_STOP_GRACE_SECONDS)
        self.observer.close()

    def _require_free(self, port: int, flag: str) -> None:
        """Two commands that both share their ports would otherwise split the traffic silently."""
        self._bind(port, flag, is_shared=False).close()

    def _bind(self, port: int, flag: str, *, is_shared: bool) -> socket.socket:
        host = self.listen.host.strip("[]")
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::", reuse_port=is_shared)
        except OSError as error:
            raise StartupError(f"{flag}: cannot listen on {join_address(host, port)}: {error}") from error

    def _take_port(self) -> int:
        address = join_address(self.listen.host, self.listen.port)
        try:
            if self.tls:
                return self.grpc.add_secure_port(address, self.tls.for_grpc())
            return self.grpc.add_insecure_port(address)
        except RuntimeError as error:
            raise StartupError(
                f"Cannot listen on {address}: the port is taken, or the host is not this machine"
            ) from error

    def _warn_of_exposure(self) -> None:
        if not self.keys.are_required and not (self.tls and self.tls.client_authorities):
            logger.warning(
                "Listening on %s with no authentication: whoever reaches it can use it. "
                "Set --api-key-file or --tls-client-ca",
                self.address,
            )
        elif not self.tls:
            logger.warning("Listening on %s with no TLS: API keys cross the network in the clear", self.address)


async def _all_of(*awaitables: Awaitable[object]) -> None:
    await asyncio.gather(*awaitables)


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
        await abort(context, error)


def _is_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host.strip("[]"), None)
    except OSError:
        return False
    return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in found)
