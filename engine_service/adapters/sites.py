"""Finds the places in a loaded model at which adapters can enter, by watching it run."""

import re
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from engine_service.kernels.dry_run import DryRun
from engine_service.kernels.operands import Linear, Norm, Site
from engine_service.kernels.paging import PagedRows
from engine_service.kernels.terms import Term
from engine_service.models.base import Model

# What a model's name for a module begins with depends on its class, and on the release of transformers.
_WRAPPERS = re.compile(
    r"^((base_model|_orig_mod|model|transformer|backbone|language_model|text_model|llm|bert|roberta|mpnet)\.)+"
)
_EMBEDDINGS = re.compile(r"^(wte|embeddings)(?=\.|$)")


def plain_name(name: str) -> str:
    """The same for a module or a tensor whether peft, a checkpoint or a family names it."""
    return _EMBEDDINGS.sub("embed_tokens", _WRAPPERS.sub("", name))


@dataclass(frozen=True)
class Sites:
    # Those of each operand.
    operands: list[tuple[Site, ...]]
    # The norms' own weights and biases.
    bare: dict[Site, Term]

    @property
    def by_module(self) -> dict[str, list[Site]]:
        """A module has several where a family uses its outputs apart."""
        found: dict[str, list[Site]] = {}
        for site in (site for sites in self.operands for site in sites):
            found.setdefault(plain_name(site.module), []).append(site)
        return found


def find_sites(model: Model, *, embeds: bool = True) -> Sites:
    """Raises NotImplementedError for a model that is not built in. Only a rank that `embeds` has a head too.

    A site counts only if it is seen in use. So a norm that lies inside attention is refused, and not ignored.
    """
    watcher = _Watcher()
    for stack in filter(None, (model.decoder, model.encoder)):
        watched = stack.with_kernels(watcher)
        hidden = watched.forward(watcher, torch.empty(1, stack.width, device=watcher.device), cast(PagedRows, None))
        if embeds:
            watched.embed(torch.zeros(1, dtype=torch.int32))
        if embeds and stack is model.decoder and model.pooler is None:
            watched.logits(watcher, hidden)
    if embeds and model.pooler is not None:
        watcher.operands |= {layer.sites: None for layer in model.pooler.layers if layer}
    return Sites([sites for sites in watcher.operands if sites], watcher.bare)


class _Watcher(DryRun):
    dtype = torch.float32

    def __init__(self) -> None:
        super().__init__()
        self.operands: dict[tuple[Site, ...], None] = {}
        self.bare: dict[Site, Term] = {}

    def embed(self, table: Linear, ids: Tensor) -> Tensor:
        self.operands[table.sites] = None
        return torch.zeros(len(ids), table.in_features)

    def linear(self, x: Tensor, layer: Linear, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        self.operands[layer.sites] = None
        return super().linear(x, layer, norm, residual)

    def normalize(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        if norm.site is not None:
            self.operands[(norm.site,)] = None
            self.bare[norm.site] = Term(gain=norm.weight, shift=norm.bias)
        return super().normalize(x, norm, residual)
