"""Starts the engine service."""

import asyncio
import gc
import logging
import os
import threading
from collections.abc import Callable

import uvloop

from tandem.serving import Server, stop_on_signals
from tandem.settings.engine import EngineSettings
from tandem.settings.listen import ListenSettings
from tandem.v1 import engine_pb2, engine_pb2_grpc

logger = logging.getLogger(__name__)


def run(model: str, listen: ListenSettings, settings: EngineSettings, on_ready: Callable[[str], None]) -> None:
    """Serves until SIGINT or SIGTERM. `on_ready` gets the address once the service is healthy."""
    # Read when torch is imported. Its idle threads would otherwise spin on the cores that the kernels need.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    uvloop.run(_serve(model, listen, settings, on_ready))


async def _serve(model: str, listen: ListenSettings, settings: EngineSettings, on_ready: Callable[[str], None]) -> None:
    server = Server(engine_pb2.DESCRIPTOR.services_by_name["EngineService"].full_name, listen.host, listen.port)
    # Imported late, so that a taken port is reported before torch loads.
    from engine_service.assembly import assemble
    from engine_service.server.service import EngineService

    service = EngineService(assemble(model, settings))
    # What exists now lives as long as the process, and a full collection of it would stall a step.
    gc.collect()
    gc.freeze()
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    stop_on_signals(stop)
    died = threading.Event()

    def run_engine() -> None:
        try:
            service.engine.run()
        except BaseException:
            logger.critical("The engine's loop has died", exc_info=True)
            died.set()
            loop.call_soon_threadsafe(stop.set)

    thread = threading.Thread(target=run_engine, name="engine", daemon=True)
    thread.start()
    engine_pb2_grpc.add_EngineServiceServicer_to_server(service, server.grpc)
    await server.start(serving=True)
    on_ready(server.address)
    await stop.wait()
    await server.stop()
    service.engine.stop()
    thread.join(timeout=10)
    if died.is_set():
        raise SystemExit(1)
