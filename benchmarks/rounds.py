"""Times systems in alternating rounds."""

import statistics
import sys
from collections.abc import Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def alternate(items: Sequence[Item], rounds: int) -> Iterator[tuple[int, Item]]:
    """Each item once a round. Odd rounds run backwards, so that a drifting machine favours none."""
    for number in range(rounds):
        for item in reversed(items) if number % 2 else items:
            yield number, item


def medians(samples: Sequence[dict[str, float]]) -> dict[str, float]:
    return {key: statistics.median(sample[key] for sample in samples) for key in samples[0]}


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
