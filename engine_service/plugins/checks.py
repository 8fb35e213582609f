"""Checks what a plugin's strategy yields. Its mistakes must fail its own request, and not a step that others share."""

import torch

from engine_service.options.ranges import check_ids
from engine_service.request.forward import Forward
from engine_service.request.request import Host, Request
from engine_service.request.work import Choose, Extend, Likeliest, Rank

_FIELD = "config.custom_generate"


def check_work(work: object, request: Request) -> None:
    if isinstance(work, Extend):
        if len(work.branch.sequences) != 1:
            raise ValueError("Extend needs a branch of one sequence")
        _check_forward(Forward(work.branch.sequences), request)
    elif isinstance(work, Forward):
        _check_forward(work, request)
    elif isinstance(work, Choose | Rank | Likeliest):
        _check_selection(work, request.host)
    else:
        raise TypeError(f"a strategy must yield Forward, Choose, Extend, Rank or Likeliest, not {type(work).__name__}")


def _check_forward(work: Forward, request: Request) -> None:
    sequences, lane = work.sequences, work.sequences[0].lane
    if len(set(sequences)) < len(sequences) or not all(each.belongs_to(request.sequences) for each in sequences):
        raise ValueError("Forward got a sequence twice, or one that was released")
    for sequence in sequences:
        length = len(sequence.tokens)
        if sequence.lane is not lane or lane.indivisible or type(work.keep) is not int or not 0 < work.keep <= length:
            raise ValueError("Forward needs sequences of one model, and `keep` from 1 to their length")
        if length + max(sequence.prompt.position_shift, 0) > lane.context_length:
            raise ValueError(f"a sequence has passed the context of {lane.context_length} tokens")
        new = sequence.tokens[min(sequence.cached, length - work.keep) :]
        if any(type(token) is not int for token in new):
            raise TypeError("tokens must be of type int")
        check_ids(_FIELD, new, request.host.vocab_size)


def _check_selection(work: Choose | Rank | Likeliest, host: Host) -> None:
    vocab_size = host.vocab_size
    if isinstance(work, Likeliest):
        tensors, rows = [work.logits], len(work.logits)
    else:
        tensors = [part for part in work.logits if part is not None]
        rows = len(work.branches) * (work.depth if isinstance(work, Choose) else 1)
    if not rows or any(part.shape != (rows, vocab_size) or part.dtype != torch.float32 for part in tensors):
        raise ValueError(f"{type(work).__name__} needs a float32 row of logits for each branch")
    if any(part.device.type != host.device.type for part in tensors):
        raise ValueError(f"{type(work).__name__} needs logits on the device that they came from")
    if isinstance(work, Choose) and work.depth > 1 and not work.request.chooses_ahead:
        raise ValueError("Choose can have a depth only if the request chooses ahead")
    if isinstance(work, Rank):
        if len(work.scores) != rows or work.count < 1:
            raise ValueError("Rank needs a score for each branch, and a count above zero")
        check_ids(_FIELD, list(work.bias or ()), vocab_size)
