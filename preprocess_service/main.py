"""Starts the service, and stops it on a signal."""

import asyncio
import gc
import os
import sys
from collections.abc import Callable, Coroutine
from concurrent.futures import Future

import uvloop

from preprocess_service.engines.fleet import Engines
from preprocess_service.fronts.http.server import HttpServer
from preprocess_service.metrics import FrontMetrics, relay_engine_metrics
from tandem.errors import StartupError
from tandem.serving.server import Server, stop_on_signals
from tandem.settings.listen import ListenSettings
from tandem.settings.preprocess import PreprocessSettings
from tandem.telemetry.metrics import publish
from tandem.transport import Addresses
from tandem.v1.generation_pb2_grpc import add_GenerationServiceServicer_to_server

_SERVICE_NAME = "tandem.v1.GenerationService"


def run(
    model: str,
    listen: ListenSettings,
    settings: PreprocessSettings,
    on_ready: Callable[[str], None],
    *,
    start_engine: Callable[[], Future[Addresses]] | None = None,
) -> None:
    """Blocks until SIGINT or SIGTERM. Calls `on_ready` after one try at each engine, whether or not it answered.

    `start_engine` launches an engine for this service alone, and gives its addresses once it is healthy.
    """
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        server = runner.run(_take_ports(listen, settings))
        http = None if settings.http_port is None else HttpServer(server, settings.http_port)
        metrics = FrontMetrics() if server.metrics_address else None
        engines = Engines(settings, server.set_serving)
        own_engine = start_engine() if start_engine else None

        _stay_light()
        from preprocess_service.catalog import Catalog, ServedModel
        from preprocess_service.fronts.grpc.servicer import GenerationServicer
        from preprocess_service.fronts.http.routes import Routes
        from preprocess_service.pipeline import Pipeline
        from tandem.checkpoint import find_checkpoint

        checkpoint = find_checkpoint(model, weights=False, revision=settings.revision, tokenizer=settings.tokenizer)
        pipeline = Pipeline(checkpoint, settings, server, engines, metrics)
        catalog = Catalog([ServedModel(model, (), pipeline)])
        servicer = GenerationServicer(catalog, settings.max_batch_size)
        add_GenerationServiceServicer_to_server(servicer, server.grpc)
        if metrics:
            publish(lambda: metrics.read(server, engines.in_use()))
        # What exists now lives as long as the process, and a full collection of it would stall every stream.
        gc.freeze()

        async def connect() -> None:
            if http:
                await http.start(Routes(catalog, settings).application())
            own = await asyncio.wrap_future(own_engine) if own_engine else None
            await engines.start(pipeline.vocabulary.fingerprint, own.grpc if own else None)
            if own and engines.problem:
                raise StartupError(engines.problem)
            if own and (relayed := own.metrics):
                publish(lambda: relay_engine_metrics(relayed))
            server.announce_metrics()
            on_ready(server.address)

        try:
            runner.run(_serve(server, engines, connect))
        finally:
            if http:
                runner.run(http.stop())
            pipeline.close()


async def _take_ports(listen: ListenSettings, settings: PreprocessSettings) -> Server:
    return Server(_SERVICE_NAME, "tandem-preprocess", listen, settings.max_requests)


async def _serve(server: Server, engines: Engines, connect: Callable[[], Coroutine[None, None, None]]) -> None:
    stop = asyncio.Event()
    stop_on_signals(stop)
    await server.start(serving=False)
    connecting, stopping = asyncio.create_task(connect()), asyncio.create_task(stop.wait())
    try:
        for finished in asyncio.as_completed([connecting, stopping]):
            await finished
            if stop.is_set():
                break
    finally:
        connecting.cancel()
        await server.drain()
        # This ends the requests that are left with a status that says why.
        await engines.close()
        await server.stop()


def _stay_light() -> None:
    """Must run before transformers and numpy are imported."""
    # transformers imports torch whenever it can find it, which costs seconds and hundreds of megabytes.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    # Requests already run side by side, and idle pools of threads would spin on the engine's cores.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
