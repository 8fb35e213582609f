"""What the built-in families have in common: embeddings, then their own blocks in turn, then a head."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self, cast

import torch
from numpy.typing import NDArray
from torch import Tensor

from engine_service.kernels.dry_run import DryRun
from engine_service.kernels.interface import Kernels
from engine_service.kernels.layout import LayerCache
from engine_service.kernels.operands import Activation, Linear, Norm
from engine_service.kernels.paging import PagedRows
from engine_service.kernels.quantized import Matrix, dense
from engine_service.models.base import Stack, Watch
from engine_service.weights.reader import Weights, as_embedding_of


class Block(Protocol):
    def forward(self, ops: Kernels, x: Tensor, rows: PagedRows) -> Tensor:
        """It is recorded once, so it may compute only through `ops`, and may not look at any value."""


@dataclass
class _WatchedBlock:
    block: Block
    # State 0 is what enters the block. Any other is what leaves it.
    state: int
    watch: Watch

    def forward(self, ops: Kernels, x: Tensor, *others: Any) -> Tensor:
        if self.state == 0:
            self.watch(0, x)
        x = self.block.forward(ops, x, *others)
        if self.state > 0:
            self.watch(self.state, x)
        return x


@dataclass(kw_only=True)
class BlockStack(Stack):
    kernels: Kernels
    width: int
    embedding: Linear | None = None
    embedding_scale: float = 1.0
    # Learned or fixed, and added to the embeddings.
    positions: Tensor | None = None
    first_norm: Norm | None = None
    blocks: Sequence[Block] = ()
    # How they make up the layers of its configuration, after any that belong to the embedding.
    blocks_a_layer: int = 1
    leading_blocks: int = 0
    last_norm: Norm | None = None
    # A factor of the head's that has been folded into `last_norm`.
    last_norm_scale: float = 1.0
    media_tower: Callable[[NDArray[Any]], Tensor] | None = None

    def last_hidden_state(self, ops: Kernels, hidden: Tensor) -> Tensor:
        """Of what `forward` returns, as transformers gives it."""
        return hidden if self.last_norm is None else ops.normalize(hidden, self.last_norm) / self.last_norm_scale

    def embed(self, ids: Tensor) -> Tensor:
        if self.embedding is None:
            return torch.zeros(len(ids), self.width, dtype=self.kernels.dtype, device=ids.device)
        rows = self.kernels.embed(self.embedding, ids)
        return rows if self.embedding_scale == 1 else rows * self.embedding_scale

    def with_kernels(self, kernels: Kernels) -> Stack:
        return dataclasses.replace(self, kernels=kernels)

    def add_positions(self, hidden: Tensor, positions: Tensor) -> Tensor:
        return hidden if self.positions is None else hidden + self.positions.index_select(0, positions)

    def forward(self, ops: Kernels, hidden: Tensor, rows: PagedRows) -> Tensor:
        if self.first_norm is not None:
            hidden = ops.normalize(hidden, self.first_norm)
        for block in self.blocks:
            hidden = block.forward(ops, hidden, rows)
        return hidden

    @property
    def layer_count(self) -> int:
        return (len(self.blocks) - self.leading_blocks) // self.blocks_a_layer

    def forward_watched(self, ops: Kernels, hidden: Tensor, rows: PagedRows, watch: Watch) -> Tensor:
        hidden = self.with_watched_blocks(watch).forward(ops, hidden, rows)
        watch(self.layer_count, self.last_hidden_state(ops, hidden))
        return hidden

    def with_watched_blocks(self, watch: Watch) -> Self:
        """They show every state but the last."""
        blocks = list(self.blocks)
        for state in range(self.layer_count):
            at = self.leading_blocks + max(state * self.blocks_a_layer - 1, 0)
            blocks[at] = _WatchedBlock(blocks[at], state, watch)
        return dataclasses.replace(self, blocks=blocks)


@dataclass(kw_only=True)
class Decoder(BlockStack):
    head: Linear
    logit_scale: float = 1.0
    # No bidirectional span of a prompt has more rows than this.
    longest_span: int = 0

    def dry_run(self) -> DryRun:
        ops = DryRun()
        hidden = self.forward(ops, torch.empty(1, self.width, device=ops.device), cast(PagedRows, None))
        # The head runs apart from `forward`, on the few rows that want logits.
        self.logits(ops, hidden)
        return ops

    def cap_logits(self, cap: float | None) -> None:
        """Makes them cap * tanh(x / cap). The last norm and the head must have no bias."""
        if cap and self.last_norm is not None:
            self.last_norm = self.last_norm.reweighted(self.last_norm.weight / cap, 1 / cap)
            self.last_norm_scale /= cap
            self.head, self.logit_scale = dataclasses.replace(self.head, activation=Activation.TANH), cap

    def logits(self, ops: Kernels, hidden: Tensor) -> Tensor:
        logits = ops.logits(hidden, self.head, self.last_norm)
        return logits if self.logit_scale == 1 else logits.mul_(self.logit_scale)


def check_layer_types(weights: Weights, *known: str) -> None:
    """Refuses any type of layer but these and full attention."""
    if others := set(weights.checkpoint.text_config.layer_types) - {"full_attention", *known}:
        raise weights.refusal(f"it has {', '.join(sorted(others))} layers")


def decoder_of(weights: Weights, table: Matrix, blocks: Sequence[Block], last_norm: Norm) -> Decoder:
    """Puts the blocks between this table of embeddings and the checkpoint's head."""
    # transformers honours this key in the configuration of any decoder.
    if getattr(weights.checkpoint.text_config, "is_causal", None) is False:
        raise weights.refusal("its attention looks ahead (is_causal)")
    embedding, head = weights.embedding_and_head(table, tied=weights.checkpoint.config.tie_word_embeddings)
    width = weights.checkpoint.text_config.hidden_size
    return Decoder(
        kernels=weights.kernels, width=width, embedding=embedding, blocks=blocks, last_norm=last_norm, head=head
    )


@dataclass(kw_only=True)
class Encoder(BlockStack):
    """Leaves the keys and values of the decoder's cross-attention in its sequence's blocks.

    Until then its own attention can borrow the place of any of them.
    """

    key_value_projections: dict[LayerCache, Linear]

    def forward(self, ops: Kernels, hidden: Tensor, rows: PagedRows) -> Tensor:
        hidden = super().forward(ops, hidden, rows)
        if self.last_norm is not None:
            hidden = ops.normalize(hidden, self.last_norm)
        for cache, projection in self.key_value_projections.items():
            ops.store_kv(ops.linear(hidden, projection), cache, rows)
        return hidden

    def last_hidden_state(self, ops: Kernels, hidden: Tensor) -> Tensor:
        return hidden

    def projector(self) -> "Encoder":
        """The last part alone."""
        return Encoder(kernels=self.kernels, width=self.width, key_value_projections=self.key_value_projections)


def embeddings_and_head(
    weights: Weights, body: Weights, bias: Tensor | None = None
) -> tuple[dict[str, Linear], Linear]:
    """By "encoder" and "decoder". Tied tables are stored under any one of their names, or under all."""
    tied = weights.checkpoint.config.tie_word_embeddings
    own = {stack: f"{stack}.embed_tokens.weight" for stack in ("decoder", "encoder")}
    stored = [name for name in ("shared.weight", *own.values()) if name in body]
    table = body.matrix(stored[0] if stored else "shared.weight")
    shared, head = weights.embedding_and_head(table, tied=tied, bias=bias)
    embeddings = dict.fromkeys(own, shared)
    for stack, name in own.items():
        if name in stored[1:] and not torch.equal(separate := body.tensor(name), dense(table)):
            if separate.shape != table.shape:
                raise weights.refusal(f"the shape of its {stack}'s embeddings does not match its config.json")
            embeddings[stack] = weights.kernels.pack_embedding(separate)
    return {stack: as_embedding_of(f"{stack}.embed_tokens", each) for stack, each in embeddings.items()}, head
