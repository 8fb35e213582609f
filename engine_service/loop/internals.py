"""Hidden states and attention weights. Once a request's outputs are known, each runs again, and is watched.

A row's values do not depend on how its sequence is cut into steps, so they are the ones that chose the tokens. No
decoding mode needs to know of this, and nothing is kept of beams or drafts that were dropped.
"""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import grpc
import numpy as np
import torch

from engine_service.cache.prompt import Prompt, private_scope
from engine_service.kernels.attention import Attention
from engine_service.loop.task import LayerValues, Summary, Task
from engine_service.request.forward import Forward, OutOfCapacity, Steps
from engine_service.request.request import Request
from engine_service.request.work import Strategy
from engine_service.runtime.tapping import Tap, TappedPrompt
from tandem.errors import RequestError

Shapes = dict[str, dict[int, tuple[int, ...]]]


@dataclass(frozen=True)
class Chosen:
    """The layers that are wanted of one stack."""

    hidden_size: int
    hidden_states: list[int]
    attentions: dict[int, Attention]
    cross_attentions: dict[int, Attention]

    def shapes(self, rows: int, source_rows: int = 0) -> Shapes:
        """By the fields of a Tap."""
        return {
            "hidden_states": dict.fromkeys(self.hidden_states, (rows, self.hidden_size)),
            "attentions": {layer: (each.heads, rows, rows) for layer, each in self.attentions.items()},
            "cross_attentions": {
                layer: (each.heads, rows, source_rows) for layer, each in self.cross_attentions.items()
            },
        }

    def bytes_for(self, rows: int, source_rows: int = 0) -> int:
        shapes = (shape for part in self.shapes(rows, source_rows).values() for shape in part.values())
        return sum(map(math.prod, shapes)) * torch.float32.itemsize


NOTHING = Chosen(0, [], {}, {})


class InternalsTask(Task):
    def __init__(self, request: Request, strategy: Strategy, submission: Any, decoder: Chosen, encoder: Chosen) -> None:
        super().__init__(request, strategy, submission)
        self._decoder, self._encoder = decoder, encoder
        self._found: list[LayerValues] = []

    def summary(self) -> Summary:
        return super().summary()._replace(internals=self._found)

    def _run(self, strategy: Strategy) -> Steps[None]:
        yield from super()._run(strategy)
        request, encoder = self.request, self._encoder
        assert request.host.lane.tapped is not None
        for index, output in request.outputs.items():
            request.sequences.release()
            prompt = self._tapped(request.prompt, len(output.tokens[:-1]), encoder)
            sequence = request.sequences.open(request.host.lane.tapped, prompt)
            sequence.tokens += output.tokens[:-1]
            try:
                yield Forward([sequence])
            except OutOfCapacity as error:
                problem = "The output is too long for the cache to run it again, for its hidden states or attentions"
                raise RequestError(grpc.StatusCode.RESOURCE_EXHAUSTED, problem) from error
            self._found += _values(prompt.tap, index)
            if isinstance(prompt.source, TappedPrompt):
                self._found += _values(prompt.source.tap, None)
            # All outputs have the same source.
            encoder = NOTHING

    def _tapped(self, prompt: Prompt, generated: int, encoder: Chosen) -> TappedPrompt:
        decoder, source = self._decoder, None
        source_rows = len(prompt.source.tokens) if prompt.source else 0
        if prompt.source is not None:
            read = [*encoder.attentions.values(), *decoder.cross_attentions.values()]
            source = with_tap(prompt.source, _tap(encoder.shapes(source_rows), read, source_rows), None)
        rows = len(prompt.tokens) + generated
        return with_tap(prompt, _tap(decoder.shapes(rows, source_rows), [*decoder.attentions.values()], rows), source)


def _tap(shapes: Shapes, readers: list[Attention], rows: int) -> Tap:
    def zeros(*shape: int) -> torch.Tensor:
        # numpy's take no memory until they are written.
        return torch.from_numpy(np.zeros(shape, np.float32))

    room: dict[str, Any] = {
        name: {layer: zeros(*shape) for layer, shape in part.items()} for name, part in shapes.items()
    }
    return Tap(**room, keys={each.cache: zeros(each.cache.kv_heads, rows, each.cache.head_dim) for each in readers})


def with_tap(prompt: Prompt, tap: Tap, source: Prompt | None) -> TappedPrompt:
    """In a scope of its own, or the cache would supply rows that must run."""
    values = {each.name: getattr(prompt, each.name) for each in dataclasses.fields(Prompt)}
    values.update(scope=private_scope(), is_shared=False, source=source)
    return TappedPrompt(**values, tap=tap)


def _values(tap: Tap, output: int | None) -> Iterator[LayerValues]:
    for name in ("hidden_states", "attentions", "cross_attentions"):
        for layer, values in getattr(tap, name).items():
            yield LayerValues(output, name if output is not None else f"encoder_{name}", layer, values.numpy())
