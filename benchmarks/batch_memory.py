"""The peak memory of `tandem batch` against a mock server, for files of several lengths.

python -m benchmarks.batch_memory --lines 10000 1000000
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tandem_cli.batch.lines import Defaults, read_line
from tandem_client.records import Record
from tests.support.mock_front import MockFront


def write_files(source: Path, output: Path, lines: int, answered: int) -> None:
    with source.open("w") as prompts, output.open("w") as results:
        for number in range(lines):
            value = {"id": f"line-{number * 7919 % lines}", "prompt": f"What comes after {number}? " * 4}
            prompts.write(json.dumps(value) + "\n")
            if number < answered:
                line = read_line(Record(number + 1, value), Defaults())
                results.write(json.dumps(line.label | {"text": "", "model": "mock", "digest": line.digest}) + "\n")


def run_for_peak(command: list[str]) -> tuple[int, int]:
    """Its status, and its peak in KiB. getrusage would give this process's own peak, if that were higher."""
    peak = 0
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak = int(found[1])
            time.sleep(0.05)
    return process.returncode, peak


def measure(lines: int, answered: int, target: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        write_files(source, output, lines, answered)
        command = [sys.executable, "-m", "tandem", "batch", str(source), str(output), "--target", target]
        started = time.perf_counter()
        status, peak = run_for_peak(command)
        seconds = time.perf_counter() - started
        with output.open() as results:
            count = sum(1 for _ in results)
    if status or count != lines:
        raise SystemExit(f"The run ended with status {status} and {count} of {lines} results")
    return f"{lines:>9} lines, {lines - answered:>9} sent: peak {peak / 1024:.1f} MiB, {seconds:.1f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, nargs="+", default=[10_000, 1_000_000])
    parser.add_argument("--send", type=int, help="Send at most this many; the others are answered already.")
    arguments = parser.parse_args()
    with MockFront() as server:
        for lines in arguments.lines:
            print(measure(lines, max(0, lines - (arguments.send or lines)), server.address), flush=True)


if __name__ == "__main__":
    main()
