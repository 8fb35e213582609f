"""Cuts an adapter's changes to the parts of each module that this rank's operands hold."""

import torch
from torch import Tensor

from engine_service.adapters.changes import Change
from engine_service.adapters.sites import Sites
from engine_service.kernels.interface import Kernels
from engine_service.kernels.operands import Site, SiteKind
from engine_service.kernels.terms import Term, in_panels


def place(changes: dict[str, Change], sites: Sites, kernels: Kernels) -> dict[Site, Term]:
    terms = {}
    for module, own in sites.by_module.items():
        if (change := changes.get(module)) is not None:
            for site in own:
                is_norm = site.kind is SiteKind.NORM
                terms[site] = _of_norm(change, site, sites.bare[site]) if is_norm else _of_part(change, site, kernels)
    return terms


def _of_norm(change: Change, site: Site, bare: Term) -> Term:
    gain = bare.gain if change.gain is None else (change.gain + site.offset) * site.factor
    return Term(gain=gain, shift=bare.shift if change.shift is None else change.shift.contiguous())


def _of_part(change: Change, site: Site, kernels: Kernels) -> Term:
    def own_outputs(whole: Tensor | None) -> Tensor | None:
        return None if whole is None else torch.cat([whole[run.start : run.stop] for run in site.outputs])

    down = own_outputs(change.down) if change.up is None else change.down
    matrices = [None if down is None else down[:, site.inputs.start : site.inputs.stop], own_outputs(change.up)]
    dtype = kernels.term_type(_narrowest([each for each in matrices if each is not None]))
    down, up = (None if each is None else in_panels(each.to(dtype)) for each in matrices)
    return Term(down, up, change.scale, own_outputs(change.gain), own_outputs(change.shift) if site.adds_bias else None)


def _narrowest(matrices: list[Tensor]) -> torch.dtype:
    """That loses no bit. peft widens to float32 what it loads, so an adapter that is saved again may be that wide."""
    for dtype in (torch.bfloat16, torch.float16):
        # One row settles nearly every case.
        if all(torch.equal(part.to(dtype).float(), part.float()) for each in matrices for part in (each[:1], each)):
            return dtype
    return torch.float32
