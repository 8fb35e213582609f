"""A request for embeddings or a reranker's logits: many prompts, and one row of results for each."""

from collections.abc import Iterator
from typing import Any

import grpc
import torch

from engine_service.cache.lane import Lane
from engine_service.cache.pool import blocks_for
from engine_service.cache.prompt import Prompt
from engine_service.loop.task import Summary, Task
from engine_service.options.options import Options, OutputOptions
from engine_service.options.resolve import Lengths
from engine_service.request.draws import Draws
from engine_service.request.forward import Forward, OutOfCapacity, Steps
from engine_service.request.request import Host, Request
from engine_service.request.work import Strategy
from tandem.errors import RequestError

# The scheduler compares each two of a wait's sequences, for prefixes that they might share.
_MOST_CAUSAL_SEQUENCES = 64


class PoolingTask(Task):
    def __init__(self, host: Host, prompts: list[Prompt], submission: Any) -> None:
        request = Request(host, prompts[0], Options(), OutputOptions(), Lengths(0, 0, 0), Draws(0))
        super().__init__(request, self._pool, submission)
        self._prompts, self._results = prompts, list[torch.Tensor]()

    def summary(self) -> Summary:
        return super().summary()._replace(pooled=torch.cat(self._results).numpy())

    def _run(self, strategy: Strategy) -> Steps[None]:
        try:
            yield from strategy(self.request)
        except OutOfCapacity as error:
            raise RequestError(grpc.StatusCode.RESOURCE_EXHAUSTED, "An input does not fit the cache") from error
        usage = self.request.usage
        usage.prompt_tokens = sum(len(prompt.tokens) for prompt in self._prompts)
        usage.cached_tokens = sum(prompt.cached_tokens or 0 for prompt in self._prompts)

    def _pool(self, request: Request) -> Steps[None]:
        lane = request.host.lane
        for prompts in _waves(self._prompts, lane):
            sequences = [request.sequences.open(lane, prompt) for prompt in prompts]
            self._results.append((yield Forward(sequences)).cpu())
            request.sequences.release()
        if not all(part.isfinite().all() for part in self._results):
            raise RequestError(grpc.StatusCode.INTERNAL, "The model's results are not finite; try --precision exact")


def _waves(prompts: list[Prompt], lane: Lane) -> Iterator[list[Prompt]]:
    """As many at a time as leave half of the cache to other requests."""
    wave: list[Prompt] = []
    blocks = 0
    for prompt in prompts:
        needed = blocks_for(len(prompt.tokens)) * len(lane.windows) + 2 * lane.state_blocks
        is_crowded = not lane.indivisible and len(wave) == _MOST_CAUSAL_SEQUENCES
        if wave and (is_crowded or blocks + needed > lane.pool.capacity // 2):
            yield wave
            wave, blocks = [], 0
        wave.append(prompt)
        blocks += needed
    yield wave
