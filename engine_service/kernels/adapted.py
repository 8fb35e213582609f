"""The one place where adapters enter a model: kernels whose operators add each row's own terms."""

import copy
import dataclasses
import functools
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from engine_service.kernels.interface import Kernels
from engine_service.kernels.operands import Linear, Norm, Site, SiteKind
from engine_service.kernels.paging import RowBuffers
from engine_service.kernels.terms import RowTerms, TermTable


class AdaptedKernels(Kernels):
    """Stands before a backend's class. On a CPU, a row of slot 0 gets the very bits that the backend alone gives it."""

    table: TermTable
    # int32, at fixed addresses: the slot of each row of a step, and of each row that its head is given.
    row_slots: Tensor
    head_slots: Tensor
    # Compiled steps point at their weights.
    unit_norms: dict[Site, Norm]

    def embed(self, table: Linear, ids: Tensor) -> Tensor:
        rows = super().embed(table, ids)
        return self._adapted(rows, ids, table.sites, self.row_slots) if self._has(table) else rows

    def normalize(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        return self._normed(x, norm, self.row_slots, residual)

    def linear(self, x: Tensor, layer: Linear, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        if norm is not None and (self._has(layer) or norm.site in self.table.numbers):
            x, norm = self.normalize(x, norm), None
        if not self._has(layer):
            return super().linear(x, layer, norm, residual)
        products = self._adapted(super().linear(x, self.unfinished(layer)), x, layer.sites, self.row_slots)
        result = self.finish(products, layer, None if layer.rank else residual)
        return result if layer.rank is None else self.sum_ranks(result)

    def logits(self, x: Tensor, head: Linear, norm: Norm | None = None) -> Tensor:
        # A router has logits too, but for all of a step's rows.
        is_head = any(site.kind is SiteKind.HEAD for site in head.sites)
        slots = self.head_slots if is_head else self.row_slots
        x = x if norm is None else self._normed(x, norm, slots, None)
        if not self._has(head):
            return super().logits(x, head)
        return self.finish(self._adapted(super().logits(x, self.unfinished(head)), x, head.sites, slots), head, None)

    def _has(self, layer: Linear) -> bool:
        return bool(layer.sites) and layer.sites[0] in self.table.numbers

    def _adapted(self, y: Tensor, x: Tensor, sites: Sequence[Site], slots: Tensor) -> Tensor:
        return self.adapt(y, x, RowTerms(self.table, sites, slots))

    def _normed(self, x: Tensor, norm: Norm, slots: Tensor, residual: Tensor | None) -> Tensor:
        """A norm's weight and bias are the gain and the shift of a term, in slot 0 too."""
        normalize = super().normalize  # type: ignore[safe-super]
        if (site := norm.site) is None or site not in self.table.numbers:
            return normalize(x, norm, residual)
        if site not in self.unit_norms:
            self.unit_norms[site] = dataclasses.replace(norm, weight=torch.ones_like(norm.weight), bias=None, site=None)
        normed = self._adapted(normalize(x, self.unit_norms[site]), x, [site], slots)
        return normed if residual is None else self.add(normed, residual)


def with_adapters(kernels: Kernels, table: TermTable, buffers: RowBuffers) -> AdaptedKernels:
    """The same backend, for steps in which some row has an adapter. Other steps keep `kernels`, and pay nothing."""
    adapted = cast(AdaptedKernels, copy.copy(kernels))
    adapted.__class__ = _adapted_class(type(kernels))
    adapted.table, adapted.unit_norms = table, {}
    adapted.row_slots, adapted.head_slots = buffers.fields["adapters"], buffers.fields["wanted_adapters"]
    return adapted


@functools.cache
def _adapted_class(backend: type) -> type[AdaptedKernels]:
    return type(f"Adapted{backend.__name__}", (AdaptedKernels, backend), {})
