"""The process of one check. Its arguments are in `parts.py`."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.gpu.bench import ON_GPU, Bench
from engine_service.runtime.cores import available_cores

# Imported only when they are asked for, so that one that is broken stops no other.
_MEASURES = {
    "serve": ("serving", "measure"),
    "profile": ("profiles", "measure"),
    "attention": ("attention", "measure"),
    "batching": ("peers", "batching"),
    "beams": ("peers", "beams"),
}


def run_tests(bench: Bench, *arguments: str) -> int:
    """Their time goes on compiling kernels, which a GPU's many cores share. With no GPU they are only listed."""
    report = bench.folder / "junit.xml"
    manner = ["-n", str(min(available_cores(), 12))] if ON_GPU else ["--collect-only"]
    status = subprocess.call([sys.executable, "-m", "pytest", "-v", f"--junitxml={report}", *manner, *arguments])
    cases = list(ElementTree.parse(report).iter("testcase"))
    failed = [case.attrib["name"] for case in cases if any(each.tag in ("failure", "error") for each in case)]
    skipped = sum(case.find("skipped") is not None for case in cases)
    counts = f"{len(cases) - len(failed) - skipped} passed, {len(failed)} failed, {skipped} skipped"
    bench.report("tests", counts if ON_GPU else "only listed, as there is no GPU")
    if failed:
        bench.report("the first to fail", ", ".join(failed[:10]))
    return status


def main(kind: str, *arguments: str) -> None:
    given = json.loads(os.environ["TANDEM_GPU_BENCH"])
    bench = Bench(Path(given["folder"]), Path(given["models"]), given["rounds"])
    if kind == "tests":
        sys.exit(run_tests(bench, *arguments))
    if not ON_GPU:
        os.environ["TRITON_INTERPRET"] = "1"
    module, function = _MEASURES[kind]
    getattr(importlib.import_module(f"benchmarks.gpu.{module}"), function)(bench, *arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
