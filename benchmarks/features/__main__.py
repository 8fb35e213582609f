import argparse
import importlib

from benchmarks.ratios import Ratio
from benchmarks.theft import Theft

_PARTS = ("footprint", "drafts", "adapters", "caches", "accuracy", "host", "selection", "fairness")


def _cell(value: float | Ratio | str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, Ratio):
        return f"{value}, {value.verdict}"
    return f"{value:,.{0 if abs(value) >= 200 else 2}f}"


def main() -> None:
    parser = argparse.ArgumentParser(description="Prints the rows of docs/measurements.md.")
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    theft = Theft()
    for part in parser.parse_args().parts:
        for name, value in importlib.import_module(f"benchmarks.features.{part}").measure().items():
            print(f"| {name} | {_cell(value)} |", flush=True)
        theft.warn(part)


if __name__ == "__main__":
    main()
