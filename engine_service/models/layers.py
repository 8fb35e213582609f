"""The sublayers that the families are assembled from."""

from dataclasses import dataclass

from torch import Tensor

from engine_service.kernels.interface import Attention, Kernels, Linear, Norm
from engine_service.kernels.paging import PagedRows


@dataclass(frozen=True)
class Sublayer:
    """x + outer(inner(x)), with attention between the two if there is any, and a norm before or after."""

    norm: Norm
    inner: Linear
    outer: Linear
    attention: Attention | None = None
    norm_first: bool = True


def run_sublayers(kernels: Kernels, sublayers: list[Sublayer], hidden: Tensor, rows: PagedRows) -> Tensor:
    for sublayer in sublayers:
        inner = kernels.linear(hidden, sublayer.inner, sublayer.norm if sublayer.norm_first else None)
        if sublayer.attention is not None:
            inner = kernels.paged_attention(inner, sublayer.attention, rows)
        hidden = kernels.linear(inner, sublayer.outer, residual=hidden)
        if not sublayer.norm_first:
            hidden = kernels.normalize(hidden, sublayer.norm)
    return hidden
