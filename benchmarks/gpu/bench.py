"""What every measurement has: its sizes, a clock, and a place for its figures."""

import json
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from benchmarks.results import processor

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
PROMPT_TOKENS, NEW_TOKENS, FULL_BATCH = (128, 64, 256) if ON_GPU else (8, 32, 3)


@dataclass
class Bench:
    folder: Path
    models: Path
    rounds: int
    figures: dict[str, float | str] = field(default_factory=dict)

    def report(self, label: str, value: float | str) -> None:
        """On disk at once, as the check may be ended at any moment."""
        self.figures[label] = float(f"{value:.4g}") if isinstance(value, float) else value
        print(f"{label}: {self.figures[label]}")
        unfinished = self.folder / "figures.new"
        unfinished.write_text(json.dumps({"machine": _machine(), "figures": self.figures}))
        unfinished.replace(self.folder / "figures.json")

    def medians(self, *measures: Callable[[], float]) -> list[float]:
        """They take turns, after a round that warms each up."""
        rounds = [[measure() for measure in measures] for _ in range(self.rounds + 1)]
        return [statistics.median(own) for own in zip(*rounds[1:], strict=True)]


def seconds_of(work: Callable[[], object]) -> float:
    _synchronize()
    start = time.perf_counter()
    work()
    _synchronize()
    return time.perf_counter() - start


def prompts(count: int, vocab_size: int) -> list[list[int]]:
    """New ones each time, so that none is found in a cache."""
    return [random.choices(range(3, vocab_size), k=PROMPT_TOKENS) for _ in range(count)]


def memory_bandwidth() -> float:
    """Bytes a second: the better of reading alone, and of a copy counted both ways."""
    data = torch.rand(2**30 if ON_GPU else 2**20, device=DEVICE)
    target, repeats = torch.empty_like(data), 10

    def rate(passes: int, work: Callable[[], object]) -> float:
        return repeats * passes * data.nbytes / seconds_of(lambda: [work() for _ in range(repeats)])

    return max(max(rate(1, data.sum), rate(2, lambda: target.copy_(data))) for _ in range(3))


def _synchronize() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def _machine() -> str:
    device = f"{torch.cuda.get_device_name()} beside {processor()}" if ON_GPU else f"{processor()}, at a tiny size"
    return ", ".join([device, *map(_installed, ("torch", "triton", "transformers"))])


def _installed(package: str) -> str:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return f"no {package}"
