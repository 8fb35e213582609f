"""Applies the logits processors that come before sampling, in transformers' order, to all requests at once."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine_service.device.selector import Selector
from engine_service.device.tally import Penalized
from engine_service.device.transfer import column_of, rows_at, upload
from engine_service.request.past import Past
from engine_service.request.request import LogitsProcessor, Request
from engine_service.request.rules import Tokens
from engine_service.request.work import Rank
from engine_service.sampling.item import Item

# A longer list is applied to its row by itself, since gathering would copy it for each row.
_MOST_GATHERED = 512


class _Edits:
    """Changes to scattered entries, gathered so that one indexing operation makes them all."""

    def __init__(self, scores: Tensor) -> None:
        self._scores, self._width = scores, scores.shape[1]
        self._places: list[int] = []
        self._values: list[float] = []
        self._long: list[tuple[int, Tokens, Any]] = []

    def note(self, row: int, tokens: Tokens, values: Any = 0.0) -> None:
        """`values` is one for all the tokens, or an array with one for each."""
        if len(tokens) > _MOST_GATHERED:
            self._long.append((row, tokens, values))
        elif len(tokens):
            first = row * self._width
            self._places += [first + token for token in (tokens.tolist() if isinstance(tokens, np.ndarray) else tokens)]
            self._values += values.tolist() if isinstance(values, np.ndarray) else [values] * len(tokens)

    def apply(self, change: Callable[[Tensor, Tensor], Tensor]) -> None:
        """`change` gets the entries and their values. A token that one note has twice changes once."""
        if self._places:
            self._change(self._scores.view(-1), self._places, self._values, change)
        for row, tokens, values in self._long:
            self._change(self._scores[row], tokens, values, change)

    @staticmethod
    def _change(scores: Tensor, places: Tokens, values: Any, change: Callable[[Tensor, Tensor], Tensor]) -> None:
        index = upload(np.asarray(places), scores)
        scores[index] = change(scores.index_select(0, index), upload(np.asarray(values), scores, torch.float32))


def _forbid(scores: Tensor, _: Tensor) -> Tensor:
    return torch.full_like(scores, -torch.inf)


def _grow(scores: Tensor, growth: Tensor) -> Tensor:
    return torch.where(scores.isfinite(), scores + scores.abs() * growth, scores)


def apply_guidance(scores: Tensor, items: list[Item]) -> None:
    guided = [(item, item.negative) for item in items if item.negative is not None]
    if guided:
        rows = [row for item, _ in guided for row in range(item.start, item.end)]
        scales = [item.work.request.options.guidance_scale for item, _ in guided for _ in range(item.count)]
        negative, places = torch.cat([logits for _, logits in guided]).log_softmax(-1), upload(rows, scores)
        scores[places] = column_of(scales, scores) * (scores[places].log_softmax(-1) - negative) + negative


class _Changes:
    """What the rules of all requests do to a batch of scores."""

    def __init__(self, scores: Tensor) -> None:
        self._scores = scores
        self._extra, self._biases, self._dry, self._banned, self._forced, self._growth, self._suppressed = (
            _Edits(scores) for _ in range(7)
        )
        self._source: list[Penalized] = []
        self._penalized: list[Penalized] = []
        self._forced_rows: list[int] = []
        self._repaired_rows: list[int] = []

    def note(self, item: Item) -> None:
        work, rules = item.work, item.work.request.rules
        if isinstance(work, Rank) and work.bias:
            tokens, values = np.array(list(work.bias)), np.array(list(work.bias.values()))
            for row in range(item.start, item.end):
                self._extra.note(row, tokens, values)
        if not rules.are_active:
            return
        for row, branch in enumerate(work.branches, item.start):
            past = rules.past_of(branch)
            if past.tally is not None:
                self._penalized.append((row, past.tally, rules.penalties))
            for ngrams in past.ngrams:
                self._banned.note(row, ngrams.banned(past.history))
            if rules.has_others:
                self._note_others(row, work.request, past)

    def apply_early(self, selector: Selector) -> None:
        """Those that come before constraints."""
        self._extra.apply(torch.add)
        self._biases.apply(torch.add)
        for rows in filter(None, (self._source, self._penalized)):
            selector.penalize(self._scores, rows)
        self._dry.apply(torch.add)
        self._banned.apply(_forbid)

    def apply_late(self) -> None:
        scores = self._scores
        if self._forced_rows:
            scores.index_fill_(0, upload(self._forced_rows, scores), -torch.inf)
            self._forced.apply(lambda _, zeros: zeros)
        if self._repaired_rows:
            rows = upload(self._repaired_rows, scores)
            scores[rows] = scores[rows].nan_to_num()
        self._growth.apply(_grow)
        self._suppressed.apply(_forbid)

    def _note_others(self, row: int, request: Request, past: Past) -> None:
        rules, options = request.rules, request.options
        self._biases.note(row, *rules.biases(past))
        if rules.source_tally is not None:
            self._source.append((row, rules.source_tally, rules.source_penalties))
        if past.dry is not None:
            self._dry.note(row, *past.dry.biases())
        for tokens in rules.banned(past):
            self._banned.note(row, tokens)
        if len(tokens := rules.forced(past)):
            self._forced_rows.append(row)
            self._forced.note(row, tokens)
        if options.remove_invalid_values:
            self._repaired_rows.append(row)
        if factor := rules.eos_growth(past.generated):
            self._growth.note(row, options.eos_token_id, factor)
        for tokens in rules.suppressed(past.generated):
            self._suppressed.note(row, tokens)


def apply_processors(scores: Tensor, items: list[Item], selector: Selector) -> None:
    """Changes `scores` in place."""
    changes = _Changes(scores)
    for item in items:
        changes.note(item)
    changes.apply_early(selector)
    _apply_constraints(scores, items)
    for item in items:
        if processors := item.work.request.early_processors:
            _run_plugins(scores, item, "early", processors)
    changes.apply_late()
    for item in items:
        if processors := item.work.request.processors:
            _run_plugins(scores, item, "late", processors)


def _apply_constraints(scores: Tensor, items: list[Item]) -> None:
    masks = {}
    for item in items:
        try:
            for row, branch in enumerate(item.work.branches, item.start):
                if branch.grammar and (mask := branch.grammar.forbidden(scores.shape[1])) is not None:
                    masks[row] = mask
        except Exception as error:
            item.error = error
    if masks:
        rows, forbidden = upload(list(masks), scores), upload(np.stack(list(masks.values())), scores, torch.bool)
        scores[rows] = scores[rows].masked_fill_(forbidden, -torch.inf)


def _run_plugins(scores: Tensor, item: Item, stage: str, processors: list[LogitsProcessor]) -> None:
    if item.error:
        return
    known = item.plugin_scores = item.plugin_scores or {}
    try:
        if stage not in known:
            known[stage] = _plugin_scores(scores[item.start : item.end], item, processors)
        scores[item.start : item.end] = known[stage]
    except Exception as error:
        item.error = error


def _plugin_scores(scores: Tensor, item: Item, processors: list[LogitsProcessor]) -> Tensor:
    request, branches = item.work.request, item.work.branches
    width = max(request.options.num_beams, request.options.num_return_sequences)
    fillers, places = request.plugin_rows(branches, width)
    ids = [request.prompt_ids + branches[row].tokens for row in fillers]
    input_ids, scores = upload(ids, scores), rows_at(scores, fillers)
    for processor in processors:
        scores = processor(input_ids, scores)
    return rows_at(scores, places)
