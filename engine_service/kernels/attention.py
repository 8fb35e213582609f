"""The arguments of attention."""

from dataclasses import dataclass

from torch import Tensor

from engine_service.kernels.layout import LayerCache
from engine_service.kernels.operands import Norm, check_width
from engine_service.kernels.paging import PagedRows


@dataclass(frozen=True)
class Attention:
    cache: LayerCache
    heads: int
    scale: float
    causal: bool = True
    soft_cap: float = 0.0
    # [heads, 2 * reach + 1], by key index minus query index, plus reach. The outer 16 entries of each
    # side are equal, and stand for all that lie beyond.
    distance_bias: Tensor | None = None
    # [positions, head_dim]: the cosines of a position's angles, then their sines.
    rotation: Tensor | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    # Cross-attention: the input is queries alone, and they read the rows' source tables.
    reads_source: bool = False

    @property
    def input_width(self) -> int:
        return (self.heads + (0 if self.reads_source else 2 * self.cache.kv_heads)) * self.cache.head_dim

    @property
    def output_width(self) -> int:
        return self.heads * self.cache.head_dim

    def check(self, qkv: Tensor) -> None:
        """Raises ValueError where widths do not match."""
        check_width(qkv, self.input_width)
        for norm in (self.query_norm, self.key_norm):
            check_width(None if norm is None else norm.weight, self.cache.head_dim)

    def tables_of(self, rows: PagedRows) -> tuple[Tensor, Tensor]:
        """For each row: where the table that it reads starts, and how many keys that holds."""
        if self.reads_source:
            return rows.source_starts, rows.source_lengths
        return rows.starts_of(self.cache), rows.lengths
