"""A system in a worker process, which times it from inside. So a peer, unlike Tandem, pays for no transport."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field

from benchmarks.jobs import Job, Outcome
from benchmarks.systems.process import Process
from engine_service.runtime.cores import available_cores


@dataclass
class Launch:
    python: str
    # A module of benchmarks.peers, and what its `Runner` takes.
    module: str
    model: str
    weights: str
    environment: dict[str, str] = field(default_factory=dict)


class Peer:
    def __init__(self, process: Process) -> None:
        self._process = process
        self.about = process.read_line().strip()
        process.freeze()

    def run(self, job: Job) -> Outcome:
        with self._process.thawed():
            self._process.write_line(json.dumps(asdict(job)))
            return Outcome(**json.loads(self._process.read_line()))


@contextmanager
def start_peer(launch: Launch) -> Iterator[Peer]:
    arguments = [launch.module, launch.model, launch.weights, str(available_cores())]
    with closing(Process([launch.python, "-m", "benchmarks.peers.worker", *arguments], launch.environment)) as process:
        yield Peer(process)
