"""What was measured, and the versioned JSON that stores it."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

VERSION = 1
LATENCIES = ("first_token", "inter_token", "total")
# The share of a stage's requests that must meet every objective.
ATTAINMENT = 0.99


@dataclass
class Sample:
    """One request. Times are readings of perf_counter."""

    mode: str
    due: float
    ended: float = 0.0
    # When each chunk that held output came.
    arrivals: list[float] = field(default_factory=list)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    status: str = "OK"
    message: str = ""

    def meets(self, objectives: Mapping[str, float]) -> bool:
        first = self.arrivals[0] if self.arrivals else self.ended
        between = (self.ended - first) / max(self.output_tokens - 1, 1)
        took = {"first_token": first - self.due, "inter_token": between, "total": self.ended - self.due}
        return all(took[name] <= limit for name, limit in objectives.items())


@dataclass(frozen=True)
class Percentiles:
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


@dataclass(frozen=True)
class Stage:
    """One run at one load. Counts, rates and times are of the requests that completed."""

    concurrency: int | None
    rate: float | None
    seconds: float
    completed: int
    failed: int
    failures: dict[str, int]
    # The first message of each status.
    errors: dict[str, str]
    modes: dict[str, int]
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    requests_per_second: float
    output_tokens_per_second: float
    goodput: float
    within_objective: bool
    first_token: Percentiles | None
    inter_token: Percentiles | None
    total: Percentiles | None
    # For each request: when it was due, from the stage's start; its first-token time; its total time.
    timeline: list[list[float]]


@dataclass(frozen=True)
class Report:
    target: str
    model: str
    seed: int
    settings: dict[str, Any]
    objectives: dict[str, float]
    stages: list[Stage]
    # Of a sweep: the highest rate that met the objectives, if any did.
    best_rate: float | None = None

    @property
    def main(self) -> Stage:
        """The only stage or, of a sweep, the one at `best_rate`, failing that the last."""
        return next((stage for stage in self.stages if stage.rate == self.best_rate), self.stages[-1])

    def to_json(self) -> str:
        headline = {name: value for name, value in asdict(self.main).items() if name != "timeline"}
        return json.dumps({"version": VERSION, **headline, **asdict(self)})

    @staticmethod
    def from_json(text: str | bytes) -> "Report":
        stored = json.loads(text)
        if (version := stored.get("version") if isinstance(stored, dict) else None) != VERSION:
            raise ValueError(f"version: got {version}; this release reads load test results of version {VERSION}")
        try:
            stages = [
                Stage(**stage | {name: stage[name] and Percentiles(**stage[name]) for name in LATENCIES})
                for stage in stored["stages"]
            ]
            values: dict[str, Any] = {name: stored[name] for name in Report.__dataclass_fields__} | {"stages": stages}
            return Report(**values)
        except (KeyError, TypeError) as error:
            raise ValueError(f"The load test result is incomplete: {error}") from error


def summarize(
    samples: Sequence[Sample],
    start: float,
    objectives: Mapping[str, float],
    concurrency: int | None,
    rate: float | None,
) -> Stage:
    done = [sample for sample in samples if sample.status == "OK"]
    failed = [sample for sample in samples if sample.status != "OK"]
    seconds = max(sample.ended for sample in samples) - start
    good = sum(sample.meets(objectives) for sample in done)
    output_tokens = sum(sample.output_tokens for sample in done)
    timeline = [
        [each.due - start, (each.arrivals or [each.ended])[0] - each.due, each.ended - each.due] for each in done
    ]
    return Stage(
        concurrency=concurrency,
        rate=rate,
        seconds=seconds,
        completed=len(done),
        failed=len(failed),
        failures=dict(Counter(sample.status for sample in failed)),
        errors={sample.status: sample.message for sample in reversed(failed)},
        modes=dict(Counter(sample.mode for sample in done)),
        prompt_tokens=sum(sample.prompt_tokens for sample in done),
        cached_tokens=sum(sample.cached_tokens for sample in done),
        output_tokens=output_tokens,
        requests_per_second=len(done) / seconds,
        output_tokens_per_second=output_tokens / seconds,
        goodput=good / seconds,
        within_objective=good >= ATTAINMENT * len(samples),
        first_token=_percentiles([first for _, first, _ in timeline]),
        inter_token=_percentiles([after - before for each in done for before, after in pairwise(each.arrivals)]),
        total=_percentiles([total for _, _, total in timeline]),
        timeline=[[round(value, 6) for value in row] for row in timeline],
    )


def _percentiles(values: list[float]) -> Percentiles | None:
    if not values:
        return None
    return Percentiles(float(np.mean(values)), *map(float, np.percentile(values, [50, 90, 99, 100])))
