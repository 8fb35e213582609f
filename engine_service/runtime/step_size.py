"""How large a model's steps can be: in rows, and in the GPU memory that they take while they run."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from engine_service.kernels.interface import Kernels
from engine_service.kernels.paging import PagedRows, RowBuffers
from engine_service.models.base import Model, Stack
from engine_service.models.stacks import Decoder
from engine_service.runtime.capacity import kv_layout
from tandem.checkpoint import Checkpoint
from tandem.errors import StartupError
from tandem.settings.engine import EngineSettings

_STEP_ROWS = {"cpu": 256, "cuda": 2048}
# The layers run once outside their graph, before it is captured, and each has a pool of memory of its own.
_LAYER_COPIES = 2
# While a step's logits are made: those of the step before, and the scores and logprobs that selection makes of them.
_LOGIT_COPIES = 3
# The graphs of whole decoding steps keep their logits for good: about so many rows between them.
_RECORDED_LOGIT_ROWS = 200


class StepSize(NamedTuple):
    # The rows that the scheduler fills.
    budget: int
    # A step may go past its budget, to the end of a bidirectional span.
    longest_span: int
    # An encoder takes a whole input at once: one before a decoder, or an embedder that stands in a decoder's place.
    source_context: int
    whole_input: int

    @property
    def decoder_rows(self) -> int:
        return max(self.budget + self.longest_span, self.whole_input)

    @property
    def encoder_rows(self) -> int:
        return max(self.budget, self.source_context)


def step_size(checkpoint: Checkpoint, model: Model, settings: EngineSettings, device: torch.device) -> StepSize:
    return StepSize(
        budget=settings.step_tokens or _STEP_ROWS[device.type],
        longest_span=model.decoder.longest_span if isinstance(model.decoder, Decoder) else 0,
        source_context=checkpoint.encoder_context_length if model.encoder else 0,
        whole_input=checkpoint.context_length if model.pooler and model.pooler.is_encoder else 0,
    )


def largest_step_bytes(checkpoint: Checkpoint, model: Model, kernels: Kernels, settings: EngineSettings) -> int:
    """Runs each stack on as many rows as it will ever get. They are all padding, which needs no cache."""
    size, layout = step_size(checkpoint, model, settings, kernels.device), kv_layout(model, kernels, settings)
    pool = torch.zeros(1, layout.block_bytes, dtype=torch.uint8, device=kernels.device)
    # The other ranks are still waiting to hear the size of the cache.
    alone = copy.copy(kernels)
    alone.sum_ranks = lambda x: x  # type: ignore[method-assign]

    def padding(count: int) -> PagedRows:
        return RowBuffers(layout, pool, count, 1).rows(count)

    def zeros(count: int, width: int) -> Tensor:
        return torch.zeros(count, width, dtype=kernels.dtype, device=kernels.device)

    def layers(stack: Stack, count: int) -> int:
        return _LAYER_COPIES * peak_bytes(lambda: stack.forward(alone, zeros(count, stack.width), padding(count)))

    decoder, rows = model.decoder, size.decoder_rows
    try:
        total = sum(layers(stack, size.encoder_rows) for stack in (model.encoder, model.projector) if stack)
        total += layers(decoder, rows)
        if model.pooler:
            return total
        last_hidden = decoder.forward(alone, zeros(1, decoder.width), padding(1))
        total += peak_bytes(lambda: decoder.logits(alone, last_hidden.repeat(rows, 1)))
        # Not from that peak, which a soft cap doubles.
        row_bytes: int = checkpoint.text_config.vocab_size * torch.float32.itemsize
        return total + (_LOGIT_COPIES * rows + _RECORDED_LOGIT_ROWS) * row_bytes
    except torch.OutOfMemoryError as error:
        raise StartupError(f"Too little memory for a step of {rows} tokens; lower --step-tokens") from error


def peak_bytes(work: Callable[[], object]) -> int:
    """With the gaps that torch's allocator leaves."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    work()
    return torch.cuda.max_memory_reserved() - before
