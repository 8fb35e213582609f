"""What the peers that embed have in common: each keeps whichever of its settings is fastest on its first job."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from benchmarks.jobs import Job, Outcome
from benchmarks.rounds import fastest

# Small batches have less padding, and large ones read the weights less often.
BATCH_SIZES = (1, 4, 8, 16, 32)


class TunedEmbedder:
    def __init__(self, settings: Mapping[str, Callable[[list[str]], Any]]) -> None:
        self._settings, self._chosen = settings, ""

    def run(self, job: Job) -> Outcome:
        if not self._chosen:
            trials = {name: partial(embed, job.texts) for name, embed in self._settings.items()}
            self._chosen = fastest(trials, rounds=3, seconds=30)
        start = time.perf_counter()
        vectors = self._settings[self._chosen](job.texts)
        return Outcome(time.perf_counter() - start, [], vectors=vectors.tolist(), settings=self._chosen)
