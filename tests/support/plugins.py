"""Plugins for the tests: some of transformers' own classes, and some that misbehave."""

import contextlib
import dataclasses
import itertools
import sys
import time

import torch
import transformers

from engine_service import api


def even_or_odd(parity):
    return lambda _batch, ids: list(range((parity + len(ids)) % 2, 300, 2))


def _raising(error):
    def process(_input_ids, _scores):
        return sys.exit(3) if error == "exit" else None if error == "none" else 1 / 0

    return process


def _late(error):
    """Fails once the engine is extending the branch."""
    nonsense = {"zero": lambda _: 1 / 0, "nan": lambda scores: scores * torch.nan}[error]
    return lambda ids, scores: nonsense(scores) if ids.shape[1] > 6 else False if scores is None else scores


def _slow(seconds):
    return lambda _input_ids, scores: time.sleep(seconds) or scores


def _second_best(request):
    branch, output = request.branch(), request.output(0)
    while True:
        logits = yield from request.logits([branch])
        _, second = yield api.Rank(request, [branch], logits, [0.0], count=2)
        (reason,) = request.finish_reasons([branch], [second.token])
        output.emit(second.token)
        if reason:
            return output.finish(reason)
        branch.append(second.token)


def _extend(request, most=None, draft=()):
    lengths = request.lengths if most is None else request.lengths._replace(most=most)
    inner = request.derive(lengths=lengths)
    branch = inner.branch()
    branch.set_draft(list(draft))
    yield api.Extend(inner, branch)
    for token in reversed(inner.output(0).tokens):
        request.output(0).emit(token)


def _faulty(request, fault):
    branch = request.branch()
    logits = yield from request.logits([branch])
    if fault == "token":
        branch.append(10**6)
    if fault == "length":
        branch.set_draft([5] * 1000)
    if fault == "released":
        branch.release()
    if fault == "emit":
        request.output(0).emit(5, "not logprobs")
    if fault == "device":
        yield api.Rank(request, [branch], api.Logits(logits.values.to("meta")), [0.0], count=2)
    if fault == "raise":
        raise KeyError("oops")
    yield {"yield": "nonsense", "rows": api.Choose(request, [branch, branch], logits)}.get(
        fault, api.Forward(branch.sequences)
    )


def _counting(every):
    """Keeps state: it favours token 7 at every so many calls."""
    calls = itertools.count(1)
    return lambda _ids, scores: scores.index_fill(1, torch.tensor(7), 100.0) if next(calls) % every == 0 else scores


def _spoiling(request, kind):
    """Yields work that passes the engine's checks, and raises in the middle of a selection. It goes on regardless."""
    branch = request.branch()
    for _ in range(request.lengths.most):
        logits = yield from request.logits([branch])
        options = dataclasses.replace(request.options, do_sample=True, top_p="most")
        with contextlib.suppress(TypeError):
            if kind == "choose":
                yield api.Choose(request.derive(options=options), [branch], logits)
            else:
                yield api.Rank(request.derive(options=options), [branch], logits, [0.0], count=2)
            raise AssertionError("the selection should have failed")
        branch.append(5)


def _dictate(request, text, after=None):
    """Makes the model write `text` and end, as far as a constraint lets it. Special tokens are written as they read.

    Once the output holds a key of `after`, however it came there, that key's value is dictated instead.
    """
    pieces, start = request.host.vocabulary.pieces, len(request.prompt_ids)

    def process(input_ids, scores):
        for row, ids in enumerate(input_ids[:, start:].tolist()):
            written, wanted = b"".join(pieces[token] for token in ids), text.encode()
            for mark, sequel in (after or {}).items():
                if mark.encode() in written:
                    written, wanted = written.partition(mark.encode())[2], sequel.encode()
            rest = wanted[len(written) :] if wanted.startswith(written) else b""
            for token, piece in enumerate(pieces):
                if piece and rest.startswith(piece):
                    scores[row, token] += 1000 * len(piece)
            if not rest:
                scores[row, list(request.options.eos_token_id)] += 1000
        return scores

    return process


def register(plugins):
    plugins.add_logits_processor("dictate", _dictate)
    plugins.add_logits_processor("top_k", transformers.TopKLogitsWarper)
    plugins.add_logits_processor("no_repeat", transformers.NoRepeatNGramLogitsProcessor)
    plugins.add_logits_processor(
        "prefix_class",
        lambda request, parity: transformers.PrefixConstrainedLogitsProcessor(
            even_or_odd(parity), request.options.num_beams
        ),
    )
    plugins.add_logits_processor("raising", _raising)
    plugins.add_logits_processor("late", _late)
    plugins.add_logits_processor("slow", _slow)
    plugins.add_logits_processor("nan", lambda: lambda _ids, scores: torch.full_like(scores, torch.nan))
    plugins.add_prefix_allowed_tokens_fn("even_or_odd", even_or_odd)
    plugins.add_stopping_criterion("max_length", transformers.MaxLengthCriteria)
    plugins.add_stopping_criterion("raising", _raising)
    plugins.add_stopping_criterion("late", _late)
    plugins.add_strategy("extend", _extend)
    plugins.add_strategy("second_best", _second_best)
    plugins.add_strategy("faulty", _faulty)
    plugins.add_strategy("spoiling", _spoiling)
    plugins.add_logits_processor("counting", _counting)
    plugins.add_logits_processor("flat", lambda: lambda _ids, scores: torch.zeros_like(scores))
