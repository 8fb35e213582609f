"""`Kernels.adapt` on random terms, at odd widths."""

import torch

from engine_service.kernels.operands import Site, SiteKind
from engine_service.kernels.terms import RowTerms, Term, TermTable, in_panels

_INPUTS = 301
# The kind of each operand, and the outputs of its sites.
TERM_CASES = {
    "projection": (SiteKind.PROJECTION, [135, 21]),
    "embedding": (SiteKind.EMBEDDING, [37]),
    "norm": (SiteKind.NORM, [139]),
}
# By slot. A rank of None stands for a whole new weight. Slot 5 is never filled.
_ADAPTERS = {
    1: {"rank": 3, "dtype": torch.float32},
    2: {"rank": 35, "dtype": torch.bfloat16, "vectors": ("gain", "shift")},
    3: {"rank": None, "dtype": torch.float16, "vectors": ("shift",)},
    4: {"rank": 0, "dtype": torch.float32, "vectors": ("gain",)},
}


def _term(kernels, site, draw, rank, dtype, vectors=()):
    def matrix(*shape):
        return in_panels((draw(*shape) / shape[1] ** 0.5).to(dtype).to(kernels.term_type(dtype)))

    parts = {name: draw(site.width) for name in vectors}
    if site.kind is not SiteKind.NORM and rank is None:
        parts["down"] = matrix(site.width, _INPUTS)
    elif site.kind is not SiteKind.NORM and rank:
        parts |= {"down": matrix(rank, _INPUTS), "up": matrix(site.width, rank), "scale": 0.7}
    return Term(**parts)


def run_terms(kernels, case, slots, rows=slice(None)):
    """Gives the results of these `rows` of a step whose rows have these slots."""
    (kind, widths), generator = TERM_CASES[case], torch.Generator().manual_seed(0)

    def draw(*shape):
        return torch.randn(shape, generator=generator)

    earlier, sites = [Site.whole(kind, "", 5, 5)], [Site.whole(kind, "", width, _INPUTS) for width in widths]
    table = TermTable([earlier, sites], {}, 6, kernels.device)
    for slot, adapter in _ADAPTERS.items():
        # The second slot leaves the first of two sites alone.
        table.fill(slot, {site: _term(kernels, site, draw, **adapter) for site in sites[-1 if slot == 2 else 0 :]})
    y, x = (draw(len(slots), width).to(kernels.device, kernels.dtype) for width in (sum(widths), _INPUTS))
    if kind is SiteKind.EMBEDDING:
        x = torch.randint(_INPUTS, (len(slots),), generator=generator, dtype=torch.int32).to(kernels.device)
    own_slots = torch.tensor(slots[rows], dtype=torch.int32, device=kernels.device)
    return kernels.adapt(y[rows].clone(), x[rows], RowTerms(table, sites, own_slots)).float().cpu()
