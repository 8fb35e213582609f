"""What the processors remember of one branch."""

from dataclasses import dataclass

from engine_service.device.tally import Tally
from engine_service.request.continuations import Continuations
from engine_service.request.repeats import Dry, Ngrams


@dataclass(slots=True)
class Past:
    """Each part grows by a token a step, so that no step reads the whole sequence. Parts not in use are left out."""

    # Stands for the rules that it was made for.
    owner: object
    # What transformers' `input_ids` hold, and how many of those were generated.
    history: list[int]
    generated: int
    tally: Tally | None
    ngrams: list[Ngrams]
    dry: Dry | None
    # Its state in each automaton of listed sequences.
    states: dict[Continuations, int]

    def add(self, token: int) -> None:
        self.history.append(token)
        self.generated += 1
        if self.tally is not None:
            self.tally.add(token)
        for ngrams in self.ngrams:
            ngrams.add(self.history)
        if self.dry is not None:
            self.dry.add(self.history)
        for sequences, state in self.states.items():
            self.states[sequences] = sequences.advance(state, token)

    def fork(self) -> "Past":
        tally, ngrams = self.tally and self.tally.fork(), [each.fork() for each in self.ngrams]
        dry = self.dry and self.dry.fork()
        return Past(self.owner, self.history.copy(), self.generated, tally, ngrams, dry, self.states.copy())
