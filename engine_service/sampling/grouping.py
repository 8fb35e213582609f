"""Takes a batch of logits through every processor, to groups of rows that tokens can be chosen from alike."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from engine_service.device.reductions import top
from engine_service.device.selector import Selector
from engine_service.device.transfer import rows_at, upload
from engine_service.request.draws import TorchDraws
from engine_service.request.work import Rank
from engine_service.sampling import warping
from engine_service.sampling.item import Item
from engine_service.sampling.processing import apply_guidance, apply_processors

# Sampling under top-k works on this many candidates a row, or a multiple of it, in place of the vocabulary.
_NARROW_STEP = 64


@dataclass
class Group:
    items: list[Item]
    # The items' rows, one after another.
    scores: Tensor
    # The token of each column, if the rows were narrowed.
    tokens: Tensor | None = None

    @property
    def samples(self) -> bool:
        return bool(self.items[0].work.request.options.samples)

    def use_up_draws(self) -> None:
        if self.samples:
            for item in self.items:
                item.work.request.draws.use_up()

    def token_at(self, columns: Tensor) -> Tensor:
        return columns if self.tokens is None else self.tokens.gather(1, columns)

    def spans(self) -> list[tuple[Item, slice]]:
        """Each item with its rows in this group."""
        result, start = [], 0
        for item in self.items:
            result.append((item, slice(start, start + item.count)))
            start += item.count
        return result


def _rows_of(batch: Tensor, items: list[Item]) -> Tensor:
    """May be a view of the batch."""
    if items[-1].end - items[0].start == sum(item.count for item in items):
        return batch[items[0].start : items[-1].end]
    return rows_at(batch, [row for item in items for row in range(item.start, item.end)])


def process_in_place(items: list[Item], selector: Selector) -> None:
    """Spares a copy of the batch, which costs more than the processors do. The items' logits are of one tensor."""
    for item in items:
        item.start, item.end, item.is_processed = item.first, item.first + item.count, True
    apply_processors(items[0].logits, items, selector)


def process(logits: Tensor, items: list[Item], selector: Selector, *, ranked: bool) -> list[Group]:
    """All the items of a group sample, or none does; and all draw as torch does, or none."""
    edited = [
        item
        for item in items
        if (item.work.request.edits_scores and not item.is_processed)
        or item.negative is not None
        or (ranked and isinstance(item.work, Rank) and item.work.bias)
    ]
    scores = logits.log_softmax(-1) if ranked else logits.clone() if edited else logits
    if edited:
        apply_guidance(scores, edited)
        apply_processors(scores, edited, selector)

    kinds: defaultdict[tuple[bool, bool, int], list[Item]] = defaultdict(list)
    for item in items:
        request = item.work.request
        if request.options.samples:
            # Whether a row can be narrowed depends on its ties, and a device that answers late cannot be asked.
            width = scores.shape[1] if selector.answers_late else _width(item, scores.shape[1])
            kinds[True, isinstance(request.draws, TorchDraws), width].append(item)
        else:
            kinds[False, False, 0].append(item)
    groups = []
    for (samples, _, width), members in kinds.items():
        rows = scores if len(kinds) == 1 else _rows_of(scores, members)
        groups += _warp(rows, members, width, selector) if samples else [Group(members, rows)]
    for group in groups:
        _renormalize(group)
    return groups


def _plain_row(item: Item) -> warping.Row:
    """As each of its rows is before XTC's draws."""
    options = item.work.request.options
    return warping.Row(options, keep=max(len(options.eos_token_id), 1) + 1 if isinstance(item.work, Rank) else 1)


def _warp_rows(item: Item) -> list[warping.Row]:
    row, draws = _plain_row(item), item.work.request.draws
    if not (chance := row.options.xtc_probability):
        return [row] * item.count
    return [row._replace(excludes_top=draws.happens(*place, chance)) for place in item.places()]


def _width(item: Item, vocab_size: int) -> int:
    """It depends on the request alone, so that its sums round alike in any batch."""
    request = item.work.request
    top_k = _plain_row(item).top_k
    width = (top_k // _NARROW_STEP + 1) * _NARROW_STEP
    return width if top_k and 4 * width <= vocab_size and not isinstance(request.draws, TorchDraws) else vocab_size


def _warp(scores: Tensor, items: list[Item], width: int, selector: Selector) -> list[Group]:
    rows_of = {item: _warp_rows(item) for item in items}
    rows = [row for own in rows_of.values() for row in own]
    whole = Group(items, warping.temper(scores, rows))
    groups = [whole] if width == scores.shape[1] else _narrow(whole, rows, width)
    for group in groups:
        warping.truncate(group.scores, [row for item in group.items for row in rows_of[item]], selector)
    return groups


def _narrow(whole: Group, rows: list[warping.Row], width: int) -> list[Group]:
    values, tokens = top(whole.scores, width)
    in_id_order, order = tokens.sort()
    narrow = Group(whole.items, values.gather(1, order), in_id_order)
    # Top-k keeps every score that ties with the k-th. If those run past the candidates, the item stays whole.
    array = values.numpy()
    tied = (array[range(len(rows)), [row.top_k - 1 for row in rows]] == array[:, -1]) & (array[:, -1] > -torch.inf)
    if not tied.any():
        return [narrow]
    return [
        Group([item], whole.scores[span]) if tied[span].any() else Group([item], narrow.scores[span], in_id_order[span])
        for item, span in whole.spans()
    ]


def _renormalize(group: Group) -> None:
    if any(item.work.request.options.renormalize_logits for item in group.items):
        spans = (span for item, span in group.spans() if item.work.request.options.renormalize_logits)
        rows = upload([row for span in spans for row in range(span.start, span.stop)], group.scores)
        # A beam with no token left stays that way, rather than becoming NaN.
        scores, group.scores = group.scores[rows], group.scores.clone()
        group.scores[rows] = torch.where(scores == -torch.inf, scores, scores.log_softmax(-1))
