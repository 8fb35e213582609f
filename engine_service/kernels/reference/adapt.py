"""Adapters' terms."""

from torch import Tensor

from engine_service.kernels.terms import RowTerms


def adapt(y: Tensor, x: Tensor, terms: RowTerms) -> Tensor:
    table, slots = terms.table, terms.slots[: len(y)]
    for slot in slots.unique().tolist():
        rows = slots == slot
        for site in terms.sites:
            term, first = table.term(slot, site), table.first_outputs[site]
            result = y[rows, first : first + site.width].float()
            if term.down is not None and term.up is not None:
                low = _product(x[rows], term.down, term.up.shape[1])
                result = result + term.scale * _product(low, term.up, site.width)
            elif term.down is not None:
                result = _product(x[rows], term.down, site.width)
            result = result if term.gain is None else result * term.gain
            result = result if term.shift is None else result + term.shift
            y[rows, first : first + site.width] = result.to(y.dtype)
    return y


def _product(x: Tensor, panels: Tensor, outputs: int) -> Tensor:
    by_input = panels.transpose(0, 1)
    if not x.is_floating_point():
        return by_input[x].flatten(1)[:, :outputs].float()
    return x.float() @ by_input.flatten(1)[:, :outputs].float()
