"""Tandem beside llama.cpp on the same GGUF file, and the memory's limit on their decoding."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks import comparison
from benchmarks.peers import setup
from benchmarks.rounds import progress
from benchmarks.studies import machine
from benchmarks.studies.arithmetic import Shape
from benchmarks.systems.catalog import LLAMA_CPP, TANDEM
from benchmarks.systems.peer import Launch, start_peer
from benchmarks.systems.process import SystemFailedError
from benchmarks.workloads import FileWorkload


def set_up(workload: FileWorkload) -> dict[str, Launch]:
    peer = setup.llama_cpp(workload.model, workload.kind)
    return {TANDEM: setup.tandem(peer.model, workload.precision, commit=None), LLAMA_CPP: peer}


def measure(workload: FileWorkload, rounds: int) -> dict[str, Any]:
    launches = set_up(workload)
    entries, bandwidth = compare(workload, launches, rounds)
    file_bytes = Path(launches[TANDEM].model).stat().st_size
    return entries | {"memory": {"bandwidth": bandwidth, "file": file_bytes, "cache": cache_bytes(workload)}}


def compare(workload: FileWorkload, launches: dict[str, Launch], rounds: int) -> tuple[dict[str, Any], float]:
    """Each system's figures, and the memory's bandwidth."""
    with ExitStack() as stack:
        progress(f"Starting the systems on {launches[TANDEM].model}")
        systems = {name: stack.enter_context(start_peer(launch)) for name, launch in launches.items()}
        # On both sides of the rounds, since a shared machine's bandwidth drifts.
        before = machine.peaks(samples=1)["bytes"]
        entries = comparison.measure(workload, systems, rounds, reference=LLAMA_CPP)
        bandwidth = max(before, machine.peaks(samples=1)["bytes"])
    if failed := [name for name, entry in entries.items() if "absent" in entry]:
        raise SystemFailedError(f"no figure from {' or '.join(failed)}")
    return entries, bandwidth


def cache_bytes(workload: FileWorkload) -> int:
    """The keys and values that Tandem reads in a decoding step, on average."""
    tokens = workload.requests * (workload.prompt_tokens + workload.new_tokens // 2)
    return tokens * Shape.of(workload.model).cached_values * (4 if workload.precision == "exact" else 2)
