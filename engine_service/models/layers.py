"""The sublayers that the families are assembled from."""

from dataclasses import dataclass

from torch import Tensor

from engine_service.kernels.interface import Attention, Kernels, Linear, Norm
from engine_service.kernels.paging import PagedRows
from engine_service.weights.reader import Shard


@dataclass(frozen=True)
class Sublayer:
    """x + outer(inner(x)), with attention between the two if there is any, and a norm before or after."""

    norm: Norm
    inner: Linear
    outer: Linear
    attention: Attention | None = None
    norm_first: bool = True

    def fits(self, width: int) -> bool:
        given = taken = self.outer.in_features
        if (attention := self.attention) is not None:
            taken = attention.heads * attention.head_dim
            given = taken + (0 if attention.reads_source else 2 * attention.kv_heads * attention.head_dim)
        shapes = len(self.norm.weight), self.inner.in_features, self.outer.out_features
        return shapes == (width,) * 3 and (self.inner.out_features, self.outer.in_features) == (given, taken)


def run_sublayers(kernels: Kernels, shard: Shard, sublayers: list[Sublayer], hidden: Tensor, rows: PagedRows) -> Tensor:
    for sublayer in sublayers:
        inner = kernels.linear(hidden, sublayer.inner, sublayer.norm if sublayer.norm_first else None)
        if sublayer.attention is not None:
            inner = kernels.paged_attention(inner, sublayer.attention, rows)
        hidden = kernels.linear(inner, sublayer.outer, residual=None if shard.rank else hidden)
        if shard.ranks > 1:
            hidden = kernels.sum_ranks(hidden)
        if not sublayer.norm_first:
            hidden = kernels.normalize(hidden, sublayer.norm)
    return hidden
