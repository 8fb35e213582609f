"""Memory bandwidth and peak arithmetic, and the work to set against them."""

import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.studies.arithmetic import Shape
from benchmarks.systems.process import SystemFailedError
from benchmarks.workloads import NEW_TOKENS, PROMPT_TOKENS, SMOLLM, SMOLLM_360M, WORKLOADS
from engine_service.runtime.cores import available_cores


def peaks(samples: int) -> dict[str, float]:
    """A second's `bytes`, and operations in `float32` and `int8`."""
    with tempfile.TemporaryDirectory() as folder:
        probe, source = Path(folder, "probe"), Path(__file__).with_name("probe.cpp")
        flags = ["-std=c++17", "-O3", "-march=native", "-ffp-contract=fast", "-pthread"]
        try:
            subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", probe], check=True)
            seen = [json.loads(subprocess.check_output([probe, str(available_cores())])) for _ in range(samples)]
        except (OSError, subprocess.CalledProcessError) as error:
            raise SystemFailedError(str(error)) from error
    # A ceiling is the best that was seen, not the median.
    return {key: max(sample[key] for sample in seen) for key in seen[0]}


def measure(rounds: int) -> dict[str, Any]:
    work = {}
    for name, workload in WORKLOADS.items():
        if workload.model in (SMOLLM, SMOLLM_360M) and workload.beams == 1:
            shape = Shape.of(workload.model)
            operations = shape.operations(PROMPT_TOKENS, NEW_TOKENS) / NEW_TOKENS
            work[name] = {"weights": shape.weights} if workload.stream else {"operations": operations}
    return {"peaks": peaks(rounds), "work_a_token": work}
