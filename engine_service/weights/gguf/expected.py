"""How a GGUF file's tensor may differ from that of transformers."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.intp]
# Gives the place in the file of each of these rows or columns of transformers'.
Order = Callable[[Indices], Indices]


class Expected(NamedTuple):
    # As stored.
    shape: tuple[int, ...]
    is_optional: bool = False
    row_order: Order | None = None
    column_order: Order | None = None
    # Some norms are stored with the 1 that their layers add to them.
    has_one_added: bool = False
    # A rate of decay is stored as -exp(A_log).
    is_rate: bool = False
    # transformers holds a convolution as [channels, 1, taps].
    is_convolution: bool = False
    # transformers holds GPT-2's projections as [inputs, outputs].
    is_transposed: bool = False

    @property
    def can_stay_quantized(self) -> bool:
        return len(self.shape) > 1 and not self.is_convolution


# By transformers' names.
Tensors = dict[str, Expected]


def interleaved(head_dim: int) -> Order:
    """A head's rows alternate between the two halves that transformers rotates."""

    def places(rows: Indices) -> Indices:
        head, row = np.divmod(rows, head_dim)
        half, pair = np.divmod(row, head_dim // 2)
        return np.asarray(head * head_dim + 2 * pair + half)

    return places


def tiled(groups: int, heads: int, head_dim: int, start: int = 0) -> Order | None:
    """From `start` on, the groups take turns to give a head. In transformers, each group's heads lie together."""

    def places(rows: Indices) -> Indices:
        head, row = np.divmod(rows - start, head_dim)
        group, turn = np.divmod(head, heads // groups)
        return np.where(rows < start, rows, start + (turn * groups + group) * head_dim + row)

    return None if groups in (1, heads) else places
