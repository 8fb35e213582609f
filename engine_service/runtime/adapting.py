"""A lane with adapters has two compiled steps, so that a step with no adapter in it is the bare model's own."""

from collections.abc import Callable

from torch import Tensor

from engine_service.runtime.runner import Launched, Runner
from engine_service.scheduling.plan import Chunk


class EitherRunner:
    """The two runners share their buffers."""

    def __init__(self, bare: Runner, adapted: Runner) -> None:
        self._bare, self._adapted = bare, adapted

    def decode(self, chunks: list[Chunk], before_wait: Callable[[], None], ahead: Tensor | None) -> Launched:
        return self._runner_for(chunks).decode(chunks, before_wait, ahead)

    def launch(
        self, chunks: list[Chunk], before_wait: Callable[[], None] = lambda: None, ahead: Tensor | None = None
    ) -> Tensor | None:
        return self._runner_for(chunks).launch(chunks, before_wait, ahead)

    def _runner_for(self, chunks: list[Chunk]) -> Runner:
        return self._adapted if any(chunk.sequence.prompt.adapter for chunk in chunks) else self._bare
