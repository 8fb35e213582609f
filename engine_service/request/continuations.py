"""Finds which listed sequences a token would complete, at a cost that does not grow with the list."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine_service.options.options import Ids


class Continuations:
    """An Aho-Corasick automaton over the sequences without their last tokens. It is never changed once it is built.

    A state stands for the longest end of a history that begins one of those, and 0 for none.
    """

    def __init__(self, sequences: Iterable[Ids]) -> None:
        self._next: dict[tuple[int, int], int] = {}
        ending: defaultdict[int, list[int]] = defaultdict(list)
        depths, last_tokens = [0], []
        for number, ids in enumerate(sequences):
            state = 0
            for depth, token in enumerate(ids[:-1], start=1):
                state = self._next.setdefault((state, token), len(depths))
                if state == len(depths):
                    depths.append(depth)
            ending[state].append(number)
            last_tokens.append(ids[-1])
        self.last_tokens = np.array(last_tokens, np.int64)
        # The numbers of the sequences that are one token, and so match after any history.
        self.singles = np.array(ending.pop(0, ()), np.int64)
        self._ending = {state: np.array(numbers) for state, numbers in ending.items()}
        self._longest = max(depths)
        self._link(depths)

    def state_of(self, history: list[int]) -> int:
        state = 0
        for token in history[max(len(history) - self._longest, 0) :]:
            state = self.advance(state, token)
        return state

    def advance(self, state: int, token: int) -> int:
        while state and (state, token) not in self._next:
            state = self._fallback[state]
        return self._next.get((state, token), 0)

    def matches(self, state: int) -> Iterator[NDArray[Any]]:
        """The numbers of the longer sequences that lack only their last token."""
        while state:
            if state in self._ending:
                yield self._ending[state]
            state = self._shorter_match[state]

    def _link(self, depths: list[int]) -> None:
        """For each state: a shorter end to try for a token that it lacks, and the next at which a sequence matches."""
        self._fallback, self._shorter_match = [0] * len(depths), [0] * len(depths)
        next_shorter, sole_tokens = [0] * len(depths), dict[int, int | None]()
        for state, token in self._next:
            sole_tokens[state] = None if state in sole_tokens else token
        for (parent, token), state in sorted(self._next.items(), key=lambda edge: depths[edge[1]]):
            shorter = next_shorter[state] = self.advance(next_shorter[parent], token) if parent else 0
            self._shorter_match[state] = shorter if shorter in self._ending else self._shorter_match[shorter]
            # Or each beam that left a long repetition would try every one of its ends.
            is_futile = (state, sole_tokens.get(shorter)) in self._next
            self._fallback[state] = self._fallback[shorter] if is_futile else shorter


class Biases:
    """What `sequence_bias` adds to each token."""

    def __init__(self, pairs: Iterable[tuple[Ids, float]]) -> None:
        # In the order that transformers sums them: by their lengths, as those first come.
        biases, ranks = dict(pairs), dict[int, int]()
        biases = {ids: biases[ids] for ids in sorted(biases, key=lambda ids: ranks.setdefault(len(ids), len(ranks)))}
        self.sequences = Continuations(biases)
        self._values = np.array(list(biases.values()), np.float32)
        self._tokens, self._places = np.unique(self.sequences.last_tokens, return_inverse=True)
        singles = self.sequences.singles
        self._always = self.sequences.last_tokens[singles], self._values[singles]
        self._least = np.zeros(len(self._tokens), np.float32)
        self._least[self._places[singles]] = self._values[singles]

    def at(self, state: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """Tokens, and their biases."""
        if not (found := list(self.sequences.matches(state))):
            return self._always
        numbers, totals = np.sort(np.concatenate(found), kind="stable"), self._least.copy()
        np.add.at(totals, self._places[numbers], self._values[numbers])
        return self._tokens, totals
