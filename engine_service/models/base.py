"""What the runtime asks of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from numpy.typing import NDArray
from torch import Tensor

from engine_service.kernels.dry_run import DryRun
from engine_service.kernels.interface import Kernels, Step
from engine_service.kernels.paging import PagedRows, RowBuffers
from engine_service.models.pooling import Pooler
from engine_service.weights.source import WeightSource
from tandem.checkpoint import MAX_PICTURE_TOKENS

# Is shown each of transformers' `hidden_states` and its index. It must copy what it keeps.
Watch = Callable[[int, Tensor], None]


class Stack(ABC):
    """A decoder or an encoder: everything between a step's tokens and its results."""

    # Of the rows that `embed` gives and `forward` takes.
    width: int
    media_tower: Callable[[NDArray[Any]], Tensor] | None = None

    @property
    def hidden_size(self) -> int:
        """How many of a row's first columns are its embedding. Any others carry what later layers add to it."""
        return self.width

    @abstractmethod
    def embed(self, ids: Tensor) -> Tensor:
        """Returns new rows, which the caller may overwrite."""

    def with_kernels(self, kernels: Kernels) -> "Stack":
        """The same weights, embedded by other kernels of their backend. Only a stack that has this takes adapters."""
        raise NotImplementedError

    def embed_types(self, types: Tensor) -> Tensor:
        """What token types add. GPT-2 looks them up among its tokens."""
        return self.embed(types)

    def embed_media(self, data: NDArray[Any]) -> Tensor:
        assert self.media_tower is not None
        return self.media_tower(data)

    def add_positions(self, hidden: Tensor, positions: Tensor) -> Tensor:
        return hidden

    @abstractmethod
    def forward(self, ops: Kernels, hidden: Tensor, rows: PagedRows) -> Tensor:
        """An encoder leaves its result in the rows' blocks, as the keys and values of cross-attention."""

    @property
    def layer_count(self) -> int:
        """As its configuration counts them."""
        raise NotImplementedError

    def forward_watched(self, ops: Kernels, hidden: Tensor, rows: PagedRows, watch: Watch) -> Tensor:
        """As `forward`, but it cannot be compiled."""
        raise NotImplementedError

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
class Tiles:
    """Pictures are squares of one size, and each makes one run of tokens."""

    size: int
    tokens: int
    may_be_smaller: bool = False


@dataclass(frozen=True)
class Cells:
    """Pictures have their own sizes, and make a token of each square of `size` pixels a side."""

    size: int
    max_tokens: int = MAX_PICTURE_TOKENS
    # In cells.
    max_side: int = MAX_PICTURE_TOKENS
    # Whether each line of cells is a run of its own, with another token between it and the next.
    breaks_lines: bool = False
    # How many of a video's frames make one picture.
    frames: int = 1
    # Whether a token's position is a time, a line and a column.
    has_axes: bool = False
    # With this, a video's pictures share their lines and columns, and are set apart by their times alone.
    positions_a_second: float | None = None


@dataclass(frozen=True)
class ImageInput:
    """The model reads pictures, in place of placeholder tokens. An image or a video is one or more of them."""

    pictures: Tiles | Cells
    token_id: int
    video_token_id: int | None = None
    # Whether each of a picture's tokens attends to the later ones too.
    is_seen_whole: bool = False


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
    # With this it embeds or reranks, and `decoder` is its only stack, which may be an encoder.
    pooler: Pooler | None = None
    takes_token_types: bool = False
    takes_positions: bool = True
    takes_embeds: bool = True
    images: ImageInput | None = None
    audio: AudioInput | None = None
    # The kinds of media that the checkpoint is made for and that are not served, each with the reason.
    unserved: Mapping[str, str] = field(default_factory=dict)
    # A count that grows while media are embedded, which may take longer than a step is allowed.
    progress: Callable[[], int] = lambda: 0
    # Whether all of its arithmetic is in the kernels, or is otherwise the same for a row in any batch.
    batch_invariant: bool = True
    # For a family that has no tests of its own: tokens, and the logits that transformers' attention gives for them.
    probe: tuple[list[int], Tensor] | None = None

    def digest(self, source: WeightSource) -> str:
        """Names all that it computes with, once it has been loaded from `source`."""
        return source.digest() + (self.pooler.digest if self.pooler else "")
