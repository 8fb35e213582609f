"""The arguments of attention."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from engine_service.kernels.layout import LayerCache
from engine_service.kernels.operands import Norm, check_width
from engine_service.kernels.paging import PagedRows


class UpProjections(NamedTuple):
    """What would make each head's keys and values of a latent cache. They go on its queries and results instead.

    Both are contiguous, in the type of activations.
    """

    # [heads, the part of a query that is not rotated, latent_dim]
    keys: Tensor
    # [heads, latent_dim, a head's result]
    values: Tensor


@dataclass(frozen=True)
class Attention:
    cache: LayerCache
    # With none, it only stores keys and values.
    heads: int
    scale: float
    causal: bool = True
    # Though it is causal, the rows of a bidirectional `Span` see all of that span.
    looks_ahead_in_spans: bool = False
    soft_cap: float = 0.0
    # [heads, 2 * reach + 1], by key index minus query index, plus reach. The outer 16 entries of each
    # side are equal, and stand for all that lie beyond.
    distance_bias: Tensor | None = None
    # float32 [heads]: a score that takes its share of the softmax, and has no value.
    sinks: Tensor | None = None
    # [positions, width]: the cosines of a position's angles, then their sines. It rotates the first `width` entries
    # of a head, or those after the latent ones.
    rotation: Tensor | None = None
    # int32 [width / 2]: whether each angle is that of the row's position in time (0), height (1) or width (2).
    rotation_axes: Tensor | None = None
    # An angle turns two neighbouring entries, and not one in each half.
    rotates_neighbours: bool = False
    query_norm: Norm | None = None
    # Of a latent key, it takes only the latent entries.
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    # The input has no values: its keys, before their norm and rotation, serve as those too.
    keys_as_values: bool = False
    up_projections: UpProjections | None = None
    # The input is queries alone, and they read what an earlier attention of the step has stored in the cache.
    shares_keys: bool = False
    # Cross-attention: the input is queries alone, and they read the rows' source tables.
    reads_source: bool = False

    @property
    def stores(self) -> bool:
        return not (self.shares_keys or self.reads_source)

    @property
    def takes_values(self) -> bool:
        """Whether the input has values after its keys."""
        return self.stores and not (self.keys_as_values or self.cache.latent_dim)

    @property
    def rotated_dim(self) -> int:
        return 0 if self.rotation is None else self.rotation.shape[1]

    @property
    def query_dim(self) -> int:
        """Of a head in the input."""
        if self.up_projections is None:
            return self.cache.head_dim
        return self.up_projections.keys.shape[1] + self.cache.head_dim - self.cache.latent_dim

    @property
    def result_dim(self) -> int:
        return self.cache.value_dim if self.up_projections is None else self.up_projections.values.shape[2]

    @property
    def input_width(self) -> int:
        stored_heads = (self.stores + self.takes_values) * self.cache.kv_heads
        return self.heads * self.query_dim + stored_heads * self.cache.head_dim

    @property
    def output_width(self) -> int:
        return self.heads * self.result_dim

    def check(self, qkv: Tensor) -> None:
        """Raises ValueError where widths do not match."""
        cache = self.cache
        check_width(qkv, self.input_width)
        for norm in (self.query_norm, self.key_norm, self.value_norm):
            check_width(None if norm is None else norm.weight, cache.value_dim)
        check_width(self.sinks, self.heads)
        check_width(self.rotation_axes, self.rotated_dim // 2)
        if cache.window < 0:
            raise ValueError(f"a sliding_window cannot be {cache.window}")
        if self.heads % cache.kv_heads:
            raise ValueError(f"{self.heads} heads cannot share {cache.kv_heads} KV heads evenly")
        if self.rotated_dim > (rotatable := cache.head_dim - cache.latent_dim):
            raise ValueError(f"a rotation of {self.rotated_dim} values is given heads of {rotatable}")
        if self.up_projections is not None:
            keys, values = self.up_projections
            if not (len(keys), keys.shape[2]) == values.shape[:2] == (self.heads, cache.latent_dim):
                raise ValueError(f"the projections of {self.heads} heads do not fit a latent of {cache.latent_dim}")

    def tables_of(self, rows: PagedRows) -> tuple[Tensor, Tensor]:
        """For each row: where the table that it reads starts, and how many keys that holds."""
        if self.reads_source:
            return rows.source_starts, rows.source_lengths
        return rows.starts_of(self.cache), rows.lengths

    def key_ends_of(self, rows: PagedRows) -> Tensor | None:
        """None if `causal` alone says where each row's keys end."""
        return rows.key_ends if self.looks_ahead_in_spans else None
