"""A loaded model with its cache and its runners, ready for steps."""

import dataclasses
import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from engine_service.cache.lane import Lane
from engine_service.cache.pool import BLOCK_TOKENS, BlockPool, blocks_for
from engine_service.cache.prompt import Adapter, Prompt
from engine_service.cache.sequence_set import SequenceSet
from engine_service.kernels.adapted import with_adapters
from engine_service.kernels.interface import Kernels, Step
from engine_service.kernels.paging import RowBuffers
from engine_service.kernels.terms import TermTable
from engine_service.models.base import Model, Stack
from engine_service.models.stacks import Decoder
from engine_service.runtime.adapting import EitherRunner
from engine_service.runtime.capacity import kv_layout, make_storage
from engine_service.runtime.embedding import launch_when_embedded
from engine_service.runtime.parallel import Followers
from engine_service.runtime.runner import Runner
from engine_service.runtime.step_size import step_size
from engine_service.runtime.tapping import TappedRunner
from engine_service.scheduling.job import Job
from engine_service.scheduling.plan import Chunk
from tandem.checkpoint import Checkpoint
from tandem.errors import StartupError, first_line
from tandem.settings.engine import EngineSettings


class ModelRuntime:
    def __init__(
        self,
        checkpoint: Checkpoint,
        model: Model,
        kernels: Kernels,
        settings: EngineSettings,
        cache_tokens: int,
        followers: Followers | None = None,
        slack: int = 0,
        terms: TermTable | None = None,
        is_draft: bool = False,
    ) -> None:
        self.checkpoint, self.model, self.kernels, self.cache_tokens = checkpoint, model, kernels, cache_tokens
        self.layout, self._eager, self._followers = kv_layout(model, kernels, settings), settings.eager, followers
        self.storage = make_storage(settings, self.layout, cache_tokens, kernels.device, is_split=followers is not None)
        self.pool = BlockPool(len(self.storage.blocks), followers.mirrored(self.storage) if followers else self.storage)
        self.runners: dict[Lane, Runner | EitherRunner] = {}
        self.tapped_runners: dict[Lane, Runner | EitherRunner] = {}
        self._terms = terms
        # Only the main model's sequences are extended by the engine, which is what replays a recording.
        self._records = not (is_draft or settings.eager or followers or model.pooler)

        size = step_size(checkpoint, model, settings, kernels.device)
        step_rows, source_context = size.budget, size.source_context
        windows, state_blocks = self.layout.windows, self.layout.state_blocks
        self.lane = Lane(self.pool, step_rows, checkpoint.context_length, windows, slack, state_blocks)
        self.lane.longest_span = size.longest_span
        entries_a_row = min(self.pool.capacity, self.lane.most_blocks() + blocks_for(source_context))
        # A row reads at most one slot of state, and writes at most one.
        entries_a_row += 2 * state_blocks
        if model.pooler and model.pooler.is_encoder:
            self.lane.indivisible = self.lane.pools = True
            self._add_runner(self.lane, model.decoder, size.decoder_rows, size.decoder_rows)
        else:
            self._add_runner(self.lane, model.decoder, size.decoder_rows, step_rows * entries_a_row)
        if model.encoder and model.projector:
            rows = size.encoder_rows
            self.lane.encoder = Lane(self.pool, step_rows, source_context, indivisible=True)
            self.lane.projector = Lane(self.pool, step_rows, source_context, indivisible=True)
            self._add_runner(self.lane.encoder, model.encoder, rows, rows)
            self._add_runner(self.lane.projector, model.projector, rows, rows)
            assert self.lane.tapped is not None
            self.lane.tapped.encoder, self.lane.tapped.projector = self.lane.encoder.tapped, self.lane.projector.tapped

    @property
    def held_tokens(self) -> int:
        """In the unit of `cache_tokens`: as many tokens as would fill the held blocks in every layer."""
        return -(-self.pool.held // len(self.lane.windows)) * BLOCK_TOKENS

    def warm_up(self) -> None:
        """Runs steps of each size that has kernels of its own, so that none is compiled for a request."""
        for lane in self.runners:
            most = min(lane.context_length, self.cache_tokens - self.layout.state_tokens - BLOCK_TOKENS)
            most = most if lane.indivisible else min(most, lane.step_rows)
            sizes = [2**power for power in range(10 if self.kernels.device.type == "cuda" else 1)]
            # The bare model's own slot is enough to take the way of an adapter.
            adapters = [None, Adapter(0, b"")] if self._terms else [None]
            for size, adapter in itertools.product((size for size in sizes if size <= most), adapters):
                source = Prompt([0], adapter=adapter) if lane.encoder else None
                self.run_alone(lane, Prompt([0] * size, source=source, adapter=adapter), [size])

    def check_probe(self, tolerance: float) -> None:
        """State outside attention, or a mask that the kernel does not know, shows when a prompt runs in pieces."""
        if self.model.probe is None:
            return
        tokens, expected = self.model.probe
        refusal = f"{self.checkpoint.name} cannot be served: it"
        try:
            actual = self.run_alone(self.lane, Prompt(tokens), list(range(1, len(tokens) + 1)))
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise StartupError(f"{refusal} fails when a prompt runs in pieces ({first_line(error)})") from error
        drift = float((actual - expected).norm() / expected.norm())
        if not drift <= tolerance:
            reason = "depends on earlier tokens in a way that paged attention does not cover"
            raise StartupError(f"{refusal} {reason} (its logits are {drift:.1%} off when a prompt runs in pieces)")

    def run_alone(self, lane: Lane, prompt: Prompt, ends: list[int]) -> Tensor:
        """Runs a prompt outside the scheduler, in chunks that end at `ends`, and returns all of its logits."""
        job, parts = Job(SequenceSet()), [torch.empty(0, device=self.kernels.device)]
        sequence = job.sequences.open(lane, prompt)
        job.want([sequence], keep=len(prompt.tokens))
        job.reserve(spare=0)
        if (source := sequence.source) is not None:
            self.runners[source.lane].launch([Chunk(source, 0, len(source.tokens), 0)])
        for end in ends:
            job.reserve(spare=0)
            if end > sequence.writable_until:
                raise MemoryError(f"the cache, or a step, cannot hold {end} tokens")
            chunk = Chunk(sequence, sequence.cached, end, 0 if lane.indivisible else end - sequence.cached)
            if (logits := launch_when_embedded(self.runners[lane].launch, [chunk])) is not None:
                parts.append(logits)
            sequence.advance(end)
        job.sequences.release()
        return torch.cat(parts)

    def _add_runner(self, lane: Lane, stack: Stack, max_rows: int, max_table_entries: int) -> None:
        buffers = RowBuffers(self.layout, self.storage.blocks, max_rows, max_table_entries)
        if self._followers:
            self._followers.connect(self.cache_tokens, buffers)
        adapted = None if self._terms is None else with_adapters(self.kernels, self._terms, buffers)

        def either(make: Callable[..., Runner], lane: Lane) -> Runner | EitherRunner:
            bare = make(lane, stack, self.kernels, buffers)
            return EitherRunner(bare, make(lane, stack.with_kernels(adapted), adapted, buffers)) if adapted else bare

        self.runners[lane] = either(self._runner, lane)
        lane.tapped = dataclasses.replace(lane)
        self.tapped_runners[lane.tapped] = either(self._tapped_runner, lane.tapped)

    def _runner(self, lane: Lane, stack: Stack, kernels: Kernels, buffers: RowBuffers) -> Runner:
        if self._eager:
            step, self.compiled_to = kernels.eager_step(stack.forward, buffers), "eager"
        else:
            step, self.compiled_to = stack.compile(kernels, buffers)
        if self._followers:
            step = self._followers.lead(step, buffers)
        runner = Runner(stack, kernels, lane, buffers, step, self.model.pooler)
        if isinstance(stack, Decoder) and self._records:
            runner.record_decoding()
        return runner

    def _tapped_runner(self, lane: Lane, stack: Stack, kernels: Kernels, buffers: RowBuffers) -> Runner:
        def on_all_ranks(step: Step) -> Step:
            return self._followers.lead(step, buffers) if self._followers else step

        return TappedRunner(stack, kernels, lane, buffers, on_all_ranks)
