"""Starts the engine service."""

import asyncio
import gc
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING

import uvloop

from tandem.serving.server import Server, stop_on_signals
from tandem.settings.engine import EngineSettings
from tandem.settings.listen import ListenSettings
from tandem.settings.torchrun import torchrun_placement
from tandem.telemetry.logs import fields
from tandem.v1 import engine_pb2, engine_pb2_grpc

if TYPE_CHECKING:
    from engine_service.resources import Resources

logger = logging.getLogger(__name__)

_SERVICE_NAME = engine_pb2.DESCRIPTOR.services_by_name["EngineService"].full_name
_JOIN_SECONDS = 10.0


def run(
    model: str,
    listen: ListenSettings,
    settings: EngineSettings,
    on_ready: Callable[[str], None],
    *,
    on_metrics: Callable[[str], None] | None = None,
    wait_for_neighbours: Callable[[], int] = lambda: 1,
) -> None:
    """Serves until SIGINT or SIGTERM. `on_ready` gets the address once the service is healthy.

    Before that, `on_metrics` gets the address of the metrics, if they are on. The default logs it.
    `wait_for_neighbours` returns once all engines on this device hold their weights, with how many will make a cache.
    """
    # Read when torch is imported. Its idle threads would otherwise spin on the cores that the kernels need.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if (placement := torchrun_placement(settings)) and placement.rank:
        from engine_service.runtime.follower import follow

        follow(model, settings, placement)
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        server = runner.run(_take_ports(listen, settings))
        # Imported late, so that a taken port is reported before torch loads.
        from engine_service.resources import load_resources
        from engine_service.runtime.ranks import leading_ranks

        with leading_ranks(model, settings):
            resources = load_resources(model, settings, wait_for_neighbours)
            runner.run(_serve(server, resources, settings, on_ready, on_metrics))


async def _take_ports(listen: ListenSettings, settings: EngineSettings) -> Server:
    return Server(_SERVICE_NAME, "tandem-engine", listen, settings.max_engine_requests)


async def _serve(
    server: Server,
    resources: "Resources",
    settings: EngineSettings,
    on_ready: Callable[[str], None],
    on_metrics: Callable[[str], None] | None,
) -> None:
    from engine_service.server.service import EngineService
    from engine_service.server.watchdog import wait_for_hang

    service = EngineService(resources, server)
    # What exists now lives as long as the process, and a full collection of it would stall a step.
    gc.collect()
    gc.freeze()
    stop, died, loop = asyncio.Event(), asyncio.Event(), asyncio.get_running_loop()
    stop_on_signals(stop)

    def run_engine() -> None:
        try:
            service.engine.run()
        except BaseException:
            logger.critical("The engine's loop has died", exc_info=True)
            loop.call_soon_threadsafe(died.set)

    async def watch() -> None:
        problem = await wait_for_hang(service, thread, settings)
        frame = sys._current_frames().get(thread.ident or 0)
        stack = [f"{each.filename}:{each.lineno} {each.name}" for each in traceback.extract_stack(frame)]
        logger.critical("The engine's loop hangs: %s", problem, extra=fields(stack=stack))
        died.set()

    async def drain_when_stopped() -> None:
        await stop.wait()
        await server.drain()

    thread = threading.Thread(target=run_engine, name="engine", daemon=True)
    thread.start()
    engine_pb2_grpc.add_EngineServiceServicer_to_server(service, server.grpc)
    await server.start(serving=True)
    if on_metrics and server.metrics_address:
        on_metrics(server.metrics_address)
    else:
        server.announce_metrics()
    on_ready(server.address)
    endings = [asyncio.create_task(ending) for ending in (watch(), died.wait(), drain_when_stopped())]
    await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
    for ending in endings:
        ending.cancel()
    server.admission.is_draining = True
    service.hang_up()
    await server.stop()
    service.engine.stop()
    thread.join(0 if died.is_set() else _JOIN_SECONDS)
    if died.is_set() and thread.is_alive():
        # An ordinary exit runs clean-up that may wait for whatever the loop is stuck in.
        os._exit(1)
    if died.is_set():
        raise SystemExit(1)
