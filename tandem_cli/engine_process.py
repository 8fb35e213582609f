"""The engines of `tandem serve`: a child process for each model."""

import threading
from collections.abc import Mapping, Sequence

from tandem.serving.children import Child, Children, Life, Parent, run_child
from tandem.settings.engine import EngineSettings
from tandem.settings.listen import ListenSettings
from tandem.telemetry.logs import start_logging

_HOLDS_WEIGHTS = "holds its weights"


class EngineProcesses(Children):
    """They load side by side. None makes its cache until all hold their weights, so that they can divide the rest."""

    def __init__(self, models: Mapping[str, EngineSettings], listen: ListenSettings) -> None:
        super().__init__(len(models), independent=True)
        self._models, self._listen = models, listen
        self._loaded: set[Child] = set()
        self._waiting: list[Child] = []
        self._counting = threading.Lock()

    def start_all(self) -> Sequence[Life]:
        for model, settings in self._models.items():
            subject = "The engine" if len(self._models) == 1 else f"The engine of {model}"
            self.start(subject, __name__, (model, self._listen, settings), self._note_loaded)
        return self.started

    def _note_loaded(self, child: Child, message: object) -> None:
        """An engine that keeps no cache does not wait, and its first message is that it is ready."""
        with self._counting:
            self._loaded.add(child)
            if message == _HOLDS_WEIGHTS:
                self._waiting.append(child)
            if len(self._loaded) == len(self._models):
                for each in self._waiting:
                    each.send(len(self._waiting))
                self._waiting.clear()


def _serve(parent: Parent, model: str, listen: ListenSettings, settings: EngineSettings) -> None:
    start_logging(listen.log_format)
    from engine_service.main import run

    def wait_for_neighbours() -> int:
        parent.send(_HOLDS_WEIGHTS)
        return int(parent.receive())

    run(
        model,
        listen,
        settings,
        parent.report_ready,
        on_metrics=parent.note_metrics,
        wait_for_neighbours=wait_for_neighbours,
    )


if __name__ == "__main__":
    run_child(_serve)
