"""Checks and measures the engine on a GPU, in parts of under eight minutes. It downloads nothing.

With no GPU it runs a tiny model on the CPU, which shows only that the benchmark works.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu.parts import PARTS
from benchmarks.gpu.running import Run


def main() -> None:
    checks = {check.name: check for part in PARTS.values() for check in part}
    listing = "\n".join(f"  {name}: {', '.join(check.name for check in part)}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"parts:\n{listing}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="Parts or single checks. By default, every part.")
    parser.add_argument("--out", type=Path, default=Path("gpu-results"), help="The folder for results and profiles.")
    parser.add_argument("--models", type=Path, help="A folder that keeps the random checkpoints for later runs.")
    parser.add_argument("--seconds", type=float, default=450, help="The most that a part may take.")
    parser.add_argument("--rounds", type=int, default=5, help="Each speed is the median of so many.")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in PARTS | checks]:
        parser.error(f"{unknown[0]} is no part or check. They are:\n{listing}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    with tempfile.TemporaryDirectory(prefix="tandem-gpu-") as temporary:
        run = Run(arguments.out.resolve(), (arguments.models or Path(temporary)).resolve(), arguments.rounds)
        parts = [PARTS.get(name) or [checks[name]] for name in arguments.names or PARTS]
        passed = [run.part(part, arguments.seconds) for part in parts]
    print((run.folder / "summary.md").read_text())
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
