"""Greedy decoding and sampling."""

from engine_service.request.branch import Branch
from engine_service.request.forward import Logits, Steps
from engine_service.request.request import Request
from engine_service.request.work import Choice, Choose, Extend


def sample(request: Request) -> Steps[None]:
    branches, logits = yield from prefill(request)
    while branches := advance(request, branches, (yield Choose(request, branches, logits))):
        if len(branches) == 1 and request.negative is None:
            # They are a view of a whole step's logits, which would stay in memory until this request ends.
            del logits
            yield Extend(request, branches[0])
            return
        logits = yield from request.logits(branches)


def prefill(request: Request) -> Steps[tuple[list[Branch], Logits]]:
    """Runs the prompt once, and returns a branch and a row of logits for each output."""
    count = request.options.num_return_sequences
    first = request.branch()
    logits = yield from request.logits([first])
    return [first, *map(first.fork, range(1, count))], logits if count == 1 else logits.rows([0] * count)


def advance(request: Request, branches: list[Branch], choices: list[Choice]) -> list[Branch]:
    """Sends each branch's token, and returns the branches that go on."""
    reasons = request.finish_reasons(branches, [choice.token for choice in choices])
    running = []
    for branch, (token, logprobs), reason in zip(branches, choices, reasons, strict=True):
        if branch.send(request.output(branch.index), token, logprobs, reason):
            running.append(branch)
    return running
