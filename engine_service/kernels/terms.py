"""What adapters add to a model's operands, and the table in which kernels look that up for each row."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from engine_service.kernels.operands import Site

# The outputs that lie together in a term's matrices.
PANEL = 16
MOST_RANK = 512
# The int64 of one entry of the table: `Term` in cpu/native/adapt.h, and the offsets in cuda/adapt.py.
ENTRY_FIELDS = 9
_TYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


def in_panels(matrix: Tensor) -> Tensor:
    """[outputs, inputs] as [panels, inputs, PANEL], which a kernel reads as one stream."""
    return F.pad(matrix, (0, 0, 0, -len(matrix) % PANEL)).unflatten(0, (-1, PANEL)).mT.contiguous()


@dataclass(frozen=True)
class Term:
    """Makes a site's result y into (y + scale * up @ down @ x) * gain + shift. Any part may be missing.

    With no `up`, down @ x takes the place of y. The matrices are `in_panels`, of one type. The vectors are float32.
    """

    down: Tensor | None = None
    up: Tensor | None = None
    scale: float = 1.0
    gain: Tensor | None = None
    shift: Tensor | None = None

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.down, self.up, self.gain, self.shift

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors if tensor is not None)

    def to(self, device: torch.device) -> "Term":
        down, up, gain, shift = (None if tensor is None else tensor.to(device) for tensor in self.tensors)
        return Term(down, up, self.scale, gain, shift)


class TermTable:
    """A line for each slot, with an entry for each site. Its address never changes, so compiled steps stay valid.

    An entry holds addresses, so an adapter takes only the memory of its own tensors. Slot 0 is the bare model.
    """

    def __init__(
        self, operands: Sequence[Sequence[Site]], bare: Mapping[Site, Term], slots: int, device: torch.device
    ) -> None:
        """`operands` has the sites of each operand. `bare` has the terms of a slot that gives none of its own."""
        self.sites = [site for sites in operands for site in sites]
        self.numbers = {site: number for number, site in enumerate(self.sites)}
        self.first_outputs = {
            site: sum(earlier.width for earlier in sites[:place])
            for sites in operands
            for place, site in enumerate(sites)
        }
        self._bare = bare
        # Keeps alive the tensors that the entries point to.
        self._terms: dict[int, Mapping[Site, Term]] = {}
        self.entries = self._line({}).to(device).repeat(slots, 1, 1)

    def term(self, slot: int, site: Site) -> Term:
        return self._terms.get(slot, {}).get(site) or self._bare.get(site) or Term()

    def fill(self, slot: int, terms: Mapping[Site, Term]) -> None:
        """Any thread may call this, for a slot that no row has. A GPU does it between the steps that it is given."""
        terms = {site: term.to(self.entries.device) for site, term in terms.items()}
        self.entries[slot] = self._line(terms)
        self._terms[slot] = terms

    def _line(self, terms: Mapping[Site, Term]) -> Tensor:
        entries = []
        for site in self.sites:
            term = terms.get(site) or self._bare.get(site) or Term()
            addresses = [0 if tensor is None else tensor.data_ptr() for tensor in term.tensors]
            rank = 0 if term.up is None else term.up.shape[1]
            type_code = 0 if term.down is None else _TYPE_CODES[term.down.dtype]
            (scale_bits,) = struct.unpack("q", struct.pack("d", term.scale))
            entries.append([*addresses, rank, type_code, scale_bits, self.first_outputs[site], site.width])
        return torch.tensor(entries, dtype=torch.int64).view(-1, ENTRY_FIELDS)


class RowTerms(NamedTuple):
    """The terms of one operand, for each row of a step."""

    table: TermTable
    # They are neighbours in the table.
    sites: Sequence[Site]
    # int32: each row's slot. It may go on past the last row.
    slots: Tensor

    @property
    def entries(self) -> Tensor:
        """int64 [slots, sites, ENTRY_FIELDS]."""
        first = self.table.numbers[self.sites[0]]
        return self.table.entries[:, first : first + len(self.sites)]
