"""The engine's resident memory on a GGUF file, and on a model with next to no weights. Linux only."""

import random
import re
from pathlib import Path
from typing import Any

import grpc

from benchmarks.checks import check
from benchmarks.jobs import Job
from benchmarks.memory import settled_resident_bytes
from benchmarks.peers import setup
from benchmarks.rounds import progress
from benchmarks.studies.hops import BareEngine
from benchmarks.systems.tandem import CALL_TIMEOUT_SECONDS, start_server
from benchmarks.workloads import PROMPT_TOKENS, SMOLLM_1_7B
from tandem.v1.engine_pb2_grpc import EngineServiceStub
from tandem.v1.generation_pb2 import GetModelInfoRequest

FILES = [(SMOLLM_1_7B, kind) for kind in ("Q4_K_M", "Q4_0", "Q8_0")]
# Small, or a peak during loading could hide in the room that the cache takes later.
CACHE_TOKENS = 256
# Ids that any vocabulary has.
_JOB = Job(16, prompts=[random.Random("resident").choices(range(3, 256), k=PROMPT_TOKENS)])


def measure(rounds: int) -> dict[str, Any]:
    """One start each, whatever the rounds: nothing here is timed."""
    # Here, to keep torch out of the other runs.
    from benchmarks.empty_model import empty_model

    with empty_model() as folder:
        empty = _engine_bytes(folder)
    files = [Path(setup.gguf_file(model, kind)) for model, kind in FILES]
    return {
        "overhead": empty["steady"] - empty["cache"],
        "files": {file.stem: {"file": file.stat().st_size} | _engine_bytes(str(file)) for file in files},
    }


def _engine_bytes(model: str) -> dict[str, int]:
    with start_server("engine", model, "auto", CACHE_TOKENS) as server, grpc.insecure_channel(server.address) as link:
        check(_JOB, BareEngine(server, link).run(_JOB))
        with server.process.thawed():
            info = EngineServiceStub(link).GetModelInfo(GetModelInfoRequest(), timeout=CALL_TIMEOUT_SECONDS)
            (engine,) = server.process.family()
            steady = settled_resident_bytes([engine])
        (peak_kib,) = re.findall(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{engine.pid}/status").read_text())
    figures = {"cache": info.load.cache_bytes, "steady": steady, "peak": int(peak_kib) * 1024}
    progress(f"resident  {model}: {figures}")
    return figures
