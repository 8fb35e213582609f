"""Sets each option to its limit, alone and in seeded pairs, and checks what that costs the server and a bystander.

    python -m benchmarks.cost [--only TEXT] [--pairs 10] [--seed 0] [--no-stalls]

Each call is made twice at a tenth of its size, at its size, and once more beside a bystander. It prints a row for
each, and exits with 1 if any has a fault that is not known. Only the stalls need a quiet machine.
"""

import argparse
import operator
import sys
import tempfile
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.cost.cases import OTHERS, Call, Case, all_cases, prompt_alone
from benchmarks.cost.measuring import Cost, Stall, bystander, cost_of, processes, resident, send, stall_of
from benchmarks.cost.options import Size
from benchmarks.cost.servers import serving
from benchmarks.memory import settled_resident_bytes
from tandem.v1.generation_pb2_grpc import GenerationServiceStub
from tests.support import services

MOST_GROWN_BYTES, MOST_STALL_SECONDS = 300e6, 1.0
# For ten times the size. A product of two sizes would take a hundred times as long. Shorter times are mostly noise.
MOST_SLOWDOWN, LEAST_CPU_SECONDS = 20, 0.1
_FAIR_REFUSALS = ("INVALID_ARGUMENT", "RESOURCE_EXHAUSTED", "400", "413", "429")


class Row(NamedTuple):
    case: Case
    call: Call
    tenth: Cost
    whole: Cost
    stall: Stall | None = None

    def takes_too_much(self, kept_bytes: Sequence[int] = (0, 0)) -> bool:
        """`kept_bytes` is what earlier calls left with each process's allocator, where this one may have used it."""
        allowed = MOST_GROWN_BYTES + len(self.call.body) + self.call.decoded_bytes + self.whole.answer_bytes
        return max(map(operator.add, self.whole.grown_bytes, kept_bytes)) > allowed

    @property
    def faults(self) -> list[str]:
        whole, stall = self.whole, self.stall or Stall("", 0)
        fair = _FAIR_REFUSALS if self.case.may_be_refused else ()
        checks = {
            "memory": self.takes_too_much(),
            "growth": whole.cpu_seconds > MOST_SLOWDOWN * max(self.tenth.cpu_seconds, LEAST_CPU_SECONDS),
            "stall": stall.seconds >= MOST_STALL_SECONDS,
        }
        checks |= {
            each.refusal: not each.refusal.startswith(fair) for each in (self.tenth, whole, stall) if each.refusal
        }
        return [name for name, has_failed in checks.items() if has_failed]

    @property
    def has_new_fault(self) -> bool:
        return not set(self.faults) <= set(self.case.known_faults)

    def __str__(self) -> str:
        figures = [f"{size / 1e6:.0f}" for size in (*self.whole.grown_bytes, self.whole.answer_bytes)]
        figures += [f"{cost.cpu_seconds:.2f}" for cost in (self.tenth, self.whole)]
        stall = f"{self.stall.seconds:.2f}" if self.stall else ""
        name = self.case.name + " (refused)" * bool(self.whole.refusal)
        faults = ", ".join(fault + " (known)" * (fault in self.case.known_faults) for fault in self.faults)
        return f"| {' | '.join([name, *figures, stall, faults])} |"


def measure(cases: list[Case], root: Path, *, with_stalls: bool, share: float = 1.0) -> Iterator[Row]:
    for model, group in groupby(cases, lambda case: case.model):
        left = list(group)
        while left:
            with serving(model, root) as server:
                _warm_up(server, model, share if left[0] not in OTHERS else None)
                for row in _while_fresh(server, left.copy(), share):
                    case = left.pop(0)
                    yield (
                        row._replace(stall=stall_of(server, model, case.build(Size(share, 2)))) if with_stalls else row
                    )


def _while_fresh(server: Any, cases: list[Case], share: float) -> Iterator[Row]:
    """Stops at a case whose fault the memory that earlier ones left could hide. That needs a new server."""
    fresh = resident(server)
    for case in cases:
        # What only a first use costs would swell the tenth's time, and so excuse any growth.
        send(server, case.build(Size(share / 10, 3)))
        tenth = cost_of(server, case.build(Size(share / 10, 0)))
        kept = list(map(operator.sub, resident(server), fresh))
        row = Row(case, call := case.build(Size(share, 1)), tenth, cost_of(server, call))
        if case is not cases[0] and row.takes_too_much(kept) and not row.takes_too_much():
            return
        yield row


def _warm_up(server: Any, model: str, share: float | None) -> None:
    """With a `share`, it also leaves the options' prompt in the cache, since reading it is the model's own work."""
    with services.channel(server) as channel:
        list(bystander(GenerationServiceStub(channel), model))
    if share:
        send(server, prompt_alone(Size(share, 0)))
    # Or the cache's pages would count against the first case.
    settled_resident_bytes(processes(server))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", action="append", help="run the cases whose names hold this text; may be repeated")
    parser.add_argument("--pairs", type=int, default=10, help="how many seeded pairs of options")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-stalls", action="store_true", help="measure only memory and CPU time")
    arguments = parser.parse_args()
    cases = all_cases(arguments.pairs, arguments.seed)
    if not (cases := [case for case in cases if any(text in case.name for text in arguments.only or [""])]):
        parser.error("--only matches no case")
    print("| Case | Preprocessor MB | Engine MB | Answer MB | CPU s at a tenth | CPU s | Stall s | Faults |")
    print("|---" * 8 + "|")
    has_faults = False
    with tempfile.TemporaryDirectory() as folder:
        for row in measure(cases, Path(folder), with_stalls=not arguments.no_stalls):
            print(row, flush=True)
            has_faults |= row.has_new_fault
    sys.exit(has_faults)


if __name__ == "__main__":
    main()
