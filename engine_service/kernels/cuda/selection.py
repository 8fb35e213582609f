"""Selection on a GPU: penalties from tallies that stay on the device, and cuts that are found without a sort."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_service.device.selector import Selector
from engine_service.device.tally import Penalized, Tally
from engine_service.device.transfer import upload

_BLOCK = 2048
# Each pass over a row narrows the range that holds its cut this many times.
_PIVOTS = 8
_LEAST_TALLY = 1024


class CudaSelector(Selector):
    answers_late = True

    def penalize(self, scores: Tensor, rows: list[Penalized]) -> None:
        tallies = upload(np.array([(row, *_brought_up_to_date(tally, scores)) for row, tally, _ in rows]), scores)
        amounts = upload(np.array([penalties for _, _, penalties in rows], np.float64), scores, torch.float64)
        penalize_kernel[(len(rows),)](scores, tallies, amounts, scores.shape[1], BLOCK=_BLOCK // 2)

    def cut_tail(self, scores: Tensor, masses: list[float], keep: list[int]) -> None:
        if max(keep) > 1:
            return super().cut_tail(scores, masses, keep)
        _launch_cut(scores, masses, typical=False)

    def keep_typical(self, scores: Tensor, masses: list[float], keep: list[int]) -> None:
        if max(keep) > 1:
            return super().keep_typical(scores, masses, keep)
        _launch_cut(scores, masses, typical=True)

    def _running_sums(self, probabilities: Tensor) -> Tensor:
        """A GPU adds in an order that follows the number of rows. Whole numbers in float64 add up alike in any."""
        return (probabilities * 2.0**48).floor_().cumsum(-1, dtype=torch.float64)


def _brought_up_to_date(tally: Tally, beside: Tensor) -> tuple[int, int, int, int, int]:
    """Where its copy is, how long it is, and the one entry that the kernel is to change: its place, token and count."""
    entries, place, additions = tally.entries, tally.last_place, tally.additions
    tally.additions = 0
    if tally.on_device is None or additions > 1 or len(entries) > len(tally.on_device):
        with_room = np.zeros(max(2 * len(entries), _LEAST_TALLY), np.int32)
        with_room[: len(entries)] = entries
        tally.on_device = upload(with_room, beside, torch.int32)
    change = (place, entries[place], entries[place + 1]) if additions else (-1, 0, 0)
    return tally.on_device.data_ptr(), len(entries), *change


def _launch_cut(scores: Tensor, masses: list[float], *, typical: bool) -> None:
    limits = upload(masses, scores, torch.float32)
    cut_kernel[(len(scores),)](
        scores, limits, scores.shape[1], TYPICAL=typical, BLOCK=_BLOCK, PIVOTS=_PIVOTS, num_warps=16
    )


@triton.jit
def penalize_kernel(
    scores: tl.tensor, tallies: tl.tensor, amounts: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    tally, amount = tallies + 6 * tl.program_id(0), amounts + 3 * tl.program_id(0)
    row = scores + tl.load(tally) * width
    entries, length = tl.load(tally + 1).to(tl.pointer_type(tl.int32)), tl.load(tally + 2).to(tl.int32)
    changed, new_token, new_count = tl.load(tally + 3), tl.load(tally + 4).to(tl.int32), tl.load(tally + 5).to(tl.int32)
    repetition, presence, frequency = tl.load(amount).to(tl.float32), tl.load(amount + 1), tl.load(amount + 2)
    for first in range(0, length, 2 * BLOCK):
        places = first + 2 * tl.arange(0, BLOCK)
        inside, is_new = places < length, places == changed
        tokens = tl.where(is_new, new_token, tl.load(entries + places, inside, -1))
        counts = tl.where(is_new, new_count, tl.load(entries + places + 1, inside, 0))
        tl.store(entries + places, tokens, is_new)
        tl.store(entries + places + 1, counts, is_new)
        known = (tokens >= 0) & (tokens < width)
        found = tl.load(row + tokens, known, 0.0)
        penalized = tl.where(found < 0, found * repetition, tl.math.div_rn(found, repetition))
        losses = tl.where(counts > 0, presence + frequency * counts.to(tl.float64), 0.0)
        tl.store(row + tokens, penalized - losses.to(tl.float32), known)


@triton.jit
def _scores_at(row: tl.tensor, places: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.load(row + places, places < width, -float("inf"))


@triton.jit
def _keys(found: tl.tensor, peak: tl.tensor, mean: tl.tensor, TYPICAL: tl.constexpr) -> tl.tensor:
    """Integers in the order that probabilities are added in: of the scores, or of their distances from the entropy."""
    values = tl.abs(found - peak - mean) if TYPICAL else found
    magnitudes = tl.abs(values).to(tl.int32, bitcast=True)
    return tl.where(values < 0, -magnitudes, magnitudes)


@triton.jit
def cut_kernel(
    scores: tl.tensor,
    limits: tl.tensor,
    width: tl.tensor,
    TYPICAL: tl.constexpr,
    BLOCK: tl.constexpr,
    PIVOTS: tl.constexpr,
) -> None:
    row, lanes = scores + tl.program_id(0).to(tl.int64) * width, tl.arange(0, BLOCK)
    peaks = tl.full([BLOCK], -float("inf"), tl.float32)
    for first in range(0, width, BLOCK):
        peaks = tl.maximum(peaks, _scores_at(row, first + lanes, width))
    peak = tl.max(peaks, 0)
    totals, moments = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for first in range(0, width, BLOCK):
        below_peak = _scores_at(row, first + lanes, width) - peak
        weights = tl.exp(below_peak)
        totals += weights
        moments += weights * tl.where(weights > 0, below_peak, 0.0)
    total = tl.sum(totals, 0)
    # It is NaN for a row with a NaN or with no token, which is left as it is.
    if total > 0:
        mean, limit = tl.sum(moments, 0) / total, tl.load(limits + tl.program_id(0)) * total
        edge, before = _crossing(row, width, peak, mean, limit, TYPICAL, BLOCK, PIVOTS)
        if TYPICAL:
            for first in range(0, width, BLOCK):
                places = first + lanes
                removed = _keys(_scores_at(row, places, width), peak, mean, TYPICAL) > edge
                tl.store(row + places, -float("inf"), removed & (places < width))
        else:
            _remove_tail(row, width, peak, edge, limit - before, BLOCK)


@triton.jit
def _crossing(
    row: tl.tensor,
    width: tl.tensor,
    peak: tl.tensor,
    mean: tl.tensor,
    limit: tl.tensor,
    TYPICAL: tl.constexpr,
    BLOCK: tl.constexpr,
    PIVOTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The lowest key at which the sum of weights passes the limit, or else the highest; and the sum below that key."""
    lanes, steps = tl.arange(0, BLOCK), tl.arange(0, PIVOTS)
    lows, highs = tl.full([BLOCK], 2**31 - 1, tl.int32), tl.full([BLOCK], 1 - 2**31, tl.int32)
    for first in range(0, width, BLOCK):
        found = _scores_at(row, first + lanes, width)
        keys, counts = _keys(found, peak, mean, TYPICAL), tl.exp(found - peak) > 0
        lows, highs = tl.where(counts, tl.minimum(lows, keys), lows), tl.where(counts, tl.maximum(highs, keys), highs)
    low, high = tl.min(lows, 0).to(tl.int64), tl.max(highs, 0).to(tl.int64)
    before = tl.zeros([], tl.float32)
    while low < high:
        pivots = low + (high - low) * (steps + 1) // (PIVOTS + 1)
        sums = tl.zeros([PIVOTS, BLOCK], tl.float32)
        for first in range(0, width, BLOCK):
            found = _scores_at(row, first + lanes, width)
            reached = _keys(found, peak, mean, TYPICAL)[None, :] <= pivots.to(tl.int32)[:, None]
            sums += tl.where(reached, tl.exp(found - peak)[None, :], 0.0)
        masses = tl.sum(sums, 1)
        passes = masses >= limit if TYPICAL else masses > limit
        high = tl.min(tl.where(passes, pivots, high), 0)
        low = tl.max(tl.where(passes, low, pivots + 1), 0)
        before = tl.max(tl.where(passes, before, masses), 0)
    return high.to(tl.int32), before


@triton.jit
def _remove_tail(
    row: tl.tensor, width: tl.tensor, peak: tl.tensor, edge: tl.tensor, room: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Removes the keys below the edge, and as many of the first at the edge as fit in `room`, but never them all."""
    lanes, ties = tl.arange(0, BLOCK), tl.zeros([BLOCK], tl.int32)
    for first in range(0, width, BLOCK):
        ties += (_keys(_scores_at(row, first + lanes, width), peak, 0.0, False) == edge).to(tl.int32)
    all_ties, earlier = tl.sum(ties, 0), tl.zeros([], tl.int32)
    for first in range(0, width, BLOCK):
        places = first + lanes
        found = _scores_at(row, places, width)
        keys = _keys(found, peak, 0.0, False)
        tied = (keys == edge).to(tl.int32)
        number = earlier + tl.cumsum(tied, 0)
        fits = (keys == edge) & (number < all_ties) & (number * tl.exp(found - peak) <= room)
        tl.store(row + places, -float("inf"), ((keys < edge) | fits) & (places < width))
        earlier += tl.sum(tied, 0)
