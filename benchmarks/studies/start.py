"""How soon `tandem serve` answers, with no flag but the port, once the file and the kernels are cached."""

import sys
import time
from contextlib import closing
from typing import Any

from benchmarks.checks import check
from benchmarks.jobs import Job, Outcome
from benchmarks.peers import setup
from benchmarks.rounds import progress
from benchmarks.systems.process import Process
from benchmarks.systems.tandem import CALL_TIMEOUT_SECONDS, announced_address
from benchmarks.workloads import SMOLLM_1_7B
from tandem_client import Client

FILES = [(SMOLLM_1_7B, "Q4_K_M")]
_JOB = Job(1, prompts=[list(range(100, 108))])


def measure(rounds: int) -> dict[str, Any]:
    ((model, kind),) = FILES
    _warm_up, *samples = [_start(setup.gguf_file(model, kind)) for _ in range(rounds + 1)]
    return {key: [sample[key] for sample in samples] for key in samples[0]}


def _start(file: str) -> dict[str, float]:
    began = time.perf_counter()
    with closing(Process([sys.executable, "-m", "tandem", "serve", file, "--port", "0"])) as process:
        address = announced_address(process)
        serving = time.perf_counter() - began
        with Client(address, timeout=CALL_TIMEOUT_SECONDS) as client:
            result = client.generate(_JOB.prompts[0], max_new_tokens=_JOB.new_tokens, eos_token_id=[])
            answered = time.perf_counter() - began
    check(_JOB, Outcome(answered, [result.token_ids]))
    progress(f"start  serving after {serving:.1f} s, first token after {answered:.1f} s")
    return {"serving": serving, "first_token": answered}
