"""What the runtime asks of a model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, cast

import torch
from numpy.typing import NDArray
from torch import Tensor

from engine_service.kernels.dry_run import DryRun
from engine_service.kernels.interface import Kernels, Step
from engine_service.kernels.paging import PagedRows, RowBuffers


class Stack(ABC):
    """A decoder or an encoder: everything between a step's tokens and its results."""

    # Of the rows that `embed` gives and `forward` takes.
    width: int

    @abstractmethod
    def embed(self, ids: Tensor) -> Tensor:
        """Returns new rows, which the caller may overwrite."""

    def embed_media(self, data: NDArray[Any]) -> Tensor:
        raise NotImplementedError

    def add_positions(self, hidden: Tensor, positions: Tensor) -> Tensor:
        return hidden

    @abstractmethod
    def forward(self, ops: Kernels, hidden: Tensor, rows: PagedRows) -> Tensor:
        """An encoder leaves its result in the rows' blocks, as the keys and values of cross-attention."""

    def dry_run(self) -> DryRun:
        """The result says what its layers remember. Raises ValueError if its shapes disagree."""
        ops = DryRun()
        self.forward(ops, torch.empty(1, self.width, device=ops.device), cast(PagedRows, None))
        return ops

    def compile(self, kernels: Kernels, buffers: RowBuffers) -> tuple[Step, str]:
        """Returns `forward` as a compiled step, and what it was compiled to."""
        return kernels.compile(self.forward, buffers, self.width), kernels.compiles_to

    def logits(self, ops: Kernels, hidden: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class ImageInput:
    """The model reads square tiles, each in place of a run of placeholder tokens."""

    token_id: int
    tile_size: int
    tokens_per_tile: int


@dataclass(frozen=True)
class AudioInput:
    """The encoder reads a window of a log-mel spectrogram."""

    mel_bins: int
    window_frames: int


@dataclass(frozen=True)
class Model:
    decoder: Stack
    encoder: Stack | None = None
    # Stands in for the encoder when a request brings the encoder's result.
    projector: Stack | None = None
    takes_token_types: bool = False
    takes_positions: bool = True
    images: ImageInput | None = None
    audio: AudioInput | None = None
    # Whether all of its arithmetic is in the kernels, or is otherwise the same for a row in any batch.
    batch_invariant: bool = True
    # For a family that has no tests of its own: tokens, and the logits that transformers' attention gives for them.
    probe: tuple[list[int], Tensor] | None = None
