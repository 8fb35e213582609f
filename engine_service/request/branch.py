"""One continuation of a prompt."""

from engine_service.cache.sequence import Sequence
from engine_service.output.stream import FinishReason, Logprobs, Output
from engine_service.request.grammar import Grammar
from engine_service.request.past import Past


class Branch:
    """The tokens generated so far, with all the state that must follow them when they fork."""

    __slots__ = ("grammar", "index", "past", "sequences", "tokens", "ungoverned")

    def __init__(self, sequences: list[Sequence], grammar: Grammar | None, ungoverned: int) -> None:
        # The prompt's sequence and, under guidance, the negative prompt's.
        self.sequences = sequences
        self.tokens: list[int] = []
        self.grammar = grammar
        # How many tokens are forced before the constraint begins.
        self.ungoverned = ungoverned
        # Which of the request's random streams this branch draws from.
        self.index = 0
        # Kept by the request's rules, which bring it up to date when they need it.
        self.past: Past | None = None

    def append(self, token: int) -> None:
        """Accepts a token. If it is the one drafted here, what was computed for it is kept."""
        for sequence in self.sequences:
            at = len(sequence.prompt.tokens) + len(self.tokens)
            if at < len(sequence.tokens):
                if sequence.tokens[at] == token:
                    sequence.drafted = len(sequence.tokens) - at - 1
                    continue
                sequence.truncate(at)
            sequence.tokens.append(token)
        if self.grammar is not None and len(self.tokens) >= self.ungoverned:
            self.grammar.advance(token)
        self.tokens.append(token)

    def send(self, output: Output, token: int, logprobs: Logprobs | None, reason: FinishReason | None) -> bool:
        """Emits a token, then appends it or, given a reason, ends. Returns whether the branch goes on."""
        output.emit(token, logprobs)
        if reason is None:
            self.append(token)
            return True
        output.finish(reason)
        self.release()
        return False

    def set_draft(self, draft: list[int]) -> None:
        """Puts unconfirmed tokens after the accepted ones, in place of any that were there."""
        for sequence in self.sequences:
            sequence.truncate(len(sequence.prompt.tokens) + len(self.tokens))
            sequence.tokens += draft
            sequence.drafted = len(draft)

    def fork(self, index: int = 0) -> "Branch":
        grammar = None if self.grammar is None else self.grammar.fork()
        twin = Branch([sequence.fork() for sequence in self.sequences], grammar, self.ungoverned)
        twin.tokens, twin.index, twin.past = self.tokens.copy(), index, self.past and self.past.fork()
        return twin

    def release(self) -> None:
        """Frees its blocks now; the end of the request frees all that are left."""
        for sequence in self.sequences:
            sequence.release()
