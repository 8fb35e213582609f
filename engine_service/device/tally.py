"""The state of the penalties that depend on which tokens a sequence holds."""

from array import array
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor


class Tally:
    """Distinct tokens, each with how often it was generated. A token of the prompt alone has a count of zero."""

    __slots__ = ("_places", "additions", "entries", "last_place", "on_device")

    def __init__(self, prompt: Iterable[int] = ()) -> None:
        self._places = {token: 2 * number for number, token in enumerate(dict.fromkeys(prompt))}
        # A token and its count, then the next token and its count.
        self.entries = array("i", [value for token in self._places for value in (token, 0)])
        # For a backend that keeps a copy: the copy, how many additions it lacks, and where the last of them was.
        self.on_device: Tensor | None = None
        self.additions = self.last_place = 0

    def add(self, token: int) -> None:
        entries = self.entries
        place = self.last_place = self._places.setdefault(token, len(entries))
        if place == len(entries):
            entries.extend((token, 1))
        else:
            entries[place + 1] += 1
        self.additions += 1

    def fork(self) -> "Tally":
        twin = Tally()
        twin._places, twin.entries = self._places.copy(), self.entries[:]
        return twin


class Penalties(NamedTuple):
    # Divides the score of each token in a tally, or multiplies it if it is negative.
    repetition: float = 1.0
    # Then a token that was generated loses presence + frequency * its count.
    presence: float = 0.0
    frequency: float = 0.0


# A row of scores, with what it is penalized for and by how much.
Penalized = tuple[int, Tally, Penalties]
