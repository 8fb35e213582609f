"""A request's random numbers."""

import torch
from torch import Tensor

_MASK = 2**64 - 1


def _scramble(value: int) -> int:
    """SplitMix64's output function."""
    value = (value + 0x9E3779B97F4A7C15) & _MASK
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31


class Draws:
    """Counter-based: a draw depends on the key, the output and the position, and on nothing drawn before."""

    def __init__(self, key: int) -> None:
        self._key = _scramble(key)

    def uniform(self, output: int, position: int) -> float:
        return (self._bits(output, position) >> 40) / 2**24

    def happens(self, output: int, position: int, chance: float) -> bool:
        """Independent of the draw that picks the token at the same place."""
        return (_scramble(self._bits(output, position)) >> 11) / 2**53 < chance

    def exponentials(self, position: int, like: Tensor) -> Tensor:
        generator = torch.Generator(like.device).manual_seed(self._bits(0, position) >> 1)
        return torch.empty_like(like).exponential_(generator=generator)

    def use_up(self) -> None:
        """The latest draws have given tokens."""

    def next_round(self) -> "Draws":
        """For a search that starts again from position zero."""
        return Draws(self._key)

    def _bits(self, output: int, position: int) -> int:
        return _scramble(_scramble(self._key ^ output) ^ position)


class TorchDraws(Draws):
    """The very draws that generate() makes under torch.manual_seed(seed), one step's after another's."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._generator = torch.Generator().manual_seed(seed)
        self._step_start = self._generator.get_state()

    def race(self, rows: int, columns: int) -> Tensor:
        """torch.multinomial divides the probabilities by these, and takes the largest. They repeat until `use_up`."""
        return torch.empty(rows, columns).exponential_(generator=self._generator.set_state(self._step_start))

    def use_up(self) -> None:
        self._step_start = self._generator.get_state()

    def next_round(self) -> "Draws":
        return self
