"""A loaded model with its cache and its runners, ready for steps."""

import torch
from torch import Tensor

from engine_service.cache.pool import BLOCK_TOKENS, BlockPool, blocks_for
from engine_service.cache.prompt import Prompt
from engine_service.cache.sequence import Lane, SequenceSet
from engine_service.kernels.interface import Kernels, eager_step
from engine_service.kernels.paging import RowBuffers
from engine_service.models.base import Model, Stack
from engine_service.runtime.capacity import kv_layout, make_storage
from engine_service.runtime.parallel import Followers
from engine_service.runtime.runner import Runner
from engine_service.scheduling.scheduler import Chunk
from tandem.checkpoint import Checkpoint
from tandem.errors import StartupError
from tandem.settings.engine import EngineSettings

_STEP_ROWS = {"cpu": 256, "cuda": 2048}


class ModelRuntime:
    def __init__(
        self,
        checkpoint: Checkpoint,
        model: Model,
        kernels: Kernels,
        settings: EngineSettings,
        blocks: int,
        followers: Followers | None = None,
    ) -> None:
        self.checkpoint, self.model, self.kernels = checkpoint, model, kernels
        layout = kv_layout(model, kernels, settings)
        self.storage = make_storage(settings, blocks, layout.block_bytes, kernels.device)
        self.pool = BlockPool(blocks, self.storage)
        self.runners: dict[Lane, Runner] = {}
        step_rows = settings.step_tokens or _STEP_ROWS[kernels.device.type]
        context = checkpoint.context_length
        source_context = checkpoint.encoder_context_length if model.encoder else 0

        def add_lane(stack: Stack, *, encodes: bool) -> Lane:
            lane = Lane(self.pool, step_rows, source_context if encodes else context, indivisible=encodes)
            if encodes:
                rows = entries = max(step_rows, source_context)
            else:
                rows, entries = step_rows, step_rows * min(blocks, blocks_for(context) + blocks_for(source_context))
            buffers = RowBuffers(layout, self.storage.blocks, rows, entries)
            if followers is not None:
                followers.connect(blocks, buffers)
                followers.mirror(self.storage)
            step, self.compiled_to = (
                (eager_step(stack.forward, buffers), "eager") if settings.eager else stack.compile(kernels, buffers)
            )
            self.runners[lane] = Runner(
                stack, kernels, lane, buffers, followers.lead(step, buffers) if followers else step
            )
            return lane

        self.lane = add_lane(model.decoder, encodes=False)
        if model.encoder and model.projector:
            self.lane.encoder = add_lane(model.encoder, encodes=True)
            self.lane.projector = add_lane(model.projector, encodes=True)

    def warm_up(self) -> None:
        """Runs steps of each size that has kernels of its own, so that none is compiled for a request."""
        for lane in self.runners:
            most = min(lane.context_length, (self.pool.capacity - 1) * BLOCK_TOKENS)
            most = most if lane.indivisible else min(most, lane.step_rows)
            sizes = [2**power for power in range(10 if self.kernels.device.type == "cuda" else 1)]
            for size in (size for size in sizes if size <= most):
                source = Prompt([0]) if lane.encoder else None
                self.run_alone(lane, Prompt([0] * size, source=source), [size])

    def check_probe(self, tolerance: float) -> None:
        """State outside attention, or a mask that the kernel does not know, shows when a prompt runs in pieces."""
        if self.model.probe is None:
            return
        tokens, expected = self.model.probe
        actual = self.run_alone(self.lane, Prompt(tokens), list(range(1, len(tokens) + 1)))
        error = float((actual - expected).norm() / expected.norm())
        if not error <= tolerance:
            raise StartupError(
                f"{self.checkpoint.name} cannot be served: over paged attention its logits are {error:.1%} off its own"
            )

    def run_alone(self, lane: Lane, prompt: Prompt, ends: list[int]) -> Tensor:
        """Runs a prompt outside the scheduler, in chunks that end at `ends`, and returns all of its logits."""
        sequences, parts = SequenceSet(), [torch.empty(0, device=self.kernels.device)]
        sequence = sequences.open(lane, prompt)
        if sequence.source is not None:
            sequence.source.reserve(0, {})
            self.runners[sequence.source.lane].run([Chunk(sequence.source, 0, len(sequence.source.tokens), 0)])
        sequence.reserve(0, {})
        for start, end in zip([0, *ends], ends, strict=False):
            logits = self.runners[lane].run([Chunk(sequence, start, end, 0 if lane.indivisible else end - start)])
            parts += [] if logits is None else [logits]
        sequences.release()
        return torch.cat(parts)
