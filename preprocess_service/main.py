"""Starts the service, and stops it on a signal."""

import asyncio
import os
import sys
from collections.abc import Callable, Coroutine
from concurrent.futures import Future

import uvloop

from preprocess_service.engine_link import EngineLink
from tandem.errors import StartupError
from tandem.serving import Server, stop_on_signals
from tandem.settings.listen import ListenSettings
from tandem.settings.preprocess import PreprocessSettings
from tandem.v1.generation_pb2_grpc import add_GenerationServiceServicer_to_server

_SERVICE_NAME = "tandem.v1.GenerationService"


def run(
    model: str,
    listen: ListenSettings,
    settings: PreprocessSettings,
    on_ready: Callable[[str], None],
    *,
    start_engine: Callable[[], Future[str]] | None = None,
) -> None:
    """Blocks until SIGINT or SIGTERM. Calls `on_ready` after one try at the engine, whether or not it answered.

    `start_engine` launches an engine for this service alone, and gives its address once it is healthy.
    """
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        server = runner.run(_take_port(listen))
        own_engine = start_engine() if start_engine else None

        _stay_light()
        from preprocess_service.pipeline import Pipeline
        from preprocess_service.servicer import GenerationServicer
        from tandem.checkpoint import find_checkpoint

        link = EngineLink(server.set_serving)
        pipeline = Pipeline(find_checkpoint(model, weights=False), settings, link)
        add_GenerationServiceServicer_to_server(GenerationServicer(pipeline, settings.max_batch_size), server.grpc)

        async def connect() -> None:
            address = await asyncio.wrap_future(own_engine) if own_engine else settings.engine
            if address:
                await link.start(address, pipeline.vocabulary.fingerprint)
            if own_engine and link.problem:
                raise StartupError(link.problem)
            on_ready(server.address)

        try:
            runner.run(_serve(server, link, connect))
        finally:
            pipeline.close()


async def _take_port(listen: ListenSettings) -> Server:
    return Server(_SERVICE_NAME, listen.host, listen.port)


async def _serve(server: Server, link: EngineLink, connect: Callable[[], Coroutine[None, None, None]]) -> None:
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
        await server.stop()
        await link.close()


def _stay_light() -> None:
    """Must run before transformers and numpy are imported."""
    # transformers imports torch whenever it can find it, which costs seconds and hundreds of megabytes.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    # Requests already run side by side, and idle pools of threads would spin on the engine's cores.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
