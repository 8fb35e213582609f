"""Starts the service, and stops it on a signal."""

import asyncio
import gc
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial

import uvloop

from preprocess_service.engines.fleet import Engines
from preprocess_service.fronts.http.server import HttpServer
from preprocess_service.metrics import FrontMetrics, MetricsPage, relay_metrics, server_metrics
from preprocess_service.workers import Workers, engines_of
from tandem.errors import StartupError
from tandem.serving.children import Children, Life, Parent, run_child
from tandem.serving.parsing import Parser
from tandem.serving.server import Server, Sharing, stop_on_signals
from tandem.settings.listen import ListenSettings
from tandem.settings.models import ModelPlan, plan_models
from tandem.settings.preprocess import PreprocessSettings
from tandem.telemetry.logs import start_logging
from tandem.telemetry.metrics import publish

_SERVICE_NAME = "tandem.v1.GenerationService"


def run(
    model: str | Sequence[ModelPlan],
    listen: ListenSettings,
    settings: PreprocessSettings,
    on_ready: Callable[[str], None],
    *,
    start_engines: Callable[[], Sequence[Life]] | None = None,
) -> None:
    """Blocks until SIGINT or SIGTERM. Calls `on_ready` after one try at each engine, whether or not it answered.

    `start_engines` launches an engine for each model, for this service alone.
    """
    plans = plan_models([model], settings) if isinstance(model, str) else model
    sharing = Sharing.FIRST if settings.preprocessors > 1 else Sharing.ALONE
    with Workers(settings) as workers, asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        service = _Service(runner.run(_make_server(listen, settings, sharing)), plans, settings, workers)
        own_engines = start_engines() if start_engines else []
        workers.start_all(__name__, plans, service.server, own_engines)
        service.load()

        def announce() -> None:
            service.server.announce_metrics()
            on_ready(service.server.address)

        runner.run(service.serve(own_engines, announce))


def _run_worker(
    parent: Parent, plans: Sequence[ModelPlan], listen: ListenSettings, settings: PreprocessSettings, own_engines: int
) -> None:
    start_logging(listen.log_format)
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        server = runner.run(_make_server(listen, settings, Sharing.LATER))
        if server.metrics_address:
            parent.note_metrics(server.metrics_address)
        service = _Service(server, plans, settings, Children(0))
        service.load()
        runner.run(service.serve(engines_of(parent, own_engines), partial(parent.report_ready, server.address)))


async def _make_server(listen: ListenSettings, settings: PreprocessSettings, sharing: Sharing) -> Server:
    parser = Parser(settings.max_prompt_length)
    return Server(_SERVICE_NAME, "tandem-preprocess", listen, settings.max_requests, sharing, parser)


class _Service:
    """One preprocessor. What is quick to check comes when it is made, so that it is reported before a model loads."""

    def __init__(
        self, server: Server, plans: Sequence[ModelPlan], settings: PreprocessSettings, workers: Children
    ) -> None:
        self.server = server
        self._plans, self._settings, self._workers = plans, settings, workers
        self._is_first = server.sharing is not Sharing.LATER
        self._http = self._open_http() if self._is_first else None
        self._engines = [Engines(plan.settings, self._update_health) for plan in plans]
        # The models that have yet to have an engine.
        self._awaited = set(self._engines)
        self._page = MetricsPage()

    def load(self) -> None:
        _stay_light()
        from preprocess_service.catalog import Catalog, ServedModel
        from preprocess_service.fronts.grpc.servicer import GenerationServicer
        from preprocess_service.fronts.http.routes import Routes
        from preprocess_service.pipeline import Pipeline
        from tandem.checkpoint import find_checkpoint

        self._models = []
        own_label = {"preprocessor": "0"} if self.server.sharing is Sharing.FIRST else {}
        for plan, engines in zip(self._plans, self._engines, strict=True):
            settings, metrics = plan.settings, FrontMetrics() if self.server.metrics_address else None
            found = find_checkpoint(
                plan.source, weights=False, revision=settings.revision, tokenizer=settings.tokenizer
            )
            pipeline = Pipeline(found, settings, self.server, engines, metrics)
            self._models.append(ServedModel(plan.source, plan.aliases, pipeline, engines))
            if metrics:
                self._page.add(partial(metrics.read, engines.in_use), own_label | self._label(plan))
        catalog = Catalog(self._models)
        GenerationServicer(catalog, self._settings.max_batch_size).add_to_server()
        if self._settings.http_port is not None:
            self._application = Routes(catalog, self._settings).application()
        if self.server.metrics_address:
            self._page.add(partial(server_metrics, self.server), own_label)
            publish(self._page.read)
        # What exists now lives as long as the process, and a full collection of it would stall every stream.
        gc.freeze()

    async def serve(self, own_engines: Sequence[Life], on_ready: Callable[[], None]) -> None:
        stop = asyncio.Event()
        stop_on_signals(stop)
        if self._is_first:
            await self.server.start(serving=False)
        working, stopping = asyncio.create_task(self._work(own_engines, on_ready)), asyncio.create_task(stop.wait())
        try:
            for finished in asyncio.as_completed([working, stopping]):
                await finished
                if stop.is_set():
                    break
        finally:
            working.cancel()
            await self._stop()

    async def _work(self, own_engines: Sequence[Life], on_ready: Callable[[], None]) -> None:
        if self._http:
            await self._http.start(self._application)
        for place in range(len(self._plans)):
            await self._connect(place, own_engines[place] if own_engines else None)
        for number, worker in enumerate(self._workers.started, 1):
            if address := (await asyncio.wrap_future(worker.ready)).metrics:
                self._page.add(partial(relay_metrics, address), {"preprocessor": str(number)})
        if not self._is_first:
            await self._join_ports()
        await self._update_health()
        on_ready()
        await asyncio.gather(*map(_give_up_at_end, self._engines, own_engines))

    async def _connect(self, place: int, own_engine: Life | None) -> None:
        engines, own = self._engines[place], await asyncio.wrap_future(own_engine.ready) if own_engine else None
        await engines.start(self._models[place].pipeline.vocabulary.fingerprint, own.grpc if own else None)
        if own and engines.problem:
            raise StartupError(engines.problem)
        if own and own.metrics and self._is_first:
            self._page.add(partial(relay_metrics, own.metrics), self._label(self._plans[place]))

    async def _join_ports(self) -> None:
        await self.server.start(serving=self._is_healthy())
        self._http = self._open_http()
        if self._http:
            await self._http.start(self._application)

    async def _stop(self) -> None:
        self._workers.ask_to_stop()
        await self.server.drain(*(asyncio.wrap_future(worker.ended) for worker in self._workers.started))
        # This ends the requests that are left with a status that says why.
        await asyncio.gather(*(engines.close() for engines in self._engines))
        await self.server.stop()
        if self._http:
            await self._http.stop()

    def _open_http(self) -> HttpServer | None:
        return None if self._settings.http_port is None else HttpServer(self.server, self._settings.http_port)

    def _label(self, plan: ModelPlan) -> dict[str, str]:
        return {"model": plan.name} if len(self._plans) > 1 else {}

    async def _update_health(self, _: bool = False) -> None:
        self._awaited = {engines for engines in self._awaited if engines.problem}
        await self.server.set_serving(self._is_healthy())

    def _is_healthy(self) -> bool:
        """Not until all has started. From then on one model is enough, or its callers would lose it for another's."""
        has_started = not self._awaited and all(worker.ready.done() for worker in self._workers.started)
        return has_started and not all(engines.problem for engines in self._engines)


async def _give_up_at_end(engines: Engines, own_engine: Life) -> None:
    await engines.give_up(await asyncio.wrap_future(own_engine.ended))


def _stay_light() -> None:
    """Must run before transformers and numpy are imported."""
    # transformers imports torch whenever it can find it, which costs seconds and hundreds of megabytes.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    # Requests already run side by side, and idle pools of threads would spin on the engine's cores.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


if __name__ == "__main__":
    run_child(_run_worker)
