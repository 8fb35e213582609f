"""Where drafts come from, and how long they are."""

import dataclasses
from abc import ABC, abstractmethod
from itertools import cycle, islice

import numpy as np

from engine_service.cache.prompt import Prompt
from engine_service.cache.sequence import Sequence
from engine_service.request.branch import Branch
from engine_service.request.forward import Forward, Steps
from engine_service.request.repeats import Matches
from engine_service.request.request import Host, Request
from engine_service.request.work import Likeliest


class Acceptance:
    """A running estimate of the chance that the next drafted token is right."""

    _MEMORY = 0.85

    def __init__(self, prior: float) -> None:
        self._prior = prior
        self._right = self._seen = 0.0

    @property
    def chance(self) -> float:
        return (self._right + self._prior) / (self._seen + 1)

    def observe(self, draft: list[int], actual: list[int]) -> None:
        """With nothing to compare, the estimate drifts back to its prior, so that drafting is tried again."""
        self._right, self._seen = self._right * self._MEMORY, self._seen * self._MEMORY
        for guess, token in zip(draft, actual, strict=False):
            self._seen += 1
            if guess != token:
                break
            self._right += 1


def worthwhile_length(chance: float, host: Host, most: int, draft_cost: float = 0.0) -> int:
    """Drafts on while a token's chance of being used outweighs its cost, which rises with the load."""
    plain_token = 1 / host.load + host.row_cost
    threshold = host.row_cost / plain_token + draft_cost
    length = 0
    while length < most and chance ** (length + 1) > threshold:
        length += 1
    return length


class Drafter(ABC):
    @abstractmethod
    def propose(self, branches: list[Branch], room: int) -> Steps[list[list[int]]]:
        """Returns a draft for each branch, all of one length, at most `room`."""

    @abstractmethod
    def learn(self, branches: list[Branch]) -> None:
        """These branches have taken their tokens, and the others have ended."""


def continuation(text: Matches, longest: int, count: int) -> tuple[list[int], int]:
    """What followed the best earlier match of the text's end, and how long that match is."""
    size = min(int(text.lengths.max(initial=0)), longest)
    if not size:
        return [], 0
    # Of the latest few, the one that goes back furthest, within reason.
    ends = (text.lengths >= size).nonzero()[0][-8:]
    matched, end = max(zip(np.minimum(text.lengths[ends], 32).tolist(), ends.tolist(), strict=True))
    # A match close to the end is a loop, which goes on repeating.
    return list(islice(cycle(text.tokens[end + 1 : end + 1 + count].tolist()), count)), matched


class LookupDrafter(Drafter):
    """Guesses that the text goes on as it did when its last tokens occurred before."""

    # Counting a match further back than this says no more about its chance.
    _PRIOR_BY_MATCH = (0.0, 0.1, 0.25, 0.4, 0.7)

    def __init__(self, request: Request) -> None:
        self._request = request
        assert request.rules.matches is not None
        self._prompt = request.rules.matches
        self._texts: dict[Branch, Matches] = {}
        self._acceptance = [Acceptance(prior) for prior in self._PRIOR_BY_MATCH]
        # For each branch: its length then, the whole guess (drafted or not, it can be checked) and its match.
        self._guesses: dict[Branch, tuple[int, list[int], int]] = {}

    def propose(self, branches: list[Branch], room: int) -> Steps[list[list[int]]]:
        yield from ()
        options, chance = self._request.options, 1.0
        most = min(room, options.prompt_lookup_num_tokens)
        for branch in branches:
            text = self._texts.get(branch, self._prompt)
            for token in branch.tokens[len(text.tokens) - len(self._prompt.tokens) :]:
                text = text.after(token)
            self._texts[branch] = text
            guess, matched = continuation(text, options.max_matching_ngram_size, most)
            matched = min(matched, len(self._acceptance) - 1)
            self._guesses[branch] = len(branch.tokens), guess, matched
            chance *= self._acceptance[matched].chance if guess else 0
        length = worthwhile_length(chance, self._request.host, most)
        return [self._guesses[branch][1][:length] for branch in branches]

    def learn(self, branches: list[Branch]) -> None:
        for branch in branches:
            length, guess, matched = self._guesses[branch]
            self._acceptance[matched].observe(guess, branch.tokens[length:])


class ModelDrafter(Drafter):
    """Runs the draft model greedily. Its steps are shared with every other request that is drafting."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._prompt = _readable(request.prompt, request.host)
        self._sequences: dict[Branch, Sequence] = {}
        self._acceptance = Acceptance(prior=0.75)
        self._drafted_at = 0
        self._drafts: dict[Branch, list[int]] = {}

    def propose(self, branches: list[Branch], room: int) -> Steps[list[list[int]]]:
        host, options, prompt = self._request.host, self._request.options, self._prompt
        self._drafted_at, self._drafts = len(branches[0].tokens), {branch: [] for branch in branches}
        if prompt is None or host.draft_lane is None:
            return list(self._drafts.values())
        # Both the tokens and their positions must fit. A picture may take fewer positions than tokens.
        taken = len(prompt.tokens) + max(prompt.position_shift, 0) + self._drafted_at
        context_left = host.draft_lane.context_length - taken
        most = min(room, options.num_assistant_tokens, context_left)
        for _ in range(worthwhile_length(self._acceptance.chance, host, most, host.draft_cost)):
            if not self._sequences:
                yield from self._open(branches, prompt)
            sequences = [self._caught_up(branch, prompt) for branch in branches]
            guesses = yield Likeliest((yield Forward(sequences)))
            for branch, (token, _) in zip(branches, guesses, strict=True):
                self._drafts[branch].append(token)
            if min(probability for _, probability in guesses) < options.assistant_confidence_threshold:
                break
        return list(self._drafts.values())

    def learn(self, branches: list[Branch]) -> None:
        for branch in branches:
            self._acceptance.observe(self._drafts[branch], branch.tokens[self._drafted_at :])
        for branch in self._sequences.keys() - set(branches):
            self._sequences.pop(branch).release()

    def _open(self, branches: list[Branch], prompt: Prompt) -> Steps[None]:
        """One sequence reads the prompt and the others fork, or each would hash all of it to find its blocks."""
        lane = self._request.host.draft_lane
        assert lane is not None
        first = self._sequences[branches[0]] = self._request.sequences.open(lane, prompt)
        if len(branches) > 1:
            yield Forward([first])
            self._sequences |= {branch: first.fork() for branch in branches[1:]}

    def _caught_up(self, branch: Branch, prompt: Prompt) -> Sequence:
        """The branch's sequence in the draft model, holding its tokens and its draft so far."""
        sequence, wanted = self._sequences[branch], branch.tokens + self._drafts[branch]
        held = sequence.tokens[len(prompt.tokens) :]
        same = min(len(held), len(wanted))
        while held[:same] != wanted[:same]:
            same -= 1
        sequence.truncate(len(prompt.tokens) + same)
        sequence.tokens += wanted[same:]
        sequence.drafted = len(self._drafts[branch])
        return sequence


def _readable(prompt: Prompt, host: Host) -> Prompt | None:
    """The prompt without the rows that only the main model can read, or None if it cannot read the source."""

    def is_readable(part: Prompt) -> bool:
        return all(span.is_media and host.draft_reads_media for span in part.spans)

    if (source := prompt.source) is not None:
        encoder = host.draft_lane and host.draft_lane.encoder
        if not encoder or len(source.tokens) > encoder.context_length or not is_readable(source):
            return None
    if is_readable(prompt):
        return dataclasses.replace(prompt, token_types=None)
    covered = {index for span in prompt.spans for index in range(span.offset, span.end)}
    tokens = [token for index, token in enumerate(prompt.tokens) if index not in covered]
    return dataclasses.replace(prompt, tokens=tokens or [0], spans=[], positions=None, token_types=None)
