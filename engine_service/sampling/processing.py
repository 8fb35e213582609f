"""Applies the logits processors that come before sampling, in transformers' order, to all requests at once."""

from collections.abc import Callable, Collection, Mapping

import numpy as np
import torch
from torch import Tensor

from engine_service.request.request import LogitsProcessor
from engine_service.request.work import Rank
from engine_service.sampling.item import Item


class _Edits:
    """Changes to scattered entries, gathered so that one indexing operation makes them all."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._places: list[np.ndarray] = []
        self._values: list[np.ndarray] = []

    def note(self, row: int, tokens: Collection[int], value: float | Collection[float] = 0.0) -> None:
        if tokens:
            self._places.append(np.fromiter(tokens, np.int64, len(tokens)) + row * self._vocab_size)
            self._values.append(np.full(len(tokens), value, np.float32))

    def note_each(self, row: int, values: Mapping[int, float]) -> None:
        self.note(row, values.keys(), list(values.values()))

    def apply(self, scores: Tensor, change: Callable[[Tensor, Tensor], Tensor]) -> None:
        """`change` gets the entries and their values. An entry noted twice changes once."""
        if self._places:
            places, values = (
                torch.from_numpy(np.concatenate(parts)).to(scores.device) for parts in (self._places, self._values)
            )
            flat = scores.view(-1)
            flat[places] = change(flat[places], values)


def _penalize(scores: Tensor, penalty: Tensor) -> Tensor:
    return torch.where(scores < 0, scores * penalty, scores / penalty)


def _forbid(scores: Tensor, _: Tensor) -> Tensor:
    return torch.full_like(scores, -torch.inf)


def _grow(scores: Tensor, growth: Tensor) -> Tensor:
    return torch.where(scores.isfinite(), scores + scores.abs() * growth, scores)


def apply_guidance(scores: Tensor, items: list[Item]) -> None:
    guided = [(item, item.negative) for item in items if item.negative is not None]
    if guided:
        rows = [row for item, _ in guided for row in range(item.start, item.end)]
        scales = [[item.work.request.options.guidance_scale] for item, _ in guided for _ in range(item.start, item.end)]
        negative = torch.cat([logits for _, logits in guided]).log_softmax(-1)
        scores[rows] = scores.new_tensor(scales) * (scores[rows].log_softmax(-1) - negative) + negative


def apply_processors(scores: Tensor, items: list[Item]) -> None:
    """Changes `scores` in place."""
    extra, biases, source, repeats, openai, banned, forced, growth, suppressed = (
        _Edits(scores.shape[1]) for _ in range(9)
    )
    forced_rows, repaired_rows = [], []
    for item in items:
        work, request = item.work, item.work.request
        if isinstance(work, Rank) and work.bias:
            for row in range(item.start, item.end):
                extra.note_each(row, work.bias)
        if not request.rules.are_active:
            continue
        rules, options = request.rules, request.options
        for row, branch in enumerate(work.branches, item.start):
            history, generated = request.prompt_ids + branch.tokens, len(branch.tokens)
            biases.note_each(row, rules.biases(history))
            if options.encoder_repetition_penalty != 1:
                source.note(row, rules.source_ids, 1 / options.encoder_repetition_penalty)
            if options.repetition_penalty != 1:
                repeats.note(row, history, options.repetition_penalty)
            openai.note_each(row, rules.openai_penalties(branch.tokens))
            banned.note(row, rules.banned(history))
            if tokens := rules.forced(history):
                forced_rows.append(row)
                forced.note(row, tokens)
            if options.remove_invalid_values:
                repaired_rows.append(row)
            if factor := rules.eos_growth(generated):
                growth.note(row, options.eos_token_id, factor)
            suppressed.note(row, rules.suppressed(generated))

    extra.apply(scores, torch.add)
    biases.apply(scores, torch.add)
    source.apply(scores, _penalize)
    repeats.apply(scores, _penalize)
    openai.apply(scores, torch.add)
    banned.apply(scores, _forbid)
    _apply_constraints(scores, items)
    for item in items:
        _run_plugins(scores, item, "early", item.work.request.early_processors)
    if forced_rows:
        scores[forced_rows] = -torch.inf
        forced.apply(scores, lambda _, zeros: zeros)
    if repaired_rows:
        scores[repaired_rows] = scores[repaired_rows].nan_to_num()
    growth.apply(scores, _grow)
    suppressed.apply(scores, _forbid)
    for item in items:
        _run_plugins(scores, item, "late", item.work.request.processors)


def _apply_constraints(scores: Tensor, items: list[Item]) -> None:
    masks = {}
    for item in items:
        try:
            for row, branch in enumerate(item.work.branches, item.start):
                if branch.grammar is not None:
                    masks[row] = branch.grammar.forbidden(scores.shape[1])
        except Exception as error:
            item.error = error
    if masks:
        forbidden = torch.from_numpy(np.stack(list(masks.values()))).to(scores.device)
        scores[list(masks)] = scores[list(masks)].masked_fill_(forbidden, -torch.inf)


def _run_plugins(scores: Tensor, item: Item, stage: str, processors: list[LogitsProcessor]) -> None:
    if not processors or item.error:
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
    input_ids, scores = torch.tensor(ids, dtype=torch.long, device=scores.device), scores[fillers]
    for processor in processors:
        scores = processor(input_ids, scores)
    return scores[places]
