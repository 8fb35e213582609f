"""Decoders and encoders that are a plain list of sublayers, which all the built-in families are."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from engine_service.kernels.interface import Kernels, Linear, Norm
from engine_service.kernels.paging import PagedRows
from engine_service.models.base import Stack
from engine_service.models.layers import Sublayer, run_sublayers
from engine_service.weights.reader import Shard


@dataclass(kw_only=True)
class LayerStack(Stack):
    kernels: Kernels
    width: int
    shard: Shard = field(default_factory=Shard)
    embedding: Linear | None = None
    embedding_scale: float = 1.0
    # Learned or fixed, and added to the embeddings.
    positions: Tensor | None = None
    first_norm: Norm | None = None
    sublayers: list[Sublayer] = field(default_factory=list)
    last_norm: Norm | None = None
    media_tower: Callable[[NDArray[Any]], Tensor] | None = None

    def fits(self, vocab_size: int) -> bool:
        table = self.embedding
        has_every_token = table is None or (table.out_features, table.in_features) == (vocab_size, self.width)
        return has_every_token and all(sublayer.fits(self.width) for sublayer in self.sublayers)

    def embed(self, ids: Tensor) -> Tensor:
        if self.embedding is None:
            return torch.zeros(len(ids), self.width, dtype=self.kernels.dtype, device=ids.device)
        rows = self.kernels.embed(self.embedding, ids)
        return rows if self.embedding_scale == 1 else rows * self.embedding_scale

    def embed_media(self, data: NDArray[Any]) -> Tensor:
        assert self.media_tower is not None
        return self.media_tower(data)

    def add_positions(self, hidden: Tensor, positions: Tensor) -> Tensor:
        return hidden if self.positions is None else hidden + self.positions.index_select(0, positions)

    def forward(self, hidden: Tensor, rows: PagedRows) -> Tensor:
        if self.first_norm is not None:
            hidden = self.kernels.normalize(hidden, self.first_norm)
        return run_sublayers(self.kernels, self.shard, self.sublayers, hidden, rows)


@dataclass(kw_only=True)
class Decoder(LayerStack):
    head: Linear

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.logits(hidden, self.head, self.last_norm)


@dataclass(kw_only=True)
class Encoder(LayerStack):
    """Its own attention borrows layer 0 of the sequence's blocks, which the decoder's keys and values then replace."""

    # For each layer of the decoder.
    key_value_projections: list[Linear]

    def forward(self, hidden: Tensor, rows: PagedRows) -> Tensor:
        hidden = super().forward(hidden, rows)
        if self.last_norm is not None:
            hidden = self.kernels.normalize(hidden, self.last_norm)
        for layer, projection in enumerate(self.key_value_projections):
            self.kernels.store_kv(self.kernels.linear(hidden, projection), layer, rows)
        return hidden

    def projector(self) -> "Encoder":
        """The last part alone."""
        return Encoder(kernels=self.kernels, width=self.width, key_value_projections=self.key_value_projections)
