"""Every system, its class of arithmetic, and what it cannot do."""

import sys
from contextlib import AbstractContextManager
from dataclasses import dataclass

from benchmarks.systems.peer import Launch, Peer, start_peer
from benchmarks.systems.tandem import Tandem, start_tandem
from benchmarks.workloads import Workload

TANDEM, TRANSFORMERS = "Tandem", "transformers"
PRECISIONS = ("exact", "int8")


@dataclass(frozen=True)
class System:
    name: str
    product: str
    weights: str
    # The precision of Tandem that it is compared with.
    precision: str

    def absence(self, workload: Workload) -> str | None:
        return None

    def start(self, model: str) -> AbstractContextManager[Tandem | Peer]:
        if self.product == TANDEM:
            return start_tandem(model, self.precision)
        return start_peer(Launch(sys.executable, "run_transformers", model, self.weights))


SYSTEMS = {
    system.name: system
    for system in (
        System("tandem-exact", TANDEM, "exact", "exact"),
        System("transformers", TRANSFORMERS, "float32", "exact"),
        System("tandem-int8", TANDEM, "int8", "int8"),
    )
}
