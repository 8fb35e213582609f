"""A hybrid and a mixture: Tandem and llama.cpp on one GGUF file, and transformers on the checkpoint it came from."""

from pathlib import Path
from typing import Any

from benchmarks import real_sizes
from benchmarks.peers import setup
from benchmarks.systems.catalog import TANDEM, TRANSFORMERS
from benchmarks.systems.peer import Launch
from benchmarks.workloads import FileWorkload
from tandem.gguf.header import read_header


def set_up(workload: FileWorkload) -> dict[str, Launch]:
    return real_sizes.set_up(workload) | {
        TRANSFORMERS: setup.transformers(setup.checkpoint(workload.model), "bfloat16")
    }


def measure(workload: FileWorkload, rounds: int) -> dict[str, Any]:
    launches = set_up(workload)
    entries, bandwidth = real_sizes.compare(workload, launches, rounds)
    return entries | {"memory": {"bandwidth": bandwidth, "active": active_bytes(Path(launches[TANDEM].model))}}


def active_bytes(file: Path) -> int:
    """The weights that one token reads."""
    header = read_header(file)
    sizes = {name: tensor.size for name, tensor in header.tensors.items()}
    # The table is read whole only where it is the head too.
    if "output.weight" in sizes:
        del sizes["token_embd.weight"]
    chosen, experts = (header.get(f"{header.architecture}.expert_{key}", int, 1) for key in ("used_count", "count"))
    return sum(size * chosen // experts if "_exps." in name else size for name, size in sizes.items())
