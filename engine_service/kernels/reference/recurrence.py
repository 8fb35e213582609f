"""Convolutions and scans, a row at a time."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from engine_service.kernels.layout import LayerState
from engine_service.kernels.paging import PagedRows
from engine_service.kernels.recurrence import Convolution, Rule, Scan
from engine_service.kernels.reference.rowwise import ACTIVATIONS, normalize

# From a row and the state before it, as [pieces, piece_floats]: its result, and the state after it.
_Advance = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def convolve(x: Tensor, convolution: Convolution, rows: PagedRows) -> Tensor:
    channels, run = convolution.channels, convolution.piece_channels

    def advance(row: Tensor, pieces: Tensor) -> tuple[Tensor, Tensor]:
        history = pieces.unflatten(1, (-1, run)).transpose(0, 1).flatten(1)
        latest = torch.cat([history, F.pad(row[None, :channels], (0, history.shape[1] - channels))])
        y = (latest[:, :channels] * convolution.weight).sum(0)
        y = ACTIVATIONS[convolution.activation](y if convolution.bias is None else y + convolution.bias)
        return torch.cat([y, row[channels:]]), latest[1:].unflatten(1, (-1, run)).transpose(0, 1).flatten(1)

    return _run(x, advance, convolution.state, rows)


def scan(x: Tensor, scan: Scan, rows: PagedRows) -> Tensor:
    def advance(row: Tensor, pieces: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v, gate, step, strength = row.split(scan.input_widths)
        q, k = (each.view(scan.groups, -1).repeat_interleave(scan.heads // scan.groups, 0) for each in (q, k))
        v, gate = v.view(scan.heads, -1), gate.view(scan.heads, -1)
        step = F.softplus(step + scan.step_bias).clamp(*scan.step_limits)
        padded = pieces.unflatten(1, (scan.key_dim, -1)) * (scan.rate * step).exp()[:, None, None]
        state = padded[..., : scan.value_dim]
        if scan.rule is Rule.DELTA:
            q, k = _unit(q) * scan.key_dim**-0.5, _unit(k)
            update = strength.sigmoid()[:, None] * (v - torch.einsum("hkv,hk->hv", state, k))
        else:
            update = step[:, None] * v
        state += k[:, :, None] * update[:, None]
        y = torch.einsum("hkv,hk->hv", state, q)
        y = y if scan.skip is None else y + scan.skip[:, None] * v
        y = y if scan.norm is None else normalize(y, scan.norm)
        return (y * F.silu(gate)).flatten(), padded.flatten(1)

    return _run(x, advance, scan.state, rows)


def _unit(heads: Tensor) -> Tensor:
    return heads * torch.rsqrt(heads.square().sum(-1, keepdim=True) + 1e-6)


def _run(x: Tensor, advance: _Advance, state: LayerState, rows: PagedRows) -> Tensor:
    def views(slot: int) -> list[Tensor]:
        places = rows.layout.state_places[state]
        return [
            rows.pool[rows.tables[slot + block], at : at + state.piece_bytes].view(torch.float32)
            for block, at in places
        ]

    results, blank = [], torch.zeros(state.pieces, state.piece_floats, device=x.device)
    pieces = blank
    fields = (field.tolist() for field in (rows.run_lengths, rows.state_reads, rows.state_writes))
    for row, starts_run, read, write in zip(x.float(), *fields, strict=True):
        if starts_run:
            pieces = blank if read < 0 else torch.stack(views(read))
        result, pieces = advance(row, pieces)
        results.append(result)
        if write >= 0:
            for view, piece in zip(views(write), pieces, strict=True):
                view.copy_(piece)
    return torch.stack(results).to(x.dtype)
