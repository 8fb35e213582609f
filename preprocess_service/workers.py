"""The further processes of --preprocessors. Each is a whole preprocessor, on the ports and engines of the first."""

import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

from tandem.errors import StartupError
from tandem.serving.children import Child, Children, Life, Parent
from tandem.serving.server import Server
from tandem.settings.models import ModelPlan
from tandem.settings.preprocess import PreprocessSettings


class Workers(Children):
    def __init__(self, settings: PreprocessSettings) -> None:
        if settings.preprocessors > 1 and sys.platform != "linux":
            raise StartupError("--preprocessors needs Linux, which deals a port's connections out to its listeners")
        super().__init__(settings.preprocessors - 1)
        self._settings = settings

    def start_all(self, module: str, plans: Sequence[ModelPlan], server: Server, own_engines: Sequence[Life]) -> None:
        listen = replace(server.listen, port=server.port, metrics_port=0 if server.metrics_address else None)
        settings = replace(self._settings, http_port=server.other_ports.get("--http-port"))
        for number in range(1, settings.preprocessors):
            worker = self.start(f"Preprocessor {number}", module, (plans, listen, settings, len(own_engines)), None)
            for place, engine in enumerate(own_engines):
                engine.ready.add_done_callback(partial(_pass_on, worker, place))
                engine.ended.add_done_callback(partial(_pass_on, worker, place))


def _pass_on(worker: Child, place: int, event: Future[Any]) -> None:
    worker.send((place, event.result()))


def engines_of(parent: Parent, count: int) -> list[Life]:
    """For a worker: the engines that the first preprocessor started, as that one tells of them."""
    engines = [Life() for _ in range(count)]

    def listen() -> None:
        while True:
            place, news = parent.receive()
            event: Future[Any] = engines[place].ended if isinstance(news, str) else engines[place].ready
            event.set_result(news)

    threading.Thread(target=listen, daemon=True).start()
    return engines
