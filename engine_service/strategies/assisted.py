"""Assisted generation: checks several drafted tokens in one step.

Each position's token is chosen exactly as without a draft, and a drafted token only saves a step when it
equals that choice. So drafts change the speed, and never the output.
"""

from engine_service.request.branch import Branch
from engine_service.request.forward import Logits, OutOfCapacity, Steps
from engine_service.request.request import Request
from engine_service.request.work import Choice, Choose
from engine_service.strategies.drafting import Drafter, LookupDrafter, ModelDrafter
from engine_service.strategies.sample import advance, prefill

# Each drafted token takes a row of logits, so this bounds the drafts of all of a request's branches together.
_MOST_DRAFTED = 128


def assisted(request: Request) -> Steps[None]:
    branches, logits = yield from prefill(request)
    branches = advance(request, branches, (yield Choose(request, branches, logits)))
    drafter: Drafter = ModelDrafter(request) if request.options.use_assistant else LookupDrafter(request)
    may_draft = True
    while branches:
        room = request.lengths.most - len(branches[0].tokens) - 1 if may_draft else 0
        room = min(room, _MOST_DRAFTED // len(branches))
        try:
            drafts = yield from drafter.propose(branches, room)
            for branch, draft in zip(branches, drafts, strict=True):
                branch.set_draft(draft)
            logits = yield from request.logits(branches, keep=len(drafts[0]) + 1)
        except OutOfCapacity:
            if not may_draft:
                raise
            # The output must not end sooner than it would without drafts.
            may_draft = False
            continue
        branches = yield from _verify(request, branches, drafts, logits)
        drafter.learn(branches)


def _verify(request: Request, branches: list[Branch], drafts: list[list[int]], logits: Logits) -> Steps[list[Branch]]:
    """The branches move in step, as the draws of generate() do, and stop at the first position that one rejects."""
    depth = len(drafts[0]) + 1
    request.usage.drafted_tokens += len(branches) * (depth - 1)
    ahead: list[Choice] = []
    if request.chooses_ahead:
        ahead = yield Choose(request, branches, logits, depth)
    place = {branch: rank for rank, branch in enumerate(branches)}
    for position in range(depth):
        rows = [place[branch] * depth + position for branch in branches]
        choices = [ahead[row] for row in rows] if ahead else (yield Choose(request, branches, logits.rows(rows)))
        agree = position < depth - 1 and all(
            choice.token == drafts[place[branch]][position] for branch, choice in zip(branches, choices, strict=True)
        )
        request.usage.accepted_tokens += len(branches) * agree
        branches = advance(request, branches, choices)
        if not (agree and branches):
            break
    return branches
