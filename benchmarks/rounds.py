"""Times systems in alternating rounds."""

import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def alternate(items: Sequence[Item], rounds: int) -> Iterator[tuple[int, Item]]:
    """Each item once a round. Odd rounds run backwards, so that a drifting machine favours none."""
    for number in range(rounds):
        for item in reversed(items) if number % 2 else items:
            yield number, item


def fastest(trials: Mapping[Item, Callable[[], object]], rounds: int, seconds: float) -> Item:
    """The item whose trial has the least median time. After `seconds`, no round starts but the first two."""
    times: dict[Item, list[float]] = {item: [] for item in trials}
    deadline, current = time.perf_counter() + seconds, 0
    for number, item in alternate(list(trials), rounds):
        start = time.perf_counter()
        if number > max(current, 1) and start > deadline:
            break
        current = number
        trials[item]()
        times[item].append(time.perf_counter() - start)
    return min(times, key=lambda item: statistics.median(times[item]))


def medians(samples: Sequence[dict[str, float]]) -> dict[str, float]:
    return {key: statistics.median(sample[key] for sample in samples) for key in samples[0]}


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
