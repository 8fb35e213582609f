"""What adapters add to a model's operands, and the table in which kernels look that up for each row."""

import struct
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from engine_service.kernels.host_memory import HUGE_PAGE_BYTES
from engine_service.kernels.host_memory import Mapping as HostMapping
from engine_service.kernels.operands import Site

# The outputs that lie together in a term's matrices.
PANEL = 16
MOST_RANK = 512
# The int64 of one entry of the table: `Term` in cpu/native/adapt.h, and the offsets in cuda/adapt.py.
ENTRY_FIELDS = 9
_ALIGNMENT = 64
_TYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


def in_panels(matrix: Tensor) -> Tensor:
    """[outputs, inputs] as [panels, inputs, PANEL], which a kernel reads as one stream."""
    return F.pad(matrix, (0, 0, 0, -len(matrix) % PANEL)).reshape(-1, PANEL, matrix.shape[1]).mT.contiguous()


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
        # For a thread that may be in a step while a slot of that step is filled anew.
        self.lock = threading.Lock()
        self.entries = self._line({}).to(device).repeat(slots, 1, 1)

    def term(self, slot: int, site: Site) -> Term:
        return self._terms.get(slot, {}).get(site) or self._bare.get(site) or Term()

    def fill(self, slot: int, terms: Mapping[Site, Term]) -> None:
        """Any thread may call this, for a slot that no row has. A GPU does it between the steps that it is given."""
        terms = _in_one_piece({site: terms[site] for site in self.sites if site in terms}, self.entries.device)
        line = self._line(terms)
        with self.lock:
            self.entries[slot], self._terms[slot] = line, terms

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


def _in_one_piece(terms: Mapping[Site, Term], device: torch.device) -> dict[Site, Term]:
    """Copies them end to end, so that a CPU streams them from huge pages, and an eviction leaves no gaps."""
    tensors = [tensor for term in terms.values() for tensor in term.tensors if tensor is not None]
    sizes = [tensor.nbytes + -tensor.nbytes % _ALIGNMENT for tensor in tensors]
    if device.type == "cpu" and sum(sizes) >= 2 * HUGE_PAGE_BYTES:
        memory = HostMapping(sum(sizes)).bytes
    else:
        memory = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
    places: Iterator[Tensor] = iter(memory.split(sizes))

    def moved(tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        return next(places)[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)

    return {
        site: Term(moved(term.down), moved(term.up), term.scale, moved(term.gain), moved(term.shift))
        for site, term in terms.items()
    }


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
