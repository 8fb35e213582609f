"""All the engines of a preprocessor: finds them by name, and says which should take a request."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable, Collection
from typing import NamedTuple

import grpc

from preprocess_service.engines.link import EngineLink, LinkSettings
from preprocess_service.engines.routing import Router, prefix_keys
from preprocess_service.engines.weights import WeightsCheck
from tandem.errors import RequestError, StartupError
from tandem.security.keys import bearer, key_to_send
from tandem.security.tls import channel_credentials
from tandem.settings.preprocess import PreprocessSettings
from tandem.transport import join_address
from tandem.v1.engine_pb2 import EngineRequest
from tandem.v1.generation_pb2 import GetModelInfoResponse

logger = logging.getLogger(__name__)


class Target(NamedTuple):
    host: str
    port: int

    @staticmethod
    def parse(text: str) -> "Target":
        host, _, port = text.strip().rpartition(":")
        if not host or set(host) & set("/, ") or not port.isdecimal() or not 0 < int(port) < 65536:
            raise StartupError(f"--engine: got {text!r}; must be one HOST:PORT (repeat the flag for more)")
        return Target(host.strip("[]"), int(port))


class Engines:
    """Reads its settings when made, and connects at `start`."""

    def __init__(self, settings: PreprocessSettings, set_serving: Callable[[bool], Awaitable[None]]) -> None:
        self.links: dict[str, EngineLink] = {}
        self._settings, self._set_serving = settings, set_serving
        self._addresses: dict[Target, list[str]] = {Target.parse(text): [] for text in settings.engine or ()}
        self._key = key_to_send(settings.engine_api_key, settings.engine_api_key_file, "--engine-api-key")
        self._credentials = channel_credentials(
            settings.engine_tls or bool(settings.engine_tls_name),
            settings.engine_tls_ca,
            settings.engine_tls_cert,
            settings.engine_tls_key,
            "--engine-tls-",
        )
        # Why each name has no address.
        self._unresolved: dict[Target, str] = {}
        # The links that can take a request.
        self._ready: list[EngineLink] = []
        self._router = Router()
        self._weights = WeightsCheck()
        self._task: asyncio.Task[None] | None = None
        # Why no engine will come back.
        self._loss: str | None = None
        self._lost_links: list[EngineLink] = []

    @property
    def problem(self) -> str | None:
        """Why no request can be served now."""
        if self._ready:
            return None
        if self._loss:
            return self._loss
        problems = [link.problem for link in self.links.values() if link.problem]
        problems += [*self._unresolved.values(), *self._weights.refusals.values()]
        return "; ".join(problems) or "This preprocessor has no engine yet"

    def in_use(self) -> dict[str, bool]:
        """Whether each address takes requests. Safe to call from another thread."""
        return {link.address: link in self._ready for link in list(self.links.values())}

    async def start(self, fingerprint: str, own_engine: str | None = None) -> None:
        """Returns after a first attempt at each engine. Later ones go on until `close`."""
        if own_engine:
            self._addresses[Target.parse(own_engine)] = []
        timeout = self._settings.engine_timeout_seconds
        shared = LinkSettings(fingerprint, self._credentials, bearer(self._key), timeout, self._update)
        await self._resolve(shared)
        self._task = asyncio.create_task(self._keep_resolving(shared))
        for link in list(self.links.values()):
            await link.tried.wait()
        await self._update()

    async def give_up(self, problem: str) -> None:
        """For an engine that has ended for good: another program may get its port, and must not be called."""
        self._loss, self._lost_links = problem, list(self.links.values())
        await self._update()

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
        self._ready = []
        await asyncio.gather(*(link.close() for link in self.links.values()))

    def require_engine(self) -> GetModelInfoResponse:
        if not self._ready:
            raise RequestError(grpc.StatusCode.UNAVAILABLE, self.problem or "")
        return self._ready[0].info

    def adapters(self) -> list[str]:
        """Those that any engine in use has, as of its last poll."""
        return list(dict.fromkeys(name for link in self._ready for name in link.info.adapters))

    def known_names(self) -> set[str]:
        """Of the model and its adapters."""
        return {name for link in self._naming() for name in (link.info.model, *link.info.adapters)}

    def calls_its_model(self, name: str) -> bool:
        return any(link.info.model == name for link in self._naming())

    def _naming(self) -> list[EngineLink]:
        """The engines whose names count: those in use, or while there is none, all as they were last heard."""
        return self._ready or [*self.links.values(), *self._lost_links]

    def choose(self, request: EngineRequest, without: Collection[EngineLink]) -> EngineLink | None:
        links = [link for link in self._ready if link not in without]
        if request.adapter and len(links) > 1:
            links = [link for link in links if request.adapter in link.info.adapters] or links
        if len(links) < 2:
            return links[0] if links else None
        is_cached = request.config.use_cache or not request.config.HasField("use_cache")
        return self._router.choose(links, prefix_keys(request.inputs, request.adapter) if is_cached else [])

    async def _keep_resolving(self, shared: LinkSettings) -> None:
        while True:
            await asyncio.sleep(self._settings.resolve_seconds)
            await self._resolve(shared)

    async def _resolve(self, shared: LinkSettings) -> None:
        await asyncio.gather(*map(self._look_up, self._addresses))
        wanted = self._wanted()
        for address, target in wanted.items():
            if address not in self.links:
                self.links[address] = EngineLink(address, self._settings.engine_tls_name or target.host, shared)
        await self._update()
        # An engine that has left its name finishes the requests that it has.
        for address in self.links.keys() - wanted.keys():
            if not self.links[address].own_load:
                logger.info("The engine at %s is no longer listed", address)
                await self.links.pop(address).close()

    def _wanted(self) -> dict[str, Target]:
        if self._loss:
            return {}
        return {address: target for target, addresses in self._addresses.items() for address in addresses}

    async def _look_up(self, target: Target) -> None:
        try:
            found = await asyncio.to_thread(socket.getaddrinfo, target.host, target.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            # The addresses that it had are kept, so that a DNS outage takes no engine away.
            problem = f"The engine's name {target.host} cannot be resolved: {error}"
            if self._unresolved.get(target) != problem:
                logger.warning("%s", problem)
            self._unresolved[target] = problem
        else:
            self._unresolved.pop(target, None)
            self._addresses[target] = [join_address(str(entry[4][0]), target.port) for entry in found]

    async def _update(self) -> None:
        """Runs whenever a link's state or the list of addresses may have changed."""
        addresses = self._wanted()
        listed = [link for address, link in self.links.items() if address in addresses]
        self._ready = [link for link in self._weights.agreeing(listed) if not link.problem]
        await self._set_serving(bool(self._ready))
