"""The ratio between two systems that ran the same rounds, and whether it stands out from the noise."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from math import comb
from typing import Self

FASTER, SLOWER, LEVEL, TOO_FEW_ROUNDS = "faster", "slower", "level", "too few rounds"
# The fewest rounds that give a verdict. Their whole range misses the true median once in 32 times on each side.
FEWEST_ROUNDS = 5
_CHANCE_TO_MISS = 0.5**FEWEST_ROUNDS


@dataclass(frozen=True)
class Ratio:
    """The median of the rounds' ratios. Its spread, `low` to `high`, is the sign test's confidence interval."""

    median: float
    low: float
    high: float
    rounds: int

    @classmethod
    def of(cls, numerators: Sequence[float], denominators: Sequence[float]) -> Self:
        """Divides round by round, which cancels a drift of the machine that both systems met."""
        ratios = sorted(above / below for above, below in zip(numerators, denominators, strict=True))
        dropped = _outliers(len(ratios))
        return cls(statistics.median(ratios), ratios[dropped], ratios[-1 - dropped], len(ratios))

    @property
    def verdict(self) -> str:
        if self.rounds < FEWEST_ROUNDS:
            return TOO_FEW_ROUNDS
        if self.low <= 1 <= self.high:
            return LEVEL
        return FASTER if self.low > 1 else SLOWER

    @property
    def with_verdict(self) -> str:
        """Being faster goes without saying."""
        return str(self) if self.verdict == FASTER else f"{self}, {self.verdict}"

    @property
    def in_percent(self) -> str:
        return f"{self.median:.0%} ({self.low:.0%}–{self.high:.0%})"

    def __str__(self) -> str:
        return f"{self.median:.2f}× ({self.low:.2f}–{self.high:.2f})"


def _outliers(rounds: int) -> int:
    """How many ratios the spread leaves out at each end. Each falls below the true median as a coin falls heads."""

    def chance_of_at_most(heads: int) -> float:
        return sum(comb(rounds, count) for count in range(heads + 1)) / 2**rounds

    return max((heads for heads in range(rounds) if chance_of_at_most(heads) <= _CHANCE_TO_MISS), default=0)
