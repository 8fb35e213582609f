"""Hands a source's tensors to the kernels, which pack them for their arithmetic."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from engine_service.kernels.interface import Kernels
from engine_service.kernels.operands import Activation, Linear, Norm, Site, SiteKind
from engine_service.kernels.quantized import Matrix, Quantized, dense
from engine_service.weights.source import WeightSource
from tandem.checkpoint import Checkpoint
from tandem.errors import StartupError

_FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


class Shard(NamedTuple):
    """Which of the tensor-parallel ranks this is."""

    rank: int = 0
    ranks: int = 1

    def count(self, units: int) -> int:
        """How many of so many heads or neurons this rank takes."""
        own = self.part(units, units)
        return int(own.stop - own.start)

    def part(self, size: int, units: int) -> slice:
        """This rank's part of `size` rows that make up `units` equal units. Lower ranks take any that are left over."""
        first, end = (-(-rank * units // self.ranks) for rank in (self.rank, self.rank + 1))
        return slice(first * size // units, end * size // units)


class Projection(NamedTuple):
    """Some outputs of a stored projection, not yet packed."""

    name: str
    weight: Matrix
    bias: Tensor
    site: Site

    def outputs(self, part: slice) -> "Projection":
        site = dataclasses.replace(self.site, outputs=(self.site.outputs[0][part],))
        return Projection(self.name, self.weight[part], self.bias[part], site)

    def own(self, shard: Shard, units: int) -> "Projection":
        return self.outputs(shard.part(len(self.weight), units))

    def split(self, sizes: Sequence[int]) -> list["Projection"]:
        """Raises ValueError unless these are all of its outputs."""
        if sum(sizes) != len(self.weight):
            raise ValueError(f"{self.name} has {len(self.weight)} outputs, not {sum(sizes)}")
        ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return [self.outputs(slice(start, end)) for start, end in ends]


@dataclass(frozen=True)
class Weights:
    """The tensors under one prefix of their names."""

    checkpoint: Checkpoint
    source: WeightSource
    kernels: Kernels
    shard: Shard = field(default_factory=Shard)
    prefix: str = ""
    # Whether projections are stored as [inputs, outputs], unless they are quantized.
    is_transposed: ClassVar[bool] = False

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.source.places

    def under(self, prefix: str) -> "Weights":
        return dataclasses.replace(self, prefix=f"{self.prefix}{prefix}.")

    def body(self, prefix: str) -> "Weights":
        """A checkpoint saved without its head lacks the body's prefix."""
        part = self.under(prefix)
        return part if any(name.startswith(part.prefix) for name in self.source.places) else self

    def unsplit(self) -> "Weights":
        """For a layer that every rank runs whole."""
        return dataclasses.replace(self, shard=Shard())

    def refusal(self, reason: str) -> StartupError:
        return StartupError(f"{self.checkpoint.name} cannot be served: {reason}")

    def matrix(self, name: str) -> Matrix:
        """As it is stored, which may be quantized."""
        if name not in self:
            raise self.refusal(f"its weights lack {self.prefix}{name}")
        stored = self.source.read(self.prefix + name)
        if isinstance(stored, Tensor) and stored.dtype not in _FLOAT_TYPES:
            raise self.refusal(f"{name} is stored as {stored.dtype}, not as floats")
        return stored

    def tensor(self, name: str) -> Tensor:
        return dense(self.matrix(name))

    def floats(self, name: str) -> Tensor:
        return self.tensor(name).to(self.kernels.device, torch.float32, copy=True)

    def table(self, name: str) -> Tensor:
        """Rows to add to activations, such as position embeddings."""
        return self.tensor(name).to(self.kernels.device, self.kernels.dtype, copy=True)

    def norm(self, name: str, eps: float, *, centered: bool = False, offset: float = 0.0) -> Norm:
        """Some families store each weight less an `offset`."""
        bias = self.floats(f"{name}.bias") if f"{name}.bias" in self else None
        weight = self.floats(f"{name}.weight")
        site = Site.whole(SiteKind.NORM, self.prefix + name, weight.numel(), 1, offset=offset)
        return Norm(weight + offset if offset else weight, eps, bias, centered, site=site)

    def linear(
        self, *names: str, activation: Activation = Activation.NONE, gated: bool = False, split: int = 1
    ) -> Linear:
        """Projections of one input become one product. The ranks share out the `split` units of each one's outputs."""
        parts = [self.projection(name).own(self.shard, split) for name in names]
        return self.stacked(parts, activation=activation, gated=gated)

    def projection(self, name: str) -> Projection:
        weight = self.matrix(f"{name}.weight")
        if self.is_transposed and isinstance(weight, Tensor) and weight.ndim == 2:
            weight = weight.T
        bias = self._bias(name, len(weight))
        return Projection(
            self.prefix + name, weight, bias, self._site(name, weight, bias.clone() if bias.any() else None)
        )

    def unrounded_linear(self, name: str) -> Linear:
        """A small projection that no precision rounds. Its bias is left to the caller."""
        weight = self.tensor(f"{name}.weight")
        return dataclasses.replace(self.kernels.pack_embedding(weight), sites=(self._site(name, weight),))

    def stacked(
        self, parts: Sequence[Projection], *, activation: Activation = Activation.NONE, gated: bool = False
    ) -> Linear:
        if len({part.weight.shape[1] for part in parts}) > 1:
            raise self.refusal(f"{', '.join(dict.fromkeys(part.name for part in parts))} differ in their inputs")
        bias = torch.cat([part.bias for part in parts])
        layer = self.kernels.pack_stacked(
            [part.weight for part in parts], bias if bias.any() else None, activation, gated
        )
        sites = []
        for _, run in itertools.groupby(parts, lambda part: part.name):
            own = [part.site for part in run]
            sites.append(dataclasses.replace(own[0], outputs=tuple(site.outputs[0] for site in own)))
        return dataclasses.replace(layer, sites=tuple(sites))

    def joining_linear(self, name: str, *, split: int) -> Linear:
        """A projection of what a `linear` with this `split` gives. The ranks' results are summed."""
        if self.shard.ranks == 1:
            return self.linear(name)
        _, weight, bias, site = self.projection(name)
        own = self.shard.part(weight.shape[1], split)
        site = dataclasses.replace(site, inputs=site.inputs[own], adds_bias=self.shard.rank == 0)
        weight = weight.with_inputs(own) if isinstance(weight, Quantized) else weight[:, own]
        layer = self.kernels.pack(weight, bias if site.adds_bias and bias.any() else None)
        return dataclasses.replace(layer, rank=self.shard.rank, sites=(site,))

    def embedding_and_head(
        self, table: Matrix, *, tied: bool, bias: Tensor | None = None, name: str = "lm_head"
    ) -> tuple[Linear, Linear]:
        """As in transformers, a head of its own wins over a configuration that calls it tied."""
        head = self.matrix(f"{name}.weight") if not tied or f"{name}.weight" in self else table
        if len(table) != self.checkpoint.text_config.vocab_size or tuple(head.shape) != tuple(table.shape):
            raise self.refusal("the shapes of its embeddings and its head do not match its config.json")
        head_site = Site.whole(SiteKind.HEAD, name, *head.shape, bias=None if bias is None else bias.float().clone())
        if self.shard.rank:
            # Only the first rank embeds tokens and computes logits.
            table, head = table[:1], head[:1]
        embedding = self.kernels.pack_embedding(table)
        if isinstance(head, Tensor) and isinstance(table, Tensor):
            can_share = self.kernels.packs_as_embedding and (head is table or torch.equal(head, table))
        else:
            can_share = head is table
        packed_head = embedding if can_share and bias is None else self.kernels.pack(head, bias)
        module = (
            "decoder.embed_tokens" if getattr(self.checkpoint.config, "is_encoder_decoder", False) else "embed_tokens"
        )
        return as_embedding_of(module, embedding), dataclasses.replace(packed_head, sites=(head_site,))

    def _site(self, name: str, weight: Matrix, bias: Tensor | None = None) -> Site:
        outputs, inputs = weight.shape
        return Site.whole(
            SiteKind.PROJECTION, self.prefix + name, outputs, inputs, bias=bias, is_transposed=self.is_transposed
        )

    def _bias(self, name: str, outputs: int) -> Tensor:
        return self.tensor(f"{name}.bias").float() if f"{name}.bias" in self else torch.zeros(outputs)


def as_embedding_of(module: str, table: Linear) -> Linear:
    """An adapter changes each user of a tied table by itself, so each has its own site."""
    site = Site.whole(SiteKind.EMBEDDING, module, table.in_features, table.out_features, is_transposed=True)
    return dataclasses.replace(table, sites=(site,))
