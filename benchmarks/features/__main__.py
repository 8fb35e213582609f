import argparse
import importlib

from benchmarks.theft import Theft

_PARTS = ("footprint", "drafts", "caches", "accuracy", "host")


def main() -> None:
    parser = argparse.ArgumentParser(description="Prints the rows of docs/measurements.md.")
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    theft = Theft()
    for part in parser.parse_args().parts:
        for name, value in importlib.import_module(f"benchmarks.features.{part}").measure().items():
            print(f"| {name} | {value:,.{0 if abs(value) >= 200 else 2}f} |", flush=True)
        theft.warn(part)


if __name__ == "__main__":
    main()
